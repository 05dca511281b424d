//! This build beside the first release, in turns, on what that release's manual has figures for.
//!
//! With BERTH_TEST_POOL=lvm it measures lvm pools instead, which needs device-mapper.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{fs::File, sync::Arc, thread, time::Duration};

use measure::*;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use support::*;

/// This build's, and then the first release's.
fn both<T>(make: impl Fn(&'static str) -> T) -> [T; 2] {
    [BERTH, first_release()].map(make)
}

/// Less is better in each figure. The sides take turns at going first.
fn compare<T, const N: usize>(names: [&str; N], rounds: usize, sides: &mut [T; 2], round: impl Fn(&mut T) -> [f64; N]) {
    let mut samples = [Vec::new(), Vec::new()];
    for side in (0..rounds).flat_map(|number| [number % 2, 1 - number % 2]) {
        samples[side].push(round(&mut sides[side]));
    }
    for (figure, name) in names.into_iter().enumerate() {
        let [ours, theirs] = samples.each_ref().map(|side| side.iter().map(|it| it[figure]).collect::<Vec<_>>());
        let interval = median_interval(ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect());
        let interval = interval.map_or(String::new(), |[low, high]| format!("{low:.2} to {high:.2}"));
        let (ours, theirs) = (median(ours), median(theirs));
        println!("  {name:52}{rounds:7}{ours:10.3}{theirs:15.3}{:8.2}   {interval}", ours / theirs);
    }
}

/// Holds the true median with a confidence of at least 95%, by the sign test. That takes six samples.
fn median_interval(mut samples: Vec<f64>) -> Option<[f64; 2]> {
    samples.sort_by(f64::total_cmp);
    let count = samples.len();
    let (mut chance, mut tail) = (0.5f64.powf(count as f64), 0.0);
    let is_unlikely = |below: &usize| {
        tail += chance;
        chance *= (count - below) as f64 / (below + 1) as f64;
        tail <= 0.025
    };
    (0..count).take_while(is_unlikely).last().map(|outside| [samples[outside], samples[count - 1 - outside]])
}

fn serve(program: &'static str, filesystem: Option<&str>) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    filesystem.map(|filesystem| sandbox.disk("pool", filesystem, 24 * GI));
    launch(program, &sandbox, "node1", &["serve", "--node-id", "node1", "--pool", "default=dir:pool"])
}

fn provisioning() {
    let mut sides = both(|program| serve(program, None));
    for (kind, size) in [("block", 4 * MI), ("ext4", GI), ("xfs", GI), ("block", GI)] {
        let names =
            ["create", "create to writable", "life cycle"].map(|it| format!("{} MiB {kind}: {it}, ms", size / MI));
        let spec = Spec::new("bench", kind, size);
        compare(names.each_ref().map(String::as_str), 101, &mut sides, |berth| {
            rested(life(berth, &spec, &berth.paths("bench", &spec)))
        });
    }
}

fn calls() {
    let mut sides = both(|program| {
        let (nodes, controller) = cluster(program, &Arc::new(Sandbox::new()));
        (nodes[0].create(&Spec::new("one", "block", MI)).unwrap().volume_id, nodes, controller)
    });
    let names = ["get, ms", "modify, ms", "create, ms", "routed get, ms", "routed modify, ms", "routed create, ms"];
    compare(names, 501, &mut sides, |(id, nodes, controller)| {
        let [direct, routed] = [&nodes[0], controller].map(|berth| {
            let modify = || berth.modify(id, &[("provisioning", "thick")]).unwrap();
            [timed(|| berth.get(id).unwrap()).0, timed(modify).0, create_once(berth)]
        });
        [direct, routed].as_flattened().try_into().unwrap()
    });
}

fn many_volumes() {
    let filled = |program| {
        let (nodes, controller) = cluster(program, &Arc::new(Sandbox::new()));
        add_volumes(&nodes[0], 1000);
        (nodes, controller)
    };
    let mut sides = both(filled);
    compare(["1,000 volumes: create, ms"], 501, &mut sides, |([agent, _], _)| [create_once(agent)]);
    compare(["1,000 volumes: ready, ms"], 21, &mut sides, |([agent, _], _)| {
        agent.kill();
        rested([timed(|| agent.start()).0])
    });
    thread::sleep(Duration::from_secs(3));
    compare(["1,000 volumes: idle, % of a core"], 3, &mut sides, |([agent, _], _)| [idle_load(agent)]);
    // A peak never falls, so each round has agents of its own. It comes last, since ext4 with no journal is slow to
    // create files among many that were just deleted.
    compare(["1,000 volumes: peak, MiB"], 7, &mut both(|program| program), |program| {
        [filled(program).0[0].memory("VmHWM")]
    });
}

fn many_agents() {
    let sandbox = Arc::new(Sandbox::new());
    run(BERTH, &["certs", text(&sandbox.path("tls"))]);
    let agents = SimulatedAgents::start(&sandbox);
    let names = ["1,000 agents: all heard, ms", "1,000 agents: peak, MiB", "1,000 agents: capacity, ms"];
    compare(names, 7, &mut both(|program| program), |program| {
        let (heard, berth) = timed(|| agents.controller(program, &sandbox));
        let [capacity] = medians(501, |_| [timed(|| berth.capacity(&[])).0]);
        [heard, berth.memory("VmHWM"), capacity]
    });
}

fn admission() {
    compare(["admission, ms", "its 99th percentile, ms"], 11, &mut both(Webhook::start), |it| it.admit(2000, 2));
}

fn pause() {
    for (pool, data) in [("xfs", 8), ("btrfs", 8), ("ext4", 1)] {
        let mut sides = both(|program| {
            let berth = serve(program, Some(pool));
            let at = berth.provide(&Spec::new("db", "ext4", 10 * GI));
            write_random(&at.target.join("data"), data * GI);
            (File::create(at.target.join("log")).unwrap(), at, berth)
        });
        let name = format!("longest write in a snapshot on {pool}, ms");
        compare([&name], 11, &mut sides, |(log, at, berth)| [snapshot_pause(berth, at, log)]);
    }
}

fn transfer() {
    let spec = |name| Spec::new(name, "block", GI);
    let names = ["transfer of 1 GiB, ms", "its sender's peak, MiB", "its receiver's peak, MiB"];
    compare(names, 11, &mut both(|program| program), |program| {
        let (nodes, controller) = cluster(program, &Arc::new(Sandbox::new()));
        let at = nodes[0].provide(&spec("source"));
        write_random(&at.target, GI);
        nodes[0].unmount(&at);
        [copy_to_b(&controller, spec("copy"), &at.id), nodes[0].memory("VmHWM"), nodes[1].memory("VmHWM")]
    });
}

fn data_path() {
    let sides = both(|program| serve(program, None));
    let (cgroup, volumes) =
        (Cgroup::new(&sides[0].sandbox), sides.each_ref().map(|berth| berth.provide(&Spec::new("fio", "block", GI))));
    volumes.iter().for_each(|at| write_random(&at.target, GI));
    compare_io(&cgroup, &volumes[0].target, "first", &volumes[1].target, &[]);
}

/// From an lvm pool on loop devices to a dir pool.
fn lvm() {
    let mut sides = both(|program| {
        let sandbox = Arc::new(Sandbox::new());
        let pools = [sandbox.lvm_pool_flag(",assumeClean=true"), "default=dir:b,overcommit=100".into()];
        cluster_with(program, &sandbox, pools)
    });
    for (provisioning, kind) in LVM_SOURCES {
        let mut sources = sides.each_ref().map(|([node, _], controller)| {
            await_clean(node);
            let at = node.provide(&Spec::new("source", kind, 3 * GI).with("provisioning", provisioning));
            write_much(&at.target, 16, 1).unwrap();
            node.unmount(&at);
            (at.id, controller)
        });
        let name = format!("lvm, {provisioning} {kind}: 16 MiB out of 3 GiB, ms");
        compare([&name], 3, &mut sources, |(id, controller)| {
            [copy_to_b(controller, Spec::new("copy", kind, 0).with("provisioning", "thin"), id)]
        });
        sources.iter().for_each(|(id, controller)| controller.delete(id).unwrap());
    }
    for ([node, _], _) in &sides {
        await_clean(node);
        (0..100).for_each(|index| drop(node.create(&Spec::new(&index.to_string(), "block", 16 * MI)).unwrap()));
    }
    compare(["lvm, 100 volumes: block create, ms", "ext4 create, ms"], 11, &mut sides, |([node, _], _)| {
        let name = node.ids().len();
        ["block", "ext4"]
            .map(|kind| timed(|| node.create(&Spec::new(&format!("{kind}{name}"), kind, 16 * MI)).unwrap()).0)
    });
}

fn main() {
    // How much of a program is resident depends on whether it came into the page cache by being written or read.
    for program in both(|program| File::open(program).unwrap()) {
        let _ = program.sync_all();
        posix_fadvise(&program, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
    println!("\n{:54} median of     Berth  first release   ratio   95% interval of the rounds' ratios", "");
    if std::env::var("BERTH_TEST_POOL").is_ok_and(|kind| kind == "lvm") {
        return lvm();
    }
    run_parts(&[
        ("provisioning", &provisioning),
        ("calls", &calls),
        ("volumes", &many_volumes),
        ("agents", &many_agents),
        ("admission", &admission),
        ("pause", &pause),
        ("transfer", &transfer),
        ("io", &data_path),
    ]);
}
