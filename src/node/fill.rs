//! The job that fills a half-made copy. It takes no lock: all other calls refuse the volume, or stop the job first.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::errno::Errno;
use tokio_util::sync::CancellationToken;

use super::{Guard, Node, NodeError, OpenPool, capture::Subject, lend::Loan};
use crate::{
    linux::{
        Doing, SysError, filesystem,
        image::{Buffer, Image, Sink},
    },
    pool::PoolError,
    volume::{Bytes, Progress, Volume},
};

/// The most work that a crash loses.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

/// Gives a sink the data in a range, in order, until it is cancelled. It blocks.
pub type Feed = Box<dyn FnOnce(Range<u64>, &CancellationToken, Sink<NodeError>) -> Result<(), NodeError> + Send>;

pub(super) enum Input {
    Remote(Feed),
    Snapshot(Loan),
    Volume(Subject, Guard),
}

struct Writer<'a> {
    pool: &'a OpenPool,
    volume: &'a Volume,
    image: Image,
    buffer: Buffer,
    filling: Progress,
    saved: Instant,
    cancel: &'a CancellationToken,
    /// Whether each write is read back from the disk.
    verifies: bool,
}

impl Writer<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), SysError> {
        let fail = |why: &str| Err(std::io::Error::other(why)).doing(|| "go on copying".into());
        let end = offset.saturating_add(bytes.len() as u64);
        if self.cancel.is_cancelled() {
            return fail("it was called off");
        } else if end > self.filling.total.0 {
            return fail("the source has sent more than its size");
        }
        self.image.write(offset, bytes, &mut self.buffer)?;
        if self.verifies && self.image.read(offset..end, &mut self.buffer)? != bytes {
            return fail("the disk does not return what was written to it");
        }
        self.filling.done = self.filling.done.max(Bytes(end));
        if self.saved.elapsed() > CHECKPOINT_INTERVAL { self.checkpoint() } else { Ok(()) }
    }

    fn checkpoint(&mut self) -> Result<(), SysError> {
        self.save(Some(self.filling))?;
        self.saved = Instant::now();
        Ok(())
    }

    fn save(&self, filling: Option<Progress>) -> Result<(), SysError> {
        let volume = Volume { filling, ..self.volume.clone() };
        self.image.flush()?;
        self.pool.store.save(volume.id, &volume)?;
        self.pool.insert(volume);
        Ok(())
    }
}

impl Node {
    pub(super) fn start_filling(self: &Arc<Self>, pool: Arc<OpenPool>, volume: Arc<Volume>, input: Input) {
        let (node, cancel, span) = (self.clone(), self.stopping.child_token(), tracing::Span::current());
        self.activities.start_job(volume.id, cancel.clone());
        tokio::task::spawn_blocking(move || {
            let _entered = span.enter();
            let outcome = node.fill(&pool, &volume, input, &cancel);
            match &outcome {
                Ok(()) => tracing::info!(id = %volume.id, "the copy is whole"),
                Err(error) => tracing::warn!(id = %volume.id, %error, "the copy has stopped"),
            }
            node.activities.end_job(volume.id, outcome.err());
            node.announce_change();
        });
    }

    fn fill(
        &self,
        pool: &OpenPool,
        volume: &Volume,
        input: Input,
        cancel: &CancellationToken,
    ) -> Result<(), NodeError> {
        let Some(filling) = volume.filling else { return Ok(()) };
        let failed = |error: SysError| NodeError::unmade(volume, error.into());
        let (image, verifies) = (pool.store.open(volume.id, true).map_err(failed)?, matches!(input, Input::Remote(_)));
        let mut writer =
            Writer { pool, volume, image, buffer: Buffer::default(), filling, saved: Instant::now(), cancel, verifies };
        let rest = filling.done.0..filling.total.0;
        let copied = match input {
            Input::Remote(feed) => feed(rest, cancel, &mut |offset, bytes| writer.write(offset, bytes).map_err(failed)),
            Input::Snapshot(loan) => {
                self.read_loan(loan, rest, &mut |offset, bytes| writer.write(offset, bytes).map_err(failed))
            }
            Input::Volume(subject, _turn) => self
                .capture(&subject, &mut |offset, bytes| writer.write(offset, bytes).map_err(PoolError::from))
                .map(drop)
                .map_err(|error| match error {
                    // It cannot be resumed, so there is nothing to keep.
                    PoolError::System(error) if !error.is(Errno::ENOSPC) && !cancel.is_cancelled() => {
                        NodeError::CannotCopy(error.to_string())
                    }
                    other => NodeError::unmade(volume, other),
                }),
        };
        copied.inspect_err(|_| drop(writer.checkpoint()))?;
        filesystem::renew_uuid(volume, &writer.image.path).map_err(|error| NodeError::CannotCopy(error.to_string()))?;
        writer.save(None).map_err(failed)
    }
}
