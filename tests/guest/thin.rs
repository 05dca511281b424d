//! Thin volumes, and the pool under them.

use tonic::Code::*;

use crate::{serve_group, support::*, used_group};

fn thin(name: &str, size: i64) -> Spec {
    Spec::new(name, "block", size).with("provisioning", "thin")
}

fn write(at: &Mounted, start: i64, mebibytes: i64) {
    let [of, seek, count] = [format!("of={}", text(&at.target)), format!("seek={start}"), format!("count={mebibytes}")];
    run("dd", &["if=/dev/zero", &of, "bs=1M", &seek, &count, "oflag=direct"]);
}

#[test]
fn the_thin_pool_grows_in_time_and_refuses_new_volumes_when_nearly_full() {
    let berth = serve_group(&used_group(&[128 * MI, 128 * MI]), ",overcommit=10,assumeClean=true");
    let room = berth.capacity(&[]);
    let at = berth.provide(&thin("data", GI));
    write_data(&at.target, 1).unwrap();
    assert!(berth.capacity(&[]) >= room - 96 * MI);
    // Three times what the pool starts with.
    write(&at, 1, 189);
    eventually("it is healthy", || !berth.stats(&at).unwrap().volume_condition.unwrap().abnormal);
    berth.create(&thin("second", 4 * MI)).unwrap();

    write(&at, 190, 32);
    eventually("it shows", || {
        berth.stats(&at).unwrap().volume_condition.unwrap().message.contains("full or nearly so")
    });
    assert_eq!(berth.json(&["pool", "list"])[0]["full"], true);
    refused(berth.create(&thin("third", 4 * MI)), ResourceExhausted, &[]);
    assert_data(&at.target, 1);

    run("blkdiscard", &["-f", "-o", "1M", text(&at.target)]);
    eventually("there is room again", || berth.create(&thin("third", 4 * MI)).is_ok());
    berth.unmount(&at);
    berth.ids().iter().for_each(|id| berth.delete(id).unwrap());
    eventually("thick volumes can have it all", || berth.capacity(&[]) == room);
}

#[test]
fn a_thin_volume_shows_no_old_data_and_grows_online() {
    let berth = serve_group(&used_group(&[128 * MI]), ",assumeClean=true");
    let at = berth.provide(&thin("data", 16 * MI));
    // One block in each chunk makes the pool map extents that were never wiped.
    let file = std::fs::File::options().write(true).open(&at.target).unwrap();
    (0..64).for_each(|chunk| std::os::unix::fs::FileExt::write_all_at(&file, &[0; 4096], chunk << 18).unwrap());
    file.sync_all().unwrap();
    drop(file);
    berth.expand(&at.id, 32 * MI).unwrap();
    assert_eq!(berth.node_expand(&at).unwrap(), 32 * MI);
    assert!(is_all_zeros(&at.target));
}

#[test]
fn metadata_is_grown_before_it_runs_out() {
    let sandbox = std::sync::Arc::new(Sandbox::new());
    let group = sandbox.group();
    sandbox.lvm(&format!("vgcreate -s 1m {group} {}", sandbox.blank_disk("0", 4 * GI)));
    // Berth's own pool would take 100 GiB of writes to get there, so this one stands in for it.
    let small = "-Zn -c 64k -L 3g --poolmetadatasize 2m --poolmetadataspare n";
    sandbox.lvm(&format!("lvcreate --type thin-pool {small} --addtag berth.thin -n berth_thin {group}"));
    sandbox.lvm(&format!("lvcreate -V 4m -n anchor --thinpool berth_thin {group}"));
    let berth = serve_group(&sandbox, ",overcommit=2");
    let metadata = || sandbox.lvm(&format!("lvs --noheadings --units m -o lv_metadata_size {group}/berth_thin"));
    let at = berth.provide(&thin("data", 3 * GI));
    assert_eq!(metadata(), "2.00m");

    let file = std::fs::File::options().write(true).open(&at.target).unwrap();
    (0..48_000).for_each(|chunk| std::os::unix::fs::FileExt::write_all_at(&file, &[1; 4096], chunk << 16).unwrap());
    file.sync_all().unwrap();
    eventually("the metadata has grown", || metadata() == "4.00m");
}

#[test]
fn a_thick_snapshot_leaves_the_thin_pool_room_to_grow() {
    let berth = serve_group(&used_group(&[256 * MI]), ",assumeClean=true");
    let source = berth.provide(&Spec::new("thick", "ext4", 32 * MI));
    write_data(&source.target, 1).unwrap();
    let at = berth.provide(&thin("thin", 160 * MI));
    // A copy from an LVM snapshot asks this program first, and so can be held.
    berth.sandbox.intercept("dumpe2fs", "touch waiting; until [ -e go ]; do sleep 0.1; done; exec $REAL \"$@\"");
    std::thread::scope(|scope| {
        let snapshot = scope.spawn(|| berth.snapshot("moment", &source.id));
        eventually("the copy has begun", || berth.path("waiting").exists() || snapshot.is_finished());
        let written = std::panic::catch_unwind(|| write(&at, 0, 160));
        std::fs::write(berth.path("go"), "").unwrap();
        written.unwrap();
        snapshot.join().unwrap().unwrap();
    });
}

#[test]
fn in_an_overcommitted_pool_thick_volumes_leave_it_its_next_growth() {
    let berth = serve_group(&used_group(&[512 * MI]), ",overcommit=10,assumeClean=true");
    let at = berth.provide(&thin("thin", GI));
    write(&at, 0, 30);
    // The room that is kept counts from the last measurement.
    eventually("it is measured", || berth.json(&["volume", "get", "thin"])["allocatedBytes"].as_i64() > Some(29 * MI));
    let source = berth.create(&Spec::new("thick", "block", 224 * MI)).unwrap().volume_id;
    refused(berth.snapshot("moment", &source), FailedPrecondition, &["no room"]);
    eventually("the rest is taken", || berth.create(&Spec::new("rest", "block", berth.capacity(&[]))).is_ok());
    write(&at, 30, 60);
}
