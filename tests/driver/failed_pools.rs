//! dir pools whose filesystem fails, fills, hangs or goes.

use std::{fs, process::Command, sync::Arc};

use tonic::Code::*;

use crate::{harness::pool_faults::*, support::*};

fn on_disk(filesystem: &str, effect: Effect, inflict: impl Fn(&Server), mend: impl Fn(&Server)) {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.disk("disk", filesystem, 320 * MI);
    endure(&sandbox, "default=dir:disk/pool", PoolFault { effect, inflict: &inflict, mend: &mend });
}

fn shut_down(berth: &Server) {
    run("xfs_io", &["-x", "-c", "shutdown", text(&berth.path("disk"))]);
}

fn freeze(berth: &Server) {
    run("fsfreeze", &["-f", text(&berth.path("disk"))]);
}

fn thaw(berth: &Server) {
    run("fsfreeze", &["-u", text(&berth.path("disk"))]);
}

fn unmount_disk(berth: &Server) {
    eventually("Berth lets go", || Command::new("umount").arg(berth.path("disk")).output().unwrap().status.success());
}

fn mount_afresh(berth: &Server) {
    unmount_disk(berth);
    berth.sandbox.mount_disk("disk");
}

#[test]
fn shut_down_against_each_call() {
    for filesystem in ["xfs", "ext4"] {
        on_disk(filesystem, Effect::Failed, shut_down, mount_afresh);
    }
}

#[test]
fn read_only_after_an_error_against_each_call() {
    let inflict = |berth: &Server| {
        run("mount", &["-o", "remount,errors=remount-ro", text(&berth.path("disk"))]);
        let device = run("findmnt", &["-no", "SOURCE", text(&berth.path("disk"))]);
        fs::write(device.replace("/dev", "/sys/fs/ext4") + "/trigger_fs_error", "test").unwrap();
    };
    on_disk("ext4", Effect::Failed, inflict, mount_afresh);
}

fn fill_disk(berth: &Server) {
    fill_to_the_brim(&berth.path("disk/ballast"));
}

#[test]
fn full_against_each_call() {
    let mend = |berth: &Server| fs::remove_file(berth.path("disk/ballast")).unwrap();
    for filesystem in ["btrfs", "xfs", "ext4"] {
        on_disk(filesystem, Effect::Full, fill_disk, mend);
    }
}

#[test]
fn hung_against_each_call() {
    on_disk("xfs", Effect::Hung, freeze, thaw);
}

#[test]
fn gone_against_each_call() {
    let inflict = |berth: &Server| drop(run("umount", &["-l", text(&berth.path("disk"))]));
    on_disk("ext4", Effect::Gone, inflict, |berth| berth.sandbox.mount_disk("disk"));
}

fn serve_two_pools(filesystem: &str) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.disk("disk", filesystem, 320 * MI);
    Server::serve(&sandbox, &["--pool", "default=dir:disk/pool", "--pool", "other=dir:other"])
}

#[test]
fn a_failed_pool_is_let_go_with_no_call() {
    let berth = serve_two_pools("ext4");
    shut_down(&berth);
    unmount_disk(&berth);
}

#[test]
fn records_from_the_first_release_change_on_a_full_btrfs() {
    let mut berth = serve_two_pools("btrfs");
    let ids = ["a", "b", "c"].map(|name| berth.create(&Spec::new(name, "block", MI)).unwrap().volume_id);
    berth.kill();
    for path in ids.iter().map(|id| format!("volumes/{id}/record.json")).chain(["record.spare".into()]) {
        let path = berth.path("disk/pool").join(path);
        let content = fs::read(&path).unwrap();
        fs::remove_file(&path).and_then(|()| fs::write(&path, content)).unwrap();
    }
    berth.start();
    fill_disk(&berth);
    ids.iter().for_each(|id| berth.modify(id, &[("keepDeletedFor", "1h")]).and_then(|()| berth.delete(id)).unwrap());
}

