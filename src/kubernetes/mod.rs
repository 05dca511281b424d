//! What the controller does with the Kubernetes API: discovery, pod admission, failover, standbys and the sweeper.

mod admission;
mod api;
mod authority;
mod backups;
mod caches;
mod chores;
mod discovery;
mod events;
mod forgetting;
mod growth;
mod guard;
mod identity;
mod infeasible;
mod loss;
mod metadata_service;
mod meters;
mod ownership;
mod standby;
mod sweep;
mod upkeep;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use admission::{Admission, NewClaims, Placer};
pub use admission::{EvacuationAction, EvacuationStep, Webhook};
pub use api::{ApiError, connect};
pub use authority::{AuthorityOptions, Keeper};
use caches::Caches;
pub use discovery::{ServiceName, discover};
use events::Events;
use growth::Grower;
use guard::Guards;
use kube::Client;
use loss::Losses;
pub use metadata_service::MetadataService;
use ownership::Owners;
pub use ownership::{Ownership, OwnershipError};
use prometheus_client::registry::Registry;
pub use standby::{Prepared, Standbys, age as standby_age};
use sweep::Sweeper;
pub use sweep::{Finding, Survey, SweepOptions};
use upkeep::Upkeep;

use crate::{
    cluster::Cluster,
    node::{Check, Level},
};

const SETTLE_TIME: Duration = Duration::from_secs(2);

pub struct Options {
    pub driver_name: String,
    /// The controller's own.
    pub namespace: String,
    pub lost_after: Duration,
    /// How long an eviction may wait for its pod's volumes to be copied.
    pub longest_eviction_hold: Duration,
    /// The PodTemplate of the pods that hold up a drain.
    pub guard_template: Option<String>,
    pub sweeps: SweepOptions,
}

pub struct Kubernetes {
    pub ownership: Arc<Ownership>,
    pub admission: Arc<Admission>,
    pub standbys: Arc<Standbys>,
    pub sweeper: Arc<Sweeper>,
    pub placer: Arc<Placer>,
    pub new_claims: Arc<NewClaims>,
    pub losses: Arc<Losses>,
    client: Client,
    caches: Arc<Caches>,
    identity: Arc<OnceLock<String>>,
}

