//! Freeing space beside other work, which here is a second cluster's.

use std::thread;

use tonic::Code::*;

use super::*;

struct Two {
    /// It has the volume, and reaches the store through the proxy.
    near: Server,
    far: Server,
    proxy: S3Proxy,
    s3: S3,
    at: Mounted,
    first: String,
}

fn two_clusters() -> Two {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let (near, far) = (serve(Some("xfs"), "", &s3.flag_at(&proxy.address)), serve(None, "", &s3.flag()));
    let at = volume_with_noise(&near, "data", 8 * MI, 4 * MI);
    let first = near.back_up("first", &at.id).unwrap().snapshot_id;
    eventually("the backup's job has ended", || near.json(&["volume", "get", "data"])["backups"]["running"].is_null());
    Two { near, far, proxy, s3, at, first }
}

#[test]
fn a_parent_can_be_deleted_at_any_step_of_the_next_backup() {
    let Two { near, far, proxy, s3, at, first: mut parent } = two_clusters();
    let steps: [&[&str]; 6] = [
        &["PUT", "/names/"],
        &["PUT", ".record"],
        &["PUT", ".progress"],
        &["GET", "/data/"],
        &["PUT", "/data/"],
        &["PUT", ".manifest"],
    ];
    for (step, seed) in steps.into_iter().zip(2..) {
        write_noise(&at.target, MI, MI, seed);
        proxy.give(Fate::Hold, step);
        near.begin_backup(&seed.to_string(), &at.id).unwrap();
        proxy.await_held();
        far.delete_snapshot(&parent).unwrap();
        proxy.heal();
        parent = near.back_up(&seed.to_string(), &at.id).unwrap().snapshot_id;
        assert!(restored(&far, &parent) == fs::read(&at.target).unwrap(), "at {step:?}");
        eventually("the parent's space is free", || s3.size() >> 20 == 4);
    }
}

#[test]
fn a_backup_that_begins_while_space_is_freed_loses_nothing() {
    let Two { near, far, proxy, at, first, s3: _s3 } = two_clusters();
    // The deleting side goes through the proxy here.
    let spec = Spec::new("copy", "block", 0).from(&first);
    let copy = far.provide(&spec);
    let [old, kept] = ["old", "kept"].map(|name| far.back_up(name, &copy.id).unwrap().snapshot_id);
    proxy.give(Fate::Hold, &["list-type", "data%2F0"]);
    thread::scope(|scope| {
        let deletion = scope.spawn(|| near.delete_snapshot(&old));
        proxy.await_held();
        write_noise(&copy.target, 0, 2 * MI, 2);
        let new = far.back_up("new", &copy.id).unwrap().snapshot_id;
        proxy.heal();
        deletion.join().unwrap().unwrap();
        assert!(restored(&far, &new) == fs::read(&copy.target).unwrap());
    });
    assert!(restored(&far, &kept) == fs::read(&at.target).unwrap());
}

#[test]
fn a_restore_keeps_a_deleted_backup_until_it_ends_even_across_a_kill() {
    let Two { mut near, far, proxy, s3, at, first } = two_clusters();
    let (spec, client) = (Spec::new("copy", "block", 0).from(&first), Client::clone(&near));
    proxy.give(Fate::Hold, &["GET", "/data/"]);
    thread::scope(|scope| {
        scope.spawn(|| client.create(&spec).unwrap_err());
        proxy.await_held();
        far.delete_snapshot(&first).unwrap();
        refused(far.create(&spec), NotFound, &[]);
        near.crash_and_restart();
    });
    proxy.heal();
    assert!(fs::read(near.provide(&spec).target).unwrap() == fs::read(&at.target).unwrap());
    eventually("its space is free", || s3.objects().len() == 1);
}

#[test]
fn so_does_one_that_waits_for_its_turn_and_none_that_was_refused() {
    let Two { near, far, proxy, s3, at, first } = two_clusters();
    let specs = ["a", "b", "c", "d"].map(|name| Spec::new(name, "block", 0).from(&first));
    refused(near.create(&Spec::new("too large", "block", 100 * GI).from(&first)), ResourceExhausted, &[]);
    proxy.give(Fate::Hold, &["GET", "/data/"]);
    race(specs.len(), |index| refused(near.create(&specs[index]), Aborted, &["not whole yet"]));
    far.delete_snapshot(&first).unwrap();
    proxy.heal();
    specs
        .iter()
        .for_each(|spec| assert!(fs::read(near.provide(spec).target).unwrap() == fs::read(&at.target).unwrap()));
    eventually("its space is free", || s3.objects().len() == 1);
}

#[test]
fn a_running_backup_can_be_deleted_from_either_side() {
    let Two { near, far, proxy, s3, at, first } = two_clusters();
    far.delete_snapshot(&first).unwrap();
    for (name, deleter) in [("second", &far), ("third", &near)] {
        proxy.give(Fate::Hold, &["PUT", "/data/"]);
        let backup = near.begin_backup(name, &at.id).unwrap();
        proxy.await_held();
        assert!(!backup.ready_to_use && listed(&far)[0]["ready"] == false);
        refused(far.create(&Spec::new("copy", "block", 0).from(&backup.snapshot_id)), Unavailable, &["not whole yet"]);
        deleter.delete_snapshot(&backup.snapshot_id).unwrap();
        proxy.give(if name == "second" { Fate::Pass } else { Fate::Drop }, &["PUT", "/data/"]);
        eventually("its snapshot is gone", || {
            near.json(&["snapshot", "list"]).as_array().unwrap().iter().all(|it| it["name"] != name)
        });
        s3.assert_no_backup_is_left();
    }
}

#[test]
fn a_failed_listing_deletes_nothing() {
    let Two { near, far, proxy, s3, at, first } = two_clusters();
    write_noise(&at.target, 0, MI, 2);
    let second = near.back_up("second", &at.id).unwrap().snapshot_id;
    let data = || s3.objects().into_iter().filter(|(key, _)| key.contains("/data/")).count();
    let before = data();
    for (fate, words) in [(Fate::TruncateAnswer, &["list-type", "backups"][..]), (Fate::SlowDown, &["GET", "/data/"])] {
        proxy.give(fate, words);
        refused(near.delete_snapshot(&first), Unavailable, &["the store \"far\""]);
        assert_eq!(data(), before);
    }
    proxy.heal();
    near.delete_snapshot(&first).unwrap();
    assert!(data() == before - 2 && restored(&far, &second) == fs::read(&at.target).unwrap());
}
