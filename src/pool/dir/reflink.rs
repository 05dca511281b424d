//! Reflinks, on XFS and btrfs.
//!
//! The kernel holds back a file's writes while it shares its blocks, for some 25 µs an extent. XFS passes
//! over an extent that is shared already in 1 µs. So most are shared beforehand, a few at a time.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, Instant},
};

use parking_lot::RwLockReadGuard;

use super::{DATA, DirPool, SCRATCH, SHARED, VIEWS, classify};
use crate::{
    linux::{Doing, SysError, durable, extents, image::Image},
    pool::{Cut, Disks, Hold, Ledger, PoolError, Prepare, Records, Steps},
    volume::{Bytes, Version, Volume, VolumeId},
};

const MOST_PASSES: usize = 5;
/// Of the ranges of a pass, how many one step of a cut under a freeze takes.
const RANGES_IN_A_STEP: usize = 64;

struct Reflink<'a> {
    pool: &'a DirPool,
    source: VolumeId,
    from: File,
    /// It has no name until it is finished.
    to: Image,
    purpose: Purpose<'a>,
    /// Where the ranges of the last pass ended.
    ends: Vec<u64>,
}

enum Purpose<'a> {
    Share { _unseen: RwLockReadGuard<'a, ()> },
    View(Version),
}

impl DirPool {
    pub(super) fn find_sharers(&self) -> Result<(), SysError> {
        let sharers: Vec<_> = self.ids()?.into_iter().filter(|id| self.file(*id, SHARED).exists()).collect();
        let allocated = sharers.iter().filter_map(|id| self.footprint(*id).ok()).map(|it| it.allocated);
        self.sharing.assume(&sharers, allocated.fold(Bytes(0), Bytes::plus));
        Ok(())
    }

    /// An empty file that can take another's blocks. `None` if the filesystem has no reflinks.
    pub(super) fn blank_for_reflink(&self) -> Result<Option<Image>, SysError> {
        let image = Image::nameless(&self.root.join(SCRATCH))?;
        extents::overwrite_in_place(&image.file).at("prepare", &image.path)?;
        Ok(extents::reflink(&image.file, &image.file).is_ok().then_some(image))
    }

    fn begin_sharing(&self, source: &Volume, copy: &Volume, ledger: &Ledger) -> Result<Option<Purpose<'_>>, SysError> {
        // btrfs shares unwritten space too, which a thin snapshot has not booked.
        let is_underbooked = self.is_on_btrfs && copy.booked_size.is_some();
        let endangers_thick = (source.is_reserved() || copy.is_reserved()) && (!self.thick_may_share || is_underbooked);
        let unseen = if endangers_thick || source.pool != copy.pool {
            None
        } else if self.is_on_btrfs && !source.is_snapshot() && !copy.is_snapshot() {
            self.sharing.borrow(source.size, || ledger.spare(self), || self.sharing.begin_owing(source.size))?
        } else {
            Some(self.sharing.begin())
        };
        let Some(_unseen) = unseen else { return Ok(None) };
        let mark = self.file(source.id, SHARED);
        durable::private_file(&mark).and_then(|_| durable::sync_parent(&mark))?;
        Ok(Some(Purpose::Share { _unseen }))
    }

    fn begin_view(&self, source: &Volume, view: Version, ledger: &Ledger) -> Result<Option<Purpose<'_>>, SysError> {
        let allocated = self.footprint(source.id)?.allocated;
        let enter = || self.sharing.views.lock().insert(view, allocated);
        Ok(self.sharing.borrow(allocated, || ledger.spare(self), enter)?.map(|_| Purpose::View(view)))
    }

    pub(super) fn prepare_reflink<'a>(
        &'a self,
        source: &Volume,
        copy: Option<&Volume>,
        view: Version,
        to: Image,
        ledger: &Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        let path = self.file(source.id, DATA);
        let from = File::open(&path).at("open", &path)?;
        [&from, &to.file].into_iter().try_for_each(extents::overwrite_block_by_block).at("prepare", &path)?;
        let purpose = match copy.map_or(Ok(None), |copy| self.begin_sharing(source, copy, ledger)).map_err(classify)? {
            None if !source.is_snapshot() => self.begin_view(source, view, ledger)?,
            purpose => purpose,
        };
        Ok(purpose.map(|purpose| {
            Box::new(Reflink { pool: self, source: source.id, from, to, purpose, ends: Vec::new() }) as _
        }))
    }
}

