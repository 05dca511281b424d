//! A half-made volume or snapshot, as the target of a job.

use std::{ops::Range, sync::Arc};

use super::{
    Job, Target,
    writers::{self, Writers, Written},
};
use crate::{
    linux::{
        SysError, filesystem,
        image::{self, Buffer, Image},
    },
    node::{Node, NodeError, OpenPool},
    volume::{Bytes, Moment, Progress, Volume},
};

/// A thin snapshot takes its space in pieces of at most this, and books it in steps of that.
const CHUNK: u64 = 256 << 10;
const BOOKING_STEP: Bytes = Bytes::mebi(16);

/// Of a thin snapshot.
struct Booking {
    booked: Bytes,
    taken: Bytes,
    /// The chunk after the last write.
    next_chunk: u64,
}

pub struct VolumeTarget<'a> {
    node: &'a Arc<Node>,
    job: &'a Job,
    pub pool: Arc<OpenPool>,
    pub copy: &'a Volume,
    pub progress: Progress,
    image: Image,
    buffer: Buffer,
    booking: Option<Booking>,
    /// Whether each write is read back from the disk.
    pub verifies: bool,
    writers: Option<Writers>,
}

impl<'a> VolumeTarget<'a> {
    /// Every job begins here, so one that was stopped while it waited ends here.
    pub fn open(node: &'a Arc<Node>, job: &'a Job, copy: &'a Volume) -> Result<Self, NodeError> {
        job.expect_wanted()?;
        let (pool, progress) = (node.pools.pool_of(copy.id)?, copy.state().progress().ok_or(NodeError::Interrupted)?);
        let image = pool.views().open(copy.id, true).map_err(|error| NodeError::unmade(copy, error.into()))?;
        let booking =
            |booked| Ok::<_, SysError>(Booking { booked, taken: pool.views().data_size(copy, None)?, next_chunk: 0 });
        let booking = copy.booked_size.map(booking).transpose()?;
        Ok(Self {
            node,
            job,
            pool,
            copy,
            progress,
            image,
            buffer: Buffer::default(),
            booking,
            verifies: false,
            writers: None,
        })
    }

    /// For a job that writes each place once. `verifies` must be set before.
    pub fn write_side_by_side(&mut self) -> Result<(), NodeError> {
        Ok(Writers::start(&self.image, self.verifies).map(|writers| self.writers = Some(writers))?)
    }

    fn book(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        let Some(Booking { booked, taken, next_chunk }) = &mut self.booking else { return Ok(()) };
        let (first, end) = (range.start / CHUNK, range.end.div_ceil(CHUNK));
        let is_continued = first + 1 == std::mem::replace(next_chunk, end);
        *taken = taken.plus(Bytes((end - first - u64::from(is_continued)) * CHUNK)).min(self.copy.size);
        if taken > booked {
            let raise = |size| self.pool.raise_booking(self.copy, size).map(|()| size);
            *booked = raise(taken.plus(BOOKING_STEP).min(self.copy.size)).or_else(|_| raise(*taken))?;
        }
        Ok(())
    }

    pub fn rest(&self) -> Range<u64> {
        self.progress.done.0..self.progress.total.0
    }

    fn failed(&self, error: SysError) -> NodeError {
        NodeError::unmade(self.copy, error.into())
    }

    fn expect(&self, written: Written) -> Result<(), NodeError> {
        match written.map_err(|error| self.failed(error))? {
            true => Ok(()),
            false => Err(NodeError::unsaved(&self.copy.pool, "the disk does not return what was written to it")),
        }
    }

    pub fn flush(&mut self) -> Result<(), NodeError> {
        let written = self.writers.as_mut().map_or(Ok(true), Writers::drain);
        self.expect(written).and_then(|()| self.image.flush().map_err(|error| self.failed(error)))
    }

    /// Makes it whole. `cut` is given if it was not known before.
    pub fn commit(mut self, cut: Option<Moment>) -> Result<(), NodeError> {
        if let Some(mut writers) = self.writers.take() {
            self.expect(writers.drain())?;
        }
        if !self.copy.is_snapshot() {
            filesystem::renew_uuid(self.copy, &self.image.path).map_err(NodeError::cannot_copy)?;
        }
        self.flush()?;
        let held = self.booking.map(|_| self.pool.views().data_size(self.copy, None)).transpose()?;
        // Closed first, so that whoever finds it whole finds it unused.
        drop(self.image);
        let lock = self.job.lock(self.node, self.copy.id)?;
        let mut copy = lock.stored(self.copy.id)?;
        copy.change(|copy| {
            cut.into_iter().for_each(|time| copy.note_cut(time));
            (copy.status, copy.booked_size) = (copy.status.copied(), held);
        })?;
        self.pool.measure(&copy.record());
        Ok(())
    }
}

impl Target for VolumeTarget<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.book(offset..offset + bytes.len() as u64)?;
        let written = match &mut self.writers {
            Some(writers) => writers.write(offset, bytes),
            None => writers::write(&self.image, offset, bytes, &mut self.buffer, self.verifies),
        };
        self.expect(written)
    }

    /// Written, since a hole would undo a reservation.
    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        static ZEROS: [u8; image::GRAIN] = [0; image::GRAIN];
        let left = |offset| usize::try_from(range.end - offset).unwrap_or(usize::MAX).min(ZEROS.len());
        range.clone().step_by(ZEROS.len()).try_for_each(|offset| self.write(offset, &ZEROS[..left(offset)]))
    }

    fn checkpoint(&mut self, done: u64) -> Result<(), NodeError> {
        if Bytes(done) <= self.progress.done {
            return Ok(());
        }
        self.flush()?;
        self.progress.done = Bytes(done);
        let lock = self.job.lock(self.node, self.copy.id)?;
        lock.stored(self.copy.id).and_then(|mut copy| copy.set_status(copy.status.copying(self.progress)))
    }
}
