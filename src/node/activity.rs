//! What is going on with copies and their sources. None of it outlives the process.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio_util::sync::CancellationToken;

use super::NodeError;
use crate::volume::VolumeId;

const STOP_WAIT: Duration = Duration::from_secs(5);

/// Long enough for a retry. Later, the name may be that of a new request.
const UNREAD_LIFE: Duration = Duration::from_secs(330);

struct Activity {
    touched: Instant,
    readers: usize,
    /// When it was made for a transfer that has not begun.
    unread_since: Option<Instant>,
    /// The pool's write mark when it was lent.
    loan_mark: Option<u64>,
    /// Cancels the job that fills the volume.
    job: Option<CancellationToken>,
    failure: Option<NodeError>,
}

#[derive(Default)]
pub struct Activities {
    all: Mutex<HashMap<VolumeId, Activity>>,
    job_ended: Condvar,
}

/// Keeps a source from being deleted.
pub struct Reading<'a>(&'a Activities, VolumeId);

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.touch_with(self.1, |activity| activity.readers = activity.readers.saturating_sub(1));
    }
}

impl Activities {
    fn with<T>(&self, id: VolumeId, edit: impl FnOnce(&mut Activity) -> T) -> T {
        let new = || Activity {
            touched: Instant::now(),
            readers: 0,
            unread_since: None,
            loan_mark: None,
            job: None,
            failure: None,
        };
        edit(self.all.lock().entry(id).or_insert_with(new))
    }

    fn touch_with(&self, id: VolumeId, edit: impl FnOnce(&mut Activity)) {
        self.with(id, |activity| {
            activity.touched = Instant::now();
            edit(activity);
        });
    }

    fn holds(&self, id: VolumeId, test: impl FnOnce(&Activity) -> bool) -> bool {
        self.all.lock().get(&id).is_some_and(test)
    }

    pub fn touch(&self, id: VolumeId) {
        self.touch_with(id, |_| {});
    }

    /// Counted from the first look after a restart.
    pub fn is_abandoned(&self, id: VolumeId, after: Duration) -> bool {
        self.with(id, |activity| activity.job.is_none() && activity.readers == 0 && activity.touched.elapsed() >= after)
    }

    pub fn forget(&self, id: VolumeId) {
        self.all.lock().remove(&id);
    }

    pub fn mark_unread(&self, id: VolumeId) {
        self.touch_with(id, |activity| activity.unread_since = Some(Instant::now()));
    }

    pub fn is_unread(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.unread_since.is_some_and(|since| since.elapsed() < UNREAD_LIFE))
    }

    pub fn note_loan(&self, id: VolumeId, mark: u64) {
        self.with(id, |activity| activity.loan_mark = Some(mark));
    }

    pub fn is_mark_of_loan(&self, id: VolumeId, mark: u64) -> bool {
        self.with(id, |activity| *activity.loan_mark.get_or_insert(mark) == mark)
    }

    pub fn read(&self, id: VolumeId) -> Reading<'_> {
        self.touch_with(id, |activity| (activity.readers, activity.unread_since) = (activity.readers + 1, None));
        Reading(self, id)
    }

    pub fn is_being_read(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.readers > 0)
    }

    pub fn start_job(&self, id: VolumeId, cancel: CancellationToken) {
        self.touch_with(id, |activity| (activity.job, activity.failure) = (Some(cancel), None));
    }

    pub fn end_job(&self, id: VolumeId, failure: Option<NodeError>) {
        self.touch_with(id, |activity| (activity.job, activity.failure) = (None, failure));
        self.job_ended.notify_all();
    }

    pub fn has_job(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.job.is_some())
    }

    pub fn stop_job(&self, id: VolumeId) -> Result<(), NodeError> {
        let mut all = self.all.lock();
        let job = |all: &mut HashMap<_, Activity>| all.get(&id).and_then(|activity| activity.job.clone());
        job(&mut all).inspect(|job| job.cancel());
        let waited = self.job_ended.wait_while_for(&mut all, |all| job(all).is_some(), STOP_WAIT);
        if waited.timed_out() { Err(NodeError::Busy) } else { Ok(()) }
    }

    /// Why the last job stopped short.
    pub fn failure(&self, id: VolumeId) -> Option<String> {
        self.all.lock().get(&id)?.failure.as_ref().map(ToString::to_string)
    }

    /// That failure, if going on could not get past it.
    pub fn take_final_failure(&self, id: VolumeId) -> Option<NodeError> {
        let is_final = |error: &mut NodeError| matches!(error, NodeError::NoRoom { .. } | NodeError::CannotCopy(_));
        self.all.lock().get_mut(&id)?.failure.take_if(is_final)
    }
}
