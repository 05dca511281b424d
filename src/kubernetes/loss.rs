//! Whether a node is confirmed lost: for a whole grace period, its agent is out of reach and uncached
//! reads show its Node deleted or out of service. Any doubt starts the period again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Node;
use kube::Client;
use parking_lot::Mutex;

use super::{
    ApiError, api,
    caches::{Caches, Host, Slim},
};
use crate::{
    cluster::Cluster,
    volume::{Digest, Location},
};

const READS_PER_PERIOD: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Losses {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    /// The controller's own.
    pub namespace: String,
    pub lost_after: Duration,
    pub started: Instant,
    /// By the digest of the node's name, which is all that an id tells. With the first read that found it gone.
    pub suspects: Mutex<HashMap<Digest, Option<Instant>>>,
    /// Or the controller could follow its own order first, and leave `berth forget` nothing to list.
    pub forgetting: tokio::sync::Mutex<()>,
}

impl Losses {
    /// By the cache, and so only a reason to look.
    pub fn looks_gone(&self, node: Digest) -> bool {
        let hosts = self.caches.hosts.by_alias(&node.to_string());
        self.caches.hosts.is_filled()
            && hosts.iter().all(|host| host.is_out_of_service())
            && self.silence(node).is_some()
    }

    /// Whether a node that has not been heard yet may still be on its way.
    pub fn is_starting(&self) -> bool {
        self.started.elapsed() < self.lost_after
    }

    /// It is not lost for that, but nothing should wait for it that can do without.
    pub fn is_long_silent(&self, node: &Location) -> bool {
        self.silence(node.digest()) >= Some(self.lost_after)
    }

    /// How long its agent has been out of reach.
    fn silence(&self, node: Digest) -> Option<Duration> {
        let directory = self.cluster.directory();
        let Some(state) = directory.node_by_digest(node).and_then(|node| directory.node(node)) else {
            return Some(Duration::MAX);
        };
        state.down_since.filter(|_| state.link.is_none()).map(|since| since.elapsed())
    }

    pub(super) async fn nodes_in_service(&self) -> Result<HashSet<Digest>, ApiError> {
        let mut found = HashSet::new();
        let note = |node: Node| {
            let host = Host::of(node);
            if !host.is_out_of_service() {
                found.extend([host.location.digest(), Location::of(&host.name).digest()]);
            }
        };
        api::list(&self.client, &api::path_of::<Node>(), Default::default(), note).await?;
        Ok(found)
    }

    fn has_waited(&self, since: Option<Instant>) -> bool {
        since.is_some_and(|since| since.elapsed() >= self.lost_after)
    }

    pub async fn is_lost(&self, node: Digest) -> Result<bool, ApiError> {
        let since = *self.suspects.lock().entry(node).or_default();
        let is_silent = || self.silence(node) >= Some(self.lost_after);
        if !self.has_waited(since) || !is_silent() {
            return Ok(false);
        }
        let is_gone = !self.nodes_in_service().await?.contains(&node);
        if !is_gone {
            self.suspects.lock().remove(&node);
        }
        Ok(is_gone && is_silent())
    }

    /// Reads only while some node's period is running.
    pub async fn watch(self: Arc<Self>) {
        loop {
            tokio::time::sleep((self.lost_after / READS_PER_PERIOD).max(SHORTEST_PAUSE)).await;
            let mut nodes: HashSet<_> = self.suspects.lock().keys().copied().collect();
            for (node, state) in self.cluster.directory().nodes() {
                nodes.extend((state.link.is_none() && state.has_volumes()).then(|| node.digest()));
            }
            let owned = self.caches.volumes.filter(|pv| pv.owner.is_some());
            nodes.extend(owned.iter().filter_map(|pv| Some(pv.owner.as_ref()?.node.digest())));
            nodes.retain(|node| self.looks_gone(*node));
            let mut waiting = Vec::new();
            {
                let mut suspects = self.suspects.lock();
                suspects.retain(|node, _| nodes.contains(node));
                waiting.extend(nodes.into_iter().filter(|node| !self.has_waited(*suspects.entry(*node).or_default())));
            }
            if waiting.is_empty() {
                continue;
            }
            let in_service = self
                .nodes_in_service()
                .await
                .inspect_err(|error| tracing::warn!(%error, "no node can be confirmed lost"));
            let mut suspects = self.suspects.lock();
            for node in waiting {
                let since = suspects.entry(node).or_default();
                let is_gone = in_service.as_ref().is_ok_and(|in_service| !in_service.contains(&node));
                *since = is_gone.then(|| since.unwrap_or_else(Instant::now));
            }
        }
    }
}
