//! Grows a volume: first its data, then its device, then its filesystem.

use std::sync::Arc;

use nix::errno::Errno;

use super::{MountPoint, Node, NodeError, OpenPool, presence::Presence};
use crate::{
    linux::{
        Device,
        filesystem::{self, ext4_offline},
    },
    pool::PoolError,
    volume::{Bytes, Filesystem, Kind, SizeRange, Volume, VolumeId},
};

const NO_CAPABILITY: &str = "the kernel allows that only with CAP_SYS_RESOURCE, which Berth lacks here";

impl Node {
    pub fn expand(&self, id: VolumeId, range: SizeRange) -> Result<Arc<Volume>, NodeError> {
        let (pool, mut volume) = self.sound(id)?;
        let size = range.size_after_growth(volume.kind, volume.size, pool.store.step())?;
        if size > volume.size {
            let grown = Volume { size, ..Volume::clone(&volume) };
            let no_room = |why: &dyn ToString| NodeError::NoRoomToGrow {
                pool: pool.spec.name.clone(),
                size,
                why: why.to_string(),
            };
            let hold = pool.book_change(&volume, &grown)?.map_err(|why| no_room(&why))?;
            pool.changing(id)?.provide(&grown).map_err(|error| match error {
                PoolError::Full | PoolError::TooLarge => no_room(&error),
                PoolError::NotNow(_) | PoolError::Restless(_) | PoolError::Format(_) | PoolError::System(_) => {
                    NodeError::unsaved(&pool.spec.name, error)
                }
            })?;
            volume = pool.save(grown)?;
            hold.keep();
            tracing::info!(%size, "expanded");
        }
        let resized = self
            .own_devices(&pool, id)
            .map_err(NodeError::from)
            .and_then(|devices| self.configure_all(&pool, &devices, &volume));
        resized.map_err(|error| NodeError::unsaved(&pool.spec.name, error))?;
        Ok(volume)
    }

    /// Returns the size that the kernel reports for the device.
    pub fn expand_mounted(&self, id: VolumeId, path: &MountPoint, range: SizeRange) -> Result<Bytes, NodeError> {
        let (pool, volume) = self.sound(id)?;
        let presence = Presence::survey(self, id)?;
        let (_, device) = presence.locate(path)?;
        if range.required() > volume.size {
            return Err(NodeError::NotExpanded { size: volume.size, required: range.required() });
        }
        self.configure_all(&pool, &presence.devices, &volume)?;
        grow_mounted(&pool, &volume, &presence)?;
        Ok(device.size()?)
    }
}

pub(super) fn grow_mounted(pool: &OpenPool, volume: &Volume, presence: &Presence) -> Result<(), NodeError> {
    let Kind::Mount(kind) = volume.kind else { return Ok(()) };
    if !volume.awaits_filesystem_growth() {
        return Ok(());
    }
    let mount = presence.writable_mount().ok_or(NodeError::GrowsWhenStaged(kind, "it is mounted read-only"))?;
    match filesystem::grow_mounted(kind, &mount.path, volume.size) {
        Err(error) if kind == Filesystem::Ext4 && error.is(Errno::EPERM) => {
            let why = if filesystem::grows_while_mounted(kind) {
                "the kernel refuses, as it does after filesystem errors"
            } else {
                NO_CAPABILITY
            };
            Err(NodeError::GrowsWhenStaged(kind, why))
        }
        other => other.map_err(NodeError::from).and_then(|()| note_growth(pool, volume)),
    }
}

/// Grows an ext4 that could not be grown once mounted. A failure leaves it whole, at its old size.
pub(super) fn grow_unmounted(pool: &OpenPool, volume: &Volume, device: &Device) -> Result<(), NodeError> {
    let undo = pool.store.undo_path(volume.id);
    match ext4_offline::grow(&device.path(), device.size()?, &undo) {
        Ok(()) => {
            note_growth(pool, volume).unwrap_or_else(|error| tracing::warn!(%error, "the growth will be repeated"))
        }
        Err(error) => {
            tracing::warn!(%error, "the filesystem's growth is put off");
            ext4_offline::roll_back(&device.path(), &undo)?;
        }
    }
    Ok(())
}

fn note_growth(pool: &OpenPool, volume: &Volume) -> Result<(), NodeError> {
    tracing::info!(size = %volume.size, "grew the filesystem");
    pool.save(Volume { filesystem_size: volume.size, ..volume.clone() }).map(drop)
}
