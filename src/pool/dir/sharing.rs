//! How much free space the pool owes to files that share blocks.
//!
//! Each holder of a shared block but one needs a new block to overwrite it. On btrfs that one must be
//! a snapshot, since a whole extent stays shared while any part of it is. Overwriting lowers the debt
//! and the free space alike, so an old measurement errs only on the safe side.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rangemap::RangeSet;

use crate::{
    linux::{DeviceNumber, Doing, MountTable, SysError, extents},
    volume::{Bytes, IdType, Version, VolumeId},
};

const SHORTEST_LIFE: Duration = Duration::from_secs(30);
/// Measuring takes at most one part in this many of the time.
const REST_FACTOR: u32 = 200;
/// Long enough for a reflink or a rename to end.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// The open pools of a node. Those on one filesystem have one free space, which must cover all their debts.
#[derive(Default)]
pub struct Debts(Mutex<Vec<Weak<Sharing>>>);

impl Debts {
    pub(super) fn open(&self, root: &Path) -> Result<Arc<Sharing>, SysError> {
        // Unlike `stat`, the mount table gives all subvolumes of a btrfs one number.
        let root = root.canonicalize().at("resolve", root)?;
        let filesystem = MountTable::read()?.holding(&root).map(|mount| mount.device);
        let (sharing, mut all) = (Arc::new(Sharing { filesystem, ..Default::default() }), self.0.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&sharing));
        Ok(sharing)
    }

    pub(super) fn on_filesystem_of(&self, own: &Arc<Sharing>) -> Bytes {
        let is_beside = |other: &Arc<Sharing>| {
            Arc::ptr_eq(own, other) || (own.filesystem.is_some() && own.filesystem == other.filesystem)
        };
        let all = self.0.lock();
        all.iter()
            .filter_map(Weak::upgrade)
            .filter(is_beside)
            .map(|it| it.views.lock().values().copied().fold(it.state.lock().debt, Bytes::plus))
            .fold(Bytes(0), Bytes::plus)
    }
}

#[derive(Default)]
pub struct Sharing {
    filesystem: Option<DeviceNumber>,
    /// Held from a look at the free space until the debt is entered.
    borrowing: Mutex<()>,
    /// Read-locked while blocks are shared with a file that a measurement would not find.
    unseen: RwLock<()>,
    state: Mutex<State>,
    /// What each view owes for as long as it lasts.
    pub views: Mutex<HashMap<Version, Bytes>>,
}

#[derive(Default)]
struct State {
    sharers: HashSet<VolumeId>,
    debt: Bytes,
    /// `None` once the debt is known to have fallen.
    fresh_until: Option<Instant>,
    /// A copy kept the last measurement from being made.
    is_stale: bool,
}

impl Sharing {
    pub fn is_stale(&self) -> bool {
        let is_stale = self.state.lock().is_stale;
        is_stale || !self.views.lock().is_empty()
    }

    pub fn includes(&self, id: VolumeId) -> bool {
        self.state.lock().sharers.contains(&id)
    }

    /// Keep the result until the new file has its place among the volumes, or is gone.
    pub fn begin(&self) -> RwLockReadGuard<'_, ()> {
        self.unseen.read()
    }

    /// Has `enter` note a debt of `amount`, unless that is more than `spare`.
    pub fn borrow<T>(
        &self,
        amount: Bytes,
        spare: impl FnOnce() -> Result<Bytes, SysError>,
        enter: impl FnOnce() -> T,
    ) -> Result<Option<T>, SysError> {
        let _turn = self.borrowing.lock();
        Ok((spare()? >= amount).then(enter))
    }

    /// As `begin`, and owes `amount` until the next measurement.
    pub fn begin_owing(&self, amount: Bytes) -> RwLockReadGuard<'_, ()> {
        let unseen = self.begin();
        self.add([], amount);
        self.outdate();
        unseen
    }

    pub fn add(&self, sharers: impl IntoIterator<Item = VolumeId>, shared: Bytes) {
        let mut state = self.state.lock();
        state.sharers.extend(sharers);
        state.debt = state.debt.plus(shared);
    }

    pub fn outdate(&self) {
        self.state.lock().fresh_until = None;
    }

    pub fn measure(&self, thoroughly: bool, data_of: impl Fn(VolumeId) -> PathBuf) -> Result<(), SysError> {
        let start = Instant::now();
        if !thoroughly && self.state.lock().fresh_until.is_some_and(|end| start < end) {
            return Ok(());
        }
        let Some(_all_seen) = self.unseen.try_write_for(if thoroughly { LONGEST_WAIT } else { Duration::ZERO }) else {
            let mut state = self.state.lock();
            state.is_stale = state.debt > Bytes(0) || !state.sharers.is_empty();
            return Ok(());
        };
        let mut sharers = self.state.lock().sharers.clone();
        let (mut held, mut on_disk) = (0, RangeSet::new());
        for id in std::mem::take(&mut sharers) {
            let path = data_of(id);
            let Some(file) = File::open(&path).if_present("open", &path)? else { continue };
            let may_keep = id.id_type() == IdType::Snapshot || !extents::is_on_btrfs(&file).at("inspect", &path)?;
            for range in extents::shared(&file).at("map", &path)?.into_iter().filter(|range| !range.is_empty()) {
                held += range.end - range.start;
                on_disk.extend(may_keep.then_some(range));
                sharers.insert(id);
            }
        }
        let debt = Bytes(held).minus(Bytes(on_disk.iter().map(|range| range.end - range.start).sum()));
        let life = SHORTEST_LIFE.max(start.elapsed() * REST_FACTOR);
        *self.state.lock() = State { sharers, debt, fresh_until: Some(start + life), is_stale: false };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_counts_from_the_start_of_a_copy_and_is_stale_until_its_end() {
        let (debts, dir) = (Debts::default(), tempfile::tempdir().unwrap());
        let sharing = debts.open(dir.path()).unwrap();
        let spare = || Ok(Bytes(100).minus(debts.on_filesystem_of(&sharing)));
        let borrow = || sharing.borrow(Bytes(60), spare, || sharing.begin_owing(Bytes(60))).unwrap();
        let measure = || sharing.measure(true, |_| PathBuf::new()).unwrap();
        let copy = borrow().unwrap();
        measure();
        assert!(sharing.is_stale() && borrow().is_none());
        drop(copy);
        measure();
        assert!(!sharing.is_stale() && borrow().is_some());
    }
}
