//! Snapshots of a volume with many extents, most of which are shared while the writer runs.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::{
    fcntl::{FallocateFlags, fallocate},
    sys::signal::Signal,
};
use tonic::Code::*;

use crate::support::*;

const PAGE: u64 = 8 << 10;
const KEPT: i64 = 16 * MI;

/// A thin volume with an extent for every other block after its first `KEPT` bytes.
fn fragmented(berth: &Server, kind: &str, extents: u64) -> Mounted {
    let size = (extents * PAGE * 5 / 4).cast_signed() + 2 * KEPT;
    let at = berth.provide(&Spec::new("source", kind, size).with("provisioning", "thin"));
    // A file's own filesystem would put them side by side, unless they have their places first.
    let flags = format!("--name=gaps --rw=write:4k --bs=4k --direct=1 --fallocate=posix --end_fsync=1 --offset={KEPT}");
    let extent = format!("--size={} --io_size={}", extents * PAGE, extents * 4096);
    let file = format!("--filename={}", text(&data_file(&at.target)));
    run("fio", &flags.split(' ').chain(extent.split(' ')).chain([file.as_str()]).collect::<Vec<_>>());
    assert!(extent_count(&berth.file(&at.id, "data.img")) as u64 >= extents);
    at
}

fn restore(berth: &Server, kind: &str, snapshot: &str) -> Mounted {
    berth.provide(&Spec::new(snapshot, kind, 0).with("provisioning", "thin").from(snapshot))
}

/// Overwrites and discards pages in a seeded order, each with its turn's number. With `flush`, the first
/// bytes then name the turn.
fn scribble(file: &File, pages: u64, turns: impl Iterator<Item = u64>, flush: bool) {
    let mut dice = Dice(seed());
    for turn in turns {
        let offset = KEPT.unsigned_abs() + dice.roll(pages) * PAGE;
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match dice.roll(4) {
            0 => fallocate(file, punch, offset.cast_signed(), PAGE.cast_signed()).unwrap(),
            _ => file.write_all_at(&turn.to_le_bytes().repeat(512), offset).unwrap(),
        }
        if flush {
            file.sync_data().and(file.write_all_at(&turn.to_le_bytes(), 0)).and(file.sync_data()).unwrap();
        }
    }
}

/// The snapshot must be the volume after the turn that it names, or after the next.
fn a_snapshot_is_of_one_moment(pool: &str, kind: &str, extents: u64) {
    let berth = Server::on_disk(pool, 2 * GI, "");
    let at = fragmented(&berth, kind, extents);
    let before = fs::read(data_file(&at.target)).unwrap();
    let (file, stop) = (File::options().write(true).open(data_file(&at.target)).unwrap(), AtomicBool::new(false));
    let snapshot = thread::scope(|scope| {
        scope.spawn(|| scribble(&file, extents, (1..).take_while(|_| !stop.load(Ordering::Relaxed)), true));
        let snapshot = berth.snapshot("moment", &at.id);
        stop.store(true, Ordering::Relaxed);
        snapshot.unwrap().snapshot_id
    });
    let found = fs::read(data_file(&restore(&berth, kind, &snapshot).target)).unwrap();
    let last = u64::from_le_bytes(found[..8].try_into().unwrap());
    assert!(last > 0, "the writer never ran beside the snapshot");
    let replayed = [last, last + 1].map(|turns| {
        fs::write(berth.path("replay"), &before).unwrap();
        scribble(&File::options().write(true).open(berth.path("replay")).unwrap(), extents, 1..=turns, false);
        fs::read(berth.path("replay")).unwrap()
    });
    assert!(replayed.iter().any(|replay| replay[8..] == found[8..]), "{pool} {kind}: it is not as after turn {last}");

    let later = berth.snapshot("later", &at.id).unwrap().snapshot_id;
    let [base, target] = [&snapshot, &later].map(|id| fs::read(berth.file(id, "data.img")).unwrap());
    crate::changes::assert_applies(&berth.ranges(Some(&snapshot), &later).unwrap(), &base, &target);
}

#[test]
fn what_is_overwritten_or_discarded_during_the_passes_is_caught_up() {
    for (pool, kind, extents) in [("xfs", "block", 4000), ("xfs", "ext4", 10_000), ("btrfs", "block", 2000)] {
        a_snapshot_is_of_one_moment(pool, kind, extents);
    }
}

