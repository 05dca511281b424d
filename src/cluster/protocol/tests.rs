use super::*;
use crate::volume::{KernelVersion, Reason};

fn id(prefix: char) -> String {
    format!("{prefix}-5bce98f73f3ed0c8-37a8eec1-3e23e8160039594a-ee792b08b2fa0f9e")
}

fn backup(digit: char) -> String {
    format!("b-3e23e8160039594aee792b08b2fa0f9e-5bce98f73f3ed0c{digit}-far")
}

fn report(volume: &berth::Volume) -> VolumeReport {
    VolumeReport::read(&Location::of("b"), volume.clone()).unwrap()
}

fn damaged() -> berth::Volume {
    berth::Volume { id: id('s'), node: "a".into(), pool: "fast".into(), problem: "bad".into(), ..Default::default() }
}

#[test]
fn a_list_shows_what_the_node_has_reported() {
    let (map, copying) =
        (Map::from([("k".into(), "v".into())]), Some(berth::Progress { done_bytes: 1, total_bytes: 2 }));
    let custody = berth::Custody { generation: 3, version: Some(4), context: map.clone(), ..Default::default() };
    let deleted = berth::Deleted {
        was: id('v'),
        cause: "c".into(),
        since_unix_seconds: 5,
        until_unix_seconds: 6,
        is_old_copy: true,
    };
    let full = berth::Volume {
        name: "data".into(),
        size_bytes: 7,
        kind: "a later filesystem".into(),
        parameters: map,
        created_unix_nanos: 8,
        claim: "default/data".into(),
        source: id('v'),
        replaces: id('v'),
        temporary: true,
        cluster: "uid".into(),
        untouched: true,
        condemned: true,
        deleted: Some(deleted),
        ailments: vec![berth::Ailment { status: 99, reason: "ALaterReason".into() }],
        needs: Some(berth::Needs {
            sector_size: 512,
            oldest_kernel: Some(KernelVersion(5, 19).into()),
            luks2: true,
            awaits_format: true,
        }),
        rounding_bytes: 9,
        group: id('g'),
        group_name: "nightly".into(),
        backups: Some(berth::BackupStatus {
            last: backup('1'),
            last_unix_nanos: 10,
            running: backup('2'),
            progress: copying,
            failure: "down".into(),
            serves: backup('3'),
            unknown_to_store: true,
            sent: true,
        }),
        ..damaged()
    };
    let arriving = berth::Custody { arriving: true, ..custody.clone() };
    let sealed = berth::Custody { leaving: Some(berth::Title { node: "c".into(), generation: 4 }), ..custody.clone() };
    let states = [
        (None, None),
        (None, copying),
        (Some(custody), copying),
        (Some(arriving.clone()), copying),
        (Some(arriving), None),
        (Some(sealed), None),
    ];
    let following = berth::Custody { point_unix_nanos: Some(11), round_millis: 12, ..states[5].0.clone().unwrap() };
    let standby = berth::Volume { id: id('r'), custody: Some(following), copying, ..full.clone() };
    let volumes = states.map(|(custody, copying)| berth::Volume { custody, copying, ..full.clone() });
    for volume in volumes.into_iter().chain([standby, damaged(), berth::Volume { source: backup('4'), ..damaged() }]) {
        assert_eq!(berth::Volume::from(report(&volume)), volume);
    }
}

#[test]
fn a_snapshot_that_is_only_copying_has_no_problem_until_the_controller_finds_one() {
    let mut report = report(&berth::Volume { only_copying: true, ..damaged() });
    assert_eq!(report.problems.message, "");
    let shown = berth::Volume::from(report.clone());
    assert!(shown.only_copying && !shown.problem.is_empty());
    report.problems.add(Reason::NodeUnreachable.because("down"));
    let shown = berth::Volume::from(report);
    assert_eq!((shown.only_copying, shown.problem.as_str()), (false, "down"));
}

#[test]
fn a_report_is_no_larger_than_its_message() {
    assert!(size_of::<VolumeReport>() <= size_of::<berth::Volume>());
}
