//! A node's steps in handing over a volume that is not pinned. docs/failover.md has their order.
//!
//! Any of them may come late or twice, so each checks the generation, and none erases what may be the volume.

use std::sync::Arc;

use super::{Entry, Loan, Node, NodeError, OpenPool, Remote, fill::Input};
use crate::volume::{
    Bytes, Cause, CreateRequest, Generation, IdType, Location, Owner, Phase, Progress, Version, Volume, VolumeId,
};

/// What a node has of a volume.
pub enum Holding {
    Nothing,
    Gone(Owner),
    Copy(Arc<Volume>),
}

/// The pool where a volume was made keeps a note for good. Others know for as long as they keep its old copy.
pub(super) fn forwarding(pool: &OpenPool, id: VolumeId) -> Result<Option<Owner>, NodeError> {
    if id.has_tag(pool.store.tag()) {
        return pool
            .store
            .forwarding(id)
            .map_err(|damage| NodeError::Damaged(format!("the note on where it went: {damage}")));
    }
    let old_copies = pool.records(VolumeId::range_of(IdType::Trash, id.name_digest()));
    let trash = old_copies.iter().filter_map(|copy| copy.trash.as_ref()).filter(|trash| trash.was == id);
    let successors =
        trash.filter_map(|trash| if let Cause::Superseded(title) = &trash.cause { Some(title) } else { None });
    Ok(successors.max_by_key(|title| title.generation).cloned())
}

fn note_forwarding(pool: &OpenPool, id: VolumeId, to: Option<&Owner>) -> Result<(), NodeError> {
    let noted = id.has_tag(pool.store.tag()).then(|| pool.store.set_forwarding(id, to)).transpose();
    noted.map(drop).map_err(|error| NodeError::unsaved(&pool.spec.name, error))
}

impl Node {
    pub fn holding(&self, id: VolumeId) -> Result<Holding, NodeError> {
        // That it lacks the volume counts only if it has read the pool that would have it.
        let pool = self.pool_of(id)?;
        if pool.entry(id).is_none()
            && let Some(place) = self.host.memory.other_place(&pool.spec, pool.store.tag())?
        {
            return Err(NodeError::InEarlierPool { pool: pool.spec.name.clone(), place });
        }
        match self.find(id).and_then(|(_, entry)| Entry::sound(entry)) {
            Err(NodeError::NotFound(_) | NodeError::Elsewhere) => Ok(Holding::Nothing),
            Err(NodeError::Moved(title)) => Ok(Holding::Gone(title)),
            Ok(volume) if volume.tombstone.is_some() => Ok(Holding::Nothing),
            other => other.map(Holding::Copy),
        }
    }

    /// Offers the data and the record of a volume that is not staged. It stays this node's.
    pub fn release(&self, id: VolumeId, generation: Generation) -> Result<(Loan, Arc<Volume>), NodeError> {
        let subject = self.subject(id)?;
        if subject.volume.custody.is_none() || subject.volume.generation() != generation {
            return Err(NodeError::ChangingHands);
        } else if let Some(user) = subject.user {
            return Err(NodeError::InUse(user));
        }
        self.lend_as_it_lies(&subject)
    }

    /// Starts or resumes the copy of a volume that another node has released.
    pub(super) fn begin_adopt(self: &Arc<Self>, released: &Volume, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        let Remote::Offered(shape, version, feed) = remote else { return Err(NodeError::NeedsFeed(None)) };
        let (pool, generation) = (self.slot(&released.pool)?.open()?, released.generation().next());
        let phase = Phase::Arriving(Some(version));
        // Before an older copy is set aside for it.
        let released = &pool.admit(released.clone())?;
        let copy = match self.make_way(&pool, released.id, generation, &phase)? {
            Some(copy) if copy.filling.is_none() || self.activities.has_job(copy.id) => return Ok(copy),
            Some(copy) => self.give_up_if_hopeless(copy.id).and_then(|()| self.stored(copy.id))?.1,
            None => {
                let mut copy = Volume {
                    node: self.location.clone(),
                    size: shape.size.round_up(pool.store.step()),
                    filling: Some(Progress { version: Some(version), done: Bytes(0), total: shape.size }),
                    lent: None,
                    ..released.in_phase(generation, phase)
                };
                let hold = pool.book(&copy, Bytes(0))?.map_err(|why| NodeError::no_room(&copy, why))?;
                pool.store.create(&mut copy, &hold, None).map_err(|error| NodeError::unmade(&copy, error))?;
                pool.insert_measured(copy, hold)
            }
        };
        self.start_filling(pool, copy.clone(), Input::Remote(feed));
        Ok(copy)
    }

