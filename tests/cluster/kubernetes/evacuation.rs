//! `berth evacuate`, with Kubernetes' own binder.

use serde_json::{Value, json};
use tonic::Code::*;

use super::{Lab, NAMES};
use crate::{block, support::*};

fn start(sizes: &[&str]) -> Lab {
    let mut lab = Lab::start(sizes, &[]);
    lab.api.start_binder();
    lab
}

fn handle(pv: &Value) -> String {
    pv["spec"]["csi"]["volumeHandle"].as_str().unwrap().into()
}

fn reason(lab: &Lab, args: &[&str]) -> String {
    let output = lab.plugin(&[&["evacuate", "a", "-o", "json"], args].concat());
    let left: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &left["canGo"]), (Some(1), &json!(false)));
    left["held"].as_array().unwrap().iter().filter_map(|it| it["reason"].as_str()).collect()
}

#[test]
fn a_run_that_is_cut_off_at_any_step_loses_no_write_and_fires_no_policy() {
    let lab = start(&["256Mi", "256Mi"]);
    let (spec, mut id) = lab.provision("data", 2, "pinned", "a");
    lab.await_bound("data");
    lab.fill(0, &(spec.clone(), id.clone()), 100);
    let (mut seed, mut holds) = (100, 0);
    for step in 0u8.. {
        let (from, to) = (usize::from(step % 2), usize::from(1 - step % 2));
        lab.cordon(NAMES[to], false);
        eventually("the controller has seen that", || {
            lab.plugin(&["evacuate", NAMES[from], "--dry-run"]).status.success()
        });
        let was_cut_off = lab.is_cut_off_at(step.into(), &["evacuate", NAMES[from]]);
        let bound = lab.pv_of("data");
        for pv in lab.api.get(PVS)["items"].as_array().unwrap() {
            let is_in_use = bound.as_ref().is_some_and(|bound| handle(bound) == handle(pv));
            assert!(is_in_use || pv["spec"]["persistentVolumeReclaimPolicy"] == "Retain", "at {step}: {pv}");
        }
        match bound {
            // Its pod has come back meanwhile.
            Some(pv) if handle(&pv) == id => {
                seed = step;
                lab.fill(from, &(spec.clone(), id.clone()), seed);
            }
            Some(_) => {}
            None => {
                let claim = [("csi.storage.k8s.io/pvc/namespace", "default"), ("csi.storage.k8s.io/pvc/name", "data")];
                let empty = claim.iter().fold(block("empty", 1), |spec, (key, value)| spec.with(key, value));
                refused(lab.controller.create(&empty), Unavailable, &["was cut off"]);
                holds += 1;
            }
        }

        assert_eq!(lab.plugin_json(&["evacuate", NAMES[from]])["canGo"], true);
        let (pv, claim) = (lab.pv_of("data").unwrap(), lab.api.get(&format!("{CLAIMS}/data")));
        assert_eq!(lab.api.names(PVS), [handle(&pv)], "at {step}");
        assert_eq!(pv["spec"]["persistentVolumeReclaimPolicy"], "Delete", "at {step}");
        assert_eq!(
            pv["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"][0],
            NAMES[to]
        );
        assert!(!pv.to_string().contains("pending-claim\":\""), "{pv}");
        assert_eq!(
            [&claim["metadata"]["labels"]["app"], &claim["metadata"]["annotations"]["note"], &claim["status"]["phase"]],
            ["db", "mine", "Bound"]
        );
        assert_ne!(std::mem::replace(&mut id, handle(&pv)), id, "a topology has changed");
        assert_eq!(lab.controller.ids(), [id.clone()]);
        let at = lab.mount(to, &(spec.clone(), id.clone()));
        assert_data(&at.target, seed);
        lab.nodes[to].unmount(&at);
        if !was_cut_off {
            assert!(step > 5 && holds > 0);
            break;
        }
    }
}

