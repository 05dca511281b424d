//! `berth snapshot`.

use clap::{Args, Subcommand};

use tonic::{Code, Status};

use super::{
    Outcome,
    client::{Client, Refused, answer},
    output::{Report, volume_name},
    progress::await_copy,
    store,
    volume::{key_and_value, to_map},
};
use crate::{
    proto::{berth, csi},
    volume::{BackupId, IdType, Map, Quoted, VolumeId, VolumeName},
};

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Take a snapshot, and wait until it is whole. Repeating the command gives the same one
    Create {
        name: String,
        /// The name or id of the volume. Repeat it for a group snapshot of one moment
        #[arg(long = "volume", value_name = "VOLUME", required = true)]
        volumes: Vec<String>,
        /// provisioning=thin books the snapshot's data, and not its volume's size
        #[arg(short, long = "parameter", value_name = "KEY=VALUE", value_parser = key_and_value)]
        parameters: Vec<(String, String)>,
        /// Make it a backup in this store. Short for -p store=NAME
        #[arg(long, value_name = "NAME")]
        store: Option<String>,
    },
    /// List the snapshots
    List {
        /// Only those of this volume
        #[arg(long)]
        volume: Option<String>,
        /// The backups in this store instead
        #[arg(long, value_name = "NAME")]
        store: Option<String>,
    },
    /// Show a snapshot, a backup or a group
    Get(Which),
    /// Delete a snapshot, a backup or a group. Volumes that were restored from it keep their data
    Delete(Which),
    /// List the byte ranges in which two snapshots of one volume may differ
    Diff { base: String, target: String },
}

#[derive(Args)]
pub struct Which {
    /// The name or id of a snapshot, or else of a group or a backup
    snapshot: String,
}

enum Found {
    Snapshot(Box<berth::VolumeDetail>),
    Group(Vec<berth::Volume>),
}

pub async fn run(client: &Client, command: SnapshotCommand) -> Outcome<Report> {
    match command {
        SnapshotCommand::Create { name, volumes, parameters, store } => {
            let parameters = to_map(parameters.into_iter().chain(store.map(|store| ("store".into(), store))));
            match &volumes[..] {
                [volume] => Ok(Report::snapshot(&create(client, name, volume, parameters).await?)),
                _ => create_group(client, name, &volumes, parameters).await,
            }
        }
        SnapshotCommand::List { volume, store: Some(store) } => {
            let mut all = store::backups(client, &store, "").await?;
            // The volume may be gone, so its name is not looked up.
            let claim = volume.as_ref().zip(client.kubernetes.as_ref()).map(|(which, it)| it.claim_key(which));
            let is_its = |it: &berth::Volume, which: &str| it.source == which || volume_name(it) == which;
            all.retain(|it| {
                volume.as_deref().is_none_or(|which| is_its(it, which) || claim.as_ref() == Some(&it.claim))
            });
            Ok(Report::backups(&all))
        }
        SnapshotCommand::List { volume, store: None } => {
            let source = match volume {
                Some(volume) => client.id(IdType::Volume, &volume).await?.into(),
                None => String::new(),
            };
            Ok(Report::snapshots(
                &client.list(IdType::Snapshot, berth::ListVolumesRequest { source, ..Default::default() }).await?,
            ))
        }
        SnapshotCommand::Get(which) => Ok(match find(client, &which.snapshot).await? {
            Found::Snapshot(detail) => Report::snapshot(&detail),
            Found::Group(members) => Report::group(&members),
        }),
        SnapshotCommand::Delete(Which { snapshot }) => match find(client, &snapshot).await {
            // That of a lost node can be deleted too.
            Err(error) if error.downcast_ref::<Refused>().is_some_and(|it| it.0.code() == Code::Unavailable) => {
                let volume = Some(client.last_known(IdType::Snapshot, &snapshot).await.or(Err(error))?);
                delete(client, Found::Snapshot(berth::VolumeDetail { volume, ..Default::default() }.into())).await
            }
            found => delete(client, found?).await,
        },
        SnapshotCommand::Diff { base, target } => diff(client, &base, &target).await,
    }
}

pub async fn create(client: &Client, name: String, volume: &str, parameters: Map) -> Outcome<berth::VolumeDetail> {
    let source_volume_id = client.id(IdType::Volume, volume).await?.into();
    let request = csi::CreateSnapshotRequest { name, source_volume_id, parameters };
    let take = async || answer(client.controller().create_snapshot(request.clone()).await);
    // A backup may have no snapshot to show its progress.
    let (id_type, shown) = match request.parameters.contains_key("store") {
        true => (IdType::Volume, &request.source_volume_id),
        false => (IdType::Snapshot, &request.name),
    };
    let taken = await_copy(client, id_type, shown, take).await?.snapshot.unwrap_or_default();
    await_whole(client, &taken.snapshot_id).await
}

