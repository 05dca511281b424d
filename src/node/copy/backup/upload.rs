//! The job that stores a snapshot, and what follows any backup: the volume's note of it, and retention.

use std::sync::Arc;

use super::{
    chunks::{Chunks, StoreTarget},
    describe, is_unsent, turn_of,
};
use crate::{
    linux::{filesystem, image::Image},
    node::{Job, Node, NodeError},
    store::{Backup, Beginning, Begun, Fault, StoreError},
    volume::{AccessType, BackupId, BackupStage, LastBackup, ScheduledBackup, Version, Volume, VolumeId},
};

impl Node {
    /// Unless it runs, has just failed or cannot begin yet. The caller holds the backup's name.
    pub(super) fn start_upload(self: &Arc<Self>, snapshot: &Arc<Volume>) {
        let (Some(note), Some(backup)) = (snapshot.backup.as_deref(), describe(snapshot)) else { return };
        // Until all of a group are cut, a crash undoes it.
        let is_cut = self.snapshots_for(note.id.name).iter().all(|member| !member.state().is_uncut());
        if is_unsent(snapshot) && snapshot.state().is_ready() && is_cut && self.backups.attempts.may_start(&note.id) {
            let (snapshot, id) = (snapshot.id, note.id.clone());
            self.spawn_upload(vec![(id.clone(), backup)], move |node, job| node.upload(job, &id, snapshot));
        }
    }

    /// `work` blocks, and runs once each of the volumes and the store have a turn free.
    pub(super) fn spawn_upload(
        self: &Arc<Self>,
        backups: Vec<(BackupId, Backup)>,
        work: impl FnOnce(&Arc<Self>, &Job) -> Result<(), NodeError> + Send + 'static,
    ) {
        let (node, job) = (self.clone(), Job::new(self, None));
        backups.iter().for_each(|(id, backup)| node.begin_attempt(id, backup, &job));
        tokio::spawn(async move {
            let wait = async {
                let mut turns = Vec::new();
                for (id, _) in &backups {
                    turns.push(node.backups.uploads.acquire_whenever(turn_of(id)).await);
                }
                let of_store = backups.first().and_then(|(id, _)| node.backups.turns.get(&id.store))?;
                Some((turns, of_store.uploads.acquire().await))
            };
            let (turns, its) = (job.stop.run_until_cancelled(wait).await, job.clone());
            let outcome = node.concurrently(move |node| its.expect_wanted().and_then(|()| work(node, &its))).await;
            drop(turns);
            for (id, backup) in &backups {
                node.end_attempt(id, backup.source, outcome.as_ref().map(drop), job.stop.is_cancelled());
            }
            for (id, backup) in backups {
                match &outcome {
                    Ok(()) => node.apply_retention(&id, &backup).await,
                    Err(error) if backup.is_scheduled && is_lasting(error) => node.give_up(id, &backup, error).await,
                    Err(_) => {}
                }
            }
        });
    }

    /// So that a scheduled backup that cannot be finished does not keep the next from being cut.
    async fn give_up(self: &Arc<Self>, id: BackupId, backup: &Backup, error: &NodeError) {
        if self.delete_backups(vec![id]).await.is_ok() {
            self.end_scheduling(backup.source, Some(&NodeError::CannotCopy(error.to_string())));
        }
    }

    fn upload(self: &Arc<Self>, job: &Job, id: &BackupId, snapshot: VolumeId) -> Result<(), NodeError> {
        let stored = match self.send_snapshot(job, id, snapshot) {
            Err(NodeError::Store(StoreError { fault: Fault::Deleted, .. })) => None,
            other => Some(other?),
        };
        let can_be_base = |it: Arc<Volume>| it.backup.as_ref().is_some_and(|note| note.can_be_base);
        let base = Some(snapshot).filter(|_| self.snapshot_for(id).is_some_and(can_be_base));
        // The volume names its base first, or housekeeping would take that for outdated.
        let outdated = stored.map(|backup| self.note_last_backup(job, id, &backup, base)).transpose()?.flatten();
        self.set_stage(job, snapshot, BackupStage::Stored)?;
        for snapshot in [Some(snapshot), outdated].into_iter().flatten() {
            self.drop_if_outdated(job, snapshot);
        }
        Ok(())
    }

    pub(super) fn drop_if_outdated(self: &Arc<Self>, job: &Job, base: VolumeId) {
        let dropped = job.lock(self, base).and_then(|lock| lock.drop_if_outdated(base));
        dropped.unwrap_or_else(|error| tracing::warn!(%error, "a base is left to housekeeping"));
    }

