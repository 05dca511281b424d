//! What fills a node.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use serde_json::json;

use super::{Report, present, row, size};
use crate::{
    cli::table::table,
    proto::berth::{self, usage_list::Entry},
    volume::IdType,
};

const KINDS: [IdType; 4] = [IdType::Volume, IdType::Snapshot, IdType::Trash, IdType::Standby];

#[derive(Default)]
struct Sums {
    /// For each of `KINDS`.
    booked: [u64; 4],
    /// `None` once a part is unknown.
    allocated: Option<u64>,
}

impl Report {
    pub fn usage(
        held: &[(IdType, berth::Volume)],
        usage: &HashMap<(String, String), Entry>,
        pools: &[berth::Pool],
    ) -> Self {
        let names: HashMap<_, _> = held.iter().map(|(_, it)| (it.id.as_str(), it.name.as_str())).collect();
        let mut all = BTreeMap::new();
        for (id_type, copy) in held {
            // With no claim, a snapshot counts towards its volume.
            let name = names.get(copy.source.as_str()).filter(|_| *id_type == IdType::Snapshot).copied();
            let name = copy.claim.is_empty().then(|| name.unwrap_or(&copy.name));
            let key = (copy.node.as_str(), copy.pool.as_str(), copy.claim.as_str(), name);
            let sums = all.entry(key).or_insert(Sums { allocated: Some(0), ..Default::default() });
            let of_its_kind = KINDS.iter().zip(&mut sums.booked).filter(|(kind, _)| *kind == id_type);
            of_its_kind.for_each(|(_, sum)| *sum += copy.booked_bytes.unwrap_or(copy.size_bytes));
            let more = usage.get(&(copy.node.clone(), copy.id.clone()));
            sums.allocated = sums.allocated.zip(more).map(|(sum, more)| sum + more.allocated_bytes);
        }
        let mut all: Vec<_> = all.into_iter().map(|(key, sums)| (key, sums.booked.iter().sum::<u64>(), sums)).collect();
        all.sort_by_key(|((node, pool, ..), total, _)| (*node, *pool, Reverse(*total)));
        let describe = |((node, pool, claim, name), total, sums): (_, u64, Sums)| {
            let (whose, [volumes, snapshots, trash, standbys]) =
                (Option::map_or(name, String::from(claim), |name: &str| format!("(volume {name})")), sums.booked);
            let json = json!({
                "node": node, "pool": pool, "claim": present(claim), "volume": name,
                "volumeBytes": volumes, "snapshotBytes": snapshots, "trashBytes": trash, "standbyBytes": standbys,
                "totalBytes": total, "allocatedBytes": sums.allocated,
            });
            let sizes =
                sums.booked.into_iter().chain([total]).map(size).chain([sums.allocated.map(size).unwrap_or_default()]);
            (row([node, pool, &whose]).into_iter().chain(sizes).collect::<Vec<_>>(), json)
        };
        let (rows, json): (Vec<_>, Vec<_>) = all.into_iter().map(describe).unzip();
        let header = row(["NODE", "POOL", "CLAIM", "VOLUMES", "SNAPSHOTS", "TRASH", "STANDBYS", "TOTAL", "ON DISK"]);
        let mut report = Self::new([header].into_iter().chain(rows), json.into());
        let room = |it: &berth::Pool| {
            let (free, all) = (size(it.available_thick_bytes), size(it.size_bytes));
            row([&format!("the pool {} on {} has {free} of {all} left", it.name, it.node)])
        };
        report.text += &table(&pools.iter().filter(|it| it.problem.is_empty()).map(room).collect::<Vec<_>>());
        report
    }
}
