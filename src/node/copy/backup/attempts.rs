//! The uploads that run or wait to be tried again. None of this outlives the process.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    node::{Job, Node, NodeError},
    store::{Backup, BackupReport, BackupState},
    volume::{BackupId, Bytes, IdType, StoreName, VolumeId, VolumeKey},
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// What a volume's backups are doing right now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BackupActivity {
    /// With how far it has come, and its size.
    pub running: Option<(BackupId, Bytes, Bytes)>,
    /// Why the last try failed, until one gets further.
    pub failure: Option<String>,
}

/// The pause after a failure is a quarter of the time since the first, so a short outage costs little.
#[derive(Clone, Copy)]
struct Retry {
    failing_since: Instant,
    not_before: Instant,
}

impl Retry {
    fn after(earlier: Option<Self>, shortest: Duration) -> Self {
        let failing_since = earlier.map_or_else(Instant::now, |it| it.failing_since);
        Self {
            failing_since,
            not_before: Instant::now() + (failing_since.elapsed() / 4).clamp(shortest, LONGEST_PAUSE),
        }
    }

    fn is_due(retry: Option<Self>) -> bool {
        retry.is_none_or(|it| it.not_before <= Instant::now())
    }
}

struct Attempt {
    backup: Backup,
    job: Option<Job>,
    done: Bytes,
    failure: Option<String>,
    /// That failure, if it waits for the caller of a backup that was never cut.
    refusal: Option<NodeError>,
    retry: Option<Retry>,
}

#[derive(Default)]
struct OfVolume {
    attempts: HashMap<BackupId, Attempt>,
    failure: Option<String>,
    /// The store that its schedule is beginning a backup in.
    scheduling: Option<StoreName>,
    schedule_retry: Option<Retry>,
}

#[derive(Default)]
pub struct Attempts(Mutex<HashMap<VolumeKey, OfVolume>>);

impl Attempts {
    fn look<T>(&self, id: &BackupId, look: impl FnOnce(&mut Attempt) -> T) -> Option<T> {
        self.0.lock().get_mut(&id.volume)?.attempts.get_mut(id).map(look)
    }

    fn edit<T>(&self, volume: VolumeKey, edit: impl FnOnce(&mut OfVolume) -> T) -> T {
        edit(self.0.lock().entry(volume).or_default())
    }

    pub fn report(&self, id: &BackupId) -> Option<BackupReport> {
        self.look(id, |it| BackupReport {
            id: id.clone(),
            backup: Some(it.backup.clone()),
            state: BackupState::Unfinished(it.done, it.failure.clone()),
        })
    }

    pub fn job(&self, id: &BackupId) -> Option<Job> {
        self.look(id, |it| it.job.clone()).flatten()
    }

    pub fn may_start(&self, id: &BackupId) -> bool {
        self.look(id, |it| it.job.is_none() && Retry::is_due(it.retry)).unwrap_or(true)
    }

    pub fn take_refusal(&self, id: &BackupId) -> Option<NodeError> {
        self.look(id, |it| it.refusal.take()).flatten().inspect(|_| self.forget(id))
    }

    pub fn forget(&self, id: &BackupId) {
        self.edit(id.volume, |it| it.attempts.remove(id));
    }

    /// Drops the attempts that nobody goes on with, and what is known of volumes that have gone.
    pub fn prune(&self, abandon_after: Duration, is_here: impl Fn(VolumeKey) -> bool) {
        let is_wanted =
            |it: &Attempt| it.job.is_some() || it.retry.is_some_and(|it| it.not_before.elapsed() < abandon_after);
        self.0.lock().retain(|volume, it| {
            it.attempts.retain(|_, attempt| is_wanted(attempt));
            !it.attempts.is_empty() || it.scheduling.is_some() || (it.failure.is_some() && is_here(*volume))
        });
    }

    /// The backups to `store` that are being begun, run or wait for their turn.
    pub fn under_way(&self, store: &StoreName) -> usize {
        let runs = |(id, it): &(&BackupId, &Attempt)| id.store == *store && it.job.is_some() && it.failure.is_none();
        let count = |it: &OfVolume| {
            it.attempts.iter().filter(runs).count() + usize::from(it.scheduling.as_ref() == Some(store))
        };
        self.0.lock().values().map(count).sum()
    }

