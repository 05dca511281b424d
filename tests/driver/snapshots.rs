//! Snapshots, restores and clones on one node.

use std::sync::Arc;

use tonic::Code::*;

use crate::support::*;

fn size_for(kind: &str) -> i64 {
    if ["xfs", "btrfs"].contains(&kind) { 320 * MI } else { 32 * MI }
}

/// A copy of each kind is taken under load, grows, and is used beside its source.
fn copies_are_consistent_and_independent(berth: &Server, kinds: &[&str], provisioning: &str) {
    for kind in kinds {
        let size = size_for(kind);
        let spec = |name: &str, size| Spec::new(name, kind, size).with("provisioning", provisioning);
        let source = berth.provide(&spec("source", size));
        let (snapshot, clone) = while_counting(&source.target, || {
            let snapshot = berth.snapshot("moment", &source.id).unwrap();
            (snapshot, berth.provide(&spec("clone", size).from(&source.id)))
        });
        assert_eq!((snapshot.size_bytes, snapshot.ready_to_use, &snapshot.source_volume_id), (size, true, &source.id));
        let restored = berth.provide(&spec("restored", size + 128 * MI).from(&snapshot.snapshot_id));
        let total = |at| berth.stats(at).unwrap().usage[0].total;
        assert!(total(&restored) > total(&source) + 100 * MI, "the {kind} has not grown");

        write_data(&source.target, 2).unwrap();
        [&clone, &restored].iter().for_each(|copy| assert_untorn(&copy.target));
        write_data(&clone.target, 4).unwrap();
        write_data(&restored.target, 6).unwrap();
        for (at, seed) in [(&source, 2), (&clone, 4), (&restored, 6)] {
            berth.unmount(at);
            berth.mount(at);
            assert_data(&at.target, seed);
        }
        for at in [source, clone, restored] {
            berth.unmount(&at);
            berth.delete(&at.id).unwrap();
        }
        berth.delete_snapshot(&snapshot.snapshot_id).unwrap();
    }
    assert_eq!(berth.on_disk_count(), 0);
}

#[test]
fn copies_by_reflink_are_consistent() {
    copies_are_consistent_and_independent(&Server::on_disk("xfs", 4 * GI, ""), &KINDS, "thick");
    copies_are_consistent_and_independent(&Server::on_disk("btrfs", 4 * GI, ""), &["ext4", "block"], "thick");
}

#[test]
fn copies_that_only_start_from_a_reflink_are_consistent() {
    let berth = Server::on_disk("xfs", 4 * GI, ",overcommit=2");
    copies_are_consistent_and_independent(&berth, &["ext4", "block"], "thick");
}

#[test]
fn copies_under_a_freeze_are_consistent() {
    copies_are_consistent_and_independent(&Server::on_disk("ext4", 4 * GI, ""), &KINDS[..3], "thick");
}

#[test]
fn thick_copies_are_consistent() {
    let berth = Server::with_pool("");
    copies_are_consistent_and_independent(
        &berth,
        if berth.is_on_lvm() { &["ext4", "block"] } else { &["ext4"] },
        "thick",
    );
}

#[test]
fn thin_copies_are_consistent() {
    let berth = Server::with_pool("");
    copies_are_consistent_and_independent(&berth, if berth.is_on_lvm() { &KINDS } else { &["xfs"] }, "thin");
}

#[test]
fn a_btrfs_copy_gets_an_id_of_its_own_under_every_checksum() {
    let berth = Server::with_pool("");
    for checksum in ["crc32c", "xxhash", "sha256", "blake2"] {
        let spec = Spec::new(checksum, "btrfs", 0).range(MI, 0).with("mkfsOptions", &format!("--csum {checksum}"));
        let source = berth.create(&spec).unwrap().volume_id;
        let copy =
            |name: &str, of: &str| berth.create_patiently(&Spec::new(&format!("{name} {checksum}"), "", 0).from(of));
        let child = copy("child", &source).unwrap().volume_id;
        let grandchild = copy("grandchild", &child).unwrap().volume_id;
        let mut ids = Vec::from([source, child, grandchild].map(|id| {
            let file = berth.file(&id, "data.img");
            run("btrfs", &["check", "--readonly", text(&file)]);
            run("blkid", &["-p", "-o", "value", "-s", "UUID", text(&file)])
        }));
        ids.sort();
        ids.dedup();
        assert_eq!(ids.len(), 3);
    }
}

#[test]
fn a_snapshot_outlives_its_source_and_a_reboot() {
    let mut berth = Server::with_pool("");
    let source = berth.provide(&Spec::new("data", "ext4", 16 * MI));
    write_data(&source.target, 1).unwrap();
    let snapshot = berth.snapshot("data", &source.id).unwrap();
    berth.unmount(&source);
    berth.delete(&source.id).unwrap();
    berth.reboot();
    assert_eq!(berth.snapshot("data", &source.id).unwrap(), snapshot);
    // Neither sort of id works as the other.
    berth.delete(&snapshot.snapshot_id).unwrap();
    refused(berth.stage(&Mounted { id: snapshot.snapshot_id.clone(), ..source }), NotFound, &[]);

    let spec = Spec::new("data", "", 0).from(&snapshot.snapshot_id);
    let restored = berth.provide(&spec);
    berth.delete_snapshot(&snapshot.snapshot_id).unwrap();
    assert_data(&restored.target, 1);
    let again = berth.create(&spec).unwrap();
    assert_eq!((again.volume_id, again.capacity_bytes), (restored.id, 16 * MI));
    assert_eq!(again.content_source, spec.0.volume_content_source);
    refused(berth.create(&Spec::new("data", "ext4", 16 * MI)), AlreadyExists, &["volume_content_source"]);
}

