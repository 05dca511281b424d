//! A copy goes on in the background: it holds up no call, outlives a crash, and ends when it must.

use std::{fs, thread};

use tonic::Code::*;

use crate::support::*;

const DATA_MI: u8 = 90;

/// Its thick volumes are copied from a view.
fn with_views() -> Server {
    match std::env::var("BERTH_TEST_POOL").is_ok_and(|kind| kind == "lvm") {
        true => Server::with_pool(",size=1Gi"),
        false => Server::on_disk("xfs", 2 * GI, ",size=1Gi,shareBlocks=false"),
    }
}

fn without_views() -> Server {
    Server::on_disk("ext4", 2 * GI, ",size=1Gi")
}

/// A copy of it takes half a minute.
fn slow_source(mut berth: Server) -> (Server, Mounted) {
    berth.slow_down();
    let source = berth.provide(&Spec::new("source", "ext4", 128 * MI));
    write_much(&source.target, DATA_MI, 1).unwrap();
    (berth, source)
}

/// Returns the one unfinished copy, once a part of it is durable.
fn await_progress(berth: &Server) -> own::Volume {
    let mut found = None;
    eventually("a part is copied", || {
        found =
            berth.inventory().unwrap().into_iter().flatten().find(|it| it.copying.is_some_and(|it| it.done_bytes > 0));
        found.is_some()
    });
    found.unwrap()
}

fn restore(berth: &Server, snapshot: &str) -> Mounted {
    berth.provide(&Spec::new("restored", "ext4", 0).from(snapshot))
}

/// None is refused, and the copy has not ended when all have.
fn use_in_every_way(berth: &Server, source: &Mounted) {
    await_progress(berth);
    berth.modify(&source.id, &[("keepDeletedFor", "1h")]).unwrap();
    berth.stats(source).unwrap();
    berth.unmount(source);
    berth.mount(source);
    write_much(&source.target, 8, 2).unwrap();
    await_progress(berth);
    berth.hurry();
}

#[test]
fn a_snapshot_is_answered_at_its_cut_and_holds_up_nothing() {
    let (berth, source) = slow_source(with_views());
    let cut = berth.begin_snapshot("moment", &source.id).unwrap();
    assert!(!cut.ready_to_use);
    assert_eq!(berth.snapshots(Default::default()).unwrap().0, std::slice::from_ref(&cut.snapshot_id));
    refused(berth.create(&Spec::new("early", "ext4", 0).from(&cut.snapshot_id)), Aborted, &["not whole yet"]);
    let shown = berth.json(&["snapshot", "get", "moment"]);
    assert!(shown["problem"].is_null() && shown["copying"]["totalBytes"] == 128 * MI, "{shown}");
    use_in_every_way(&berth, &source);
    assert_eq!(berth.snapshot("moment", &source.id).unwrap(), csi::Snapshot { ready_to_use: true, ..cut.clone() });
    assert_eq!(berth.on_disk_count(), 2);
    assert_much(&restore(&berth, &cut.snapshot_id).target, DATA_MI, 1);
}

#[test]
fn a_snapshot_whose_cut_comes_last_is_not_answered_before_it_and_holds_up_nothing() {
    let (berth, source) = slow_source(without_views());
    refused(berth.begin_snapshot("moment", &source.id), Aborted, &["\"moment\"", "not whole yet"]);
    assert!(berth.snapshots(Default::default()).unwrap().0.is_empty());
    use_in_every_way(&berth, &source);
    let restored = restore(&berth, &berth.snapshot("moment", &source.id).unwrap().snapshot_id);
    assert!(fs::read(data_file(&restored.target)).unwrap() == fs::read(data_file(&source.target)).unwrap());
}

#[test]
fn a_clone_holds_up_nothing() {
    for (berth, seed) in [(with_views(), 1), (without_views(), 2)] {
        let (berth, source) = slow_source(berth);
        let spec = Spec::new("clone", "ext4", 0).from(&source.id);
        refused(berth.create(&spec), Aborted, &["not whole yet"]);
        use_in_every_way(&berth, &source);
        assert_much(&berth.provide(&spec).target, 8, seed);
    }
}

