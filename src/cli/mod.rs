//! Flags, start-up, and the client commands.

mod bench;
mod certs;
mod client;
mod controller;
mod disk;
mod doctor;
mod metrics;
mod mount;
mod output;
mod ownership;
mod passphrase;
mod pool;
mod progress;
mod repair;
mod serve;
mod server;
mod snapshot;
mod store;
mod sweep;
mod table;
mod top;
mod trash;
mod volume;

use std::{io::Write, process::ExitCode, time::Duration};

use clap::{CommandFactory, Parser, Subcommand};

use crate::{linux::freeze, rpc::Calls};

const DEFAULT_ENDPOINT: &str = "unix:///run/berth/csi.sock";

/// Errors end here, as one line for a person.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A CSI driver that turns the disks inside a node into volumes for Kubernetes and Nomad.
#[derive(Parser)]
#[command(name = "berth", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve this machine's volumes on a Unix socket, with no network
    Serve(serve::ServeArgs),
    /// Serve this machine's volumes on a Unix socket, and to the controller over mutual TLS
    Node(serve::NodeArgs),
    /// Serve the CSI Controller service for a cluster, by routing calls to its nodes
    Controller(Box<controller::ControllerArgs>),
    /// Write a cluster's authority and certificates to DIR, or add a node's own
    Certs(certs::CertsArgs),
    /// Create, inspect, change and mount volumes
    Volume(client::ClientArgs<volume::VolumeCommand>),
    /// Take, inspect and delete snapshots and backups
    Snapshot(client::ClientArgs<snapshot::SnapshotCommand>),
    /// Check a store of backups, and recover claims from it
    Store(client::ClientArgs<store::StoreCommand>),
    /// Show what the sweeper makes of each volume and snapshot that has no Kubernetes object
    Sweep(sweep::SweepArgs),
    /// Check the kernel, tools, cgroups, mounts, pools and peers, and say how to mend what is wrong
    Doctor(client::ReportArgs),
    /// Show each attached volume's IOPS and throughput beside its limits, live
    Top(top::TopArgs),
    /// Measure a pool of this node in about a minute, on a scratch volume
    Bench(bench::BenchArgs),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Exit with 0 if the server answers
    Probe(client::Connection),
    /// Inspect disks
    Disk(client::ClientArgs<disk::DiskCommand>),
    /// Inspect pools
    Pool(client::ClientArgs<pool::PoolCommand>),
    /// Wait for a signal, as a guard pod does
    #[command(hide = true)]
    Idle,
    #[command(name = freeze::STAND_BY, hide = true)]
    StandByToThaw { milliseconds: u64 },
}

fn warn(warning: impl AsRef<str>) {
    eprintln!("berth: warning: {}", warning.as_ref());
}

pub fn run() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::run(&args, None),
        Command::Node(args) => serve::run(&args.serve, Some(&args.network)),
        Command::Controller(args) => controller::run(*args),
        Command::Certs(args) => certs::run(args),
        Command::Volume(args) => args.run(volume::run),
        Command::Snapshot(args) => args.run(snapshot::run),
        Command::Store(args) => args.run(store::run),
        Command::StandByToThaw { milliseconds } => {
            freeze::stand_by(Duration::from_millis(milliseconds)).map_err(Into::into)
        }
        Command::Sweep(args) => sweep::run(args),
        Command::Idle => {
            server::until_signal(&Calls::new(&mut Default::default()), async |_| std::future::pending().await)
        }
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Top(args) => top::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "berth", &mut script);
            std::io::stdout().write_all(&script).map_err(Into::into)
        }
        Command::Probe(connection) => connection.run(client::Client::probe),
        Command::Disk(args) => disk::run(args),
        Command::Pool(args) => args.run(pool::run),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("berth: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
