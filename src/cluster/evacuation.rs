//! Takes a pinned volume or a snapshot to another node, and gives up a node that is gone.
//!
//! The controller remembers nothing: each repeated call finds out from the two nodes what is left to do.

use super::{Cluster, Link, RouteError, VolumeReport};
use crate::volume::{IdType, Location, VolumeId};

impl Cluster {
    /// Returns the copy on `to`. With `retire` that has taken the original's place, and is as the original last was.
    pub async fn evacuate(
        &self,
        id: VolumeId,
        from: &Location,
        to: &Location,
        retire: bool,
    ) -> Result<VolumeReport, RouteError> {
        if from == to {
            return Err(RouteError::CannotEvacuate("it is to go to the node that it is on".into()));
        }
        let (source, target, copies, is_retired) = {
            let directory = self.directory();
            let is_retired = directory.copies(id).iter().all(|copy| copy.holder != *from);
            (directory.link(from)?, directory.link(to)?, directory.replacements(id, from), is_retired)
        };
        if is_retired {
            let copy = copies.into_iter().find(|copy| copy.holder == *to && copy.is_whole());
            let copy = copy.ok_or(RouteError::NotFound(id.id_type()))?;
            let is_read = self.directory().serves(from, &copy.pool);
            return if is_read { Ok(copy) } else { Err(RouteError::Unheard(format!("the pool on {from}"))) };
        }
        let (handover, version) = source.offer_pinned(id, &target).await?;
        // The original is still there, so no copy of an earlier try has ever taken its place.
        for stray in copies.iter().filter(|copy| copy.holder != *to) {
            let link = self.directory().link(&stray.holder);
            if let Err(error) = async { link?.delete(stray.id).await }.await {
                tracing::warn!(id = %stray.id, node = %stray.holder, %error, "the copy of an earlier try stays");
            }
        }
        let copy = target.import_pinned(handover).await?;
        if retire {
            source.retire_pinned(id, version, to).await?;
        }
        Ok(copy)
    }

    /// As `evacuate`, once `from` is confirmed lost. The copy is then all there is.
    pub fn evacuate_lost(&self, id: VolumeId, from: &Location, to: &Location) -> Result<VolumeReport, RouteError> {
        self.directory().link(to)?;
        let copy = self.directory().replacements(id, from).into_iter().find(|it| it.holder == *to && it.is_whole());
        let copy =
            copy.ok_or_else(|| RouteError::CannotEvacuate(format!("{from} is lost, and {to} has no whole copy")))?;
        tracing::warn!(%id, copy = %copy.id, node = %from, "the copy takes its place, since the node is lost");
        self.write_off(id, from);
        Ok(copy)
    }

    /// Before a volume is deleted: the copies of an evacuation that was given up would take its name.
    pub async fn drop_replacements(&self, id: VolumeId, home: &Link) {
        let copies = self.directory().replacements(id, &home.node);
        for copy in copies.iter().filter(|copy| self.directory().awaits_its_turn(copy)) {
            let dropped = async {
                let link = self.directory().link(&copy.holder)?;
                if !copy.is_whole() {
                    return link.delete(copy.id).await;
                }
                let (_, version) = link.offer_pinned(copy.id, home).await?;
                link.retire_pinned(copy.id, version, &home.node).await
            };
            if let Err(error) = dropped.await {
                tracing::warn!(id = %copy.id, node = %copy.holder, %error, "the copy of an evacuation stays");
            }
        }
    }

    /// Returns its volumes and snapshots. Should the node return, it reports them again.
    pub fn forget(&self, node: &Location) -> Result<Vec<VolumeReport>, RouteError> {
        let mut held = self.directory.write().forget(node)?;
        tracing::warn!(%node, "forgot the node, as ordered");
        held.retain(|it| matches!(it.id.id_type(), IdType::Volume | IdType::Snapshot) && !it.is_temporary);
        Ok(held)
    }
}
