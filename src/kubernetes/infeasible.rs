//! Clears `Infeasible` from a claim whose attributes class has been taken back.
//!
//! The resizer leaves that for good, as the result of its last try. Berth knows that the try has changed nothing.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client, api::Patch};
use serde_json::json;

use super::{
    ApiError, api,
    caches::{Caches, Claim, is_stale_infeasible},
};

const CONDITIONS: [&str; 2] = ["ModifyingVolume", "ModifyVolumeError"];

pub async fn clear_all(client: &Client, caches: &Caches) {
    let is_ours = |claim: &Claim| {
        claim.volume.as_ref().and_then(|name| caches.volumes.get("", name)).is_some_and(|pv| caches.is_ours(&pv))
    };
    for key in caches.claims.keys(|claim| claim.is_stale_infeasible && is_ours(claim)) {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        match clear(Api::namespaced(client.clone(), namespace), name).await {
            Err(error) if !error.has_code(409) => tracing::warn!(claim = key, %error, "it still shows Infeasible"),
            _ => {}
        }
    }
}

async fn clear(claims: Api<PersistentVolumeClaim>, name: &str) -> Result<(), ApiError> {
    let Some(claim) = api::ask(claims.get_opt(name)).await?.filter(is_stale_infeasible) else { return Ok(()) };
    let mut conditions = claim.status.and_then(|status| status.conditions).unwrap_or_default();
    conditions.retain(|condition| !CONDITIONS.contains(&condition.type_.as_str()));
    let patch = json!({
        "metadata": {"resourceVersion": claim.metadata.resource_version},
        "status": {"modifyVolumeStatus": null, "conditions": conditions},
    });
    api::ask(claims.patch_status(name, &Default::default(), &Patch::Merge(patch))).await.map(drop)
}
