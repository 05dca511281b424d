//! What Kubernetes has objects for, by complete and uncached reads.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    cluster::VolumeReport,
    kubernetes::{ApiError, api, caches::key},
    volume::{IdType, VolumeName},
};

const CONTENTS: &str = "/apis/snapshot.storage.k8s.io/v1/volumesnapshotcontents";
const UID_LENGTH: usize = 36;

/// An object that is being deleted counts as any other.
#[derive(Default)]
pub struct Census {
    handles: HashSet<String>,
    /// Of claims and VolumeSnapshots. The sidecars end a name with it.
    uids: HashSet<String>,
    unbound_claims: HashSet<String>,
}

/// A list that is older than a write which came before it is stale.
async fn list<K: DeserializeOwned>(
    client: &Client,
    path: &str,
    floor: u64,
    each: impl FnMut(K),
) -> Result<(), ApiError> {
    let revision = api::list(client, path, Default::default(), each).await?;
    let is_fresh = revision.parse().is_ok_and(|revision: u64| revision >= floor);
    is_fresh.then_some(()).ok_or_else(|| ApiError::Doubtful(path.into(), "it is stale"))
}

impl Census {
    /// `floor` is a revision that the API server is known to have reached.
    pub async fn take(client: &Client, floor: u64, with_snapshots: bool) -> Result<Self, ApiError> {
        let mut census = Self::default();
        // Claims first: one that gets its PersistentVolume meanwhile is then found in either list.
        let note_claim = |claim: PersistentVolumeClaim| {
            census.uids.extend(claim.uid());
            let is_bound =
                claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()).is_some_and(|name| !name.is_empty());
            census
                .unbound_claims
                .extend((!is_bound).then(|| key(&claim.namespace().unwrap_or_default(), &claim.name_any())));
        };
        list(client, &api::path_of::<PersistentVolumeClaim>(), floor, note_claim).await?;
        let note_pv = |pv: PersistentVolume| {
            census.handles.extend(pv.spec.and_then(|spec| spec.csi).map(|csi| csi.volume_handle))
        };
        list(client, &api::path_of::<PersistentVolume>(), floor, note_pv).await?;
        if with_snapshots {
            let note_content = |content: Value| {
                let text = |pointer| content.pointer(pointer)?.as_str().map(String::from);
                census
                    .handles
                    .extend(["/status/snapshotHandle", "/spec/source/snapshotHandle"].into_iter().filter_map(text));
                census.uids.extend(text("/spec/volumeSnapshotRef/uid"));
            };
            list(client, CONTENTS, floor, note_content).await?;
        }
        Ok(census)
    }

    pub fn has_object_for(&self, volume: &VolumeReport) -> bool {
        self.handles.contains(&volume.id.to_string())
    }

    /// Whether what it was made for is still there.
    pub fn is_awaited(&self, volume: &VolumeReport) -> bool {
        let name = volume.name.as_ref().map_or("", VolumeName::as_str);
        let uid = name.get(name.len().saturating_sub(UID_LENGTH)..).unwrap_or_default();
        self.uids.contains(uid)
            || (volume.id.id_type() == IdType::Volume && self.unbound_claims.contains(&volume.claim))
    }
}
