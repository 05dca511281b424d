//! Creates a volume as a copy of a snapshot or of another volume.
//!
//! Where blocks cannot be shared, the volume exists from the start, marked as filling. That holds its
//! name and its space across restarts, and keeps it from being used.

use std::{path::Path, sync::Arc, time::Duration};

use super::{
    Guard, Node, NodeError, OpenPool, Work,
    capture::Subject,
    create::expect_known_flags,
    fill::{Feed, Input},
    lend::Loan,
};
use crate::{
    linux::filesystem,
    volume::{Bytes, CreateRequest, IdType, Progress, Shape, Version, Volume, VolumeId},
};

/// Well under the sidecars' time-outs.
const COPY_WAIT: Duration = Duration::from_secs(5);

/// What the controller says about a source.
pub enum Remote {
    /// Nothing: if there is one, it must be on this node.
    No,
    /// It is on another node, which has not been asked yet.
    Unasked,
    Offered(Shape, Version, Feed),
}

pub(super) enum Origin {
    Local(Subject, Guard),
    Remote(Shape, Version, Feed),
}

impl Origin {
    fn shape(&self) -> Shape {
        match self {
            Self::Local(subject, _) => subject.volume.shape(),
            Self::Remote(shape, ..) => *shape,
        }
    }

    fn into_input(self) -> Input {
        match self {
            Self::Remote(.., feed) => Input::Remote(feed),
            Self::Local(subject, turn) => {
                let snapshot = Loan::of(&subject.volume).filter(|loan| loan.id.id_type() == IdType::Snapshot);
                snapshot.map_or(Input::Volume(subject, turn), Input::Snapshot)
            }
        }
    }

    /// `None` for a volume here, which is read as it is each time.
    fn version(&self) -> Option<Version> {
        match self {
            Self::Remote(_, version, _) => Some(*version),
            Self::Local(subject, _) if subject.volume.id.id_type() == IdType::Snapshot => {
                Loan::of(&subject.volume).map(|loan| loan.version)
            }
            Self::Local(..) => None,
        }
    }
}

impl Node {
    /// Returns only a whole volume. A copy that takes long goes on, and the caller is told to ask again.
    pub async fn create(self: &Arc<Self>, request: CreateRequest, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        let (name, slot) = (request.name.clone(), self.slot(&request.parameters.pool).ok());
        let begin = move |node: &Arc<Self>| node.begin_create(&request, remote);
        let begun = self.exclusively_in(slot.map(|slot| (slot, Work::Change)), name.digest(), begin).await;
        // A pool that has failed still knows its names, so a new one can go to another node.
        let is_new = || {
            let lacks_name = |pool: Arc<OpenPool>| pool.named(IdType::Volume, &name).is_empty();
            slot.is_some_and(|slot| slot.last_opened().is_some())
                && self.pools.iter().filter_map(|slot| slot.last_opened()).all(lacks_name)
        };
        match begun {
            Err(NodeError::PoolFailed { pool, why }) if slot.is_some_and(|slot| slot.spec.name == pool) && is_new() => {
                Err(NodeError::TakesNoVolumes { pool, why })
            }
            other => self.await_whole(other?).await,
        }
    }

    /// As `create`, for a volume that another node has released.
    pub async fn adopt(self: &Arc<Self>, released: Volume, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        self.await_whole(self.exclusively(released.id, move |node| node.begin_adopt(&released, remote)).await?).await
    }

    async fn await_whole(self: &Arc<Self>, volume: Arc<Volume>) -> Result<Arc<Volume>, NodeError> {
        if volume.filling.is_none() {
            return Ok(volume);
        }
        let (id, mut revisions) = (volume.id, self.revisions());
        let _ = tokio::time::timeout(COPY_WAIT, revisions.wait_for(|_| !self.activities.has_job(id))).await;
        let look = move |node: &Arc<Self>| node.give_up_if_hopeless(id).and_then(|()| node.whole(id));
        match self.exclusively(id, look).await {
            // Another call has started it afresh, under a new id.
            Err(NodeError::NotFound(_)) => Err(NodeError::Busy),
            other => other.map(|(_, volume)| volume),
        }
    }

