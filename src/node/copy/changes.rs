//! The ranges of a snapshot that hold data, or that differ from an earlier one's. They err only towards more.

use std::{ops::Range, sync::Arc, thread};

use tokio::sync::mpsc;

use super::{
    Job,
    digests::{self, Cursor, Digests, STEP, Step},
};
use crate::{
    linux::{
        BlockMap, Doing, MapProgress, SysError,
        image::{Buffer, GRAIN, Image, SECTOR},
    },
    node::{Node, NodeError, OpenPool},
    volume::{Bytes, State, Volume, VolumeId},
};

pub struct Changes {
    pub ranges: BlockMap,
    /// The target's. Ranges may reach past it.
    pub size: Bytes,
}

impl Changes {
    /// As a workload sees them, which has no header before its data.
    fn after(self, header: Bytes) -> Self {
        if header == Bytes(0) {
            return self;
        }
        let mut ranges = BlockMap::with_grain(SECTOR as u64);
        self.ranges.within(header.0..self.size.0).for_each(|it| ranges.add(it.start - header.0..it.end - header.0));
        Self { ranges, size: self.size.minus(header) }
    }
}

struct Snapshot {
    image: Image,
    size: u64,
    digests: Option<Digests>,
    data: Cursor,
    buffer: Buffer,
}

impl Node {
    /// Of `target` from `start` on, against `base` or else zeros. It ends when the caller hangs up.
    pub async fn changes(
        self: &Arc<Self>,
        base: Option<VolumeId>,
        target: VolumeId,
        start: u64,
    ) -> Result<Changes, NodeError> {
        let (job, turn) = (Job::new(self, None), self.listings.clone().acquire_owned().await);
        let _hung_up = job.stop.clone().drop_guard();
        self.concurrently(move |node| {
            let (_turn, (_, snapshot)) = (turn, node.ready(target)?);
            if start > snapshot.capacity().0 {
                return Err(NodeError::BadOffset { offset: Bytes(start).signed(), size: Some(snapshot.capacity()) });
            }
            let header = snapshot.data_offset();
            list(node, &job, base, target, start + header.0, &mut |_, _| {}).map(|changes| changes.after(header))
        })
        .await
    }
}

/// Gives `take` the changes up to one offset after another, while a thread lists the rest.
pub(super) fn list_in_parts(
    node: &Node,
    job: &Job,
    [base, target]: [VolumeId; 2],
    start: u64,
    mut take: impl FnMut(BlockMap, u64) -> Result<(), NodeError>,
) -> Result<(), NodeError> {
    let ((parts, mut listed), span) = (mpsc::channel(1), tracing::Span::current());
    // It never waits for `take`, which would keep the base in use. Its next part is then larger.
    let mut progress = move |changed: &mut BlockMap, end: u64| {
        let end = end / STEP * STEP;
        let _ = parts.try_reserve().map(|room| room.send((changed.take_below(end), end)));
    };
    thread::scope(|scope| {
        let list = move || span.in_scope(|| list(node, job, Some(base), target, start, &mut progress));
        let listing =
            thread::Builder::new().name("list".into()).spawn_scoped(scope, list).doing(|| "start a thread".into())?;
        std::iter::from_fn(|| listed.blocking_recv()).try_for_each(|(changed, end)| take(changed, end))?;
        take(listing.join().map_err(|_| NodeError::Interrupted)??.ranges, u64::MAX)
    })
}

