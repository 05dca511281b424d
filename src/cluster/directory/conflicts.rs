//! Several nodes that each take their copy for the volume, as after a disk image was cloned.
//!
//! A report alone takes nothing from a node that answers. A pinned volume is its recorded node's, and any
//! other is that of the node which its PersistentVolume names.

use std::{cmp::Reverse, fmt};

use super::Directory;
use crate::{
    cluster::VolumeReport,
    volume::{IdType, Location, VolumeId},
};

#[derive(Clone, Debug, thiserror::Error)]
pub struct Conflict {
    pub id: VolumeId,
    pub nodes: Vec<Location>,
    /// `None` while it is unknown whose copy counts.
    pub owner: Option<Location>,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.nodes.iter().map(Location::as_str).collect();
        write!(f, "conflict: the nodes {} each have the {} {}, and ", nodes.join(" and "), self.id.id_type(), self.id)?;
        match &self.owner {
            Some(owner) => write!(f, "the copy on {owner} is the one in use"),
            None => f.write_str("none is used until all but one are removed; see `berth doctor`"),
        }
    }
}

/// Trash keeps the ownership that it had, and goes nowhere. Several nodes can have a standby.
fn stays(copy: &VolumeReport) -> bool {
    match copy.id.id_type() {
        IdType::Volume => copy.is_pinned(),
        other => other != IdType::Standby,
    }
}

fn is_at_home(copy: &VolumeReport) -> bool {
    copy.recorded_node == copy.holder
}

impl Directory {
    /// A pinned volume that turns up elsewhere while its node is down has had its disk moved.
    pub(super) fn drop_copies_of_moved_disks(&mut self, id: VolumeId) {
        let gone = self.copies(id).iter().filter(|copy| stays(copy) && !self.reaches(&copy.holder));
        let gone: Vec<_> = gone.map(|copy| copy.holder.clone()).collect();
        gone.iter().for_each(|node| self.drop_copy(id, node));
    }

    pub(in crate::cluster) fn note_owner(&mut self, id: VolumeId, node: &Location) {
        self.owners.insert(id, node.clone());
        self.rank_copies(id);
    }

    /// Whether this copy is known to be the volume, whatever other nodes say.
    fn is_rightful(&self, copy: &VolumeReport) -> bool {
        copy.is_claimed()
            && if stays(copy) { is_at_home(copy) } else { self.owners.get(&copy.id) == Some(&copy.holder) }
    }

    pub(super) fn rank_copies(&mut self, id: VolumeId) {
        let Some(mut copies) = self.volumes.get_mut(&id).filter(|copies| copies.len() > 1).map(std::mem::take) else {
            return;
        };
        copies.sort_by_key(|it| Reverse((self.is_rightful(it), !it.is_incoming(), it.generation, is_at_home(it))));
        self.volumes.insert(id, copies);
    }

    /// Not the unpinned copy of a node that is down: a failover leaves one behind.
    pub fn conflict(&self, id: VolumeId) -> Option<Conflict> {
        let copies = Some(self.copies(id)).filter(|copies| copies.len() > 1)?;
        let counts = |copy: &&VolumeReport| copy.is_claimed() && (stays(copy) || self.reaches(&copy.holder));
        let mut nodes: Vec<_> = copies.iter().filter(counts).map(|copy| copy.holder.clone()).collect();
        nodes.sort();
        let owner = copies.first().filter(|copy| self.is_rightful(copy)).map(|copy| copy.holder.clone());
        (nodes.len() > 1).then_some(Conflict { id, nodes, owner })
    }

    pub fn conflicts(&self) -> Vec<Conflict> {
        self.volumes.iter().filter(|(_, copies)| copies.len() > 1).filter_map(|(id, _)| self.conflict(*id)).collect()
    }
}
