//! A volume is copied while its pod still runs, and the pod's eviction waits for that.

use std::fs;

use serde_json::{Value, json};

use super::{Lab, NAMES, admission::await_place, failover::outlast_the_grace_period};
use crate::{Cluster, support::*};

fn with_webhook(cluster: Cluster, flags: &[&str]) -> Lab {
    let address = new_address();
    let lab = Lab::around(cluster, &[&["--webhook", "berth", "--webhook-listen", &address], flags].concat());
    lab.api.add_webhook(&address);
    lab
}

impl Lab {
    /// A running pod called `db`, with these volumes mounted and written to.
    fn run_pod(&self, node: usize, volumes: &[&(Spec, String)]) -> Vec<Mounted> {
        let claims: Vec<_> = volumes.iter().map(|(spec, _)| spec.0.name.as_str()).collect();
        await_place(self, &pod("p", &claims), NAMES[node]);
        self.api.create(PODS, pod("db", &claims));
        self.api.create(
            &format!("{PODS}/db/binding"),
            json!({"metadata": {"name": "db"}, "target": {"name": NAMES[node]}}),
        );
        self.api.patch(PODS, "db/status", json!({"status": {"phase": "Running"}}));
        volumes.iter().map(|volume| self.mount(node, volume)).collect()
    }

    fn stop_pod(&self, node: usize, mounts: &[Mounted]) {
        mounts.iter().for_each(|at| self.nodes[node].unmount(at));
        self.api.delete(PODS, "db");
    }

    /// Why the eviction of `db` is held. Empty if it is not.
    fn hold(&self) -> String {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "db"}});
        match self.api.try_call("POST".parse().unwrap(), &format!("{PODS}/db/eviction?dryRun=All"), &eviction) {
            Ok(_) => String::new(),
            Err(kube::Error::Api(status)) if status.code == 429 => status.message,
            Err(other) => panic!("{other}"),
        }
    }

    #[track_caller]
    fn await_hold(&self, words: &str) {
        eventually(&format!("the eviction is held with {words:?}"), || self.hold().contains(words));
    }

    #[track_caller]
    fn await_release(&self) {
        eventually("the eviction goes ahead", || self.hold().is_empty());
    }

    fn rounds_ordered(&self, node: usize) -> usize {
        self.nodes[node].log().matches("Custodian.CutRound").count()
    }

    pub(super) fn stall_copies(&mut self, node: usize) {
        self.nodes[node].slow_down();
        fs::write(self.controller.path("STALL"), "").unwrap();
        self.await_node(NAMES[node], true);
    }

    pub(super) fn let_copies_run(&self) {
        ["STALL", "SLOW"].iter().for_each(|name| fs::remove_file(self.controller.path(name)).unwrap());
    }
}

