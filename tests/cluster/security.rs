//! Only the controller's identity may call a node.

use std::{fs, net::TcpStream};

use tonic::{
    Code::*,
    transport::{Channel, Endpoint},
};

use crate::{Cluster, block, controller, support::*};

/// A channel to the first node that trusts it, and shows the certificate in `identity`.
pub fn dial(cluster: &Cluster, identity: Option<&str>) -> Channel {
    dial_node(cluster, 0, identity)
}

pub fn dial_node(cluster: &Cluster, node: usize, identity: Option<&str>) -> Channel {
    let identity = identity.map(|dir| cluster.controller.path(dir));
    dial_agent(&cluster.addresses[node], &cluster.controller.path("tls"), identity.as_deref())
}

#[test]
fn other_identities_strangers_and_anonymous_callers_are_refused() {
    let cluster = Cluster::start(&["64Mi"]);
    run(BERTH, &["certs", text(&cluster.controller.path("strange"))]);
    let _silent = TcpStream::connect(&cluster.addresses[0]).unwrap();
    let rightful = Client(dial(&cluster, Some("tls/controller")));
    let id = rightful.create(&block("data", 1)).unwrap().volume_id;

    for identity in ["tls/node", "tls/sweeper"] {
        let caller = Client(dial(&cluster, Some(identity)));
        refused(caller.delete(&id), PermissionDenied, &["controller"]);
        refused(caller.create(&block("more", 1)), PermissionDenied, &[]);
        refused(caller.page("", 0), PermissionDenied, &[]);
    }
    let plain = RUNTIME
        .block_on(async { Endpoint::from_shared(format!("http://{}", cluster.addresses[0])).unwrap().connect_lazy() });
    for channel in [dial(&cluster, Some("strange/controller")), dial(&cluster, None), plain] {
        Client(channel).delete(&id).unwrap_err();
    }
    // Not even the controller can have something mounted.
    refused(rightful.stage(&cluster.nodes[0].paths(&id, &block("data", 1))), Unimplemented, &[]);
    assert_eq!(cluster.nodes[0].ids(), [id]);
}

#[test]
fn a_controller_trusts_only_the_node_identity() {
    let mut cluster = Cluster::start(&["64Mi"]);
    *cluster.nodes[0].args.last_mut().unwrap() = "tls/sweeper".into();
    cluster.nodes[0].crash_and_restart();
    let fresh = cluster.second_controller();
    refused(fresh.create(&block("data", 1)), Unavailable, &[]);
    assert!(fresh.log().contains("not valid for name"), "{}", fresh.log());
}

#[test]
fn certificates_reload_without_a_restart() {
    let mut cluster = Cluster::start(&["64Mi"]);
    let sandbox = cluster.controller.sandbox.clone();
    run(BERTH, &["certs", text(&sandbox.path("next"))]);
    run("cp", &["-r", text(&sandbox.path("tls")), text(&sandbox.path("old"))]);

    // Half way through the swap, the old ones still serve.
    fs::copy(sandbox.path("next/node/tls.key"), sandbox.path("tls/node/tls.key")).unwrap();
    Client(dial(&cluster, Some("old/controller"))).create(&block("before", 1)).unwrap();

    fs::remove_dir_all(sandbox.path("tls")).unwrap();
    fs::rename(sandbox.path("next"), sandbox.path("tls")).unwrap();
    Client(dial(&cluster, Some("old/controller"))).create(&block("stale", 1)).unwrap_err();
    controller(&sandbox, "renewed", &cluster.addresses).create(&block("after", 1)).unwrap();

    // The first controller, started on the old ones, connects again with the new.
    cluster.nodes[0].crash_and_restart();
    eventually("the controller has reloaded", || cluster.controller.create(&block("last", 1)).is_ok());
}

#[test]
fn certificates_are_never_overwritten_and_missing_ones_are_named() {
    let cluster = Cluster::start(&["64Mi"]);
    let berth = &cluster.controller;
    let key = || fs::read(berth.path("tls/node/tls.key")).unwrap();
    let before = key();
    assert!(String::from_utf8(berth.berth(&["certs", "tls"]).stderr).unwrap().contains("exists"));
    assert_eq!(key(), before);
    let mut lost =
        Server::prepare(&berth.sandbox, "lost", &["controller", "--peer", &cluster.addresses[0], "--tls-dir", "tls"]);
    assert!(lost.try_start().unwrap_err().contains("tls/ca.crt"));
}
