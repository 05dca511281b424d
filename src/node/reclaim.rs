//! Carries out the sweeper's orders.

use super::{Node, NodeError, OpenPool};
use crate::volume::{Cause, Generation, Tombstone, Volume, VolumeId};

/// The sweeper's order. It names all that the sweeper judged by, and counts only if that still holds.
pub struct Reclaim {
    pub id: VolumeId,
    pub generation: Generation,
    pub kind: String,
    pub cluster: String,
    pub tombstone: Tombstone,
}

impl Node {
    /// False if it was gone already.
    pub fn reclaim(&self, order: &Reclaim) -> Result<bool, NodeError> {
        let (pool, mut volume) = match self.stored(order.id) {
            Err(NodeError::NotFound(_) | NodeError::Elsewhere | NodeError::Moved(_)) => return Ok(false),
            other => other?,
        };
        if volume.tombstone.is_none() {
            let doubts = [
                (
                    volume.cluster.as_ref() != Some(&order.cluster) || volume.trash.is_some(),
                    "it was not made for that cluster",
                ),
                (
                    volume.generation() != order.generation || volume.kind.to_string() != order.kind,
                    "it has another generation or kind",
                ),
                (volume.filling.is_some(), "it is in transfer"),
                (order.tombstone == Tombstone::Erase && !volume.untouched, "it has held data"),
            ];
            doubts.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, why)| Err(NodeError::Outdated(why)))?;
            self.let_go(&pool, order.id)?;
            volume = pool.save(Volume { tombstone: Some(order.tombstone), ..Volume::clone(&volume) })?;
            tracing::warn!(id = %order.id, name = %volume.name, tombstone = ?order.tombstone, "reclaiming an orphan, by order of the sweeper");
        }
        self.carry_out_tombstone(&pool, &volume).map(|()| true)
    }

    /// The tombstone is a part of the record, so it goes with it.
    pub(super) fn carry_out_tombstone(&self, pool: &OpenPool, volume: &Volume) -> Result<(), NodeError> {
        if volume.tombstone == Some(Tombstone::Erase) {
            return self.erase(pool, volume);
        }
        self.move_to_trash(
            pool,
            volume,
            Cause::Orphaned,
            self.keep_old_copies_for.max(volume.settings.keep_deleted_for()),
        )
    }
}
