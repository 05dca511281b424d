//! Reserves and shares a file's blocks.

use std::{fs::File, ops::Range};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
    sys::statfs::{BTRFS_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs},
};

use super::sys;
use crate::volume::Bytes;

/// Allocates every block below `size`, and leaves the file's length and content as they are.
///
/// Only the holes are asked for: XFS wants free space for the whole range, allocated or not.
pub fn reserve(file: &File, size: Bytes) -> nix::Result<()> {
    holes(file, size.0)?.into_iter().try_for_each(|hole| {
        let (start, length) = (Bytes(hole.start).signed(), Bytes(hole.end - hole.start).signed());
        fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, length)
    })
}

pub fn is_on_btrfs(file: &File) -> nix::Result<bool> {
    Ok(fstatfs(file)?.filesystem_type() == BTRFS_SUPER_MAGIC)
}

/// By default XFS takes 32 blocks to overwrite one that is shared.
pub fn overwrite_block_by_block(file: &File) -> nix::Result<()> {
    let stats = fstatfs(file)?;
    if stats.filesystem_type() == XFS_SUPER_MAGIC {
        sys::xfs_set_overwrite_unit(file, stats.block_size().try_into().map_err(|_| Errno::EINVAL)?)?;
    }
    Ok(())
}

/// On btrfs an overwrite would take a new block, outside the reservation. The file must be empty.
pub fn overwrite_in_place(file: &File) -> nix::Result<()> {
    if is_on_btrfs(file)? {
        sys::add_file_flag(file, sys::FileFlag::NoCopyOnWrite)?;
    }
    Ok(())
}

pub fn is_overwritten_in_place(file: &File) -> nix::Result<bool> {
    Ok(!is_on_btrfs(file)? || sys::has_file_flag(file, sys::FileFlag::NoCopyOnWrite)?)
}

/// Makes `to` share all blocks of `from`, at one point in time: the kernel holds back writes meanwhile.
pub fn reflink(from: &File, to: &File) -> nix::Result<()> {
    sys::reflink(from, to)
}

/// Where on the disk the blocks lie that the file shares.
pub fn shared(file: &File) -> nix::Result<Vec<Range<u64>>> {
    let mut shared = Vec::new();
    visit(file, i64::MAX.unsigned_abs(), |extent| shared.extend(extent.is_shared.then_some(extent.on_disk)))?;
    Ok(shared)
}

fn holes(file: &File, end: u64) -> nix::Result<Vec<Range<u64>>> {
    let (mut holes, mut position) = (Vec::new(), 0);
    visit(file, end, |extent| {
        holes.push(position..extent.in_file.start.min(end));
        position = position.max(extent.in_file.end);
    })?;
    holes.push(position..end);
    holes.retain(|hole| !hole.is_empty());
    Ok(holes)
}

fn visit(file: &File, end: u64, mut each: impl FnMut(sys::Extent)) -> nix::Result<()> {
    let mut position = 0;
    while position < end {
        let extents = match sys::next_extents(file, position, end - position) {
            // With no extent map (tmpfs), all of it counts as a hole.
            Err(Errno::EOPNOTSUPP) => break,
            other => other?,
        };
        let Some(next) = extents.last().map(|last| last.in_file.end).filter(|next| *next > position) else { break };
        position = next;
        extents.into_iter().for_each(&mut each);
    }
    Ok(())
}
