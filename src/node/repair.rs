//! Checks and repairs a volume's filesystem, when a person asks for that.

use std::sync::Arc;

use super::{Node, NodeError, capture::Subject, filesystem::Attached};
use crate::{
    linux::{
        self, Doing,
        filesystem::check::{self, Verdict},
    },
    volume::{AccessType, FilesystemDamage, Volume, VolumeId, summary_of},
};

pub struct FilesystemReport {
    pub verdict: Verdict,
    /// What the filesystem's tools printed.
    pub output: String,
    /// Of the volume as it was before a repair.
    pub snapshot: Option<Arc<Volume>>,
}

impl Node {
    /// Changes no data. What it finds makes the volume abnormal, or healthy again.
    pub fn check_filesystem(&self, id: VolumeId) -> Result<FilesystemReport, NodeError> {
        self.with_unmounted(id, |attached| {
            let (verdict, output) = attached.check()?;
            Ok(FilesystemReport { verdict, output, snapshot: None })
        })
    }

    pub fn repair_filesystem(&self, id: VolumeId, with_snapshot: bool) -> Result<FilesystemReport, NodeError> {
        let name = self.with_unmounted(id, |attached| {
            Ok(attached.volume.name.with_suffix(&format!("-before-repair-{}", linux::unix_nanos() / 1_000_000)))
        })?;
        let snapshot = with_snapshot.then(|| {
            let subject = self.subject(id)?;
            // So that the copy trusts none of the filesystem's own maps.
            let mut volume = Volume::clone(&subject.volume);
            let unchecked =
                || FilesystemDamage { summary: "it was about to be repaired".into(), prevents_stage: false };
            volume.filesystem.damage.get_or_insert_with(unchecked);
            self.take_snapshot(&Subject::with_record(subject, volume), &name, None, false)
        });
        let snapshot = snapshot.transpose().map_err(|error| match error {
            NodeError::CannotCopy(why) => {
                NodeError::CannotCopy(format!("{why}; make room, or repair it with --no-snapshot"))
            }
            other => other,
        })?;
        self.with_unmounted(id, |attached| {
            let device = attached.device.path();
            let output = check::repair(attached.kind, &device).at("repair the filesystem on", &device)?;
            let (verdict, findings) = attached.check()?;
            if verdict == Verdict::Clean {
                attached.note_repair(&check::without_progress(&output));
            }
            let output = if verdict == Verdict::Clean { output } else { output + &findings };
            Ok(FilesystemReport { verdict, output, snapshot })
        })
    }

    fn with_unmounted<T>(
        &self,
        id: VolumeId,
        work: impl FnOnce(&mut Attached) -> Result<T, NodeError>,
    ) -> Result<T, NodeError> {
        let (pool, volume) = self.sound(id)?;
        let AccessType::Mount(kind) = volume.kind else {
            return Err(NodeError::WrongKind { has: volume.kind, wants: "a filesystem".into() });
        };
        pool.intact_allocation(&volume)?;
        self.let_go(&pool, id)?;
        let outcome = self.attach(&pool, &volume, false).and_then(|device| {
            // Attaching has ended any loan.
            let mut attached = Attached { pool: &pool, volume: self.volume(id)?, kind, device: &device };
            attached.undo_what_was_cut_short().and_then(|()| work(&mut attached))
        });
        self.detach_unused(id);
        outcome
    }
}

impl Attached<'_> {
    fn check(&mut self) -> Result<(Verdict, String), NodeError> {
        let device = self.device.path();
        let (verdict, output) = check::check(self.kind, &device).at("check the filesystem on", &device)?;
        let found = || FilesystemDamage {
            summary: summary_of(format!("a check found: {}", check::without_progress(&output))),
            prevents_stage: false,
        };
        match verdict {
            Verdict::Clean => self.note(|notes| notes.damage = None),
            Verdict::Damaged => self.note(|notes| _ = notes.damage.get_or_insert_with(found)),
            Verdict::JournalAwaitsReplay => {}
        }
        Ok((verdict, output))
    }
}