#[test]
fn a_pods_volumes_are_copied_to_one_node_before_it_is_evicted() {
    let mut lab = with_webhook(Cluster::on_xfs(&["256Mi", "20Mi", "28Mi"]), &[]);
    let [data, log] = [("data", 16), ("log", 8)].map(|(name, size)| lab.provision(name, size, "durability", "a"));
    let mounts = lab.run_pod(0, &[&data, &log]);
    mounts.iter().for_each(|at| write_much(&at.target, 8, 1).unwrap());
    assert_eq!(lab.hold(), "");

    lab.stall_copies(2);
    lab.cordon("a", true);
    assert_holds(lab.hold(), &["is being copied to c", "Deleting the pod overrides"]);
    eventually("the claims are told", || lab.api.events("VolumeCopying").len() == 2);
    eventually("neither waits for the other", || lab.nodes[0].log().matches("Transfer.Read").count() == 2);
    lab.let_copies_run();
    lab.await_release();

    lab.cordon("a", false);
    lab.await_standbys(&[]);
    eventually("all room is back", || {
        [("a", 232), ("c", 28)]
            .iter()
            .all(|(node, room)| lab.controller.capacity_at(Some(node), &[]).available_capacity == room * MI)
    });

    for taint in ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"] {
        lab.api.patch(NODES, "a", json!({"spec": {"taints": []}}));
        lab.await_standbys(&[]);
        lab.api.patch(NODES, "a", json!({"spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]}}));
        lab.await_hold("copied to c");
        lab.await_release();
    }
    mounts.iter().for_each(|at| write_much(&at.target, 1, 3).unwrap());
    let (expected, written) = (fs::read(&mounts[0].target).unwrap(), lab.nodes[2].counted("write_bytes"));
    lab.stop_pod(0, &mounts);
    let mounts = lab.run_pod(2, &[&data, &log]);
    assert!(fs::read(&mounts[0].target).unwrap() == expected);
    assert!(lab.nodes[2].counted("write_bytes") - written < 6 << 20, "more than the rest was written");
    assert_eq!((lab.counts(), lab.trash(0).len()), (vec![0, 0, 2], 2));
}

/// The pod on `a` is evicted and stays terminating. Returns once `b` has all of its data, that of seed 1.
fn evict_with_no_next_pod(lab: &Lab) -> (Spec, String) {
    let volume = lab.provision("data", 16, "durability", "a");
    let mounts = lab.run_pod(0, &[&volume]);
    lab.cordon("a", true);
    lab.await_hold("copied to b");
    lab.await_release();
    lab.api.try_call("DELETE".parse().unwrap(), &format!("{PODS}/db"), &Value::Null).unwrap();
    write_data(&mounts[0].target, 1).unwrap();
    lab.nodes[0].unmount(&mounts[0]);
    let version = |copy: &own::Volume| copy.custody.as_ref()?.version;
    eventually("the copy has all data, and the owner still offers it", || {
        lab.nodes[0].inventory().unwrap()[0].iter().find_map(version).is_some()
            && has_data(&lab.standby_file(1, &volume.1), 1)
    });
    volume
}

#[test]
fn the_last_round_does_not_wait_for_the_next_pod_and_is_not_ordered_over_and_over() {
    let lab = with_webhook(Cluster::on_xfs(&["64Mi", "64Mi"]), &[]);
    let volume = evict_with_no_next_pod(&lab);
    let orders = || lab.rounds_ordered(0);
    let before = orders();
    outlast_the_grace_period();
    assert!(before > 0 && orders() - before <= 1, "{before}, and then {}", orders());
    assert!(!lab.nodes[0].log().contains("Custodian.EndRound"), "its work would be in the way of the pod's stop");
    lab.api.delete(PODS, "db");
    assert_data(&lab.run_pod(1, &[&volume])[0].target, 1);
}

#[test]
fn the_copy_of_a_last_round_is_dropped_once_another_node_has_the_same() {
    let lab = with_webhook(Cluster::on_xfs(&["64Mi", "128Mi", "64Mi"]), &[]);
    let volume = evict_with_no_next_pod(&lab);
    lab.cordon("b", true);
    lab.await_standbys(&["c"]);
    lab.api.delete(PODS, "db");
    assert_data(&lab.run_pod(2, &[&volume])[0].target, 1);
}

#[test]
fn a_rolling_upgrade_needs_no_room_for_a_second_copy() {
    let lab = with_webhook(Cluster::on_xfs(&["30Mi", "30Mi"]), &[]);
    let volume = lab.provision("data", 16, "durability", "a");
    let mut mounts = lab.run_pod(0, &[&volume]);
    for (seed, from) in [(1, 0), (3, 1), (5, 0)] {
        write_data(&mounts[0].target, seed).unwrap();
        lab.cordon(NAMES[from], true);
        lab.await_hold("is being copied");
        lab.await_release();
        lab.stop_pod(from, &mounts);
        mounts = lab.run_pod(1 - from, &[&volume]);
        assert_data(&mounts[0].target, seed);
        lab.cordon(NAMES[from], false);
    }
    assert_eq!([0, 1].map(|node| lab.trash(node).len()), [1, 0]);
}

#[test]
fn a_drain_goes_to_the_standby_and_the_old_copy_becomes_the_standby() {
    let lab = with_webhook(Cluster::on_xfs(&["64Mi", "64Mi", "32Mi"]), &[]);
    let volume = lab.provision("data", 16, "durability", "a");
    lab.cordon("b", true);
    lab.controller.modify(&volume.1, &[("standbyEvery", "1h")]).unwrap();
    lab.await_standbys(&["c"]);
    lab.cordon("b", false);
    let mounts = lab.run_pod(0, &[&volume]);
    write_data(&mounts[0].target, 1).unwrap();
    lab.cordon("a", true);
    lab.await_hold("copied to c");
    lab.await_release();
    let (data, before) = (lab.controller.path(&format!("pool0/volumes/{}/data.img", volume.1)), lab.rounds_ordered(0));
    eventually("the next round is ordered", || {
        assert!(shared_size(&data) >= MI, "a trimmed base leaves the last round more to read");
        lab.rounds_ordered(0) > before
    });
    lab.stop_pod(0, &mounts);
    await_place(&lab, &pod("p", &["data"]), "c");

    // Or the standby would leave the cordoned node at once.
    lab.cordon("b", true);
    assert_data(&lab.run_pod(2, &[&volume])[0].target, 1);
    lab.await_standbys(&["a"]);
    assert!(lab.trash(0).is_empty());
}

#[test]
fn with_no_room_the_hold_has_no_limit_and_with_a_slow_copy_it_has() {
    let mut lab = with_webhook(Cluster::on_xfs(&["128Mi", "24Mi"]), &["--longest-eviction-hold", "3s"]);
    let volume = lab.provision("data", 16, "durability", "a");
    let spec = crate::block("junk", 12).with("keepDeletedFor", "1h").on(&["b"], &[]);
    lab.controller.delete(&lab.controller.create(&spec).unwrap().volume_id).unwrap();
    write_much(&lab.run_pod(0, &[&volume])[0].target, 8, 1).unwrap();
    lab.cordon("a", true);
    let remedy = "b lacks 4Mi in the pool \"default\", where `berth volume purge` would free up to 12Mi";
    eventually("the claim is told", || lab.api.events("DrainWaits").iter().any(|it| it.contains(remedy)));
    assert_holds(lab.controller.finding("drains")["finding"].as_str().unwrap(), &[remedy]);
    (0..2).for_each(|_| super::failover::outlast_the_grace_period());
    assert_holds(lab.hold(), &["cannot leave", remedy]);
    let deletion =
        lab.api.try_call("DELETE".parse().unwrap(), &format!("{PODS}/db?dryRun=All"), &json!({"dryRun": ["All"]}));
    assert!(deletion.unwrap()["metadata"]["deletionTimestamp"].is_string());

    lab.controller.kill();
    assert_eq!(lab.hold(), "");
    lab.controller.start();
    lab.await_hold("cannot leave");

    lab.stall_copies(1);
    lab.controller.json(&["volume", "purge", "junk"]);
    lab.await_hold("is being copied");
    lab.await_release();
    assert!(lab.controller.json(&["volume", "get", "data"])["standby"]["dataAt"].is_null());
    lab.let_copies_run();
    eventually("the doctor is content", || lab.controller.finding("drains")["level"] == "ok");
}

#[test]
fn the_hold_ends_when_the_rounds_stop_shrinking() {
    let mut lab = with_webhook(Cluster::on_xfs(&["64Mi", "64Mi"]), &["--longest-eviction-hold", "1h"]);
    // No round is short.
    lab.nodes[1].restart_with(&["--transfer-bandwidth", "3Mi"]);
    lab.await_node("b", true);
    let mounts = lab.run_pod(0, &[&lab.provision("data", 9, "durability", "a")]);
    write_noise(&mounts[0].target, 0, 9 * MI, 0);
    lab.cordon("a", true);
    lab.await_hold("copied to b");
    let mut seeds = 1..;
    eventually("the eviction goes ahead", || {
        write_noise(&mounts[0].target, 0, 9 * MI, seeds.next().unwrap());
        lab.hold().is_empty()
    });
    assert!(lab.nodes[0].log().matches("Transfer.Read").count() >= 2, "one long round has ended it");
}

#[test]
fn a_volume_that_cannot_be_copied_in_use_moves_in_one_pass() {
    let mut lab = with_webhook(Cluster::start(&["64Mi", "64Mi"]), &[]);
    lab.nodes[0].restart_with(&["--longest-freeze", "1ns"]);
    let spec = Spec::new("data", "ext4", 16 * MI).with("failover", "durability").on(&["a"], &[]);
    let created = lab.controller.create_patiently(&spec).unwrap();
    lab.api.bind("data", &created);
    let volume = (spec, created.volume_id);
    let mounts = lab.run_pod(0, &[&volume]);
    write_data(&mounts[0].target, 1).unwrap();
    lab.cordon("a", true);
    eventually("the claim is told", || {
        lab.api.events("VolumeMovesInOnePass").iter().any(|it| it.contains("--longest-freeze"))
    });
    assert_eq!(lab.hold(), "");
    lab.stop_pod(0, &mounts);
    assert_data(&lab.run_pod(1, &[&volume])[0].target, 1);
}

#[test]
fn the_client_prepares_the_move_of_a_volume_in_use() {
    let lab = with_webhook(Cluster::on_xfs(&["64Mi", "64Mi", "6Mi"]), &[]);
    let [data, log] = ["data", "log"].map(|name| lab.provision(name, 4, "durability", "a"));
    let mounts = lab.run_pod(0, &[&data, &log]);
    write_data(&mounts[1].target, 1).unwrap();
    let annotations = || lab.api.get(&format!("{PVS}/data"))["metadata"]["annotations"].take();
    let before = annotations();
    assert_holds(lab.refusal(&["volume", "move", "data", "--to", "c"]), &["c lacks 2Mi"]);
    assert_holds(lab.refusal(&["volume", "move", "data", "--to", "x"]), &["cannot move there"]);
    assert_eq!(annotations(), before);

    let prepare = || {
        let output = lab.controller.berth(&["volume", "move", "data", "--to", "b"]);
        assert!(output.status.success(), "{output:?}");
        assert_holds(String::from_utf8_lossy(&output.stderr), &["copy on b is ready", "delete the pod default/db"]);
        lab.await_standbys(&["b", "b"]);
    };
    prepare();
    assert_eq!(lab.controller.json(&["volume", "move", "log", "--to", "a"])["node"], "a");
    lab.await_standbys(&[]);
    prepare();
    lab.stop_pod(0, &mounts);
    assert_data(&lab.run_pod(1, &[&data, &log])[1].target, 1);
    assert_eq!((lab.counts(), &annotations()["berth.csi.local/move-to"]), (vec![0, 2, 0], &Value::Null));
}

#[test]
fn a_pod_that_the_node_with_the_copy_cannot_take_is_placed_anew() {
    let lab = with_webhook(Cluster::on_xfs(&["64Mi", "128Mi", "64Mi"]), &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    let mounts = lab.run_pod(0, &[&volume]);
    lab.cordon("a", true);
    lab.await_standbys(&["b"]);
    lab.stop_pod(0, &mounts);

    let mut successor = pod("db", &["data"]);
    successor["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true}]);
    await_place(&lab, &successor, "b");
    lab.api.create(PODS, successor);
    let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    lab.api.patch(PODS, "db/status", json!({"status": {"conditions": [refusal]}}));
    eventually("it is evicted", || lab.api.names(PODS).is_empty());
    eventually("its successor may go to c", || super::admission::place(&lab, &pod("p", &["data"])).contains('c'));
}
