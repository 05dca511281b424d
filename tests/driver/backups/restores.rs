//! What a backup holds, what it costs, and how it comes back.

use std::{fs, os::unix::fs::FileExt, process::Command};

use serde_json::json;
use tonic::Code::*;

use super::*;

#[test]
fn a_new_install_finds_and_restores_each_kind() {
    let s3 = S3::start();
    let lost = serve(Some("xfs"), "", &s3.flag());
    for (kind, seed) in KINDS.into_iter().zip([2, 4, 6, 8]) {
        let claim = Spec::new(&format!("pvc-{kind}"), kind, 20 * MI).with("csi.storage.k8s.io/pvc/namespace", "shop");
        let at = lost.provide(&claim.with("csi.storage.k8s.io/pvc/name", kind));
        write_data(&at.target, seed).unwrap();
        let backup = lost.json(&["snapshot", "create", kind, "--volume", &at.id, "--store", "far"]);
        assert_holds(backup["id"].as_str().filter(|id| id.len() <= 128).unwrap(), &["far"]);
        write_data(&at.target, 100).unwrap();
    }
    let seen = s3.objects().iter().fold(lost.log().into_bytes(), |all, (key, _)| [all, s3.read(key)].concat());
    let seen = String::from_utf8_lossy(&seen);
    assert!([PASSPHRASE, SECRET_KEY, "shop"].iter().all(|secret| !seen.contains(secret)));
    drop(lost);

    // The next cluster may call the store otherwise.
    let berth = serve(None, "", &s3.flag().replace("far=", "old="));
    let all: Vec<Value> = serde_json::from_value(berth.json(&["snapshot", "list", "--store", "old"])).unwrap();
    for (kind, seed) in KINDS.into_iter().zip([2, 4, 6, 8]) {
        let backup = all.iter().find(|it| it["claim"] == format!("shop/{kind}")).unwrap();
        assert!(backup["ready"] == true && backup["createdAt"].is_string() && backup["kind"] == kind);
        let volume = berth.json(&["volume", "create", kind, "--from-snapshot", kind]);
        assert_eq!((&volume["source"], &volume["sizeBytes"]), (&backup["id"], &backup["sizeBytes"]));
        let spec = Spec::new(kind, kind, 0).from(backup["id"].as_str().unwrap());
        assert_eq!(berth.create(&spec).unwrap().content_source, spec.0.volume_content_source);
        refused(berth.create(&Spec::new(kind, kind, 0)), AlreadyExists, &["volume_content_source"]);
        assert_data(&berth.provide(&spec).target, seed);
        // It mounts beside the first, though both came with one UUID.
        let beside = Spec::new(&format!("{kind}-2"), kind, 400 * MI).with("provisioning", "thin");
        assert_data(&berth.provide(&beside.from(backup["id"].as_str().unwrap())).target, seed);
    }

    let objects = berth.json(&["store", "recover", "old", "--namespace", "shop"])["items"].take();
    assert_eq!(objects.as_array().unwrap().len(), 3 * KINDS.len());
    let objects = berth.json(&["store", "recover", "old", "--claim", "shop/xfs"])["items"].take();
    assert_eq!(objects[0]["spec"]["source"]["snapshotHandle"], berth.json(&["snapshot", "get", "xfs"])["id"]);
    // What the claim had asked for, and not the least that XFS takes.
    assert_eq!(objects[2]["spec"]["resources"], json!({"requests": {"storage": "20Mi"}}));
    let early = berth.berth(&["store", "recover", "old", "--claim", "shop/xfs", "--until", "2020-01-01 00:00:00"]);
    assert_holds(stderr(&early), &["no such backup"]);
}

