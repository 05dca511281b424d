//! What watches show of PersistentVolumes, claims, nodes and pods. Any of it may be behind.

mod cache;
mod deleted_claims;
mod objects;

use std::{collections::BTreeSet, sync::Arc};

use cache::Cache;
pub use cache::{Slim, key};
use deleted_claims::DeletedClaims;
use kube::Client;
pub use objects::*;

use crate::volume::{Location, VolumeId};

pub struct Caches {
    pub volumes: Arc<Cache<Pv>>,
    pub claims: Arc<Cache<Claim>>,
    pub hosts: Arc<Cache<Host>>,
    pub pods: Arc<Cache<Workload>>,
    pub deleted_claims: Arc<DeletedClaims>,
    pub driver_name: String,
}

impl Caches {
    pub fn follow(client: &Client, driver_name: String) -> Self {
        let (volumes, deleted_claims) = (Cache::<Pv>::follow(client, |_| {}), Arc::<DeletedClaims>::default());
        let (all, deleted, driver) = (volumes.clone(), deleted_claims.clone(), driver_name.clone());
        let claims = Cache::<Claim>::follow(client, move |claim| {
            let pv = claim.spec.as_ref().and_then(|spec| all.get("", spec.volume_name.as_ref()?));
            pv.into_iter().filter(|pv| pv.driver == driver).for_each(|_| deleted.note(claim));
        });
        let (hosts, pods) = (Cache::follow(client, |_| {}), Cache::follow(client, |_| {}));
        Self { volumes, claims, hosts, pods, deleted_claims, driver_name }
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
