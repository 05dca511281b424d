//! Health, `berth doctor`, `berth top`, and the limits on what a caller may send.

use std::{fs, sync::Arc};

use serde_json::{Value, json};
use tonic::Code::*;

use crate::support::{csi::VolumeHealthErrorType as Health, *};

fn health(berth: &Server, id: &str) -> Vec<(Health, String)> {
    let request = csi::NodeGetVolumeHealthRequest { volume_id: id.into() };
    let entries = call(berth.node().node_get_volume_health(request)).unwrap().volume_health.unwrap().health_statuses;
    entries.into_iter().map(|entry| (entry.status(), entry.reason)).collect()
}

#[test]
fn health_names_each_problem() {
    let berth = Server::on_disk("xfs", GI, "");
    let [well, short, sparse] =
        ["well", "short", "sparse"].map(|name| berth.create(&Spec::new(name, "block", 8 * MI)).unwrap().volume_id);
    run("truncate", &["-s", "1M", text(&berth.file(&short, "data.img"))]);
    run("fallocate", &["-p", "-l", "4M", text(&berth.file(&sparse, "data.img"))]);
    assert_eq!(health(&berth, &well), []);
    assert_eq!(health(&berth, &short), [(Health::DataLoss, "DataTruncated".into())]);
    assert_eq!(health(&berth, &sparse), [(Health::Degraded, "SpaceNotReserved".into())]);
    assert_eq!(
        call(berth.controller().controller_list_volume_health(csi::ControllerListVolumeHealthRequest::default()))
            .unwrap()
            .entries
            .len(),
        2
    );

    let storage =
        || call(berth.node().node_get_storage_health(csi::NodeGetStorageHealthRequest {})).unwrap().backend_health;
    assert_eq!(storage(), []);
    run("umount", &["-l", text(&berth.path("pool"))]);
    assert_eq!(health(&berth, &well), [(Health::Inaccessible, "PoolUnavailable".into())]);
    assert_eq!(storage()[0].status(), csi::StorageHealthErrorType::StorageUnreachable);
}

#[test]
fn a_pool_that_has_gone_read_only_changes_nothing_and_recovers() {
    let mut berth = Server::on_disk("ext4", GI, "");
    berth.restart_with(&["--pool", "other=dir:other"]);
    let at = berth.provide(&Spec::new("data", "ext4", 16 * MI));
    write_data(&at.target, 1).unwrap();
    berth.unmount(&at);
    let before = berth.json(&["volume", "list"]);
    let remount = |how| run("mount", &["-o", how, text(&berth.path("pool"))]);
    eventually("nothing holds the pool open", || berth.sandbox.devices().is_empty());
    remount("remount,ro");
    refused(berth.create(&Spec::new("more", "block", MI)), ResourceExhausted, &["Read-only"]);
    refused(berth.expand(&at.id, 32 * MI), Unavailable, &["Read-only"]);
    refused(berth.modify(&at.id, &[("provisioning", "thin")]), Unavailable, &["Read-only"]);
    refused(berth.delete(&at.id), Unavailable, &["Read-only"]);
    refused(berth.snapshot("moment", &at.id), FailedPrecondition, &["Read-only"]);
    refused(berth.stage(&at), Unavailable, &["Read-only"]);
    let rescued = berth.provide(&Spec::new("rescued", "ext4", 0).with("pool", "other").from(&at.id));
    assert_data(&rescued.target, 1);
    berth.unmount(&rescued);
    berth.delete(&rescued.id).unwrap();
    remount("remount,rw");
    assert_eq!(berth.json(&["volume", "list"]), before);
    berth.mount(&at);
    assert_data(&at.target, 1);
}

