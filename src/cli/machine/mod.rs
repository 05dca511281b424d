//! The commands that work on this machine itself, and so need Linux.

mod bench;
mod certs;
mod controller;
mod copy_claim;
mod metrics;
mod serve;
mod server;

use std::{path::Path, time::Duration};

use clap::Subcommand;

use super::{Outcome, disk::SiteArgs, warn};
use crate::{
    linux::{Throttle, freeze},
    node::{Check, Level, examine_machine},
    pool::{Config, survey_disks},
    proto::berth,
    rpc::{self, Calls},
    volume::Location,
};

#[derive(Subcommand)]
pub enum Command {
    /// Serve this machine's volumes on a Unix socket, with no network
    Serve(serve::ServeArgs),
    /// Serve this machine's volumes on a Unix socket, and to the controller over mutual TLS
    Node(serve::NodeArgs),
    /// Serve the CSI Controller service for a cluster, by routing calls to its nodes
    Controller(Box<controller::ControllerArgs>),
    /// Write a cluster's authority and certificates to DIR, or add a node's own
    Certs(certs::CertsArgs),
    /// Measure a pool of this node in about a minute, on a scratch volume
    Bench(bench::BenchArgs),
    /// Wait for a signal, as a guard pod does
    #[command(hide = true)]
    Idle,
    /// Copy or compare two mounted claims, as the pod of an import does
    #[command(hide = true)]
    CopyClaim(copy_claim::CopyArgs),
    #[command(name = freeze::STAND_BY, hide = true)]
    StandByToThaw { milliseconds: u64 },
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Serve(args) => serve::run(&args, None),
        Command::Node(args) => serve::run(&args.serve, Some(&args.network)),
        Command::Controller(args) => controller::run(*args),
        Command::Certs(args) => certs::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Idle => {
            server::until_signal(&Calls::new(&mut Default::default()), async |_| std::future::pending().await)
        }
        Command::CopyClaim(args) => copy_claim::run(&args),
        Command::StandByToThaw { milliseconds } => Ok(freeze::stand_by(Duration::from_millis(milliseconds))?),
    }
}

/// The doctor's checks with no server, which did not answer at `socket` for this reason.
pub fn examine(socket: &Path, why: String) -> Outcome<Vec<berth::examination::Check>> {
    let server = Check::new("server", Err(why), Level::Failure, "Start it, or give its socket with --endpoint.");
    let checks = examine_machine(&*Throttle::start(Vec::new())?, socket).into_iter().chain([server]);
    Ok(checks.map(|check| rpc::check("", check)).collect())
}

/// What a configuration's rules make of this machine's disks.
pub fn try_rules(site: &SiteArgs) -> Outcome<Vec<berth::Disk>> {
    let (node, Config { pools, warnings, .. }) = site.read()?;
    warnings.iter().chain(pools.iter().flat_map(|pool| &pool.warnings)).for_each(warn);
    let node = Location::of(node.as_str());
    Ok(survey_disks(&pools)?.into_iter().map(|verdict| rpc::disk(&node, verdict)).collect())
}
