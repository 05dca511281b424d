//! Berth beside another driver and the command-line tools, and a volume beside its bare file, in one interleaved run.
//!
//! It works in the temporary directory, so set TMPDIR to measure another disk.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::Instant,
};

use measure::*;
use support::*;

const ROUNDS: usize = 41;

/// The steps of `life` with the quickest flags, though with no record and no guard against discards.
fn life_with_tools(sandbox: &Sandbox, kind: &str) -> [f64; 3] {
    let paths = ["data.img", "tools.staging", "tools.target"].map(|name| sandbox.path(name));
    let [file, staging, target] = paths.each_ref().map(|path| text(path));
    fs::create_dir_all(staging).unwrap();
    let start = Instant::now();
    run("fallocate", &["-l", "1G", file]);
    match kind {
        "ext4" => drop(run("mkfs.ext4", &["-q", "-b", "4096", "-E", "nodiscard,assume_storage_prezeroed=1", file])),
        "xfs" => drop(run("mkfs.xfs", &["-q", "-K", "-s", "size=4096", file])),
        _ => {}
    }
    let created = milliseconds(start);
    let device = run("losetup", &["--find", "--show", "--direct-io=on", "--sector-size=4096", file]);
    if kind == "block" {
        fs::write(target, "").unwrap();
        run("mount", &["--bind", &device, target]);
    } else {
        fs::create_dir(target).unwrap();
        run("mount", &["-t", kind, &device, staging]);
        run("mount", &["--bind", staging, target]);
    }
    touch(Path::new(target));
    let writable = milliseconds(start);
    run("umount", &[target, staging][..if kind == "block" { 1 } else { 2 }]);
    run("losetup", &["-d", &device]);
    fs::remove_dir(target).or_else(|_| fs::remove_file(target)).and(fs::remove_file(file)).unwrap();
    [created, writable, milliseconds(start)]
}

fn compare(name: &str, ours: impl Fn() -> [f64; 3], theirs: impl Fn() -> [f64; 3]) {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [rested(ours()), rested(theirs())]).collect();
    for (step, what) in ["create", "create to writable", "whole life cycle"].into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side][step]).collect()));
        println!("  {name:6}{what:30}{ours:9.2}{theirs:11.2}{:8.2}", ours / theirs);
    }
}

fn beside_the_tools(berth: &Server) {
    println!("\n1 GiB thick volume, median of {ROUNDS}       Berth ms   tools ms   ratio");
    for kind in ["ext4", "xfs", "block"] {
        let spec = Spec::new("bench", kind, GI);
        compare(kind, || life(berth, &spec, &berth.paths("bench", &spec)), || life_with_tools(&berth.sandbox, kind));
    }
}

/// The driver that serves PEER_SOCKET, or else csi-driver-host-path if it is on PATH.
fn beside_a_peer(berth: &Server) {
    let mut started = None;
    let socket = std::env::var_os("PEER_SOCKET").map_or_else(|| berth.path("peer.sock"), Into::into);
    if !socket.exists() {
        let flags = [
            format!("--endpoint=unix://{}", text(&socket)),
            format!("--statedir={}", text(&berth.path("peer"))),
            "--nodeid=peer".into(),
        ];
        let Ok(child) = Command::new("hostpathplugin").args(flags).stderr(Stdio::null()).spawn() else {
            return println!(
                "\nNO PEER: set PEER_SOCKET, or put hostpathplugin on PATH. The tools are the only baseline."
            );
        };
        started = Some(Running(child));
        eventually("the peer listens", || socket.exists());
    }
    let peer = Client::new(&socket);
    let info =
        call(csi::identity_client::IdentityClient::new(peer.0.clone()).get_plugin_info(csi::GetPluginInfoRequest {}))
            .unwrap();
    println!(
        "\n{} {}\n4 MiB volume, median of {ROUNDS}             Berth ms    peer ms   ratio",
        info.name, info.vendor_version
    );
    let spec = Spec::new("bench", "block", 4 * MI);
    let paths = berth.paths("bench", &spec);
    compare("block", || life(berth, &spec, &paths), || life(&peer, &spec, &paths));
    drop(started);
}

