//! When a volume's next round is due, and when little is left of a move. A controller forgets this when it restarts.

use std::time::{Duration, Instant};

use crate::{
    cluster::VolumeReport,
    kubernetes::admission::Plan,
    linux::unix_nanos,
    volume::{Location, Version},
};

/// After a round that took no longer, the last one is short too.
const SHORT_ROUND: Duration = Duration::from_secs(2);
const REST: Duration = Duration::from_secs(5);
/// kubectl asks for an eviction every 5 s, and no round should begin as the pod stops.
const REST_FOR_EVICTION: Duration = Duration::from_secs(7);
/// For a node that stays cordoned, and for a round that was refused. It grows with what a round costs.
const LONG_REST: Duration = Duration::from_secs(30);
const REST_FACTOR: u32 = 5;
/// Well under the time after which nodes take the copy for abandoned.
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Beyond one round that is missed.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Failure {
    pub why: String,
    /// The volume cannot be copied in rounds as things are.
    pub is_refusal: bool,
}

pub struct Pace {
    /// All else is about the copy there.
    pub node: Option<Location>,
    since: Instant,
    moving_since: Option<Instant>,
    /// The last point that was seen, after the first look.
    point: Option<Option<Version>>,
    /// How long the move's last round took.
    last_round: Option<Duration>,
    /// Its rounds are short, or have stopped shrinking.
    pub is_caught_up: bool,
    /// Its pods are terminating for the move.
    pub is_stopping: bool,
    /// When a round last ended or failed, and how long this controller's last one took in all.
    ended: Option<Instant>,
    cost: Duration,
    pub failure: Option<Failure>,
}

/// How old its data is. `None` with no whole point.
pub fn age(standby: &VolumeReport) -> Option<Duration> {
    // A clock that has been set back does not make it young.
    standby.point_unix_nanos.map(|time| Duration::from_nanos(unix_nanos().abs_diff(time)))
}

impl Pace {
    pub fn new(node: Option<Location>) -> Self {
        let (moving_since, point, last_round, is_caught_up, is_stopping, ended, cost, failure) = Default::default();
        Self {
            node,
            since: Instant::now(),
            moving_since,
            point,
            last_round,
            is_caught_up,
            is_stopping,
            ended,
            cost,
            failure,
        }
    }

    /// `standby` is the copy on the plan's node, which any controller may have brought forward.
    pub fn observe(&mut self, plan: &Plan, standby: Option<&VolumeReport>) {
        if self.node.as_ref() != plan.node() {
            *self = Self { since: self.since, ..Self::new(plan.node().cloned()) };
        }
        let whole = standby.filter(|it| it.is_whole()).and_then(|it| Some((it.version?, it.round_time()?)));
        let before = *self.point.get_or_insert(whole.map(|(version, _)| version));
        if let Some((version, took)) = whole.filter(|(version, _)| before != Some(*version)) {
            let has_stopped_shrinking = self.last_round.replace(took).is_some_and(|last| took >= last * 3 / 4);
            self.is_caught_up |= self.precedes_move() && (took <= SHORT_ROUND || has_stopped_shrinking);
            (self.point, self.ended, self.failure) = (Some(Some(version)), Some(Instant::now()), None);
        }
        // Last, since a round that ended before the move was noticed is not one of the move's.
        if plan.is_move() != self.moving_since.is_some() {
            (self.moving_since, self.last_round, self.is_caught_up) = (plan.is_move().then(Instant::now), None, false);
        }
        let was_stopping = std::mem::replace(&mut self.is_stopping, plan.is_move() && plan.is_stopping);
        if self.is_stopping && !was_stopping && self.is_caught_up {
            // A round that began now would most likely be in the way of the last one.
            self.ended = Some(Instant::now());
        }
    }

    pub fn note_round(&mut self, cost: Duration, failure: Option<Failure>) {
        (self.ended, self.cost, self.failure) = (Some(Instant::now()), cost, failure);
    }

    pub fn precedes_move(&self) -> bool {
        self.moving_since.is_some()
    }

    pub fn has_copied_for(&self, time: Duration) -> bool {
        self.moving_since.is_some_and(|since| since.elapsed() >= time)
    }

    pub fn is_due(&self, plan: &Plan, standby: Option<&VolumeReport>, longest_hold: Duration) -> bool {
        let precedes_move = plan.is_move() && plan.is_in_use;
        let has_rested = |rest| self.ended.is_none_or(|ended| ended.elapsed() >= rest);
        let long_rest = (self.cost * REST_FACTOR).clamp(LONG_REST, LONGEST_REST);
        let is_outdated = |every| {
            let differs = |it: &VolumeReport| it.size < plan.copy.size || it.parameters != plan.copy.parameters;
            standby.is_none_or(|it| differs(it) || age(it).is_none_or(|age| age >= every))
        };
        match &self.failure {
            Some(failure) if !has_rested(if failure.is_refusal { long_rest } else { REST }) => false,
            _ if plan.every.is_some_and(is_outdated) && has_rested(REST) => true,
            _ if precedes_move && self.has_copied_for(longest_hold) => has_rested(long_rest),
            _ => precedes_move && (!self.is_caught_up || has_rested(REST_FOR_EVICTION)),
        }
    }

    /// Why the volume is abnormal. `newest` is the best of its standbys, wherever that lies.
    pub fn trouble(&self, plan: &Plan, newest: Option<&VolumeReport>) -> Option<String> {
        let (every, age) = (plan.every?, newest.and_then(age));
        let homeless = plan.standby_on.as_ref().and_then(|node| node.as_ref().err());
        let is_late = age.unwrap_or_else(|| self.since.elapsed()) > every * 2 + GRACE;
        let state = match newest.zip(age) {
            Some((standby, age)) if is_late => {
                let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
                format!("its standby on {} is {age} behind", standby.holder)
            }
            None if is_late || homeless.is_some() => "it has no standby yet".into(),
            _ => return None,
        };
        let its_own = newest.map(|standby| &standby.problems.message).filter(|problem| !problem.is_empty());
        let cause = homeless.or(self.failure.as_ref().map(|failure| &failure.why)).or(its_own);
        Some(cause.map_or_else(|| state.clone(), |cause| format!("{state}: {cause}")))
    }
}
