//! The controller's reports and their parts, to and from protobuf.

use std::sync::Arc;

use super::{PoolFigures, WireReason};
use crate::{
    cluster::{
        Party,
        reports::{
            BackupStatus, CopyState, Deleted, Following, Group, PoolReport, Problems, Progress, SnapshotCost,
            VolumeReport,
        },
    },
    proto::{berth, csi::VolumeHealthErrorType},
    volume::{
        Bytes, Encryption, Generation, IdType, KernelVersion, Location, Needs, Owner, Reason, SectorSize, Version,
        VolumeId,
    },
};

impl VolumeReport {
    /// `None` for a type of id that this release lacks, and for a journal, which is its node's own affair.
    pub fn read(holder: &Location, volume: berth::Volume) -> Option<Self> {
        let id = volume.id.parse().ok().filter(|id: &VolumeId| id.id_type() != IdType::Journal)?;
        Some(volume_report(id, holder, volume))
    }

    #[cfg(test)]
    pub fn blank(id: VolumeId, holder: &Location) -> Self {
        volume_report(id, holder, berth::Volume::default())
    }
}

pub(super) fn volume_report(id: VolumeId, holder: &Location, volume: berth::Volume) -> VolumeReport {
    let is_pinned = volume.custody.is_none();
    let berth::Custody { generation, arriving, leaving, version, context, point_unix_nanos, round_millis } =
        volume.custody.unwrap_or_default();
    let progress = volume.copying.map(|it| Progress { done: Bytes(it.done_bytes), total: Bytes(it.total_bytes) });
    let deleted = volume.deleted.map(|it| Deleted {
        was: it.was.parse().ok(),
        cause: it.cause,
        since_unix_seconds: it.since_unix_seconds,
        until_unix_seconds: it.until_unix_seconds,
        is_old_copy: it.is_old_copy,
    });
    let backups = Some(backup_status(volume.backups.unwrap_or_default(), &volume.source));
    VolumeReport {
        id,
        backups: backups.filter(|status| *status != BackupStatus::default()).map(Box::new),
        holder: holder.clone(),
        recorded_node: Location::of(&volume.node),
        pool: volume.pool.parse().unwrap_or_default(),
        size: Bytes(volume.size_bytes),
        name: volume.name.parse().ok(),
        state: match (progress, arriving) {
            _ if id.id_type() == IdType::Standby => CopyState::Standby(
                Following { owner: leaving.unwrap_or_default().into(), progress, round_millis }.into(),
            ),
            (Some(progress), true) => CopyState::Arriving(progress),
            (Some(progress), false) => CopyState::Copying(progress),
            (None, true) => CopyState::Arrived,
            (None, false) => leaving.map_or(CopyState::Ready, |to| CopyState::Sealed(to.into())),
        },
        generation: Generation(generation),
        version: version.map(Version),
        point_unix_nanos,
        context: (!is_pinned).then(|| context.into()),
        parameters: volume.parameters.into(),
        kind: volume.kind,
        needs: volume.needs.into(),
        rounding: Bytes(volume.rounding_bytes),
        created_unix_nanos: volume.created_unix_nanos,
        claim: volume.claim,
        cluster: volume.cluster,
        source: volume.source.parse().ok(),
        replaces: volume.replaces.parse().ok().map(Box::new),
        group: volume.group.parse().ok().map(|id| Group { id, name: volume.group_name }.into()),
        deleted: deleted.map(Box::new),
        cost: (volume.pause_micros.is_some() || volume.booked_bytes.is_some())
            .then(|| SnapshotCost { pause_micros: volume.pause_micros, booked: volume.booked_bytes.map(Bytes) }.into()),
        is_temporary: volume.temporary,
        is_untouched: volume.untouched,
        is_condemned: volume.condemned,
        is_only_copying: volume.only_copying,
        problems: Problems {
            message: if volume.only_copying { String::new() } else { volume.problem },
            reasons: volume.ailments.into_iter().map(WireReason).collect(),
        },
    }
}

