//! A volume's loop devices, and the linear mapping over the writable one.

use std::{fs, os::unix::fs::MetadataExt};

use super::{DATA, DirPool};
use crate::{
    linux::{Device, DeviceTable, Doing, SysError, filesystem::UndoFiles, linear, mapper},
    pool::{Devices, Views},
    volume::{Provisioning, SectorSize, Volume, VolumeId},
};

impl Devices for DirPool {
    fn undo_files(&self, id: VolumeId) -> UndoFiles {
        UndoFiles { growth: self.file(id, "growth.undo"), repair: self.file(id, "repair.undo") }
    }

    fn is_open(&self, _: VolumeId, device: &Device) -> Result<Option<bool>, SysError> {
        match device.below {
            Some(_) => mapper::stays_open(device, || 0).map(Some),
            None => Ok(device.is_claimed()?.then_some(true)),
        }
    }

    fn attach(&self, volume: &Volume, read_only: bool) -> Result<Device, SysError> {
        let discards = read_only || volume.settings.provisioning == Provisioning::Thin;
        let sector = volume.needs.sector_size.unwrap_or(SectorSize::OF_LOOPS);
        let label = volume.id.to_string();
        let device = self.host.stock.attach(&self.file(volume.id, DATA), &label, read_only, discards, sector)?;
        if read_only || !self.wants_linear_mapping() {
            return Ok(device);
        }
        let mapped = linear::add(&label, &device);
        Ok(mapped
            .inspect_err(|error| tracing::warn!(%error, "its snapshots will pause it for longer"))
            .unwrap_or(device))
    }

    fn adjust(&self, device: &Device, volume: &Volume) -> Result<(), SysError> {
        let base = device.below.as_deref().unwrap_or(device);
        if base.size()? < volume.size {
            base.reread_size()?;
        }
        match volume.settings.provisioning {
            _ if base.read_only => {}
            Provisioning::Thick => base.forbid_discard()?,
            Provisioning::Thin => base.try_allow_discard(),
        }
        if device.below.is_some() && (device.size()?, device.discards()?) != (base.size()?, base.discards()?) {
            let _turn = self.origins.tables.lock();
            linear::reload(device, !self.dependent_views(volume.id).is_empty())?;
        }
        Ok(())
    }

    fn detach(&self, id: VolumeId, device: &Device) -> Result<bool, SysError> {
        if device.below.is_some() && !self.dependent_views(id).is_empty() {
            return Ok(false);
        }
        self.host.stock.detach(device)
    }

    fn write_mark(&self, id: VolumeId) -> Result<u64, SysError> {
        let path = self.file(id, DATA);
        let meta = fs::metadata(&path).at("inspect", &path)?;
        Ok((meta.mtime() << 30 | meta.mtime_nsec()).cast_unsigned())
    }

    fn list_in(&self, id: VolumeId, table: &DeviceTable) -> Result<Vec<Device>, SysError> {
        Device::loops(table, &id.to_string(), Some(&self.file(id, DATA)))
    }
}
