//! What a volume rewrites round after round is not shared with its base, and is still sent rightly.

use std::path::Path;

use tonic::Code::*;

use super::*;

/// The MiB of its file that a write would have to move.
fn shared(agent: &Agent, id: &str) -> i64 {
    shared_size(&agent.file(id, "data.img")) / MI
}

fn base(agent: &Agent) -> own::Volume {
    let [_, mut snapshots, _] = agent.inventory().unwrap();
    assert_eq!(snapshots.len(), 1, "{snapshots:?}");
    snapshots.remove(0)
}

/// In use, with 16 MiB of data that its standby has, and of which its base is trimmed.
fn followed([a, b]: &[Agent; 2], provisioning: &str) -> Mounted {
    let spec = with_standby("block", 32 * MI).with("provisioning", provisioning);
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    write_noise(&at.target, 0, 16 * MI, 0);
    a.round(&at.id, b).unwrap();
    assert_eq!(shared(a, &at.id), 0);
    at
}

/// Returns the MiB sent.
#[track_caller]
fn round([a, b]: &[Agent; 2], at: &Mounted) -> f64 {
    let sent = a.sent_during(|| a.round(&at.id, b).unwrap());
    assert!(b.bytes_of(&standby_id(&at.id)) == a.bytes_of(&at.id), "the standby differs");
    sent
}

fn discard(device: &Path, offset: i64) {
    run("blkdiscard", &["-f", "-o", &offset.to_string(), "-l", &MI.to_string(), text(device)]);
}

#[test]
fn it_is_written_in_place_until_it_cools_and_only_its_changes_are_sent() {
    let agents = on_xfs("");
    let (at, a) = (followed(&agents, "thick"), &agents[0]);
    for seed in 1..5 {
        write_noise(&at.target, 2 * MI, 4 * MI, seed);
        let read = a.counted("rchar");
        assert_eq!(round(&agents, &at), 4.0);
        assert!(a.counted("rchar") - read < 18 << 20, "it has read the hot parts twice");
    }
    assert_eq!(shared(a, &at.id), 12);

    // One page where it is hot, and one where it is not.
    [3 * MI + 8192, 9 * MI].into_iter().for_each(|offset| write_noise(&at.target, offset, 8192, 9));
    assert_eq!((round(&agents, &at) * 128.0, shared(a, &at.id)), (2.0, 12));
    assert_eq!([(); 3].map(|()| round(&agents, &at)), [0.0; 3]);
    assert_eq!(shared(a, &at.id), 16);
}

#[test]
fn a_discard_reaches_the_standby_with_the_digests_and_without() {
    let mut agents = on_xfs("");
    let at = followed(&agents, "thin");
    discard(&at.target, MI);
    assert_eq!(round(&agents, &at), 0.0);
    discard(&at.target, 3 * MI);
    agents[0].crash_and_restart();
    assert_eq!(round(&agents, &at), 14.0);
    assert_eq!(round(&agents, &at), 0.0);
}

#[test]
fn no_more_is_trimmed_than_a_round_has_time_to_read() {
    let (agents, spec) = (Agent::pair_on("xfs", 2 * GI, ""), with_standby("block", 512 * MI));
    let [a, b] = &agents;
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    let output = format!("of={}", text(&at.target));
    run("sh", &["-c", "yes | dd $0 bs=1M count=512 iflag=fullblock oflag=direct status=none", &output]);
    a.round(&at.id, b).unwrap();
    assert_eq!(shared(a, &at.id), 12);
}

#[test]
fn a_trimmed_base_is_never_taken_for_the_data() {
    let agents = on_xfs("");
    let (at, a) = (followed(&agents, "thick"), &agents[0]);
    let base = base(a);
    assert_eq!(base.problem, "");
    let restore = Spec::new("copy", "block", 32 * MI).from(&base.id);
    refused(a.create(&restore), FailedPrecondition, &["only what the next round", "take one of the volume"]);
    assert_holds(fs::read_to_string(a.file(&base.id, "record.json")).unwrap(), &[r#""format":2"#, "trimmedSnapshot"]);
    a.delete_snapshot(&base.id).unwrap();
    assert_eq!(round(&agents, &at), 0.0);
}

#[test]
fn a_controller_that_lags_costs_no_base_and_a_standby_that_lags_gets_a_new_snapshot() {
    let mut agents = on_xfs("");
    let at = followed(&agents, "thick");
    let (earlier, kept) = (agents[1].standby(&at.id).unwrap(), agents[1].path("kept"));
    let dir = agents[1].file(&standby_id(&at.id), "");
    run("cp", &["-a", text(&dir), text(&kept)]);
    write_noise(&at.target, 0, MI, 1);
    round(&agents, &at);

    let (before, [a, b]) = (base(&agents[0]).id, &mut agents);
    b.follow(a.cut_round_after(&at.id, earlier).unwrap()).unwrap();
    assert_eq!(base(a).id, before);

    b.kill();
    run("cp", &["-aT", text(&kept), text(&dir)]);
    b.start();
    refused(a.round(&at.id, b), Unavailable, &["has served another standby"]);
    assert_eq!(round(&agents, &at), 1.0);
}

/// So many that the first are sent while the last are still being listed.
#[test]
fn thousands_of_scattered_changes_reach_the_standby_and_no_more() {
    let mut agents = on_xfs("");
    let (a, spec) = (&agents[0], with_standby("block", 64 * MI).with("provisioning", "thin"));
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    write_noise(&at.target, 0, 64 * MI, 0);
    (0..5).for_each(|_| _ = round(&agents, &at));
    let hot = [1, 30, 62];
    hot.into_iter().for_each(|mebibyte| write_noise(&at.target, mebibyte * MI, MI, 1));
    assert_eq!((round(&agents, &at), shared(a, &at.id)), (3.0, 61));

    let file = format!("--filename={}", text(&at.target));
    run("fio", &["--name=gaps", "--rw=write:28k", "--bs=4k", "--direct=1", "--io_size=8M", &file]);
    // Both files then have a hole there, and with no digests only the base's record tells of the change.
    hot.into_iter().for_each(|mebibyte| discard(&at.target, mebibyte * MI));
    agents[0].crash_and_restart();
    assert_eq!(round(&agents, &at), 61.0 / 8.0);
}
