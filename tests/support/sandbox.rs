//! A directory of a test's own. Whatever is mounted or attached below it goes when the test ends.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use super::{run, text};

pub struct Sandbox(TempDir);

fn holders(device: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(Path::new("/sys/block").join(device.file_name().unwrap()).join("holders"));
    all.into_iter().flatten().flatten().map(|holder| Path::new("/dev").join(holder.file_name())).collect()
}

/// All devices that lie on it, the topmost first.
fn stacked_on(device: &Path) -> Vec<PathBuf> {
    holders(device).into_iter().flat_map(|holder| [stacked_on(&holder), vec![holder]].concat()).collect()
}

impl Sandbox {
    pub fn new() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "these tests need root for loop devices and mounts: run `make test`");
        Self(
            tempfile::Builder::new().prefix("berth-").tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap(),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Mounts a new filesystem at `name`, from an image that `mount_disk` can mount again.
    pub fn disk(&self, name: &str, filesystem: &str, size: i64) -> PathBuf {
        let image = self.path(&format!("{name}.disk"));
        fs::File::create(&image).unwrap().set_len(size.unsigned_abs()).unwrap();
        run(&format!("mkfs.{filesystem}"), &["-q", text(&image)]);
        fs::create_dir_all(self.path(name)).unwrap();
        self.mount_disk(name);
        self.path(name)
    }

    pub fn mount_disk(&self, name: &str) {
        run("mount", &["-o", "loop", text(&self.path(&format!("{name}.disk"))), text(&self.path(name))]);
    }

    /// The bytes that the disk at `name` gives during `work`, to anyone and by any system call.
    pub fn read_during(&self, name: &str, work: impl FnOnce()) -> i64 {
        let device = run("findmnt", &["--noheadings", "--output", "MAJ:MIN", text(&self.path(name))]);
        let read = || {
            let counters = fs::read_to_string(format!("/sys/dev/block/{}/stat", device.trim())).unwrap();
            512 * counters.split_whitespace().nth(2).unwrap().parse::<i64>().unwrap()
        };
        let before = read();
        work();
        read() - before
    }

    /// Loses all that the filesystem at `name` has not flushed, and mounts it again.
    pub fn cut_power(&self, name: &str) {
        run("xfs_io", &["-x", "-c", "shutdown", text(&self.path(name))]);
        self.drop_kernel_state();
        self.mount_disk(name);
    }

    /// The name of this sandbox's volume group.
    pub fn group(&self) -> &str {
        text(self.0.path()).rsplit('/').next().unwrap()
    }

    /// A loop device on a new sparse file. `devices/NAME` links to it.
    pub fn blank_disk(&self, name: &str, size: i64) -> String {
        let image = self.path(&format!("{name}.device"));
        fs::File::create(&image).unwrap().set_len(size.unsigned_abs()).unwrap();
        let device = run("losetup", &["--find", "--show", text(&image)]);
        fs::create_dir_all(self.path("devices")).unwrap();
        std::os::unix::fs::symlink(&device, self.path("devices").join(name)).unwrap();
        device
    }

    /// Runs an LVM command that sees the disks from `blank_disk`, and any others linked in `devices`.
    #[track_caller]
    pub fn lvm(&self, command: &str) -> String {
        run("lvm", &self.lvm_args(command).iter().map(String::as_str).collect::<Vec<_>>())
    }

    pub fn lvm_args(&self, command: &str) -> Vec<String> {
        let links =
            fs::read_dir(self.path("devices")).unwrap().filter_map(|link| link.unwrap().path().canonicalize().ok());
        let devices = links.map(|device| text(&device).to_owned()).collect::<Vec<_>>().join(",");
        let config = "global{use_aio=0} activation{udev_sync=0 udev_rules=0 monitoring=0} backup{backup=0 archive=0}";
        command.split(' ').chain(["--devices", &devices, "--config", config]).map(String::from).collect()
    }

    /// A pool at `pool`, or in a volume group of two disks when BERTH_TEST_POOL is `lvm`.
    pub fn pool_flag(&self, options: &str) -> String {
        if std::env::var("BERTH_TEST_POOL").is_ok_and(|kind| kind == "lvm") {
            return self.lvm_pool_flag(options);
        }
        format!("default=dir:pool{options}")
    }

    pub fn lvm_pool_flag(&self, options: &str) -> String {
        let [a, b] = ["a", "b"].map(|name| self.blank_disk(name, 2 << 30));
        self.lvm(&format!("vgcreate -s 1m {} {a} {b}", self.group()));
        format!("default=lvm:{}{options}", self.group())
    }

    /// Puts a shell script first on the servers' PATH. In it, `$REAL` is the program it stands for.
    pub fn intercept(&self, program: &str, script: &str) {
        let real = run("sh", &["-c", "command -v \"$0\"", program]);
        fs::create_dir_all(self.path("bin")).unwrap();
        let (draft, path) = (self.path("bin/draft"), self.path("bin").join(program));
        fs::write(&draft, format!("#!/bin/sh\nREAL={real}\ncd {}\n{script}\n", text(self.0.path()))).unwrap();
        // Copied by another process: a file that this one has open may leak into a child, and cannot be run then.
        run("cp", &[text(&draft), text(&path)]);
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Makes mkfs.ext4 wait for the file `go`, having written its process id to `waiting`.
    pub fn stall_mkfs(&self) {
        self.intercept(
            "mkfs.ext4",
            "echo $$ >pid; mv pid waiting; until [ -e go ]; do sleep 0.02; done; exec $REAL \"$@\"",
        );
    }

    pub fn restore(&self, program: &str) {
        fs::remove_file(self.path("bin").join(program)).unwrap();
    }

    /// One entry for each mount, in the order they were made.
    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let paths =
            table.lines().filter_map(|line| line.split(' ').nth(4)).map(|path| path.replace("\\040", " ").into());
        paths.filter(|path: &PathBuf| path.starts_with(self.0.path())).collect()
    }

    fn block_devices(&self, attribute: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        let names = fs::read_dir("/sys/block").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let read = |name: &String| fs::read_to_string(format!("/sys/block/{name}/{attribute}")).unwrap_or_default();
        names.filter(|name| is_wanted(&read(name))).map(|name| Path::new("/dev").join(name)).collect()
    }

    fn loops_on(&self, file: &str) -> Vec<PathBuf> {
        self.block_devices("loop/backing_file", |path| {
            Path::new(path).starts_with(self.0.path()) && path.contains(file)
        })
    }

    /// The group's active logical volumes whose names start with `prefix`, after any devices on top of them.
    fn mapped(&self, prefix: &str) -> Vec<PathBuf> {
        let start = format!("{}-{prefix}", self.group().replace('-', "--"));
        let own = self.block_devices("dm/name", |name| name.starts_with(&start));
        own.iter().flat_map(|device| stacked_on(device)).chain(own.clone()).collect()
    }

    /// Those of volumes, and of the room of their views.
    fn pool_loops(&self) -> Vec<PathBuf> {
        [self.loops_on("data.img"), self.loops_on("/views/")].concat()
    }

    /// The devices of volumes. Mappings stand for the loop device under them.
    pub fn devices(&self) -> Vec<PathBuf> {
        let top = |device: PathBuf| Some(holders(&device)).filter(|above| !above.is_empty()).unwrap_or(vec![device]);
        self.pool_loops().into_iter().flat_map(top).chain(self.mapped("v--")).collect()
    }

    /// Each goes with its last user.
    pub fn detach_disks(&self) {
        for device in self.loops_on(".device") {
            let _ = Command::new("losetup").arg("-d").arg(device).output();
        }
    }

    /// What a reboot does to the kernel's state. Directories stay.
    pub fn drop_kernel_state(&self) {
        // A pool's disk is busy until the devices on it have gone, so it takes a second round.
        for _ in 0..3 {
            for mount in self.mounts().iter().rev() {
                let _ = Command::new("umount").arg(mount).output();
            }
            let mapped = self.pool_loops().into_iter().flat_map(|device| stacked_on(&device)).chain(self.mapped(""));
            // By name, since a number that has just been freed may be another test's by now.
            for name in mapped.filter_map(|device| super::mapper_name(&device)).collect::<Vec<_>>() {
                let _ = Command::new("dmsetup").args(["--noudevsync", "remove", &name]).output();
            }
            for device in self.pool_loops() {
                let _ = Command::new("losetup").arg("-d").arg(device).output();
            }
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // A bind of a device lies in /dev, which is not ours to thaw.
            for mount in self.mounts().iter().filter(|mount| mount.is_dir()) {
                let _ = Command::new("fsfreeze").arg("-u").arg(mount).output();
            }
        }
        self.drop_kernel_state();
        for mount in self.mounts().iter().rev() {
            let _ = Command::new("umount").arg("-l").arg(mount).output();
        }
        self.detach_disks();
    }
}

