//! CreateVolume is idempotent, and topology is immutable.

use std::collections::HashSet;

use tonic::Code::*;

use crate::support::{csi::volume_content_source as source, *};

#[test]
fn sixty_four_racing_callers_get_one_volume() {
    let berth = Server::with_pool("");
    let spec = Spec::new("data", "ext4", 64 * MI);
    let answers = race(64, |_| Client::new(&berth.socket).create(&spec).unwrap().volume_id);
    assert_eq!(answers.iter().collect::<HashSet<_>>().len(), 1);
    assert_eq!(berth.on_disk_count(), 1);
}

#[test]
fn a_replay_survives_a_restart_and_undoes_no_modify_or_expand() {
    let mut berth = Server::with_pool("");
    let spec = Spec::new("data", "ext4", 0).range(64 * MI, 64 * MI).with_mutable("provisioning", "thick");
    let made = berth.create(&spec).unwrap();
    berth.modify(&made.volume_id, &[("provisioning", "thin")]).unwrap();
    berth.expand(&made.volume_id, 128 * MI).unwrap();
    berth.crash_and_restart();

    assert_eq!(berth.create(&spec).unwrap(), csi::Volume { capacity_bytes: 128 * MI, ..made.clone() });
    assert_eq!(berth.parameters(&made.volume_id)["provisioning"], "thin");
}

#[test]
fn meaning_is_compared_and_not_spelling() {
    let berth = Server::with_pool("");
    let made =
        berth.create(&Spec::new("data", "", 64 * MI).with("provisioning", "thin").with("mkfsOptions", "-m 1")).unwrap();
    let mut respelled = Spec::new("data", "ext4", 63 * MI + 1)
        .with_mutable("provisioning", " Thin")
        .with("mkfsOptions", " -m1")
        .with("pool", "default")
        .with("iops", "unlimited")
        .with("failover", "pinned")
        .with("keepDeletedFor", "0")
        .with("csi.storage.k8s.io/pvc/name", "other")
        .on(&["node2", "node1"], &["node2"]);
    respelled.0.volume_capabilities.push(capability("", Mode::SingleNodeReaderOnly, &["noatime"]));
    assert_eq!(berth.create(&respelled).unwrap(), made);
    assert_eq!(made.accessible_topology, [topology("node1")]);
}

