//! `berth store`, and the objects that restore claims from their backups.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::{Value, json};
use tonic::Code;

use super::{
    Outcome,
    client::{Client, answer},
    output::Report,
    trash::claim,
};
use crate::{
    proto::berth,
    volume::{Bytes, Digest, Quoted},
};

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Read every backup, and name those that missing or damaged data spoils
    Check { store: String },
    /// Print the Kubernetes objects that restore claims from their newest backups
    Recover(RecoverArgs),
}

#[derive(Args)]
pub struct RecoverArgs {
    store: String,
    /// Restore this claim
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = claim, required_unless_present = "namespace")]
    claim: Option<String>,
    /// Restore all claims of this namespace
    #[arg(short, long, value_name = "NAME", conflicts_with = "claim")]
    namespace: Option<String>,
    /// Leave out the backups after this time, such as 2026-03-01T04:00:00Z
    #[arg(long, value_name = "TIME", value_parser = |text: &str| humantime::parse_rfc3339_weak(text.trim()))]
    until: Option<SystemTime>,
    /// The storageClassName of the new claims
    #[arg(long, default_value = "berth", value_name = "NAME")]
    storage_class: String,
    /// The same for the claims that were encrypted [default: the value of --storage-class]
    #[arg(long, value_name = "NAME")]
    encrypted_storage_class: Option<String>,
    /// Their volumeAttributesClassName
    #[arg(long, value_name = "NAME")]
    attributes_class: Option<String>,
}

pub async fn run(client: &Client, command: StoreCommand) -> Outcome<Report> {
    match command {
        StoreCommand::Check { store } => check(client, store).await,
        StoreCommand::Recover(args) => recover(client, &args).await,
    }
}

/// All of them, or those called `name`. By claim or volume, and then oldest first.
pub async fn backups(client: &Client, store: &str, name: &str) -> Outcome<Vec<berth::Volume>> {
    let mut request = berth::ListBackupsRequest { store: store.into(), name: name.into(), ..Default::default() };
    let mut all = Vec::new();
    loop {
        let page = answer(client.admin().list_backups(request.clone()).await)?;
        all.extend(page.volumes);
        request.starting_token = page.next_token;
        if request.starting_token.is_empty() {
            break;
        }
    }
    all.sort_by_cached_key(|it| (it.claim.clone(), super::output::volume_name(it).to_owned(), it.created_unix_nanos));
    Ok(all)
}

/// In all stores.
pub async fn named(client: &Client, name: &str) -> Outcome<Vec<berth::Volume>> {
    let stores = match answer(client.admin().list_stores(berth::ListStoresRequest {}).await) {
        Err(too_old) if too_old.0.code() == Code::Unimplemented => Vec::new(),
        other => other?.names,
    };
    let mut all = Vec::new();
    for store in stores {
        all.extend(backups(client, &store, name).await?);
    }
    Ok(all)
}

async fn check(client: &Client, store: String) -> Outcome<Report> {
    let (mut request, mut all) = (berth::CheckStoreRequest { store, ..Default::default() }, Vec::new());
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    loop {
        spinner.set_message(format!("{} backups are checked", all.len()));
        let page = answer(client.admin().check_store(request.clone()).await)?;
        all.extend(page.verdicts);
        request.starting_token = page.next_token;
        if request.starting_token.is_empty() {
            return Ok(Report::store_check(&all));
        }
    }
}

async fn recover(client: &Client, args: &RecoverArgs) -> Outcome<Report> {
    let until = args.until.map(|time| time.duration_since(UNIX_EPOCH)).transpose()?;
    let is_wanted = |backup: &berth::Volume| {
        let namespace = backup.claim.split_once('/').map(|(namespace, _)| namespace);
        (args.claim.as_ref() == Some(&backup.claim)
            || namespace.is_some_and(|it| args.namespace.as_deref() == Some(it)))
            && until.is_none_or(|until| backup.created_unix_nanos / 1_000_000_000 <= until.as_secs())
    };
    let mut by_claim = BTreeMap::<_, Vec<_>>::new();
    for backup in backups(client, &args.store, "").await?.into_iter().filter(is_wanted) {
        by_claim.entry(backup.claim.clone()).or_default().push(backup);
    }
    let (driver, mut chosen) = (client.driver_name().await?, Vec::new());
    for (claim, mut all) in by_claim {
        all.retain(|backup| backup.problem.is_empty());
        all.sort_by_key(|backup| backup.created_unix_nanos);
        let Some(newest) = all.pop() else {
            super::warn(format!("no backup of {} is whole and sound", Quoted(&claim)));
            continue;
        };
        let origin =
            |it: &berth::Volume| (it.source.clone(), it.stored.as_ref().map(|it| it.volume_created_unix_nanos));
        if let Some(other) = all.iter().rfind(|older| origin(older) != origin(&newest)) {
            let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(other.created_unix_nanos));
            super::warn(format!(
                "several volumes have been {}; the newest one's backup is taken, and --until {time} takes the earlier one's",
                Quoted(&claim)
            ));
        }
        chosen.push((objects(&newest, &driver, args), newest));
    }
    if chosen.is_empty() {
        return Err(format!("the store has no such backup; see `berth snapshot list --store {}`", args.store).into());
    }
    Report::recovery(&chosen)
}

/// The content is retained, so that deleting these objects leaves the backup.
fn objects(backup: &berth::Volume, driver: &str, args: &RecoverArgs) -> [Value; 3] {
    let (namespace, claim) = backup.claim.split_once('/').unwrap_or_default();
    let name = format!("berth-backup-{}", Digest::of(&backup.id));
    let mode = if backup.kind == "block" { "Block" } else { "Filesystem" };
    let size = Some(backup.size_bytes.saturating_sub(backup.rounding_bytes)).filter(|size| *size > 0);
    let encrypted_class = args.encrypted_storage_class.as_ref().filter(|_| super::passphrase::is_encrypted(backup));
    let content = json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshotContent",
        "metadata": {"name": name},
        "spec": {
            "driver": driver,
            "deletionPolicy": "Retain",
            "source": {"snapshotHandle": backup.id},
            "sourceVolumeMode": mode,
            "volumeSnapshotRef": {"namespace": namespace, "name": name},
        },
    });
    let snapshot = json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"source": {"volumeSnapshotContentName": name}},
    });
    let mut claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"namespace": namespace, "name": claim},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": encrypted_class.unwrap_or(&args.storage_class),
            "volumeMode": mode,
            "resources": {"requests": {"storage": Bytes(size.unwrap_or(backup.size_bytes)).to_string()}},
            "dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name},
        },
    });
    if let Some(class) = &args.attributes_class {
        claim["spec"]["volumeAttributesClassName"] = json!(class);
    }
    [content, snapshot, claim]
}
