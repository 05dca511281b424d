//! Applying the listed ranges to a base always gives the target.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    process::Command,
};

use tonic::Code::*;

use crate::support::*;

const BLOCK: u64 = 4096;

/// What a restore of it gives.
fn content(berth: &Server, snapshot: &str, provisioning: &str) -> Vec<u8> {
    let restored = berth.provide(&Spec::new("restored", "block", 0).with("provisioning", provisioning).from(snapshot));
    let bytes = fs::read(&restored.target).unwrap();
    berth.unmount(&restored);
    berth.delete(&restored.id).unwrap();
    bytes
}

#[track_caller]
pub fn assert_applies(ranges: &[Range<u64>], base: &[u8], target: &[u8]) {
    assert!(
        ranges.iter().all(|it| !it.is_empty()) && ranges.array_windows().all(|[a, b]| a.end <= b.start),
        "{ranges:?}"
    );
    let mut patched = base.to_vec();
    patched.resize(target.len(), 0);
    for range in ranges.iter().map(|it| usize::try_from(it.start).unwrap()..usize::try_from(it.end).unwrap()) {
        patched[range.clone()].copy_from_slice(&target[range]);
    }
    let missed = std::iter::zip(patched.chunks(4096), target.chunks(4096)).position(|(ours, theirs)| ours != theirs);
    assert_eq!(missed, None, "that block has changed, and is not in {ranges:?}");
}

/// Rewrites a file's extents, where its filesystem finds that worthwhile.
fn defragment(berth: &Server, id: &str) {
    for tool in [&["xfs_fsr"][..], &["btrfs", "filesystem", "defragment", "-f"], &["e4defrag"]] {
        Command::new(tool[0]).args(&tool[1..]).arg(berth.file(id, "data.img")).output().unwrap();
    }
}

/// Nothing is flushed unless the dice say so.
fn disturb(berth: &Server, at: &Mounted, file: &File, size: &mut i64, dice: &mut Dice) {
    let blocks = if at.target.is_dir() { 2048 } else { size.unsigned_abs() / BLOCK };
    let (start, most) = (dice.roll(blocks), dice.pick([1, 3, 40, 256]));
    let (offset, length) = (start * BLOCK, (1 + dice.roll(most)).min(blocks - start) * BLOCK);
    let bytes = usize::try_from(length).unwrap();
    match dice.roll(12) {
        0 | 1 => {
            // A thick volume refuses it.
            let punch =
                nix::fcntl::FallocateFlags::FALLOC_FL_PUNCH_HOLE | nix::fcntl::FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = nix::fcntl::fallocate(file, punch, offset.cast_signed(), length.cast_signed());
            let (offset, length) = (format!("-o{}", offset >> 19 << 19), format!("-l{}", length.max(512 << 10)));
            let _ = Command::new(if at.target.is_dir() { "fstrim" } else { "blkdiscard" })
                .args([&offset, &length, text(&at.target)])
                .output();
        }
        2 => file.write_all_at(&vec![0; bytes], offset).unwrap(),
        3 if dice.roll(3) == 0 => *size = berth.expand(&at.id, *size + MI).unwrap(),
        4 => file.sync_data().unwrap(),
        5 => file.write_all_at(&[dice.pick([7, 9])], offset + dice.roll(BLOCK)).unwrap(),
        _ => file.write_all_at(&pattern(dice.pick([2, 4, 6, 8]))[..bytes], offset).unwrap(),
    }
}

fn ranges_lead_from_base_to_target(berth: &Server, kind: &str, provisioning: &str, rounds: usize) {
    let (mut dice, mut size, name) = (Dice(seed()), 16 * MI, format!("{kind} {provisioning}"));
    let at = berth.provide(&Spec::new(&name, kind, size).with("provisioning", provisioning));
    let file = File::options().write(true).create(true).truncate(false).open(data_file(&at.target)).unwrap();
    let mut taken: Vec<(String, Vec<u8>)> = Vec::new();
    for round in 0..if is_soak() { 10 * rounds } else { rounds } {
        (0..12).for_each(|_| disturb(berth, &at, &file, &mut size, &mut dice));
        let parameters = &[("provisioning", "thin")][..usize::from(round % 3 > 0)];
        let id = berth.snapshot_with(&format!("{name} {round}"), &at.id, parameters).unwrap().snapshot_id;
        if !berth.is_on_lvm() && round % 4 == 2 {
            defragment(berth, dice.pick([&id, &at.id]));
        }
        let target = content(berth, &id, provisioning);
        assert_applies(&berth.ranges(None, &id).unwrap(), &[], &target);
        for (base, its) in &taken {
            assert_applies(&berth.ranges(Some(base), &id).unwrap(), its, &target);
            assert_applies(&berth.ranges(Some(&id), base).unwrap(), &target, its);
        }
        taken.push((id, target));
        if taken.len() > 2 {
            berth.delete_snapshot(&taken.remove(usize::from(dice.roll(2) == 0)).0).unwrap();
        }
    }

    // One block is no reason to list much more.
    file.sync_all().unwrap();
    let base = berth.snapshot(&format!("{name} base"), &at.id).unwrap().snapshot_id;
    file.write_all_at(b"news", 5 << 20).unwrap();
    let ranges =
        berth.ranges(Some(&base), &berth.snapshot(&format!("{name} target"), &at.id).unwrap().snapshot_id).unwrap();
    assert!((1..=2 << 20).contains(&ranges.iter().map(|it| it.end - it.start).sum::<u64>()), "{ranges:?}");
    assert!(!berth.log().contains("compared by content"));
}

