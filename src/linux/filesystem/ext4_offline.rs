//! Grows an unmounted ext4 so that a crash cannot ruin it.
//!
//! resize2fs has no journal, and its own undo file does not survive a power cut. So the blocks it
//! may overwrite are saved durably first, and whoever finds that file puts them back.
//!
//! The file is a list of entries: a block number (8 bytes, little-endian), then the block. A block
//! of zeros has the number's top bit set and no content.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    process::Command,
    time::Duration,
};

use nix::libc;

use super::{
    CommandError,
    ext4_layout::{BLOCK, Layout},
};
use crate::{
    linux::{Doing, SysError, command, durable},
    volume::Bytes,
};

const DEADLINE: Duration = Duration::from_secs(3600);
const ZEROS_FLAG: u64 = 1 << 63;

type Block = [u8; 4096];
const ZEROS: Block = [0; 4096];

/// For a filesystem that was just checked. After an error, call `roll_back` before it is used.
pub fn grow(device: &Path, size: Bytes, undo: &Path) -> Result<(), CommandError> {
    let layout = Layout::read(device)?;
    durable::replace_with(undo, |file| save(&layout, device, size, file).at("save the metadata of", device))?;
    // resize2fs 1.47 wrecks a filesystem whose reserved descriptor blocks run out in mid-step.
    if let Some(limit) = layout.in_place_limit().filter(|limit| layout.size() < *limit && *limit < size) {
        command::run(Command::new("resize2fs").arg(device).arg(format!("{}K", limit.0 >> 10)), DEADLINE)?;
    }
    command::run(Command::new("resize2fs").arg(device), DEADLINE)?;
    if !layout.grows_in_place(size) {
        command::run(Command::new("e2fsck").args(["-f", "-n"]).arg(device), DEADLINE)?;
    }
    durable::sync(device)?;
    Ok(durable::remove(undo)?)
}

/// Undoes a growth that was cut short, if there was one. Can itself be cut short and repeated.
pub fn roll_back(device: &Path, undo: &Path) -> Result<(), SysError> {
    let Some(saved) = File::open(undo).if_present("open", undo)? else { return Ok(()) };
    let mut saved = BufReader::new(saved);
    let first = next_entry(&mut saved).at("read", undo)?;
    let before = first.and_then(|(_, block)| Layout::from_block_zero(&block));
    // Old metadata would wreck a filesystem that someone has mended and used by hand meanwhile.
    let now = Layout::read(device)?;
    let mounts = before.as_ref().and_then(Layout::last_mount).zip(now.last_mount());
    if mounts.is_some_and(|((old_id, old_time), (id, time))| old_id == id && old_time != time) {
        tracing::warn!(?device, "dropping an undo file, since the filesystem was mounted after it was written");
    } else {
        tracing::warn!(?device, "undoing an unfinished growth");
        restore(saved, device).at("restore the metadata of", device)?;
    }
    durable::remove(undo)
}

fn save(layout: &Layout, device: &Path, size: Bytes, undo: &mut File) -> io::Result<()> {
    let device = File::open(device)?;
    let mut undo = BufWriter::new(undo);
    let mut block = ZEROS;
    for number in layout.blocks_at_risk(&device, size)?.into_iter().flatten() {
        device.read_exact_at(&mut block, number * BLOCK)?;
        if block == ZEROS {
            undo.write_all(&(number | ZEROS_FLAG).to_le_bytes())?;
        } else {
            undo.write_all(&number.to_le_bytes())?;
            undo.write_all(&block)?;
        }
    }
    undo.flush()
}

fn next_entry(saved: &mut BufReader<File>) -> io::Result<Option<(u64, Block)>> {
    if saved.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (mut number, mut block) = ([0; 8], ZEROS);
    saved.read_exact(&mut number)?;
    let number = u64::from_le_bytes(number);
    if number & ZEROS_FLAG == 0 {
        saved.read_exact(&mut block)?;
    }
    Ok(Some((number & !ZEROS_FLAG, block)))
}

fn restore(mut saved: BufReader<File>, device: &Path) -> io::Result<()> {
    // O_EXCL fails while the filesystem is mounted anywhere.
    let device = File::options().read(true).write(true).custom_flags(libc::O_EXCL).open(device)?;
    saved.rewind()?;
    let mut current = ZEROS;
    while let Some((number, block)) = next_entry(&mut saved)? {
        let offset = number.saturating_mul(BLOCK);
        device.read_exact_at(&mut current, offset)?;
        // Writing only what changed keeps a thin volume thin.
        if current != block {
            device.write_all_at(&block, offset)?;
        }
    }
    device.sync_all()
}
