//! The source's side of a transfer: data that stays the same for as long as another node reads it.

use std::sync::Arc;

use super::{
    Job, View,
    offered_view::{OfferedView, Since},
    snapshot::made_final,
};
use crate::{
    linux::{self, SysError, filesystem},
    node::{NameLock, Node, NodeError, OpenPool, pools::LockedVolume, threads::Work},
    volume::{AccessType, BadName, Digest, IdType, Selection, Shape, State, Version, Volume, VolumeId, VolumeName},
};

#[derive(Clone, Copy)]
pub struct Offer {
    /// The source, or a temporary snapshot of it.
    pub(super) id: VolumeId,
    pub version: Version,
    pub shape: Shape,
}

/// An offer, with what the other node records beside the data.
pub struct Offered {
    pub offer: Offer,
    pub volume: Arc<Volume>,
    /// The time of the data.
    pub unix_nanos: u64,
}

impl Offered {
    pub(super) fn now(volume: Arc<Volume>) -> Result<Self, NodeError> {
        Ok(Self { offer: Offer::of(&volume)?, volume, unix_nanos: linux::unix_nanos() })
    }
}

impl Offer {
    pub(super) fn of(volume: &Volume) -> Result<Self, NodeError> {
        let version = match volume.state() {
            State::Ready | State::Trimmed(_) if volume.is_snapshot() => Version::of(volume.id),
            State::Offered(version) => *version,
            _ => return Err(in_use()),
        };
        Ok(Self { id: volume.id, version, shape: volume.shape() })
    }

    /// The earlier snapshot of the same volume that has this version, if it is here.
    pub fn base(&self, node: &Node, version: Version) -> Option<VolumeId> {
        let (pool, offered) = node.comparable(self.id).ok()?;
        let of_source =
            Selection { id_type: IdType::Snapshot, start: None, most: usize::MAX, source: offered.origin() };
        pool.ids(&of_source).into_iter().find(|id| Version::of(*id) == version && node.comparable(*id).is_ok())
    }

    /// It takes no lock, so a stage can end the offer.
    pub fn view<'a>(self, node: &'a Node, job: &'a Job, since: Since<'a>) -> impl View + 'a {
        OfferedView { offer: self, node, job, since }
    }
}

pub(super) fn in_use() -> NodeError {
    NodeError::Transfer("its source has come into use".into())
}

fn temporary_name(source: VolumeId, clone: &VolumeName) -> Result<VolumeName, NodeError> {
    let name = format!("for-a-clone-{}", Digest::of(format!("{source}{clone}")));
    name.parse().map_err(|error: BadName| NodeError::CannotCopy(error.to_string()))
}

enum Outcome {
    Offered(Offer),
    /// Its temporary snapshot is not whole yet.
    Waiting(Arc<Volume>),
}

impl Node {
    /// `resuming` is the version of which `clone` has a part.
    pub async fn offer(
        self: &Arc<Self>,
        source: VolumeId,
        clone: &VolumeName,
        resuming: Option<Version>,
    ) -> Result<Offer, NodeError> {
        let name = temporary_name(source, clone)?;
        let attempt = || {
            let (share, name) = (self.pools.slot_of(source).map(|slot| (slot, Work::Change)), name.clone());
            self.exclusively_in(share, name.digest_as(IdType::Snapshot), move |lock| {
                lock.offer(source, &name, resuming)
            })
        };
        let outcome = match attempt().await? {
            Outcome::Waiting(snapshot) => {
                self.await_job(snapshot.id).await;
                attempt().await?
            }
            offered => offered,
        };
        match outcome {
            Outcome::Offered(offer) => Ok(offer),
            Outcome::Waiting(snapshot) => self.expect_ready(&snapshot).and(Err(NodeError::Busy)),
        }
    }

