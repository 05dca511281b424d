//! The parts of a volume that are rewritten round after round, as a database's log is.
//!
//! Overwriting a shared block costs the writer far more than reading it costs a round. So the base is trimmed of these
//! parts, and the next round reads them and compares digests. Those are only in memory: without them it sends the parts.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use rangemap::RangeSet;

use crate::{
    linux::image::{Buffer, Image, LARGEST_IO},
    node::{
        NameLock, NodeError,
        copy::{
            Job, Piece, Sink,
            digests::{self, BlockDigest, STEP},
        },
    },
    volume::{State, VolumeId},
};

/// Each has its digest, so that no more is sent than a database has written.
const PAGE: usize = 8 << 10;
const LEAST_HEAT: u64 = STEP / 8;
/// What a round may read needlessly, for each second between two rounds and in all.
const STEPS_PER_SECOND: u64 = 50;
const MOST_STEPS: u64 = 2048;

type PageDigests = Box<[BlockDigest; LARGEST_IO / PAGE]>;

#[derive(Clone)]
struct HotStep {
    /// The bytes that changed in this round, and half of the last round's heat.
    heat: u64,
    digests: Option<PageDigests>,
}

/// Those of one snapshot, by their offsets.
#[derive(Clone, Default)]
pub struct HotSteps(BTreeMap<u64, HotStep>);

fn digests_of(bytes: &[u8]) -> PageDigests {
    let mut digests = Box::new([BlockDigest::default(); _]);
    digests::fill(digests.as_mut_slice(), bytes);
    digests
}

/// Finds a snapshot's hot steps while a round reads it.
pub struct Survey {
    steps: BTreeMap<u64, HotStep>,
    most: usize,
    /// The step that the round has come to, and how much of it has changed.
    current: (u64, u64),
}

impl Survey {
    /// Those of `base` keep their places, or a log that is too long for all of them would never meet one again.
    pub fn after(base: &HotSteps, standby_seconds: u64) -> Self {
        let cooled = |(offset, step): (&u64, &HotStep)| (*offset, HotStep { heat: step.heat / 2, digests: None });
        let most = standby_seconds.saturating_mul(STEPS_PER_SECOND).min(MOST_STEPS).try_into().unwrap_or_default();
        Self { steps: base.0.iter().take(most).map(cooled).collect(), most, current: (0, 0) }
    }

    pub fn counting(&mut self, sink: Sink) -> impl FnMut(Piece) -> Result<(), NodeError> {
        |piece| {
            self.count(&piece);
            sink(piece)
        }
    }

    /// They come in order. Zeros do not count, since they may be a hole of any size.
    fn count(&mut self, piece: &Piece) {
        let Piece::Data(mut start, bytes) = *piece else { return };
        let end = start + bytes.len() as u64;
        while start < end {
            let offset = start / STEP * STEP;
            if offset != self.current.0 {
                self.move_to(offset);
            }
            self.current.1 += end.min(offset + STEP) - start;
            start = offset + STEP;
        }
    }

    fn move_to(&mut self, next: u64) {
        let ((offset, changed), has_room) =
            (std::mem::replace(&mut self.current, (next, 0)), self.steps.len() < self.most);
        if let Some(step) = self.steps.get_mut(&offset) {
            step.heat += changed;
        } else if changed >= LEAST_HEAT && has_room {
            self.steps.insert(offset, HotStep { heat: changed, digests: None });
        }
    }

    /// Gives `sink` the pages of one step that differ from `before`.
    pub fn compare(&mut self, offset: u64, before: &[BlockDigest], bytes: &[u8], sink: Sink) -> Result<(), NodeError> {
        let now = digests_of(bytes);
        digests::give_changes(offset..offset + STEP, before, now.as_slice(), bytes, &mut self.counting(sink))?;
        self.steps.entry(offset).and_modify(|step| step.digests = Some(now));
        Ok(())
    }

    pub fn finish(mut self, size: u64) -> HotSteps {
        self.move_to(size);
        self.steps.retain(|offset, step| step.heat >= LEAST_HEAT && offset + STEP <= size);
        HotSteps(self.steps)
    }
}

impl HotSteps {
    /// The steps that lie wholly in `range`, with their digests.
    pub fn known_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &[BlockDigest])> {
        let steps = self.0.range(range.start..).take_while(move |(offset, _)| **offset + STEP <= range.end);
        steps.filter_map(|(offset, step)| Some((*offset, step.digests.as_ref()?.as_slice())))
    }

    fn read_missing_digests(&mut self, image: &Image, job: &Job) -> Result<(), NodeError> {
        let mut buffer = Buffer::default();
        for (offset, step) in self.0.iter_mut().filter(|(_, step)| step.digests.is_none()) {
            job.expect_wanted()?;
            step.digests = Some(digests_of(image.read(*offset..offset + STEP, &mut buffer)?));
        }
        Ok(())
    }
}

impl NameLock {
    /// For a snapshot that its standby has, so that nothing needs its data again.
    pub(super) fn trim_base(&self, id: VolumeId) -> Result<(), NodeError> {
        let (mut base, jobs) = (self.stored(id)?, &self.node.jobs);
        let (pool, hot) = (base.pool.clone(), jobs.hot_steps(id));
        if hot.0.is_empty() || *base.state() != State::Ready || !pool.views().gains_by_trimming(&base) {
            return Ok(());
        }
        let mut hot = Arc::unwrap_or_clone(hot);
        hot.read_missing_digests(&pool.views().open(id, false)?, &Job::new(&self.node, None))?;
        if base.has_readers() {
            return Ok(());
        }
        let ranges: RangeSet<_> = hot.0.keys().map(|offset| *offset..offset + STEP).collect();
        jobs.note_hot_steps(id, hot);
        // Recorded first, so that no hole ever passes for the volume's zeros.
        base.set_status(base.status.trimmed(ranges.clone()))?;
        Ok(pool.views().trim(id, &ranges)?)
    }
}
