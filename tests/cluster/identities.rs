//! A node that has a certificate of its own, from `berth certs`, can speak only for itself.

use std::fs;

use tonic::Code::*;

use crate::{
    Cluster, block,
    security::dial,
    support::{
        own::{agent_client::AgentClient, transfer_client::TransferClient},
        *,
    },
};

impl Cluster {
    /// Restarts a node with the certificate that names `name`.
    fn certify(&mut self, node: usize, name: &str, flags: &[&str]) {
        let made = self.controller.berth(&[&["certs", "tls", "--node", name], flags].concat());
        assert!(made.status.success(), "{made:?}");
        let dir = self.nodes[node].args.iter().position(|arg| arg == "--tls-dir").unwrap() + 1;
        self.nodes[node].args[dir] = format!("tls/nodes/{name}");
        self.nodes[node].crash_and_restart();
    }

    pub fn await_log(&self, words: &str) {
        eventually(&format!("the controller has logged {words}"), || self.controller.log().contains(words));
    }
}

#[test]
fn a_node_cannot_report_as_another_and_the_shared_certificate_can_be_refused() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    assert_holds(cluster.nodes[0].finding("certificate"), &["warning", "all nodes share"]);
    cluster.certify(0, "a", &[]);
    assert_eq!(cluster.nodes[0].finding("certificate")["level"], "ok");
    // Between a node with its own and one with the shared one.
    cluster.await_node("a", true);
    let source = cluster.controller.create_patiently(&block("source", 1).on(&["a"], &[])).unwrap().volume_id;
    cluster.controller.create_patiently(&block("copy", 1).from(&source).on(&["b"], &[])).unwrap();

    cluster.controller.restart_with(&["--refuse-shared-certificate"]);
    cluster.await_log("refused a node's report: the certificate is the shared one, not that of b");
    cluster.certify(1, "a", &[]);
    cluster.await_log("refused a node's report: the certificate is that of a, not of b");
    refused(cluster.controller.create(&block("data", 1).on(&["b"], &[])), Unavailable, &[]);
    cluster.certify(1, "b", &[]);
    cluster.await_node("b", true);
}

#[test]
fn a_ticket_is_good_only_for_its_node_and_at_its_source() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    [(0, "a"), (1, "b")].into_iter().for_each(|(node, name)| cluster.certify(node, name, &[]));
    ["a", "b"].into_iter().for_each(|node| cluster.await_node(node, true));
    assert!(cluster.controller.berth(&["certs", "tls", "--node", "stolen"]).status.success());
    let source = cluster.nodes[0].create(&block("source", 1)).unwrap().volume_id;
    let party = |node: &str| Some(own::Party { node: node.into(), has_own_certificate: true });
    let offer = || {
        let request =
            own::OfferRequest { source: source.clone(), borrower: "copy".into(), resuming: None, reader: party("b") };
        call(AgentClient::new(dial(&cluster, Some("tls/controller"))).offer(request)).unwrap()
    };
    let secret = offer().secret;
    let read = |identity| {
        let request = own::ReadRequest { secret: secret.clone(), start: 0, end: 1 << 20, ..Default::default() };
        call(TransferClient::new(dial(&cluster, Some(identity))).read(request)).map(drop)
    };
    refused(read("tls/nodes/stolen"), PermissionDenied, &["that of stolen, not of b"]);
    refused(read("tls/node"), PermissionDenied, &["the shared one"]);
    assert_holds(cluster.nodes[0].log(), &["refused a ticket: the certificate is that of stolen"]);
    read("tls/nodes/b").unwrap();

    let ticket = Some(own::Ticket { address: cluster.addresses[0].clone(), source: party("c"), ..offer() });
    let import = own::ImportRequest { request: Some(block("forged", 1).from(&source).0), ticket };
    let target = crate::security::dial_node(&cluster, 1, Some("tls/controller"));
    refused(call(AgentClient::new(target).import(import)), Aborted, &["that of a, not of c"]);
    cluster.controller.create_patiently(&block("copy", 1).from(&source).on(&["b"], &[])).unwrap();
}

#[test]
fn one_that_expires_cuts_its_node_off_until_it_is_renewed_and_stops_no_stage() {
    let mut cluster = Cluster::start(&["64Mi"]);
    let spec = block("data", 1);
    let at = cluster.nodes[0].paths(&cluster.controller.create(&spec).unwrap().volume_id, &spec);
    cluster.certify(0, "a", &["--valid-for", "5s"]);
    cluster.await_log("expired");
    cluster.await_node("a", false);
    assert_holds(cluster.nodes[0].finding("certificate"), &["warning", "expired at"]);
    cluster.controller.kill();
    cluster.nodes[0].crash_and_restart();
    cluster.nodes[0].mount(&at);

    cluster.controller.start();
    assert!(cluster.controller.berth(&["certs", "tls", "--node", "a"]).status.success());
    cluster.await_node("a", true);

    fs::remove_dir_all(cluster.controller.path("tls/authority")).unwrap();
    let refusal = cluster.controller.berth(&["certs", "tls", "--node", "b"]).stderr;
    assert_holds(String::from_utf8_lossy(&refusal), &["there is no authority"]);
}
