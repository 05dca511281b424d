//! `kubectl berth import`: copies a claim into a new one of Berth's, checks that, and gives it the old one's name.

use clap::Args;
use k8s_openapi::{
    api::{
        core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, VolumeResourceRequirements},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use kube::{Api, ResourceExt};

use super::{Kubernetes, ask, handle_of, import_pod::Copier, is_name, unless, volume_name};
use crate::{
    cli::{
        Outcome,
        client::{Client, answer},
        output::Report,
        tell,
        trash::ACCESS_MODES,
        volume::size,
    },
    objects::{PendingClaim, key_of, unbound_claim},
    proto::berth,
    volume::{Bytes, Digest, parse_quantity},
};

#[derive(Args)]
pub struct ImportArgs {
    /// The claim's name, or NAMESPACE/NAME. No pod may use it
    claim: String,
    /// The class that it gets
    #[arg(long, default_value = "berth", value_name = "NAME")]
    storage_class: String,
    /// Its volumeAttributesClassName
    #[arg(long, value_name = "NAME")]
    attributes_class: Option<String>,
    /// Such as 20Gi [default: the size that it has]
    #[arg(long, value_parser = size)]
    size: Option<Bytes>,
    /// For a claim that several nodes could share [default: as it is]
    #[arg(long, value_parser = ACCESS_MODES)]
    access_mode: Option<String>,
    /// The node to copy on, where the volume then lies [default: the scheduler's choice]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The image of the pod that copies [default: the controller's]
    #[arg(long)]
    image: Option<String>,
}

/// The key of the claim that the copy is made in. Its pod has that name too.
fn scratch_key(key: &str) -> String {
    format!("{}/berth-import-{}", key.split('/').next().unwrap_or_default(), Digest::of(key))
}

/// The claim as it is to be.
fn imported(old: &PersistentVolumeClaim, args: &ImportArgs) -> Outcome<PersistentVolumeClaim> {
    let (mut claim, spec) = (unbound_claim(old), old.spec.clone().unwrap_or_default());
    let modes = args.access_mode.clone().map_or(spec.access_modes.unwrap_or_default(), |mode| vec![mode]);
    if let Some(shared) = modes.iter().find(|mode| !ACCESS_MODES.contains(&mode.as_str())) {
        return Err(
            format!("the claim is {shared}, and a volume of Berth's lies on one node; give --access-mode").into()
        );
    }
    let sizes = [old.status.as_ref().and_then(|it| it.capacity.clone()), spec.resources.and_then(|it| it.requests)];
    let had = sizes.iter().flatten().filter_map(|all| parse_quantity(&all.get("storage")?.0).ok()).max().map(Bytes);
    let requests = args.size.or(had).map(|size| [("storage".into(), Quantity(size.to_string()))].into());
    claim.annotations_mut().remove("volume.beta.kubernetes.io/storage-class");
    claim.spec = Some(PersistentVolumeClaimSpec {
        access_modes: Some(modes),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        storage_class_name: Some(args.storage_class.clone()),
        volume_attributes_class_name: args.attributes_class.clone(),
        volume_mode: spec.volume_mode,
        ..Default::default()
    });
    Ok(claim)
}

pub async fn import(client: &Client, args: ImportArgs) -> Outcome<Report> {
    let kubernetes = client.kubernetes()?;
    let key = kubernetes.claim_key(args.claim.trim());
    let old = kubernetes.claim(&key).await?;
    let is_ours = |it: &PendingClaim| it.copied_from.is_some() && it.claim_key().as_ref() == Some(&key);
    let cut_off = |pv: PersistentVolume| PendingClaim::on(&pv).filter(is_ours).map(|pending| (pv, pending));
    if let Some((pv, pending)) = kubernetes.all_volumes().await?.into_iter().find_map(cut_off) {
        if !old
            .as_ref()
            .is_some_and(|old| old.uid() == pending.copied_from && old.metadata.deletion_timestamp.is_none())
        {
            return finish(client, &key, pv, &pending, None).await;
        }
        // The old claim may have been used since.
        kubernetes.set_policy(&pv.name_any(), "Delete").await?;
    }

    let old = old.ok_or_else(|| format!("there is no claim {key}"))?;
    let source =
        volume_name(&old).ok_or_else(|| format!("the claim {key} has no volume, so there is nothing to copy"))?;
    let source = ask(kubernetes.volumes().get(source)).await?;
    let wanted = imported(&old, &args)?;
    if old.spec.as_ref().and_then(|spec| spec.storage_class_name.as_ref()) == Some(&args.storage_class) {
        tell(format!("the claim {key} has the class {} already", args.storage_class));
        return report(client, &key, &source, None).await;
    }
    // On any other node its directory is empty, and so would be a copy that passes the check.
    if args.node.is_none()
        && source.spec.as_ref().is_some_and(|it| it.host_path.is_some() && it.node_affinity.is_none())
    {
        return Err("its volume is a hostPath that names no node; give the one that has the data with --node".into());
    }
    kubernetes.expect_class(&args.storage_class, &client.driver_name().await?).await?;
    kubernetes.expect_allowed(&wanted).await?;
    let image = match args.image {
        Some(image) => image,
        None => kubernetes.controllers().await?.swap_remove(0).image,
    };
    let copier = Copier { kubernetes, old: &old, source: &source, scratch: scratch_key(&key), image, node: args.node };
    copier.expect_unused().await?;
    let copied = async {
        copier.clear().await?;
        let pv = copy_and_check(client, &copier, &wanted).await?;
        copier.expect_unused().await.map(|()| pv)
    };
    let pv = match copied.await {
        Ok(pv) => pv,
        Err(error) => return copier.clear().await.and(Err(format!("the claim is as it was: {error}").into())),
    };
    let pending = PendingClaim { copied_from: old.uid(), ..PendingClaim::new(&pv, Some(wanted)) };
    kubernetes.note_pending(&pv, &pending).await?;
    kubernetes.release_from(&key, &source.name_any()).await?;
    finish(client, &key, pv, &pending, Some(source.name_any())).await
}

async fn copy_and_check(
    client: &Client,
    copier: &Copier<'_>,
    wanted: &PersistentVolumeClaim,
) -> Outcome<PersistentVolume> {
    let kubernetes = copier.kubernetes;
    let (claims, name) = kubernetes.object(&copier.scratch)?;
    let metadata = ObjectMeta { name: Some(name.into()), labels: wanted.metadata.labels.clone(), ..Default::default() };
    ask(claims.create(&Default::default(), &PersistentVolumeClaim { metadata, ..wanted.clone() })).await?;
    tell(format!("copying {}", key_of(&wanted.metadata)));
    copier.run(false).await?;
    let scratch = ask(claims.get(name)).await?;
    let pv = ask(kubernetes.volumes().get(volume_name(&scratch).ok_or("the copy has no volume")?)).await?;
    // Unstaged, it has no cache, so the check reads what has reached the disk.
    let (id, start) = (handle_of(&pv).ok_or("the copy is not Berth's")?, std::time::Instant::now());
    while !client.detail(id).await?.mounts.is_empty() {
        copier.wait_a_moment(start, "kubelet does not unstage the copy").await?;
    }
    tell("checking the copy");
    copier.run(true).await.map(|()| pv)
}

async fn finish(
    client: &Client,
    key: &str,
    pv: PersistentVolume,
    pending: &PendingClaim,
    old: Option<String>,
) -> Outcome<Report> {
    let kubernetes = client.kubernetes()?;
    kubernetes.release_from(&scratch_key(key), &pv.name_any()).await?;
    let volume = handle_of(&pv).unwrap_or_default().into();
    answer(
        client.admin().note_claim(berth::NoteClaimRequest { volume, claim: key.into(), objects: String::new() }).await,
    )?;
    let mut retained = kubernetes.bind(pv.clone(), pending).await?;
    retained.extend(old);
    report(client, key, &pv, retained).await
}

async fn report(
    client: &Client,
    key: &str,
    pv: &PersistentVolume,
    retained: impl IntoIterator<Item = String>,
) -> Outcome<Report> {
    let volume = client.detail(key).await?.volume.unwrap_or_default();
    Ok(Report::bound(&berth::Volume { claim: key.into(), ..volume }, &pv.name_any(), retained))
}

impl Kubernetes {
    async fn expect_class(&self, name: &str, driver: &str) -> Outcome {
        let classes = Api::<StorageClass>::all(self.api.clone());
        let class = if is_name(name) { unless(&[404], ask(classes.get(name)).await)? } else { None };
        let wrong = || format!("{name:?} is no StorageClass of {driver}; give one with --storage-class").into();
        class.filter(|class| class.provisioner == driver).map(drop).ok_or_else(wrong)
    }
}
