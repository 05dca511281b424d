//! The controllers give each agent a certificate for its pod's token.

use std::fs;

use serde_json::{Value, json};

use crate::{Cluster, block, support::*};

const NAMESPACE: &str = "/api/v1/namespaces/default";
const AUDIENCE: &str = "berth.csi.local/agent";

/// Nodes `a` and `b` that are still on the shared certificate.
struct Site {
    api: ApiServer,
    cluster: Cluster,
}

fn without_files(server: &mut Server) {
    let flag = server.args.iter().position(|arg| arg == "--tls-dir").unwrap();
    server.args.drain(flag..flag + 2);
}

impl Site {
    fn start() -> Self {
        let cluster = Cluster::start(&["64Mi", "64Mi"]);
        let api = ApiServer::start(&cluster.controller.path(""));
        for account in ["agent", "other"] {
            api.create(&format!("{NAMESPACE}/serviceaccounts"), json!({"metadata": {"name": account}}));
        }
        for (name, node, account) in [("a", "a", "agent"), ("b", "b", "agent"), ("workload", "b", "other")] {
            let mut pod = pod(name, &[]);
            (pod["spec"]["nodeName"], pod["spec"]["serviceAccountName"]) = (node.into(), account.into());
            api.create(PODS, pod);
        }
        ["a", "b"].into_iter().for_each(|node| api.add_node(node));
        Self { api, cluster }
    }

    /// As kubelet does for the agent of `node`.
    fn project_token(&self, node: &str, account: &str, pod: Option<&str>, audience: &str) {
        let bound = pod.map_or(Value::Null, |name| json!({"apiVersion": "v1", "kind": "Pod", "name": name}));
        let request = json!({"spec": {"audiences": [audience], "boundObjectRef": bound}});
        let answer = self.api.create(&format!("{NAMESPACE}/serviceaccounts/{account}/token"), request);
        fs::write(self.cluster.controller.path(&format!("{node}.token")), answer["status"]["token"].as_str().unwrap())
            .unwrap();
    }

    fn project_authority(&self) {
        let read = || self.api.try_call("GET".parse().unwrap(), &format!("{NAMESPACE}/configmaps/ca"), &Value::Null);
        eventually("it is published", || read().is_ok());
        fs::write(self.cluster.controller.path("ca.crt"), read().unwrap()["data"]["ca.crt"].as_str().unwrap()).unwrap();
    }

    fn upgrade_controller(&mut self, lifetime: &str) {
        let issuing = ["--authority", "ca", "--agent-account", "agent", "--certificate-lifetime", lifetime];
        self.cluster.controller.restart_with(&[&["--kubernetes", "default"], &issuing[..]].concat());
    }

    fn upgrade_agent(&mut self, index: usize) {
        let node = ["a", "b"][index];
        self.project_token(node, "agent", Some(node), AUDIENCE);
        self.cluster.nodes[index].restart_with(&[
            "--token-file",
            &format!("{node}.token"),
            "--authority-file",
            "ca.crt",
        ]);
    }

    /// As a new install has it.
    fn with_own_certificates(lifetime: &str) -> Self {
        let mut site = Self::start();
        site.cluster.nodes.iter_mut().chain([&mut site.cluster.controller]).for_each(without_files);
        (0..2).for_each(|index| site.upgrade_agent(index));
        site.upgrade_controller(lifetime);
        site.project_authority();
        site
    }

    /// Has `controller` clone a volume from each node to the other.
    fn copy_both_ways(&self, controller: &Server, name: &str) {
        for (from, to) in [("a", "b"), ("b", "a")] {
            let source = block(&format!("{name} on {from}"), 1).on(&[from], &[]);
            eventually("it is made", || controller.create(&source).is_ok());
            let copy = block(&format!("{name} from {from}"), 1).from(&controller.create(&source).unwrap().volume_id);
            eventually("it is copied", || controller.create(&copy.clone().on(&[to], &[])).is_ok());
        }
    }
}