fn list(
    node: &Node,
    job: &Job,
    base: Option<VolumeId>,
    target: VolumeId,
    start: u64,
    progress: MapProgress,
) -> Result<Changes, NodeError> {
    // An id that is not here must leave no trace.
    let find = || Ok::<_, NodeError>((node.ready(target)?, base.map(|id| node.comparable(id)).transpose()?));
    find()?;
    let _reading = [Some(target), base].map(|id| id.map(|id| node.jobs.read(id, job)));
    let (target, base) = find()?;
    [&target].into_iter().chain(&base).try_for_each(|(pool, snapshot)| pool.intact_allocation(snapshot).map(drop))?;
    let (pool, target) = target;
    let ranges = match base {
        None => allocated(job, Snapshot::open(&pool, &target)?, start)?,
        Some((_, base)) if base.source != target.origin() => return Err(NodeError::UnrelatedSnapshots),
        Some((_, base)) if base.id == target.id => BlockMap::default(),
        Some((its_pool, base)) => {
            // Looked at after the mapping, since it may have been trimmed meanwhile.
            let add_trimmed = |ranges: &mut BlockMap, span: Range<u64>| {
                if let State::Trimmed(lacking) = node.comparable(base.id)?.1.state() {
                    lacking.overlapping(span).for_each(|range| ranges.add(range.clone()));
                }
                Ok::<_, NodeError>(())
            };
            let mut shown = 0;
            let mut show = |ranges: &mut BlockMap, end| {
                if add_trimmed(ranges, shown..end).is_ok() {
                    shown = end;
                    progress(ranges, end);
                }
            };
            let by_sharing = pool
                .views()
                .differences(&base, &target, &mut show)
                .inspect_err(|error| tracing::warn!(%error, "the snapshots are compared by content"));
            let mut ranges = match by_sharing.unwrap_or_default() {
                Some(ranges) => ranges,
                None => compare(job, &mut [Snapshot::open(&its_pool, &base)?, Snapshot::open(&pool, &target)?], start)?,
            };
            add_trimmed(&mut ranges, 0..u64::MAX).map(|()| ranges)?
        }
    };
    // The target may have been trimmed too.
    node.ready(target.id).map(|_| Changes { ranges, size: target.size })
}

fn allocated(job: &Job, snapshot: Snapshot, mut position: u64) -> Result<BlockMap, NodeError> {
    if snapshot.digests.is_some() {
        return compare(job, &mut [snapshot], position);
    }
    let mut ranges = BlockMap::with_grain(SECTOR as u64);
    while let Some(data) = snapshot.image.next_data(position..snapshot.size)? {
        job.expect_wanted()?;
        position = data.end;
        ranges.add(data);
    }
    Ok(ranges)
}

/// Two snapshots with each other, or one with zeros.
fn compare(job: &Job, snapshots: &mut [Snapshot], start: u64) -> Result<BlockMap, NodeError> {
    let (mut ranges, mut position) = (BlockMap::default(), start / STEP * STEP);
    loop {
        job.expect_wanted()?;
        let next = snapshots.iter_mut().map(|snapshot| snapshot.next_step(position)).collect::<Result<Vec<_>, _>>()?;
        let Some(offset) = next.iter().flatten().copied().min() else { return Ok(ranges) };
        let mut steps = [Step::default(); 2];
        for ((step, snapshot), _) in
            steps.iter_mut().zip(&mut *snapshots).zip(next).filter(|(_, next)| *next == Some(offset))
        {
            *step = snapshot.digests(offset)?;
        }
        let blocks = (offset..).step_by(GRAIN).zip(std::iter::zip(steps[0], steps[1]));
        blocks.filter(|(_, (one, other))| one != other).for_each(|(block, _)| ranges.add(block..block + GRAIN as u64));
        position = offset + STEP;
    }
}

impl Snapshot {
    fn open(pool: &OpenPool, snapshot: &Volume) -> Result<Self, SysError> {
        let (image, digests) =
            (pool.views().open_at_rest(snapshot)?, Digests::open(&pool.views().digest_file(snapshot.id))?);
        Ok(Self { image, size: snapshot.size.0, digests, data: Cursor::START, buffer: Buffer::default() })
    }

    fn next_step(&mut self, position: u64) -> Result<Option<u64>, SysError> {
        self.data.next_step(position, || {
            if position < self.size { self.image.next_data(position..self.size) } else { Ok(None) }
        })
    }

    fn digests(&mut self, offset: u64) -> Result<Step, SysError> {
        let mut step = match &self.digests {
            Some(digests) => digests.get(offset)?,
            None => digests::of(self.image.read(offset..self.size.min(offset + STEP), &mut self.buffer)?),
        };
        // A restore has zeros wherever the map has nothing.
        let is_unmapped = |block: u64| {
            self.image.map.as_ref().is_some_and(|map| map.first_in(&(block..block + GRAIN as u64)).is_none())
        };
        step.iter_mut()
            .zip((offset..).step_by(GRAIN))
            .filter(|(_, block)| is_unmapped(*block))
            .for_each(|(digest, _)| digest.fill(0));
        Ok(step)
    }
}
