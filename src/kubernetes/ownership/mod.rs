//! Finds, moves, replaces and deletes unpinned volumes. `step` decides, and the rest observes and performs.

mod deletion;
#[cfg(test)]
mod model;
mod observed;
mod orders;
mod owners;
mod step;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

pub use observed::highest_claim;
use observed::{Contact, Observed, Question};
pub use owners::Owners;
pub use step::Goal;
use step::{Step, next_step};

use super::{
    ApiError, api,
    caches::{Caches, Host, Pv},
    events::Events,
    guard::Guards,
    loss::Losses,
    meters::Counters,
};
use crate::{
    cluster::{Cluster, Link, RouteError, VerdictKind, VolumeReport},
    volume::{Generation, IdType, Location, Owner, TOPOLOGY_KEY, VolumeId},
};

/// No state is this many rounds from rest.
const MOST_REPAIRS: usize = 12;
/// kubelet backs off after each refusal, so a stage waits for as long as it safely can.
const STAGE_PATIENCE: Duration = Duration::from_secs(60);
/// Between tries. A pod may be waiting, so it starts short.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(300);
const REMINDER_PAUSE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum OwnershipError {
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(
        "its data is on the node {node}, which is not confirmed lost: {why}, or delete its Node if it is gone for good"
    )]
    OwnerAway { node: Location, why: RouteError },
    #[error(
        "its data is on the node {node}, which is lost, and failover=durability waits for that node to return; bring it back, {}or delete the claim to give the data up",
        if *has_standby { "accept the loss of the last writes with `berth volume promote`, " } else { "" }
    )]
    OwnerLost { node: Location, has_standby: bool },
    #[error(
        "its owner, the node {0}, is not confirmed lost; if it is gone for good, turn it off, delete its Node and wait for --lost-after"
    )]
    NotLost(Location),
    #[error("no node that is left has a whole standby of the volume; bring its node back, or restore a backup")]
    NoStandby,
    #[error(
        "its standby is on the node {node}, which is not confirmed lost: {why}, or delete its Node if it is gone for good"
    )]
    StandbyAway { node: Location, why: RouteError },
    #[error("the volume is changing hands; try again")]
    Contended,
    #[error("the volume has been deleted; make a new one, or look in `berth volume list --deleted`")]
    Deleted,
    #[error(
        "its owner, the node {0}, no longer has the volume; check that node's pools, and `berth volume list --deleted`"
    )]
    Missing(Location),
    #[error(
        "the volume is not pinned, and no PersistentVolume holds its ownership; make one with its id as the volumeHandle"
    )]
    NoPersistentVolume,
    #[error("the volume is pinned to its node; clone it to get its data elsewhere")]
    Pinned,
    #[error("its node is lost, and it cannot be made anew: {0}; bring that node back, or use a new claim")]
    Unreplaceable(&'static str),
    #[error("the pod {0} uses the volume; stop the pod, or drain its node to move both")]
    UsedBy(String),
    #[error(
        "the node {0} is being drained or has been deleted, and no pod that stays there needs the volume; uncordon it, or choose another node"
    )]
    Draining(Location),
    #[error("the standby cannot apply its last round: {0}")]
    RoundStopped(String),
    #[error("the volume cannot move there: {0}")]
    CannotMove(String),
    #[error("the pod {pod} has other new claims, or another pod's come first, and {why}; another node is tried")]
    NoRoomForPod { pod: String, why: String },
    #[error(
        "the PersistentVolume {0} has this claim's data; run the `berth evacuate`, `import` or `undelete` again that was cut off"
    )]
    ClaimIsPending(String),
}

impl OwnershipError {
    fn is_passing(&self) -> bool {
        matches!(self, Self::Contended) || matches!(self, Self::Route(error) if error.is(VerdictKind::Busy))
    }
}

pub struct Settled {
    pub pv: Pv,
    pub owner: Owner,
    /// To the owner, whose copy is at rest, or why it cannot be asked.
    link: Result<Link, RouteError>,
}

impl Settled {
    pub fn reached(self) -> Result<Link, OwnershipError> {
        self.link.map_err(|why| OwnershipError::OwnerAway { node: self.owner.node, why })
    }
}

pub struct Ownership {
    pub(super) cluster: Arc<Cluster>,
    pub(super) caches: Arc<Caches>,
    pub(super) owners: Arc<Owners>,
    pub(super) losses: Arc<Losses>,
    pub(super) guards: Option<Arc<Guards>>,
    pub(super) events: Arc<Events>,
    pub(super) identity: Arc<OnceLock<String>>,
    pub(super) arrivals: Counters,
}

