//! Takes a snapshot, or finds the one that an earlier call took.

use std::sync::Arc;

use super::{
    cut::{self, Plan},
    source::Source,
};
use crate::{
    node::{NameLock, Node, NodeError, threads::Work},
    volume::{IdType, SnapshotParameters, State, Volume, VolumeId, VolumeName},
};

impl Node {
    /// Returns once it is cut, whole or not. `source` is `None` for an id that Berth never issued.
    pub async fn create_snapshot(
        self: &Arc<Self>,
        name: VolumeName,
        source: Option<VolumeId>,
        parameters: SnapshotParameters,
        edit: impl FnOnce(&mut Volume) + Send + 'static,
    ) -> Result<Arc<Volume>, NodeError> {
        self.cut_snapshot(name, source, parameters, edit).await.map_err(made_final)
    }

    /// The same, and it tells a lack of room from other refusals.
    pub(super) async fn cut_snapshot(
        self: &Arc<Self>,
        name: VolumeName,
        source: Option<VolumeId>,
        parameters: SnapshotParameters,
        edit: impl FnOnce(&mut Volume) + Send + 'static,
    ) -> Result<Arc<Volume>, NodeError> {
        let share = source.and_then(|id| self.pools.slot_of(id)).map(|slot| (slot, Work::Change));
        let digest = name.digest_as(IdType::Snapshot);
        let snapshot = self
            .exclusively_in(share, digest, move |lock| lock.find_or_take_snapshot(&name, source, &parameters, edit))
            .await?;
        if !snapshot.state().is_uncut() {
            return Ok(snapshot);
        }
        self.await_job(snapshot.id).await;
        self.exclusively(snapshot.id, move |lock| lock.expect_cut(&snapshot)).await
    }

    /// However long that takes.
    pub(in crate::node) async fn take_whole_snapshot(
        self: &Arc<Self>,
        name: VolumeName,
        source: VolumeId,
        edit: fn(&mut Volume),
    ) -> Result<Arc<Volume>, NodeError> {
        loop {
            match self.create_snapshot(name.clone(), Some(source), SnapshotParameters::default(), edit).await {
                Ok(snapshot) if !snapshot.state().is_ready() => self.await_job(snapshot.id).await,
                Err(NodeError::Copying(_, None)) => {}
                other => return other,
            }
            let snapshot = self.pools.last_opened().flat_map(|pool| pool.named(IdType::Snapshot, &name)).next();
            if let Some(why) = snapshot.and_then(|(id, _)| self.jobs.why_stopped(id)) {
                return Err(NodeError::CannotCopy(why));
            }
        }
    }
}

impl NameLock {
    fn find_or_take_snapshot(
        &self,
        name: &VolumeName,
        source: Option<VolumeId>,
        parameters: &SnapshotParameters,
        edit: impl FnOnce(&mut Volume),
    ) -> Result<Arc<Volume>, NodeError> {
        // Looked for first, so that a disk that has just returned is heard.
        let _ = source.map(|source| self.node.pools.find(source));
        if let Some(id) = self.node.pools.id_of(IdType::Snapshot, name) {
            let snapshot = self.stored(id)?;
            if snapshot.source != source || snapshot.group.is_some() {
                return Err(NodeError::SnapshotOfAnother(name.clone()));
            }
            expect_parameters(name, &snapshot, parameters)?;
            if let State::Failed(why) = snapshot.state() {
                return Err(NodeError::SnapshotFailed(why.clone()));
            } else if let Some(snapshot) = snapshot.resume_here()? {
                return Ok(snapshot);
            }
        }
        let source = source.ok_or(NodeError::NotFound(IdType::Volume))?;
        self.take_snapshot(self.then(source)?.ready(source)?.into_source()?, name, parameters, edit)
    }

    pub(super) fn take_snapshot(
        &self,
        source: Source,
        name: &VolumeName,
        parameters: &SnapshotParameters,
        edit: impl FnOnce(&mut Volume),
    ) -> Result<Arc<Volume>, NodeError> {
        let pool = source.volume.pool.clone();
        let mut copy = source.snapshot(name, parameters)?;
        edit(&mut copy);
        cut::begin(vec![Plan { lock: self, pool, copy }], vec![source])?.pop().ok_or(NodeError::Interrupted)
    }

    fn expect_cut(&self, begun: &Volume) -> Result<Arc<Volume>, NodeError> {
        let snapshot = match self.stored(begun.id) {
            Err(NodeError::NotFound(_)) if self.node.pools.id_of(IdType::Snapshot, &begun.name).is_some() => {
                Err(NodeError::Busy)
            }
            Err(NodeError::NotFound(_)) => {
                Err(NodeError::CannotCopy("the snapshot was deleted before it was cut; take it again".into()))
            }
            other => other?.unless_hopeless(),
        }?;
        if snapshot.state().is_uncut() { self.node.expect_ready(&snapshot) } else { Ok(()) }.map(|()| snapshot.record())
    }
}

pub(super) fn expect_parameters(
    name: &VolumeName,
    snapshot: &Volume,
    wanted: &SnapshotParameters,
) -> Result<(), NodeError> {
    let is_thin = snapshot.booked_size.is_some();
    if snapshot.backup.as_ref().map(|note| &note.id.store) != wanted.store.as_ref() {
        Err(NodeError::SnapshotOfAnother(name.clone()))
    } else if is_thin == wanted.is_thin || wanted.store.is_some() {
        Ok(())
    } else {
        Err(NodeError::SnapshotProvisioning { name: name.clone(), is_thin })
    }
}

/// Nothing was made, and the caller must be free to give up.
pub(super) fn made_final(error: NodeError) -> NodeError {
    match error {
        NodeError::NoRoom { pool, size, why } => NodeError::CannotCopy(format!(
            "the pool \"{pool}\" has no room for a snapshot of {size}: {why}; free space in the pool, or take it with provisioning=thin"
        )),
        NodeError::Damaged(why) | NodeError::Unsaved { why, .. } => NodeError::cannot_copy(why),
        error @ NodeError::PoolFailed { .. } => NodeError::CannotCopy(error.to_string()),
        other => other,
    }
}
