//! Pods as the real API server admits them.

use serde_json::{Value, json};

use super::Lab;
use crate::support::*;

const TERMS: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

/// With `small` (4Mi) and `pinned` on a, and `large` (16Mi) on b. The node c has room only for `small`.
fn lab() -> Lab {
    let address = new_address();
    let lab = Lab::start(&["64Mi", "64Mi", "8Mi"], &["--webhook", "berth", "--webhook-listen", &address]);
    lab.api.add_webhook(&address);
    for (name, size, failover, node) in
        [("small", 4, "durability", "a"), ("large", 16, "availability", "b"), ("pinned", 1, "pinned", "a")]
    {
        lab.provision(name, size, failover, node);
    }
    await_place(&lab, &pod("p", &["small"]), "a");
    lab
}

fn admit(lab: &Lab, pod: &Value) -> Result<Value, kube::Error> {
    lab.api.try_call("POST".parse().unwrap(), &format!("{PODS}?dryRun=All"), pod)
}

fn confinement(nodes: &str) -> Value {
    json!({"key": "berth.csi.local/node", "operator": "In", "values": nodes.split(',').collect::<Vec<_>>()})
}

/// The nodes in the last requirement of its first term. Empty if it has none.
pub fn place(lab: &Lab, pod: &Value) -> String {
    let admitted = admit(lab, pod).unwrap();
    let last = admitted.pointer(&format!("{TERMS}/0/matchExpressions")).and_then(|all| all.as_array()?.last());
    last.map(|it| {
        it["values"].as_array().unwrap().iter().map(|node| node.as_str().unwrap()).collect::<Vec<_>>().join(",")
    })
    .unwrap_or_default()
}

#[track_caller]
pub fn await_place(lab: &Lab, pod: &Value, nodes: &str) {
    eventually(&format!("the pod is placed on {nodes}"), || place(lab, pod) == nodes);
}

fn set_failure_policy(lab: &Lab, policy: &str) {
    let all = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let mut webhooks = lab.api.get(&format!("{all}/berth"))["webhooks"].take();
    webhooks[0]["failurePolicy"] = policy.into();
    lab.api.patch(all, "berth", json!({"webhooks": webhooks}));
}

