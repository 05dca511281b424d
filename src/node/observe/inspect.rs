//! The calls that only look: at volumes, their health and their pools.

use std::{path::PathBuf, sync::Arc};

use nix::sys::statvfs::statvfs;

use crate::{
    linux::{Device, Mount},
    node::{
        BackupActivity, MountPoint, Node, NodeError, OpenPool,
        access::{Attachments, Use},
        pools::{Entry, PoolSlot},
    },
    pool::{self, OpenError, PoolSpec, Room, Verdict},
    volume::{
        AccessType, Bytes, IdType, Location, PoolName, Problem, Provisioning, SectorSize, Selection, Volume, VolumeId,
    },
};

pub struct Summary {
    pub id: VolumeId,
    pub node: Location,
    pub pool: PoolName,
    pub size: Bytes,
    /// `None` when the record is damaged.
    pub record: Option<Arc<Volume>>,
    pub problem: Option<Problem>,
    pub backups: Option<BackupActivity>,
}

pub struct Detail {
    pub summary: Summary,
    pub allocated: Bytes,
    pub devices: Vec<Device>,
    pub mounts: Vec<MountReport>,
}

pub struct MountReport {
    pub path: PathBuf,
    /// `None` for a staging mount.
    pub staged_at: Option<PathBuf>,
    pub read_only: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

/// Of a mounted filesystem.
#[derive(Clone, Copy)]
pub struct Fullness {
    pub used: Bytes,
    /// Of bytes or of inodes, whichever is more. `None` while the filesystem has yet to grow.
    pub percent: Option<u8>,
}

impl Fullness {
    pub fn of(volume: &Volume, mount: &Mount) -> Option<Self> {
        let (bytes, inodes) = (volume.kind != AccessType::Block).then(|| usage_of(mount))??;
        let share = |it: Usage| u128::from(it.used) * 100 / (u128::from(it.used) + u128::from(it.available)).max(1);
        let percent = share(bytes).max(share(inodes)).try_into().ok().filter(|_| volume.pending_growth().is_none());
        Some(Self { used: Bytes(bytes.used), percent })
    }
}

pub struct Stats {
    pub bytes: Usage,
    pub inodes: Option<Usage>,
    pub problem: Option<Problem>,
}

pub struct PoolReport {
    pub spec: PoolSpec,
    /// Or why the pool is unavailable.
    pub state: Result<PoolState, String>,
}

pub struct PoolState {
    pub room: Room,
    pub volumes: usize,
    pub snapshots: usize,
    pub trash: Bytes,
    pub sector_sizes: Vec<SectorSize>,
}

impl Node {
    pub fn volume(&self, id: VolumeId) -> Result<Arc<Volume>, NodeError> {
        self.ready(id).map(|(_, volume)| volume)
    }

    pub fn summary(&self, id: VolumeId) -> Result<Summary, NodeError> {
        let (pool, entry) = self.pools.find(id)?;
        Ok(self.summarise(&pool, id, entry))
    }

    /// Of the available pools. One that goes meanwhile has no summary, and keeps its place in the count.
    pub fn list(&self, wanted: &Selection) -> Vec<(VolumeId, Option<Summary>)> {
        let pools: Vec<_> = self.pools.iter().filter_map(|slot| slot.open().ok()).collect();
        let mut ids: Vec<_> =
            pools.iter().flat_map(|pool| pool.ids(wanted).into_iter().map(move |id| (id, pool))).collect();
        ids.sort_by_key(|(id, _)| *id);
        ids.truncate(wanted.most);
        ids.into_iter().map(|(id, pool)| (id, pool.entry(id).map(|entry| self.summarise(pool, id, entry)))).collect()
    }

    pub fn summarise(&self, pool: &OpenPool, id: VolumeId, entry: Entry) -> Summary {
        let (node, size, record, problem) = match entry.sound() {
            Ok(volume) => {
                (volume.node.clone(), volume.capacity(), Some(volume.clone()), self.problem_at_rest(pool, &volume))
            }
            Err(error) => {
                let home = pool.disks().homes().iter().find(|home| home.digest() == id.node_digest());
                let size = pool.footprint(id).length;
                (home.unwrap_or(&self.location).clone(), size, None, Some(error.into()))
            }
        };
        Summary { id, node, pool: pool.spec.name.clone(), size, record, problem, backups: self.backup_activity(id) }
    }

