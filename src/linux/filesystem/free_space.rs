//! The blocks that a filesystem does not use, according to its own tools.
//!
//! Its word counts only if it is clean: a journal that awaits replay may claim blocks that look free.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead},
    os::unix::fs::MetadataExt,
    path::Path,
    process::Command,
    time::Duration,
};

use super::btrfs_identity::SUPERBLOCKS;
use crate::{
    linux::{BlockMap, Doing, SysError, command, image::Image, sys},
    volume::{AccessType, Bytes, Filesystem, KernelVersion, Volume},
};

const DEADLINE: Duration = Duration::from_secs(300);
/// Bounds a command line. With more, the count is off, and the volume is read throughout.
const MOST_XFS_GROUPS: u64 = 4096;
/// Until then, a frozen XFS may keep the question waiting.
const XFS_ANSWERS_FROZEN: KernelVersion = KernelVersion(5, 15);

/// A damaged filesystem may take blocks for free that hold data. A copy does not see an encrypted one.
fn if_sound(volume: &Volume, ask: impl FnOnce(Filesystem) -> Result<Option<BlockMap>, SysError>) -> Option<BlockMap> {
    let (AccessType::Mount(kind), None, false) = (volume.kind, &volume.filesystem.damage, volume.is_encrypted()) else {
        return None;
    };
    ask(kind).inspect_err(|error| tracing::warn!(%error, "free blocks are read too")).ok()?
}

/// All of `volume` but the free blocks. `None` where those are unknown. Nothing may write to the image.
pub fn used_at_rest(image: &Image, volume: &Volume) -> Option<BlockMap> {
    if_sound(volume, |kind| {
        image.drop_cache()?;
        used_blocks(kind, &image.path, Bytes(image.length()?).min(volume.size))
    })
}

/// The same as the kernel has it. It holds only while the filesystem is frozen.
pub fn used_while_mounted(mount: &Path, volume: &Volume) -> Option<BlockMap> {
    if_sound(volume, |kind| {
        if kind == Filesystem::Btrfs || (kind == Filesystem::Xfs && super::kernel_version() < XFS_ANSWERS_FROZEN) {
            return Ok(None);
        }
        let (root, mut map) = (File::open(mount).at("open", mount)?, BlockMap::all(volume.size.0));
        let device = root.metadata().at("inspect", mount)?.dev();
        sys::free_ranges(&root, device, |free| map.remove(free)).at("find the free blocks of", mount)?;
        Ok(Some(map))
    })
}

fn used_blocks(filesystem: Filesystem, device: &Path, size: Bytes) -> Result<Option<BlockMap>, SysError> {
    let mut map = BlockMap::all(size.0);
    let is_known = match filesystem {
        Filesystem::Ext4 => ask_ext4(device, &mut map),
        Filesystem::Xfs => ask_xfs(device, &mut map),
        Filesystem::Btrfs => ask_btrfs(device, &mut map),
    };
    Ok(is_known.at("find the free blocks of", device)?.then_some(map))
}

/// A tool's report: named values, and then free blocks.
struct Listing<'a> {
    map: &'a mut BlockMap,
    values: HashMap<String, String>,
    free_blocks: u64,
}

fn number(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}

impl<'a> Listing<'a> {
    fn new(map: &'a mut BlockMap) -> Self {
        Self { map, values: HashMap::new(), free_blocks: 0 }
    }

    fn text(&self, name: &str) -> io::Result<&str> {
        self.values.get(name).map(|value| value.trim()).ok_or_else(|| io::Error::other(format!("{name} is not given")))
    }

    fn free(&mut self, first: u64, count: u64, block_size: &str) -> io::Result<()> {
        let size = number(self.text(block_size)?)?;
        self.map.remove(first.saturating_mul(size)..first.saturating_add(count).saturating_mul(size));
        self.free_blocks = self.free_blocks.saturating_add(count);
        Ok(())
    }
}

