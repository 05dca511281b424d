//! `berth volume undelete` and `purge`, and the PersistentVolume that binds a volume to a claim.

use clap::Args;
use serde_json::{Value, json};

use super::{
    Outcome,
    client::{Client, answer},
    output::Report,
    passphrase::is_encrypted,
};
use crate::{
    kubernetes::{GENERATION, OWNER},
    proto::berth,
    volume::{Bytes, IdType, TOPOLOGY_KEY, VolumeId},
};

#[derive(Args)]
pub struct UndeleteArgs {
    /// An id from `list --deleted`, or the id or name that the volume had
    volume: String,
    /// Restore it as a volume of its own, with this name and a new id
    #[arg(long = "as", value_name = "NAME")]
    new_name: Option<String>,
    /// The claim that the PersistentVolume is for [default: the one that the volume had]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = claim)]
    claim: Option<String>,
    /// The storageClassName of that claim
    #[arg(long, default_value = "berth", value_name = "NAME")]
    storage_class: String,
    /// The volumeAttributesClassName of that claim, if it has one
    #[arg(long, value_name = "NAME")]
    attributes_class: Option<String>,
    /// The access mode of that claim
    #[arg(long, default_value = "ReadWriteOnce", value_parser = ["ReadWriteOnce", "ReadWriteOncePod"])]
    access_mode: String,
    /// The Secret with the passphrase of an encrypted volume
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = claim)]
    secret: Option<String>,
}

pub fn claim(text: &str) -> Outcome<String> {
    let is_whole = |(namespace, name): &(&str, &str)| !namespace.is_empty() && !name.is_empty();
    Ok(text.split_once('/').filter(is_whole).map(|_| text.into()).ok_or("write it as NAMESPACE/NAME")?)
}

async fn find(client: &Client, which: &str) -> Outcome<berth::Volume> {
    let mut found = client.list(IdType::Trash, Default::default()).await?;
    found.retain(|kept| {
        kept.id == which || kept.name == which || kept.deleted.as_ref().is_some_and(|it| it.was == which)
    });
    let ids: Vec<_> = found.iter().map(|kept| kept.id.clone()).collect();
    match found.pop() {
        Some(only) if found.is_empty() => Ok(only),
        Some(_) => Err(format!("the trash has several of {which:?}; name one of {}", ids.join(", ")).into()),
        None => Err(format!("the trash has no {which:?}; see `berth volume list --deleted`").into()),
    }
}

pub async fn purge(client: &Client, which: &str) -> Outcome<Report> {
    let kept = match VolumeId::parse_as(IdType::Standby, which) {
        Some(_) => {
            let standby = client.list(IdType::Standby, Default::default()).await?.into_iter().find(|it| it.id == which);
            standby.ok_or("there is no such standby; see `berth volume list --standbys`")?
        }
        None => find(client, which).await?,
    };
    answer(client.admin().purge(berth::GetVolumeRequest { volume: kept.id.clone() }).await)?;
    Ok(Report::deleted(&kept))
}

pub async fn undelete(client: &Client, args: UndeleteArgs) -> Outcome<Report> {
    let (kept, driver) = (find(client, &args.volume).await?, client.driver_name().await?);
    let request = berth::UndeleteRequest { id: kept.id, new_name: args.new_name.clone().unwrap_or_default() };
    let volume = answer(client.admin().undelete(request).await)?;
    let id: VolumeId = volume.id.parse()?;
    if id.id_type() == IdType::Snapshot {
        return Ok(Report::snapshot(&client.detail_of(IdType::Snapshot, &volume.id).await?));
    }
    if is_encrypted(&volume) && args.secret.is_none() {
        super::warn("the volume is encrypted, so its PersistentVolume needs a nodeStageSecretRef, which --secret adds");
    }
    Report::undeleted(&volume, persistent_volume(&volume, &driver, &args))
}

/// Retained, so that a second mistake costs nothing.
fn persistent_volume(volume: &berth::Volume, driver: &str, args: &UndeleteArgs) -> Value {
    let is_block = volume.kind == "block";
    let mut pv = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": volume.id, "annotations": {"pv.kubernetes.io/provisioned-by": driver}},
        "spec": {
            "capacity": {"storage": Bytes(volume.size_bytes).to_string()},
            "accessModes": [args.access_mode],
            "persistentVolumeReclaimPolicy": "Retain",
            "storageClassName": args.storage_class,
            "volumeMode": if is_block { "Block" } else { "Filesystem" },
            "csi": {"driver": driver, "volumeHandle": volume.id},
        },
    });
    if !is_block {
        pv["spec"]["csi"]["fsType"] = json!(volume.kind);
    }
    if let Some((namespace, name)) = args.secret.as_ref().and_then(|secret| secret.split_once('/')) {
        pv["spec"]["csi"]["nodeStageSecretRef"] = json!({"namespace": namespace, "name": name});
    }
    if let Some(class) = &args.attributes_class {
        pv["spec"]["volumeAttributesClassName"] = json!(class);
    }
    if let Some((namespace, name)) = args.claim.as_ref().unwrap_or(&volume.claim).split_once('/') {
        pv["spec"]["claimRef"] =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name});
    }
    match &volume.custody {
        Some(custody) => {
            pv["spec"]["csi"]["volumeAttributes"] = json!(custody.context);
            pv["metadata"]["annotations"][OWNER] = json!(volume.node);
            pv["metadata"]["annotations"][GENERATION] = json!(custody.generation.to_string());
        }
        None => {
            let term = json!({"matchExpressions": [{"key": TOPOLOGY_KEY, "operator": "In", "values": [volume.node]}]});
            pv["spec"]["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [term]}});
        }
    }
    pv
}
