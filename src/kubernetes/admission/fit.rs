//! Whether the scheduler would let a pod run on a node, for when Berth is about to pin the pod's volumes there.
//!
//! It knows selectors, affinity, taints, the pod's own required anti-affinity, and CPU and memory.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{
    api::core::v1::{Node, Pod, PodAffinityTerm},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Api, ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};

use super::{Placer, affinity};
use crate::{
    kubernetes::{
        ApiError, api,
        caches::{Host, Pv, Workload},
    },
    volume::parse_quantity,
};

const RESOURCES: [&str; 2] = ["cpu", "memory"];
/// Each costs two calls to the API server.
const MOST_TRIED: usize = 16;

/// In thousandths of each of `RESOURCES`.
type Amounts = [u64; 2];

fn thousandths(Quantity(text): &Quantity) -> u64 {
    let whole = || parse_quantity(text).unwrap_or_default().saturating_mul(1000);
    text.strip_suffix('m').and_then(|count| count.parse().ok()).unwrap_or_else(whole)
}

fn requests(pod: &Pod) -> Amounts {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let all: Vec<_> = containers.filter_map(|it| it.resources.as_ref()?.requests.as_ref()).collect();
    RESOURCES.map(|name| all.iter().filter_map(|it| it.get(name)).map(thousandths).fold(0, u64::saturating_add))
}

/// One round of choices. Each pod that gets a node counts against it for the next.
pub(super) struct Fitting<'a> {
    placer: &'a Placer,
    unrequested: HashMap<String, Amounts>,
}

impl<'a> Fitting<'a> {
    pub fn new(placer: &'a Placer) -> Self {
        Self { placer, unrequested: HashMap::new() }
    }

    /// The first of `hosts` that would take the pod beside `volumes`, or else why the first would not.
    pub async fn first_for(
        &mut self,
        pod: &Workload,
        volumes: &[Arc<Pv>],
        hosts: &[Arc<Host>],
    ) -> Result<Result<Arc<Host>, String>, ApiError> {
        let pods = Api::<Pod>::namespaced(self.placer.client.clone(), &pod.namespace);
        let full = api::ask(pods.get_opt(&pod.name)).await?.unwrap_or_default();
        let (wanted, taken) = (requests(&full), self.taken_domains(&full).await?);
        let placement = pod.placement.as_deref().map(affinity::confinement);
        let (mut objection, mut tried) = (None, 0);
        for host in hosts {
            let meets_pins =
                volumes.iter().filter_map(|pv| pv.affinity.as_ref()).all(|it| affinity::matches(it, host, None));
            let why = if !pod.wishes.allow(host, placement.as_ref()) || !meets_pins {
                "its selectors, tolerations or other volumes"
            } else if taken.iter().any(|(key, value)| host.labels.get(key) == Some(value)) {
                "its anti-affinity"
            } else if tried == MOST_TRIED {
                break;
            } else if self.take(host, wanted).await? {
                return Ok(Ok(host.clone()));
            } else {
                tried += 1;
                "the CPU or memory that it requests"
            };
            objection.get_or_insert_with(|| format!("the pod {} is kept off {} by {why}", pod.key(), host.name));
        }
        Ok(Err(objection.unwrap_or_default()))
    }

    /// The labels of the nodes where a pod runs that this one must not be near.
    async fn taken_domains(&self, pod: &Pod) -> Result<Vec<(String, String)>, ApiError> {
        let anti_affinity = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.clone());
        let terms = anti_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        let mut taken = Vec::new();
        for PodAffinityTerm { label_selector, namespaces, topology_key, .. } in terms.into_iter().flatten() {
            let Some(selector) = label_selector.and_then(|it| Selector::try_from(it).ok()) else { continue };
            for namespace in namespaces.filter(|all| !all.is_empty()).unwrap_or(Vec::from_iter(pod.namespace())) {
                let note = |other: Pod| {
                    let is_rival = other.uid() != pod.uid() && selector.matches(other.labels());
                    let node = other.spec.and_then(|spec| spec.node_name).filter(|_| is_rival);
                    let value =
                        node.and_then(|it| self.placer.caches.hosts.get("", &it)?.labels.get(&topology_key).cloned());
                    taken.extend(value.map(|value| (topology_key.clone(), value)));
                };
                let (path, params) =
                    (format!("/api/v1/namespaces/{namespace}/pods"), unfinished("").labels_from(&selector));
                api::list(&self.placer.client, &path, params, note).await?;
            }
        }
        Ok(taken)
    }

    async fn take(&mut self, host: &Host, wanted: Amounts) -> Result<bool, ApiError> {
        if wanted == Amounts::default() {
            return Ok(true);
        }
        if !self.unrequested.contains_key(&host.name) {
            let node = api::ask(Api::<Node>::all(self.placer.client.clone()).get(&host.name)).await?;
            let allocatable = node.status.and_then(|status| status.allocatable).unwrap_or_default();
            let mut left = RESOURCES.map(|name| allocatable.get(name).map_or(u64::MAX, thousandths));
            let params = unfinished(&format!(",spec.nodeName={}", host.name));
            api::list(&self.placer.client, &api::path_of::<Pod>(), params, |pod| left = minus(left, requests(&pod)))
                .await?;
            self.unrequested.insert(host.name.clone(), left);
        }
        let left = self.unrequested.entry(host.name.clone()).or_default();
        let fits = left.iter().zip(wanted).all(|(left, wanted)| *left >= wanted);
        if fits {
            *left = minus(*left, wanted);
        }
        Ok(fits)
    }
}

fn minus(left: Amounts, taken: Amounts) -> Amounts {
    std::array::from_fn(|index| left[index].saturating_sub(taken[index]))
}

fn unfinished(more: &str) -> ListParams {
    ListParams::default().fields(&format!("status.phase!=Succeeded,status.phase!=Failed{more}"))
}
