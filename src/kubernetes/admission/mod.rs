//! Places a new pod near its volumes, has it made again when that place has gone stale, and holds its eviction.
//!
//! This only saves time. Ownership is enforced at stage, so a pod that gets past does no harm.

mod affinity;
mod classes;
mod destination;
mod evacuation;
mod eviction;
mod fit;
mod new_claims;
mod placement;
mod room;
mod stranded;
mod webhook;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
pub use destination::Plan;
pub use evacuation::{EvacuationAction, EvacuationStep};
use json_patch::Patch;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DeleteParams, EvictParams, Preconditions},
};
pub use new_claims::NewClaims;
pub use placement::Placer;
use prometheus_client::{
    metrics::{
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use serde::Deserialize;
use serde_json::{Value, json};
pub use webhook::Webhook;

use super::{
    ApiError, api,
    caches::{Caches, Slim, Workload},
    events::Events,
    meters::{Counters, Label},
    standby::Standbys,
};
use crate::volume::Location;

/// Under the time that the chart gives the webhook: after that, the pod would be admitted unplaced.
const LOOKUP_DEADLINE: Duration = Duration::from_secs(3);
const REMINDER_PAUSE: Duration = Duration::from_secs(600);

type Durations = Family<Label, Histogram, fn() -> Histogram>;

pub struct Admission {
    pub(super) client: Client,
    pub(super) caches: Arc<Caches>,
    pub(super) placer: Arc<Placer>,
    pub(super) events: Arc<Events>,
    /// The controller's own.
    pub(super) namespace: String,
    pub(super) durations: Durations,
    pub(super) standbys: Arc<Standbys>,
    pub(super) evictions: Counters,
}

fn answer(response: Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

pub fn durations(registry: &mut Registry) -> Durations {
    let durations = Durations::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_1, 4.0, 9)));
    let help = "Pods by outcome: placed, skipped or refused";
    registry.register_with_unit("admission_duration", help, Unit::Seconds, durations.clone());
    durations
}

