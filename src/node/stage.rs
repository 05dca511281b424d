//! Attaches a volume and mounts it at its staging path, and the reverse.

use std::{path::Path, sync::Arc};

use super::{
    MountPoint, Node, NodeError, OpenPool, Work, expand,
    filesystem::Attached,
    mount_point::{Scaffold, remove_if_empty, staged_device},
    presence::Presence,
    uses::Use,
};
use crate::{
    linux::{Device, MountFlags, filesystem, mount},
    volume::{AccessMode, AccessType, Generation, Provisioning, Volume, VolumeId},
};

/// How a caller wants to use a volume.
#[derive(Clone)]
pub struct Capability {
    /// `None` is a filesystem whose type is left open.
    pub kind: Option<AccessType>,
    pub mode: AccessMode,
    pub flags: MountFlags,
}

impl Capability {
    pub fn check(&self, has: AccessType) -> Result<(), NodeError> {
        if self.kind.map_or(has != AccessType::Block, |kind| kind == has) {
            return Ok(());
        }
        Err(NodeError::WrongKind { has, wants: self.kind.map_or("a filesystem".into(), |kind| kind.to_string()) })
    }
}

impl Node {
    /// `consent` is the generation that the controller has just said is this node's.
    pub fn stage(
        &self,
        id: VolumeId,
        staging: &MountPoint,
        capability: &Capability,
        consent: Option<Generation>,
    ) -> Result<(), NodeError> {
        let (pool, volume) = self.sound(id)?;
        let staging = staging.resolve();
        let path = if volume.kind == AccessType::Block { staged_device(&staging) } else { staging.clone() };
        let presence = self.survey_for_use(&pool, &volume, &staging, &capability.flags)?;
        let flags = capability.flags.fingerprint();
        let fits = capability.check(volume.kind);
        let repeated =
            presence.repeated(&path, |_, note| fits.is_ok() && note.is_none_or(|note| note.flags == flags))?;
        fits?;
        let note = |device: &Device| {
            presence.note(Use { path: path.clone(), device: device.name.clone(), flags: flags.clone(), target: None });
        };

        if let Some(device) = repeated {
            note(&device);
            self.configure_all(&pool, &presence.devices, &volume)?;
        } else {
            if volume.custody.is_some() && consent != Some(volume.generation()) {
                return Err(NodeError::NeedsConsent("none has given it"));
            }
            // That must be durable before the first write.
            let volume = if volume.untouched {
                pool.save(Volume { untouched: false, ..Volume::clone(&volume) })?
            } else {
                volume
            };
            let mut scaffold = Scaffold::default();
            scaffold.directory(&staging)?;
            if volume.kind == AccessType::Block {
                scaffold.file(&path)?;
            }
            self.attach_and_mount(&pool, &volume, &path, &capability.flags, note)
                .inspect_err(|_| self.detach_unused(id))?;
            scaffold.keep();
            tracing::info!(?staging, "staged");
        }

        // No expand call follows for a volume that grew while it was not in use.
        let grow = || match self.sound(id)? {
            (pool, volume) if volume.pending_growth().is_some() => {
                expand::grow_mounted(&pool, volume, &Presence::survey(self, id)?)
            }
            _ => Ok(()),
        };
        grow().unwrap_or_else(|error| tracing::warn!(%error, "the filesystem's growth is put off"));
        Ok(())
    }

    /// First mounts a filesystem afresh that has stopped after an error, since nothing could use it.
    pub(super) fn survey_for_use(
        &self,
        pool: &OpenPool,
        volume: &Volume,
        staging: &Path,
        flags: &MountFlags,
    ) -> Result<Presence<'_>, NodeError> {
        pool.expect_no_fault()?;
        let mut presence = Presence::survey_for_change(self, volume.id)?;
        let Some(why) = presence.at(staging).and_then(|(mount, _)| filesystem::stoppage(mount)) else {
            return Ok(presence);
        };
        let obstacle = presence.uses().find_map(|note| match note.path == staging {
            true => (note.flags != flags.fingerprint()).then(|| "it was staged with other flags; unstage it".into()),
            false => Some(format!("it is still mounted at {:?}; stop the workload that uses that", note.path)),
        });
        if let Some(obstacle) = obstacle {
            return Err(NodeError::Stopped { why, obstacle });
        }
        tracing::warn!(why, "mounting the volume afresh");
        presence.unmount(staging)?;
        let note = |device: &Device| {
            presence.note(Use {
                path: staging.into(),
                device: device.name.clone(),
                flags: flags.fingerprint(),
                target: None,
            });
        };
        self.attach_and_mount(pool, volume, staging, flags, note).inspect_err(|_| self.detach_unused(volume.id))?;
        Ok(Presence::survey(self, volume.id)?)
    }

    fn attach_and_mount(
        &self,
        pool: &OpenPool,
        volume: &Volume,
        path: &Path,
        flags: &MountFlags,
        note: impl Fn(&Device),
    ) -> Result<(), NodeError> {
        // A copy of the pool, or a restore from backup, may have made the file sparse.
        if pool.intact_allocation(volume)? < volume.size
            && volume.settings.provisioning == Provisioning::Thick
            && let Err(error) = pool.changing(volume.id)?.provide(volume)
        {
            tracing::warn!(%error, "the volume's space cannot be reserved again");
        }
        let device = self.attach(pool, volume, false)?;
        note(&device);
        let AccessType::Mount(kind) = volume.kind else { return Ok(mount::bind(&device.path(), path, flags)?) };
        // Attaching has ended any loan.
        Attached { pool, volume: self.volume(volume.id)?, kind, device: &device }.mount(path, flags)
    }

    /// Tried even while the pool hangs.
    pub async fn unstage(self: &Arc<Self>, id: VolumeId, staging: MountPoint) -> Result<(), NodeError> {
        let share = self.slot_of(id).map(|slot| (slot, Work::Unstage));
        self.exclusively_in(share, id.name_digest(), move |node| node.unmount_staging(id, &staging)).await
    }

    fn unmount_staging(&self, id: VolumeId, staging: &MountPoint) -> Result<(), NodeError> {
        let staging = staging.resolve();
        let mut presence = Presence::survey_for_change(self, id)?;
        if let Some((path, _)) = presence.targets().find(|(_, target)| target.staging == staging) {
            return Err(NodeError::InUse(format!("it is still published at {path:?}")));
        }
        let device_file = staged_device(&staging);
        let is_block =
            presence.at(&device_file).is_some() || self.volume(id).is_ok_and(|volume| volume.kind == AccessType::Block);
        presence.unmount(&device_file)?;
        presence.unmount(&staging)?;
        if is_block && !presence.is_mount_point(&device_file) {
            remove_if_empty(&device_file)?;
        }
        presence.tidy()?;
        tracing::info!(?staging, "unstaged");
        Ok(())
    }
}
