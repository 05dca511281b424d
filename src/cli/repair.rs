//! `berth volume check` and `repair`.

use std::time::Duration;

use tonic::Code;

use super::{
    Outcome,
    client::{Client, Refused, answer},
    output::Report,
};
use crate::{
    proto::berth,
    volume::{IdType, Map},
};

/// An orchestrator keeps trying to stage a damaged volume, and holds its lock meanwhile.
async fn when_free(attempt: impl AsyncFn() -> Result<berth::FilesystemReport, Refused>) -> Outcome<Report> {
    loop {
        match attempt().await {
            Err(Refused(status)) if status.code() == Code::Aborted => tokio::time::sleep(Duration::from_secs(1)).await,
            outcome => return Ok(Report::filesystem(&outcome?)),
        }
    }
}

pub async fn check(client: &Client, volume: &str, secrets: Map) -> Outcome<Report> {
    let request = berth::CheckRequest { volume: client.id(IdType::Volume, volume).await?.into(), secrets };
    when_free(async || answer(client.admin().check_volume(request.clone()).await)).await
}

pub async fn repair(client: &Client, volume: &str, without_snapshot: bool, secrets: Map) -> Outcome<Report> {
    let request =
        berth::RepairRequest { volume: client.id(IdType::Volume, volume).await?.into(), without_snapshot, secrets };
    when_free(async || answer(client.admin().repair_volume(request.clone()).await)).await
}
