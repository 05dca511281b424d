//! Gives a pod a new, empty volume in place of one whose node is lost, if the volume allows that.

use std::time::Duration;

use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::{
    Kubernetes, OwnershipError, api,
    custody::Standing,
    events::Tone,
    objects::{Host, Pv},
};
use crate::{
    cluster::{Link, Replacement, RouteError},
    volume::{Failover, Location, Map, Owner, TOPOLOGY_KEY, VolumeId},
};

const REMINDER_PAUSE: Duration = Duration::from_secs(300);

impl Kubernetes {
    pub(super) async fn fail_over(
        &self,
        id: VolumeId,
        standing: Standing,
        target: &Link,
    ) -> Result<(), OwnershipError> {
        if !self.is_lost(standing.title.node.digest()).await? {
            return standing.reached().map(drop);
        }
        let Standing { pv, title, .. } = standing;
        let known = self.cluster.directory().volume(id).cloned();
        // A damaged record tells nothing.
        let known = known.filter(|volume| !volume.is_pinned());
        let context = known.as_ref().and_then(|known| known.context.as_deref()).unwrap_or(&pv.context);
        if context.get("failover").map(String::as_str) != Some(Failover::Availability.name()) {
            let error = OwnershipError::OwnerLost(title.node);
            if self.is_news(format!("lost {id}"), REMINDER_PAUSE) {
                self.tell(
                    pv.claim.as_ref(),
                    Tone::Warning,
                    "VolumeNodeLost",
                    format!("The volume {} waits: {error}", pv.name),
                )
                .await;
            }
            return Err(error);
        } else if pv.is_released {
            return Err(OwnershipError::Unreplaceable("its claim has been deleted"));
        }
        // After a restore of etcd, the real owner may be a node that has not been heard.
        let is_unheard = |host: &Host| {
            host.labels.contains_key(TOPOLOGY_KEY)
                && !host.is_out_of_service()
                && self.cluster.directory().node(&host.location).is_none()
        };
        if let Some(host) = self.hosts.filter(is_unheard).first().filter(|_| !self.cluster.has_heard_all()) {
            return Err(RouteError::Unheard(format!("the node {}, which may have a newer copy", host.name)).into());
        }
        let lacking =
            || OwnershipError::Unreplaceable("its PersistentVolume lacks the volumeAttributes that Berth gave it");
        let mut parameters = context.clone();
        let kind = parameters.remove("kind").and_then(|kind| kind.parse().ok()).ok_or_else(lacking)?;
        let name = parameters.remove("name").ok_or_else(lacking)?;
        // The provisioner adds a key of its own.
        parameters.retain(|key, _| key != "origin" && !key.contains('/'));
        let (parameters, mutable_parameters) = match &known {
            Some(known) => (Map::clone(&known.parameters), Map::new()),
            None => (parameters, self.attributes_of(&pv).await?),
        };
        // Above the generation of any move that the lost node had begun.
        let next = Owner { node: target.node.clone(), generation: title.generation.next().next() };
        let replacement = Replacement {
            id,
            generation: next.generation,
            origin: pv.context.get("origin").map_or(title.node, |origin| Location::of(origin)),
            name,
            kind,
            size: pv.size,
            parameters,
            mutable_parameters,
            cluster: self.identity().map(String::from),
            claim: pv.claim.clone().and_then(|claim| claim.namespace.zip(claim.name)),
        };
        target.replace(replacement).await?;
        self.entitle(&pv, &next).await
    }

    /// The parameters of the volume's VolumeAttributesClass.
    async fn attributes_of(&self, pv: &Pv) -> Result<Map, OwnershipError> {
        let Some(name) = &pv.attributes_class else { return Ok(Map::new()) };
        for version in ["v1", "v1beta1"] {
            let kind =
                ApiResource::from_gvk(&GroupVersionKind::gvk("storage.k8s.io", version, "VolumeAttributesClass"));
            match api::ask(Api::<DynamicObject>::all_with(self.client.clone(), &kind).get(name)).await {
                Err(error) if error.has_code(404) => {}
                other => return Ok(serde_json::from_value(other?.data["parameters"].take()).unwrap_or_default()),
            }
        }
        Ok(Map::new())
    }
}
