//! One long-lived `lvm` process, which sees only the devices that it is given.
//!
//! Starting LVM costs more than most of its commands, and by default it opens every block device.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{ChildStdin, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde::Deserialize;

use super::{Doing, SysError, durable};

const DEADLINE: Duration = Duration::from_secs(60);
/// Bounds whatever the shell leaks.
const COMMANDS_PER_PROCESS: u32 = 2000;
/// Shared with the host's own LVM, so that the two take turns.
pub const LOCK_DIR: &str = "/run/lock/lvm";

/// With asynchronous I/O each command ends in a 30 ms wait. udev is left out, since there may be none.
/// `--devices` would be simpler than a filter, but a second command with it crashes LVM 2.03.16.
const SETTINGS: &str = r#"
global { use_aio=0 use_lvmpolld=0 notify_dbus=0 units="b" suffix=0 }
activation { udev_sync=0 udev_rules=0 monitoring=0 }
backup { backup=0 archive=0 }
allocation { wipe_signatures_when_zeroing_new_lvs=0 }
report { output_format="json" binary_values_as_numeric=1 }
log { report_command_log=1 command_log_selection="all" command_log_cols="log_type,log_object_type,log_message,log_ret_code" }
devices { obtain_device_list_from_udev=0 use_devicesfile=0 hints="none" multipath_component_detection=0
"#;

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    report: Vec<serde_json::Value>,
    log: Vec<LogLine>,
}

#[derive(Deserialize)]
struct LogLine {
    log_type: String,
    log_object_type: String,
    log_message: String,
    log_ret_code: String,
}

struct Process {
    input: ChildStdin,
    answers: mpsc::Receiver<String>,
    group: Pid,
    commands: u32,
}

pub struct LvmShell {
    dir: PathBuf,
    devices: Vec<PathBuf>,
    process: Option<Process>,
}

impl LvmShell {
    /// `dir` gets an lvm.conf of its own.
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), devices: Vec::new(), process: None }
    }

    pub fn devices(&self) -> &[PathBuf] {
        &self.devices
    }

    pub fn see_only(&mut self, devices: Vec<PathBuf>) {
        if devices != self.devices {
            (self.devices, self.process) = (devices, None);
        }
    }

    /// Runs a command whose words need no quoting, and returns its first report.
    pub fn run(&mut self, command: &str) -> Result<serde_json::Value, SysError> {
        let running = || format!("run {}", command.split(' ').next().unwrap_or_default());
        let mut process = match self.process.take().filter(|process| process.commands < COMMANDS_PER_PROCESS) {
            Some(process) => process,
            None => self.start()?,
        };
        process.commands += 1;
        process.input.write_all(format!("{command}\n").as_bytes()).doing(running)?;
        let text = process.answers.recv_timeout(DEADLINE).map_err(|error| match error {
            mpsc::RecvTimeoutError::Timeout => {
                let _ = killpg(process.group, Signal::SIGKILL);
                io::Error::other(format!("lvm did not answer within {DEADLINE:?} and was killed"))
            }
            mpsc::RecvTimeoutError::Disconnected => io::Error::other("lvm has exited; it must be built with its shell"),
        });
        let answer: Answer = serde_json::from_str(&text.doing(running)?).doing(running)?;
        self.process = Some(process);

        let ending = answer.log.iter().rfind(|line| line.log_type == "status" && line.log_object_type == "cmd");
        if ending.is_some_and(|line| line.log_ret_code == "1") {
            return Ok(answer.report.into_iter().next().unwrap_or_default());
        }
        let errors: Vec<_> =
            answer.log.iter().filter(|line| line.log_type == "error").map(|line| line.log_message.as_str()).collect();
        Err(io::Error::other(errors.join(" "))).doing(running)
    }

    /// Another `lvm` with the same settings, for a command that the shell cannot wait for.
    pub fn command(&self) -> Result<Command, SysError> {
        let accepted: String = self.devices.iter().map(|path| format!("\"a|^{}$|\",", path.display())).collect();
        let (path, settings) =
            (self.dir.join("lvm.conf"), format!("{SETTINGS}global_filter=[{accepted}\"r|.*|\"] }}\n"));
        // A full state directory must not keep a thin pool from growing.
        if !std::fs::read(&path).is_ok_and(|present| present == settings.as_bytes()) {
            durable::create_dir(&self.dir)?;
            durable::replace(&path, settings.as_bytes())?;
        }
        let mut lvm = Command::new("lvm");
        lvm.env("LVM_SYSTEM_DIR", &self.dir).env("LC_ALL", "C").env_remove("HOME").process_group(0);
        Ok(lvm)
    }

    fn start(&self) -> Result<Process, SysError> {
        // It is not killed with Berth: it finishes its command, and then finds its input closed.
        let mut child = self
            .command()?
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .doing(|| "run lvm".into())?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe).doing(|| "run lvm".into())?;
        let (group, (answered, answers)) = (Pid::from_raw(child.id().cast_signed()), mpsc::channel());
        let reader = thread::Builder::new().name("lvm".into()).spawn(move || {
            forward_answers(BufReader::new(output), &answered);
            let _ = child.wait();
        });
        reader.map(|_| Process { input, answers, group, commands: 0 }).doing(|| "start a thread".into())
    }
}

/// Each command is answered by one JSON object, whose braces stand alone and indented least.
fn forward_answers(output: impl BufRead, answered: &mpsc::Sender<String>) {
    let mut open: Option<(String, String)> = None;
    for line in output.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        match &mut open {
            None if line.trim() == "{" => open = Some((line.replace('{', "}"), line.into())),
            None => {}
            Some((end, text)) => {
                text.push_str(&line);
                if line == *end {
                    let _ = answered.send(std::mem::take(text));
                    open = None;
                }
            }
        }
    }
}
