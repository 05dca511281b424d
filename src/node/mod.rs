//! A node's volumes. docs/architecture.md shows their states and locks.
//!
//! Nearly everything here blocks. A record changes only through a [`pools::LockedVolume`].

mod access;
mod copy;
mod error;
mod lifecycle;
mod locks;
mod observe;
mod pools;
mod threads;

use std::{path::PathBuf, sync::Arc, time::Duration};

use access::UseBook;
pub use access::{BadPath, Capability, MountPoint};
pub use copy::{
    BackupActivity, BackupRequest, Bandwidth, Changes, Differences, GroupSnapshot, Held, Job, Offer, Offered, Piece,
    Remote, RemoteView, Round, Since, Sink, Start, StepDigests, Target, View, each_step,
};
use copy::{Backups, Freezer, Jobs};
pub use error::NodeError;
pub use lifecycle::{FilesystemReport, Holding, Reclaim};
pub use locks::{Guard, Locks};
pub use observe::{
    Check, Checkup, Detail, Level, PoolReport, PoolState, PoolTrouble, Reading, Seen, Summary, Traffic, Update, Usage,
    examine_machine, examine_stores,
};
pub use pools::NameLock;
use pools::{OpenPool, Pools};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    linux::{CgroupName, LoopStock, SysError, Throttle},
    pool::{Host, Memory, OpenError, PoolSpec},
    store::Stores,
    volume::{Location, NodeId, PoolName, State, Volume, VolumeId},
};

const MOST_LISTINGS: usize = 4;

pub struct NodeConfig {
    pub id: NodeId,
    pub pools: Vec<PoolSpec>,
    pub stores: Stores,
    /// Holds what must be known while a pool's disk is away.
    pub state_dir: PathBuf,
    pub workload_cgroups: Vec<CgroupName>,
    pub longest_freeze: Duration,
    pub linear_mapping: bool,
    /// How long a half-made copy, or the snapshot behind one, waits for its caller.
    pub abandon_after: Duration,
    /// How long the old copy of a volume that has moved, or an orphan, stays in the trash.
    pub keep_old_copies_for: Duration,
    /// About flags and keys that are taken as written, and were probably not meant so.
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the pool \"{0}\" is given twice")]
    DuplicatePool(PoolName),
    #[error("pool \"{pool}\": {cause}")]
    Pool { pool: PoolName, cause: OpenError },
    #[error(transparent)]
    System(#[from] SysError),
}

pub struct Node {
    pub id: NodeId,
    pub location: Location,
    pub pools: Pools,
    warnings: Vec<String>,
    locks: Locks,
    uses: UseBook,
    inspections: Locks,
    overdue: observe::Overdue,
    throttle: Arc<Throttle>,
    pub freezer: Freezer,
    /// In bytes.
    pub defragmented: Counter,
    jobs: Jobs,
    pub backups: Backups,
    /// Held to cut or erase the snapshots of a volume's rounds.
    rounds: Locks,
    /// Each listing of changed ranges takes a thread and a map.
    listings: Arc<Semaphore>,
    abandon_after: Duration,
    keep_old_copies_for: Duration,
    /// Ends the copies, which go on after the next start.
    pub stopping: CancellationToken,
    /// Goes up after each call that may have changed a volume.
    revision: watch::Sender<u64>,
}

impl Node {
    pub fn start(config: NodeConfig) -> Result<Self, StartError> {
        // First, since a workload may be waiting for it.
        let freezer = Freezer::start(config.state_dir.join("frozen"), config.longest_freeze)?;
        let location = Location::of(config.id.as_str());
        let memory = Memory(config.state_dir.join("known-pools"));
        let (node, state_dir) = (location.clone(), config.state_dir.clone());
        let (stock, linear_mapping) = (LoopStock::start()?, config.linear_mapping);
        let host = Arc::new(Host { node, state_dir, memory, stock, debts: Default::default(), linear_mapping });
        let node = Self {
            id: config.id,
            location,
            pools: Pools::open(config.pools, host)?,
            warnings: config.warnings,
            locks: Locks::default(),
            uses: UseBook::open(config.state_dir.join("mounts"))?,
            inspections: Locks::default(),
            overdue: Default::default(),
            throttle: Throttle::start(config.workload_cgroups)?,
            freezer,
            defragmented: Counter::default(),
            jobs: Jobs::default(),
            backups: Backups::new(config.stores),
            rounds: Locks::default(),
            listings: Semaphore::new(MOST_LISTINGS).into(),
            abandon_after: config.abandon_after,
            keep_old_copies_for: config.keep_old_copies_for,
            stopping: CancellationToken::new(),
            revision: watch::Sender::new(0),
        };
        access::recover_devices(&node)?;
        Ok(node)
    }

    fn announce_change(&self) {
        self.revision.send_modify(|revision| *revision += 1);
    }

    /// A volume that is whole and is this node's, and whose record is readable.
    fn ready(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, volume) = self.pools.stored(id)?;
        self.expect_ready(&volume).map(|()| (pool, volume))
    }

    /// For a snapshot that another is compared with.
    fn comparable(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, volume) = self.pools.stored(id)?;
        if volume.state().is_comparable() { Ok(()) } else { self.expect_ready(&volume) }.map(|()| (pool, volume))
    }

    fn expect_ready(&self, volume: &Volume) -> Result<(), NodeError> {
        match volume.state() {
            State::Ready | State::Offered(_) => Ok(()),
            State::Copying(progress) | State::Arriving(progress) => {
                Err(NodeError::Copying(*progress, self.jobs.why_stopped(volume.id)))
            }
            State::Failed(why) => Err(NodeError::SnapshotFailed(why.clone())),
            State::Trimmed(_) => Err(NodeError::CannotCopy(
                "the snapshot holds only what the next round of a standby needs; take one of the volume instead".into(),
            )),
            State::Sealed { .. } | State::Arrived(_) => Err(NodeError::ChangingHands),
            State::Condemned(_) | State::Trashed(..) | State::Standby(..) => {
                Err(NodeError::NotFound(volume.id.id_type()))
            }
        }
    }
}

fn log_warnings(volume: &Volume) {
    volume.warnings().iter().for_each(|warning| tracing::warn!(id = %volume.id, name = %volume.name, "{warning}"));
}
