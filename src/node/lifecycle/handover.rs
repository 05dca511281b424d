//! A node's steps in handing over a volume that is not pinned. docs/failover.md has their order, and `Status` their rules.

use std::sync::Arc;

use crate::{
    linux,
    node::{Differences, NameLock, Node, NodeError, Offered, OpenPool, RemoteView, Round, pools::LockedVolume},
    volume::{
        Base, Cause, Content, CreateRequest, Disposal, Generation, IdType, Location, Owner, State, Status, Version,
        Volume, VolumeId,
    },
};

/// What a node has of a volume.
pub enum Holding {
    Nothing,
    Gone(Owner),
    Copy(Arc<Volume>),
}

impl Node {
    pub fn holding(&self, id: VolumeId) -> Result<Holding, NodeError> {
        // That it lacks the volume counts only if it has read the pool that would have it.
        let pool = self.pools.pool_of(id)?;
        if pool.entry(id).is_none()
            && let Some(place) = self.pools.host.memory.other_place(&pool.spec, pool.disks().tag())?
        {
            return Err(NodeError::InEarlierPool { pool: pool.spec.name.clone(), place });
        }
        match self.pools.stored(id) {
            Err(NodeError::NotFound(_) | NodeError::Elsewhere) => Ok(Holding::Nothing),
            Err(NodeError::Moved(owner)) => Ok(Holding::Gone(owner)),
            Ok((_, volume)) if volume.state().is_condemned() => Ok(Holding::Nothing),
            other => other.map(|(_, volume)| Holding::Copy(volume)),
        }
    }

    /// As `create`, for a volume that another node has released.
    pub async fn adopt(
        self: &Arc<Self>,
        released: Volume,
        remote: RemoteView,
        differences: Option<Differences>,
    ) -> Result<(), NodeError> {
        let (id, version) = (released.id, remote.version);
        let arriving = Volume {
            point_unix_nanos: differences
                .as_ref()
                .map(|it| it.unix_nanos)
                .filter(|_| released.settings.standby_seconds > 0),
            ..released.with_status(released.status.arriving(version, remote.shape.size))
        };
        let its = arriving.clone();
        if let Some(copy) =
            self.exclusively(id, move |lock| lock.begin_adopt(released, its, remote, differences)).await?
        {
            return self.await_whole(copy).await.map(drop);
        }
        self.await_job(id.as_type(IdType::Standby)).await;
        self.exclusively(id, move |lock| lock.adopt_standby(arriving, version)).await
    }
}

impl NameLock {
    /// `None` if the data goes into a standby, as its last round.
    fn begin_adopt(
        &self,
        released: Volume,
        arriving: Volume,
        remote: RemoteView,
        differences: Option<Differences>,
    ) -> Result<Option<Arc<Volume>>, NodeError> {
        let (node, pool) = (&self.node, self.node.pools.slot(&released.pool)?.open()?);
        // Before an older copy is moved to the trash for it.
        let admitted = pool.admit(arriving)?;
        let copy = match self.make_way(&pool, released.id, admitted.generation(), Some(remote.version))? {
            Some(copy) if copy.state().progress().is_none() || node.jobs.is_running(copy.id) => {
                return Ok(Some(copy.record()));
            }
            Some(copy) => copy.unless_hopeless()?,
            None if let Some(differences) = differences.filter(|_| self.has_base_for(&pool, &released)) => {
                let (id, round) = (released.id, Round { volume: released, remote, differences });
                if let Some(refusal) = node.jobs.refusal(id.as_type(IdType::Standby)) {
                    self.do_without_journal(id, refusal)?;
                }
                return self.begin_round(&pool, round).map(|()| None);
            }
            None => {
                let size = remote.shape.size.round_up(pool.disks().step());
                let copy = Volume { node: node.location.clone(), size, ..admitted };
                let hold = pool.book_new(&copy)?;
                self.create(&pool, copy, hold, None, None)?
            }
        };
        Ok(Some(copy.start_transfer(remote)))
    }

    /// Makes the standby the copy that has arrived, once it has `version`.
    fn adopt_standby(&self, arriving: Volume, version: Version) -> Result<(), NodeError> {
        let (id, pool) = (arriving.id, self.node.pools.pool_of(arriving.id)?);
        let standby = match self.standby_with(id, version) {
            Err(error) => return self.do_without_journal(id, error),
            Ok(standby) => standby,
        };
        match self.make_way(&pool, id, arriving.generation(), Some(version))? {
            Some(_) => Err(NodeError::Busy),
            None => standby.become_volume(pool.admit(arriving.with_status(arriving.status.copied()))?),
        }
    }

