//! The source's side of a transfer: data that stays the same for as long as another node reads it.

use std::{ops::Range, sync::Arc};

use nix::errno::Errno;

use super::{Node, NodeError, OpenPool, capture::Subject};
use crate::{
    linux::{self, SysError, filesystem, image::Sink},
    volume::{AccessType, Digest, IdType, Shape, Version, Volume, VolumeId, VolumeName},
};

#[derive(Clone, Copy)]
pub struct Loan {
    /// The source, or a temporary snapshot of it.
    pub id: VolumeId,
    pub version: Version,
    pub shape: Shape,
}

impl Loan {
    pub(super) fn of(volume: &Volume) -> Option<Self> {
        let version = match volume.id.id_type() {
            IdType::Snapshot => Version(Digest::of(volume.id.to_string()).number()),
            _ => volume.lent?,
        };
        Some(Self { id: volume.id, version, shape: volume.shape() })
    }
}

fn temporary_name(source: VolumeId, borrower: &VolumeName) -> Result<VolumeName, NodeError> {
    let name = format!("for-a-clone-{}", Digest::of(format!("{source}{borrower}")));
    name.parse().map_err(|error: crate::volume::BadName| NodeError::CannotCopy(error.to_string()))
}

impl Node {
    /// `resuming` is the version of which the borrower has a part.
    pub fn lend(&self, source: VolumeId, borrower: &VolumeName, resuming: Option<Version>) -> Result<Loan, NodeError> {
        let name = temporary_name(source, borrower)?;
        if let Some(id) = self.id_of(IdType::Snapshot, &name) {
            // One that served an earlier volume of this name would give old data.
            let is_current = |loan: &Loan| Some(loan.version) == resuming || self.activities.is_unread(id);
            let (pool, snapshot) = self.sound(id)?;
            if let Some(loan) = Loan::of(&self.with_needs_read(&pool, &snapshot)?).filter(is_current) {
                self.activities.touch(id);
                return Ok(loan);
            }
            self.delete(id)?;
        }
        let subject = self.subject(source).map_err(|error| error.of_source())?;
        if subject.user.is_none() {
            return Ok(self.lend_as_it_lies(&subject)?.0);
        }
        let snapshot = self.take_snapshot(&subject, &name, None, true)?;
        self.activities.mark_unread(snapshot.id);
        Loan::of(&self.with_needs_read(&subject.pool, &snapshot)?).ok_or(NodeError::Interrupted)
    }

    pub(super) fn lend_as_it_lies(
        &self,
        Subject { pool, volume, .. }: &Subject,
    ) -> Result<(Loan, Arc<Volume>), NodeError> {
        let mut lent = self.with_needs_read(pool, volume)?;
        if lent.id.id_type() != IdType::Snapshot && (lent.lent.is_none() || !self.is_as_lent(pool, lent.id)?) {
            let mark = pool.store.write_mark(lent.id)?;
            lent.lent = Some(Version(u64::from_ne_bytes(linux::random()?)));
            pool.save_with_loan(lent.clone())?;
            self.activities.note_loan(lent.id, mark);
        }
        Ok((Loan::of(&lent).ok_or(NodeError::Interrupted)?, lent.into()))
    }

    /// A filesystem can gain features after `mkfs`, and an earlier release noted none.
    fn with_needs_read(&self, pool: &OpenPool, volume: &Volume) -> Result<Volume, NodeError> {
        let mut volume = volume.clone();
        if let AccessType::Mount(kind) = volume.kind {
            let data = pool.store.open(volume.id, false)?;
            volume.needs.oldest_kernel = filesystem::oldest_kernel(kind, &data, volume.needs.oldest_kernel)?;
        }
        Ok(volume)
    }

    /// False once something has written to it behind Berth's back. After a restart, that counts from the first look.
    pub(super) fn is_as_lent(&self, pool: &OpenPool, id: VolumeId) -> Result<bool, SysError> {
        Ok(self.activities.is_mark_of_loan(id, pool.store.write_mark(id)?))
    }

    /// Drops the temporary snapshot, if there is one.
    pub fn take_back(&self, source: VolumeId, borrower: &VolumeName) -> Result<(), NodeError> {
        self.id_of(IdType::Snapshot, &temporary_name(source, borrower)?).map_or(Ok(()), |id| self.delete(id))
    }

    /// Takes no lock, so that the volume can be staged meanwhile. That ends the loan.
    pub fn read_loan(&self, loan: Loan, range: Range<u64>, sink: Sink<NodeError>) -> Result<(), NodeError> {
        let _reading = self.activities.read(loan.id);
        let check = || {
            let (pool, volume) = self.sound(loan.id)?;
            pool.intact_allocation(&volume)?;
            let holds = Loan::of(&volume).is_some_and(|now| now.version == loan.version)
                && (loan.id.id_type() == IdType::Snapshot || self.is_as_lent(&pool, loan.id)?);
            holds.then_some((pool, volume)).ok_or_else(|| NodeError::Transfer("its source has come into use".into()))
        };
        let (pool, volume) = check()?;
        let image = pool.store.open_at_rest(&volume)?;
        // Checked after each read, and after the last hole.
        let scanned = image.scan(range.start..range.end.min(loan.shape.size.0), &mut |offset, bytes| {
            check().and_then(|_| sink(offset, bytes))
        });
        scanned.map_err(|error| match error {
            // Going on would fail at the same sector.
            NodeError::System(error) if error.is(Errno::EIO) => NodeError::CannotCopy(error.to_string()),
            other => other,
        })?;
        check().map(drop)
    }
}
