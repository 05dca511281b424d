//! Mounts a volume's filesystem, and on the way repairs it if it asks for that.

use std::path::Path;

use crate::{
    linux::{
        Device, Doing, MountFlags, MountTable,
        filesystem::{self, Superblock, ext4_repair, ext4_repair::Preened},
        mount::{self, MountError},
        unix_seconds,
    },
    node::{NodeError, pools::LockedVolume},
    volume::{Filesystem, FilesystemDamage, FilesystemNotes, Repair, summary_of},
};

/// A volume's filesystem, on its attached device.
pub struct Attached<'a, 'lock> {
    pub volume: &'a mut LockedVolume<'lock>,
    pub kind: Filesystem,
    pub device: &'a Device,
}

impl LockedVolume<'_> {
    /// Losing a note costs nothing but the report, so the call goes on.
    pub fn note(&mut self, edit: impl FnOnce(&mut FilesystemNotes)) {
        let mut notes = self.filesystem.clone();
        edit(&mut notes);
        if notes != self.filesystem
            && let Err(error) = self.change(|volume| volume.filesystem = notes)
        {
            tracing::warn!(%error, "the state of the filesystem is not recorded");
        }
    }
}

impl Attached<'_, '_> {
    /// For the record and the log. A tool's findings name files, which an encrypted volume must not give away.
    pub fn disclose<'a>(&self, findings: &'a str) -> &'a str {
        if self.volume.is_encrypted() { "details are not kept for an encrypted volume" } else { findings }
    }

    pub fn note_repair(&mut self, findings: &str) {
        let repair = Repair { unix_seconds: unix_seconds(), summary: summary_of(self.disclose(findings)) };
        tracing::warn!(findings = repair.summary, "repaired the filesystem");
        self.volume.note(|notes| (notes.damage, notes.last_repair) = (None, Some(repair)));
    }

    fn damaged(&mut self, why: impl ToString) -> NodeError {
        let damage = FilesystemDamage { summary: summary_of(why), prevents_stage: true };
        let error = NodeError::Damaged(damage.to_string());
        self.volume.note(|notes| notes.damage = Some(damage));
        error
    }

    pub fn undo_what_was_cut_short(&self) -> Result<(), NodeError> {
        if self.kind == Filesystem::Ext4 {
            self.volume.pool.devices().undo_files(self.volume.id).roll_back(&self.device.path())?;
        }
        Ok(())
    }

    pub fn preen(&self) -> Result<Preened, NodeError> {
        let (device, undo) = (self.device.path(), self.volume.pool.devices().undo_files(self.volume.id));
        // That file would hold plaintext.
        let undo = (!self.volume.is_encrypted()).then_some(undo.repair);
        Ok(ext4_repair::preen(&device, undo.as_deref()).at("check the filesystem on", &device)?)
    }

    fn repair_safely(&mut self) -> Result<(), NodeError> {
        match self.preen()? {
            Preened::Sound(findings) => self.note_repair(&findings),
            // Mounting it may be the only way to make room.
            Preened::NoRoom => tracing::warn!("the pool is full, so the filesystem's repair is put off"),
            Preened::NeedsPerson(findings) => {
                return Err(self.damaged(format!("e2fsck will not mend it unasked: {}", self.disclose(&findings))));
            }
        }
        Ok(())
    }

    pub fn mount(mut self, path: &Path, flags: &MountFlags) -> Result<(), NodeError> {
        let (kind, device, is_copy) = (self.kind, self.device.path(), self.volume.is_copy());
        self.undo_what_was_cut_short()?;
        let superblock = filesystem::examine(kind, &device).map_err(|error| NodeError::Damaged(error.to_string()))?;
        if superblock == Superblock::Missing {
            return Err(self.damaged(format!("it was formatted as {kind}, and no such superblock is there now")));
        }
        let is_mounted_elsewhere = self.device.is_claimed()?;
        if self.volume.is_encrypted() && !is_mounted_elsewhere {
            filesystem::renew_decrypted_uuid(self.volume, &device).map_err(|error| self.damaged(error))?;
        }
        let mut may_repair = kind == Filesystem::Ext4 && !is_mounted_elsewhere && !flags.is_read_only();
        if may_repair && superblock == Superblock::AsksForRepair {
            self.repair_safely()?;
            may_repair = false;
        }
        if !is_mounted_elsewhere {
            self.grow_before_mounting(flags)?;
        }

        let mut outcome = mount::filesystem(&device, path, kind, flags, is_copy);
        // An error that was recorded in the journal shows only once that is replayed.
        let asks = |outcome: &Result<(), MountError>| match outcome {
            Ok(()) => ext4_repair::is_asked_for(&device).unwrap_or(false),
            Err(error) => error.is_corruption(),
        };
        if may_repair && asks(&outcome) {
            outcome.map_or(Ok(()), |()| mount::unmount(path))?;
            self.repair_safely()?;
            outcome = mount::filesystem(&device, path, kind, flags, is_copy);
        }
        match outcome {
            Err(refusal @ MountError::Refused { .. }) => return Err(self.damaged(refusal)),
            other => other?,
        }

        if is_mounted_elsewhere && let Some(why) = MountTable::read()?.top(path).and_then(filesystem::stoppage) {
            mount::unmount(path)?;
            return Err(NodeError::Stopped { why, obstacle: "something still has it mounted; stop that first".into() });
        }
        if !flags.is_read_only() {
            self.volume.note(|notes| _ = notes.damage.take_if(|damage| damage.prevents_stage));
            if kind == Filesystem::Ext4 {
                filesystem::remove_lost_and_found(path);
            }
        }
        Ok(())
    }
}
