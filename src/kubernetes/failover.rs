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
    cluster::{Link, RouteError},
    proto::{
        berth,
        csi::{
            self,
            volume_capability::{
                AccessMode, AccessType as WireAccessType, BlockVolume, MountVolume, access_mode::Mode,
            },
        },
    },
    volume::{AccessType, CLUSTER_KEY, Failover, Map, Owner, TOPOLOGY_KEY, VolumeId},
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
        let known = self.cluster.directory().volume(id).map(|(_, volume)| volume.clone());
        // A damaged record tells nothing.
        let known = known.filter(|volume| volume.custody.is_some());
        let context =
            known.as_ref().and_then(|known| known.custody.as_ref()).map_or(&pv.context, |custody| &custody.context);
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
        let mut request = replacement(context.clone(), &pv)?;
        match known {
            Some(known) => request.parameters = known.parameters,
            None => request.mutable_parameters = self.attributes_of(&pv).await?,
        }
        // Above the generation of any move that the lost node had begun.
        let next = Owner { node: target.node.clone(), generation: title.generation.next().next() };
        let origin = pv.context.get("origin").map_or_else(|| title.node.to_string(), Clone::clone);
        request.parameters.extend(self.identity().map(|identity| (CLUSTER_KEY.into(), identity.into())));
        let claim = pv.claim.clone().unwrap_or_default();
        let named = [("namespace", claim.namespace), ("name", claim.name)].into_iter();
        request
            .parameters
            .extend(named.filter_map(|(key, value)| Some((format!("csi.storage.k8s.io/pvc/{key}"), value?))));
        let request =
            berth::ReplaceRequest { volume: id.into(), generation: next.generation.0, origin, request: Some(request) };
        target.change(target.custodian().replace(request)).await?;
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

fn replacement(mut context: Map, pv: &Pv) -> Result<csi::CreateVolumeRequest, OwnershipError> {
    let lacking =
        || OwnershipError::Unreplaceable("its PersistentVolume lacks the volumeAttributes that Berth gave it");
    let access_type = match context.remove("kind").and_then(|kind| kind.parse().ok()).ok_or_else(lacking)? {
        AccessType::Block => WireAccessType::Block(BlockVolume {}),
        AccessType::Mount(kind) => {
            WireAccessType::Mount(MountVolume { fs_type: kind.to_string(), ..Default::default() })
        }
    };
    let name = context.remove("name").ok_or_else(lacking)?;
    // The provisioner adds a key of its own.
    context.retain(|key, _| key != "origin" && !key.contains('/'));
    let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
    Ok(csi::CreateVolumeRequest {
        name,
        capacity_range: Some(csi::CapacityRange { required_bytes: pv.size.signed(), limit_bytes: 0 }),
        volume_capabilities: vec![csi::VolumeCapability { access_type: Some(access_type), access_mode }],
        parameters: context,
        ..Default::default()
    })
}
