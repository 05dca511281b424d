//! Values as people type them: read as they were meant, refused with the cause, or kept with a warning.

use std::{fs, sync::Arc};

use serde_json::json;
use tonic::Code::*;

use crate::support::*;

fn stderr(berth: &Server, words: &[&str]) -> String {
    String::from_utf8(berth.berth(words).stderr).unwrap()
}

/// Leaves a record as the first release wrote it.
fn make_old(berth: &mut Server, id: &str, edit: impl FnOnce(&mut serde_json::Value)) {
    edit_record(&berth.file(id, "record.json"), |record| {
        record.as_object_mut().unwrap().remove("requestedSize");
        edit(record);
    });
    berth.crash_and_restart();
}

#[test]
fn a_snapshot_restores_at_the_size_that_its_volume_asked_for() {
    let mut berth = Server::with_pool("");
    for (kind, size) in [("ext4", 50_000_000), ("xfs", 100 * MI)] {
        let spec = |name: &str| Spec::new(&format!("{name} {kind}"), kind, size).with("provisioning", "thin");
        let at = berth.provide(&spec("source"));
        write_data(&at.target, 1).unwrap();
        let snapshot = berth.snapshot(kind, &at.id).unwrap();
        assert_eq!(snapshot.size_bytes, size);
        assert_data(&berth.provide(&spec("restored").from(&snapshot.snapshot_id)).target, 1);

        berth.expand(&at.id, 500_000_000).unwrap();
        assert_eq!(berth.snapshot(&format!("grown {kind}"), &at.id).unwrap().size_bytes, 500_000_000);
        make_old(&mut berth, &at.id, |record| record["claim"] = json!("default/data"));
        assert_eq!(berth.snapshot(&format!("old {kind}"), &at.id).unwrap().size_bytes, 0);
    }
}

#[test]
fn a_limit_that_nobody_can_mean_is_refused_with_the_likely_meaning() {
    let berth = Server::with_pool("");
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    for (key, value, cause) in [
        ("throughput", "125", "did you mean 125Mi"),
        ("writeThroughput", "4095", "4095 bytes a second"),
        ("iops", "5.000", "did you mean 5000"),
        ("iops", "5,000", "comma"),
        ("iops", "5 000", "separator"),
        ("throughput", "100Mb/s", "write 12500k for that many bits"),
        ("throughput", "1Gbps", "write 125M for that many bits"),
        ("keepDeletedFor", "30", "no unit"),
    ] {
        refused(berth.create(&Spec::new("new", "block", MI).with(key, value)), InvalidArgument, &[cause]);
        refused(berth.modify(&id, &[(key, value)]), InvalidArgument, &[cause]);
    }
    berth.modify(&id, &[("iops", "max"), ("keepDeletedFor", "2 Days")]).unwrap();
    assert_eq!(berth.parameters(&id)["keepDeletedFor"], "48h");
}

#[test]
fn a_stored_limit_of_that_kind_stays_and_is_warned_of() {
    let mut berth = Server::with_pool("");
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    make_old(&mut berth, &id, |record| record["settings"]["limits"]["readThroughput"] = json!(125));
    assert_eq!(berth.create(&Spec::new("data", "block", MI).with("readThroughput", "125")).unwrap().volume_id, id);
    berth.modify(&id, &[("readThroughput", "125"), ("keepDeletedFor", "6m")]).unwrap();
    for said in [stderr(&berth, &["volume", "get", "data"]), berth.log(), berth.finding("settings").to_string()] {
        assert_holds(said, &["did you mean 125Mi", "did you mean 6M"]);
    }
    assert_holds(stderr(&berth, &["volume", "create", "small", "--size", "10"]), &["did you mean 10Gi"]);
}

fn with_config(config: &str, flags: &[&str]) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    fs::write(sandbox.path("berth.yaml"), config.replace("HERE", text(&sandbox.path("")))).unwrap();
    Server::launch(
        &sandbox,
        "node1",
        &[&["serve", "--node-id", "db-1.example", "--config", "berth.yaml"], flags].concat(),
    )
}

#[test]
fn a_doubtful_option_or_flag_is_kept_and_warned_of() {
    for (option, flag, warning) in [
        ("size: 500", "--abandon-after=1h", "did you mean 500Gi"),
        ("maxThroughput: 1000", "--abandon-after=1h", "did you mean 1000Mi"),
        ("overcommit: 150", "--abandon-after=1h", "did you mean 1.5"),
        ("nodes: db-*", "--abandon-after=30M", "did you mean 30m"),
        ("nodes: ['db-1.example, db-2']", "--abandon-after=1h", "a comma"),
        ("nodes: db-1", "--abandon-after=1h", "the domain"),
        ("nodes: 'db.*'", "--abandon-after=1h", "regular expression"),
        ("nodes: []", "--abandon-after=1h", "no node gets"),
        ("nodes: web-*", "--abandon-after=1h", "no pool in the configuration"),
    ] {
        let berth = with_config(&format!("pools: [{{name: default, dir: HERE/pool, {option}}}]"), &[flag]);
        assert_holds(berth.log(), &[warning]);
        assert_holds(berth.finding("settings"), &[warning, "warning"]);
        if !option.starts_with("nodes") {
            assert_holds(stderr(&berth, &["pool", "list"]), &[warning]);
        }
    }
    let berth =
        with_config("pools:\n- name: default\n  dir: HERE/pool\n  nodes: db-*\n  disks:\n", &["--log-format=JSON"]);
    berth.create(&Spec::new("data", "block", MI)).unwrap();
    assert_eq!(berth.finding("settings")["level"], "ok");
}

