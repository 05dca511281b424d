//! LVM's own snapshots: thin ones to keep, and either kind as a view.

use std::{path::PathBuf, sync::Arc, time::Instant};

use super::{LvmPool, tags};
use crate::{
    linux::{BlockMap, Device, MapProgress, SysError, filesystem, image::Image, thin_map},
    pool::{Cut, Hold, Ledger, PoolError, Prepare, Steps, Views, least_overwrite_room},
    volume::{AccessType, Bytes, Filesystem, Provisioning, Version, Volume, VolumeId},
};

/// How the names of views start.
pub const PREFIX: &str = "berth_still_";

fn name_of(view: Version) -> String {
    format!("{PREFIX}{view}")
}

pub fn parse(name: &str) -> Option<Version> {
    name.strip_prefix(PREFIX)?.parse().ok().filter(|view| name_of(*view) == name)
}

fn is_thin(volume: &Volume) -> bool {
    volume.settings.provisioning == Provisioning::Thin
}

struct Snapshot<'a> {
    pool: &'a LvmPool,
    ledger: &'a Ledger,
    source: Volume,
    /// Empty once it is finished.
    name: String,
}

impl LvmPool {
    fn overwrite_extents(&self, source: &Volume, ledger: &Ledger) -> Result<u64, SysError> {
        let (spare, state) = (ledger.spare(self)?, self.group.state.lock());
        let wanted = least_overwrite_room(source);
        Ok(state.layout.extents(wanted.min(state.layout.free()).min(spare.round_down(state.layout.extent))))
    }

    /// It stays active: deactivating could pull the device from under a stage.
    fn activate(&self, id: VolumeId) -> Result<Device, SysError> {
        self.whole(id)?;
        self.group.blind_turn().activate(&id.to_string())
    }

    fn open_device(&self, id: VolumeId, device: &Device, writable: bool) -> Result<Image, SysError> {
        let (image, mut opened) = (Image::open(&device.path(), writable)?, self.opened.lock());
        opened.retain(|(_, file)| file.strong_count() > 0);
        opened.push((id, Arc::downgrade(&image.file)));
        Ok(image)
    }

    /// `image` has the data of `volume`, at rest. Where its map cannot be had, all of it is read.
    fn mapped(&self, image: Image, device: &Device, is_thin: bool, volume: &Volume) -> Image {
        let map = if is_thin {
            let _turn = self.mapping.lock();
            thin_map::read(device).inspect_err(|error| tracing::warn!(%error, "the whole volume is read")).ok()
        } else {
            filesystem::used_at_rest(&image, volume)
        };
        Image { map, ..image }
    }
}

impl Views for LvmPool {
    fn open(&self, id: VolumeId, writable: bool) -> Result<Image, SysError> {
        self.open_device(id, &self.activate(id)?, writable)
    }

    fn open_at_rest(&self, volume: &Volume) -> Result<Image, SysError> {
        let device = self.activate(volume.id)?;
        Ok(self.mapped(self.open_device(volume.id, &device, false)?, &device, is_thin(volume), volume))
    }

    fn digest_file(&self, id: VolumeId) -> PathBuf {
        self.group.dir.join(format!("{id}.digests"))
    }

    fn differences(&self, base: &Volume, target: &Volume, _: MapProgress) -> Result<Option<BlockMap>, SysError> {
        // One that was copied has digests, and shares nothing.
        if !is_thin(base) || !is_thin(target) || self.digest_file(target.id).exists() {
            return Ok(None);
        }
        let (base, target, _turn) = (self.activate(base.id)?, self.activate(target.id)?, self.mapping.lock());
        thin_map::differences(&base, &target).map(Some)
    }

    fn data_size(&self, volume: &Volume, in_use: Option<Bytes>) -> Result<Bytes, SysError> {
        match in_use.filter(|_| !is_thin(volume)) {
            Some(in_use) => Ok(in_use),
            None => self.open_at_rest(volume)?.data_size(),
        }
    }

    /// Device-mapper does not find a btrfs, nor a filesystem on dm-crypt.
    fn cut_freezes(&self, volume: &Volume) -> bool {
        volume.kind != AccessType::Mount(Filesystem::Btrfs) && !volume.is_encrypted()
    }

