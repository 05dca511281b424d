//! Only space that is known to be clean is handed out.

use std::{fs, path::Path, sync::Arc};

use tonic::Code::*;

use crate::{await_clean, pool_field, serve_group, soil, support::*, used_group};

/// Takes all the room, and says whether it reads as zeros. It is soiled before it is given back.
fn all_room_is_zeros(berth: &Server) -> bool {
    await_clean(berth);
    let at = berth.provide(&Spec::new("all", "block", berth.capacity(&[])));
    let clean = is_all_zeros(&at.target);
    crate::soil_with(&at.target, true);
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    clean
}

#[test]
fn a_given_group_is_wiped_at_once_and_so_is_a_deleted_volume() {
    let berth = serve_group(&used_group(&[64 * MI, 64 * MI]), "");
    assert_eq!(berth.capacity(&[]), 120 * MI);
    assert!(all_room_is_zeros(&berth));
    assert!(all_room_is_zeros(&berth));
}

#[test]
fn an_operators_word_is_taken_once() {
    let mut berth = serve_group(&used_group(&[64 * MI]), ",assumeClean=true");
    assert!(!all_room_is_zeros(&berth), "the space was wiped although it was vouched for");
    berth.kill();
    fs::remove_dir_all(berth.path("node1.state")).unwrap();
    berth.start();
    assert!(all_room_is_zeros(&berth));
}

#[test]
fn space_that_someone_else_used_unseen_is_wiped_again() {
    let mut berth = serve_group(&used_group(&[64 * MI]), "");
    let sandbox = berth.sandbox.clone();
    let group = sandbox.group();
    berth.kill();
    sandbox.lvm(&format!("lvcreate -y -L 32m -n brief {group}"));
    soil(&Path::new("/dev").join(group).join("brief"));
    sandbox.lvm(&format!("lvremove -f {group}/brief"));
    berth.start();
    assert!(all_room_is_zeros(&berth));
}

#[test]
fn a_slow_disk_is_wiped_in_the_background_and_a_restart_goes_on_from_there() {
    // A RAM disk cannot zero by itself, and the cgroup holds its writes back.
    let sandbox = Arc::new(Sandbox::new());
    let (cgroup, disk) = (Cgroup::new(&sandbox), "/dev/ram0");
    crate::nvme("disk0").expect("the RAM disk is the guest's");
    fs::create_dir(sandbox.path("devices")).unwrap();
    std::os::unix::fs::symlink(disk, sandbox.path("devices/ram")).unwrap();
    soil(disk.as_ref());
    sandbox.lvm(&format!("vgcreate {} {disk}", sandbox.group()));
    let throttle = |rate: &str| fs::write(cgroup.path.join("io.max"), format!("1:0 wbps={rate}")).unwrap();
    let mut berth =
        Server::prepare(&sandbox, "node1", &["serve", "--pool", &format!("default=lvm:{}", sandbox.group())]);
    berth.launcher = vec!["sh", "-c", "echo $$ >/sys/fs/cgroup/$(basename $PWD)/cgroup.procs; exec \"$0\" \"$@\""];

    throttle("20000000");
    berth.start();
    assert_eq!((berth.capacity(&[]), pool_field(&berth, "uncleanBytes")), (0, 508 * MI));
    assert!(String::from_utf8(berth.berth(&["pool", "list"]).stdout).unwrap().contains("cleaning: 508Mi to go"));
    refused(berth.create(&Spec::new("early", "block", 500 * MI)), ResourceExhausted, &["being wiped"]);
    eventually("a piece is clean", || berth.capacity(&[]) > 0);
    let early = berth.create(&Spec::new("early", "block", 4 * MI)).unwrap().volume_id;
    berth.kill();

    berth.start();
    assert!((200 * MI..500 * MI).contains(&berth.capacity(&[])));
    berth.delete(&early).unwrap();
    throttle("max");
    assert!(all_room_is_zeros(&berth));
}

#[test]
fn a_disk_that_only_discards_is_written_to_only_where_that_leaves_data() {
    for (serial, is_written) in [("disk6", false), ("disk7", true)] {
        let (sandbox, disk) = (Arc::new(Sandbox::new()), Path::new("/dev").join(serial).canonicalize().unwrap());
        crate::nvme(serial).expect("the disk is the guest's");
        let attribute =
            |name| fs::read_to_string(Path::new("/sys/block").join(disk.file_name().unwrap()).join(name)).unwrap();
        let written = || attribute("stat").split_whitespace().nth(6).unwrap().parse::<i64>().unwrap() * 512;
        assert_eq!(attribute("queue/write_zeroes_max_bytes").trim(), "0");
        fs::create_dir(sandbox.path("devices")).unwrap();
        std::os::unix::fs::symlink(&disk, sandbox.path("devices/disk")).unwrap();
        soil(&disk);
        sandbox.lvm(&format!("vgcreate {} {}", sandbox.group(), text(&disk)));
        let before = written();
        let berth = serve_group(&sandbox, "");
        await_clean(&berth);
        assert_eq!(written() - before > 32 * MI, is_written);
        assert!(all_room_is_zeros(&berth));
    }
}
