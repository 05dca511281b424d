//! Keeps each standby up to date, and copies a volume ahead of its move. Both are rounds to the node of its `Plan`.
//!
//! Every controller does all of it. Those that ask for a round at the same time join the same one.

mod ending;
mod pace;
mod prepare;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use pace::{Failure, Pace};
use parking_lot::Mutex;
pub use {pace::age, prepare::Prepared};

use super::{
    OwnershipError,
    admission::{Placer, Plan},
    caches::{Caches, Pv},
    chores::Chores,
    events::Events,
    ownership::Ownership,
};
use crate::{
    cluster::{Cluster, VerdictKind, VolumeReport},
    node::Check,
    volume::{Location, VolumeId, standby_every},
};

const RETRY_PAUSE: Duration = Duration::from_millis(300);
const PROGRESS_PAUSE: Duration = Duration::from_secs(30);
const REMINDER_PAUSE: Duration = Duration::from_secs(120);

/// How far a move has come before its pod stops.
pub enum Readiness {
    NoRoom(String),
    Copying(Location, String),
    /// Little is left, or the time for copying is up.
    Ready,
    /// It cannot be copied in rounds, for this reason.
    OnePass(String),
}

impl Readiness {
    /// It follows the volume's name.
    pub fn why_to_wait(&self) -> Option<String> {
        match self {
            Self::NoRoom(why) => Some(format!("cannot leave, since {why}")),
            Self::Copying(node, progress) => Some(format!("is being copied to {node}: {progress}")),
            Self::Ready | Self::OnePass(_) => None,
        }
    }
}

pub struct Standbys {
    pub(super) cluster: Arc<Cluster>,
    pub(super) caches: Arc<Caches>,
    pub(super) ownership: Arc<Ownership>,
    pub(super) placer: Arc<Placer>,
    pub(super) events: Arc<Events>,
    pub(super) longest_hold: Duration,
    pub(super) memory: Memory,
}

#[derive(Default)]
pub struct Memory {
    /// For each volume that is to have a copy.
    paces: Mutex<HashMap<VolumeId, Pace>>,
    /// The copies that were not wanted at the last look.
    unwanted: Mutex<HashSet<(VolumeId, Location)>>,
    /// Why each drain that cannot go on waits.
    waits: Mutex<Vec<String>>,
    rounds: Chores,
    notes: Chores,
    endings: Chores,
}

impl Standbys {
    fn standby_on(&self, id: VolumeId, node: &Location) -> Option<VolumeReport> {
        self.cluster.directory().standbys(id).iter().find(|standby| standby.holder == *node).cloned()
    }

    /// Not one that a failover has left behind.
    fn copy_for(&self, plan: &Plan) -> Option<VolumeReport> {
        self.standby_on(plan.copy.id, plan.node()?).filter(|it| it.created_unix_nanos == plan.copy.created_unix_nanos)
    }

    /// Returns the plan of each volume that is to have a copy.
    pub async fn tend(self: &Arc<Self>, unpinned: &[Arc<Pv>]) -> Vec<(Arc<Pv>, Plan)> {
        let plans = unpinned.iter().filter(|pv| self.may_want_a_copy(pv));
        let mut plans: Vec<_> = plans.filter_map(|pv| Some((pv.clone(), self.placer.plan(pv)?))).collect();
        self.end_unwanted(&plans);
        plans.iter().for_each(|(pv, plan)| self.note_standby(pv, plan));
        plans.retain(|(_, plan)| plan.every.is_some() || plan.move_to.is_some());
        self.forget_all_but(&plans);
        let (mut troubles, mut waits) = (BTreeMap::new(), Vec::new());
        for (pv, plan) in &plans {
            let trouble = self.keep_pace(plan);
            self.tell(pv, plan, trouble.as_ref(), &mut waits).await;
            troubles.extend(plan.every.map(|_| (plan.copy.id, trouble)));
        }
        self.cluster.note_standby_troubles(troubles);
        *self.memory.waits.lock() = waits;
        plans
    }

    /// Keeps the PersistentVolume's note on the node that has the newest point, or is to get the first.
    fn note_standby(self: &Arc<Self>, pv: &Arc<Pv>, plan: &Plan) {
        let newest = self
            .cluster
            .directory()
            .newest_standby(&plan.copy)
            .filter(|it| it.point_unix_nanos.is_some())
            .map(|it| it.holder.clone());
        let node = newest.or_else(|| pv.standby_on.as_ref().or(plan.node()).cloned()).filter(|_| plan.every.is_some());
        if node != pv.standby_on {
            let (owners, pv) = (self.placer.owners.clone(), pv.clone());
            self.memory.notes.start(
                plan.copy.id,
                RETRY_PAUSE,
                async move { owners.note_standby(&pv, node.as_ref()).await },
            );
        }
    }

