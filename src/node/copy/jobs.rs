//! The jobs that fill copies and read their sources. None of this outlives the process.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{Job, standby::HotSteps};
use crate::{
    node::NodeError,
    volume::{Version, VolumeId},
};

/// A controller that waits for a last round asks more often.
const LAST_ROUND_MEMORY: Duration = Duration::from_secs(15);
const STOP_WAIT: Duration = Duration::from_secs(5);
/// Long enough for a retry. Later, the name may be that of a new request.
const UNREAD_LIFE: Duration = Duration::from_secs(330);

#[derive(Default)]
struct Activity {
    /// `None` until the first look.
    touched: Option<Instant>,
    filler: Option<Job>,
    /// Why the last filler stopped short.
    failure: Option<Arc<NodeError>>,
    /// Whether that has reached whoever acts on it.
    is_told: bool,
    readers: Vec<Arc<Job>>,
    /// When it was made for a transfer that has not begun.
    unread_since: Option<Instant>,
    /// The pool's write mark when it was offered.
    offer_mark: Option<u64>,
    /// Of a snapshot that a round has read.
    hot_steps: Arc<HotSteps>,
    /// A standby has asked for its data after it was trimmed.
    is_missed: bool,
    /// When the last round of its move was last asked for.
    last_round_asked: Option<Instant>,
    /// Whether that round has been prepared since its pods were last seen to run.
    is_last_round_prepared: bool,
}

#[derive(Default)]
pub struct Jobs {
    all: Mutex<HashMap<VolumeId, Activity>>,
    ended: Condvar,
}

/// Keeps a source from being deleted under a job.
pub struct Reading<'a>(&'a Jobs, VolumeId, Arc<Job>);

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.edit(self.1, |activity| activity.readers.retain(|job| !Arc::ptr_eq(job, &self.2)));
        self.0.ended.notify_all();
    }
}

impl Jobs {
    fn edit<T>(&self, id: VolumeId, edit: impl FnOnce(&mut Activity) -> T) -> T {
        let mut all = self.all.lock();
        let activity = all.entry(id).or_default();
        activity.touched = Some(Instant::now());
        edit(activity)
    }

    fn holds(&self, id: VolumeId, test: impl FnOnce(&Activity) -> bool) -> bool {
        self.all.lock().get(&id).is_some_and(test)
    }

    fn wait_while(&self, id: VolumeId, is_busy: impl Fn(&Activity) -> bool) -> Result<(), NodeError> {
        let waited =
            self.ended.wait_while_for(&mut self.all.lock(), |all| all.get(&id).is_some_and(&is_busy), STOP_WAIT);
        if waited.timed_out() { Err(NodeError::Busy) } else { Ok(()) }
    }

    pub fn touch(&self, id: VolumeId) {
        self.edit(id, |_| {});
    }

    /// Counted from the first look after a restart.
    pub fn is_abandoned(&self, id: VolumeId, after: Duration) -> bool {
        let mut all = self.all.lock();
        let Activity { touched, filler, readers, .. } = all.entry(id).or_default();
        filler.is_none() && readers.is_empty() && touched.get_or_insert_with(Instant::now).elapsed() >= after
    }

    pub fn forget(&self, id: VolumeId) {
        self.all.lock().remove(&id);
    }

    pub(super) fn mark_unread(&self, id: VolumeId) {
        self.edit(id, |activity| activity.unread_since = Some(Instant::now()));
    }

    pub(super) fn is_unread(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.unread_since.is_some_and(|since| since.elapsed() < UNREAD_LIFE))
    }

    pub(super) fn note_offer(&self, id: VolumeId, mark: u64) {
        self.edit(id, |activity| activity.offer_mark = Some(mark));
    }

    pub(super) fn is_mark_of_offer(&self, id: VolumeId, mark: u64) -> bool {
        self.edit(id, |activity| *activity.offer_mark.get_or_insert(mark) == mark)
    }

    pub(super) fn note_hot_steps(&self, id: VolumeId, steps: HotSteps) {
        self.edit(id, |activity| activity.hot_steps = steps.into());
    }

    pub(super) fn hot_steps(&self, id: VolumeId) -> Arc<HotSteps> {
        self.all.lock().get(&id).map(|activity| activity.hot_steps.clone()).unwrap_or_default()
    }

    pub(super) fn note_missed(&self, id: VolumeId) {
        self.edit(id, |activity| activity.is_missed = true);
    }

    pub(super) fn is_missed(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.is_missed)
    }

    pub(super) fn note_last_round(&self, id: VolumeId) {
        self.all.lock().entry(id).or_default().last_round_asked = Some(Instant::now());
    }

    /// Returns what it was.
    pub(super) fn set_last_round_prepared(&self, id: VolumeId, is_prepared: bool) -> bool {
        std::mem::replace(&mut self.all.lock().entry(id).or_default().is_last_round_prepared, is_prepared)
    }

    pub(super) fn awaits_last_round(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.last_round_asked.is_some_and(|at| at.elapsed() < LAST_ROUND_MEMORY))
    }

    pub(super) fn read(&self, id: VolumeId, job: &Job) -> Reading<'_> {
        let job = Arc::new(job.clone());
        self.edit(id, |activity| (activity.unread_since = None, activity.readers.push(job.clone())));
        Reading(self, id, job)
    }

    pub fn is_being_read(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| !activity.readers.is_empty())
    }

    /// Also the jobs that are yet to read one of `views`.
    pub(super) fn cancel_readers(&self, id: VolumeId, views: &[Version], why: &'static str) -> Result<(), NodeError> {
        for (copy, activity) in self.all.lock().iter() {
            activity.filler.iter().filter(|_| views.contains(&Version::of(*copy))).for_each(|job| job.cancel(why));
        }
        self.edit(id, |activity| activity.readers.iter().for_each(|job| job.cancel(why)));
        self.wait_while(id, |activity| !activity.readers.is_empty())
    }

    pub(super) fn begin(&self, id: VolumeId, job: &Job) {
        self.edit(id, |activity| (activity.filler, activity.failure) = (Some(job.clone()), None));
    }

    pub(super) fn end(&self, id: VolumeId, failure: Option<Arc<NodeError>>) {
        self.edit(id, |activity| (activity.filler, activity.failure, activity.is_told) = (None, failure, false));
        self.ended.notify_all();
    }

    pub fn is_running(&self, id: VolumeId) -> bool {
        self.holds(id, |activity| activity.filler.is_some())
    }

    pub fn stop(&self, id: VolumeId) -> Result<(), NodeError> {
        self.all.lock().get(&id).and_then(|activity| activity.filler.as_ref()).inspect(|job| job.stop.cancel());
        self.wait_while(id, |activity| activity.filler.is_some())
    }

    pub fn failure(&self, id: VolumeId) -> Option<Arc<NodeError>> {
        self.all.lock().get(&id)?.failure.clone()
    }

    pub fn why_stopped(&self, id: VolumeId) -> Option<String> {
        self.failure(id).map(|failure| failure.to_string())
    }

    /// The failure, if going on could not get past it. It stays until the copy is erased, or until `note_told`.
    pub fn refusal(&self, id: VolumeId) -> Option<NodeError> {
        self.all.lock().get(&id).filter(|activity| !activity.is_told)?.failure.as_ref()?.as_final_for_copy()
    }

    /// If `error` is the refusal, the next call tries afresh.
    pub fn note_told(&self, id: VolumeId, error: &NodeError) {
        if let Some(activity) = self.all.lock().get_mut(&id) {
            activity.is_told |= error.as_final_for_copy().is_some();
        }
    }
}
