//! A pool that cannot hold a snapshot still has its volumes backed up.

use tonic::Code::*;

use super::*;

/// The volume's pool is booked to the last byte.
fn back_up_under_a_writer(berth: &Server) {
    let at = berth.provide(&Spec::new("data", "ext4", 32 * MI));
    write_much(&at.target, 9, 1).unwrap();
    let filler = berth.create(&Spec::new("filler", "block", berth.capacity(&[]))).unwrap().volume_id;
    refused(berth.snapshot_with("moment", &at.id, &[("provisioning", "thin")]), FailedPrecondition, &["no room"]);
    let backups = ["first", "second"].map(|name| while_counting(&at.target, || berth.back_up(name, &at.id).unwrap()));
    assert_eq!(berth.on_disk_count(), 2);
    berth.delete(&filler).unwrap();
    for backup in backups.map(|it| it.snapshot_id) {
        let copy = berth.provide(&Spec::new("copy", "ext4", 0).from(&backup));
        assert_untorn(&copy.target);
        berth.unmount(&copy);
        berth.delete(&copy.id).unwrap();
    }
}

#[test]
fn from_a_view_in_any_pool() {
    back_up_under_a_writer(&serve(None, ",size=64Mi", SHARE));
}

#[test]
fn from_a_reflink_and_from_a_disk_that_is_full() {
    back_up_under_a_writer(&serve(Some("xfs"), ",size=64Mi", SHARE));
    back_up_under_a_writer(&serve(Some("xfs"), "", SHARE));
}

#[test]
fn the_last_base_gives_way_to_the_next() {
    let berth = serve(Some("xfs"), ",size=28Mi", SHARE);
    let at = volume_with_noise(&berth, "data", 16 * MI, 8 * MI);
    for (name, seed) in [("first", 2), ("second", 3)] {
        write_noise(&at.target, 0, MI, seed);
        let id = berth.back_up(name, &at.id).unwrap().snapshot_id;
        assert_eq!(
            berth.json(&["snapshot", "list"]).as_array().unwrap().iter().map(|it| &it["backup"]).collect::<Vec<_>>(),
            [&id]
        );
    }
}

#[test]
fn a_group_goes_on_after_a_kill_and_sends_nothing_twice() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let mut berth = serve(Some("ext4"), ",size=64Mi", &s3.flag_at(&proxy.address));
    let both = ["data", "log"].map(|name| volume_with_noise(&berth, name, 32 * MI, 8 * MI));
    let (ids, expected) = (both.each_ref().map(|at| at.id.as_str()), fs::read(&both[0].target).unwrap());
    both.iter().for_each(|at| berth.unmount(at));
    let count = std::sync::atomic::AtomicUsize::new(0);
    // One member is whole, and the other is not.
    proxy.set(move |line| {
        let is_last = line.starts_with("PUT") && line.contains(".manifest");
        if is_last && count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) > 0 { Fate::Hold } else { Fate::Pass }
    });
    let client = Client::clone(&berth);
    std::thread::scope(|scope| {
        scope.spawn(|| client.back_up_group("nightly", &ids).unwrap_err());
        proxy.await_held();
        berth.kill();
    });
    proxy.give(Fate::Drop, &[]);
    std::thread::sleep(std::time::Duration::from_millis(200));
    proxy.heal();
    proxy.take_sent();
    berth.start();
    let group = berth.back_up_group("nightly", &ids).unwrap();
    assert_eq!((proxy.take_sent() / MI, group.snapshots[0].creation_time), (8, group.snapshots[1].creation_time));
    berth.delete(ids[0]).unwrap();
    group.snapshots.iter().for_each(|member| assert!(restored(&berth, &member.snapshot_id) == expected));
}

#[test]
fn a_block_volume_that_is_written_to_meanwhile_is_refused_and_leaves_nothing() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let berth = serve(Some("ext4"), ",size=16Mi", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 16 * MI, 4 * MI);
    proxy.give(Fate::Hold, &["PUT", "/data/"]);
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| berth.back_up("nightly", &at.id));
        proxy.await_held();
        write_noise(&at.target, 0, MI, 2);
        proxy.heal();
        refused(backup.join().unwrap(), FailedPrecondition, &["written to during the copy"]);
    });
    s3.assert_no_backup_is_left();
}
