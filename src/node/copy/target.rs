//! A half-made volume or snapshot, as the target of a job.

use std::{ops::Range, sync::Arc};

use super::{Job, Target};
use crate::{
    linux::{
        SysError, filesystem,
        image::{self, Buffer, Image},
    },
    node::{Node, NodeError, OpenPool},
    volume::{Bytes, Progress, Volume},
};

pub struct VolumeTarget<'a> {
    node: &'a Arc<Node>,
    job: &'a Job,
    pub pool: Arc<OpenPool>,
    pub copy: &'a Volume,
    pub progress: Progress,
    image: Image,
    buffer: Buffer,
    /// Whether each write is read back from the disk.
    pub verifies: bool,
}

impl<'a> VolumeTarget<'a> {
    pub fn open(node: &'a Arc<Node>, job: &'a Job, copy: &'a Volume) -> Result<Self, NodeError> {
        let (pool, progress) = (node.pools.pool_of(copy.id)?, copy.state().progress().ok_or(NodeError::Interrupted)?);
        let image = pool.views().open(copy.id, true).map_err(|error| NodeError::unmade(copy, error.into()))?;
        Ok(Self { node, job, pool, copy, progress, image, buffer: Buffer::default(), verifies: false })
    }

    pub fn rest(&self) -> Range<u64> {
        self.progress.done.0..self.progress.total.0
    }

    fn failed(&self, error: SysError) -> NodeError {
        NodeError::unmade(self.copy, error.into())
    }

    /// Makes it whole. `cut` is the time of its content, if that was not known before.
    pub fn commit(self, cut: Option<u64>) -> Result<(), NodeError> {
        if !self.copy.is_snapshot() {
            filesystem::renew_uuid(self.copy, &self.image.path)
                .map_err(|error| NodeError::CannotCopy(error.to_string()))?;
        }
        self.image.flush().map_err(|error| self.failed(error))?;
        // Closed first, so that whoever finds it whole finds it unused.
        drop(self.image);
        let lock = self.job.lock(self.node, self.copy.id)?;
        let mut copy = lock.stored(self.copy.id)?;
        copy.change(|copy| {
            cut.into_iter().for_each(|time| copy.note_cut(time));
            copy.status = copy.status.copied();
        })?;
        self.pool.measure(&copy.record());
        Ok(())
    }
}

impl Target for VolumeTarget<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        let Self { image, buffer, verifies, .. } = self;
        let mut write = || {
            image.write(offset, bytes, buffer)?;
            Ok(!*verifies || image.read(offset..offset + bytes.len() as u64, buffer)? == bytes)
        };
        match bytes.is_empty() || write().map_err(|error| self.failed(error))? {
            true => Ok(()),
            false => Err(NodeError::unsaved(&self.copy.pool, "the disk does not return what was written to it")),
        }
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
        self.image.flush().map_err(|error| self.failed(error))?;
        self.progress.done = Bytes(done);
        let lock = self.job.lock(self.node, self.copy.id)?;
        lock.stored(self.copy.id).and_then(|mut copy| copy.set_status(copy.status.copying(self.progress)))
    }
}
