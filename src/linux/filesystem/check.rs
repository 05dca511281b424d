//! Checks and repairs an unmounted filesystem with its own tools, when a person asks for that.

use std::{path::Path, process::Command, time::Duration};

use super::{CommandError, ext4_layout::Layout};
use crate::{linux::command, volume::Filesystem};

pub(super) const DEADLINE: Duration = Duration::from_secs(6 * 3600);
/// xfs_repair's exit status for a log that it will not drop unasked.
const XFS_DIRTY_LOG: i32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Clean,
    Damaged,
    /// What looks like damage may be only what the journal has yet to write.
    JournalAwaitsReplay,
}

/// The exit status, and what it printed.
fn run(words: &[&str], device: &Path) -> Result<(i32, String), CommandError> {
    match command::run(Command::new(words[0]).args(&words[1..]).arg(device), DEADLINE) {
        Err(CommandError::Failed { code, output, .. }) => Ok((code, output)),
        other => other.map(|output| (0, output)),
    }
}

/// Changes nothing. Returns what the tool printed, too.
pub fn check(filesystem: Filesystem, device: &Path) -> Result<(Verdict, String), CommandError> {
    let (status, output) = match filesystem {
        Filesystem::Ext4 => run(&["e2fsck", "-f", "-n"], device),
        Filesystem::Xfs => run(&["xfs_repair", "-n"], device),
        Filesystem::Btrfs => run(&["btrfs", "check", "--readonly"], device),
    }?;
    let (awaits_replay, is_sound) = match filesystem {
        Filesystem::Ext4 => {
            // With -n it exits with 0 after some findings that keep the kernel from mounting.
            let (layout, is_refused) =
                (Layout::read(device)?, output.contains("Fix? no") && output.contains("checksum"));
            (layout.journal_awaits_replay(), status == 0 && !is_refused && !output.contains("backup blocks"))
        }
        Filesystem::Xfs => (output.contains("valuable metadata changes in a log"), status == 0),
        Filesystem::Btrfs => (false, status == 0),
    };
    let verdict = match (is_sound, awaits_replay) {
        (true, _) => Verdict::Clean,
        (false, true) => Verdict::JournalAwaitsReplay,
        (false, false) => Verdict::Damaged,
    };
    Ok((verdict, output))
}

/// Drops whatever cannot be mended. Returns what the tools printed; only a check tells how it went.
pub fn repair(filesystem: Filesystem, device: &Path) -> Result<String, CommandError> {
    match filesystem {
        Filesystem::Ext4 => Ok(run(&["e2fsck", "-f", "-y"], device)?.1),
        Filesystem::Xfs => {
            // Only the kernel can replay the log. If it cannot, the log has to go.
            let _ = super::FilesystemContext::load(filesystem.name(), device, &["nouuid".into()]);
            match run(&["xfs_repair"], device)? {
                (XFS_DIRTY_LOG, _) => Ok(run(&["xfs_repair", "-L"], device)?.1),
                (_, output) => Ok(output),
            }
        }
        Filesystem::Btrfs => {
            let (_, output) = run(&["btrfs", "rescue", "super-recover", "-y"], device)?;
            if check(filesystem, device)?.0 == Verdict::Clean {
                return Ok(output);
            }
            Ok(output + &run(&["btrfs", "check", "--repair", "--force"], device)?.1)
        }
    }
}

/// What a tool printed, less the lines that only say how far it has come.
pub fn without_progress(output: &str) -> String {
    let is_progress =
        |line: &&str| ["e2fsck 1", "Pass ", "Phase ", "- ", "["].iter().any(|start| line.starts_with(start));
    output.lines().map(str::trim).filter(|line| !is_progress(line)).collect::<Vec<_>>().join("\n")
}
