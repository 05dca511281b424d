//! Raises the request of a claim whose volume has passed its `growAt`. The resizer and kubelet do the rest.

use std::{collections::HashSet, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolumeClaim};
use kube::{Api, Client, api::Patch};
use serde_json::json;

use super::{
    ApiError, api,
    caches::{Caches, requested_size},
    events::Events,
    meters::Counters,
};
use crate::{
    cluster::{Cluster, Fullness, VolumeReport},
    volume::{Bytes, Growth, IdType, Location, VolumeId, placement_of},
};

const PAUSE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(15);
const REMINDER_PAUSE: Duration = Duration::from_secs(600);

pub struct Grower {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub events: Arc<Events>,
    pub raised: Counters,
}

/// A node grows those with no claim by itself.
fn asks(volume: &VolumeReport) -> bool {
    !volume.claim.is_empty() && volume.parameters.contains_key("growAt")
}

impl Grower {
    /// Every controller does it. A request is raised only from the size that was measured, by a compare-and-swap.
    pub async fn run(self) {
        loop {
            tokio::time::sleep(PAUSE).await;
            let nodes: HashSet<_> = {
                let directory = self.cluster.directory();
                let all = directory.all(VolumeId::starting_at(IdType::Volume, None));
                all.filter(|volume| asks(volume)).map(|volume| volume.holder.clone()).collect()
            };
            futures_util::future::join_all(nodes.iter().map(|node| tokio::time::timeout(PATIENCE, self.tend(node))))
                .await;
        }
    }

    async fn tend(&self, node: &Location) {
        let link = self.cluster.directory().link(node);
        // What has been asked for in this round is not in the node's report yet.
        let mut taken = Bytes(0);
        for Fullness { id, size, used_percent } in async { link?.fullness().await }.await.unwrap_or_default() {
            let next = {
                let directory = self.cluster.directory();
                directory.volume(id).filter(|it| asks(it) && it.holder == *node).and_then(|volume| {
                    let room = directory.node(node)?.available(&volume.pool, placement_of(&volume.parameters).ok()?.1);
                    Growth::among(&volume.parameters).next_size(size, used_percent, room.minus(taken))
                })
            };
            let pv = self.caches.pv_of(id).filter(|pv| !pv.is_released);
            let Some((next, claim)) = next.zip(pv.as_ref().and_then(|pv| pv.claim.as_ref())) else { continue };
            let stop = match next {
                Err(stop) => stop.to_string(),
                Ok(next) => match self.raise(claim, size, next).await {
                    Ok(true) => {
                        taken = taken.plus(next.minus(size));
                        self.raised.get_or_create(&[("outcome", "raised")]).inc();
                        let message = format!("The volume is {used_percent}% full, so it grows from {size} to {next}");
                        self.events.note(Some(claim), "VolumeGrowing", message).await;
                        continue;
                    }
                    Ok(false) => continue,
                    Err(error) if error.has_code(409) => continue,
                    Err(error) => {
                        self.raised.get_or_create(&[("outcome", "refused")]).inc();
                        error.to_string()
                    }
                },
            };
            if self.events.is_news(format!("growth {id} {size}"), REMINDER_PAUSE) {
                let message = format!("The volume is {used_percent}% full, and cannot grow by itself: {stop}");
                self.events.warn(Some(claim), "GrowthStopped", message).await;
            }
        }
    }

    /// False if the claim already asks for more than `size`.
    async fn raise(&self, claim: &ObjectReference, size: Bytes, next: Bytes) -> Result<bool, ApiError> {
        let (Some(namespace), Some(name)) = (&claim.namespace, &claim.name) else { return Ok(false) };
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
        let found = api::ask(claims.get_opt(name)).await?;
        let is_its = |it: &PersistentVolumeClaim| claim.uid.is_none() || it.metadata.uid == claim.uid;
        let Some(found) = found.filter(|it| is_its(it) && requested_size(it).is_some_and(|asked| asked <= size)) else {
            return Ok(false);
        };
        let patch = json!({
            "metadata": {"resourceVersion": found.metadata.resource_version},
            "spec": {"resources": {"requests": {"storage": next.to_string()}}},
        });
        api::ask(claims.patch(name, &Default::default(), &Patch::Merge(patch))).await.map(|_| true)
    }
}
