//! `berth disk`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    Outcome,
    client::{Client, ClientArgs, answer},
    machine,
    output::Report,
};
use crate::{proto::berth, volume::NodeId};

const PATIENCE: Duration = Duration::from_secs(120);
const REFRESH: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum DiskCommand {
    /// Show each disk, and why it would or would not be claimed. Nothing is changed
    ///
    /// With --config, that file's rules are tried on this machine and no server is needed.
    List(SiteArgs),
    /// Empty a disk of an lvm pool while its volumes run, and take it out of the pool
    ///
    /// The agent goes on if this command is stopped. Run it again to wait for the end.
    Remove {
        /// Its path or its serial, as in `berth disk list`
        disk: String,
        /// Its node. Needed against a controller
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        /// Keep the disk after all. What has been moved stays where it is
        #[arg(long)]
        cancel: bool,
    },
}

#[derive(Args)]
pub struct SiteArgs {
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node_id: Option<NodeId>,
    /// A YAML file of pools, with the rules for the disks that they may claim, and of stores
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

pub fn run(args: ClientArgs<DiskCommand>) -> Outcome {
    if let DiskCommand::List(site @ SiteArgs { config: Some(_), .. }) = &args.command {
        return Report::disks(&machine::try_rules(site)?).print(args.report.output);
    }
    args.run(async |client, command| match command {
        DiskCommand::List(_) => {
            Ok(Report::disks(&answer(client.admin().list_disks(berth::ListDisksRequest {}).await)?.disks))
        }
        DiskCommand::Remove { disk, node, cancel } => {
            remove(client, berth::RemoveDiskRequest { disk, node: node.unwrap_or_default(), cancel, only_watch: false })
                .await
        }
    })
}

async fn remove(client: &Client, mut request: berth::RemoveDiskRequest) -> Outcome<Report> {
    let style = ProgressStyle::with_template("{bar:30} {bytes} of {total_bytes}, {eta} left")?;
    let (bar, mut told) =
        (ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear), String::new());
    let mut heard = Instant::now();
    loop {
        let removal = match answer(client.admin().remove_disk(request.clone()).await) {
            // The agent goes on by itself, also after a restart.
            Err(refusal) if request.only_watch && refusal.is_unanswered() && heard.elapsed() < PATIENCE => {
                tokio::time::sleep(REFRESH).await;
                continue;
            }
            other => other?,
        };
        heard = Instant::now();
        if removal.pool.is_empty() || request.cancel {
            return Ok(Report::disk_removal(&removal));
        }
        request.only_watch = true;
        let total = bar.length().unwrap_or(removal.remaining_bytes);
        bar.set_length(total);
        bar.set_position(total.saturating_sub(removal.remaining_bytes));
        if !removal.obstacle.is_empty() && std::mem::replace(&mut told, removal.obstacle.clone()) != removal.obstacle {
            bar.suspend(|| super::warn(format!("it waits: {told}")));
        }
        tokio::time::sleep(REFRESH).await;
    }
}
