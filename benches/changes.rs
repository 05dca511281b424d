//! Listing what has changed between two snapshots, beside reading the volume.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{fs::File, os::unix::fs::FileExt, time::Instant};

use measure::*;
use support::*;

const ROUNDS: usize = 3;
const SIZE: i64 = 10 * GI;
const CHANGED: i64 = 10 * MI;
const PIECE: usize = 8 << 10;

fn main() {
    println!(
        "\n10 MiB changed in 8 KiB pieces, of 10 GiB, median of {ROUNDS}   list ms   read ms   read / list   MiB listed"
    );
    for pool in ["xfs", "btrfs", "ext4"] {
        let berth = Server::on_disk(pool, 3 * SIZE + 4 * GI, "");
        let at = berth.provide(&Spec::new("data", "block", SIZE));
        write_random(&at.target, SIZE);
        let snapshot =
            |name| berth.json(&["snapshot", "create", name, "--volume", "data"])["id"].as_str().unwrap().to_owned();
        let (base, file, mut dice) = (snapshot("base"), File::options().write(true).open(&at.target).unwrap(), Dice(1));
        for _ in 0..CHANGED.unsigned_abs() / PIECE as u64 {
            file.write_all_at(&[1; PIECE], dice.roll(SIZE.unsigned_abs() / PIECE as u64) * PIECE as u64).unwrap();
        }
        let (target, mut listed) = (snapshot("target"), 0);
        let round = |_| {
            let start = Instant::now();
            listed = berth.ranges(Some(&base), &target).unwrap().iter().map(|range| range.end - range.start).sum();
            let (listing, start) = (milliseconds(start), Instant::now());
            let data = format!("if={}", text(&berth.file(&target, "data.img")));
            run("dd", &[&data, "of=/dev/null", "bs=1M", "iflag=direct"]);
            (listing, milliseconds(start))
        };
        let (listing, reading): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let (listing, reading) = (median(listing), median(reading));
        println!("  pool on {pool:46}{listing:10.1}{reading:10.0}{:14.0}{:13}", reading / listing, listed >> 20);
    }
}
