//! The one thin pool of a group. It is kept just ahead of its use, which leaves the rest to thick volumes.
//!
//! It zeroes each chunk on first write, so its extents need not be clean.

use super::{
    group::{State, Turn},
    layout::{Layout, LogicalVolume, count},
    tags,
};
use crate::{
    linux::{SysError, mapper},
    pool::PoolError,
    volume::Bytes,
};

pub const POOL: &str = "berth_thin";
const CHUNK: &str = "256k";
const FIRST_METADATA: Bytes = Bytes::mebi(16);
/// The most that the kernel can use.
const LARGEST_METADATA: Bytes = Bytes::mebi(15 << 10);

pub fn pool(layout: &Layout) -> Option<&LogicalVolume> {
    layout.volumes.get(POOL).filter(|pool| pool.has_tag(tags::THIN_POOL))
}

pub fn volumes(layout: &Layout) -> impl Iterator<Item = &LogicalVolume> {
    layout.volumes.values().filter(|volume| volume.pool == POOL && pool(layout).is_some())
}

fn promised(layout: &Layout) -> Bytes {
    volumes(layout).map(|volume| volume.size).fold(Bytes(0), Bytes::plus)
}

/// Seconds of writing at full speed. Should it run out, the kernel holds writes for a minute.
fn headroom(layout: &Layout) -> Bytes {
    Bytes(layout.size.0 / 20).clamp(Bytes::mebi(64), Bytes::mebi(32 << 10))
}

/// What the thin volumes could write before the pool would have to grow again.
pub fn reserve(layout: &Layout) -> Bytes {
    pool(layout).map_or(Bytes(0), |pool| promised(layout).minus(pool.used).min(headroom(layout)))
}

pub fn is_nearly_full(state: &State) -> bool {
    let layout = &state.layout;
    // With a disk missing, LVM grows nothing.
    let can_grow = layout.missing_disks() == 0 || pool(layout).is_none();
    let spare = if can_grow { layout.free().plus(super::cleaner::being_wiped(state)) } else { Bytes(0) };
    let Some(pool) = pool(layout) else { return spare <= FIRST_METADATA.round_up(layout.extent) };
    let data_is_short = (can_grow || pool.size < promised(layout))
        && pool.size.minus(pool.used).plus(spare).0 < (layout.size.0 / 20).min(headroom(layout).0);
    data_is_short || pool.is_unwell || pool.metadata_used.0 > pool.metadata_size.0 / 10 * 9
}

/// The extents and stripes that come nearest to `wanted`, with `keep` left over on each disk used.
fn fit(layout: &Layout, wanted: Bytes, keep: Bytes, most_stripes: usize) -> Option<(u64, usize)> {
    let mut free: Vec<_> =
        layout.disks.values().map(|disk| count(&disk.free).saturating_sub(layout.extents(keep))).collect();
    free.sort_by(|a, b| b.cmp(a));
    let choices = free.iter().zip(1..=most_stripes).map(|(least, stripes)| {
        (layout.extents(wanted).div_ceil(stripes as u64).min(*least) * stripes as u64, stripes)
    });
    choices
        .filter(|(extents, _)| *extents > 0)
        .max_by_key(|(extents, stripes)| ((*extents).min(layout.extents(wanted)), *stripes))
}

impl Turn<'_> {
    pub fn create_thin(&mut self, name: &str, size: Bytes, tags: &[String]) -> Result<(), PoolError> {
        let (group, layout) = (self.group, self.group.state.lock().layout.clone());
        if pool(&layout).is_none() {
            let (extents, stripes) =
                fit(&layout, size.min(headroom(&layout)), FIRST_METADATA, group.spec.stripes).ok_or(PoolError::Full)?;
            self.change(&format!(
                "lvcreate --type thin-pool -Zy -c {CHUNK} --poolmetadatasize {}b --poolmetadataspare n \
                 -l {extents} {} --addtag {} -n {POOL} {}",
                FIRST_METADATA.0,
                group.striping(stripes),
                tags::THIN_POOL,
                group.spec.name
            ))?;
        }
        let (flags, pool) = (tags::replace(&[], tags).0, group.path_of(POOL));
        self.change(&format!(
            "lvcreate --type thin -an --setactivationskip y -V {}b -n {name}{flags} --thinpool {pool}",
            size.0
        ))?;
        Ok(self.tend_thin_pool()?)
    }

    pub fn remove_and_tend(&mut self, name: &str) -> Result<(), SysError> {
        self.remove(name).and_then(|()| self.tend_thin_pool())
    }

    /// Its use can be read only while it is active.
    pub fn activate_thin_pool(&mut self) -> Result<(), SysError> {
        if pool(&self.group.state.lock().layout).is_none_or(|pool| pool.on_missing_disk) {
            return Ok(());
        }
        let activate = format!("lvchange -ay {}", self.group.path_of(POOL));
        self.change(&activate).or_else(|_| {
            // An LVM that was killed can leave parts of the pool active, and then refuses to go on.
            for part in ["", "-tpool", "_tdata", "_tmeta"] {
                mapper::find(Some(&self.group.spec.name), &format!("{POOL}{part}"))?
                    .iter()
                    .try_for_each(mapper::remove)?;
            }
            self.change(&activate)
        })
    }

    /// Grows the data and the metadata in time, and removes a pool that holds nothing.
    pub fn tend_thin_pool(&mut self) -> Result<(), SysError> {
        let (group, layout) = (self.group, self.group.state.lock().layout.clone());
        let Some(pool) = pool(&layout).filter(|_| layout.missing_disks() == 0) else { return Ok(()) };
        if volumes(&layout).next().is_none() {
            return self.remove(POOL);
        }
        let path = group.path_of(POOL);
        // Metadata first: running out of it is the worse fault.
        let more = pool.metadata_size.min(LARGEST_METADATA.minus(pool.metadata_size)).min(layout.free());
        if pool.metadata_used.0 > pool.metadata_size.0 / 2 && more > Bytes(0) {
            return self.change(&format!("lvextend --poolmetadatasize +{}b {path}", more.0));
        }
        let target = pool.used.plus(headroom(&layout)).min(promised(&layout));
        let is_short = pool.size < pool.used.plus(Bytes(headroom(&layout).0 / 2)).min(target);
        match fit(&layout, target.minus(pool.size), Bytes(0), group.spec.stripes).filter(|_| is_short) {
            Some((extents, stripes)) => {
                self.change(&format!("lvextend -l +{extents} {} {path}", group.striping(stripes)))
            }
            None => Ok(()),
        }
    }
}