#[test]
fn renewal_drops_no_connection_and_a_deleted_node_gets_none() {
    let site = Site::with_own_certificates("12s");
    let controller = &site.cluster.controller;
    site.copy_both_ways(controller, "first");
    let count = |words| controller.log().matches(words).count();
    let connections = count("connected to a node");
    eventually("the first ones have expired", || count("issued a certificate") >= 10);
    site.copy_both_ways(controller, "later");
    assert_eq!(count("connected to a node"), connections);

    site.api.delete(NODES, "b");
    site.cluster.await_log("refused a certificate for b: there is no Node b");
    site.cluster.await_node("b", false);
    site.cluster.await_node("a", true);
    let token = fs::read_to_string(controller.path("b.token")).unwrap();
    assert!(!(controller.log() + &site.cluster.nodes[1].log()).contains(&token));
}

#[test]
fn only_the_token_of_an_agent_on_that_very_node_gets_its_certificate() {
    let mut site = Site::with_own_certificates("24h");
    site.cluster.await_node("b", true);
    assert_eq!(site.cluster.nodes[1].finding("certificate")["level"], "ok");
    site.cluster.nodes[1].kill();
    for (index, (account, pod, audience, why)) in [
        ("agent", Some("a"), AUDIENCE, "its token is that of a"),
        ("other", Some("workload"), AUDIENCE, "its token is not that of the service account agent"),
        ("agent", Some("b"), "berth", "its token is not valid"),
        ("agent", None, AUDIENCE, "its token is bound to no pod"),
    ]
    .into_iter()
    .enumerate()
    {
        site.project_token("b", account, pod, audience);
        (index == 0).then(|| site.cluster.nodes[1].start());
        site.cluster.await_log(&format!("refused a certificate for b: {why}"));
        site.cluster.await_node("b", false);
    }
    assert_holds(site.cluster.nodes[1].finding("certificate"), &["warning", "none yet"]);
    site.project_token("b", "agent", Some("b"), AUDIENCE);
    site.cluster.await_node("b", true);

    // A second controller takes the same authority, and so issues nothing.
    let args: Vec<_> = site.cluster.controller.args.iter().map(String::as_str).collect();
    let second = Server::launch(&site.cluster.controller.sandbox, "second", &args);
    site.copy_both_ways(&second, "data");
    assert!(!second.log().contains("issued a certificate") && !second.log().contains("made a new authority"));
}

#[test]
fn a_new_authority_reaches_the_nodes_that_are_connected() {
    let site = Site::with_own_certificates("24h");
    site.copy_both_ways(&site.cluster.controller, "before");
    site.api.delete(&format!("{NAMESPACE}/secrets"), "ca");
    let published = || site.cluster.controller.log().matches("published the authority").count();
    eventually("another is published", || published() == 2);
    site.project_authority();
    site.copy_both_ways(&site.cluster.controller, "after");
}

#[test]
fn each_step_from_the_shared_certificate_to_their_own_keeps_all_in_touch() {
    let mut site = Site::start();
    let earlier = site.cluster.second_controller();
    site.upgrade_agent(0);
    site.copy_both_ways(&earlier, "before the controllers");
    site.upgrade_controller("24h");
    site.cluster.await_log("issued a certificate");
    site.copy_both_ways(&site.cluster.controller, "before the authority is mounted");
    site.project_authority();
    site.copy_both_ways(&site.cluster.controller, "with one old agent");
    site.upgrade_agent(1);
    site.copy_both_ways(&site.cluster.controller, "with both");
    site.copy_both_ways(&earlier, "by an old controller");
    assert_holds(site.cluster.nodes[0].finding("certificate"), &["warning", "all nodes share"]);

    without_files(&mut site.cluster.nodes[0]);
    site.cluster.nodes[0].crash_and_restart();
    site.copy_both_ways(&site.cluster.controller, "while it is turned off");
    without_files(&mut site.cluster.controller);
    site.cluster.controller.crash_and_restart();
    site.copy_both_ways(&site.cluster.controller, "once it is off");
    assert_eq!(site.cluster.nodes[0].finding("certificate")["level"], "ok");
    Client(crate::security::dial(&site.cluster, Some("tls/controller"))).page("", 0).unwrap_err();
}
