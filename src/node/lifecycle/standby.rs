//! How a standby begins and ends. Each change between a standby, the volume and the trash is one rename.

use std::sync::Arc;

use crate::{
    linux,
    node::{NameLock, Node, NodeError, OpenPool, pools::LockedVolume},
    volume::{
        Base, Bytes, Cause, Content, Disposal, Generation, IdType, Owner, Point, Standby, State, Volume, VolumeId,
    },
};

/// Whether `copy` can be given the provisioning of `volume`.
fn can_serve(pool: &OpenPool, copy: &Volume, volume: &Volume) -> bool {
    copy.settings.provisioning == volume.settings.provisioning || pool.disks().changes_provisioning()
}

/// The old copy of `volume` that a move has sealed. With no failover since, all that it holds has lived on.
fn base_in_trash(pool: &OpenPool, volume: &Volume) -> Option<VolumeId> {
    let is_base = |old: &Arc<Volume>| {
        let is_its = old.state().trash().is_some_and(|trash| {
            trash.was == volume.id.as_type(IdType::Volume) && matches!(trash.cause, Cause::Superseded(_))
        });
        is_its
            && old.status.was_moved_away()
            && old.created_unix_nanos == volume.created_unix_nanos
            && can_serve(pool, old, volume)
            && pool.intact_allocation(old).is_ok()
    };
    let all = pool.records(VolumeId::range_of(IdType::Trash, volume.id.name_digest()));
    all.into_iter().filter(is_base).max_by_key(|old| old.generation()).map(|old| old.id)
}

impl Node {
    /// One that has a whole point, or whose record is unreadable.
    pub fn may_have_standby(&self, id: VolumeId) -> Result<bool, NodeError> {
        let has_point = |it: Arc<Volume>| it.state().standby().is_some_and(|standby| standby.content.point().is_some());
        let entry = self.pools.pool_of(id)?.entry(id.as_type(IdType::Standby));
        Ok(entry.is_some_and(|entry| entry.sound().map_or(true, has_point)))
    }
}

impl NameLock {
    pub(in crate::node) fn standby_of(
        &self,
        pool: &Arc<OpenPool>,
        id: VolumeId,
    ) -> Result<Option<LockedVolume<'_>>, NodeError> {
        self.in_pool(pool, id.as_type(IdType::Standby))
    }

    /// Whether a move here need send only the difference.
    pub(super) fn has_base_for(&self, pool: &OpenPool, volume: &Volume) -> bool {
        pool.entry(volume.id.as_type(IdType::Standby)).is_some() || base_in_trash(pool, volume).is_some()
    }

    /// The standby that is here, or else one out of an old copy, or else a new one as `wanted` describes it.
    pub(in crate::node) fn standby_for(
        &self,
        pool: &Arc<OpenPool>,
        wanted: &Volume,
    ) -> Result<LockedVolume<'_>, NodeError> {
        if let Some(standby) = self.standby_of(pool, wanted.id)? {
            if !standby.standby()?.obeys(wanted.generation()) {
                return Err(NodeError::ChangingHands);
            } else if standby.created_unix_nanos != wanted.created_unix_nanos {
                // It has what a failover left behind.
                standby.end_standby(Disposal::Trash)?;
            } else if can_serve(pool, &standby, wanted) && pool.intact_allocation(&standby).is_ok() {
                return Ok(standby);
            } else {
                standby.end_standby(Disposal::Erase)?;
            }
        }
        let Some(old) = base_in_trash(pool, wanted) else {
            return self.create(pool, wanted.clone(), pool.book_new(wanted)?, None, None);
        };
        let (old, standby) = (self.stored(old)?, wanted.state().standby().ok_or(NodeError::Interrupted)?);
        tracing::info!(id = %old.id, "an old copy is the base of the new one");
        old.become_standby(wanted.id, Standby { content: Content::untouched(Base::Unknown), ..standby.clone() })?;
        self.stored(wanted.id)
    }

    /// `owner` is the generation that the controller has judged by.
    pub fn drop_standby(&self, id: VolumeId, owner: Generation, disposal: Disposal) -> Result<(), NodeError> {
        match self.standby_of(&self.node.pools.pool_of(id)?, id)? {
            Some(standby) if !standby.standby()?.obeys(owner) => Err(NodeError::ChangingHands),
            Some(standby) => standby.end_standby(disposal),
            None => Ok(()),
        }
    }

    pub(in crate::node) fn drop_journal(&self, standby: VolumeId) {
        let dropped = self.delete(standby.as_type(IdType::Journal));
        dropped.unwrap_or_else(|error| tracing::warn!(%error, "a journal is left to housekeeping"));
    }

    /// As `replace`, with the standby's data, or with that of a move whose copy was whole. `capacity` is the volume's by now.
    pub fn promote(&self, id: VolumeId, generation: Generation, capacity: Bytes) -> Result<(), NodeError> {
        let pool = self.node.pools.pool_of(id)?;
        if let Some(mut copy) = self.in_pool(&pool, id)? {
            if let Some(unix_nanos) = copy.point_unix_nanos.filter(|_| matches!(copy.state(), State::Arrived(_))) {
                let promoted = copy.promoted(copy.status.promoted(generation)?, unix_nanos, linux::unix_nanos());
                return copy.change(|copy| *copy = promoted);
            } else if !copy.status.allows_replacement(generation) {
                return Err(NodeError::ChangingHands);
            }
        }
        let none = || NodeError::Outdated("there is no whole standby here");
        let mut standby = self.standby_of(&pool, id)?.ok_or_else(none)?;
        if !standby.standby()?.allows_promotion(generation) {
            return Err(NodeError::ChangingHands);
        }
        let point = standby.settle()?.ok_or_else(none)?;
        pool.intact_allocation(&standby)?;
        if self.make_way(&pool, id, generation, None)?.is_some() {
            return Ok(());
        }
        let size = capacity.plus(standby.data_offset()).round_up(pool.disks().step());
        let grown = Volume { size, ..Volume::clone(&standby) };
        standby.fit(&grown).unwrap_or_else(|error| tracing::warn!(%error, "the volume has the size of its standby"));
        tracing::warn!(%generation, "the standby takes the place of its volume");
        let promoted = standby.promoted(standby.status.replacing(generation), point.unix_nanos, linux::unix_nanos());
        standby.become_volume(Volume { id, ..promoted })
    }
}

