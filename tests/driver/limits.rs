//! I/O limits, as the kernel holds them. `make bench` measures how closely it keeps to them.

use std::{fs, sync::Arc};

use crate::support::*;

pub fn limited(pool_options: &str) -> (Server, Cgroup) {
    let sandbox = Arc::new(Sandbox::new());
    let cgroup = Cgroup::new(&sandbox);
    let pool = sandbox.pool_flag(pool_options);
    (Server::serve(&sandbox, &["--pool", &pool, "--workload-cgroup", &cgroup.name]), cgroup)
}

#[test]
fn limits_change_live_and_absent_keys_stay() {
    let (berth, cgroup) = limited("");
    let at = berth.provide(&Spec::new("data", "ext4", MI).with("iops", "100").with("readIops", "200"));
    let limits = || cgroup.limits(&cgroup.path, &berth.device(&at.id));
    assert_eq!(limits(), [200, 100, 0, 0]);
    berth.modify(&at.id, &[("throughput", "1Mi"), ("writeThroughput", "1.5M")]).unwrap();
    assert_eq!(limits(), [200, 100, 1 << 20, 1_500_000]);
    berth.modify(&at.id, &[("iops", "unlimited")]).unwrap();
    assert_eq!(limits(), [0, 0, 1 << 20, 1_500_000]);
    berth.modify(&at.id, &[("throughput", "unlimited")]).unwrap();
    assert_eq!(limits(), [0; 4]);
}

#[test]
fn a_process_that_starts_later_is_held_back() {
    let (mut berth, cgroup) = limited("");
    let at = berth.provide(&Spec::new("data", "block", 8 * MI).with("iops", "200"));
    berth.crash_and_restart();
    let container = cgroup.path.join("burstable/pod/container");
    fs::create_dir_all(&container).unwrap();
    let holder = if cgroup.v1 { &container } else { &cgroup.path };
    let device = berth.device(&at.id);
    eventually("the new cgroup is covered", || cgroup.limits(holder, &device) == [200, 200, 0, 0]);

    assert_held_at(200.0, &cgroup.fio(&container, &at.target, &SMALL_READS)["read"]["iops"]);
}

const SMALL_READS: [&str; 4] = ["--rw=randread", "--bs=4k", "--iodepth=8", "--number_ios=600"];

/// The limits are so low that the slowest machine reaches them, so the lower bound times nothing.
#[track_caller]
fn assert_held_at(limit: f64, rate: &serde_json::Value) {
    assert!((limit * 0.5..limit * 1.1).contains(&rate.as_f64().unwrap()), "{rate} under a limit of {limit}");
}

#[test]
fn each_limit_holds_its_own_direction_and_leaves_the_other_free() {
    let (berth, cgroup) = limited("");
    let at = berth.provide(&Spec::new("data", "block", 8 * MI));
    let rate = |direction: &str, unit: &str| {
        let job = [&format!("--rw=rand{direction}"), "--bs=8k", "--iodepth=8", "--number_ios=120"];
        cgroup.fio(&cgroup.path, &at.target, &job)[direction][unit].take()
    };
    for (limited, free) in [("read", "write"), ("write", "read")] {
        for (key, unit, limit) in [("Iops", "iops", 40), ("Throughput", "bw_bytes", 40 * 8192)] {
            berth.modify(&at.id, &[("iops", "unlimited"), ("throughput", "unlimited")]).unwrap();
            berth.modify(&at.id, &[(&format!("{limited}{key}"), &limit.to_string())]).unwrap();
            assert_held_at(limit.into(), &rate(limited, unit));
            assert!(rate(free, unit).as_f64().unwrap() > f64::from(limit) * 1.2, "{limited}{key} holds back {free}s");
        }
    }
}

#[test]
fn limits_return_after_a_reboot_and_after_the_cgroup_is_made_again() {
    let (mut berth, cgroup) = limited("");
    let at = berth.provide(&Spec::new("data", "ext4", MI));
    berth.modify(&at.id, &[("writeIops", "300")]).unwrap();
    fs::remove_dir(&cgroup.path).unwrap();
    berth.reboot();
    berth.mount(&at);
    assert!(berth.stats(&at).unwrap().volume_condition.unwrap().message.contains("not in force"));

    fs::create_dir(&cgroup.path).unwrap();
    let device = berth.device(&at.id);
    eventually("the limits are back", || cgroup.limits(&cgroup.path, &device) == [0, 300, 0, 0]);
    assert!(!berth.stats(&at).unwrap().volume_condition.unwrap().abnormal);
}

#[test]
fn a_device_keeps_no_rule_for_its_next_volume() {
    let (berth, cgroup) = limited("");
    let pod = cgroup.path.join("pod");
    fs::create_dir(&pod).unwrap();
    let at = berth.provide(&Spec::new("data", "block", MI).with("iops", "100"));
    let number = run("stat", &["-c", "%Hr:%Lr", text(&at.target)]);
    assert_eq!(cgroup.limits_by_number(&cgroup.path, &number), [100, 100, 0, 0]);
    berth.unmount(&at);
    for dir in [&cgroup.path, &pod].into_iter().take(if cgroup.v1 { 2 } else { 1 }) {
        assert_eq!(cgroup.limits_by_number(dir, &number), [0; 4]);
    }
}

#[test]
fn a_read_only_block_target_is_limited_too() {
    let (berth, cgroup) = limited("");
    let reader = berth.provide(&Spec::new("data", "block", MI).with("readIops", "100")).beside("reader");
    berth.publish(&reader, true).unwrap();
    let number = run("stat", &["-c", "%Hr:%Lr", text(&reader.target)]);
    assert_eq!(cgroup.limits_by_number(&cgroup.path, &number), [100, 0, 0, 0]);
}
