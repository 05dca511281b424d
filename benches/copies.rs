//! The pause that a snapshot causes, the calls beside a copy, and a transfer beside `dd` through TLS and beside bare rustls.

#[path = "../tests/support/mod.rs"]
mod support;

mod bare_tls;
mod measure;

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use measure::*;
use support::*;

const ROUNDS: usize = 5;
/// They are short, and a virtual machine is now and then slow to come by memory.
const ROUNDS_IN_MEMORY: usize = 21;
const DATA: i64 = GI;

fn pause() {
    println!("\nlongest write in ms, median of {ROUNDS}                 with a snapshot   without");
    for (pool, size, data) in [("xfs", 10, 8), ("btrfs", 10, 8), ("ext4", 10, 1)] {
        let berth = Server::on_disk(pool, 24 * GI, "");
        let at = berth.provide(&Spec::new("db", "ext4", size * GI));
        write_random(&at.target.join("data"), data * GI);
        let file = File::create(at.target.join("log")).unwrap();
        let round = |_| (snapshot_pause(&berth, &at, &file), longest_write(&file, || ()));
        let (with, without): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let name = format!("{size} GiB holding {data} GiB, pool on {pool}");
        println!("  {name:48}{:14.1}{:10.1}", median(with), median(without));
    }
}

/// The same bytes from file to file, flushed, with the nodes' certificate.
fn dd_through_tls(sandbox: &Sandbox, source: &std::path::Path, [from, to]: [&str; 2]) -> f64 {
    let tls = "cert=tls/node/tls.crt,key=tls/node/tls.key,cafile=tls/node/ca.crt,commonname=node.berth.csi.local";
    let shell = |script: String| {
        let mut bash = Command::new("bash");
        bash.args(["-o", "pipefail", "-c", &script]).current_dir(sandbox.path("")).stdin(Stdio::null()).spawn().unwrap()
    };
    let mut receiver = shell(format!(
        "socat -b 1048576 -u OPENSSL-LISTEN:17444,bind={to},reuseaddr,{tls} - | dd of=dd.out bs=1M iflag=fullblock oflag=direct conv=fsync status=none"
    ));
    thread::sleep(Duration::from_millis(200));
    let start = Instant::now();
    let mut sender = shell(format!(
        "dd if={} bs=1M count={} iflag=direct status=none | socat -b 1048576 -u - OPENSSL:{to}:17444,bind={from},{tls}",
        text(source),
        DATA / MI
    ));
    assert!(sender.wait().unwrap().success() && receiver.wait().unwrap().success());
    let time = milliseconds(start);
    assert_eq!(fs::metadata(sandbox.path("dd.out")).unwrap().len(), DATA.unsigned_abs());
    fs::remove_file(sandbox.path("dd.out")).unwrap();
    time
}

const HOSTS: [&str; 2] = ["127.77.0.1", "127.77.0.2"];

fn transfer_in_memory() {
    println!(
        "\n1 GiB between pools in memory, median of {ROUNDS_IN_MEMORY}  Berth ms   bare rustls ms   Berth's rate / rustls's"
    );
    for filesystem in ["tmpfs", "xfs"] {
        let sandbox = Arc::new(Sandbox::new());
        if filesystem == "tmpfs" {
            run("mount", &["--mkdir", "-t", "tmpfs", "-o", "size=8G", "tmpfs", text(&sandbox.path("pools"))]);
        } else {
            disk_in_memory(&sandbox, "pools", filesystem, 4 * GI);
        }
        let ((nodes, berth), spec) =
            (cluster(BERTH, &sandbox), |name| Spec::new(name, "block", DATA).with("provisioning", "thin"));
        let at = nodes[0].provide(&spec("source"));
        write_random(&at.target, DATA);
        nodes[0].unmount(&at);
        let (from, to) = (sandbox.path("pools/a/volumes").join(&at.id).join("data.img"), sandbox.path("pools/bare"));
        let round =
            |_| (copy_to_b(&berth, spec("copy"), &at.id), bare_tls::copy(&sandbox.path("tls/node"), &from, &to));
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS_IN_MEMORY).map(round).unzip();
        let (ours, theirs) = (median(ours), median(theirs));
        println!("  {filesystem:44}{ours:8.0}{theirs:17.0}{:26.2}", theirs / ours);
    }
}

