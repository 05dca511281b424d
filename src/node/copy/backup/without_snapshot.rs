//! A backup for which the pool has no room to keep a snapshot. It is read from a view or, with no room for that
//! either, from the volume itself. Neither outlives a crash, so its time is given out only once all is stored.

use std::{iter::zip, ops::Range, sync::Arc, time::Duration};

use nix::errno::Errno;
use tokio_util::task::AbortOnDropHandle;

use super::{
    BackupRequest,
    chunks::{Chunks, StoreTarget},
    describe,
    upload::with_needs_of,
};
use crate::{
    linux::{self, image::Image},
    node::{
        Job, Node, NodeError, Piece, Target, View,
        copy::{
            cut::{self, Plan},
            passes::{self, Mirror, Watch},
            source::expect_formatted,
            start::lost,
        },
    },
    store::{Backup, Beginning, Begun, CHUNK, Fault, StoreError},
    volume::{BackupId, Bytes, IdType, Membership, Moment, Version, Volume, VolumeId},
};

/// What the last pass keeps in memory, so that the freeze waits for no store.
const MOST_HELD: u64 = 64 << 20;
const MOST_LIVE_PASSES: usize = 4;

struct Member<'a> {
    /// The record that its snapshot would have.
    snapshot: Volume,
    target: StoreTarget<'a>,
    /// What the last pass has found changed, and how much more it may keep.
    held: Vec<(u64, Vec<u8>)>,
    room: u64,
}

impl Node {
    pub(super) async fn start_without_snapshot(
        self: &Arc<Self>,
        request: &BackupRequest,
        sources: &[Arc<Volume>],
    ) -> Result<(), NodeError> {
        let (its, sources) = (request.clone(), sources.to_vec());
        let snapshots = self.concurrently(move |node| sources.iter().map(|it| node.unmade(&its, it)).collect()).await;
        let snapshots: Vec<Volume> = snapshots?;
        let backups = zip(request.ids(), snapshots.iter().filter_map(uncut)).collect();
        self.spawn_upload(backups, move |node, job| {
            let outcome = node.send_directly(job, &snapshots).map_err(|error| match error {
                NodeError::Store(StoreError { fault: Fault::Stopped, .. }) => job.why_it_ended(),
                NodeError::Store(ref error) if !error.fault.may_pass() => NodeError::CannotCopy(error.to_string()),
                NodeError::System(error) if error.is(Errno::EIO) => lost(error),
                NodeError::Store(_) => error,
                other => passes::made_final(other),
            });
            // A final error leaves nothing.
            let ids = snapshots.iter().filter_map(|it| Some(&it.backup.as_ref()?.id));
            for id in ids.filter(|_| outcome.as_ref().is_err_and(|error| error.as_final_for_copy().is_some())) {
                let deleted = tokio::runtime::Handle::current().block_on(node.delete_from_store(id));
                deleted.unwrap_or_else(|error| tracing::warn!(%id, %error, "an unfinished backup stays in its store"));
            }
            outcome
        });
        Ok(())
    }

    fn unmade(&self, request: &BackupRequest, source: &Volume) -> Result<Volume, NodeError> {
        let name = if request.is_group { request.name.of_member(&source.name) } else { request.name.clone() };
        expect_formatted(source.needs)?;
        let mut snapshot = source.snapshot(&name, self.pools.pool_of(source.id)?.birth(&self.location)?);
        let (id, name, members) = (snapshot.id, request.name.clone(), request.sources.len());
        snapshot.group = request.is_group.then_some(Membership { id, name, members });
        request.mark(&mut snapshot, source, false);
        self.pools
            .id_of(IdType::Snapshot, &snapshot.name)
            .map_or(Ok(snapshot), |_| Err(NodeError::SnapshotOfAnother(request.name.clone())))
    }

    fn send_directly(self: &Arc<Self>, job: &Job, snapshots: &[Volume]) -> Result<(), NodeError> {
        let room = MOST_HELD / snapshots.len().max(1) as u64;
        let members = snapshots.iter().map(|snapshot| Member::begin(self, job, snapshot, room));
        let Some(mut members) = members.collect::<Result<Option<Vec<_>>, _>>()? else { return Ok(()) };
        let from_views = self.send_views(job, &mut members);
        members.iter().for_each(|member| self.drop_view_of(&member.snapshot));
        let time = from_views?.map_or_else(|| passes::copy_and_cut(self, job, &mut members), Ok)?;
        self.freezer.note_pause(snapshots[0].id, time.pause);
        let mut stored = Vec::new();
        for Member { mut target, held, .. } in members {
            held.into_iter().try_for_each(|(offset, bytes)| target.upload.write(offset, bytes))?;
            stored.push((target.id, target.upload.commit(time.unix_nanos)?));
        }
        for (id, backup) in stored {
            self.note_last_backup(job, &id, &backup, None)?
                .into_iter()
                .for_each(|base| self.drop_if_outdated(job, base));
        }
        Ok(())
    }