#[test]
fn calls_that_wait_on_a_frozen_pool_take_only_its_share() {
    let berth = serve_two_pools("ext4");
    let used = berth.provide(&Spec::new("used", "ext4", MI));
    freeze(&berth);
    let frozen = OnDrop(|| thaw(&berth));
    let (mut calls, mut controller) = (tokio::task::JoinSet::new(), berth.controller());
    // This one keeps the volume's lock.
    let change = csi::ControllerModifyVolumeRequest {
        volume_id: used.id.clone(),
        mutable_parameters: map(&[("keepDeletedFor", "1h")]),
    };
    let modify = RUNTIME.spawn(async move { controller.controller_modify_volume(change).await });
    for index in 0..600 {
        let (mut controller, request) =
            (berth.controller(), Spec::new(&index.to_string(), "block", MI).with("provisioning", "thin").0);
        calls.spawn_on(async move { controller.create_volume(request).await }, RUNTIME.handle());
    }
    let apart = || berth.create(&Spec::new("apart", "block", MI).with("pool", "other"));
    hanging_up_after(std::time::Duration::from_secs(60), apart).unwrap();
    (0..500).for_each(|_| refused(RUNTIME.block_on(calls.join_next()).unwrap().unwrap(), ResourceExhausted, &[]));
    eventually("the pool is down", || berth.finding("pool default")["level"] == "failure");
    berth.unpublish(&used).unwrap();

    drop(frozen);
    RUNTIME.block_on(calls.join_all());
    let _ = RUNTIME.block_on(modify).unwrap();
    berth.unstage(&used).unwrap();
    eventually("the pool is back", || berth.capacity(&[]) > 0);
}

#[test]
fn a_pool_that_hangs_at_the_start_keeps_no_other_from_being_served() {
    let mut berth = serve_two_pools("ext4");
    berth.kill();
    freeze(&berth);
    let disk = berth.path("disk");
    let frozen = OnDrop(|| drop(run("fsfreeze", &["-u", text(&disk)])));
    berth.start();
    berth.provide(&Spec::new("apart", "block", MI).with("pool", "other"));
    refused(berth.create(&Spec::new("data", "block", MI)), Unavailable, &["does not answer"]);
    drop(frozen);
    berth.provide(&Spec::new("data", "block", MI));
}

#[test]
fn a_snapshot_or_trash_that_is_cut_short_is_named() {
    let (mut berth, address) = (Server::with_pool(""), new_address());
    berth.restart_with(&["--metrics-listen", &address]);
    let id = berth.create(&Spec::new("data", "block", 8 * MI).with("keepDeletedFor", "1h")).unwrap().volume_id;
    let snapshot = berth.snapshot("moment", &id).unwrap().snapshot_id;
    berth.delete(&id).unwrap();
    let [.., trash] = berth.inventory().unwrap();
    for id in [&snapshot, &trash[0].id] {
        run("truncate", &["-s", "1M", text(&berth.file(id, "data.img"))]);
    }
    assert_holds(
        &berth.finding("volumes")["finding"],
        &["2 abnormal", "moment", &snapshot, &trash[0].id, "1Mi of 8Mi"],
    );
    assert!(has_sample(&http_get(&address, "/metrics").unwrap(), &["berth_snapshot_abnormal", &snapshot, "} 1"]));
}

#[test]
fn the_manuals_steps_bring_a_failed_disk_back() {
    let sandbox = Arc::new(Sandbox::new());
    let (device, disk, target) = (sandbox.blank_disk("nvme", 320 * MI), sandbox.path("disk"), sandbox.path("db"));
    run("sh", &["-ec", "mkfs.xfs -q $0; mkdir $1; mount $0 $1", &device, text(&disk)]);
    let berth = Server::serve(&sandbox, &["--pool", "default=dir:disk/pool"]);
    berth.json(&["volume", "create", "db", "--size", "16Mi"]);
    berth.json(&["volume", "mount", "db", text(&target)]);
    write_data(&target, 1).unwrap();
    shut_down(&berth);
    let paths = [("/dev/nvme0n1", device.as_str()), ("/mnt/nvme0", text(&disk)), ("/mnt/db", text(&target))];
    let outcome = berth.follow_manual("A disk has failed", 0, &paths);
    assert!(outcome.status.success(), "{outcome:?}");
    assert_data(&target, 1);
}