    fn prepare_cut<'a>(
        &'a self,
        source: &Volume,
        copy: &Volume,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        if !is_thin(source) || !is_thin(copy) || source.pool != copy.pool {
            return self.prepare_view(source, Version::of(copy.id), ledger);
        }
        drop(self.turn_with(Bytes(0))?);
        Ok(Some(Box::new(Snapshot { pool: self, ledger, source: source.clone(), name: copy.id.to_string() })))
    }

    fn prepare_view<'a>(
        &'a self,
        source: &Volume,
        view: Version,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError> {
        if source.is_snapshot()
            || self.group.state.lock().layout.missing_disks() > 0
            || (!is_thin(source) && self.overwrite_extents(source, ledger)? == 0)
        {
            return Ok(None);
        }
        Ok(Some(Box::new(Snapshot { pool: self, ledger, source: source.clone(), name: name_of(view) })))
    }

    fn sharing_provisioning(&self, source: &Volume) -> Option<Provisioning> {
        is_thin(source).then_some(Provisioning::Thin)
    }

    fn views(&self) -> Vec<Version> {
        self.group.state.lock().layout.volumes.keys().filter_map(|name| parse(name)).collect()
    }

    fn open_view(&self, view: Version, source: &Volume) -> Result<Option<Image>, SysError> {
        let Some(stored) = self.group.volume(&name_of(view)) else { return Ok(None) };
        let mut turn = self.group.blind_turn();
        if stored.pool.is_empty() {
            // A thick snapshot is activated only with its origin.
            turn.activate(&stored.origin)?;
        }
        let device = turn.activate(&name_of(view))?;
        drop(turn);
        Ok(Some(self.mapped(Image::open(&device.path(), false)?, &device, !stored.pool.is_empty(), source)))
    }

    fn drop_view(&self, view: Version) -> Result<(), SysError> {
        self.group.volume(&name_of(view)).map_or(Ok(()), |_| self.group.turn()?.remove_and_tend(&name_of(view)))
    }

    /// LVM grows no active origin of a thick snapshot.
    fn grows_under_views(&self) -> bool {
        false
    }

    fn dependent_views(&self, source: VolumeId) -> Vec<Version> {
        let (state, origin) = (self.group.state.lock(), source.to_string());
        let thick = state.layout.volumes.iter().filter(|(_, view)| view.origin == origin && view.pool.is_empty());
        thick.filter_map(|(name, _)| parse(name)).collect()
    }
}

impl Cut for Snapshot<'_> {
    fn shares(&self) -> bool {
        parse(&self.name).is_none()
    }

    fn cut(&self, _: Option<Instant>) -> Result<Steps, PoolError> {
        let Self { pool, ledger, source, name } = self;
        let mut turn = pool.group.turn()?;
        let flags = match is_thin(source) {
            true => "--setactivationskip y".into(),
            false => format!(
                "-c 64k -l {}",
                Some(pool.overwrite_extents(source, ledger)?).filter(|count| *count > 0).ok_or(PoolError::Full)?
            ),
        };
        let origin = pool.group.path_of(&source.id.to_string());
        let taken = turn.change(&format!("lvcreate --snapshot {flags} --addtag {} -n {name} {origin}", tags::SCRATCH));
        // An LVM that was killed at its deadline leaves the volume suspended.
        Ok(taken.map(|()| Steps::One).inspect_err(|_| drop(turn.reload_devices(false)))?)
    }

    fn create(self: Box<Self>, copy: &mut Volume, _: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError> {
        let mut turn = self.pool.group.turn()?;
        if copy.size > self.pool.whole(copy.id)?.size {
            turn.change(&format!("lvextend -L {}b {}", copy.size.0, self.pool.group.path_of(&self.name)))?;
        }
        turn.tend_thin_pool()?;
        self.pool.finish(turn, copy, prepare).and_then(|()| self.keep_view())
    }

    fn keep_view(mut self: Box<Self>) -> Result<(), PoolError> {
        self.name.clear();
        Ok(())
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        if self.pool.group.volume(&self.name).is_some() {
            self.pool.discard(&self.name);
        }
    }
}