#[test]
fn a_later_backup_sends_only_what_changed_and_each_restores_alone() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    for (filesystem, shares) in [("xfs", true), ("btrfs", true), ("ext4", false)] {
        let berth = serve(Some(filesystem), ",size=1Gi", &s3.flag_at(&proxy.address));
        let (at, mut backups) = (volume_with_noise(&berth, "data", 64 * MI, 24 * MI), Vec::new());
        let (free, file) = (berth.capacity(&[]), fs::File::options().write(true).open(&at.target).unwrap());
        file.write_all_at(&vec![0; 8 << 20], 32 << 20).unwrap();
        let mut back_up = |name: &str| {
            let (_, read) = (proxy.take_sent(), berth.counted("rchar"));
            backups.push((berth.back_up(name, &at.id).unwrap().snapshot_id, fs::read(&at.target).unwrap()));
            (proxy.take_sent() / MI, (berth.counted("rchar") - read) >> 20)
        };
        assert_eq!(back_up("first").0, 24, "on {filesystem}");
        write_noise(&at.target, 5 * MI + 4096, MI, 2);
        file.write_all_at(&vec![0; 2 << 20], 10 << 20).unwrap();
        let (sent, read) = back_up("second");
        assert!(sent == 2 && (read < 8) == shares, "on {filesystem}, {sent} MiB were sent and {read} read");
        berth.expand(&at.id, 80 * MI).and_then(|_| berth.node_expand(&at)).unwrap();
        write_noise(&at.target, 79 * MI, MI, 3);
        assert_eq!(back_up("third").0, 1, "on {filesystem}");

        // One base is kept where it tells what changes. It is counted, and is no snapshot of the user's.
        eventually("the older bases are gone", || berth.on_disk_count() == 1 + usize::from(shares));
        assert_eq!(berth.capacity(&[]) < free - 16 * MI, shares);
        assert_eq!(berth.snapshots(Default::default()).unwrap().0, [""; 0]);
        for deleted in [1, 1] {
            berth.delete_snapshot(&backups.remove(deleted).0).unwrap();
            backups.iter().for_each(|(id, bytes)| assert!(restored(&berth, id) == *bytes, "on {filesystem}"));
        }
        assert_eq!(
            (s3.size() >> 20, &berth.json(&["volume", "get", "data"])["backups"]["last"]),
            (24, &json!(backups[0].0))
        );
        drop(file);
        berth.unmount(&at);
        berth.delete(&at.id).unwrap();
        berth.assert_nothing_is_left(GI);
        assert!(restored(&berth, &backups[0].0) == backups[0].1);
        berth.delete_snapshot(&backups[0].0).unwrap();
        s3.assert_no_backup_is_left();
    }
}

#[test]
fn random_changes_across_many_indexes_restore_exactly() {
    let (berth, mut dice) = (serve(Some("xfs"), ",overcommit=100", SHARE), Dice(seed()));
    let at = berth.provide(&Spec::new("data", "block", 6 * GI).with("provisioning", "thin"));
    let (mut places, mut backups) = (Vec::new(), Vec::new());
    let sample = |device: &std::path::Path, places: &[i64]| {
        let (file, mut bytes) = (fs::File::open(device).unwrap(), vec![0; places.len() << 21]);
        std::iter::zip(bytes.chunks_mut(2 << 20), places)
            .for_each(|(part, at)| file.read_exact_at(part, at.unsigned_abs()).unwrap());
        xxhash_rust::xxh3::xxh3_128(&bytes)
    };
    places.extend((1..6).map(|index| index * GI - MI).chain([0, 6 * GI - 2 * MI]));
    for round in 0..if is_soak() { 50 } else { 5 } {
        for _ in 0..4 {
            let (offset, length) = (
                places[usize::try_from(dice.roll(7)).unwrap()] + 4096 * dice.roll(256).cast_signed(),
                dice.pick([4096, MI]),
            );
            match dice.roll(4) {
                0 => drop(run(
                    "blkdiscard",
                    &["-f", "-o", &(offset / GI * GI).to_string(), "-l", "1G", text(&at.target)],
                )),
                _ => write_noise(&at.target, offset, length, dice.roll(1 << 60)),
            }
        }
        backups.push((berth.back_up(&round.to_string(), &at.id).unwrap().snapshot_id, sample(&at.target, &places)));
        if backups.len() > 2 {
            berth.delete_snapshot(&backups.remove(dice.roll(3).try_into().unwrap()).0).unwrap();
        }
        for (id, expected) in &backups {
            let copy = berth.provide(&Spec::new("copy", "block", 0).with("provisioning", "thin").from(id));
            assert_eq!(sample(&copy.target, &places), *expected, "in round {round}");
            berth.unmount(&copy);
            berth.delete(&copy.id).unwrap();
        }
    }
}

