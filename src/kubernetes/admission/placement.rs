//! Which nodes a pod with unpinned volumes should run on.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client};
use parking_lot::Mutex;

use super::{
    affinity,
    classes::Classes,
    room::{Load, standing_by},
};
use crate::{
    cluster::Cluster,
    kubernetes::{
        ApiError, api,
        caches::{Caches, Claim, Host, Pv, Slim, Workload},
        ownership::Owners,
    },
    volume::{Bytes, Location},
};

/// Keeps the patch small in a large cluster.
const MOST_NODES: usize = 256;

pub struct Placement {
    pub nodes: Vec<String>,
    /// False when no node would do, and the pod can only wait for these.
    pub is_usable: bool,
    /// The one node is chosen for the copy that it has, and others would do too.
    pub is_preferred: bool,
}

impl Placement {
    fn on(node: &Location, is_usable: bool) -> Self {
        Self { nodes: vec![node.to_string()], is_usable, is_preferred: false }
    }
}

pub struct Placer {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub owners: Arc<Owners>,
    pub several_zones: Mutex<Option<(Instant, bool)>>,
    pub classes: Classes,
}

/// A name that no object can have must not become a part of a path.
pub(super) fn is_object_name(name: &str) -> bool {
    name.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}

/// The one among `nodes` whose standbys hold the most of `loads`, if any has one.
fn with_most_of<'a>(loads: &[Load], nodes: impl Iterator<Item = &'a Location>) -> Option<&'a Location> {
    let ranked = nodes.map(|node| (standing_by(node, loads), node));
    ranked.filter(|((size, _), _)| *size > Bytes(0)).max().map(|(_, node)| node)
}

