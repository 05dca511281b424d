//! What must hold on the oldest kernel that Debian has. `run.sh` boots that for the second test, on the same disks.

use std::{fs, path::PathBuf, sync::Arc};

use tonic::Code::*;

use crate::support::*;

/// Outside any sandbox, since it must outlast the boot.
fn pool() -> PathBuf {
    std::env::temp_dir().join("for-the-old-kernel")
}

fn serve() -> Server {
    let pool = format!("default=dir:{}", text(&pool()));
    Server::serve(&Arc::new(Sandbox::new()), &["--pool", &pool])
}

#[test]
fn filesystems_are_made_on_the_newer_kernel() {
    let berth = serve();
    for kind in &KINDS[..3] {
        let at = berth.provide(&Spec::new(kind, kind, MI));
        write_data(&at.target, 1).unwrap();
        // A copy of a mounted filesystem can need more than one that was unmounted.
        berth.snapshot(kind, &at.id).unwrap();
        berth.unmount(&at);
    }
    berth.create(&Spec::new("newer", "xfs", MI).with("mkfsOptions", "-i nrext64=1")).unwrap();
}

#[test]
fn on_the_old_kernel_they_mount_and_thick_stays_reserved() {
    assert!(fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("5.10."));
    let berth = serve();
    let id = |sort, name| berth.json(&[sort, "get", name])["id"].as_str().unwrap().to_owned();
    for kind in &KINDS[..3] {
        let copy = Spec::new(&format!("{kind} copy"), kind, 0).from(&id("snapshot", kind));
        assert_data(&berth.provide(&copy).target, 1);
    }
    refused(
        berth.create(&Spec::new("copy", "xfs", 0).from(&id("volume", "newer"))),
        ResourceExhausted,
        &["5.19", "5.10"],
    );

    let at = berth.provide(&Spec::new("raw", "block", 16 * MI));
    let left_after = |flags: &[&str]| {
        let _ = std::process::Command::new("blkdiscard").args(flags).arg(&at.target).output().unwrap();
        allocated(&pool().join("volumes").join(&at.id).join("data.img"))
    };
    assert!(left_after(&["-f"]) >= 16 * MI && left_after(&["-f", "--zeroout"]) >= 16 * MI);
    assert_eq!(berth.json(&["volume", "get", "raw"])["devices"][0]["directIo"], true);
    berth.modify(&at.id, &[("provisioning", "thin")]).unwrap();
    assert!(left_after(&["-f"]) < MI);
    berth.modify(&at.id, &[("provisioning", "thick")]).unwrap();
    assert!(left_after(&["-f"]) >= 16 * MI);
}
