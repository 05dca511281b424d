//! Starts and resumes the job that fills a copy, and waits for it on behalf of a caller.

use std::{sync::Arc, time::Duration};

use nix::errno::Errno;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    Bandwidth, Job, Offer, Since, Target, View,
    digests::{ChangedBlocks, Digests},
    passes,
    target::VolumeTarget,
};
use crate::{
    linux::image::Image,
    node::{NameLock, Node, NodeError, OpenPool, pools::LockedVolume},
    volume::{Progress, Shape, Version, Volume, VolumeId},
};

/// Well under the sidecars' time-outs.
const COPY_WAIT: Duration = Duration::from_secs(5);

/// What another node has offered, or a store holds.
pub struct RemoteView {
    pub shape: Shape,
    pub version: Version,
    pub view: Box<dyn View>,
    pub bandwidth: Option<Arc<Bandwidth>>,
    /// The job waits for one of these.
    pub turns: Option<Arc<Semaphore>>,
    /// Stops the job, for a view that must hear of that.
    pub stop: Option<CancellationToken>,
    /// Whether each write is read back from the disk.
    pub is_read_back: bool,
}

/// How to get only a part of a `RemoteView`, from a node that can send that.
pub struct Differences {
    /// The versions that the node can list the changes since.
    pub bases: Vec<Version>,
    /// The time that the offered data is as of.
    pub unix_nanos: u64,
    /// No pod waits for it.
    pub is_round: bool,
    pub open: Box<dyn FnOnce(Start) -> Box<dyn View> + Send>,
}

/// What the target of a transfer starts as.
pub enum Start {
    Zeros,
    Version(Version),
    /// Anything. Both nodes read all that they have, and compare digests.
    Content(Image),
}

/// Within one node, where the copy's pool lets a few run at once.
pub(super) fn spawn_local(node: &Arc<Node>, copies: Vec<Arc<Volume>>, work: impl Fill) {
    let slot = copies.first().and_then(|copy| node.pools.slot_of(copy.id));
    spawn(node, Job::new(node, None), slot.map(|slot| slot.threads.copies.clone()), copies, work);
}

/// It also runs for a job that was stopped while it waited, which may have a failure to record.
pub(super) trait Fill:
    FnOnce(&Arc<Node>, &Job, &[Arc<Volume>]) -> Result<(), NodeError> + Send + 'static
{
}
impl<T: FnOnce(&Arc<Node>, &Job, &[Arc<Volume>]) -> Result<(), NodeError> + Send + 'static> Fill for T {}

pub(super) fn spawn(
    node: &Arc<Node>,
    job: Job,
    turns: Option<Arc<Semaphore>>,
    copies: Vec<Arc<Volume>>,
    work: impl Fill,
) {
    let (node, span, stop) = (node.clone(), tracing::Span::current(), job.stop.clone());
    copies.iter().for_each(|copy| node.jobs.begin(copy.id, &job));
    let run = move || {
        let (_entered, failure) = (span.enter(), work(&node, &job, &copies).err().map(Arc::new));
        for id in copies.iter().map(|copy| copy.id) {
            match &failure {
                None => tracing::info!(%id, "the copy is whole"),
                Some(error) => tracing::warn!(%id, %error, "the copy has stopped"),
            }
            node.jobs.end(id, failure.clone());
            node.pools.note_change(id);
        }
        node.announce_change();
    };
    tokio::spawn(async move {
        let _turn = match turns {
            Some(turns) => stop.run_until_cancelled(turns.acquire_owned()).await,
            None => None,
        };
        tokio::task::spawn_blocking(run).await
    });
}

