//! The one loop that copies. It owns progress, cancelling, bandwidth and bounds, so no view or target need.

use std::{
    num::NonZeroU64,
    ops::Range,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    linux::image::{self, Buffer, Image},
    node::{NameLock, Node, NodeError},
    volume::VolumeId,
};

/// The work that a crash loses. Nothing is copied during a checkpoint, so where they are slow they are rarer.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);
const COPYING_PER_CHECKPOINT: u32 = 30;
const LONGEST_NAP: Duration = Duration::from_millis(50);

pub enum Piece<'a> {
    /// With its offset. With no bytes it only tells how far the view has come, and lets the job end.
    Data(u64, &'a [u8]),
    Zeros(Range<u64>),
}

pub type Sink<'a> = &'a mut dyn FnMut(Piece) -> Result<(), NodeError>;

pub trait View: Send {
    /// Gives `sink`, in order, all of `range` that differs from what the target starts with. It blocks.
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError>;
}

pub trait Target {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError>;
    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError>;
    /// Makes all below `done` durable, so that a later job can go on from there.
    fn checkpoint(&mut self, done: u64) -> Result<(), NodeError>;
}

/// For a target that starts as zeros.
impl View for Image {
    fn read(&mut self, mut range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let mut buffer = Buffer::default();
        while let Some(data) = self.next_data(range.clone())? {
            range.start = data.end;
            for step in image::steps(data) {
                let runs = image::runs_of_data(step.start, Image::read(self, step.clone(), &mut buffer)?);
                if runs.is_empty() {
                    sink(Piece::Data(step.end, &[]))?;
                }
                runs.into_iter().try_for_each(|(offset, bytes)| sink(Piece::Data(offset, bytes)))?;
            }
        }
        Ok(())
    }
}

/// A rate that several jobs share.
pub struct Bandwidth {
    bytes_per_second: NonZeroU64,
    /// When all that has been let through is paid for.
    free_at: Mutex<Instant>,
}

impl Bandwidth {
    pub fn new(bytes_per_second: NonZeroU64) -> Arc<Self> {
        Arc::new(Self { bytes_per_second, free_at: Mutex::new(Instant::now()) })
    }

    /// Returns when they are paid for.
    fn spend(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        // Time spent on the disk counts, but a long rest earns no burst.
        let earliest = Instant::now().checked_sub(LONGEST_NAP).unwrap_or(*free_at);
        *free_at = earliest.max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        *free_at
    }
}

#[derive(Clone)]
pub struct Job {
    /// Stops it. Another can go on later.
    pub stop: CancellationToken,
    /// Why none can.
    cancelled_because: Arc<OnceLock<&'static str>>,
    bandwidth: Option<Arc<Bandwidth>>,
}

impl Job {
    pub fn new(node: &Node, bandwidth: Option<Arc<Bandwidth>>) -> Self {
        Self { stop: node.stopping.child_token(), cancelled_because: Arc::default(), bandwidth }
    }

    pub(super) fn cancel(&self, why: &'static str) {
        self.cancelled_because.get_or_init(|| why);
        self.stop.cancel();
    }

    pub(super) fn why_it_ended(&self) -> NodeError {
        let cancelled = |why| NodeError::CannotCopy(format!("the copy was cancelled, since {why}"));
        self.cancelled_because.get().map_or(NodeError::Transfer("it was called off".into()), cancelled)
    }

    pub fn expect_wanted(&self) -> Result<(), NodeError> {
        if self.stop.is_cancelled() { Err(self.why_it_ended()) } else { Ok(()) }
    }

    /// Whoever holds the lock may be waiting for this job to stop.
    pub(super) fn lock(&self, node: &Arc<Node>, id: VolumeId) -> Result<NameLock, NodeError> {
        let lock = self.stop.run_until_cancelled(NameLock::acquire_whenever(node, id.name_digest()));
        tokio::runtime::Handle::current().block_on(lock).ok_or_else(|| self.why_it_ended())
    }

    pub fn copy(&self, view: &mut dyn View, target: &mut dyn Target, range: Range<u64>) -> Result<(), NodeError> {
        let (mut done, mut due) = (range.start, Instant::now() + CHECKPOINT_INTERVAL);
        let copied = view.read(range.clone(), &mut |piece| {
            self.expect_wanted()?;
            let span = match &piece {
                Piece::Data(offset, bytes) => *offset..offset.saturating_add(bytes.len() as u64),
                Piece::Zeros(zeros) => zeros.clone(),
            };
            if span.start < done || span.end > range.end {
                return Err(NodeError::Transfer(format!(
                    "the source has sent {span:?}, out of order or past its size"
                )));
            }
            match piece {
                Piece::Data(offset, bytes) => target.write(offset, bytes).map(|()| self.pace(bytes.len()))?,
                Piece::Zeros(zeros) => target.zero(zeros)?,
            }
            done = span.end;
            if let start = Instant::now()
                && start > due
            {
                target.checkpoint(done)?;
                let interval = start.elapsed() * COPYING_PER_CHECKPOINT;
                due = Instant::now() + interval.clamp(CHECKPOINT_INTERVAL, LONGEST_CHECKPOINT_INTERVAL);
            }
            Ok(())
        });
        copied.inspect_err(|_| drop(target.checkpoint(done)))
    }

    fn pace(&self, bytes: usize) {
        let Some(due) = self.bandwidth.as_ref().map(|bandwidth| bandwidth.spend(bytes)) else { return };
        while let Some(left) = due.checked_duration_since(Instant::now()).filter(|_| !self.stop.is_cancelled()) {
            std::thread::sleep(left.min(LONGEST_NAP));
        }
    }
}
