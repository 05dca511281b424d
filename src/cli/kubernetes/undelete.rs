//! Makes the PersistentVolume and the claim of an undeleted volume again.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use serde_json::json;

use super::{Kubernetes, ask, handle_of, is_bound, volume_name};
use crate::{
    cli::{
        Outcome,
        client::{Client, answer},
        output::Report,
        trash::{ACCESS_MODES, UndeleteArgs},
        warn,
    },
    objects::{Objects, PendingClaim, claim_for, key_of},
    proto::berth,
    volume::{IdType, VolumeId},
};

const PROVISIONER_WAIT: Duration = Duration::from_secs(30);

impl Kubernetes {
    /// The volume that an earlier run has taken out of the trash, and has not finished binding.
    /// `in_trash` is what the same words name there.
    pub async fn unfinished_undelete(
        &self,
        client: &Client,
        args: &UndeleteArgs,
        in_trash: &[berth::Volume],
    ) -> Outcome<Option<VolumeId>> {
        if in_trash.iter().any(|kept| kept.id == args.volume) {
            return Ok(None);
        }
        let (key, named) = (self.claim_key(&args.volume), args.volume.parse::<VolumeId>().ok());
        let mut volumes = client.list(IdType::Volume, Default::default()).await?;
        // An id in the trash shares only its name's digest with the volume's.
        let is_named = |it: &berth::Volume| {
            let has_digest =
                it.id.parse::<VolumeId>().ok().zip(named).is_some_and(|(a, b)| a.name_digest() == b.name_digest());
            args.new_name
                .as_ref()
                .map_or(it.claim == key || it.name == args.volume || has_digest, |name| it.name == *name)
        };
        volumes.retain(|it| is_named(it) && it.cluster.is_empty() && it.replaces.is_empty());
        if volumes.is_empty() {
            return Ok(None);
        }
        let pvs = self.all_volumes().await?;
        let is_unfinished = |it: &&berth::Volume| {
            let mut its = pvs.iter().filter(|pv| handle_of(pv) == Some(&it.id));
            its.all(|pv| PendingClaim::on(pv).is_some_and(|it| it.nodes.is_none() && it.copied_from.is_none()))
        };
        for volume in volumes.iter().filter(is_unfinished) {
            // One that came back as a volume of its own has no right to the claim, unless it is told so.
            let objects = serde_json::from_str::<Objects>(&client.detail(&volume.id).await?.objects).ok();
            let is_itself = objects.map_or(volume.source.is_empty(), |it| handle_of(&it.volume) == Some(&volume.id));
            if args.claim.is_none() && (!is_itself || volume.claim.is_empty()) {
                continue;
            }
            let is_unnoted = pvs.iter().all(|pv| handle_of(pv) != Some(&volume.id));
            let mut deleted = in_trash.iter().filter(|it| it.deleted.as_ref().is_some_and(|it| !it.is_old_copy));
            if let Some(kept) = deleted.next().filter(|_| is_unnoted) {
                let (back, kept) = (&volume.id, &kept.id);
                return Err(format!(
                    "one such volume is back with no claim, and one is in the trash; name one of {back}, {kept}"
                )
                .into());
            }
            self.expect_replaceable(&volume.claim, Some(&volume.id), args).await?;
            return Ok(Some(volume.id.parse()?));
        }
        Ok(None)
    }

    /// Unasked, only such a claim is replaced as a StatefulSet makes in the place of the one that the volume `had`.
    async fn expect_replaceable(&self, had: &str, id: Option<&String>, args: &UndeleteArgs) -> Outcome {
        let key = args.claim.as_deref().unwrap_or(had);
        let Some(present) = self.claim(key).await?.filter(|it| is_bound(it) && !args.replace) else { return Ok(()) };
        let pv = ask(self.volumes().get_opt(volume_name(&present).unwrap_or_default())).await?;
        let was_empty = present.annotations().contains_key("pv.kubernetes.io/bound-by-controller")
            && present.spec.as_ref().is_some_and(|it| it.data_source.is_none() && it.data_source_ref.is_none());
        if (was_empty && key == had) || pv.is_none_or(|pv| id.is_some_and(|id| handle_of(&pv) == Some(id))) {
            return Ok(());
        }
        Err(format!("the claim {key} has other data now; --replace stops its pods, and retains that volume").into())
    }

