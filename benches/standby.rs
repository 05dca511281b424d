//! A move's last round beside one pass, and pgbench on a volume that has a round every 30 s, beside one in the same pool that has none.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use measure::*;
use support::*;

const INTERVAL: u32 = 30;
const RUNS: usize = 7;
const AGEING_ROUNDS: usize = 200;

fn main() {
    if is_chosen("move") {
        last_round();
    }
    if is_chosen("first") || is_chosen("ageing") {
        database();
    }
}

/// What a database writes as it shuts down, in a volume that has been copied before.
fn last_round() {
    const SIZE: i64 = 4 * GI;
    let [a, b] = Agent::pair(|sandbox, _| {
        bypass_cache(&sandbox.disk("pool", "xfs", 6 * SIZE));
        "default=dir:pool".into()
    });
    let [one_pass, last] = medians(3, |number| {
        [false, true].map(|is_prepared| {
            let spec = Spec::new(&format!("moved-{number}-{is_prepared}"), "block", SIZE);
            let id = a.create_unpinned(&spec).unwrap();
            let at = a.use_volume(&spec, &id);
            let write = |how: &[&str]| {
                let file = format!("--filename={}", text(&at.target));
                run("fio", &[&["--name=write", &file, "--direct=1", "--end_fsync=1"], how].concat());
            };
            write(&["--rw=write", "--bs=1M"]);
            if is_prepared {
                a.round(&id, &b).unwrap();
            }
            write(&["--rw=randwrite", "--bs=8k", "--io_size=128M", "--ioengine=libaio", "--iodepth=16"]);
            a.unmount(&at);
            let took = timed(|| a.hand_over(&id, 1, &b).unwrap()).0;
            b.delete(&id).unwrap();
            a.inventory().unwrap()[2].iter().for_each(|old| a.purge(&old.id).unwrap());
            took
        })
    });
    println!("\nA move of 4 GiB, median of 3: {one_pass:.0} ms in one pass");
    println!("  A last round of 128 MiB in scattered 8 KiB pages: {last:.0} ms, or {:.3} of that", last / one_pass);
}

fn database() {
    let [a, b] = Agent::pair(|sandbox, index| {
        match index {
            0 => bypass_cache(&sandbox.disk("pool", "xfs", 24 * GI)),
            // Another node would not share the database's disk.
            _ => disk_in_memory(sandbox, "pool", "xfs", 4 * GI),
        }
        "default=dir:pool".into()
    });
    open_to_postgres(&a.sandbox);
    let [(_, plain), (id, followed)] = [("plain", "0"), ("followed", "30s")].map(|(name, every)| {
        let spec = Spec::new(name, "ext4", 2 * GI).with("standbyEvery", every);
        let id = a.create_unpinned(&spec).unwrap();
        let postgres = Postgres::create(&a.use_volume(&spec, &id).target, 20, "max_wal_size=512MB");
        (id, postgres)
    });
    // Its time, its pause in ms, and the MiB sent.
    let round = || {
        let mut took = 0.0;
        let sent = a.sent_during(|| took = timed(|| a.round(&id, &b).unwrap()).0);
        [took / 1000.0, f64::from(a.inventory().unwrap()[1][0].pause_micros.unwrap()) / 1000.0, sent]
    };
    let compare = |name: &str| {
        let (mut longest, mut ratios) = (0.0f64, Vec::new());
        let [with, without, took, sent] = medians(RUNS, |_| {
            let without = plain.transactions_per_second(INTERVAL);
            thread::scope(|scope| {
                // It sends what the last run has written.
                let rounding = scope.spawn(round);
                let (with, [took, pause, sent]) =
                    (followed.transactions_per_second(INTERVAL), rounding.join().unwrap());
                longest = longest.max(pause);
                ratios.push(format!("{:.2}", with / without));
                [with, without, took, sent]
            })
        });
        let (ratio, extents) = (with / without, extent_count(&a.file(&id, "data.img")));
        println!("  {name:20}{with:8.0}{without:12.0}{ratio:8.2}{took:10.1}{sent:11.0}{longest:19.0}{extents:10}");
        println!("    the ratio of each pair: {}", ratios.join(" "));
    };

    round();
    followed.transactions_per_second(INTERVAL);
    println!(
        "\npgbench, median of {RUNS}       tps  no standby   ratio   round s   MiB sent   longest pause ms   extents"
    );
    compare("at first");
    if !is_chosen("ageing") {
        return;
    }
    let is_aged = AtomicBool::new(false);
    let longest = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_aged.load(Relaxed) {
                followed.transactions_per_second(10);
            }
        });
        let ageing = scope.spawn(|| (0..AGEING_ROUNDS).map(|_| round()[1]).fold(0.0, f64::max)).join();
        is_aged.store(true, Relaxed);
        ageing.unwrap()
    });
    followed.transactions_per_second(INTERVAL);
    compare(&format!("after {AGEING_ROUNDS} rounds"));
    println!("  The longest pause of those rounds, which followed each other at once, was {longest:.0} ms.");
    println!("  Peak resident: owner {:.0} MiB, standby {:.0} MiB", a.memory("VmHWM"), b.memory("VmHWM"));
}
