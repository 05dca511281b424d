//! Creates a volume as a copy of a snapshot, a backup or another volume.
//!
//! Where blocks cannot be shared, the volume exists from the start. That holds its name and its space across restarts.

use std::sync::Arc;

use super::{
    RemoteView,
    cut::{self, Plan},
    source::expect_formatted,
};
use crate::{
    node::{NameLock, NodeError, OpenPool, lifecycle::expect_known_flags, pools::LockedVolume},
    volume::{CreateRequest, IdType, Progress, Shape, Version, Volume},
};

/// What the controller says about a source.
pub enum Remote {
    /// Nothing: if there is one, it must be on this node.
    No,
    /// It is on another node or in a store, which has not been asked yet.
    Unasked,
    Offered(RemoteView),
}

impl NameLock {
    pub fn create_clone(
        &self,
        pool: &Arc<OpenPool>,
        request: &CreateRequest,
        remote: Remote,
    ) -> Result<Arc<Volume>, NodeError> {
        let id_type = request.source.as_ref().map_or(IdType::Volume, |source| source.id_type);
        let record = |shape: Shape| {
            let kind =
                request.kind_for(&shape).ok_or(NodeError::SourceKind { has: shape.kind, wants: request.kind })?;
            expect_known_flags(kind, request)?;
            request.expect_encryption_of(shape.needs)?;
            expect_formatted(shape.needs)?;
            let size = request.size(Some((kind, shape.size)), pool.disks().step())?;
            let (Shape { filesystem_size, needs, .. }, birth) = (shape, pool.birth(&self.node.location)?);
            let copy = Volume { kind, filesystem_size, needs, ..Volume::new(request, size, birth) };
            self.node.check_standby(pool, &copy, &Default::default())?;
            pool.admit(copy)
        };
        match remote {
            Remote::Unasked => Err(NodeError::NeedsTicket(None)),
            Remote::Offered(remote) => {
                let mut copy = record(remote.shape)?;
                copy.status = copy.status.copying(Progress::start(Some(remote.version), remote.shape.size));
                let hold = pool.book_new(&copy)?;
                Ok(self.create(pool, copy, hold, None, None)?.start_transfer(remote))
            }
            Remote::No => {
                let source = request.source_id().ok_or(NodeError::NoSource(id_type))?;
                // A deleted source of the same name would wait for this very call's lock.
                self.node.pools.find(source).map_err(NodeError::of_source)?;
                let lock = self.then(source)?;
                let source = lock.ready(source).map_err(NodeError::of_source)?.into_source()?;
                let plan = Plan { lock: self, pool: pool.clone(), copy: record(source.volume.shape())? };
                cut::begin(vec![plan], vec![source]).map_err(NodeError::of_source)?.pop().ok_or(NodeError::Interrupted)
            }
        }
    }
}

impl LockedVolume<'_> {
    pub fn resume_clone(self, request: &CreateRequest, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        let (lock, pool, id) = (self.lock, self.pool.clone(), self.id);
        lock.node.jobs.touch(id);
        let Some(progress) = self.state().progress().filter(|_| !lock.node.jobs.is_running(id)) else {
            return Ok(self.record());
        };
        let resumed = match remote {
            // Its view is here, wherever its source has gone.
            _ if progress.version == Some(Version::of(id)) => self.resume_here()?,
            Remote::No => self.resume_here()?,
            Remote::Unasked => return self.unless_hopeless().and(Err(NodeError::NeedsTicket(Some((id, progress))))),
            Remote::Offered(offered) if progress.version == Some(offered.version) => {
                tracing::info!(done = %progress.done, "the copy goes on");
                return Ok(self.unless_hopeless()?.start_transfer(offered));
            }
            Remote::Offered(_) => {
                tracing::info!("the source may have changed, so the copy starts afresh");
                self.unless_hopeless()?.erase().map(|()| None)?
            }
        };
        resumed.map_or_else(|| lock.create_clone(&pool, request, remote), Ok)
    }
}
