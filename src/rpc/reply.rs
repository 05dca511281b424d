//! Turns what a node knows into protobuf.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{backups, page::Listed};
use crate::{
    linux::{Counters, filesystem},
    messages::{content_source, topology},
    node::{Check, Detail, FilesystemReport, Offer, PoolReport, PoolState, Reading, Summary, Traffic},
    pool::Verdict,
    proto::{
        berth,
        csi::{self, controller_service_capability as capability},
    },
    volume::{Bytes, Cause, Encryption, Location, Map, Provisioning, Repair, Standby, State, Volume},
};

/// A volume with no topology gets a PersistentVolume with no node affinity.
pub fn volume(known: berth::Volume) -> csi::Volume {
    csi::Volume {
        capacity_bytes: Bytes(known.size_bytes).signed(),
        accessible_topology: known.custody.is_none().then(|| topology(&known.node)).into_iter().collect(),
        volume_context: known.custody.map(|custody| custody.context).unwrap_or_default(),
        content_source: content_source(known.source),
        volume_id: known.id,
    }
}

pub fn snapshot(known: berth::Volume) -> csi::Snapshot {
    csi::Snapshot {
        size_bytes: Bytes(known.size_bytes).minus(Bytes(known.rounding_bytes)).signed(),
        creation_time: Some((SystemTime::UNIX_EPOCH + Duration::from_nanos(known.created_unix_nanos)).into()),
        ready_to_use: known.problem.is_empty() && known.copying.is_none(),
        group_snapshot_id: known.group,
        snapshot_id: known.id,
        source_volume_id: known.source,
    }
}

pub fn snapshots((snapshots, next_token): Listed) -> csi::ListSnapshotsResponse {
    let is_uncut = |known: &berth::Volume| known.copying.is_some() && known.created_unix_nanos == 0;
    let entries = snapshots
        .into_iter()
        .filter(|known| !known.temporary && !known.condemned && !is_uncut(known))
        .map(|known| csi::list_snapshots_response::Entry { snapshot: Some(snapshot(known)) });
    csi::ListSnapshotsResponse { entries: entries.collect(), next_token }
}

pub fn ticket(offer: Offer, secret: Vec<u8>) -> berth::Ticket {
    berth::Ticket {
        secret,
        version: offer.version.0,
        kind: offer.shape.kind.to_string(),
        size_bytes: offer.shape.size.0,
        filesystem_bytes: offer.shape.filesystem_size.0,
        address: String::new(),
        needs: offer.shape.needs.into(),
        differences: None,
        source: None,
    }
}

pub fn condition(problem: String) -> csi::VolumeCondition {
    let abnormal = !problem.is_empty();
    csi::VolumeCondition { abnormal, message: if abnormal { problem } else { "the volume is healthy".into() } }
}

fn volume_and_condition(known: berth::Volume) -> (Option<csi::Volume>, Option<csi::VolumeCondition>) {
    let condition = condition(known.problem.clone());
    (Some(volume(known)), Some(condition))
}

pub fn get(known: berth::Volume) -> csi::ControllerGetVolumeResponse {
    let (volume, volume_condition) = volume_and_condition(known);
    let status = csi::controller_get_volume_response::VolumeStatus { volume_condition };
    csi::ControllerGetVolumeResponse { volume, status: Some(status) }
}

pub fn list((volumes, next_token): Listed) -> csi::ListVolumesResponse {
    use csi::list_volumes_response::{Entry, VolumeStatus};
    let entries =
        volumes.into_iter().filter(|known| known.copying.is_none() && !known.condemned).map(volume_and_condition);
    let entries =
        entries.map(|(volume, volume_condition)| Entry { volume, status: Some(VolumeStatus { volume_condition }) });
    csi::ListVolumesResponse { entries: entries.collect(), next_token }
}

/// For volumes with these parameters, out of the room in the pools.
pub fn capacity(total: Bytes, largest: Bytes, parameters: &Map) -> csi::GetCapacityResponse {
    let [total, largest] = [total, largest].map(|room| room.minus(Encryption::among(parameters).data_offset()));
    csi::GetCapacityResponse { available_capacity: total.signed(), maximum_volume_size: Some(largest.signed()) }
}

