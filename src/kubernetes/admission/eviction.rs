//! Holds the eviction of a pod from a drained node, as a disruption budget does, while its volumes are copied.

use serde_json::{Value, json};

use super::{Admission, LOOKUP_DEADLINE, answer};
use crate::kubernetes::{api, caches::Host};

impl Admission {
    /// Takes an AdmissionReview, and returns the one that answers it. In any doubt the eviction goes ahead.
    pub(super) async fn review_eviction(&self, review: &Value) -> Value {
        let request = &review["request"];
        let [namespace, name] = ["namespace", "name"].map(|key| request[key].as_str().unwrap_or_default());
        let why = tokio::time::timeout(LOOKUP_DEADLINE, self.why_held(namespace, name)).await.unwrap_or_default();
        self.evictions.get_or_create(&[("outcome", if why.is_some() { "held" } else { "allowed" })]).inc();
        let mut response = json!({"uid": request["uid"], "allowed": why.is_none()});
        if let Some(why) = why {
            let message = format!("Berth holds the eviction: {why}. Deleting the pod overrides that.");
            response["status"] = json!({"code": 429, "reason": "TooManyRequests", "message": message});
        }
        answer(response)
    }

    async fn why_held(&self, namespace: &str, name: &str) -> Option<String> {
        let pod = self.caches.pods.get(namespace, name).filter(|pod| pod.is_running && !pod.is_terminating)?;
        let (owners, volumes) = (&self.placer.owners, self.caches.volumes_of(&pod));
        let unpinned: Vec<_> = volumes.iter().filter(|pv| owners.is_unpinned(pv)).collect();
        // Uncached, since a drain evicts right after its cordon.
        let node = pod.node.as_ref().filter(|_| !unpinned.is_empty())?;
        let host = api::get::<Host>(&self.client, node).await.ok()??;
        unpinned.into_iter().find_map(|pv| {
            let copy = owners.copy_at_rest(pv).filter(|copy| copy.holder == host.location)?;
            let plan = Some(self.placer.plan_at(pv, copy, &host)).filter(|plan| plan.is_drained)?;
            let why = self.standbys.readiness(&plan).why_to_wait()?;
            Some(format!("the volume {} {why}", pv.name))
        })
    }
}
