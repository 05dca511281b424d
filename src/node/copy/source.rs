//! A volume that is about to be copied, and who may be writing to it.

use std::path::PathBuf;

use nix::sys::statvfs::statvfs;

use super::freezer::Freeze;
use crate::{
    linux::{BlockMap, Device, SysError, durable, filesystem, freeze},
    node::{NodeError, access::Attachments, pools::LockedVolume},
    volume::{AccessType, Bytes, Needs, SnapshotParameters, Volume, VolumeName},
};

pub struct Source<'a> {
    pub volume: LockedVolume<'a>,
    /// Where its filesystem is mounted.
    pub mount: Option<PathBuf>,
    /// What can write to it, if anything.
    pub user: Option<String>,
    /// A workload has it as a block device, which no freeze stops.
    pub is_unfreezable: bool,
    /// Its filesystem has replayed its journal, and has met no error since.
    knows_free_blocks: bool,
    writable_devices: Vec<Device>,
}

/// They differ once anything has written to the volume.
pub type WriteMarks = (u64, u64);

impl<'a> LockedVolume<'a> {
    pub fn into_source(self) -> Result<Source<'a>, NodeError> {
        let (node, pool) = (self.node(), &self.pool);
        // What a failed pool can still read may be all that is left, so only a hang is refused.
        if pool.hangs() {
            pool.expect_no_fault()?;
        }
        pool.intact_allocation(&self)?;
        if pool.devices().undo_files(self.id).any_exists()? {
            return Err(NodeError::CannotCopy(
                "a growth or repair of its filesystem was cut short; stage it once".into(),
            ));
        }
        let attachments = Attachments::survey(node, self.id)?;
        let staged = attachments.any_mount().map(|(mount, _)| mount.path.clone());
        let user = match staged {
            Some(_) => Some(format!("it is still staged on the node {}", node.location)),
            None => self.stack().possible_writer(pool)?.map(|why| format!("on the node {}, {why}", node.location)),
        };
        let writable_devices: Vec<_> = pool.attached(self.id)?.into_iter().filter(|device| !device.read_only).collect();
        let is_block = self.kind == AccessType::Block;
        let is_unfreezable =
            if staged.is_some() { is_block && attachments.has_writable_target() } else { user.is_some() };
        let mount = staged.filter(|_| !is_block);
        let knows_free_blocks = attachments.any_mount().filter(|_| !is_block).is_some_and(|(mount, device)| {
            !mount.has_superblock_option("ro") && filesystem::fault(mount, device).is_none()
        });
        // Flushed now, and not under the freeze or by LVM while all other volumes wait for their turn.
        match &mount {
            Some(mount) => freeze::write_back(mount),
            None => writable_devices.iter().try_for_each(|device| durable::sync(&device.path())),
        }
        .unwrap_or_else(|error| tracing::warn!(%error, "the copy gets only what has reached the disk"));
        Ok(Source { volume: self, mount, user, is_unfreezable, knows_free_blocks, writable_devices })
    }

    /// Whether a copy depends on it.
    pub fn has_readers(&self) -> bool {
        self.node().jobs.is_being_read(self.id) || !self.pool.views().dependent_views(self.id).is_empty()
    }

    pub fn expect_no_readers(&self) -> Result<(), NodeError> {
        if self.has_readers() { Err(NodeError::InUse("a copy of it is being made".into())) } else { Ok(()) }
    }

    pub fn cancel_copies(&self, why: &'static str) -> Result<(), NodeError> {
        tracing::warn!("cancelling a copy, since {why}");
        let views = self.pool.views();
        self.node().jobs.cancel_readers(self.id, &views.dependent_views(self.id), why)?;
        let dropped = views.dependent_views(self.id).into_iter().try_for_each(|view| views.drop_view(view));
        dropped.map_err(|error| NodeError::unsaved(&self.pool.spec.name, error))
    }
}

impl Source<'_> {
    /// The record of a snapshot that is yet to be taken.
    pub fn snapshot(&self, name: &VolumeName, parameters: &SnapshotParameters) -> Result<Volume, NodeError> {
        expect_formatted(self.volume.needs)?;
        let snapshot = self.volume.snapshot(name, self.volume.pool.birth(&self.volume.node().location)?);
        Ok(if parameters.is_thin { snapshot.holding(self.data_size()?) } else { snapshot })
    }

    pub fn data_size(&self) -> Result<Bytes, SysError> {
        let stats = self.mount.as_ref().and_then(|mount| statvfs(mount).ok());
        let in_use = stats.map(|it| self.volume.filesystem_size.minus(Bytes(it.blocks_free() * it.fragment_size())));
        self.volume.pool.views().data_size(&self.volume, in_use).map(|size| size.min(self.volume.size))
    }

    /// `None` where they are not known.
    pub fn used_blocks(&self) -> Option<BlockMap> {
        filesystem::used_while_mounted(self.mount.as_ref().filter(|_| self.knows_free_blocks)?, &self.volume)
    }

    /// `None` if it has no filesystem mounted, or someone else has frozen that.
    pub fn freeze(&self) -> Result<Option<Freeze>, SysError> {
        self.mount.as_ref().map_or(Ok(None), |mount| self.volume.node().freezer.freeze(self.volume.id, mount))
    }

    pub fn marks(&self) -> Result<WriteMarks, SysError> {
        let counted = self.writable_devices.iter().map(Device::changes).sum::<Result<_, _>>()?;
        Ok((counted, self.volume.pool.devices().write_mark(self.volume.id)?))
    }

    /// Why a group is refused.
    pub fn cannot_be_held(&self) -> NodeError {
        NodeError::CannotCopy(format!(
            "the write order cannot be kept, since nothing can hold the block volume {} still while it is published; stop its workload first",
            self.volume.name
        ))
    }
}

/// A cut may come after the source's first stage, and a copy that awaited a format would then lose its data to that.
pub fn expect_formatted(source: Needs) -> Result<(), NodeError> {
    let why = "it is encrypted, and has no content until its first stage has formatted it; stage it first";
    (!source.awaits_format).then_some(()).ok_or_else(|| NodeError::CannotCopy(why.into()))
}

pub fn marks(sources: &[Source]) -> Result<Vec<WriteMarks>, SysError> {
    sources.iter().map(Source::marks).collect()
}

pub fn written_under_freeze() -> NodeError {
    NodeError::CannotCopy("it was written to during the copy, or stayed frozen for longer than --longest-freeze; raise that, or stop its workload first".into())
}
