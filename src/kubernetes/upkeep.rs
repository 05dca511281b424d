//! What no call asks for: ending half-done moves, setting old copies aside, standbys, guards, stale pods and claims.
//!
//! Every controller does all of it. Each step is a compare-and-swap or can be repeated.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    OwnershipError,
    admission::{Admission, NewClaims, Plan},
    caches::{Caches, Pv},
    chores::Chores,
    guard::Guards,
    infeasible,
    ownership::{Goal, Owners, Ownership},
    standby::Standbys,
};
use crate::{
    cluster::Cluster,
    volume::{Location, VolumeId},
};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_POD_CHECK: u64 = 4;
const PAUSE_AFTER_CHORE: Duration = Duration::from_secs(5);
/// An evicted pod's successor gets this long to appear, and to decide where the volume goes.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(15);
const EVACUATION_PATIENCE: Duration = Duration::from_secs(60);

pub struct Upkeep {
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub owners: Arc<Owners>,
    pub ownership: Arc<Ownership>,
    pub guards: Option<Arc<Guards>>,
    pub standbys: Arc<Standbys>,
    pub admission: Arc<Admission>,
    pub new_claims: Arc<NewClaims>,
    pub chores: Chores,
}

impl Upkeep {
    async fn tend_claims(self: Arc<Self>) {
        let mut stranded = HashSet::new();
        loop {
            tokio::time::sleep(TICK).await;
            self.new_claims.tend(&mut stranded).await;
            infeasible::clear_all(&self.owners.client, &self.caches).await;
        }
    }

    pub async fn run(self: Arc<Self>) {
        tokio::spawn(self.clone().tend_claims());
        let (mut stale_pods, mut unused_since) = (HashSet::new(), HashMap::new());
        for tick in 0u64.. {
            tokio::time::sleep(TICK).await;
            if !self.caches.volumes.is_filled() || !self.caches.hosts.is_filled() || !self.caches.pods.is_filled() {
                continue;
            }
            let unpinned = self.caches.volumes.filter(|pv| self.owners.is_unpinned(pv) && !pv.is_deleted);
            for id in unpinned.iter().filter(|pv| self.is_untidy(pv)).filter_map(|pv| pv.id) {
                let upkeep = self.clone();
                self.chores.start(id, PAUSE_AFTER_CHORE, async move { upkeep.tidy(id).await });
            }
            let plans = self.standbys.tend(&unpinned).await;
            let moves: Vec<_> = plans.iter().filter(|(_, plan)| plan.is_move()).map(|(_, plan)| plan).collect();
            if let Some(guards) = &self.guards {
                guards.tend(&unpinned, moves.iter().filter_map(|plan| Some((plan.copy.id, plan.node()?)))).await;
            }
            self.evacuate_unused(&moves, &mut unused_since);
            if tick.is_multiple_of(TICKS_PER_POD_CHECK) {
                self.admission.replace_stale_pods(&mut stale_pods).await;
            }
        }
    }

    fn evacuate_unused(self: &Arc<Self>, moves: &[&Plan], unused_since: &mut HashMap<VolumeId, Instant>) {
        let earlier = std::mem::take(unused_since);
        for plan in moves.iter().filter(|plan| plan.pods.is_empty()) {
            let (id, from) = (plan.copy.id, plan.copy.holder.clone());
            let since = unused_since.entry(id).or_insert(earlier.get(&id).copied().unwrap_or_else(Instant::now));
            if let Some(to) = plan.node().filter(|_| since.elapsed() > SUCCESSOR_WAIT) {
                let (upkeep, to) = (self.clone(), to.clone());
                self.chores.start(id, PAUSE_AFTER_CHORE, async move { upkeep.evacuate(id, &from, to).await });
            }
        }
    }

    /// Whether a node in reach has a whole copy that is not just what the PersistentVolume says.
    fn is_untidy(&self, pv: &Pv) -> bool {
        let (Some(id), Some(owner)) = (pv.id, pv.implied_owner()) else { return false };
        let directory = self.cluster.directory();
        let mut whole = directory.copies(id).iter().filter(|copy| copy.is_whole() && directory.reaches(&copy.holder));
        whole.any(|copy| copy.is_changing_hands() || copy.as_owner() != owner)
    }

    async fn tidy(&self, id: VolumeId) -> Result<(), OwnershipError> {
        self.ownership.pursue(id, Goal::RetireOldCopies, Duration::ZERO).await?;
        self.ownership.pursue(id, Goal::ConcludeMove, Duration::ZERO).await.map(drop)
    }

    /// Takes a volume that no pod wants off its node.
    async fn evacuate(&self, id: VolumeId, from: &Location, to: Location) -> Result<(), OwnershipError> {
        let settled = self.ownership.settle(id).await?;
        if settled.owner.node != *from {
            return Ok(());
        }
        // Only a pod's need is reason enough to give data up.
        settled.reached()?;
        self.ownership.pursue(id, Goal::BringTo(to), EVACUATION_PATIENCE).await.map(drop)
    }
}
