//! Views where there are no reflinks: temporary device-mapper snapshots of an attached volume.
//!
//! What the volume overwrites meanwhile is kept in the file `views/SOURCE.VERSION`.

use std::{collections::HashMap, fs, path::PathBuf, sync::OnceLock, time::Instant};

use parking_lot::Mutex;

use super::{DirPool, VIEWS};
use crate::{
    linux::{Device, DeviceTable, Doing, SysError, durable, extents, filesystem, image::Image, linear},
    pool::{Cut, Devices, Ledger, PoolError, Steps, Views, least_overwrite_room},
    volume::{Bytes, SectorSize, Version, Volume, VolumeId},
};

#[derive(Default)]
pub struct Origins {
    /// Held from a look at `sources` until the table is loaded, so that no view is left with a plain mapping.
    pub tables: Mutex<()>,
    /// Of each view.
    pub sources: Mutex<HashMap<Version, VolumeId>>,
    /// A job and the delete of its source may both drop one view, whose loop device is reused at once.
    dropping: Mutex<()>,
    is_wanted: OnceLock<bool>,
}

struct Snapshot<'a> {
    pool: &'a DirPool,
    source: VolumeId,
    view: Version,
    is_kept: bool,
}

pub fn parse(file_name: &str) -> Option<(Version, VolumeId)> {
    let (source, view) = file_name.split_once('.')?;
    view.parse().ok().zip(source.parse().ok())
}

impl DirPool {
    pub(super) fn wants_linear_mapping(&self) -> bool {
        let has_no_reflinks = || matches!(self.blank_for_reflink(), Ok(None));
        self.host.linear_mapping && linear::is_available() && *self.origins.is_wanted.get_or_init(has_no_reflinks)
    }

    fn overwrites_path(&self, source: VolumeId, view: Version) -> PathBuf {
        self.root.join(VIEWS).join(format!("{source}.{view}"))
    }

    fn mapping_of(&self, source: VolumeId) -> Result<Option<Device>, SysError> {
        Ok(self.list(source)?.into_iter().find(|device| device.below.is_some()))
    }

    fn reload_mapping(&self, source: VolumeId, leaving: Option<Version>) -> Result<(), SysError> {
        let _turn = self.origins.tables.lock();
        let is_origin = self.dependent_views(source).into_iter().any(|view| Some(view) != leaving);
        self.mapping_of(source)?.map_or(Ok(()), |mapping| linear::reload(&mapping, is_origin))
    }

    /// `None` where the volume has no linear mapping, or the room or the kernel's target is lacking.
    pub(super) fn prepare_snapshot(
        &self,
        source: &Volume,
        view: Version,
        ledger: &Ledger,
    ) -> Result<Option<Box<dyn Cut + '_>>, SysError> {
        let Some(base) = self.mapping_of(source.id)?.and_then(|mapping| mapping.below) else { return Ok(None) };
        // The kernel takes a snapshot for full a chunk before it is.
        let (all, spare) = (source.size.plus(Bytes::mebi(1)), ledger.spare(self)?);
        let room = Bytes(spare.0 / 2).round_down(Bytes::mebi(1)).max(least_overwrite_room(source)).min(all);
        let room = room.round_up(Bytes::mebi(1));
        self.origins.sources.lock().insert(view, source.id);
        let (snapshot, path) =
            (Snapshot { pool: self, source: source.id, view, is_kept: false }, self.overwrites_path(source.id, view));
        let reserve = || {
            durable::create_dir(&self.root.join(VIEWS))?;
            let file = durable::private_file(&path)?;
            file.set_len(room.0).at("extend", &path).and(extents::reserve(&file, room).at("reserve space for", &path))
        };
        let load = |reserved: Result<(), SysError>| {
            reserved?;
            let sector = source.needs.sector_size.unwrap_or(SectorSize::OF_LOOPS);
            let overwrites = self.host.stock.attach(&path, &view.to_string(), false, false, sector)?;
            linear::load_snapshot(source.id, view, &base, &overwrites)?;
            self.reload_mapping(source.id, None)
        };
        let loaded = self.sharing.borrow(room, || ledger.spare(self), reserve)?.map(load).transpose();
        let loaded = loaded.inspect_err(|error| tracing::warn!(%error, "the volume is copied with no view"));
        Ok(loaded.unwrap_or_default().map(|()| Box::new(snapshot) as _))
    }

    pub(super) fn open_snapshot(&self, view: Version, source: &Volume) -> Result<Option<Image>, SysError> {
        let found = linear::find_snapshot(source.id, view)?.zip(self.mapping_of(source.id)?);
        let Some((device, _)) = found else { return Ok(None) };
        let image = Image::open(&device.path(), false)?;
        let used = filesystem::used_at_rest(&image, source);
        // An origin takes no discards, so a hole in its file has been one since the cut.
        Ok(Some(Image { map: Some(self.open(source.id, false)?.without_holes(used)?), ..image }))
    }

    pub(super) fn drop_snapshot(&self, view: Version, source: VolumeId) -> Result<(), SysError> {
        let (path, _turn) = (self.overwrites_path(source, view), self.origins.dropping.lock());
        linear::remove_snapshot(source, view)?;
        let devices = Device::loops(&*DeviceTable::read()?, &view.to_string(), Some(&path))?;
        devices.iter().filter(|device| device.ours).try_for_each(|device| self.host.stock.detach(device).map(drop))?;
        self.reload_mapping(source, Some(view))?;
        // Last, since only the file tells the next process what is left to do.
        fs::remove_file(&path).if_present("remove", &path)?;
        self.origins.sources.lock().remove(&view);
        Ok(())
    }
}

impl Cut for Snapshot<'_> {
    fn cut(&self, _: Option<Instant>) -> Result<Steps, PoolError> {
        Ok(linear::start_snapshot(self.source, self.view).map(|()| Steps::One)?)
    }

    fn keep_view(mut self: Box<Self>) -> Result<(), PoolError> {
        // A write that had passed the origin before the cut must have landed before the view is read.
        self.pool.reload_mapping(self.source, None)?;
        self.is_kept = true;
        Ok(())
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = self.pool.drop_snapshot(self.view, self.source)
        {
            tracing::warn!(%error, "a view stays until the pool is next opened");
        }
    }
}
