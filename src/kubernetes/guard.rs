//! Keeps a drain from returning before the data has left.
//!
//! Each node with unpinned volumes has a guard pod, which a disruption budget keeps from being
//! evicted. It lists those volumes, and is deleted once all have arrived elsewhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::{
    core::v1::{Pod, PodTemplate},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;

use super::{
    ApiError, api,
    caches::{Caches, GUARDED, Pv, Slim, Workload},
    events::Pauses,
    ownership::highest_claim,
};
use crate::{
    cluster::Cluster,
    volume::{Digest, Location, VolumeId},
};

const LABEL: &str = "berth.csi.local/guard";
/// A guard that cannot start must not keep a workload from starting.
const START_PATIENCE: Duration = Duration::from_secs(15);
const CREATE_PAUSE: Duration = Duration::from_secs(3);
const REPLACEMENT_PAUSE: Duration = Duration::from_secs(3600);
const NO_EXECUTE: &str = "NoExecute";
const POLL: Duration = Duration::from_millis(100);
const BUDGET_CHECK_PAUSE: Duration = Duration::from_secs(60);

type Ids = BTreeSet<VolumeId>;

fn spell(ids: &Ids) -> String {
    ids.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

pub struct Guards {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub namespace: String,
    /// The PodTemplate's name.
    pub template: String,
    pub pauses: Pauses,
}

impl Guards {
    fn name_on(&self, node: &str) -> String {
        format!("{}-{}", self.template, Digest::of(node))
    }

    /// The node's guard by the cache, and what it lists.
    fn guard_on(&self, node: &str) -> (Option<Arc<Workload>>, Ids) {
        let guard = self.caches.pods.get(&self.namespace, &self.name_on(node));
        let listed = guard.as_ref().and_then(|guard| guard.guarded.clone()).unwrap_or_default();
        (guard, listed)
    }

    fn own<K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// A drain lists its pods once, and evicts a Pending one whatever its budget. So the guard runs first.
    pub async fn before_use(&self, id: VolumeId, node: &Location) {
        let Some(host) = self.caches.host_at(node) else { return };
        if self.caches.pv_of(id).is_some_and(|pv| self.serves_a_daemon(&pv)) {
            return;
        }
        let mut failure = None;
        let ensure = async {
            loop {
                let (guard, listed) = self.guard_on(&host.name);
                failure = self.set_guard(&host.name, guard.as_deref(), &(&listed | &Ids::from([id]))).await.err();
                if failure.is_none()
                    && listed.contains(&id)
                    && guard.is_some_and(|it| it.is_running && !it.is_terminating)
                {
                    return;
                }
                tokio::time::sleep(if failure.is_some() { POLL * 10 } else { POLL }).await;
            }
        };
        if tokio::time::timeout(START_PATIENCE, ensure).await.is_err() {
            tracing::warn!(%node, ?failure, "no guard pod runs yet, so a drain would not wait for this volume");
        }
    }

    /// One step towards a guard that lists `wanted`. Losing a race with another controller is no error.
    async fn set_guard(&self, node: &str, guard: Option<&Workload>, wanted: &Ids) -> Result<(), ApiError> {
        let (pods, name) = (self.own::<Pod>(), self.name_on(node));
        let outcome = match guard {
            None => self.create_guard(node, wanted).await,
            Some(guard) if wanted.is_empty() || guard.is_finished || self.is_outdated(guard, node) => {
                let unchanged = Preconditions { uid: None, resource_version: guard.reference.resource_version.clone() };
                match api::ask(pods.delete(&name, &DeleteParams::default().grace_period(0).preconditions(unchanged)))
                    .await
                {
                    Ok(_) if !wanted.is_empty() => self.create_guard(node, wanted).await,
                    deleted => deleted.map(drop),
                }
            }
            Some(guard) if guard.guarded.as_ref() != Some(wanted) => {
                let patch = json!({"metadata": {"resourceVersion": guard.reference.resource_version, "annotations": {GUARDED: spell(wanted)}}});
                api::ask(pods.patch(&name, &Default::default(), &Patch::Merge(patch))).await.map(drop)
            }
            Some(guard) => self.ensure_budget(guard).await,
        };
        outcome.or_else(|error| {
            if error.has_code(409) || (guard.is_some() && error.has_code(404)) { Ok(()) } else { Err(error) }
        })
    }

    /// One from the first release is replaced, but not during a drain, which would slip through the gap.
    fn is_outdated(&self, guard: &Workload, node: &str) -> bool {
        guard.tolerates_disruption
            && self.caches.hosts.get("", node).is_some_and(|host| !host.is_draining())
            // An admission plug-in may give every pod that toleration.
            && self.pauses.begin(format!("outdated guard {node}"), REPLACEMENT_PAUSE)
    }

    async fn create_guard(&self, node: &str, ids: &Ids) -> Result<(), ApiError> {
        // A quota or kubelet may turn every guard away.
        if !self.pauses.begin(format!("guard {node}"), CREATE_PAUSE) {
            return Ok(());
        }
        let (name, template) = (self.name_on(node), api::ask(self.own::<PodTemplate>().get(&self.template)).await?);
        // kubectl drain refuses a pod with no controller. This one also takes the guards along at an uninstall.
        let owner = template.controller_owner_ref(&());
        let template = template.template.unwrap_or_default();
        let mut pod = Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
        pod.metadata.labels.get_or_insert_default().insert(LABEL.into(), Digest::of(&name).to_string());
        pod.metadata.annotations.get_or_insert_default().insert(GUARDED.into(), spell(ids));
        (pod.metadata.name, pod.metadata.owner_references) = (Some(name), Some(owner.into_iter().collect()));
        let spec = pod.spec.get_or_insert_default();
        spec.node_name = Some(node.into());
        // A pod that names its node heeds only NoExecute taints, and Karpenter ignores one that tolerates its NoSchedule.
        spec.tolerations.get_or_insert_default().retain_mut(|it| {
            it.effect.replace(NO_EXECUTE.into()).is_none_or(|effect| effect.is_empty() || effect == NO_EXECUTE)
        });
        self.ensure_budget(&Workload::of(api::ask(self.own::<Pod>().create(&Default::default(), &pod)).await?)).await
    }

    /// The budget belongs to the guard, and goes with it. A new guard takes over one that is still there.
    async fn ensure_budget(&self, guard: &Workload) -> Result<(), ApiError> {
        let subject = format!("budget {:?}", guard.reference.uid);
        if self.pauses.lasts(&subject) {
            return Ok(());
        }
        let budget = Patch::Apply(json!({
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": guard.name, "labels": {LABEL: Digest::of(&guard.name).to_string()}, "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": guard.name, "uid": guard.reference.uid}]},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": {LABEL: Digest::of(&guard.name).to_string()}}},
        }));
        let (budgets, params) = (self.own::<PodDisruptionBudget>(), PatchParams::apply("berth").force());
        api::ask(budgets.patch(&guard.name, &params, &budget)).await?;
        self.pauses.begin(subject, BUDGET_CHECK_PAUSE);
        Ok(())
    }

    fn serves_a_daemon(&self, pv: &Pv) -> bool {
        self.caches.users_of(pv).iter().any(|pod| pod.is_daemon)
    }

    /// Both ends of a move hold the volume, from when the copy is whole until the new owner has confirmed.
    fn holders(&self, id: VolumeId, pv: &Pv) -> Vec<Location> {
        let directory = self.cluster.directory();
        let copies = directory.copies(id);
        let owners = [highest_claim(copies), pv.implied_owner()].into_iter().flatten().map(|owner| owner.node);
        owners.chain(copies.iter().filter(|copy| copy.has_arrived()).map(|copy| copy.holder.clone())).collect()
    }

    /// `coming` are the volumes that are about to move to a node. Its guard starts now, so that no stage waits for that.
    pub async fn tend(&self, unpinned: &[Arc<Pv>], coming: impl Iterator<Item = (VolumeId, &Location)>) {
        let is_guard = |pod: &Workload| {
            pod.namespace == self.namespace && pod.node.as_ref().is_some_and(|node| pod.name == self.name_on(node))
        };
        let guards = self.caches.pods.filter(|pod| pod.guarded.is_some() && is_guard(pod));
        let listed: BTreeMap<_, _> =
            guards.iter().filter_map(|it| Some((it.node.as_ref()?, it.guarded.as_ref()?))).collect();
        let mut wanted: BTreeMap<_, _> = listed.keys().map(|node| (String::clone(node), Ids::new())).collect();
        let in_service = |node: &Location| self.caches.host_at(node).filter(|host| !host.is_out_of_service());
        for (id, pv) in unpinned.iter().filter(|pv| !self.serves_a_daemon(pv)).filter_map(|pv| Some((pv.id?, pv))) {
            for host in self.holders(id, pv).iter().filter_map(in_service) {
                let is_used = || self.caches.users_of(pv).iter().any(|pod| pod.node.as_ref() == Some(&host.name));
                // Whoever has deleted the guard during a drain has given up waiting.
                if !host.is_draining() || listed.get(&host.name).is_some_and(|ids| ids.contains(&id)) || is_used() {
                    wanted.entry(host.name.clone()).or_default().insert(id);
                }
            }
        }
        for (id, host) in coming.filter_map(|(id, node)| Some((id, in_service(node)?))) {
            wanted.entry(host.name.clone()).or_default().insert(id);
        }
        for (node, wanted) in wanted {
            if let Err(error) = self.set_guard(&node, self.guard_on(&node).0.as_deref(), &wanted).await {
                tracing::warn!(node, %error, "cannot look after the guard pod");
            }
        }
    }
}