impl LockedVolume<'_> {
    pub fn start_transfer(&self, remote: RemoteView) -> Arc<Volume> {
        let RemoteView { mut view, bandwidth, turns, stop, is_read_back, .. } = remote;
        let mut job = Job::new(self.node(), bandwidth);
        job.stop = stop.unwrap_or(job.stop);
        spawn(self.node(), job, turns, vec![self.record()], move |node, job, copies| {
            let mut target = VolumeTarget::open(node, job, &copies[0])?;
            let rest = target.rest();
            target.verifies = is_read_back;
            // Reading back already takes all that the disk has.
            if !is_read_back {
                target.write_side_by_side()?;
            }
            job.copy(view.as_mut(), &mut target, rest).and_then(|()| target.commit(None))
        });
        self.record()
    }

    /// For a copy that is cut, from its own view or from a snapshot on this node.
    pub(super) fn start_local_job(&self) -> Arc<Volume> {
        match self.state().progress() {
            None => {}
            Some(progress) if progress.version == Some(Version::of(self.id)) => {
                spawn_local(self.node(), vec![self.record()], |node, job, copies| {
                    copy_view(node, job, &copies[0]).or_else(|error| give_up(node, job, &copies[0], error))
                });
            }
            Some(_) => spawn_local(self.node(), vec![self.record()], |node, job, copies| {
                let mut target = VolumeTarget::open(node, job, &copies[0])?;
                let (_, snapshot) = node.ready(copies[0].source.ok_or(NodeError::Interrupted)?)?;
                let rest = target.rest();
                job.copy(&mut Offer::of(&snapshot)?.view(node, job, Since::Zeros), &mut target, rest)
                    .and_then(|()| target.commit(None))
            }),
        }
        self.record()
    }

    /// Goes on with a copy whose source is on this node. `None`, with the copy erased, if it has to start afresh.
    pub fn resume_here(self) -> Result<Option<Arc<Volume>>, NodeError> {
        let node = self.node();
        node.jobs.touch(self.id);
        let Some(Progress { version, done, total }) =
            self.state().progress().filter(|_| !node.jobs.is_running(self.id))
        else {
            return Ok(Some(self.record()));
        };
        let copy = self.unless_hopeless()?;
        copy.pool.expect_no_fault()?;
        let source = copy.source.and_then(|source| node.ready(source).ok()).map(|(_, source)| source);
        let is_from = |id| version == Some(Version::of(id));
        if is_from(copy.id) || source.as_ref().is_some_and(|source| source.is_snapshot() && is_from(source.id)) {
            copy.start_local_job();
        } else if version.is_none() && done.0 > 0 && source.is_some_and(|source| source.size == total) {
            passes::start(node, vec![copy.record()]);
        } else {
            tracing::info!("the source may have changed, so the copy starts afresh");
            return copy.erase().map(|()| None);
        }
        tracing::info!(%done, "the copy goes on");
        Ok(Some(copy.record()))
    }

    /// Erases a copy whose job has found that it cannot be finished, and says why.
    pub fn unless_hopeless(self) -> Result<Self, NodeError> {
        match self.node().jobs.refusal(self.id) {
            Some(refusal) => self.erase().and(Err(refusal)),
            None => Ok(self),
        }
    }
}

fn copy_view(node: &Arc<Node>, job: &Job, copy: &Volume) -> Result<(), NodeError> {
    let (mut target, view) = (VolumeTarget::open(node, job, copy)?, Version::of(copy.id));
    let (source, rest) = (copy.source.ok_or(NodeError::Interrupted)?, target.rest());
    if !rest.is_empty() {
        let pool = node.pools.pool_of(source)?;
        let _reading = pool.views().dependent_views(source).contains(&view).then(|| node.jobs.read(source, job));
        // Whoever cancelled it before now has not waited for it, and is dropping the view.
        job.expect_wanted()?;
        let record = pool.records(source..=source).pop();
        let image = pool.views().open_view(view, record.as_deref().unwrap_or(copy))?;
        let mut image = image
            .filter(|image| image.length().is_ok_and(|length| length >= rest.end))
            .ok_or_else(|| lost("it is gone"))?;
        // Those of the part before a crash are lost with it, and a comparison then reads the snapshot.
        if copy.is_snapshot() && rest.start == 0 {
            let digests = Digests::draft(&target.pool.views().digest_file(copy.id), rest.end)?;
            job.copy(
                &mut ChangedBlocks { image: &image, digests: &digests, watch: &mut |_| Ok(()) },
                &mut target,
                rest.clone(),
            )?;
            digests.keep()?;
        } else {
            job.copy(&mut image, &mut target, rest.clone())?;
        }
        target.checkpoint(rest.end)?;
    }
    // First, so that whoever finds the copy whole finds the view's room free.
    node.drop_view_of(copy);
    target.commit(None)
}

