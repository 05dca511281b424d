//! A volume follows its pod, and has one owner whatever happens on the way.

use std::thread;

use serde_json::json;
use tonic::Code::*;

use super::{Lab, NAMES};
use crate::{Cluster, block, support::*};

#[test]
fn without_kubernetes_only_pinned_volumes_are_made() {
    let cluster = Cluster::start(&["64Mi"]);
    for server in [&cluster.controller, &cluster.nodes[0]] {
        refused(
            server.create(&block("data", 1).with("failover", "Durability")),
            InvalidArgument,
            &["Kubernetes", "accepted: pinned"],
        );
    }
    assert_eq!(cluster.counts(), [0]);
}

#[test]
fn the_data_and_all_calls_follow_the_volume() {
    let mut lab = Lab::start(&["256Mi", "256Mi"], &[]);
    let (volume, pinned) = (lab.provision("data", 8, "durability", "a"), lab.provision("pinned", 1, "pinned", "a"));
    let (id, created) = (&volume.1, lab.controller.create(&volume.0).unwrap());
    assert!(created.accessible_topology.is_empty());
    let first = lab.mount(0, &volume);
    write_data(&first.target, 1).unwrap();
    lab.controller.expand(id, 16 * MI).unwrap();
    lab.controller.modify(id, &[("provisioning", "thin"), ("keepDeletedFor", "1h")]).unwrap();
    refused(lab.nodes[1].stage(&lab.at(1, &volume)), FailedPrecondition, &["still staged on the node a"]);
    refused(lab.nodes[1].stage(&lab.at(1, &pinned)), Unavailable, &["not served here"]);
    assert_eq!(lab.counts(), [2, 0]);

    let parameters = lab.controller.parameters(id);
    lab.nodes[0].unmount(&first);
    let second = lab.mount(1, &volume);
    assert_data(&second.target, 1);
    assert_eq!(
        (lab.counts(), lab.nodes[1].parameters(id), lab.nodes[1].get(id).unwrap().0.capacity_bytes),
        (vec![1, 1], parameters, 16 * MI)
    );
    assert_eq!(lab.controller.create(&volume.0).unwrap().volume_context, created.volume_context);
    assert_eq!((lab.api.events("VolumeMoving").len(), lab.api.events("VolumeMoved").len()), (1, 1));

    // The old copy can become a volume of its own, and the node still says where the real one went.
    write_data(&second.target, 2).unwrap();
    assert_eq!(lab.trash(0)[0]["deleted"]["cause"], "old copy");
    let restored = lab.controller.json(&["volume", "undelete", id]);
    assert_eq!(
        (&restored["name"], &restored["parameters"]["failover"]),
        (&json!("data-generation-1"), &json!("pinned"))
    );
    assert_data(&lab.mount(0, &(volume.0.clone(), restored["id"].as_str().unwrap().into())).target, 1);
    lab.nodes[0].crash_and_restart();
    refused(lab.nodes[0].get(id), Unavailable, &["moved to the node b"]);
    refused(lab.nodes[0].delete(id), Unavailable, &["moved to the node b"]);

    lab.controller.kill();
    lab.mount(0, &pinned);
    lab.nodes[1].stage(&second).unwrap();
    lab.nodes[1].unmount(&second);
    refused(lab.nodes[1].stage(&second), Unavailable, &["consent"]);
    lab.controller.start();
    lab.controller.modify(id, &[("provisioning", "thick")]).unwrap();
    lab.controller.expand(id, 32 * MI).unwrap();
    let snapshot = lab.controller.snapshot("moment", id).unwrap();
    assert_eq!(
        (snapshot.size_bytes, &lab.nodes[1].json(&["snapshot", "get", "moment"])["id"]),
        (32 * MI, &json!(snapshot.snapshot_id))
    );
    for _ in 0..2 {
        lab.controller.delete(id).unwrap();
    }
    for node in 0..2 {
        refused(lab.nodes[node].stage(&lab.at(node, &volume)), NotFound, &["deleted"]);
    }
    refused(lab.nodes[0].get(id), NotFound, &[]);
    assert_eq!(lab.trash(1)[0]["deleted"]["cause"], "deleted");
}

