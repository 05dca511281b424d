//! A node's steps in the evacuation of a pinned volume or a snapshot: offer it, import it, and retire the original.

use std::sync::Arc;

use crate::{
    node::{NameLock, Node, NodeError, Offered, RemoteView, pools::LockedVolume},
    volume::{Cause, Digest, Generation, Location, Owner, Progress, State, Version, Volume, VolumeId},
};

impl Node {
    /// As `create`, for what another node has offered.
    pub async fn import_pinned(
        self: &Arc<Self>,
        original: Volume,
        remote: RemoteView,
    ) -> Result<Arc<Volume>, NodeError> {
        let copy = self.exclusively(original.id, move |lock| lock.begin_import(&original, remote)).await?;
        self.await_whole(copy).await
    }
}

impl NameLock {
    fn begin_import(&self, original: &Volume, remote: RemoteView) -> Result<Arc<Volume>, NodeError> {
        let (node, pool) = (&self.node, self.node.pools.slot(&original.pool)?.open()?);
        let copy = pool.admit(original.evacuated(remote.version, pool.birth(&node.location)?))?;
        for earlier in pool.records(VolumeId::range_of(original.id.id_type(), original.id.name_digest())) {
            let replaced = earlier.replaces.as_deref().filter(|it| it.id == original.id);
            let (locked, is_whole) = (self.stored(earlier.id)?, earlier.state().progress().is_none());
            match replaced.map(|it| it.version == remote.version) {
                Some(true) if is_whole || node.jobs.is_running(earlier.id) => return Ok(earlier),
                Some(true) => return Ok(locked.unless_hopeless()?.start_transfer(remote)),
                // The original has been used since.
                Some(false) if is_whole => locked.trash_as_old_copy(original.node.clone())?,
                Some(false) => locked.erase()?,
                None if earlier.name == original.name => return Err(NodeError::NameTaken(original.name.clone())),
                None => {}
            }
        }
        if pool.entry(copy.id).is_some() {
            return Err(NodeError::NameTaken(original.name.clone()));
        }
        // A snapshot's own version would mean that its view is on this node.
        let version = Version(Digest::of(format!("evacuated {}", remote.version)).number());
        let status = copy.status.copying(Progress::start(Some(version), remote.shape.size));
        let copy = Volume { status, size: copy.size.round_up(pool.disks().step()), ..copy };
        let hold = pool.book_new(&copy)?;
        Ok(self.create(&pool, copy, hold, None, None)?.start_transfer(remote))
    }
}

impl LockedVolume<'_> {
    pub fn offer_pinned(self) -> Result<Offered, NodeError> {
        let source = self.into_source()?;
        if !source.volume.is_pinned() || source.volume.temporary {
            return Err(NodeError::Outdated("it is neither a pinned volume nor a snapshot"));
        }
        source.user.map_or(Ok(()), |user| Err(NodeError::InUse(user)))?;
        source.volume.offer_as_it_lies()
    }

    /// Once `to` has all of `version`.
    pub fn retire_pinned(self, version: Version, to: Location) -> Result<(), NodeError> {
        let is_as_copied = if self.is_snapshot() {
            version == Version::of(self.id)
        } else {
            *self.state() == State::Offered(version)
                && self.stack().possible_writer(&self.pool)?.is_none()
                && self.node().is_as_offered(&self.pool, self.id)?
        };
        if !is_as_copied || !self.is_pinned() {
            return Err(NodeError::Outdated("it has been staged or changed since it was copied"));
        }
        self.trash_as_old_copy(to)
    }

    /// `node` has the newer one.
    fn trash_as_old_copy(self, node: Location) -> Result<(), NodeError> {
        let keep = self.node().keep_old_copies_for;
        self.move_to_trash(Cause::Superseded(Owner { node, generation: Generation::default() }), keep)
    }
}
