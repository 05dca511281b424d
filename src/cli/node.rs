//! `berth usage` and `berth forget`.

use clap::Args;

use super::{
    Outcome,
    client::{Client, answer},
    output::Report,
};
use crate::{
    proto::berth,
    volume::{IdType, Location, Quoted},
};

#[derive(Args)]
pub struct UsageArgs {
    /// [default: all nodes]
    node: Option<String>,
}

#[derive(Args)]
pub struct ForgetArgs {
    /// On Kubernetes, its Node must have been deleted
    node: String,
}

pub async fn usage(client: &Client, UsageArgs { node }: UsageArgs) -> Outcome<Report> {
    let (node, mut pools) = (node.map(|node| Location::of(node.trim()).to_string()), client.pools().await?);
    pools.retain(|pool| node.as_ref().is_none_or(|node| pool.node == *node));
    if let Some(node) = node.as_ref().filter(|_| pools.is_empty()) {
        return Err(format!("no node {} has a pool; see `berth pool list`", Quoted(node)).into());
    }
    let (node, mut held) = (node.unwrap_or_default(), Vec::new());
    for id_type in [IdType::Volume, IdType::Snapshot, IdType::Trash, IdType::Standby] {
        let request = berth::ListVolumesRequest { node: node.clone(), ..Default::default() };
        held.extend(client.list(id_type, request).await?.into_iter().map(|copy| (id_type, copy)));
    }
    let usage = client.usage(&node).await.inspect_err(|error| super::warn(error.to_string())).unwrap_or_default();
    Ok(Report::usage(&held, &usage, &pools))
}

pub async fn forget(client: &Client, ForgetArgs { node }: ForgetArgs) -> Outcome<Report> {
    let given_up = answer(client.admin().forget_node(berth::ForgetNodeRequest { node: node.trim().into() }).await)?;
    super::tell(match given_up.volumes.len() {
        0 => format!("nothing is remembered of {node}"),
        _ => format!(
            "{node} is given up, with what is listed. Delete their claims, PersistentVolumes and VolumeSnapshots"
        ),
    });
    Ok(Report::given_up(&given_up.volumes))
}
