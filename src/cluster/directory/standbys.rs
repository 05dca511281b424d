//! The standbys of volumes, which lie beside their copies and never count as one.

use super::Directory;
use crate::{
    cluster::VolumeReport,
    volume::{IdType, Location, PoolName, VolumeId},
};

impl Directory {
    pub fn standbys(&self, volume: VolumeId) -> &[VolumeReport] {
        if volume.id_type() == IdType::Volume { self.copies(volume.as_type(IdType::Standby)) } else { &[] }
    }

    /// Not one that a failover has left behind.
    pub fn newest_standby(&self, volume: &VolumeReport) -> Option<&VolumeReport> {
        let its = self.standbys(volume.id).iter().filter(|it| it.created_unix_nanos == volume.created_unix_nanos);
        its.max_by_key(|standby| standby.point_unix_nanos)
    }

    /// Each volume that asks for a standby, with what is wrong with that.
    pub fn standby_troubles(&self) -> impl Iterator<Item = (&VolumeReport, Option<&String>)> {
        self.standby_troubles.iter().filter_map(|(id, trouble)| Some((self.volume(*id)?, trouble.as_ref())))
    }

    /// False for an agent from before standbys.
    pub fn makes_rounds(&self, node: &Location) -> bool {
        self.node(node).is_some_and(|state| state.makes_rounds)
    }

    /// Whether the node is in reach, and that pool of it can be used.
    pub fn serves(&self, node: &Location, pool: &PoolName) -> bool {
        let pool = self.node(node).filter(|state| state.link.is_some()).and_then(|state| state.pool(pool));
        pool.is_some_and(|pool| pool.problem.is_none())
    }

    /// Whether the node has a whole copy of the volume that is not the owner's, and so can have no standby yet.
    pub fn has_old_copy(&self, owned: &VolumeReport, node: &Location) -> bool {
        *node != owned.holder && self.copies(owned.id).iter().any(|copy| copy.holder == *node && copy.is_whole())
    }

    /// Whether its node vouches for it right now.
    pub fn is_sound(&self, copy: &VolumeReport) -> bool {
        let state = self.node(&copy.holder).filter(|state| state.link.is_some());
        state.is_some_and(|state| state.reported.contains(&copy.id)) && !copy.problems.endanger_data()
    }
}
