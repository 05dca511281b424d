//! The controller keeps a standby where it belongs, and gives it the volume only when that is right.

use serde_json::{Value, json};
use tonic::Code::*;

use super::{
    Lab,
    failover::{lose, outlast_the_grace_period},
};
use crate::{block, support::*};

impl Lab {
    /// On `a`, with the data of seed 1, which its standby has too.
    fn provision_with_standby(&self, failover: &str, on: &str) -> (Spec, String) {
        let volume = self.provision("data", 4, failover, "a");
        self.fill(0, &volume, 1);
        self.controller.modify(&volume.1, &[("standbyEvery", "1h")]).unwrap();
        self.await_standbys(&[on]);
        volume
    }

    /// Those that are whole, and no others.
    #[track_caller]
    pub(super) fn await_standbys(&self, nodes: &[&str]) {
        let found = || {
            let of = |node: &str| self.controller.json(&["volume", "list", "--standbys", "--node", node]);
            let all = super::NAMES.into_iter().flat_map(|node| of(node).as_array().unwrap().clone());
            all.map(|it| (it["node"].clone(), it["standby"]["dataAt"].is_string())).collect::<Vec<_>>()
        };
        let expected: Vec<_> = nodes.iter().map(|node| (json!(node), true)).collect();
        eventually(&format!("the standbys are on {nodes:?}"), || found() == expected);
    }

    pub(super) fn standby_file(&self, node: usize, id: &str) -> std::path::PathBuf {
        self.controller.path(&format!("pool{node}/volumes/{}/data.img", standby_id(id)))
    }

    fn get(&self) -> Value {
        self.controller.json(&["volume", "get", "data"])
    }

    pub(super) fn refusal(&self, args: &[&str]) -> String {
        let output = self.controller.berth(args);
        assert!(!output.status.success(), "{args:?} succeeds");
        String::from_utf8(output.stderr).unwrap()
    }
}

#[test]
fn it_lies_in_another_zone_follows_the_volume_and_ends_with_it() {
    let lab = Lab::on_xfs(&["64Mi", "128Mi", "64Mi"], &[]);
    for (node, zone) in [("a", "east"), ("b", "east"), ("c", "west")] {
        lab.api.patch(NODES, node, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}}));
    }
    let volume = lab.provision_with_standby("durability", "c");
    let (id, shown) = (&volume.1, lab.get());
    assert_eq!((&shown["standby"]["node"], shown["standby"]["ageSeconds"].is_u64()), (&json!("c"), true));
    assert_holds(String::from_utf8_lossy(&lab.controller.berth(&["volume", "get", "data"]).stdout), &["on c, as of"]);
    assert_eq!((lab.counts(), lab.controller.ids().len()), (vec![1, 0, 0], 1));
    assert_eq!(lab.controller.capacity_at(Some("c"), &[]).available_capacity, 60 * MI);
    assert_eq!(lab.controller.json(&["sweep", "--dry-run"]).to_string().matches("\"r-").count(), 0);

    lab.controller.modify(id, &[("standbyEvery", "10s")]).unwrap();
    let at = lab.mount(0, &volume);
    for seed in [3, 5] {
        write_data(&at.target, seed).unwrap();
        eventually("a round has brought it", || has_data(&lab.standby_file(2, id), seed));
    }
    lab.nodes[0].unmount(&at);

    // Its own zone is better than a node that is leaving.
    lab.cordon("c", true);
    lab.await_standbys(&["b"]);
    lab.controller.modify(id, &[("standbyEvery", "0")]).unwrap();
    lab.await_standbys(&[]);
    eventually("the base is freed", || lab.nodes[0].inventory().unwrap()[1].is_empty());
    lab.controller.modify(id, &[("standbyEvery", "1h")]).unwrap();
    lab.await_standbys(&["b"]);
    lab.controller.delete(id).unwrap();
    assert_eq!(lab.controller.capacity_at(Some("b"), &[]).available_capacity, 128 * MI);
    assert!((0..3).all(|node| lab.trash(node).is_empty()));
}

