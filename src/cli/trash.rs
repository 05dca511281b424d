//! `berth volume undelete` and `purge`, and the PersistentVolume that binds a volume to a claim.

use clap::Args;
use serde_json::{Value, json};

use super::{
    Outcome,
    client::{Client, answer},
    kubernetes,
    output::{Report, moment},
    passphrase::is_encrypted,
};
use crate::{
    objects::{GENERATION, OWNER, Objects, pinned_to},
    proto::berth,
    volume::{Bytes, IdType, VolumeId},
};

#[derive(Args)]
pub struct UndeleteArgs {
    /// The claim that the volume had, as NAMESPACE/NAME, or its id or name, or an id from `list --deleted`
    pub volume: String,
    /// Restore it as a volume of its own, with this name and a new id
    #[arg(long = "as", value_name = "NAME")]
    pub new_name: Option<String>,
    /// The claim that the PersistentVolume is for [default: the one that the volume had]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = claim)]
    pub claim: Option<String>,
    /// The storageClassName of that claim [default: as it was, or else berth]
    #[arg(long, value_name = "NAME")]
    pub storage_class: Option<String>,
    /// The volumeAttributesClassName of that claim [default: as it was]
    #[arg(long, value_name = "NAME")]
    pub attributes_class: Option<String>,
    /// The access mode of that claim [default: as it was, or else ReadWriteOnce]
    #[arg(long, value_parser = ACCESS_MODES)]
    pub access_mode: Option<String>,
    /// The Secret with the passphrase of an encrypted volume [default: as it was]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = claim)]
    secret: Option<String>,
    /// For `kubectl berth`: print the PersistentVolume, and make no object
    #[arg(long)]
    print: bool,
    /// For `kubectl berth`: take the place of a claim that has other data
    #[arg(long, conflicts_with = "print")]
    pub replace: bool,
}

pub const ACCESS_MODES: [&str; 2] = ["ReadWriteOnce", "ReadWriteOncePod"];

pub fn claim(text: &str) -> Outcome<String> {
    let is_whole = |(namespace, name): &(&str, &str)| !namespace.is_empty() && !name.is_empty();
    Ok(text.split_once('/').filter(is_whole).map(|_| text.into()).ok_or("write it as NAMESPACE/NAME")?)
}

async fn matching(client: &Client, which: &str) -> Outcome<Vec<berth::Volume>> {
    let mut found = client.list(IdType::Trash, Default::default()).await?;
    let claim = client.kubernetes.as_ref().map_or(which.into(), |kubernetes| kubernetes.claim_key(which));
    found.retain(|kept| {
        let berth::Deleted { was, is_old_copy, .. } = kept.deleted.clone().unwrap_or_default();
        let had_claim = kept.claim == claim && !is_old_copy && VolumeId::parse_as(IdType::Volume, &was).is_some();
        had_claim || kept.id == which || kept.name == which || was == which
    });
    Ok(found)
}

fn only(mut found: Vec<berth::Volume>, which: &str) -> Outcome<berth::Volume> {
    let describe = |kept: &berth::Volume| {
        format!("{} (deleted {})", kept.id, moment(kept.deleted.as_ref().map_or(0, |it| it.since_unix_seconds)))
    };
    let ids: Vec<_> = found.iter().map(describe).collect();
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
        None => only(matching(client, which).await?, which)?,
    };
    answer(client.admin().purge(berth::GetVolumeRequest { volume: kept.id.clone() }).await)?;
    Ok(Report::deleted(&kept))
}