impl LockedVolume<'_> {
    fn standby(&self) -> Result<&Standby, NodeError> {
        self.state().standby().ok_or(NodeError::Interrupted)
    }

    pub(in crate::node) fn content(&self) -> Result<Content, NodeError> {
        Ok(self.standby()?.content)
    }

    pub(in crate::node) fn set_content(&mut self, content: Content) -> Result<(), NodeError> {
        self.set_status(self.status.holding(content))
    }

    /// Ends its round, and returns the point that it has then. A journal that counts must be applied first.
    fn settle(&self) -> Result<Option<Point>, NodeError> {
        let jobs = &self.node().jobs;
        match self.content()? {
            Content::Applying(_, progress) if jobs.is_running(self.id) => Err(NodeError::Copying(progress, None)),
            Content::Applying(_, progress) => {
                let failure = jobs.why_stopped(self.id);
                self.resume_applying().and(Err(NodeError::Copying(progress, failure)))
            }
            content => jobs.stop(self.id).map(|()| content.point()),
        }
    }

    /// One with no whole point is erased in any case.
    pub(in crate::node) fn end_standby(self, disposal: Disposal) -> Result<(), NodeError> {
        let (lock, id) = (self.lock, self.id);
        if disposal == Disposal::Trash && self.settle()?.is_some() {
            let (cause, keep) = (Cause::Superseded(self.standby()?.owner.clone()), self.node().keep_old_copies_for);
            self.move_to_trash(cause, keep)?;
        } else {
            self.erase()?;
        }
        lock.drop_journal(id);
        Ok(())
    }

    /// For a copy that a move has left over, of a volume that asks for a standby. `None` if it cannot be one.
    pub(super) fn as_standby_of(&self, owner: &Owner) -> Option<Standby> {
        let version = self.status.version_for_standby(owner)?;
        let point = Point { version, unix_nanos: self.point_unix_nanos?, round_millis: 0 };
        let standby = Standby {
            owner: owner.clone(),
            volume_created_unix_nanos: self.created_unix_nanos,
            content: Content::Whole(point),
        };
        self.pool.entry(self.id.as_type(IdType::Standby)).is_none().then_some(standby)
    }

    pub(super) fn become_standby(self, id: VolumeId, standby: Standby) -> Result<(), NodeError> {
        self.let_go()?;
        let record = Volume { id: id.as_type(IdType::Volume), ..self.with_status(self.status.standing_by(standby)) };
        self.rename(id.as_type(IdType::Standby), record).map(drop)
    }

    pub(super) fn become_volume(self, volume: Volume) -> Result<(), NodeError> {
        self.let_go()?;
        self.lock.drop_journal(self.id);
        let status = volume.status.standing_by(self.standby()?.clone());
        let record = Volume { node: self.node().location.clone(), size: self.size, status, ..volume };
        self.rename(record.id, record).map(drop)
    }
}
