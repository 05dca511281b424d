//! LVM's own snapshots: thin ones to keep, and either kind to hold a volume still while it is copied.

use super::{
    LvmPool,
    group::{Group, Turn},
    tags,
};
use crate::{
    linux::{self, Device, SysError, filesystem, image::Image, thin_map},
    pool::{Pause, PoolError, Prepare, Still},
    volume::{AccessType, Bytes, Filesystem, Provisioning, Volume},
};

/// The room for what a thick volume overwrites during a copy is this, and a fifth of its size.
const LEAST_OVERWRITE_ROOM: Bytes = Bytes::mebi(64);

/// How the names of temporary snapshots start.
pub const STILL: &str = "berth_still_";

/// A logical volume that is removed when this is dropped.
struct Scratch<'a>(&'a Group, String);

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.turn().and_then(|mut turn| turn.remove(&self.1)) {
            tracing::warn!(%error, "the snapshot stays until the pool is next opened");
        }
    }
}

impl Turn<'_> {
    /// Returns a time just after the cut.
    fn snapshot(&mut self, source: &Volume, name: &str, flags: &str, pause: Pause) -> Result<u64, SysError> {
        // Device-mapper freezes the other two itself, and older kernels refuse a second freeze.
        let _paused = (source.kind == AccessType::Mount(Filesystem::Btrfs)).then(pause).transpose()?;
        let origin = self.group.path_of(&source.id.to_string());
        let taken = self.change(&format!("lvcreate --snapshot {flags} --addtag {} -n {name} {origin}", tags::SCRATCH));
        // An LVM that was killed at its deadline leaves the volume suspended.
        taken.inspect_err(|_| drop(self.reload_devices(false))).map(|()| linux::unix_nanos())
    }
}

impl LvmPool {
    pub(super) fn build_sharing(
        &self,
        source: &Volume,
        copy: &mut Volume,
        pause: Pause,
        prepare: Option<Prepare>,
    ) -> Result<(), PoolError> {
        let (name, mut turn) = (copy.id.to_string(), self.turn_with(Bytes(0))?);
        copy.note_cut(turn.snapshot(source, &name, "--setactivationskip y", pause)?);
        if copy.size > self.whole(copy.id)?.size {
            turn.change(&format!("lvextend -L {}b {}", copy.size.0, self.group.path_of(&name)))?;
        }
        turn.tend_thin_pool()?;
        self.finish(turn, copy, prepare)
    }

    pub(super) fn hold_still(
        &self,
        source: &Volume,
        spare: Bytes,
        pause: Pause,
    ) -> Result<Option<Still<'_>>, SysError> {
        let scratch = Scratch(&self.group, format!("{STILL}{:08x}", u32::from_ne_bytes(linux::random()?)));
        let mut turn = self.group.turn()?;
        let layout = self.group.state.lock().layout.clone();
        let room =
            Bytes(source.size.0 / 5).plus(LEAST_OVERWRITE_ROOM).min(layout.free()).min(spare.round_down(layout.extent));
        let flags = match source.settings.provisioning {
            _ if layout.missing_disks() > 0 => return Ok(None),
            Provisioning::Thin => "--setactivationskip y".into(),
            Provisioning::Thick if room == Bytes(0) => return Ok(None),
            Provisioning::Thick => format!("-c 64k -l {}", layout.extents(room)),
        };
        let cut_unix_nanos = turn.snapshot(source, &scratch.1, &flags, pause)?;
        let device = turn.activate(&scratch.1)?;
        drop(turn);
        Ok(Some(Still { image: self.mapped(source, &device)?, cut_unix_nanos, _support: Box::new(scratch) }))
    }

    /// Opens a device that has the data of `volume`, at rest. Where its map cannot be had, all of it is read.
    pub(super) fn mapped(&self, volume: &Volume, device: &Device) -> Result<Image, SysError> {
        let image = Image::open(&device.path(), false)?;
        let map = match (volume.settings.provisioning, volume.kind) {
            (Provisioning::Thin, _) => {
                let _turn = self.mapping.lock();
                thin_map::read(device).map(Some)
            }
            // A damaged filesystem may take blocks for free that hold data.
            (Provisioning::Thick, AccessType::Mount(kind)) if volume.filesystem.damage.is_none() => {
                image.drop_cache().and_then(|()| filesystem::used_blocks(kind, &image.path, volume.size))
            }
            (Provisioning::Thick, _) => Ok(None),
        };
        let map = map.inspect_err(|error| tracing::warn!(%error, "the whole volume is read")).unwrap_or_default();
        Ok(Image { map, ..image })
    }
}