impl Placer {
    /// With their names. Only the API server can say that something is not there.
    pub(super) async fn claims_of(&self, pod: &Workload) -> Result<Vec<(String, Arc<Claim>)>, ApiError> {
        let (mut found, uid) = (Vec::<(String, _)>::new(), &pod.reference.uid);
        for used in
            pod.claims.iter().filter(|used| !used.is_ephemeral || uid.as_ref().is_some_and(|uid| !uid.is_empty()))
        {
            let mut claim = self.caches.claims.get(&pod.namespace, &used.name).filter(|claim| claim.volume.is_some());
            if claim.is_none() && is_object_name(&used.name) {
                let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &pod.namespace);
                claim = api::ask(claims.get_opt(&used.name)).await?.map(Claim::of).map(Arc::new);
            }
            let is_new = found.iter().all(|(name, _)| *name != used.name);
            let claim = claim.filter(|claim| is_new && (!used.is_ephemeral || claim.owner == *uid));
            found.extend(claim.map(|claim| (used.name.clone(), claim)));
        }
        Ok(found)
    }

    /// What is bound.
    pub(super) async fn volumes_of(&self, claims: &[(String, Arc<Claim>)]) -> Result<Vec<Arc<Pv>>, ApiError> {
        let mut volumes = Vec::new();
        for name in claims.iter().filter_map(|(_, claim)| claim.volume.as_ref()) {
            let pv = match self.caches.volumes.get("", name) {
                None => api::get(&self.client, name).await?.map(Arc::new),
                found => found,
            };
            volumes.extend(pv.filter(|pv| volumes.iter().all(|other: &Arc<Pv>| other.name != pv.name)));
        }
        Ok(volumes)
    }

    async fn host(&self, node: &Location) -> Result<Option<Arc<Host>>, ApiError> {
        match self.caches.host_at(node) {
            None => Ok(api::get(&self.client, node.as_str()).await?.map(Arc::new)),
            found => Ok(found),
        }
    }

    /// Whether the node that the pod was given is in reach, and has no room for its volumes.
    pub fn is_crowded_out(&self, pod: &Workload) -> bool {
        let volumes = self.caches.volumes_of(pod);
        let loads: Vec<_> =
            volumes.iter().filter(|pv| self.owners.is_unpinned(pv)).map(|pv| self.load_of(pv)).collect();
        let host = pod.node.as_ref().and_then(|node| self.caches.hosts.get("", node));
        let host = host.filter(|host| self.cluster.directory().reaches(&host.location));
        host.is_some_and(|host| self.room_after(&host.location, &loads).is_err())
    }

    /// `None` for a pod that Berth has no say about.
    pub async fn place(&self, pod: &Workload) -> Result<Option<Placement>, ApiError> {
        self.place_with(pod, &self.claims_of(pod).await?).await
    }

    pub(super) async fn place_with(
        &self,
        pod: &Workload,
        claims: &[(String, Arc<Claim>)],
    ) -> Result<Option<Placement>, ApiError> {
        let volumes = self.volumes_of(claims).await?;
        let mut loads: Vec<_> =
            volumes.iter().filter(|pv| self.owners.is_unpinned(pv)).map(|pv| self.load_of(pv)).collect();
        let mut held = BTreeMap::<_, Bytes>::new();
        for (owner, size) in loads.iter().filter_map(|load| Some((load.owner.clone()?, load.size))) {
            held.entry(owner).and_modify(|sum| *sum = sum.plus(size)).or_insert(size);
        }
        let mut holders: Vec<_> = held.into_iter().collect();
        holders.sort_by_key(|(_, size)| Reverse(*size));
        let Some((largest, _)) = holders.first() else { return Ok(None) };
        // They are made wherever the pod goes.
        loads.extend(self.new_claims(&pod.namespace, claims).await.unwrap_or_default().into_iter().map(|it| it.load));

        let earlier = pod.placement.as_deref().map(affinity::confinement);
        let pins: Vec<_> = volumes.iter().filter_map(|pv| pv.affinity.as_ref()).collect();
        let meets_pins = |host: &Host| pins.iter().all(|terms| affinity::matches(terms, host, None));
        let will_do = |host: &Host| meets_pins(host) && pod.wishes.allow(host, earlier.as_ref());
        let is_passed_over = |node: &Location| loads.iter().any(|load| load.passed_over.as_ref() == Some(node));
        let asked = loads.iter().filter_map(|load| self.caches.host_at(load.move_to.as_ref()?));
        let mut asked = asked.filter(|host| will_do(host) && !is_passed_over(&host.location));
        if let Some(host) = asked.find(|host| self.room_after(&host.location, &loads).is_ok()) {
            return Ok(Some(Placement { is_preferred: true, ..Placement::on(&host.location, true) }));
        }
        let mut fallback = None;
        for (holder, _) in &holders {
            let Some(host) = self.host(holder).await? else { continue };
            if will_do(&host) && self.room_after(holder, &loads).is_ok() {
                return Ok(Some(Placement::on(holder, true)));
            }
            fallback = fallback.or(meets_pins(&host).then(|| holder.clone()));
        }
        if !self.caches.hosts.is_filled() {
            return Err(ApiError::Failed("the nodes have not been listed yet".into()));
        }
        let room = |host: &Arc<Host>| Some((self.room_after(&host.location, &loads).ok()?, host.location.clone()));
        let mut roomy: Vec<_> = self.caches.hosts.filter(will_do).iter().filter_map(room).collect();
        if let Some(node) =
            with_most_of(&loads, roomy.iter().map(|(_, node)| node).filter(|node| !is_passed_over(node)))
        {
            return Ok(Some(Placement { is_preferred: roomy.len() > 1, ..Placement::on(node, true) }));
        }
        roomy.sort_by_key(|(room, node)| (Reverse(*room), node.clone()));
        let mut nodes: Vec<_> = roomy.into_iter().map(|(_, node)| node.to_string()).take(MOST_NODES).collect();
        nodes.sort();
        if !nodes.is_empty() {
            return Ok(Some(Placement { nodes, is_usable: true, is_preferred: false }));
        }
        let pinned = self.caches.hosts.filter(|host| !pins.is_empty() && meets_pins(host));
        let node =
            fallback.or(pinned.iter().map(|host| host.location.clone()).min()).unwrap_or_else(|| largest.clone());
        Ok(Some(Placement::on(&node, false)))
    }
}
