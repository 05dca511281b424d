//! An lvm pool beside the raw disk in DISK, and beside LVM's own commands.
//!
//! Berth claims the disk by its usual rules, so one that is not blank is left alone.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{fs, path::Path, sync::Arc, time::Instant};

use measure::*;
use nix::sys::signal::Signal;
use support::*;

const VOLUMES: usize = 100;
const ROUNDS: usize = 11;

/// Leaves the disk blank again.
struct Claimed(Arc<Sandbox>, String);

impl Drop for Claimed {
    fn drop(&mut self) {
        self.0.drop_kernel_state();
        self.0.lvm(&format!("vgremove -f {}", self.0.group()));
        self.0.lvm(&format!("pvremove {}", self.1));
    }
}

fn data_path(berth: &Server, cgroup: &Cgroup, disk: &Path) {
    let at = berth.provide(&Spec::new("fio", "block", GI));
    let table = run("dmsetup", &["table", &mapper_name(&berth.device(&at.id)).unwrap()]);
    println!("\nthe volume's table: {table}");
    let ["0", sectors, "linear", _, start] = table.split(' ').collect::<Vec<_>>()[..] else {
        panic!("not one linear target")
    };
    // The very sectors that the volume has.
    let [offset, size] = [("offset", start), ("size", sectors)]
        .map(|(flag, count)| format!("--{flag}={}", count.parse::<u64>().unwrap() * 512));
    cgroup.fio(&cgroup.path, &at.target, &["--rw=write", "--bs=1M", "--end_fsync=1"]);
    compare_io(cgroup, &at.target, "disk", disk, &[&offset, &size]);

    // Named as a logical volume of the group, so that it goes with the sandbox.
    let bare = format!("{}-bare", berth.sandbox.group().replace('-', "--"));
    // With any other UUID, Berth takes the disk for one path of a multipath device.
    let uuid = format!("LVM-{bare}");
    run("env", &["DM_DISABLE_UDEV=1", "dmsetup", "create", &bare, "--uuid", &uuid, "--table", &table]);
    compare_io(cgroup, &at.target, "dm", &Path::new("/dev/mapper").join(bare), &[]);
    count_requests(berth, cgroup, &at.target, disk);
}

/// What reaches the disk for each request to the volume.
fn count_requests(berth: &Server, cgroup: &Cgroup, volume: &Path, disk: &Path) {
    let counters = || {
        let all = fs::read_to_string(Path::new("/sys/block").join(disk.file_name().unwrap()).join("stat")).unwrap();
        let all: Vec<u64> = all.split_whitespace().map(|count| count.parse().unwrap()).collect();
        // Completed and merged, and then sectors, of reads and of writes.
        [all[0] + all[1] + all[4] + all[5], all[2] + all[6]]
    };
    println!(
        "\nthe disk's counters            requests sent   requests at the disk   sectors sent   sectors at the disk"
    );
    // It probes the disk now and then.
    berth.signal(Signal::SIGSTOP);
    for (pattern, kibibytes) in [("randread", 4), ("randwrite", 4), ("randread", 128), ("randwrite", 128)] {
        let (before, flags) = (counters(), [format!("--rw={pattern}"), format!("--bs={kibibytes}k")]);
        let job = cgroup.fio(&cgroup.path, volume, &[&flags[0], &flags[1], "--iodepth=8", "--number_ios=2000"]);
        let [requests, sectors] = [0, 1].map(|index| counters()[index] - before[index]);
        let (name, sent) = (format!("{kibibytes}k {pattern}"), rate(&job, "total_ios"));
        println!("  {name:29}{sent:13}{requests:23}{:15}{sectors:22}", rate(&job, "io_bytes") / 512.0);
        assert_eq!([requests, sectors].map(|count| count as f64), [sent, rate(&job, "io_bytes") / 512.0]);
    }
    berth.signal(Signal::SIGCONT);
}

/// The same data from a small volume and from a large one, to a dir pool on another node.
fn transfers(berth: &Server, address: &str, mebibytes: u8) {
    let other = new_address();
    let target = ["node", "--node-id", "b", "--pool", "default=dir:b,overcommit=1000", "--listen", &other];
    let _target = Server::launch(&berth.sandbox, "b", &[&target[..], &["--tls-dir", "tls/node"]].concat());
    let peers = ["controller", "--tls-dir", "tls/controller", "--peer", address, "--peer", &other];
    let controller = Server::launch(&berth.sandbox, "controller", &peers);
    println!("\ntransfer of {mebibytes} MiB, median of 3     from 300 MiB, ms   from 3 GiB, ms   ratio");
    for (provisioning, kind) in LVM_SOURCES {
        let [small, large] = [300 * MI, 3 * GI].map(|size| {
            await_clean(berth);
            let source = berth.provide(&Spec::new("source", kind, size).with("provisioning", provisioning));
            write_much(&source.target, mebibytes, 1).unwrap();
            berth.unmount(&source);
            let spec = Spec::new("copy", kind, 0).with("provisioning", "thin").from(&source.id).on(&["b"], &[]);
            let round = |_| {
                let start = Instant::now();
                let copy = controller.create_patiently(&spec).unwrap();
                let time = milliseconds(start);
                controller.delete(&copy.volume_id).unwrap();
                time
            };
            let time = median((0..3).map(round).collect());
            berth.delete(&source.id).unwrap();
            time
        });
        println!("  {:38}{small:13.0}{large:17.0}{:8.2}", format!("{provisioning} {kind}"), large / small);
    }
}