#[test]
fn a_rule_whose_size_has_no_unit_claims_nothing() {
    let sandbox = Arc::new(Sandbox::new());
    let (disk, client) = (sandbox.blank_disk("blank", 64 * MI), Server::prepare(&sandbox, "none", &[]));
    let list = |size: &str| {
        let config = format!("pools: [{{name: default, lvm: unmade, disks: [{{path: {disk}, minSize: {size}}}]}}]");
        fs::write(sandbox.path("berth.yaml"), config).unwrap();
        let all = client.json(&["disk", "list", "--config", "berth.yaml"]);
        all.as_array().unwrap().iter().find(|it| it["path"] == *disk).unwrap()["reason"].clone()
    };
    assert_holds(list("50Mi"), &["would be claimed"]);
    assert_holds(list("500"), &["not claimed", "did you mean 500Gi"]);
    assert_holds(stderr(&client, &["disk", "list", "--config", "berth.yaml"]), &["claims no disk"]);
}

#[test]
fn a_filesystem_that_only_a_parameter_names_is_made() {
    let mut berth = Server::with_pool("");
    for key in ["fsType", "csi.storage.k8s.io/fstype"] {
        let (parameter, old) = (format!("{key}=xfs"), format!("old {key}"));
        let create = |name| ["volume", "create", name, "--size", "300Mi", "-p", "provisioning=thin", "-p", &parameter];
        assert_eq!(berth.json(&create(key))["kind"], "xfs");

        let id = berth.create(&Spec::new(&old, "ext4", 300 * MI).with("provisioning", "thin")).unwrap().volume_id;
        assert_holds(stderr(&berth, &create(&old)), &["AlreadyExists"]);
        make_old(&mut berth, &id, |_| {});
        assert_eq!(berth.json(&create(&old))["id"], id);
        assert_holds(stderr(&berth, &create(&old)), &["the volume is ext4"]);
    }
}

fn using(kind: &str, flags: &[&str]) -> Spec {
    let volume_capabilities = vec![capability(kind, Mode::SingleNodeWriter, flags)];
    Spec(csi::CreateVolumeRequest { volume_capabilities, ..Spec::new(kind, kind, MI).0 })
}

#[test]
fn flags_that_mount_takes_work() {
    let berth = Server::with_pool("");
    let flags =
        ["seclabel", "iversion", "users", "comment=x", "X-mount.mkdir", "rprivate", "noatime\n", "ro=recursive,rw"];
    for kind in ["ext4", "xfs", "btrfs"] {
        let at = berth.provide(&using(kind, &flags));
        let found = run("findmnt", &["-no", "OPTIONS,PROPAGATION", text(&at.target)]);
        assert_holds(found, &["rw,nosuid,nodev,noexec,noatime", "private"]);
    }
}

#[test]
fn a_bad_flag_is_named_without_its_value() {
    let berth = Server::with_pool("");
    refused(berth.create(&using("xfs", &["noatime", "nobarrier"])), InvalidArgument, &["\"nobarrier\""]);
    assert_eq!(berth.on_disk_count(), 0);
    let at = berth.paths(&berth.create(&using("xfs", &[])).unwrap().volume_id, &using("xfs", &[]));
    // The kernel refuses the last two only when it has the device.
    for (flag, name) in
        [("colour=secret", "colour"), ("a=\"secret", "a"), ("logbufs=77777", "logbufs"), ("norecovery", "norecovery")]
    {
        let spec = using("xfs", &["inode64", flag, "discard"]);
        let refusal = berth.stage(&Mounted { capability: spec.capability(), ..at.clone() }).unwrap_err();
        assert!(!refusal.message().contains("secret") && !refusal.message().contains("77777"));
        refused(Err::<(), _>(refusal), InvalidArgument, &[&format!("\"{name}\"")]);
    }
    assert_eq!(berth.create(&using("xfs", &["nobarrier"])).unwrap().volume_id, at.id);
}

#[test]
fn options_that_mkfs_takes_work() {
    let berth = Server::with_pool("");
    for (kind, options) in [
        ("ext4", "-t ext4 -qFm0 -M /data -v"),
        ("btrfs", "--force --nodiscard --uuid 0c9c3a52-6f0e-4a3b-9d0a-2f4f0e6f5a11"),
    ] {
        berth.provide(&Spec::new(kind, kind, MI).with("mkfsOptions", options));
    }
}
