//! `berth serve`, and `berth node`, which is the same with a network listener.

use std::{num::NonZeroU64, path::PathBuf, sync::Arc, time::Duration};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use prometheus_client::registry::{Registry, Unit};

use super::{
    Outcome, SiteArgs,
    server::{self, ServerArgs},
};
use crate::{
    cluster::{Address, Credentials, Identity, Listener, Sources},
    linux::{CgroupName, command},
    node::{Node, NodeConfig},
    pool::{Backend, Config, PoolSpec, read_config},
    rpc::{AgentIdentity, Calls, CertificateMetrics, Local, NodeMetrics, Transfers},
    volume::{Bytes, Filesystem, NodeId, PoolName, Quoted, parse_duration, parse_quantity, warnings},
};

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    site: SiteArgs,
    /// A pool, then any of ,size=100Gi ,overcommit=2 ,maxIops=N ,maxThroughput=Q. Repeat it for more
    /// pools [default: default=dir:STATE_DIR/pools/default]
    #[arg(long = "pool", value_name = "NAME=dir:PATH|NAME=lvm:VG")]
    pools: Vec<PoolSpec>,
    /// The cgroup that I/O limits are set on, relative to the hierarchy's root. Repeat it for more
    /// [default: kubelet's, and Nomad's with Docker's]
    #[arg(long = "workload-cgroup", value_name = "NAME")]
    workload_cgroups: Vec<CgroupName>,
    /// Where Berth remembers its pools and mounts. Keep it off the pools' disks
    #[arg(long, env = "BERTH_STATE_DIR", default_value = "/var/lib/berth", value_name = "DIR")]
    state_dir: PathBuf,
    /// The longest that a snapshot or clone may keep a filesystem frozen
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    longest_freeze: Duration,
    /// In a pool with no reflinks, map each loop device through device-mapper, for snapshots with a short pause
    #[arg(long, env = "BERTH_LINEAR_MAPPING", default_value = "true", value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    linear_mapping: bool,
    /// When a half-made copy that nobody asks for is removed
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = parse_duration)]
    abandon_after: Duration,
    /// How long the trash keeps the old copy of a volume that has moved, and an orphan
    #[arg(long, default_value = "7d", value_name = "DURATION", value_parser = parse_duration)]
    keep_old_copies_for: Duration,
}

impl SiteArgs {
    /// The node, and its pools in the configuration file.
    pub fn read(&self) -> Outcome<(NodeId, Config)> {
        let id = match &self.node_id {
            Some(id) => id.clone(),
            None => nix::unistd::gethostname()?.to_string_lossy().parse()?,
        };
        let config = self.config.as_ref().map(|path| read_config(path, &id)).transpose()?;
        Ok((id, config.unwrap_or_default()))
    }
}

#[derive(Args)]
pub struct NodeArgs {
    #[command(flatten)]
    pub serve: ServeArgs,
    #[command(flatten)]
    pub network: NetworkArgs,
}

#[derive(Args)]
pub struct NetworkArgs {
    /// Where the controller reaches this node
    #[arg(long, default_value = "0.0.0.0:7443", value_name = "HOST:PORT")]
    listen: Address,
    /// The node identity's ca.crt, tls.crt and tls.key. They are read again for each connection
    #[arg(long, value_name = "DIR", required_unless_present = "token_file")]
    tls_dir: Option<PathBuf>,
    /// A projected service account token, for which a controller issues this node's certificate
    #[arg(long, value_name = "FILE", requires = "authority_file")]
    token_file: Option<PathBuf>,
    /// The certificate of the controllers' authority. It may appear later
    #[arg(long, value_name = "FILE", requires = "token_file")]
    authority_file: Option<PathBuf>,
    /// The most bytes per second that this node sends to others, and that it receives, such as 200Mi
    #[arg(long, value_name = "QUANTITY", value_parser = rate)]
    transfer_bandwidth: Option<NonZeroU64>,
}

impl NetworkArgs {
    fn identity(&self) -> Outcome<AgentIdentity> {
        let (dir, authority_file, token_file) =
            (self.tls_dir.clone(), self.authority_file.clone(), self.token_file.clone());
        let sources = Sources { dir, is_issued: token_file.is_some(), authority_file };
        Ok(AgentIdentity { credentials: Credentials::load(Identity::Node, sources)?, token_file })
    }
}

