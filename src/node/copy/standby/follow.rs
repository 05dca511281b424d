//! The standby's side of a round.
//!
//! One that a volume has asked for stays whole, by way of a journal. One that only serves a move is written in place.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::journal;
use crate::{
    node::{
        Job, NameLock, Node, NodeError, OpenPool, RemoteView,
        copy::{Differences, Start, View, digests::STEP, start::spawn, target::VolumeTarget},
        pools::LockedVolume,
    },
    volume::{
        Base, Bytes, Content, IdType, Owner, Point, Progress, Provisioning, Standby, State, Version, Volume, VolumeId,
    },
};

/// A move that is wanted is asked for more often, even by a kubelet that backs off.
const MOVE_PATIENCE: Duration = Duration::from_secs(150);

/// What an owner has offered.
pub struct Round {
    /// The owner's record.
    pub volume: Volume,
    pub remote: RemoteView,
    pub differences: Differences,
}

impl Round {
    /// The standby's record once the round has ended, but for its content.
    fn record(&self, node: &Node, pool: &OpenPool) -> Result<Volume, NodeError> {
        let Self { volume, remote: RemoteView { shape, .. }, .. } = self;
        let standby = Standby {
            owner: Owner { node: volume.node.clone(), generation: volume.generation() },
            volume_created_unix_nanos: volume.created_unix_nanos,
            content: Content::untouched(Base::Zeros),
        };
        pool.admit(Volume {
            id: volume.id.as_type(IdType::Standby),
            node: node.location.clone(),
            size: volume.size.round_up(pool.disks().step()),
            filesystem_size: shape.filesystem_size,
            needs: shape.needs,
            status: volume.status.of_standby(standby),
            ..volume.clone()
        })
    }
}

impl Node {
    /// Returns once the standby has the round's point. `base` is the point that the controller knew it to have.
    pub async fn follow(self: &Arc<Self>, round: Round, base: Option<Version>) -> Result<(), NodeError> {
        let (id, version, is_round) = (round.volume.id, round.remote.version, round.differences.is_round);
        let begin = move |lock: &NameLock| {
            let pool = lock.node.pools.slot(&round.volume.pool)?.open()?;
            let point = lock.standby_of(&pool, id)?.and_then(|standby| standby.state().standby()?.content.point());
            let is_given_up = |copy: &LockedVolume| {
                matches!(copy.state(), State::Arriving(_)) && lock.node.jobs.is_abandoned(id, MOVE_PATIENCE)
            };
            lock.in_pool(&pool, id)?.filter(is_given_up).map_or(Ok(()), LockedVolume::erase)?;
            match lock.in_pool(&pool, id)? {
                Some(copy) if copy.state().progress().is_none() => {
                    Err(NodeError::Outdated("a copy of it is still here"))
                }
                Some(_) => Err(NodeError::Busy),
                // An order that has come late would take the standby back in time.
                None if point.is_some_and(|it| it.version != version && Some(it.version) != base) => {
                    Err(NodeError::Busy)
                }
                None => Ok(()),
            }?;
            lock.begin_round(&pool, round)
        };
        let follow = async {
            self.exclusively(id, begin).await?;
            self.await_job(id.as_type(IdType::Standby)).await;
            self.exclusively(id, move |lock| lock.standby_with(id, version).map(drop)).await
        };
        // A last round's refusal stays for the move, which can do without a journal.
        follow.await.inspect_err(|error| {
            if is_round {
                self.jobs.note_told(id.as_type(IdType::Standby), error)
            }
        })
    }
}

impl NameLock {
    /// The standby if it is whole as of `version`, or else why it is not.
    pub(in crate::node) fn standby_with(&self, id: VolumeId, version: Version) -> Result<LockedVolume<'_>, NodeError> {
        let (pool, jobs) = (self.node.pools.pool_of(id)?, &self.node.jobs);
        let standby = self.standby_of(&pool, id)?.ok_or(NodeError::Busy)?;
        match standby.content()? {
            content if jobs.is_running(standby.id) => {
                Err(content.progress().map_or(NodeError::Busy, |progress| NodeError::Copying(progress, None)))
            }
            Content::Whole(point) if point.version == version => Ok(standby),
            _ => Err(jobs
                .refusal(standby.id)
                .or_else(|| jobs.why_stopped(standby.id).map(NodeError::Transfer))
                .unwrap_or(NodeError::Busy)),
        }
    }

    /// Starts the job, unless one runs or the standby has the round's point.
    pub(in crate::node) fn begin_round(&self, pool: &Arc<OpenPool>, round: Round) -> Result<(), NodeError> {
        let (jobs, wanted) = (&self.node.jobs, round.record(&self.node, pool)?);
        let mut standby = self.standby_for(pool, &wanted)?;
        jobs.touch(standby.id);
        if jobs.is_running(standby.id) {
            return Ok(());
        }
        jobs.refusal(standby.id).map_or(Ok(()), Err)?;
        match standby.content()? {
            Content::Applying(..) => standby.resume_applying(),
            Content::Whole(point) if point.version == round.remote.version => {
                standby.fit(&wanted)?;
                let Differences { unix_nanos, is_round, .. } = round.differences;
                if !is_round || unix_nanos <= point.unix_nanos {
                    return Ok(());
                }
                // The volume is offered again as it lies, so its data has not changed until then.
                standby.record_round(&wanted, Content::Whole(Point { unix_nanos, ..point }))
            }
            content => standby.fit(&wanted).and_then(|()| standby.start_round(content, round, wanted)),
        }
    }
}

