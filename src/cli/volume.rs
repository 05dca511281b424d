//! `berth volume`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{
    Outcome,
    client::{Client, answer},
    mount::{self, MountArgs, capability},
    output::Report,
    ownership,
    passphrase::{PassphraseArgs, is_encrypted},
    progress::await_copy,
    repair, snapshot,
    trash::{self, UndeleteArgs},
};
use crate::{
    messages::{content_source, topology},
    proto::{berth, csi},
    volume::{
        Bytes, DEFAULT_SIZE, ENCRYPTION_KEY, Encryption, IdType, Map, Quoted, filesystem_of, parse_quantity,
        prefixed_filesystem_of, warnings,
    },
};

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Create a volume. Repeating the command gives the same volume
    Create(CreateArgs),
    /// List the volumes
    List {
        /// What is in the trash instead
        #[arg(long)]
        deleted: bool,
        /// The standbys instead, and the copies that moves have prepared
        #[arg(long, conflicts_with = "deleted")]
        standbys: bool,
        /// Only what this node holds, copies that are old or still arriving included
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        /// For `kubectl berth`: those of all namespaces, and those that have no claim
        #[arg(short = 'A', long)]
        all_namespaces: bool,
    },
    /// Show a volume, its effective parameters and its mounts
    Get(Which),
    /// Change provisioning, I/O limits, the backup schedule, the standby or growth: all that is named, or nothing
    Modify {
        #[command(flatten)]
        which: Which,
        /// Such as iops=5000, throughput=100Mi or provisioning=thin
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = key_and_value)]
        parameters: Vec<(String, String)>,
    },
    /// Grow a volume, and its filesystem if it is mounted
    Expand {
        #[command(flatten)]
        which: Which,
        /// The new size, such as 20Gi
        #[arg(long, value_parser = size)]
        size: Bytes,
    },
    /// Mount a volume on this machine. A block volume appears as a device file
    Mount(MountArgs),
    /// Undo `mount`
    Unmount {
        #[command(flatten)]
        which: Which,
        /// [default: wherever `mount` has put the volume]
        path: Option<PathBuf>,
    },
    /// Move an unpinned volume to another node. One that pods use is copied now, and goes when they stop
    Move {
        #[command(flatten)]
        which: Which,
        #[arg(long, value_name = "NODE")]
        to: String,
    },
    /// Give the volume of a lost node to its standby, and accept the loss of its last writes
    Promote(Which),
    /// Check the filesystem of a volume that is not mounted. No data is changed
    Check {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        passphrase: PassphraseArgs,
    },
    /// Take a snapshot of a volume that is not mounted, and then repair its filesystem
    Repair {
        #[command(flatten)]
        which: Which,
        /// Go on with no way back, as in a pool that has no room for a snapshot
        #[arg(long)]
        no_snapshot: bool,
        #[command(flatten)]
        passphrase: PassphraseArgs,
    },
    /// Delete a volume and its data, or put it in the trash if it has a keepDeletedFor
    Delete(Which),
    /// Take a volume out of the trash. `kubectl berth` makes its claim again, and `berth` prints a PersistentVolume
    Undelete(UndeleteArgs),
    /// Erase a volume in the trash now, or a standby by its id
    Purge(Which),
}

#[derive(Args)]
pub struct Which {
    /// The volume's name or id, or for `kubectl berth` its claim
    pub volume: String,
}

#[derive(Args)]
pub struct CreateArgs {
    name: String,
    /// Such as 10Gi [default: 1Gi, or the source's size]
    #[arg(long, value_parser = size)]
    size: Option<Bytes>,
    /// ext4, xfs or btrfs [default: ext4, or the source's]
    #[arg(long, value_name = "TYPE")]
    fs: Option<String>,
    /// Restore this snapshot or backup, by name or id
    #[arg(long, value_name = "SNAPSHOT")]
    from_snapshot: Option<String>,
    /// Clone this volume, by name or id
    #[arg(long, value_name = "VOLUME", conflicts_with = "from_snapshot")]
    from_volume: Option<String>,
    /// Make it on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Make a raw block device, with no filesystem
    #[arg(long, conflicts_with = "fs")]
    block: bool,
    /// Short for -p pool=NAME
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Such as provisioning=thin or iops=5000. Repeat it for more
    #[arg(short, long = "parameter", value_name = "KEY=VALUE", value_parser = key_and_value)]
    parameters: Vec<(String, String)>,
    #[command(flatten)]
    passphrase: PassphraseArgs,
}