    pub fn detail(&self, id: VolumeId) -> Result<Detail, NodeError> {
        let (pool, entry) = self.pools.find(id)?;
        if matches!(&entry, Entry::Sound(volume) if volume.state().is_condemned()) {
            return Err(NodeError::NotFound(id.id_type()));
        }
        let attachments = Attachments::survey(self, id)?;
        let mut summary = self.summarise(&pool, id, entry);
        self.add_problems_in_use(&mut summary, &attachments);
        let describe = |note: &Use| {
            let staged_at = note.target.as_ref().map(|target| target.staging.clone());
            Some(MountReport { path: note.path.clone(), staged_at, read_only: attachments.at(&note.path)?.0.read_only })
        };
        let mounts = attachments.uses().filter_map(describe).collect();
        let allocated = pool.footprint(id).allocated;
        Ok(Detail { summary, allocated, mounts, devices: attachments.devices.clone() })
    }

    /// A mounted volume whose record or pool has failed still has figures, and says what is wrong.
    pub fn stats(&self, id: VolumeId, path: &MountPoint) -> Result<Stats, NodeError> {
        let attachments = Attachments::survey(self, id)?;
        let (summary, (mount, device)) = match (self.summary(id), attachments.locate(path)) {
            (summary, Ok(found)) => (summary, found),
            (Err(error), _) | (_, Err(error)) => return Err(error),
        };
        let record = summary.as_ref().ok().and_then(|summary| summary.record.clone());
        let problem = summary.map_or_else(|error| Some(error.into()), |summary| summary.problem);
        let problem = problem.or_else(|| self.problem_in_use(record.as_deref(), mount, device));

        let is_block = record.map_or(!mount.path.is_dir(), |volume| volume.kind == AccessType::Block);
        Ok(match usage_of(mount).filter(|_| !is_block) {
            Some((bytes, inodes)) => Stats { bytes, inodes: Some(inodes), problem },
            None => Stats { bytes: Usage { total: device.size()?.0, ..Usage::default() }, inodes: None, problem },
        })
    }

    /// The largest volume that `create` would accept now. A pool that is not here has no room.
    pub fn available(&self, pool: &PoolName, provisioning: Provisioning) -> Bytes {
        let room = self.pools.slot(pool).ok().and_then(|slot| report(slot).state.ok());
        room.map_or(Bytes(0), |state| state.room.available(provisioning))
    }

    pub fn disks(&self) -> Result<Vec<Verdict>, NodeError> {
        Ok(pool::survey_disks(self.pools.iter().map(|slot| &slot.spec))?)
    }

    pub fn forget_pool(&self, name: &PoolName) -> Result<PoolReport, NodeError> {
        let slot = self.pools.slot(name)?;
        slot.forget().map(|()| report(slot))
    }
}

/// In bytes, and in inodes.
fn usage_of(mount: &Mount) -> Option<(Usage, Usage)> {
    let stats = statvfs(&mount.path).ok()?;
    let usage = |total: u64, free: u64, available: u64, unit: u64| Usage {
        total: total.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
        available: available.saturating_mul(unit),
    };
    Some((
        usage(stats.blocks(), stats.blocks_free(), stats.blocks_available(), stats.fragment_size()),
        usage(stats.files(), stats.files_free(), stats.files_available(), 1),
    ))
}

fn report(slot: &PoolSlot) -> PoolReport {
    PoolReport::new(slot, slot.open().as_deref())
}

impl PoolReport {
    /// Stands in for the report of a pool that takes too long.
    pub fn silent(slot: &PoolSlot) -> Self {
        Self { spec: slot.spec.clone(), state: Err(OpenError::Silent.to_string()) }
    }

    pub fn new(slot: &PoolSlot, pool: Result<&OpenPool, &NodeError>) -> Self {
        let measure = |pool: &OpenPool| {
            pool.expect_no_fault()?;
            Ok::<_, NodeError>(PoolState {
                room: pool.ledger.room(pool.disks())?,
                sector_sizes: pool.disks().sector_sizes(),
                volumes: pool.count(IdType::Volume),
                snapshots: pool.count(IdType::Snapshot),
                trash: pool
                    .records(VolumeId::starting_at(IdType::Trash, None))
                    .iter()
                    .map(|it| it.size)
                    .fold(Bytes(0), Bytes::plus),
            })
        };
        Self {
            spec: slot.spec.clone(),
            state: pool.map_err(ToString::to_string).and_then(|pool| measure(pool).map_err(|error| error.to_string())),
        }
    }
}
