//! Deletes a volume or snapshot that no workload uses.

use crate::{
    linux::{Device, MountTable},
    node::{NameLock, NodeError, pools::LockedVolume},
    volume::{Cause, Disposal, IdType, State, VolumeId},
};

impl NameLock {
    /// Into the trash, if the volume's settings say so.
    pub fn delete(&self, id: VolumeId) -> Result<(), NodeError> {
        let volume = match self.stored(id) {
            Err(NodeError::NotFound(_)) => return Ok(()),
            other => other?,
        };
        let keep = volume.settings.keep_deleted_for();
        match (volume.state(), &volume.group) {
            (State::Condemned(_), _) => volume.carry_out_tombstone(),
            (State::Trashed(..) | State::Arriving(_), _) => volume.erase(),
            (State::Standby(..), _) => volume.end_standby(Disposal::Erase),
            (State::Ready, _) if volume.backup.is_some() => volume.erase(),
            (State::Copying(_), _) if volume.replaces.is_some() => volume.erase(),
            (_, Some(group)) => Err(NodeError::GroupMember(group.name.clone())),
            (State::Copying(_) | State::Failed(_) | State::Trimmed(_), _) => volume.erase(),
            (State::Sealed { .. } | State::Arrived(_), _) => Err(NodeError::ChangingHands),
            (State::Ready | State::Offered(_), _) => {
                // CSI has a restore keep its snapshot.
                if id.id_type() == IdType::Volume && volume.has_readers() {
                    volume.unmounted_devices()?;
                    volume.cancel_copies("its source was deleted")?;
                }
                let base = volume.last_backup.as_ref().and_then(|last| last.base);
                if keep.is_zero() { volume.erase() } else { volume.move_to_trash(Cause::Deleted, keep) }?;
                base.into_iter().for_each(|base| self.drop_base(base));
                Ok(())
            }
        }
    }

    /// So that the room is back when the call returns.
    fn drop_base(&self, base: VolumeId) {
        let dropped = self.then(base).and_then(|lock| lock.drop_if_outdated(base));
        dropped.unwrap_or_else(|error| tracing::warn!(%error, "a base is left to housekeeping"));
    }

    pub fn drop_if_outdated(&self, base: VolumeId) -> Result<(), NodeError> {
        self.stored(base).ok().filter(|it| self.node.is_outdated_base(it)).map_or(Ok(()), LockedVolume::erase)
    }
}

impl LockedVolume<'_> {
    pub fn erase(self) -> Result<(), NodeError> {
        self.let_go()?;
        let (node, volume) = (self.node(), self.record());
        self.remove()?;
        tracing::info!(id = %volume.id, name = %volume.name, "deleted");
        node.drop_view_of(&volume);
        Ok(())
    }

    /// What is left was attached by a stage that crashed, or was busy during an unstage.
    fn unmounted_devices(&self) -> Result<Vec<Device>, NodeError> {
        let devices = self.pool.attached(self.id)?;
        let table = (!devices.is_empty()).then(MountTable::read).transpose()?;
        for device in &devices {
            if let Some(mount) = table.iter().flat_map(|table| table.iter()).find(|mount| mount.is_of(device)) {
                return Err(NodeError::InUse(format!("it is mounted at {:?}", mount.path)));
            } else if !device.ours {
                return Err(held(device));
            }
        }
        Ok(devices)
    }

    /// Makes sure that nothing uses the volume, and drops what is left of its uses.
    pub fn let_go(&self) -> Result<(), NodeError> {
        self.node().jobs.stop(self.id)?;
        self.expect_no_readers()?;
        for device in &self.unmounted_devices()? {
            if device.is_claimed()? || !self.stack().detach(device)? {
                return Err(held(device));
            }
        }
        self.node().uses.replace(self.id, Vec::new());
        self.node().jobs.forget(self.id);
        Ok(())
    }
}

fn held(device: &Device) -> NodeError {
    NodeError::InUse(format!("{:?} is held by someone else", device.path()))
}
