//! Puts problems into the terms of CSI's health calls.

use std::collections::BTreeMap;

use crate::{
    node::{PoolReport, PoolTrouble},
    proto::{
        berth,
        csi::{
            self, StorageHealthErrorType, VolumeHealthErrorType, node_get_storage_health_response::StorageBackendHealth,
        },
    },
    volume::{Reason, VolumeId},
};

/// A volume whose node or pool gives no answer is unwell, and that is the answer.
pub fn out_of_reach(id: VolumeId, reason: Reason, why: String) -> berth::Volume {
    berth::Volume { id: id.into(), problem: why, ailments: vec![reason.into()], ..Default::default() }
}

pub fn volume(known: berth::Volume) -> csi::VolumeHealth {
    let mut ailments = known.ailments;
    if ailments.is_empty() && !known.problem.is_empty() {
        // From an older agent.
        ailments.push(berth::Ailment { status: VolumeHealthErrorType::Degraded.into(), reason: "Abnormal".into() });
    }
    let entry = |berth::Ailment { status, reason }| csi::volume_health::VolumeHealthEntry {
        status,
        reason,
        message: known.problem.clone(),
    };
    csi::VolumeHealth { health_statuses: ailments.into_iter().map(entry).collect(), volume_id: known.id }
}

pub fn storage(reports: Vec<PoolReport>) -> csi::NodeGetStorageHealthResponse {
    use StorageHealthErrorType::*;
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (report, (trouble, why)) in reports.iter().filter_map(|report| Some((report, report.trouble()?))) {
        let kind = match trouble {
            PoolTrouble::Unavailable => (StorageUnreachable, "PoolUnavailable"),
            PoolTrouble::DiskMissing => (StorageDegraded, "DiskMissing"),
            PoolTrouble::Full => (StorageDegraded, "PoolFull"),
        };
        found.entry(kind).or_default().push(format!("pool \"{}\": {why}", report.spec.name));
    }
    let entry = |((status, reason), messages): ((StorageHealthErrorType, &str), Vec<String>)| StorageBackendHealth {
        status: status.into(),
        reason: reason.into(),
        message: messages.join("; "),
    };
    csi::NodeGetStorageHealthResponse { backend_health: found.into_iter().map(entry).collect() }
}
