//! What becomes of volumes whose node is away, lost, or back.

use std::{fs, thread, time::Duration};

use serde_json::json;
use tonic::Code::*;

use super::Lab;
use crate::{block, support::*};

/// Lets the grace period of one second pass, more than once.
pub fn outlast_the_grace_period() {
    thread::sleep(Duration::from_millis(2500));
}

#[test]
fn a_node_is_lost_only_when_it_is_silent_and_the_api_server_says_so() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let (volume, pinned) = (lab.provision("cache", 4, "availability", "a"), lab.provision("pinned", 1, "pinned", "a"));
    lab.fill(0, &volume, 1);
    let nothing_is_given_up = |lab: &Lab| {
        outlast_the_grace_period();
        refused(lab.nodes[1].stage(&lab.at(1, &volume)), Unavailable, &[]);
        refused(lab.controller.delete(&volume.1), Unavailable, &[]);
        refused(lab.controller.delete(&pinned.1), Unavailable, &[]);
        assert!(lab.nodes[1].ids().is_empty());
    };
    lab.nodes[0].kill();
    lab.cordon("a", true);
    lab.api.patch(NODES, "a/status", json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
    nothing_is_given_up(&lab);
    // The watch shows the deletion, and no uncached read confirms it.
    lab.api.inject(|request| request.starts_with("GET /api/v1/nodes?").then_some(Fault::Status(500)));
    lab.api.delete(NODES, "a");
    nothing_is_given_up(&lab);

    // With its agent in reach, even a deleted node hands the data over.
    lab.nodes[0].start();
    lab.await_node("a", true);
    lab.api.heal();
    outlast_the_grace_period();
    assert_data(&lab.mount(1, &volume).target, 1);
    assert!(lab.api.events("VolumeReplaced").is_empty());
}

pub fn lose(lab: &mut Lab, node: usize) {
    lab.nodes[node].kill();
    lab.api.delete(NODES, super::NAMES[node]);
}

#[test]
fn the_whole_copy_of_a_move_whose_owner_is_lost_is_never_erased() {
    for failover in ["availability", "durability"] {
        let mut lab = Lab::start(&["64Mi", "64Mi", "64Mi"], &[]);
        let volume = lab.provision("data", 4, failover, "a");
        lab.interrupt_move(&volume, "Adopt");
        lose(&mut lab, 0);
        lab.controller.start();
        lab.await_node("b", true);
        match failover {
            "availability" => drop(lab.mount(2, &volume)),
            _ => eventually("it is deleted", || lab.controller.delete(&volume.1).is_ok()),
        }
        eventually("b has given it up", || lab.nodes[1].ids().is_empty());
        let kept = lab.controller.json(&["volume", "undelete", "data", "--as", "rescued"]);
        assert_data(&lab.mount(1, &(volume.0.clone(), kept["id"].as_str().unwrap().into())).target, 1);
    }
}

#[test]
fn a_failover_to_the_target_of_a_sealed_move_first_rules_that_move_out() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "availability", "a");
    lab.interrupt_move(&volume, "Seal");
    lose(&mut lab, 0);
    lab.trap.open();
    lab.controller.start();
    lab.await_node("b", true);
    lab.trap.arm("Replace", true);
    let (client, at) = (Client::clone(&lab.nodes[1]), lab.at(1, &volume));
    let staging = thread::spawn(move || eventually("it is staged", || client.stage(&at).is_ok()));
    eventually("the whole copy has made way", || lab.trap.is_holding());

    // A controller that had heard of the seal could otherwise still give b the generation that it no longer has.
    let annotations = lab.api.get(&format!("{PVS}/data"))["metadata"]["annotations"].take();
    assert_eq!(annotations["berth.csi.local/generation"], "3");
    lab.trap.open();
    staging.join().unwrap();
    assert!(fs::read(lab.mount(1, &volume).target).unwrap() == vec![0; 4 << 20]);
    assert_eq!(lab.trash(1).len(), 1);
}

#[test]
fn a_failing_disk_does_not_hinder_the_failover_that_follows() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("cache", 4, "availability", "a");
    fs::write(lab.nodes[0].path(&format!("pool0/volumes/{}/record.json", volume.1)), "damaged").unwrap();
    lab.nodes[0].crash_and_restart();
    eventually("the damage is reported", || lab.controller.json(&["volume", "list"])[0]["name"] != "cache");
    lose(&mut lab, 0);
    lab.mount(1, &volume);
}

