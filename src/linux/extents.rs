//! Reserves, shares and compares a file's blocks.

use std::{fs::File, ops::Range};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
    sys::statfs::{BTRFS_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs},
};

use rustix::fs::{IFlags, ioctl_ficlone, ioctl_getflags, ioctl_setflags};

use super::{
    BlockMap, MapProgress,
    image::SECTOR,
    sys::{self, Extent},
};
use crate::volume::Bytes;

const ANY_END: u64 = i64::MAX.unsigned_abs();
/// Mapping so many takes a millisecond or two.
const EXTENTS_PER_REPORT: usize = 512;
/// They take 20 MB.
const MOST_EARLY_EXTENTS: usize = 500_000;

/// Allocates every block below `size`, and leaves the file's length and content as they are.
///
/// Only the holes are asked for: XFS wants free space for the whole range, allocated or not.
pub fn reserve(file: &File, size: Bytes) -> nix::Result<()> {
    holes(file, size.0)?.into_iter().try_for_each(|hole| {
        let (start, length) = (Bytes(hole.start).signed(), Bytes(hole.end - hole.start).signed());
        fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, length)
    })
}

pub fn punch_hole(file: &File, range: &Range<u64>) -> nix::Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(file, flags, Bytes(range.start).signed(), Bytes(range.end - range.start).signed())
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
        add_flag(file, IFlags::NOCOW)?;
    }
    Ok(())
}

pub fn is_overwritten_in_place(file: &File) -> nix::Result<bool> {
    Ok(!is_on_btrfs(file)? || ioctl_getflags(file).map_err(sys::errno)?.contains(IFlags::NOCOW))
}

/// As `chattr` does.
pub fn add_flag(file: &File, flag: IFlags) -> nix::Result<()> {
    ioctl_getflags(file).and_then(|flags| ioctl_setflags(file, flags | flag)).map_err(sys::errno)
}

/// Makes `to` share all blocks of `from`, at one point in time: the kernel holds back writes meanwhile.
pub fn reflink(from: &File, to: &File) -> nix::Result<()> {
    ioctl_ficlone(to, from).map_err(sys::errno)
}

/// The same for one range, in place of what `to` had there.
pub fn reflink_range(from: &File, to: &File, range: Range<u64>) -> nix::Result<()> {
    sys::clone_range(from, to, range)
}

/// The same from `start`, if both have the same bytes there. The kernel holds back writes from its comparison on.
pub fn deduplicate(from: &File, start: u64, to: &File, range: Range<u64>) -> nix::Result<bool> {
    Ok(sys::dedupe_range(from, start, to, range)? > 0)
}

/// The offsets of the steps that are wholly written and lie in at least `fewest` places, each with that number.
pub fn fragmented_steps(file: &File, step: u64, fewest: usize) -> nix::Result<Vec<(u64, usize)>> {
    // The places are those of the step that the last extent ended in. `None` if that has a gap.
    let (mut found, mut places, mut ends) = (Vec::new(), None, (0, 0));
    for extent in extents(file, 0..ANY_END, false).filter(is_data) {
        let Extent { in_file, on_disk, .. } = extent?;
        let (follows, is_adjacent) = (in_file.start == ends.0, on_disk.start == ends.1);
        places = match in_file.start % step {
            0 => Some(1),
            _ => places.filter(|_| follows).map(|places| places + usize::from(!is_adjacent)),
        };
        let offset = in_file.start / step * step;
        if in_file.end >= offset + step {
            found.extend(places.replace(1).filter(|places| *places >= fewest).map(|places| (offset, places)));
        }
        ends = (in_file.end, on_disk.end);
    }
    Ok(found)
}

/// Whether it has neither a hole nor merely reserved blocks in `range`.
pub fn is_written(file: &File, range: Range<u64>) -> nix::Result<bool> {
    let reach = |position, extent: nix::Result<Extent>| {
        extent.map(|it| if it.in_file.start <= position { it.in_file.end } else { position })
    };
    Ok(extents(file, range.clone(), false).filter(is_data).try_fold(range.start, reach)? >= range.end)
}

fn is_data(extent: &nix::Result<Extent>) -> bool {
    !extent.as_ref().is_ok_and(|extent| extent.is_unwritten)
}

/// How far into `range` one batch of extents reaches.
pub fn end_of_batch(file: &File, range: Range<u64>) -> nix::Result<u64> {
    let batch = sys::next_extents(file, range.start, range.end - range.start, false)?;
    let end = batch.get(sys::EXTENTS_PER_CALL as usize - 1).map(|last| last.in_file.end);
    Ok(end.filter(|end| *end > range.start).map_or(range.end, |end| end.min(range.end)))
}

/// Where on the disk the blocks lie that the file shares.
pub fn shared(file: &File) -> nix::Result<Vec<Range<u64>>> {
    let mut shared = Vec::new();
    for extent in extents(file, 0..ANY_END, false) {
        shared.extend(Some(extent?).filter(|extent| extent.is_shared).map(|extent| extent.on_disk));
    }
    Ok(shared)
}

/// The first extents of a file that nothing writes to, read before anyone waits for its `differences`.
#[derive(Default)]
pub struct EarlyMap(Vec<Extent>);

