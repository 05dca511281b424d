//! The reports that show volumes by their claims.

use std::time::Duration;

use serde_json::json;

use super::{
    Report, row, size,
    standbys::since,
    volumes::{volume_json, volume_status},
};
use crate::{proto::berth, volume::LimitKind};

pub struct ClaimRow {
    /// Its `claim` is the one that it is bound to now.
    pub volume: berth::Volume,
    pub pods: Vec<String>,
    pub used_bytes: Option<u64>,
}

/// In its largest unit.
fn age(unix_nanos: u64) -> String {
    let seconds = since(unix_nanos).as_secs();
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    humantime::format_duration(Duration::from_secs(seconds / unit * unit)).to_string()
}

fn limits(volume: &berth::Volume) -> String {
    let limit = |kind: LimitKind| volume.parameters.get(kind.key()).filter(|limit| *limit != "unlimited");
    let pair = |[read, write]: &[LimitKind; 2]| match (limit(*read), limit(*write)) {
        (Some(one), Some(other)) if one == other => vec![format!("{}={one}", read.general_key())],
        _ => [read, write].iter().filter_map(|kind| Some(format!("{}={}", kind.key(), limit(**kind)?))).collect(),
    };
    LimitKind::ALL.as_chunks().0.iter().flat_map(pair).collect::<Vec<_>>().join(",")
}

impl Report {
    pub fn claims(all: &[ClaimRow]) -> Self {
        let describe = |ClaimRow { volume, pods, used_bytes }: &ClaimRow| {
            let standby = volume.standby.as_ref().map(|it| it.point_unix_nanos.map_or("copying".into(), age));
            let backup =
                volume.backups.as_ref().filter(|it| !it.last.is_empty()).map(|it| age(it.last_unix_nanos) + " ago");
            let [used, standby, backup] = [used_bytes.map(size), standby, backup].map(Option::unwrap_or_default);
            let claim =
                if volume.claim.is_empty() { format!("(volume {})", volume.name) } else { volume.claim.clone() };
            let (total, status) = (size(volume.size_bytes), volume_status(volume));
            let mut json = volume_json(volume);
            (json["pods"], json["usedBytes"]) = (json!(pods), json!(used_bytes));
            (
                row([
                    &claim,
                    &pods.join(","),
                    &volume.node,
                    &total,
                    &used,
                    &limits(volume),
                    &standby,
                    &backup,
                    &status,
                ]),
                json,
            )
        };
        let (rows, json): (Vec<_>, Vec<_>) = all.iter().map(describe).unzip();
        let header = row(["CLAIM", "POD", "NODE", "SIZE", "USED", "LIMITS", "STANDBY AGE", "LAST BACKUP", "STATUS"]);
        Self::new([header].into_iter().chain(rows), json.into())
    }

    /// After an undelete or an import. `retained` are the PersistentVolumes that the claim's name had before.
    pub fn bound(volume: &berth::Volume, pv: &str, retained: impl IntoIterator<Item = String>) -> Self {
        let retained = Vec::from_iter(retained);
        let mut rows = vec![row([&format!("{} is bound to {pv}, on {}", volume.claim, volume.node)])];
        rows.extend(
            retained.iter().map(|old| row([&format!("its earlier PersistentVolume {old} is retained, with its data")])),
        );
        let mut json = volume_json(volume);
        (json["persistentVolumeName"], json["retained"]) = (json!(pv), json!(retained));
        Self::new(rows, json)
    }

    pub fn given_up(all: &[berth::Volume]) -> Self {
        let rows = all.iter().map(|it| row([&it.claim, &it.name, &size(it.size_bytes), &it.id]));
        let header = row(["CLAIM", "NAME", "SIZE", "ID"]);
        Self::new([header].into_iter().chain(rows), all.iter().map(volume_json).collect())
    }
}
