//! A volume under a database that has run for a while: many extents, many snapshots, and busy CPUs.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
};

use measure::*;
use support::*;

const PAGE: i64 = 8 << 10;

fn fio(path: &Path, flags: &str) -> serde_json::Value {
    let all = format!("--name=job --direct=1 --ioengine=libaio --bs={PAGE} --output-format=json {flags}");
    let file = format!("--filename={}", text(path));
    let report = run("fio", &all.split(' ').chain([file.as_str()]).collect::<Vec<_>>());
    serde_json::from_str::<serde_json::Value>(&report).unwrap()["jobs"][0].take()
}

/// An ext4 volume whose file `data` has had every other page overwritten after a snapshot.
fn aged(berth: &Server, data: i64) -> Mounted {
    let at = berth.provide(&Spec::new("db", "ext4", data * 9 / 8 + 64 * MI));
    write_random(&at.target.join("data"), data);
    let snapshot = berth.snapshot("first", &at.id).unwrap().snapshot_id;
    fio(&at.target.join("data"), &format!("--rw=write:{PAGE} --iodepth=32 --io_size={} --end_fsync=1", data / 2));
    berth.delete_snapshot(&snapshot).unwrap();
    at
}

fn pause() {
    println!("\nlongest write in a snapshot on XFS   extents   Berth ms   first release ms   ratio   no snapshot ms");
    for (pages, rounds) in [(33_000, 5), (100_000, 3), (1_000_000, 1)] {
        let mut berth = Server::on_disk("xfs", 3 * pages * PAGE + GI, "");
        berth.args.extend(["--longest-freeze".into(), "10m".into()]);
        let at = aged(&berth, pages * PAGE);
        let log = File::create(at.target.join("log")).unwrap();
        let [ours, theirs, none] = medians(rounds, |_| {
            let [theirs, ours] = [first_release(), BERTH].map(|program| {
                berth.program = program;
                berth.crash_and_restart();
                snapshot_pause(&berth, &at, &log)
            });
            [ours, theirs, longest_write(&log, || ())]
        });
        let (name, extents) = (format!("median of {rounds}"), extent_count(&berth.file(&at.id, "data.img")));
        println!("  {name:33}{extents:>9}{ours:11.1}{theirs:19.1}{:8.3}{none:17.1}", ours / theirs);
    }
}

/// The rates after `share` and after `unshare`, over the rate before.
fn around_sharing(path: &Path, pool: &Path, share: impl FnOnce(), unshare: impl FnOnce()) -> [f64; 2] {
    write_random(path, GI / 2);
    let iops = |seed| {
        settle(pool);
        rate(&fio(path, &format!("--rw=randwrite --iodepth=4 --runtime=1 --randseed={seed}")), "iops")
    };
    let before = iops(1);
    share();
    let shared = iops(2);
    unshare();
    [shared / before, iops(3) / before]
}

fn overwrites() {
    println!("\n8 KiB random writes over those before, median of 3   after a snapshot   once it is deleted");
    for (filesystem, options) in [("xfs", ""), ("xfs", ",shareBlocks=false"), ("btrfs", ""), ("ext4", "")] {
        let berth = Server::on_disk(filesystem, 4 * GI, options);
        bypass_cache(&berth.path("pool"));
        let [shared, after] = medians(3, |_| {
            let at = berth.provide(&Spec::new("db", "block", GI / 2));
            let snapshot = |words: &[&str]| drop(berth.json(&[&["snapshot"], words].concat()));
            let (share, unshare) =
                (|| snapshot(&["create", "moment", "--volume", "db"]), || snapshot(&["delete", "moment"]));
            let ratios = around_sharing(&at.target, &berth.path("pool"), share, unshare);
            berth.unmount(&at);
            berth.delete(&at.id).unwrap();
            ratios
        });
        println!("  {:52}{shared:15.2}{after:21.2}", format!("pool on {filesystem}{options}"));
    }
    let sandbox = Sandbox::new();
    let bare = sandbox.disk("bare", "xfs", 4 * GI);
    let [file, copy] = ["file", "copy"].map(|name| bare.join(name));
    bypass_cache(&bare);
    for hint in ["4k", "128k", "4m"] {
        let [shared, after] = medians(3, |_| {
            run("xfs_io", &["-f", "-c", &format!("cowextsize {hint}"), "-c", "falloc 0 512m", text(&file)]);
            let share = || drop(run("cp", &["--reflink=always", text(&file), text(&copy)]));
            let ratios = around_sharing(&file, &bare, share, || File::create(&copy).map(drop).unwrap());
            fs::remove_file(&file).unwrap();
            ratios
        });
        println!("  {:52}{shared:15.2}{after:21.2}", format!("a bare file on xfs, cowextsize {hint}"));
    }
}

fn start() {
    let [mut shared, mut plain] = [(); 2].map(|()| Server::on_disk("xfs", 48 * GI, ""));
    let at = aged(&shared, 224 * MI);
    shared.unmount(&at);
    for index in 0..100 {
        shared.snapshot(&index.to_string(), &at.id).unwrap();
        plain.create(&Spec::new(&index.to_string(), "block", 320 * MI)).unwrap();
    }
    let [shared, plain] = medians(11, |_| {
        [&mut shared, &mut plain].map(|berth| {
            let (time, _) = timed(|| (berth.crash_and_restart(), berth.ids()));
            // So that its measuring does not slow the other's start.
            berth.signal(nix::sys::signal::Signal::SIGSTOP);
            time
        })
    });
    println!("\nstart, median of 11   100 snapshots of an aged volume ms   100 plain volumes ms   ratio");
    println!("{shared:56.1}{plain:23.1}{:8.2}", shared / plain);
}

/// A PostgreSQL that listens only on a socket in its own directory.
fn pgbench() {
    let sandbox = Arc::new(Sandbox::new());
    open_to_postgres(&sandbox);
    let berth = Server::serve(&sandbox, &["--pool", "default=dir:pool"]);
    println!("\npgbench, median of 5     busy loops   volume tps   plain directory tps   ratio");
    let plain = Postgres::create(&sandbox.path(""), 40, "");
    for kind in ["ext4", "xfs"] {
        let on_volume = Postgres::create(&berth.provide(&Spec::new(kind, kind, 4 * GI)).target, 40, "");
        for loops in [0, 4] {
            let spin = |_| Running(Command::new("yes").stdout(Stdio::null()).spawn().unwrap());
            let _busy: Vec<_> = (0..loops).map(spin).collect();
            let [ours, theirs] = medians(5, |_| [&on_volume, &plain].map(|it| it.transactions_per_second(8)));
            println!("  {kind:21}{loops:12}{ours:13.0}{theirs:22.0}{:8.2}", ours / theirs);
        }
    }
}

fn main() {
    run_parts(&[("pause", &pause), ("overwrites", &overwrites), ("start", &start), ("pgbench", &pgbench)]);
}