    /// `None` if the pool cannot give them all a view.
    fn send_views(self: &Arc<Self>, job: &Job, members: &mut [Member]) -> Result<Option<Moment>, NodeError> {
        let locks = members.iter().map(|member| job.lock(self, member.source())).collect::<Result<Vec<_>, _>>()?;
        let (mut plans, mut sources) = (Vec::new(), Vec::new());
        for (lock, member) in zip(&locks, &*members) {
            let source = lock.ready(member.source())?.into_source()?;
            passes::expect_size(&source, member)?;
            plans.push(Plan { lock, pool: source.volume.pool.clone(), copy: member.snapshot.clone() });
            sources.push(source);
        }
        let Some(time) = cut::views(&plans, sources)? else { return Ok(None) };
        let pools: Vec<_> = plans.into_iter().map(|plan| plan.pool).collect();
        let mut images = Vec::new();
        for (member, pool) in zip(&*members, pools) {
            let (view, source) = (Version::of(member.snapshot.id), member.source());
            let reading = pool.views().dependent_views(source).contains(&view).then(|| self.jobs.read(source, job));
            let image = pool.views().open_view(view, &self.ready(source)?.1)?.ok_or_else(|| lost("it is gone"))?;
            images.push((image, reading));
        }
        drop(locks);
        for (member, (image, _reading)) in zip(members, images) {
            let all = 0..member.size().0;
            job.copy(&mut Chunks { image: &image, changed: None }, &mut member.target, all)?;
        }
        Ok(Some(time))
    }
}

fn uncut(snapshot: &Volume) -> Option<Backup> {
    describe(snapshot).map(|backup| Backup { created_unix_nanos: 0, ..backup })
}

impl<'a> Member<'a> {
    /// What an earlier job has stored is not sent again. `None` if that one has stored all.
    fn begin(node: &'a Node, job: &Job, snapshot: &Volume, room: u64) -> Result<Option<Self>, NodeError> {
        let (id, backup): (BackupId, _) =
            snapshot.backup.as_ref().map(|note| note.id.clone()).zip(uncut(snapshot)).ok_or(NodeError::Interrupted)?;
        let (store, source) = (node.backups.stores.get(&id.store)?, backup.source);
        let backup = with_needs_of(backup, &node.pools.pool_of(source)?.views().open(source, false)?);
        let version = store.uncut_version(&backup, &job.stop)?.unwrap_or(Version(u64::from_ne_bytes(linux::random()?)));
        Ok(match store.begin(Beginning { backup, version, base: None, was_begun: false }, &job.stop)? {
            Begun::Whole(_) => None,
            Begun::Unfinished(upload) => {
                let target = StoreTarget { node, id, source, upload };
                Some(Self { snapshot: snapshot.clone(), target, held: Vec::new(), room })
            }
        })
    }
}

/// Tells `watch` how long each chunk has taken to read.
struct Watched<'a>(Chunks<'a>, Watch<'a>);

impl View for Watched<'_> {
    fn read(&mut self, range: Range<u64>, sink: crate::node::Sink) -> Result<(), NodeError> {
        let (Self(chunks, watch), mut since) = (self, std::time::Instant::now());
        chunks.read(range, &mut |piece: Piece| {
            watch(since.elapsed())?;
            sink(piece).map(|()| since = std::time::Instant::now())
        })
    }
}

impl Mirror for Member<'_> {
    fn source(&self) -> VolumeId {
        self.target.source
    }

    fn size(&self) -> Bytes {
        self.snapshot.size
    }

    /// Again while that sends more than the last pass could keep.
    fn live_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError> {
        let (all, unwatched): (_, Watch) = (0..self.size().0, &mut |_| Ok(()));
        self.room += self.held.drain(..).count() as u64 * CHUNK;
        self.target.upload.keep_indexes()?;
        job.copy(&mut Watched(Chunks { image, changed: None }, watch), &mut self.target, all.clone())?;
        for _ in 1..MOST_LIVE_PASSES {
            self.target.upload.keep_indexes()?;
            let is_idle = self.target.node.uses.of(self.source()).is_empty();
            if self.target.upload.take_sent_chunks() * CHUNK <= self.room || is_idle {
                break;
            }
            job.copy(&mut Watched(Chunks { image, changed: None }, unwatched), &mut self.target, all.clone())?;
        }
        Ok(self.target.upload.keep_indexes()?)
    }

    fn frozen_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError> {
        let (longest, its): (Duration, _) = (self.target.node.freezer.longest, job.clone());
        let _deadline = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(longest).await;
            its.cancel("it would keep the volume frozen for longer than --longest-freeze; free space in the pool for a snapshot");
        }));
        let all = 0..self.size().0;
        job.copy(&mut Watched(Chunks { image, changed: None }, watch), self, all)
    }
}

/// Under the freeze.
impl Target for Member<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        match self.room.checked_sub(CHUNK) {
            _ if self.target.upload.has(offset, bytes) => Ok(()),
            Some(room) => {
                self.room = room;
                self.held.push((offset, bytes.to_vec()));
                Ok(())
            }
            None => self.target.write(offset, bytes),
        }
    }

    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        self.target.zero(range)
    }

    fn checkpoint(&mut self, _: u64) -> Result<(), NodeError> {
        Ok(())
    }
}
