//! The guard pod, which a drain cannot evict until the data has left.

use std::thread;

use serde_json::{Value, json};

use super::Lab;
use crate::support::*;

#[test]
fn a_guard_stays_until_all_unpinned_volumes_have_arrived_elsewhere() {
    let lab = Lab::start(&["64Mi", "64Mi"], &["--guard-template", "guard"]);
    lab.api.create(
        "/api/v1/namespaces/default/podtemplates",
        json!({"metadata": {"name": "guard"}, "template": {"spec": pod("", &[])["spec"]}}),
    );
    let guards = |node: &str| {
        lab.api.names(&format!("{PODS}?labelSelector=berth.csi.local/guard&fieldSelector=spec.nodeName={node}"))
    };
    let start = |name: &str, node: usize, volume| {
        let mut user = pod(name, &[name]);
        user["spec"]["nodeName"] = super::NAMES[node].into();
        lab.api.create(PODS, user);
        thread::scope(|scope| {
            let mounting = scope.spawn(|| lab.mount(node, volume));
            eventually("a guard is made", || guards(super::NAMES[node]).len() == 1);
            lab.api.patch(
                PODS,
                &format!("{}/status", guards(super::NAMES[node])[0]),
                json!({"status": {"phase": "Running"}}),
            );
            mounting.join().unwrap()
        })
    };
    let stop = |name, at: &Mounted| {
        lab.nodes[0].unmount(at);
        lab.api.delete(PODS, name);
    };
    let pinned = lab.provision("pinned", 4, "pinned", "a");
    let gone = lab.provision("gone", 4, "durability", "a");
    eventually("a volume that no pod uses has a guard", || guards("a").len() == 1);
    lab.controller.delete(&gone.1).unwrap();
    eventually("a node with no such volume has none", || guards("a").is_empty());

    let [idle, followed, stranded] =
        ["idle", "followed", "stranded"].map(|name| lab.provision(name, 4, "durability", "a"));
    let (first, second) = (start("followed", 0, &followed), start("stranded", 0, &stranded));
    write_data(&second.target, 1).unwrap();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": guards("a")[0]}});
    let budget = format!("/apis/policy/v1/namespaces/default/poddisruptionbudgets/{}", guards("a")[0]);
    assert_eq!(lab.api.get(&budget)["spec"]["minAvailable"], 1);
    let refusal = lab
        .api
        .try_call("POST".parse().unwrap(), &format!("{PODS}/{}/eviction", guards("a")[0]), &eviction)
        .unwrap_err();
    assert!(refusal.to_string().contains("disruption budget"), "{refusal}");

    lab.cordon("a", true);
    stop("followed", &first);
    stop("stranded", &second);
    start("followed", 1, &followed);
    eventually("the guard has gone", || guards("a").is_empty());
    assert_eq!((lab.nodes[0].ids(), lab.nodes[1].ids().contains(&idle.1)), (vec![pinned.1], true));
    assert_data(&start("stranded", 1, &stranded).target, 1);
}

/// Karpenter's `IsWaitingEviction`: it waits for no pod that tolerates its taint, or that a Node owns.
fn karpenter_waits_for(pod: &Value) -> bool {
    let is = |field: &Value, value: &str| field.as_str().is_none_or(|field| field.is_empty() || field == value);
    let tolerates = |it: &Value| is(&it["key"], "karpenter.sh/disrupted") && is(&it["effect"], "NoSchedule");
    !pod["spec"]["tolerations"].as_array().unwrap().iter().any(tolerates) && owner_kind(pod) != "Node"
}

/// Cluster Autoscaler's drainability rules, up to the one by which a spent budget blocks the node.
fn cluster_autoscaler_heeds_the_budget_of(pod: &Value) -> bool {
    let annotations = &pod["metadata"]["annotations"];
    annotations["kubernetes.io/config.mirror"].is_null()
        && annotations["cluster-autoscaler.kubernetes.io/daemonset-pod"] != "true"
        && annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] != "true"
        && owner_kind(pod) != "DaemonSet"
}

fn owner_kind(pod: &Value) -> &str {
    pod["metadata"]["ownerReferences"][0]["kind"].as_str().unwrap()
}

/// kubelet admits, and the taint manager spares, a pod that names its node if it tolerates the NoExecute taints.
fn runs_under_any_taint(pod: &Value) -> bool {
    let tolerates = |it: &Value| it["key"].is_null() && (it["effect"].is_null() || it["effect"] == "NoExecute");
    pod["spec"]["nodeName"].is_string() && pod["spec"]["tolerations"].as_array().unwrap().iter().any(tolerates)
}

#[test]
fn autoscalers_wait_for_the_charts_guard_and_it_runs_on_a_tainted_node() {
    let lab = Lab::start(&["64Mi"], &["--guard-template", "guard"]);
    let manifests = std::fs::read_to_string("deploy/kubernetes/berth.yaml").unwrap();
    let template = manifests.split("---\n").find(|object| object.contains("kind: PodTemplate")).unwrap();
    let template = serde_saphyr::from_str::<Value>(template).unwrap()["template"].take();
    lab.api.create(
        "/api/v1/namespaces/default/podtemplates",
        json!({"metadata": {"name": "guard"}, "template": template}),
    );
    lab.provision("data", 4, "durability", "a");
    let mut user = pod("user", &["data"]);
    user["spec"]["nodeName"] = "a".into();
    lab.api.create(PODS, user);

    let guard = || lab.api.get(&format!("{PODS}?labelSelector=berth.csi.local/guard"))["items"][0].clone();
    eventually("a guard is made", || !guard().is_null());
    let made = guard();
    assert!(karpenter_waits_for(&made), "{made:#}");
    assert!(cluster_autoscaler_heeds_the_budget_of(&made) && runs_under_any_taint(&made), "{made:#}");

    // One that an earlier release made tolerates everything, and is replaced.
    let mut tolerations = made["spec"]["tolerations"].clone();
    tolerations.as_array_mut().unwrap().push(json!({"operator": "Exists"}));
    lab.api.patch(PODS, made["metadata"]["name"].as_str().unwrap(), json!({"spec": {"tolerations": tolerations}}));
    eventually("it is replaced", || {
        Some(guard()).filter(|now| !now.is_null()).is_some_and(|now| karpenter_waits_for(&now))
    });
    assert_ne!(guard()["metadata"]["uid"], made["metadata"]["uid"]);
}
