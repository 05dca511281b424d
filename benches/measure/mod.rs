//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark needs a part of it")]

use std::{path::Path, time::Instant};

use crate::support::{Cgroup, run, text};

const FIO_ROUNDS: usize = 3;

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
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