#[test]
fn a_difference_is_refused_and_named() {
    let berth = Server::with_pool("");
    let spec = || Spec::new("data", "ext4", 320 * MI);
    let made = berth.create(&spec()).unwrap();
    let mut restore = spec();
    let snapshot = source::Type::Snapshot(source::SnapshotSource { snapshot_id: "s".into() });
    restore.0.volume_content_source = Some(csi::VolumeContentSource { r#type: Some(snapshot) });

    for (other, field) in [
        (spec().on(&["node2"], &["node2"]), "accessibility_requirements"),
        (spec().range(321 * MI, 0), "capacity_range"),
        (spec().range(0, 319 * MI), "capacity_range"),
        (Spec::new("data", "xfs", 320 * MI), "fs_type"),
        (Spec::new("data", "block", 320 * MI), "access_type"),
        (spec().with("provisioning", "thin"), "provisioning"),
        (spec().with_mutable("iops", "100"), "iops"),
        (spec().with("pool", "other"), "pool"),
        (spec().with("mkfsOptions", "-m 1"), "mkfsOptions"),
        (restore, "volume_content_source"),
    ] {
        refused(berth.create(&other), AlreadyExists, &[field]);
    }
    assert_eq!(berth.get(&made.volume_id).unwrap().0, made);
    assert_eq!(berth.on_disk_count(), 1);
}

#[test]
fn no_allowed_node_is_resource_exhausted() {
    let berth = Server::with_pool("");
    refused(berth.create(&Spec::new("data", "block", MI).on(&["node2"], &[])), ResourceExhausted, &["node1"]);
    assert_eq!(berth.capacity_at(Some("node2"), &[]).available_capacity, 0);
    // A preference excludes nothing, and Nomad sends an empty requirement.
    berth.create(&Spec::new("preferring", "block", MI).on(&[], &["node2"])).unwrap();
    berth.create(&Spec::new("nomad", "block", MI).on(&[], &[])).unwrap();
}

#[test]
fn topology_outlives_a_renamed_node() {
    let mut berth = Server::with_pool("");
    let spec = Spec::new("data", "block", MI);
    let made = berth.create(&spec).unwrap();
    berth.args[2] = "renamed".into();
    berth.crash_and_restart();
    assert_eq!(berth.create(&spec).unwrap(), made);
    assert_eq!(berth.get(&made.volume_id).unwrap().0, made);
    berth.delete(&made.volume_id).unwrap();
    berth.delete(&made.volume_id).unwrap();
}

#[test]
fn a_name_used_again_gets_a_new_id_that_old_calls_cannot_reach() {
    let berth = Server::with_pool("");
    let spec = Spec::new("data", "block", MI);
    let old = berth.create(&spec).unwrap().volume_id;
    berth.delete(&old).unwrap();
    let new = berth.create(&spec).unwrap().volume_id;
    berth.delete(&old).unwrap();
    refused(berth.stage(&berth.paths(&old, &spec)), NotFound, &[]);
    assert_eq!(berth.ids(), [new]);
}

#[test]
fn sizes_round_up_once_and_to_each_filesystems_minimum() {
    let berth = Server::with_pool("");
    assert_eq!(berth.create(&Spec::new("odd", "block", GI + 1)).unwrap().capacity_bytes, GI + MI);
    refused(berth.create(&Spec::new("tight", "block", 0).range(GI + 1, GI + 1)), OutOfRange, &["limit_bytes"]);
    refused(berth.create(&Spec::new("small", "xfs", 0).range(100 * MI, 200 * MI)), OutOfRange, &["300Mi"]);
    assert_eq!(berth.create(&Spec::new("capped", "block", 0).range(0, 5 * MI + 1)).unwrap().capacity_bytes, 5 * MI);
    for (kind, smallest) in [("ext4", 16 * MI), ("xfs", 300 * MI), ("btrfs", 128 * MI), ("block", MI)] {
        let at = berth.provide(&Spec::new(kind, kind, 1));
        assert_eq!(berth.get(&at.id).unwrap().0.capacity_bytes, smallest);
        write_data(&at.target, 1).unwrap();
    }
}

#[test]
fn mkfs_options_reach_mkfs() {
    let berth = Server::with_pool("");
    for kind in ["ext4", "xfs", "btrfs"] {
        let at = berth.provide(&Spec::new(kind, kind, 1).with("mkfsOptions", "-L '$(id); db'"));
        assert_eq!(run("blkid", &["-p", "-s", "LABEL", "-o", "value", text(&berth.device(&at.id))]), "$(id); db");
    }
}

#[test]
fn pages_stay_valid_while_volumes_come_and_go() {
    let berth = Server::with_pool("");
    (0..7).for_each(|index| drop(berth.create(&Spec::new(&format!("v{index}"), "block", MI)).unwrap()));
    let all = berth.ids();
    let first = berth.page("", 3).unwrap();
    berth.delete(&all[2]).unwrap();
    berth.delete(&all[3]).unwrap();
    let rest = berth.page(&first.next_token, 3).unwrap();
    let seen: Vec<_> =
        first.entries.iter().chain(&rest.entries).map(|entry| &entry.volume.as_ref().unwrap().volume_id).collect();
    assert_eq!(seen, [0, 1, 2, 4, 5, 6].map(|index| &all[index]));
    assert_eq!(rest.next_token, "");
}

#[test]
fn validation_confirms_only_what_the_volume_is() {
    let berth = Server::with_pool("");
    let id = berth.create(&Spec::new("data", "ext4", MI).with("provisioning", "thin")).unwrap().volume_id;
    let confirms = |kind, mode, parameters: &[(&str, &str)]| {
        let volume_capabilities = vec![capability(kind, mode, &["noatime"])];
        let request = csi::ValidateVolumeCapabilitiesRequest {
            volume_id: id.clone(),
            volume_capabilities: volume_capabilities.clone(),
            parameters: map(parameters),
            ..Default::default()
        };
        let reply = call(berth.controller().validate_volume_capabilities(request)).unwrap();
        assert_eq!(reply.confirmed.is_some(), reply.message.is_empty());
        reply.confirmed.inspect(|confirmed| assert_eq!(confirmed.volume_capabilities, volume_capabilities)).is_some()
    };
    assert!(confirms("ext4", Mode::SingleNodeReaderOnly, &[]));
    assert!(confirms("", Mode::SingleNodeWriter, &[("provisioning", "thin")]));
    assert!(!confirms("ext4", Mode::SingleNodeWriter, &[("provisioning", "thick")]));
    assert!(!confirms("ext4", Mode::MultiNodeMultiWriter, &[]));
    assert!(!confirms("xfs", Mode::SingleNodeWriter, &[]));
    assert!(!confirms("block", Mode::SingleNodeWriter, &[]));
}

#[test]
fn a_list_does_not_end_at_a_volume_that_is_deleted_meanwhile() {
    let berth = Server::with_pool("");
    let thin = |index: usize| Spec::new(&index.to_string(), "block", MI).with("provisioning", "thin");
    (0..81).for_each(|index| drop(berth.create(&thin(index)).unwrap()));
    let ids = berth.ids();
    std::thread::scope(|scope| {
        // Each in its turn is the one that the second page would begin with.
        let deleting = scope.spawn(|| ids[50..80].iter().for_each(|id| berth.delete(id).unwrap()));
        while !deleting.is_finished() {
            let page = berth.page("", 50).unwrap();
            assert!(page.entries.len() == 50 && ids[50..].contains(&page.next_token), "{:?}", page.next_token);
        }
    });
}
