//! Binds a staged volume at a workload's target path, and the reverse.

use std::sync::Arc;

use super::{
    Attachments, Capability, MountPoint,
    mount_point::{Scaffold, remove_if_empty, staged_device},
    uses::{Target, Use},
};
use crate::{
    linux::{Device, mount},
    node::{NameLock, Node, NodeError, pools::LockedVolume},
    volume::{AccessMode, AccessType, VolumeId},
};

impl LockedVolume<'_> {
    pub fn publish(
        &mut self,
        staging: &MountPoint,
        target: &MountPoint,
        capability: &Capability,
        read_only: bool,
    ) -> Result<(), NodeError> {
        let (staging, path, mode) = (staging.resolve(), target.resolve(), capability.mode);
        if path.starts_with(&staging) || staging.starts_with(&path) {
            return Err(NodeError::BadMountPoint(path, "overlaps the staging path"));
        }
        let flags = capability.flags.clone().with_read_only(read_only || mode == AccessMode::ReaderOnly);
        let attachments = self.survey_for_use(&staging, &capability.flags)?;
        let note = |device: &Device| {
            let target = Some(Target { staging: staging.clone(), mode });
            attachments.note(Use {
                path: path.clone(),
                device: device.name.clone(),
                flags: flags.fingerprint(),
                target,
            });
        };

        let fits = capability.check(self.kind);
        let repeated = attachments.repeated(&path, |mount, earlier| {
            let same = |earlier: &Use| {
                earlier.flags == flags.fingerprint()
                    && earlier.target.as_ref().is_some_and(|target| target.mode == mode)
            };
            fits.is_ok() && earlier.map_or(mount.read_only == flags.is_read_only(), same)
        })?;
        fits?;
        if let Some(device) = repeated {
            note(&device);
            return Ok(());
        }
        let source = if self.kind == AccessType::Block { staged_device(&staging) } else { staging.clone() };
        if attachments.at(&source).is_none() {
            return Err(NodeError::NotStaged(staging));
        }
        if let Some((other, _)) = attachments.targets().find(|(_, other)| !mode.is_shared() || !other.mode.is_shared())
        {
            return Err(NodeError::SingleTarget(other.into()));
        }

        let mut scaffold = Scaffold::default();
        let mut bind = || {
            // A read-only mount does not stop writes to a device, so those get a read-only device.
            let device = self.device(self.kind == AccessType::Block && flags.is_read_only())?;
            note(&device);
            if self.kind == AccessType::Block {
                scaffold.file(&path)?;
                Ok::<_, NodeError>(mount::bind(&device.path(), &path, &flags)?)
            } else {
                scaffold.directory(&path)?;
                Ok(mount::bind(&source, &path, &flags)?)
            }
        };
        bind().inspect_err(|_| self.stack().detach_unused())?;
        scaffold.keep();
        tracing::info!(target = ?path, read_only = flags.is_read_only(), "published");
        Ok(())
    }
}

impl Node {
    /// It needs nothing of the pool, so it takes none of its threads. Pods stop whatever hangs.
    pub async fn unpublish(self: &Arc<Self>, id: VolumeId, target: MountPoint) -> Result<(), NodeError> {
        let again = target.clone();
        let unpublish = move |lock: &NameLock| Ok(lock.node.unmount_target(id, &target)?.tidy()?);
        match self.exclusively_in(None, id.name_digest(), unpublish).await {
            // The lock is held by a call that is stuck. The devices are left to the unstage.
            Err(NodeError::Busy) if self.pools.slot_of(id).is_some_and(|slot| slot.hangs()) => {
                self.concurrently(move |node| node.unmount_target(id, &again).map(drop)).await
            }
            other => other,
        }
    }

    fn unmount_target(&self, id: VolumeId, target: &MountPoint) -> Result<Attachments<'_>, NodeError> {
        let path = target.resolve();
        let mut attachments = Attachments::survey_for_change(self, id)?;
        attachments.unmount(&path)?;
        if !attachments.is_mount_point(&path) {
            remove_if_empty(&path)?;
        }
        tracing::info!(target = ?path, "unpublished");
        Ok(attachments)
    }
}
