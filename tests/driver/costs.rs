//! What a snapshot, a start and a scrape cost, as far as that can be counted, and how Berth tells it.

use std::{fs, process::Stdio};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::support::*;

#[test]
fn a_pause_is_in_the_log_the_snapshot_and_a_histogram() {
    for mut berth in [Server::with_pool(""), Server::on_disk("xfs", GI, "")] {
        let address = new_address();
        berth.restart_with(&["--metrics-listen", &address]);
        let at = berth.provide(&Spec::new("data", "ext4", 32 * MI));
        write_data(&at.target, 1).unwrap();
        berth.snapshot("busy", &at.id).unwrap();
        berth.unmount(&at);
        berth.snapshot("idle", &at.id).unwrap();
        let pause = |berth: &Server, name| berth.json(&["snapshot", "get", name])["pauseMicros"].as_u64().unwrap();
        let busy = pause(&berth, "busy");
        assert!(busy > 0 && pause(&berth, "idle") == 0);
        assert_holds(berth.log(), &[&format!("pause_micros={busy}")]);
        assert_holds(String::from_utf8_lossy(&berth.berth(&["snapshot", "get", "busy"]).stdout), &["pause", " ms"]);
        assert_holds(http_get(&address, "/metrics").unwrap(), &["berth_snapshot_pause_seconds_count 1\n"]);
        berth.crash_and_restart();
        assert_eq!(pause(&berth, "busy"), busy);
    }
}

#[test]
fn a_copy_with_no_view_reads_no_free_blocks() {
    for (kind, size) in [("ext4", 128 * MI), ("xfs", 300 * MI)] {
        let berth = Server::on_disk("ext4", 2 * GI, "");
        let at = berth.provide(&Spec::new("data", kind, size));
        let former = at.target.join("former");
        fs::create_dir(&former).unwrap();
        write_much(&former, 96, 1).unwrap();
        write_much(&at.target, 2, 2).unwrap();
        fs::remove_dir_all(former).unwrap();
        // XFS frees in the background, and a freeze waits for that.
        ["-f", "-u"].iter().for_each(|flag| drop(run("fsfreeze", &[flag, text(&at.target)])));
        let before = berth.counted("rchar");
        let snapshot = berth.snapshot("moment", &at.id).unwrap().snapshot_id;
        // XFS's log is 64 MiB, and is read in both passes.
        let most = if kind == "xfs" { 2 * 64 + 48 } else { 48 };
        let read = (berth.counted("rchar") - before) >> 20;
        assert!(read < most, "{kind}: {read} MiB were read");
        let restored = berth.provide(&Spec::new("restored", kind, 0).with("provisioning", "thin").from(&snapshot));
        assert_much(&restored.target, 2, 2);
        berth.unmount(&restored);
        let (program, flags) = if kind == "xfs" { ("xfs_repair", "-fn") } else { ("e2fsck", "-fn") };
        run(program, &[flags, text(&berth.file(&restored.id, "data.img"))]);
    }
}

#[test]
fn a_scrape_reads_in_proportion_to_the_volumes() {
    let (mut berth, address) = (Server::with_pool(""), new_address());
    berth.restart_with(&["--metrics-listen", &address]);
    let [few, many] = [0..8, 8..64].map(|range| {
        range.for_each(|index| _ = berth.provide(&Spec::new(&index.to_string(), "block", MI)));
        let before = berth.counted("syscr");
        assert!(has_sample(&http_get(&address, "/metrics").unwrap(), &["berth_volume_"]));
        berth.counted("syscr") - before
    });
    assert!(few > 0 && many < 12 * few, "{few} reads for 8 volumes, and {many} for 64");
}

#[test]
fn the_bench_prints_ratios_and_leaves_the_pool_as_it_was() {
    let berth = Server::with_pool(",size=1Gi");
    let other = berth.provide(&Spec::new("other", "block", 4 * MI));
    write_data(&other.target, 1).unwrap();
    let figures = berth.json(&["bench", "--pool", "default", "--size", "16Mi", "--duration", "1s"]);
    assert_eq!(figures["baseline"], if berth.is_on_lvm() { "disk" } else { "file" });
    let loads = figures["loads"].as_array().unwrap();
    for load in loads.iter().chain(figures["aroundSnapshot"].as_array().unwrap()) {
        // A raw disk is never written to.
        let has_baseline = !berth.is_on_lvm()
            || !load["name"].as_str().unwrap().starts_with("4k")
            || !load["name"].as_str().unwrap().contains("write");
        assert!(load["iops"].as_f64().unwrap() > 0.0 && load["ratio"].is_f64() == has_baseline, "{load}");
    }
    assert!(
        loads.len() == 5 && figures["aroundSnapshot"][1].is_object() && figures["pauseMicros"].is_u64(),
        "{figures}"
    );
    assert_data(&other.target, 1);
    berth.unmount(&other);
    berth.delete(&other.id).unwrap();
    berth.assert_nothing_is_left(GI);
}

#[test]
fn a_bench_that_is_refused_or_interrupted_leaves_nothing() {
    let berth = Server::with_pool(",size=64Mi");
    for (flags, cause) in
        [(["--pool", "nvme"], "nvme"), (["--size", "1Gi"], "no room"), (["--duration", "2h"], "1s to 1h")]
    {
        let output = berth.berth(&[&["bench"], &flags[..]].concat());
        assert!(!output.status.success());
        assert_holds(String::from_utf8_lossy(&output.stderr), &[cause]);
    }
    // As soon as it has its volume, and then well into a load, which would go on for a minute.
    for (signal, reads) in [(Signal::SIGINT, 0), (Signal::SIGINT, 500), (Signal::SIGTERM, 500), (Signal::SIGHUP, 500)] {
        let args = ["bench", "--size", "16Mi", "--duration", "1h"];
        let running = berth.command().args(args).stderr(Stdio::piped()).spawn().unwrap();
        eventually("the scratch volume is in use", || {
            !berth.sandbox.mounts().is_empty() && counted(running.id(), "syscr") >= reads
        });
        kill(Pid::from_raw(running.id().cast_signed()), signal).unwrap();
        assert_holds(String::from_utf8_lossy(&running.wait_with_output().unwrap().stderr), &["interrupted"]);
        berth.assert_nothing_is_left(64 * MI);
    }
}
