//! Space, records, devices and views, and the `dir` and `lvm` pools that provide them.

mod config;
mod dir;
mod disk_rule;
mod ledger;
mod lvm;
mod marker;
mod memory;
mod node_patterns;
mod record;
mod spec;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use rangemap::RangeSet;

pub use config::{Config, read_config};
pub use dir::Debts;
pub use disk_rule::{Verdict, survey_disks};
pub use ledger::{Hold, Ledger, NoRoom, Room};
pub use marker::OpenError;
pub use memory::Memory;
#[cfg(test)]
pub use record::encode as encode_record;
pub use record::{Damage, decode as decode_record, encode_volume};
pub use spec::{Backend, PoolSpec};

use crate::{
    linux::{
        BlockMap, Device, DeviceTable, LoopStock, MapProgress, SysError,
        filesystem::{self, FormatError, UndoFiles},
        image::Image,
        mapper,
    },
    volume::{Bytes, Filesystem, Location, Owner, PoolTag, Provisioning, SectorSize, Version, Volume, VolumeId},
};

/// What the pools of one node share.
pub struct Host {
    pub node: Location,
    pub state_dir: PathBuf,
    pub memory: Memory,
    pub stock: LoopStock,
    pub debts: Debts,
    /// Whether a loop device may get a linear mapping, in a pool with no reflinks.
    pub linear_mapping: bool,
}

impl Host {
    /// For a device whose pool is away or has failed. `is_noted` says that a mount of Berth's used it.
    pub fn detach_without_pool(
        &self,
        device: &Device,
        is_noted: bool,
    ) -> Option<impl FnOnce() -> Result<bool, SysError>> {
        // Only a note tells a logical volume from its namesake in another group, and LVM does nothing without its disks.
        let is_mapped = device.mapper_name.is_some() && device.below.is_none();
        (is_noted || !is_mapped)
            .then_some(move || if is_mapped { Ok(mapper::remove(device).is_ok()) } else { self.stock.detach(device) })
    }

    /// Whether this kernel accepts the filesystem that `Records::create` has had made at `data`.
    pub fn can_mount(&self, id: VolumeId, kind: Filesystem, data: &Path) -> Result<bool, SysError> {
        if !data.is_file() {
            return filesystem::is_mountable(kind, data);
        }
        let device = self.stock.attach(data, &id.to_string(), false, false, SectorSize::OF_LOOPS)?;
        let mountable = filesystem::is_mountable(kind, &device.path());
        self.stock.detach(&device).and(mountable)
    }
}

pub struct Tools {
    pub subject: &'static str,
    pub programs: &'static [&'static str],
    pub packages: &'static str,
    pub is_required: bool,
}

const COPY_UNDER_WAY: &str = "a copy is under way, and takes room until it ends";

pub enum Condition {
    Sound,
    /// Nothing can be stored.
    Failed(String),
    /// What is known of the pool no longer counts.
    Gone,
}

/// The disks under a pool.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: Bytes,
    /// What volumes may still take.
    pub free: Bytes,
    /// The part of it that a thick volume can have right now.
    pub ready: Bytes,
    /// The part of it that is still to be wiped.
    pub unclean: Bytes,
    /// The part of it that stays with thin volumes, however the pool is overcommitted.
    pub thin_reserve: Bytes,
    /// Thin volumes have little or nothing left to write to.
    pub thin_is_full: bool,
    pub missing_disks: usize,
    /// Something else has taken the space that overwriting shared blocks would need.
    pub shared_is_exposed: bool,
    /// Why there is less room right now than there will be.
    pub passing_shortage: Option<&'static str>,
}

impl Space {
    pub fn writes_can_fail(&self) -> bool {
        self.thin_is_full || self.shared_is_exposed
    }
}

/// A volume's data on the disk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub length: Bytes,
    pub allocated: Bytes,
    /// Some of its blocks are another's too, so overwriting them takes free space.
    pub is_shared: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("its disk is full")]
    Full,
    #[error("its filesystem cannot hold a file of that size")]
    TooLarge,
    /// Nothing was changed, and the same request may succeed later.
    #[error("{0}")]
    NotNow(String),
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The change may or may not have reached the disk.
    #[error(transparent)]
    System(#[from] SysError),
}

#[derive(Clone, Copy, PartialEq)]
pub enum RemovalOrder {
    Start,
    Watch,
    Cancel,
}

