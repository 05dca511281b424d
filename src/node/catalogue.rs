//! A pool's volumes, as read from their records.

use std::{collections::BTreeSet, ops::RangeBounds, sync::Arc};

use parking_lot::Mutex;

use super::{
    NodeError,
    deadline::Deadline,
    entries::{Entries, Entry},
};
use crate::{
    linux::{SysError, filesystem},
    pool::{Footprint, Hold, Ledger, NoRoom, Pool, PoolSpec},
    volume::{AccessType, Bytes, IdType, Needs, Provisioning, Selection, Unmet, Volume, VolumeId, VolumeName},
};

/// Every change goes through here, and is refused while the pool has a fault.
pub struct OpenPool {
    pub spec: PoolSpec,
    pub store: Box<dyn Pool>,
    pub ledger: Ledger,
    entries: Mutex<Entries>,
    pub(super) failure: Mutex<Option<String>>,
    pub(super) probe_deadline: Deadline,
}

impl OpenPool {
    pub(super) fn start(spec: PoolSpec, store: Box<dyn Pool>) -> Result<Arc<Self>, SysError> {
        let (entries, failure, probe_deadline) = Default::default();
        let pool = Arc::new(Self { ledger: Ledger::new(&spec), spec, store, entries, failure, probe_deadline });
        for id in pool.store.ids()? {
            let entry = pool.load(id);
            match &entry {
                Entry::Damaged(why) => tracing::error!(volume = %id, %why, "the volume is out of service"),
                Entry::Sound(volume) => super::log_warnings(volume),
            }
            pool.enter(id, &entry);
            pool.entries.lock().set(id, Some(entry));
        }
        pool.is_present();
        pool.start_probing().map(|()| pool)
    }

    /// Nothing, where it cannot be had.
    pub fn footprint(&self, id: VolumeId) -> Footprint {
        self.expect_no_fault().ok().and_then(|()| self.store.footprint(id).ok()).unwrap_or_default()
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
        if matches!(entry, Entry::Sound(_)) || self.hangs() {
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
    pub fn named(&self, id_type: IdType, name: &VolumeName) -> Vec<(VolumeId, u64)> {
        let entries = self.entries.lock();
        let candidates = entries.range(VolumeId::range_of(id_type, name.digest_as(id_type)));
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

    pub fn count(&self, id_type: IdType) -> usize {
        self.entries.lock().count(id_type)
    }

    pub fn changes(&self, since: Option<usize>) -> (usize, Option<BTreeSet<VolumeId>>) {
        self.entries.lock().changes(since)
    }

    /// Books the room that `volume` needs beyond the `held` bytes it has.
    pub fn book(&self, volume: &Volume, held: Bytes) -> Result<Result<Hold<'_>, NoRoom>, NodeError> {
        self.expect_no_fault()?;
        Ok(self.ledger.book(self.store.as_ref(), volume.id, volume.size, volume.settings.provisioning, held)?)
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
        self.expect_no_fault()?;
        self.store.save(volume.id, &volume).map_err(|error| NodeError::unsaved(&self.spec.name, error))?;
        Ok(self.insert(volume))
    }

    /// The way to the store for all that changes a volume's data or lets others change it. A loan ends first, durably.
    pub fn changing(&self, id: VolumeId) -> Result<&dyn Pool, NodeError> {
        self.expect_no_fault()?;
        let lent = self.records(id..=id).pop().filter(|volume| volume.lent.is_some());
        lent.map(|volume| self.save(Volume::clone(&volume))).transpose().map(|_| self.store.as_ref())
    }

    /// With what a record of an earlier release leaves out.
    pub fn needs_of(&self, volume: &Volume) -> Needs {
        let usual = || self.store.sector_sizes().pop().filter(|_| volume.kind == AccessType::Block);
        Needs { sector_size: volume.needs.sector_size.or_else(usual), ..volume.needs }
    }

    /// Refuses a copy that could not be used here, and otherwise gives it its sector size.
    pub fn admit(&self, copy: Volume) -> Result<Volume, NodeError> {
        let needs = copy.needs.as_kind(copy.kind);
        let supported = match copy.kind {
            AccessType::Mount(kind) if !filesystem::is_supported(kind) => Err(Unmet::Filesystem(kind)),
            _ => needs.check(Some(&self.store.sector_sizes()), Some(filesystem::kernel_version())),
        };
        supported.map_err(|why| NodeError::Unfit { pool: self.spec.name.clone(), why })?;
        let copy = Volume { needs, ..copy };
        Ok(Volume { needs: self.needs_of(&copy), ..copy })
    }

    /// Stores `record`, and then makes it count under `to`.
    pub fn rename(&self, from: VolumeId, to: VolumeId, record: Volume) -> Result<Arc<Volume>, NodeError> {
        self.expect_no_fault()?;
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
        self.expect_no_fault()?;
        self.store.remove(id).map_err(|error| NodeError::unsaved(&self.spec.name, error))?;
        self.entries.lock().set(id, None);
        self.ledger.release(id);
        Ok(())
    }

    /// What the volume's data takes on the disk, if all of it is there. A cut-off expansion adds to it.
    pub fn intact_allocation(&self, volume: &Volume) -> Result<Bytes, NodeError> {
        let unreachable =
            |error: SysError| self.expect_no_fault().err().unwrap_or(NodeError::Damaged(error.to_string()));
        let footprint = self.store.footprint(volume.id).map_err(unreachable)?;
        if footprint.length < volume.size {
            return Err(NodeError::Damaged(format!("its data has {} of {}", footprint.length, volume.size)));
        }
        Ok(footprint.allocated)
    }
}