    /// False if its schedule has a backup under way, or has just failed.
    pub fn begin_scheduling(&self, volume: VolumeKey, store: &StoreName) -> bool {
        self.edit(volume, |it| {
            let is_cut = |attempt: &Attempt| attempt.job.is_some() || attempt.backup.created_unix_nanos > 0;
            let has_one =
                it.attempts.iter().any(|(id, its)| id.store == *store && its.backup.is_scheduled && is_cut(its));
            let may_begin = !has_one && it.scheduling.is_none() && Retry::is_due(it.schedule_retry);
            it.scheduling = it.scheduling.take().or(may_begin.then(|| store.clone()));
            may_begin
        })
    }
}

impl Node {
    pub fn backup_activity(&self, volume: VolumeId) -> Option<BackupActivity> {
        let all = self.backups.attempts.0.lock();
        let OfVolume { attempts, failure, .. } =
            all.get(&volume.key()).filter(|_| volume.id_type() == IdType::Volume)?;
        let running = attempts.iter().filter(|(_, it)| it.job.is_some()).max_by_key(|(id, it)| (it.done, *id));
        let running = running.map(|(id, it)| (id.clone(), it.done, it.backup.size));
        Some(BackupActivity { running, failure: failure.clone() }).filter(|it| *it != BackupActivity::default())
    }

    /// So that the controller hears of it.
    fn edit_activity(&self, volume: VolumeId, edit: impl FnOnce(&mut OfVolume)) {
        self.backups.attempts.edit(volume.key(), edit);
        self.pools.note_change(volume);
        self.announce_change();
    }

    pub(super) fn begin_attempt(&self, id: &BackupId, backup: &Backup, job: &Job) {
        self.edit_activity(backup.source, |it| {
            let (done, failure, retry) =
                it.attempts.remove(id).map(|it| (it.done, it.failure, it.retry)).unwrap_or_default();
            let attempt =
                Attempt { backup: backup.clone(), job: Some(job.clone()), done, failure, refusal: None, retry };
            it.attempts.insert(id.clone(), attempt);
        });
    }

    pub(super) fn note_progress(&self, id: &BackupId, source: VolumeId, done: Bytes) {
        self.edit_activity(source, |it| {
            if let Some(attempt) = it.attempts.get_mut(id) {
                (attempt.done, attempt.failure, attempt.retry, it.failure) = (done, None, None, None);
            }
        });
    }

    pub(super) fn end_attempt(
        &self,
        id: &BackupId,
        source: VolumeId,
        outcome: Result<(), &NodeError>,
        was_stopped: bool,
    ) {
        match outcome {
            Ok(()) => tracing::info!(%id, "the backup has ended"),
            Err(error) => tracing::warn!(%id, %error, "the backup has stopped"),
        }
        self.edit_activity(source, |it| {
            it.failure = outcome.err().filter(|_| !was_stopped).map(ToString::to_string);
            match (outcome, it.attempts.get_mut(id)) {
                (Err(error), Some(attempt)) => {
                    (attempt.job, attempt.failure) = (None, Some(error.to_string()));
                    attempt.refusal = error.as_final_for_copy().filter(|_| attempt.backup.created_unix_nanos == 0);
                    attempt.retry = Some(Retry::after(attempt.retry, SHORTEST_PAUSE));
                }
                _ => (_, it.schedule_retry) = (it.attempts.remove(id), None),
            }
        });
    }

    /// A refusal may have cost the workload a freeze, so it is not repeated soon.
    pub(super) fn end_scheduling(self: &Arc<Self>, volume: VolumeId, failure: Option<&NodeError>) {
        failure.inspect(|error| tracing::warn!(%volume, %error, "a scheduled backup has failed"));
        self.edit_activity(volume, |it| {
            it.scheduling = None;
            if let Some(error) = failure {
                let pause = if matches!(error, NodeError::CannotCopy(_)) { LONGEST_PAUSE } else { SHORTEST_PAUSE };
                (it.failure, it.schedule_retry) =
                    (Some(error.to_string()), Some(Retry::after(it.schedule_retry, pause)));
            }
        });
    }

    /// A new schedule starts with a clean slate.
    pub(in crate::node) fn forget_backup_failure(&self, volume: VolumeId) {
        self.edit_activity(volume, |it| (it.failure, it.schedule_retry) = (None, None));
    }
}
