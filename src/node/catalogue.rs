//! The pools of a node and the volumes in them, as read from their records.

use std::{
    collections::BTreeSet,
    ops::RangeBounds,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    NodeError,
    entries::{Entries, Entry},
};
use crate::{
    linux::{SysError, filesystem},
    pool::{self, Backend, Hold, Host, Ledger, NoRoom, OpenError, Pool, PoolSpec},
    volume::{Bytes, Kind, Needs, Provisioning, Selection, Sort, Unmet, Volume, VolumeId, VolumeName},
};

/// How often a call for another pool looks for a volume group that is away.
const SEARCH_PAUSE: Duration = Duration::from_secs(15);

/// A configured pool, whose disk may come and go.
pub struct PoolSlot {
    pub spec: PoolSpec,
    host: Arc<Host>,
    opened: Mutex<Option<Arc<OpenPool>>>,
    /// When opening last failed.
    opening: Mutex<Option<Instant>>,
    /// The disk went, so the pool's lock may still be this process's own.
    was_lost: AtomicBool,
}

pub struct OpenPool {
    pub spec: PoolSpec,
    pub store: Box<dyn Pool>,
    pub ledger: Ledger,
    entries: Mutex<Entries>,
}

impl PoolSlot {
    pub fn new(spec: PoolSpec, host: Arc<Host>) -> Self {
        Self { spec, host, opened: Mutex::default(), opening: Mutex::default(), was_lost: false.into() }
    }

    /// Touches no disk.
    pub fn last_opened(&self) -> Option<Arc<OpenPool>> {
        self.opened.lock().clone()
    }

    /// For calls that are about another pool, which a search of all disks must not hold up.
    pub fn at_hand(&self) -> Option<Arc<OpenPool>> {
        let is_due =
            || self.opening.try_lock().is_some_and(|failed| failed.is_none_or(|at| at.elapsed() > SEARCH_PAUSE));
        self.last_opened()
            .or_else(|| (matches!(self.spec.backend, Backend::Dir(_)) || is_due()).then(|| self.open().ok())?)
    }

    pub fn open(&self) -> Result<Arc<OpenPool>, NodeError> {
        self.try_open().map_err(|cause| NodeError::PoolUnavailable { pool: self.spec.name.clone(), cause })
    }

    /// Every call looks again, so a disk that is mounted late needs no restart.
    pub fn try_open(&self) -> Result<Arc<OpenPool>, OpenError> {
        let present = || self.last_opened().filter(|pool| pool.store.is_present());
        if let Some(pool) = present() {
            return Ok(pool);
        }
        let mut failed = self.opening.lock();
        if let Some(pool) = present() {
            return Ok(pool);
        }
        let gone = self.opened.lock().take();
        if let Some(pool) = gone {
            // Closing waits for background work, which may be stuck on that very disk.
            let _ = std::thread::Builder::new().spawn(move || drop(pool));
            tracing::error!(pool = %self.spec.name, "the pool's disk has gone");
            self.was_lost.store(true, Ordering::Relaxed);
        }
        let opened = pool::open(&self.spec, &self.host).and_then(|store| Ok(OpenPool::read(self.spec.clone(), store)?));
        *failed = opened.is_err().then(Instant::now);
        let pool = Arc::new(opened.map_err(|error| match error {
            OpenError::Locked(_) if self.was_lost.load(Ordering::Relaxed) => OpenError::Closing,
            other => other,
        })?);
        self.was_lost.store(false, Ordering::Relaxed);
        tracing::info!(pool = %self.spec.name, volumes = pool.count(Sort::Volume), "opened the pool");
        *self.opened.lock() = Some(pool.clone());
        Ok(pool)
    }

    /// Ends the pool's background work.
    pub fn close(&self) {
        let pool = self.opened.lock().take();
        drop(pool);
    }

    pub fn forget(&self) -> Result<(), NodeError> {
        let in_use = self.try_open().ok().map(|pool| pool.store.tag());
        if !self.host.memory.forget(&self.spec, in_use)? {
            return Err(NodeError::PoolIsAvailable(self.spec.name.clone()));
        }
        tracing::warn!(pool = %self.spec.name, "forgot the earlier pool, as ordered");
        self.open().map(drop)
    }
}

