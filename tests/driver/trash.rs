//! Deleted volumes that are kept for a while.

use serde_json::json;
use tonic::Code::*;

use crate::support::*;

fn trash(berth: &Server) -> Vec<serde_json::Value> {
    berth.json(&["volume", "list", "--deleted"]).as_array().unwrap().clone()
}

fn deleted_with_data(berth: &Server, spec: &Spec, seed: u8) -> Mounted {
    let at = berth.provide(spec);
    write_data(&at.target, seed).unwrap();
    refused(berth.delete(&at.id), FailedPrecondition, &["in use"]);
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    at
}

#[test]
fn a_deleted_volume_is_gone_for_csi_and_comes_back_whole() {
    let mut berth = Server::with_pool(",size=100Mi");
    let spec = Spec::new("db", "ext4", 32 * MI)
        .with("keepDeletedFor", "1d")
        .with("csi.storage.k8s.io/pvc/namespace", "shop")
        .with("csi.storage.k8s.io/pvc/name", "db-0");
    let at = deleted_with_data(&berth, &spec, 1);
    berth.reboot();
    berth.delete(&at.id).unwrap();
    refused(berth.get(&at.id), NotFound, &[]);
    refused(berth.stage(&at), NotFound, &[]);
    assert_eq!(
        (berth.ids().len(), berth.capacity(&[]), &berth.json(&["pool", "list"])[0]["trashBytes"]),
        (0, 68 * MI, &json!(32 * MI))
    );
    assert_eq!(
        (&trash(&berth)[0]["deleted"]["id"], &trash(&berth)[0]["parameters"]["keepDeletedFor"]),
        (&json!(at.id), &json!("24h"))
    );

    let printed =
        String::from_utf8(berth.berth(&["volume", "undelete", &at.id, "--access-mode", "ReadWriteOncePod"]).stdout)
            .unwrap();
    let manifest: serde_json::Value = serde_saphyr::from_str(&printed).unwrap();
    let pv = &manifest["spec"];
    assert_eq!(
        (&pv["csi"]["volumeHandle"], &pv["capacity"]["storage"], &pv["claimRef"]["name"]),
        (&json!(at.id), &json!("32Mi"), &json!("db-0"))
    );
    assert_eq!(
        pv["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"],
        json!(["node1"])
    );
    assert_eq!(pv["accessModes"], json!(["ReadWriteOncePod"]));
    berth.crash_and_restart();
    assert_eq!((berth.provide(&spec).id, trash(&berth).len()), (at.id.clone(), 0));
    assert_data(&at.target, 1);
}

#[test]
fn a_name_that_was_used_again_keeps_its_new_volume() {
    let berth = Server::with_pool(",size=100Mi");
    let spec = Spec::new("db", "block", 8 * MI).with("keepDeletedFor", "1h").with("provisioning", "thin");
    let [first, second] = [1, 2].map(|seed| deleted_with_data(&berth, &spec, seed));
    let refusal = |args: &[&str]| String::from_utf8(berth.berth(&[&["volume"], args].concat()).stderr).unwrap();
    assert!(refusal(&["purge", "db"]).contains("several") && refusal(&["undelete", "other"]).contains("has no"));
    berth.json(&["volume", "undelete", &second.id]);
    assert!(refusal(&["undelete", &first.id]).contains("is taken"));
    berth.json(&["volume", "undelete", &first.id, "--as", "older"]);
    let older = berth.paths(berth.json(&["volume", "get", "older"])["id"].as_str().unwrap(), &spec);
    for (at, seed) in [(&older, 1), (&second, 2)] {
        berth.mount(at);
        assert_data(&at.target, seed);
        berth.unmount(at);
    }

    berth.delete(&older.id).unwrap();
    berth.json(&["volume", "purge", "older"]);
    berth.modify(&second.id, &[("keepDeletedFor", "0")]).unwrap();
    berth.delete(&second.id).unwrap();
    assert_eq!((trash(&berth).len(), berth.on_disk_count(), berth.capacity(&[])), (0, 0, 100 * MI));
}

#[test]
fn trash_expires_across_a_restart() {
    let mut berth = Server::with_pool("");
    for (name, keep) in [("long", "1h"), ("brief", "2s")] {
        berth
            .delete(
                &berth.create(&Spec::new(name, "block", MI).with_mutable("keepDeletedFor", keep)).unwrap().volume_id,
            )
            .unwrap();
    }
    berth.crash_and_restart();
    eventually("it has expired", || trash(&berth).len() == 1);
    assert_eq!((&trash(&berth)[0]["name"], berth.on_disk_count()), (&json!("long"), 1));
    let kept = berth.inventory().unwrap()[2][0].deleted.clone().unwrap();
    assert_eq!(kept.until_unix_seconds - kept.since_unix_seconds, 3601);
}

#[test]
fn an_entry_that_an_earlier_release_renamed_comes_back_under_that_name() {
    let mut berth = Server::with_pool("");
    let spec = Spec::new("db", "block", 4 * MI).with("keepDeletedFor", "1h");
    deleted_with_data(&berth, &spec, 1);
    let key = trash(&berth)[0]["id"].as_str().unwrap().to_owned();
    edit_record(&berth.file(&key, "record.json"), |record| record["name"] = "new".into());
    berth.crash_and_restart();
    berth.undelete(&key).unwrap();
    let at = berth.paths(berth.json(&["volume", "get", "new"])["id"].as_str().unwrap(), &spec);
    berth.mount(&at);
    assert_data(&at.target, 1);
}
