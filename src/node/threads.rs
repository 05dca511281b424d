//! Runs calls off the async threads, each pool's on a share of its own, so that one that hangs holds up no other.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{NameLock, Node, NodeError, pools::PoolSlot};
use crate::{
    pool::OpenError,
    volume::{Digest, VolumeId},
};

/// Of the 512 that tokio has. The rest serve copies, and calls that are about no one pool.
const FOR_POOLS: usize = 384;
const MOST_FOR_ONE_USE: usize = 64;
/// More would only share the same disks, and each takes a thread and two buffers.
const MOST_COPIES: usize = 16;
const GLANCE: Duration = Duration::from_millis(100);

/// Calls that are stuck in one of these leave threads for the others.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Change,
    Unstage,
    Read,
}

pub struct Threads {
    calls: [Arc<Semaphore>; 3],
    pub copies: Arc<Semaphore>,
}

impl Threads {
    pub fn for_one_of(pools: usize) -> Self {
        let share = (FOR_POOLS / 3 / pools.max(1)).clamp(1, MOST_FOR_ONE_USE);
        Self { calls: [(); 3].map(|()| Semaphore::new(share).into()), copies: Semaphore::new(MOST_COPIES).into() }
    }
}

impl PoolSlot {
    /// While the pool hangs, no change starts and nothing waits.
    async fn take_thread(&self, work: Work) -> Result<OwnedSemaphorePermit, NodeError> {
        let hung = async {
            while !self.hangs() {
                tokio::time::sleep(GLANCE).await;
            }
        };
        let permit = tokio::select! {
            biased;
            permit = self.threads.calls[work as usize].clone().acquire_owned() => permit.ok(),
            () = hung => None,
        };
        let refusal = || NodeError::PoolFailed { pool: self.spec.name.clone(), why: OpenError::Silent.to_string() };
        permit.filter(|_| work != Work::Change || !self.hangs()).ok_or_else(refusal)
    }
}

impl Node {
    /// Runs `work` under the lock of the volume's name, and to its end even if the caller hangs up.
    pub async fn exclusively<T: Send + 'static>(
        self: &Arc<Self>,
        id: VolumeId,
        work: impl FnOnce(&NameLock) -> Result<T, NodeError> + Send + 'static,
    ) -> Result<T, NodeError> {
        self.exclusively_in(self.pools.slot_of(id).map(|slot| (slot, Work::Change)), id.name_digest(), work).await
    }

    pub(super) async fn exclusively_in<T: Send + 'static>(
        self: &Arc<Self>,
        share: Option<(&PoolSlot, Work)>,
        name: Digest,
        work: impl FnOnce(&NameLock) -> Result<T, NodeError> + Send + 'static,
    ) -> Result<T, NodeError> {
        let lock = NameLock::acquire(self, name).await?;
        self.concurrently_in(share, move |_| work(&lock)).await
    }

    async fn concurrently_in<T: Send + 'static>(
        self: &Arc<Self>,
        share: Option<(&PoolSlot, Work)>,
        work: impl FnOnce(&Arc<Self>) -> Result<T, NodeError> + Send + 'static,
    ) -> Result<T, NodeError> {
        let permit = match share {
            Some((slot, work)) => Some(slot.take_thread(work).await?),
            None => None,
        };
        self.concurrently(move |node| (work(node), permit).0).await
    }

    /// For work that no disk can hold up, or that has a bound of its own.
    pub async fn concurrently<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T, NodeError> + Send + 'static,
    ) -> Result<T, NodeError> {
        let (node, span) = (self.clone(), tracing::Span::current());
        tokio::task::spawn_blocking(move || span.in_scope(|| work(&node))).await.map_err(|_| NodeError::Interrupted)?
    }

    /// For reads that a disk can hold up. Those of one subject take turns, so that a volume that
    /// hangs and is polled costs one thread.
    pub async fn inspect<T: Send + 'static>(
        self: &Arc<Self>,
        subject: &str,
        volume: Option<VolumeId>,
        work: impl FnOnce(&Arc<Self>) -> Result<T, NodeError> + Send + 'static,
    ) -> Result<T, NodeError> {
        let key = Digest::of(format!("{subject} {}", volume.map(String::from).unwrap_or_default()));
        let turn = self.inspections.acquire(key).await.ok_or(NodeError::Stalled)?;
        let share = volume.and_then(|id| self.pools.slot_of(id)).map(|slot| (slot, Work::Read));
        self.concurrently_in(share, move |node| (work(node), turn).0).await
    }
}
