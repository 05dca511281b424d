//! Backups that nobody asks for, and their retention.

use serde_json::json;
use tonic::Code::*;

use super::*;

fn scheduled(berth: &Server) -> Vec<Value> {
    listed(berth).into_iter().filter(|it| it["scheduled"] == true && it["ready"] == true).collect()
}

#[test]
fn retention_counts_only_good_scheduled_backups_and_outlasts_the_volume() {
    let (mut berth, metrics) = (serve(Some("xfs"), "", SHARE), new_address());
    berth.restart_with(&["--metrics-listen", &metrics]);
    let at = volume_with_noise(&berth, "data", 4 * MI, 2 * MI);
    let manual = berth.back_up("manual", &at.id).unwrap().snapshot_id;
    berth.modify(&at.id, &[("backupStore", " far"), ("backupEvery", "1s"), ("backupKeep", "2")]).unwrap();
    eventually("two are made", || scheduled(&berth).len() == 2);
    let oldest = scheduled(&berth).remove(0);
    write_noise(&at.target, 0, MI, 2);
    berth.crash_and_restart();
    eventually("the oldest has given way", || {
        Some(scheduled(&berth)).is_some_and(|all| all.len() == 2 && !all.contains(&oldest))
    });

    // While the store is away nothing is removed, and the cause shows.
    fs::rename(berth.path("share"), berth.path("away")).unwrap();
    eventually("it fails", || berth.json(&["volume", "get", "data"])["backups"]["failure"].is_string());
    assert_holds(berth.finding("backups"), &["warning", "share"]);
    assert_eq!(berth.finding("store far")["level"], "failure");
    assert!(!berth.get(&at.id).unwrap().1.abnormal);
    fs::rename(berth.path("away"), berth.path("share")).unwrap();
    berth.modify(&at.id, &[("backupKeep", "1")]).unwrap();
    eventually("one is left", || scheduled(&berth).len() == 1 && berth.finding("backups")["level"] == "ok");
    let text = http_get(&metrics, "/metrics").unwrap();
    for name in [
        "volume_last_backup_timestamp_seconds",
        "volume_backup_due_timestamp_seconds",
        "volume_backup_interval_seconds",
    ] {
        assert!(has_sample(&text, &[name, "volume=\"data\""]), "{name}");
    }

    berth.modify(&at.id, &[("backupEvery", "0")]).unwrap();
    let expected = fs::read(&at.target).unwrap();
    berth.unmount(&at);
    eventually("the volume is deleted", || berth.delete(&at.id).is_ok());
    eventually("nothing of it is left here", || berth.on_disk_count() == 0);
    assert!(restored(&berth, scheduled(&berth).pop().unwrap()["id"].as_str().unwrap()) == expected);
    assert!(restored(&berth, &manual)[..1 << 20] == noise(MI, 1));
}

#[test]
fn a_snapshot_that_cannot_be_read_does_not_end_the_schedule() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let mut berth = serve(Some("xfs"), "", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 4 * MI, 2 * MI);
    proxy.give(Fate::Hold, &["PUT", "/data/"]);
    berth.modify(&at.id, &[("backupStore", "far"), ("backupEvery", "1h")]).unwrap();
    proxy.await_held();
    let snapshot = berth.json(&["snapshot", "list"])[0]["id"].take();
    berth.kill();
    fs::write(berth.file(snapshot.as_str().unwrap(), "data.img"), "").unwrap();
    proxy.give(Fate::Drop, &["PUT", "/data/"]);
    berth.start();
    eventually("it is given up", || berth.on_disk_count() == 1 && listed(&berth).is_empty());
    eventually("the cause shows", || berth.finding("backups").to_string().contains("damaged"));
    // A change ends the pause after such a failure.
    proxy.heal();
    berth.modify(&at.id, &[("backupEvery", "2h")]).unwrap();
    eventually("the next is whole", || scheduled(&berth).len() == 1);
}

#[test]
fn a_restart_brings_no_backup_early_and_a_new_store_gets_one_at_once() {
    let mut berth = serve(None, "", SHARE);
    let spec = Spec::new("data", "ext4", 16 * MI).with("backupStore", "far").with("backupEvery", "24h");
    let id = berth.create(&spec).unwrap().volume_id;
    let shown = berth.parameters(&id);
    assert_eq!([&shown["backupStore"], &shown["backupKeep"]], [&json!("far"), &json!("7")]);
    eventually("the first is noted", || berth.json(&["volume", "get", "data"])["backups"]["last"].is_string());
    fs::create_dir(berth.path("other")).unwrap();
    berth.restart_with(&["--store", "near=dir:other"]);
    // A volume that is due tells that the schedule has looked at both.
    berth.create(&Spec(csi::CreateVolumeRequest { name: "later".into(), ..spec.0.clone() })).unwrap();
    eventually("the later one has its first", || scheduled(&berth).iter().any(|it| it["volume"] == "later"));
    berth.modify(&id, &[("backupStore", "near")]).unwrap();
    eventually("the new store has one", || {
        berth.json(&["snapshot", "list", "--store", "near", "--volume", "data"])[0]["ready"] == true
    });
    assert_eq!((listed(&berth).len(), berth.create(&spec).unwrap().volume_id), (2, id));
}

#[test]
fn a_schedule_that_cannot_work_is_infeasible_and_changes_nothing() {
    let berth = serve(None, "", SHARE);
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    let before = berth.parameters(&id);
    assert!(before["backupEvery"].is_null());
    for (key, value, cause) in [
        ("backupStore", "fra", "did you mean \"far\""),
        ("backupStore", "s3://bucket", "a store's name"),
        ("backupEvery", "1h", "no backupStore"),
        ("backupEvery", "daily", "a duration"),
        ("backupKeep", "0", "always kept"),
        ("backupKeep", "1001", "1 to 1000"),
    ] {
        refused(berth.modify(&id, &[(key, value), ("keepDeletedFor", "1h")]), InvalidArgument, &[key, cause]);
        refused(berth.create(&Spec::new("other", "block", MI).with(key, value)), InvalidArgument, &[key, cause]);
    }
    assert_eq!((berth.parameters(&id), berth.ids().len()), (before.clone(), 1));
    berth.modify(&id, &[("backupStore", "far"), ("backupEvery", "1h")]).unwrap();
    refused(berth.modify(&id, &[("backupStore", "")]), InvalidArgument, &["no backupStore"]);
    berth.modify(&id, &[("backupStore", ""), ("backupEvery", "0")]).unwrap();
    assert_eq!(berth.parameters(&id), before);
}
