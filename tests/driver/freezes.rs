//! A frozen filesystem is always thawed.

use std::{fs, process::Command, thread, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tonic::{Code::FailedPrecondition, Status};

use crate::support::*;

/// On ext4, where a snapshot freezes for long enough to be caught at it.
fn busy_volume(flags: &[&str]) -> (Server, Mounted) {
    let mut berth = Server::on_disk("ext4", GI, "");
    berth.restart_with(flags);
    let at = berth.provide(&Spec::new("data", "ext4", 96 * MI));
    write_much(&at.target, 64, 1).unwrap();
    (berth, at)
}

fn is_frozen(at: &Mounted) -> bool {
    let fsfreeze = |flag| Command::new("fsfreeze").arg(flag).arg(&at.target).output().unwrap().status.success();
    !(fsfreeze("-f") && fsfreeze("-u"))
}

fn child_of(berth: &Server) -> Option<Pid> {
    let mut threads = fs::read_dir(format!("/proc/{}/task", berth.pid())).unwrap().flatten();
    threads
        .find_map(|task| fs::read_to_string(task.path().join("children")).ok()?.trim().parse().ok())
        .map(Pid::from_raw)
}

/// Stops the driver while it has the volume frozen. Returns its helper, and the running call.
fn stop_in_mid_freeze(berth: &Server, at: &Mounted) -> (Pid, thread::JoinHandle<Result<csi::Snapshot, Status>>) {
    for _ in 0..50 {
        let (client, id) = (Client::clone(berth), at.id.clone());
        let taking = thread::spawn(move || client.snapshot("moment", &id));
        while !taking.is_finished() {
            thread::sleep(Duration::from_millis(1));
            let Some(helper) = child_of(berth) else { continue };
            berth.signal(Signal::SIGSTOP);
            let stopped = |task: fs::DirEntry| {
                fs::read_to_string(task.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
            };
            eventually("it has stopped", || {
                fs::read_dir(format!("/proc/{}/task", berth.pid())).unwrap().flatten().all(stopped)
            });
            if is_frozen(at) {
                return (helper, taking);
            }
            berth.signal(Signal::SIGCONT);
        }
        // The probe above counts as a write.
        if let Ok(snapshot) = taking.join().unwrap() {
            berth.delete_snapshot(&snapshot.snapshot_id).unwrap();
        }
    }
    panic!("the driver was never seen with the volume frozen");
}

#[test]
fn a_driver_that_is_killed_and_stays_away_leaves_nothing_frozen() {
    let (mut berth, at) = busy_volume(&["--longest-freeze", "10m"]);
    stop_in_mid_freeze(&berth, &at);
    berth.kill();
    eventually("it is thawed", || !is_frozen(&at));
}

#[test]
fn a_driver_that_is_killed_with_its_helper_thaws_at_its_next_start() {
    let (mut berth, at) = busy_volume(&[]);
    let (helper, _) = stop_in_mid_freeze(&berth, &at);
    kill(helper, Signal::SIGKILL).unwrap();
    berth.kill();
    assert!(is_frozen(&at));
    berth.start();
    assert!(!is_frozen(&at) && berth.snapshots(Default::default()).unwrap().0.is_empty());
    berth.snapshot("moment", &at.id).unwrap();
    assert_eq!(berth.on_disk_count(), 2);
}

#[test]
fn a_driver_that_hangs_is_overruled_and_keeps_no_torn_snapshot() {
    let (berth, at) = busy_volume(&["--longest-freeze", "5s"]);
    let (_, taking) = stop_in_mid_freeze(&berth, &at);
    eventually("it is thawed", || !is_frozen(&at));
    write_much(&at.target, 64, 2).unwrap();
    berth.signal(Signal::SIGCONT);
    match taking.join().unwrap() {
        // It had been stopped just before or just after its reading.
        Ok(snapshot) => {
            let restored = berth.provide(&Spec::new("restored", "ext4", 0).from(&snapshot.snapshot_id));
            let seed = if has_data(&restored.target, 1) { 1 } else { 2 };
            assert_much(&restored.target, 64, seed);
        }
        refusal => refused(refusal, FailedPrecondition, &["--longest-freeze"]),
    }
}

#[test]
fn a_copy_that_would_freeze_for_too_long_is_refused_beforehand() {
    let (berth, at) = busy_volume(&["--longest-freeze", "1us"]);
    refused(berth.snapshot("moment", &at.id), FailedPrecondition, &["reading it takes longer"]);
    berth.unmount(&at);
    berth.snapshot("moment", &at.id).unwrap();
}

#[test]
fn someone_elses_freeze_is_left_to_them() {
    let (mut berth, at) = busy_volume(&[]);
    run("fsfreeze", &["-f", text(&at.target)]);
    berth.snapshot("moment", &at.id).unwrap();
    berth.crash_and_restart();
    run("fsfreeze", &["-u", text(&at.target)]);
}
