//! Joins the extents of a volume that is in use, on XFS.
//!
//! Each page that is overwritten while shared becomes an extent of its own, and every later round pays for it. So a MiB
//! with many is copied, and the kernel puts the copy in its place, only if the two are the same while it holds writes back.

use std::{cmp::Reverse, fs::File, ops::Range, os::unix::fs::FileExt};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::{DirPool, SCRATCH, sharing::Sharing};
use crate::{
    linux::{
        Doing, SysError, extents,
        image::{Buffer, Image, LARGEST_IO},
    },
    pool::{Ledger, Views},
    volume::{Bytes, Version, VolumeId},
};

const STEP: u64 = LARGEST_IO as u64;
/// With fewer, the rewriting would wear the disk for too little.
const FEWEST_EXTENTS: usize = 32;

/// A range in the page cache. The kernel compares through that, and would fill it page by page while writes wait.
struct Cached<'a>(&'a File, Range<u64>);

impl<'a> Cached<'a> {
    fn read(file: &'a File, range: Range<u64>, buffer: &mut Buffer) -> std::io::Result<Self> {
        let cached = Self(file, range);
        posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
        file.read_exact_at(buffer.first(STEP)?, cached.1.start).map(|()| cached)
    }

    fn is_replaced_by(&self, copy: &Self) -> nix::Result<bool> {
        extents::deduplicate(copy.0, copy.1.start, self.0, self.1.clone())
    }
}

impl Drop for Cached<'_> {
    fn drop(&mut self) {
        let (start, length) = (Bytes(self.1.start).signed(), Bytes(STEP).signed());
        let _ = posix_fadvise(self.0, start, length, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}

impl DirPool {
    /// Returns how many of the `most` worst MiB it has joined. Where `base` has the same data, it goes on sharing it.
    pub(super) fn join_extents(
        &self,
        [volume, base]: [VolumeId; 2],
        most: usize,
        ledger: &Ledger,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<usize, SysError> {
        // For the copy, and for what is overwritten while the volume shares it.
        let (loan, room) = (Version::of(base), Bytes(2 * STEP));
        let (volume, base) = (self.open(volume, false)?, self.open(base, false)?);
        let mut steps = extents::fragmented_steps(&volume.file, STEP, FEWEST_EXTENTS).at("map", &volume.path)?;
        steps.sort_by_key(|(_, count)| Reverse(*count));
        steps.truncate(most);
        let enter = || self.sharing.views.lock().insert(loan, room);
        if steps.is_empty() || self.sharing.borrow(room, || ledger.spare(self), enter)?.is_none() {
            return Ok(0);
        }
        let offsets = steps.into_iter().map(|(offset, _)| offset).take_while(|_| goes_on());
        let joined = Image::nameless(&self.root.join(SCRATCH))
            .and_then(|copy| join([&volume, &base, &copy], offsets, &self.sharing));
        self.sharing.views.lock().remove(&loan);
        self.sharing.outdate();
        joined
    }
}

fn join(images: [&Image; 3], offsets: impl Iterator<Item = u64>, sharing: &Sharing) -> Result<usize, SysError> {
    let ([volume, base, copy], mut joined) = (images, 0);
    let [of_volume, of_base, of_copy] = images.map(Image::through_cache);
    let (of_volume, of_base, of_copy, path) = (of_volume?, of_base?, of_copy?, &volume.path);
    let [mut buffer, mut spare] = [(); 2].map(|()| Buffer::default());
    for step in offsets.map(|offset| offset..offset + STEP) {
        let old = Cached::read(&of_volume, step.clone(), &mut buffer).at("read", path)?;
        // Read after that and from the disk, so that a page which a write has left stale in the cache counts as a difference.
        copy.write(0, volume.read(step.clone(), &mut buffer)?, &mut spare)?;
        copy.flush_data()?;
        if !extents::fragmented_steps(&copy.file, STEP, FEWEST_EXTENTS / 4).at("map", &copy.path)?.is_empty() {
            // The free space is no better.
            break;
        }
        let new = Cached::read(&of_copy, 0..STEP, &mut buffer).at("read", &copy.path)?;
        if old.is_replaced_by(&new).at("defragment", path)? {
            joined += 1;
            if extents::is_written(&base.file, step.clone()).at("map", &base.path)? {
                let old = Cached::read(&of_base, step, &mut buffer).at("read", &base.path)?;
                old.is_replaced_by(&new).at("defragment", &base.path)?;
                // A measurement may have seen the one before this and the other after it, and so found nothing shared.
                sharing.add([], Bytes(STEP));
            }
        }
        copy.file.set_len(0).at("empty", &copy.path)?;
    }
    Ok(joined)
}
