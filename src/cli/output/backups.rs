//! The reports on backups and stores.

use serde_json::{Value, json};

use super::{
    Report, present, row, size,
    volumes::{basic_json, created, moment, volume_status},
};
use crate::{
    cli::Outcome,
    proto::berth::{self, store_check::Verdict},
};

pub fn volume_name(backup: &berth::Volume) -> &str {
    backup.stored.as_ref().map_or("", |stored| &stored.volume_name)
}

pub(super) fn backup_json(backup: &berth::Volume) -> Value {
    let (mut json, stored) = (basic_json(backup), backup.stored.clone().unwrap_or_default());
    json["pool"] = Value::Null;
    json["store"] = stored.store.into();
    json["volume"] = present(&stored.volume_name).into();
    json["claim"] = present(&backup.claim).into();
    json["scheduled"] = stored.scheduled.into();
    json["group"] = present(&backup.group).into();
    json["ready"] = backup.problem.is_empty().into();
    json
}

fn last_time(status: &berth::BackupStatus) -> Option<String> {
    present(&status.last).map(|_| moment(status.last_unix_nanos / 1_000_000_000))
}

/// Of a volume.
pub(super) fn status_json(volume: &berth::Volume) -> Value {
    let describe = |it: &berth::BackupStatus| {
        let running =
            it.progress.map(|at| json!({"id": it.running, "doneBytes": at.done_bytes, "totalBytes": at.total_bytes}));
        json!({"last": present(&it.last), "lastAt": last_time(it), "running": running, "failure": present(&it.failure)})
    };
    volume.backups.as_ref().map(describe).into()
}

pub(super) fn status_rows(volume: &berth::Volume) -> impl Iterator<Item = Vec<String>> {
    let status = volume.backups.clone().unwrap_or_default();
    let running =
        |at: berth::Progress| format!("{} of {} ({})", size(at.done_bytes), size(at.total_bytes), status.running);
    let rows = [
        last_time(&status).map(|time| row(["last backup", &format!("{time} ({})", status.last)])),
        status.progress.map(|at| row(["backing up", &running(at)])),
        present(&status.failure).map(|why| row(["backup failure", why])),
    ];
    rows.into_iter().flatten()
}

const COLUMNS: [&str; 8] = ["NAME", "CLAIM", "VOLUME", "SIZE", "KIND", "CREATED", "ID", "STATUS"];

fn cells(backup: &berth::Volume, status: &str) -> Vec<String> {
    let (berth::Volume { name, claim, kind, id, .. }, time) = (backup, created(backup).unwrap_or_default());
    row([name, claim, volume_name(backup), &size(backup.size_bytes), kind, &time, id, status])
}

impl Report {
    pub fn backups(all: &[berth::Volume]) -> Self {
        let rows = all.iter().map(|backup| cells(backup, &volume_status(backup)));
        Self::new([row(COLUMNS)].into_iter().chain(rows), all.iter().map(backup_json).collect())
    }

    pub(super) fn backup(backup: &berth::Volume) -> Self {
        let rows = std::iter::zip(COLUMNS, cells(backup, &volume_status(backup))).filter(|(_, cell)| !cell.is_empty());
        let group = present(&backup.group).map(|id| row(["group", &format!("{} ({id})", backup.group_name)]));
        Self::new(rows.map(|(label, cell)| vec![label.to_lowercase(), cell]).chain(group), backup_json(backup))
    }

    pub fn store_check(all: &[Verdict]) -> Self {
        let describe = |Verdict { backup, checked_bytes, fault_count, first_faults }: &_| {
            let (backup, faults) = (backup.clone().unwrap_or_default(), first_faults.join("; "));
            let status = match fault_count.saturating_sub(first_faults.len() as u64) {
                _ if faults.is_empty() && backup.copying.is_some() => "unfinished".into(),
                _ if faults.is_empty() => format!("ok, with {} of data", size(*checked_bytes)),
                0 => format!("spoiled: {faults}"),
                more => format!("spoiled: {faults}; and {more} more"),
            };
            let mut json = backup_json(&berth::Volume { problem: backup.problem.clone() + &faults, ..backup.clone() });
            (json["checkedBytes"], json["faultCount"], json["faults"]) =
                (json!(checked_bytes), json!(fault_count), json!(first_faults));
            (cells(&backup, &status), json)
        };
        let (rows, json): (Vec<_>, Vec<_>) = all.iter().map(describe).unzip();
        let spoiled = all.iter().filter(|verdict| verdict.fault_count > 0).count();
        let failure =
            (spoiled > 0).then(|| format!("{spoiled} of {} backups are spoiled, and cannot be restored", all.len()));
        Self { failure, ..Self::new([row(COLUMNS)].into_iter().chain(rows), json.into()) }
    }

    /// Both forms can be piped to kubectl.
    pub fn recovery(chosen: &[([Value; 3], berth::Volume)]) -> Outcome<Self> {
        let mut text = String::new();
        for (objects, backup) in chosen {
            let (claim, kind) = (backup.claim.escape_debug(), backup.kind.escape_debug());
            text += &format!("# {claim}: {kind}, as of {}\n", created(backup).unwrap_or_default());
            for object in objects {
                text += &format!("---\n{}", serde_saphyr::to_string(object)?);
            }
        }
        let items: Vec<_> = chosen.iter().flat_map(|(objects, _)| objects).collect();
        Ok(Self { text, json: json!({"apiVersion": "v1", "kind": "List", "items": items}), failure: None })
    }
}