#[test]
fn a_cut_that_would_outlast_the_flag_is_refused_beforehand() {
    for kind in ["block", "ext4"] {
        let mut berth = Server::on_disk("xfs", GI, "");
        berth.restart_with(&["--longest-freeze", "1us"]);
        let at = fragmented(&berth, kind, 1000);
        let room = berth.capacity(&[]);
        refused(berth.snapshot("moment", &at.id), FailedPrecondition, &["so many extents", "--longest-freeze"]);
        assert_eq!(berth.on_disk_count(), 1);
        eventually("the room is back", || berth.capacity(&[]) >= room - MI);
        berth.unmount(&at);
        berth.snapshot("moment", &at.id).unwrap();
    }
}

#[test]
fn one_that_outlasts_it_unexpectedly_lets_the_writer_go_on_and_is_given_up() {
    let mut berth = Server::on_disk("xfs", GI, "");
    berth.restart_with(&["--longest-freeze", "3s"]);
    let at = fragmented(&berth, "ext4", 10_000);
    berth.slow_down();
    berth.hurry();
    fs::write(berth.path("STALL_CUT"), "").unwrap();
    thread::scope(|scope| {
        let taking = scope.spawn(|| berth.snapshot("moment", &at.id));
        eventually("the cut has begun", || berth.path("stalled").exists());
        write_data(&at.target, 1).unwrap();
        fs::remove_file(berth.path("STALL_CUT")).unwrap();
        refused(taking.join().unwrap(), FailedPrecondition, &["so many extents", "--longest-freeze"]);
    });
    assert_eq!(berth.on_disk_count(), 1);
    assert_data(&restore(&berth, "ext4", &berth.snapshot("moment", &at.id).unwrap().snapshot_id).target, 1);
}

/// A nameless file of the driver's has blocks.
fn is_sharing(berth: &Server) -> bool {
    berth.scratch_files().any(|path| fs::metadata(path).is_ok_and(|meta| meta.len() > 0))
}

#[test]
fn the_passes_hold_up_no_call_and_a_kill_in_them_leaves_nothing() {
    let mut berth = Server::on_disk("xfs", GI, ",size=800Mi");
    let at = fragmented(&berth, "block", 10_000);
    write_data(&at.target, 1).unwrap();
    berth.slow_down();
    let (client, id) = (Client::clone(&berth), at.id.clone());
    let taking = thread::spawn(move || client.begin_snapshot("moment", &id));
    eventually("the first pass runs", || is_sharing(&berth));
    berth.modify(&at.id, &[("keepDeletedFor", "0")]).unwrap();
    berth.unmount(&at);
    berth.mount(&at);
    assert!(!taking.is_finished());
    berth.signal(Signal::SIGKILL);
    berth.wait();
    assert!(taking.join().unwrap().is_err());
    berth.hurry();
    berth.start();
    assert_eq!(berth.on_disk_count(), 1);
    let snapshot = berth.snapshot("moment", &at.id).unwrap().snapshot_id;
    assert_data(&restore(&berth, "block", &snapshot).target, 1);
}

#[test]
fn a_source_that_grows_or_goes_during_the_passes_gives_no_wrong_snapshot() {
    let mut berth = Server::on_disk("xfs", GI, ",size=800Mi");
    let at = fragmented(&berth, "block", 10_000);
    berth.unmount(&at);
    let during_passes = |berth: &mut Server, name, act: &dyn Fn(&Server)| {
        berth.slow_down();
        let berth = &*berth;
        thread::scope(|scope| {
            let taking = scope.spawn(|| berth.begin_snapshot(name, &at.id));
            eventually("the first pass runs", || is_sharing(berth));
            act(berth);
            berth.hurry();
            taking.join().unwrap()
        })
    };
    refused(during_passes(&mut berth, "grown", &|berth| _ = berth.expand(&at.id, 200 * MI).unwrap()), Aborted, &[]);
    let grown = berth.snapshot("grown", &at.id).unwrap();
    assert_eq!(grown.size_bytes, 200 * MI);
    let files = [&grown.snapshot_id, &at.id].map(|id| berth.file(id, "data.img"));
    assert!(Command::new("cmp").args(files).status().unwrap().success());
    berth.delete_snapshot(&grown.snapshot_id).unwrap();

    refused(during_passes(&mut berth, "late", &|berth| berth.delete(&at.id).unwrap()), NotFound, &[]);
    berth.assert_nothing_is_left(800 * MI);
}
