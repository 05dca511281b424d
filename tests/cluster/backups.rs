//! Backups through a controller, which needs no keys of its own.

use tonic::Code::*;

use crate::{Cluster, block, node_of, support::*};

#[test]
fn a_backup_is_restored_listed_and_deleted_with_its_node_dead() {
    let (s3, mut cluster) = (S3::start(), Cluster::start(&["64Mi", "64Mi", "128Mi"]));
    cluster.nodes[..2].iter_mut().for_each(|node| node.restart_with(&["--store", &s3.flag()]));
    let (spec, log) = (block("data", 8).on(&["a"], &[]), block("log", 1).on(&["a"], &[]));
    let [id, log] = [&spec, &log].map(|spec| cluster.controller.create_patiently(spec).unwrap().volume_id);
    let at = cluster.nodes[0].provide(&spec);
    write_data(&at.target, 2).unwrap();
    cluster.nodes[0].unmount(&at);
    let backup = cluster.controller.back_up("nightly", &id).unwrap();
    let group = cluster.controller.back_up_group("both", &[&id, &log]).unwrap();
    eventually("the controller has heard", || {
        cluster.controller.json(&["volume", "list"])[0]["backups"]["last"].is_string()
    });
    cluster.nodes[0].kill();
    cluster.await_node("a", false);
    cluster.await_node("b", true);

    // The node with the most room has no store.
    let controller = &cluster.controller;
    let restore = block("copy", 8).from(&backup.snapshot_id);
    let copy = controller.create_patiently(&restore).unwrap();
    assert_eq!((node_of(&copy), &controller.get(&copy.volume_id).unwrap().0), ("b", &copy));
    assert_data(&cluster.nodes[1].provide(&restore).target, 2);
    refused(
        controller.create(&block("x", 8).from(&backup.snapshot_id).on(&["c"], &[])),
        FailedPrecondition,
        &["not known here"],
    );
    assert_eq!(controller.back_up("nightly", &id).unwrap(), backup);
    refused(controller.back_up("later", &id), Unavailable, &["cannot be reached"]);
    assert_eq!(controller.back_up_group("both", &[&id, &log]).unwrap(), group);
    assert_eq!(controller.json(&["store", "check", "far"]).as_array().unwrap().len(), 3);
    assert_eq!(controller.json(&["snapshot", "delete", "nightly"])["id"], backup.snapshot_id);

    // Given the store, it needs no node at all.
    cluster.nodes[1].kill();
    refused(cluster.controller.get_group(&group), Unavailable, &[]);
    cluster.controller.restart_with(&["--store", &s3.flag()]);
    assert_eq!(cluster.controller.json(&["snapshot", "list", "--store", "far"]).as_array().unwrap().len(), 2);
    assert!(cluster.controller.get_group(&group).unwrap().ready_to_use);
    refused(cluster.controller.delete_snapshot(&group.snapshots[0].snapshot_id), InvalidArgument, &["group"]);
    cluster.controller.delete_group(&group).unwrap();
    s3.assert_no_backup_is_left();
}

#[test]
fn a_backup_that_only_a_dead_node_knows_of_is_neither_absent_nor_deleted() {
    let (s3, mut cluster) = (S3::start(), Cluster::start(&["64Mi", "64Mi"]));
    let proxy = S3Proxy::before(&s3);
    cluster.nodes.iter_mut().for_each(|node| node.restart_with(&["--store", &s3.flag_at(&proxy.address)]));
    let id = cluster.controller.create_patiently(&block("data", 1).on(&["a"], &[])).unwrap().volume_id;
    proxy.give(Fate::Hold, &["PUT", "/names/"]);
    let backup = cluster.controller.begin_backup("nightly", &id).unwrap().snapshot_id;
    cluster.nodes[0].kill();
    cluster.await_node("a", false);
    let by_id = csi::ListSnapshotsRequest { snapshot_id: backup.clone(), ..Default::default() };
    refused(cluster.controller.snapshots(by_id), Unavailable, &["the node a"]);
    refused(cluster.controller.delete_snapshot(&backup), Unavailable, &["the node a"]);
    proxy.heal();
    cluster.nodes[0].start();
    assert_eq!(cluster.controller.back_up_patiently("nightly", &id), backup);
}

#[test]
fn one_that_a_check_finds_spoiled_is_no_longer_its_volumes_last() {
    let (s3, mut cluster) = (S3::start(), Cluster::start(&["64Mi"]));
    cluster.nodes[0].restart_with(&["--store", &s3.flag()]);
    cluster.controller.restart_with(&["--store", &s3.flag()]);
    cluster.await_node("a", true);
    let node = &cluster.nodes[0];
    let at = node.provide(&block("data", 4));
    let last = || node.json(&["volume", "get", "data"])["backups"]["last"].take();
    let sound = node.back_up("empty", &at.id).unwrap().snapshot_id;
    // The controller checks by itself, and the node hears of it all the same.
    for (seed, checker) in [(1, node), (2, &cluster.controller)] {
        write_noise(&at.target, 0, MI, seed);
        let spoiled = node.back_up(&format!("spoiled-{seed}"), &at.id).unwrap().snapshot_id;
        eventually("it is the last", || last() == spoiled);
        s3.remove(&s3.objects().into_iter().max_by_key(|(_, size)| *size).unwrap().0);
        assert!(!checker.berth(&["store", "check", "far"]).status.success());
        assert_eq!(last(), sound);
    }
}