    pub(super) fn give_up_if_hopeless(&self, id: VolumeId) -> Result<(), NodeError> {
        self.activities.take_final_failure(id).map_or(Ok(()), |failure| self.delete(id).and(Err(failure)))
    }

    pub(super) fn origin(
        &self,
        request: &CreateRequest,
        remote: Remote,
        half: Option<(VolumeId, Progress)>,
    ) -> Result<Origin, NodeError> {
        let id_type = request.source.as_ref().map_or(IdType::Volume, |source| source.id_type);
        let source = request.source_id().ok_or(NodeError::NoSource(id_type))?;
        match remote {
            Remote::Offered(shape, version, feed) => Ok(Origin::Remote(shape, version, feed)),
            Remote::Unasked => Err(NodeError::NeedsFeed(half)),
            Remote::No => {
                // A deleted source of the same name would wait for this very call's turn.
                self.find(source).map_err(NodeError::of_source)?;
                let turn = self.await_turn(source)?;
                Ok(Origin::Local(self.subject(source).map_err(NodeError::of_source)?, turn))
            }
        }
    }

    pub(super) fn create_copy(
        self: &Arc<Self>,
        pool: Arc<OpenPool>,
        request: &CreateRequest,
        origin: Origin,
    ) -> Result<Arc<Volume>, NodeError> {
        let shape = origin.shape();
        let kind = request.kind_for(&shape).ok_or(NodeError::SourceKind { has: shape.kind, wants: request.kind })?;
        expect_known_flags(kind, request)?;
        let size = request.range.size_for_copy(kind, shape.size, pool.store.step())?;
        let Shape { filesystem_size, needs, .. } = shape;
        let mut copy =
            pool.admit(Volume { kind, filesystem_size, needs, ..Volume::new(request, size, self.birth(&pool)?) })?;
        let hold = pool.book(&copy, Bytes(0))?.map_err(|why| NodeError::no_room(&copy, why))?;

        if let Origin::Local(subject, _) = &origin
            && Arc::ptr_eq(&subject.pool, &pool)
        {
            let renew_uuid = |data: &Path, copy: &mut Volume| Ok(filesystem::renew_uuid(copy, data)?);
            let shared =
                pool.store.share(&subject.volume, &mut copy, &hold, &|| self.pause(subject), Some(&renew_uuid));
            if shared.map_err(|error| NodeError::unmade(&copy, error))? {
                tracing::info!(id = %copy.id, source = %subject.volume.id, %size, "created, sharing its source's blocks");
                return Ok(pool.insert_measured(copy, hold));
            }
        }
        copy.filling = Some(Progress { version: origin.version(), done: Bytes(0), total: shape.size });
        pool.store.create(&mut copy, &hold, None).map_err(|error| NodeError::unmade(&copy, error))?;
        tracing::info!(id = %copy.id, %size, "created, to be filled from its source");
        let copy = pool.insert_measured(copy, hold);
        self.start_filling(pool, copy.clone(), origin.into_input());
        Ok(copy)
    }

    pub(super) fn resume_copy(
        self: &Arc<Self>,
        pool: Arc<OpenPool>,
        copy: Arc<Volume>,
        request: &CreateRequest,
        remote: Remote,
    ) -> Result<Arc<Volume>, NodeError> {
        self.activities.touch(copy.id);
        if self.activities.has_job(copy.id) {
            return Ok(copy);
        }
        // The job may have ended since the record was read.
        let (_, copy) = self.stored(copy.id)?;
        let Some(filling) = copy.filling else { return Ok(copy) };
        self.give_up_if_hopeless(copy.id)?;
        let origin = match self.origin(request, remote, Some((copy.id, filling))) {
            Err(error @ (NodeError::NoSource(_) | NodeError::CannotCopy(_))) => {
                return self.delete(copy.id).and(Err(error));
            }
            other => other?,
        };
        if filling.version.is_none() || filling.version != origin.version() {
            tracing::info!("the source may have changed, so the copy starts afresh");
            self.delete(copy.id)?;
            return self.create_copy(pool, request, origin);
        }
        tracing::info!(done = %filling.done, "the copy goes on");
        self.start_filling(pool, copy.clone(), origin.into_input());
        Ok(copy)
    }
}
