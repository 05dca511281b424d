//! An encrypted volume beside `cryptsetup`'s defaults on the same device, and the memory of many stages. It needs dm-crypt.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{fs, path::Path, sync::Arc};

use measure::*;
use support::*;

const KEY: &str = "benchmark";
const STAGES: usize = 20;

fn serve() -> Server {
    let sandbox = Arc::new(Sandbox::new());
    Server::serve(&sandbox, &["--pool", &sandbox.lvm_pool_flag(",assumeClean=true")])
}

fn data_path() {
    let berth = serve();
    let cgroup = Cgroup::new(&berth.sandbox);
    let ours = berth.provide(&Spec::new("ours", "block", 64 * MI).encrypted(KEY));
    let plain = berth.provide(&Spec::new("theirs", "block", 80 * MI));
    let (device, name) = (berth.device(&plain.id), format!("{}-defaults", berth.sandbox.group()));
    // The key's derivation has no part in the data path.
    let open =
        "export DM_DISABLE_UDEV=1; echo key | cryptsetup -q luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000 $0
        echo key | cryptsetup open $0 $1";
    run("sh", &["-ec", open, text(&device), &name]);
    let theirs = Path::new("/dev/mapper").join(name);
    [&ours.target, &theirs]
        .into_iter()
        .for_each(|it| drop(cgroup.fio(&cgroup.path, it, &["--rw=write", "--bs=1M", "--end_fsync=1"])));
    compare_io(&cgroup, &ours.target, " usual", &theirs, &[]);
}

/// In KiB, with its children's.
fn resident(pid: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let own = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok());
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: Vec<_> =
        threads.map(|it| fs::read_to_string(it.path().join("children")).unwrap_or_default()).collect();
    own.unwrap_or(0) + children.iter().flat_map(|all| all.split_whitespace()).map(resident).sum::<u64>()
}

fn memory() {
    let berth = serve();
    let specs = (0..STAGES).map(|index| Spec::new(&index.to_string(), "block", MI).encrypted(KEY));
    let all: Vec<_> = specs.map(|spec| berth.paths(&berth.create(&spec).unwrap().volume_id, &spec)).collect();
    let (pid, mut peak) = (berth.pid().to_string(), 0);
    std::thread::scope(|scope| {
        let staging =
            scope.spawn(|| race(STAGES, |index| eventually("it is staged", || berth.stage(&all[index]).is_ok())));
        while !staging.is_finished() {
            peak = peak.max(resident(&pid));
            std::thread::sleep(std::time::Duration::from_millis(if is_emulated() { 200 } else { 5 }));
        }
    });
    println!("\n{STAGES} stages at once: at most {} MiB resident, with the agent's children", peak >> 10);
}

fn main() {
    run_parts(&[("io", &data_path), ("memory", &memory)]);
}