impl EarlyMap {
    pub fn read(file: &File, goes_on: &dyn Fn() -> bool) -> nix::Result<Self> {
        let counted = extents(file, 0..ANY_END, true).filter(is_data).take(MOST_EARLY_EXTENTS).zip(0_usize..);
        let wanted = counted.take_while(|(_, count)| !count.is_multiple_of(EXTENTS_PER_REPORT) || goes_on());
        wanted.map(|(extent, _)| extent).collect::<Result<_, _>>().map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn with_rest(self, file: &File) -> impl Iterator<Item = nix::Result<Extent>> {
        let rest = self.0.last().map_or(0, |last| last.in_file.end)..ANY_END;
        self.0.into_iter().map(Ok).chain(extents(file, rest, true).filter(is_data))
    }
}

/// Where two files that nothing writes to may differ, and whether they share any block.
///
/// `early` is of the first, and counts while its test holds.
pub fn differences(
    files: [&File; 2],
    early: Option<(EarlyMap, impl Fn() -> bool)>,
    progress: MapProgress,
) -> nix::Result<(BlockMap, bool)> {
    let (mut early, still_counts) = early.unzip();
    let (mut changed, mut is_any_shared) = (BlockMap::with_grain(SECTOR as u64), false);
    // A tool such as xfs_fsr may have moved the first file since, and left the other to overwrite those blocks in place.
    let is_certain = |other: &Extent| still_counts.as_ref().is_none_or(|test| other.is_shared && test());
    // A balance can give one file's address to the other between two looks, but hardly twice.
    let looks = if is_on_btrfs(files[0])? { 2 } else { 1 };
    for _ in 0..looks {
        // In one thread: two would take turns at XFS's lock on the allocation group, which is far slower.
        let mut maps = files.map(|file| early.take().unwrap_or_default().with_rest(file));
        let (mut current, mut position) = ([maps[0].next().transpose()?, maps[1].next().transpose()?], 0);
        let boundary = |extent: &Extent, position| {
            [extent.in_file.start, extent.in_file.end].into_iter().find(|at| *at > position)
        };
        for count in 1_usize.. {
            let Some(end) = current.iter().flatten().filter_map(|extent| boundary(extent, position)).min() else {
                break;
            };
            let shift =
                |extent: &Extent| (!extent.is_opaque).then(|| extent.on_disk.start.wrapping_sub(extent.in_file.start));
            match current.each_ref().map(|extent| extent.as_ref().filter(|extent| extent.in_file.start <= position)) {
                [None, None] => {}
                [Some(one), Some(other)] if shift(one).is_some() && shift(one) == shift(other) && is_certain(other) => {
                    is_any_shared = true
                }
                _ => changed.add(position..end),
            }
            position = end;
            if looks == 1 && is_any_shared && count.is_multiple_of(EXTENTS_PER_REPORT) {
                progress(&mut changed, position);
            }
            for (extent, map) in current.iter_mut().zip(&mut maps) {
                while extent.as_ref().is_some_and(|extent| extent.in_file.end <= position) {
                    *extent = map.next().transpose()?;
                }
            }
        }
    }
    Ok((changed, is_any_shared))
}

fn holes(file: &File, end: u64) -> nix::Result<Vec<Range<u64>>> {
    let (mut holes, mut position) = (Vec::new(), 0);
    for extent in extents(file, 0..end, false) {
        let extent = extent?.in_file;
        holes.push(position..extent.start.min(end));
        position = position.max(extent.end);
    }
    holes.push(position..end);
    holes.retain(|hole| !hole.is_empty());
    Ok(holes)
}

/// Stop at the first error.
fn extents(file: &File, range: Range<u64>, flush: bool) -> impl Iterator<Item = nix::Result<Extent>> {
    let (mut position, end, mut batch) = (range.start, range.end, Vec::new().into_iter());
    std::iter::from_fn(move || {
        if batch.len() == 0 && position < end {
            batch = match sys::next_extents(file, position, end - position, flush) {
                // With no extent map (tmpfs), all of it counts as a hole.
                Err(Errno::EOPNOTSUPP) => return None,
                Err(error) => return Some(Err(error)),
                Ok(extents) => extents.into_iter(),
            };
            position = batch.as_slice().last().map(|last| last.in_file.end).filter(|next| *next > position)?;
        }
        batch.next().map(Ok)
    })
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, env, os::unix::fs::FileExt};

    use super::*;

    #[test]
    fn an_early_map_that_was_cut_short_is_completed_with_no_gap_or_repeat() {
        // Beside the program, since a temporary directory in memory has no extents.
        let file = tempfile::tempfile_in(env::current_exe().unwrap().parent().unwrap()).unwrap();
        let written: Vec<_> = (0..1200).map(|index| index << 17..(index << 17) + (1 << 16)).collect();
        written.iter().for_each(|range| file.write_all_at(&[1; 1 << 16], range.start).unwrap());
        let is_first = Cell::new(true);
        let early = EarlyMap::read(&file, &|| is_first.replace(false)).unwrap();
        assert_eq!(early.count(), EXTENTS_PER_REPORT);
        let whole = |map: EarlyMap| map.with_rest(&file).map(|extent| extent.unwrap().in_file).collect::<Vec<_>>();
        let fresh = whole(EarlyMap::default());
        assert!(fresh.len() >= written.len());
        assert_eq!(whole(early), fresh);
    }
}
