//! `berth disk`.

use clap::Subcommand;

use super::{
    Outcome,
    client::{ClientArgs, answer},
    output::Report,
    serve::SiteArgs,
};
use crate::{
    pool::{Config, survey_disks},
    proto::berth,
    rpc,
    volume::Location,
};

#[derive(Subcommand)]
pub enum DiskCommand {
    /// Show each disk, and why it would or would not be claimed. Nothing is changed
    ///
    /// With --config, that file's rules are tried on this machine and no server is needed.
    List(SiteArgs),
}

pub fn run(args: ClientArgs<DiskCommand>) -> Outcome {
    let DiskCommand::List(site) = &args.command;
    if site.config.is_none() {
        return args.run(async |client, _| {
            Ok(Report::disks(&answer(client.admin().list_disks(berth::ListDisksRequest {}).await)?.disks))
        });
    }
    let (node, Config { pools, warnings, .. }) = site.read()?;
    warnings.iter().chain(pools.iter().flat_map(|pool| &pool.warnings)).for_each(super::warn);
    let node = Location::of(node.as_str());
    let disks: Vec<_> = survey_disks(&pools)?.into_iter().map(|verdict| rpc::disk(&node, verdict)).collect();
    Report::disks(&disks).print(args.report.output)
}