#[test]
fn a_snapshot_that_is_cut_goes_on_unasked_after_a_reboot() {
    let (mut berth, source) = slow_source(with_views());
    let cut = berth.begin_snapshot("moment", &source.id).unwrap();
    write_much(&source.target, 8, 2).unwrap();
    await_progress(&berth);
    berth.kill();
    berth.hurry();
    berth.sandbox.drop_kernel_state();
    if !berth.is_on_lvm() {
        berth.sandbox.mount_disk("pool");
    }
    berth.start();
    let request = csi::GetSnapshotRequest { snapshot_id: cut.snapshot_id.clone() };
    let get = || call(berth.controller().get_snapshot(request.clone())).unwrap().snapshot.unwrap();
    eventually("it is ready", || get().ready_to_use);
    assert_eq!(get().creation_time, cut.creation_time);
    assert!(berth.log().contains("the copy goes on") && !berth.log().contains("done=0"));
    assert_much(&restore(&berth, &cut.snapshot_id).target, DATA_MI, 1);
}

#[test]
fn a_snapshot_that_is_not_cut_keeps_what_it_has_copied_and_drops_what_has_gone() {
    let (mut berth, source) = slow_source(without_views());
    refused(berth.begin_snapshot("moment", &source.id), Aborted, &[]);
    let id = await_progress(&berth).id;
    berth.crash_and_restart();
    berth.hurry();
    berth.modify(&source.id, &[("provisioning", "thin")]).unwrap();
    berth.unmount(&source);
    berth.mount(&source);
    fs::remove_file(data_file(&source.target)).unwrap();
    run("sh", &["-c", "sync -f $0 && fstrim $0", text(&source.target)]);
    berth.unmount(&source);
    assert_eq!(berth.snapshot("moment", &source.id).unwrap().snapshot_id, id);
    assert!(fs::read(berth.file(&id, "data.img")).unwrap() == fs::read(berth.file(&source.id, "data.img")).unwrap());
}

#[test]
fn a_snapshot_whose_view_is_lost_fails_for_good() {
    let (mut berth, source) = slow_source(with_views());
    let cut = berth.begin_snapshot("moment", &source.id).unwrap();
    if berth.is_on_lvm() {
        // More than its view has room for.
        write_much(&source.target, 96, 2).unwrap();
    } else {
        berth.kill();
        fs::remove_dir_all(berth.path("pool/views")).unwrap();
        berth.start();
    }
    for _ in 0..2 {
        refused(berth.snapshot("moment", &source.id), FailedPrecondition, &["never cut again", "view", "delete it"]);
        refused(
            berth.create(&Spec::new("restored", "ext4", 0).from(&cut.snapshot_id)),
            FailedPrecondition,
            &["failed"],
        );
        assert_holds(&berth.json(&["snapshot", "get", "moment"])["problem"], &["view"]);
        berth.crash_and_restart();
    }
    berth.delete_snapshot(&cut.snapshot_id).unwrap();
    assert_eq!(berth.on_disk_count(), 1);
}

#[test]
fn deleting_a_snapshot_stops_its_copy() {
    for berth in [with_views(), without_views()] {
        let (berth, source) = slow_source(berth);
        let (client, id) = (Client::clone(&berth), source.id.clone());
        let taking = thread::spawn(move || client.begin_snapshot("moment", &id));
        berth.delete_snapshot(&await_progress(&berth).id).unwrap();
        assert!(!taking.join().unwrap().is_ok_and(|snapshot| snapshot.ready_to_use));
        assert_eq!(berth.on_disk_count(), 1);
        berth.unmount(&source);
        berth.delete(&source.id).unwrap();
        berth.assert_nothing_is_left(GI);
    }
}

