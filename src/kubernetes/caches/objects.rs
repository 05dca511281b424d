//! PersistentVolumes, claims, nodes and pods, as far as Berth reads them.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorTerm, ObjectReference, PersistentVolume, PersistentVolumeClaim, Pod, Taint, Toleration,
};
use kube::{Resource, ResourceExt};

use super::{Slim, key};
pub use crate::objects::{GENERATION, OWNER};
use crate::objects::{PendingClaim, SELECTED_NODE};
use crate::volume::{
    Bytes, Failover, Generation, IdType, Location, Map, Owner, TOPOLOGY_KEY, VolumeId, parse_quantity,
};

/// On a PersistentVolume.
pub const STAGED: &str = "berth.csi.local/staged-after-version";
pub const DELETED: &str = "berth.csi.local/deleted";
/// Where `berth volume move` wants it once its pods stop.
pub const MOVE_TO: &str = "berth.csi.local/move-to";
/// The node that a failover must hear before it starts empty, since it may have a standby.
pub const STANDBY: &str = "berth.csi.local/standby";
/// A node that has a copy of it, and on which the scheduler could not put its pod.
pub const PASSED_OVER: &str = "berth.csi.local/passed-over";
/// The claim to make again, which has never been used and was bound where its pod's others do not fit.
pub const REMADE_CLAIM: &str = "berth.csi.local/remade-claim";
/// On a pod: the nodes that admission has confined it to.
pub const PLACEMENT: &str = "berth.csi.local/placement";
/// On a guard pod: the volumes that must arrive elsewhere before it goes.
pub const GUARDED: &str = "berth.csi.local/guarded";

const CORDON: &str = "node.kubernetes.io/unschedulable";
/// Autoscalers taint a node instead of cordoning it.
const DRAIN_TAINTS: [&str; 3] = [CORDON, "ToBeDeletedByClusterAutoscaler", DISRUPTED];
const DISRUPTED: &str = "karpenter.sh/disrupted";

#[derive(Clone, Default)]
pub struct Pv {
    pub name: String,
    pub version: String,
    pub driver: String,
    pub id: Option<VolumeId>,
    pub failover: Failover,
    /// Empty for a pinned volume.
    pub context: Map,
    /// As written on it.
    pub owner: Option<Owner>,
    pub standby_on: Option<Location>,
    pub move_to: Option<Location>,
    pub passed_over: Option<Location>,
    pub is_deleted: bool,
    pub is_released: bool,
    pub size: Bytes,
    pub claim: Option<ObjectReference>,
    pub attributes_class: Option<String>,
    pub affinity: Option<Vec<NodeSelectorTerm>>,
    pub is_retained: bool,
    /// The key of a claim that it is kept for, and is not bound to yet.
    pub awaited_claim: Option<Box<str>>,
    /// A command is making that claim again.
    pub has_pending_claim: bool,
    pub has_remade_claim: bool,
}

impl Slim for Pv {
    type Full = PersistentVolume;

    fn of(pv: PersistentVolume) -> Self {
        let annotations = pv.annotations();
        let generation = annotations.get(GENERATION).and_then(|text| text.parse().ok()).map(Generation);
        let owner = annotations
            .get(OWNER)
            .zip(generation)
            .map(|(node, generation)| Owner { node: Location::of(node), generation });
        let [standby_on, move_to, passed_over] =
            [STANDBY, MOVE_TO, PASSED_OVER].map(|key| annotations.get(key).map(|node| Location::of(node)));
        let (is_deleted, name, version) =
            (annotations.contains_key(DELETED), pv.name_any(), pv.resource_version().unwrap_or_default());
        let (pending, has_remade_claim) =
            (PendingClaim::on(&pv).and_then(|it| it.claim_key()), annotations.contains_key(REMADE_CLAIM));
        let spec = pv.spec.unwrap_or_default();
        let reserved = spec.claim_ref.as_ref().filter(|claim| claim.uid.is_none());
        let reserved = reserved.and_then(|claim| Some(key(claim.namespace.as_ref()?, claim.name.as_ref()?)));
        let csi = spec.csi.unwrap_or_default();
        let context = csi.volume_attributes.unwrap_or_default();
        let id = VolumeId::parse_as(IdType::Volume, &csi.volume_handle);
        let failover = id.and(context.get("failover")).and_then(|mode| mode.parse().ok()).unwrap_or_default();
        Self {
            name,
            version,
            driver: csi.driver,
            id,
            failover,
            context: if failover == Failover::Pinned { Map::new() } else { context },
            owner,
            standby_on,
            move_to,
            passed_over,
            is_deleted,
            is_released: pv
                .status
                .and_then(|status| status.phase)
                .is_some_and(|phase| phase == "Released" || phase == "Failed"),
            size: Bytes(spec.capacity.and_then(|all| parse_quantity(&all.get("storage")?.0).ok()).unwrap_or_default()),
            claim: spec.claim_ref,
            is_retained: spec.persistent_volume_reclaim_policy.as_deref() != Some("Delete"),
            has_pending_claim: pending.is_some(),
            awaited_claim: pending.or(reserved).map(Into::into),
            has_remade_claim,
            attributes_class: spec.volume_attributes_class_name,
            affinity: spec
                .node_affinity
                .and_then(|affinity| affinity.required)
                .map(|required| required.node_selector_terms),
        }
    }