#[test]
fn a_pod_goes_to_its_data_or_else_to_where_there_is_room() {
    let mut lab = lab();
    // Or a webhook that fails would pass for one that has nothing to say.
    set_failure_policy(&lab, "Fail");
    lab.api.add_claim("unbound", "");
    lab.api.add_claim("dangling", "no-such-volume");
    for (claims, nodes) in [
        (&[][..], ""),
        (&["pinned"], ""),
        (&["missing", "unbound", "../odd"], ""),
        (&["missing", "large", "unbound", "dangling"], "b"),
        (&["small", "large"], "b"),
        (&["large", "small", "small"], "b"),
        (&["large", "pinned"], "a"),
        (&["pinned", "large"], "a"),
    ] {
        assert_eq!(place(&lab, &pod("p", claims)), nodes, "{claims:?}");
    }
    let with = |claims, patch: Value| {
        let mut pod = pod("p", claims);
        json_patch::merge(&mut pod, &patch);
        pod
    };
    let mut nameless = with(&["large"], json!({"metadata": {"name": null, "generateName": "p-"}}));
    assert_eq!(place(&lab, &nameless), "b");
    assert_eq!(
        place(&lab, &with(&["large"], json!({"metadata": {"labels": {"app.kubernetes.io/name": "berth"}}}))),
        ""
    );
    assert_eq!(place(&lab, &with(&["large"], json!({"spec": {"nodeName": "a"}}))), "");
    assert_eq!(place(&lab, &with(&["small"], json!({"spec": {"nodeSelector": {"berth.csi.local/node": "c"}}}))), "c");

    // The claim `p-scratch` is not this pod's, whatever its name says.
    lab.provision("p-scratch", 32, "durability", "a");
    let template = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}});
    nameless["spec"]["volumes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}));
    assert_eq!(place(&lab, &nameless), "b");
    nameless["metadata"] = json!({"name": "p"});
    assert_eq!(place(&lab, &nameless), "b");

    let own = [
        json!({"key": "zone", "operator": "DoesNotExist"}),
        json!({"key": "metadata.name", "operator": "In", "values": ["c"]}),
    ];
    let terms = json!([{"matchExpressions": [own[0]]}, {"matchFields": [own[1]]}]);
    let choosy = with(
        &["small"],
        json!({"spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}}}),
    );
    let mut once = admit(&lab, &choosy).unwrap();
    let expected = json!([{"matchExpressions": [own[0], confinement("a")]}, {"matchFields": [own[1]], "matchExpressions": [confinement("a")]}]);
    assert_eq!(once.pointer(TERMS), Some(&expected));

    lab.cordon("a", true);
    await_place(&lab, &pod("p", &["small"]), "b,c");
    once["metadata"]["uid"].take();
    assert_eq!(admit(&lab, &once).unwrap().pointer(TERMS), Some(&expected));
    assert_eq!(place(&lab, &with(&["small"], json!({"spec": {"tolerations": [{"operator": "Exists"}]}}))), "a");
    lab.cordon("a", false);
    lab.api.delete(NODES, "b");
    await_place(&lab, &pod("p", &["large"]), "a");

    lab.controller.kill();
    admit(&lab, &pod("p", &["large"])).unwrap_err();
    set_failure_policy(&lab, "Ignore");
    eventually("pods are admitted again", || admit(&lab, &pod("p", &["large"])).is_ok());
    assert_eq!(place(&lab, &pod("p", &["large"])), "");
}

#[test]
fn a_node_that_began_to_receive_a_volume_is_no_place_while_its_agent_is_down() {
    let mut lab = lab();
    let volume = lab.provision("moving", 4, "durability", "a");
    lab.interrupt_move(&volume, "Adopt");
    // Keeps the move from ending.
    lab.api.inject(|request| request.starts_with("GET /api/v1/nodes/b").then_some(Fault::Status(500)));
    lab.controller.start();
    lab.cordon("a", true);
    await_place(&lab, &pod("p", &["moving"]), "b,c");
    lab.nodes[1].kill();
    await_place(&lab, &pod("p", &["moving"]), "c");
}

#[test]
fn a_miss_is_confirmed_and_a_failed_lookup_is_a_refusal() {
    let mut lab = lab();
    lab.api.requests();
    assert_eq!(place(&lab, &pod("p", &["large", "pinned"])), "a");
    assert!(!lab.api.requests().iter().any(|request| request.contains("persistentvolume")));
    for fault in [Fault::Status(500), Fault::Status(403), Fault::Hang] {
        lab.api.inject(move |request| request.contains("persistentvolumeclaims/").then(|| fault.clone()));
        let kube::Error::Api(status) = admit(&lab, &pod("p", &["large", "missing"])).unwrap_err() else { panic!() };
        assert!(status.code == 503 && status.message.contains("try again"), "{status:?}");
        assert_eq!((place(&lab, &pod("p", &["large"])), place(&lab, &pod("p", &[]))), ("b".into(), String::new()));
    }

    // With its watches stuck, the controller has never heard of this claim or its volume.
    lab.api.inject(|request| request.contains("watch=true").then_some(Fault::Hang));
    lab.controller.crash_and_restart();
    await_place(&lab, &pod("p", &["small"]), "a");
    lab.provision("late", 1, "durability", "c");
    assert_eq!(place(&lab, &pod("p", &["late"])), "c");
}

#[test]
fn a_pending_pod_whose_place_has_gone_stale_is_evicted_or_told() {
    let lab = lab();
    let controlled = |name: &str, claim| {
        let mut pod = pod(name, &[claim]);
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true}]);
        pod
    };
    for pod in [controlled("controlled", "small"), controlled("fine", "large"), pod("bare", &["small"])] {
        lab.api.create(PODS, pod);
    }
    // This one is given a node that has no room for its volume.
    let schedule_badly = |name: &str| {
        lab.api.create(PODS, controlled(name, "large"));
        let binding = json!({"metadata": {"name": name}, "target": {"name": "c"}});
        lab.api.create(&format!("{PODS}/{name}/binding"), binding);
    };
    schedule_badly("crowded");
    // So are these, which the webhook has not seen. One would only be made there again.
    lab.api.delete("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", "berth");
    await_place(&lab, &pod("p", &["large"]), "");
    schedule_badly("unplaced");
    let mut insistent = controlled("insistent", "large");
    insistent["spec"]["nodeName"] = "c".into();
    lab.api.create(PODS, insistent);
    lab.cordon("a", true);
    eventually("all are dealt with", || lab.api.events("StalePlacement").len() == 5);
    for name in ["crowded", "unplaced"] {
        assert!(lab.api.get(&format!("{PODS}/{name}"))["metadata"]["deletionTimestamp"].is_string(), "{name}");
        lab.api.delete(PODS, name);
    }
    assert!(lab.api.get(&format!("{PODS}/insistent"))["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(lab.api.names(PODS), ["bare", "fine", "insistent"]);
    assert!(
        lab.api
            .events("StalePlacement")
            .iter()
            .any(|event| event.starts_with("Warning bare:") && event.contains("b, c"))
    );
}