impl Ownership {
    /// The node that calls for a volume or snapshot go to.
    pub async fn locate(&self, id: VolumeId) -> Result<Link, OwnershipError> {
        match self.settle_if_it_moves(id).await? {
            Some(settled) => settled.reached(),
            None => Ok(self.expect_findable(id).and_then(|()| self.cluster.route(id))?),
        }
    }

    /// A snapshot that no node has reported may have been evacuated to one that is yet to be heard.
    pub fn expect_findable(&self, id: VolumeId) -> Result<(), RouteError> {
        let is_unknown = id.id_type() == IdType::Snapshot && self.cluster.directory().volume(id).is_none();
        let unread = || self.cluster.directory().with_unread_pool_of(id).map(ToString::to_string);
        let unheard = is_unknown.then(|| self.unheard_host().or_else(unread)).flatten();
        unheard.map_or(Ok(()), |node| Err(RouteError::Unheard(format!("the node {node}, which may have the snapshot"))))
    }

    fn unheard_host(&self) -> Option<String> {
        let is_unheard = |host: &Host| {
            host.labels.contains_key(TOPOLOGY_KEY)
                && !host.is_out_of_service()
                && self.cluster.directory().node(&host.location).is_none()
        };
        let unheard = (!self.cluster.has_heard_all()).then(|| self.caches.hosts.filter(is_unheard))?;
        Some(unheard.first()?.name.clone())
    }

    /// The generation that `node` may stage. `None` if the volume is not one that moves.
    pub async fn consent(&self, id: VolumeId, node: &Location) -> Result<Option<Generation>, OwnershipError> {
        let owners = &self.owners;
        if !owners.is_known_to_move(id) && !owners.read_pv(id).await?.is_some_and(|pv| owners.is_unpinned(&pv)) {
            return Ok(None);
        }
        let settled = self.pursue(id, Goal::BringTo(node.clone()), STAGE_PATIENCE).await?;
        self.guard(id, node).await;
        Ok(Some(settled.owner.generation))
    }

    pub async fn move_unused(&self, id: VolumeId, node: &Location) -> Result<(), OwnershipError> {
        if !self.owners.is_known_to_move(id) {
            return Err(OwnershipError::Pinned);
        }
        let pv = self.owners.read_pv(id).await?.ok_or(OwnershipError::NoPersistentVolume)?;
        if let Some(pod) = self.caches.users_of(&pv).first() {
            return Err(OwnershipError::UsedBy(pod.key()));
        } else if !self.can_keep(&pv, node).await? {
            return Err(OwnershipError::Draining(node.clone()));
        }
        // Only a pod's need is reason enough to give data up.
        self.settle(id).await?.reached()?;
        self.pursue(id, Goal::BringTo(node.clone()), Duration::ZERO).await.map(drop)
    }

    pub async fn promote(&self, id: VolumeId) -> Result<(), OwnershipError> {
        if !self.owners.is_known_to_move(id) {
            return Err(OwnershipError::Pinned);
        }
        self.pursue(id, Goal::Promote, Duration::ZERO).await.map(drop)
    }

    /// Only this cluster's API server can say that it is not wanted.
    pub(super) fn is_of_this_cluster(&self, copy: &VolumeReport) -> bool {
        self.identity.get() == Some(&copy.cluster)
    }

    pub(super) async fn settle(&self, id: VolumeId) -> Result<Settled, OwnershipError> {
        self.pursue(id, Goal::Settle, Duration::ZERO).await
    }

    async fn settle_if_it_moves(&self, id: VolumeId) -> Result<Option<Settled>, OwnershipError> {
        if !self.owners.is_known_to_move(id) {
            return Ok(None);
        }
        match self.settle(id).await {
            Err(OwnershipError::NoPersistentVolume) => Ok(None),
            other => other.map(Some),
        }
    }

