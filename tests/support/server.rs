//! A running `berth` process.

use std::{
    fs::{self, File},
    ops::Deref,
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Output},
    sync::Arc,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Client, Mounted, Sandbox, Spec, eventually, text};

pub const BERTH: &str = env!("CARGO_BIN_EXE_berth");

/// A launcher under which the kernel calls itself 2.6.
pub const OLD_KERNEL: [&str; 2] = ["setarch", "--uname-2.6"];

pub struct Server {
    /// The words after the program's name. Change them before a restart.
    pub args: Vec<String>,
    /// A program, and its arguments, to start `berth` through.
    pub launcher: Vec<&'static str>,
    pub program: &'static str,
    /// Off unless BERTH_TEST_POOL is set, so that a machine with device-mapper tests the same as one without.
    pub linear_mapping: bool,
    pub socket: PathBuf,
    name: String,
    process: Option<Child>,
    client: Client,
    pub sandbox: Arc<Sandbox>,
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Server {
    /// `berth serve` with one pool, in a new sandbox.
    pub fn with_pool(options: &str) -> Self {
        let sandbox = Arc::new(Sandbox::new());
        Self::serve(&sandbox, &["--pool", &sandbox.pool_flag(options)])
    }

    /// As `with_pool`, on a filesystem of its own.
    pub fn on_disk(filesystem: &str, size: i64, options: &str) -> Self {
        let sandbox = Arc::new(Sandbox::new());
        sandbox.disk("pool", filesystem, size);
        Self::serve(&sandbox, &["--pool", &format!("default=dir:pool{options}")])
    }

    pub fn serve(sandbox: &Arc<Sandbox>, flags: &[&str]) -> Self {
        Self::launch(sandbox, "node1", &[&["serve", "--node-id", "node1"], flags].concat())
    }

    pub fn launch(sandbox: &Arc<Sandbox>, name: &str, args: &[&str]) -> Self {
        let mut server = Self::prepare(sandbox, name, args);
        server.start();
        server
    }

    /// Relative paths among `args` are inside the sandbox.
    pub fn prepare(sandbox: &Arc<Sandbox>, name: &str, args: &[&str]) -> Self {
        let socket = sandbox.path(&format!("{name}.sock"));
        let (args, client) = (args.iter().map(|arg| (*arg).into()).collect(), Client::new(&socket));
        Self {
            args,
            launcher: Vec::new(),
            program: BERTH,
            linear_mapping: std::env::var_os("BERTH_TEST_POOL").is_some(),
            socket,
            name: name.into(),
            process: None,
            client,
            sandbox: sandbox.clone(),
        }
    }

    pub fn command(&self) -> Command {
        let words: Vec<_> = self.launcher.iter().chain([&self.program]).collect();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(self.path(""))
            .env("PATH", format!("{}:{}", text(&self.path("bin")), std::env::var("PATH").unwrap()))
            .env("BERTH_STATE_DIR", self.path(&format!("{}.state", self.name)))
            .env("BERTH_LINEAR_MAPPING", self.linear_mapping.to_string())
            .env("KUBECONFIG", self.path("kubeconfig"))
            .env("CSI_ENDPOINT", format!("unix://{}", text(&self.socket)));
        command
    }

    /// Starts the server, or returns its log if it exits instead.
    pub fn try_start(&mut self) -> Result<(), String> {
        let log = File::options().create(true).append(true).open(self.path(&format!("{}.log", self.name))).unwrap();
        let process = self.command().args(&self.args).stderr(log).spawn().unwrap();
        let process = self.process.insert(process);
        let mut exited = false;
        eventually("the server listens", || {
            exited = process.try_wait().unwrap().is_some();
            exited || UnixStream::connect(&self.socket).is_ok()
        });
        self.client = Client::new(&self.socket);
        if exited {
            self.process = None;
            return Err(self.log());
        }
        Ok(())
    }

    pub fn start(&mut self) {
        self.try_start().unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// `VmRSS` or `VmHWM`, in MiB.
    pub fn memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.trim().strip_suffix(" kB"));
        value.unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// A counter of its input and output, such as `syscr` or `rchar`. Only `read_bytes` and `write_bytes` see AIO.
    pub fn counted(&self, field: &str) -> u64 {
        super::counted(self.pid(), field)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
        // Its threads stop one by one, and the last could still answer a call.
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("status")).map_or(true, |status| status.contains("State:\tT"))
        };
        let all_stopped = || fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten().all(is_stopped);
        eventually("it has stopped", || signal != Signal::SIGSTOP || all_stopped());
    }

    pub fn wait(&mut self) -> ExitStatus {
        let mut status = None;
        eventually("the server exits", || {
            status = self.process.as_mut().unwrap().try_wait().unwrap();
            status.is_some()
        });
        self.process = None;
        status.unwrap()
    }

    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    pub fn crash_and_restart(&mut self) {
        self.kill();
        self.start();
    }

    pub fn restart_with(&mut self, flags: &[&str]) {
        self.args.extend(flags.iter().map(|flag| (*flag).into()));
        self.crash_and_restart();
    }

    /// Restarts it so that the file CRASH_AT can kill it. tests/faults/crash_at.c says how.
    pub fn count_steps(&mut self) {
        self.preload("crash_at");
    }

    /// Restarts it, with copies at 3 MiB a second until `hurry`.
    pub fn slow_down(&mut self) {
        fs::write(self.path("SLOW"), "").unwrap();
        if self.launcher.is_empty() {
            self.preload("slow_writes");
        }
    }

    /// The nameless files that it has open.
    pub fn scratch_files(&self) -> impl Iterator<Item = PathBuf> {
        let open = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten().map(|entry| entry.path());
        open.filter(|path| fs::read_link(path).is_ok_and(|to| text(&to).contains("/scratch/#")))
    }

    pub fn hurry(&self) {
        fs::remove_file(self.path("SLOW")).unwrap();
    }

    fn preload(&mut self, name: &str) {
        if !self.path("preload.so").exists() {
            super::run(
                "cc",
                &["-shared", "-fPIC", "-o", text(&self.path("preload.so")), &format!("tests/faults/{name}.c")],
            );
        }
        self.launcher = vec!["env", "LD_PRELOAD=./preload.so"];
        self.crash_and_restart();
    }

    pub fn reboot(&mut self) {
        self.kill();
        self.sandbox.drop_kernel_state();
        self.start();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path(&format!("{}.log", self.name))).unwrap_or_default()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.sandbox.path(name)
    }

    /// A file of a volume in the pool at `pool`.
    pub fn file(&self, id: &str, name: &str) -> PathBuf {
        self.path("pool/volumes").join(id).join(name)
    }

    pub fn is_on_lvm(&self) -> bool {
        self.path("devices").exists()
    }

    /// How many volumes, whole or half-made, and views the pool holds.
    pub fn on_disk_count(&self) -> usize {
        if self.is_on_lvm() {
            return self
                .sandbox
                .lvm("lvs --noheadings -o lv_name -S lv_name=~^[vstrj]-||lv_name=~^berth_still")
                .lines()
                .count();
        }
        let count = |dir: &str| fs::read_dir(self.path(dir)).map(Iterator::count);
        count("pool/volumes").unwrap() + count("pool/scratch").unwrap() + count("pool/views").unwrap_or(0)
    }

    /// Of a pool that should be empty, and `size` large.
    #[track_caller]
    pub fn assert_nothing_is_left(&self, size: i64) {
        let mut mounts = self.sandbox.mounts();
        mounts.retain(|mount| ![self.path("pool"), self.path("node1.state")].contains(mount));
        assert_eq!((self.on_disk_count(), self.sandbox.devices(), mounts), (0, Vec::new(), Vec::new()));
        eventually("all room is back", || self.capacity(&[]) == size);
    }

    /// The paths for one use of a volume, with nothing mounted yet.
    pub fn paths(&self, id: &str, spec: &Spec) -> Mounted {
        let (staging, target) = (self.path(&format!("{id}.staging")), self.path(&format!("{id}.target")));
        fs::create_dir_all(&staging).unwrap();
        Mounted { id: id.into(), staging, target, capability: spec.capability(), secrets: spec.0.secrets.clone() }
    }

    /// Creates the volume unless it exists, then stages and publishes it.
    pub fn provide(&self, spec: &Spec) -> Mounted {
        let mounted = self.paths(&self.create_patiently(spec).unwrap().volume_id, spec);
        self.mount(&mounted);
        mounted
    }

    /// Runs the client.
    pub fn berth(&self, args: &[&str]) -> Output {
        self.command().args(args).output().unwrap()
    }

    /// Runs the `index`th example in a section of docs/operations.md, with the sandbox's paths for the example's.
    pub fn follow_manual(&self, section: &str, index: usize, paths: &[(&str, &str)]) -> Output {
        let manual = include_str!("../../docs/operations.md");
        let section = manual.split_once(&format!("## {section}\n")).unwrap().1.split("\n## ").next().unwrap();
        let example = section.split("```sh\n").nth(index + 1).unwrap().split("```").next().unwrap();
        let script = paths.iter().fold(example.to_owned(), |script, (theirs, ours)| script.replace(theirs, ours));
        assert!(!script.contains("/mnt/") && !script.contains("/dev/nvme"), "{script}");
        let program = format!("berth() {{ {BERTH} \"$@\"; }}\n{script}");
        Command::new("bash")
            .args(["-ec", &program])
            .env("CSI_ENDPOINT", format!("unix://{}", text(&self.socket)))
            .output()
            .unwrap()
    }

    /// The doctor's check of this subject.
    pub fn finding(&self, subject: &str) -> serde_json::Value {
        let checks: Vec<serde_json::Value> =
            serde_json::from_slice(&self.berth(&["doctor", "-o", "json"]).stdout).unwrap();
        checks.into_iter().find(|check| check["subject"] == subject).unwrap()
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> serde_json::Value {
        let output = self.berth(&[args, &["-o", "json"]].concat());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    pub fn parameters(&self, id: &str) -> serde_json::Value {
        self.json(&["volume", "get", id])["parameters"].take()
    }

    pub fn device(&self, id: &str) -> PathBuf {
        self.json(&["volume", "get", id])["devices"][0]["path"].as_str().unwrap().into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            // SIGTERM first, so that the server removes its spare loop devices.
            let pid = Pid::from_raw(process.id().cast_signed());
            let _ = kill(pid, Signal::SIGTERM).and(kill(pid, Signal::SIGCONT));
            for _ in 0..500 {
                if process.try_wait().is_ok_and(|status| status.is_none()) {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
            }
            let _ = process.kill().and(process.wait());
        }
        if std::thread::panicking() {
            eprintln!("--- log of {}\n{}", self.name, self.log());
        }
    }
}