/// How far the emptying of a disk has got.
pub struct Removal {
    pub remaining: Bytes,
    /// Why it does not go on right now.
    pub obstacle: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RemovalError {
    #[error("the disk cannot be removed: {0}")]
    Refused(String),
    #[error(transparent)]
    System(#[from] SysError),
}

/// Fills a new volume's zeroed space, given its path, and notes in its record what it has learnt.
pub type Prepare<'a> = &'a dyn Fn(&Path, &mut Volume) -> Result<(), PoolError>;

/// Callers hold the volume's lock for each change, and keep the accounts.
pub trait Pool: Disks + Records + Devices + Views + Send + Sync {}
impl<T: Disks + Records + Devices + Views + Send + Sync> Pool for T {}

/// What a pool lies on, and the space there.
pub trait Disks {
    /// Asked at each call, so it waits for no disk.
    fn condition(&self) -> Condition;
    /// Reaches down to the disks and changes nothing. It blocks while they hang.
    fn probe(&self);
    /// False once a failed pool has let go of its disk.
    fn holds_lock(&self) -> bool {
        true
    }
    fn tag(&self) -> PoolTag;
    /// Every node that has served this pool.
    fn homes(&self) -> &[Location];
    /// Sizes are multiples of this.
    fn step(&self) -> Bytes;
    fn changes_provisioning(&self) -> bool;

    /// Those that a block volume can have here. The last is what a new one gets.
    fn sector_sizes(&self) -> Vec<SectorSize>;
    fn space(&self) -> Result<Space, SysError>;
    /// Brings up to date what `space` is too hurried to measure.
    fn remeasure(&self, _thoroughly: bool) {}
    fn footprint(&self, id: VolumeId) -> Result<Footprint, SysError>;

    /// Its devices, or its directory.
    fn places(&self) -> Vec<PathBuf>;
    /// No removal starts that would leave less than `least_size`. `None` if it is another's.
    fn remove_disk(&self, _disk: &Path, _least_size: Bytes, _: RemovalOrder) -> Result<Option<Removal>, RemovalError> {
        Ok(None)
    }
}

/// Which volumes exist.
pub trait Records {
    fn ids(&self) -> Result<Vec<VolumeId>, SysError>;
    fn load(&self, id: VolumeId) -> Result<Volume, Damage>;
    /// `id` is the volume's own, but for the last write before a rename.
    fn save(&self, id: VolumeId, volume: &Volume) -> Result<(), SysError>;
    /// In one step. The volume has no device.
    fn rename(&self, from: VolumeId, to: VolumeId) -> Result<(), SysError>;
    /// Where a volume that was made here has gone.
    fn forwarding(&self, id: VolumeId) -> Result<Option<Owner>, Damage>;
    fn set_forwarding(&self, id: VolumeId, to: Option<&Owner>) -> Result<(), SysError>;
    /// Allocates zeroed space, has `prepare` fill it, and then makes the volume exist in one step.
    fn create(&self, volume: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError>;
    /// Brings the data up to the volume's size and, if it is thick, reserves all of it.
    fn provide(&self, volume: &Volume) -> Result<(), PoolError>;
    /// Makes the volume cease to exist in one step, then frees its space.
    fn remove(&self, id: VolumeId) -> Result<(), SysError>;
}

/// How a workload reaches a volume.
pub trait Devices {
    fn attach(&self, volume: &Volume, read_only: bool) -> Result<Device, SysError>;
    /// Makes an attached device follow the volume's size and provisioning.
    fn adjust(&self, device: &Device, volume: &Volume) -> Result<(), SysError>;
    /// False when someone still holds the device open.
    fn detach(&self, id: VolumeId, device: &Device) -> Result<bool, SysError>;
    /// All devices on the volume, whoever attached them, in an order in which they can be detached.
    fn list_in(&self, id: VolumeId, table: &DeviceTable) -> Result<Vec<Device>, SysError>;
    fn list(&self, id: VolumeId) -> Result<Vec<Device>, SysError> {
        self.list_in(id, &*DeviceTable::read()?)
    }
    /// By anyone but Berth. `None` where only a detach can tell.
    fn is_open(&self, id: VolumeId, device: &Device) -> Result<Option<bool>, SysError>;
    /// Differs once anything has written to the volume, by any way. It may differ for no reason, too.
    fn write_mark(&self, id: VolumeId) -> Result<u64, SysError>;
    fn undo_files(&self, id: VolumeId) -> UndoFiles;
}

/// How a copy reaches a volume. A view has its data as of one moment, and outlives locks and crashes.
pub trait Views {
    fn open(&self, id: VolumeId, writable: bool) -> Result<Image, SysError>;
    /// For copying a volume that nothing writes to. What holds no data is skipped unread, as far as that is known.
    fn open_at_rest(&self, volume: &Volume) -> Result<Image, SysError> {
        self.open(volume.id, false)
    }
    /// Where a snapshot's block digests are kept. They go with it.
    fn digest_file(&self, id: VolumeId) -> PathBuf;
    /// Where two snapshots may differ. `None` unless the blocks that they share tell.
    fn differences(&self, base: &Volume, target: &Volume, progress: MapProgress) -> Result<Option<BlockMap>, SysError>;
    /// Does the part of the next `differences` that needs only its base. No `trim` or `defragment` may run meanwhile.
    fn prepare_differences(&self, _base: &Volume, _goes_on: &dyn Fn() -> bool) -> Result<(), SysError> {
        Ok(())
    }
    /// Whether a volume's writes get quicker once this snapshot of it lacks their blocks.
    fn gains_by_trimming(&self, _snapshot: &Volume) -> bool {
        false
    }
    /// Frees these ranges of such a snapshot.
    fn trim(&self, _snapshot: VolumeId, _: &RangeSet<u64>) -> Result<(), SysError> {
        Ok(())
    }
    /// Rewrites up to `most` MiB of the volume that rounds have fragmented, and returns how many. `base` is its last round's.
    fn defragment(
        &self,
        _base: &Volume,
        _most: usize,
        _: &Ledger,
        _goes_on: &dyn Fn() -> bool,
    ) -> Result<usize, SysError> {
        Ok(0)
    }
    /// How much a copy of it would hold. `in_use` is what its mounted filesystem does not have free.
    fn data_size(&self, volume: &Volume, in_use: Option<Bytes>) -> Result<Bytes, SysError>;

    /// False where a volume in use can only be copied in passes.
    fn cuts_views(&self) -> bool {
        true
    }
    /// Whether a cut freezes the volume's filesystem by itself.
    fn cut_freezes(&self, _: &Volume) -> bool {
        false
    }
    /// `None` where `copy` can neither share the blocks of `source`, nor have a view of it.
    fn prepare_cut<'a>(
        &'a self,
        source: &Volume,
        copy: &Volume,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError>;
    /// The same for a view that no copy is made from.
    fn prepare_view<'a>(
        &'a self,
        source: &Volume,
        view: Version,
        ledger: &'a Ledger,
    ) -> Result<Option<Box<dyn Cut + 'a>>, PoolError>;
    /// The least that a snapshot must book to share the blocks of `source`. `None` if none can.
    fn sharing_provisioning(&self, source: &Volume) -> Option<Provisioning>;
    fn views(&self) -> Vec<Version>;
    /// `None` if it is gone.
    fn open_view(&self, view: Version, source: &Volume) -> Result<Option<Image>, SysError>;
    fn drop_view(&self, view: Version) -> Result<(), SysError>;
    /// Those of its views that must go before a volume can end.
    fn dependent_views(&self, source: VolumeId) -> Vec<Version>;
    fn grows_under_views(&self) -> bool {
        true
    }
}

/// For what a volume overwrites while a view of it lasts.
fn least_overwrite_room(source: &Volume) -> Bytes {
    Bytes(source.size.0 / 5).plus(Bytes::mebi(64))
}

/// What a cut took.
#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    One,
    /// It counts only if nothing was written between them.
    Several,
    /// It is not made.
    TooMany,
}

/// A cut that is ready to be made. Dropping it unfinished leaves nothing.
pub trait Cut {
    /// Whether it makes the copy itself. Otherwise it makes the view `Version::of` the copy.
    fn shares(&self) -> bool {
        false
    }
    /// Whether much of it can be done while the writer runs.
    fn needs_passes(&self) -> bool {
        false
    }
    /// Does that, with no lock. Returns how long the cut will take, or `None` once `goes_on` is false.
    fn make_passes(&mut self, _has_writer: bool, _goes_on: &dyn Fn() -> bool) -> Result<Option<Duration>, PoolError> {
        Ok(Some(Duration::ZERO))
    }
    /// The part that needs the writer stopped. Unless that is frozen, it takes one step.
    fn cut(&self, frozen_until: Option<Instant>) -> Result<Steps, PoolError>;
    /// As `Records::create`, if it shares.
    fn create(self: Box<Self>, _: &mut Volume, _: &Hold, _: Option<Prepare>) -> Result<(), PoolError> {
        Err(PoolError::NotNow("a view is no volume".into()))
    }
    /// Otherwise, makes the view durable.
    fn keep_view(self: Box<Self>) -> Result<(), PoolError>;
}

pub fn open(spec: &PoolSpec, host: &Arc<Host>) -> Result<Box<dyn Pool>, OpenError> {
    match &spec.backend {
        Backend::Dir(path) => Ok(Box::new(dir::DirPool::open(path, spec, host)?)),
        Backend::Lvm(group) => Ok(Box::new(lvm::LvmPool::open(group, spec, host)?)),
    }
}