#[test]
fn availability_gets_it_and_the_lost_node_keeps_its_copy_whole() {
    let mut lab = Lab::on_xfs(&["64Mi", "128Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("availability", "b");
    let time = lab.get()["standby"]["dataAt"].as_str().unwrap().replace('Z', "");
    lab.fill(0, &volume, 3);
    lose(&mut lab, 0);

    // A standby that is merely away is no reason to start empty.
    lab.nodes[1].kill();
    eventually("the stage is refused for that", || {
        lab.nodes[2].stage(&lab.at(2, &volume)).unwrap_err().message().contains("its standby is on the node b")
    });
    lab.nodes[1].start();
    assert_data(&lab.mount(2, &volume).target, 1);
    let [event] = &lab.api.events("StandbyPromoted")[..] else { panic!() };
    assert_holds(event, &["Warning data:", &time]);
    assert!(lab.api.events("VolumeReplaced").is_empty());

    lab.api.add_node("a");
    lab.nodes[0].start();
    eventually("its copy is in the trash", || lab.trash(0).len() == 1);
    lab.cordon("b", true);
    lab.await_standbys(&["a"]);
    assert_data(&lab.standby_file(0, &volume.1), 1);
    let kept = lab.controller.json(&["volume", "undelete", &volume.1]);
    assert_data(&lab.mount(0, &(volume.0.clone(), kept["id"].as_str().unwrap().into())).target, 3);
}

#[test]
fn durability_waits_until_someone_accepts_the_loss() {
    let mut lab = Lab::on_xfs(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("durability", "b");
    lab.provision("bare", 1, "durability", "a");
    lab.provision("pinned", 1, "pinned", "b");
    assert_holds(lab.refusal(&["volume", "promote", "pinned"]), &["is pinned"]);
    let bare = lab.controller.json(&["volume", "get", "bare"])["id"].take();
    let is_refused =
        |lab: &Lab| assert_holds(lab.refusal(&["volume", "promote", "data"]), &["a, is not confirmed lost"]);
    is_refused(&lab);
    lab.nodes[0].kill();
    outlast_the_grace_period();
    is_refused(&lab);

    // The claim has grown, and no round has told the standby.
    lab.api.patch(PVS, "data", json!({"spec": {"capacity": {"storage": "8Mi"}}}));
    lab.api.delete(NODES, "a");
    lab.controller.crash_and_restart();
    eventually("the pod is told its choices", || {
        lab.nodes[1].stage(&lab.at(1, &volume)).unwrap_err().message().contains("`berth volume promote`")
    });
    assert_holds(
        lab.refusal(&["volume", "promote", bare.as_str().unwrap()]),
        &["no node that is left has a whole standby"],
    );
    let promoted = lab.controller.json(&["volume", "promote", "data"]);
    assert_eq!(
        (&promoted["node"], &promoted["generation"], &promoted["sizeBytes"]),
        (&json!("b"), &json!(3), &json!(8 * MI))
    );
    assert_data(&lab.mount(1, &volume).target, 1);

    // An etcd that has forgotten all this revives no old copy.
    lab.controller.kill();
    lab.api.patch(
        PVS,
        "data",
        json!({"metadata": {"annotations": {"berth.csi.local/owner": "a", "berth.csi.local/generation": "1"}}}),
    );
    lab.api.add_node("a");
    lab.nodes[0].start();
    lab.controller.start();
    ["a", "b"].iter().for_each(|node| lab.await_node(node, true));
    refused(lab.nodes[0].stage(&lab.at(0, &volume)), Unavailable, &["conflict"]);
}

#[test]
fn one_that_has_become_the_copy_of_a_move_still_serves_when_the_owner_is_lost() {
    let mut lab = Lab::on_xfs(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("availability", "b");
    lab.interrupt_move_with(&volume, "Adopt", 3);
    lose(&mut lab, 0);
    lab.trap.open();
    lab.controller.start();
    assert_data(&lab.mount(1, &volume).target, 3);
    assert_eq!(lab.api.events("StandbyPromoted").len(), 1);
}

#[test]
fn a_volume_with_none_or_one_far_behind_is_abnormal_and_a_node_that_goes_is_replaced() {
    let metrics = new_address();
    let mut lab = Lab::on_xfs(&["64Mi", "64Mi", "6Mi"], &["--metrics-listen", &metrics]);
    let volume = lab.provision_with_standby("durability", "b");
    let has = |parts: &[&str]| has_sample(&http_get(&metrics, "/metrics").unwrap(), parts);
    assert!(has(&["berth_standby_age_seconds", "node=\"b\"", &volume.1]) && has(&["berth_standby_behind", "} 0"]));
    let filler = lab.controller.create(&block("filler", 4).on(&["c"], &[])).unwrap().volume_id;

    lab.nodes[1].kill();
    edit_record(&lab.standby_file(1, &volume.1).with_file_name("record.json"), |record| {
        record["standby"]["content"]["whole"]["unixNanos"] = 1.into();
    });
    lab.api.inject(|request| request.starts_with("GET /api/v1/persistentvolumes/").then_some(Fault::Status(500)));
    lab.nodes[1].start();
    let problem =
        |lab: &Lab| lab.controller.json(&["volume", "list"])[0]["problem"].as_str().unwrap_or_default().to_owned();
    eventually("it is abnormal", || {
        problem(&lab).contains("its standby on b is") && has(&["berth_standby_behind", "} 1"])
    });
    assert_eq!(lab.controller.finding("standbys")["level"], "warning");
    eventually("the claim is told", || !lab.api.events("StandbyBehind").is_empty());
    lab.api.heal();
    eventually("it has caught up", || !lab.controller.get(&volume.1).unwrap().1.abnormal);

    lose(&mut lab, 1);
    eventually("it has none", || problem(&lab).contains("no standby yet: no other node has room for it: c lacks 2Mi"));
    lab.fill(0, &volume, 3);
    lab.controller.delete(&filler).unwrap();
    lab.await_standbys(&["c"]);
    assert_data(&lab.standby_file(2, &volume.1), 3);
}

#[test]
fn it_outlasts_a_failed_owner_and_goes_to_the_trash_if_it_missed_the_delete() {
    let mut lab = Lab::on_xfs(&["64Mi", "64Mi"], &[]);
    let spec = block("data", 4).with("failover", "durability").with("standbyEvery", "1h").on(&["a"], &[]);
    let created = lab.controller.create(&spec.with("csi.storage.k8s.io/pv/name", "data")).unwrap();
    lab.api.bind("data", &created);
    lab.await_standbys(&["b"]);

    // The owner's data is gone, so the standby is all that is left, whatever is asked.
    let data = lab.controller.path(&format!("pool0/volumes/{}/data.img", created.volume_id));
    lab.nodes[0].kill();
    edit_record(&data.with_file_name("record.json"), |record| record["settings"]["standbySeconds"] = 0.into());
    std::fs::write(&data, "").unwrap();
    lab.nodes[0].start();
    lab.await_node("a", true);
    (0..2).for_each(|_| outlast_the_grace_period());
    lab.await_standbys(&["b"]);

    lab.nodes[1].kill();
    lab.await_node("b", false);
    lab.controller.delete(&created.volume_id).unwrap();
    lab.api.delete(PVS, "data");
    lab.nodes[1].start();
    eventually("it is in the trash", || lab.trash(1).len() == 1);
    lab.await_standbys(&[]);
}

#[test]
fn a_standby_that_a_new_controller_cannot_see_is_not_taken_for_none() {
    let mut lab = Lab::on_xfs(&["64Mi", "128Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("availability", "b");
    let annotation =
        || lab.api.get(&format!("{PVS}/data"))["metadata"]["annotations"]["berth.csi.local/standby"].take();
    eventually("the PersistentVolume names it", || annotation() == "b");
    lose(&mut lab, 0);
    let is_refused = |lab: &mut Lab, words: &str| {
        lab.nodes[1].start();
        lab.controller.crash_and_restart();
        eventually(words, || lab.nodes[2].stage(&lab.at(2, &volume)).unwrap_err().message().contains(words));
        lab.nodes[1].kill();
    };

    lab.nodes[1].kill();
    run("umount", &[text(&lab.controller.path("pool1"))]);
    is_refused(&mut lab, "is unavailable");
    lab.controller.sandbox.mount_disk("pool1");
    let record = lab.standby_file(1, &volume.1).with_file_name("record.json");
    let sound = std::fs::read(&record).unwrap();
    std::fs::write(&record, "damaged").unwrap();
    is_refused(&mut lab, "record may be damaged");

    std::fs::write(&record, sound).unwrap();
    lab.nodes[1].start();
    assert_data(&lab.mount(2, &volume).target, 1);
}

#[test]
fn the_old_copy_serves_when_the_new_owner_is_lost_at_the_end_of_a_move() {
    let mut lab = Lab::on_xfs(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("availability", "b");
    lab.fill(0, &volume, 3);
    lab.trap.arm("Retire", false);
    let (client, at) = (Client::clone(&lab.nodes[1]), lab.at(1, &volume));
    std::thread::spawn(move || client.stage(&at));
    eventually("the owner is swapped", || lab.trap.is_holding());
    lab.controller.kill();
    lose(&mut lab, 1);
    lab.trap.open();
    lab.controller.start();
    assert_data(&lab.mount(0, &volume).target, 3);
}

#[test]
fn one_whose_disk_has_failed_is_made_anew() {
    let lab = Lab::on_xfs(&["64Mi", "128Mi", "64Mi"], &[]);
    let volume = lab.provision_with_standby("durability", "b");
    run("xfs_io", &["-x", "-c", "shutdown", text(&lab.controller.path("pool1"))]);
    let is_on_c = || lab.nodes[2].json(&["volume", "list", "--standbys"])[0]["standby"]["dataAt"].is_string();
    eventually("c has one", is_on_c);
    assert_data(&lab.standby_file(2, &volume.1), 1);
}

#[test]
fn one_with_no_room_for_its_rounds_goes_only_to_a_node_where_they_all_fit() {
    let lab = Lab::on_xfs(&["64Mi", "5Mi", "16Mi"], &[]);
    let filler = lab.controller.create(&block("filler", 10).on(&["c"], &[])).unwrap().volume_id;
    lab.cordon("c", true);
    let volume = lab.provision_with_standby("durability", "b");
    lab.cordon("c", false);
    let at = lab.mount(0, &volume);
    write_much(&at.target, 4, 3).unwrap();
    lab.controller.modify(&volume.1, &[("standbyEvery", "2h")]).unwrap();
    let problem = || lab.controller.json(&["volume", "list", "--standbys"])[0]["problem"].to_string();
    eventually("a round does not fit", || problem().contains("no room"));
    outlast_the_grace_period();
    lab.await_standbys(&["b"]);
    lab.controller.delete(&filler).unwrap();
    lab.await_standbys(&["c"]);
    assert!(std::fs::read(lab.standby_file(2, &volume.1)).unwrap() == std::fs::read(&at.target).unwrap());
}