#[test]
fn by_shared_extents() {
    for filesystem in ["xfs", "btrfs"] {
        let berth = Server::on_disk(filesystem, GI, "");
        [("block", "thin"), ("block", "thick"), ("ext4", "thin")]
            .iter()
            .for_each(|(kind, how)| ranges_lead_from_base_to_target(&berth, kind, how, 8));
    }
}

#[test]
fn by_digests() {
    for (filesystem, options) in [("ext4", ""), ("xfs", ",shareBlocks=false")] {
        let berth = Server::on_disk(filesystem, GI, options);
        [("block", "thin"), ("ext4", "thick")]
            .iter()
            .for_each(|(kind, how)| ranges_lead_from_base_to_target(&berth, kind, how, 8));
    }
}

#[test]
fn in_any_pool() {
    let berth = Server::with_pool("");
    [("block", "thin"), ("ext4", "thick")]
        .iter()
        .for_each(|(kind, how)| ranges_lead_from_base_to_target(&berth, kind, how, if is_emulated() { 2 } else { 3 }));
}

#[test]
fn ranges_come_in_messages_from_an_offset_and_bad_requests_are_refused() {
    let berth = Server::on_disk("ext4", GI, "");
    let at = berth.provide(&Spec::new("data", "block", 8 * MI));
    let base = berth.snapshot("base", &at.id).unwrap().snapshot_id;
    let file = File::options().write(true).open(&at.target).unwrap();
    (1..=5).for_each(|mebibyte| file.write_all_at(b"news", mebibyte << 20).unwrap());
    let target = berth.snapshot("target", &at.id).unwrap().snapshot_id;
    let offsets = |base, start, most| {
        let messages = berth.metadata(base, &target, start, most).unwrap();
        assert!(messages.iter().all(|(size, _)| *size == 8 * MI));
        messages
            .into_iter()
            .map(|(_, ranges)| ranges.iter().map(|it| it.byte_offset).collect())
            .collect::<Vec<Vec<_>>>()
    };
    // Snapshots of the first release have no digests.
    for id in [&base, &target] {
        for base in [None, Some(base.as_str())] {
            assert_eq!(offsets(base, 2 * MI + 512, 3), [vec![2 * MI + 512, 3 * MI, 4 * MI], vec![5 * MI]]);
            assert_eq!(offsets(base, 8 * MI, 0), [[0; 0]]);
        }
        fs::remove_file(berth.file(id, "digests")).unwrap();
    }
    assert!(berth.ranges(Some(&target), &target).unwrap().is_empty());
    let shown = berth.json(&["snapshot", "diff", "base", "target"]);
    assert_eq!(
        (shown.as_array().unwrap().len(), &shown[0]),
        (5, &serde_json::json!({"offset": MI, "length": 64 << 10}))
    );

    let other = berth
        .snapshot("other", &berth.create(&Spec::new("other", "block", MI)).unwrap().volume_id)
        .unwrap()
        .snapshot_id;
    refused(berth.ranges(Some(&other), &target), InvalidArgument, &["different volumes"]);
    refused(berth.ranges(Some(""), &target), InvalidArgument, &["base_snapshot_id"]);
    refused(berth.ranges(None, ""), InvalidArgument, &["snapshot_id"]);
    refused(berth.metadata(None, &target, 0, -1), InvalidArgument, &["max_results"]);
    [-1, 8 * MI + 1]
        .iter()
        .for_each(|start| refused(berth.metadata(None, &target, *start, 0), OutOfRange, &["starting_offset"]));
    refused(berth.ranges(None, &at.id), NotFound, &["no snapshot"]);
    berth.delete_snapshot(&base).unwrap();
    refused(berth.ranges(Some(&base), &target), NotFound, &["no such snapshot"]);
}
