//! Room in a pool, and what thick and thin promise.

use std::{fs, io::Read};

use tonic::Code::*;

use crate::support::*;

const THIN: &[(&str, &str)] = &[("provisioning", "thin")];

fn five_race_for_room_for_three(berth: &Server) {
    let answers = race(5, |index| berth.create(&Spec::new(&format!("v{index}"), "ext4", 300 * MI)));
    let (made, turned_away): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);
    assert_eq!((made.len(), berth.on_disk_count()), (3, 3), "{turned_away:?}");
    turned_away.into_iter().for_each(|answer| refused(answer, ResourceExhausted, &["300Mi"]));
    assert!(berth.capacity(&[]) < 300 * MI);
}

#[test]
fn racing_creates_never_overbook_the_size() {
    let berth = Server::with_pool(",size=1000Mi");
    five_race_for_room_for_three(&berth);
    assert_eq!(berth.capacity_at(None, &[]).maximum_volume_size, Some(100 * MI));
}

#[test]
fn racing_creates_never_overbook_the_disk() {
    five_race_for_room_for_three(&Server::on_disk("xfs", 1100 * MI, ",size=1Ti"));
}

#[test]
fn the_reported_capacity_is_exactly_what_create_accepts() {
    for (filesystem, provisioning) in [("ext4", "thick"), ("xfs", "thick"), ("btrfs", "thick"), ("ext4", "thin")] {
        let berth = Server::on_disk(filesystem, 512 * MI, "");
        let room = berth.capacity(&[("provisioning", provisioning)]);
        assert!((200 * MI..512 * MI).contains(&room), "{filesystem}: {room}");
        let spec = |size| Spec::new("data", "block", size).with("provisioning", provisioning);
        refused(berth.create(&spec(room + MI)), ResourceExhausted, &[]);
        berth.create(&spec(room)).unwrap();
    }
}

#[test]
fn capacity_follows_the_filesystems_free_space() {
    let berth = Server::on_disk("ext4", 512 * MI, ",size=100Gi");
    let before = berth.capacity(&[]);
    run("fallocate", &["-l", "200M", text(&berth.path("pool/someone-elses"))]);
    assert!((before - berth.capacity(&[]) - 200 * MI).abs() <= MI);
    assert_eq!(berth.capacity(THIN), berth.capacity(&[]));
}

/// A pool with more than a hundred of them is measured less often.
#[test]
fn what_one_of_many_thin_volumes_writes_takes_no_room_from_the_next() {
    let berth = Server::on_disk("ext4", 512 * MI, "");
    let thin = |name: &str, size| Spec::new(name, "block", size).with("provisioning", "thin");
    (0..101).for_each(|index| drop(berth.create(&thin(&index.to_string(), MI)).unwrap()));
    let at = berth.provide(&thin("written", 100 * MI));
    let before = berth.capacity(THIN);
    for megabytes in [40, 80] {
        write_much(&at.target, megabytes, 1).unwrap();
        eventually("the written space counts once", || (before - berth.capacity(THIN)).abs() <= MI);
    }
}

#[test]
fn overcommit_widens_the_room_for_thin_volumes_only() {
    let mut berth = Server::with_pool(",size=100Mi,overcommit=2.5");
    assert_eq!((berth.capacity(&[]), berth.capacity(THIN)), (100 * MI, 250 * MI));
    berth.create(&Spec::new("thick", "block", 60 * MI)).unwrap();
    let thin = berth.create(&Spec::new("thin", "block", 170 * MI).with("provisioning", "thin")).unwrap().volume_id;
    assert_eq!(allocated(&berth.file(&thin, "data.img")), 0);
    berth.crash_and_restart();
    assert_eq!((berth.capacity(&[]), berth.capacity(THIN)), (20 * MI, 20 * MI));
    berth.delete(&thin).unwrap();
    assert_eq!((berth.capacity(&[]), berth.capacity(THIN)), (40 * MI, 190 * MI));
}

