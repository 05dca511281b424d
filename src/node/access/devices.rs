//! Turns a volume into the device that is mounted, and keeps that in line with its record.

use std::collections::BTreeSet;

use super::Attachments;
use crate::{
    linux::{self, Device, DeviceTable, SysError, crypt, mapper},
    node::{Node, NodeError, OpenPool, pools::LockedVolume},
    volume::{Limits, Volume, VolumeId},
};

/// One volume's devices.
#[derive(Clone, Copy)]
pub struct DeviceStack<'a> {
    pub node: &'a Node,
    pub id: VolumeId,
}

impl<'a> LockedVolume<'a> {
    pub fn stack(&self) -> DeviceStack<'a> {
        DeviceStack { node: self.node(), id: self.id }
    }

    /// Finds or makes the device that is mounted. An encrypted volume must have been unlocked.
    /// After an error it may be attached and unused.
    pub fn device(&mut self, read_only: bool) -> Result<Device, NodeError> {
        let device = match self.is_encrypted() {
            true => self.decrypted_device(read_only),
            false => self.topmost_device(read_only),
        }?;
        self.configure(std::slice::from_ref(&device)).map(|()| device)
    }

    /// The one that is there, or else a new one from the pool.
    pub(super) fn topmost_device(&mut self, read_only: bool) -> Result<Device, NodeError> {
        let devices = self.pool.attached(self.id)?;
        // Two writers with two caches would corrupt the data.
        if let Some(other) = devices.iter().find(|device| !device.ours && !device.read_only) {
            return Err(NodeError::InUse(format!("someone else has attached it as {:?}", other.path())));
        }
        let found = devices.into_iter().find(|device| device.ours && device.read_only == read_only);
        let device = self.attach(found, read_only)?;
        if !device.direct_io {
            tracing::warn!(pool = %self.pool.spec.name, "the pool's filesystem refuses direct I/O, so data is cached twice");
        }
        Ok(device)
    }

    pub fn configure(&self, devices: &[Device]) -> Result<(), NodeError> {
        Ok(self.stack().configure(&self.pool, devices, self)?)
    }
}

impl DeviceStack<'_> {
    pub fn own(self, pool: &OpenPool) -> Result<Vec<Device>, SysError> {
        Ok(pool.attached(self.id)?.into_iter().filter(|device| device.ours).collect())
    }

    /// Setting the limits also clears any that the number's last user had.
    pub fn configure(self, pool: &OpenPool, devices: &[Device], volume: &Volume) -> Result<(), SysError> {
        devices.iter().try_for_each(|device| {
            pool.devices().adjust(device.stored(), volume)?;
            if let Some(base) = &device.ciphertext {
                crypt::adjust(device, volume)?;
                self.node.throttle.set(base.number, Limits::default())?;
            }
            self.node.throttle.set(device.number, volume.settings.limits)
        })
    }

    /// False, with the limits in force again, when the device stays.
    pub fn detach(self, device: &Device) -> Result<bool, SysError> {
        let Self { node, id } = self;
        let pool = node.pools.find(id).ok().map(|(pool, _)| pool);
        let is_known = pool.is_some() || node.uses.of(id).iter().any(|note| note.device == device.name);
        let base = device.stored();
        let Some(without_pool) = node.pools.host.detach_without_pool(base, is_known) else { return Ok(false) };
        // Cleared first: once detached, the number may be another volume's.
        node.throttle.set(device.number, Limits::default())?;
        let sound = pool.filter(|pool| pool.expect_no_fault().is_ok());
        let detach_base = || sound.map_or_else(without_pool, |pool| pool.devices().detach(id, base));
        let detached = match device.ciphertext.as_ref().map(|_| mapper::remove(device)) {
            None => detach_base(),
            Some(Ok(())) if device.read_only => return Ok(true),
            Some(Ok(())) => return detach_base(),
            Some(Err(error)) => {
                tracing::warn!(%error, "the volume stays decrypted");
                Ok(false)
            }
        };
        if let (Ok(false), Ok(volume)) = (&detached, node.volume(id)) {
            node.throttle.set(device.number, volume.settings.limits)?;
        }
        detached
    }

    /// For after a check, and a failed stage or publish: no teardown call follows a final error.
    pub fn detach_unused(self) {
        if let Err(error) = Attachments::survey(self.node, self.id).and_then(|attachments| attachments.tidy()) {
            tracing::warn!(%error, "a device may be left attached");
        }
    }

    /// Why something could write to a volume that is not mounted, if anything could.
    pub fn possible_writer(self, pool: &OpenPool) -> Result<Option<String>, SysError> {
        let is_open = |device: &Device| match device.ciphertext {
            Some(_) => mapper::stays_open(device, || 0).map(Some),
            None => pool.devices().is_open(self.id, device),
        };
        for device in pool.attached(self.id)?.into_iter().filter(|device| !device.read_only) {
            if !device.ours {
                return Ok(Some(format!("someone else has attached it as {:?}", device.path())));
            } else if is_open(&device)?.map_or_else(|| self.detach(&device).map(|gone| !gone), Ok)? {
                return Ok(Some(format!("a process or a mount still has {:?} open", device.path())));
            }
        }
        Ok(None)
    }
}

/// Picks up the devices that an earlier process left attached.
pub fn recover_devices(node: &Node) -> Result<(), SysError> {
    let table = DeviceTable::read()?;
    for id in linux::whole_devices()?.iter().filter_map(|name| linux::volume_on(name)).collect::<BTreeSet<_>>() {
        let (Ok((pool, volume)), stack) = (node.pools.stored(id), DeviceStack { node, id }) else { continue };
        let mut devices = pool.attached_in(id, &table)?;
        devices.retain(|device| device.ours);
        if let Err(error) = stack.configure(&pool, &devices, &volume) {
            tracing::warn!(volume = %id, %error, "the volume's settings are not in force");
        }
        // As after a crash in a create or a check, which no unstage follows.
        if devices.iter().any(|device| device.ciphertext.is_some()) && node.uses.of(id).is_empty() {
            stack.detach_unused();
        }
    }
    Ok(())
}