fn backup_status(status: berth::BackupStatus, source: &str) -> BackupStatus {
    let progress = status.progress.map(|it| Progress { done: Bytes(it.done_bytes), total: Bytes(it.total_bytes) });
    BackupStatus {
        restored_from: source.parse().ok(),
        last: status.last.parse().ok().map(|id| (id, status.last_unix_nanos)),
        running: status.running.parse().ok().zip(progress),
        failure: Some(status.failure).filter(|why| !why.is_empty()),
        serves: status.serves.parse().ok(),
        is_unknown_to_store: status.unknown_to_store,
        is_sent: status.sent,
    }
}

impl From<BackupStatus> for berth::BackupStatus {
    fn from(status: BackupStatus) -> Self {
        let ((last, time), (running, progress)) = (status.last.unzip(), status.running.unzip());
        let [last, running, serves] = [last, running, status.serves].map(|id| id.map(String::from).unwrap_or_default());
        Self {
            last,
            last_unix_nanos: time.unwrap_or_default(),
            running,
            progress: progress.map(Into::into),
            failure: status.failure.unwrap_or_default(),
            serves,
            unknown_to_store: status.is_unknown_to_store,
            sent: status.is_sent,
        }
    }
}

impl From<VolumeReport> for berth::Volume {
    fn from(report: VolumeReport) -> Self {
        let custody = report.context.as_deref().map(|context| berth::Custody {
            generation: report.generation.0,
            arriving: report.is_incoming(),
            leaving: report.sealed_for().or(report.followed()).map(Into::into),
            point_unix_nanos: report.point_unix_nanos,
            round_millis: report.following().map_or(0, |it| it.round_millis),
            version: report.version.map(|version| version.0),
            context: context.clone(),
        });
        let only_copying = report.is_only_copying && report.problems.message.is_empty();
        let copying = report.progress().map(Into::into);
        let (group, group_name) = report.group.map(|group| (group.id.into(), group.name)).unwrap_or_default();
        let restored_from = report.backups.as_ref().and_then(|it| it.restored_from.clone()).map(String::from);
        Self {
            id: report.id.into(),
            stored: None,
            standby: None,
            replaces: report.replaces.map(|id| id.to_string()).unwrap_or_default(),
            backups: report.backups.map(|it| (*it).into()).filter(|it| *it != berth::BackupStatus::default()),
            name: report.name.map(|name| name.as_str().into()).unwrap_or_default(),
            node: report.recorded_node.to_string(),
            pool: report.pool.to_string(),
            size_bytes: report.size.0,
            kind: report.kind,
            parameters: Arc::unwrap_or_clone(report.parameters),
            problem: if only_copying { "it is still being copied".into() } else { report.problems.message },
            created_unix_nanos: report.created_unix_nanos,
            claim: report.claim,
            source: report.source.map(String::from).or(restored_from).unwrap_or_default(),
            copying,
            temporary: report.is_temporary,
            custody,
            cluster: report.cluster,
            untouched: report.is_untouched,
            condemned: report.is_condemned,
            deleted: report.deleted.map(|it| berth::Deleted {
                was: it.was.map(String::from).unwrap_or_default(),
                cause: it.cause,
                since_unix_seconds: it.since_unix_seconds,
                until_unix_seconds: it.until_unix_seconds,
                is_old_copy: it.is_old_copy,
            }),
            destination: String::new(),
            ailments: report.problems.reasons.into_iter().map(|reason| reason.0).collect(),
            needs: report.needs.into(),
            rounding_bytes: report.rounding.0,
            group,
            group_name,
            only_copying,
            pause_micros: report.cost.as_ref().and_then(|cost| cost.pause_micros),
            booked_bytes: report.cost.and_then(|cost| cost.booked).map(|size| size.0),
        }
    }
}

impl From<&VolumeReport> for berth::Standby {
    fn from(standby: &VolumeReport) -> Self {
        let (point_unix_nanos, copying) = (standby.point_unix_nanos, standby.progress().map(Into::into));
        Self { node: standby.holder.to_string(), point_unix_nanos, copying }
    }
}

