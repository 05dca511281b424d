//! Backups and restores beside restic, on the same image and the same S3 server, both encrypted.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
    sync::Arc,
};

use measure::*;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use support::*;

const SIZE: i64 = 10 * GI;
const RESTORES: usize = 3;
const CHANGED: i64 = SIZE / 100;

fn main() {
    run_parts(&[("restic", &beside_restic), ("memory", &memory)]);
}

fn serve(s3: &S3, disk: i64, options: &str, metrics: &str) -> Server {
    let (sandbox, pool) = (Arc::new(Sandbox::new()), format!("default=dir:pool{options}"));
    bypass_cache(&sandbox.disk("pool", "xfs", disk));
    Server::serve(&sandbox, &["--pool", &pool, "--store", &s3.flag(), "--metrics-listen", metrics])
}

/// Half of each 8 KiB page is noise, so that it compresses to half.
fn pages(length: i64, seed: u64) -> Vec<u8> {
    let mut bytes = noise(length, seed);
    bytes.chunks_mut(8192).for_each(|page| page[4096..].fill(b'.'));
    bytes
}

/// So that each tool starts with none of the file in the page cache.
fn uncache(path: &Path) {
    run("dd", &[&format!("of={}", text(path)), "oflag=nocache", "conv=notrunc,fdatasync", "count=0"]);
}

fn restic(s3: &S3, args: &[&str]) -> serde_json::Value {
    let mut command = Command::new("restic");
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", s3.files.path(""));
    command.envs([
        ("AWS_ACCESS_KEY_ID", KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ("RESTIC_PASSWORD", PASSPHRASE),
    ]);
    let output =
        command.args(["--repo", &format!("s3:http://{}/bucket/restic", s3.address), "--json"]).args(args).output();
    let output = output.expect("`make bench` installs restic");
    assert!(output.status.success(), "{output:?}");
    serde_json::from_str(String::from_utf8_lossy(&output.stdout).lines().last().unwrap()).unwrap()
}

fn beside_restic() {
    let (s3, metrics) = (S3::start(), new_address());
    let berth = serve(&s3, 4 * SIZE, "", &metrics);
    let at = berth.provide(&Spec::new("data", "block", SIZE));
    let (device, image) = (File::options().write(true).open(&at.target).unwrap(), berth.file(&at.id, "data.img"));
    (0..SIZE.unsigned_abs()).step_by(64 << 20).for_each(|at| device.write_all_at(&pages(64 * MI, at), at).unwrap());
    let sent = || {
        let text = http_get(&metrics, "/metrics").unwrap();
        let line = text.lines().find(|line| line.starts_with("berth_store_bytes") && line.contains("sent")).unwrap();
        line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() / MI as f64
    };
    let settle = || {
        [&at.target, &image, &berth.path("pool.disk")].into_iter().for_each(|path| uncache(path));
        run("sync", &["-f", text(&s3.files.path(""))]);
    };
    restic(&s3, &["init"]);

    println!("\n10 GiB on XFS, one run               Berth s  restic s  restic / Berth   Berth MiB sent  restic MiB");
    let mut dice = Dice(1);
    for (name, piece) in [("first backup", 0), ("1% changed in 1 MiB runs", MI), ("1% changed in 8 KiB writes", 8192)] {
        for _ in 0..CHANGED.checked_div(piece).unwrap_or(0) {
            let offset = dice.roll((SIZE - piece).unsigned_abs() / 8192) * 8192;
            device.write_all_at(&pages(piece, dice.roll(1 << 60)), offset).unwrap();
        }
        let ((), before) = (settle(), sent());
        let (ours, _) = timed(|| berth.json(&["snapshot", "create", name, "--volume", "data", "--store", "far"]));
        settle();
        let (theirs, summary) = timed(|| restic(&s3, &["backup", "--force", text(&image)]));
        let (sent, added) = (sent() - before, summary["data_added_packed"].as_f64().unwrap() / MI as f64);
        println!(
            "  {name:32}{:10.1}{:10.1}{:16.2}{sent:17.0}{added:12.0}",
            ours / 1000.0,
            theirs / 1000.0,
            theirs / ours
        );
        if piece == 0 {
            let [ours, theirs] = restores(&s3, &berth, &image, &settle);
            println!("  {:32}{:10.1}{:10.1}{:16.2}", "restore, median", ours / 1000.0, theirs / 1000.0, theirs / ours);
        }
    }
    println!("  The changes are {} MiB. The agent's peak was {:.0} MiB.", CHANGED / MI, berth.memory("VmHWM"));
}

/// In turns, both into the pool's filesystem and until they are durable, with the bucket out of the page cache.
fn restores(s3: &S3, berth: &Server, image: &Path, settle: &dyn Fn()) -> [f64; 2] {
    let afresh = || {
        run("fstrim", &[text(&berth.path("pool"))]);
        settle();
        for object in run("find", &[text(&s3.files.path("data/bucket")), "-type", "f"]).lines() {
            posix_fadvise(File::open(object).unwrap(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        }
    };
    medians(RESTORES, |round| {
        afresh();
        let (ours, copy) = timed(|| berth.json(&["volume", "create", "copy", "--from-snapshot", "first backup"]));
        (round == 0).then(|| run("cmp", &[text(image), text(&berth.file(copy["id"].as_str().unwrap(), "data.img"))]));
        berth.json(&["volume", "delete", "copy"]);
        afresh();
        let target = berth.path("pool/restic");
        let restore =
            || (restic(s3, &["restore", "latest", "--target", text(&target)]), run("sync", &["-f", text(&target)]));
        let (theirs, _) = timed(restore);
        fs::remove_dir_all(target).unwrap();
        eprintln!("    restore {round}: {ours:.0} ms, and restic {theirs:.0} ms");
        [ours, theirs]
    })
}

/// Each GiB has data, so that each has an index.
fn memory() {
    const SPACING: usize = 512 << 20;
    println!("\ntwo backups, a deletion, a check and a restore   data GiB   peak MiB");
    for size in [100 * GI, 1024 * GI] {
        let (s3, metrics) = (S3::start(), new_address());
        let berth = serve(&s3, 32 * GI, ",overcommit=100", &metrics);
        let at = berth.provide(&Spec::new("data", "block", size).with("provisioning", "thin"));
        let device = File::options().write(true).open(&at.target).unwrap();
        for (name, spacing) in [("first", SPACING), ("second", 2 * SPACING)] {
            let offsets = (0..size.unsigned_abs()).step_by(spacing);
            offsets.for_each(|at| device.write_all_at(&pages(MI, at + spacing as u64), at).unwrap());
            device.sync_all().unwrap();
            berth.json(&["snapshot", "create", name, "--volume", "data", "--store", "far"]);
        }
        berth.json(&["snapshot", "delete", "first"]);
        berth.json(&["store", "check", "far"]);
        berth.json(&["volume", "create", "copy", "--from-snapshot", "second", "-p", "provisioning=thin"]);
        let name = format!("a volume of {} GiB", size / GI);
        println!("  {name:46}{:9.1}{:11.0}", size as f64 / SPACING as f64 / 1024.0, berth.memory("VmHWM"));
    }
}