impl LockedVolume<'_> {
    /// Gives the standby its volume's size and provisioning.
    pub(in crate::node) fn fit(&mut self, volume: &Volume) -> Result<(), NodeError> {
        let (pool, mut after) = (self.pool.clone(), Volume::clone(self));
        (after.size, after.settings.provisioning) = (after.size.max(volume.size), volume.settings.provisioning);
        if after == **self {
            return Ok(());
        }
        let hold = pool.book_change(self, &after)?.map_err(|why| NodeError::no_room(&after, why))?;
        self.provide(&after)?.map_err(|error| NodeError::unmade(&after, error))?;
        self.change(|standby| *standby = after).map(|()| hold.keep())
    }

    fn record_round(&mut self, wanted: &Volume, content: Content) -> Result<(), NodeError> {
        self.change(|it| *it = Volume { size: it.size, ..wanted.with_status(wanted.status.holding(content)) })
    }

    fn start_round(mut self, content: Content, round: Round, wanted: Volume) -> Result<(), NodeError> {
        let Round { remote, differences: Differences { bases, unix_nanos, open, .. }, .. } = round;
        let (done, base) = content.start_for(remote.version);
        let view = match base {
            Base::Zeros => open(Start::Zeros),
            Base::Version(version) if bases.contains(&version) => open(Start::Version(version)),
            // Only a thin one's map is sure: that of a thick one comes from a filesystem that may be half written.
            _ if self.settings.provisioning == Provisioning::Thin => {
                open(Start::Content(self.pool.views().open_at_rest(&self)?))
            }
            _ => open(Start::Content(self.pool.views().open(self.id, false)?)),
        };
        // Both nodes must compare in the same steps.
        let progress =
            Progress { version: Some(remote.version), done: Bytes(done.0 / STEP * STEP), total: remote.shape.size };
        let stays_whole = content.point().is_some() && wanted.settings.standby_seconds > 0;
        if !stays_whole {
            self.set_content(Content::Partial(progress, base))?;
        }
        let ending = Ending {
            record: Volume { size: self.size, ..wanted },
            point: Point { version: remote.version, unix_nanos, round_millis: 0 },
            start: Instant::now(),
        };
        spawn(
            self.node(),
            Job::new(self.node(), remote.bandwidth),
            None,
            vec![self.record()],
            move |node, job, all| match stays_whole {
                true => ending.by_way_of_journal(node, job, view, progress),
                false => fill(node, job, &all[0], view).and_then(|()| ending.whole(node, job)),
            },
        );
        Ok(())
    }

    /// For a standby whose journal has not all been applied, as after a crash.
    pub(in crate::node) fn resume_applying(&self) -> Result<(), NodeError> {
        let point = self.content()?.point().ok_or(NodeError::Interrupted)?;
        let ending = Ending { record: Volume::clone(self), point, start: Instant::now() };
        spawn(self.node(), Job::new(self.node(), None), None, vec![self.record()], move |node, job, all| {
            ending.apply(node, job, &all[0])
        });
        Ok(())
    }
}

fn fill(node: &Arc<Node>, job: &Job, standby: &Volume, mut view: Box<dyn View>) -> Result<(), NodeError> {
    let mut target = VolumeTarget::open(node, job, standby)?;
    let rest = target.rest();
    target.verifies = true;
    target.write_side_by_side()?;
    job.copy(view.as_mut(), &mut target, rest).and_then(|()| target.flush())
}

/// What a round leaves in the standby's record.
struct Ending {
    record: Volume,
    point: Point,
    start: Instant,
}

impl Ending {
    fn record(&self, node: &Arc<Node>, job: &Job, content: Content) -> Result<Arc<Volume>, NodeError> {
        let lock = job.lock(node, self.record.id)?;
        let mut standby = lock.stored(self.record.id)?;
        standby.record_round(&self.record, content)?;
        standby.pool.measure(&standby.record());
        if !matches!(content, Content::Applying(..)) {
            lock.drop_journal(standby.id);
        }
        Ok(standby.record())
    }

    fn whole(&self, node: &Arc<Node>, job: &Job) -> Result<(), NodeError> {
        let round_millis = self.start.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
        self.record(node, job, Content::Whole(Point { round_millis, ..self.point })).map(drop)
    }

    fn by_way_of_journal(
        &self,
        node: &Arc<Node>,
        job: &Job,
        mut view: Box<dyn View>,
        progress: Progress,
    ) -> Result<(), NodeError> {
        let (step, version) = (node.pools.pool_of(self.record.id)?.disks().step(), self.point.version);
        let journal = journal::record(&self.record, version, step);
        let mut writer = journal::Writer::new(node, job, &journal, version);
        job.copy(view.as_mut(), &mut writer, 0..progress.total.0)?;
        drop(view);
        if !writer.finish()? {
            return self.whole(node, job);
        }
        self.apply(node, job, &*self.record(node, job, Content::Applying(self.point, progress))?)
    }

    fn apply(&self, node: &Arc<Node>, job: &Job, standby: &Volume) -> Result<(), NodeError> {
        let journal = journal::Reader::open(&*node.pools.pool_of(standby.id)?, standby, self.point.version);
        match journal.and_then(|journal| fill(node, job, standby, Box::new(journal))) {
            Err(damage @ NodeError::CannotCopy(_)) => {
                self.record(node, job, Content::untouched(Base::Unknown)).and(Err(damage))
            }
            other => other.and_then(|()| self.whole(node, job)),
        }
    }
}
