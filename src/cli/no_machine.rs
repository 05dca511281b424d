//! Stands in for `machine` where only the client is built.

use std::path::Path;

use super::{Outcome, disk::SiteArgs};
use crate::proto::berth;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command) -> Outcome {
    match command {}
}

pub fn examine(_socket: &Path, why: String) -> Outcome<Vec<berth::examination::Check>> {
    Err(why.into())
}

pub fn try_rules(_site: &SiteArgs) -> Outcome<Vec<berth::Disk>> {
    Err("disk rules can be tried only on Linux; run this on the node".into())
}
