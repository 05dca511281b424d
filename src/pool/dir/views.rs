//! How copies reach a volume's file.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use rangemap::RangeSet;

use super::{DATA, DirPool, VIEWS, classify, origin};
use crate::{
    linux::{BlockMap, Doing, MapProgress, SysError, extents, image::Image},
    pool::{Cut, Ledger, PoolError, Views},
    volume::{Bytes, Provisioning, Version, Volume, VolumeId},
};

impl DirPool {
    pub(super) fn find_views(&self) -> Result<(), SysError> {
        let dir = self.root.join(VIEWS);
        for entry in fs::read_dir(&dir).if_present("list", &dir)?.into_iter().flatten().flatten() {
            let (name, meta) = (entry.file_name().to_string_lossy().into_owned(), entry.metadata().at("list", &dir)?);
            self.sharing.views.lock().extend(name.parse().ok().map(|view| (view, Bytes(meta.blocks() * 512))));
            self.origins.sources.lock().extend(origin::parse(&name));
        }
        Ok(())
    }

    fn prepare<'a>(
        &'a self,
        source: &Volume,
        copy: Option<&Volume>,
        view: Version,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        match self.blank_for_reflink().map_err(classify)? {
            Some(to) => self.prepare_reflink(source, copy, view, to, ledger),
            None => Ok(self.prepare_snapshot(source, view, ledger)?),
        }
    }

    pub(super) fn view_path(&self, view: Version) -> PathBuf {
        self.root.join(VIEWS).join(view.to_string())
    }
}

impl Views for DirPool {
    fn open(&self, id: VolumeId, writable: bool) -> Result<Image, SysError> {
        Image::open(&self.file(id, DATA), writable)
    }

    fn digest_file(&self, id: VolumeId) -> PathBuf {
        self.file(id, "digests")
    }

    fn differences(&self, base: &Volume, target: &Volume, progress: MapProgress) -> Result<Option<BlockMap>, SysError> {
        let (earlier, later) = (self.open(base.id, false)?, self.open(target.id, false)?);
        let early = self.early_maps.take(target.id, base.id);
        let (changed, is_any_shared) =
            extents::differences([&earlier.file, &later.file], early, progress).at("map", &later.path)?;
        // The maps of two copies tell nothing, but a trimmed base may just have given up all that it shared.
        Ok((is_any_shared || base.state().is_trimmed()).then_some(changed))
    }

    /// On btrfs a balance could move any block meanwhile.
    fn prepare_differences(&self, base: &Volume, goes_on: &dyn Fn() -> bool) -> Result<(), SysError> {
        let volume = base.source.filter(|_| self.sharing.includes(base.id) && !self.is_on_btrfs);
        volume.map_or(Ok(()), |volume| self.early_maps.read(volume, base.id, &self.open(base.id, false)?, goes_on))
    }

    /// On btrfs a whole extent stays shared while any part of it is.
    fn gains_by_trimming(&self, snapshot: &Volume) -> bool {
        self.sharing.includes(snapshot.id) && !self.is_on_btrfs && snapshot.booked_size.is_some()
    }

    fn trim(&self, snapshot: VolumeId, ranges: &RangeSet<u64>) -> Result<(), SysError> {
        let image = self.open(snapshot, true)?;
        self.early_maps.forget(snapshot);
        let trimmed = ranges.iter().try_for_each(|range| extents::punch_hole(&image.file, range));
        self.sharing.outdate();
        trimmed.at("trim", &image.path)
    }

    fn defragment(
        &self,
        base: &Volume,
        most: usize,
        ledger: &Ledger,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<usize, SysError> {
        let volume = base.source.filter(|_| self.sharing.includes(base.id) && !self.is_on_btrfs);
        self.early_maps.forget(base.id);
        volume.map_or(Ok(0), |volume| self.join_extents([volume, base.id], most, ledger, goes_on))
    }

    fn data_size(&self, volume: &Volume, _: Option<Bytes>) -> Result<Bytes, SysError> {
        self.open(volume.id, false)?.data_size()
    }

    fn cuts_views(&self) -> bool {
        !matches!(self.blank_for_reflink(), Ok(None)) || self.wants_linear_mapping()
    }

    fn prepare_cut<'a>(
        &'a self,
        source: &Volume,
        copy: &Volume,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        self.prepare(source, Some(copy), Version::of(copy.id), ledger)
    }

    fn prepare_view<'a>(
        &'a self,
        source: &Volume,
        view: Version,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        self.prepare(source, None, view, ledger)
    }

    fn sharing_provisioning(&self, source: &Volume) -> Option<Provisioning> {
        self.blank_for_reflink().ok().flatten().filter(|_| self.thick_may_share || !source.is_reserved())?;
        Some(if self.is_on_btrfs && source.is_reserved() { Provisioning::Thick } else { Provisioning::Thin })
    }

    fn views(&self) -> Vec<Version> {
        let reflinks: Vec<_> = self.sharing.views.lock().keys().copied().collect();
        self.origins.sources.lock().keys().copied().chain(reflinks).collect()
    }

    fn open_view(&self, view: Version, source: &Volume) -> Result<Option<Image>, SysError> {
        if self.dependent_views(source.id).contains(&view) {
            return self.open_snapshot(view, source);
        }
        let path = self.view_path(view);
        path.try_exists().at("inspect", &path)?.then(|| Image::open(&path, false)).transpose()
    }

    fn drop_view(&self, view: Version) -> Result<(), SysError> {
        let source = self.origins.sources.lock().get(&view).copied();
        if let Some(source) = source {
            self.drop_snapshot(view, source)?;
        } else if self.sharing.views.lock().contains_key(&view) {
            let path = self.view_path(view);
            super::remove_now(&path).if_present("remove", &path)?;
            self.sharing.views.lock().remove(&view);
            self.sharing.outdate();
        }
        Ok(())
    }

    fn dependent_views(&self, source: VolumeId) -> Vec<Version> {
        self.origins.sources.lock().iter().filter(|(_, its)| **its == source).map(|(view, _)| *view).collect()
    }
}
