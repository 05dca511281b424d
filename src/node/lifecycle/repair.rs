//! Checks and repairs a volume's filesystem, when a person asks for that.

use std::sync::Arc;

use tracing::Instrument;

use crate::{
    linux::{
        self, Doing,
        filesystem::check::{self, Verdict},
    },
    node::{Node, NodeError, access::Attached, pools::LockedVolume},
    volume::{AccessType, FilesystemDamage, Secrets, Volume, VolumeId, summary_of},
};

pub struct FilesystemReport {
    pub verdict: Verdict,
    /// What the filesystem's tools printed.
    pub output: String,
    /// Of the volume as it was before a repair.
    pub snapshot: Option<Arc<Volume>>,
}

impl Node {
    pub async fn repair_filesystem(
        self: &Arc<Self>,
        id: VolumeId,
        with_snapshot: bool,
        secrets: Secrets,
    ) -> Result<FilesystemReport, NodeError> {
        let node = self.clone();
        let repair = async move {
            let snapshot =
                if with_snapshot { Some(node.snapshot_before_repair(id, secrets.clone()).await?) } else { None };
            node.exclusively(id, move |lock| lock.ready(id)?.repair_filesystem(snapshot, &secrets)).await
        };
        tokio::spawn(repair.in_current_span()).await.map_err(|_| NodeError::Interrupted)?
    }

    async fn snapshot_before_repair(
        self: &Arc<Self>,
        id: VolumeId,
        secrets: Secrets,
    ) -> Result<Arc<Volume>, NodeError> {
        let suffix = format!("-before-repair-{}", linux::unix_nanos() / 1_000_000);
        let name = self.exclusively(id, move |lock| {
            lock.ready(id).and_then(|mut volume| {
                volume.with_unmounted(&secrets, |attached| Ok(attached.volume.name.with_suffix(&suffix)))
            })
        });
        // So that no copy trusts the filesystem's own maps.
        let distrust = |snapshot: &mut Volume| {
            let unchecked =
                || FilesystemDamage { summary: "it was about to be repaired".into(), prevents_stage: false };
            snapshot.filesystem.damage.get_or_insert_with(unchecked);
        };
        self.take_whole_snapshot(name.await?, id, distrust).await.map_err(|error| match error {
            NodeError::CannotCopy(why) => {
                NodeError::CannotCopy(format!("{why}. To go without a snapshot, repair it with --no-snapshot"))
            }
            other => other,
        })
    }
}

impl LockedVolume<'_> {
    /// What it finds makes the volume abnormal, or healthy again.
    pub fn check_filesystem(&mut self, secrets: &Secrets) -> Result<FilesystemReport, NodeError> {
        self.with_unmounted(secrets, |attached| {
            attached.check().map(|(verdict, output)| FilesystemReport { verdict, output, snapshot: None })
        })
    }

    fn repair_filesystem(
        &mut self,
        snapshot: Option<Arc<Volume>>,
        secrets: &Secrets,
    ) -> Result<FilesystemReport, NodeError> {
        self.with_unmounted(secrets, |attached| {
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
        &mut self,
        secrets: &Secrets,
        work: impl FnOnce(&mut Attached) -> Result<T, NodeError>,
    ) -> Result<T, NodeError> {
        let AccessType::Mount(kind) = self.kind else {
            return Err(NodeError::WrongKind { has: self.kind, wants: "a filesystem".into() });
        };
        if self.needs.awaits_format {
            return Err(NodeError::Outdated("it has no filesystem until its first stage"));
        }
        self.pool.intact_allocation(self)?;
        self.let_go()?;
        let outcome = self.unlock(secrets).and_then(|()| self.device(false)).and_then(|device| {
            let mut attached = Attached { volume: self, kind, device: &device };
            attached.undo_what_was_cut_short().and_then(|()| work(&mut attached))
        });
        self.stack().detach_unused();
        outcome
    }
}

impl Attached<'_, '_> {
    fn check(&mut self) -> Result<(Verdict, String), NodeError> {
        let device = self.device.path();
        let (verdict, output) = check::check(self.kind, &device).at("check the filesystem on", &device)?;
        let summary = summary_of(format!("a check found: {}", self.disclose(&check::without_progress(&output))));
        let found = || FilesystemDamage { summary, prevents_stage: false };
        match verdict {
            Verdict::Clean => self.volume.note(|notes| notes.damage = None),
            Verdict::Damaged => self.volume.note(|notes| _ = notes.damage.get_or_insert_with(found)),
            Verdict::JournalAwaitsReplay => {}
        }
        Ok((verdict, output))
    }
}
