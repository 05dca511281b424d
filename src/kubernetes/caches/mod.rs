//! What watches show of PersistentVolumes, claims, nodes and pods. Any of it may be behind.

mod cache;
mod objects;

use std::{collections::BTreeSet, sync::Arc};

use cache::Cache;
pub use cache::{Slim, key};
use kube::Client;
pub use objects::*;

use crate::volume::{Location, VolumeId};

pub struct Caches {
    pub volumes: Arc<Cache<Pv>>,
    pub claims: Arc<Cache<Claim>>,
    pub hosts: Arc<Cache<Host>>,
    pub pods: Arc<Cache<Workload>>,
    driver_name: String,
}

impl Caches {
    pub fn follow(client: &Client, driver_name: String) -> Self {
        let (volumes, claims) = (Cache::follow(client), Cache::follow(client));
        Self { volumes, claims, hosts: Cache::follow(client), pods: Cache::follow(client), driver_name }
    }

    pub fn is_ours(&self, pv: &Pv) -> bool {
        pv.id.is_some() && pv.driver == self.driver_name
    }

    pub fn pv_of(&self, id: VolumeId) -> Option<Arc<Pv>> {
        self.volumes.by_alias(&id.to_string()).into_iter().filter(|pv| self.is_ours(pv)).min_by_key(|pv| pv.rank())
    }

    pub fn host_at(&self, node: &Location) -> Option<Arc<Host>> {
        self.hosts.by_alias(&node.digest().to_string()).pop()
    }

    /// Those that are bound, each once.
    pub fn volumes_of(&self, pod: &Workload) -> Vec<Arc<Pv>> {
        let bound = |used: &ClaimUse| self.claims.get(&pod.namespace, &used.name)?.volume.clone();
        let names: BTreeSet<_> = pod.claims.iter().filter_map(bound).collect();
        names.iter().filter_map(|name| self.volumes.get("", name)).collect()
    }

    /// The pods of a later claim with the same name do not count.
    pub fn users_of(&self, pv: &Pv) -> Vec<Arc<Workload>> {
        let claim =
            pv.claim.as_ref().and_then(|claim| self.claims.get(claim.namespace.as_ref()?, claim.name.as_ref()?));
        let has_another = claim.is_some_and(|claim| claim.volume.as_ref().is_some_and(|name| *name != pv.name));
        if pv.is_released || has_another { Vec::new() } else { self.pods.by_alias(&pv.claim_key()) }
    }
}