pub fn controller_capabilities() -> csi::ControllerGetCapabilitiesResponse {
    use capability::rpc::Type::*;
    let all = [
        CreateDeleteVolume,
        ListVolumes,
        GetCapacity,
        ExpandVolume,
        VolumeCondition,
        GetVolume,
        SingleNodeMultiWriter,
        ModifyVolume,
        CreateDeleteSnapshot,
        ListSnapshots,
        GetSnapshot,
        CloneVolume,
        GetVolumeHealth,
        ListVolumeHealth,
    ];
    let wrap = |kind: capability::rpc::Type| csi::ControllerServiceCapability {
        r#type: Some(capability::Type::Rpc(capability::Rpc { r#type: kind.into() })),
    };
    csi::ControllerGetCapabilitiesResponse { capabilities: all.map(wrap).into() }
}

pub fn record(record: &Volume) -> berth::Volume {
    let state = record.state();
    let only_copying = record.is_snapshot() && !state.is_comparable() && !state.is_condemned();
    berth::Volume {
        id: record.id.into(),
        name: record.name.as_str().into(),
        node: record.node.to_string(),
        pool: record.pool.to_string(),
        size_bytes: record.capacity().0,
        kind: record.kind.to_string(),
        parameters: record.effective_parameters(),
        problem: if only_copying { "it is not whole".into() } else { String::new() },
        only_copying,
        pause_micros: record.pause_micros,
        booked_bytes: record.booked_size.map(|size| size.0),
        created_unix_nanos: if record.is_snapshot() && state.is_uncut() { 0 } else { record.created_unix_nanos },
        claim: record.claim.clone().unwrap_or_default(),
        source: record.source_text().unwrap_or_default(),
        copying: state.progress().map(|it| berth::Progress { done_bytes: it.done.0, total_bytes: it.total.0 }),
        temporary: record.temporary,
        custody: (!record.is_pinned()).then(|| ownership(record)),
        group: record.group.as_ref().map(|group| group.id.into()).unwrap_or_default(),
        group_name: record.group.as_ref().map(|group| group.name.as_str().into()).unwrap_or_default(),
        cluster: record.cluster.clone().unwrap_or_default(),
        untouched: record.untouched,
        condemned: state.is_condemned(),
        deleted: state.trash().map(|trash| berth::Deleted {
            was: trash.was.into(),
            cause: trash.cause.to_string(),
            since_unix_seconds: trash.since_unix_seconds,
            until_unix_seconds: trash.until_unix_seconds,
            is_old_copy: matches!(trash.cause, Cause::Superseded(_)),
        }),
        destination: String::new(),
        ailments: Vec::new(),
        stored: None,
        standby: None,
        replaces: record.replaces.as_ref().map(|it| it.id.into()).unwrap_or_default(),
        backups: backups::status(record, None),
        needs: record.needs.into(),
        rounding_bytes: record.capacity().minus(record.restore_size()).0,
    }
}

fn ownership(record: &Volume) -> berth::Custody {
    let (arriving, leaving, version) = match record.status.out_of_trash().state() {
        State::Offered(version) => (false, None, Some(*version)),
        State::Arriving(progress) => (true, None, progress.version),
        State::Arrived(version) => (true, None, *version),
        State::Sealed { to, version } => (false, Some(to.into()), *version),
        _ => (false, None, None),
    };
    let custody = berth::Custody {
        generation: record.generation().0,
        arriving,
        leaving,
        version: version.map(|it| it.0),
        context: record.context(),
        point_unix_nanos: record.point_unix_nanos,
        round_millis: 0,
    };
    let Some(Standby { owner, content, .. }) = record.state().standby() else { return custody };
    let point = content.point();
    berth::Custody {
        generation: owner.generation.0,
        leaving: Some(owner.into()),
        version: point.map(|it| it.version).or(content.progress().and_then(|it| it.version)).map(|it| it.0),
        point_unix_nanos: point.map(|it| it.unix_nanos),
        round_millis: point.map_or(0, |it| it.round_millis),
        ..custody
    }
}

pub fn summary(summary: Summary) -> berth::Volume {
    let mut known = berth::Volume {
        id: summary.id.to_string(),
        node: summary.node.to_string(),
        pool: summary.pool.to_string(),
        size_bytes: summary.size.0,
        backups: summary.record.as_deref().and_then(|record| backups::status(record, summary.backups)),
        ..summary.record.as_deref().map(record).unwrap_or_default()
    };
    if let Some(problem) = summary.problem {
        (known.ailments, known.problem, known.only_copying) = (vec![problem.reason.into()], problem.message, false);
    }
    known
}