fn rate(text: &str) -> Outcome<NonZeroU64> {
    Ok(NonZeroU64::new(parse_quantity(text)?).ok_or("it must be above zero")?)
}

impl ServeArgs {
    fn start_node(&self, network: Option<&NetworkArgs>) -> Outcome<Node> {
        if !nix::unistd::geteuid().is_root() {
            return Err("serving volumes takes root, for loop devices and mounts".into());
        }
        let (id, Config { pools: configured, stores, mut warnings }) = self.site.read()?;
        let state_dir = std::path::absolute(&self.state_dir)?;
        let mut pools = [self.pools.clone(), configured].concat();
        if pools.is_empty() && self.site.config.is_none() {
            pools.push(PoolSpec::new(PoolName::default(), Backend::Dir(state_dir.join("pools/default"))));
        }
        warnings.extend(pools.iter().flat_map(|pool| pool.warnings.clone()));
        let bandwidth = network.and_then(|network| network.transfer_bandwidth);
        let of_flags = [
            pools.is_empty().then(|| format!("no pool in the configuration is for this node, {}", Quoted(id.as_str()))),
            bandwidth.and_then(|rate| warnings::of_rate("--transfer-bandwidth", Bytes(rate.get()))),
            warnings::of_wait("--longest-freeze", self.longest_freeze),
            warnings::of_wait("--abandon-after", self.abandon_after),
            warnings::of_keep("--keep-old-copies-for", self.keep_old_copies_for),
        ];
        warnings.extend(of_flags.into_iter().flatten());
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        for missing in Filesystem::ALL.into_iter().filter(|kind| !command::is_on_path(&format!("mkfs.{kind}"))) {
            tracing::warn!("mkfs.{missing} is not on PATH, so no {missing} volume can be created");
        }
        Ok(Node::start(NodeConfig {
            id,
            pools,
            stores: self.server.open_stores(stores, Some(&state_dir))?,
            state_dir,
            workload_cgroups: self.workload_cgroups.clone(),
            longest_freeze: self.longest_freeze,
            linear_mapping: self.linear_mapping,
            abandon_after: self.abandon_after,
            keep_old_copies_for: self.keep_old_copies_for,
            warnings,
        })?)
    }
}

pub fn run(args: &ServeArgs, network: Option<&NetworkArgs>) -> Outcome {
    args.server.start_logging();
    let identity = network.map(NetworkArgs::identity).transpose()?;
    let credentials = identity.as_ref().map(|identity| identity.credentials.clone());
    let mut registry = Registry::with_prefix("berth");
    let local = Local::new(
        Arc::new(args.start_node(network)?),
        Calls::new(&mut registry),
        args.server.endpoint.path().into(),
        identity,
    );
    registry.register_collector(Box::new(NodeMetrics(local.node.clone())));
    let help = "How long each snapshot or clone of a volume in use held back its writes";
    registry.register_with_unit("snapshot_pause", help, Unit::Seconds, local.node.freezer.pauses.clone());
    let help = "Data that was rewritten, since a standby's rounds had fragmented it";
    registry.register_with_unit("defragmented", help, Unit::Bytes, local.node.defragmented.clone());
    let outcome = server::until_signal(&local.calls, async |stop| {
        let _ends_copies = local.node.stopping.clone().drop_guard();
        local.node.clone().start_housekeeping().await;
        // Bound first, so that the socket's presence means that all is up.
        let listener = match network.zip(credentials) {
            Some((network, credentials)) => {
                let metrics = CertificateMetrics(local.node.location.to_string(), credentials.clone());
                registry.register_collector(Box::new(metrics));
                let transfers = Transfers::new(credentials.clone(), network.transfer_bandwidth, &mut registry);
                Some((Listener::bind(&network.listen, credentials).await?, transfers))
            }
            None => None,
        };
        args.server.serve_metrics(registry).await?;
        let on_network = async {
            let Some((listener, transfers)) = listener else { return Outcome::Ok(()) };
            Ok(listener
                .serve(local.network_routes(transfers, stop.clone()), local.node.revisions(), stop.clone())
                .await?)
        };
        let routes = local.socket_routes(args.server.driver_name.clone());
        let on_socket = async { Ok(args.server.endpoint.serve(routes, stop.clone()).await?) };
        tokio::try_join!(on_socket, on_network).map(drop)
    });
    local.node.pools.close();
    outcome
}
