//! A node's volumes: create, modify, stage, publish, recover.
//!
//! Everything here blocks. Mutations run through [`Node::exclusively`].

mod activity;
mod capture;
mod catalogue;
mod checkup;
mod create;
mod custody;
mod deadline;
mod delete;
mod devices;
mod doctor;
mod entries;
mod error;
mod expand;
mod fault;
mod filesystem;
mod fill;
mod health;
mod housekeeping;
mod inspect;
mod inventory;
mod lend;
mod locks;
mod modify;
mod mount_point;
mod pause;
mod presence;
mod publish;
mod reclaim;
mod repair;
mod restore;
mod slot;
mod snapshot;
mod stage;
mod threads;
mod traffic;
mod trash;
mod uses;

use std::{path::PathBuf, sync::Arc, time::Duration};

use activity::Activities;
use catalogue::OpenPool;
pub use checkup::{Checkup, Reading};
pub use custody::Holding;
pub use doctor::{Check, Level, examine_machine};
use entries::Entry;
pub use error::NodeError;
pub use fill::Feed;
pub use health::PoolTrouble;
pub use inspect::{Detail, PoolReport, PoolState, Summary, Usage};
pub use inventory::{Seen, Update};
pub use lend::Loan;
pub use locks::{Guard, Locks};
pub use mount_point::{BadPath, MountPoint};
use parking_lot::Mutex;
use pause::Freezer;
pub use reclaim::Reclaim;
pub use repair::FilesystemReport;
pub use restore::Remote;
use slot::PoolSlot;
pub use stage::Capability;
use threads::Work;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
pub use traffic::Traffic;
use uses::UseBook;

use crate::{
    linux::{CgroupName, LoopStock, SysError, Throttle},
    pool::{Host, Memory, OpenError, PoolSpec},
    volume::{IdType, Location, NodeId, Phase, PoolName, Volume, VolumeId, VolumeName},
};