impl OpenPool {
    fn read(spec: PoolSpec, store: Box<dyn Pool>) -> Result<Self, SysError> {
        let pool = Self { ledger: Ledger::new(&spec), spec, store, entries: Mutex::default() };
        for id in pool.store.ids()? {
            let entry = pool.load(id);
            if let Entry::Damaged(why) = &entry {
                tracing::error!(volume = %id, %why, "the volume is out of service");
            }
            pool.enter(id, &entry);
            pool.entries.lock().set(id, Some(entry));
        }
        Ok(pool)
    }

    fn load(&self, id: VolumeId) -> Entry {
        match self.store.load(id) {
            Ok(volume) => Entry::Sound(Arc::new(Volume { needs: self.needs_of(&volume), ..volume })),
            Err(damage) => Entry::Damaged(format!("its record cannot be used: {damage}").into()),
        }
    }

    fn enter(&self, id: VolumeId, entry: &Entry) {
        let footprint = self.store.footprint(id).unwrap_or_default();
        let (size, provisioning) = match entry {
            Entry::Sound(volume) => (volume.size, volume.settings.provisioning),
            Entry::Damaged(_) => (footprint.length, Provisioning::Thick),
        };
        self.ledger.enter(id, size, provisioning, footprint.allocated.min(size));
    }

    /// A damaged record is read again, since the fault may have passed or been mended.
    pub fn entry(&self, id: VolumeId) -> Option<Entry> {
        let entry = self.entries.lock().get(&id).cloned()?;
        if matches!(entry, Entry::Sound(_)) {
            return Some(entry);
        }
        let reread = self.load(id);
        let mut entries = self.entries.lock();
        if matches!((entries.get(&id)?, &reread), (Entry::Damaged(_), Entry::Sound(_))) {
            self.enter(id, &reread);
            entries.set(id, Some(reread));
        }
        entries.get(&id).cloned()
    }

    /// Each volume that has, or may have, this name, with the time of its creation.
    pub fn named(&self, sort: Sort, name: &VolumeName) -> Vec<(VolumeId, u64)> {
        let entries = self.entries.lock();
        let candidates = entries.range(VolumeId::range_of(sort, name.digest_as(sort)));
        candidates
            .filter_map(|(id, entry)| match entry {
                Entry::Sound(volume) => {
                    (volume.name == *name && volume.tombstone.is_none()).then_some((*id, volume.created_unix_nanos))
                }
                Entry::Damaged(_) => Some((*id, u64::MAX)),
            })
            .collect()
    }

    pub fn ids(&self, wanted: &Selection) -> Vec<VolumeId> {
        let entries = self.entries.lock();
        let source = |entry: &Entry| entry.clone().sound().ok()?.source;
        let found = entries.range(wanted.range()).filter(|(_, entry)| wanted.admits(|| source(entry)));
        found.take(wanted.most).map(|(id, _)| *id).collect()
    }

    pub fn entries(&self) -> Vec<(VolumeId, Entry)> {
        self.entries.lock().iter().map(|(id, entry)| (*id, entry.clone())).collect()
    }

    pub fn count(&self, sort: Sort) -> usize {
        self.entries.lock().count(sort)
    }

    pub fn changes(&self, since: Option<usize>) -> (usize, Option<BTreeSet<VolumeId>>) {
        self.entries.lock().changes(since)
    }

