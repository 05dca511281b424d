//! Grows a volume: first its data, then its device, then its filesystem.

use std::sync::Arc;

use nix::errno::Errno;

use super::{
    MountPoint, Node, NodeError, OpenPool,
    filesystem::{Attached, take_note},
    presence::Presence,
};
use crate::{
    linux::{
        MountFlags,
        filesystem::{self, ext4_offline, ext4_repair::Preened},
    },
    pool::PoolError,
    volume::{AccessType, Bytes, Filesystem, FilesystemNotes, SizeRange, Volume, VolumeId, summary_of},
};

const NO_CAPABILITY: &str = "the kernel allows that only with CAP_SYS_RESOURCE, which Berth lacks here";
const HAS_ERRORS: &str = "the kernel refuses, as it does after errors, which a stage repairs";

impl Node {
    pub fn expand(&self, id: VolumeId, range: SizeRange) -> Result<Arc<Volume>, NodeError> {
        let (pool, mut volume) = self.sound(id)?;
        let size = range.size_after_growth(volume.kind, volume.size, pool.store.step())?;
        if size > volume.size {
            let requested_size = volume.requested_size.map(|_| range.required());
            let grown = Volume { size, requested_size, ..Volume::clone(&volume) };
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
        grow_mounted(&pool, volume, &presence)?;
        Ok(device.size()?)
    }
}

pub(super) fn grow_mounted(pool: &OpenPool, mut volume: Arc<Volume>, presence: &Presence) -> Result<(), NodeError> {
    let AccessType::Mount(kind) = volume.kind else { return Ok(()) };
    if volume.pending_growth().is_none() {
        return Ok(());
    }
    let last_failure = volume.filesystem.growth_failure.clone();
    let put_off =
        |why| last_failure.map_or(NodeError::GrowsWhenStaged(kind, why), |why| NodeError::CannotGrow(kind, why));
    let Some(mount) = presence.writable_mount() else { return Err(put_off("it is mounted read-only")) };
    match filesystem::grow_mounted(kind, &mount.path, volume.size) {
        Ok(()) => note_growth(pool, &volume).map(drop),
        Err(error) if kind == Filesystem::Ext4 && error.is(Errno::EPERM) => {
            Err(put_off(if filesystem::grows_while_mounted(kind) { HAS_ERRORS } else { NO_CAPABILITY }))
        }
        Err(error) => {
            take_note(pool, &mut volume, |notes| notes.growth_failure = Some(summary_of(&error)));
            Err(error.into())
        }
    }
}

/// Grows a filesystem that could not be grown once mounted. A failure leaves it whole, at its old size.
pub(super) fn grow_before_mounting(attached: &mut Attached, flags: &MountFlags) -> Result<(), NodeError> {
    let (kind, device, volume) = (attached.kind, attached.device.path(), attached.volume.clone());
    let is_hard_when_mounted = || volume.filesystem.growth_failure.is_some() || !filesystem::grows_while_mounted(kind);
    let grown = if volume.pending_growth().is_none() {
        return Ok(());
    } else if flags.forbids_replay() {
        Err("its mount flags forbid any write, even the replay of its journal; stage it without them".into())
    } else if kind == Filesystem::Ext4 && is_hard_when_mounted() {
        grow_unmounted_ext4(attached)
    } else if flags.is_read_only() {
        filesystem::grow_unseen(kind, &device, volume.size).map_err(summary_of)
    } else {
        return Ok(());
    };
    match grown.map(|()| note_growth(attached.pool, &volume)) {
        Ok(Ok(grown)) => attached.volume = grown,
        Ok(Err(error)) => tracing::warn!(%error, "the growth will be repeated"),
        Err(why) => {
            tracing::warn!(why, "the filesystem's growth is put off");
            attached.undo_what_was_cut_short()?;
            attached.note(|notes| notes.growth_failure = Some(why));
        }
    }
    Ok(())
}

fn grow_unmounted_ext4(attached: &Attached) -> Result<(), String> {
    match attached.preen().map_err(summary_of)? {
        Preened::Sound(_) => {}
        Preened::NoRoom => return Err("its pool is full".into()),
        Preened::NeedsPerson(findings) => {
            return Err(summary_of(format!("it has errors that need `berth volume repair`: {findings}")));
        }
    }
    let (device, undo) = (attached.device, attached.pool.store.undo_files(attached.volume.id));
    ext4_offline::grow(&device.path(), device.size().map_err(summary_of)?, &undo.growth).map_err(summary_of)
}

fn note_growth(pool: &OpenPool, volume: &Volume) -> Result<Arc<Volume>, NodeError> {
    tracing::info!(size = %volume.size, "grew the filesystem");
    let filesystem = FilesystemNotes { growth_failure: None, ..volume.filesystem.clone() };
    pool.save(Volume { filesystem_size: volume.size, filesystem, ..volume.clone() })
}