impl Admission {
    /// Takes an AdmissionReview, and returns the one that answers it.
    async fn review(&self, review: &Value) -> Value {
        let (request, start) = (&review["request"], Instant::now());
        let mut response = json!({"uid": request["uid"], "allowed": true});
        let patch = tokio::time::timeout(LOOKUP_DEADLINE, self.patch_for(request)).await;
        let outcome = match patch.unwrap_or(Err(ApiError::TimedOut)) {
            Ok(patch) if patch.is_empty() => "skipped",
            Ok(patch) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
                "placed"
            }
            Err(error) => {
                let message = format!("Berth cannot tell where the pod's volumes are, so try again: {error}");
                tracing::warn!(namespace = %request["namespace"], pod = %request["name"], "{message}");
                response["allowed"] = false.into();
                response["status"] = json!({"code": 503, "reason": "ServiceUnavailable", "message": message});
                "refused"
            }
        };
        self.durations.get_or_create(&[("outcome", outcome)]).observe(start.elapsed().as_secs_f64());
        answer(response)
    }

    async fn patch_for(&self, request: &Value) -> Result<Patch, ApiError> {
        let object = &request["object"];
        let is_berths =
            object["metadata"]["labels"]["app.kubernetes.io/name"] == "berth" && request["namespace"] == self.namespace;
        let pod =
            Pod::deserialize(object).ok().filter(|_| request["operation"] == "CREATE" && !is_berths).map(Workload::of);
        // kubelet would turn away a pod that names its node and fails its affinity.
        let Some(mut pod) = pod.filter(|pod| pod.node.is_none() && !pod.claims.is_empty()) else {
            return Ok(Patch::default());
        };
        pod.namespace = request["namespace"].as_str().unwrap_or_default().into();
        let is_in_force = |nodes: &Vec<String>| {
            pod.wishes
                .terms
                .iter()
                .any(|term| term.match_expressions.iter().flatten().any(|it| *it == affinity::confinement(nodes)))
        };
        if let Some(earlier) = pod.placement.clone().filter(is_in_force) {
            return Ok(affinity::confine(object, &earlier));
        }
        let claims = self.placer.claims_of(&pod).await?;
        if let Some(placement) = self.placer.place_with(&pod, &claims).await? {
            return Ok(affinity::confine(object, &placement.nodes));
        }
        let too_small = self.placer.too_small_for(&pod, &claims).await;
        Ok(if too_small.is_empty() { Patch::default() } else { affinity::exclude(object, &too_small) })
    }

    /// Acts on the pods that were in `stale` already, and leaves there those that are stale now.
    pub async fn replace_stale_pods(&self, stale: &mut HashSet<Option<String>>) {
        let earlier = std::mem::take(stale);
        for pod in self.caches.pods.filter(|pod| !pod.is_running && !pod.is_terminating && !pod.is_finished) {
            // One that was admitted unplaced can be given a node without room, too.
            let is_suspect =
                if pod.node.is_some() { self.placer.is_crowded_out(&pod) } else { pod.placement.is_some() };
            if !is_suspect {
                continue;
            }
            let Ok(Some(now)) = self.placer.place(&pod).await else { continue };
            if now.is_preferred && pod.is_unschedulable && pod.placement.as_ref() == Some(&now.nodes) {
                stale.insert(pod.reference.uid.clone());
                if earlier.contains(&pod.reference.uid) {
                    self.pass_over(&pod, &now.nodes).await;
                }
                continue;
            }
            let has_had = |node: &String| pod.placement.iter().flatten().any(|its| its == node);
            let gains = pod.is_unschedulable && self.is_passed_over(&pod) && !now.nodes.iter().all(has_had);
            if !now.is_usable || (pod.node.is_none() && now.nodes.iter().any(has_had) && !gains) {
                continue;
            }
            stale.insert(pod.reference.uid.clone());
            if earlier.contains(&pod.reference.uid) {
                self.replace_pod(&pod, &now.nodes).await;
            }
        }
    }

    /// Berth cannot foresee a lack of CPU or an anti-affinity, and a copy is no reason for a pod to wait.
    async fn pass_over(&self, pod: &Workload, nodes: &[String]) {
        let volumes = self.caches.volumes_of(pod);
        let Some((pv, node)) = volumes.iter().find(|pv| self.placer.owners.is_unpinned(pv)).zip(nodes.first()) else {
            return;
        };
        if let Err(error) = self.placer.owners.pass_over(pv, &Location::of(node)).await {
            tracing::warn!(%error, node, "a pod still waits for the node that has a copy of its volume");
        }
    }

    /// Whether it is confined to just such a node.
    fn is_passed_over(&self, pod: &Workload) -> bool {
        let mut nodes = self.caches.volumes_of(pod).into_iter().filter_map(|pv| pv.passed_over.clone());
        nodes.any(|node| pod.placement == Some(vec![node.to_string()]))
    }

    async fn replace_pod(&self, pod: &Workload, better: &[String]) {
        let mut remedy = "Make it again to use those".to_owned();
        if pod.is_controlled {
            let preconditions = Preconditions {
                uid: pod.reference.uid.clone(),
                resource_version: pod.reference.resource_version.clone(),
            };
            let delete_options = Some(DeleteParams { preconditions: Some(preconditions), ..Default::default() });
            let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
            remedy = match api::ask(pods.evict(&pod.name, &EvictParams { delete_options, ..Default::default() })).await
            {
                Ok(_) => "It is evicted, to be made again".into(),
                // It has been scheduled or removed meanwhile.
                Err(error) if error.has_code(404) || error.has_code(409) => return,
                Err(error) => format!("It cannot be evicted: {error}"),
            };
        }
        if self.events.is_news(format!("stale {:?}", pod.reference.uid), REMINDER_PAUSE) {
            let nodes = better[..better.len().min(5)].join(", ");
            let message = format!(
                "The nodes that the pod was given no longer suit its volumes, and others do: {nodes}. {remedy}"
            );
            self.events.warn(Some(&pod.reference), "StalePlacement", message).await;
        }
    }
}
