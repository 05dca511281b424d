//! What the pods of an import run.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
    process::Command,
};

use crate::support::*;

fn copy_claim(from: &Path, to: &Path, flags: &[&str]) -> Result<(), String> {
    let output = Command::new(BERTH).arg("copy-claim").args([from, to]).args(flags).output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn the_check_of_files_notices_each_kind_of_difference() {
    let berth = Server::with_pool("");
    let [old, new] = ["old", "new"].map(|name| berth.provide(&Spec::new(name, "ext4", 16 * MI)).target);
    fs::write(old.join("file"), "content").unwrap();
    fs::File::create(old.join("sparse")).unwrap().set_len(1 << 26).unwrap();
    rustix::fs::setxattr(old.join("file"), "user.colour", b"green", rustix::fs::XattrFlags::empty()).unwrap();
    let changes: [fn(&Path); 5] = [
        |file| chown(file, Some(7), None).unwrap(),
        |file| fs::set_permissions(file, fs::Permissions::from_mode(0o4711)).unwrap(),
        |file| rustix::fs::removexattr(file, "user.colour").unwrap(),
        |file| fs::write(file.with_file_name("more"), "").unwrap(),
        |file| {
            let time = fs::metadata(file).unwrap().modified().unwrap();
            fs::write(file, "CONTENT").unwrap();
            fs::File::open(file).unwrap().set_modified(time).unwrap();
        },
    ];
    for change in changes {
        copy_claim(&old, &new, &[]).and_then(|()| copy_claim(&old, &new, &["--check"])).unwrap();
        change(&new.join("file"));
        assert_holds(copy_claim(&old, &new, &["--check"]).unwrap_err(), &["the copy differs"]);
    }
    assert!(allocated(&new.join("sparse")) < MI);
}

#[test]
fn a_block_claim_is_copied_without_filling_its_holes() {
    let berth = Server::with_pool("");
    let provide = |name, size| berth.provide(&Spec::new(name, "block", size).with("provisioning", "thin"));
    let (old, new) = (provide("old", 16 * MI), provide("new", 16 * MI));
    write_data(&old.target, 9).unwrap();
    assert_holds(copy_claim(&old.target, &new.target, &["--check"]).unwrap_err(), &["the copy differs"]);
    copy_claim(&old.target, &new.target, &[])
        .and_then(|()| copy_claim(&old.target, &new.target, &["--check"]))
        .unwrap();
    assert_data(&new.target, 9);
    assert!(berth.json(&["volume", "get", "new"])["allocatedBytes"].as_i64().unwrap() < 8 * MI);
    assert_holds(copy_claim(&old.target, &provide("small", 8 * MI).target, &[]).unwrap_err(), &["only 8Mi"]);
}