pub(super) fn pool_report(node: &Location, pool: berth::Pool) -> Option<PoolReport> {
    Some(PoolReport {
        node: node.clone(),
        name: pool.name.parse().ok()?,
        problem: Some(pool.problem.clone()).filter(|problem| !problem.is_empty()),
        available_thick: Bytes(pool.available_thick_bytes),
        available_thin: Bytes(pool.available_thin_bytes),
        sector_sizes: match pool.kernel {
            Some(_) => Some(pool.sector_sizes.iter().copied().map(SectorSize).collect()),
            // An agent of the first release gives every file the same, and does not say what its disks have.
            None => (pool.kind == "dir" && pool.problem.is_empty()).then(|| vec![SectorSize::OF_LOOPS]),
        },
        kernel: pool.kernel.map(Into::into),
        figures: PoolFigures(pool),
    })
}

impl From<PoolReport> for berth::Pool {
    fn from(report: PoolReport) -> Self {
        Self {
            problem: report.problem.unwrap_or_default(),
            available_thick_bytes: report.available_thick.0,
            available_thin_bytes: report.available_thin.0,
            ..report.figures.0
        }
    }
}

impl From<Progress> for berth::Progress {
    fn from(progress: Progress) -> Self {
        Self { done_bytes: progress.done.0, total_bytes: progress.total.0 }
    }
}

impl From<Reason> for WireReason {
    fn from(reason: Reason) -> Self {
        Self(reason.into())
    }
}

impl From<Reason> for berth::Ailment {
    fn from(reason: Reason) -> Self {
        use Reason::*;
        let status = match reason {
            DataTruncated => VolumeHealthErrorType::DataLoss,
            NodeUnreachable | PoolUnavailable | RecordDamaged | DataUnreachable | CopyStopped | Sealed
            | FilesystemDamaged => VolumeHealthErrorType::Inaccessible,
            FilesystemFault | SpaceNotReserved | PoolFull | LimitsNotInForce | NameClash | Conflict | StandbyBehind => {
                VolumeHealthErrorType::Degraded
            }
        };
        Self { status: status.into(), reason: format!("{reason:?}") }
    }
}

impl From<&Owner> for berth::Title {
    fn from(owner: &Owner) -> Self {
        Self { node: owner.node.to_string(), generation: owner.generation.0 }
    }
}

impl From<berth::Title> for Owner {
    fn from(owner: berth::Title) -> Self {
        Self { node: Location::of(&owner.node), generation: Generation(owner.generation) }
    }
}

impl From<KernelVersion> for berth::KernelVersion {
    fn from(KernelVersion(major, minor): KernelVersion) -> Self {
        Self { major, minor }
    }
}

impl From<berth::KernelVersion> for KernelVersion {
    fn from(version: berth::KernelVersion) -> Self {
        Self(version.major, version.minor)
    }
}

impl From<berth::Party> for Party {
    fn from(party: berth::Party) -> Self {
        Self { node: Location::of(&party.node), has_own_certificate: party.has_own_certificate }
    }
}

impl From<Needs> for Option<berth::Needs> {
    fn from(needs: Needs) -> Self {
        let sector_size = needs.sector_size.map_or(0, |size| size.0);
        (needs != Needs::default()).then(|| berth::Needs {
            sector_size,
            oldest_kernel: needs.oldest_kernel.map(Into::into),
            luks2: !needs.encryption.is_none(),
            awaits_format: needs.awaits_format,
        })
    }
}

impl From<Option<berth::Needs>> for Needs {
    fn from(needs: Option<berth::Needs>) -> Self {
        let berth::Needs { sector_size, oldest_kernel, luks2, awaits_format } = needs.unwrap_or_default();
        Self {
            sector_size: (sector_size > 0).then_some(SectorSize(sector_size)),
            oldest_kernel: oldest_kernel.map(Into::into),
            encryption: if luks2 { Encryption::Luks2 } else { Encryption::None },
            awaits_format,
        }
    }
}