pub fn detail(detail: Detail) -> berth::VolumeDetail {
    let devices = detail.devices.iter().map(|device| berth::Device {
        path: device.path().display().to_string(),
        read_only: device.read_only,
        direct_io: device.direct_io,
    });
    let mounts = detail.mounts.iter().map(|mount| berth::Mount {
        path: mount.path.display().to_string(),
        staged_at: mount.staged_at.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
        read_only: mount.read_only,
    });
    let record = detail.summary.record.clone();
    let growth = |record: &Arc<Volume>| berth::PendingGrowth {
        filesystem_bytes: record.filesystem_size.minus(record.data_offset()).0,
        failure: record.filesystem.growth_failure.clone().unwrap_or_default(),
    };
    let repair = record.as_ref().and_then(|record| record.filesystem.last_repair.clone());
    berth::VolumeDetail {
        pending_growth: record.as_ref().filter(|record| record.pending_growth().is_some()).map(growth),
        last_repair: repair.map(|Repair { unix_seconds, summary }| berth::Repair { unix_seconds, summary }),
        warnings: record.as_deref().map(Volume::warnings).unwrap_or_default(),
        objects: record.as_ref().and_then(|record| record.objects.as_deref()).unwrap_or_default().into(),
        allocated_bytes: detail.allocated.0,
        devices: devices.collect(),
        mounts: mounts.collect(),
        volume: Some(summary(detail.summary)),
    }
}

pub fn filesystem(FilesystemReport { verdict, output, snapshot }: FilesystemReport) -> berth::FilesystemReport {
    use berth::filesystem_report::Verdict;
    let verdict = match verdict {
        filesystem::check::Verdict::Clean => Verdict::Clean,
        filesystem::check::Verdict::Damaged => Verdict::Damaged,
        filesystem::check::Verdict::JournalAwaitsReplay => Verdict::Unknown,
    };
    berth::FilesystemReport { verdict: verdict.into(), output, snapshot: snapshot.as_deref().map(record) }
}

pub fn pool(node: &Location, PoolReport { spec, state }: PoolReport) -> berth::Pool {
    let (kind, location) = spec.backend.parts();
    let mut pool = berth::Pool {
        name: spec.name.to_string(),
        node: node.to_string(),
        kind: kind.into(),
        location,
        overcommit: spec.overcommit_percent as f64 / 100.0,
        warnings: spec.warnings.clone(),
        max_iops: spec.max_iops.map(u64::from),
        max_throughput: spec.max_throughput.map(u64::from),
        ..Default::default()
    };
    match state {
        Ok(PoolState { room, volumes, snapshots, trash, sector_sizes }) => {
            pool.kernel = Some(filesystem::kernel_version().into());
            pool.sector_sizes = sector_sizes.into_iter().map(|size| size.0).collect();
            pool.trash_bytes = trash.0;
            pool.snapshots = snapshots as u64;
            pool.size_bytes = room.size.0;
            pool.unclean_bytes = room.space.unclean.0;
            pool.missing_disks = room.space.missing_disks as u64;
            pool.full = room.space.writes_can_fail();
            pool.volumes = volumes as u64;
            pool.provisioned_bytes = room.provisioned.0;
            pool.available_thick_bytes = room.available(Provisioning::Thick).0;
            pool.available_thin_bytes = room.available(Provisioning::Thin).0;
        }
        Err(problem) => pool.problem = problem,
    }
    pool
}

pub fn traffic(Traffic { volume, counters }: Traffic) -> berth::traffic_list::Entry {
    let Counters { reads, writes, read_bytes, written_bytes, .. } = counters;
    berth::traffic_list::Entry { volume: Some(record(&volume)), reads, writes, read_bytes, written_bytes }
}

pub fn usage(node: &Location, Reading { summary, allocated, fullness, .. }: Reading) -> berth::usage_list::Entry {
    berth::usage_list::Entry {
        id: summary.id.into(),
        node: node.to_string(),
        size_bytes: summary.size.0,
        allocated_bytes: allocated.0,
        used_bytes: fullness.map(|it| it.used.0),
        used_percent: fullness.and_then(|it| it.percent).map(u32::from),
    }
}

pub fn check(node: &str, Check { subject, level, finding, remedy }: Check) -> berth::examination::Check {
    berth::examination::Check { node: node.into(), subject, level: level.name().into(), finding, remedy }
}

pub fn disk(node: &Location, Verdict { disk, pool, reason }: Verdict) -> berth::Disk {
    berth::Disk {
        node: node.to_string(),
        path: disk.path().display().to_string(),
        size_bytes: disk.size.0,
        model: disk.model,
        serial: disk.serial,
        rotational: disk.rotational,
        pool: pool.map(|pool| pool.to_string()).unwrap_or_default(),
        reason,
    }
}
