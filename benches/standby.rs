//! pgbench on a volume that has a round every 30 s, beside one in the same pool that has none.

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