/// These programs go on past damage, and tell of it only on stderr.
fn read_without_complaint<T>(program: Command, read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>) -> io::Result<T> {
    let (value, complaints) = command::run_reading(program, DEADLINE, read)?;
    if complaints.is_empty() { Ok(value) } else { Err(io::Error::other(complaints)) }
}

fn ask_ext4(device: &Path, map: &mut BlockMap) -> io::Result<bool> {
    let (mut listing, mut dump) = (Listing::new(map), Command::new("dumpe2fs"));
    dump.arg(device);
    command::run_reading(dump, DEADLINE, |report| {
        // A label need not be UTF-8.
        for line in report.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match line.split_once(':') {
                Some(("  Free blocks", ranges)) => {
                    for range in ranges.split(',').filter(|range| !range.trim().is_empty()) {
                        let (first, last) = range.split_once('-').unwrap_or((range, range));
                        let (first, last) = (number(first)?, number(last)?);
                        listing.free(first, last.saturating_add(1).saturating_sub(first), "Block size")?;
                    }
                }
                Some((name, value)) if !name.starts_with("Group") => {
                    _ = listing.values.insert(name.into(), value.into())
                }
                _ => {}
            }
        }
        Ok(())
    })?;
    Ok(listing.text("Filesystem state")? == "clean"
        && !listing.text("Filesystem features")?.contains("needs_recovery")
        && listing.free_blocks == number(listing.text("Free blocks")?)?)
}

/// A frozen XFS leaves its log dirty, but with nothing in it besides the superblock.
fn replay_takes_no_blocks(log: &mut dyn BufRead) -> io::Result<bool> {
    let mut lines = log.lines().map_while(Result::ok).skip_while(|line| !line.contains("state:"));
    if lines.next().is_some_and(|state| state.contains("<CLEAN>")) {
        return Ok(true);
    }
    let mut has_superblock = false;
    for line in lines {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["SUPER", "Block", "Buffer:"] => has_superblock = true,
            [] | ["LOG", "REC", ..] | ["TRANS:", ..] | ["BUF:", _, "start", "blkno:0x0", ..] => {}
            ["BUF:", count, ..] if count.starts_with("cnt:") => {}
            [rule] if rule.starts_with("===") => {}
            _ => return Ok(false),
        }
    }
    Ok(has_superblock)
}

