//! What no call asks for: ending half-done moves, setting old copies aside, guards, and stale pods.
//!
//! Every controller does all of it. Each step is a compare-and-swap or can be repeated.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Kubernetes, OwnershipError, events::Tone, objects::Pv};
use crate::{cluster::VolumeReport, volume::VolumeId};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_POD_CHECK: u64 = 4;
const PAUSE_AFTER_CHORE: Duration = Duration::from_secs(5);
/// An evicted pod's successor gets this long to appear, and to decide where the volume goes.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(15);
const EVACUATION_PATIENCE: Duration = Duration::from_secs(60);
const REMINDER_PAUSE: Duration = Duration::from_secs(120);

/// The volumes that something is being done for.
pub type Chores = Mutex<HashSet<VolumeId>>;

impl Kubernetes {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let (mut stale_pods, mut stranded_since) = (HashSet::new(), HashMap::new());
        for tick in 0u64.. {
            tokio::time::sleep(TICK).await;
            if !self.volumes.is_filled() || !self.hosts.is_filled() || !self.pods.is_filled() {
                continue;
            }
            let unpinned = self.volumes.filter(|pv| self.is_unpinned(pv) && !pv.is_deleted);
            for id in unpinned.iter().filter(|pv| self.is_untidy(pv)).filter_map(|pv| pv.id) {
                self.start_chore(id, async move |kubernetes| kubernetes.tidy(id).await);
            }
            let earlier = std::mem::take(&mut stranded_since);
            for (id, pv) in self.tend_guards(&unpinned).await.into_iter().filter_map(|pv| Some((pv.id?, pv))) {
                let since = stranded_since.entry(id).or_insert(earlier.get(&id).copied().unwrap_or_else(Instant::now));
                if since.elapsed() > SUCCESSOR_WAIT {
                    self.start_chore(id, async move |kubernetes| kubernetes.evacuate(id, &pv).await);
                }
            }
            if tick.is_multiple_of(TICKS_PER_POD_CHECK) {
                self.replace_stale_pods(&mut stale_pods).await;
            }
        }
    }

    fn start_chore<F>(self: &Arc<Self>, id: VolumeId, chore: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = Result<(), OwnershipError>> + Send + 'static,
    {
        if self.chores.lock().insert(id) {
            let (kubernetes, chore) = (self.clone(), chore(self.clone()));
            tokio::spawn(async move {
                chore
                    .await
                    .unwrap_or_else(|error| tracing::warn!(volume = %id, %error, "the volume is not at rest yet"));
                tokio::time::sleep(PAUSE_AFTER_CHORE).await;
                kubernetes.chores.lock().remove(&id);
            });
        }
    }

    /// Whether a node in reach has a whole copy that is not just what the PersistentVolume says.
    fn is_untidy(&self, pv: &Pv) -> bool {
        let (Some(id), Some(title)) = (pv.id, pv.implied_title()) else { return false };
        let directory = self.cluster.directory();
        let mut whole = directory.copies(id).iter().filter(|copy| copy.is_whole() && directory.reaches(&copy.holder));
        whole.any(|copy| copy.is_changing_hands() || copy.holder != title.node || copy.generation != title.generation)
    }

    async fn tidy(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let standing = self.settle(id).await?;
        // An old copy stays as it is until the newer one has been seen.
        let Ok((owner, copy)) = &standing.owner else { return Ok(()) };
        self.retire_others(id, &standing.title, false).await;
        let copies = self.cluster.directory().copies(id).to_vec();
        let is_newer = |copy: &VolumeReport| copy.has_arrived() && copy.generation > standing.title.generation;
        for node in copies.iter().filter(|copy| is_newer(copy)).map(|copy| &copy.holder) {
            let Ok(link) = self.cluster.directory().link(node) else { continue };
            if let Some(arrived) = link.holding(id).await?.copy().cloned().filter(is_newer) {
                self.conclude_move(id, &standing, owner, copy, (node, &arrived)).await?;
                return self.settle(id).await.map(drop);
            }
        }
        Ok(())
    }

    /// Takes a volume whose pod has no successor off a node that is being drained.
    async fn evacuate(&self, id: VolumeId, pv: &Pv) -> Result<(), OwnershipError> {
        let standing = self.settle(id).await?;
        let Some(wishes) = self
            .cached_host(&standing.title.node)
            .filter(|host| host.is_draining())
            .map(|host| host.wishes_of_its_pods())
        else {
            return Ok(());
        };
        standing.reached()?;
        let (load, hosts) = ([self.load_of(pv)], self.hosts.filter(|host| wishes.allow(host, None)));
        let roomiest =
            hosts.iter().filter_map(|host| Some((self.room_after(&host.location, &load)?, &host.location))).max();
        let Some((_, node)) = roomiest else {
            if self.is_news(format!("stranded {id}"), REMINDER_PAUSE) {
                self.tell(
                    pv.claim.as_ref(),
                    Tone::Warning,
                    "DrainWaits",
                    format!("The drain waits: {}", OwnershipError::NoRoom),
                )
                .await;
            }
            return Err(OwnershipError::NoRoom);
        };
        self.bring(id, node, EVACUATION_PATIENCE).await.map(drop)
    }
}
