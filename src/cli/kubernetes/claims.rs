//! Between claims and their volumes.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::{Api, ResourceExt};
use tonic::Status;

use super::{ApiError, Kubernetes, ask, handle_of, is_name, list, pods, volume_name};
use crate::{
    cli::{Outcome, client::Client, output::ClaimRow, warn},
    proto::berth,
    volume::{IdType, VolumeId},
};

/// `NAMESPACE/NAME`, unless it has been released.
fn bound_claim(pv: &PersistentVolume) -> Option<String> {
    let claim = pv.spec.as_ref()?.claim_ref.as_ref()?;
    let is_released = pv.status.as_ref().is_some_and(|it| matches!(it.phase.as_deref(), Some("Released" | "Failed")));
    Some(format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?)).filter(|_| !is_released)
}

impl Kubernetes {
    /// With no such claim and no namespace given, `which` may be a volume's own name, and is returned.
    pub async fn volume_of(&self, which: &str) -> Result<String, Status> {
        let (key, unknown) = (self.claim_key(which), |error: &dyn ToString| Status::unknown(error.to_string()));
        let claim = match key.split('/').all(is_name) {
            true => self.claim(&key).await.map_err(|error| unknown(&error))?,
            false => None,
        };
        let Some(claim) = claim else {
            let absent = || Err(Status::not_found(format!("there is no claim {key:?}")));
            return if self.namespace.is_none() { Ok(which.into()) } else { absent() };
        };
        let unbound = || Status::failed_precondition(format!("the claim {key} has no volume yet"));
        let pv =
            ask(self.volumes().get(volume_name(&claim).ok_or_else(unbound)?)).await.map_err(|error| unknown(&error))?;
        let id = handle_of(&pv).and_then(|handle| VolumeId::parse_as(IdType::Volume, handle));
        let foreign =
            || Status::failed_precondition(format!("the claim {key} is another driver's; `import` brings it here"));
        id.map(String::from).ok_or_else(foreign)
    }

    /// Those of all drivers.
    pub(super) async fn all_volumes(&self) -> Result<Vec<PersistentVolume>, ApiError> {
        list(&self.volumes(), Default::default()).await
    }

    /// With no namespace, also the volumes that have no claim.
    pub async fn list_claims(
        &self,
        client: &Client,
        namespace: Option<&str>,
        request: berth::ListVolumesRequest,
    ) -> Outcome<Vec<ClaimRow>> {
        let pvs = self.all_volumes().await?;
        let claims: HashMap<_, _> = pvs.iter().filter_map(|pv| handle_of(pv).zip(bound_claim(pv))).collect();
        let api = self.api.clone();
        let api: Api<Pod> = namespace.map_or_else(|| Api::all(self.api.clone()), |it| Api::namespaced(api, it));
        let mut users = HashMap::<_, Vec<_>>::new();
        for pod in list(&api, Default::default()).await?.iter().filter(|pod| !pods::is_finished(pod)) {
            pods::claims_of(pod).for_each(|key| users.entry(key).or_default().push(pod.name_any()));
        }
        let usage = client.usage(&request.node).await.inspect_err(|error| warn(error.to_string())).unwrap_or_default();
        let mut rows = Vec::new();
        for mut volume in client.list(IdType::Volume, request).await? {
            volume.claim = claims.get(volume.id.as_str()).cloned().unwrap_or_default();
            if namespace.is_none_or(|wanted| volume.claim.split('/').next() == Some(wanted)) {
                let used_bytes = usage.get(&(volume.node.clone(), volume.id.clone())).and_then(|it| it.used_bytes);
                rows.push(ClaimRow { pods: users.get(&volume.claim).cloned().unwrap_or_default(), used_bytes, volume });
            }
        }
        rows.sort_by(|a, b| a.volume.claim.cmp(&b.volume.claim));
        Ok(rows)
    }
}
