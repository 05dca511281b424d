//! What a node holds, for emptying it or giving it up.

use super::Directory;
use crate::{
    cluster::{PoolReport, RouteError, VolumeReport},
    volume::{Location, VolumeId},
};

impl Directory {
    /// In the order of their ids.
    pub fn held_by(&self, node: &Location) -> Vec<VolumeReport> {
        let ids = self.node(node).into_iter().flat_map(|state| state.reported.iter().chain(&state.unconfirmed));
        let mut held: Vec<_> =
            ids.filter_map(|id| self.copies(*id).iter().find(|copy| copy.holder == *node)).cloned().collect();
        held.sort_by_key(|copy| copy.id);
        held
    }

    /// What an evacuation has made so far, on other nodes, of what `node` has under this id.
    pub fn replacements(&self, id: VolumeId, node: &Location) -> Vec<VolumeReport> {
        let namesakes = self.volumes.range(VolumeId::range_of(id.id_type(), id.name_digest()));
        let all = namesakes.flat_map(|(_, copies)| copies);
        all.filter(|copy| copy.replaces.as_deref() == Some(&id) && copy.holder != *node).cloned().collect()
    }

    /// The other node that has a member of this snapshot's group.
    pub fn group_elsewhere(&self, member: &VolumeReport) -> Option<Location> {
        let group = member.group.as_ref()?.id;
        let is_its =
            |it: &&VolumeReport| it.holder != member.holder && it.group.as_ref().is_some_and(|its| its.id == group);
        self.snapshots().find(is_its).map(|other| other.holder.clone())
    }

    /// A node in reach whose pool of this id's name cannot be read.
    pub fn with_unread_pool_of(&self, id: VolumeId) -> Option<&Location> {
        let is_unread = |pool: &PoolReport| pool.problem.is_some() && id.is_in(pool.name.as_str());
        self.nodes().find(|(_, state)| state.link.is_some() && state.pools.iter().any(is_unread)).map(|(node, _)| node)
    }

    /// Until its original is retired, the name is not this copy's.
    pub fn awaits_its_turn(&self, copy: &VolumeReport) -> bool {
        copy.replaces.as_deref().is_some_and(|original| *original != copy.id && self.volume(*original).is_some())
    }

    pub(in crate::cluster) fn forget(&mut self, node: &Location) -> Result<Vec<VolumeReport>, RouteError> {
        if self.reaches(node) {
            return Err(RouteError::CannotForget("its agent answers; to empty it, run `berth evacuate`"));
        }
        let held = self.held_by(node);
        held.iter().for_each(|copy| self.drop_copy(copy.id, node));
        self.nodes.remove(node);
        self.by_digest.remove(&node.digest());
        self.former_names.retain(|_, successor| successor != node);
        Ok(held)
    }
}