    /// Books the room that `volume` needs beyond the `held` bytes it has.
    pub fn book(&self, volume: &Volume, held: Bytes) -> Result<Result<Hold<'_>, NoRoom>, SysError> {
        self.ledger.book(self.store.as_ref(), volume.id, volume.size, volume.settings.provisioning, held)
    }

    /// As `book`, for a change that is infeasible without the room. A passing shortage is not that.
    pub fn book_change(&self, before: &Volume, after: &Volume) -> Result<Result<Hold<'_>, NoRoom>, NodeError> {
        match self.book(after, self.intact_allocation(before)?)? {
            Err(NoRoom { passing_shortage: Some(why), .. }) => Err(NodeError::unsaved(&self.spec.name, why)),
            other => Ok(other),
        }
    }

    /// For a volume whose record is durable already.
    pub fn insert(&self, volume: Volume) -> Arc<Volume> {
        let volume = Arc::new(volume);
        self.entries.lock().set(volume.id, Some(Entry::Sound(volume.clone())));
        volume
    }

    /// For a new copy, whose files may take less than was booked.
    pub fn insert_measured(&self, volume: Volume, hold: Hold) -> Arc<Volume> {
        hold.keep();
        let volume = self.insert(volume);
        self.enter(volume.id, &Entry::Sound(volume.clone()));
        volume
    }

    /// Any change of the record ends a loan, since the borrower has a copy of the record too.
    pub fn save(&self, volume: Volume) -> Result<Arc<Volume>, NodeError> {
        self.save_with_loan(Volume { lent: None, ..volume })
    }

    /// Only for making a loan, and for sealing what was lent.
    pub fn save_with_loan(&self, volume: Volume) -> Result<Arc<Volume>, NodeError> {
        self.store.save(volume.id, &volume).map_err(|error| NodeError::unsaved(&self.spec.name, error))?;
        Ok(self.insert(volume))
    }

    /// The way to the store for all that changes a volume's data or lets others change it. A loan ends first, durably.
    pub fn changing(&self, id: VolumeId) -> Result<&dyn Pool, NodeError> {
        let lent = self.records(id..=id).pop().filter(|volume| volume.lent.is_some());
        lent.map(|volume| self.save(Volume::clone(&volume))).transpose().map(|_| self.store.as_ref())
    }

    /// With what a record of an earlier release leaves out.
    pub fn needs_of(&self, volume: &Volume) -> Needs {
        let usual = || self.store.sector_sizes().pop().filter(|_| volume.kind == Kind::Block);
        Needs { sector_size: volume.needs.sector_size.or_else(usual), ..volume.needs }
    }

    /// Refuses a copy that could not be used here, and otherwise gives it its sector size.
    pub fn admit(&self, copy: Volume) -> Result<Volume, NodeError> {
        let needs = copy.needs.as_kind(copy.kind);
        let supported = match copy.kind {
            Kind::Mount(kind) if !filesystem::is_supported(kind) => Err(Unmet::Filesystem(kind)),
            _ => needs.check(Some(&self.store.sector_sizes()), Some(filesystem::kernel_version())),
        };
        supported.map_err(|why| NodeError::Unfit { pool: self.spec.name.clone(), why })?;
        let copy = Volume { needs, ..copy };
        Ok(Volume { needs: self.needs_of(&copy), ..copy })
    }

    /// Stores `record`, and then makes it count under `to`.
    pub fn rename(&self, from: VolumeId, to: VolumeId, record: Volume) -> Result<Arc<Volume>, NodeError> {
        let renamed = self.store.save(from, &record).and_then(|()| self.store.rename(from, to));
        renamed.map_err(|error| NodeError::unsaved(&self.spec.name, error))?;
        let volume = Arc::new(record.stored_as(to).ok_or(NodeError::Interrupted)?);
        self.ledger.rename(from, to);
        let mut entries = self.entries.lock();
        entries.set(from, None);
        entries.set(to, Some(Entry::Sound(volume.clone())));
        Ok(volume)
    }

    /// The sound records among these ids.
    pub fn records(&self, ids: impl RangeBounds<VolumeId>) -> Vec<Arc<Volume>> {
        self.entries.lock().range(ids).filter_map(|(_, entry)| entry.clone().sound().ok()).collect()
    }

    pub fn remove(&self, id: VolumeId) -> Result<(), NodeError> {
        self.store.remove(id).map_err(|error| NodeError::unsaved(&self.spec.name, error))?;
        self.entries.lock().set(id, None);
        self.ledger.release(id);
        Ok(())
    }

    /// What the volume's data takes on the disk, if all of it is there. A cut-off expansion adds to it.
    pub fn intact_allocation(&self, volume: &Volume) -> Result<Bytes, NodeError> {
        let footprint = self.store.footprint(volume.id).map_err(|error| NodeError::Damaged(error.to_string()))?;
        if footprint.length < volume.size {
            return Err(NodeError::Damaged(format!("its data has {} of {}", footprint.length, volume.size)));
        }
        Ok(footprint.allocated)
    }
}
