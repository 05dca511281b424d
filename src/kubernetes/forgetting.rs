//! `berth forget`. Each controller has a memory of its own, so the order is left on a Lease that all of them read.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt, api::ObjectMeta};

use super::{ApiError, OwnershipError, api, loss::Losses};
use crate::{
    cluster::{RouteError, VolumeReport},
    linux::unix_seconds,
    volume::Location,
};

const PAUSE: Duration = Duration::from_secs(2);
/// By then every controller has read it or has been restarted.
const ORDER_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// Of an annotation, whose value is the time of the order.
fn key(node: &Location) -> String {
    format!("berth.csi.local/{}", node.digest())
}

fn age(time: &str) -> Option<Duration> {
    Some(Duration::from_secs(unix_seconds().saturating_sub(time.parse().ok()?)))
}

impl Losses {
    fn leases(&self) -> (Api<Lease>, String) {
        let name = format!("{}-forgotten-nodes", self.caches.driver_name.to_lowercase());
        (Api::namespaced(self.client.clone(), &self.namespace), name)
    }

    pub async fn forget(&self, node: &Location) -> Result<Vec<VolumeReport>, OwnershipError> {
        let _turn = self.forgetting.lock().await;
        if !self.cluster.directory().reaches(node) {
            if self.nodes_in_service().await?.contains(&node.digest()) {
                let why = "Kubernetes still has it; if it is gone for good, turn it off and delete its Node first";
                return Err(RouteError::CannotForget(why).into());
            }
            self.leave_order(node).await?;
        }
        Ok(self.cluster.forget(node)?)
    }

    async fn leave_order(&self, node: &Location) -> Result<(), ApiError> {
        let (leases, name) = self.leases();
        let found = api::ask(leases.get_opt(&name)).await?;
        let new = || Lease { metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() }, spec: None };
        let (is_new, mut lease) = (found.is_none(), found.unwrap_or_else(new));
        lease.annotations_mut().retain(|_, time| age(time).is_none_or(|age| age < ORDER_LIFE));
        lease.annotations_mut().insert(key(node), unix_seconds().to_string());
        match is_new {
            true => api::ask(leases.create(&Default::default(), &lease)).await.map(drop),
            false => api::ask(leases.replace(&name, &Default::default(), &lease)).await.map(drop),
        }
    }

    /// Reads only while a node that this controller remembers looks gone.
    pub async fn follow_orders(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PAUSE).await;
            let mut gone: Vec<_> = {
                let directory = self.cluster.directory();
                let down = directory.nodes().filter(|(_, state)| state.link.is_none() && !state.has_left());
                down.filter_map(|(node, state)| Some((node.clone(), state.down_since?))).collect()
            };
            gone.retain(|(node, _)| self.looks_gone(node.digest()));
            let (leases, name) = self.leases();
            if gone.is_empty() {
                continue;
            }
            let Ok(Some(lease)) = api::ask(leases.get_opt(&name)).await else { continue };
            for (node, since) in gone {
                // An order from before it last answered was about an earlier loss.
                let order = lease.annotations().get(&key(&node)).and_then(|time| age(time));
                if order.is_some_and(|age| age <= since.elapsed() + PAUSE) {
                    let Ok(_turn) = self.forgetting.try_lock() else { continue };
                    let _ = self.cluster.forget(&node);
                }
            }
        }
    }
}
