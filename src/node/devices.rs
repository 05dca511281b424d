//! Keeps a volume's devices in line with its record.

use super::{Node, NodeError, OpenPool};
use crate::{
    linux::{self, Device, SysError},
    volume::{Limits, Volume, VolumeId},
};

impl Node {
    pub(super) fn own_devices(&self, pool: &OpenPool, id: VolumeId) -> Result<Vec<Device>, SysError> {
        Ok(pool.store.devices(id)?.into_iter().filter(|device| device.ours).collect())
    }

    /// Finds or makes the volume's device. After an error it may be attached and unused.
    pub(super) fn attach(&self, pool: &OpenPool, volume: &Volume, read_only: bool) -> Result<Device, NodeError> {
        let devices = pool.store.devices(volume.id)?;
        // Two writers with two caches would corrupt the data.
        if let Some(other) = devices.iter().find(|device| !device.ours && !device.read_only) {
            return Err(NodeError::InUse(format!("someone else has attached it as {:?}", other.path())));
        }
        let store = pool.changing(volume.id)?;
        let device = match devices.into_iter().find(|device| device.ours && device.read_only == read_only) {
            Some(device) => device.cancel_detach().map(|()| device)?,
            None => store.attach(volume, read_only)?,
        };
        if !device.direct_io {
            tracing::warn!(pool = %volume.pool, "the pool's filesystem refuses direct I/O, so data is cached twice");
        }
        self.configure(pool, &device, volume)?;
        Ok(device)
    }

    pub(super) fn configure_all(&self, pool: &OpenPool, devices: &[Device], volume: &Volume) -> Result<(), NodeError> {
        Ok(devices.iter().try_for_each(|device| self.configure(pool, device, volume))?)
    }

    /// Setting the limits also clears any that the number's last user had.
    fn configure(&self, pool: &OpenPool, device: &Device, volume: &Volume) -> Result<(), SysError> {
        pool.store.adjust(device, volume)?;
        self.throttle.set(device.number, volume.settings.limits)
    }

    /// False, with the limits in force again, when the device stays.
    pub(super) fn detach(&self, id: VolumeId, device: &Device) -> Result<bool, SysError> {
        let pool = self.find(id).ok().map(|(pool, _)| pool);
        // With no pool, only a note tells a logical volume from its namesake in another group.
        let is_noted = || self.uses.of(id).iter().any(|note| note.device == device.name);
        if pool.is_none() && device.mapper_name.is_some() && !is_noted() {
            return Ok(false);
        }
        // Cleared first: once detached, the number may be another volume's.
        self.throttle.set(device.number, Limits::default())?;
        let detached = match pool {
            Some(pool) if pool.expect_no_fault().is_ok() => pool.store.detach(id, device),
            // LVM does nothing without its disks.
            _ if device.mapper_name.is_some() => Ok(linux::mapper::remove(device).is_ok()),
            _ => self.host.stock.detach(device),
        };
        if let (Ok(false), Ok(volume)) = (&detached, self.volume(id)) {
            self.throttle.set(device.number, volume.settings.limits)?;
        }
        detached
    }

    /// Why something could write to a volume that is not mounted, if anything could.
    pub(super) fn possible_writer(&self, pool: &OpenPool, id: VolumeId) -> Result<Option<String>, SysError> {
        for device in pool.store.devices(id)?.into_iter().filter(|device| !device.read_only) {
            let is_open = match device.mapper_name {
                _ if !device.ours => return Ok(Some(format!("someone else has attached it as {:?}", device.path()))),
                // Then Berth has it open itself, and it was closed when that read began.
                Some(_) if self.activities.is_being_read(id) => false,
                Some(_) => linux::mapper::stays_open(&device)?,
                // Nothing else tells whether a loop device is open.
                None => device.is_claimed()? || !self.detach(id, &device)?,
            };
            if is_open {
                return Ok(Some(format!("a process or a mount still has {:?} open", device.path())));
            }
        }
        Ok(None)
    }

    /// Picks up the devices that an earlier process left attached.
    pub(super) fn recover_devices(&self) -> Result<(), SysError> {
        for id in linux::whole_devices()?.iter().filter_map(|name| linux::volume_on(name)) {
            let Ok((pool, volume)) = self.whole(id) else { continue };
            if let Err(error) = self.configure_all(&pool, &self.own_devices(&pool, id)?, &volume) {
                tracing::warn!(volume = %id, %error, "the volume's settings are not in force");
            }
        }
        Ok(())
    }
}