async fn create_group(client: &Client, name: String, volumes: &[String], parameters: Map) -> Outcome<Report> {
    let mut request = csi::CreateVolumeGroupSnapshotRequest { name, parameters, ..Default::default() };
    for volume in volumes {
        request.source_volume_ids.push(client.id(IdType::Volume, volume).await?.into());
    }
    let first = request.name.parse::<VolumeName>()?.of_member(&volumes[0].parse()?);
    let take = async || answer(client.groups().create_volume_group_snapshot(request.clone()).await);
    let mut members = Vec::new();
    for member in
        await_copy(client, IdType::Snapshot, first.as_str(), take).await?.group_snapshot.unwrap_or_default().snapshots
    {
        members.extend(await_whole(client, &member.snapshot_id).await?.volume);
    }
    members.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Report::group(&members))
}

/// By its id, so that one which is deleted meanwhile is not taken again.
async fn await_whole(client: &Client, id: &str) -> Outcome<berth::VolumeDetail> {
    let look = async || {
        let detail = client.detail_of(IdType::Snapshot, id).await?;
        match detail.volume.as_ref().filter(|it| !it.problem.is_empty()) {
            Some(snapshot) if snapshot.copying.is_some() => Err(Refused(Status::aborted(""))),
            Some(snapshot) => Err(Refused(Status::failed_precondition(&snapshot.problem))),
            None => Ok(detail),
        }
    };
    await_copy(client, IdType::Snapshot, id, look).await
}

/// The snapshot that a backup is made from has the backup's name, and is found only by its id.
async fn find(client: &Client, which: &str) -> Outcome<Found> {
    let backup_of = |it: &berth::Volume| it.backups.clone().map(|it| it.serves).filter(|id| !id.is_empty());
    let is_id =
        which.parse::<VolumeId>().is_ok_and(|id| id.id_type() == IdType::Snapshot) || which.parse::<BackupId>().is_ok();
    let absent = match client.detail_of(IdType::Snapshot, which).await {
        // A backup outlives its node.
        Err(absent) if matches!(absent.0.code(), Code::NotFound | Code::Unavailable) && !is_id => absent,
        other => {
            let found = other?;
            return Ok(Found::Snapshot(match found.volume.as_ref().filter(|_| !is_id).and_then(backup_of) {
                Some(backup) => client.detail_of(IdType::Snapshot, &backup).await?.into(),
                None => found.into(),
            }));
        }
    };
    let mut found = client.list(IdType::Snapshot, Default::default()).await?;
    if found.iter().any(|it| it.name == which && backup_of(it).is_none()) {
        return Err(absent.into());
    }
    found.retain(|member| (member.group == which || member.group_name == which) && backup_of(member).is_none());
    if found.is_empty() {
        found = store::named(client, which).await?;
    }
    match &found[..] {
        [] => Err(absent.into()),
        [only] if only.group.is_empty() => {
            Ok(Found::Snapshot(berth::VolumeDetail { volume: found.pop(), ..Default::default() }.into()))
        }
        [first, ..] if found.iter().all(|it| !it.group.is_empty() && it.group == first.group) => {
            Ok(Found::Group(found))
        }
        _ => {
            let ids: Vec<_> = found.iter().map(|it| if it.group.is_empty() { &*it.id } else { &it.group }).collect();
            Err(format!("several backups are called {}; name one of {}", Quoted(which), ids.join(", ")).into())
        }
    }
}

pub async fn find_one(client: &Client, which: &str) -> Outcome<berth::Volume> {
    match find(client, which).await? {
        Found::Snapshot(detail) => Ok(detail.volume.unwrap_or_default()),
        Found::Group(members) => {
            let ids: Vec<_> = members.iter().map(|member| format!("{} ({})", member.id, member.name)).collect();
            Err(format!("{} is a group; name one of {}", Quoted(which), ids.join(", ")).into())
        }
    }
}

async fn delete(client: &Client, found: Found) -> Outcome<Report> {
    match found {
        Found::Snapshot(detail) => {
            let snapshot = detail.volume.unwrap_or_default();
            answer(
                client
                    .controller()
                    .delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: snapshot.id.clone() })
                    .await,
            )?;
            Ok(Report::deleted(&snapshot))
        }
        Found::Group(members) => {
            let (group_snapshot_id, snapshot_ids) =
                (members[0].group.clone(), members.iter().map(|it| it.id.clone()).collect());
            let request = csi::DeleteVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids };
            answer(client.groups().delete_volume_group_snapshot(request).await)?;
            Ok(Report::deleted_group(&members))
        }
    }
}

async fn diff(client: &Client, base: &str, target: &str) -> Outcome<Report> {
    let request = csi::GetMetadataDeltaRequest {
        base_snapshot_id: client.id(IdType::Snapshot, base).await?.into(),
        target_snapshot_id: client.id(IdType::Snapshot, target).await?.into(),
        ..Default::default()
    };
    let (mut stream, mut ranges) = (answer(client.metadata().get_metadata_delta(request).await)?, Vec::new());
    while let Some(message) = stream.message().await.map_err(Refused)? {
        ranges.extend(message.block_metadata);
    }
    Ok(Report::ranges(&ranges))
}
