//! Copies of a volume that something may still write to.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, SystemTime},
};

use tonic::Code::*;

use crate::support::*;

#[test]
fn a_published_block_volume_is_copied_with_no_reflinks_while_nothing_writes() {
    let berth = Server::on_disk("ext4", GI, "");
    let source = berth.provide(&Spec::new("source", "block", 64 * MI));
    while_counting(&source.target, || {
        refused(berth.snapshot("torn", &source.id), FailedPrecondition, &["written to", "no reflinks"]);
        let clone = Spec::new("torn", "block", 0).from(&source.id);
        refused(berth.create_patiently(&clone), FailedPrecondition, &["written to", "no reflinks"]);
    });
    assert_eq!(berth.on_disk_count(), 1);

    write_data(&source.target, 1).unwrap();
    let _open = File::options().write(true).open(&source.target).unwrap();
    let snapshot = berth.snapshot("quiet", &source.id).unwrap().snapshot_id;
    for (name, origin) in [("clone", &source.id), ("restored", &snapshot)] {
        assert_data(&berth.provide(&Spec::new(name, "block", 0).from(origin)).target, 1);
    }
}

#[test]
fn a_device_that_counts_no_writes_does_not_pass_for_quiet() {
    let berth = Server::on_disk("ext4", GI, "");
    let source = berth.provide(&Spec::new("source", "block", 64 * MI));
    let name = berth.device(&source.id).file_name().unwrap().to_owned();
    std::fs::write(std::path::Path::new("/sys/block").join(name).join("queue/iostats"), "0").unwrap();
    while_counting(&source.target, || refused(berth.snapshot("torn", &source.id), FailedPrecondition, &["written to"]));
}

fn nanos(time: SystemTime) -> u128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos()
}

/// The writer commits the time, again and again.
fn a_snapshot_holds_nothing_later_than_its_time(berth: &mut Server, kind: &str, provisioning: &str) {
    let name = format!("{kind} {provisioning}");
    let source = berth.provide(&Spec::new(&name, kind, 48 * MI).with("provisioning", provisioning));
    write_much(&source.target, 24, 1).unwrap();
    let (file, stop) = (File::options().write(true).open(data_file(&source.target)).unwrap(), AtomicBool::new(false));
    let commit =
        || file.write_all_at(&nanos(SystemTime::now()).to_le_bytes(), 0).and_then(|()| file.sync_data()).unwrap();
    let before = nanos(SystemTime::now());
    commit();
    let snapshot = thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                commit();
                thread::sleep(Duration::from_micros(200));
            }
        });
        let snapshot = berth.snapshot(&name, &source.id);
        stop.store(true, Ordering::Relaxed);
        snapshot.unwrap()
    });
    let (time, after) = (nanos(snapshot.creation_time.unwrap().try_into().unwrap()), nanos(SystemTime::now()));
    berth.crash_and_restart();
    assert_eq!(berth.snapshot(&name, &source.id).unwrap(), snapshot);

    let restore = Spec::new(&format!("{name} restored"), kind, 0).with("provisioning", provisioning);
    let (restored, mut last) = (berth.provide(&restore.from(&snapshot.snapshot_id)), [0; 16]);
    File::open(data_file(&restored.target)).unwrap().read_exact_at(&mut last, 0).unwrap();
    let times = [before, u128::from_le_bytes(last), time, after];
    assert!(times.is_sorted(), "{name}: the start, the last commit, the snapshot's time and the end are {times:?}");
}

#[test]
fn a_snapshots_time_is_that_of_its_content() {
    let mut berth = Server::with_pool("");
    ["thick", "thin"].iter().for_each(|how| a_snapshot_holds_nothing_later_than_its_time(&mut berth, "ext4", how));
}

#[test]
fn so_it_is_with_and_without_reflinks() {
    for (filesystem, options, kinds) in [
        ("ext4", "", &["ext4"][..]),
        ("xfs", "", &["ext4", "block"]),
        ("xfs", ",shareBlocks=false", &["ext4", "block"]),
    ] {
        let mut berth = Server::on_disk(filesystem, GI, options);
        kinds.iter().for_each(|kind| a_snapshot_holds_nothing_later_than_its_time(&mut berth, kind, "thick"));
    }
}