#[test]
fn a_kill_of_any_party_at_any_step_leaves_one_owner_with_all_the_data() {
    let mut lab = Lab::start(&["1Gi", "1Gi"], &[]);
    let (volume, mut owner, mut seed) = (lab.provision("data", 4, "durability", "a"), 0, 0);
    lab.fill(owner, &volume, seed);
    let steps = ["Release", "Adopt", "Seal", "Retire", "Confirm"]
        .into_iter()
        .flat_map(|method| [(method, false), (method, true)]);
    for (round, ((method, has_acted), victim)) in
        steps.flat_map(|step| (0..3).map(move |victim| (step, victim))).enumerate()
    {
        lab.trap.arm(method, has_acted);
        let (client, at) = (Client::clone(&lab.nodes[1 - owner]), lab.at(1 - owner, &volume));
        let mut staging = None;
        eventually("the step is reached", || {
            if staging.as_ref().is_none_or(thread::JoinHandle::is_finished) {
                let (client, at) = (client.clone(), at.clone());
                staging = Some(thread::spawn(move || client.stage(&at)));
            }
            lab.trap.is_holding()
        });
        match victim {
            2 => lab.controller.crash_and_restart(),
            node => lab.nodes[node].crash_and_restart(),
        }
        lab.trap.open();
        let _ = staging.unwrap().join();
        lab.nodes[1 - owner].unstage(&at).unwrap();

        // The pod may go on to either node.
        owner = if round % 5 < 2 { owner } else { 1 - owner };
        let at = lab.mount(owner, &volume);
        assert_data(&at.target, seed);
        seed += 2;
        write_data(&at.target, seed).unwrap();
        let mut second = Result::Ok(());
        eventually("the other node has a ruling", || {
            second = lab.nodes[1 - owner].stage(&lab.at(1 - owner, &volume));
            !second.as_ref().is_err_and(|status| matches!(status.code(), Unavailable | Aborted))
        });
        refused(second, FailedPrecondition, &["still staged"]);
        lab.nodes[owner].unmount(&at);
        assert_eq!(
            lab.api.get(&format!("{PVS}/data"))["metadata"]["annotations"]["berth.csi.local/owner"],
            NAMES[owner]
        );
    }
    eventually("one copy is left", || lab.counts().iter().sum::<usize>() == 1);
}

#[test]
fn a_move_that_is_cut_short_is_finished_with_nobody_asking() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.interrupt_move(&volume, "Seal");
    refused(lab.nodes[0].expand(&volume.1, 8 * MI), Aborted, &["changing hands"]);
    refused(lab.nodes[0].delete(&volume.1), Aborted, &["changing hands"]);
    lab.controller.start();
    eventually("it has arrived", || lab.counts() == [0, 1] && lab.nodes[1].modify(&volume.1, &[]).is_ok());
}

#[test]
fn an_older_etcd_revives_no_stale_copy() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.fill(0, &volume, 1);
    lab.fill(1, &volume, 2);
    lab.nodes[1].kill();
    lab.controller.kill();
    lab.api.patch(
        PVS,
        "data",
        json!({"metadata": {"annotations": {"berth.csi.local/owner": "a", "berth.csi.local/generation": "1"}}}),
    );
    lab.controller.start();
    eventually("it is asked", || {
        lab.nodes[0].stage(&lab.at(0, &volume)).unwrap_err().message().contains("its data is on the node b")
    });
    lab.nodes[1].start();
    assert_data(&lab.mount(0, &volume).target, 2);
}

