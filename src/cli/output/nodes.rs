//! The reports on pools, disks and the doctor's checks.

use serde_json::json;

use super::{Report, present, row, size, status};
use crate::proto::berth;

fn pool_status(pool: &berth::Pool) -> String {
    match (pool.problem.is_empty(), pool.missing_disks, pool.unclean_bytes) {
        (true, missing @ 1.., _) => format!("disks missing: {missing}; no new volumes until they are back"),
        (true, ..) if pool.full => "full or nearly so; writes can fail".into(),
        (true, _, unclean @ 1..) => format!("cleaning: {} to go", size(unclean)),
        _ => status(&pool.problem).into(),
    }
}

impl Report {
    pub fn checks(checks: &[berth::examination::Check]) -> Self {
        let describe = |berth::examination::Check { node, subject, level, finding, remedy }: &_| {
            let json = json!({"node": present(node), "subject": subject, "level": level, "finding": finding, "remedy": present(remedy)});
            (
                row([
                    node,
                    subject,
                    level,
                    &present(remedy).map_or_else(|| finding.clone(), |remedy| format!("{finding}. {remedy}")),
                ]),
                json,
            )
        };
        let (rows, json): (Vec<_>, Vec<_>) = checks.iter().map(describe).unzip();
        Self::new([row(["NODE", "CHECK", "RESULT", "FINDING"])].into_iter().chain(rows), json.into())
    }

    pub fn pools(pools: &[berth::Pool]) -> Self {
        let header = row([
            "NAME",
            "NODE",
            "SIZE",
            "VOLUMES",
            "PROVISIONED",
            "TRASH",
            "FREE THICK",
            "FREE THIN",
            "PLACE",
            "STATUS",
        ]);
        let rows = pools.iter().map(|pool| {
            let sizes = [
                pool.size_bytes,
                pool.provisioned_bytes,
                pool.trash_bytes,
                pool.available_thick_bytes,
                pool.available_thin_bytes,
            ];
            let [total, provisioned, trash, thick, thin] = sizes.map(size);
            let (volumes, place) = (pool.volumes.to_string(), format!("{}:{}", pool.kind, pool.location));
            row([
                &pool.name,
                &pool.node,
                &total,
                &volumes,
                &provisioned,
                &trash,
                &thick,
                &thin,
                &place,
                &pool_status(pool),
            ])
        });
        let json = pools.iter().map(|pool| {
            json!({
                "name": pool.name,
                "node": pool.node,
                "kind": pool.kind,
                "location": pool.location,
                "sizeBytes": pool.size_bytes,
                "overcommit": pool.overcommit,
                "volumes": pool.volumes,
                "snapshots": pool.snapshots,
                "trashBytes": pool.trash_bytes,
                "provisionedBytes": pool.provisioned_bytes,
                "availableThickBytes": pool.available_thick_bytes,
                "availableThinBytes": pool.available_thin_bytes,
                "maxIops": pool.max_iops,
                "maxThroughput": pool.max_throughput,
                "uncleanBytes": pool.unclean_bytes,
                "missingDisks": pool.missing_disks,
                "full": pool.full,
                "problem": present(&pool.problem),
            })
        });
        Self::new([header].into_iter().chain(rows), json.collect())
    }

    pub fn disk_removal(berth::DiskRemoval { path, pool, .. }: &berth::DiskRemoval) -> Self {
        let outcome = match present(pool) {
            Some(pool) => format!("{path} stays in the pool {pool}"),
            None => format!("{path} is in no pool, and can be taken out. Old data is still on it"),
        };
        Self::new([row([&outcome])], json!({"path": path, "pool": present(pool)}))
    }

    pub fn disks(disks: &[berth::Disk]) -> Self {
        let header = row(["NODE", "DISK", "SIZE", "MODEL", "SERIAL", "ROTATIONAL", "POOL", "REASON"]);
        let rows = disks.iter().map(|disk| {
            let berth::Disk { node, path, model, serial, pool, reason, .. } = disk;
            row([
                node,
                path,
                &size(disk.size_bytes),
                model,
                serial,
                if disk.rotational { "yes" } else { "no" },
                pool,
                reason,
            ])
        });
        let json = disks.iter().map(|disk| {
            json!({
                "node": disk.node,
                "path": present(&disk.path),
                "sizeBytes": disk.size_bytes,
                "model": present(&disk.model),
                "serial": present(&disk.serial),
                "rotational": disk.rotational,
                "pool": present(&disk.pool),
                "reason": disk.reason,
            })
        });
        Self::new([header].into_iter().chain(rows), json.collect())
    }
}
