//! Snapshots of several volumes at one moment.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use tonic::Code::*;

use crate::support::*;

fn volume(berth: &Server, name: &str, kind: &str, provisioning: &str) -> Mounted {
    let at = berth.provide(&Spec::new(name, kind, 0).range(8 * MI, 0).with("provisioning", provisioning));
    write_data(&at.target, 1).unwrap();
    at
}

/// A writer raises a counter on each volume in turn, durably. No group may have a later one ahead of an earlier.
fn groups_keep_the_write_order(berth: &Server, kinds: [&str; 2], provisioning: &str, rounds: usize) {
    let volumes =
        [0, 1].map(|index| volume(berth, &format!("{index} {kinds:?} {provisioning}"), kinds[index], provisioning));
    let files = volumes.each_ref().map(|at| File::options().write(true).open(data_file(&at.target)).unwrap());
    let count = |number: u64| {
        for file in &files {
            file.write_all_at(&number.to_le_bytes(), 0).and_then(|()| file.sync_data()).unwrap();
            spare_emulated_cpu(std::time::Duration::from_millis(50));
        }
    };
    let counter = |group: &csi::VolumeGroupSnapshot, index: usize| {
        let member = group.snapshots.iter().find(|it| it.source_volume_id == volumes[index].id).unwrap();
        let spec = Spec::new("restored", kinds[index], 0).with("provisioning", provisioning).from(&member.snapshot_id);
        let (restored, mut bytes) = (berth.provide(&spec), [0; 8]);
        File::open(data_file(&restored.target)).unwrap().read_exact_at(&mut bytes, 0).unwrap();
        berth.unmount(&restored);
        berth.delete(&restored.id).unwrap();
        u64::from_le_bytes(bytes)
    };
    let check = || {
        let mut last = 0;
        for _ in 0..rounds {
            let group = berth.group("moment", &[&volumes[0].id, &volumes[1].id]).unwrap();
            let (first, second) = (counter(&group, 0), counter(&group, 1));
            assert!(second >= last && (second..=second + 1).contains(&first), "the counters are {first} and {second}");
            last = second;
            berth.delete_group(&group).unwrap();
        }
        assert!(last > 1, "the writer has not run");
    };
    count(1);
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| (2..).take_while(|_| !stop.load(Ordering::Relaxed)).for_each(count));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
        stop.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn two_hundred_groups_keep_the_write_order() {
    groups_keep_the_write_order(&Server::on_disk("xfs", GI, ""), ["ext4", "ext4"], "thick", 200);
}

#[test]
fn so_do_those_from_views_and_with_one_block_volume() {
    let berth = Server::on_disk("xfs", 2 * GI, ",shareBlocks=false");
    groups_keep_the_write_order(&berth, ["block", "xfs"], "thick", 10);
    groups_keep_the_write_order(&berth, ["btrfs", "block"], "thin", 10);
}

#[test]
fn so_do_those_of_thick_and_of_thin_volumes_in_any_pool() {
    let berth = Server::with_pool("");
    let rounds = if is_soak() {
        200
    } else if is_emulated() {
        2
    } else {
        20
    };
    ["thick", "thin"]
        .iter()
        .for_each(|provisioning| groups_keep_the_write_order(&berth, ["ext4", "ext4"], provisioning, rounds));
}

#[test]
fn a_group_is_one_thing_with_one_time() {
    let sandbox = Arc::new(Sandbox::new());
    let mut berth = Server::serve(&sandbox, &["--pool", &sandbox.pool_flag(""), "--pool", "other=dir:other"]);
    let create = |name, pool| berth.create(&Spec::new(name, "block", MI).with("pool", pool)).unwrap().volume_id;
    let [a, b, c] = [("a", "default"), ("b", "other"), ("c", "default")].map(|(name, pool)| create(name, pool));
    let groups = race(4, |_| berth.group("moment", &[&a, &b]).unwrap());
    let group = &groups[0];
    assert!(groups.iter().all(|other| other == group) && group.snapshots.len() == 2);
    assert!(
        group
            .snapshots
            .iter()
            .all(|it| it.creation_time == group.creation_time && it.group_snapshot_id == group.group_snapshot_id)
    );

    refused(berth.group("moment", &[&a, &c]), AlreadyExists, &["another"]);
    refused(berth.group("other", &[&a, "unknown"]), NotFound, &["unknown"]);
    refused(berth.group("other", &[]), InvalidArgument, &["source_volume_ids"]);
    refused(berth.group("other", &[a.as_str(); 65]), InvalidArgument, &["at most 64"]);
    refused(
        berth.delete_snapshot(&group.snapshots[0].snapshot_id),
        InvalidArgument,
        &["\"moment\"", "delete the group"],
    );
    let part = csi::VolumeGroupSnapshot { snapshots: group.snapshots[..1].into(), ..group.clone() };
    refused(berth.get_group(&part), InvalidArgument, &["members"]);
    refused(berth.delete_group(&part), InvalidArgument, &["members"]);

    berth.delete(&a).unwrap();
    berth.crash_and_restart();
    assert_eq!((&berth.get_group(group).unwrap(), &berth.group("moment", &[&b, &a, &b]).unwrap()), (group, group));
    (0..2).for_each(|_| berth.delete_group(group).unwrap());
    refused(berth.get_group(group), NotFound, &["group snapshot"]);
    refused(berth.group("moment", &[&a, &b]), NotFound, &[]);
    assert!(berth.inventory().unwrap()[1].is_empty());
}

