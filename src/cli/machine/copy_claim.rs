//! `berth copy-claim`, which the pod of an import runs.

use std::{
    fs::{self, File},
    io::{Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use clap::Args;

use super::Outcome;
use crate::{
    linux::{Doing, command},
    volume::Bytes,
};

const DEADLINE: Duration = Duration::from_secs(7 * 86_400);
const CHUNK: usize = 1 << 20;
const MOST_SHOWN: usize = 5;

#[derive(Args)]
pub struct CopyArgs {
    /// A directory, or a block device
    from: PathBuf,
    to: PathBuf,
    /// Only compare
    #[arg(long)]
    check: bool,
}

pub fn run(CopyArgs { from, to, check }: &CopyArgs) -> Outcome {
    if from.is_dir() { files(from, to, *check) } else { blocks(from, to, *check) }
}

fn files(from: &Path, to: &Path, check: bool) -> Outcome {
    let mut rsync = Command::new("rsync");
    rsync.args(["--archive", "--hard-links", "--acls", "--xattrs", "--sparse", "--numeric-ids", "--delete"]);
    // A label belongs to its mount, and the system's attributes are the ACLs.
    rsync.args(["--modify-window=-1", "--filter=-x security.selinux", "--filter=-x system.*"]);
    // initdb would stop at it.
    if fs::read_dir(from.join("lost+found")).is_ok_and(|mut entries| entries.next().is_none()) {
        rsync.arg("--exclude=/lost+found");
    }
    if check {
        rsync.args(["--dry-run", "--checksum", "--itemize-changes"]);
    }
    let [from_dir, to_dir] = [from, to].map(|dir| std::path::absolute(dir).map(|dir| dir.join("")));
    let output = command::run(rsync.arg(from_dir?).arg(to_dir?), DEADLINE)?;
    if check && !output.is_empty() {
        return Err(format!("the copy differs: {:?}", output.lines().take(MOST_SHOWN).collect::<Vec<_>>()).into());
    }
    Ok(nix::unistd::syncfs(File::open(to).at("open", to)?).at("flush", to)?)
}

/// Writes only what differs, so that a thin volume keeps the holes.
fn blocks(from: &Path, to: &Path, check: bool) -> Outcome {
    let (mut source, mut target) =
        (File::open(from).at("open", from)?, File::options().read(true).write(!check).open(to).at("open", to)?);
    let (size, room) = (source.seek(SeekFrom::End(0))?, target.seek(SeekFrom::End(0))?);
    if size > room {
        return Err(format!("the source has {}, and the new volume only {}", Bytes(size), Bytes(room)).into());
    }
    let (mut wanted, mut present) = (vec![0; CHUNK], vec![0; CHUNK]);
    for offset in (0..size).step_by(CHUNK) {
        let length = usize::try_from(size - offset).unwrap_or(CHUNK).min(CHUNK);
        let (wanted, present) = (&mut wanted[..length], &mut present[..length]);
        source.read_exact_at(wanted, offset).at("read", from)?;
        target.read_exact_at(present, offset).at("read", to)?;
        match (wanted == present, check) {
            (true, _) => {}
            (false, true) => return Err(format!("the copy differs in the MiB at {}", Bytes(offset)).into()),
            (false, false) => target.write_all_at(wanted, offset).at("write", to)?,
        }
    }
    Ok(target.sync_all().at("flush", to)?)
}
