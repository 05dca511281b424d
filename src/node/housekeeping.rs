//! Removes what nobody has come back for, trash whose time is up, and what a tombstone has condemned.

use std::{sync::Arc, time::Duration};

use super::{Node, NodeError, fault::LONGEST_SILENCE, trash::unix_seconds};
use crate::volume::{Volume, VolumeId};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

impl Node {
    pub async fn keep_house(self: Arc<Self>) {
        loop {
            for id in self.due() {
                // Judged again under the lock, since a caller may have come back meanwhile.
                let remove = move |node: &Arc<Self>| match node.stored(id) {
                    Ok((_, volume)) if node.is_due(&volume) => node.delete(id),
                    _ => Ok(()),
                };
                // A removal that hangs goes on by itself, and holds up no other pool's.
                let removed = tokio::time::timeout(LONGEST_SILENCE, self.exclusively(id, remove)).await;
                match removed.unwrap_or(Err(NodeError::Stalled)) {
                    Ok(()) => tracing::info!(%id, "its time was up"),
                    Err(error) => tracing::warn!(%id, %error, "its time is up, and it cannot be removed"),
                }
            }
            tokio::time::sleep((self.abandon_after / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    /// Touches no disk.
    fn due(&self) -> Vec<VolumeId> {
        let pools = self.pools.iter().filter_map(|slot| slot.last_opened());
        let records = pools.filter(|pool| pool.expect_no_fault().is_ok()).flat_map(|pool| pool.records(..));
        records.filter(|volume| self.is_due(volume)).map(|volume| volume.id).collect()
    }

    fn is_due(&self, volume: &Volume) -> bool {
        let is_expired = volume.trash.as_ref().is_some_and(|trash| trash.until_unix_seconds <= unix_seconds());
        let is_spare = volume.filling.is_some() || volume.temporary;
        is_expired
            || volume.tombstone.is_some()
            || (is_spare && self.activities.is_abandoned(volume.id, self.abandon_after))
    }
}