#[test]
fn a_source_grows_and_ends_under_a_view_which_survives_that_or_says_so() {
    let (mut berth, source) = slow_source(with_views());
    let first = berth.begin_snapshot("first", &source.id).unwrap().snapshot_id;
    berth.expand(&source.id, 160 * MI).unwrap();
    berth.slow_down();
    let second = berth.begin_snapshot("second", &source.id).unwrap().snapshot_id;
    refused(berth.delete(&source.id), FailedPrecondition, &["mounted"]);
    berth.unmount(&source);
    berth.delete(&source.id).unwrap();
    berth.hurry();
    for (name, id, cause) in [("first", first, "was expanded"), ("second", second, "was deleted")] {
        let outcome = berth.snapshot(name, &source.id);
        if berth.is_on_lvm() {
            refused(outcome, FailedPrecondition, &["cancelled", cause]);
        } else {
            assert_much(
                &berth.provide(&Spec::new(name, "ext4", 0).from(&outcome.unwrap().snapshot_id)).target,
                DATA_MI,
                1,
            );
        }
        berth.delete_snapshot(&id).unwrap();
    }
}

#[test]
fn so_does_one_whose_copy_still_waits_for_its_turn() {
    const TURNS: usize = 16;
    let mut berth = with_views();
    berth.slow_down();
    let source = berth.provide(&Spec::new("source", "block", 4 * MI));
    write_much(&source.target, 1, 1).unwrap();
    let earlier = berth.snapshot("earlier", &source.id).unwrap().snapshot_id;
    fs::write(berth.path("STALL"), "").unwrap();
    thread::scope(|scope| {
        for index in 0..TURNS {
            let (berth, restore) = (&berth, Spec::new(&index.to_string(), "block", 0).from(&earlier));
            let has_begun = move || berth.create(&restore).unwrap_err().message().contains("not whole yet");
            scope.spawn(|| eventually("a restore has begun", has_begun));
        }
    });
    assert!(!berth.begin_snapshot("queued", &source.id).unwrap().ready_to_use);
    berth.expand(&source.id, 8 * MI).unwrap();
    fs::remove_file(berth.path("STALL")).unwrap();
    let outcome = berth.snapshot("queued", &source.id);
    if berth.is_on_lvm() {
        refused(outcome, FailedPrecondition, &["never cut again", "cancelled", "was expanded"]);
    } else {
        assert_eq!(outcome.unwrap().size_bytes, 4 * MI);
    }
}

#[test]
fn a_copy_that_is_not_cut_follows_its_sources_growth_and_ends_with_it() {
    let (mut berth, source) = slow_source(without_views());
    refused(berth.begin_snapshot("grown", &source.id), Aborted, &[]);
    berth.expand(&source.id, 160 * MI).unwrap();
    berth.hurry();
    assert_eq!(berth.snapshot("grown", &source.id).unwrap().size_bytes, 160 * MI);

    berth.slow_down();
    refused(berth.begin_snapshot("late", &source.id), Aborted, &[]);
    berth.unmount(&source);
    berth.delete(&source.id).unwrap();
    refused(berth.snapshot("late", &source.id), FailedPrecondition, &["cancelled", "was deleted"]);
    assert_eq!(berth.on_disk_count(), 1);
}

#[test]
fn the_client_waits_for_a_whole_snapshot_while_a_metric_tells_the_rest() {
    let (mut berth, address) = (with_views(), new_address());
    berth.restart_with(&["--metrics-listen", &address]);
    let (berth, _source) = slow_source(berth);
    thread::scope(|scope| {
        let taking = scope.spawn(|| berth.json(&["snapshot", "create", "moment", "--volume", "source"]));
        await_progress(&berth);
        assert!(has_sample(&http_get(&address, "/metrics").unwrap(), &["berth_copy_remaining_bytes", "moment"]));
        assert!(!taking.is_finished());
        berth.hurry();
        assert!(taking.join().unwrap()["copying"].is_null());
    });
}
