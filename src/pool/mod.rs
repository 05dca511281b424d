//! The pool trait, the `dir` and `lvm` pools behind it, and the records.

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
};

pub use config::{Config, read_config};
pub use dir::Debts;
pub use disk_rule::{Verdict, survey_disks};
pub use ledger::{Hold, Ledger, NoRoom, Room};
pub use marker::OpenError;
pub use memory::Memory;
pub use record::{Damage, decode as decode_record, encode as encode_record};
pub use spec::{Backend, PoolSpec};

use crate::{
    linux::{
        Device, LoopStock, SysError,
        filesystem::{FormatError, UndoFiles},
        image::Image,
    },
    volume::{Bytes, Location, Owner, PoolTag, SectorSize, Volume, VolumeId},
};

/// What the pools of one node share.
pub struct Host {
    pub node: Location,
    pub state_dir: PathBuf,
    pub memory: Memory,
    pub stock: LoopStock,
    pub debts: Debts,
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
    /// No consistent copy of the source can be had.
    #[error("{0}")]
    Restless(String),
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The change may or may not have reached the disk.
    #[error(transparent)]
    System(#[from] SysError),
}

/// Fills a new volume's zeroed space, given its path, and notes in its record what it has learnt.
pub type Prepare<'a> = &'a dyn Fn(&Path, &mut Volume) -> Result<(), PoolError>;

/// Something that lasts until it is dropped.
pub type Lasting<'a> = Box<dyn Lasts + 'a>;
pub trait Lasts {}
impl<T> Lasts for T {}

/// Stops the writes to a volume's filesystem, if it is mounted.
pub type Pause<'a> = &'a dyn Fn() -> Result<Lasting<'a>, SysError>;

/// A volume's data as it was at one moment.
pub struct Still<'a> {
    pub image: Image,
    /// Nothing in it was written later.
    pub cut_unix_nanos: u64,
    /// Dropped after the image is closed.
    _support: Lasting<'a>,
}

/// Where volumes and their records lie. Callers hold the volume's lock, and keep the accounts.
pub trait Pool: Send + Sync {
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

    fn ids(&self) -> Result<Vec<VolumeId>, SysError>;
    fn load(&self, id: VolumeId) -> Result<Volume, Damage>;
    /// `id` is the volume's own, but for the last write before a rename.
    fn save(&self, id: VolumeId, volume: &Volume) -> Result<(), SysError>;
    /// In one step. The volume has no device.
    fn rename(&self, from: VolumeId, to: VolumeId) -> Result<(), SysError>;
    /// Where a volume that was made here has gone.
    fn forwarding(&self, id: VolumeId) -> Result<Option<Owner>, Damage>;
    fn set_forwarding(&self, id: VolumeId, to: Option<&Owner>) -> Result<(), SysError>;
    fn footprint(&self, id: VolumeId) -> Result<Footprint, SysError>;
    fn undo_files(&self, id: VolumeId) -> UndoFiles;

    /// Allocates zeroed space, has `prepare` fill it, and then makes the volume exist in one step.
    fn create(&self, volume: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError>;
    /// As `create`, at once and out of the blocks of `source`. False, with nothing done, where that cannot be.
    fn share(
        &self,
        source: &Volume,
        copy: &mut Volume,
        hold: &Hold,
        pause: Pause,
        prepare: Option<Prepare>,
    ) -> Result<bool, PoolError>;
    /// `None` where the pool cannot hold a volume's data still while it is written to, within `spare` bytes.
    fn still(&self, source: &Volume, spare: Bytes, pause: Pause) -> Result<Option<Still<'_>>, SysError>;
    fn open(&self, id: VolumeId, writable: bool) -> Result<Image, SysError>;
    /// For copying a volume that nothing writes to. What holds no data is skipped unread, as far as that is known.
    fn open_at_rest(&self, volume: &Volume) -> Result<Image, SysError> {
        self.open(volume.id, false)
    }
    /// Brings the data up to the volume's size and, if it is thick, reserves all of it.
    fn provide(&self, volume: &Volume) -> Result<(), PoolError>;
    /// Makes the volume cease to exist in one step, then frees its space.
    fn remove(&self, id: VolumeId) -> Result<(), SysError>;

    fn attach(&self, volume: &Volume, read_only: bool) -> Result<Device, SysError>;
    /// Makes an attached device follow the volume's size and provisioning.
    fn adjust(&self, device: &Device, volume: &Volume) -> Result<(), SysError>;
    /// False when someone still holds the device open.
    fn detach(&self, id: VolumeId, device: &Device) -> Result<bool, SysError>;
    /// Differs once anything has written to the volume, by any way. It may differ for no reason, too.
    fn write_mark(&self, id: VolumeId) -> Result<u64, SysError>;

    /// All devices on the volume, whoever attached them, in an order in which they can be detached.
    fn devices(&self, id: VolumeId) -> Result<Vec<Device>, SysError>;
}

pub fn open(spec: &PoolSpec, host: &Arc<Host>) -> Result<Box<dyn Pool>, OpenError> {
    match &spec.backend {
        Backend::Dir(path) => Ok(Box::new(dir::DirPool::open(path, spec, host)?)),
        Backend::Lvm(group) => Ok(Box::new(lvm::LvmPool::open(group, spec, host)?)),
    }
}
