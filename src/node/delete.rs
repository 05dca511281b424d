//! Deletes a volume or snapshot that nothing uses.

use super::{Node, NodeError, OpenPool};
use crate::{
    linux::{Device, MountTable},
    volume::{Cause, Phase, Volume, VolumeId},
};

impl Node {
    /// Into the trash, if the volume's settings say so.
    pub fn delete(&self, id: VolumeId) -> Result<(), NodeError> {
        self.activities.stop_job(id)?;
        let (pool, volume) = match self.stored(id) {
            Err(NodeError::NotFound(_)) => return Ok(()),
            other => other?,
        };
        let keep = volume.settings.keep_deleted_for();
        match volume.phase() {
            _ if volume.tombstone.is_some() => self.carry_out_tombstone(&pool, &volume),
            _ if volume.filling.is_some() || volume.trash.is_some() => self.erase(&pool, &volume),
            Phase::Arriving(_) | Phase::Leaving(_) => Err(NodeError::ChangingHands),
            Phase::Owned if keep.is_zero() => self.erase(&pool, &volume),
            Phase::Owned => self.move_to_trash(&pool, &volume, Cause::Deleted, keep),
        }
    }

    pub(super) fn erase(&self, pool: &OpenPool, volume: &Volume) -> Result<(), NodeError> {
        self.let_go(pool, volume.id)?;
        pool.remove(volume.id)?;
        tracing::info!(id = %volume.id, name = %volume.name, "deleted");
        Ok(())
    }

    /// Makes sure that nothing uses the volume, and drops what is left of its uses.
    pub(super) fn let_go(&self, pool: &OpenPool, id: VolumeId) -> Result<(), NodeError> {
        self.activities.stop_job(id)?;
        if self.activities.is_being_read(id) {
            return Err(NodeError::InUse("a copy of it is being made".into()));
        }
        let devices = pool.store.devices(id)?;
        if !devices.is_empty() {
            let table = MountTable::read()?;
            let held = |device: &Device| NodeError::InUse(format!("{:?} is held by someone else", device.path()));
            for device in &devices {
                if let Some(mount) = table.iter().find(|mount| mount.is_of(device)) {
                    return Err(NodeError::InUse(format!("it is mounted at {:?}", mount.path)));
                }
                if !device.ours {
                    return Err(held(device));
                }
            }
            // What is left was attached by a stage that crashed, or was busy during an unstage.
            for device in &devices {
                if device.is_claimed()? || !self.detach(id, device)? {
                    return Err(held(device));
                }
            }
        }
        self.uses.replace(id, Vec::new());
        self.activities.forget(id);
        Ok(())
    }
}
