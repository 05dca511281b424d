//! Drives the real binary over its socket. Shared by the tests and the benchmark.
#![allow(dead_code, unused_imports, reason = "each user needs a part of it")]

mod admin;
mod agents;
mod api_server;
mod client;
mod copies;
mod data;
mod postgres;
mod s3;
mod sandbox;
mod server;

use std::{
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
    thread,
    time::{Duration, Instant},
};

pub use agents::*;
pub use api_server::*;
pub use client::*;
pub use copies::*;
pub use data::*;
pub use postgres::*;
pub use s3::*;
pub use sandbox::*;
pub use server::*;
use tonic::{Code, Status};

#[path = "../../src/proto.rs"]
mod proto;
pub use proto::{berth as own, csi};

pub const MI: i64 = 1 << 20;
pub const GI: i64 = 1 << 30;

/// A loopback address of its own, so that a restarted server finds its port free.
pub fn new_host() -> String {
    static NEXT: AtomicU16 = AtomicU16::new(2);
    let ([.., process], [high, low]) =
        (std::process::id().to_be_bytes(), NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes());
    format!("127.{}.{process}.{low}", high + 1)
}

pub fn new_address() -> String {
    format!("{}:17443", new_host())
}

/// Runs a program that must succeed, and returns its output.
#[track_caller]
pub fn run(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output();
    let output = output.unwrap_or_else(|error| panic!("these tests need {program}; `make test` installs it: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{program} {args:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout.trim().into()
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// What to give dmsetup. From a path it finds the name in /dev/mapper, where another test's stale node may match.
pub fn mapper_name(device: &Path) -> Option<String> {
    let name = Path::new("/sys/block").join(device.file_name()?).join("dm/name");
    Some(std::fs::read_to_string(name).ok()?.trim().into())
}

/// A field of the process's `/proc/PID/io`.
pub fn counted(pid: u32, field: &str) -> u64 {
    let all = std::fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    all.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": ")?.parse().ok()).unwrap()
}

/// The deadline only keeps a failure from hanging; it measures nothing. What it waits for must last, or it may be missed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
        spare_emulated_cpu(start.elapsed() / 10);
    }
}

/// The emulated machine has one slow CPU, which a loop would take from the work that it waits for.
pub fn spare_emulated_cpu(rest: Duration) {
    if is_emulated() {
        thread::sleep(rest.min(Duration::from_millis(300)));
    }
}

pub fn is_emulated() -> bool {
    std::env::var_os("BERTH_EMULATED").is_some()
}

/// Asserts the code, and that the message holds each of `words`.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, words: &[&str]) {
    let status = result.expect_err("the call should have been refused");
    assert_eq!(status.code(), code, "{}", status.message());
    assert_holds(status.message(), words);
}

#[track_caller]
pub fn assert_holds(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in {text:?}"));
}

pub fn has_sample(metrics: &str, parts: &[&str]) -> bool {
    metrics.lines().any(|line| parts.iter().all(|part| line.contains(part)))
}

/// Runs `work(0)` to `work(count - 1)` at once.
pub fn race<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let gate = std::sync::Barrier::new(count);
    let run = |index| {
        gate.wait();
        work(index)
    };
    thread::scope(|scope| {
        let runners: Vec<_> = (0..count).map(|index| scope.spawn(move || run(index))).collect();
        runners.into_iter().map(|runner| runner.join().unwrap()).collect()
    })
}

/// `make soak` asks for the long form of the seeded tests.
pub fn is_soak() -> bool {
    std::env::var_os("BERTH_SOAK").is_some()
}

pub fn seed() -> u64 {
    let seed = std::env::var("BERTH_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("the seed is {seed}");
    seed
}

/// The body of a plain HTTP answer, or `None` if nothing listens.
pub fn http_get(address: &str, path: &str) -> Option<String> {
    use std::io::{Read, Write};
    let (mut stream, mut text) = (std::net::TcpStream::connect(address).ok()?, String::new());
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .and_then(|()| stream.read_to_string(&mut text))
        .ok()?;
    Some(text.split_once("\r\n\r\n")?.1.into())
}

/// Seeded, so that a failure can be repeated.
pub struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self, sides: u64) -> u64 {
        self.0 = xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes());
        self.0 % sides
    }

    pub fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices.into_iter().nth(self.roll(N as u64).try_into().unwrap()).unwrap()
    }
}