#[test]
fn thick_and_thin_volumes_come_back_in_any_pool() {
    let berth = serve(None, "", SHARE);
    for (from, to) in [("thick", "thin"), ("thin", "thick")] {
        let at = berth.provide(&Spec::new(from, "ext4", 32 * MI).with("provisioning", from));
        write_data(&at.target, 2).unwrap();
        berth.back_up(&format!("{from}-1"), &at.id).unwrap();
        write_data(&at.target, 4).unwrap();
        let backup = berth.back_up(&format!("{from}-2"), &at.id).unwrap().snapshot_id;
        assert_data(&berth.provide(&Spec::new(&backup, "ext4", 0).with("provisioning", to).from(&backup)).target, 4);
    }
}

#[test]
fn a_backup_answers_the_calls_of_a_snapshot() {
    let mut berth = serve(Some("ext4"), "", SHARE);
    let [one, other] = ["one", "other"].map(|name| berth.create(&Spec::new(name, "ext4", 16 * MI)).unwrap().volume_id);
    let backup = berth.back_up("nightly", &one).unwrap();
    let id = &backup.snapshot_id;
    refused(berth.back_up("nightly", &other), AlreadyExists, &["another volume"]);
    berth.snapshot("local", &one).unwrap();
    refused(berth.back_up("local", &one), AlreadyExists, &["another volume, group or store"]);
    refused(berth.snapshot_with("x", &one, &[("store", "fra")]), InvalidArgument, &["did you mean \"far\""]);
    refused(berth.metadata(None, id, 0, 0), FailedPrecondition, &["no store"]);
    refused(berth.create(&Spec::new("x", "xfs", 0).from(id)), InvalidArgument, &["made as ext4"]);
    refused(berth.create(&Spec::new("x", "ext4", 0).range(MI, 2 * MI).from(id)), OutOfRange, &[]);
    refused(
        berth.create(&Spec::new("x", "ext4", 0).from(&id.replace("far", "near"))),
        FailedPrecondition,
        &["not known here"],
    );

    berth.delete(&one).unwrap();
    assert_eq!(berth.back_up("nightly", &one).unwrap(), backup);
    let by_id =
        |berth: &Server| berth.snapshots(csi::ListSnapshotsRequest { snapshot_id: id.clone(), ..Default::default() });
    assert_eq!(by_id(&berth).unwrap().0, [id.as_str()]);
    // An empty mount point says nothing of the backups.
    fs::rename(berth.path("share"), berth.path("away")).and_then(|()| fs::create_dir(berth.path("share"))).unwrap();
    berth.crash_and_restart();
    refused(by_id(&berth), Unavailable, &["mounted"]);
    refused(berth.delete_snapshot(id), Unavailable, &["mounted"]);
    refused(berth.back_up("next", &other), Unavailable, &["mounted"]);
    fs::rename(berth.path("away"), berth.path("share")).unwrap();

    let share = text(&berth.path("share")).to_owned();
    run("mount", &["--bind", "-o", "ro", &share, &share]);
    berth.create_patiently(&Spec::new("from a read-only share", "ext4", 0).from(id)).unwrap();
    refused(berth.delete_snapshot(id), FailedPrecondition, &["Read-only"]);
    run("umount", &[&share]);

    assert_eq!(berth.json(&["snapshot", "delete", "nightly"])["id"], *id);
    berth.delete_snapshot(id).unwrap();
    assert_eq!(by_id(&berth).unwrap().0, [""; 0]);
    refused(berth.create(&Spec::new("x", "ext4", 0).from(id)), NotFound, &[]);
    assert_eq!(fs::read_dir(berth.path("share")).unwrap().count(), 1);
}

