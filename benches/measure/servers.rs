//! Servers of this build or another, and the calls that are timed on them.

use std::{
    fs,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{milliseconds, timed};
use crate::support::*;

/// The provisioning and the kind of each volume that an lvm pool reads in another way.
pub const LVM_SOURCES: [(&str, &str); 5] =
    [("thin", "block"), ("thick", "ext4"), ("thick", "xfs"), ("thick", "btrfs"), ("thick", "block")];
const IDLE: Duration = Duration::from_secs(60);

pub fn first_release() -> &'static str {
    std::env::var("BERTH_RELEASED").expect("BERTH_RELEASED names the first release's binary").leak()
}

pub fn launch(program: &'static str, sandbox: &Arc<Sandbox>, name: &str, args: &[&str]) -> Server {
    let mut server = Server::prepare(sandbox, name, args);
    server.program = program;
    server.start();
    server
}

/// The nodes `a` and `b` with their pools in `pools`, and their controller.
pub fn cluster(program: &'static str, sandbox: &Arc<Sandbox>) -> ([Server; 2], Server) {
    cluster_with(program, sandbox, ["a", "b"].map(|id| format!("default=dir:pools/{id},overcommit=100")))
}

pub fn cluster_with(program: &'static str, sandbox: &Arc<Sandbox>, pools: [String; 2]) -> ([Server; 2], Server) {
    run(program, &["certs", text(&sandbox.path("tls"))]);
    let addresses = [new_address(), new_address()];
    let nodes = [("a", &addresses[0], &pools[0]), ("b", &addresses[1], &pools[1])].map(|(id, address, pool)| {
        launch(
            program,
            sandbox,
            id,
            &["node", "--node-id", id, "--pool", pool, "--listen", address, "--tls-dir", "tls/node"],
        )
    });
    let flags = ["controller", "--tls-dir", "tls/controller", "--peer", &addresses.join(",")];
    (nodes, launch(program, sandbox, "controller", &flags))
}

pub fn await_clean(berth: &Server) {
    while berth.json(&["pool", "list"])[0]["uncleanBytes"] != 0 {
        thread::sleep(Duration::from_secs(1));
    }
}

/// Half of them are thin.
pub fn add_volumes(berth: &Client, count: usize) {
    for index in 0..count {
        berth
            .create(&Spec::new(&index.to_string(), "block", MI).with("provisioning", ["thick", "thin"][index % 2]))
            .unwrap();
    }
}

/// Lets background work end, so that neither side of a comparison pays for the other's.
pub fn rested<T>(figures: T) -> T {
    thread::sleep(Duration::from_millis(60));
    figures
}

pub fn touch(target: &Path) {
    let file = if target.is_dir() { target.join("first") } else { target.into() };
    fs::File::options().write(true).create(true).truncate(false).open(file).unwrap();
}

/// Milliseconds from the start to: created, writable, deleted.
pub fn life(berth: &Client, spec: &Spec, paths: &Mounted) -> [f64; 3] {
    let start = Instant::now();
    let at = Mounted { id: berth.create(spec).unwrap().volume_id, ..paths.clone() };
    let created = milliseconds(start);
    berth.mount(&at);
    touch(&at.target);
    let writable = milliseconds(start);
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    [created, writable, milliseconds(start)]
}

pub fn create_once(berth: &Client) -> f64 {
    let (time, volume) = timed(|| berth.create(&Spec::new("probe", "block", MI)).unwrap());
    berth.delete(&volume.volume_id).unwrap();
    time
}

/// In percent of one core.
pub fn idle_load(berth: &Server) -> f64 {
    // The ticks in /proc are too coarse, since an idle agent takes only a few in a minute.
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(berth.pid().try_into().unwrap())).unwrap();
    let used = || Duration::from(clock.now().unwrap());
    let before = used();
    thread::sleep(IDLE);
    100.0 * (used() - before).div_duration_f64(IDLE)
}

/// Returns the time in ms.
pub fn copy_to_b(berth: &Server, spec: Spec, source: &str) -> f64 {
    let start = Instant::now();
    let copy = berth.create_patiently(&spec.from(source).on(&["b"], &[])).unwrap();
    let time = milliseconds(start);
    berth.delete(&copy.volume_id).unwrap();
    time
}
