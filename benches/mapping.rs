//! What the linear mapping of a `dir` pool on ext4 costs and gains. It needs device-mapper.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{fs::File, path::Path, sync::Arc};

use measure::*;
use support::*;

fn serve(has_mapping: bool) -> Server {
    let mut berth = Server::prepare(&Arc::new(Sandbox::new()), "node1", &["serve", "--pool", "default=dir:pool"]);
    berth.linear_mapping = has_mapping;
    berth.start();
    berth
}

fn pause() {
    println!("\nlongest write in a snapshot, median of 3   32 MiB, ms   320 MiB, ms   ratio");
    for (name, has_mapping) in [("with the mapping", true), ("without", false)] {
        let berth = serve(has_mapping);
        let [small, large] = [32 * MI, 320 * MI].map(|data| {
            let at = berth.provide(&Spec::new(&data.to_string(), "ext4", 400 * MI));
            assert_eq!(mapper_name(&berth.device(&at.id)).is_some(), has_mapping, "it needs device-mapper, and ext4");
            write_random(&at.target.join("data"), data);
            let log = File::create(at.target.join("log")).unwrap();
            medians(3, |_| [snapshot_pause(&berth, &at, &log)])[0]
        });
        println!("  {name:39}{small:12.0}{large:14.0}{:8.2}", large / small);
    }
}

fn data_path() {
    let berth = serve(true);
    let (cgroup, at) = (Cgroup::new(&berth.sandbox), berth.provide(&Spec::new("fio", "block", 256 * MI)));
    let below = Path::new("/sys/block").join(berth.device(&at.id).file_name().unwrap()).join("slaves");
    let below = Path::new("/dev").join(below.read_dir().unwrap().next().unwrap().unwrap().file_name());
    cgroup.fio(&cgroup.path, &at.target, &["--rw=write", "--bs=1M", "--end_fsync=1"]);
    compare_io(&cgroup, &at.target, "loop", &below, &[]);
}

fn provisioning() {
    let sides = [true, false].map(serve);
    let [with, without] = medians(11, |round| {
        sides.each_ref().map(|berth| timed(|| berth.provide(&Spec::new(&round.to_string(), "ext4", 64 * MI))).0)
    });
    println!("\ncreate to writable, median of 11   with the mapping ms   without ms   ratio");
    println!("{with:54.1}{without:13.1}{:8.2}", with / without);
}

fn main() {
    run_parts(&[("pause", &pause), ("io", &data_path), ("provisioning", &provisioning)]);
}
