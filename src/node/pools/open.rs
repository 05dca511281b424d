//! A pool's volumes, as read from their records.

use std::{collections::BTreeSet, ops::RangeBounds, sync::Arc, thread};

use parking_lot::Mutex;

use super::{
    deadline::Deadline,
    entries::{Entries, Entry, TendedCount},
};
use crate::{
    linux::{self, Device, DeviceTable, SysError, crypt, filesystem},
    node::{NodeError, log_warnings},
    pool::{Devices, Disks, Footprint, Hold, Ledger, NoRoom, Pool, PoolSpec, Views},
    volume::{
        AccessType, Birth, Bytes, Cause, Digest, IdType, Location, Needs, Owner, Provisioning, Selection, Unmet,
        Version, Volume, VolumeId, VolumeName,
    },
};

/// Records are read side by side, since after a boot each one waits for the disk.
const MOST_READERS: usize = 4;
const RECORDS_PER_READER: usize = 128;

pub struct OpenPool {
    pub spec: PoolSpec,
    pub(super) store: Box<dyn Pool>,
    pub ledger: Ledger,
    pub(super) entries: Mutex<Entries>,
    pub(super) failure: Mutex<Option<String>>,
    pub(super) probe_deadline: Deadline,
}

impl OpenPool {
    pub fn start(spec: PoolSpec, store: Box<dyn Pool>, tended: TendedCount) -> Result<Arc<Self>, SysError> {
        let (entries, (failure, probe_deadline)) = (Entries::counted_in(tended).into(), Default::default());
        let pool = Arc::new(Self { ledger: Ledger::new(&spec), spec, store, entries, failure, probe_deadline });
        let ids = pool.store.ids()?;
        let (helpers, ids) = ((ids.len() / RECORDS_PER_READER).min(MOST_READERS - 1), Mutex::new(ids));
        let read = || std::iter::from_fn(|| ids.lock().pop()).for_each(|id| pool.take_in(id));
        thread::scope(|scope| {
            // One that cannot start leaves its part to the others.
            (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, read)));
            read();
        });
        pool.drop_stray_views();
        pool.is_present();
        pool.start_probing().map(|()| pool)
    }

    fn take_in(&self, id: VolumeId) {
        let entry = self.load(id);
        match &entry {
            Entry::Damaged(why) => tracing::error!(volume = %id, %why, "the volume is out of service"),
            Entry::Sound(volume) => log_warnings(volume),
        }
        self.enter(id, &entry);
        self.entries.lock().set(id, Some(entry));
    }

    pub fn disks(&self) -> &dyn Disks {
        self.store.as_ref()
    }

    pub fn devices(&self) -> &dyn Devices {
        self.store.as_ref()
    }

    /// As `Devices::list_in`, with dm-crypt on top.
    pub fn attached_in(&self, id: VolumeId, table: &DeviceTable) -> Result<Vec<Device>, SysError> {
        crypt::over(self.store.list_in(id, table)?, id, table)
    }

    pub fn attached(&self, id: VolumeId) -> Result<Vec<Device>, SysError> {
        self.attached_in(id, &*DeviceTable::read()?)
    }

    pub fn views(&self) -> &dyn Views {
        self.store.as_ref()
    }

    /// A clone in another pool then starts afresh.
    fn drop_stray_views(&self) {
        let mut strays = self.store.views();
        if !strays.is_empty() {
            let may_go_on = |entry: &Entry| entry.clone().sound().ok().is_none_or(|it| it.state().progress().is_some());
            for (id, _) in self.entries().iter().filter(|(_, entry)| may_go_on(entry)) {
                strays.retain(|view| *view != Version::of(*id));
            }
        }
        for error in strays.into_iter().filter_map(|view| self.store.drop_view(view).err()) {
            tracing::warn!(%error, "a view stays until the pool is next opened");
        }
    }

    pub fn birth(&self, node: &Location) -> Result<Birth, SysError> {
        let random = u32::from_ne_bytes(linux::random()?);
        Ok(Birth { node: node.clone(), tag: self.store.tag(), random, unix_nanos: linux::unix_nanos() })
    }

    /// The pool where a volume was made keeps a note for good. Others know for as long as they keep its old copy,
    /// or a standby.
    pub fn forwarding(&self, id: VolumeId) -> Result<Option<Owner>, NodeError> {
        if id.has_tag(self.store.tag()) {
            let damaged = |damage| NodeError::Damaged(format!("the note on where it went: {damage}"));
            return self.store.forwarding(id).map_err(damaged);
        }
        let standby = id.as_type(IdType::Standby);
        let standby = self.records(standby..=standby).pop().filter(|_| id.id_type() == IdType::Volume);
        let old_copies = self.records(VolumeId::range_of(IdType::Trash, id.name_digest()));
        let trash = old_copies.iter().filter_map(|copy| copy.state().trash()).filter(|trash| trash.was == id);
        let owners =
            trash.filter_map(|trash| if let Cause::Superseded(owner) = &trash.cause { Some(owner) } else { None });
        let owners = owners.chain(standby.iter().filter_map(|it| Some(&it.state().standby()?.owner)));
        Ok(owners.max_by_key(|owner| owner.generation).cloned())
    }

    /// Of the groups whose name has this digest.
    pub fn members(&self, group: Digest) -> Vec<Arc<Volume>> {
        let entries = self.entries.lock();
        entries.members(group).filter_map(|id| entries.get(&id)?.clone().sound().ok()).collect()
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
            Entry::Sound(volume) => (volume.booking(), volume.settings.provisioning),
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
                    (volume.name == *name && !volume.state().is_condemned()).then_some((*id, volume.created_unix_nanos))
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

    /// For what watchers must hear of, though the record is the same.
    pub fn note_change(&self, id: VolumeId) {
        let mut entries = self.entries.lock();
        entries.get(&id).cloned().into_iter().for_each(|entry| entries.set(id, Some(entry)));
    }

    pub fn changes(&self, since: Option<usize>) -> (usize, Option<BTreeSet<VolumeId>>) {
        self.entries.lock().changes(since)
    }

    /// Books the room that `volume` needs beyond the `held` bytes it has.
    fn book(&self, volume: &Volume, held: Bytes) -> Result<Result<Hold<'_>, NoRoom>, NodeError> {
        self.expect_no_fault()?;
        Ok(self.ledger.book(self.disks(), volume.id, volume.booking(), volume.settings.provisioning, held)?)
    }

    pub fn book_new(&self, volume: &Volume) -> Result<Hold<'_>, NodeError> {
        self.book(volume, Bytes(0))?.map_err(|why| NodeError::no_room(volume, why))
    }

    /// For a thin snapshot that holds more than was foreseen.
    pub fn raise_booking(&self, snapshot: &Volume, size: Bytes) -> Result<(), NodeError> {
        let raised = Volume { booked_size: Some(size), ..snapshot.clone() };
        let held = self.footprint(snapshot.id).allocated.min(size);
        self.book(&raised, held)?.map(Hold::keep).map_err(|why| NodeError::no_room(&raised, why))
    }

    /// As `book`, for a change that is infeasible without the room. A passing shortage is not that.
    pub fn book_change(&self, before: &Volume, after: &Volume) -> Result<Result<Hold<'_>, NoRoom>, NodeError> {
        match self.book(after, self.intact_allocation(before)?)? {
            Err(NoRoom { passing_shortage: Some(why), .. }) => Err(NodeError::unsaved(&self.spec.name, why)),
            other => Ok(other),
        }
    }

    /// For a volume whose record is durable already.
    pub(super) fn insert(&self, volume: Volume) -> Arc<Volume> {
        let volume = Arc::new(volume);
        self.entries.lock().set(volume.id, Some(Entry::Sound(volume.clone())));
        volume
    }

    /// Brings the accounts up to date with what the volume takes on the disk.
    pub fn measure(&self, volume: &Arc<Volume>) {
        self.enter(volume.id, &Entry::Sound(volume.clone()));
    }

    /// With what a record of an earlier release leaves out.
    pub fn needs_of(&self, volume: &Volume) -> Needs {
        let shows_sectors = volume.kind == AccessType::Block && !volume.is_encrypted();
        let usual = || self.store.sector_sizes().pop().filter(|_| shows_sectors);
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
        self.expect_crypt_for(&copy)?;
        let copy = Volume { needs, ..copy };
        Ok(Volume { needs: self.needs_of(&copy), ..copy })
    }

    pub fn expect_crypt_for(&self, volume: &Volume) -> Result<(), NodeError> {
        let unfit = |lack| Err(NodeError::Unfit { pool: self.spec.name.clone(), why: Unmet::Encryption(lack) });
        volume.is_encrypted().then(crypt::lack).flatten().map_or(Ok(()), unfit)
    }

    /// The sound records among these ids.
    pub fn records(&self, ids: impl RangeBounds<VolumeId>) -> Vec<Arc<Volume>> {
        self.entries.lock().range(ids).filter_map(|(_, entry)| entry.clone().sound().ok()).collect()
    }

    /// Those that housekeeping, growth or a backup may have work for.
    pub fn tended_records(&self) -> Vec<Arc<Volume>> {
        self.entries.lock().tended()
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