    /// For as long as `patience`, it waits out a running copy or another controller's move.
    pub(super) async fn pursue(
        &self,
        id: VolumeId,
        mut goal: Goal,
        patience: Duration,
    ) -> Result<Settled, OwnershipError> {
        let (start, mut repairs, mut pauses) = (Instant::now(), 0, 0);
        let mut seen = self.observe(id).await?;
        while repairs < MOST_REPAIRS {
            match next_step(&goal, &seen) {
                Step::AskNode(node) => seen.holdings.push((node.clone(), self.ask_node(id, &node).await)),
                Step::AskApi(question) => {
                    seen.answers.push((question.clone(), self.ask_api(id, &seen.pv, &question).await))
                }
                Step::Repair(orders) => {
                    match self.perform(id, &seen, orders).await {
                        Err(OwnershipError::Contended) => {}
                        other => other?,
                    }
                    (repairs, seen) = (repairs + 1, self.observe(id).await?);
                }
                Step::Advance(orders) => {
                    match self.perform(id, &seen, orders).await {
                        Err(error) if error.is_passing() && start.elapsed() < patience => {
                            pauses += 1;
                            tokio::time::sleep(LONGEST_PAUSE.min(FIRST_PAUSE * pauses)).await
                        }
                        other => other?,
                    }
                    // Tidying is tried once, since an old copy that is in use stays.
                    goal = if matches!(goal, Goal::BringTo(_)) { goal } else { Goal::Settle };
                    (repairs, seen) = (0, self.observe(id).await?);
                }
                Step::Mark(owner) => match self.owners.mark_staged(&seen.pv).await {
                    Err(OwnershipError::Contended) => (repairs, seen) = (repairs + 1, self.observe(id).await?),
                    marked => return marked.map(|()| self.settled(id, seen.pv, owner, Ok(()))),
                },
                Step::Done(owner, reach) => return Ok(self.settled(id, seen.pv, owner, reach)),
                Step::Fail(error) => {
                    if matches!(error, OwnershipError::OwnerLost { .. })
                        && self.events.is_news(format!("lost {id}"), REMINDER_PAUSE)
                    {
                        let message = format!("The volume {} waits: {error}", seen.pv.name);
                        self.events.warn(seen.pv.claim.as_ref(), "VolumeNodeLost", message).await;
                    }
                    return Err(error);
                }
            }
        }
        Err(OwnershipError::Contended)
    }

    fn settled(&self, id: VolumeId, pv: Pv, owner: Owner, reach: Result<(), RouteError>) -> Settled {
        reach.iter().for_each(|()| self.cluster.note_owner(id, &owner.node));
        let link = reach.and_then(|()| self.cluster.directory().link(&owner.node));
        Settled { pv, owner, link }
    }

    async fn observe(&self, id: VolumeId) -> Result<Observed, OwnershipError> {
        let pv = self.owners.read_pv(id).await?.ok_or(OwnershipError::NoPersistentVolume)?;
        // Before the reports, so that a node which is heard in between is in one or the other.
        let unheard = self.unheard_host();
        Ok(Observed { reports: self.owners.reports(&pv), pv, unheard, holdings: Vec::new(), answers: Vec::new() })
    }

    async fn ask_node(&self, id: VolumeId, node: &Location) -> Contact {
        let link = self.cluster.directory().link(node);
        match link {
            Ok(link) => link.holding(id).await.map_or_else(Contact::Failed, Contact::Holds),
            Err(why) => Contact::NoLink(why),
        }
    }

    async fn ask_api(&self, id: VolumeId, pv: &Pv, question: &Question) -> Result<bool, ApiError> {
        match question {
            Question::IsLost(node) => self.losses.is_lost(node.digest()).await,
            Question::HasStandby(node) => {
                let link = self.cluster.directory().link(node);
                async { link?.has_standby(id).await }.await.map_err(|error| ApiError::Failed(error.to_string()))
            }
            Question::HasChanged => {
                Ok(api::get::<Pv>(&self.owners.client, &pv.name).await?.is_some_and(|now| now.version != pv.version))
            }
            Question::CanKeep { node, guard } => {
                if *guard {
                    self.guard(id, node).await;
                }
                self.can_keep(pv, node).await
            }
        }
    }

    async fn guard(&self, id: VolumeId, node: &Location) {
        if let Some(guards) = &self.guards {
            guards.before_use(id, node).await;
        }
    }

    /// A node that is being drained may be gone in a moment, so it gets a volume only for a pod that stays there.
    async fn can_keep(&self, pv: &Pv, node: &Location) -> Result<bool, ApiError> {
        let name = self.caches.host_at(node).map_or_else(|| node.to_string(), |host| host.name.clone());
        let is_wanted =
            self.caches.users_of(pv).iter().any(|pod| pod.node.as_ref() == Some(&name) && !pod.is_terminating);
        Ok(api::get::<Host>(&self.owners.client, &name).await?.is_some_and(|host| is_wanted || !host.is_draining()))
    }
}