#[test]
fn a_group_with_an_unreadable_member_is_neither_whole_nor_deleted() {
    let mut berth = Server::with_pool("");
    let [a, b] = ["a", "b"].map(|name| berth.create(&Spec::new(name, "block", MI)).unwrap().volume_id);
    let group = berth.group("moment", &[&a, &b]).unwrap();
    fs::write(berth.file(&group.snapshots[0].snapshot_id, "record.json"), "torn").unwrap();
    berth.crash_and_restart();
    refused(berth.get_group(&group), Unavailable, &["unreadable"]);
    refused(berth.delete_group(&group), Unavailable, &["unreadable"]);
    assert_eq!(berth.on_disk_count(), 4);
}

#[test]
fn a_group_that_cannot_be_had_leaves_nothing() {
    for (filesystem, kinds) in [("xfs", ["block", "block"]), ("ext4", ["block", "ext4"])] {
        let berth = Server::on_disk(filesystem, GI, ",size=100Mi");
        let [a, b] = [0, 1].map(|index| volume(&berth, &index.to_string(), kinds[index], "thick"));
        refused(berth.group("moment", &[&a.id, &b.id]), FailedPrecondition, &["write order", "published"]);
        let large = berth.create(&Spec::new("large", "block", 50 * MI)).unwrap().volume_id;
        let room = berth.capacity(&[]);
        berth.unpublish(&a).unwrap();
        refused(berth.group("moment", &[&a.id, &large]), FailedPrecondition, &["no room"]);
        assert_eq!((berth.on_disk_count(), berth.capacity(&[])), (3, room));
        berth.delete(&large).unwrap();
        berth.group("moment", &[&a.id, &b.id]).unwrap();
    }
}

/// Returns the number of crashes.
fn crash_at_each_step(mut berth: Server, cuts_power: bool) -> usize {
    let [a, b] = ["a", "b"].map(|name| volume(&berth, name, "ext4", "thick"));
    berth.count_steps();
    let (sources, mut crashes) = ([a.id.as_str(), &b.id], 0);
    let mut survive = |berth: &mut Server, round, fatal, act: &dyn Fn(&Server) -> Result<(), tonic::Status>| {
        fs::write(berth.path("CRASH_AT"), format!("{round} {fatal}")).unwrap();
        let outcome = act(berth);
        fs::remove_file(berth.path("CRASH_AT")).unwrap();
        let has_crashed = outcome.is_err() || berth.inventory().is_err();
        if has_crashed {
            assert!(berth.wait().code().is_none(), "{outcome:?}");
            if cuts_power {
                berth.sandbox.cut_power("pool");
            }
            berth.start();
            [&a, &b].iter().for_each(|at| berth.mount(at));
            let (listed, stored) =
                (berth.snapshots(Default::default()).unwrap().0.len(), berth.inventory().unwrap()[1].len());
            assert!([(0, 0), (2, 2)].contains(&(listed, stored)), "step {fatal} left {listed} of {stored}");
            act(berth).unwrap();
            crashes += 1;
        }
        has_crashed
    };
    for fatal in 1.. {
        let in_create = survive(&mut berth, 1, fatal, &|berth| berth.group("moment", &sources).map(drop));
        let group = berth.group("moment", &sources).unwrap();
        let restored = berth.provide(&Spec::new("restored", "ext4", 0).from(&group.snapshots[fatal % 2].snapshot_id));
        assert_data(&restored.target, 1);
        berth.unmount(&restored);
        berth.delete(&restored.id).unwrap();
        let in_delete = survive(&mut berth, 2, fatal, &|berth| berth.delete_group(&group));
        assert_eq!(berth.on_disk_count(), 2);
        if !in_create && !in_delete {
            break;
        }
    }
    // Nothing has stayed frozen.
    [a, b].iter().for_each(|at| write_data(&at.target, 2).unwrap());
    crashes
}

fn all_or_nothing(cuts_power: bool) {
    for (filesystem, options) in [("xfs", ""), ("xfs", ",shareBlocks=false"), ("ext4", "")] {
        assert!(crash_at_each_step(Server::on_disk(filesystem, 400 * MI, options), cuts_power) > 20);
    }
}

#[test]
fn a_kill_at_any_step_leaves_all_or_nothing() {
    all_or_nothing(false);
}

#[test]
fn so_does_a_power_cut() {
    all_or_nothing(true);
}

#[test]
fn the_client_takes_shows_and_deletes_a_group() {
    let berth = Server::with_pool("");
    ["data", "log"].iter().for_each(|name| drop(berth.json(&["volume", "create", name, "--size", "8Mi", "--block"])));
    let group = berth.json(&["snapshot", "create", "nightly", "--volume", "data", "--volume", "log"]);
    assert_eq!(
        (&group["snapshots"][1]["name"], &group["snapshots"][1]["group"]),
        (&"nightly/log".into(), &group["id"])
    );
    assert_eq!(berth.json(&["snapshot", "get", "nightly"]), group);
    berth.json(&["volume", "create", "copy", "--from-snapshot", "nightly/data"]);
    berth.json(&["snapshot", "delete", group["id"].as_str().unwrap()]);
    assert_eq!(berth.json(&["snapshot", "list"]), serde_json::json!([]));
}