#[test]
fn a_thick_volume_keeps_its_space_through_mkfs_and_discards() {
    let berth = Server::with_pool("");
    let discarding = Spec::new("asked", "ext4", 320 * MI).with("mkfsOptions", "-E discard");
    for spec in KINDS.map(|kind| Spec::new(kind, kind, 320 * MI)).iter().chain([&discarding]) {
        let at = berth.provide(spec);
        let trim = if at.target.is_dir() { "fstrim" } else { "blkdiscard" };
        std::process::Command::new(trim).arg(&at.target).output().unwrap();
        if !at.target.is_dir() {
            run("blkdiscard", &["-z", "-l", "8M", text(&at.target)]);
        }
        assert!(allocated(&berth.file(&at.id, "data.img")) >= 320 * MI, "{}", spec.0.name);
    }
}

#[test]
fn a_thin_volume_gives_space_back_even_after_a_thick_one() {
    let berth = Server::with_pool("");
    berth.unmount(&berth.provide(&Spec::new("thick", "block", 8 * MI)));
    let at = berth.provide(&Spec::new("thin", "block", 8 * MI).with("provisioning", "thin"));
    write_data(&at.target, 1).unwrap();
    assert!(allocated(&berth.file(&at.id, "data.img")) >= MI);
    run("blkdiscard", &[text(&at.target)]);
    assert!(allocated(&berth.file(&at.id, "data.img")) < MI);
}

#[test]
fn a_thick_volume_mounts_and_fills_on_a_full_pool() {
    let berth = Server::on_disk("ext4", 256 * MI, "");
    let spec = Spec::new("thick", "ext4", 64 * MI);
    let id = berth.create(&spec).unwrap().volume_id;
    let thin = berth.create(&Spec::new("thin", "block", 8 * MI).with("provisioning", "thin")).unwrap().volume_id;
    fill(&berth.path("pool/someone-elses"));

    refused(berth.create(&Spec::new("more", "block", MI).with("provisioning", "thin")), ResourceExhausted, &[]);
    assert!(berth.get(&thin).unwrap().1.message.contains("is full"));
    let at = berth.provide(&spec);
    write_data(&at.target, 1).unwrap();
    assert!((48 * MI..64 * MI).contains(&fill(&at.target.join("rest"))));
    berth.unmount(&at);
    berth.mount(&at);
    assert_data(&at.target, 1);
    berth.unmount(&at);
    berth.delete(&id).unwrap();
}

#[test]
fn records_can_be_rewritten_on_a_full_pool() {
    for filesystem in ["ext4", "xfs"] {
        let mut berth = Server::on_disk(filesystem, 320 * MI, "");
        let spec = Spec::new("data", "block", 8 * MI).with("keepDeletedFor", "1h");
        // The first stage of a cluster's volume is recorded.
        let spec = spec.with("csi.storage.k8s.io/berth/cluster", "any");
        let at = berth.paths(&berth.create(&spec).unwrap().volume_id, &spec);
        let take_all =
            |round: &str| (0..64).for_each(|file| _ = fs::write(berth.path(&format!("pool/{round}{file}")), [1; 4096]));
        fill(&berth.path("pool/someone-elses"));
        take_all("a");
        berth.mount(&at);
        write_data(&at.target, 1).unwrap();
        berth.unmount(&at);
        take_all("b");
        berth.delete(&at.id).unwrap();

        berth.crash_and_restart();
        berth.json(&["volume", "undelete", &at.id]);
        berth.mount(&at);
        assert_data(&at.target, 1);
    }
}

#[test]
fn a_new_volume_reads_as_zeros_where_an_old_one_lay() {
    let berth = Server::on_disk("ext4", 128 * MI, "");
    let size = berth.capacity(&[]);
    let old = berth.provide(&Spec::new("old", "block", size));
    // "JM" in the last sector looks like a RAID member.
    fs::write(&old.target, b"JM".repeat(usize::try_from(size / 2).unwrap())).unwrap();
    berth.unmount(&old);
    berth.delete(&old.id).unwrap();

    let new = berth.provide(&Spec::new("new", "block", size));
    let mut content = Vec::new();
    fs::File::open(&new.target).unwrap().read_to_end(&mut content).unwrap();
    assert!(content == vec![0; usize::try_from(size).unwrap()]);
}
