//! The reports on volumes, and what those on snapshots share with them.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Report, backups, present, row, size, snapshots::snapshot_json, standbys, status};
use crate::{cli::Outcome, proto::berth};

pub(super) fn volume_status(volume: &berth::Volume) -> String {
    let Some(progress) = volume.copying else {
        return if volume.is_arriving() { "arrived, and not yet the owner" } else { status(&volume.problem) }.into();
    };
    let whither = present(&volume.destination).map(|node| format!(" to {node}")).unwrap_or_default();
    let stopped = problem(volume).map(|why| format!("; {why}")).unwrap_or_default();
    format!("copying{whither}: {} of {}{stopped}", size(progress.done_bytes), size(progress.total_bytes))
}

fn problem(volume: &berth::Volume) -> Option<&str> {
    present(&volume.problem).filter(|_| !volume.only_copying)
}

pub fn moment(unix_seconds: u64) -> String {
    // The last second that has a date with four digits.
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(unix_seconds.min(253_402_300_799));
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(super) fn created(volume: &berth::Volume) -> Option<String> {
    (volume.created_unix_nanos > 0).then(|| moment(volume.created_unix_nanos / 1_000_000_000))
}

pub(super) fn basic_json(volume: &berth::Volume) -> Value {
    json!({
        "id": volume.id,
        "name": present(&volume.name),
        "node": volume.node,
        "pool": volume.pool,
        "sizeBytes": volume.size_bytes,
        "kind": present(&volume.kind),
        "source": present(&volume.source),
        "createdAt": created(volume),
        "problem": problem(volume),
        "copying": volume.copying.map(|it| json!({"doneBytes": it.done_bytes, "totalBytes": it.total_bytes})),
    })
}

pub(super) fn volume_json(volume: &berth::Volume) -> Value {
    let mut json = basic_json(volume);
    json["parameters"] = json!(volume.parameters);
    json["claim"] = present(&volume.claim).into();
    json["generation"] = volume.custody.as_ref().map(|custody| custody.generation).into();
    json["backups"] = backups::status_json(volume);
    json["standby"] = volume.standby.as_ref().map(standbys::standby_json).into();
    json["destination"] = present(&volume.destination).into();
    json
}

/// What volumes and snapshots both show.
pub(super) fn basic_rows(detail: &berth::VolumeDetail, volume: &berth::Volume) -> Vec<Vec<String>> {
    let mut rows = vec![
        row(["name", &volume.name]),
        row(["id", &volume.id]),
        row(["node", &volume.node]),
        row(["kind", &volume.kind]),
        row(["size", &format!("{} ({} on disk)", size(volume.size_bytes), size(detail.allocated_bytes))]),
        row(["status", &volume_status(volume)]),
    ];
    rows.extend(created(volume).map(|time| row(["created", &time])));
    rows.extend(present(&volume.source).map(|source| row(["source", source])));
    rows.extend(volume.custody.as_ref().map(|custody| row(["generation", &custody.generation.to_string()])));
    rows.extend(present(&volume.claim).map(|claim| row(["claim", claim])));
    rows.extend(
        volume.standby.as_ref().map(|it| row(["standby", &format!("on {}, {}", it.node, standbys::content(it))])),
    );
    rows.extend(backups::status_rows(volume));
    rows
}

impl Report {
    pub fn trash(all: &[berth::Volume]) -> Self {
        let header = row(["NAME", "SIZE", "KIND", "POOL", "NODE", "CLAIM", "WHY", "KEPT UNTIL", "ID"]);
        let describe = |kept: &berth::Volume| {
            let (berth::Volume { name, kind, pool, node, claim, id, .. }, deleted) =
                (kept, kept.deleted.clone().unwrap_or_default());
            let (until, mut json) = (moment(deleted.until_unix_seconds), volume_json(kept));
            json["deleted"] = json!({"id": deleted.was, "cause": deleted.cause, "at": moment(deleted.since_unix_seconds), "keptUntil": until});
            (row([name, &size(kept.size_bytes), kind, pool, node, claim, &deleted.cause, &until, id]), json)
        };
        let (rows, json): (Vec<_>, Vec<_>) = all.iter().map(describe).unzip();
        Self::new([header].into_iter().chain(rows), json.into())
    }

    /// For people, only the manifest, so that it can be piped to kubectl.
    pub fn undeleted(volume: &berth::Volume, manifest: Value) -> Outcome<Self> {
        let caution =
            "A claim that asks for more, or for another access mode or attributes class, gets a new, empty volume.";
        let (text, mut json) = (
            format!("# {} is back on {}\n# {caution}\n{}", volume.id, volume.node, serde_saphyr::to_string(&manifest)?),
            volume_json(volume),
        );
        json["persistentVolume"] = manifest;
        Ok(Self { text, json, failure: None })
    }

    pub fn sweep(preview: &berth::SweepPreview) -> Self {
        let describe = |berth::sweep_preview::Finding { volume, verdict, evidence }: &_| {
            let berth::Volume { name, node, id, .. } = volume.clone().unwrap_or_default();
            (
                row([&name, &node, &id, verdict, evidence]),
                json!({"id": id, "name": name, "node": node, "verdict": verdict, "evidence": evidence}),
            )
        };
        let (rows, json): (Vec<_>, Vec<_>) = preview.findings.iter().map(describe).unzip();
        Self::new([row(["NAME", "NODE", "ID", "VERDICT", "EVIDENCE"])].into_iter().chain(rows), json.into())
    }

    pub fn volumes(volumes: &[berth::Volume]) -> Self {
        let header = row(["NAME", "SIZE", "KIND", "PROVISIONING", "POOL", "NODE", "ID", "STATUS"]);
        let rows = volumes.iter().map(|volume| {
            let berth::Volume { name, kind, pool, node, id, .. } = volume;
            let provisioning = volume.parameters.get("provisioning").map_or("", String::as_str);
            row([name, &size(volume.size_bytes), kind, provisioning, pool, node, id, &volume_status(volume)])
        });
        Self::new([header].into_iter().chain(rows), volumes.iter().map(volume_json).collect())
    }

    pub fn volume(detail: &berth::VolumeDetail) -> Self {
        let volume = detail.volume.clone().unwrap_or_default();
        let mut rows = basic_rows(detail, &volume);
        rows.extend(volume.parameters.iter().map(|(key, value)| row([key, value])));
        let access = |read_only| if read_only { " (read-only)" } else { "" };
        for device in &detail.devices {
            let cached = if device.direct_io { "" } else { " (no direct I/O)" };
            rows.push(row(["device", &format!("{}{}{cached}", device.path, access(device.read_only))]));
        }
        let targets = detail.mounts.iter().filter(|mount| !mount.staged_at.is_empty());
        rows.extend(targets.map(|mount| row(["mounted at", &format!("{}{}", mount.path, access(mount.read_only))])));
        let (growth, repair) = (detail.pending_growth.as_ref(), detail.last_repair.as_ref());
        rows.extend(growth.map(|growth| {
            let outlook = present(&growth.failure)
                .map_or("it grows when next staged".into(), |why| format!("it could not grow: {why}"));
            row(["growth pending", &format!("the filesystem has {}; {outlook}", size(growth.filesystem_bytes))])
        }));
        rows.extend(repair.map(|it| row(["last repair", &format!("{}: {}", moment(it.unix_seconds), it.summary)])));

        let mut json = volume_json(&volume);
        json["pendingGrowth"] =
            growth.map(|it| json!({"filesystemBytes": it.filesystem_bytes, "failure": present(&it.failure)})).into();
        json["lastRepair"] = repair.map(|it| json!({"at": moment(it.unix_seconds), "summary": it.summary})).into();
        json["warnings"] = detail.warnings.clone().into();
        json["allocatedBytes"] = detail.allocated_bytes.into();
        let device = |device: &berth::Device| json!({"path": device.path, "readOnly": device.read_only, "directIo": device.direct_io});
        json["devices"] = detail.devices.iter().map(device).collect();
        let mount = |mount: &berth::Mount| json!({"path": mount.path, "readOnly": mount.read_only, "stagedAt": present(&mount.staged_at)});
        json["mounts"] = detail.mounts.iter().map(mount).collect();
        Self::new(rows, json)
    }

    pub fn filesystem(report: &berth::FilesystemReport) -> Self {
        use berth::filesystem_report::Verdict;
        let (verdict, failure) = match report.verdict() {
            Verdict::Clean => ("clean", None),
            Verdict::Damaged => {
                ("damaged", Some("the filesystem is damaged; `berth volume repair` mends what can be mended"))
            }
            Verdict::Unknown => (
                "unknown",
                Some("its journal awaits replay, so these findings may be false; stage it once, or repair it"),
            ),
        };
        let snapshot = report.snapshot.as_ref();
        // As rows, so that what the tool quotes from the volume is escaped.
        let mut rows: Vec<_> =
            report.output.lines().filter(|line| !line.is_empty()).map(|line| row([&line.replace('\t', " ")])).collect();
        rows.extend(
            snapshot.map(|it| row([&format!("the snapshot {} ({}) has the volume as it was", it.name, it.id)])),
        );
        rows.push(row([&format!("verdict: {verdict}")]));
        let json = json!({"verdict": verdict, "output": report.output, "snapshot": snapshot.map(snapshot_json)});
        Self { failure: failure.map(String::from), ..Self::new(rows, json) }
    }

    pub fn deleted(volume: &berth::Volume) -> Self {
        Self::new([row([&format!("deleted {} ({})", volume.name, volume.id)])], volume_json(volume))
    }
}