    /// `id` is the one that the volume will have again.
    pub async fn prepare_undelete(&self, had: &str, id: Option<&String>, args: &UndeleteArgs) -> Outcome {
        self.expect_replaceable(had, id, args).await?;
        let claim = args.claim.as_deref().unwrap_or(had);
        let (namespace, name) = claim.split_once('/').unwrap_or_default();
        let spec = json!({"accessModes": [ACCESS_MODES[0]], "volumeName": "none", "resources": {"requests": {"storage": "1Gi"}}});
        let like_it =
            serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}))?;
        self.expect_allowed(&like_it).await?;
        // While it is there, the provisioner may delete the volume once more.
        let (start, is_its) = (Instant::now(), |pv: &PersistentVolume| id.is_some_and(|id| handle_of(pv) == Some(id)));
        while let Some(pv) = self.all_volumes().await?.into_iter().find(is_its) {
            if start.elapsed() > PROVISIONER_WAIT {
                let name = pv.name_any();
                return Err(
                    format!("the PersistentVolume {name} still names the volume; delete it, or give --print").into()
                );
            }
            tokio::time::sleep(PROVISIONER_WAIT / 30).await;
        }
        Ok(())
    }
}

/// The claim as it was, where that is known, with what the flags change.
fn claim_as_it_was(
    pv: &PersistentVolume,
    earlier: Option<PersistentVolumeClaim>,
    args: &UndeleteArgs,
) -> Option<PersistentVolumeClaim> {
    let told = claim_for(pv)?;
    let Some(mut claim) = earlier else { return Some(told) };
    (claim.metadata.name, claim.metadata.namespace) = (told.metadata.name, told.metadata.namespace);
    // An owner that has gone would take the claim along at once.
    claim.metadata.owner_references = None;
    let spec = claim.spec.get_or_insert_default();
    spec.storage_class_name = args.storage_class.clone().or(spec.storage_class_name.take());
    spec.volume_attributes_class_name = args.attributes_class.clone().or(spec.volume_attributes_class_name.take());
    spec.access_modes = args.access_mode.clone().map(|mode| vec![mode]).or(spec.access_modes.take());
    Some(claim)
}

/// `pv` is what `berth volume undelete` would print.
pub async fn restore_claim(
    client: &Client,
    volume: &berth::Volume,
    mut pv: PersistentVolume,
    earlier: Option<Objects>,
    args: &UndeleteArgs,
) -> Outcome<Report> {
    let claim = claim_as_it_was(&pv, earlier.as_ref().and_then(|it| it.claim.clone()), args);
    let key = claim.as_ref().map(|claim| key_of(&claim.metadata)).ok_or("it had no claim; give --claim")?;
    let pending = PendingClaim::new(earlier.as_ref().map_or(&pv, |it| &it.volume), claim);
    match earlier.map(|it| it.volume) {
        Some(old) if handle_of(&old) == Some(&volume.id) => pv.metadata.name = old.metadata.name,
        Some(_) => {}
        None => warn("its objects were not kept, so the claim gets the flags' values, and the policy Retain"),
    }
    let name = pv.name_any();
    let retained = client.kubernetes()?.bind(pv, &pending).await?;
    let request = berth::NoteClaimRequest { volume: volume.id.clone(), claim: key.clone(), objects: String::new() };
    if let Err(refusal) = answer(client.admin().note_claim(request).await) {
        warn(format!("its record still names its earlier claim: {refusal}"));
    }
    Ok(Report::bound(&berth::Volume { claim: key, ..volume.clone() }, &name, retained))
}
