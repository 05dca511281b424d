//! Carries out the sweeper's orders.

use crate::{
    node::{NameLock, NodeError, pools::LockedVolume},
    volume::{Cause, Generation, State, Tombstone, VolumeId},
};

/// The sweeper's order. It names all that the sweeper judged by, and counts only if that still holds.
pub struct Reclaim {
    pub id: VolumeId,
    pub generation: Generation,
    pub kind: String,
    pub cluster: String,
    pub tombstone: Tombstone,
}

impl NameLock {
    /// False if it was gone already.
    pub fn reclaim(&self, order: &Reclaim) -> Result<bool, NodeError> {
        let mut volume = match self.stored(order.id) {
            Err(NodeError::NotFound(_) | NodeError::Elsewhere | NodeError::Moved(_)) => return Ok(false),
            other => other?,
        };
        if !volume.state().is_condemned() {
            let doubts = [
                (
                    volume.cluster.as_ref() != Some(&order.cluster) || volume.state().trash().is_some(),
                    "it was not made for that cluster",
                ),
                (
                    volume.generation() != order.generation || volume.kind.to_string() != order.kind,
                    "it has another generation or kind",
                ),
                (volume.state().progress().is_some() || volume.state().is_trimmed(), "it is in transfer"),
                (
                    matches!(volume.state(), State::Failed(_)) && order.tombstone == Tombstone::Trash,
                    "it has failed, and has no data to keep",
                ),
                (order.tombstone == Tombstone::Erase && !volume.untouched, "it has held data"),
            ];
            doubts.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, why)| Err(NodeError::Outdated(why)))?;
            volume.let_go()?;
            volume.set_status(volume.status.condemned(order.tombstone))?;
            tracing::warn!(id = %order.id, name = %volume.name, tombstone = ?order.tombstone, "reclaiming an orphan, by order of the sweeper");
        }
        volume.carry_out_tombstone().map(|()| true)
    }
}

impl LockedVolume<'_> {
    /// The tombstone is a part of the record, so it goes with it.
    pub fn carry_out_tombstone(self) -> Result<(), NodeError> {
        let keep = self.node().keep_old_copies_for.max(self.settings.keep_deleted_for());
        if *self.state() == State::Condemned(Tombstone::Erase) {
            self.erase()
        } else {
            self.move_to_trash(Cause::Orphaned, keep)
        }
    }
}