/// A cgroup of a test's own, in the hierarchy that has the I/O controller.
pub struct Cgroup {
    pub name: String,
    pub path: PathBuf,
    pub v1: bool,
}

impl Cgroup {
    pub fn new(sandbox: &Sandbox) -> Self {
        let v1 = Path::new("/sys/fs/cgroup/blkio").exists();
        let name = sandbox.group().to_owned();
        let path = Path::new(if v1 { "/sys/fs/cgroup/blkio" } else { "/sys/fs/cgroup" }).join(&name);
        fs::create_dir(&path).expect("these tests need a writable cgroup hierarchy");
        let cgroup = Self { name, path, v1 };
        assert!(v1 || cgroup.path.join("io.max").exists(), "these tests need the cgroup I/O controller");
        cgroup
    }

    /// The read and write IOPS, then the read and write bytes per second, that `dir` sets. 0 is none.
    pub fn limits(&self, dir: &Path, device: &Path) -> [u64; 4] {
        let number = fs::read_to_string(Path::new("/sys/block").join(device.file_name().unwrap()).join("dev"));
        self.limits_by_number(dir, number.unwrap().trim())
    }

    pub fn limits_by_number(&self, dir: &Path, number: &str) -> [u64; 4] {
        [("read_iops", "riops="), ("write_iops", "wiops="), ("read_bps", "rbps="), ("write_bps", "wbps=")].map(
            |(v1, v2)| {
                let (file, prefix) =
                    if self.v1 { (format!("blkio.throttle.{v1}_device"), "") } else { ("io.max".into(), v2) };
                let rules = fs::read_to_string(dir.join(file)).unwrap();
                let rule =
                    rules.lines().find_map(|line| line.strip_prefix(number)?.strip_prefix(' ')).unwrap_or_default();
                rule.split(' ').find_map(|word| word.strip_prefix(prefix)?.parse().ok()).unwrap_or(0)
            },
        )
    }

    /// Runs fio with direct I/O inside `dir`, and returns its report of the job.
    pub fn fio(&self, dir: &Path, file: &Path, args: &[&str]) -> serde_json::Value {
        let file = format!("--filename={}", text(file));
        let enter = ["-c", "echo $$ >\"$0/cgroup.procs\" && exec \"$@\"", text(dir)];
        let fio = ["fio", "--name=job", "--direct=1", "--ioengine=libaio", "--output-format=json", &file];
        serde_json::from_str::<serde_json::Value>(&run("sh", &[&enter[..], &fio, args].concat())).unwrap()["jobs"][0]
            .take()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ =
            Command::new("find").arg(&self.path).args(["-depth", "-type", "d", "-exec", "rmdir", "{}", "+"]).output();
    }
}
