//! Bad input gets a clear error, and leaves nothing behind.

use std::fs;

use tonic::Code::*;

use crate::support::*;

#[test]
fn a_bad_create_names_its_cause() {
    let berth = Server::with_pool("");
    let spec = || Spec::new("data", "ext4", 16 * MI);
    let with_capabilities = |list| Spec(csi::CreateVolumeRequest { volume_capabilities: list, ..spec().0 });
    let writer = |kind| capability(kind, Mode::SingleNodeWriter, &[]);
    for (bad, cause) in [
        (Spec::new("", "ext4", MI), "name is required"),
        (Spec::new(&"n".repeat(129), "ext4", MI), "at most 128"),
        (Spec::new("a\0b", "ext4", MI), "control character"),
        (Spec::new("data", "ext3", MI), "did you mean \"ext4\""),
        (spec().range(-1, 0), "negative"),
        (spec().range(2 * GI, GI), "exceeds limit_bytes"),
        (with_capabilities(vec![]), "volume_capabilities"),
        (with_capabilities(vec![writer("block"), writer("")]), "disagree"),
        (with_capabilities(vec![writer("xfs"), writer("ext4")]), "disagree"),
        (with_capabilities(vec![capability("", Mode::MultiNodeReaderOnly, &[])]), "MULTI_NODE_READER_ONLY"),
        (spec().with("Provisioning", "thin"), "did you mean \"provisioning\""),
        (spec().with("pool", "../pool"), "not a pool's name"),
        (spec().with("failover", "durability"), "accepted: pinned"),
        (spec().with("iops", &"9".repeat(5000)), "exceed 4096 bytes"),
        (spec().with_mutable("pool", "default"), "immutable"),
        (spec().with("mkfsOptions", "; touch pwned"), "not an allowed flag"),
        (spec().with("mkfsOptions", "-O nonsense"), "nonsense"),
        (Spec::new("data", "btrfs", MI).with("mkfsOptions", "-s 65536"), "could not be mounted"),
    ] {
        refused(berth.create(&bad), InvalidArgument, &[cause]);
    }
    refused(berth.create(&spec().range(i64::MAX, 0)), ResourceExhausted, &[]);
    assert_eq!((berth.on_disk_count(), berth.sandbox.devices().len()), (0, 0));
}

#[test]
fn a_filesystem_for_smaller_sectors_than_a_loop_devices_is_refused() {
    let berth = Server::with_pool("");
    for (kind, options) in [("ext4", "-b 1024"), ("xfs", "-s size=512")] {
        refused(
            berth.create(&Spec::new("data", kind, MI).with("mkfsOptions", options)),
            InvalidArgument,
            &["smaller than 4096"],
        );
    }
    assert_eq!((berth.on_disk_count(), berth.sandbox.devices().len()), (0, 0));
}

#[test]
fn names_are_data() {
    let berth = Server::with_pool("");
    let longest = "é".repeat(64);
    let names = ["../../escape", "/", ".", "-rf", "a b\nERROR forged", "$(touch pwned)", "Data", "data", &longest];
    for name in names {
        let id = berth.provide(&Spec::new(name, "ext4", MI)).id;
        assert!(id.len() <= 128 && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'), "{id}");
        assert_eq!(berth.json(&["volume", "get", &id])["name"], name);
    }
    assert_eq!(berth.on_disk_count(), names.len());
    assert!(!berth.path("escape").exists() && !berth.path("pwned").exists());
    assert!(!berth.log().contains("\nERROR forged"));
    let table = String::from_utf8(berth.berth(&["volume", "list"]).stdout).unwrap();
    assert_eq!(table.lines().count(), names.len() + 1);
}

#[test]
fn an_id_that_berth_never_issued_is_absent() {
    let berth = Server::with_pool("");
    let real = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    for id in ["..", "../pool", "data", &real.to_uppercase(), &format!("{real}/"), &format!("{real}0")] {
        berth.delete(id).unwrap();
        refused(berth.modify(id, &[]), NotFound, &[]);
        refused(berth.expand(id, GI), NotFound, &[]);
    }
    assert_eq!(berth.ids(), [real]);
}

#[test]
fn a_refused_stage_or_publish_leaves_nothing() {
    let berth = Server::with_pool("");
    let spec = Spec::new("data", "ext4", MI);
    let at = berth.paths(&berth.create(&spec).unwrap().volume_id, &spec);
    let using = |kind, flags| Mounted {
        capability: capability(kind, Mode::SingleNodeWriter, flags),
        staging: berth.path("new"),
        ..at.clone()
    };
    refused(berth.stage(&using("xfs", &[])), FailedPrecondition, &["made as ext4"]);
    refused(berth.stage(&using("block", &[])), FailedPrecondition, &["made as ext4"]);
    refused(berth.stage(&using("ext4", &["nonsense"])), InvalidArgument, &["mount_flags"]);
    refused(berth.stage(&using("ext4", &["bind"])), InvalidArgument, &["mount_flags"]);
    assert!(berth.sandbox.devices().is_empty() && !berth.path("new").exists());

    berth.stage(&at).unwrap();
    fs::create_dir(berth.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink("elsewhere", berth.path("link")).unwrap();
    for target in [
        "relative".into(),
        berth.path("a/../b"),
        berth.path("no/parent"),
        berth.path("link"),
        at.staging.join("inside"),
    ] {
        refused(berth.publish(&Mounted { target, ..at.clone() }, false), InvalidArgument, &[]);
    }
    assert_eq!(berth.sandbox.mounts(), [at.staging]);
}

#[test]
fn secrets_and_mount_flags_reach_no_log_and_no_file() {
    let mut berth = Server::with_pool("");
    berth.args.push("--log-level=trace".into());
    berth.crash_and_restart();
    let secret = |flag| capability("", Mode::SingleNodeWriter, &[flag]);
    let request = csi::CreateVolumeRequest {
        name: "data".into(),
        volume_capabilities: vec![secret("x-hunter2")],
        secrets: map(&[("passphrase", "hunter2")]),
        ..Default::default()
    };
    let spec = Spec(request);
    let at = berth.paths(&berth.create(&spec).unwrap().volume_id, &spec);
    for flag in ["password=hunter2", "a=\"hunter2"] {
        let refusal = berth.stage(&Mounted { capability: secret(flag), ..at.clone() }).unwrap_err();
        assert!(!refusal.message().contains("hunter2"));
    }
    berth.mount(&Mounted { capability: secret("x-hunter2"), ..at });
    assert!(berth.log().contains("NodePublishVolume"));
    let found =
        std::process::Command::new("grep").args(["-rl", "--exclude=data.img", "hunter2"]).arg(berth.path("")).output();
    assert_eq!(String::from_utf8(found.unwrap().stdout).unwrap(), "");
}
