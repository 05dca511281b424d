//! The seeded fault tests, on lvm pools. Emulation is slow, so even the long forms are shorter than on dir pools.

use std::sync::Arc;

use crate::{
    harness::{model, steps},
    support::*,
};

fn serve(options: &str) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    Server::serve(&sandbox, &["--pool", &sandbox.lvm_pool_flag(options)])
}

#[test]
fn random_calls_with_restarts_and_hang_ups_follow_the_model() {
    model::follow(serve(model::POOL_OPTIONS), if is_soak() { 2000 } else { 120 });
}

fn some_steps() -> std::ops::RangeInclusive<u64> {
    if is_soak() { 1..=u64::MAX } else { 3 + seed() % 3..=3 + seed() % 3 }
}

#[test]
fn a_kill_at_any_step() {
    assert!(steps::crash_at(serve(steps::POOL_OPTIONS), some_steps(), |_| {}) > 5);
}

/// The disks are files beside the state, so that shutting that filesystem down drops what no flush has reached.
fn attach_disks(sandbox: &Sandbox) -> String {
    let attach = |name| {
        let (image, link) = (sandbox.path(&format!("node1.state/{name}.device")), sandbox.path("devices").join(name));
        run("truncate", &["-s", "256M", text(&image)]);
        let device = run("losetup", &["--find", "--show", text(&image)]);
        run("ln", &["-sf", &device, text(&link)]);
        device
    };
    std::fs::create_dir_all(sandbox.path("devices")).unwrap();
    ["a", "b"].map(attach).join(" ")
}

fn cut_power(sandbox: &Sandbox) {
    let state = sandbox.path("node1.state");
    run("xfs_io", &["-x", "-c", "shutdown", text(&state)]);
    eventually("all is taken down", || {
        sandbox.detach_disks();
        sandbox.drop_kernel_state();
        sandbox.mounts().is_empty()
    });
    sandbox.mount_disk("node1.state");
    attach_disks(sandbox);
}

#[test]
fn a_power_cut_at_any_step() {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.disk("node1.state", "ext4", GI);
    sandbox.lvm(&format!("vgcreate -s 1m {} {}", sandbox.group(), attach_disks(&sandbox)));
    run("sync", &["-f", text(&sandbox.path("node1.state"))]);
    let berth =
        Server::serve(&sandbox, &["--pool", &format!("default=lvm:{}{}", sandbox.group(), steps::POOL_OPTIONS)]);
    assert!(steps::crash_at(berth, some_steps(), cut_power) > 5);
}
