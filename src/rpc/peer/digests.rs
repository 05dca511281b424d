//! Both ends of the stream in which the reader of a transfer says what it has.

use std::{ops::Range, thread};

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::transfer::{LONGEST_STALL, broken};
use crate::{
    cluster::{bulk_runtime, root_cause},
    linux::{Doing, image::Image},
    node::{Job, NodeError, StepDigests, each_step},
    proto::berth::{BlockDigests, ReadRequest},
};

/// How many MiB the reader's disk may be ahead of the stream.
const READ_AHEAD: usize = 64;

pub type Ours = mpsc::Receiver<BlockDigests>;

/// Reads `image` beside `transfer`, which may write to a step once the source has had its digests.
pub fn of(
    image: &Image,
    range: Range<u64>,
    transfer: impl FnOnce(Ours) -> Result<(), NodeError>,
) -> Result<(), NodeError> {
    let ((sender, ours), ended) = (mpsc::channel(READ_AHEAD), CancellationToken::new());
    let is_wanted = ended.clone();
    let read = move || {
        let send = |offset, digests| {
            let sending = is_wanted.run_until_cancelled(sender.send(BlockDigests { request: None, offset, digests }));
            matches!(bulk_runtime().block_on(sending), Some(Ok(())))
        };
        let end = range.end;
        each_step(image, range, |offset, step| send(offset, step.as_flattened().to_vec()))?;
        send(end, Vec::new());
        Ok(())
    };
    thread::scope(|scope| {
        let reading = thread::Builder::new().spawn_scoped(scope, read).doing(|| "start a thread".into())?;
        let transferred = (ended.drop_guard(), transfer(ours)).1;
        reading.join().unwrap_or(Err(NodeError::Interrupted)).and(transferred)
    })
}

pub fn after(request: ReadRequest, ours: Ours) -> impl Stream<Item = BlockDigests> {
    tokio_stream::once(BlockDigests { request: Some(request), ..Default::default() }).chain(ReceiverStream::new(ours))
}

/// Only the message at `end` ends them: a reader that has failed closes its stream too.
pub fn next(
    theirs: &mut Streaming<BlockDigests>,
    job: &Job,
    end: u64,
) -> Result<Option<(u64, StepDigests)>, NodeError> {
    let message = async { timeout(LONGEST_STALL, theirs.message()).await.ok() };
    let message = bulk_runtime().block_on(job.stop.run_until_cancelled(message)).flatten();
    job.expect_wanted()?;
    let message = message.transpose().map_err(|status| broken(root_cause(&status)))?.flatten();
    let BlockDigests { offset, digests, .. } = message.ok_or_else(|| broken("the other side has left or stalled"))?;
    if offset == end {
        return Ok(None);
    }
    let step = digests.as_chunks().0.try_into().map_err(|_| broken("the other side's digests are malformed"))?;
    Ok(Some((offset, step)))
}
