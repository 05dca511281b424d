//! Stage, publish and their reverses.

use std::{fs, io::ErrorKind, sync::Arc};

use tonic::Code::*;

use crate::support::*;

fn options(path: &std::path::Path) -> Vec<String> {
    run("findmnt", &["-n", "-o", "OPTIONS", "-M", text(path)]).split(',').map(String::from).collect()
}

#[test]
fn data_outlives_its_mounts_and_nothing_outlives_a_delete() {
    let berth = Server::with_pool("");
    for kind in KINDS {
        let at = berth.provide(&Spec::new(kind, kind, 32 * MI));
        write_data(&at.target, 1).unwrap();
        refused(berth.delete(&at.id), FailedPrecondition, &["in use"]);
        refused(berth.unstage(&at), FailedPrecondition, &["still published"]);
        berth.unmount(&at);
        berth.mount(&at);
        assert_data(&at.target, 1);
        berth.unpublish(&at).unwrap();
        refused(berth.delete(&at.id), FailedPrecondition, &["in use"]);
        berth.unstage(&at).unwrap();
        assert_eq!((berth.sandbox.mounts(), berth.sandbox.devices()), (vec![], vec![]));
        berth.delete(&at.id).unwrap();
        berth.unmount(&at);
        assert!(!at.target.exists());
        fs::remove_dir(&at.staging).unwrap();
    }
    assert_eq!(berth.on_disk_count(), 0);
}

#[test]
fn a_volume_fills_at_its_size_and_its_stats_say_so() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "", 64 * MI));
    let written = fill(&at.target.join("big"));
    assert!((48 * MI..64 * MI).contains(&written), "{written}");
    let stats = berth.stats(&at).unwrap();
    let [bytes, inodes] = stats.usage[..] else { panic!("{stats:?}") };
    assert!(bytes.used >= written && bytes.available < MI && bytes.total <= 64 * MI, "{bytes:?}");
    assert!((10..20).contains(&inodes.used) && (1000..inodes.total).contains(&inodes.available), "{inodes:?}");
    assert!(!stats.volume_condition.unwrap().abnormal);

    let block = berth.provide(&Spec::new("raw", "block", 8 * MI));
    assert_eq!(berth.stats(&block).unwrap().usage[0].total, 8 * MI);
    refused(berth.stats(&Mounted { target: at.target, ..block }), NotFound, &["not mounted"]);
}

#[test]
fn direct_io_is_on_over_a_disk_with_4k_sectors() {
    // A volume is such a disk, so it serves as the pool of a second driver.
    let outer = Server::with_pool("");
    let disk = outer.provide(&Spec::new("disk", "xfs", 512 * MI));
    let mut inner =
        Server::prepare(&outer.sandbox, "inner", &["serve", "--pool", &format!("default=dir:{}", text(&disk.target))]);
    inner.start();
    let at = inner.provide(&Spec::new("data", "ext4", 32 * MI));
    let columns = run("losetup", &["-n", "--raw", "-O", "DIO,LOG-SEC", text(&inner.device(&at.id))]);
    assert_eq!(columns, "1 4096");
}

#[test]
fn read_only_holds_for_one_target_and_not_the_other() {
    let berth = Server::with_pool("");
    for kind in KINDS {
        let writer = berth.provide(&Spec::new(kind, kind, 32 * MI));
        let reader = writer.beside("reader");
        berth.publish(&reader, true).unwrap();
        write_data(&writer.target, 1).unwrap();
        assert_data(&reader.target, 1);
        let refusal = write_data(&reader.target, 2).unwrap_err().kind();
        assert!(matches!(refusal, ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied), "{kind}: {refusal}");
        refused(berth.publish(&reader, false), AlreadyExists, &[]);
        berth.unpublish(&reader).unwrap();
        assert_eq!(berth.sandbox.devices().len(), 1);
        berth.unmount(&writer);
    }
}

#[test]
fn access_modes_hold_across_a_restart() {
    let mut berth = Server::with_pool("");
    for kind in ["ext4", "block"] {
        for mode in [Mode::SingleNodeWriter, Mode::SingleNodeSingleWriter, Mode::SingleNodeReaderOnly] {
            let spec = Spec::new(kind, kind, MI);
            let at = Mounted {
                capability: capability(kind, mode, &[]),
                ..berth.paths(&berth.create(&spec).unwrap().volume_id, &spec)
            };
            berth.mount(&at);
            assert_eq!(write_data(&at.target, 1).is_ok(), mode != Mode::SingleNodeReaderOnly);
            berth.crash_and_restart();
            refused(berth.publish(&at.beside("second"), false), FailedPrecondition, &[]);
            let sharing = Mounted { capability: spec.capability(), ..at.beside("second") };
            refused(berth.publish(&sharing, false), FailedPrecondition, &[]);
            assert!(!sharing.target.exists());
            berth.unmount(&at);
        }
    }
}

#[test]
fn repeats_stack_nothing_and_unpublish_clears_a_stack() {
    let berth = Server::with_pool("");
    for kind in KINDS {
        let at = berth.provide(&Spec::new(kind, kind, MI));
        berth.mount(&at);
        assert_eq!(berth.sandbox.mounts().len(), 2);
        run("mount", &["--bind", text(&at.target), text(&at.target)]);
        berth.unmount(&at);
        assert_eq!(berth.sandbox.mounts().len(), 0);
    }
}