#[test]
fn a_copy_goes_into_any_pool_and_provisioning() {
    let sandbox = Arc::new(Sandbox::new());
    let berth = Server::serve(&sandbox, &["--pool", &sandbox.pool_flag(""), "--pool", "other=dir:other"]);
    let mut last = berth.provide(&Spec::new("first", "ext4", 16 * MI));
    write_data(&last.target, 1).unwrap();
    for (pool, provisioning) in [("other", "thin"), ("default", "thin"), ("other", "thick"), ("default", "thick")] {
        let spec = Spec::new(&format!("{pool} {provisioning}"), "ext4", 0).from(&last.id);
        last = berth.provide(&spec.with("pool", pool).with("provisioning", provisioning));
        assert_data(&last.target, 1);
        assert!(!berth.get(&last.id).unwrap().1.abnormal);
    }
}

#[test]
fn snapshots_are_listed_in_pages_and_by_source() {
    let berth = Server::with_pool("");
    let [a, b] = ["a", "b"].map(|name| berth.create(&Spec::new(name, "block", MI)).unwrap().volume_id);
    let taken = race(6, |index| berth.snapshot(&(index % 3).to_string(), &a).unwrap().snapshot_id);
    let mut of_a = taken[..3].to_vec();
    assert_eq!(of_a, taken[3..]);
    of_a.sort();
    let of_b = berth.snapshot("of b", &b).unwrap().snapshot_id;
    refused(berth.snapshot("of b", &a), AlreadyExists, &["another volume"]);

    let filter = csi::ListSnapshotsRequest { source_volume_id: a.clone(), max_entries: 2, ..Default::default() };
    let (first, starting_token) = berth.snapshots(filter.clone()).unwrap();
    let (second, end) = berth.snapshots(csi::ListSnapshotsRequest { starting_token, ..filter.clone() }).unwrap();
    assert_eq!(([first, second].concat(), end), (of_a, String::new()));
    assert!(berth.snapshots(csi::ListSnapshotsRequest { snapshot_id: of_b, ..filter }).unwrap().0.is_empty());
    refused(berth.snapshots(csi::ListSnapshotsRequest { starting_token: a, ..Default::default() }), Aborted, &[]);
    assert_eq!(berth.ids().len(), 2);
}

#[test]
fn a_refusal_is_final_and_leaves_nothing() {
    let berth = Server::on_disk("ext4", GI, ",size=100Mi");
    let raw = berth.provide(&Spec::new("raw", "block", 8 * MI));
    let large = berth.create(&Spec::new("large", "ext4", 60 * MI)).unwrap().volume_id;
    refused(berth.snapshot("s", &large), FailedPrecondition, &["no room"]);
    refused(berth.create(&Spec::new("c", "ext4", 0).from(&large)), ResourceExhausted, &["no room"]);
    refused(berth.create(&Spec::new("c", "xfs", 0).from(&large)), InvalidArgument, &["ext4", "xfs"]);
    refused(berth.create(&Spec::new("c", "ext4", 0).from(&raw.id)), InvalidArgument, &["block"]);
    refused(berth.create(&Spec::new("c", "ext4", 0).range(MI, 8 * MI).from(&large)), OutOfRange, &["60Mi"]);
    let request = csi::CreateSnapshotRequest {
        name: "s".into(),
        source_volume_id: raw.id.clone(),
        parameters: map(&[("mode", "x")]),
    };
    refused(call(berth.controller().create_snapshot(request)), InvalidArgument, &["mode"]);
    assert_eq!((berth.on_disk_count(), berth.capacity(&[])), (2, 32 * MI));

    berth.unpublish(&raw).unwrap();
    berth.snapshot("s", &raw.id).unwrap();
    berth.delete(&large).unwrap();
    refused(berth.snapshot("t", &large), NotFound, &[]);
    for name in ["c", "large"] {
        refused(berth.create(&Spec::new(name, "ext4", 0).from(&large)), NotFound, &["volume_content_source"]);
    }
}

#[test]
fn the_client_takes_lists_restores_and_deletes() {
    let berth = Server::with_pool("");
    let id = berth.json(&["volume", "create", "db", "--size", "8Mi", "--block"])["id"].take();
    let taken = berth.json(&["snapshot", "create", "nightly", "--volume", "db"]);
    assert_eq!((&taken["source"], &taken["sizeBytes"]), (&id, &(8 * MI).into()));
    assert_eq!(berth.json(&["snapshot", "list", "--volume", "db"])[0]["id"], taken["id"]);
    let restored = berth.json(&["volume", "create", "copy", "--from-snapshot", "nightly"]);
    assert_eq!(
        (&restored["source"], &restored["kind"], &restored["sizeBytes"]),
        (&taken["id"], &"block".into(), &taken["sizeBytes"])
    );
    assert_eq!(berth.json(&["volume", "create", "twin", "--from-volume", "db", "--size", "16Mi"])["source"], id);
    assert_eq!(berth.json(&["snapshot", "list", "--volume", "twin"]), serde_json::json!([]));
    assert_eq!(berth.json(&["pool", "list"])[0]["snapshots"], 1);
    berth.json(&["snapshot", "delete", "nightly"]);
    assert!(String::from_utf8_lossy(&berth.berth(&["snapshot", "get", "nightly"]).stderr).contains("no such snapshot"));
}