fn ask_xfs(device: &Path, map: &mut BlockMap) -> io::Result<bool> {
    let mut print = Command::new("xfs_logprint");
    print.arg("-t").arg(device);
    if !read_without_complaint(print, replay_takes_no_blocks)? {
        return Ok(false);
    }
    let debugger = || {
        let mut debugger = Command::new("xfs_db");
        debugger.arg("-r").arg(device);
        debugger
    };
    let (mut listing, mut list) = (Listing::new(map), debugger());
    list.args(["-c", "sb 0", "-c", "print blocksize agblocks agcount", "-c", "freesp -d"]);
    read_without_complaint(list, |report| {
        for line in report.lines() {
            match line?.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "=", value] => _ = listing.values.insert(name.into(), value.into()),
                // A heading, and the histogram at the end, which has more columns in newer versions.
                ["agno", ..] | [_, _, _, _, _, ..] => {}
                [group, block, count] => {
                    let group_start = number(group)?.saturating_mul(number(listing.text("agblocks")?)?);
                    listing.free(group_start.saturating_add(number(block)?), number(count)?, "blocksize")?;
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    })?;
    // Each group's header counts its free blocks. The superblock of a frozen XFS counts too few.
    let mut count = debugger();
    for group in 0..number(listing.text("agcount")?)?.min(MOST_XFS_GROUPS) {
        count.args(["-c", &format!("agf {group}"), "-c", "print freeblks flcount"]);
    }
    let counted = read_without_complaint(count, |report| {
        report.lines().try_fold(0u64, |sum, line| {
            Ok(sum.saturating_add(number(line?.split_once(" = ").ok_or(io::ErrorKind::InvalidData)?.1)?))
        })
    })?;
    Ok(listing.free_blocks == counted)
}

/// Free is what lies in no chunk.
fn ask_btrfs(device: &Path, map: &mut BlockMap) -> io::Result<bool> {
    let inspect = |words: &[&str]| {
        let mut btrfs = Command::new("btrfs");
        btrfs.arg("inspect-internal").args(words).arg(device);
        btrfs
    };
    let mut superblock = Listing::new(map);
    read_without_complaint(inspect(&["dump-super"]), |report| {
        for line in report.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            superblock.values.extend(line.split_once('\t').map(|(name, value)| (name.into(), value.into())));
        }
        Ok(())
    })?;
    if (superblock.text("log_root")?, superblock.text("num_devices")?) != ("0", "1") {
        return Ok(false);
    }
    let in_chunks = number(superblock.text("dev_item.bytes_used")?)?;
    let length = number(superblock.text("dev_item.total_bytes")?)?;

    // The first MiB is kept for boot loaders.
    map.remove(Bytes::mebi(1).0..length);
    for start in SUPERBLOCKS.into_iter().filter(|start| *start < length) {
        map.add(start..start + 1);
    }
    let found = read_without_complaint(inspect(&["dump-tree", "--noscan", "-t", "device"]), |report| {
        let (mut start, mut found) = (None, 0u64);
        for line in report.lines() {
            match line?.split_whitespace().collect::<Vec<_>>()[..] {
                ["item", _, "key", _, "DEV_EXTENT", offset, ..] => start = Some(number(offset.trim_end_matches(')'))?),
                ["chunk_objectid", .., "length", length] => {
                    let (start, length) = (start.take().ok_or(io::ErrorKind::InvalidData)?, number(length)?);
                    map.add(start..start.saturating_add(length));
                    found = found.saturating_add(length);
                }
                _ => {}
            }
        }
        Ok(found)
    })?;
    Ok(found == in_chunks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{linux::filesystem::format, volume::MkfsOptions};

    const SIZE: Bytes = Bytes::mebi(400);

    fn is_trusted_after(filesystem: Filesystem, program: &str, flags: &[&str]) -> bool {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(SIZE.0).unwrap();
        format(filesystem, image.path(), &MkfsOptions::default(), true).unwrap();
        command::run(Command::new(program).args(flags).arg(image.path()), DEADLINE).unwrap();
        matches!(used_blocks(filesystem, image.path(), SIZE), Ok(Some(_)))
    }

    #[test]
    fn an_ext4_in_any_doubt_is_not_believed() {
        let is_trusted = |request| is_trusted_after(Filesystem::Ext4, "debugfs", &["-w", "-R", request]);
        assert!(is_trusted("mkdir sound"));
        for harm in ["feature needs_recovery", "ssv state 0", "ssv state 3", "freeb 1", "set_bg 0 block_bitmap_csum 7"]
        {
            assert!(!is_trusted(harm), "{harm}");
        }
    }

    #[test]
    fn an_xfs_in_any_doubt_is_not_believed() {
        let is_trusted = |requests: &[&str]| {
            let flags: Vec<_> = ["-x"].into_iter().chain(requests.iter().flat_map(|request| ["-c", request])).collect();
            is_trusted_after(Filesystem::Xfs, "xfs_db", &flags)
        };
        assert!(is_trusted(&["sb 0"]));
        assert!(!is_trusted(&["agf 1", "addr bnoroot", "write -c recs[1].startblock 1"]));
        assert!(!is_trusted(&["agf 2", "write -d freeblks 7"]));
    }

    #[test]
    fn a_damaged_btrfs_is_not_believed() {
        assert!(is_trusted_after(Filesystem::Btrfs, "sh", &["-c", ":"]));
        // The trees that mkfs writes lie here, after the chunk tree.
        let erase = r#"dd if=/dev/zero of="$0" bs=1M seek=37 count=100 conv=notrunc"#;
        assert!(!is_trusted_after(Filesystem::Btrfs, "sh", &["-c", erase]));
    }
}
