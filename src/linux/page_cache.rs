//! Drops a filesystem's page cache on several threads, where its unmount would take one.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    ffi::OsStr,
    fs::File,
    num::NonZero,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::fs::{Advice, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, fadvise, openat2, statat};

use super::{Doing, SysError};

/// The unmount drops whatever these limits leave out.
const LONGEST_SEARCH: Duration = Duration::from_millis(50);
/// With the search. The volume's other calls wait meanwhile, and must answer within a second.
const LONGEST_DROP: Duration = Duration::from_millis(500);
const SMALLEST_FILE: u64 = 1 << 20;
const MOST_THREADS: usize = 16;
const SMALLEST_RANGE: u64 = 128 << 20;
/// A sparse file may have any size.
const MOST_RANGES_OF_A_FILE: u64 = 256;

/// Returns the number of files. Dirty pages stay, and their writeback starts.
pub fn drop_large_files(mount: &Path) -> Result<usize, SysError> {
    let (start, root) = (Instant::now(), File::open(mount).at("open", mount)?);
    let files = large_files(&root);
    let ranges = Mutex::new(files.iter().flat_map(|(path, size)| {
        let length = size.div_ceil(MOST_RANGES_OF_A_FILE).next_multiple_of(SMALLEST_RANGE);
        (0..size.div_ceil(length)).map(move |index| (path, index * length, length))
    }));
    let next = || ranges.lock().next().filter(|_| start.elapsed() < LONGEST_DROP);
    let work = || {
        while let Some((path, offset, length)) = next() {
            let _ = open(&root, path).and_then(|file| fadvise(file, offset, NonZero::new(length), Advice::DontNeed));
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS) {
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    Ok(files.len())
}

/// The paths are the workload's, so none may lead out of its filesystem, block, or leave a trace in it.
fn open(root: &File, path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOATIME | OFlags::NOCTTY | OFlags::NONBLOCK;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    openat2(root, path, flags, Mode::empty(), resolve)
}

/// With their sizes, the largest first.
fn large_files(root: &File) -> Vec<(PathBuf, u64)> {
    let start = Instant::now();
    let has_time = || start.elapsed() < LONGEST_SEARCH;
    let (mut directories, mut files) = (VecDeque::from([PathBuf::from(".")]), Vec::new());
    while let Some(parent) = directories.pop_front().filter(|_| has_time()) {
        let Ok(directory) = open(root, &parent) else { continue };
        let entries = Dir::read_from(&directory).into_iter().flatten().map_while(Result::ok);
        for entry in entries.take_while(|_| has_time()).filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
            let Ok(status) = statat(&directory, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW) else { continue };
            let path = parent.join(OsStr::from_bytes(entry.file_name().to_bytes()));
            match (FileType::from_raw_mode(status.st_mode), status.st_size.unsigned_abs()) {
                (FileType::Directory, _) => directories.push_back(path),
                (FileType::RegularFile, size @ SMALLEST_FILE..) => files.push((path, size)),
                _ => {}
            }
        }
    }
    files.sort_by_key(|(_, size)| Reverse(*size));
    files
}
