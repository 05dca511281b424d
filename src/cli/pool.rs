//! `berth pool`.

use clap::Subcommand;

use super::{
    Outcome,
    client::{Client, answer},
    output::Report,
};
use crate::proto::berth;

#[derive(Subcommand)]
pub enum PoolCommand {
    /// List the pools and their room
    List,
    /// Start afresh with a pool whose disk is gone for good. Its volumes then count as deleted
    Forget {
        /// The pool's name
        name: String,
        /// Its node. Needed against a controller
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
    },
}

pub async fn run(client: &Client, command: PoolCommand) -> Outcome<Report> {
    let pools = match command {
        PoolCommand::List => client.pools().await?,
        PoolCommand::Forget { name, node } => {
            vec![answer(
                client.admin().forget_pool(berth::ForgetPoolRequest { name, node: node.unwrap_or_default() }).await,
            )?]
        }
    };
    for pool in &pools {
        pool.warnings.iter().for_each(|warning| super::warn(format!("on {}, {warning}", pool.node)));
    }
    Ok(Report::pools(&pools))
}