pub struct NodeConfig {
    pub id: NodeId,
    pub pools: Vec<PoolSpec>,
    /// Holds what must be known while a pool's disk is away.
    pub state_dir: PathBuf,
    pub workload_cgroup: Option<CgroupName>,
    pub longest_freeze: Duration,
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
    pools: Vec<Arc<PoolSlot>>,
    warnings: Vec<String>,
    locks: Locks,
    uses: UseBook,
    inspections: Locks,
    overdue: Mutex<Vec<checkup::Look>>,
    throttle: Arc<Throttle>,
    host: Arc<Host>,
    freezer: Freezer,
    activities: Activities,
    slow_refusals: snapshot::SlowRefusals,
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
        let host = Arc::new(Host { node, state_dir, memory, stock: LoopStock::start()?, debts: Default::default() });
        let (mut pools, pool_count) = (Vec::<Arc<PoolSlot>>::new(), config.pools.len());
        for spec in config.pools {
            if pools.iter().any(|slot| slot.spec.name == spec.name) {
                return Err(StartError::DuplicatePool(spec.name));
            }
            pools.push(PoolSlot::new(spec, host.clone(), pool_count).into());
        }
        for slot in &pools {
            match slot.open_at_start() {
                Ok(()) => {}
                Err(cause) if cause.is_misconfiguration() => {
                    return Err(StartError::Pool { pool: slot.spec.name.clone(), cause });
                }
                Err(error) => tracing::error!(pool = %slot.spec.name, %error, "the pool is unavailable"),
            }
        }
        let node = Self {
            id: config.id,
            location,
            pools,
            warnings: config.warnings,
            locks: Locks::default(),
            uses: UseBook::open(config.state_dir.join("mounts"))?,
            inspections: Locks::default(),
            overdue: Default::default(),
            throttle: Throttle::start(config.workload_cgroup)?,
            host,
            freezer,
            activities: Activities::default(),
            slow_refusals: Default::default(),
            abandon_after: config.abandon_after,
            keep_old_copies_for: config.keep_old_copies_for,
            stopping: CancellationToken::new(),
            revision: watch::Sender::new(0),
        };
        node.recover_devices()?;
        Ok(node)
    }

    /// Volumes stay attached and mounted.
    pub fn stop(&self) {
        self.pools.iter().for_each(|slot| slot.close());
        self.host.stock.close();
    }

    fn announce_change(&self) {
        self.revision.send_modify(|revision| *revision += 1);
    }

    /// A second lock, for work that runs under `exclusively`.
    fn await_turn(&self, id: VolumeId) -> Result<Guard, NodeError> {
        tokio::runtime::Handle::current().block_on(self.locks.acquire(id.name_digest())).ok_or(NodeError::Busy)
    }

    fn slot(&self, name: &PoolName) -> Result<&PoolSlot, NodeError> {
        let found = self.pools.iter().map(Arc::as_ref).find(|slot| slot.spec.name == *name);
        found.ok_or_else(|| NodeError::unknown_pool(name, self.pools.iter().map(|slot| slot.spec.name.as_str())))
    }

    fn slot_of(&self, id: VolumeId) -> Option<&PoolSlot> {
        self.pools.iter().map(Arc::as_ref).find(|slot| id.is_in(slot.spec.name.as_str()))
    }

    fn pool_of(&self, id: VolumeId) -> Result<Arc<OpenPool>, NodeError> {
        self.slot_of(id).ok_or(NodeError::Elsewhere)?.open()
    }

    /// `NotFound` only when the pool that would hold the volume has been read.
    fn find(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Entry), NodeError> {
        let pool = self.pool_of(id)?;
        if let Some(entry) = pool.entry(id) {
            return Ok((pool, entry));
        }
        pool.expect_no_fault()?;
        if let Some(title) = custody::forwarding(&pool, id)? {
            return Err(NodeError::Moved(title));
        }
        if id.id_type() == IdType::Trash {
            return Err(NodeError::NotFound(IdType::Trash));
        }
        if !pool.store.homes().iter().any(|home| home.digest() == id.node_digest()) {
            return Err(NodeError::Elsewhere);
        }
        let place = if id.has_tag(pool.store.tag()) { None } else { self.host.memory.place_of(id)? };
        Err(place.map_or(NodeError::NotFound(id.id_type()), |place| NodeError::InEarlierPool {
            pool: pool.spec.name.clone(),
            place,
        }))
    }

    /// A volume that is whole and is this node's, and whose record is readable.
    fn sound(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, volume) = self.whole(id)?;
        if *volume.phase() == Phase::Owned { Ok((pool, volume)) } else { Err(NodeError::ChangingHands) }
    }

    fn whole(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, volume) = self.stored(id)?;
        match volume.filling {
            _ if volume.tombstone.is_some() => Err(NodeError::NotFound(id.id_type())),
            Some(filling) => Err(NodeError::Copying(filling, self.activities.failure(id))),
            None => Ok((pool, volume)),
        }
    }

    fn stored(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, entry) = self.find(id)?;
        Ok((pool, entry.sound()?))
    }

    /// `NotFound` only when every pool has been read.
    pub fn resolve(&self, id_type: IdType, name: &VolumeName) -> Result<VolumeId, NodeError> {
        self.id_of(id_type, name).map(Ok).unwrap_or_else(|| {
            let unavailable: Vec<_> = self.pools.iter().filter_map(|slot| slot.open().err()).collect();
            self.id_of(id_type, name)
                .ok_or_else(|| unavailable.into_iter().next().unwrap_or(NodeError::NotFound(id_type)))
        })
    }

    /// False only if `pool`, where the name is expected, has been read or is not served here.
    pub async fn has_name(self: &Arc<Self>, name: VolumeName, pool: PoolName) -> Result<bool, NodeError> {
        let share = self.slot(&pool).ok().map(|slot| (slot, Work::Read));
        self.exclusively_in(share, name.digest(), move |node| {
            let opened = node.slot(&pool).ok().map(PoolSlot::open).transpose();
            if node.id_of(IdType::Volume, &name).is_some() { Ok(true) } else { opened.map(|_| false) }
        })
        .await
    }

    /// Should two volumes have one name, it means the newer.
    fn id_of(&self, id_type: IdType, name: &VolumeName) -> Option<VolumeId> {
        let pools = self.pools.iter().filter_map(|slot| slot.at_hand());
        pools.flat_map(|pool| pool.named(id_type, name)).max_by_key(|(_, created)| *created).map(|(id, _)| id)
    }
}

fn log_warnings(volume: &Volume) {
    volume.warnings().iter().for_each(|warning| tracing::warn!(id = %volume.id, name = %volume.name, "{warning}"));
}
