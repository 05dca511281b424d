//! The repair of an ext4 that is safe with nobody watching, made so that a crash cannot leave it half done.
//!
//! e2fsck writes each block to its undo file before it changes that block, but does not flush in
//! between. So the file is made synchronous.

use std::{fs::File, os::unix::fs::FileExt, path::Path, process::Command};

use nix::errno::Errno;

use super::{CommandError, check::DEADLINE, ext4_layout::Layout};
use crate::linux::{Doing, SysError, command, durable, extents};

const UNDO_MAGIC: &[u8] = b"E2UNDO02";
/// The bits of e2fsck's exit status.
const MENDED: i32 = 1 | 2;
const LEFT_ERRORS: i32 = 4;

pub enum Preened {
    /// With what e2fsck printed.
    Sound(String),
    /// All is as it was.
    NeedsPerson(String),
    /// For the undo file, or for a thin volume's blocks. All is as it was.
    NoRoom,
}

/// Whether the superblock of a mounted filesystem says that it must be checked.
pub fn is_asked_for(device: &Path) -> Result<bool, SysError> {
    Ok(Layout::read(device)?.has_errors())
}

/// With no undo file, what e2fsck has mended before it stops stays mended.
pub fn preen(device: &Path, undo: Option<&Path>) -> Result<Preened, CommandError> {
    let mut e2fsck = Command::new("e2fsck");
    e2fsck.args(["-f", "-p"]).arg(device);
    if let Some(undo) = undo {
        let file = match durable::private_file(undo) {
            Err(error) if error.is(Errno::ENOSPC) => return Ok(Preened::NoRoom),
            other => other?,
        };
        match extents::add_flag(&file, rustix::fs::IFlags::SYNC) {
            // Such as tmpfs, which outlasts no power cut anyway.
            Err(Errno::ENOTTY | Errno::EOPNOTSUPP) => {}
            other => other.at("prepare", undo)?,
        }
        durable::sync_parent(undo)?;
        e2fsck.arg("-z").arg(undo);
    }
    match command::run(&mut e2fsck, DEADLINE) {
        Ok(output) | Err(CommandError::Failed { code: ..=MENDED, output, .. }) => {
            durable::sync(device).and_then(|()| undo.map_or(Ok(()), durable::remove))?;
            Ok(Preened::Sound(findings(&output, device)))
        }
        Err(error) => {
            undo.map_or(Ok(()), |undo| roll_back(device, undo))?;
            match error {
                CommandError::Failed { output, .. } if output.contains(Errno::ENOSPC.desc()) => Ok(Preened::NoRoom),
                CommandError::Failed { code, output, .. } if code & LEFT_ERRORS != 0 => {
                    Ok(Preened::NeedsPerson(findings(&output, device)))
                }
                other => Err(other),
            }
        }
    }
}

/// Without the lines about the undo file, and the device's name before each.
fn findings(output: &str, device: &Path) -> String {
    let lines = output.lines().filter(|line| !line.contains("e2undo") && !line.contains("can be undone"));
    lines.collect::<Vec<_>>().join("\n").replace(&format!("{}: ", device.display()), "")
}

/// Undoes a repair that was cut short, if there was one. Can itself be cut short and repeated.
pub fn roll_back(device: &Path, undo: &Path) -> Result<(), SysError> {
    let Some(file) = File::open(undo).if_present("open", undo)? else { return Ok(()) };
    match last_superblock(&file).at("read", undo)? {
        None => {}
        // Old metadata would wreck a filesystem that someone has mended or used by hand meanwhile.
        Some(then) if Layout::read(device)?.was_used_or_checked_since(&then) => {
            tracing::warn!(
                ?device,
                "dropping an undo file, since the filesystem was used or checked after it was written"
            );
        }
        Some(_) => {
            tracing::warn!(?device, "undoing an unfinished repair");
            let e2undo =
                |flags: &[&str]| command::run(Command::new("e2undo").args(flags).arg(undo).arg(device), DEADLINE);
            // The superblock no longer matches if the repair was cut off just after writing it.
            e2undo(&[]).or_else(|_| e2undo(&["-f"])).at("undo the repair of", device)?;
            durable::sync(device)?;
        }
    }
    durable::remove(undo)
}

/// The superblock as e2fsck last saw it. `None` if it had not begun to write.
fn last_superblock(undo: &File) -> std::io::Result<Option<Layout>> {
    let (mut magic, mut place, mut block_size, mut superblock) = ([0; 8], [0; 8], [0; 4], [0; 1024]);
    if undo.read_at(&mut magic, 0)? < magic.len() || magic != UNDO_MAGIC {
        return Ok(None);
    }
    undo.read_exact_at(&mut place, 16)?;
    undo.read_exact_at(&mut block_size, 32)?;
    // It is written just after the header, so it may be missing yet.
    undo.read_at(&mut superblock, u64::from_le_bytes(place).saturating_mul(u32::from_le_bytes(block_size).into()))?;
    Ok(Some(Layout::from(superblock)))
}
