//! Expansion: of the file, the device and the filesystem.

use std::{fs, os::unix::fs::FileExt, sync::Arc};

use tonic::Code::*;

use crate::support::*;

fn usable(berth: &Server, at: &Mounted) -> i64 {
    berth.stats(at).unwrap().usage[0].total
}

/// A driver that the kernel does not let grow a mounted ext4, whatever the machine.
fn without_sys_resource() -> Server {
    let sandbox = Arc::new(Sandbox::new());
    let mut berth = Server::prepare(&sandbox, "node1", &["serve", "--pool", &sandbox.pool_flag("")]);
    berth.launcher = vec!["setpriv", "--bounding-set=-sys_resource"];
    berth.start();
    berth
}

#[test]
fn mounted_volumes_grow_even_after_a_restart() {
    let mut berth = Server::with_pool("");
    // What they print differs between systems, so it must not matter.
    ["mount", "findmnt", "losetup"].into_iter().for_each(|program| berth.sandbox.intercept(program, "echo /dev/other"));
    for kind in ["xfs", "btrfs", "block"] {
        let at = berth.provide(&Spec::new(kind, kind, 300 * MI));
        write_data(&at.target, 1).unwrap();
        berth.crash_and_restart();
        for _ in 0..2 {
            assert_eq!(berth.expand(&at.id, 600 * MI - 1).unwrap(), 600 * MI);
            assert_eq!(berth.node_expand(&at).unwrap(), 600 * MI);
        }
        assert!(usable(&berth, &at) > 500 * MI, "{kind}");
        assert!(berth.json(&["volume", "get", &at.id])["allocatedBytes"].as_i64() >= Some(600 * MI));
        assert_eq!(berth.expand(&at.id, 400 * MI).unwrap(), 600 * MI);
        assert_data(&at.target, 1);
    }
}

#[test]
fn a_small_btrfs_grows_to_a_size_that_the_kernel_takes() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "btrfs", 128 * MI));
    let copy = berth.provide(&Spec::new("copy", "btrfs", 160 * MI).from(&at.id));
    let size = berth.expand(&at.id, 192 * MI).unwrap();
    assert_eq!(berth.node_expand(&at).unwrap(), size);
    assert!([&at, &copy].iter().all(|it| usable(&berth, it) > 200 * MI));
}

#[test]
fn a_mounted_ext4_grows_where_the_kernel_allows_it() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "ext4", 64 * MI));
    berth.expand(&at.id, 256 * MI).unwrap();
    if run("setpriv", &["--dump"]).contains("sys_resource") {
        assert_eq!(berth.node_expand(&at).unwrap(), 256 * MI);
        assert!(usable(&berth, &at) > 200 * MI);
    } else {
        refused(berth.node_expand(&at), FailedPrecondition, &["CAP_SYS_RESOURCE"]);
    }
}

#[test]
fn a_read_only_target_grows_too() {
    let berth = Server::with_pool("");
    for kind in ["xfs", "block"] {
        let reader = berth.provide(&Spec::new(kind, kind, 300 * MI)).beside(kind);
        berth.publish(&reader, true).unwrap();
        berth.expand(&reader.id, 600 * MI).unwrap();
        berth.node_expand(&reader).unwrap();
        assert!(usable(&berth, &reader) > 500 * MI, "{kind}");
    }
}

#[test]
fn stage_grows_a_filesystem_that_is_smaller_than_its_device() {
    let berth = Server::with_pool("");
    for kind in ["ext4", "xfs", "btrfs"] {
        let spec = Spec::new(kind, kind, 300 * MI);
        berth.expand(&berth.create(&spec).unwrap().volume_id, 700 * MI).unwrap();
        let at = berth.provide(&spec);
        assert!(usable(&berth, &at) > 600 * MI, "{kind}");
        assert!(berth.json(&["volume", "get", &at.id])["allocatedBytes"].as_i64() >= Some(700 * MI));
    }
}

#[test]
fn an_ext4_that_cannot_grow_mounted_grows_at_the_next_stage() {
    let berth = without_sys_resource();
    let at = berth.provide(&Spec::new("data", "ext4", 64 * MI));
    write_data(&at.target, 1).unwrap();
    berth.expand(&at.id, 256 * MI).unwrap();
    refused(berth.node_expand(&at), FailedPrecondition, &["CAP_SYS_RESOURCE", "next staged"]);
    berth.unmount(&at);
    berth.mount(&at);
    assert_eq!(berth.node_expand(&at).unwrap(), 256 * MI);
    assert!(usable(&berth, &at) > 200 * MI);
    assert_data(&at.target, 1);
}

