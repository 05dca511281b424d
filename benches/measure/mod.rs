//! What the benchmarks share.
#![allow(dead_code, unused_imports, reason = "each benchmark needs a part of it")]

mod servers;
mod simulated_agents;
mod webhook;

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

pub use servers::*;
pub use simulated_agents::*;
pub use webhook::*;

use crate::support::{Cgroup, Mounted, Sandbox, Server, run, text};

const FIO_ROUNDS: usize = 3;

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let outcome = work();
    (milliseconds(start), outcome)
}

/// The median of each of the figures that a round gives.
pub fn medians<const N: usize>(rounds: usize, round: impl FnMut(usize) -> [f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure]).collect()))
}

/// Whether the arguments, if there are any, name this part.
pub fn is_chosen(part: &str) -> bool {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    chosen.is_empty() || chosen.iter().any(|word| word == part)
}

pub fn run_parts(parts: &[(&str, &dyn Fn())]) {
    parts.iter().filter(|(name, _)| is_chosen(name)).for_each(|(_, part)| part());
}

/// The longest that one flushed 4k write takes during `work`, with a write every 2 ms.
pub fn longest_write(file: &File, work: impl FnOnce()) -> f64 {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut longest = 0.0f64;
            while !stop.load(Ordering::Relaxed) {
                let start = Instant::now();
                file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data()).unwrap();
                longest = longest.max(milliseconds(start));
                thread::sleep(Duration::from_millis(2));
            }
            longest
        });
        thread::sleep(Duration::from_millis(100));
        work();
        stop.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    })
}

/// With the page cache under it, a pool would have only the costs of the CPU.
pub fn bypass_cache(pool: &Path) {
    run("losetup", &["--direct-io=on", &run("findmnt", &["-no", "SOURCE", text(pool)])]);
}

/// As `Sandbox::disk`, on memory of its own.
pub fn disk_in_memory(sandbox: &Sandbox, name: &str, filesystem: &str, size: i64) {
    let memory = sandbox.path("memory");
    run("mount", &["--mkdir", "-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs", text(&memory)]);
    std::os::unix::fs::symlink(memory.join("disk"), sandbox.path(&format!("{name}.disk"))).unwrap();
    sandbox.disk(name, filesystem, size);
    // A disk takes no CPU time to come by its blocks.
    run("fallocate", &["-l", &size.to_string(), text(&memory.join("disk"))]);
}

/// A freeze waits for the filesystem's work in the background.
pub fn settle(mount: &Path) {
    ["-f", "-u"].iter().for_each(|flag| drop(run("fsfreeze", &[flag, text(mount)])));
}

/// The longest write to `file` until a snapshot is whole. The snapshot is deleted afterwards.
pub fn snapshot_pause(berth: &Server, at: &Mounted, file: &File) -> f64 {
    let take = || berth.json(&["snapshot", "create", "moment", "--volume", &at.id])["id"].take();
    let mut id = serde_json::Value::Null;
    let longest = longest_write(file, || id = take());
    berth.delete_snapshot(id.as_str().unwrap()).unwrap();
    berth.sandbox.mounts().iter().filter(|mount| **mount == berth.path("pool")).for_each(|pool| settle(pool));
    longest
}

pub fn write_random(path: &Path, bytes: i64) {
    let (file, size) = (format!("--filename={}", text(path)), format!("--size={bytes}"));
    run(
        "fio",
        &["--name=fill", "--rw=write", "--bs=1M", "--direct=1", "--refill_buffers", "--end_fsync=1", &file, &size],
    );
}

pub fn rate(job: &serde_json::Value, measure: &str) -> f64 {
    ["read", "write"].iter().map(|direction| job[direction][measure].as_f64().unwrap()).sum()
}

/// Runs each workload on the volume and on what lies under it, in turns.
pub fn compare_io(cgroup: &Cgroup, volume: &Path, name: &str, bare: &Path, bare_flags: &[&str]) {
    println!("\nfio, median of {FIO_ROUNDS}                  volume IOPS{name:>6} IOPS   ratio");
    for (name, flags) in [
        ("4k random read, depth 1", "--rw=randread --bs=4k"),
        ("4k random read, depth 32", "--rw=randread --bs=4k --iodepth=32"),
        ("4k random write, depth 1", "--rw=randwrite --bs=4k"),
        ("4k random write, depth 32", "--rw=randwrite --bs=4k --iodepth=32"),
        ("1M sequential read", "--rw=read --bs=1M --iodepth=4"),
        ("1M sequential write", "--rw=write --bs=1M --iodepth=4"),
        ("4k write + fsync", "--rw=randwrite --bs=4k --fsync=1"),
    ] {
        let flags: Vec<_> = flags.split(' ').chain(["--time_based", "--runtime=2"]).collect();
        let iops = |path: &Path, more: &[&str]| rate(&cgroup.fio(&cgroup.path, path, &[&flags, more].concat()), "iops");
        let (volume, bare): (Vec<_>, Vec<_>) =
            (0..FIO_ROUNDS).map(|_| (iops(volume, &[]), iops(bare, bare_flags))).unzip();
        let (volume, bare) = (median(volume), median(bare));
        println!("  {name:34}{volume:11.0}{bare:11.0}{:8.2}", volume / bare);
    }
}
