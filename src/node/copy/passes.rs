//! Copies a source that has no view. The cut comes last: most is copied while the writer runs, with no lock held,
//! and the freeze lasts only for finding what has changed since.

use std::{
    iter::zip,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Job, Target, View,
    cut::moment,
    digests::{ChangedBlocks, Digests},
    source::{Source, WriteMarks, marks, written_under_freeze},
    start::spawn_local,
    target::VolumeTarget,
};
use crate::{
    linux::{self, BlockMap, image::Image},
    node::{Node, NodeError, OpenPool},
    volume::{Bytes, Moment, Volume, VolumeId},
};

/// A source can be staged or unstaged during a pass, which then does not count.
const MOST_ROUNDS: usize = 3;

/// Is told how long each step's reading took, and may end the pass.
pub type Watch<'a> = &'a mut (dyn FnMut(Duration) -> Result<(), NodeError> + Send);

/// A target that each pass makes equal to its source.
pub trait Mirror {
    fn source(&self) -> VolumeId;
    fn size(&self) -> Bytes;
    /// While the writer runs. It leaves nothing for the freeze to finish.
    fn live_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError>;
    fn frozen_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError>;
}

struct Member<'a> {
    source: VolumeId,
    target: VolumeTarget<'a>,
    /// Of what the target holds.
    digests: Digests,
}

/// A source as a pass found it at its start.
struct Before {
    pool: Arc<OpenPool>,
    volume: Arc<Volume>,
    is_mounted: bool,
    is_idle: bool,
    is_unfreezable: bool,
    marks: WriteMarks,
    used: Option<BlockMap>,
}

pub fn start(node: &Arc<Node>, copies: Vec<Arc<Volume>>) {
    spawn_local(node, copies, |node, job, copies| run(node, job, copies).map_err(made_final));
}

pub fn made_final(error: NodeError) -> NodeError {
    match error {
        NodeError::NotFound(_) => NodeError::CannotCopy("its source was deleted; choose another".into()),
        NodeError::System(_) => NodeError::cannot_copy(error),
        NodeError::Unsaved { .. } | NodeError::Damaged(_) => NodeError::CannotCopy(error.to_string()),
        other => other,
    }
}

pub fn copy_and_cut(node: &Arc<Node>, job: &Job, members: &mut [impl Mirror]) -> Result<Moment, NodeError> {
    let _reading: Vec<_> = members.iter().map(|member| node.jobs.read(member.source(), job)).collect();
    let mut rounds = (0..MOST_ROUNDS).filter_map(|_| round(node, job, members).transpose());
    rounds.next().unwrap_or_else(|| Err(written_under_freeze()))
}

pub fn expect_size(source: &Source, mirror: &impl Mirror) -> Result<(), NodeError> {
    let expanded = || NodeError::Transfer("its source was expanded, so it starts afresh".into());
    (source.volume.size == mirror.size()).then_some(()).ok_or_else(expanded)
}

fn run(node: &Arc<Node>, job: &Job, copies: &[Arc<Volume>]) -> Result<(), NodeError> {
    let mut members = copies.iter().map(|copy| Member::open(node, job, copy)).collect::<Result<Vec<_>, _>>()?;
    let time = copy_and_cut(node, job, &mut members)?;
    members.into_iter().try_for_each(|Member { target, digests, .. }| {
        target.copy.is_snapshot().then(|| digests.keep()).transpose()?;
        node.freezer.note_pause(target.copy.id, time.pause);
        target.commit(Some(time))
    })
}