    /// The versions that `Offer::base` finds among a volume's rounds. Touches no disk.
    pub fn bases(&self, volume: VolumeId) -> Vec<Version> {
        self.round_snapshots(volume)
            .iter()
            .filter(|it| it.state().is_comparable())
            .map(|it| Version::of(it.id))
            .collect()
    }

    /// Drops the temporary snapshot, if there is one.
    pub async fn withdraw(self: &Arc<Self>, source: VolumeId, clone: &VolumeName) -> Result<(), NodeError> {
        let (share, name) =
            (self.pools.slot_of(source).map(|slot| (slot, Work::Change)), temporary_name(source, clone)?);
        let digest = name.digest_as(IdType::Snapshot);
        self.exclusively_in(share, digest, move |lock| {
            lock.node.pools.id_of(IdType::Snapshot, &name).map_or(Ok(()), |id| lock.delete(id))
        })
        .await
    }

    /// False once something has written to it behind Berth's back. After a restart, that counts from the first look.
    pub(in crate::node) fn is_as_offered(&self, pool: &OpenPool, id: VolumeId) -> Result<bool, SysError> {
        Ok(self.jobs.is_mark_of_offer(id, pool.devices().write_mark(id)?))
    }
}

impl NameLock {
    /// This is the lock of the temporary snapshot `name`.
    fn offer(&self, source: VolumeId, name: &VolumeName, resuming: Option<Version>) -> Result<Outcome, NodeError> {
        let jobs = &self.node.jobs;
        let mut begun = None;
        if let Some(snapshot) = self.node.pools.id_of(IdType::Snapshot, name).map(|id| self.stored(id)).transpose()? {
            // One that served an earlier volume of this name would give old data.
            let is_current = resuming == Some(Version::of(snapshot.id))
                || jobs.is_unread(snapshot.id)
                || jobs.is_running(snapshot.id);
            match snapshot.state().clone() {
                State::Failed(why) => return snapshot.erase().and(Err(NodeError::CannotCopy(why))),
                _ if is_current => begun = snapshot.resume_here().map_err(made_final)?,
                _ => snapshot.erase()?,
            }
        }
        let snapshot = match begun {
            Some(snapshot) => snapshot,
            None => {
                let lock = self.then(source)?;
                let source = lock.ready(source).map_err(NodeError::of_source)?.into_source()?;
                if source.user.is_none() {
                    return Ok(Outcome::Offered(source.volume.offer_as_it_lies()?.offer));
                }
                let snapshot = self
                    .take_snapshot(source, name, &Default::default(), |snapshot| snapshot.temporary = true)
                    .map_err(made_final)?;
                jobs.mark_unread(snapshot.id);
                snapshot
            }
        };
        if snapshot.state().is_ready() {
            return Ok(Outcome::Offered(self.stored(snapshot.id)?.offer_as_it_lies()?.offer));
        }
        jobs.mark_unread(snapshot.id);
        Ok(Outcome::Waiting(snapshot))
    }
}

impl LockedVolume<'_> {
    pub fn offer_as_it_lies(mut self) -> Result<Offered, NodeError> {
        let (node, mut needs) = (self.node(), self.needs);
        // A filesystem can gain features after `mkfs`, and an earlier release noted none.
        if let (AccessType::Mount(kind), false) = (self.kind, self.is_encrypted()) {
            needs.oldest_kernel =
                filesystem::oldest_kernel(kind, &self.pool.views().open(self.id, false)?, needs.oldest_kernel)?;
        }
        if !self.is_snapshot() && (*self.state() == State::Ready || !node.is_as_offered(&self.pool, self.id)?) {
            let (mark, version) =
                (self.pool.devices().write_mark(self.id)?, Version(u64::from_ne_bytes(linux::random()?)));
            self.change(|volume| (volume.status, volume.needs) = (volume.status.offered(version), needs))?;
            node.jobs.note_offer(self.id, mark);
        }
        Offered::now(Volume { needs, ..Volume::clone(&self) }.into())
    }
}