pub(super) fn lost(how: impl ToString) -> NodeError {
    NodeError::CannotCopy(format!("the view of its moment is lost: {}", how.to_string()))
}

/// A snapshot's time has been given out, so it is never cut again. A clone is erased by its next call.
fn give_up(node: &Arc<Node>, job: &Job, copy: &Volume, error: NodeError) -> Result<(), NodeError> {
    let error = match error {
        // As when a thick volume has overwritten more than its view can hold.
        NodeError::System(error) if error.is(Errno::EIO) => lost(error),
        other => other,
    };
    let why = match error.as_final_for_copy() {
        Some(NodeError::CannotCopy(why)) => why,
        Some(other) => other.to_string(),
        None => {
            // A view that is a device would keep a failed disk from being unmounted.
            if node.source_with_view_device(copy).is_some_and(|(_, pool)| pool.has_failed()) {
                node.drop_view_of(copy);
            }
            return Err(error);
        }
    };
    if copy.is_snapshot() {
        // The job may have been cancelled, and this must still be recorded.
        let lock = if job.stop.is_cancelled() { Job::new(node, None) } else { job.clone() }.lock(node, copy.id)?;
        let noted = lock.stored(copy.id).and_then(|mut it| it.set_status(it.status.failed(why.clone())));
        noted.inspect_err(|_| node.drop_view_of(copy))?;
    }
    node.drop_view_of(copy);
    Err(match error {
        _ if copy.is_snapshot() => NodeError::SnapshotFailed(why),
        NodeError::CannotCopy(_) => NodeError::CannotCopy(format!("{why}; ask again, to start afresh")),
        other => other,
    })
}

impl Node {
    fn source_pool(&self, copy: &Volume) -> Option<(VolumeId, Arc<OpenPool>)> {
        copy.source.and_then(|source| Some((source, self.pools.last_opened_of(source)?)))
    }

    /// The source and its pool, if the view of `copy` holds the source's device.
    fn source_with_view_device(&self, copy: &Volume) -> Option<(VolumeId, Arc<OpenPool>)> {
        let holds =
            |(source, pool): &(_, Arc<OpenPool>)| pool.views().dependent_views(*source).contains(&Version::of(copy.id));
        self.source_pool(copy).filter(holds)
    }

    pub(in crate::node) fn drop_view_of(self: &Arc<Self>, copy: &Volume) {
        let Some((source, pool)) = self.source_pool(copy) else { return };
        let held_device = self.source_with_view_device(copy).is_some();
        if let Err(error) = pool.views().drop_view(Version::of(copy.id)) {
            tracing::warn!(%error, "a view stays until its copy is deleted, or the pool is next opened");
        }
        if held_device && self.uses.of(source).is_empty() {
            // The view has kept an unstage from detaching it.
            let (node, detach) =
                (self.clone(), move |lock: &NameLock| lock.stored(source).map(|it| it.stack().detach_unused()));
            tokio::spawn(async move { node.exclusively(source, detach).await });
        }
    }

    /// For a while, so that a short copy takes one call.
    pub(in crate::node) async fn await_job(&self, id: VolumeId) {
        let _ = tokio::time::timeout(COPY_WAIT, self.revisions().wait_for(|_| !self.jobs.is_running(id))).await;
    }

    pub(in crate::node) async fn await_whole(self: &Arc<Self>, volume: Arc<Volume>) -> Result<Arc<Volume>, NodeError> {
        let id = volume.id;
        if volume.state().progress().is_none() {
            return Ok(volume);
        }
        self.await_job(id).await;
        let look = move |lock: &NameLock| {
            let copy = lock.stored(id)?.unless_hopeless()?;
            copy.state().progress().map_or(Ok(()), |_| lock.node.expect_ready(&copy)).map(|()| copy.record())
        };
        match self.exclusively(id, look).await {
            // Another call has started it afresh, under a new id.
            Err(NodeError::NotFound(_)) => Err(NodeError::Busy),
            other => other,
        }
    }
}