    /// A move's owner is whole and at rest, so the lack of room for a journal need not hold the move up.
    fn do_without_journal(&self, id: VolumeId, error: NodeError) -> Result<(), NodeError> {
        self.node.jobs.note_told(id.as_type(IdType::Standby), &error);
        let standby = self.standby_of(&self.node.pools.pool_of(id)?, id)?;
        match standby.filter(|it| matches!(error, NodeError::NoRoom { .. }) && !self.node.jobs.is_running(it.id)) {
            Some(mut standby) if let Content::Whole(point) = standby.content()? => {
                standby.set_content(Content::untouched(Base::Version(point.version))).and(Err(NodeError::Busy))
            }
            _ => Err(error),
        }
    }

    /// Makes an empty volume under the id of one that is lost.
    pub fn replace(
        &self,
        id: VolumeId,
        generation: Generation,
        origin: Location,
        request: &CreateRequest,
    ) -> Result<(), NodeError> {
        let pool = self.node.pools.pool_of(id)?;
        if self.stored(id).is_ok_and(|copy| !copy.status.allows_replacement(generation)) {
            return Err(NodeError::ChangingHands);
        } else if self.make_way(&pool, id, generation, None)?.is_some() {
            return Ok(());
        }
        let status = Status::new(request.parameters.failover, origin).replacing(generation);
        status.ownership().ok_or(NodeError::Outdated("it is pinned"))?;
        let size = request.size(None, pool.disks().step())?;
        self.create_empty(&pool, Volume { id, status, ..Volume::new(request, size, pool.birth(&self.node.location)?) })
            .map(drop)
    }

    /// Clears away an older copy. Returns the one that is here, if it is the one that is arriving.
    pub(super) fn make_way(
        &self,
        pool: &Arc<OpenPool>,
        id: VolumeId,
        generation: Generation,
        version: Option<Version>,
    ) -> Result<Option<LockedVolume<'_>>, NodeError> {
        let Some(copy) = self.in_pool(pool, id)? else { return Ok(None) };
        let Some(disposal) = copy.status.make_way(generation, version)? else {
            self.node.jobs.touch(id);
            return Ok(Some(copy));
        };
        copy.dispose(disposal, Owner { node: self.node.location.clone(), generation }).map(|()| None)
    }

    /// The volume is another node's. With `is_deleted` it is no more, so nothing need point to it.
    pub fn retire(&self, id: VolumeId, owner: Owner, is_deleted: bool) -> Result<(), NodeError> {
        let pool = self.node.pools.pool_of(id)?;
        if let Some(copy) = self.in_pool(&pool, id)? {
            let disposal = copy.status.retirement(owner.generation, is_deleted)?;
            match copy.as_standby_of(&owner).filter(|_| !is_deleted) {
                Some(standby) => {
                    self.set_forwarding(&pool, id, Some(&owner)).and_then(|()| copy.become_standby(id, standby))?
                }
                None => copy.dispose(disposal, owner)?,
            }
        }
        if is_deleted { self.set_forwarding(&pool, id, None) } else { Ok(()) }
    }
}

impl LockedVolume<'_> {
    /// Offers the data and the record of a volume that is not staged. It stays this node's.
    pub fn release(self, generation: Generation) -> Result<Offered, NodeError> {
        let source = self.into_source()?;
        if !source.volume.status.allows_release(generation) {
            return Err(NodeError::ChangingHands);
        } else if let Some(user) = source.user {
            return Err(NodeError::InUse(user));
        }
        source.volume.offer_as_it_lies()
    }

    pub fn seal(&mut self, version: Version, to: Owner) -> Result<(), NodeError> {
        let sealed = self.status.sealed(version, to)?;
        if self.state().is_ready()
            && (self.stack().possible_writer(&self.pool)?.is_some()
                || !self.node().is_as_offered(&self.pool, self.id)?)
        {
            self.withdraw_offer()?;
            return Err(NodeError::Outdated("something else has opened it or written to it since it was copied"));
        }
        if sealed == self.status {
            return self.pool.expect_no_fault();
        }
        let point = (self.settings.standby_seconds > 0).then(linux::unix_nanos);
        self.change(|volume| (volume.status, volume.point_unix_nanos) = (sealed, point))
    }

    pub fn confirm(&mut self, generation: Generation) -> Result<(), NodeError> {
        let confirmed = self.status.confirmed(generation)?;
        if confirmed == self.status {
            return Ok(());
        }
        self.lock.set_forwarding(&self.pool, self.id, None)?;
        tracing::info!(%generation, "owns the volume");
        self.change(|volume| (volume.status, volume.point_unix_nanos) = (confirmed, None))
    }

    fn dispose(mut self, disposal: Disposal, owner: Owner) -> Result<(), NodeError> {
        // A standby that was promoted in vain may be all that is left of a lost node's data.
        let was_promoted = *self.state() == State::Arrived(None) && self.point_unix_nanos.is_some();
        if disposal == Disposal::Erase && !was_promoted {
            return self.erase();
        }
        self.set_status(self.status.superseded(owner.clone()))?;
        self.lock.set_forwarding(&self.pool, self.id, Some(&owner))?;
        let keep = self.node().keep_old_copies_for;
        self.move_to_trash(Cause::Superseded(owner), keep)
    }
}