impl Reflink<'_> {
    fn shared(&self) -> Result<Bytes, SysError> {
        Ok(Bytes(self.to.file.metadata().at("measure", &self.to.path)?.blocks() * 512))
    }

    fn share(&self, range: Range<u64>) -> Result<(), PoolError> {
        self.pool.early_maps.forget(self.source);
        extents::reflink_range(&self.from, &self.to.file, range).doing(|| "share its blocks".into()).map_err(classify)
    }

    /// Returns how long writes were held back in all, or `None` if it was told to stop.
    fn pass(&mut self, rests: bool, goes_on: &dyn Fn() -> bool) -> Result<Option<Duration>, PoolError> {
        let (length, mut held) = (self.from.metadata().doing(|| "measure its data".into())?.len(), Duration::ZERO);
        self.ends.clear();
        while let Some(start) = Some(self.ends.last().copied().unwrap_or(0)).filter(|start| *start < length) {
            let end = extents::end_of_batch(&self.from, start..length).doing(|| "map its data".into())?;
            let began = Instant::now();
            self.share(start..end)?;
            let took = began.elapsed();
            held += took;
            self.ends.push(end);
            if !goes_on() {
                return Ok(None);
            } else if rests {
                thread::sleep(took);
            }
        }
        Ok(Some(held))
    }
}

impl Cut for Reflink<'_> {
    fn shares(&self) -> bool {
        matches!(self.purpose, Purpose::Share { .. })
    }

    fn needs_passes(&self) -> bool {
        let length = self.from.metadata().map_or(0, |meta| meta.len());
        extents::end_of_batch(&self.from, 0..length).is_ok_and(|end| end < length)
    }

    fn make_passes(&mut self, has_writer: bool, goes_on: &dyn Fn() -> bool) -> Result<Option<Duration>, PoolError> {
        let Some(first) = self.pass(has_writer, goes_on)? else { return Ok(None) };
        let mut last = first;
        for _ in 1..if self.pool.is_on_btrfs { 1 } else { MOST_PASSES } {
            let Some(next) = self.pass(false, goes_on)? else { return Ok(None) };
            if next > std::mem::replace(&mut last, next) * 3 / 4 {
                break;
            }
        }
        if last >= first {
            // Sharing twice is no quicker here, so the passes only tell the time.
            self.to.file.set_len(0).at("empty", &self.to.path)?;
        }
        Ok(Some(last.min(first)))
    }

    fn cut(&self, frozen_until: Option<Instant>) -> Result<Steps, PoolError> {
        let Some(deadline) = frozen_until.filter(|_| self.ends.len() > RANGES_IN_A_STEP) else {
            self.pool.early_maps.forget(self.source);
            let shared = extents::reflink(&self.from, &self.to.file).doing(|| "share its blocks".into());
            return shared.map(|()| Steps::One).map_err(classify);
        };
        let mut start = 0;
        for end in self.ends.chunks(RANGES_IN_A_STEP).filter_map(<[u64]>::last) {
            if Instant::now() > deadline {
                return Ok(Steps::TooMany);
            }
            self.share(std::mem::replace(&mut start, *end)..*end)?;
        }
        Ok(Steps::Several)
    }

    fn create(self: Box<Self>, copy: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError> {
        self.pool.sharing.add([self.source, copy.id], self.shared()?);
        self.pool.create_from(copy, hold, Some(&self.to), prepare)
    }

    fn keep_view(self: Box<Self>) -> Result<(), PoolError> {
        let Self { pool, to, purpose: Purpose::View(view), .. } = &*self else { return Ok(()) };
        let (view, shared) = (*view, self.shared()?);
        pool.sharing.views.lock().insert(view, shared);
        let path = pool.view_path(view);
        // Flushed first, so that no crash leaves a name for less than all of it.
        durable::create_dir(&pool.root.join(VIEWS)).and(to.flush()).and_then(|()| to.link(&path)).map_err(classify)?;
        Ok(to.flush().and_then(|()| durable::sync_parent(&path))?)
    }
}

impl Drop for Reflink<'_> {
    fn drop(&mut self) {
        if let Purpose::View(view) = self.purpose
            && !self.pool.view_path(view).exists()
        {
            self.pool.sharing.views.lock().remove(&view);
        }
    }
}
