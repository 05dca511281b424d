//! Pools of either kind on a disk that fails, hangs or goes.

use std::{fs, process::Command, sync::Arc};

use super::map_device;
use crate::{harness::pool_faults::*, support::*};

/// A disk whose table can be switched.
struct Disk {
    sandbox: Arc<Sandbox>,
    below: String,
    path: String,
}

impl Disk {
    fn new() -> Self {
        let sandbox = Arc::new(Sandbox::new());
        let (below, link) = (sandbox.blank_disk("below", 330 * MI), sandbox.path("devices/below"));
        let path = map_device(&sandbox, "disk", &Self::table(&below, "linear BELOW"));
        fs::remove_file(&link).and_then(|()| std::os::unix::fs::symlink(&path, link)).unwrap();
        Self { sandbox, below, path }
    }

    /// At an offset, or Berth would find its label on the device below.
    fn table(below: &str, target: &str) -> String {
        format!("0 655360 {}", target.replace("BELOW", &format!("{below} 2048")))
    }

    fn switch_to(&self, target: &str) {
        let name = mapper_name(self.path.as_ref()).unwrap();
        run("dmsetup", &["--noudevsync", "load", &name, "--table", &Self::table(&self.below, target)]);
        run("dmsetup", &["--noudevsync", "resume", "--nolockfs", &name]);
    }

    fn mend(&self) {
        self.switch_to("linear BELOW");
    }

    fn under_lvm(&self, effect: Effect, inflict: impl Fn(&Server), mend: impl Fn(&Server)) {
        self.sandbox.lvm(&format!("vgcreate {} {}", self.sandbox.group(), self.path));
        let pool = format!("default=lvm:{},assumeClean=true", self.sandbox.group());
        endure(&self.sandbox, &pool, PoolFault { effect, inflict: &inflict, mend: &mend });
    }

    fn under_xfs(&self, effect: Effect, inflict: impl Fn(&Server)) {
        let mount = self.sandbox.path("disk");
        run("sh", &["-ec", "mkfs.xfs -qK $0; mkdir $1; mount $0 $1", &self.path, text(&mount)]);
        let mend = |_: &Server| {
            self.mend();
            if effect != Effect::Hung {
                eventually("Berth lets go", || Command::new("umount").arg(&mount).output().unwrap().status.success());
                run("mount", &[&self.path, text(&mount)]);
            }
        };
        endure(&self.sandbox, "default=dir:disk/pool", PoolFault { effect, inflict: &inflict, mend: &mend });
    }
}

const FAILING_WRITES: &str = "flakey BELOW 0 3600 1 error_writes";
const HANGING: &str = "delay BELOW 3600000";

#[test]
fn io_errors_against_each_call() {
    let disk = Disk::new();
    disk.under_lvm(Effect::Gone, |_| disk.switch_to("error"), |_| disk.mend());
    let disk = Disk::new();
    disk.under_xfs(Effect::Failed, |_| disk.switch_to("error"));
}

#[test]
fn failing_writes_against_each_call() {
    let inflict = |disk: &Disk, berth: &Server| {
        disk.switch_to(FAILING_WRITES);
        try_a_write(berth);
    };
    let disk = Disk::new();
    disk.under_lvm(Effect::Failed, |berth| inflict(&disk, berth), |_| disk.mend());
    let disk = Disk::new();
    disk.under_xfs(Effect::Failed, |berth| inflict(&disk, berth));
}

#[test]
fn a_hung_disk_against_each_call() {
    let disk = Disk::new();
    disk.under_lvm(Effect::Hung, |_| disk.switch_to(HANGING), |_| disk.mend());
    let disk = Disk::new();
    disk.under_xfs(Effect::Hung, |_| disk.switch_to(HANGING));
}

#[test]
fn a_read_only_disk_against_each_call() {
    let disk = Disk::new();
    let set = |flag| drop(run("blockdev", &[flag, &disk.path]));
    disk.under_lvm(Effect::Failed, |_| set("--setro"), |_| set("--setrw"));
}

#[test]
fn a_full_group_against_each_call() {
    let disk = Disk::new();
    let lvm = |command: &str| drop(disk.sandbox.lvm(&format!("{command}{}", disk.sandbox.group())));
    let mend = |_: &Server| drop(disk.sandbox.lvm(&format!("lvremove -f {}/ballast", disk.sandbox.group())));
    disk.under_lvm(Effect::Full, |_| lvm("lvcreate -an -Zn -l 100%FREE -n ballast "), mend);
}
