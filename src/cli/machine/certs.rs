//! `berth certs`.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::Outcome;
use crate::{
    cluster::{write_certificates, write_node_certificate},
    volume::{Location, NodeId, parse_duration},
};

#[derive(Args)]
pub struct CertsArgs {
    /// Made if it is missing. Nothing in it is overwritten, but for the certificate of --node
    dir: PathBuf,
    /// Add or renew DIR/nodes/NAME, for the agent with this --node-id
    #[arg(long, value_name = "NAME")]
    node: Option<NodeId>,
    /// How long that is valid
    #[arg(long, default_value = "365d", value_name = "DURATION", value_parser = lifetime, requires = "node")]
    valid_for: Duration,
}

pub fn lifetime(text: &str) -> Outcome<Duration> {
    // A certificate's times are in whole seconds.
    Ok(Some(parse_duration(text)?).filter(|it| it.as_secs() >= 5).ok_or("it must be at least 5s")?)
}

pub fn run(CertsArgs { dir, node, valid_for }: CertsArgs) -> Outcome {
    let Some(node) = node else { return Ok(write_certificates(&dir)?) };
    println!("{}", write_node_certificate(&dir, &Location::of(node.as_str()), valid_for)?.display());
    Ok(())
}
