//! Keeps each standby up to date, and copies a volume ahead of its move. Both are rounds to the node of its `Plan`.
//!
//! Every controller does all of it. Those that ask for a round at the same time join the same one.

mod ending;
mod pace;
mod prepare;
mod rounds;
mod status;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use pace::Pace;
use parking_lot::Mutex;
pub use {pace::age, prepare::Prepared};

use super::{
    admission::{Placer, Plan},
    caches::{Caches, Pv},
    chores::Chores,
    events::Events,
    ownership::Ownership,
};
use crate::{
    cluster::{Cluster, VolumeReport},
    volume::{Location, VolumeId, standby_every},
};

const RETRY_PAUSE: Duration = Duration::from_millis(300);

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
    last_rounds: Chores,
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
        let holder = |standby: &VolumeReport| standby.point_unix_nanos.map(|_| standby.holder.clone());
        let newest = self.cluster.directory().newest_standby(&plan.copy).and_then(holder);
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
}