fn transfer() {
    let sandbox = Arc::new(Sandbox::new());
    let (nodes, berth) = cluster(BERTH, &sandbox);
    println!("\ntransfer, median of {ROUNDS}                   Berth ms   dd through TLS ms   Berth's rate / dd's");
    for (size, data, provisioning) in
        [(GI, DATA, "thick"), (10 * GI, DATA, "thick"), (100 * GI, DATA, "thin"), (100 * GI, DATA / 8, "thin")]
    {
        let spec = |name| Spec::new(name, "block", size).with("provisioning", provisioning);
        let at = nodes[0].provide(&spec("source"));
        write_random(&at.target, data);
        nodes[0].unmount(&at);
        let file = sandbox.path("pools/a/volumes").join(&at.id).join("data.img");
        let round = |_| {
            (
                copy_to_b(&berth, spec("copy"), &at.id),
                if data == DATA { dd_through_tls(&sandbox, &file, HOSTS) } else { f64::NAN },
            )
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let (name, ours, theirs) =
            (format!("{} MiB in {} GiB, {provisioning}", data / MI, size / GI), median(ours), median(theirs));
        let beside = if theirs.is_nan() { String::new() } else { format!("{theirs:20.0}{:22.2}", theirs / ours) };
        println!("  {name:38}{ours:8.0}{beside}");
        berth.delete(&at.id).unwrap();
    }
    println!(
        "  peak resident: sender {:.1} MiB, receiver {:.1} MiB",
        nodes[0].memory("VmHWM"),
        nodes[1].memory("VmHWM")
    );
}

/// The slowest call for `at` in each of the rounds that end while `copy` runs.
fn slowest_calls(node: &Server, at: &Mounted, copy: impl FnOnce() + Send) -> Vec<f64> {
    let calls: [&dyn Fn(); 6] = [
        &|| node.modify(&at.id, &[("keepDeletedFor", "0")]).unwrap(),
        &|| drop(node.stats(at).unwrap()),
        &|| node.unpublish(at).unwrap(),
        &|| node.unstage(at).unwrap(),
        &|| node.stage(at).unwrap(),
        &|| node.publish(at, false).unwrap(),
    ];
    thread::scope(|scope| {
        let copying = scope.spawn(copy);
        let round = || {
            thread::sleep(Duration::from_millis(200));
            calls.iter().map(|call| timed(call).0).fold(0.0, f64::max)
        };
        std::iter::repeat_with(round).take_while(|_| !copying.is_finished()).collect()
    })
}

fn calls() {
    println!("\nthe source's calls during a copy of 1.5 GiB   rounds   the slowest, ms");
    let show = |name: &str, rounds: Vec<f64>| {
        println!("  {name:43}{:7}{:18.0}", rounds.len(), rounds.iter().copied().fold(0.0, f64::max));
    };
    let source = |node: &Server| {
        let at = node.provide(&Spec::new("db", "block", DATA * 3 / 2));
        write_random(&at.target, DATA * 3 / 2);
        at
    };
    for (pool, options) in [("xfs", ",shareBlocks=false"), ("ext4", "")] {
        let berth = Server::on_disk(pool, 8 * GI, options);
        let at = source(&berth);
        show(&format!("snapshot, {pool}{options}"), slowest_calls(&berth, &at, || drop(berth.snapshot("now", &at.id))));
    }
    let sandbox = Arc::new(Sandbox::new());
    sandbox.disk("pools", "xfs", 8 * GI);
    let (nodes, berth) = cluster(BERTH, &sandbox);
    let at = source(&nodes[0]);
    let transfer = || _ = copy_to_b(&berth, Spec::new("copy", "block", 0), &at.id);
    show("clone to another node, xfs", slowest_calls(&nodes[0], &at, transfer));
}

fn main() {
    run_parts(&[("memory", &transfer_in_memory), ("transfer", &transfer), ("pause", &pause), ("calls", &calls)]);
}