#[test]
fn a_crash_in_mid_growth_cannot_ruin_an_ext4() {
    // Within the reserved descriptor blocks; past them, where data moves; and with none at all.
    for (size, grown, options) in
        [(1200 * MI, 20 * GI, ""), (16 * MI, 40 * GI, ""), (200 * MI, 20 * GI, "-O ^resize_inode")]
    {
        let mut berth = without_sys_resource();
        let at =
            berth.provide(&Spec::new("data", "ext4", size).with("provisioning", "thin").with("mkfsOptions", options));
        write_data(&at.target, 1).unwrap();
        berth.unmount(&at);
        berth.expand(&at.id, grown).unwrap();

        // Everything that resize2fs writes lands, the superblock is torn, and then the machine dies.
        let tear = "dd if=/dev/urandom of=\"$1\" bs=4096 count=2 conv=fsync";
        berth
            .sandbox
            .intercept("resize2fs", &format!("dumpe2fs \"$1\" >before; $REAL \"$@\" && {tear}; kill -9 $PPID"));
        berth.stage(&at).unwrap_err();
        berth.wait();
        berth.sandbox.drop_kernel_state();

        berth.sandbox.intercept("resize2fs", "exit 1");
        berth.sandbox.intercept("e2fsck", "dumpe2fs \"$3\" >after; $REAL -fn \"$3\" && touch clean; exit 8");
        berth.start();
        berth.mount(&at);
        assert!(berth.path("clean").exists(), "the undone filesystem does not check clean");
        assert!(fs::read(berth.path("before")).unwrap() == fs::read(berth.path("after")).unwrap());
        assert!(usable(&berth, &at) < size);
        assert_data(&at.target, 1);

        berth.unmount(&at);
        ["resize2fs", "e2fsck"].iter().for_each(|program| berth.sandbox.restore(program));
        berth.mount(&at);
        assert!(usable(&berth, &at) > grown / 10 * 9);
        assert_data(&at.target, 1);
        berth.unmount(&at);
        run("e2fsck", &["-fn", text(&berth.file(&at.id, "data.img"))]);
    }
}

#[test]
fn a_failed_growth_is_undone_and_the_volume_still_mounts() {
    let berth = without_sys_resource();
    let at = berth.provide(&Spec::new("data", "ext4", 64 * MI));
    write_data(&at.target, 1).unwrap();
    berth.unmount(&at);
    berth.expand(&at.id, 256 * MI).unwrap();
    berth.sandbox.intercept("resize2fs", "dd if=/dev/zero of=\"$1\" bs=4096 count=2 conv=fsync && touch torn; exit 1");
    berth.mount(&at);
    assert!(berth.path("torn").exists(), "the growth was never tried");
    assert_data(&at.target, 1);
    assert!(!berth.file(&at.id, "growth.undo").exists());
}

#[test]
fn expanding_past_the_pool_is_out_of_range_and_changes_nothing() {
    for berth in [Server::with_pool(",size=200Mi"), Server::on_disk("ext4", 256 * MI, "")] {
        let id = berth.create(&Spec::new("data", "block", 64 * MI)).unwrap().volume_id;
        let room = berth.capacity(&[]);
        for size in [64 * MI + room + MI, i64::MAX] {
            refused(berth.expand(&id, size), OutOfRange, &["no room"]);
        }
        assert_eq!(fs::metadata(berth.file(&id, "data.img")).unwrap().len().cast_signed(), 64 * MI);
        assert_eq!(berth.capacity(&[]), room);
        berth.expand(&id, 64 * MI + room).unwrap();
    }
}

#[test]
fn a_file_that_outgrew_its_record_is_never_cut_back() {
    let mut berth = Server::with_pool("");
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    berth.kill();
    let file = fs::File::options().write(true).open(berth.file(&id, "data.img")).unwrap();
    file.write_all_at(&[1], (4 * MI - 1).unsigned_abs()).unwrap();
    berth.start();
    assert_eq!(berth.expand(&id, 2 * MI).unwrap(), 4 * MI);
}

#[test]
fn an_expansion_that_was_cut_off_after_reserving_can_be_repeated() {
    let mut berth = Server::on_disk("ext4", 300 * MI, "");
    let id = berth.create(&Spec::new("data", "block", 16 * MI)).unwrap().volume_id;
    run("fallocate", &["--keep-size", "-l", "200M", text(&berth.file(&id, "data.img"))]);
    berth.crash_and_restart();
    assert_eq!(berth.expand(&id, 200 * MI).unwrap(), 200 * MI);
}