    fn aliases(&self) -> Vec<String> {
        self.id.map(String::from).into_iter().chain(self.awaited_claim.as_deref().map(String::from)).collect()
    }
}

impl Pv {
    /// A volume that has never changed hands need have none written on it.
    pub fn implied_owner(&self) -> Option<Owner> {
        let first = || Some(Owner { node: Location::of(self.context.get("origin")?), generation: Generation::FIRST });
        self.owner.clone().or_else(first)
    }

    /// Should several name one volume, all controllers choose the lowest.
    pub fn rank(&self) -> (bool, bool, String) {
        (self.is_deleted, self.is_released, self.name.clone())
    }

    pub fn claim_key(&self) -> String {
        self.claim
            .as_ref()
            .and_then(|claim| Some(key(claim.namespace.as_ref()?, claim.name.as_ref()?)))
            .unwrap_or_default()
    }
}

pub struct Claim {
    pub volume: Option<String>,
    /// The UID of its controller.
    pub owner: Option<String>,
    /// It goes with some pod.
    pub is_a_pods: bool,
    /// Present while it waits for a volume to be made.
    pub request: Option<Box<Request>>,
    /// It names no attributes class, and still shows that one was infeasible.
    pub is_stale_infeasible: bool,
}

pub struct Request {
    pub uid: String,
    pub class: String,
    pub attributes_class: Option<String>,
    pub size: Bytes,
    pub is_block: bool,
    pub selected_node: Option<String>,
}

pub fn requested_size(claim: &PersistentVolumeClaim) -> Option<Bytes> {
    let requests = claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?;
    parse_quantity(&requests.get("storage")?.0).ok().map(Bytes)
}

pub fn is_stale_infeasible(claim: &PersistentVolumeClaim) -> bool {
    let class = claim.spec.as_ref().and_then(|spec| spec.volume_attributes_class_name.as_deref());
    let status = claim.status.as_ref().and_then(|status| status.modify_volume_status.as_ref());
    class.is_none_or(str::is_empty) && status.is_some_and(|it| it.status == "Infeasible")
}

impl Slim for Claim {
    type Full = PersistentVolumeClaim;

    fn of(claim: PersistentVolumeClaim) -> Self {
        let owner =
            claim.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| owner.uid.clone());
        let spec = claim.spec.clone().unwrap_or_default();
        let volume = spec.volume_name.filter(|name| !name.is_empty());
        let is_waiting = volume.is_none() && spec.selector.is_none() && claim.metadata.deletion_timestamp.is_none();
        let request = spec.storage_class_name.filter(|_| is_waiting).map(|class| Request {
            uid: claim.uid().unwrap_or_default(),
            class,
            attributes_class: spec.volume_attributes_class_name.filter(|name| !name.is_empty()),
            size: requested_size(&claim).unwrap_or_default(),
            is_block: spec.volume_mode.as_deref() == Some("Block"),
            selected_node: claim.annotations().get(SELECTED_NODE).cloned(),
        });
        let is_a_pods = claim.owner_references().iter().any(|owner| owner.kind == "Pod");
        Self {
            owner,
            is_a_pods,
            volume,
            request: request.map(Box::new),
            is_stale_infeasible: is_stale_infeasible(&claim),
        }
    }
}

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub location: Location,
    pub labels: Map,
    /// With those that a cordon or a failed Ready condition is about to bring.
    pub taints: Vec<Taint>,
}

impl Slim for Host {
    type Full = Node;

    fn of(node: Node) -> Self {
        let (name, labels, spec) = (node.name_any(), node.labels().clone(), node.spec.unwrap_or_default());
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let implied = [
            (spec.unschedulable == Some(true), CORDON),
            (conditions.iter().any(|it| it.type_ == "Ready" && it.status != "True"), "node.kubernetes.io/not-ready"),
        ];
        let implied = implied.into_iter().filter(|(holds, _)| *holds);
        let implied =
            implied.map(|(_, key)| Taint { key: key.into(), effect: "NoSchedule".into(), ..Default::default() });
        let location = Location::of(labels.get(TOPOLOGY_KEY).unwrap_or(&name));
        Self { name, location, labels, taints: spec.taints.into_iter().flatten().chain(implied).collect() }
    }

    fn aliases(&self) -> Vec<String> {
        vec![self.location.digest().to_string()]
    }
}

impl Host {
    pub fn is_draining(&self) -> bool {
        self.taints.iter().any(|taint| DRAIN_TAINTS.contains(&taint.key.as_str()))
    }

    pub fn zone(&self) -> Option<&String> {
        self.labels.get("topology.kubernetes.io/zone")
    }