#[test]
fn a_create_that_was_cut_off_by_the_loss_of_its_node_goes_elsewhere() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    lab.trap.arm("CreateVolume", false);
    let client = Client::clone(&lab.controller);
    let creating = thread::spawn(move || client.create(&block("data", 1).on(&["a"], &[])));
    eventually("it is sent", || lab.trap.is_holding());
    lab.nodes[0].kill();
    lab.trap.open();
    refused(creating.join().unwrap(), Unavailable, &[]);
    let elsewhere = block("data", 1).on(&["b"], &[]);
    refused(lab.controller.create(&elsewhere), Unavailable, &["node a"]);
    lab.api.delete(NODES, "a");
    eventually("it is made on b", || lab.controller.create(&elsewhere).is_ok());
}

#[test]
fn each_mode_after_a_loss_and_after_the_nodes_return() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let [cache, ledger, doomed] = [("cache", "availability"), ("ledger", "durability"), ("doomed", "availability")]
        .map(|(name, mode)| lab.provision(name, 4, mode, "a"));
    let pinned = lab.provision("pinned", 1, "pinned", "a");
    lab.fill(0, &ledger, 1);
    let stale = lab.mount(0, &cache);
    write_data(&stale.target, 2).unwrap();
    lab.nodes[0].kill();
    lab.api.patch(
        NODES,
        "a",
        json!({"spec": {"taints": [{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}]}}),
    );
    // A controller that has never heard the node has only the PersistentVolumes to go by.
    lab.controller.crash_and_restart();

    let fresh = lab.mount(1, &cache);
    assert!(fs::read(&fresh.target).unwrap() == vec![0; 4 << 20]);
    write_data(&fresh.target, 4).unwrap();
    assert!(lab.api.events("VolumeReplaced")[0].starts_with("Warning cache:"));
    refused(lab.nodes[1].stage(&lab.at(1, &ledger)), Unavailable, &["is lost", "durability"]);
    lab.controller.delete(&doomed.1).unwrap();
    lab.controller.delete(&pinned.1).unwrap();
    refused(lab.nodes[1].stage(&lab.at(1, &doomed)), NotFound, &["deleted"]);
    lab.api.delete(PVS, "doomed");

    // It returns with the stale copy still mounted, and etcd has forgotten the failover.
    lab.api.patch(
        PVS,
        "cache",
        json!({"metadata": {"annotations": {"berth.csi.local/owner": "a", "berth.csi.local/generation": "1"}}}),
    );
    lab.nodes[0].start();
    eventually("the stale copy is sealed", || lab.nodes[0].get(&cache.1).unwrap().1.message.contains("sealed"));
    refused(lab.nodes[0].publish(&stale.beside("more"), false), Aborted, &[]);
    refused(lab.nodes[0].stage(&lab.at(0, &doomed)), FailedPrecondition, &["no PersistentVolume"]);
    lab.nodes[0].unmount(&stale);
    refused(lab.nodes[0].stage(&stale), FailedPrecondition, &["still staged on the node b"]);
    eventually("it is set aside", || lab.trash(0).len() == 1);
    let kept = lab.controller.json(&["volume", "undelete", "cache", "--as", "rescued"]);
    assert_data(&lab.mount(0, &(cache.0.clone(), kept["id"].as_str().unwrap().into())).target, 2);
    assert_data(&fresh.target, 4);
    assert_data(&lab.mount(1, &ledger).target, 1);
}

#[test]
fn a_group_snapshot_on_a_lost_node_can_be_deleted() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let [data, log] = ["data", "log"].map(|name| lab.provision(name, 1, "pinned", "a").1);
    let group = lab.controller.group("moment", &[&data, &log]).unwrap();
    lab.nodes[0].kill();
    outlast_the_grace_period();
    refused(lab.controller.delete_group(&group), Unavailable, &[]);

    lab.api.delete(NODES, "a");
    eventually("it counts as deleted", || lab.controller.delete_group(&group).is_ok());
    assert_eq!(lab.controller.json(&["snapshot", "list"]), json!([]));
    lab.controller.delete_group(&group).unwrap();
}

#[test]
fn a_node_that_returns_during_a_failover_stays_the_only_writer() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "availability", "a");
    lab.fill(0, &volume, 1);
    lose(&mut lab, 0);
    lab.trap.delay("Replace");
    let (client, at, trap) = (Client::clone(&lab.nodes[1]), lab.at(1, &volume), lab.trap.clone());
    let staging = thread::spawn(move || {
        let mut outcome = client.stage(&at);
        while outcome.as_ref().is_err_and(|status| status.code() == Unavailable) && !trap.is_holding() {
            thread::sleep(Duration::from_millis(100));
            outcome = client.stage(&at);
        }
        outcome
    });
    eventually("the failover has begun", || lab.trap.is_holding());

    lab.nodes[0].start();
    lab.await_node("a", true);
    let returned = lab.mount(0, &volume);
    lab.trap.open();
    refused(staging.join().unwrap(), FailedPrecondition, &["still staged"]);
    assert_data(&returned.target, 1);
    assert!(lab.api.events("VolumeReplaced").is_empty());
}