    /// Spares most volumes a plan.
    fn may_want_a_copy(&self, pv: &Pv) -> bool {
        let asks = pv.id.is_some_and(|id| {
            let directory = self.cluster.directory();
            let has_standby = |copy: &VolumeReport| standby_every(&copy.parameters).is_some();
            !directory.standbys(id).is_empty() || directory.volume(id).is_some_and(has_standby)
        });
        let home = pv.implied_owner().and_then(|owner| self.caches.host_at(&owner.node));
        let beside = || self.caches.users_of(pv).into_iter().flat_map(|pod| self.caches.volumes_of(&pod));
        asks || pv.standby_on.is_some()
            || home.is_some_and(|host| host.is_draining())
            || pv.move_to.is_some()
            || beside().any(|it| it.move_to.is_some())
    }

    /// Their owners need keep no base.
    fn forget_all_but(self: &Arc<Self>, plans: &[(Arc<Pv>, Plan)]) {
        let wanted: HashSet<_> = plans.iter().map(|(_, plan)| plan.copy.id).collect();
        let ended: Vec<_> = self.memory.paces.lock().extract_if(|id, _| !wanted.contains(id)).collect();
        for (id, _) in ended {
            // One that merely has no plan right now keeps it.
            let plan = self.caches.pv_of(id).and_then(|pv| self.placer.plan(&pv));
            if let Some(link) = plan.and_then(|plan| self.cluster.directory().link(&plan.copy.holder).ok()) {
                tokio::spawn(async move { link.end_round(id, None).await });
            }
        }
    }

    /// Starts the round that is due, and returns why the volume is abnormal.
    fn keep_pace(self: &Arc<Self>, plan: &Plan) -> Option<String> {
        let (id, standby, has_heard_all) = (plan.copy.id, self.copy_for(plan), self.cluster.has_heard_all());
        let newest = self.cluster.directory().newest_standby(&plan.copy).cloned();
        // A node that has not been heard yet may have the standby.
        let is_in_the_dark =
            newest.is_none() && !plan.is_move() && !has_heard_all && self.placer.owners.losses.is_starting();
        let node = plan.node().filter(|node| !is_in_the_dark && self.obstacle(plan, node).is_none());

        let mut paces = self.memory.paces.lock();
        let pace = paces.entry(id).or_insert_with(|| Pace::new(plan.node().cloned()));
        pace.observe(plan, standby.as_ref());
        if let Some(node) = node.filter(|_| pace.is_due(plan, standby.as_ref(), self.longest_hold)) {
            let (standbys, node, known) = (self.clone(), node.clone(), standby.and_then(|it| it.point_unix_nanos));
            self.memory.rounds.start(id, Duration::ZERO, async move { standbys.make_round(id, node, known).await });
        }
        let trouble = pace.trouble(plan, newest.as_ref()).filter(|_| !is_in_the_dark)?;
        let obstacle = plan.node().filter(|_| pace.failure.is_none()).and_then(|node| self.obstacle(plan, node));
        Some(obstacle.map_or_else(|| trouble.clone(), |obstacle| format!("{trouble}: {obstacle}")))
    }

    /// Why no round to `node` can begin.
    fn obstacle(&self, plan: &Plan, node: &Location) -> Option<String> {
        let directory = self.cluster.directory();
        if directory.has_old_copy(&plan.copy, node) {
            return Some(format!("{node} has not set its old copy aside yet"));
        }
        [&plan.copy.holder, node].into_iter().find_map(|node| match directory.link(node) {
            Err(error) => Some(error.to_string()),
            Ok(_) => (!directory.makes_rounds(node)).then(|| format!("the agent on {node} is too old for that")),
        })
    }

    /// `known` is the time of the point that made it due.
    async fn make_round(&self, id: VolumeId, node: Location, known: Option<u64>) -> Result<(), OwnershipError> {
        let start = Instant::now();
        let outcome = self.round(id, &node, known).await;
        let failure = outcome.as_ref().err().map(|error| {
            let is = |kind| matches!(error, OwnershipError::Route(error) if error.is(kind));
            Failure { why: error.to_string(), is_refusal: is(VerdictKind::WrongState) || is(VerdictKind::NoRoom) }
        });
        let mut paces = self.memory.paces.lock();
        let pace = paces.get_mut(&id).filter(|pace| pace.node.as_ref() == Some(&node));
        pace.into_iter().for_each(|pace| pace.note_round(start.elapsed(), failure.clone()));
        outcome
    }

