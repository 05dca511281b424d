//! Calls reach the node that holds the volume, and new volumes go where they should.

use tonic::Code::*;

use crate::{Cluster, block, node_of, support::*};

#[test]
fn every_call_reaches_the_holder_and_brings_back_its_verdict() {
    let cluster = Cluster::start(&["64Mi", "64Mi"]);
    let berth = &cluster.controller;
    for (node, name) in cluster.nodes.iter().zip(["a", "b"]) {
        let id = berth.create(&block(name, 8).on(&[name], &[name])).unwrap().volume_id;
        berth.modify(&id, &[("provisioning", "thin")]).unwrap();
        assert_eq!(berth.expand(&id, 16 * MI).unwrap(), 16 * MI);
        assert_eq!(node.parameters(&id)["provisioning"], "thin");
        assert_eq!(berth.get(&id).unwrap(), node.get(&id).unwrap());

        let at = node.paths(&id, &block(name, 8));
        node.mount(&at);
        let refusals = |client: &Client| {
            let all = [
                client.modify(&id, &[("iop", "5 %é")]),
                client.expand(&id, GI).map(drop),
                client.delete(&id),
                client.create(&block(name, 32)).map(drop),
            ];
            all.map(Result::unwrap_err).map(|status| (status.code(), status.message().to_owned()))
        };
        assert_eq!(refusals(berth), refusals(node));
        assert_eq!(
            refusals(berth).map(|(code, _)| code),
            [InvalidArgument, OutOfRange, FailedPrecondition, AlreadyExists]
        );

        node.unmount(&at);
        berth.delete(&id).unwrap();
        berth.delete(&id).unwrap();
        refused(berth.modify(&id, &[]), NotFound, &[]);
    }
}

#[test]
fn lists_and_capacity_show_each_change_at_once() {
    let cluster = Cluster::start(&["64Mi", "32Mi"]);
    let berth = &cluster.controller;
    for round in 0..20 {
        let id = berth.create(&block(&format!("v{round}"), 8).on(&["a"], &[])).unwrap().volume_id;
        assert_eq!(berth.ids(), [id.as_str()]);
        let everywhere = berth.capacity_at(None, &[]);
        assert_eq!((everywhere.available_capacity, everywhere.maximum_volume_size), (88 * MI, Some(56 * MI)));
        berth.delete(&id).unwrap();
        assert_eq!((berth.ids().len(), berth.capacity_at(Some("a"), &[]).available_capacity), (0, 64 * MI));
    }
    assert_eq!(berth.capacity_at(Some("stranger"), &[]).available_capacity, 0);
    assert_eq!(berth.capacity_at(Some("a"), &[("pool", "absent")]).available_capacity, 0);
}

#[test]
fn a_restarted_controller_learns_a_large_inventory() {
    let mut cluster = Cluster::start(&["1Gi", "1Gi"]);
    race(6, |part| {
        (0..100).for_each(|index| drop(cluster.nodes[part % 2].create(&block(&format!("v{part}-{index}"), 1)).unwrap()))
    });
    cluster.controller.crash_and_restart();
    let mut expected = [cluster.nodes[0].ids(), cluster.nodes[1].ids()].concat();
    let mut listed = cluster.controller.ids();
    expected.sort();
    listed.sort();
    assert_eq!((listed.len(), listed), (600, expected));
    let first = cluster.controller.page("", 500).unwrap();
    assert_eq!(cluster.controller.page(&first.next_token, 500).unwrap().entries.len(), 100);
}

#[test]
fn placement_follows_preferred_then_requisite_and_moves_on_from_a_full_node() {
    let cluster = Cluster::start(&["10Mi", "10Mi", "100Mi"]);
    let place = |name| cluster.controller.create(&block(name, 8).on(&["a", "b"], &["b"]));
    assert_eq!(node_of(&place("first").unwrap()), "b");
    assert_eq!(node_of(&place("second").unwrap()), "a");
    refused(place("third"), ResourceExhausted, &["no room"]);
    assert_eq!(node_of(&cluster.controller.create(&block("third", 8).on(&[], &["b"])).unwrap()), "c");
}

#[test]
fn with_no_preference_volumes_spread_by_free_space() {
    let cluster = Cluster::start(&["100Mi", "141Mi"]);
    for index in 0..4 {
        assert_eq!(node_of(&cluster.controller.create(&block(&format!("v{index}"), 10).on(&[], &[])).unwrap()), "b");
    }
    race(10, |index| cluster.controller.create(&block(&format!("burst{index}"), 10)).unwrap());
    let counts = cluster.counts();
    assert!((3..=7).contains(&counts[0]), "{counts:?}");
    assert_eq!(node_of(&cluster.controller.create(&block("v0", 10)).unwrap()), "b");
}

