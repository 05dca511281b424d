//! The reports on snapshots.

use serde_json::{Value, json};

use super::{
    Report,
    backups::backup_json,
    present, row, size,
    volumes::{basic_json, basic_rows, created, volume_status},
};
use crate::proto::{berth, csi};

pub(super) fn snapshot_json(snapshot: &berth::Volume) -> Value {
    if snapshot.stored.is_some() {
        return backup_json(snapshot);
    }
    let mut json = basic_json(snapshot);
    json["backup"] = snapshot.backups.as_ref().and_then(|it| present(&it.serves)).into();
    json["temporary"] = snapshot.temporary.into();
    json["group"] = present(&snapshot.group).into();
    json["pauseMicros"] = snapshot.pause_micros.into();
    json["bookedBytes"] = snapshot.booked_bytes.unwrap_or(snapshot.size_bytes).into();
    json
}

fn group_json(members: &[berth::Volume]) -> Value {
    let (first, snapshots): (_, Vec<_>) =
        (members.first().cloned().unwrap_or_default(), members.iter().map(snapshot_json).collect());
    json!({"id": first.group, "name": first.group_name, "node": first.node, "createdAt": created(&first), "snapshots": snapshots})
}

impl Report {
    pub fn snapshots(snapshots: &[berth::Volume]) -> Self {
        let header = row(["NAME", "SIZE", "KIND", "CREATED", "POOL", "NODE", "SOURCE", "STATUS"]);
        let rows = snapshots.iter().map(|snapshot| {
            let berth::Volume { name, kind, pool, node, source, .. } = snapshot;
            row([
                name,
                &size(snapshot.size_bytes),
                kind,
                &created(snapshot).unwrap_or_default(),
                pool,
                node,
                source,
                &volume_status(snapshot),
            ])
        });
        Self::new([header].into_iter().chain(rows), snapshots.iter().map(snapshot_json).collect())
    }

    pub fn snapshot(detail: &berth::VolumeDetail) -> Self {
        let snapshot = detail.volume.clone().unwrap_or_default();
        if snapshot.stored.is_some() {
            return Self::backup(&snapshot);
        }
        let (mut rows, mut json) = (basic_rows(detail, &snapshot), snapshot_json(&snapshot));
        rows.push(row(["pool", &snapshot.pool]));
        rows.extend(present(&snapshot.group).map(|id| row(["group", &format!("{} ({id})", snapshot.group_name)])));
        rows.extend(snapshot.backups.as_ref().map(|it| row(["backup", &it.serves])));
        rows.push(row(["booked", &size(snapshot.booked_bytes.unwrap_or(snapshot.size_bytes))]));
        rows.extend(
            snapshot.pause_micros.map(|micros| row(["pause", &format!("{:.1} ms", f64::from(micros) / 1000.0)])),
        );
        json["allocatedBytes"] = detail.allocated_bytes.into();
        Self::new(rows, json)
    }

    pub fn group(members: &[berth::Volume]) -> Self {
        let is_stored = members.iter().any(|member| member.stored.is_some());
        Self { json: group_json(members), ..if is_stored { Self::backups(members) } else { Self::snapshots(members) } }
    }

    pub fn deleted_group(members: &[berth::Volume]) -> Self {
        Self::new(members.iter().map(|it| row([&format!("deleted {} ({})", it.name, it.id)])), group_json(members))
    }

    pub fn ranges(ranges: &[csi::BlockMetadata]) -> Self {
        let rows = ranges.iter().map(|it| row([&it.byte_offset.to_string(), &it.size_bytes.to_string()]));
        let json = ranges.iter().map(|it| json!({"offset": it.byte_offset, "length": it.size_bytes})).collect();
        Self::new([row(["OFFSET", "LENGTH"])].into_iter().chain(rows), json)
    }
}