#[test]
fn two_nodes_that_ask_two_controllers_at_once_get_one_live_copy() {
    let lab = Lab::start(&["256Mi", "256Mi", "256Mi"], &[]);
    let args: Vec<_> = lab.controller.args.iter().map(String::as_str).collect();
    let _second = Server::launch(&lab.controller.sandbox, "second", &args);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.fill(0, &volume, 0);
    for round in 0..6 {
        let mut winners = Vec::new();
        eventually("one has it", || {
            let staged = race(3, |node| lab.nodes[node].stage(&lab.at(node, &volume)).is_ok());
            winners = (0..3).filter(|node| staged[*node]).collect();
            !winners.is_empty()
        });
        let [winner] = winners[..] else { panic!("staged on {winners:?}") };
        let at = lab.mount(winner, &volume);
        assert_data(&at.target, round * 2);
        lab.nodes[winner].unmount(&at);
        lab.fill((winner + 1) % 3, &volume, round * 2 + 2);
    }
}

#[test]
fn the_client_moves_a_volume_that_no_pod_uses() {
    let lab = Lab::start(&["64Mi", "64Mi", "2Mi"], &[]);
    let volume = lab.provision("data", 4, "availability", "a");
    lab.provision("pinned", 1, "pinned", "a");
    lab.fill(0, &volume, 1);
    let refusal =
        |name, node| String::from_utf8(lab.controller.berth(&["volume", "move", name, "--to", node]).stderr).unwrap();
    assert!(refusal("pinned", "b").contains("is pinned to its node") && refusal("data", "c").contains("no room"));
    // The call that moves at once refuses a volume in use.
    let request = own::MoveRequest { volume: volume.1.clone(), node: "a".into() };
    let move_at_once = || lab.controller.call_raw::<_, own::Done>("/berth.v1.Admin/MoveVolume", request.clone());
    let is_in_use = || move_at_once().is_err_and(|status| status.message().contains("default/user"));
    lab.api.create(PODS, pod("user", &["data"]));
    eventually("the pod is known", is_in_use);
    // The pod of a later claim with the same name has no hold on it.
    lab.api.patch(PVS, "data/status", json!({"status": {"phase": "Released"}}));
    eventually("the volume is free", || move_at_once().is_ok());
    lab.api.patch(PVS, "data/status", json!({"status": {"phase": "Bound"}}));
    eventually("it is in use again", is_in_use);
    lab.api.delete(PODS, "user");
    eventually("the pod has gone", || move_at_once().is_ok());

    assert_eq!(lab.controller.json(&["volume", "move", "data", "--to", "b"])["node"], "b");
    let held = |node| {
        lab.controller
            .json(&["volume", "list", "--node", node])
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!((held("a"), held("b")), (vec![json!("pinned")], vec![json!("data")]));
    assert_data(&lab.mount(1, &volume).target, 1);
}

#[test]
fn a_copy_is_not_given_the_volume_on_a_node_that_was_drained_meanwhile() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.interrupt_move(&volume, "Adopt");
    lab.cordon("b", true);
    lab.controller.start();
    eventually("the copy is dropped", || lab.counts() == [1, 0]);
    assert_data(&lab.mount(0, &volume).target, 1);
}

#[test]
fn an_owner_that_dies_for_good_after_its_seal_has_handed_over() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.interrupt_move(&volume, "Seal");
    lab.api.inject(|request| request.starts_with("PATCH").then_some(Fault::Status(500)));
    lab.controller.start();
    lab.await_node("a", true);
    lab.nodes[0].kill();
    lab.await_node("a", false);
    lab.api.heal();
    assert_data(&lab.mount(1, &volume).target, 1);
}

#[test]
fn an_owner_that_lacks_its_pool_has_not_lost_the_volume() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.fill(1, &volume, 1);
    let flag = lab.nodes[1].args.iter().position(|arg| arg.starts_with("default=")).unwrap();
    for (pool, why) in [("other=dir:other", "not served"), ("default=dir:mistyped", "pool1")] {
        lab.nodes[1].args[flag] = pool.into();
        lab.nodes[1].crash_and_restart();
        eventually("the node is asked", || lab.controller.delete(&volume.1).unwrap_err().message().contains(why));
        eventually("the stage is refused for that", || {
            let refusal = lab.nodes[0].stage(&lab.at(0, &volume)).unwrap_err();
            refusal.code() == Unavailable && refusal.message().contains(why)
        });
    }
}
