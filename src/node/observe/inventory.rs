//! What has changed on a node since a watcher last looked.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use tokio::sync::watch;

use super::{PoolReport, Summary};
use crate::{
    node::{BackupActivity, Node, OpenPool},
    volume::{Location, Problem, Volume, VolumeId},
};

type Told = (Option<Arc<Volume>>, Option<Problem>, Option<Box<BackupActivity>>);

/// What one watcher knows of one pool.
#[derive(Default)]
pub struct Seen {
    told: HashMap<VolumeId, Told>,
    pool: Weak<OpenPool>,
    changes: usize,
    had_fault: bool,
}

/// One pool's part of an inventory.
pub struct Update {
    pub report: PoolReport,
    pub homes: Vec<Location>,
    pub changed: Vec<Summary>,
    /// Deleted, unless the pool is unavailable.
    pub removed: Vec<VolumeId>,
}

impl Node {
    pub fn revisions(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Stands in for the update of a pool that takes too long. Touches no disk.
    pub fn late_update(&self, pool: usize) -> Update {
        Update::bare(PoolReport::silent(&self.pools[pool]))
    }

    /// Looks at the data of unchanged volumes only when `thorough`.
    pub fn update(&self, pool: usize, seen: &mut Seen, thorough: bool) -> Update {
        let slot = &self.pools[pool];
        // Opened once, so that the pool is never reported as available with its volumes left out.
        let opened = slot.open();
        let mut update = Update::bare(PoolReport::new(slot, opened.as_deref()));
        let Ok(pool) = opened else {
            update.removed.extend(std::mem::take(seen).told.into_keys());
            return update;
        };
        update.homes = pool.disks().homes().into();
        let is_same_pool = seen.pool.upgrade().is_some_and(|earlier| Arc::ptr_eq(&earlier, &pool));
        let has_fault = update.report.state.is_err();
        let thorough = thorough || std::mem::replace(&mut seen.had_fault, has_fault) != has_fault;
        let (changes, changed) = pool.changes(Some(seen.changes).filter(|_| is_same_pool && !thorough));
        (seen.pool, seen.changes) = (Arc::downgrade(&pool), changes);
        let all = || pool.entries().into_iter().map(|(id, _)| id).chain(seen.told.keys().copied()).collect();
        for id in changed.unwrap_or_else(all) {
            let Some(summary) = pool.entry(id).map(|entry| self.summarise(&pool, id, entry)) else {
                update.removed.extend(seen.told.remove(&id).map(|_| id));
                continue;
            };
            let now = (summary.record.clone(), summary.problem.clone(), summary.backups.clone().map(Box::new));
            update.changed.extend((seen.told.get(&id) != Some(&now)).then_some(summary));
            seen.told.insert(id, now);
        }
        update
    }
}

impl Update {
    fn bare(report: PoolReport) -> Self {
        Self { report, homes: Vec::new(), changed: Vec::new(), removed: Vec::new() }
    }
}
