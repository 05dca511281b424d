//! Claims and PersistentVolumes as the controller and the client make them again. No I/O.

use k8s_openapi::{
    api::core::v1::{
        NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeClaimSpec, VolumeNodeAffinity, VolumeResourceRequirements,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, Serialize};

use crate::volume::TOPOLOGY_KEY;

/// On the PersistentVolume of a volume that is not pinned.
pub const OWNER: &str = "berth.csi.local/owner";
pub const GENERATION: &str = "berth.csi.local/generation";
/// On a PersistentVolume, a `PendingClaim`. Meanwhile no volume is made for a claim of that name.
pub const PENDING_CLAIM: &str = "berth.csi.local/pending-claim";
/// On a claim: the node that its volume is to be made on.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// They lie in a record, and so in a volume group's metadata.
pub const LARGEST_OBJECTS: usize = 16 << 10;

/// What Kubernetes, its sidecars and Berth note about one binding.
fn is_about_the_binding(annotation: &str) -> bool {
    let prefixes = ["pv.kubernetes.io/b", "volume.kubernetes.io/", "volume.beta.kubernetes.io/storage-provisioner"];
    let is_about_the_volume = annotation.starts_with("volume.kubernetes.io/provisioner-deletion-secret");
    let is_berths = annotation.starts_with("berth.csi.local/") && !annotation.ends_with("/accept-data-loss");
    is_berths || (prefixes.iter().any(|prefix| annotation.starts_with(prefix)) && !is_about_the_volume)
}

/// Finalizers are put back by whoever needs them.
fn as_written(metadata: &ObjectMeta) -> ObjectMeta {
    let mut annotations = metadata.annotations.clone();
    annotations.iter_mut().for_each(|all| all.retain(|key, _| !is_about_the_binding(key)));
    let ObjectMeta { name, namespace, labels, owner_references, .. } = metadata.clone();
    ObjectMeta { name, namespace, labels, owner_references, annotations, ..Default::default() }
}

pub fn unbound_claim(claim: &PersistentVolumeClaim) -> PersistentVolumeClaim {
    let spec = claim.spec.clone().map(|spec| PersistentVolumeClaimSpec { volume_name: None, ..spec });
    PersistentVolumeClaim { metadata: as_written(&claim.metadata), spec, status: None }
}

/// It still names its claim.
pub fn unbound_volume(pv: &PersistentVolume) -> PersistentVolume {
    PersistentVolume { metadata: as_written(&pv.metadata), spec: pv.spec.clone(), status: None }
}

/// The claim that a PersistentVolume tells of. `None` if it names none.
pub fn claim_for(pv: &PersistentVolume) -> Option<PersistentVolumeClaim> {
    let spec = pv.spec.clone()?;
    let claim = spec.claim_ref?;
    Some(PersistentVolumeClaim {
        metadata: ObjectMeta { name: claim.name, namespace: claim.namespace, ..Default::default() },
        spec: Some(PersistentVolumeClaimSpec {
            access_modes: spec.access_modes,
            resources: Some(VolumeResourceRequirements { requests: spec.capacity, limits: None }),
            storage_class_name: Some(spec.storage_class_name.unwrap_or_default()),
            volume_attributes_class_name: spec.volume_attributes_class_name,
            volume_mode: spec.volume_mode,
            ..Default::default()
        }),
        status: None,
    })
}

pub fn pinned_to(node: &str) -> VolumeNodeAffinity {
    let values = Some(vec![node.into()]);
    let requirement = NodeSelectorRequirement { key: TOPOLOGY_KEY.into(), operator: "In".into(), values };
    let term = NodeSelectorTerm { match_expressions: Some(vec![requirement]), match_fields: None };
    VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: vec![term] }) }
}

/// What the trash keeps of a volume's objects.
#[derive(Serialize, Deserialize)]
pub struct Objects {
    pub volume: PersistentVolume,
    /// `None` if no controller saw it go.
    pub claim: Option<PersistentVolumeClaim>,
}

impl Objects {
    /// Gives up the claim's annotations, and then the claim, to fit.
    pub fn to_json(&self) -> Option<String> {
        let bare = self.claim.clone().map(|mut claim| (claim.metadata.annotations = None, claim).1);
        let json = |claim| serde_json::to_string(&Self { volume: self.volume.clone(), claim }).ok();
        [self.claim.clone(), bare, None].into_iter().filter_map(json).find(|json| json.len() <= LARGEST_OBJECTS)
    }
}

/// What a command still owes a PersistentVolume that it has set to `Retain`. The next run finds it there.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingClaim {
    pub claim: Option<PersistentVolumeClaim>,
    pub reclaim_policy: String,
    /// Of an evacuation.
    pub nodes: Option<Route>,
    /// Of an evacuation: the PersistentVolume that the claim gets, unless the volume has to be copied again.
    pub successor: Option<String>,
    /// Of an import: the UID of the claim that was copied.
    pub copied_from: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Route {
    pub from: String,
    pub to: String,
}

impl PendingClaim {
    /// With the policy that `pv` has now.
    pub fn new(pv: &PersistentVolume, claim: Option<PersistentVolumeClaim>) -> Self {
        let policy = pv.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.clone());
        Self { claim, reclaim_policy: policy.unwrap_or("Retain".into()), ..Default::default() }
    }

    pub fn on(pv: &PersistentVolume) -> Option<Self> {
        serde_json::from_str(pv.metadata.annotations.as_ref()?.get(PENDING_CLAIM)?).ok()
    }

    /// `NAMESPACE/NAME`.
    pub fn claim_key(&self) -> Option<String> {
        self.claim.as_ref().map(|claim| key_of(&claim.metadata))
    }
}

/// `NAMESPACE/NAME`.
pub fn key_of(metadata: &ObjectMeta) -> String {
    let [namespace, name] = [&metadata.namespace, &metadata.name].map(|part| part.as_deref().unwrap_or_default());
    format!("{namespace}/{name}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_keeps_what_its_author_wrote_for_as_long_as_that_fits() {
        let objects = |note: &str| {
            let annotations = json!({"note": note, SELECTED_NODE: "a", "pv.kubernetes.io/bind-completed": "yes"});
            let metadata = json!({"name": "data", "uid": "1", "labels": {"app": "db"}, "annotations": annotations});
            let claim = serde_json::from_value(json!({"metadata": metadata, "spec": {"volumeName": "old"}})).unwrap();
            let json = Objects { volume: Default::default(), claim: Some(unbound_claim(&claim)) }.to_json().unwrap();
            serde_json::from_str::<serde_json::Value>(&json).unwrap()["claim"].take()
        };
        let kept = json!({"name": "data", "labels": {"app": "db"}, "annotations": {"note": "mine"}});
        assert_eq!((&objects("mine")["metadata"], &objects("mine")["spec"]), (&kept, &json!({})));
        assert_eq!(objects(&"x".repeat(LARGEST_OBJECTS))["metadata"], json!({"name": "data", "labels": {"app": "db"}}));
    }
}