    fn set_stage(self: &Arc<Self>, job: &Job, snapshot: VolumeId, stage: BackupStage) -> Result<(), NodeError> {
        job.lock(self, snapshot)?
            .stored(snapshot)?
            .change(|it| it.backup.iter_mut().for_each(|note| note.stage = stage))
    }

    fn send_snapshot(self: &Arc<Self>, job: &Job, id: &BackupId, snapshot: VolumeId) -> Result<Backup, NodeError> {
        let _reading = self.jobs.read(snapshot, job);
        let (pool, snapshot) = self.ready(snapshot)?;
        pool.intact_allocation(&snapshot)?;
        let image = pool.views().open_at_rest(&snapshot)?;
        let backup = with_needs_of(describe(&snapshot).ok_or(NodeError::Interrupted)?, &image);
        let base = self.volume_with(id.volume).and_then(|volume| self.base_of(&volume));
        let (source, time, version) = (backup.source, backup.created_unix_nanos, Version::of(snapshot.id));
        let was_begun = snapshot.backup.as_ref().is_some_and(|note| note.stage != BackupStage::Cut);
        let beginning = Beginning { backup, version, base: base.as_ref().map(|it| Version::of(it.id)), was_begun };
        let upload = match self.backups.stores.get(&id.store)?.begin(beginning, &job.stop)? {
            Begun::Whole(backup) => return Ok(*backup),
            Begun::Unfinished(upload) => upload,
        };
        if !was_begun {
            self.set_stage(job, snapshot.id, BackupStage::Begun)?;
        }
        let differences = |base: Arc<Volume>| {
            let _reading = self.jobs.read(base.id, job);
            let found =
                self.ready(base.id).and_then(|_| Ok(pool.views().differences(&base, &snapshot, &mut |_, _| {})?));
            found.inspect_err(|error| tracing::warn!(%error, "all of the snapshot is read")).ok().flatten()
        };
        let changed = base.filter(|base| upload.parent() == Some(Version::of(base.id))).and_then(differences);
        let rest = upload.done().0..snapshot.size.0;
        let mut target = StoreTarget { node: self, id: id.clone(), source, upload };
        job.copy(&mut Chunks { image: &image, changed: changed.as_ref() }, &mut target, rest)?;
        Ok(target.upload.commit(time)?)
    }

    /// Returns the base that the volume had.
    pub(super) fn note_last_backup(
        self: &Arc<Self>,
        job: &Job,
        id: &BackupId,
        backup: &Backup,
        base: Option<VolumeId>,
    ) -> Result<Option<VolumeId>, NodeError> {
        let (lock, unix_nanos) = (job.lock(self, backup.source)?, backup.created_unix_nanos);
        let Some(mut volume) = lock.ready(backup.source).ok() else { return Ok(None) };
        let earlier = volume.last_backup.as_deref().cloned();
        let scheduled = backup.is_scheduled.then(|| ScheduledBackup { store: id.store.clone(), unix_nanos });
        let scheduled = scheduled.or_else(|| earlier.as_ref()?.scheduled.clone());
        // An older one may end later. A time that lies ahead is of a clock that has been set back.
        let is_newer = |it: &LastBackup| (unix_nanos + 1..crate::linux::unix_nanos()).contains(&it.unix_nanos);
        let last = earlier.clone().filter(is_newer);
        let last = last.unwrap_or_else(|| LastBackup { id: id.clone(), unix_nanos, base, scheduled: None });
        volume.set_last_backup(Some(LastBackup { scheduled, ..last }))?;
        Ok(earlier.and_then(|it| it.base))
    }
}

fn is_lasting(error: &NodeError) -> bool {
    match error {
        NodeError::Store(error) => error.fault.is_damage(),
        other => matches!(other, NodeError::System(_) | NodeError::Damaged(_)),
    }
}

/// A filesystem can gain features after `mkfs`. One that cannot be read is backed up all the same.
pub fn with_needs_of(mut backup: Backup, image: &Image) -> Backup {
    if let (AccessType::Mount(kind), true) = (backup.kind, backup.needs.encryption.is_none()) {
        let known = backup.needs.oldest_kernel;
        backup.needs.oldest_kernel = filesystem::oldest_kernel(kind, image, known).unwrap_or(known);
    }
    backup
}
