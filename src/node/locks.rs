//! One lock for each volume name, which exists only while someone holds or awaits it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::volume::Digest;

/// Long enough for a retry to join most calls, and well under the sidecars' time-outs.
const PATIENCE: Duration = Duration::from_secs(5);

type Lock = Arc<tokio::sync::Mutex<()>>;

#[derive(Clone, Default)]
pub struct Locks(Arc<Mutex<HashMap<Digest, (Lock, usize)>>>);

/// Keeps a lock in the table.
struct Interest {
    locks: Locks,
    name: Digest,
}

pub struct Guard {
    _held: OwnedMutexGuard<()>,
    _interest: Interest,
}

impl Locks {
    /// `None` when the lock stays taken for too long.
    pub async fn acquire(&self, name: Digest) -> Option<Guard> {
        tokio::time::timeout(PATIENCE, self.acquire_whenever(name)).await.ok()
    }

    pub async fn acquire_whenever(&self, name: Digest) -> Guard {
        let lock = {
            let mut table = self.0.lock();
            let (lock, interested) = table.entry(name).or_default();
            *interested += 1;
            lock.clone()
        };
        let interest = Interest { locks: self.clone(), name };
        Guard { _held: lock.lock_owned().await, _interest: interest }
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let mut table = self.locks.0.lock();
        if let Some((_, interested)) = table.get_mut(&self.name) {
            *interested -= 1;
            if *interested == 0 {
                table.remove(&self.name);
            }
        }
    }
}
