//! A volume's bytes, in a file or on a device, read and written past the page cache.

use std::{
    fs::File,
    ops::{DerefMut, Range},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::{Advice, MmapMut};
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, PosixFadviseAdvice, posix_fadvise},
    libc,
    unistd::{Whence, linkat, lseek},
};

use super::{BlockMap, Doing, SysError, aio};
use crate::volume::Bytes;

/// Direct I/O wants offsets, lengths and addresses in whole sectors.
pub const SECTOR: usize = 4096;
pub const LARGEST_IO: usize = 1 << 20;
/// Shorter runs of zeros are copied, since skipping them would cost more in small writes.
pub const GRAIN: usize = 64 << 10;

const HUGE_PAGE: usize = 2 << 20;

/// Memory for one direct read or write.
pub struct Buffer(Box<dyn DerefMut<Target = [u8]> + Send + Sync>);

impl Default for Buffer {
    fn default() -> Self {
        Self(Box::new(vec![0; LARGEST_IO + SECTOR]))
    }
}

impl Buffer {
    /// In one huge page, if the kernel has one. A disk takes that as one segment, and small pages as 256.
    pub fn contiguous() -> Result<Self, SysError> {
        let memory = MmapMut::map_anon(HUGE_PAGE).doing(|| "map memory".into())?;
        let _ = memory.advise(Advice::HugePage);
        Ok(Self(Box::new(memory)))
    }

    /// What `first` gives, and as many bytes again. Only a contiguous one has room for any length.
    pub fn first_and_spare(&mut self, length: usize) -> Result<[&mut [u8]; 2], Errno> {
        let start = self.0.as_ptr().align_offset(SECTOR);
        let [middle, end] = [1, 2].map(|count| start + count * length);
        self.0.get_disjoint_mut([start..middle, middle..end]).or(Err(Errno::EMSGSIZE))
    }

    /// The same bytes at each call.
    pub fn first(&mut self, length: u64) -> Result<&mut [u8], Errno> {
        let start = self.0.as_ptr().align_offset(SECTOR);
        let length = usize::try_from(length).ok().filter(|length| *length <= LARGEST_IO);
        length.and_then(|length| self.0.get_mut(start..start + length)).ok_or(Errno::EMSGSIZE)
    }
}

pub fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(SECTOR).all(|sector| *sector == [0; SECTOR][..sector.len()])
}

/// `range` in parts that one read can take.
pub fn steps(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(LARGEST_IO).map(move |start| start..range.end.min(start + LARGEST_IO as u64))
}

/// Each range's offset and its part of `bytes`, which has them one after the other. `None` unless they add up.
pub fn scatter<'a>(ranges: &[Range<u64>], mut bytes: &'a [u8]) -> Option<Vec<(u64, &'a [u8])>> {
    let part = |it: &Range<u64>| Some((it.start, bytes.split_off(..it.end.checked_sub(it.start)?.try_into().ok()?)?));
    ranges.iter().map(part).collect::<Option<_>>().filter(|_| bytes.is_empty())
}

/// The parts of `bytes` that are not zeros, each with its offset.
pub fn runs_of_data(offset: u64, bytes: &[u8]) -> Vec<(u64, &[u8])> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, grain) in bytes.chunks(GRAIN).enumerate().filter(|(_, grain)| !is_zeros(grain)) {
        match runs.last_mut() {
            Some(run) if run.end == index * GRAIN => run.end += grain.len(),
            _ => runs.push(index * GRAIN..index * GRAIN + grain.len()),
        }
    }
    runs.into_iter().map(|run| (offset + run.start as u64, &bytes[run])).collect()
}

/// The first run of data from the start of `range` on. It may reach past its end.
pub fn seek_data(file: &File, range: &Range<u64>) -> nix::Result<Option<Range<u64>>> {
    let seek = |from: u64, whence| lseek(file, from.cast_signed(), whence).map(i64::unsigned_abs);
    match seek(range.start, Whence::SeekData) {
        Err(Errno::ENXIO) => Ok(None),
        Err(Errno::EINVAL) => Ok(Some(range.clone())),
        start => Ok(Some(start?..seek(start?, Whence::SeekHole)?)),
    }
}

/// Reads the start of a file or device past the page cache.
pub fn reach_disk(path: &Path) -> Result<(), SysError> {
    let mut room = [0; 2 * SECTOR];
    let start = room.as_ptr().align_offset(SECTOR).min(SECTOR);
    Image::open(path, false)?.file.read_at(&mut room[start..start + SECTOR], 0).map(drop).at("read", path)
}

pub struct Image {
    pub file: Arc<File>,
    pub path: PathBuf,
    /// Where a device's data lies. It holds only while nothing writes to the device.
    pub map: Option<BlockMap>,
}

impl Image {
    pub fn open(path: &Path, writable: bool) -> Result<Self, SysError> {
        Self::open_with(path, writable, 0)
    }

    /// An empty file with no name, of which a crash leaves nothing.
    pub fn nameless(dir: &Path) -> Result<Self, SysError> {
        Self::open_with(dir, true, libc::O_TMPFILE)
    }

