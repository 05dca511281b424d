//! The only way to make, change or remove a record. Each is refused while the pool has a fault.

use std::{ops::Deref, sync::Arc};

use parking_lot::Mutex;

use super::{Entry, OpenPool};
use crate::{
    linux::Device,
    node::{Guard, Node, NodeError},
    pool::{Cut, Hold, PoolError, Prepare},
    volume::{Digest, Owner, Status, Volume, VolumeId},
};

/// The lock of one name, which covers all that has the name's digest in its id.
pub struct NameLock {
    pub node: Arc<Node>,
    name: Digest,
    /// Empty only in `LockedVolume::unlocked`.
    guard: Mutex<Option<Guard>>,
}

/// A record that nobody else can change.
pub struct LockedVolume<'a> {
    pub lock: &'a NameLock,
    pub pool: Arc<OpenPool>,
    record: Arc<Volume>,
}

impl Drop for NameLock {
    fn drop(&mut self) {
        self.node.announce_change();
    }
}

impl NameLock {
    pub async fn acquire(node: &Arc<Node>, name: Digest) -> Result<Self, NodeError> {
        Ok(Self {
            node: node.clone(),
            name,
            guard: Some(node.locks.acquire(name).await.ok_or(NodeError::Busy)?).into(),
        })
    }

    /// For a job, which has no caller to give up.
    pub async fn acquire_whenever(node: &Arc<Node>, name: Digest) -> Self {
        Self { node: node.clone(), name, guard: Some(node.locks.acquire_whenever(name).await).into() }
    }

    /// The lock of `id` too. A group's comes before its members', and a copy's before its source's.
    pub fn then(&self, id: VolumeId) -> Result<Self, NodeError> {
        tokio::runtime::Handle::current().block_on(Self::acquire(&self.node, id.name_digest()))
    }

    pub fn covers(&self, id: VolumeId) -> bool {
        id.name_digest() == self.name
    }

    fn locked(&self, (pool, record): (Arc<OpenPool>, Arc<Volume>)) -> Result<LockedVolume<'_>, NodeError> {
        self.covers(record.id).then_some(LockedVolume { lock: self, pool, record }).ok_or(NodeError::Interrupted)
    }

    /// In any state.
    pub fn stored(&self, id: VolumeId) -> Result<LockedVolume<'_>, NodeError> {
        self.locked(self.node.pools.stored(id)?)
    }

    pub fn ready(&self, id: VolumeId) -> Result<LockedVolume<'_>, NodeError> {
        self.locked(self.node.ready(id)?)
    }

    /// What `pool` has under `id`, with no word on why it has nothing.
    pub fn in_pool(&self, pool: &Arc<OpenPool>, id: VolumeId) -> Result<Option<LockedVolume<'_>>, NodeError> {
        pool.entry(id).map(|entry| self.locked((pool.clone(), Entry::sound(entry)?))).transpose()
    }

    /// Out of the blocks that `cut` shares, or else out of zeros.
    pub fn create(
        &self,
        pool: &Arc<OpenPool>,
        mut volume: Volume,
        hold: Hold,
        cut: Option<Box<dyn Cut + '_>>,
        prepare: Option<Prepare>,
    ) -> Result<LockedVolume<'_>, NodeError> {
        let made = match cut {
            Some(cut) => cut.create(&mut volume, &hold, prepare),
            None => pool.store.create(&mut volume, &hold, prepare),
        };
        made.map_err(|error| NodeError::unmade(&volume, error))?;
        hold.keep();
        let record = pool.insert(volume);
        // A copy's files may take less than was booked.
        if record.source.is_some() || record.state().progress().is_some() {
            pool.measure(&record);
        }
        self.locked((pool.clone(), record))
    }

    /// Only the pool where a volume was made notes where it has gone.
    pub fn set_forwarding(&self, pool: &OpenPool, id: VolumeId, to: Option<&Owner>) -> Result<(), NodeError> {
        let noted = id.has_tag(pool.store.tag()).then(|| pool.store.set_forwarding(id, to)).transpose();
        noted.map(drop).map_err(|error| NodeError::unsaved(&pool.spec.name, error))
    }
}

