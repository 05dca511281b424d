//! Blocks that are given up when the filesystem is full, so that a volume can still leave the pool.
//!
//! A thin volume may take them first, so they go a part at a time.

use std::{
    fs::File,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use super::is_full;
use crate::{
    linux::{Doing, SysError, extents},
    volume::Bytes,
};

pub const SPARE_ROOM: &str = "room.spare";
const SIZE: Bytes = Bytes::mebi(4);
/// XFS wants nearly as much before it makes a file.
const PART: u64 = 512 << 10;

pub struct SpareRoom {
    path: PathBuf,
    /// As last measured.
    held: Mutex<Bytes>,
}

impl SpareRoom {
    pub fn prepare(root: &Path) -> Self {
        let room = Self { path: root.join(SPARE_ROOM), held: Mutex::new(Bytes(0)) };
        room.refill();
        room
    }

    /// It is not kept open, which would keep a failed disk from being unmounted.
    fn open(&self) -> Result<File, SysError> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path).at("open", &self.path)
    }

    pub fn held(&self) -> Bytes {
        *self.held.lock()
    }

    fn measure(&self) -> Bytes {
        let held = Bytes(self.path.metadata().map_or(0, |meta| meta.blocks() * 512)).min(SIZE);
        *self.held.lock() = held;
        held
    }

    /// A pool that lacks the room goes without.
    pub fn refill(&self) {
        if let Some(Ok(file)) = (self.measure() < SIZE).then(|| self.open()) {
            let _ = file.set_len(SIZE.0).map(|()| extents::reserve(&file, SIZE));
            self.measure();
        }
    }

    /// Repeats `step` with more room for as long as it finds the filesystem full.
    pub fn lend_to(&self, step: impl Fn() -> Result<(), SysError>) -> Result<(), SysError> {
        let mut outcome = step();
        while outcome.as_ref().is_err_and(is_full) && self.give_up_a_part().is_some() {
            outcome = step();
        }
        outcome
    }

    fn give_up_a_part(&self) -> Option<Bytes> {
        let file = self.open().ok()?;
        let rest = file.metadata().ok()?.len().checked_sub(PART)?;
        file.set_len(rest).and_then(|()| file.sync_all()).ok().map(|()| self.measure())
    }
}
