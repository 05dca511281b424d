//! How much free space the pool owes to files that share blocks.
//!
//! Each holder of a shared block but one needs a new block to overwrite it. On btrfs that one must be
//! a snapshot, since a whole extent stays shared while any part of it is. Overwriting lowers the debt
//! and the free space alike, so an old measurement errs only on the safe side.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Weak, mpsc},
    thread,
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
/// For a measurement that a caller has no need of. Few files take longer.
const SHORT_WAIT: Duration = Duration::from_millis(100);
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

    fn beside(&self, own: &Arc<Sharing>) -> Vec<Arc<Sharing>> {
        let is_beside = |other: &Arc<Sharing>| {
            Arc::ptr_eq(own, other) || (own.filesystem.is_some() && own.filesystem == other.filesystem)
        };
        self.0.lock().iter().filter_map(Weak::upgrade).filter(is_beside).collect()
    }

    pub(super) fn on_filesystem_of(&self, own: &Arc<Sharing>) -> Bytes {
        let of_pool = |it: &Arc<Sharing>| it.views.lock().values().copied().fold(it.state.lock().debt, Bytes::plus);
        self.beside(own).iter().map(of_pool).fold(Bytes(0), Bytes::plus)
    }

    pub(super) fn are_measured(&self, own: &Arc<Sharing>) -> bool {
        self.beside(own).iter().all(|it| !it.state.lock().is_assumed)
    }
}

#[derive(Default)]
pub struct Sharing {
    filesystem: Option<DeviceNumber>,
    /// Held from a look at the free space until the debt is entered.
    borrowing: Mutex<()>,
    /// Read-locked while blocks are shared with a file that a measurement would not find.
    unseen: RwLock<()>,
    measuring: Mutex<()>,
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
    /// Nothing has been measured yet, so `debt` is only the most that it can be.
    is_assumed: bool,
    /// What has happened since the measurement that is under way began.
    meanwhile: Meanwhile,
}

#[derive(Default)]
struct Meanwhile {
    sharers: HashSet<VolumeId>,
    debt: Bytes,
    is_outdated: bool,
}

impl Sharing {
    pub fn is_stale(&self) -> bool {
        let is_stale = self.state.lock().is_stale;
        is_stale || !self.views.lock().is_empty()
    }

    /// Mapping every file would hold up the start.
    pub fn assume(&self, sharers: &[VolumeId], most: Bytes) {
        self.add(sharers.iter().copied(), most);
        self.state.lock().is_assumed = !sharers.is_empty();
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
        let State { sharers: all, debt, meanwhile, .. } = &mut *self.state.lock();
        for id in sharers {
            all.insert(id);
            meanwhile.sharers.insert(id);
        }
        (*debt, meanwhile.debt) = (debt.plus(shared), meanwhile.debt.plus(shared));
    }

    /// A measurement that is under way may miss the file under both names.
    pub fn rename(&self, from: VolumeId, to: VolumeId, allocated: Bytes) {
        if self.includes(from) {
            self.add([to], Bytes(0));
            let meanwhile = &mut self.state.lock().meanwhile;
            (meanwhile.debt, meanwhile.is_outdated) = (meanwhile.debt.plus(allocated), true);
        }
    }

    pub fn outdate(&self) {
        let mut state = self.state.lock();
        (state.fresh_until, state.meanwhile.is_outdated) = (None, true);
    }

    /// Waits for the end only if it is to be thorough.
    pub fn measure(self: &Arc<Self>, thoroughly: bool, data_of: impl Fn(VolumeId) -> PathBuf + Send + 'static) {
        let sharing = self.clone();
        let measure = move || {
            if let Err(error) = sharing.map_all(thoroughly, data_of) {
                tracing::warn!(%error, "the pool may have less room than it could");
            }
        };
        let state = self.state.lock();
        let (is_fresh, is_quick) =
            (state.fresh_until.is_some_and(|end| Instant::now() < end), state.sharers.is_empty());
        drop(state);
        if thoroughly || (is_quick && !is_fresh) {
            measure();
        } else if !is_fresh && !self.measuring.is_locked() {
            let (running, ended) = mpsc::channel::<()>();
            drop(thread::Builder::new().name("sharing".into()).spawn(move || drop((measure(), running))));
            let _ = ended.recv_timeout(SHORT_WAIT);
        }
    }

    fn map_all(&self, thoroughly: bool, data_of: impl Fn(VolumeId) -> PathBuf) -> Result<(), SysError> {
        let (_turn, start) = (self.measuring.lock(), Instant::now());
        let Some(all_seen) = self.unseen.try_write_for(if thoroughly { LONGEST_WAIT } else { Duration::ZERO }) else {
            let mut state = self.state.lock();
            state.is_stale = state.debt > Bytes(0) || !state.sharers.is_empty();
            return Ok(());
        };
        self.state.lock().meanwhile = Meanwhile::default();
        let mut sharers = self.state.lock().sharers.clone();
        drop(all_seen);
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
        let (mut state, life) = (self.state.lock(), SHORTEST_LIFE.max(start.elapsed() * REST_FACTOR));
        let meanwhile = std::mem::take(&mut state.meanwhile);
        sharers.extend(meanwhile.sharers);
        let fresh_until = (!meanwhile.is_outdated).then_some(start + life);
        *state = State { sharers, debt: debt.plus(meanwhile.debt), fresh_until, ..State::default() };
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
        let measure = || sharing.measure(true, |_| PathBuf::new());
        let copy = borrow().unwrap();
        measure();
        assert!(sharing.is_stale() && borrow().is_none());
        drop(copy);
        measure();
        assert!(!sharing.is_stale() && borrow().is_some());
    }
}