    fn permanent_taints(&self) -> impl Iterator<Item = &Taint> {
        let is_passing = |key: &str| key.starts_with("node.kubernetes.io/") || DRAIN_TAINTS.contains(&key);
        self.taints.iter().filter(move |taint| !is_passing(&taint.key))
    }

    /// With no taint that is about its state.
    pub fn when_well(&self) -> Self {
        Self { taints: self.permanent_taints().cloned().collect(), ..self.clone() }
    }

    /// Tolerates what sets this node apart, and nothing that is about its state.
    pub fn wishes_of_its_pods(&self) -> Wishes {
        let tolerate = |taint: &Taint| Toleration {
            key: Some(taint.key.clone()),
            value: taint.value.clone(),
            ..Default::default()
        };
        Wishes { tolerations: self.permanent_taints().map(tolerate).collect(), ..Default::default() }
    }

    pub fn is_out_of_service(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == "node.kubernetes.io/out-of-service")
    }
}

/// Where a pod itself asks to run.
#[derive(Default)]
pub struct Wishes {
    pub selector: Map,
    /// Empty is anywhere.
    pub terms: Vec<NodeSelectorTerm>,
    pub tolerations: Vec<Toleration>,
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let open_or =
        |field: &Option<String>, value: &str| field.as_deref().is_none_or(|field| field.is_empty() || field == value);
    let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    open_or(&toleration.effect, &taint.effect)
        && open_or(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}

pub struct ClaimUse {
    pub name: String,
    pub is_ephemeral: bool,
}

pub struct Workload {
    pub reference: ObjectReference,
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub is_running: bool,
    pub is_finished: bool,
    pub is_terminating: bool,
    /// The scheduler has found no node for it.
    pub is_unschedulable: bool,
    /// Something will make it again, and leave its node to the scheduler.
    pub is_controlled: bool,
    /// No drain evicts it.
    pub is_daemon: bool,
    pub claims: Vec<ClaimUse>,
    pub wishes: Wishes,
    pub placement: Option<Vec<String>>,
    pub guarded: Option<BTreeSet<VolumeId>>,
    /// Karpenter then removes its node without waiting for it.
    pub tolerates_disruption: bool,
}

impl Workload {
    pub fn key(&self) -> String {
        key(&self.namespace, &self.name)
    }
}

impl Slim for Workload {
    type Full = Pod;

    fn of(pod: Pod) -> Self {
        let listed = |annotation| pod.annotations().get(annotation).map(|list: &String| list.split_terminator(','));
        let placement = listed(PLACEMENT).map(|nodes| nodes.map(String::from).collect());
        let guarded = listed(GUARDED).map(|ids| ids.filter_map(|id| id.parse().ok()).collect());
        let (reference, name) = (pod.object_ref(&()), pod.metadata.name.clone().unwrap_or_default());
        let controller =
            pod.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| owner.kind.clone());
        // The scheduler's binding is not among the managed fields.
        let mut managed = pod.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref());
        let names_its_node = managed.any(|fields| fields.0.pointer("/f:spec/f:nodeName").is_some());
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let mut conditions = status.conditions.iter().flatten();
        let is_unschedulable =
            conditions.any(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"));
        let phase = status.phase.unwrap_or_default();
        let claims = spec.volumes.into_iter().flatten().filter_map(|volume| match volume.persistent_volume_claim {
            Some(source) => Some(ClaimUse { name: source.claim_name, is_ephemeral: false }),
            // A pod that has only a generateName cannot own a claim yet.
            None => volume
                .ephemeral
                .filter(|_| !name.is_empty())
                .map(|_| ClaimUse { name: format!("{name}-{}", volume.name), is_ephemeral: true }),
        });
        let required =
            spec.affinity.and_then(|it| it.node_affinity?.required_during_scheduling_ignored_during_execution);
        let node = spec.node_name.filter(|name| !name.is_empty());
        let wishes = Wishes {
            selector: spec.node_selector.unwrap_or_default(),
            terms: required.map(|required| required.node_selector_terms).unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
        };
        let disrupted = Taint { key: DISRUPTED.into(), effect: "NoSchedule".into(), ..Default::default() };
        Self {
            tolerates_disruption: wishes.tolerations.iter().any(|it| tolerates(it, &disrupted)),
            reference,
            namespace: pod.metadata.namespace.unwrap_or_default(),
            claims: claims.collect(),
            name,
            wishes,
            is_unschedulable,
            node,
            is_running: phase == "Running",
            is_finished: phase == "Succeeded" || phase == "Failed",
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_controlled: controller.is_some() && !names_its_node,
            is_daemon: controller.is_some_and(|kind| kind == "DaemonSet"),
            placement,
            guarded,
        }
    }

    fn aliases(&self) -> Vec<String> {
        self.claims.iter().filter(|_| !self.is_finished).map(|claim| key(&self.namespace, &claim.name)).collect()
    }

    fn is_of_interest(&self) -> bool {
        !self.claims.is_empty() || self.guarded.is_some()
    }
}