    async fn round(&self, id: VolumeId, node: &Location, known: Option<u64>) -> Result<(), OwnershipError> {
        while self.memory.paces.lock().get(&id).is_some_and(|pace| pace.node.as_ref() == Some(node)) {
            // Asked afresh each time, so that nothing is sent from a node that has lost the volume.
            let settled = self.ownership.settle(id).await?;
            let (owner, source, target) =
                (settled.owner.clone(), settled.reached()?, self.cluster.directory().link(node)?);
            let born = self.cluster.directory().volume(id).map(|copy| copy.created_unix_nanos);
            let any = self.standby_on(id, node);
            let held = any.as_ref().filter(|it| Some(it.created_unix_nanos) == born);
            // The next snapshot must not be cut while this round's journal is applied.
            if let Some(applying) = held.filter(|it| it.point_unix_nanos.is_some() && !it.is_whole()) {
                if !applying.problems.message.is_empty() {
                    return Err(OwnershipError::RoundStopped(applying.problems.message.clone()));
                }
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            }
            let base = any.as_ref().and_then(|it| it.version.filter(|_| it.point_unix_nanos.is_some()));
            let step = async {
                match held.filter(|it| it.is_whole() && it.point_unix_nanos != known) {
                    Some(done_meanwhile) => Ok(done_meanwhile.version),
                    None => target.follow(source.cut_round(id, &owner, held).await?, base).await.map(Some),
                }
            };
            match step.await {
                Err(error) if error.is(VerdictKind::Busy) => tokio::time::sleep(RETRY_PAUSE).await,
                point => return Ok(source.end_round(id, point?).await?),
            }
        }
        Ok(())
    }

    /// For a plan that is a move, or would be one with room.
    pub fn readiness(&self, plan: &Plan) -> Readiness {
        let node = match &plan.move_to {
            Some(Ok(node)) => node,
            Some(Err(why)) if self.cluster.directory().reaches(&plan.copy.holder) => {
                return Readiness::NoRoom(why.clone());
            }
            _ => return Readiness::OnePass("its node's agent is out of reach".into()),
        };
        let is_idle = || (!plan.is_in_use).then(|| "no pod runs on its node".into());
        if let Some(obstacle) = self.obstacle(plan, node).or_else(is_idle) {
            return Readiness::OnePass(obstacle);
        }
        let progress = self.copy_for(plan).map(|copy| copy.progress().unwrap_or_default()).unwrap_or_default();
        let percent = progress.done.0.saturating_mul(100) / progress.total.0.max(1);
        let paces = self.memory.paces.lock();
        let pace = paces.get(&plan.copy.id).filter(|pace| pace.node.as_ref() == Some(node));
        match (pace, pace.and_then(|pace| pace.failure.as_ref())) {
            (_, Some(failure)) if failure.is_refusal => Readiness::OnePass(failure.why.clone()),
            (Some(pace), _) if pace.is_caught_up || pace.has_copied_for(self.longest_hold) => Readiness::Ready,
            _ if self.longest_hold.is_zero() => Readiness::Ready,
            (_, Some(failure)) => Readiness::Copying(node.clone(), failure.why.clone()),
            _ => Readiness::Copying(node.clone(), format!("{percent}% of this round is done")),
        }
    }

    async fn tell(&self, pv: &Pv, plan: &Plan, trouble: Option<&String>, waits: &mut Vec<String>) {
        let (claim, events) = (pv.claim.as_ref(), &self.events);
        let is_news = |about: &str, pause| events.is_news(format!("{about} {}", plan.copy.id), pause);
        if let Some(trouble) = trouble.filter(|_| is_news("standby", REMINDER_PAUSE)) {
            events.warn(claim, "StandbyBehind", format!("The volume {} is at risk: {trouble}", pv.name)).await;
        }
        match plan.move_to.is_some().then(|| self.readiness(plan)) {
            Some(Readiness::NoRoom(why))
                if self.cluster.has_heard_all() || !self.placer.owners.losses.is_starting() =>
            {
                let what = if plan.is_drained { "drain of" } else { "move from" };
                let message = format!("The {what} {} waits for the volume {}: {why}", plan.copy.holder, pv.name);
                waits.push(message.clone());
                if is_news("waits", REMINDER_PAUSE) {
                    events.warn(claim, "DrainWaits", message).await;
                }
            }
            Some(Readiness::Copying(node, progress)) if plan.is_in_use && is_news("early", PROGRESS_PAUSE) => {
                let message = format!("Copying the volume {} to {node} while it is in use: {progress}", pv.name);
                events.note(claim, "VolumeCopying", message).await;
            }
            Some(Readiness::OnePass(why)) if plan.is_in_use && is_news("one pass", REMINDER_PAUSE) => {
                let message = format!("The volume {} moves in one pass, once its pod has stopped: {why}", pv.name);
                events.warn(claim, "VolumeMovesInOnePass", message).await;
            }
            _ => {}
        }
    }

    pub fn examine(&self) -> [Check; 2] {
        let (waits, directory) = (self.memory.waits.lock().clone(), self.cluster.directory());
        let troubles =
            directory.standby_troubles().filter_map(|(volume, why)| Some(format!("{}: {}", volume.id, why?)));
        [
            Check::of_all(
                "drains",
                &waits,
                "waiting for room",
                "Make room as it says. Deleting the pod stops it at once.",
            ),
            Check::of_all(
                "standbys",
                &troubles.collect::<Vec<_>>(),
                "far behind",
                "Mend the cause, or set standbyEvery=0.",
            ),
        ]
    }
}
