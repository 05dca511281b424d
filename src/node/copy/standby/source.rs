//! The owner's side of a round: a temporary snapshot to send, and the last one as its base.

use std::{sync::Arc, time::Duration};

use crate::{
    node::{NameLock, Node, NodeError, Offered, OpenPool, copy::snapshot::made_final},
    volume::{
        AccessType, Bytes, Generation, IdType, ParameterError, Provisioning, Selection, Settings, SnapshotParameters,
        State, Version, Volume, VolumeId, VolumeName, show_duration,
    },
};

/// A move's last round is asked for more often than this.
const OFFER_REST: Duration = Duration::from_secs(10);
/// In bytes a second. Any disk that a database runs on is read faster.
const SLOWEST_READ: u128 = 100 << 20;

/// What a standby has so far.
#[derive(Clone, Copy)]
pub struct Held {
    /// That of its point, or else the one that it has a part of.
    pub version: Option<Version>,
    pub point_unix_nanos: Option<u64>,
}

/// The base has one, and the next snapshot gets the other.
fn names(volume: VolumeId) -> [VolumeName; 2] {
    ["for-a-round-a", "for-a-round-b"].map(|purpose| VolumeName::serving(purpose, volume))
}

/// The volume that `snapshot` serves a round of.
pub fn served_by(snapshot: &Volume) -> Option<VolumeId> {
    snapshot.source.filter(|source| snapshot.temporary && names(*source).contains(&snapshot.name))
}

/// All that was durable before this is in it. Its own time is later: LVM lets the writer go on before it answers.
fn point_of(snapshot: &Volume) -> u64 {
    snapshot.created_unix_nanos.saturating_sub(u64::from(snapshot.pause_micros.unwrap_or_default()) * 1000)
}

impl Node {
    /// A standby that the volume has already is always feasible, so going back cannot fail.
    pub(in crate::node) fn check_standby(
        &self,
        pool: &OpenPool,
        volume: &Volume,
        before: &Settings,
    ) -> Result<(), ParameterError> {
        let (every, longest) = (volume.settings.standby_every(), self.freezer.longest);
        let refuse = |why: String| Err(ParameterError::new("standbyEvery", &show_duration(every), why, "0"));
        let lack = || format!("the pool \"{}\" has neither reflinks nor a linear mapping", volume.pool);
        let largest = Bytes((longest.as_millis() * SLOWEST_READ / 1000).try_into().unwrap_or(u64::MAX));
        if every.is_zero() || before.standby_seconds > 0 {
            Ok(())
        } else if volume.is_pinned() {
            refuse("the volume is pinned to its node, so no other could use a standby; that takes failover=durability or availability".into())
        } else if pool.views().cuts_views() {
            Ok(())
        } else if volume.kind == AccessType::Block {
            refuse(format!("{}, and nothing else can hold a block volume still", lack()))
        } else if volume.size > largest {
            refuse(format!(
                "{}, so each round would read the volume while it is frozen, and --longest-freeze={} allows that up to {}",
                lack(),
                humantime::format_duration(longest),
                largest.round_down(Bytes::FINEST_STEP)
            ))
        } else {
            Ok(())
        }
    }

    /// Touches no disk.
    pub(in crate::node) fn round_snapshots(&self, volume: VolumeId) -> Vec<Arc<Volume>> {
        let Some(pool) = self.pools.last_opened_of(volume) else { return Vec::new() };
        let ids = names(volume).map(|name| VolumeId::range_of(IdType::Snapshot, name.digest_as(IdType::Snapshot)));
        ids.into_iter().flat_map(|ids| pool.records(ids)).filter(|it| served_by(it) == Some(volume)).collect()
    }

    /// Whether it serves a volume that has left or was deleted. Touches no disk.
    pub(in crate::node) fn is_outdated_round(&self, snapshot: &Volume) -> bool {
        served_by(snapshot).zip(self.pools.last_opened_of(snapshot.id)).is_some_and(|(volume, pool)| {
            pool.ids(&Selection { id_type: IdType::Volume, start: Some(volume), most: 1, source: None }) != [volume]
        })
    }

    /// Whether it stays however long the next round is in coming. Touches no disk.
    pub(in crate::node) fn is_base_of_standby(&self, snapshot: &Volume) -> bool {
        self.seconds_between_rounds(snapshot) > 0
    }

    /// 0 unless it serves a volume that asks for a standby. Touches no disk.
    pub(in crate::node) fn seconds_between_rounds(&self, snapshot: &Volume) -> u64 {
        let volume = served_by(snapshot).and_then(|id| self.pools.last_record(id));
        volume.map_or(0, |volume| volume.settings.standby_seconds)
    }

