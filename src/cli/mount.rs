//! `berth volume mount` and `unmount`: the staging and publishing that an orchestrator would do.

use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use clap::Args;

use super::{
    Outcome,
    client::{Client, answer},
    failed_to,
    passphrase::PassphraseArgs,
    volume::Which,
};
use crate::{
    proto::csi::{
        self,
        volume_capability::{AccessMode, AccessType as WireAccessType, BlockVolume, MountVolume, access_mode::Mode},
    },
    volume::Map,
};

#[derive(Args)]
pub struct MountArgs {
    #[command(flatten)]
    which: Which,
    /// Made if it is missing; its parent must exist
    path: PathBuf,
    /// Make this mount read-only
    #[arg(long)]
    read_only: bool,
    /// A mount flag such as noatime. Repeat it for more
    #[arg(long = "flag", value_name = "FLAG")]
    flags: Vec<String>,
    #[command(flatten)]
    passphrase: PassphraseArgs,
}

/// With no filesystem, a block capability.
pub fn capability(filesystem: Option<String>, mount_flags: Vec<String>) -> csi::VolumeCapability {
    let mount = |fs_type| WireAccessType::Mount(MountVolume { fs_type, mount_flags, ..Default::default() });
    csi::VolumeCapability {
        access_type: Some(filesystem.map_or(WireAccessType::Block(BlockVolume {}), mount)),
        access_mode: Some(AccessMode { mode: Mode::SingleNodeMultiWriter.into() }),
    }
}

/// The path as the server reports it back.
fn resolve(path: &Path) -> Outcome<String> {
    let absolute = std::path::absolute(path).map_err(failed_to("resolve", path))?;
    let (parent, name) =
        absolute.parent().zip(absolute.file_name()).ok_or_else(|| format!("{path:?} is no mount point"))?;
    let resolved = parent.canonicalize().map_err(failed_to("find", parent))?.join(name);
    Ok(resolved.into_os_string().into_string().map_err(|path| format!("{path:?} is not UTF-8"))?)
}

/// Beside the socket, where the server is sure to see it.
fn staging_path(client: &Client, id: &str) -> Outcome<String> {
    let socket = client.socket.as_ref().ok_or("a volume can be mounted only on its node, with `berth`")?;
    let socket = PathBuf::from(resolve(socket.path())?);
    let dir = socket.with_file_name("berth-staging");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir).map_err(failed_to("create", &dir))?;
    resolve(&dir.join(id))
}

pub async fn mount(client: &Client, args: MountArgs) -> Outcome<String> {
    mount_at(client, &args.which.volume, &args.path, args.read_only, args.flags, args.passphrase.secrets()?).await
}

pub async fn mount_at(
    client: &Client,
    volume: &str,
    path: &Path,
    readonly: bool,
    flags: Vec<String>,
    secrets: Map,
) -> Outcome<String> {
    let detail = client.detail(volume).await?;
    let volume = detail.volume.unwrap_or_default();
    let (target_path, staging) = (resolve(path)?, staging_path(client, &volume.id)?);
    let volume_capability = Some(capability((volume.kind != "block").then_some(volume.kind), flags));
    let stage = csi::NodeStageVolumeRequest {
        volume_id: volume.id.clone(),
        staging_target_path: staging.clone(),
        volume_capability: volume_capability.clone(),
        secrets,
    };
    answer(client.node().node_stage_volume(stage).await)?;
    let publish = csi::NodePublishVolumeRequest {
        volume_id: volume.id.clone(),
        staging_target_path: staging,
        target_path,
        volume_capability,
        readonly,
    };
    if let Err(refusal) = answer(client.node().node_publish_volume(publish).await) {
        unstage_if_idle(client, &volume.id).await?;
        return Err(refusal.into());
    }
    Ok(volume.id)
}

pub async fn unmount(client: &Client, volume: &str, path: Option<PathBuf>) -> Outcome<String> {
    let detail = client.detail(volume).await?;
    let id = detail.volume.unwrap_or_default().id;
    let staging = staging_path(client, &id)?;
    // An orchestrator's mounts are its own to undo.
    let (ours, theirs): (Vec<_>, Vec<_>) = detail
        .mounts
        .into_iter()
        .filter(|mount| !mount.staged_at.is_empty())
        .partition(|mount| mount.staged_at == staging);
    let wanted = path.as_deref().map(resolve).transpose()?;
    let targets: Vec<_> = ours
        .into_iter()
        .map(|mount| mount.path)
        .filter(|path| wanted.as_ref().is_none_or(|wanted| wanted == path))
        .collect();
    match (&wanted, theirs.first()) {
        _ if !targets.is_empty() => {}
        (Some(path), _) => return Err(format!("`berth volume mount` has not mounted the volume at {path:?}").into()),
        (None, Some(other)) => return Err(format!("the mount at {:?} belongs to an orchestrator", other.path).into()),
        (None, None) => {}
    }
    for target_path in targets {
        answer(
            client
                .node()
                .node_unpublish_volume(csi::NodeUnpublishVolumeRequest { volume_id: id.clone(), target_path })
                .await,
        )?;
    }
    unstage_if_idle(client, &id).await.map(|()| id)
}

async fn unstage_if_idle(client: &Client, id: &str) -> Outcome {
    let staging = staging_path(client, id)?;
    if client.detail(id).await?.mounts.iter().all(|mount| mount.staged_at != staging) {
        let request = csi::NodeUnstageVolumeRequest { volume_id: id.into(), staging_target_path: staging.clone() };
        answer(client.node().node_unstage_volume(request).await)?;
        match fs::remove_dir(&staging) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.map_err(failed_to("remove", Path::new(&staging)))?,
        }
    }
    Ok(())
}
