//! Freezes a filesystem. A freeze outlives its process, so a second process stands by to thaw it.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::AsFd, unix::process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::errno::Errno;

use super::{Doing, SysError, sys};

/// The subcommand that runs `stand_by`.
pub const STAND_BY: &str = "stand-by-to-thaw";

/// Thaws when dropped.
pub struct Frozen {
    root: Option<File>,
    thawer: Child,
}

/// `None` where someone else has frozen it: that freeze is theirs to end.
pub fn freeze(mount: &Path, longest: Duration) -> Result<Option<Frozen>, SysError> {
    let root = File::open(mount).at("open", mount)?;
    let mut thawer = Command::new("/proc/self/exe");
    thawer.arg0("berth").arg(STAND_BY).arg(longest.as_millis().to_string()).process_group(0);
    thawer.stdin(Stdio::piped()).stdout(root.try_clone().at("open", mount)?);
    let mut frozen = Frozen { root: None, thawer: thawer.spawn().doing(|| "start the process that thaws".into())? };
    match sys::set_frozen(&root, true) {
        Err(Errno::EBUSY) => return Ok(None),
        other => frozen.root = other.map(|()| Some(root)).at("freeze", mount)?,
    }
    Ok(Some(frozen))
}

/// Whether device-mapper can suspend a device whose filesystem is frozen already.
pub fn can_nest() -> bool {
    super::filesystem::kernel_version() >= crate::volume::KernelVersion(6, 8)
}

/// It is no error that the filesystem was not frozen.
pub fn thaw(mount: &Path) -> Result<(), SysError> {
    match sys::set_frozen(&File::open(mount).at("open", mount)?, false) {
        Err(Errno::EINVAL) => Ok(()),
        other => other.at("thaw", mount),
    }
}

/// Writes out what is dirty, which shortens the freeze that follows.
pub fn write_back(mount: &Path) -> Result<(), SysError> {
    nix::unistd::syncfs(File::open(mount).at("open", mount)?).at("flush", mount)
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.root.take().map(|root| sys::set_frozen(&root, false)) {
            tracing::warn!(%error, "the filesystem was no longer frozen");
        }
        let _ = self.thawer.kill().and(self.thawer.wait());
    }
}

/// Thaws the filesystem that standard output lies in, after `longest` and when standard input closes.
pub fn stand_by(longest: Duration) -> io::Result<()> {
    let root = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (open, closed) = mpsc::channel::<()>();
    thread::Builder::new().spawn(move || drop((io::stdin().read(&mut [0]), open)))?;
    let _ = closed.recv_timeout(longest);
    // The freeze may not have begun yet.
    while sys::set_frozen(&root, false).is_err() {
        if closed.recv_timeout(Duration::from_millis(100)) == Err(mpsc::RecvTimeoutError::Disconnected) {
            let _ = sys::set_frozen(&root, false);
            break;
        }
    }
    Ok(())
}
