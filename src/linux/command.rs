//! Runs an external program: no shell, a fixed locale and a deadline.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        signal::{Signal, killpg},
    },
    unistd::Pid,
};

use super::{Doing, SysError, sys};

const MOST_OUTPUT: u64 = 8192;

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    System(#[from] SysError),
    #[error("{program} did not finish within {deadline:?} and was killed")]
    TimedOut { program: String, deadline: Duration },
    #[error("{program} was ended by a signal")]
    Killed { program: String },
    #[error("{program} exited with {code}: {:?}", .output.lines().filter(|line| !line.is_empty()).take(4).collect::<Vec<_>>().join(" "))]
    Failed { program: String, code: i32, output: String },
}

pub fn is_on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}

/// Returns what the program printed, on both streams.
pub fn run(command: &mut Command, deadline: Duration) -> Result<String, CommandError> {
    execute(command.stdin(Stdio::null()), deadline, None)
}

/// A program that is killed when this is dropped, or when the thread that started it ends.
pub struct Running(Child);

impl Running {
    pub fn start(command: &mut Command) -> Result<Self, SysError> {
        sys::die_with_spawner(command);
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        child.map(Self).doing(|| format!("run {}", command.get_program().display()))
    }

    /// What it has complained of, once it has ended.
    pub fn outcome(&mut self) -> Option<String> {
        self.0.try_wait().ok()??;
        Some(self.0.stderr.take().and_then(|output| io::read_to_string(output).ok()).unwrap_or_default())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

/// `input` must fit into a pipe, which unlike a file is never swapped out.
pub fn run_with_input(command: &mut Command, input: &[u8], deadline: Duration) -> Result<String, CommandError> {
    let filled = io::pipe().and_then(|(reader, mut writer)| writer.write_all(input).map(|()| reader));
    execute(command.stdin(filled.doing(|| "fill a pipe".into())?), deadline, None)
}

/// For output of any length, which `read` gets as it comes. Returns what went to stderr, too.
pub fn run_reading<T>(
    mut command: Command,
    deadline: Duration,
    read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>,
) -> io::Result<(T, String)> {
    let (output, input) = io::pipe()?;
    thread::scope(|scope| {
        // The command holds the pipe open, so it goes with this thread.
        let run = move || execute(command.stdin(Stdio::null()), deadline, Some(input.into()));
        let (runner, mut output) = (thread::Builder::new().spawn_scoped(scope, run)?, BufReader::new(output));
        let value = read(&mut output);
        io::copy(&mut output, &mut io::sink())?;
        let complaints = runner.join().map_err(|_| io::ErrorKind::Interrupted)??;
        Ok((value?, complaints))
    })
}

fn execute(command: &mut Command, deadline: Duration, stdout: Option<Stdio>) -> Result<String, CommandError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let running = || format!("run {program}");
    // A file, unlike a pipe, never fills up and is not held open by a stray grandchild.
    let mut log = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC).doing(running)?);
    command
        .env("LC_ALL", "C")
        .stdout(stdout.map_or_else(|| log.try_clone().map(Stdio::from), Ok).doing(running)?)
        .stderr(log.try_clone().doing(running)?)
        .process_group(0);
    // A program that outlived a killed driver would write to a volume behind its successor's back.
    sys::die_with_spawner(command);
    let mut child = command.spawn().doing(running)?;
    let group = Pid::from_raw(child.id().cast_signed());

    // Another thread reaps, so that a program stuck in the kernel cannot hold up this one.
    let (exited, exit) = mpsc::channel();
    let reaper = thread::Builder::new().spawn(move || exited.send(child.wait()));
    let Ok(status) = exit.recv_timeout(deadline) else {
        let _ = killpg(group, Signal::SIGKILL);
        reaper.doing(running)?;
        let _ = exit.recv_timeout(Duration::from_secs(5));
        return Err(CommandError::TimedOut { program, deadline });
    };

    let mut output = Vec::new();
    log.rewind().and_then(|()| log.take(MOST_OUTPUT).read_to_end(&mut output)).doing(running)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    match status.doing(running)?.code() {
        Some(0) => Ok(output),
        Some(code) => Err(CommandError::Failed { program, code, output }),
        None => Err(CommandError::Killed { program }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_program_is_killed_at_its_deadline() {
        let pid_file = tempfile::NamedTempFile::new().unwrap();
        let mut sleeper = Command::new("sh");
        let result =
            run(sleeper.args(["-c", "echo $$ >$0; exec sleep 600"]).arg(pid_file.path()), Duration::from_secs(1));
        assert!(matches!(result, Err(CommandError::TimedOut { .. })), "{result:?}");
        let pid: u32 = std::fs::read_to_string(pid_file.path()).unwrap().trim().parse().unwrap();
        assert!(!std::path::Path::new(&format!("/proc/{pid}")).exists());
    }

    #[test]
    fn a_failure_carries_what_the_program_said() {
        let error = run(Command::new("sh").args(["-c", "echo no room >&2; exit 3"]), Duration::from_secs(60));
        assert_eq!(error.unwrap_err().to_string(), "sh exited with 3: \"no room\"");
    }
}