    /// Offers a snapshot that is newer than `held`.
    pub async fn cut_round(
        self: &Arc<Self>,
        id: VolumeId,
        generation: Generation,
        held: Held,
    ) -> Result<Offered, NodeError> {
        let _turn = self.rounds.acquire(id.name_digest()).await.ok_or(NodeError::Busy)?;
        let look = move |node: &Arc<Node>| {
            let (pool, volume) = node.ready(id)?;
            volume.status.allows_release(generation).then_some(()).ok_or(NodeError::ChangingHands)?;
            Ok((pool.views().sharing_provisioning(&volume), volume))
        };
        let (sharing, volume) = self.inspect("a round", Some(id), look).await?;
        // No snapshot could be compared with that.
        if held.version.is_some_and(|version| *volume.state() == State::Offered(version)) {
            match self.exclusively(id, move |lock| lock.ready(id)?.release(generation)).await {
                Err(NodeError::InUse(_)) => {}
                other => return other,
            }
        }
        let is_held = |it: &Volume| held.version == Some(Version::of(it.id));
        let (base, others): (Vec<_>, Vec<_>) =
            self.round_snapshots(id).into_iter().partition(|it| is_held(it) && held.point_unix_nanos.is_some());
        // Several controllers ask for one round, and each asks again for as long as it lasts.
        let is_newer = |it: &Volume| match held.point_unix_nanos {
            Some(time) => point_of(it) > time,
            // Not the base of another standby, which may be as old as its interval.
            None => self.jobs.is_unread(it.id) || self.jobs.is_being_read(it.id),
        };
        let begun = others.iter().filter(|it| !it.state().is_comparable() || is_held(it) || is_newer(it));
        let begun = begun.filter(|it| !self.jobs.is_missed(it.id));
        let snapshot = match begun.max_by_key(|it| (is_held(it), it.created_unix_nanos)) {
            Some(begun) => begun.clone(),
            None if matches!(volume.state(), State::Offered(_)) && !self.jobs.is_abandoned(id, OFFER_REST) => {
                return Err(NodeError::Busy);
            }
            None => {
                self.erase_round_snapshots(others).await?;
                self.cut_beside(id, base, sharing == Some(Provisioning::Thick)).await.map_err(made_final)?
            }
        };
        self.await_job(snapshot.id).await;
        let Offered { offer, volume: snapshot, .. } =
            self.exclusively(snapshot.id, move |lock| lock.offer_round(snapshot.id)).await?;
        // Read after the cut, so that it is no older than the data.
        let (_, volume) = self.inspect("a round", Some(id), look).await?;
        Ok(Offered { offer, volume, unix_nanos: point_of(&snapshot) })
    }

    /// The cheapest for later rounds comes first: a snapshot beside the base, one in its place, a thin copy.
    async fn cut_beside(
        self: &Arc<Self>,
        id: VolumeId,
        base: Vec<Arc<Volume>>,
        must_be_thick: bool,
    ) -> Result<Arc<Volume>, NodeError> {
        let [first, second] = names(id);
        let name = if base.iter().any(|base| base.name == first) { &second } else { &first };
        let cut = |is_thin| async move {
            let parameters = SnapshotParameters { is_thin, store: None };
            let outcome = self.cut_snapshot(name.clone(), Some(id), parameters, |it| it.temporary = true).await;
            // Also one whose cut comes last, and is still to come.
            self.round_snapshots(id).iter().filter(|it| it.name == *name).for_each(|it| self.jobs.mark_unread(it.id));
            outcome
        };
        let lacks_room = |outcome: &Result<_, _>| matches!(outcome, Err(NodeError::NoRoom { .. }));
        let mut outcome = cut(!must_be_thick).await;
        if lacks_room(&outcome) && !base.is_empty() {
            self.erase_round_snapshots(base).await?;
            outcome = cut(!must_be_thick).await;
        }
        if lacks_room(&outcome) && must_be_thick { cut(true).await } else { outcome }
    }

    /// Frees what is older than the point that the standby has now, or everything if there is to be no standby.
    pub async fn end_round(self: &Arc<Self>, id: VolumeId, point: Option<Version>) -> Result<(), NodeError> {
        let _turn = self.rounds.acquire(id.name_digest()).await.ok_or(NodeError::Busy)?;
        let mut all = self.round_snapshots(id);
        let base = all.iter().find(|it| point == Some(Version::of(it.id))).cloned();
        if let Some(id) = base.as_ref().map(|base| base.id)
            && let Err(error) = self.exclusively(id, move |lock| lock.trim_base(id)).await
        {
            tracing::warn!(%id, %error, "a round's base was not trimmed, so its volume's writes are slower");
        }
        all.retain(|it| {
            point.is_none() || base.as_ref().is_some_and(|base| it.created_unix_nanos < base.created_unix_nanos)
        });
        // Of the controllers that end a round, only the first finds any.
        let is_news = !all.is_empty();
        self.erase_round_snapshots(all).await?;
        if let Some(base) = base.filter(|_| is_news)
            && let Err(error) = self.defragment(id, base).await
        {
            tracing::warn!(%error, "the volume was not defragmented, so its rounds are slower");
        }
        Ok(())
    }

    async fn erase_round_snapshots(self: &Arc<Self>, snapshots: Vec<Arc<Volume>>) -> Result<(), NodeError> {
        for id in snapshots.iter().map(|snapshot| snapshot.id) {
            self.exclusively(id, move |lock| lock.erase_round_snapshot(id)).await?;
        }
        Ok(())
    }
}

impl NameLock {
    fn offer_round(&self, id: VolumeId) -> Result<Offered, NodeError> {
        let snapshot = self.stored(id)?;
        match snapshot.state().clone() {
            State::Failed(why) => snapshot.erase().and(Err(NodeError::CannotCopy(why))),
            State::Ready => {
                self.node.jobs.touch(id);
                snapshot.offer_as_it_lies()
            }
            // The standby has it, as a controller that lags behind is yet to learn.
            State::Trimmed(_) => Offered::now(snapshot.record()),
            _ => {
                self.node.jobs.mark_unread(id);
                snapshot.resume_here().map_err(made_final).and(Err(NodeError::Busy))
            }
        }
    }

    /// A standby that has stalled in its reading does not keep it.
    pub(in crate::node) fn erase_round_snapshot(&self, id: VolumeId) -> Result<(), NodeError> {
        if let Some(snapshot) = self.stored(id).ok().filter(|it| it.has_readers()) {
            snapshot.cancel_copies("its round is no longer wanted")?;
        }
        self.delete(id)
    }
}