#[test]
fn a_pool_that_only_some_nodes_have_reschedules_and_one_that_none_has_is_a_mistake() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    cluster.nodes[1].args.push("--pool=fast=dir:fast".into());
    cluster.nodes[1].crash_and_restart();
    eventually("the pool is known", || cluster.controller.capacity(&[("pool", "fast")]) > 0);
    let fast = block("data", 1).with("pool", "fast");
    refused(cluster.controller.create(&fast.clone().on(&["a"], &["a"])), ResourceExhausted, &["fast"]);
    assert_eq!(node_of(&cluster.controller.create(&fast.on(&["a", "b"], &["a"])).unwrap()), "b");
    refused(cluster.controller.create(&block("other", 1).with("pool", "nowhere")), InvalidArgument, &["no such pool"]);
}

#[test]
fn node_names_too_long_for_a_label_work() {
    let names = ["1", "2"].map(|end| format!("{}.example.{end}", "long".repeat(50)));
    let cluster = Cluster::with_nodes(&[(&names[0], "64Mi"), (&names[1], "64Mi")]);
    for (node, name) in cluster.nodes.iter().zip(&names) {
        let info = call(node.node().node_get_info(csi::NodeGetInfoRequest {})).unwrap();
        let label = &info.accessible_topology.unwrap().segments["berth.csi.local/node"];
        assert!(&info.node_id == name && label.len() <= 63);
        let made = cluster.controller.create(&block(label, 1).on(&[label], &[label])).unwrap();
        assert_eq!(node_of(&made), label);
        cluster.controller.expand(&made.volume_id, 2 * MI).unwrap();
    }
    assert_eq!(cluster.counts(), [1, 1]);
}

#[test]
fn the_client_covers_the_cluster() {
    let cluster = Cluster::start(&["64Mi", "128Mi"]);
    let berth = &cluster.controller;
    assert_eq!(berth.json(&["volume", "create", "db", "--size", "16Mi"])["node"], "b");
    assert_eq!(berth.json(&["volume", "modify", "db", "provisioning=thin"])["parameters"]["provisioning"], "thin");
    assert_eq!(berth.json(&["pool", "list"])[1]["provisionedBytes"], 16 * MI);
    assert!(
        String::from_utf8(berth.berth(&["volume", "mount", "db", "here"]).stderr)
            .unwrap()
            .contains("on the volume's node")
    );
    berth.json(&["volume", "delete", "db"]);
    assert_eq!(berth.json(&["volume", "list"]), serde_json::json!([]));
    assert!(berth.berth(&["probe"]).status.success());
}

#[test]
fn a_create_passes_over_a_pool_that_is_read_only() {
    let mut cluster = Cluster::start(&["64Mi", "32Mi"]);
    let sandbox = cluster.controller.sandbox.clone();
    let pool = sandbox.path("pool0");
    run("mount", &["--bind", text(&pool), text(&pool)]);
    cluster.nodes[0].crash_and_restart();
    cluster.await_node("a", true);
    let kept = cluster.controller.create_patiently(&block("kept", 1).on(&["a"], &[])).unwrap().volume_id;
    run("mount", &["-o", "remount,bind,ro", text(&pool)]);

    assert_eq!(node_of(&cluster.controller.create(&block("new", 1).on(&["a", "b"], &["a"])).unwrap()), "b");
    refused(cluster.controller.create(&block("only there", 1).on(&["a"], &[])), ResourceExhausted, &["Read-only"]);
    cluster.await_node("a", false);
    let problem = || cluster.controller.json(&["volume", "list", "--node", "a"])[0]["problem"].take();
    eventually("the list shows it", || problem().is_string());
    assert!(cluster.controller.get(&kept).unwrap().1.abnormal);

    run("mount", &["-o", "remount,bind,rw", text(&pool)]);
    cluster.await_node("a", true);
    eventually("the list shows it", || problem().is_null());
}

#[test]
fn a_check_and_a_repair_reach_the_volumes_node() {
    let cluster = Cluster::start(&["64Mi"]);
    cluster.controller.create(&Spec::new("db", "ext4", MI)).unwrap();
    assert_eq!(cluster.controller.json(&["volume", "check", "db"])["verdict"], "clean");
    let snapshot = cluster.controller.json(&["volume", "repair", "db"])["snapshot"]["id"].take();
    assert_eq!(cluster.controller.json(&["snapshot", "list"])[0]["id"], snapshot);
}
