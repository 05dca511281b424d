//! The owner's side of a move's last round, which reads the volume itself.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join};

use crate::{
    linux::page_cache,
    node::{Node, NodeError, Offered, access::Attachments},
    volume::{AccessType, Generation, VolumeId},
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
        tokio::time::timeout(UNSTAGE_WAIT, self.await_unstage(id)).await.map_err(|_| NodeError::Busy)??;
        self.exclusively(id, move |lock| lock.ready(id)?.release(generation)).await
    }

    async fn await_unstage(self: &Arc<Self>, id: VolumeId) -> Result<(), NodeError> {
        let mut revisions = self.revisions();
        loop {
            let uses = self.inspect("its mounts", Some(id), move |node| Ok(node.uses.of(id))).await?;
            if uses.is_empty() {
                return Ok(());
            }
            // Not before its pods have stopped, whose writes would take turns with this at the filesystem's locks.
            // And once, or retries and a second controller would each hold up the unstage anew.
            let have_stopped = uses.iter().all(|it| it.target.is_none());
            if !self.jobs.set_last_round_prepared(id, have_stopped) && have_stopped {
                let (dropped, mapped) = join(self.drop_page_cache(id), self.map_base(id)).await;
                if let Err(error) = dropped.and(mapped) {
                    tracing::warn!(%error, "the last round is not prepared, so it takes longer");
                }
            }
            revisions.changed().await.map_err(|_| NodeError::Interrupted)?;
        }
    }

    /// That is most of an unstage's work. Under the lock, since the unmount would fail while a file is open.
    async fn drop_page_cache(self: &Arc<Self>, id: VolumeId) -> Result<(), NodeError> {
        self.exclusively(id, move |lock| {
            let (volume, attachments) = (lock.ready(id)?, Attachments::survey(&lock.node, id)?);
            let is_idle_filesystem = volume.kind != AccessType::Block && attachments.targets().next().is_none();
            if let Some((mount, _)) = attachments.any_mount().filter(|_| is_idle_filesystem) {
                let files = page_cache::drop_large_files(&mount.path)?;
                tracing::info!(%id, files, "dropped the page cache before the last round");
            }
            Ok(())
        })
        .await
    }

    /// It ends with the unstage, and is left out while another round or controller is at work.
    async fn map_base(self: &Arc<Self>, id: VolumeId) -> Result<(), NodeError> {
        let Some(Some(turn)) = self.rounds.acquire(id.name_digest()).now_or_never() else { return Ok(()) };
        let prepare = move |node: &Arc<Self>| {
            let (_turn, newest) = (turn, node.round_snapshots(id).into_iter().max_by_key(|it| it.created_unix_nanos));
            let Some((pool, base)) = newest.and_then(|it| node.comparable(it.id).ok()) else { return Ok(()) };
            Ok(pool.views().prepare_differences(&base, &|| !node.uses.of(id).is_empty())?)
        };
        self.inspect("its extents", Some(id), prepare).await
    }
}
