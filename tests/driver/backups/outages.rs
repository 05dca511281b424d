//! A store that is slow, throttling or down delays backups and nothing else.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tonic::Code::*;

use super::*;

#[test]
fn dropped_delayed_truncated_and_throttled_requests_spoil_nothing() {
    let s3 = S3::start();
    let (proxy, dice, spoiled) = (S3Proxy::before(&s3), Mutex::new(Dice(seed())), Arc::new(AtomicU64::new(0)));
    let count = spoiled.clone();
    proxy.set(move |_| {
        use Fate::*;
        let mut dice = dice.lock();
        let fate = dice.pick([Drop, LoseAnswer, TruncateRequest, TruncateAnswer, SlowDown, Hold]);
        Some(fate).filter(|_| dice.roll(5) == 0).inspect(|_| _ = count.fetch_add(1, Relaxed)).unwrap_or(Pass)
    });
    let berth = serve(Some("xfs"), "", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 32 * MI, 24 * MI);
    let first = berth.back_up_patiently("first", &at.id);
    write_noise(&at.target, 20 * MI, 8 * MI, 2);
    let second = berth.back_up_patiently("second", &at.id);
    eventually("the first is deleted", || berth.delete_snapshot(&first).is_ok());
    assert!(restored(&berth, &second) == fs::read(&at.target).unwrap());
    assert!(spoiled.load(Relaxed) > 15);
}

#[test]
fn a_store_that_hangs_holds_up_no_call_and_the_backup_goes_on_after_a_kill() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let mut berth = serve(Some("xfs"), "", &s3.flag_at(&proxy.address));
    let at = volume_with_noise(&berth, "data", 64 * MI, 64 * MI);
    let (expected, has_progress, count) =
        (fs::read(&at.target).unwrap(), Arc::new(AtomicU64::new(0)), AtomicU64::new(0));
    // Slow until a checkpoint is stored, and then silent.
    proxy.set(move |line| match line.starts_with("PUT") {
        _ if has_progress.load(Relaxed) > 1 && line.contains("/data/") => Fate::Hold,
        true if line.contains(".progress") => (has_progress.fetch_add(1, Relaxed), Fate::Pass).1,
        true if line.contains("/data/") && count.fetch_add(1, Relaxed) == 8 => {
            (std::thread::sleep(std::time::Duration::from_millis(1100)), Fate::Pass).1
        }
        _ => Fate::Pass,
    });
    let backup = berth.begin_backup("nightly", &at.id).unwrap();
    proxy.await_held();
    let done = berth.json(&["snapshot", "get", "nightly"])["copying"]["doneBytes"].as_i64().unwrap();
    assert!(done > 0 && berth.json(&["volume", "get", "data"])["backups"]["running"]["doneBytes"] == done);

    write_noise(&at.target, 60 * MI, MI, 2);
    berth.modify(&at.id, &[("keepDeletedFor", "0")]).and_then(|()| berth.expand(&at.id, 80 * MI)).unwrap();
    berth.delete_snapshot(&berth.snapshot("local", &at.id).unwrap().snapshot_id).unwrap();
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    berth.kill();

    proxy.give(Fate::Drop, &[]);
    berth.start();
    eventually("the outage is reported", || berth.begin_backup("nightly", &at.id).is_err());
    refused(berth.begin_backup("nightly", &at.id), Unavailable, &["not whole yet", "cannot be reached"]);
    proxy.take_sent();
    proxy.heal();
    // Nobody asks for it.
    eventually("the backup is whole", || listed(&berth)[0]["ready"] == true);
    assert_eq!(proxy.take_sent() / MI, 64 - done / MI);
    // The store has it a moment before the node has ended the try.
    assert_eq!(berth.back_up_patiently("nightly", &at.id), backup.snapshot_id);
    assert_eq!(berth.back_up("nightly", &at.id).unwrap().creation_time, backup.creation_time);
    assert!(restored(&berth, &backup.snapshot_id) == expected);
    eventually("its snapshot is gone", || berth.on_disk_count() == 0);
}
