//! A schedule follows its volume, and tells its claim.

use super::Lab;
use crate::support::*;

#[test]
fn a_schedule_goes_on_after_a_move_and_shows_in_events() {
    let (s3, mut lab) = (S3::start(), Lab::start(&["64Mi", "64Mi"], &[]));
    let proxy = S3Proxy::before(&s3);
    lab.nodes.iter_mut().for_each(|node| node.restart_with(&["--store", &s3.flag_at(&proxy.address)]));
    ["a", "b"].iter().for_each(|node| lab.await_node(node, true));
    let volume = lab.provision("data", 8, "durability", "a");
    let at = lab.mount(0, &volume);
    write_noise(&at.target, 0, 4 * MI, 1);
    lab.nodes[0].unmount(&at);
    proxy.give(Fate::Hold, &["PUT", "/data/"]);
    lab.controller.modify(&volume.1, &[("backupStore", "far"), ("backupEvery", "2s"), ("backupKeep", "1")]).unwrap();
    eventually("its progress shows", || !lab.api.events("BackingUp").is_empty());
    assert_eq!(lab.controller.json(&["sweep", "--dry-run"]), serde_json::json!([]));
    proxy.heal();
    eventually("its end shows", || !lab.api.events("BackupStored").is_empty());

    proxy.take_sent();
    lab.mount(1, &volume);
    let nodes = || {
        lab.controller
            .json(&["snapshot", "list", "--store", "far"])
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["node"].clone())
            .collect::<Vec<_>>()
    };
    eventually("the new node's backup has replaced the old one's", || nodes() == ["b"]);
    assert!(proxy.take_sent() < MI);
    proxy.give(Fate::Backdate, &[]);
    eventually("a failure shows", || lab.api.events("BackupFailed").iter().any(|message| message.contains("clock")));
}

#[test]
fn the_empty_volume_that_replaces_a_lost_one_never_crowds_out_its_backups() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    std::fs::create_dir(lab.controller.path("share")).unwrap();
    lab.nodes.iter_mut().for_each(|node| node.restart_with(&["--store", "far=dir:share"]));
    ["a", "b"].iter().for_each(|node| lab.await_node(node, true));
    let spec = crate::block("data", 4).with("failover", "availability").on(&["a"], &[]);
    let spec = spec.with("csi.storage.k8s.io/pvc/namespace", "default").with("csi.storage.k8s.io/pvc/name", "data");
    let created = lab.controller.create(&spec).unwrap();
    lab.api.bind("data", &created);
    let volume = (spec, created.volume_id);
    lab.fill(0, &volume, 1);
    lab.controller.modify(&volume.1, &[("backupStore", "far"), ("backupEvery", "1s"), ("backupKeep", "1")]).unwrap();
    let made_on = |lab: &Lab, node: &str| -> Vec<_> {
        let all = lab.nodes[1].json(&["snapshot", "list", "--store", "far"]).as_array().unwrap().clone();
        all.iter().filter(|it| it["node"] == node && it["ready"] == true).map(|it| it["id"].clone()).collect()
    };
    eventually("it has a backup", || !made_on(&lab, "a").is_empty());
    super::failover::lose(&mut lab, 0);
    assert!(is_all_zeros(&lab.mount(1, &volume).target));
    eventually("the new one has a backup", || !made_on(&lab, "b").is_empty());
    let first = made_on(&lab, "b").remove(0);
    eventually("retention has run", || !made_on(&lab, "b").contains(&first));
    let recovery = lab.nodes[1].berth(&["store", "recover", "far", "--claim", "default/data"]);
    assert_holds(String::from_utf8_lossy(&recovery.stderr), &["several volumes", "--until"]);
    let rescued = crate::block("rescued", 4).from(made_on(&lab, "a")[0].as_str().unwrap());
    assert_data(&lab.nodes[1].provide(&rescued).target, 1);
}
