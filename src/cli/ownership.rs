//! `berth volume move` and `promote`. Each returns the volume's id.

use tonic::Code;

use super::{
    Outcome,
    client::{Client, Refused, answer},
    progress::await_copy,
};
use crate::{
    proto::berth,
    volume::{IdType, VolumeId},
};

pub async fn move_to(client: &Client, which: &str, node: String) -> Outcome<String> {
    let request = berth::MoveRequest { volume: client.id(IdType::Volume, which).await?.into(), node };
    let berth::MoveRequest { volume, node } = &request;
    let prepare = async || match answer(client.admin().prepare_move(request.clone()).await) {
        Err(Refused(status)) if status.code() == Code::Unimplemented => Ok(berth::PreparedMove::default()),
        other => other,
    };
    let berth::PreparedMove { pods, one_pass_because } = await_copy(client, IdType::Volume, volume, prepare).await?;
    let owner = client.detail(volume).await?.volume.unwrap_or_default().node;
    if !pods.is_empty() {
        let state = match one_pass_because.as_str() {
            "" => format!("the copy on {node} is ready, and is kept up to date"),
            why => format!("the volume is copied only when its next pod starts: {}", why.escape_debug()),
        };
        eprintln!(
            "berth: {state}. To finish, delete the pod {}. To call the move off, move it to {owner}.",
            pods.join(" and ")
        );
    } else if owner != *node {
        await_copy(client, IdType::Volume, volume, async || answer(client.admin().move_volume(request.clone()).await))
            .await?;
    }
    Ok(request.volume)
}

pub async fn promote(client: &Client, which: &str) -> Outcome<String> {
    let request = berth::GetVolumeRequest { volume: find(client, which).await? };
    let promote = async || answer(client.admin().promote_volume(request.clone()).await);
    await_copy(client, IdType::Volume, &request.volume, promote).await?;
    Ok(request.volume)
}

/// Its own node is lost, and cannot be asked for its name.
async fn find(client: &Client, which: &str) -> Outcome<String> {
    let standbys = client.list(IdType::Standby, Default::default()).await?;
    let named = standbys.iter().filter(|standby| standby.name == which || standby.id == which);
    let ids = named.map(|standby| Ok(standby.id.parse::<VolumeId>()?.as_type(IdType::Volume).to_string()));
    match &ids.collect::<Outcome<Vec<_>>>()?[..] {
        [] => Ok(client.id(IdType::Volume, which).await?.into()),
        [only] => Ok(only.clone()),
        several => {
            Err(format!("several volumes with a standby are called {which:?}; name one of {}", several.join(", "))
                .into())
        }
    }
}
