//! A node's pools, and what is in them.

mod deadline;
mod entries;
mod fault;
mod locked;
mod open;
mod slot;

use std::{ops::Deref, sync::Arc, time::Duration};

use entries::TendedCount;
pub use entries::{Entry, needs_tending};
pub use fault::LONGEST_SILENCE;
pub use locked::{LockedVolume, NameLock};
pub use open::OpenPool;
pub use slot::PoolSlot;

use super::{NodeError, StartError};
use crate::{
    pool::{Host, PoolSpec},
    volume::{IdType, PoolName, Volume, VolumeId, VolumeName},
};

pub struct Pools {
    slots: Vec<Arc<PoolSlot>>,
    pub host: Arc<Host>,
    tended: TendedCount,
}

impl Deref for Pools {
    type Target = [Arc<PoolSlot>];

    fn deref(&self) -> &Self::Target {
        &self.slots
    }
}

impl Pools {
    pub fn open(specs: Vec<PoolSpec>, host: Arc<Host>) -> Result<Self, StartError> {
        let (mut slots, pool_count, tended) = (Vec::<Arc<PoolSlot>>::new(), specs.len(), TendedCount::default());
        for spec in specs {
            if slots.iter().any(|slot| slot.spec.name == spec.name) {
                return Err(StartError::DuplicatePool(spec.name));
            }
            slots.push(PoolSlot::new(spec, host.clone(), tended.clone(), pool_count).into());
        }
        for slot in &slots {
            match slot.open_at_start() {
                Ok(()) => {}
                Err(cause) if cause.is_misconfiguration() => {
                    return Err(StartError::Pool { pool: slot.spec.name.clone(), cause });
                }
                Err(error) => tracing::error!(pool = %slot.spec.name, %error, "the pool is unavailable"),
            }
        }
        Ok(Self { slots, host, tended })
    }

    /// The pause between two rounds of background work. It begins once there is a record to tend.
    pub async fn rest(&self, pause: Duration) {
        let _ = self.tended.subscribe().wait_for(|count| *count > 0).await;
        tokio::time::sleep(pause).await;
    }

    /// Volumes stay attached and mounted.
    pub fn close(&self) {
        self.iter().for_each(|slot| slot.close());
        self.host.stock.close();
    }

    pub fn slot(&self, name: &PoolName) -> Result<&PoolSlot, NodeError> {
        let found = self.iter().map(Arc::as_ref).find(|slot| slot.spec.name == *name);
        found.ok_or_else(|| NodeError::unknown_pool(name, self.iter().map(|slot| slot.spec.name.as_str())))
    }

    pub fn slot_of(&self, id: VolumeId) -> Option<&PoolSlot> {
        self.iter().map(Arc::as_ref).find(|slot| id.is_in(slot.spec.name.as_str()))
    }

    pub fn pool_of(&self, id: VolumeId) -> Result<Arc<OpenPool>, NodeError> {
        self.slot_of(id).ok_or(NodeError::Elsewhere)?.open()
    }

    /// Touches no disk.
    pub fn last_opened(&self) -> impl Iterator<Item = Arc<OpenPool>> {
        self.iter().filter_map(|slot| slot.last_opened())
    }

    /// Touches no disk.
    pub fn last_opened_of(&self, id: VolumeId) -> Option<Arc<OpenPool>> {
        self.slot_of(id)?.last_opened()
    }

    /// Touches no disk.
    pub fn last_record(&self, id: VolumeId) -> Option<Arc<Volume>> {
        self.last_opened_of(id)?.records(id..=id).pop()
    }

    /// Has it reported again, for a change that is not in its record.
    pub fn note_change(&self, id: VolumeId) {
        self.last_opened_of(id).inspect(|pool| pool.note_change(id));
    }

    /// `NotFound` only when the pool that would hold the volume has been read.
    pub fn find(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Entry), NodeError> {
        let pool = self.pool_of(id)?;
        if let Some(entry) = pool.entry(id) {
            return Ok((pool, entry));
        }
        pool.expect_no_fault()?;
        if let Some(owner) = pool.forwarding(id)? {
            return Err(NodeError::Moved(owner));
        }
        if matches!(id.id_type(), IdType::Trash | IdType::Standby | IdType::Journal) {
            return Err(NodeError::NotFound(id.id_type()));
        }
        if !pool.disks().homes().iter().any(|home| home.digest() == id.node_digest()) {
            return Err(NodeError::Elsewhere);
        }
        let place = if id.has_tag(pool.disks().tag()) { None } else { self.host.memory.place_of(id)? };
        let earlier = |place| NodeError::InEarlierPool { pool: pool.spec.name.clone(), place };
        Err(place.map_or(NodeError::NotFound(id.id_type()), earlier))
    }

    pub fn stored(&self, id: VolumeId) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, entry) = self.find(id)?;
        Ok((pool, entry.sound()?))
    }

    /// `NotFound` only when every pool has been read.
    pub fn resolve(&self, id_type: IdType, name: &VolumeName) -> Result<VolumeId, NodeError> {
        self.id_of(id_type, name).map(Ok).unwrap_or_else(|| {
            let unavailable = self.first_unavailable();
            self.id_of(id_type, name).ok_or(unavailable.unwrap_or(NodeError::NotFound(id_type)))
        })
    }

    /// Tries to open each.
    pub fn first_unavailable(&self) -> Option<NodeError> {
        self.iter().filter_map(|slot| slot.open().err()).reduce(|first, _| first)
    }

    /// Should two volumes have one name, it means the newer.
    pub fn id_of(&self, id_type: IdType, name: &VolumeName) -> Option<VolumeId> {
        let pools = self.iter().filter_map(|slot| slot.at_hand());
        pools.flat_map(|pool| pool.named(id_type, name)).max_by_key(|(_, created)| *created).map(|(id, _)| id)
    }
}
