//! A configured pool, whose disk may come, go, fail or hang.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{OpenPool, deadline::Deadline, entries::TendedCount};
use crate::{
    linux::Doing,
    node::{NodeError, threads::Threads},
    pool::{self, Host, OpenError, PoolSpec},
    volume::IdType,
};

/// How often a call for another pool looks for a volume group that is away.
const SEARCH_PAUSE: Duration = Duration::from_secs(15);
/// For the calls that were under way when the pool failed.
const CLOSING_WAIT: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(20);

pub struct PoolSlot {
    pub spec: PoolSpec,
    pub threads: Threads,
    host: Arc<Host>,
    tended: TendedCount,
    opened: Mutex<Option<Arc<OpenPool>>>,
    opening: Mutex<Opening>,
    opening_deadline: Deadline,
    /// The disk went, so the pool's lock may still be this process's own.
    was_lost: AtomicBool,
}

#[derive(Default)]
struct Opening {
    failed_at: Option<Instant>,
    /// A pool that failed has given up its lock, so this keeps it from being open twice.
    failed_pool: Weak<OpenPool>,
}

impl PoolSlot {
    pub fn new(spec: PoolSpec, host: Arc<Host>, tended: TendedCount, pool_count: usize) -> Self {
        Self {
            spec,
            threads: Threads::for_one_of(pool_count),
            host,
            tended,
            opened: Mutex::default(),
            opening: Mutex::default(),
            opening_deadline: Deadline::default(),
            was_lost: false.into(),
        }
    }

    fn longest_opening(&self) -> Duration {
        Duration::from_secs(if self.spec.backend.is_searched_for() { 120 } else { 15 })
    }

    /// Touches no disk.
    pub fn last_opened(&self) -> Option<Arc<OpenPool>> {
        self.opened.lock().clone()
    }

    /// Touches no disk.
    pub fn hangs(&self) -> bool {
        self.opening_deadline.has_passed() || self.last_opened().is_some_and(|pool| pool.hangs())
    }

    /// For calls that are about another pool, which neither a search of all disks nor one that hangs may hold up.
    pub fn at_hand(&self) -> Option<Arc<OpenPool>> {
        let is_cheap = !self.spec.backend.is_searched_for();
        let is_due =
            |opening: MutexGuard<Opening>| is_cheap || opening.failed_at.is_none_or(|at| at.elapsed() > SEARCH_PAUSE);
        let patience = if is_cheap { CLOSING_WAIT } else { Duration::ZERO };
        self.last_opened()
            .or_else(|| self.opening.try_lock_for(patience).is_some_and(is_due).then(|| self.open().ok())?)
    }

    /// The pool may have a fault. It then serves reads, and refuses changes.
    pub fn open(&self) -> Result<Arc<OpenPool>, NodeError> {
        self.try_open().map_err(|cause| NodeError::PoolUnavailable { pool: self.spec.name.clone(), cause })
    }

    /// Gives up on a disk that hangs, so that the other pools are served.
    pub fn open_at_start(self: &Arc<Self>) -> Result<(), OpenError> {
        let (slot, (opened, outcome)) = (self.clone(), mpsc::channel());
        thread::Builder::new()
            .spawn(move || opened.send(slot.try_open().map(drop)))
            .doing(|| "start a thread".into())?;
        outcome.recv_timeout(self.longest_opening() + CLOSING_WAIT).unwrap_or(Err(OpenError::Silent))
    }

    /// Every call looks again, so a disk that is mounted late, or repaired, needs no restart.
    fn try_open(&self) -> Result<Arc<OpenPool>, OpenError> {
        let present = || self.last_opened().filter(|pool| pool.is_present());
        if let Some(pool) = present() {
            return Ok(pool);
        }
        let mut opening = loop {
            match self.opening.try_lock_for(GLANCE) {
                Some(opening) => break opening,
                None if self.opening_deadline.has_passed() => return Err(OpenError::Silent),
                None => {}
            }
        };
        if let Some(pool) = present() {
            return Ok(pool);
        }
        self.retire_opened(&mut opening);
        let opened = self.opening_deadline.run(self.longest_opening(), || self.open_afresh(&opening));
        opening.failed_at = opened.is_err().then(Instant::now);
        let pool = opened.map_err(|error| match error {
            OpenError::Locked(_) if self.was_lost.load(Ordering::Relaxed) => OpenError::Closing,
            other => other,
        })?;
        self.was_lost.store(false, Ordering::Relaxed);
        tracing::info!(pool = %self.spec.name, volumes = pool.count(IdType::Volume), "opened the pool");
        *self.opened.lock() = Some(pool.clone());
        Ok(pool)
    }

    fn retire_opened(&self, opening: &mut Opening) {
        let Some(pool) = self.opened.lock().take() else { return };
        if !pool.disks().holds_lock() {
            opening.failed_pool = Arc::downgrade(&pool);
        }
        // Closing waits for background work, which may be stuck on that very disk.
        let _ = thread::Builder::new().spawn(move || drop(pool));
        tracing::warn!(pool = %self.spec.name, "closed the pool, whose disk has gone or was repaired");
        self.was_lost.store(true, Ordering::Relaxed);
    }

    fn open_afresh(&self, opening: &Opening) -> Result<Arc<OpenPool>, OpenError> {
        let start = Instant::now();
        while opening.failed_pool.strong_count() > 0 {
            if start.elapsed() > CLOSING_WAIT {
                return Err(OpenError::Closing);
            }
            thread::sleep(GLANCE);
        }
        Ok(OpenPool::start(self.spec.clone(), pool::open(&self.spec, &self.host)?, self.tended.clone())?)
    }

    /// Ends the pool's background work.
    pub fn close(&self) {
        let pool = self.opened.lock().take();
        drop(pool);
    }

    pub fn forget(&self) -> Result<(), NodeError> {
        let pool = self.try_open().ok();
        pool.as_deref().map(OpenPool::expect_no_fault).transpose()?;
        if !self.host.memory.forget(&self.spec, pool.map(|pool| pool.disks().tag()))? {
            return Err(NodeError::PoolIsAvailable(self.spec.name.clone()));
        }
        tracing::warn!(pool = %self.spec.name, "forgot the earlier pool, as ordered");
        self.open().map(drop)
    }
}