/// Returns `None` if it takes another round.
fn round(node: &Arc<Node>, job: &Job, members: &mut [impl Mirror]) -> Result<Option<Moment>, NodeError> {
    let longest = node.freezer.longest;
    let ids: Vec<_> = members.iter().map(Mirror::source).collect();
    let mut before =
        with_sources(node, job, &ids, |sources| sources.iter().map(Before::of).collect::<Result<Vec<_>, _>>())?;
    // They stay open to the end, or a logical volume could be deactivated, and count its writes afresh.
    let (mut images, mut left) = (Vec::new(), longest);
    for (member, before) in zip(&mut *members, &mut before) {
        let views = before.pool.views();
        let mut image =
            if before.is_idle { views.open_at_rest(&before.volume)? } else { views.open(member.source(), false)? };
        if !before.is_idle {
            image.keep_to(before.used.take())?;
        }
        member.live_pass(job, &image, &mut |reading| before.watch(reading, &mut left, longest))?;
        images.push(image);
    }

    with_sources(node, job, &ids, |sources| {
        zip(sources, &*members).try_for_each(|(source, member)| expect_size(source, member))?;
        let can_catch_up = |(source, before): (&Source, &Before)| source.mount.is_some() && before.is_mounted;
        let start = Instant::now();
        let frozen = sources.iter().map(Source::freeze).collect::<Result<Vec<_>, _>>()?;
        let (frozen_marks, time, mut left) = (marks(sources)?, linux::unix_nanos(), longest);
        for (((member, image), (source, before)), now) in
            zip(zip(zip(&mut *members, &mut images), zip(sources, &before)), &frozen_marks)
        {
            match *now == before.marks {
                true => {}
                false if can_catch_up((source, before)) => {
                    image.keep_to(source.used_blocks())?;
                    member.frozen_pass(job, image, &mut |reading| before.watch(reading, &mut left, longest))?
                }
                false if before.is_unfreezable && source.is_unfreezable => return Err(before.written_to()),
                false => return Ok(None),
            }
        }
        if marks(sources)? != frozen_marks {
            return Err(written_under_freeze());
        }
        let is_any_mounted = sources.iter().any(|source| source.mount.is_some());
        drop(frozen);
        Ok(Some(moment(if is_any_mounted { sources } else { &[] }, time, start)))
    })
}

fn with_sources<T>(
    node: &Arc<Node>,
    job: &Job,
    ids: &[VolumeId],
    work: impl FnOnce(&[Source]) -> Result<T, NodeError>,
) -> Result<T, NodeError> {
    // A group's members are in the order of their sources' ids, so two groups cannot wait for each other.
    let locks = ids.iter().map(|id| job.lock(node, *id)).collect::<Result<Vec<_>, _>>()?;
    work(&zip(&locks, ids).map(|(lock, id)| lock.ready(*id)?.into_source()).collect::<Result<Vec<_>, _>>()?)
}

impl<'a> Member<'a> {
    fn open(node: &'a Arc<Node>, job: &'a Job, copy: &'a Volume) -> Result<Self, NodeError> {
        let target = VolumeTarget::open(node, job, copy)?;
        let (views, total) = (target.pool.views(), target.progress.total.0);
        let digests = Digests::draft(&views.digest_file(copy.id), total)?;
        // What an earlier job has written need not be written again.
        if target.progress.done.0 > 0 {
            let mut written =
                ChangedBlocks { image: &views.open(copy.id, false)?, digests: &digests, watch: &mut |_| Ok(()) };
            written.read(0..total, &mut |_| job.expect_wanted())?;
        }
        Ok(Self { source: copy.source.ok_or(NodeError::Interrupted)?, target, digests })
    }
}

impl Mirror for Member<'_> {
    fn source(&self) -> VolumeId {
        self.source
    }

    fn size(&self) -> Bytes {
        self.target.progress.total
    }

    fn live_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError> {
        self.frozen_pass(job, image, watch)?;
        self.target.checkpoint(self.size().0)
    }

    fn frozen_pass(&mut self, job: &Job, image: &Image, watch: Watch) -> Result<(), NodeError> {
        let all = 0..self.target.progress.total.0;
        job.copy(&mut ChangedBlocks { image, digests: &self.digests, watch }, &mut self.target, all)
    }
}

impl Before {
    fn of(source: &Source) -> Result<Self, NodeError> {
        Ok(Self {
            pool: source.volume.pool.clone(),
            volume: source.volume.record(),
            is_mounted: source.mount.is_some(),
            is_idle: source.user.is_none(),
            is_unfreezable: source.is_unfreezable,
            marks: source.marks()?,
            used: source.used_blocks(),
        })
    }

    /// Gives up as soon as the cut is known to be out of reach. `left` is what remains of the longest freeze.
    fn watch(&self, reading: Duration, left: &mut Duration, longest: Duration) -> Result<(), NodeError> {
        if self.is_mounted {
            let why = || {
                format!(
                    "reading it takes longer than the {} that --longest-freeze allows, and {}; raise that, or stop its workload first",
                    humantime::format_duration(longest),
                    self.lack()
                )
            };
            *left = left.checked_sub(reading).ok_or_else(|| NodeError::CannotCopy(why()))?;
        } else if self.is_unfreezable && self.pool.devices().write_mark(self.volume.id)? != self.marks.1 {
            return Err(self.written_to());
        }
        Ok(())
    }

    fn lack(&self) -> String {
        format!("the pool \"{}\" has no reflinks, or no room or means to hold its data still", self.volume.pool)
    }

    fn written_to(&self) -> NodeError {
        let lack = self.lack();
        NodeError::CannotCopy(format!(
            "it was written to during the copy, as a block device that cannot be frozen, and {lack}; pause its writer first"
        ))
    }
}