#[test]
fn mount_flags_are_applied_as_given() {
    let berth = Server::with_pool("");
    let spec = Spec::new("data", "ext4", MI);
    let context = r#"context="system_u:object_r:container_file_t:s0:c1,c2""#;
    let plain = berth.paths(&berth.create(&spec).unwrap().volume_id, &spec);
    let at = Mounted {
        capability: capability("", Mode::SingleNodeMultiWriter, &["noatime,nosuid", "commit=17", context]),
        ..plain.clone()
    };
    berth.stage(&at).unwrap();
    berth.publish(&at, true).unwrap();
    for flag in ["ro", "noatime", "nosuid", "commit=17"] {
        assert!(options(&at.target).contains(&flag.into()), "{flag}");
    }
    assert!(options(&at.staging).contains(&"rw".into()));
    refused(berth.stage(&plain), AlreadyExists, &[]);
    refused(berth.publish(&plain, true), AlreadyExists, &[]);
}

#[test]
fn one_volume_can_be_staged_at_two_paths() {
    let berth = Server::with_pool("");
    for kind in ["xfs", "block"] {
        let first = berth.provide(&Spec::new(kind, kind, MI));
        let second = Mounted { staging: berth.path("second staging"), ..first.beside("second target") };
        berth.mount(&second);
        write_data(&first.target, 1).unwrap();
        berth.unmount(&first);
        assert_data(&second.target, 1);
        berth.unmount(&second);
        assert!(berth.sandbox.devices().is_empty());
    }
}

#[test]
fn paths_behind_a_symbolic_link_work() {
    let berth = Server::with_pool("");
    std::os::unix::fs::symlink(".", berth.path("kubelet")).unwrap();
    let spec = Spec::new("data", "ext4", MI);
    let id = berth.create(&spec).unwrap().volume_id;
    let at = Mounted {
        staging: berth.path("kubelet/stage"),
        target: berth.path("kubelet/target/"),
        ..berth.paths(&id, &spec)
    };
    berth.mount(&at);
    berth.mount(&at);
    assert_eq!(berth.sandbox.mounts(), [berth.path("stage"), berth.path("target")]);
    berth.unmount(&at);
    berth.delete(&id).unwrap();
}

#[test]
fn what_is_not_berths_is_left_alone() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "ext4", MI));
    let foreign = at.beside("foreign");
    fs::create_dir(&foreign.target).unwrap();
    run("mount", &["-t", "tmpfs", "none", text(&foreign.target)]);
    write_data(&foreign.target, 1).unwrap();
    refused(berth.publish(&foreign, false), AlreadyExists, &["something other"]);
    berth.unpublish(&foreign).unwrap();
    assert_data(&foreign.target, 1);

    let occupied = at.beside("a file");
    fs::write(&occupied.target, "mine").unwrap();
    berth.unpublish(&occupied).unwrap();
    assert_eq!(fs::read_to_string(&occupied.target).unwrap(), "mine");

    berth.unmount(&at);
    let by_hand = run("losetup", &["-f", "--show", text(&berth.file(&at.id, "data.img"))]);
    refused(berth.stage(&at), FailedPrecondition, &[&by_hand]);
    refused(berth.delete(&at.id), FailedPrecondition, &[&by_hand]);
    assert_eq!(berth.sandbox.devices(), [std::path::Path::new(&by_hand)]);
}

#[test]
fn a_device_that_is_held_open_is_neither_deleted_nor_pulled_away_later() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "block", MI));
    write_data(&at.target, 1).unwrap();
    let holder = fs::File::open(berth.device(&at.id)).unwrap();
    berth.unmount(&at);
    refused(berth.delete(&at.id), FailedPrecondition, &["held"]);
    berth.mount(&at);
    drop(holder);
    assert_data(&at.target, 1);
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    assert!(berth.sandbox.devices().is_empty());
}

#[test]
fn a_busy_filesystem_stays_mounted() {
    let berth = Server::with_pool("");
    let at = berth.provide(&Spec::new("data", "ext4", MI));
    let open = fs::File::create(at.target.join("open")).unwrap();
    refused(berth.unpublish(&at), FailedPrecondition, &["is using"]);
    drop(open);
    berth.unmount(&at);
}

#[test]
fn racing_lifecycles_leave_no_device() {
    let berth = Server::serve(&Arc::new(Sandbox::new()), &["--pool", "default=dir:pool"]);
    race(12, |index| {
        let provisioning = if index % 3 == 0 { "thin" } else { "thick" };
        let spec = Spec::new(&format!("v{index}"), ["ext4", "block"][index % 2], MI).with("provisioning", provisioning);
        let seed = u8::try_from(index * 2).unwrap();
        for _ in 0..3 {
            let at = berth.provide(&spec);
            write_data(&at.target, seed).unwrap();
            assert_data(&at.target, seed);
            berth.unmount(&at);
            race(2, |_| berth.delete(&at.id).unwrap());
        }
    });
    assert_eq!((berth.on_disk_count(), berth.sandbox.devices().len()), (0, 0));
}
