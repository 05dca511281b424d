//! Reads an offer: all of it, or what differs from an earlier snapshot or from another node's digests.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{
    Job, Offer, Piece, Sink, View, changes,
    digests::{self, NextStep, STEP},
    offer::in_use,
    standby::{HotSteps, Survey},
};
use crate::{
    linux::{
        BlockMap, Doing,
        image::{self, Buffer, Image, LARGEST_IO},
    },
    node::{Node, NodeError, OpenPool},
    volume::{Volume, VolumeId},
};

/// Between two pieces that only tell the progress. A check and a chunk for each MiB of zeros cost as much as reading it.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);

/// What the target of an offer starts as.
pub enum Since<'a> {
    Zeros,
    Snapshot(VolumeId),
    Digests(NextStep<'a>),
}

pub(super) struct OfferedView<'a> {
    pub offer: Offer,
    pub node: &'a Node,
    pub job: &'a Job,
    pub since: Since<'a>,
}

impl OfferedView<'_> {
    fn expect_unchanged(&self) -> Result<(Arc<OpenPool>, Arc<Volume>), NodeError> {
        let (pool, volume) = self.node.comparable(self.offer.id)?;
        if volume.state().is_trimmed() {
            self.node.jobs.note_missed(volume.id);
            return Err(NodeError::Transfer("its snapshot has served another standby".into()));
        }
        pool.intact_allocation(&volume)?;
        let holds = Offer::of(&volume)?.version == self.offer.version
            && (volume.is_snapshot() || self.node.is_as_offered(&pool, volume.id)?);
        holds.then_some((pool, volume)).ok_or_else(in_use)
    }

    fn read_changes(
        &self,
        (base, hot): (VolumeId, &HotSteps),
        image: &Image,
        range: Range<u64>,
        survey: &mut Survey,
        sink: Sink,
    ) -> Result<(), NodeError> {
        let mut reader = Reader { view: self, image, batch: Vec::new(), buffer: Buffer::contiguous()?, data: 0..0 };
        let mut position = range.start;
        changes::list_in_parts(self.node, self.job, [base, self.offer.id], range.start, |changed, end| {
            let (end, is_trimmed) =
                (end.min(range.end).max(position), self.node.comparable(base)?.1.state().is_trimmed());
            for (offset, before) in hot.known_in(position..end).filter(|_| is_trimmed) {
                reader.read(&changed, position..offset, &mut survey.counting(sink))?;
                position = offset + STEP;
                let bytes = image.read(offset..position, &mut reader.buffer)?;
                self.expect_unchanged().and_then(|_| survey.compare(offset, before, bytes, sink))?;
                sink(Piece::Data(position, &[]))?;
            }
            reader.read(&changed, std::mem::replace(&mut position, end)..end, &mut survey.counting(sink))
        })
    }
}

/// Reads changed ranges.
struct Reader<'a> {
    view: &'a OfferedView<'a>,
    image: &'a Image,
    /// They are read at once, since a database's are small and scattered.
    batch: Vec<Range<u64>>,
    buffer: Buffer,
    /// Finding the end of a run of data walks all its extents, so each run is looked for once.
    data: Range<u64>,
}

impl Reader<'_> {
    fn read(&mut self, changed: &BlockMap, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let (Self { view, image, batch, buffer, data }, mut length) = (self, 0);
        let mut give = |batch: &mut Vec<Range<u64>>, sink: Sink| {
            let bytes = buffer.first(batch.iter().map(|it| it.end - it.start).sum()).at("read", &image.path)?;
            let parts = image::scatter(batch, image.read_scattered(batch, bytes)?).ok_or(NodeError::Interrupted)?;
            view.expect_unchanged()?;
            batch.drain(..).zip(parts).try_for_each(|(range, (offset, bytes))| {
                sink(if image::is_zeros(bytes) { Piece::Zeros(range) } else { Piece::Data(offset, bytes) })
            })
        };
        let size = view.offer.shape.size.0;
        for Range { mut start, end } in changed.within(range) {
            while start < end {
                if data.end <= start {
                    // A file's hole reads as zeros, so a short range is not worth the search.
                    let is_just_read = image.map.is_none() && end - start < LARGEST_IO as u64;
                    *data = if is_just_read { start..end } else { image.next_data(start..size)?.unwrap_or(size..size) };
                }
                let is_data = data.start <= start;
                let part = start..end.min(if is_data { data.end.min(start + LARGEST_IO as u64) } else { data.start });
                start = part.end;
                if !is_data || length + (part.end - part.start) > LARGEST_IO as u64 {
                    length = give(batch, sink).map(|()| 0)?;
                }
                if is_data {
                    length += part.end - part.start;
                    batch.push(part);
                } else {
                    view.expect_unchanged().and_then(|_| sink(Piece::Zeros(part)))?;
                }
            }
        }
        if batch.is_empty() { Ok(()) } else { give(batch, sink) }
    }
}

impl View for OfferedView<'_> {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let (node, jobs) = (self.node, &self.node.jobs);
        let _reading = jobs.read(self.offer.id, self.job);
        let (pool, volume) = self.expect_unchanged()?;
        let (mut image, range) =
            (pool.views().open_at_rest(&volume)?, range.start..range.end.min(self.offer.shape.size.0));
        let mut since = std::mem::replace(&mut self.since, Since::Zeros);
        let earlier = if let Since::Snapshot(base) = since { jobs.hot_steps(base) } else { Arc::default() };
        let mut survey = Survey::after(&earlier, node.seconds_between_rounds(&volume));
        // Checked after each read, and after the last hole.
        let mut last_given = Instant::now();
        let checked: Sink = &mut |piece| match piece {
            Piece::Data(_, []) if last_given.elapsed() < PROGRESS_PAUSE => Ok(()),
            piece => self.expect_unchanged().and_then(|_| sink(piece)).map(|()| last_given = Instant::now()),
        };
        let read = match &mut since {
            Since::Zeros => View::read(&mut image, range, &mut survey.counting(checked)),
            Since::Snapshot(base) => self.read_changes((*base, &earlier), &image, range, &mut survey, sink),
            Since::Digests(next) => digests::give_differences(&image, next, range, &mut survey.counting(checked)),
        };
        self.since = since;
        read.map_err(|error| match error {
            // Going on would fail at the same sector.
            NodeError::System(error) if error.is(Errno::EIO) => NodeError::cannot_copy(error),
            other => other,
        })?;
        self.expect_unchanged().map(|_| jobs.note_hot_steps(volume.id, survey.finish(volume.size.0)))
    }
}
