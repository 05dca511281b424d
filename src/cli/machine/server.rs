//! What all servers share: their common flags, their logs, and how they stop.

use std::{io::IsTerminal, path::Path, time::Duration};

use clap::{Args, ValueEnum};
use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::{Outcome, metrics};
use crate::{
    cluster::Address,
    endpoint::{DEFAULT_ENDPOINT, Endpoint},
    rpc::{Calls, DriverName},
    store::{StoreSpec, Stores},
    volume::{Map, Quoted},
};

/// The async threads only pass messages, so a machine with many cores needs no more.
const ASYNC_THREADS: usize = 2;
/// For the last replies to leave, when a client keeps its connection open.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct ServerArgs {
    /// The socket to serve CSI on
    #[arg(long, env = "CSI_ENDPOINT", default_value = DEFAULT_ENDPOINT, value_name = "unix://PATH")]
    pub endpoint: Endpoint,
    /// The name that StorageClasses give as their provisioner
    #[arg(long, default_value = "berth.csi.local", value_name = "NAME")]
    pub driver_name: DriverName,
    /// A store for backups, then any of ,passphraseFile=PATH ,endpoint=URL ,region=R ,caFile=PATH
    /// ,credentialsFile=PATH ,credentials=instance. Repeat it for more stores
    // Parsed later, since clap would repeat a wrong value, and with it a key that someone has put there.
    #[arg(long = "store", value_name = "NAME=s3://BUCKET/PREFIX|NAME=dir:PATH")]
    stores: Vec<String>,
    /// Serve Prometheus metrics at /metrics
    #[arg(long, value_name = "HOST:PORT")]
    metrics_listen: Option<Address>,
    /// error, warn, info or debug
    #[arg(long, env = "BERTH_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    #[arg(long, env = "BERTH_LOG_FORMAT", default_value = "text", value_name = "FORMAT", ignore_case = true)]
    log_format: LogFormat,
}

impl ServerArgs {
    /// `configured` are the entries of the configuration file.
    pub fn open_stores(&self, configured: Vec<Map>, state_dir: Option<&Path>) -> Outcome<Stores> {
        let of_flags = self.stores.iter().map(|text| text.parse().map_err(|why| format!("--store: {why}")));
        let entry = |entry: Map| {
            let name = entry.get("name").cloned().unwrap_or_default();
            StoreSpec::from_entry(entry).map_err(|why| format!("store {} in the configuration: {why}", Quoted(&name)))
        };
        let specs = of_flags.chain(configured.into_iter().map(entry)).collect::<Result<_, _>>()?;
        Ok(Stores::open(specs, state_dir.map(|dir| dir.join("known-stores")).as_deref())?)
    }

    pub async fn serve_metrics(&self, registry: Registry) -> Outcome {
        if let Some(address) = &self.metrics_listen {
            tokio::spawn(metrics::serve(address.listen().await?, registry));
        }
        Ok(())
    }

    pub fn start_logging(&self) {
        // Libraries stay at warnings: their debug output can quote requests.
        let targets = Targets::new().with_default(Level::WARN).with_target("berth", self.log_level);
        let layer =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
        let layer = match self.log_format {
            LogFormat::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        };
        tracing_subscriber::registry().with(layer).with(targets).init();
    }
}

/// Runs `serve` until SIGTERM or SIGINT, and returns once all work has finished.
pub fn until_signal(calls: &Calls, serve: impl AsyncFnOnce(CancellationToken) -> Outcome) -> Outcome {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(ASYNC_THREADS).enable_all().build()?;
    // Dropping the runtime waits for blocking work whose caller has hung up.
    runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stop = CancellationToken::new();
        let drained = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping once the running calls have finished");
            stop.cancel();
            calls.drained().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            outcome = serve(stop.clone()) => outcome,
            () = drained => Ok(()),
        }
    })
}