pub fn key_and_value(text: &str) -> Outcome<(String, String)> {
    let (key, value) = text.split_once('=').ok_or("write a parameter as KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

pub fn to_map(pairs: impl IntoIterator<Item = (String, String)>) -> Map {
    let mut map = Map::new();
    for (key, value) in pairs {
        if map.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            super::warn(format!("{} is given twice, and {} counts", Quoted(&key), Quoted(&value)));
        }
    }
    map
}

pub fn size(text: &str) -> Outcome<Bytes> {
    Ok(Some(parse_quantity(text)?).filter(|size| *size > 0).map(Bytes).ok_or("it must be above zero")?)
}

fn at_least(size: Bytes) -> Option<csi::CapacityRange> {
    Some(csi::CapacityRange { required_bytes: size.signed(), limit_bytes: 0 })
}

pub async fn run(client: &Client, command: VolumeCommand) -> Outcome<Report> {
    let id = match command {
        VolumeCommand::List { deleted, standbys, node, all_namespaces } => {
            let is_wide = all_namespaces || node.is_some();
            let kubernetes = client.kubernetes.as_ref();
            let namespace = kubernetes.and_then(|it| it.namespace_of_list(is_wide));
            let request = berth::ListVolumesRequest { node: node.unwrap_or_default(), ..Default::default() };
            let list = async |id_type| {
                let mut all = client.list(id_type, request.clone()).await?;
                all.retain(|it| namespace.is_none_or(|wanted| it.claim.split('/').next() == Some(wanted)));
                Outcome::Ok(all)
            };
            return Ok(match (deleted, standbys, kubernetes) {
                (true, ..) => Report::trash(&list(IdType::Trash).await?),
                (_, true, _) => Report::standbys(&list(IdType::Standby).await?),
                (.., Some(kubernetes)) => Report::claims(&kubernetes.list_claims(client, namespace, request).await?),
                _ => Report::volumes(&list(IdType::Volume).await?),
            });
        }
        VolumeCommand::Undelete(args) => return trash::undelete(client, args).await,
        VolumeCommand::Purge(which) => return trash::purge(client, &which.volume).await,
        VolumeCommand::Check { which, passphrase } => {
            return repair::check(client, &which.volume, passphrase.secrets()?).await;
        }
        VolumeCommand::Repair { which, no_snapshot, passphrase } => {
            return repair::repair(client, &which.volume, no_snapshot, passphrase.secrets()?).await;
        }
        VolumeCommand::Move { which, to } => ownership::move_to(client, &which.volume, to).await?,
        VolumeCommand::Promote(which) => ownership::promote(client, &which.volume).await?,
        VolumeCommand::Delete(which) => {
            let volume = client.last_known(IdType::Volume, &which.volume).await?;
            answer(client.controller().delete_volume(csi::DeleteVolumeRequest { volume_id: volume.id.clone() }).await)?;
            return Ok(Report::deleted(&volume));
        }
        VolumeCommand::Create(args) => create(client, args).await?,
        VolumeCommand::Get(which) => which.volume,
        VolumeCommand::Modify { which, parameters } => {
            let id = client.id(IdType::Volume, &which.volume).await?.to_string();
            let request =
                csi::ControllerModifyVolumeRequest { volume_id: id.clone(), mutable_parameters: to_map(parameters) };
            answer(client.controller().controller_modify_volume(request).await).map(|_| id)?
        }
        VolumeCommand::Expand { which, size } => expand(client, &which.volume, size).await?,
        VolumeCommand::Mount(args) => mount::mount(client, args).await?,
        VolumeCommand::Unmount { which, path } => mount::unmount(client, &which.volume, path).await?,
    };
    let detail = client.detail(&id).await?;
    detail.warnings.iter().for_each(super::warn);
    Ok(Report::volume(&detail))
}

async fn create(client: &Client, args: CreateArgs) -> Outcome<String> {
    let named = args.from_snapshot.map(|it| (IdType::Snapshot, it)).or(args.from_volume.map(|it| (IdType::Volume, it)));
    let (mut source, mut is_block, secrets) = (None, args.block, args.passphrase.secrets()?);
    let mut parameters = to_map(args.parameters.into_iter().chain(args.pool.map(|pool| ("pool".into(), pool))));
    // Whoever gives a passphrase must not get a plain volume.
    let mut wants_encryption = !secrets.is_empty();
    if let Some((id_type, which)) = named {
        let found = match id_type {
            IdType::Snapshot => snapshot::find_one(client, &which).await?,
            _ => client.detail(&which).await?.volume.unwrap_or_default(),
        };
        is_block |= args.fs.is_none() && found.kind == "block";
        wants_encryption |= is_encrypted(&found);
        source = content_source(found.id);
    }
    if wants_encryption {
        parameters.entry(ENCRYPTION_KEY.into()).or_insert(Encryption::Luks2.to_string());
    }
    let requisite: Vec<_> = args.node.iter().map(|node| topology(node)).collect();
    let request = csi::CreateVolumeRequest {
        capacity_range: args.size.or(source.is_none().then_some(DEFAULT_SIZE)).and_then(at_least),
        volume_capabilities: vec![capability((!is_block).then(|| args.fs.unwrap_or_default()), Vec::new())],
        parameters,
        secrets,
        accessibility_requirements: Some(csi::TopologyRequirement { requisite, preferred: Vec::new() }),
        volume_content_source: source,
        name: args.name,
        ..Default::default()
    };
    let attempt = async || answer(client.controller().create_volume(request.clone()).await);
    let is_copy = request.volume_content_source.is_some();
    let created =
        if is_copy { await_copy(client, IdType::Volume, &request.name, attempt).await? } else { attempt().await? };
    let id = created.volume.unwrap_or_default().volume_id;
    if let Ok(Some(asked)) =
        filesystem_of(&request.parameters).and_then(|named| Ok(named.or(prefixed_filesystem_of(&request.parameters)?)))
    {
        let kind = client.detail(&id).await?.volume.unwrap_or_default().kind;
        if kind != asked.name() {
            super::warn(format!("the volume is {kind}, though its parameters ask for {asked}"));
        }
    }
    Ok(id)
}

async fn expand(client: &Client, volume: &str, size: Bytes) -> Outcome<String> {
    let detail = client.detail(volume).await?;
    let berth::Volume { id, size_bytes, .. } = detail.volume.unwrap_or_default();
    let meant = warnings::of_size("--size", size).map(|warning| format!("; {warning}")).unwrap_or_default();
    if size.round_up(Bytes::FINEST_STEP) < Bytes(size_bytes) {
        return Err(format!("the volume has {} and cannot shrink{meant}", Bytes(size_bytes)).into());
    }
    let request = csi::ControllerExpandVolumeRequest {
        volume_id: id.clone(),
        capacity_range: at_least(size),
        volume_capability: None,
    };
    let grown = answer(client.controller().controller_expand_volume(request).await)?;
    if let Some(mount) = detail.mounts.into_iter().next().filter(|_| grown.node_expansion_required) {
        let request =
            csi::NodeExpandVolumeRequest { volume_id: id.clone(), volume_path: mount.path, capacity_range: None };
        match client.node().node_expand_volume(request).await {
            Err(status) if status.code() == tonic::Code::FailedPrecondition => {
                eprintln!("berth: the volume has grown, but {}", status.message());
            }
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                eprintln!("berth: the volume has grown; repeat the command on its node to grow the mounted filesystem");
            }
            other => drop(answer(other)?),
        }
    }
    Ok(id)
}