#[test]
fn a_group_is_stored_found_and_deleted_as_one() {
    let berth = serve(Some("xfs"), ",size=1Gi", SHARE);
    let both = [("data", 2), ("log", 4)].map(|(name, seed)| {
        let at = berth.provide(&Spec::new(name, "ext4", 16 * MI));
        write_data(&at.target, seed).unwrap();
        (at, seed)
    });
    let group = berth.back_up_group("nightly", &both.each_ref().map(|(at, _)| at.id.as_str())).unwrap();
    assert_eq!(group.snapshots[0].creation_time, group.snapshots[1].creation_time);
    for (at, _) in &both {
        berth.unmount(at);
        berth.delete(&at.id).unwrap();
    }
    berth.assert_nothing_is_left(GI);

    assert!(berth.get_group(&group).unwrap().ready_to_use);
    assert_eq!(berth.json(&["snapshot", "get", "nightly"])["id"], group.group_snapshot_id);
    for (at, seed) in &both {
        let member = &group.snapshots.iter().find(|it| it.source_volume_id == at.id).unwrap().snapshot_id;
        refused(berth.delete_snapshot(member), InvalidArgument, &["delete the group"]);
        assert_data(&berth.provide(&Spec::new(member, "ext4", 0).from(member)).target, *seed);
    }
    let part = csi::VolumeGroupSnapshot { snapshots: group.snapshots[..1].into(), ..group.clone() };
    refused(berth.delete_group(&part), InvalidArgument, &["not the members"]);
    berth.json(&["snapshot", "delete", "nightly"]);
    berth.delete_group(&group).unwrap();
    refused(berth.get_group(&group), NotFound, &[]);
    assert_eq!(listed(&berth).len(), 0);
}

#[test]
fn the_manual_gets_an_image_out_without_berth() {
    let s3 = S3::start();
    let berth = serve(Some("xfs"), "", &s3.flag());
    let at = volume_with_noise(&berth, "data", 1100 * MI, 3 * MI);
    berth.back_up("first", &at.id).unwrap();
    write_noise(&at.target, 1099 * MI, MI, 2);
    let id = berth.back_up("second", &at.id).unwrap().snapshot_id;

    let manual = include_str!("../../../docs/backups.md").split_once("## Get an image out without Berth").unwrap().1;
    let example = manual.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let script = example.replace("example-backups/prod", "bucket/berth").replace("$BACKUP", &id);
    std::os::unix::fs::symlink(fs::canonicalize("scripts").unwrap(), s3.files.path("scripts")).unwrap();
    let follow = || {
        let mut shell = Command::new("bash");
        shell.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", s3.files.path(""));
        shell.env("RCLONE_S3_ENDPOINT", format!("http://{}", s3.address)).env("RCLONE_S3_PROVIDER", "Minio");
        shell
            .env("AWS_ACCESS_KEY_ID", KEY_ID)
            .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            .env("AWS_EC2_METADATA_DISABLED", "true");
        shell.args(["-ec", &script]).current_dir(s3.files.path("")).output().unwrap()
    };
    let output = follow();
    assert!(output.status.success(), "{output:?}");
    assert_holds(String::from_utf8_lossy(&output.stdout), &["'first'", "'second'"]);
    run("cmp", &[text(&s3.files.path("volume.img")), text(&at.target)]);

    fs::remove_file(s3.files.path("volume.img")).unwrap();
    fs::write(s3.files.path("passphrase"), "another").unwrap();
    assert_holds(stderr(&follow()), &["passphrase is wrong"]);
    assert!(!s3.files.path("volume.img").exists());
}

/// The archive is never changed or removed. It has an encrypted store and a plain one, of the same two backups.
#[test]
fn stores_of_format_1_restore_and_take_more_backups() {
    let mut berth = serve(None, "", SHARE);
    run("tar", &["-xf", "tests/fixtures/store-format-1.tar.xz", "-C", text(&berth.path(""))]);
    berth.restart_with(&["--store", "plain=dir:plain", "--store", "sealed=dir:sealed,passphraseFile=passphrase"]);
    for store in ["plain", "sealed"] {
        let all = berth.json(&["store", "check", store]);
        for (name, note) in [("first", "one"), ("second", "two")] {
            let backup = all.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
            assert_eq!((&backup["claim"], &backup["sizeBytes"]), (&json!("shop/db"), &json!(16 * MI)));
            let id = backup["id"].as_str().unwrap();
            let at = berth.provide(&Spec::new(id, "ext4", 0).from(id));
            assert_eq!(fs::read_to_string(at.target.join("note")).unwrap(), note);
            berth.snapshot_with(&format!("{store}-{name}"), &at.id, &[("store", store)]).unwrap();
        }
    }
}
