//! Notices that an open pool has failed or hangs, with no call needed.

use std::{
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use super::OpenPool;
use crate::{
    linux::{Doing, SysError},
    node::NodeError,
    pool::{Condition, OpenError},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Under the 10 s that Prometheus gives a scrape.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(8);

impl OpenPool {
    pub fn start_probing(self: &Arc<Self>) -> Result<(), SysError> {
        let pool = Arc::downgrade(self);
        thread::Builder::new()
            .name("pool-probe".into())
            .spawn(move || probe(&pool))
            .doing(|| "start a thread".into())?;
        Ok(())
    }

    /// False once the pool has to be opened afresh.
    pub fn is_present(&self) -> bool {
        let (is_present, failure) = match self.store.condition() {
            Condition::Sound => (true, None),
            Condition::Failed(why) => (true, Some(why)),
            Condition::Gone => (false, Some("its disk has gone".into())),
        };
        let earlier = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        if let (None, Some(why)) = (earlier, failure) {
            tracing::error!(pool = %self.spec.name, %why, "the pool has failed");
        }
        is_present
    }

    /// As it is now, and not as the last probe has found it.
    pub fn has_failed(&self) -> bool {
        self.store.probe();
        !matches!(self.store.condition(), Condition::Sound)
    }

    pub fn hangs(&self) -> bool {
        self.probe_deadline.has_passed()
    }

    /// Touches no disk.
    pub fn expect_no_fault(&self) -> Result<(), NodeError> {
        let why = if self.hangs() { Some(OpenError::Silent.to_string()) } else { self.failure.lock().clone() };
        why.map_or(Ok(()), |why| Err(NodeError::PoolFailed { pool: self.spec.name.clone(), why }))
    }
}

fn probe(pool: &Weak<OpenPool>) {
    while let Some(pool) = pool.upgrade() {
        pool.probe_deadline.run(LONGEST_SILENCE, || pool.store.probe());
        pool.is_present();
        drop(pool);
        thread::sleep(PROBE_INTERVAL);
    }
}
