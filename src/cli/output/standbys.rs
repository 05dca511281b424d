//! The reports on standbys.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{
    Report, present, row, size,
    volumes::{basic_json, moment},
};
use crate::proto::berth;

pub(super) fn since(unix_nanos: u64) -> Duration {
    Duration::from_secs((UNIX_EPOCH + Duration::from_nanos(unix_nanos)).elapsed().unwrap_or_default().as_secs())
}

fn age(standby: &berth::Standby) -> Option<Duration> {
    standby.point_unix_nanos.map(since)
}

fn time(standby: &berth::Standby) -> Option<String> {
    standby.point_unix_nanos.map(|time| moment(time / 1_000_000_000))
}

pub(super) fn standby_json(standby: &berth::Standby) -> Value {
    json!({
        "node": standby.node,
        "dataAt": time(standby),
        "ageSeconds": age(standby).map(|age| age.as_secs()),
        "copying": standby.copying.map(|it| json!({"doneBytes": it.done_bytes, "totalBytes": it.total_bytes})),
    })
}

pub(super) fn content(standby: &berth::Standby) -> String {
    let progress = standby.copying.unwrap_or_default();
    match time(standby).zip(age(standby)) {
        Some((time, age)) => format!("as of {time}, {} ago", humantime::format_duration(age)),
        None => format!("copying: {} of {}", size(progress.done_bytes), size(progress.total_bytes)),
    }
}

impl Report {
    pub fn standbys(all: &[berth::Volume]) -> Self {
        let describe = |copy: &berth::Volume| {
            let berth::Volume { name, pool, node, claim, id, problem, .. } = copy;
            let point_unix_nanos = copy.custody.as_ref().and_then(|custody| custody.point_unix_nanos);
            let standby = berth::Standby { node: node.clone(), point_unix_nanos, copying: copy.copying };
            let mut json = basic_json(copy);
            json["claim"] = present(claim).into();
            json["standby"] = standby_json(&standby);
            (row([name, &size(copy.size_bytes), pool, node, claim, id, &content(&standby), problem]), json)
        };
        let (rows, json): (Vec<_>, Vec<_>) = all.iter().map(describe).unzip();
        let header = row(["NAME", "SIZE", "POOL", "NODE", "CLAIM", "ID", "DATA", "PROBLEM"]);
        Self::new([header].into_iter().chain(rows), json.into())
    }
}
