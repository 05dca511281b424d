//! `berth controller`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::{Args, ValueEnum};
use kube::Client;
use prometheus_client::registry::Registry;

use super::{
    Outcome,
    server::{self, ServerArgs},
};
use crate::{
    cluster::{Address, Cluster, Credentials, Identity, Registrar, Sources},
    kubernetes::{
        self, AuthorityOptions, Keeper, Kubernetes, MetadataService, Options, ServiceName, SweepOptions, Webhook,
    },
    rpc::{Calls, CertificateMetrics, ClusterMetrics, Routed, serve_on_loopback},
    volume::{parse_duration, warnings},
};

#[derive(Args)]
pub struct ControllerArgs {
    #[command(flatten)]
    server: ServerArgs,
    /// A node's --listen address. Repeat it for each node, or separate them with commas
    #[arg(
        long = "peer",
        env = "BERTH_PEERS",
        value_delimiter = ',',
        value_name = "HOST:PORT",
        required_unless_present = "peer_service"
    )]
    peers: Vec<Address>,
    /// Find the nodes in the EndpointSlices of this Kubernetes Service. It implies --kubernetes
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "peers", group = "api")]
    peer_service: Option<ServiceName>,
    /// The controller identity's ca.crt, tls.crt and tls.key. They are read again for each connection
    #[arg(long, value_name = "DIR", required_unless_present = "authority")]
    tls_dir: Option<PathBuf>,
    /// Take only nodes that have a certificate of their own
    #[arg(long)]
    refuse_shared_certificate: bool,
    #[command(flatten)]
    kubernetes: KubernetesArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DataPolicy {
    Report,
    Trash,
}

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
struct KubernetesArgs {
    /// Use the Kubernetes API, with this as the controller's own namespace
    #[arg(long = "kubernetes", value_name = "NAMESPACE", group = "api")]
    namespace: Option<String>,
    /// Issue certificates, from an authority that is kept in the Secret and published in the ConfigMap of this name
    #[arg(long, value_name = "NAME", requires_all = ["api", "agent_account"])]
    authority: Option<String>,
    /// The service account whose pods get a node's certificate, for a token with the audience DRIVER_NAME/agent
    #[arg(long, value_name = "NAME", requires = "authority")]
    agent_account: Option<String>,
    /// How long those certificates are valid. They are renewed after a third of it
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = super::certs::lifetime)]
    certificate_lifetime: Duration,
    /// Keep the SnapshotMetadataService object for a sidecar at this address
    #[arg(long, value_name = "HOST:PORT", requires_all = ["authority", "metadata_tls_dir"])]
    metadata_service: Option<Address>,
    /// Where that sidecar gets its tls.crt and tls.key
    #[arg(long, value_name = "DIR", requires = "metadata_service")]
    metadata_tls_dir: Option<PathBuf>,
    /// How long a node must be out of reach, and its Node deleted or out of service, to count as lost
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    lost_after: Duration,
    /// The longest that the webhook holds a pod's eviction while its volumes are copied
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    longest_eviction_hold: Duration,
    /// The PodTemplate of the pods that make a drain wait for the data
    #[arg(long, value_name = "NAME", requires = "api")]
    guard_template: Option<String>,
    /// Serve pod admission as this MutatingWebhookConfiguration, and keep its caBundle
    #[arg(long, value_name = "NAME", requires = "api")]
    webhook: Option<String>,
    #[arg(long, default_value = "0.0.0.0:9443", value_name = "HOST:PORT")]
    webhook_listen: Address,
    /// Serve `kubectl berth` on this port of the pod's loopback, to which it forwards
    #[arg(long, value_name = "PORT", requires = "api")]
    client_port: Option<u16>,
    /// The sweeper identity's files. Without them, orphans are only reported
    #[arg(long, value_name = "DIR", requires = "api")]
    sweeper_tls_dir: Option<PathBuf>,
    /// The pause between sweeps. 0 turns them off
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    sweep_interval: Duration,
    /// Nothing younger is an orphan
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = parse_duration)]
    sweep_grace: Duration,
    /// A sweep that finds more than this share of all volumes orphaned, and more than one, does nothing
    #[arg(long, default_value = "20", value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(0..=100))]
    sweep_limit: u8,
    /// What becomes of an orphan that has held data
    #[arg(long, default_value = "report", value_name = "POLICY", ignore_case = true)]
    orphans_with_data: DataPolicy,
}

impl ControllerArgs {
    /// With the controller's own namespace.
    async fn connect(&self) -> Outcome<Option<(Client, String)>> {
        let namespace = self.peer_service.as_ref().map(|it| &it.namespace).or(self.kubernetes.namespace.as_ref());
        let Some(namespace) = namespace.cloned() else { return Ok(None) };
        Ok(Some((kubernetes::connect().await?, namespace)))
    }

