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

#[derive(Default)]
pub struct EarlyMaps(Mutex<HashMap<VolumeId, (Instant, EarlyMap)>>);

impl EarlyMaps {
    /// Once for each base, however long its volume stays staged.
    pub fn read(&self, base: VolumeId, image: &Image, goes_on: &dyn Fn() -> bool) -> Result<(), SysError> {
        if self.0.lock().contains_key(&base) {
            return Ok(());
        }
        let (start, map) = (Instant::now(), EarlyMap::read(&image.file, goes_on).at("map", &image.path)?);
        tracing::info!(id = %base, extents = map.count(), "mapped the base of the last round");
        self.0.lock().insert(base, (start, map));
        Ok(())
    }

    /// Also for whatever moves or frees the base's blocks. Empty if there is none.
    pub fn take(&self, base: VolumeId) -> EarlyMap {
        self.0.lock().remove(&base).filter(|(start, _)| start.elapsed() < LIFE).map(|(_, map)| map).unwrap_or_default()
    }
}
