//! Reflinks, on XFS and btrfs.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use parking_lot::RwLockReadGuard;

use super::{DATA, DirPool, SCRATCH, SHARED, classify};
use crate::{
    linux::{BlockMap, Doing, SysError, durable, extents, image::Image},
    pool::{Cut, Disks, Hold, Ledger, PoolError, Prepare, Records, Views},
    volume::{Bytes, Version, Volume, VolumeId},
};

const VIEWS: &str = "views";

struct Reflink<'a> {
    pool: &'a DirPool,
    source: VolumeId,
    from: File,
    /// It has no name until it is finished.
    to: Image,
    purpose: Purpose<'a>,
}

enum Purpose<'a> {
    Share { _unseen: RwLockReadGuard<'a, ()> },
    View(Version),
}

impl DirPool {
    pub(super) fn find_sharers(&self) -> Result<(), SysError> {
        let dir = self.root.join(VIEWS);
        for entry in fs::read_dir(&dir).if_present("list", &dir)?.into_iter().flatten().flatten() {
            let (view, meta) = (entry.file_name().to_string_lossy().parse().ok(), entry.metadata().at("list", &dir)?);
            self.sharing.views.lock().extend(view.map(|view| (view, Bytes(meta.blocks() * 512))));
        }
        self.sharing.add(self.ids()?.into_iter().filter(|id| self.file(*id, SHARED).exists()), Bytes(0));
        self.sharing.measure(true, |id| self.file(id, DATA))
    }

    fn view_path(&self, view: Version) -> PathBuf {
        self.root.join(VIEWS).join(view.to_string())
    }

    /// An empty file that can take another's blocks. `None` if the filesystem has no reflinks.
    fn blank_for_reflink(&self) -> Result<Option<Image>, SysError> {
        let image = Image::nameless(&self.root.join(SCRATCH))?;
        extents::overwrite_in_place(&image.file).at("prepare", &image.path)?;
        Ok(extents::reflink(&image.file, &image.file).is_ok().then_some(image))
    }

    fn begin_sharing(&self, source: &Volume, copy: &Volume, ledger: &Ledger) -> Result<Option<Purpose<'_>>, SysError> {
        let endangers_thick = (source.is_reserved() || copy.is_reserved()) && !self.thick_may_share;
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
}

impl Views for DirPool {
    fn open(&self, id: VolumeId, writable: bool) -> Result<Image, SysError> {
        Image::open(&self.file(id, DATA), writable)
    }

    fn digest_file(&self, id: VolumeId) -> PathBuf {
        self.file(id, "digests")
    }

    fn differences(&self, base: &Volume, target: &Volume) -> Result<Option<BlockMap>, SysError> {
        let (base, target) = (self.open(base.id, false)?, self.open(target.id, false)?);
        extents::differences([&base.file, &target.file]).at("map", &target.path)
    }

    fn prepare_cut<'a>(
        &'a self,
        source: &Volume,
        copy: &Volume,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        let Some(to) = self.blank_for_reflink().map_err(classify)? else { return Ok(None) };
        let path = self.file(source.id, DATA);
        let from = File::open(&path).at("open", &path)?;
        [&from, &to.file].into_iter().try_for_each(extents::overwrite_block_by_block).at("prepare", &path)?;
        let purpose = match self.begin_sharing(source, copy, ledger).map_err(classify)? {
            None if !source.is_snapshot() => self.begin_view(source, Version::of(copy.id), ledger)?,
            purpose => purpose,
        };
        Ok(purpose.map(|purpose| Box::new(Reflink { pool: self, source: source.id, from, to, purpose }) as _))
    }

    fn views(&self) -> Vec<Version> {
        self.sharing.views.lock().keys().copied().collect()
    }

    fn open_view(&self, view: Version, _: &Volume) -> Result<Option<Image>, SysError> {
        let path = self.view_path(view);
        path.try_exists().at("inspect", &path)?.then(|| Image::open(&path, false)).transpose()
    }

    fn drop_view(&self, view: Version) -> Result<(), SysError> {
        if self.sharing.views.lock().contains_key(&view) {
            let path = self.view_path(view);
            super::remove_now(&path).if_present("remove", &path)?;
            self.sharing.views.lock().remove(&view);
            self.sharing.outdate();
        }
        Ok(())
    }
}

impl Reflink<'_> {
    fn shared(&self) -> Result<Bytes, SysError> {
        Ok(Bytes(self.to.file.metadata().at("measure", &self.to.path)?.blocks() * 512))
    }
}

impl Cut for Reflink<'_> {
    fn shares(&self) -> bool {
        matches!(self.purpose, Purpose::Share { .. })
    }

    fn cut(&self) -> Result<(), PoolError> {
        extents::reflink(&self.from, &self.to.file).doing(|| "share its blocks".into()).map_err(classify)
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
