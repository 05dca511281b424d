//! Which nodes a pod with unpinned volumes should run on.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client};

use super::affinity;
use crate::{
    cluster::Cluster,
    kubernetes::{
        ApiError, api,
        caches::{Caches, Claim, Host, Pv, Slim, Workload},
        ownership::Owners,
    },
    volume::{Bytes, Location, Needs, PoolName, Provisioning, placement_of},
};

/// Keeps the patch small in a large cluster.
const MOST_NODES: usize = 256;

pub struct Placement {
    pub nodes: Vec<String>,
    /// False when no node would do, and the pod can only wait for these.
    pub is_usable: bool,
}

/// An unpinned volume, and what it takes on another node.
struct Load {
    owner: Option<Location>,
    pool: PoolName,
    provisioning: Provisioning,
    size: Bytes,
    needs: Needs,
    /// Where room is set aside for it already.
    arriving_on: Option<Location>,
}

pub struct Placer {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub owners: Arc<Owners>,
}

/// A name that no object can have must not become a part of a path.
fn is_object_name(name: &str) -> bool {
    name.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}

impl Placer {
    /// What is bound. Only the API server can say that something is not there.
    async fn volumes_of(&self, pod: &Workload) -> Result<Vec<Arc<Pv>>, ApiError> {
        let (mut volumes, uid) = (Vec::new(), &pod.reference.uid);
        for used in
            pod.claims.iter().filter(|used| !used.is_ephemeral || uid.as_ref().is_some_and(|uid| !uid.is_empty()))
        {
            let mut claim = self.caches.claims.get(&pod.namespace, &used.name).filter(|claim| claim.volume.is_some());
            if claim.is_none() && is_object_name(&used.name) {
                let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &pod.namespace);
                claim = api::ask(claims.get_opt(&used.name)).await?.map(Claim::of).map(Arc::new);
            }
            let Some(name) =
                claim.filter(|claim| !used.is_ephemeral || claim.owner == *uid).and_then(|claim| claim.volume.clone())
            else {
                continue;
            };
            let pv = match self.caches.volumes.get("", &name) {
                None => api::get(&self.client, &name).await?.map(Arc::new),
                found => found,
            };
            volumes.extend(pv.filter(|pv| volumes.iter().all(|other: &Arc<Pv>| other.name != pv.name)));
        }
        Ok(volumes)
    }

    fn load_of(&self, pv: &Pv) -> Load {
        let reports = self.owners.reports(pv);
        let (owner, first) = (reports.likely_owner(pv).map(|owner| owner.node), reports.copies.first());
        let (pool, provisioning) = placement_of(first.map_or(&pv.context, |copy| &copy.parameters)).unwrap_or_default();
        let arriving = reports.copies.iter().find(|copy| copy.is_incoming() && reports.in_reach.contains(&copy.holder));
        let arriving_on = arriving.map(|copy| copy.holder.clone());
        Load {
            owner,
            pool,
            provisioning,
            size: pv.size,
            needs: first.map(|it| it.needs).unwrap_or_default(),
            arriving_on,
        }
    }

    /// The least room that would be left in a pool of `node` with all of `loads` there. `None` if they do not fit.
    fn room_after(&self, node: &Location, loads: &[Load]) -> Option<Bytes> {
        let coming: Vec<_> = loads
            .iter()
            .filter(|load| ![&load.owner, &load.arriving_on].iter().any(|it| it.as_ref() == Some(node)))
            .collect();
        let directory = self.cluster.directory();
        coming.iter().try_fold(Bytes(u64::MAX), |least, load| {
            directory.expect_fit(node, &load.pool, load.needs).ok()?;
            // Thin volumes need no more than a promise, which thick ones use up too.
            let competes = |other: &&&Load| {
                other.pool == load.pool
                    && (load.provisioning == Provisioning::Thin || other.provisioning == Provisioning::Thick)
            };
            let needed = coming.iter().filter(competes).map(|other| other.size).fold(Bytes(0), Bytes::plus);
            let available = directory.node(node)?.available(&load.pool, load.provisioning);
            Some(least.min(Bytes(available.0.checked_sub(needed.0)?)))
        })
    }

    /// The node with the most room for a volume, among those that would take the pods of `drained`.
    pub fn refuge(&self, pv: &Pv, drained: &Host) -> Option<Location> {
        let (load, wishes) = ([self.load_of(pv)], drained.wishes_of_its_pods());
        let hosts = self.caches.hosts.filter(|host| wishes.allow(host, None));
        let rooms = hosts.iter().filter_map(|host| Some((self.room_after(&host.location, &load)?, &host.location)));
        rooms.max().map(|(_, node)| node.clone())
    }

    async fn host(&self, node: &Location) -> Result<Option<Arc<Host>>, ApiError> {
        match self.caches.host_at(node) {
            None => Ok(api::get(&self.client, node.as_str()).await?.map(Arc::new)),
            found => Ok(found),
        }
    }

    /// Whether the node that the pod was given is in reach, and has no room for its volumes.
    pub fn is_crowded_out(&self, pod: &Workload) -> bool {
        let bound = |claim: &str| self.caches.claims.get(&pod.namespace, claim)?.volume.clone();
        let volumes = pod.claims.iter().filter_map(|used| self.caches.volumes.get("", &bound(&used.name)?));
        let loads: Vec<_> = volumes.filter(|pv| self.owners.is_unpinned(pv)).map(|pv| self.load_of(&pv)).collect();
        let host = pod.node.as_ref().and_then(|node| self.caches.hosts.get("", node));
        let host = host.filter(|host| self.cluster.directory().reaches(&host.location));
        host.is_some_and(|host| self.room_after(&host.location, &loads).is_none())
    }

    /// `None` for a pod that Berth has no say about.
    pub async fn place(&self, pod: &Workload) -> Result<Option<Placement>, ApiError> {
        let volumes = self.volumes_of(pod).await?;
        let loads: Vec<_> =
            volumes.iter().filter(|pv| self.owners.is_unpinned(pv)).map(|pv| self.load_of(pv)).collect();
        let mut held = BTreeMap::<_, Bytes>::new();
        for (owner, size) in loads.iter().filter_map(|load| Some((load.owner.clone()?, load.size))) {
            held.entry(owner).and_modify(|sum| *sum = sum.plus(size)).or_insert(size);
        }
        let mut holders: Vec<_> = held.into_iter().collect();
        holders.sort_by_key(|(_, size)| Reverse(*size));
        let Some((largest, _)) = holders.first() else { return Ok(None) };

        let earlier = pod.placement.as_deref().map(affinity::confinement);
        let pins: Vec<_> = volumes.iter().filter_map(|pv| pv.affinity.as_ref()).collect();
        let meets_pins = |host: &Host| pins.iter().all(|terms| affinity::matches(terms, host, None));
        let will_do = |host: &Host| meets_pins(host) && pod.wishes.allow(host, earlier.as_ref());
        let mut fallback = None;
        for (holder, _) in &holders {
            let Some(host) = self.host(holder).await? else { continue };
            if will_do(&host) && self.room_after(holder, &loads).is_some() {
                return Ok(Some(Placement { nodes: vec![holder.to_string()], is_usable: true }));
            }
            fallback = fallback.or(meets_pins(&host).then(|| holder.clone()));
        }
        if !self.caches.hosts.is_filled() {
            return Err(ApiError::Failed("the nodes have not been listed yet".into()));
        }
        let room =
            |host: &Arc<Host>| Some((Reverse(self.room_after(&host.location, &loads)?), host.location.to_string()));
        let mut roomy: Vec<_> = self.caches.hosts.filter(will_do).iter().filter_map(room).collect();
        roomy.sort();
        let mut nodes: Vec<_> = roomy.into_iter().map(|(_, node)| node).take(MOST_NODES).collect();
        nodes.sort();
        if !nodes.is_empty() {
            return Ok(Some(Placement { nodes, is_usable: true }));
        }
        let pinned = self.caches.hosts.filter(|host| !pins.is_empty() && meets_pins(host));
        let node =
            fallback.or(pinned.iter().map(|host| host.location.clone()).min()).unwrap_or_else(|| largest.clone());
        Ok(Some(Placement { nodes: vec![node.to_string()], is_usable: false }))
    }
}