    fn open_with(path: &Path, writable: bool, flags: libc::c_int) -> Result<Self, SysError> {
        let mut options = File::options();
        options.read(true).write(writable).mode(0o600);
        let mut open = |more| options.custom_flags(flags | more).open(path).at("open", path);
        let file = match open(libc::O_DIRECT) {
            Err(error) if error.is(Errno::EINVAL) => open(0),
            other => other,
        };
        Ok(Self { file: file?.into(), path: path.into(), map: None })
    }

    pub fn read<'a>(&self, range: Range<u64>, buffer: &'a mut Buffer) -> Result<&'a [u8], SysError> {
        let bytes = buffer.first(range.end - range.start).at("read", &self.path)?;
        self.file.read_exact_at(bytes, range.start).at("read", &self.path)?;
        Ok(bytes)
    }

    /// Reads `ranges` side by side into a part of a `Buffer`, which then has their bytes one after the other.
    pub fn read_scattered<'a>(&self, ranges: &[Range<u64>], bytes: &'a mut [u8]) -> Result<&'a [u8], SysError> {
        let (mut unassigned, mut parts) = (&mut *bytes, Vec::new());
        for range in ranges {
            let part = usize::try_from(range.end - range.start).ok().and_then(|end| unassigned.split_off_mut(..end));
            parts.push((range.start, part.ok_or(Errno::EMSGSIZE).at("read", &self.path)?));
        }
        aio::read_all(&self.file, &mut parts).at("read", &self.path).map(|()| &*bytes)
    }

    /// The reverse, out of a `Buffer`.
    pub fn write_scattered(&self, ranges: &[Range<u64>], bytes: &[u8]) -> Result<(), SysError> {
        let parts = scatter(ranges, bytes).ok_or(Errno::EMSGSIZE).at("write", &self.path)?;
        aio::write_all(&self.file, &parts).at("write", &self.path)
    }

    pub fn write(&self, offset: u64, bytes: &[u8], buffer: &mut Buffer) -> Result<(), SysError> {
        if bytes.as_ptr().addr().is_multiple_of(SECTOR) {
            return self.file.write_all_at(bytes, offset).at("write", &self.path);
        }
        let aligned = buffer.first(bytes.len() as u64).at("write", &self.path)?;
        aligned.copy_from_slice(bytes);
        self.file.write_all_at(aligned, offset).at("write", &self.path)
    }

    /// The first part of `range` that is neither a hole nor merely reserved. A device with no map is all data.
    pub fn next_data(&self, range: Range<u64>) -> Result<Option<Range<u64>>, SysError> {
        if let Some(map) = &self.map {
            return Ok(map.first_in(&range));
        }
        let Some(found) = seek_data(&self.file, &range).at("search", &self.path)? else { return Ok(None) };
        let sector = SECTOR as u64;
        let found = found.start / sector * sector..found.end.next_multiple_of(sector).min(range.end);
        Ok(Some(found).filter(|found| !found.is_empty()))
    }

    /// `map`, or else all of this file, without its holes.
    pub fn without_holes(&self, map: Option<BlockMap>) -> Result<BlockMap, SysError> {
        let (length, mut position) = (self.length()?, 0);
        let mut map = map.unwrap_or_else(|| BlockMap::all(length));
        while let Some(data) = self.next_data(position..length)? {
            map.remove(std::mem::replace(&mut position, data.end)..data.start);
        }
        map.remove(position..length);
        Ok(map)
    }

    /// From now on it has data only within `used`, if that is known.
    pub fn keep_to(&mut self, used: Option<BlockMap>) -> Result<(), SysError> {
        self.map = None;
        self.map = used.map(|used| self.without_holes(Some(used))).transpose()?;
        Ok(())
    }

    pub fn data_size(&self) -> Result<Bytes, SysError> {
        let (length, mut position, mut size) = (self.length()?, 0, 0);
        while let Some(data) = self.next_data(position..length)? {
            (position, size) = (data.end, size + data.end - data.start);
        }
        Ok(Bytes(size))
    }

    pub fn length(&self) -> Result<u64, SysError> {
        lseek(&self.file, 0, Whence::SeekEnd).map(i64::unsigned_abs).at("measure", &self.path)
    }

    /// It holds whatever has become of the file's name.
    fn open_path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// For reading.
    pub fn through_cache(&self) -> Result<File, SysError> {
        File::open(self.open_path()).at("open", &self.path)
    }

    /// Gives a file from `nameless` a name.
    pub fn link(&self, path: &Path) -> Result<(), SysError> {
        linkat(AT_FDCWD, self.open_path().as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW).at("create", path)
    }

    /// So that other programs, which read through the page cache, see what is on the device.
    pub fn drop_cache(&self) -> Result<(), SysError> {
        posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).at("drop the cache of", &self.path)
    }

    pub fn flush_data(&self) -> Result<(), SysError> {
        self.file.sync_data().at("flush", &self.path)
    }

    pub fn flush(&self) -> Result<(), SysError> {
        self.file.sync_all().at("flush", &self.path)
    }
}
