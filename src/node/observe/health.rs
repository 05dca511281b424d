//! Finds what is wrong with a volume.

use super::{PoolReport, Summary};
use crate::{
    linux::{Device, Mount, filesystem},
    node::{Node, NodeError, OpenPool, access::Attachments},
    volume::{Bytes, IdType, LimitKind, Problem, Provisioning, Reason, State, Volume},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolTrouble {
    Unavailable,
    DiskMissing,
    Full,
}

impl PoolReport {
    pub fn trouble(&self) -> Option<(PoolTrouble, String)> {
        match self.state.as_ref().map(|state| &state.room.space) {
            Err(why) => Some((PoolTrouble::Unavailable, why.clone())),
            Ok(space) if space.missing_disks > 0 => {
                Some((PoolTrouble::DiskMissing, format!("disks missing: {}", space.missing_disks)))
            }
            Ok(space) => space
                .writes_can_fail()
                .then(|| (PoolTrouble::Full, "it is full or nearly so, and writes can fail".into())),
        }
    }
}

impl From<NodeError> for Problem {
    fn from(error: NodeError) -> Self {
        if matches!(error, NodeError::Damaged(_)) { Reason::RecordDamaged } else { Reason::PoolUnavailable }
            .because(error)
    }
}

impl Node {
    /// Looks at no mount.
    pub fn problem_at_rest(&self, pool: &OpenPool, volume: &Volume) -> Option<Problem> {
        let copy_failure = || match volume.state() {
            State::Failed(why) => Some(Reason::CopyStopped.because(NodeError::SnapshotFailed(why.clone()))),
            state => self.jobs.failure(volume.id).map(|why| match (state, &*why) {
                (State::Standby(..), NodeError::NoRoom { .. }) => Reason::PoolFull.because(why),
                _ => Reason::CopyStopped.because(why),
            }),
        };
        let damage = || {
            let damage = volume.filesystem.damage.as_ref().filter(|_| volume.id.id_type() == IdType::Volume)?;
            Some(Reason::FilesystemDamaged.because(damage))
        };
        let fault = pool.expect_no_fault().err().map(Problem::from);
        fault.or_else(|| data_problem(pool, volume)).or_else(copy_failure).or_else(damage)
    }

    pub fn add_problems_in_use(&self, summary: &mut Summary, attachments: &Attachments) {
        let mut mounts = attachments.uses().filter_map(|note| attachments.at(&note.path));
        let in_use =
            || mounts.find_map(|(mount, device)| self.problem_in_use(summary.record.as_deref(), mount, device));
        summary.problem = summary.problem.take().or_else(in_use);
    }

    pub fn problem_in_use(&self, volume: Option<&Volume>, mount: &Mount, device: &Device) -> Option<Problem> {
        filesystem::fault(mount, device).map(|why| Reason::FilesystemFault.because(why)).or_else(|| {
            let limits = volume?.settings.limits;
            let cause =
                self.throttle.can_enforce(LimitKind::ALL.into_iter().find_map(|kind| limits.get(kind))?).err()?;
            Some(Reason::LimitsNotInForce.because(format!("its I/O limits are not in force: {cause}")))
        })
    }
}

fn data_problem(pool: &OpenPool, volume: &Volume) -> Option<Problem> {
    let footprint = pool.disks().footprint(volume.id);
    let Some(footprint) = footprint.as_ref().ok().filter(|footprint| footprint.length >= volume.size) else {
        let reason = if footprint.is_ok() { Reason::DataTruncated } else { Reason::DataUnreachable };
        return pool.intact_allocation(volume).err().map(|error| reason.because(error));
    };
    let (unreserved, space) = (volume.size.minus(footprint.allocated), || pool.disks().space().ok());
    match (volume.state(), volume.settings.provisioning) {
        _ if volume.id.id_type() != IdType::Volume => None,
        (State::Sealed { to, .. }, _) => Some(
            Reason::Sealed
                .because(format!("this copy is sealed, in favour of generation {} on {}", to.generation, to.node)),
        ),
        (_, Provisioning::Thick) if footprint.is_shared && space()?.shared_is_exposed => Some(
            Reason::SpaceNotReserved
                .because("it shares blocks with a copy, and the free space that overwriting them needs is taken"),
        ),
        _ if unreserved == Bytes(0) => None,
        (_, Provisioning::Thick) => {
            Some(Reason::SpaceNotReserved.because(format!("{unreserved} of its space is no longer reserved")))
        }
        (_, Provisioning::Thin) => space()?.thin_is_full.then(|| {
            Reason::PoolFull.because(format!(
                "it is thin and the pool \"{}\" is full or nearly so, so writes can fail",
                volume.pool
            ))
        }),
    }
}
