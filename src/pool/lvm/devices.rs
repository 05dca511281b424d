//! A volume's active logical volume, and the read-only device over it.

use std::io;

use super::LvmPool;
use crate::{
    linux::{Device, DeviceTable, Doing, SysError, filesystem::UndoFiles, mapper},
    pool::{Devices, Views},
    volume::{Volume, VolumeId},
};

impl LvmPool {
    fn copies_reading(&self, id: VolumeId) -> usize {
        self.opened.lock().iter().filter(|(its, file)| *its == id && file.strong_count() > 0).count()
    }
}

impl Devices for LvmPool {
    fn undo_files(&self, id: VolumeId) -> UndoFiles {
        let [growth, repair] = ["undo", "repair.undo"].map(|ending| self.group.dir.join(format!("{id}.{ending}")));
        UndoFiles { growth, repair }
    }

    fn is_open(&self, id: VolumeId, device: &Device) -> Result<Option<bool>, SysError> {
        mapper::stays_open(device, || self.copies_reading(id)).map(Some)
    }

    fn attach(&self, volume: &Volume, read_only: bool) -> Result<Device, SysError> {
        let name = volume.id.to_string();
        self.whole(volume.id)?;
        let base = self.group.blind_turn().activate(&name)?;
        if !read_only {
            return Ok(base);
        }
        mapper::add_read_only(&name, &base)?;
        let found = self.list(volume.id)?.into_iter().find(|device| device.read_only);
        found.ok_or(io::ErrorKind::NotFound).doing(|| "find the read-only device".into())
    }

    fn adjust(&self, device: &Device, volume: &Volume) -> Result<(), SysError> {
        let name = volume.id.to_string();
        match device.size()? < volume.size {
            false => Ok(()),
            true if device.read_only => mapper::resize_read_only(&name, &self.group.active_device(&name)?),
            // A crash came between LVM's commit and its reload of the table.
            true => self.group.blind_turn().reload(&name),
        }
    }

    fn detach(&self, id: VolumeId, device: &Device) -> Result<bool, SysError> {
        // LVM would try for seconds.
        if !device.read_only && (self.copies_reading(id) > 0 || !self.dependent_views(id).is_empty()) {
            return Ok(false);
        }
        let name = id.to_string();
        let outcome =
            if device.read_only { mapper::remove(device) } else { self.group.blind_turn().set_active(&name, false) };
        // LVM does nothing while it cannot read the disks.
        let outcome =
            outcome.or_else(|error| if self.group.is_readable() { Err(error) } else { mapper::remove(device) });
        Ok(outcome.inspect_err(|error| tracing::warn!(%error, "the device stays")).is_ok())
    }

    /// The counters start afresh when it is activated, so one that is not active has counted nothing.
    fn write_mark(&self, id: VolumeId) -> Result<u64, SysError> {
        self.list(id)?.iter().filter(|device| !device.read_only).map(Device::changes).sum()
    }

    fn list_in(&self, id: VolumeId, table: &DeviceTable) -> Result<Vec<Device>, SysError> {
        mapper::find_in(table, Some(&self.group.spec.name), &id.to_string())
    }
}
