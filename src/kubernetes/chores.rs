//! Work in the background, of which each volume has one piece at a time.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::OwnershipError;
use crate::volume::VolumeId;

#[derive(Default)]
pub struct Chores(Arc<Mutex<HashSet<VolumeId>>>);

impl Chores {
    /// Does nothing while the volume's last chore runs, and for `pause` after it.
    pub fn start(
        &self,
        id: VolumeId,
        pause: Duration,
        chore: impl Future<Output = Result<(), OwnershipError>> + Send + 'static,
    ) {
        if self.0.lock().insert(id) {
            let all = self.0.clone();
            tokio::spawn(async move {
                chore.await.unwrap_or_else(|error| tracing::warn!(volume = %id, %error, "upkeep is put off"));
                tokio::time::sleep(pause).await;
                all.lock().remove(&id);
            });
        }
    }
}
