//! Grows the volumes that ask for it and have no claim. With a claim, the controller raises its request.

use std::{sync::Arc, time::Duration};

use crate::{
    node::{Node, NodeError, OpenPool, access::Attachments, observe::Fullness, pools::LockedVolume},
    volume::{Bytes, GrowthStop, IdType, SizeRange, Volume, VolumeId},
};

const PAUSE: Duration = Duration::from_secs(5);

impl OpenPool {
    /// `None` while it need not grow.
    pub fn next_size(&self, volume: &Volume, fullness: Fullness) -> Option<Result<Bytes, GrowthStop>> {
        let growth = Some(volume.settings.growth).filter(|growth| growth.is_on())?;
        let room = self.ledger.room(self.disks()).ok()?.available(volume.settings.provisioning);
        growth.next_size(volume.capacity(), fullness.percent?, room)
    }
}

impl Node {
    pub(super) async fn tend_growth(self: Arc<Self>) {
        loop {
            self.pools.rest(PAUSE).await;
            let all = self.pools.last_opened().flat_map(|it| it.tended_records());
            let asking =
                all.filter(|it| it.id.id_type() == IdType::Volume && it.settings.growth.is_on() && it.claim.is_none());
            for id in asking.map(|volume| volume.id) {
                let node = self.clone();
                // Each by itself, so that one that hangs holds up no other.
                tokio::spawn(async move {
                    if let Err(error) = node.grow_if_due(id).await {
                        tracing::warn!(%id, %error, "the volume cannot grow by itself");
                    }
                });
            }
        }
    }

    async fn grow_if_due(self: &Arc<Self>, id: VolumeId) -> Result<(), NodeError> {
        if self.inspect("the fullness", Some(id), move |node| node.due_size(id)).await?.is_none() {
            return Ok(());
        }
        self.exclusively(id, move |lock| lock.node.due_size(id)?.map_or(Ok(()), |size| lock.ready(id)?.grow_to(size)))
            .await
    }

    fn due_size(&self, id: VolumeId) -> Result<Option<Bytes>, NodeError> {
        if self.uses.of(id).is_empty() {
            return Ok(None);
        }
        let ((pool, volume), attachments) = (self.ready(id)?, Attachments::survey(self, id)?);
        let fullness = attachments.writable_mount().and_then(|mount| Fullness::of(&volume, mount));
        Ok(fullness.and_then(|fullness| pool.next_size(&volume, fullness)?.ok()))
    }
}

impl LockedVolume<'_> {
    fn grow_to(mut self, size: Bytes) -> Result<(), NodeError> {
        self.expand(SizeRange::new(size.signed(), 0)?)?;
        self.grow_mounted(&Attachments::survey(self.node(), self.id)?)
    }
}
