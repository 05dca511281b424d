//! The owner's side of a move's last round, which reads the volume itself.

use std::{sync::Arc, time::Duration};

use crate::{
    node::{Node, NodeError, Offered},
    volume::{Generation, VolumeId},
};

const UNSTAGE_WAIT: Duration = Duration::from_secs(5);

impl Node {
    /// As `cut_round`, with the volume itself once it is unstaged. A move that follows then finds its data there.
    pub async fn offer_last_round(
        self: &Arc<Self>,
        id: VolumeId,
        generation: Generation,
    ) -> Result<Offered, NodeError> {
        self.inspect("a round", Some(id), move |node| node.ready(id).map(|_| node.jobs.note_last_round(id))).await?;
        let (mut revisions, is_staged) = (self.revisions(), move |node: &Arc<Self>| Ok(!node.uses.of(id).is_empty()));
        let unstage = async {
            while self.inspect("its mounts", Some(id), is_staged).await? && revisions.changed().await.is_ok() {}
            Ok::<_, NodeError>(())
        };
        tokio::time::timeout(UNSTAGE_WAIT, unstage).await.map_err(|_| NodeError::Busy)??;
        self.exclusively(id, move |lock| lock.ready(id)?.release(generation)).await
    }
}