pub async fn undelete(client: &Client, args: UndeleteArgs) -> Outcome<Report> {
    let (kubernetes, driver) = (client.kubernetes.as_ref().filter(|_| !args.print), client.driver_name().await?);
    let in_trash = matching(client, &args.volume).await?;
    let unfinished = match kubernetes {
        Some(kubernetes) => kubernetes.unfinished_undelete(client, &args, &in_trash).await?,
        None => None,
    };
    let (id, makes_claim) = match unfinished {
        Some(id) => (id, true),
        None => {
            let kept = only(in_trash, &args.volume)?;
            let deleted = kept.deleted.clone().unwrap_or_default();
            // A second volume must not take the claim of the one that lives on.
            let is_itself = args.new_name.is_none() && !deleted.is_old_copy;
            let makes_claim = args.claim.is_some() || (is_itself && !kept.claim.is_empty());
            if let Some(kubernetes) = kubernetes.filter(|_| makes_claim) {
                kubernetes.prepare_undelete(&kept.claim, is_itself.then_some(&deleted.was), &args).await?;
            }
            let request = berth::UndeleteRequest { id: kept.id, new_name: args.new_name.clone().unwrap_or_default() };
            (answer(client.admin().undelete(request).await)?.id.parse::<VolumeId>()?, makes_claim)
        }
    };
    let detail = client.detail_of(id.id_type(), &id.to_string()).await?;
    if id.id_type() == IdType::Snapshot {
        return Ok(Report::snapshot(&detail));
    }
    let (volume, objects) = (detail.volume.unwrap_or_default(), serde_json::from_str(&detail.objects).ok());
    let pv = persistent_volume(&volume, &driver, &args, objects.as_ref());
    if is_encrypted(&volume) && pv["spec"]["csi"]["nodeStageSecretRef"].is_null() {
        super::warn("the volume is encrypted, so its PersistentVolume needs a nodeStageSecretRef, which --secret adds");
    }
    match kubernetes.filter(|_| makes_claim) {
        Some(_) => kubernetes::restore_claim(client, &volume, serde_json::from_value(pv)?, objects, &args).await,
        None => Report::undeleted(&volume, pv),
    }
}

/// Retained, so that a second mistake costs nothing.
fn persistent_volume(volume: &berth::Volume, driver: &str, args: &UndeleteArgs, earlier: Option<&Objects>) -> Value {
    let is_block = volume.kind == "block";
    let usual = || {
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "spec": {"accessModes": [ACCESS_MODES[0]], "storageClassName": "berth"},
        })
    };
    let mut pv = earlier.map_or_else(usual, |objects| json!(objects.volume));
    pv["metadata"]["name"] = json!(volume.id);
    pv["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] = json!(driver);
    let spec = &mut pv["spec"];
    spec["capacity"] = json!({"storage": Bytes(volume.size_bytes).to_string()});
    spec["persistentVolumeReclaimPolicy"] = json!("Retain");
    spec["volumeMode"] = json!(if is_block { "Block" } else { "Filesystem" });
    (spec["csi"]["driver"], spec["csi"]["volumeHandle"]) = (json!(driver), json!(volume.id));
    if !is_block {
        spec["csi"]["fsType"] = json!(volume.kind);
    }
    if let Some((namespace, name)) = args.secret.as_ref().and_then(|secret| secret.split_once('/')) {
        spec["csi"]["nodeStageSecretRef"] = json!({"namespace": namespace, "name": name});
    }
    args.storage_class.iter().for_each(|class| spec["storageClassName"] = json!(class));
    args.attributes_class.iter().for_each(|class| spec["volumeAttributesClassName"] = json!(class));
    args.access_mode.iter().for_each(|mode| spec["accessModes"] = json!([mode]));
    if let Some((namespace, name)) = args.claim.as_ref().unwrap_or(&volume.claim).split_once('/') {
        spec["claimRef"] =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name});
    }
    match &volume.custody {
        Some(custody) => {
            spec["csi"]["volumeAttributes"] = json!(custody.context);
            pv["metadata"]["annotations"][OWNER] = json!(volume.node);
            pv["metadata"]["annotations"][GENERATION] = json!(custody.generation.to_string());
        }
        None => {
            spec["nodeAffinity"] = json!(pinned_to(&volume.node));
            // An old copy of a volume that moved does not.
            spec["csi"].as_object_mut().into_iter().for_each(|csi| _ = csi.remove("volumeAttributes"));
        }
    }
    pv
}