impl Deref for LockedVolume<'_> {
    type Target = Volume;

    fn deref(&self) -> &Volume {
        &self.record
    }
}

impl<'a> LockedVolume<'a> {
    pub fn node(&self) -> &'a Arc<Node> {
        &self.lock.node
    }

    pub fn record(&self) -> Arc<Volume> {
        self.record.clone()
    }

    /// Lets go of the locks for `work`. The volumes ascend, and come back as they are then.
    pub fn unlocked<T>(
        volumes: Vec<Self>,
        work: impl FnOnce() -> Result<T, NodeError>,
    ) -> Result<(Vec<Self>, T), NodeError> {
        let locks: Vec<_> = volumes.into_iter().map(|volume| (volume.lock, volume.id)).collect();
        locks.iter().for_each(|(lock, _)| *lock.guard.lock() = None);
        let outcome = work()?;
        let relock = |(lock, id): (&'a NameLock, _)| {
            *lock.guard.lock() = lock.then(id)?.guard.lock().take();
            lock.ready(id)
        };
        Ok((locks.into_iter().map(relock).collect::<Result<_, _>>()?, outcome))
    }

    /// Any change withdraws an offer, since the other node has a copy of the record too.
    pub fn change(&mut self, edit: impl FnOnce(&mut Volume)) -> Result<(), NodeError> {
        let mut volume = self.with_status(self.status.withdrawn());
        edit(&mut volume);
        self.pool.expect_no_fault()?;
        self.pool.store.save(self.id, &volume).map_err(|error| NodeError::unsaved(&self.pool.spec.name, error))?;
        self.record = self.pool.insert(volume);
        Ok(())
    }

    pub fn set_status(&mut self, status: Status) -> Result<(), NodeError> {
        if status == self.status { self.pool.expect_no_fault() } else { self.change(|volume| volume.status = status) }
    }

    /// Comes before all that changes the data, or lets others change it.
    pub fn withdraw_offer(&mut self) -> Result<(), NodeError> {
        self.set_status(self.status.withdrawn())
    }

    /// A change that failed may have reached the disk all the same.
    pub fn differs_on_disk(&self) -> bool {
        self.pool.store.load(self.id).is_ok_and(|stored| stored.settings != self.settings)
    }

    /// Gives the data the size and the reservation of `wanted`.
    pub fn provide(&mut self, wanted: &Volume) -> Result<Result<(), PoolError>, NodeError> {
        self.withdraw_offer().map(|()| self.pool.store.provide(wanted))
    }

    pub fn attach(&mut self, found: Option<Device>, read_only: bool) -> Result<Device, NodeError> {
        self.withdraw_offer()?;
        Ok(match found {
            Some(device) => device.cancel_detach().map(|()| device)?,
            None => self.pool.store.attach(self, read_only)?,
        })
    }

    /// Stores `record`, and then makes it count under `to`.
    pub fn rename(self, to: VolumeId, record: Volume) -> Result<Arc<Volume>, NodeError> {
        let (pool, from) = (&self.pool, self.id);
        pool.expect_no_fault()?;
        let renamed = pool.store.save(from, &record).and_then(|()| pool.store.rename(from, to));
        renamed.map_err(|error| NodeError::unsaved(&pool.spec.name, error))?;
        let volume = Arc::new(record.stored_as(to).ok_or(NodeError::Interrupted)?);
        pool.ledger.rename(from, to);
        let mut entries = pool.entries.lock();
        entries.set(from, None);
        entries.set(to, Some(Entry::Sound(volume.clone())));
        Ok(volume)
    }

    pub fn remove(self) -> Result<(), NodeError> {
        self.pool.expect_no_fault()?;
        self.pool.store.remove(self.id).map_err(|error| NodeError::unsaved(&self.pool.spec.name, error))?;
        self.pool.entries.lock().set(self.id, None);
        self.pool.ledger.release(self.id);
        Ok(())
    }
}
