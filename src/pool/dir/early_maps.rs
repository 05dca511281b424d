//! The maps of bases that were read while their volumes were being unstaged.
//!
//! Mapping is the one part of a move's last round that grows with the volume, and the base's half need not wait.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    linux::{Doing, SysError, extents::EarlyMap, image::Image},
    volume::VolumeId,
};

/// An unstage takes less, unless it fails.
const LIFE: Duration = Duration::from_secs(10);

struct Entry {
    base: VolumeId,
    start: Instant,
    /// Empty until it is read, and once it is taken.
    map: EarlyMap,
}

/// By the volume, not the base.
#[derive(Default)]
pub struct EarlyMaps(Mutex<HashMap<VolumeId, Entry>>);

impl EarlyMaps {
    /// Once, however long the volume stays staged.
    pub fn read(
        &self,
        volume: VolumeId,
        base: VolumeId,
        image: &Image,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<(), SysError> {
        let start = Instant::now();
        if self.0.lock().entry(volume).or_insert(Entry { base, start, map: EarlyMap::default() }).start != start {
            return Ok(());
        }
        let map = EarlyMap::read(&image.file, goes_on).at("map", &image.path)?;
        tracing::info!(id = %base, extents = map.count(), "mapped the base of the last round");
        if let Some(entry) = self.0.lock().get_mut(&volume).filter(|entry| entry.start == start) {
            entry.map = map;
        }
        Ok(())
    }

    /// With a test of whether it still counts, since it can be forgotten while it is in use.
    pub fn take(&self, volume: VolumeId, base: VolumeId) -> Option<(EarlyMap, impl Fn() -> bool)> {
        let mut all = self.0.lock();
        let entry = all.get_mut(&volume).filter(|entry| entry.base == base)?;
        let (start, map) = (entry.start, std::mem::take(&mut entry.map));
        (start.elapsed() < LIFE && map.count() > 0).then(|| {
            tracing::info!(id = %base, "used the early map");
            (map, move || self.0.lock().get(&volume).is_some_and(|entry| entry.start == start))
        })
    }

    /// Comes before a base's blocks are moved or freed, and before a volume's are shared anew. A map counts only for
    /// blocks that the volume still shares, and a second sharer would make overwritten ones look so.
    pub fn forget(&self, id: VolumeId) {
        self.0.lock().retain(|volume, entry| *volume != id && entry.base != id);
    }
}
