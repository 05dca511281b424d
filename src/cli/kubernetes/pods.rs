//! The pods that use a claim, and stopping them.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Volume};
use kube::{
    ResourceExt,
    api::{DeleteParams, EvictParams, Preconditions},
};

use super::{Kubernetes, ask, list, unless};
use crate::{
    cli::{Outcome, tell},
    objects::key_of,
};

const POLL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub fn is_finished(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

/// `NAMESPACE/NAME` of each.
pub fn claims_of(pod: &Pod) -> impl Iterator<Item = String> {
    let name_of = |volume: &Volume| match &volume.persistent_volume_claim {
        Some(source) => Some(source.claim_name.clone()),
        None => volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name)),
    };
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(name_of).map(|name| format!("{}/{name}", pod.namespace().unwrap_or_default()))
}

impl Kubernetes {
    /// Also those that have finished, or have no node yet.
    pub(super) async fn users_of(&self, claim: &str) -> Outcome<Vec<Pod>> {
        let mut pods = list(&self.object(claim)?.0, Default::default()).await?;
        pods.retain(|pod| claims_of(pod).any(|key| key == claim));
        Ok(pods)
    }

    pub(super) async fn pod(&self, key: &str) -> Outcome<Option<Pod>> {
        let (pods, name) = self.object(key)?;
        Ok(ask(pods.get_opt(name)).await?)
    }

    /// As a drain does, so it waits for disruption budgets. Returns once the pod has gone.
    pub(super) async fn evict(&self, pod: &Pod) -> Outcome {
        let (key, mut told) = (key_of(&pod.metadata), String::new());
        let (pods, name) = self.object::<Pod>(&key)?;
        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let delete_options = Some(DeleteParams { preconditions, ..Default::default() });
        let params = EvictParams { delete_options, ..Default::default() };
        tell(format!("evicting the pod {key}"));
        while let Err(refusal) = unless(&[404, 409], ask(pods.evict(name, &params)).await) {
            if refusal.code != 429 {
                return Err(refusal.into());
            } else if std::mem::replace(&mut told, refusal.message.clone()) != refusal.message {
                tell(format!("waiting to evict {key}. {refusal}"));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        self.await_end_of(pod).await
    }

    pub(super) async fn await_end_of(&self, pod: &Pod) -> Outcome {
        while self.pod(&key_of(&pod.metadata)).await?.is_some_and(|now| now.uid() == pod.uid()) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}