    async fn start_authority(
        &self,
        api: Option<(Client, String)>,
        credentials: &Arc<Credentials>,
    ) -> Option<Arc<dyn Registrar>> {
        let ((client, namespace), args) = (api?, &self.kubernetes);
        let metadata = |(address, dir)| MetadataService {
            driver_name: self.server.driver_name.0.clone(),
            address,
            dir,
            signed_by: Default::default(),
        };
        let options = AuthorityOptions {
            metadata: args.metadata_service.clone().zip(args.metadata_tls_dir.clone()).map(metadata),
            name: args.authority.clone()?,
            namespace,
            account: args.agent_account.clone()?,
            audience: format!("{}/agent", self.server.driver_name.0),
            lifetime: args.certificate_lifetime,
        };
        Some(Keeper::start(client, options, credentials.clone()).await)
    }

    async fn start_kubernetes(
        &self,
        api: Option<(Client, String)>,
        cluster: &Arc<Cluster>,
        registry: &mut Registry,
    ) -> Option<Arc<Kubernetes>> {
        let ((client, namespace), args) = (api?, &self.kubernetes);
        self.peer_service.iter().for_each(|service| kubernetes::discover(client.clone(), service, cluster.clone()));
        let sweeps = SweepOptions {
            interval: args.sweep_interval,
            grace: args.sweep_grace,
            most_percent: args.sweep_limit,
            trashes_data: args.orphans_with_data == DataPolicy::Trash,
            tls_dir: args.sweeper_tls_dir.clone(),
        };
        let driver_name = self.server.driver_name.0.clone();
        let options = Options {
            driver_name,
            namespace,
            lost_after: args.lost_after,
            longest_eviction_hold: args.longest_eviction_hold,
            guard_template: args.guard_template.clone(),
            sweeps,
        };
        let kubernetes = Kubernetes::start(client, cluster.clone(), options, registry);
        kubernetes.settle_in().await;
        Some(kubernetes)
    }
}

pub fn run(args: ControllerArgs) -> Outcome {
    args.server.start_logging();
    let sources =
        Sources { dir: args.tls_dir.clone(), is_issued: args.kubernetes.authority.is_some(), authority_file: None };
    let credentials = Credentials::load(Identity::Controller, sources)?;
    let KubernetesArgs { lost_after, longest_eviction_hold, sweep_interval, sweep_grace, .. } = args.kubernetes;
    let waits = [
        ("--lost-after", lost_after),
        ("--longest-eviction-hold", longest_eviction_hold),
        ("--sweep-interval", sweep_interval),
        ("--sweep-grace", sweep_grace),
    ];
    let warnings: Arc<[_]> = waits.into_iter().filter_map(|(flag, wait)| warnings::of_wait(flag, wait)).collect();
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let stores = args.server.open_stores(Vec::new(), None)?;
    let mut registry = Registry::with_prefix("berth");
    let calls = Calls::new(&mut registry);
    registry.register_collector(Box::new(CertificateMetrics("controller".into(), credentials.clone())));
    server::until_signal(&calls, async |stop| {
        let api = args.connect().await?;
        let registrar = args.start_authority(api.clone(), &credentials).await;
        let (cluster, links) = Cluster::new(credentials, registrar, args.refuse_shared_certificate);
        registry.register_collector(Box::new(ClusterMetrics(cluster.clone())));
        if args.peer_service.is_none() {
            cluster.set_peers(args.peers.iter().cloned().collect());
        }
        let kubernetes = args.start_kubernetes(api, &cluster, &mut registry).await;
        cluster.settle().await;
        let routed =
            Routed { cluster: cluster.clone(), calls: calls.clone(), stores, kubernetes: kubernetes.clone(), warnings };
        match kubernetes.clone() {
            Some(kubernetes) => drop(tokio::spawn(routed.clone().answer_stages(kubernetes.ownership.clone(), links))),
            None => drop(links),
        }
        if let Some((kubernetes, configuration)) = kubernetes.zip(args.kubernetes.webhook.clone()) {
            let webhook = Webhook { admission: kubernetes.admission.clone(), configuration };
            tokio::spawn(webhook.serve(args.kubernetes.webhook_listen.listen().await?));
        }
        let routes = routed.socket_routes(args.server.driver_name.clone());
        if let Some(port) = args.kubernetes.client_port {
            tokio::spawn(serve_on_loopback(Address { host: "127.0.0.1".into(), port }.listen().await?, routes.clone()));
        }
        args.server.serve_metrics(registry).await?;
        Ok(args.server.endpoint.serve(routes, stop).await?)
    })
}