fn control_path(berth: &Server) {
    let group = berth.sandbox.group();
    let create = |name: String, kind| {
        let start = Instant::now();
        berth.create(&Spec::new(&name, kind, 16 * MI)).unwrap();
        milliseconds(start)
    };
    (1..VOLUMES).for_each(|index| _ = create(format!("filler{index}"), "block"));
    let rounds = (0..ROUNDS).map(|round| {
        let ours = ["block", "ext4"].map(|kind| create(format!("{kind}{round}"), kind));
        let start = Instant::now();
        // Without udev, a default lvcreate fails unless it is told so.
        let udev = if Path::new("/run/udev/control").exists() { "LC_ALL=C" } else { "DM_DISABLE_UDEV=1" };
        run("env", &[udev, "lvcreate", "-y", "-L", "16m", "-n", &format!("plain{round}"), group]);
        run("env", &[udev, "lvs", group]);
        let theirs = milliseconds(start);
        let start = Instant::now();
        run("mkfs.ext4", &["-q", "-E", "nodiscard,assume_storage_prezeroed=1", &format!("/dev/{group}/plain{round}")]);
        let mkfs = milliseconds(start);
        // One foreign commit at a time does not make Berth wipe the free space again.
        berth.modify(&berth.ids()[0], &[("iops", &(1000 + round).to_string())]).unwrap();
        [ours[0], ours[1], ours[1] - mkfs, theirs]
    });
    let rounds: Vec<_> = rounds.collect();
    let [block, ext4, unformatted, theirs] =
        [0, 1, 2, 3].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
    println!("\ncreate from {VOLUMES} volumes on, median of {ROUNDS}   Berth ms   lvcreate + lvs ms   ratio");
    for (kind, ours) in [("block", block), ("ext4, less a plain mkfs", unformatted), ("ext4, with its mkfs", ext4)] {
        println!("  {kind:38}{ours:9.1}{theirs:20.1}{:8.2}", ours / theirs);
    }
}

fn main() {
    let disk = Path::new(&std::env::var("DISK").expect("DISK names a blank disk")).canonicalize().unwrap();
    let sandbox = Arc::new(Sandbox::new());
    let cgroup = Cgroup::new(&sandbox);
    fs::create_dir(sandbox.path("devices")).unwrap();
    std::os::unix::fs::symlink(&disk, sandbox.path("devices/disk")).unwrap();
    let config = format!("pools: [{{name: default, lvm: {}, disks: [{{path: {disk:?}}}]}}]", sandbox.group());
    fs::write(sandbox.path("berth.yaml"), config).unwrap();
    run(BERTH, &["certs", text(&sandbox.path("tls"))]);
    let address = new_address();
    let node = ["node", "--node-id", "a", "--config", "berth.yaml", "--listen", &address, "--tls-dir", "tls/node"];
    let berth = Server::launch(&sandbox, "a", &[&node[..], &["--workload-cgroup", &cgroup.name]].concat());
    let disks = berth.json(&["disk", "list"]);
    let listed =
        disks.as_array().unwrap().iter().find(|listed| listed["path"] == text(&disk)).expect("DISK is a whole disk");
    assert_eq!(listed["reason"], "in the pool");
    let _claimed = Claimed(sandbox.clone(), text(&disk).into());
    // Declared after the guard, so that the server stops before its group is removed.
    let berth = berth;

    let model = listed["model"].as_str().unwrap_or("an unknown model");
    // An emulated CPU encrypts and hashes only a few MiB in a second.
    let (label, mebibytes) = if model.contains("QEMU") { ("EMULATED, for direction only: ", 16) } else { ("", 128) };
    println!("\n{label}lvm pool on {model}, Linux {}", run("uname", &["-r"]));
    let parts: [(_, &dyn Fn()); 3] = [
        ("transfer", &|| transfers(&berth, &address, mebibytes)),
        ("io", &|| data_path(&berth, &cgroup, &disk)),
        ("create", &|| control_path(&berth)),
    ];
    for (_, part) in parts.iter().filter(|(name, _)| is_chosen(name)) {
        await_clean(&berth);
        part();
    }
}
