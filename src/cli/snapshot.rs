//! `berth snapshot`.

use clap::{Args, Subcommand};

use super::{
    Outcome,
    client::{Client, answer},
    output::Report,
};
use crate::{
    proto::{berth, csi},
    volume::IdType,
};

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Take a snapshot. Repeating the command gives the same one
    Create {
        name: String,
        /// The name or id of the volume
        #[arg(long)]
        volume: String,
    },
    /// List the snapshots
    List {
        /// Only those of this volume
        #[arg(long)]
        volume: Option<String>,
    },
    /// Show a snapshot
    Get(Which),
    /// Delete a snapshot. Volumes that were restored from it keep their data
    Delete(Which),
}

#[derive(Args)]
pub struct Which {
    /// The snapshot's name or id
    snapshot: String,
}

pub async fn run(client: &Client, command: SnapshotCommand) -> Outcome<Report> {
    let snapshot = match command {
        SnapshotCommand::Create { name, volume } => {
            let source_volume_id = client.id(IdType::Volume, &volume).await?.into();
            let request = csi::CreateSnapshotRequest { name, source_volume_id, ..Default::default() };
            answer(client.controller().create_snapshot(request).await)?.snapshot.unwrap_or_default().snapshot_id
        }
        SnapshotCommand::List { volume } => {
            let source = match volume {
                Some(volume) => client.id(IdType::Volume, &volume).await?.into(),
                None => String::new(),
            };
            return Ok(Report::snapshots(
                &client.list(IdType::Snapshot, berth::ListVolumesRequest { source, ..Default::default() }).await?,
            ));
        }
        SnapshotCommand::Get(which) => which.snapshot,
        SnapshotCommand::Delete(which) => {
            let snapshot = client.detail_of(IdType::Snapshot, &which.snapshot).await?.volume.unwrap_or_default();
            answer(
                client
                    .controller()
                    .delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: snapshot.id.clone() })
                    .await,
            )?;
            return Ok(Report::deleted(&snapshot));
        }
    };
    Ok(Report::snapshot(&client.detail_of(IdType::Snapshot, &snapshot).await?))
}
