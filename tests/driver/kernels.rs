//! Filesystems on kernels older than the one that made them. tests/guest/old_kernel.rs has a real one.

use std::sync::Arc;

use tonic::Code::*;

use crate::support::*;

#[test]
fn a_new_filesystem_has_no_feature_that_the_oldest_kernel_lacks() {
    let berth = Server::with_pool("");
    let features = |kind, options, program: &[&str]| {
        let spec = Spec::new(&format!("{kind} {options}"), kind, MI).with("mkfsOptions", options);
        let data = berth.file(&berth.create(&spec).unwrap().volume_id, "data.img");
        run(program[0], &[&program[1..], &[text(&data)]].concat())
    };
    let xfs = |options| features("xfs", options, &["xfs_db", "-r", "-c", "version"]);
    let (plain, asked) = (xfs(""), xfs("-i nrext64=1"));
    for feature in ["BIGTIME", "INOBTCNT", "NREXT64"] {
        assert!(!plain.contains(feature) && asked.contains(feature), "{feature}: {plain}, {asked}");
    }
    let ext4 = |options| features("ext4", options, &["dumpe2fs", "-h"]).contains("orphan_file");
    assert_eq!((ext4(""), ext4("-O orphan_file")), (false, true));
}

#[test]
fn a_restore_that_this_kernel_could_not_mount_is_refused() {
    let mut berth = Server::serve(&Arc::new(Sandbox::new()), &["--pool", "default=dir:pool"]);
    let [plain, newer] = ["", "-i nrext64=1"].map(|options| {
        let id =
            berth.create(&Spec::new(&format!("v{options}"), "xfs", MI).with("mkfsOptions", options)).unwrap().volume_id;
        berth.snapshot(&format!("s{options}"), &id).unwrap().snapshot_id
    });
    berth.launcher = OLD_KERNEL.into();
    berth.crash_and_restart();
    refused(berth.create(&Spec::new("copy", "xfs", 0).from(&newer)), ResourceExhausted, &["needs Linux 5.19"]);
    assert_eq!(berth.on_disk_count(), 4);
    berth.create_patiently(&Spec::new("copy", "xfs", 0).from(&plain)).unwrap();
    berth.create_patiently(&Spec::new("raw", "block", 0).from(&newer)).unwrap();
}
