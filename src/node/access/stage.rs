//! Attaches a volume and mounts it at its staging path, and the reverse.

use std::{path::Path, sync::Arc};

use super::{
    Attached, Attachments, MountPoint, Use,
    mount_point::{Scaffold, remove_if_empty, staged_device},
};
use crate::{
    linux::{Device, MountFlags, filesystem, mount},
    node::{Node, NodeError, pools::LockedVolume, threads::Work},
    volume::{AccessMode, AccessType, Generation, Provisioning, Secrets, VolumeId},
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

impl<'a> LockedVolume<'a> {
    /// `consent` is the generation that the controller has just said is this node's.
    pub fn stage(
        &mut self,
        staging: &MountPoint,
        capability: &Capability,
        consent: Option<Generation>,
        secrets: &Secrets,
    ) -> Result<(), NodeError> {
        let staging = staging.resolve();
        let path = if self.kind == AccessType::Block { staged_device(&staging) } else { staging.clone() };
        let attachments = self.survey_for_use(&staging, &capability.flags)?;
        let (flags, fits) = (capability.flags.fingerprint(), capability.check(self.kind));
        let repeated =
            attachments.repeated(&path, |_, note| fits.is_ok() && note.is_none_or(|note| note.flags == flags))?;
        fits?;

        if let Some(device) = repeated {
            self.unlock(secrets)?;
            attachments.note(staging_use(&path, &device, &capability.flags));
            self.configure(&attachments.devices)?;
        } else {
            if !self.status.allows_stage(consent) {
                return Err(NodeError::NeedsConsent("none has given it"));
            }
            let mut scaffold = Scaffold::default();
            scaffold.directory(&staging)?;
            if self.kind == AccessType::Block {
                scaffold.file(&path)?;
            }
            self.unlock(secrets)
                .and_then(|()| self.attach_and_mount(&attachments, &path, &capability.flags))
                .inspect_err(|_| self.stack().detach_unused())?;
            scaffold.keep();
            tracing::info!(?staging, "staged");
        }

        // No expand call follows for a volume that grew while it was not in use.
        if self.pending_growth().is_some()
            && let Err(error) = Attachments::survey(self.node(), self.id)
                .map_err(NodeError::from)
                .and_then(|now| self.grow_mounted(&now))
        {
            tracing::warn!(%error, "the filesystem's growth is put off");
        }
        Ok(())
    }

    /// First mounts a filesystem afresh that has stopped after an error, since nothing could use it.
    pub fn survey_for_use(&mut self, staging: &Path, flags: &MountFlags) -> Result<Attachments<'a>, NodeError> {
        self.pool.expect_no_fault()?;
        let mut attachments = Attachments::survey_for_change(self.node(), self.id)?;
        let Some(why) = attachments.at(staging).and_then(|(mount, _)| filesystem::stoppage(mount)) else {
            return Ok(attachments);
        };
        let obstacle = attachments.uses().find_map(|note| match note.path == staging {
            true => (note.flags != flags.fingerprint()).then(|| "it was staged with other flags; unstage it".into()),
            false => Some(format!("it is still mounted at {:?}; stop the workload that uses that", note.path)),
        });
        if let Some(obstacle) = obstacle {
            return Err(NodeError::Stopped { why, obstacle });
        }
        tracing::warn!(why, "mounting the volume afresh");
        attachments.unmount(staging)?;
        self.attach_and_mount(&attachments, staging, flags).inspect_err(|_| self.stack().detach_unused())?;
        Ok(Attachments::survey(self.node(), self.id)?)
    }

    fn attach_and_mount(
        &mut self,
        attachments: &Attachments,
        path: &Path,
        flags: &MountFlags,
    ) -> Result<(), NodeError> {
        if self.untouched {
            // That must be durable before the first write.
            self.change(|volume| volume.untouched = false)?;
        }
        // A copy of the pool, or a restore from backup, may have made the file sparse.
        if self.pool.intact_allocation(self)? < self.size
            && self.settings.provisioning == Provisioning::Thick
            && let Err(error) = self.provide(&self.record())?
        {
            tracing::warn!(%error, "the volume's space cannot be reserved again");
        }
        let device = self.device(false)?;
        attachments.note(staging_use(path, &device, flags));
        let AccessType::Mount(kind) = self.kind else { return Ok(mount::bind(&device.path(), path, flags)?) };
        Attached { volume: self, kind, device: &device }.mount(path, flags)
    }
}

fn staging_use(path: &Path, device: &Device, flags: &MountFlags) -> Use {
    Use { path: path.into(), device: device.name.clone(), flags: flags.fingerprint(), target: None }
}

impl Node {
    /// Tried even while the pool hangs.
    pub async fn unstage(self: &Arc<Self>, id: VolumeId, staging: MountPoint) -> Result<(), NodeError> {
        let share = self.pools.slot_of(id).map(|slot| (slot, Work::Unstage));
        self.exclusively_in(share, id.name_digest(), move |lock| lock.node.unmount_staging(id, &staging)).await
    }

    fn unmount_staging(&self, id: VolumeId, staging: &MountPoint) -> Result<(), NodeError> {
        let staging = staging.resolve();
        let mut attachments = Attachments::survey_for_change(self, id)?;
        if let Some((path, _)) = attachments.targets().find(|(_, target)| target.staging == staging) {
            return Err(NodeError::InUse(format!("it is still published at {path:?}")));
        }
        let device_file = staged_device(&staging);
        let is_block = attachments.at(&device_file).is_some()
            || self.volume(id).is_ok_and(|volume| volume.kind == AccessType::Block);
        attachments.unmount(&device_file)?;
        attachments.unmount(&staging)?;
        if is_block && !attachments.is_mount_point(&device_file) {
            remove_if_empty(&device_file)?;
        }
        attachments.tidy()?;
        tracing::info!(?staging, "unstaged");
        Ok(())
    }
}