#[test]
fn snapshots_and_groups_keep_their_ids_and_outlive_the_node() {
    let mut lab = start(&["128Mi", "128Mi", "256Mi"]);
    let volumes = ["data", "log"].map(|name| {
        let spec = block(name, 2).on(&["a"], &[]);
        (spec.clone(), lab.controller.create(&spec).unwrap().volume_id)
    });
    lab.fill(0, &volumes[0], 1);
    let thin = lab.controller.snapshot_with("thin", &volumes[0].1, &[("provisioning", "thin")]).unwrap();
    lab.fill(0, &volumes[0], 2);
    let group = lab.controller.group("both", &[&volumes[0].1, &volumes[1].1]).unwrap();
    let listed = lab.controller.json(&["snapshot", "list"]);
    assert_eq!(lab.plugin_json(&["evacuate", "a", "--to", "b"])["canGo"], true);
    assert_eq!(lab.counts(), [0, 2, 0]);
    assert_eq!(lab.controller.get_group(&group).unwrap(), group);
    let moved = lab.controller.json(&["snapshot", "list"]).to_string();
    assert_eq!(moved, listed.to_string().replace("\"node\":\"a\"", "\"node\":\"b\""));

    // The node that made it no longer speaks for it.
    lab.nodes[1].kill();
    lab.controller.crash_and_restart();
    let request = csi::DeleteSnapshotRequest { snapshot_id: thin.snapshot_id.clone() };
    let is_not_written_off = |lab: &Lab| {
        let deletion = call(lab.controller.controller().delete_snapshot(request.clone()));
        refused(deletion, Unavailable, &["the node b, which may have the snapshot"]);
    };
    is_not_written_off(&lab);
    let (pool, away) = (lab.controller.path("pool1"), lab.controller.path("away"));
    std::fs::rename(&pool, &away).unwrap();
    lab.nodes[1].start();
    eventually("b has answered", || lab.controller.json(&["pool", "list"]).as_array().unwrap().len() == 3);
    is_not_written_off(&lab);
    std::fs::rename(&away, &pool).unwrap();
    lab.nodes[1].crash_and_restart();
    lab.nodes[0].kill();
    lab.api.delete(NODES, "a");
    lab.controller.crash_and_restart();
    lab.await_node("b", true);
    let member = group.snapshots.iter().find(|it| it.source_volume_id == volumes[0].1).unwrap();
    for (seed, snapshot) in [(1, &thin), (2, member)] {
        let spec = block(&format!("restored-{seed}"), 2).from(&snapshot.snapshot_id).on(&["c"], &[]);
        let id = lab.controller.create_patiently(&spec).unwrap().volume_id;
        assert_data(&lab.mount(2, &(spec, id)).target, seed);
    }
    call(lab.controller.controller().delete_snapshot(request)).unwrap();
    lab.controller.delete_group(&group).unwrap();
    assert_eq!(lab.nodes[1].json(&["snapshot", "list"]), json!([]));
}

#[test]
fn what_cannot_leave_is_named_with_its_reason_and_left_as_it_is() {
    let lab = start(&["128Mi", "16Mi", "64Mi"]);
    let (_, id) = lab.provision("data", 32, "pinned", "a");
    lab.await_bound("data");
    let await_reason = |args: &[&str], words: &str| eventually(words, || reason(&lab, args).contains(words));
    await_reason(&["--to", "b"], "b lacks 16Mi");

    let (mut rival, mut user) = (pod("rival", &[]), pod("db", &["data"]));
    (rival["spec"]["nodeName"], rival["metadata"]["labels"]) = (json!("c"), json!({"app": "db"}));
    let term = json!({"topologyKey": "berth.csi.local/node", "labelSelector": {"matchLabels": {"app": "db"}}});
    user["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    user["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "1500m"}});
    lab.api.create(PODS, rival);
    lab.api.create(PODS, user.clone());
    let await_plan = |words: &str| {
        eventually(words, || {
            String::from_utf8_lossy(&lab.plugin(&["evacuate", "a", "--dry-run"]).stdout).contains(words)
        })
    };
    await_plan("kept off c by its anti-affinity");
    lab.api.patch(NODES, "c/status", json!({"status": {"allocatable": {"cpu": "1"}}}));
    lab.api.delete(PODS, "rival");
    await_plan("the CPU or memory");
    lab.api.delete(PODS, "db");
    user["spec"]["nodeName"] = json!("a");
    lab.api.create(PODS, user);
    await_plan("would not be made again");

    let kept = lab.controller.create(&block("kept", 1).with("keepDeletedFor", "1h").on(&["a"], &[])).unwrap();
    lab.controller.delete(&kept.volume_id).unwrap();
    await_reason(&[], "undelete it, or purge it");
    assert_eq!((lab.api.names(PODS), handle(&lab.pv_of("data").unwrap())), (vec!["db".into()], id));
    assert_holds(String::from_utf8_lossy(&lab.plugin(&["evacuate", "z"]).stderr), &["no node \"z\""]);
}