fn data_path(berth: &Server, cgroup: &Cgroup) {
    let at = berth.provide(&Spec::new("fio", "block", GI));
    let file = berth.file(&at.id, "data.img");
    let direct = run("losetup", &["-n", "-O", "DIO", text(&berth.device(&at.id))]) == "1";
    println!("\ndirect I/O on the loop device: {}", if direct { "on" } else { "OFF" });
    cgroup.fio(&cgroup.path, &at.target, &["--rw=write", "--bs=1M", "--end_fsync=1"]);
    compare_io(cgroup, &at.target, "file", &file, &[]);
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
}

/// What writing zeros over a new volume in the background would cost and gain.
fn first_writes(berth: &Server, cgroup: &Cgroup) {
    let round = |_| {
        let at = berth.provide(&Spec::new("new", "block", 5 * GI));
        let file = berth.file(&at.id, "data.img");
        let iops = |offset| {
            let flags = ["--rw=randwrite", "--bs=4k", "--size=1G", "--runtime=1", offset];
            rate(&cgroup.fio(&cgroup.path, &at.target, &flags), "iops")
        };
        let zeroing = ["--rw=write", "--bs=1M", "--zero_buffers", "--end_fsync=1", "--offset=2G", "--size=3G"];
        let unwritten = iops("--offset=0");
        let meanwhile = thread::scope(|scope| {
            scope.spawn(|| cgroup.fio(&cgroup.path, &file, &zeroing));
            iops("--offset=1G")
        });
        let initialised = iops("--offset=2G");
        berth.unmount(&at);
        berth.delete(&at.id).unwrap();
        [unwritten, meanwhile, initialised]
    };
    let rounds: Vec<_> = (0..3).map(round).collect();
    let medians = [0, 1, 2].map(|state| median(rounds.iter().map(|round| round[state]).collect()));
    println!("\n4k random writes, median of 3               IOPS   ratio");
    for (state, iops) in ["unwritten", "while the rest is initialised", "initialised"].into_iter().zip(medians) {
        println!("  {state:34}{iops:12.0}{:8.2}", iops / medians[2]);
    }
}

fn limits(berth: &Server, cgroup: &Cgroup) {
    println!("\nlimits, cgroup v{}, in a cgroup made later    limit   measured   ratio", if cgroup.v1 { 1 } else { 2 });
    let at = berth.provide(&Spec::new("limited", "ext4", 256 * MI));
    let file = at.target.join("file");
    cgroup.fio(&cgroup.path, &file, &["--rw=write", "--bs=1M", "--size=128M"]);
    for (key, limit, measure, flags) in [
        ("readIops", 1000, "iops", ["--rw=randread", "--bs=4k"]),
        ("writeIops", 500, "iops", ["--rw=randwrite", "--bs=4k"]),
        ("readThroughput", 20 << 20, "bw_bytes", ["--rw=read", "--bs=128k"]),
        ("writeThroughput", 10 << 20, "bw_bytes", ["--rw=write", "--bs=128k"]),
    ] {
        berth.modify(&at.id, &[("iops", "unlimited"), ("throughput", "unlimited"), (key, &limit.to_string())]).unwrap();
        let pod = cgroup.path.join(key);
        fs::create_dir(&pod).unwrap();
        let job = cgroup.fio(&pod, &file, &[&flags[..], &["--iodepth=8", "--time_based", "--runtime=4"]].concat());
        let measured = rate(&job, measure);
        println!("  {key:36}{limit:12}{measured:11.0}{:8.2}", measured / f64::from(limit));
    }
}

fn main() {
    let sandbox = Arc::new(Sandbox::new());
    let cgroup = Cgroup::new(&sandbox);
    let berth = Server::serve(&sandbox, &["--pool", "default=dir:pool", "--workload-cgroup", &cgroup.name]);
    let filesystem = run("findmnt", &["-n", "-o", "FSTYPE", "-T", text(&sandbox.path("pool"))]);
    println!("Linux {}, {} cores, pool on {filesystem}", run("uname", &["-r"]), run("nproc", &[]));
    let parts: [(_, &dyn Fn()); 5] = [
        ("peer", &|| beside_a_peer(&berth)),
        ("tools", &|| beside_the_tools(&berth)),
        ("io", &|| data_path(&berth, &cgroup)),
        ("zeros", &|| first_writes(&berth, &cgroup)),
        ("limits", &|| limits(&berth, &cgroup)),
    ];
    run_parts(&parts);
    println!("\npeak resident memory of the driver: {:.1} MiB", berth.memory("VmHWM"));
}