impl Kubernetes {
    /// Nothing waits for the API server: pinned volumes are served while it is down.
    pub fn start(client: Client, cluster: Arc<Cluster>, options: Options, registry: &mut Registry) -> Arc<Self> {
        let Options { driver_name, namespace, lost_after, longest_eviction_hold, guard_template, sweeps } = options;
        let (caches, identity) =
            (Arc::new(Caches::follow(&client, driver_name.clone())), Arc::<OnceLock<_>>::default());
        let events =
            Arc::new(Events { client: client.clone(), driver_name: driver_name.clone(), pauses: Default::default() });
        let losses = Arc::new(Losses {
            client: client.clone(),
            cluster: cluster.clone(),
            caches: caches.clone(),
            namespace: namespace.clone(),
            lost_after,
            started: Instant::now(),
            suspects: Default::default(),
            forgetting: Default::default(),
        });
        let owners = Arc::new(Owners {
            client: client.clone(),
            cluster: cluster.clone(),
            caches: caches.clone(),
            losses: losses.clone(),
            recorded: Default::default(),
        });
        let guards = guard_template.map(|template| {
            let (client, cluster, caches) = (client.clone(), cluster.clone(), caches.clone());
            Arc::new(Guards {
                client,
                cluster,
                caches,
                namespace: namespace.clone(),
                template,
                pauses: Default::default(),
            })
        });
        let placer = Arc::new(Placer {
            client: client.clone(),
            cluster: cluster.clone(),
            caches: caches.clone(),
            owners: owners.clone(),
            several_zones: Default::default(),
            classes: Default::default(),
        });
        let new_claims = Arc::new(NewClaims::new(placer.clone(), events.clone()));
        let help = "Changes of owner: moved with the data, promoted with that of a standby, or replaced without";
        let ownership = Arc::new(Ownership {
            cluster: cluster.clone(),
            caches: caches.clone(),
            owners: owners.clone(),
            losses: losses.clone(),
            guards: guards.clone(),
            events: events.clone(),
            identity: identity.clone(),
            arrivals: meters::counters(
                registry,
                "volume_arrivals",
                help,
                "outcome",
                &["moved", "promoted", "replaced"],
            ),
        });
        let standbys = Arc::new(Standbys {
            cluster: cluster.clone(),
            caches: caches.clone(),
            ownership: ownership.clone(),
            placer: placer.clone(),
            events: events.clone(),
            longest_hold: longest_eviction_hold,
            memory: Default::default(),
        });
        let admission = Arc::new(Admission {
            client: client.clone(),
            caches: caches.clone(),
            placer: placer.clone(),
            events: events.clone(),
            namespace: namespace.clone(),
            durations: admission::durations(registry),
            standbys: standbys.clone(),
            evictions: meters::counters(registry, "evictions", "Tries to evict a pod", "outcome", &["held", "allowed"]),
        });
        let sweeper = Arc::new(Sweeper {
            client: client.clone(),
            cluster: cluster.clone(),
            caches: caches.clone(),
            owners: owners.clone(),
            losses: losses.clone(),
            events: events.clone(),
            options: sweeps,
            meters: sweep::Meters::new(registry),
        });
        let help = "Requests of claims past their growAt: raised, or refused by the API server";
        let raised = meters::counters(registry, "claim_growths", help, "outcome", &["raised", "refused"]);
        let (its_cluster, its_caches) = (cluster.clone(), caches.clone());
        let grower =
            Grower { client: client.clone(), cluster: its_cluster, caches: its_caches, events: events.clone(), raised };
        tokio::spawn(grower.run());
        tokio::spawn(backups::report(cluster.clone(), caches.clone(), events));
        let upkeep = Upkeep {
            cluster,
            caches: caches.clone(),
            owners,
            ownership: ownership.clone(),
            guards,
            standbys: standbys.clone(),
            admission: admission.clone(),
            new_claims: new_claims.clone(),
            chores: Default::default(),
        };
        tokio::spawn(identity::learn(client.clone(), identity.clone()));
        tokio::spawn(losses.clone().watch());
        tokio::spawn(losses.clone().follow_orders());
        tokio::spawn(Arc::new(upkeep).run());
        tokio::spawn(sweeper.clone().run(namespace, driver_name));
        Arc::new(Self { ownership, admission, standbys, sweeper, placer, new_claims, losses, client, caches, identity })
    }

    pub fn identity(&self) -> Option<&str> {
        self.identity.get().map(String::as_str)
    }

    pub async fn examine(&self) -> Vec<Check> {
        let api = identity::read(&self.client).await.map(|_| "it answers".into()).map_err(|error| error.to_string());
        let remedy = "Check the API server and the controller's role. Until then no unpinned volume can be staged.";
        let api = Check::new("Kubernetes API", api, Level::Failure, remedy);
        let Caches { volumes, claims, hosts, pods, .. } = &*self.caches;
        let watches = match volumes.is_filled() && claims.is_filled() && hosts.is_filled() && pods.is_filled() {
            true => Ok("volumes, claims, nodes and pods are listed".into()),
            false => Err("not all objects could be listed".into()),
        };
        let remedy = "Give the controller the chart's role; its log names what is refused.";
        [api, Check::new("Kubernetes watches", watches, Level::Failure, remedy)]
            .into_iter()
            .chain(self.standbys.examine())
            .collect()
    }

    /// Gives the first answers a moment, so that the first calls find them.
    pub async fn settle_in(&self) {
        let is_ready = || self.identity().is_some() && self.caches.volumes.is_filled() && self.caches.hosts.is_filled();
        let start = Instant::now();
        while !is_ready() && start.elapsed() < SETTLE_TIME {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}
