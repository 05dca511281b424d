//! `kubectl berth volume`, with Kubernetes' own binder.

use serde_json::json;

use super::Lab;
use crate::{block, support::*};

#[test]
fn an_undelete_that_is_cut_off_at_any_step_ends_with_the_objects_as_they_were() {
    let mut lab = Lab::start(&["64Mi"], &[]);
    lab.api.start_binder();
    let spec = Spec::new("data", "ext4", 16 * MI).with("keepDeletedFor", "1h");
    let volume = lab.controller.create(&spec).unwrap();
    lab.api.bind("data", &volume);
    lab.await_bound("data");
    let volume = (spec, volume.volume_id);
    lab.fill(0, &volume, 5);
    let written = || {
        let (claim, mut pv) = (lab.api.get(&format!("{CLAIMS}/data")), lab.pv_of("data").unwrap());
        pv["spec"].as_object_mut().unwrap().retain(|key, _| key != "claimRef" && key != "csi");
        json!([claim["metadata"]["labels"], claim["metadata"]["annotations"]["note"], claim["spec"], pv["spec"]])
    };
    let before = written().to_string().replace("\"16777216\"", "\"16Mi\"");
    for step in 0.. {
        lab.api.delete(CLAIMS, "data");
        eventually("it is released", || lab.api.get(&format!("{PVS}/data"))["status"]["phase"] == "Released");
        lab.controller.delete(&volume.1).unwrap();
        lab.api.delete(PVS, "data");
        // As a StatefulSet would.
        lab.api.add_claim("data", "");
        let was_cut_off = lab.is_cut_off_at(step, &["volume", "undelete", "data"]);
        if was_cut_off {
            assert_eq!(lab.plugin_json(&["volume", "undelete", "data"])["id"], volume.1, "at {step}");
        }
        assert_eq!(written().to_string(), before, "at {step}");
        if !was_cut_off {
            assert!(step > 3);
            break;
        }
    }
    assert_data(&lab.mount(0, &volume).target, 5);
}

#[test]
fn a_claim_stands_for_its_volume_and_a_namespace_keeps_them_apart() {
    let lab = Lab::start(&["64Mi"], &[]);
    let volume = lab.controller.create(&block("pvc-1234", 2)).unwrap();
    lab.api.bind("data", &volume);
    lab.api.create(PODS, pod("db", &["data"]));
    lab.controller.create(&block("by-hand", 1)).unwrap();
    assert_eq!(lab.plugin_json(&["volume", "modify", "data", "provisioning=thin"])["id"], volume.volume_id);
    assert_eq!(
        lab.plugin_json(&["snapshot", "create", "now", "--volume", "data", "-n", "default"])["source"],
        volume.volume_id
    );
    assert_eq!(lab.plugin_json(&["volume", "get", "by-hand"])["name"], "by-hand");
    for name in ["data", "by-hand", "../data"] {
        assert_holds(
            String::from_utf8_lossy(&lab.plugin(&["-n", "other", "volume", "delete", name]).stderr),
            &["no claim"],
        );
    }
    let listed = lab.plugin_json(&["volume", "list"]);
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["claim"], &listed[0]["pods"]),
        (1, &json!("default/data"), &json!(["db"]))
    );
    assert_eq!(lab.plugin_json(&["volume", "list", "-A"]).as_array().unwrap().len(), 2);
    let usage = &lab.plugin_json(&["usage", "a"])[0];
    assert_eq!([&usage["volumeBytes"], &usage["snapshotBytes"], &usage["totalBytes"]], [2 * MI, 2 * MI, 4 * MI]);
}

#[test]
fn an_undelete_neither_guesses_between_two_volumes_nor_displaces_data_unasked() {
    let mut lab = Lab::start(&["64Mi"], &[]);
    lab.api.start_binder();
    let deleted = ["older", "newer"].map(|name| {
        let spec = block(name, 1).with("keepDeletedFor", "1h").with("csi.storage.k8s.io/pvc/name", "data");
        let id = lab.controller.create(&spec.with("csi.storage.k8s.io/pvc/namespace", "default")).unwrap().volume_id;
        lab.controller.delete(&id).map(|()| id).unwrap()
    });
    let refusal = |which| String::from_utf8_lossy(&lab.plugin(&["volume", "undelete", which]).stderr).into_owned();
    lab.plugin_json(&["volume", "undelete", "older", "--print"]);
    assert_holds(refusal("data"), &["name one of", &deleted[0]]);
    assert_eq!(lab.plugin_json(&["volume", "undelete", "newer"])["id"], deleted[1]);

    assert_holds(refusal("older"), &["--replace"]);
    assert_eq!(lab.pv_of("data").unwrap()["spec"]["csi"]["volumeHandle"], deleted[1]);
    let replaced = lab.plugin_json(&["volume", "undelete", "older", "--replace"]);
    assert_eq!((&replaced["id"], &replaced["retained"]), (&json!(deleted[0]), &json!([deleted[1]])));
}

#[test]
fn an_import_does_not_guess_the_node_of_a_host_path() {
    let lab = Lab::start(&["64Mi"], &[]);
    let spec = json!({"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/data"}});
    lab.api.create(PVS, json!({"metadata": {"name": "local"}, "spec": spec}));
    lab.api.add_claim("data", "local");
    assert_holds(String::from_utf8_lossy(&lab.plugin(&["import", "data"]).stderr), &["hostPath", "--node"]);
}

/// An undelete would make them with its own caller's rights.
#[test]
fn a_client_of_the_controller_cannot_choose_the_objects_of_an_undelete() {
    let lab = Lab::start(&["64Mi"], &[]);
    let id = lab.controller.create(&block("data", 1)).unwrap().volume_id;
    assert_eq!(lab.controller.note_claim(&id, "default/data", "{}").unwrap(), "");
    assert_eq!(lab.nodes[0].note_claim(&id, "default/data", "{}").unwrap(), "{}");
}
