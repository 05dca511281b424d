//! Copies carry ciphertext, and are made with no passphrase.

use tonic::Code::*;

use super::*;

/// No call but the stage has the passphrase.
fn mounted_copy(berth: &Server, spec: &Spec, name: &str, source: &str) -> Mounted {
    let mut copy = spec.clone().from(source);
    (copy.0.name, copy.0.secrets) = (name.into(), Default::default());
    let at = berth.paths(&berth.create_patiently(&copy).unwrap().volume_id, spec);
    berth.mount(&at);
    at
}

#[test]
fn snapshots_and_backups_restore_and_the_store_has_no_plaintext() {
    let berth = serve("lvm", &["--store", "far=dir:store"]);
    fs::create_dir_all(berth.path("store")).unwrap();
    let spec = Spec::new("data", "ext4", 16 * MI).with("provisioning", "thin").encrypted(KEY);
    let at = berth.provide(&spec);
    // Only a freeze gets this into the snapshot.
    fs::write(at.target.join("unflushed"), "there").unwrap();
    let snapshot = berth.snapshot("moment", &at.id).unwrap();
    write_marker(&at.target);
    let backup = berth.back_up_patiently("far", &at.id);
    assert_eq!(snapshot.size_bytes, 16 * MI);
    refused(
        berth.create(&Spec::new("plain", "ext4", 16 * MI).from(&backup)),
        InvalidArgument,
        &["made with encryption=luks2"],
    );

    let earlier = mounted_copy(&berth, &spec, "earlier", &snapshot.snapshot_id);
    assert!(fs::read(earlier.target.join("unflushed")).unwrap() == b"there" && !has_marker(&earlier.target));
    let restored = mounted_copy(&berth, &spec.clone().range(32 * MI, 32 * MI), "restored", &backup);
    assert!(has_marker(&restored.target) && berth.stats(&restored).unwrap().usage[0].total > 16 * MI);
    let unpack = "find \"$0\" -type f -size +0 ! -name store.json -exec zstd -dcq {} + >\"$1\"";
    run("sh", &["-c", unpack, text(&berth.path("store")), text(&berth.path("unpacked"))]);
    assert!(allocated(&berth.path("unpacked")) > MI && !gives_away(&[berth.path("unpacked")]));
}

#[test]
fn a_btrfs_clone_mounts_beside_its_source_and_the_trash_gives_one_back() {
    for pool in ["xfs", "ext4"] {
        let berth = serve(pool, &[]);
        let spec = Spec::new("data", "btrfs", 128 * MI).with("keepDeletedFor", "1h").encrypted(KEY);
        let at = berth.provide(&spec);
        write_marker(&at.target);
        let clone = mounted_copy(&berth, &spec, "clone", &at.id);
        assert!(has_marker(&clone.target));
        fs::remove_file(clone.target.join(MARKER)).unwrap();
        berth.unmount(&at);
        berth.delete(&at.id).unwrap();
        assert_holds(berth.json(&["volume", "undelete", "data", "--secret", "shop/key"]), &["nodeStageSecretRef"]);
        berth.mount(&at);
        assert!(has_marker(&at.target) && !has_marker(&clone.target));

        let plain = berth.create(&Spec::new("plain", "block", MI)).unwrap().volume_id;
        refused(
            berth.create(&Spec::new("other", "block", MI).encrypted(KEY).from(&plain)),
            InvalidArgument,
            &["encryption=none"],
        );
    }
}

#[test]
fn changed_ranges_are_those_that_the_workload_sees() {
    let berth = serve("xfs", &[]);
    let at = berth.provide(&Spec::new("data", "block", 8 * MI).encrypted(KEY));
    let base = berth.snapshot("base", &at.id).unwrap().snapshot_id;
    write_marker(&at.target);
    let target = berth.snapshot("target", &at.id).unwrap().snapshot_id;
    let written = 1 << 20..(1 << 20) + 1024 * MARKER.len() as u64;
    assert_eq!(berth.ranges(Some(&base), &target).unwrap(), [written]);
}

#[test]
fn a_standby_a_move_and_a_replacement_need_no_passphrase() {
    let [a, b] = Agent::pair(|sandbox, index| match index {
        0 => sandbox.lvm_pool_flag(",assumeClean=true"),
        _ => (sandbox.disk("pool", "xfs", GI), "default=dir:pool".into()).1,
    });
    let spec = Spec::new("data", "ext4", 16 * MI).with("provisioning", "thin").encrypted(KEY);
    let id = a.create_unpinned(&spec.clone().with("standbyEvery", "10s")).unwrap();
    let at = a.use_volume(&spec, &id);
    write_marker(&at.target);
    a.round(&id, &b).unwrap();
    // It has all that was sent.
    assert!(!gives_away(&[b.file(&standby_id(&id), "data.img")]));
    write_data(&at.target, 1).unwrap();
    a.unmount(&at);
    a.hand_over(&id, 1, &b).unwrap();
    let at = b.use_volume(&spec, &id);
    assert!(has_marker(&at.target) && has_data(&at.target, 1));

    let spec = Spec::new("lost", "ext4", 16 * MI).encrypted(KEY);
    let id = a.create_unpinned(&spec).unwrap();
    b.replace(&id, &spec).unwrap();
    assert_eq!(b.get(&id).unwrap().0.capacity_bytes, 16 * MI);
    assert!(is_all_zeros(&b.file(&id, "data.img")));
    refused(b.snapshot("early", &id), FailedPrecondition, &["stage it first"]);
    refused(
        b.create(&Spec::new("early", "ext4", 16 * MI).encrypted(KEY).from(&id)),
        FailedPrecondition,
        &["stage it first"],
    );
    assert_holds(String::from_utf8_lossy(&b.berth(&["volume", "check", &id]).stderr), &["until its first stage"]);
    for has_been_used in [false, true] {
        let at = b.use_volume(&spec, &id);
        assert_eq!(has_marker(&at.target), has_been_used);
        write_marker(&at.target);
        b.unmount(&at);
    }
}