    /// Makes an empty volume under the id of one that is lost.
    pub fn replace(
        &self,
        id: VolumeId,
        generation: Generation,
        origin: Location,
        request: &CreateRequest,
    ) -> Result<Arc<Volume>, NodeError> {
        let (pool, phase) = (self.pool_of(id)?, Phase::Arriving(None));
        // The controller has judged by an owner two generations back, so anything newer is news to it.
        if self.stored(id).is_ok_and(|(_, copy)| {
            !matches!(copy.phase(), Phase::Arriving(_)) && copy.generation().next().next() >= generation
        }) {
            return Err(NodeError::ChangingHands);
        }
        if let Some(made) = self.make_way(&pool, id, generation, &phase)? {
            return Ok(made);
        }
        let size = request.range.size_for_new(request.kind, pool.store.step())?;
        let mut volume = Volume { id, ..Volume::new(request, size, self.birth(&pool)?).in_phase(generation, phase) };
        volume.custody.as_mut().ok_or(NodeError::Outdated("it is pinned"))?.origin = origin;
        self.make_empty(&pool, volume)
    }

    /// Clears away an older copy. Returns the one that is here, if it is the one that is arriving.
    fn make_way(
        &self,
        pool: &OpenPool,
        id: VolumeId,
        generation: Generation,
        phase: &Phase,
    ) -> Result<Option<Arc<Volume>>, NodeError> {
        let Some(copy) = pool.entry(id).map(Entry::sound).transpose()? else { return Ok(None) };
        if copy.generation() == generation && copy.phase() == phase {
            self.activities.touch(id);
            return Ok(Some(copy));
        }
        // A whole copy of this generation may have been given the volume a moment ago.
        if copy.custody.is_none()
            || copy.generation() > generation
            || (copy.generation() == generation && copy.filling.is_none())
        {
            return Err(NodeError::ChangingHands);
        } else if copy.filling.is_some() {
            self.erase(pool, &copy)?;
        } else {
            self.supersede(pool, &copy, Owner { node: self.location.clone(), generation })?;
        }
        Ok(None)
    }

    /// Keeps the volume as `to` has copied it, until `confirm` or `retire`.
    pub fn seal(&self, id: VolumeId, version: Version, to: Owner) -> Result<(), NodeError> {
        let (pool, volume) = self.stored(id)?;
        let is_next = volume.custody.is_some() && volume.generation().next() == to.generation;
        let sealed = Phase::Leaving(to);
        if !is_next || volume.lent != Some(version) || ![&Phase::Owned, &sealed].contains(&volume.phase()) {
            return Err(NodeError::Outdated("it has been staged or changed since it was copied"));
        }
        if *volume.phase() == Phase::Owned
            && (self.possible_writer(&pool, id)?.is_some() || !self.is_as_lent(&pool, id)?)
        {
            pool.changing(id)?;
            return Err(NodeError::Outdated("something else has opened it or written to it since it was copied"));
        }
        pool.save_with_loan(volume.in_phase(volume.generation(), sealed)).map(drop)
    }

    /// The volume is this node's, as `generation`.
    pub fn confirm(&self, id: VolumeId, generation: Generation) -> Result<(), NodeError> {
        let (pool, volume) = self.stored(id)?;
        let fits = match volume.phase() {
            Phase::Arriving(_) => volume.filling.is_none() && volume.generation() == generation,
            Phase::Owned if volume.generation() == generation => return Ok(()),
            Phase::Owned => volume.custody.is_some() && volume.generation() < generation,
            Phase::Leaving(to) => to.generation < generation,
        };
        if !fits {
            return Err(NodeError::ChangingHands);
        }
        note_forwarding(&pool, id, None)?;
        tracing::info!(%generation, "owns the volume");
        pool.save(volume.in_phase(generation, Phase::Owned)).map(drop)
    }

    /// The volume is another node's. With `is_deleted` it is no more, so nothing need point to it.
    pub fn retire(&self, id: VolumeId, owner: Owner, is_deleted: bool) -> Result<(), NodeError> {
        let pool = self.pool_of(id)?;
        match pool.entry(id).map(Entry::sound).transpose()? {
            Some(copy)
                if matches!(copy.phase(), Phase::Arriving(_))
                    && (copy.generation() <= owner.generation || is_deleted) =>
            {
                // It never was the volume, but a whole copy may be all that is left of a lost node's data.
                if copy.filling.is_some() || *copy.phase() == Phase::Arriving(None) {
                    self.erase(&pool, &copy)?
                } else {
                    self.supersede(&pool, &copy, owner)?
                }
            }
            Some(copy) if copy.custody.is_some() && copy.generation() < owner.generation => {
                self.supersede(&pool, &copy, owner)?
            }
            Some(_) => return Err(NodeError::ChangingHands),
            None => {}
        }
        if is_deleted { note_forwarding(&pool, id, None) } else { Ok(()) }
    }

    /// Sealed first, so that a copy that is still mounted is never staged or published again.
    fn supersede(&self, pool: &OpenPool, copy: &Volume, owner: Owner) -> Result<(), NodeError> {
        let mut sealed = copy.clone();
        if *copy.phase() == Phase::Owned {
            sealed = Volume::clone(&*pool.save(copy.in_phase(copy.generation(), Phase::Leaving(owner.clone())))?);
        }
        note_forwarding(pool, copy.id, Some(&owner))?;
        self.move_to_trash(pool, &sealed, Cause::Superseded(owner), self.keep_old_copies_for)
    }
}
