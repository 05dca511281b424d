//! Grows a volume: first its data, then its device, then its filesystem.

use nix::errno::Errno;

use crate::{
    linux::{
        MountFlags,
        filesystem::{self, ext4_offline, ext4_repair::Preened},
    },
    node::{
        MountPoint, NodeError,
        access::{Attached, Attachments},
        pools::LockedVolume,
    },
    pool::PoolError,
    volume::{AccessType, Bytes, Filesystem, SizeRange, Volume, summary_of},
};

const NO_CAPABILITY: &str = "the kernel allows that only with CAP_SYS_RESOURCE, which Berth lacks here";
const HAS_ERRORS: &str = "the kernel refuses, as it does after errors, which a stage repairs";

impl LockedVolume<'_> {
    pub fn expand(&mut self, range: SizeRange) -> Result<(), NodeError> {
        let pool = self.pool.clone();
        let step = self.needs.encryption.capacity_step(pool.disks().step());
        let capacity = range.size_after_growth(self.kind, self.capacity(), step)?;
        if capacity > self.capacity() {
            let size = range.with_header(self.kind, capacity, self.data_offset(), pool.disks().step())?;
            let requested_size = self.requested_size.map(|_| range.required());
            let grown = Volume { size, ..Volume::clone(self) };
            let no_room = |why: &dyn ToString| NodeError::NoRoomToGrow {
                pool: pool.spec.name.clone(),
                size,
                why: why.to_string(),
            };
            let hold = pool.book_change(self, &grown)?.map_err(|why| no_room(&why))?;
            if !pool.views().grows_under_views() && !pool.views().dependent_views(self.id).is_empty() {
                self.cancel_copies("its source was expanded")?;
            }
            self.provide(&grown)?.map_err(|error| match error {
                PoolError::Full | PoolError::TooLarge => no_room(&error),
                PoolError::NotNow(_) | PoolError::Format(_) | PoolError::System(_) => {
                    NodeError::unsaved(&pool.spec.name, error)
                }
            })?;
            self.change(|volume| (volume.size, volume.requested_size) = (size, requested_size))?;
            hold.keep();
            tracing::info!(%size, "expanded");
        }
        let resized = self.stack().own(&pool).and_then(|devices| self.stack().configure(&pool, &devices, self));
        resized.map_err(|error| NodeError::unsaved(&pool.spec.name, error))
    }

    /// Returns the size that the kernel reports for the device.
    pub fn expand_mounted(&mut self, path: &MountPoint, range: SizeRange) -> Result<Bytes, NodeError> {
        let attachments = Attachments::survey(self.node(), self.id)?;
        let (_, device) = attachments.locate(path)?;
        if range.required() > self.capacity() {
            return Err(NodeError::NotExpanded { size: self.capacity(), required: range.required() });
        }
        self.configure(&attachments.devices)?;
        self.grow_mounted(&attachments)?;
        Ok(device.size()?)
    }

    pub fn grow_mounted(&mut self, attachments: &Attachments) -> Result<(), NodeError> {
        let (AccessType::Mount(kind), Some(_)) = (self.kind, self.pending_growth()) else { return Ok(()) };
        if self.is_encrypted() && !filesystem::grows_while_mounted(kind) {
            return Err(NodeError::GrowsOnlyMounted);
        }
        let last_failure = self.filesystem.growth_failure.clone();
        let put_off =
            |why| last_failure.map_or(NodeError::GrowsWhenStaged(kind, why), |why| NodeError::CannotGrow(kind, why));
        let Some(mount) = attachments.writable_mount() else { return Err(put_off("it is mounted read-only")) };
        match filesystem::grow_mounted(kind, &mount.path, self.capacity()) {
            Ok(()) => self.note_growth(),
            Err(error) if kind == Filesystem::Ext4 && error.is(Errno::EPERM) => {
                Err(put_off(if filesystem::grows_while_mounted(kind) { HAS_ERRORS } else { NO_CAPABILITY }))
            }
            Err(error) => {
                self.note(|notes| notes.growth_failure = Some(summary_of(&error)));
                Err(error.into())
            }
        }
    }

    fn note_growth(&mut self) -> Result<(), NodeError> {
        tracing::info!(size = %self.size, "grew the filesystem");
        self.change(|volume| (volume.filesystem_size, volume.filesystem.growth_failure) = (volume.size, None))
    }
}

impl Attached<'_, '_> {
    /// Grows a filesystem that could not be grown once mounted. A failure leaves it whole, at its old size.
    pub fn grow_before_mounting(&mut self, flags: &MountFlags) -> Result<(), NodeError> {
        let (kind, volume) = (self.kind, self.volume.record());
        let is_hard_when_mounted =
            || volume.filesystem.growth_failure.is_some() || !filesystem::grows_while_mounted(kind);
        let grown = if volume.pending_growth().is_none() {
            return Ok(());
        } else if flags.forbids_replay() {
            Err("its mount flags forbid any write, even the replay of its journal; stage it without them".into())
        } else if volume.is_encrypted() && !filesystem::grows_while_mounted(kind) {
            // The undo file of a growth while it is unmounted would hold plaintext.
            Err(NodeError::GrowsOnlyMounted.to_string())
        } else if kind == Filesystem::Ext4 && !volume.is_encrypted() && is_hard_when_mounted() {
            self.grow_unmounted_ext4()
        } else if flags.is_read_only() {
            filesystem::grow_unseen(kind, &self.device.path(), volume.capacity()).map_err(summary_of)
        } else {
            return Ok(());
        };
        match grown {
            Ok(()) => {
                self.volume.note_growth().unwrap_or_else(|error| tracing::warn!(%error, "the growth will be repeated"))
            }
            Err(why) => {
                tracing::warn!(why, "the filesystem's growth is put off");
                self.undo_what_was_cut_short()?;
                self.volume.note(|notes| notes.growth_failure = Some(why));
            }
        }
        Ok(())
    }

    fn grow_unmounted_ext4(&self) -> Result<(), String> {
        match self.preen().map_err(summary_of)? {
            Preened::Sound(_) => {}
            Preened::NoRoom => return Err("its pool is full".into()),
            Preened::NeedsPerson(findings) => {
                return Err(summary_of(format!("it has errors that need `berth volume repair`: {findings}")));
            }
        }
        let (device, undo) = (self.device, self.volume.pool.devices().undo_files(self.volume.id));
        ext4_offline::grow(&device.path(), device.size().map_err(summary_of)?, &undo.growth).map_err(summary_of)
    }
}