/// Starts with the claim `data` on `a`, and cuts its evacuation off at the first step after which `is_there` holds.
fn cut_off_once(is_there: impl Fn(&Lab) -> bool) -> (Lab, Spec, String) {
    let lab = start(&["64Mi", "64Mi"]);
    let spec = block("data", 2).with("keepDeletedFor", "1h").on(&["a"], &[]);
    let volume = lab.controller.create(&spec).unwrap();
    lab.api.bind("data", &volume);
    lab.await_bound("data");
    lab.fill(0, &(spec.clone(), volume.volume_id.clone()), 7);
    for step in 0.. {
        assert!(lab.is_cut_off_at(step, &["evacuate", "a"]));
        if is_there(&lab) {
            break;
        }
    }
    (lab, spec, volume.volume_id)
}

#[test]
fn a_run_that_was_cut_off_holds_the_claims_name_and_ends_without_the_old_node() {
    let (mut lab, spec, _) = cut_off_once(|lab| lab.counts() == [0, 1]);
    // A StatefulSet's template may name another driver's class, which Berth could not refuse.
    assert_eq!(lab.api.get(&format!("{CLAIMS}/data"))["spec"]["volumeName"], lab.controller.ids()[0]);
    let plan: Value =
        serde_json::from_slice(&lab.plugin(&["evacuate", "a", "--dry-run", "-o", "json"]).stdout).unwrap();
    assert_eq!(plan["canGo"], false);

    lab.nodes[0].kill();
    lab.api.delete(NODES, "a");
    lab.controller.crash_and_restart();
    assert_holds(String::from_utf8_lossy(&lab.plugin(&["evacuate", "a"]).stderr), &["data is on b"]);
    assert_data(&lab.mount(1, &(spec, handle(&lab.pv_of("data").unwrap()))).target, 7);
}

#[test]
fn the_copy_of_a_run_that_was_given_up_never_stands_for_its_volume() {
    let (lab, _, id) = cut_off_once(|lab| lab.counts() == [1, 1]);
    assert_eq!(lab.plugin_json(&["evacuate", "b", "--dry-run"])["held"][0]["action"], "leave");
    lab.controller.delete(&id).unwrap();
    assert_eq!(lab.counts(), [0, 0]);
    assert_eq!(lab.controller.json(&["volume", "undelete", "default/data"])["id"], id);
}

#[test]
fn a_claim_that_might_not_come_back_is_not_deleted() {
    let lab = start(&["64Mi", "64Mi"]);
    lab.provision("data", 2, "pinned", "a");
    lab.await_bound("data");
    let uid = || lab.api.get(&format!("{CLAIMS}/data"))["metadata"]["uid"].clone();
    let before = uid();
    let refusal = || String::from_utf8_lossy(&lab.plugin(&["evacuate", "a"]).stderr).into_owned();

    lab.api.patch(CLAIMS, "data", json!({"metadata": {"finalizers": ["example.com/keep"]}}));
    assert_holds(refusal(), &["example.com/keep"]);
    lab.api.patch(CLAIMS, "data", json!({"metadata": {"finalizers": null}}));

    let (quotas, hard) = ("/api/v1/namespaces/default/resourcequotas", json!({"requests.storage": "1Mi"}));
    lab.api.create(quotas, json!({"metadata": {"name": "small"}, "spec": {"hard": hard}}));
    lab.api.patch(quotas, "small/status", json!({"status": {"hard": hard, "used": {"requests.storage": "2Mi"}}}));
    assert_holds(refusal(), &["exceeded quota"]);
    lab.api.delete(quotas, "small");

    let owner =
        |controls| json!([{"apiVersion": "v1", "kind": "Pod", "name": "db", "uid": "1", "controller": controls}]);
    lab.api.patch(CLAIMS, "data", json!({"metadata": {"ownerReferences": owner(false)}}));
    assert_holds(reason(&lab, &[]), &["a pod owns its claim"]);
    lab.api.patch(CLAIMS, "data", json!({"metadata": {"ownerReferences": owner(true)}}));
    eventually("the plan says that an ephemeral volume is not copied", || {
        String::from_utf8_lossy(&lab.plugin(&["evacuate", "a", "--dry-run"]).stdout).contains("deleted with its pod")
    });
    assert_eq!(uid(), before);
}

#[test]
fn a_run_outlasts_its_controller() {
    let mut lab = start(&["64Mi", "64Mi"]);
    let volume = lab.provision("data", 2, "pinned", "a");
    lab.await_bound("data");
    lab.fill(0, &volume, 7);
    lab.stall_copies(1);
    let mut run = Running(lab.plugin_command(&["evacuate", "a"]).spawn().unwrap());
    eventually("the copy has begun", || lab.nodes[1].inventory().unwrap()[0].len() == 1);
    lab.controller.crash_and_restart();
    lab.let_copies_run();
    assert!(run.0.wait().unwrap().success());
    assert_data(&lab.mount(1, &(volume.0, handle(&lab.pv_of("data").unwrap()))).target, 7);
}
