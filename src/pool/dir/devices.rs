//! A volume's loop devices.

use std::{fs, os::unix::fs::MetadataExt};

use super::{DATA, DirPool};
use crate::{
    linux::{Device, Doing, SysError, filesystem::UndoFiles},
    pool::Devices,
    volume::{Provisioning, SectorSize, Volume, VolumeId},
};

impl Devices for DirPool {
    fn undo_files(&self, id: VolumeId) -> UndoFiles {
        UndoFiles { growth: self.file(id, "growth.undo"), repair: self.file(id, "repair.undo") }
    }

    fn is_open(&self, _: VolumeId, device: &Device) -> Result<Option<bool>, SysError> {
        Ok(device.is_claimed()?.then_some(true))
    }

    fn attach(&self, volume: &Volume, read_only: bool) -> Result<Device, SysError> {
        let discards = read_only || volume.settings.provisioning == Provisioning::Thin;
        let sector = volume.needs.sector_size.unwrap_or(SectorSize::OF_LOOPS);
        self.host.stock.attach(&self.file(volume.id, DATA), &volume.id.to_string(), read_only, discards, sector)
    }

    fn adjust(&self, device: &Device, volume: &Volume) -> Result<(), SysError> {
        if device.size()? < volume.size {
            device.reread_size()?;
        }
        match volume.settings.provisioning {
            _ if device.read_only => {}
            Provisioning::Thick => device.forbid_discard()?,
            Provisioning::Thin => device.try_allow_discard(),
        }
        Ok(())
    }

    fn detach(&self, _: VolumeId, device: &Device) -> Result<bool, SysError> {
        self.host.stock.detach(device)
    }

    fn write_mark(&self, id: VolumeId) -> Result<u64, SysError> {
        let path = self.file(id, DATA);
        let meta = fs::metadata(&path).at("inspect", &path)?;
        Ok((meta.mtime() << 30 | meta.mtime_nsec()).cast_unsigned())
    }

    fn list(&self, id: VolumeId) -> Result<Vec<Device>, SysError> {
        Device::loops(&id.to_string(), Some(&self.file(id, DATA)))
    }
}
