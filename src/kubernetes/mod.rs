//! What the controller does with the Kubernetes API: discovery, pod admission, failover and the sweeper.

mod admission;
mod affinity;
mod api;
mod cache;
mod custody;
mod deeds;
mod deletion;
mod discovery;
mod events;
mod failover;
mod guard;
mod loss;
mod meters;
mod moves;
mod objects;
mod placement;
mod sweep;
mod upkeep;
mod webhook;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use api::{ApiError, connect};
use cache::Cache;
pub use custody::OwnershipError;
pub use discovery::{ServiceName, discover};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use objects::{Claim, Host, Pv, Workload};
pub use objects::{GENERATION, OWNER};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use sweep::Sweeper;
pub use sweep::{Finding, Survey, SweepOptions};
pub use webhook::Webhook;

use crate::{
    cluster::Cluster,
    node::{Check, Level},
    volume::{Owner, VolumeId},
};

const IDENTITY_RETRY: Duration = Duration::from_secs(2);

pub struct Options {
    pub driver_name: String,
    /// The controller's own.
    pub namespace: String,
    pub lost_after: Duration,
    /// The PodTemplate of the pods that hold up a drain.
    pub guard_template: Option<String>,
    pub sweeps: SweepOptions,
}

pub struct Kubernetes {
    client: Client,
    cluster: Arc<Cluster>,
    options: Options,
    volumes: Arc<Cache<Pv>>,
    claims: Arc<Cache<Claim>>,
    hosts: Arc<Cache<Host>>,
    pods: Arc<Cache<Workload>>,
    identity: OnceLock<String>,
    /// The owners that this controller has written, which stay true if etcd forgets them.
    recorded: Mutex<HashMap<VolumeId, Owner>>,
    suspects: loss::Suspects,
    told: events::Told,
    chores: upkeep::Chores,
    sweeper: Sweeper,
    meters: meters::Meters,
}

impl Kubernetes {
    /// Nothing waits for the API server: pinned volumes are served while it is down.
    pub fn start(client: Client, cluster: Arc<Cluster>, options: Options, registry: &mut Registry) -> Arc<Self> {
        let kubernetes = Arc::new(Self {
            volumes: Cache::follow(&client),
            claims: Cache::follow(&client),
            hosts: Cache::follow(&client),
            pods: Cache::follow(&client),
            identity: OnceLock::new(),
            recorded: Default::default(),
            suspects: Default::default(),
            told: Default::default(),
            chores: Default::default(),
            sweeper: Sweeper::new(registry),
            meters: meters::Meters::new(registry),
            client,
            cluster,
            options,
        });
        tokio::spawn(kubernetes.clone().learn_identity());
        tokio::spawn(kubernetes.clone().watch_losses());
        tokio::spawn(kubernetes.clone().keep_up());
        tokio::spawn(kubernetes.clone().keep_sweeping());
        kubernetes
    }

    /// The UID of kube-system. An emptied etcd gets a new one, and so no right to the old volumes.
    pub fn identity(&self) -> Option<&str> {
        self.identity.get().map(String::as_str)
    }

    async fn read_identity(&self) -> Result<String, ApiError> {
        let namespace = api::ask(Api::<Namespace>::all(self.client.clone()).get("kube-system")).await?;
        namespace
            .metadata
            .uid
            .filter(|uid| !uid.is_empty())
            .ok_or_else(|| ApiError::Failed("kube-system has no UID".into()))
    }

    async fn learn_identity(self: Arc<Self>) {
        loop {
            match self.read_identity().await {
                Ok(identity) => return drop(self.identity.set(identity)),
                Err(error) => {
                    tracing::warn!(%error, "the cluster's identity is unknown, so new volumes will never be swept")
                }
            }
            tokio::time::sleep(IDENTITY_RETRY).await;
        }
    }

    pub async fn examine(&self) -> Vec<Check> {
        let api = self.read_identity().await.map(|_| "it answers".into()).map_err(|error| error.to_string());
        let is_watching =
            self.volumes.is_filled() && self.claims.is_filled() && self.hosts.is_filled() && self.pods.is_filled();
        let watches = if is_watching {
            Ok("volumes, claims, nodes and pods are listed".into())
        } else {
            Err("not all objects could be listed".into())
        };
        vec![
            Check::new(
                "Kubernetes API",
                api,
                Level::Failure,
                "Check the API server and the controller's role. Until then no unpinned volume can be staged.",
            ),
            Check::new(
                "Kubernetes watches",
                watches,
                Level::Failure,
                "Give the controller the chart's role; its log names what is refused.",
            ),
        ]
    }

    /// Gives the first answers a moment, so that the first calls find them.
    pub async fn settle_in(&self) {
        let is_ready = || self.identity().is_some() && self.volumes.is_filled() && self.hosts.is_filled();
        let wait = async {
            while !is_ready() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = tokio::time::timeout(IDENTITY_RETRY, wait).await;
    }
}
