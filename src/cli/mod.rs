//! Flags, start-up, and the client commands. Under the name `kubectl-berth`, the program is a plugin of kubectl.

mod client;
mod disk;
mod doctor;
mod kubernetes;
#[cfg_attr(not(target_os = "linux"), path = "no_machine.rs")]
mod machine;
mod mount;
mod node;
mod output;
mod ownership;
mod passphrase;
mod pool;
mod progress;
mod repair;
mod snapshot;
mod store;
mod sweep;
mod table;
mod top;
mod trash;
mod volume;

use std::{io::Write, path::Path, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use client::{ClientArgs, Connection, SingleArgs};
use kubernetes::KubernetesArgs;

const PLUGIN: &str = "kubectl-berth";

/// Errors end here, as one line for a person.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A CSI driver that turns the disks inside a node into volumes for Kubernetes and Nomad.
#[derive(Parser)]
#[command(name = "berth", version)]
enum Cli {
    #[command(flatten)]
    Machine(Box<machine::Command>),
    #[command(flatten)]
    Client(Box<Command>),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Berth's client, with your kubeconfig and rights. Wherever it asks for a volume, give the name of a claim.
#[derive(Parser)]
#[command(name = PLUGIN, bin_name = "kubectl berth", version)]
struct Plugin {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    kubernetes: KubernetesArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Create, inspect, change and mount volumes
    Volume(ClientArgs<volume::VolumeCommand>),
    /// Take, inspect and delete snapshots and backups
    Snapshot(ClientArgs<snapshot::SnapshotCommand>),
    /// Check a store of backups, and recover claims from it
    Store(ClientArgs<store::StoreCommand>),
    /// Show what fills a node: volumes, snapshots and trash, by claim
    Usage(SingleArgs<node::UsageArgs>),
    /// Move all that a node holds to others, stopping the pods that use it, and say when the machine can go
    Evacuate(SingleArgs<kubernetes::EvacuateArgs>),
    /// Give up a node that is gone for good, with all that it held
    Forget(SingleArgs<node::ForgetArgs>),
    /// Copy an unused claim of another driver into Berth, under the same name
    Import(SingleArgs<kubernetes::ImportArgs>),
    /// Show what the sweeper makes of each volume and snapshot that has no Kubernetes object
    Sweep(sweep::SweepArgs),
    /// Check the kernel, tools, cgroups, mounts, pools, disks and peers, and say how to mend what is wrong
    Doctor(client::ReportArgs),
    /// Show each attached volume's IOPS and throughput beside its limits, live
    Top(top::TopArgs),
    /// Exit with 0 if the server answers
    Probe(Connection),
    /// Inspect disks, and take one out of its pool
    Disk(ClientArgs<disk::DiskCommand>),
    /// Inspect pools
    Pool(ClientArgs<pool::PoolCommand>),
}

impl Command {
    fn connection(&mut self) -> &mut Connection {
        let report = match self {
            Self::Probe(connection) => return connection,
            Self::Doctor(report) => report,
            Self::Volume(ClientArgs { report, .. })
            | Self::Snapshot(ClientArgs { report, .. })
            | Self::Store(ClientArgs { report, .. })
            | Self::Disk(ClientArgs { report, .. })
            | Self::Pool(ClientArgs { report, .. })
            | Self::Usage(SingleArgs { report, .. })
            | Self::Evacuate(SingleArgs { report, .. })
            | Self::Forget(SingleArgs { report, .. })
            | Self::Import(SingleArgs { report, .. })
            | Self::Sweep(sweep::SweepArgs { report, .. })
            | Self::Top(top::TopArgs { report, .. }) => report,
        };
        &mut report.connection
    }

    fn run(mut self, kubernetes: Option<KubernetesArgs>) -> Outcome {
        let changes_objects = matches!(self, Self::Evacuate(_) | Self::Import(_));
        self.connection().kubernetes = kubernetes.or_else(|| changes_objects.then(KubernetesArgs::from_environment));
        match self {
            Self::Volume(args) => args.run(volume::run),
            Self::Snapshot(args) => args.run(snapshot::run),
            Self::Store(args) => args.run(store::run),
            Self::Usage(args) => args.run(node::usage),
            Self::Evacuate(args) => args.run(kubernetes::evacuate),
            Self::Forget(args) => args.run(node::forget),
            Self::Import(args) => args.run(kubernetes::import),
            Self::Sweep(args) => sweep::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Top(args) => top::run(args),
            Self::Probe(connection) => connection.run(client::Client::probe),
            Self::Disk(args) => disk::run(args),
            Self::Pool(args) => args.run(pool::run),
        }
    }
}

fn failed_to(action: &str, path: &Path) -> impl FnOnce(std::io::Error) -> String {
    move |error| format!("cannot {action} {path:?}: {error}")
}

fn warn(warning: impl AsRef<str>) {
    tell(format!("warning: {}", warning.as_ref()));
}

/// Says what a long command is doing.
fn tell(news: impl AsRef<str>) {
    eprint!("berth: {}", table::table(&[vec![news.as_ref().into()]]));
}

fn print_completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "berth", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn run() -> ExitCode {
    let is_plugin = std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(PLUGIN));
    let outcome = if is_plugin {
        let Plugin { command, kubernetes } = Plugin::parse();
        command.run(Some(kubernetes))
    } else {
        match Cli::parse() {
            Cli::Machine(command) => machine::run(*command),
            Cli::Client(command) => command.run(None),
            Cli::Completions { shell } => print_completions(shell),
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("berth: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