#[test]
fn past_a_limit_a_call_is_refused_at_once() {
    let berth = Server::with_pool("");
    refused(
        berth.create(&Spec::new("wide", "block", MI).with("csi.storage.k8s.io/note", &"x".repeat(4096))),
        InvalidArgument,
        &["4096 bytes"],
    );
    refused(berth.create(&Spec::new(&"x".repeat(4 << 20), "block", MI)), OutOfRange, &["too large"]);

    // One call hangs in mkfs, and the others wait for its name.
    berth.sandbox.stall_mkfs();
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..1100 {
        let (mut controller, request) = (berth.controller(), Spec::new("stuck", "ext4", MI).0);
        calls.spawn_on(async move { controller.create_volume(request).await }, RUNTIME.handle());
    }
    let mut answers = std::iter::from_fn(|| RUNTIME.block_on(calls.join_next())).map(Result::unwrap);
    refused(
        answers.find(|answer| !answer.as_ref().is_err_and(|it| it.code() == Aborted)).unwrap(),
        Unavailable,
        &["1024 calls"],
    );
    assert!(berth.berth(&["probe"]).status.success());
    fs::write(berth.path("go"), "").unwrap();
    RUNTIME.block_on(calls.join_all());
    assert_eq!(berth.ids().len(), 1);
}

#[test]
fn faults_and_callers_that_hang_up_reach_the_metrics() {
    let (mut berth, address) = (Server::with_pool(""), new_address());
    let damaged = berth.create(&Spec::new("damaged", "block", MI)).unwrap().volume_id;
    fs::write(berth.file(&damaged, "record.json"), "{").unwrap();
    berth.restart_with(&["--metrics-listen", &address]);
    let [faulty, sound] = ["faulty", "sound"].map(|name| berth.provide(&Spec::new(name, "xfs", MI)));
    run("xfs_io", &["-x", "-c", "shutdown", text(&faulty.target)]);
    let has_sample = |parts: &[&str]| has_sample(&http_get(&address, "/metrics").unwrap(), parts);
    for (id, value) in [(&damaged, "} 1"), (&faulty.id, "} 1"), (&sound.id, "} 0")] {
        eventually(&format!("{id} has {value}"), || has_sample(&["berth_volume_abnormal", id, value]));
    }
    assert!(String::from_utf8_lossy(&berth.berth(&["doctor"]).stdout).contains("2 abnormal"));

    berth.sandbox.stall_mkfs();
    let (mut controller, request) = (berth.controller(), Spec::new("stuck", "ext4", MI).0);
    let waiting = RUNTIME.spawn(async move { controller.create_volume(request).await });
    eventually("mkfs runs", || berth.path("waiting").exists());
    waiting.abort();
    eventually("the call is counted", || has_sample(&["_count", "CreateVolume", "Cancelled", "} 1"]));
    fs::write(berth.path("go"), "").unwrap();
}

#[test]
fn a_disk_that_hangs_and_is_polled_takes_nothing_else_down() {
    let (mut berth, address) = (Server::with_pool(""), new_address());
    berth.restart_with(&["--pool", "slow=dir:slow", "--metrics-listen", &address]);
    let stuck = berth.create(&Spec::new("stuck", "block", MI).with("pool", "slow")).unwrap().volume_id;
    // A damaged record is read again at each look, and a pipe in its place never answers.
    let record = berth.path("slow/volumes").join(&stuck).join("record.json");
    fs::remove_file(&record).unwrap();
    berth.crash_and_restart();
    run("mkfifo", &[text(&record)]);

    // More than the driver has threads.
    let mut polls = tokio::task::JoinSet::new();
    for _ in 0..600 {
        let (mut controller, request) =
            (berth.controller(), csi::ControllerGetVolumeRequest { volume_id: stuck.clone() });
        polls.spawn_on(async move { controller.controller_get_volume(request).await }, RUNTIME.handle());
    }
    let metrics = http_get(&address, "/metrics").unwrap();
    (1..600).for_each(|_| refused(RUNTIME.block_on(polls.join_next()).unwrap().unwrap(), Unavailable, &["may hang"]));
    assert!(has_sample(&metrics, &["berth_volume_abnormal", &stuck, "} 1"]));

    let [beside, apart] =
        ["slow", "default"].map(|pool| berth.provide(&Spec::new(pool, "ext4", MI).with("pool", pool)));
    let metrics = http_get(&address, "/metrics").unwrap();
    assert!(has_sample(&metrics, &["berth_volume_used_bytes", &beside.id]));
    assert!(has_sample(&metrics, &["berth_pool_up", "slow", "} 1"]));

    // Now the whole pool.
    fs::rename(berth.path("slow"), berth.path("away")).and_then(|()| fs::create_dir(berth.path("slow"))).unwrap();
    run("mkfifo", &[text(&berth.path("slow/pool.json"))]);
    let metrics = http_get(&address, "/metrics").unwrap();
    assert!(has_sample(&metrics, &["berth_pool_up", "slow", "} 0"]));
    assert!(has_sample(&metrics, &["berth_volume_used_bytes", &apart.id]));
    assert!(has_sample(&metrics, &["berth_volume_io_bytes_total", &apart.id]));
    assert!(String::from_utf8_lossy(&berth.berth(&["doctor"]).stdout).contains("its disk does not answer"));
    assert!(fs::read_dir(format!("/proc/{}/task", berth.pid())).unwrap().count() < 40);
    berth.kill();
}

