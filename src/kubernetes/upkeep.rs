//! What no call asks for: ending half-done moves, setting old copies aside, guards, and stale pods.
//!
//! Every controller does all of it. Each step is a compare-and-swap or can be repeated.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    OwnershipError,
    admission::{Admission, Placer},
    caches::{Caches, Pv},
    events::Events,
    guard::Guards,
    ownership::{Goal, Owners, Ownership},
};
use crate::{cluster::Cluster, volume::VolumeId};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_POD_CHECK: u64 = 4;
const PAUSE_AFTER_CHORE: Duration = Duration::from_secs(5);
/// An evicted pod's successor gets this long to appear, and to decide where the volume goes.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(15);
const EVACUATION_PATIENCE: Duration = Duration::from_secs(60);
const REMINDER_PAUSE: Duration = Duration::from_secs(120);

pub struct Upkeep {
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub owners: Arc<Owners>,
    pub ownership: Arc<Ownership>,
    pub guards: Option<Arc<Guards>>,
    pub placer: Arc<Placer>,
    pub admission: Arc<Admission>,
    pub events: Arc<Events>,
    /// The volumes that something is being done for.
    pub chores: Mutex<HashSet<VolumeId>>,
}

impl Upkeep {
    pub async fn run(self: Arc<Self>) {
        let (mut stale_pods, mut stranded_since) = (HashSet::new(), HashMap::new());
        for tick in 0u64.. {
            tokio::time::sleep(TICK).await;
            if !self.caches.volumes.is_filled() || !self.caches.hosts.is_filled() || !self.caches.pods.is_filled() {
                continue;
            }
            let unpinned = self.caches.volumes.filter(|pv| self.owners.is_unpinned(pv) && !pv.is_deleted);
            for id in unpinned.iter().filter(|pv| self.is_untidy(pv)).filter_map(|pv| pv.id) {
                self.start_chore(id, async move |upkeep| upkeep.tidy(id).await);
            }
            let earlier = std::mem::take(&mut stranded_since);
            let stranded = if let Some(guards) = &self.guards { guards.tend(&unpinned).await } else { Vec::new() };
            for (id, pv) in stranded.into_iter().filter_map(|pv| Some((pv.id?, pv))) {
                let since = stranded_since.entry(id).or_insert(earlier.get(&id).copied().unwrap_or_else(Instant::now));
                if since.elapsed() > SUCCESSOR_WAIT {
                    self.start_chore(id, async move |upkeep| upkeep.evacuate(id, &pv).await);
                }
            }
            if tick.is_multiple_of(TICKS_PER_POD_CHECK) {
                self.admission.replace_stale_pods(&mut stale_pods).await;
            }
        }
    }

    fn start_chore<F>(self: &Arc<Self>, id: VolumeId, chore: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = Result<(), OwnershipError>> + Send + 'static,
    {
        if self.chores.lock().insert(id) {
            let (upkeep, chore) = (self.clone(), chore(self.clone()));
            tokio::spawn(async move {
                chore
                    .await
                    .unwrap_or_else(|error| tracing::warn!(volume = %id, %error, "the volume is not at rest yet"));
                tokio::time::sleep(PAUSE_AFTER_CHORE).await;
                upkeep.chores.lock().remove(&id);
            });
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

    /// Takes a volume whose pod has no successor off a node that is being drained.
    async fn evacuate(&self, id: VolumeId, pv: &Pv) -> Result<(), OwnershipError> {
        let settled = self.ownership.settle(id).await?;
        let Some(host) = self.caches.host_at(&settled.owner.node).filter(|host| host.is_draining()) else {
            return Ok(());
        };
        settled.reached()?;
        let Some(node) = self.placer.refuge(pv, &host) else {
            if self.events.is_news(format!("stranded {id}"), REMINDER_PAUSE) {
                let message = format!("The drain waits: {}", OwnershipError::NoRoom);
                self.events.warn(pv.claim.as_ref(), "DrainWaits", message).await;
            }
            return Err(OwnershipError::NoRoom);
        };
        self.ownership.pursue(id, Goal::BringTo(node), EVACUATION_PATIENCE).await.map(drop)
    }
}