#[test]
fn the_doctor_says_how_to_mend_what_it_finds() {
    let sandbox = Arc::new(Sandbox::new());
    let socket = format!("unix://{}", text(&sandbox.disk("private", "ext4", 16 * MI).join("csi.sock")));
    sandbox.disk("pool", "ext4", GI);
    let mut berth = Server::prepare(
        &sandbox,
        "node1",
        &["serve", "--pool", "default=dir:pool", "--workload-cgroup", "no-such-cgroup"],
    );
    let examine = |berth: &Server, flags: &[&str]| {
        let output = berth.berth(&[&["doctor", "-o", "json"], flags].concat());
        let checks: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        assert!(checks.iter().all(|check| (check["level"] == "ok") == check["remedy"].is_null()));
        (output.status.success(), move |subject: &str| {
            checks.iter().find(|check| check["subject"] == subject).unwrap()["level"].clone()
        })
    };
    for (how, level) in [("--make-private", "warning"), ("--make-shared", "ok")] {
        run("mount", &[how, text(&sandbox.path("private"))]);
        let (is_well, level_of) = examine(&berth, &["--endpoint", &socket]);
        assert_eq!(
            (is_well, level_of("server"), level_of("kernel"), level_of("mount propagation")),
            (false, json!("failure"), json!("ok"), json!(level))
        );
    }
    berth.launcher = vec!["env", "PATH=/nowhere"];
    assert_eq!(examine(&berth, &[]).1("ext4 tools"), "failure");
    berth.launcher.clear();

    berth.start();
    let (is_well, level_of) = examine(&berth, &[]);
    assert_eq!((is_well, level_of("pool default"), level_of("cgroups")), (true, json!("ok"), json!("warning")));
    run("umount", &["-l", text(&berth.path("pool"))]);
    let (is_well, level_of) = examine(&berth, &[]);
    assert_eq!((is_well, level_of("pool default")), (false, json!("failure")));
}

#[test]
fn top_shows_a_volumes_traffic_beside_its_limits() {
    let sandbox = Arc::new(Sandbox::new());
    let cgroup = Cgroup::new(&sandbox);
    let berth = Server::serve(&sandbox, &["--pool", "default=dir:pool", "--workload-cgroup", &cgroup.name]);
    let busy = berth.provide(&Spec::new("busy", "block", 16 * MI).with("writeIops", "5000"));
    berth.provide(&Spec::new("at rest", "block", MI));
    let top = ["top", "--count", "1", "--interval", "200ms"];
    while_counting(&busy.target, || {
        eventually("the writes show on the busy volume alone", || {
            let all = berth.json(&top)["volumes"].take();
            all[0]["name"] == "busy" && all[0]["writeIops"]["now"].as_u64() > Some(0) && all[1]["writeIops"]["now"] == 0
        });
        assert!(String::from_utf8(berth.berth(&top).stdout).unwrap().contains(" of 5000"));
    });
    let volumes = berth.json(&top)["volumes"].take();
    let resting = volumes.as_array().unwrap().iter().find(|volume| volume["name"] == "at rest").unwrap();
    assert_eq!(resting["writeIops"], json!({"now": 0, "limit": null}));
}

#[test]
fn completions_work_in_bash() {
    let script = format!(
        "source <({BERTH} completions bash); COMP_WORDS=(berth volume unde); COMP_CWORD=2; _berth berth unde volume; echo $COMPREPLY"
    );
    assert_eq!(run("bash", &["-c", &script]), "undelete");
}
