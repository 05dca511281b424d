//! Turns protobuf requests into typed ones.

use super::{call::MOST_IN_FLIGHT, peer::transfer::TicketSource};
use crate::{
    linux::{BadMountFlags, MountFlags},
    node::{BackupRequest, BadPath, Capability, MountPoint},
    objects::LARGEST_OBJECTS,
    proto::berth,
    proto::csi::{
        self,
        volume_capability::{AccessType as WireAccessType, access_mode::Mode},
        volume_content_source::Type as SourceType,
    },
    volume::{
        AccessMode, AccessType, BadName, Bytes, CLUSTER_KEY, Change, CreateRequest, Failover, Filesystem, IdType, Map,
        MountOptions, ParameterError, Parameters, PoolName, Provisioning, Quoted, Requirement, Secrets, Segment, Shape,
        SizeError, SizeRange, SnapshotParameters, Source, UnknownFilesystem, Version, VolumeId, VolumeName, claim_of,
        filesystem_of, placement_of, prefixed_filesystem_of,
    },
};

/// The specification's bound on a map.
const MOST_MAP_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("{0} is required; set it in the request")]
    Missing(&'static str),
    #[error("{0} must not be negative; give 0 or more")]
    Negative(&'static str),
    #[error("{0} exceed {MOST_MAP_BYTES} bytes; shorten or drop some")]
    TooLarge(&'static str),
    #[error("objects exceed {LARGEST_OBJECTS} bytes; drop their annotations")]
    ObjectsTooLarge,
    #[error(transparent)]
    Name(#[from] BadName),
    #[error(transparent)]
    Filesystem(#[from] UnknownFilesystem),
    #[error(
        "the access mode {0} is not supported: a volume lives on one node, so use a single-node mode such as ReadWriteOnce"
    )]
    MultiNode(&'static str),
    #[error(
        "volume_capabilities disagree: a volume is either a block device or one kind of filesystem, so ask for only one"
    )]
    MixedKinds,
    #[error(transparent)]
    Flags(#[from] BadMountFlags),
    #[error("{0}: {1}")]
    Path(&'static str, BadPath),
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Size(#[from] SizeError),
    #[error("staging_target_path is required: stage the volume first")]
    NoStagingPath,
    #[error("a backup's ranges cannot be listed; take a snapshot with no store for that")]
    NoMetadataOfBackup,
    #[error("there is no {} {}: Berth never issued that id; use one from its lists", .0, Quoted(.1))]
    NoSuch(IdType, String),
    #[error("the ticket is unknown, used or too old; only the controller can have one issued")]
    Ticket,
    #[error("the ticket is for another node: {0}")]
    TicketOfAnother(String),
    #[error("the agent cannot get a certificate: {0}; see the chart's volumes of its pod")]
    Certificate(String),
    #[error("{MOST_IN_FLIGHT} calls are running already; try again")]
    Overloaded,
    #[error("the record that came with the volume cannot be used: {0}; run the same release on both nodes")]
    Record(#[from] crate::pool::Damage),
    #[error("the volume is not mounted at {}; give the absolute path where it is staged or published", Quoted(.0))]
    NotMounted(String),
    #[error("starting_token {} was not issued by Berth; list again from the start", Quoted(.0))]
    Token(String),
}

type Result<T> = std::result::Result<T, RequestError>;

pub fn required<'a>(field: &'static str, text: &'a str) -> Result<&'a str> {
    Some(text).filter(|text| !text.is_empty()).ok_or(RequestError::Missing(field))
}

/// `None` for text that Berth never issued, which names a volume that is certainly absent.
pub fn possible_id(text: &str) -> Result<Option<VolumeId>> {
    Ok(VolumeId::parse_as(IdType::Volume, required("volume_id", text)?))
}

pub fn possible_snapshot_id(text: &str) -> Result<Option<VolumeId>> {
    Ok(VolumeId::parse_as(IdType::Snapshot, required("snapshot_id", text)?))
}

pub fn snapshot_id(text: &str) -> Result<VolumeId> {
    id_of(IdType::Snapshot, required("snapshot_id", text)?)
}

/// The name, and the source if Berth could have issued its id.
pub fn snapshot(request: &csi::CreateSnapshotRequest) -> Result<(VolumeName, Option<VolumeId>, SnapshotParameters)> {
    let name = request.name.parse()?;
    let source = VolumeId::parse_as(IdType::Volume, required("source_volume_id", &request.source_volume_id)?);
    Ok((name, source, SnapshotParameters::parse(bounded("parameters", &request.parameters)?)?))
}

/// `None` with no store, or no source.
pub fn backup(
    name: &VolumeName,
    sources: &[VolumeId],
    parameters: &SnapshotParameters,
    is_group: bool,
) -> Option<BackupRequest> {
    let (name, store) = (name.clone(), parameters.store.clone().filter(|_| !sources.is_empty())?);
    Some(BackupRequest { name, store, sources: sources.into(), is_group, is_scheduled: false })
}

/// Only a controller that has Kubernetes can keep track of a volume that moves.
pub fn expect_pinned(request: &CreateRequest) -> Result<()> {
    let why = "a volume that moves needs `berth controller` in a Kubernetes cluster, which holds its ownership";
    match request.parameters.failover {
        Failover::Pinned => Ok(()),
        mode => Err(ParameterError::new("failover", mode.name(), why, "pinned").into()),
    }
}

pub fn id_of(id_type: IdType, text: &str) -> Result<VolumeId> {
    VolumeId::parse_as(id_type, text).ok_or_else(|| RequestError::NoSuch(id_type, text.into()))
}

/// The id, and the new name if there is one.
pub fn undelete(request: &berth::UndeleteRequest) -> Result<(VolumeId, Option<VolumeName>)> {
    let name = Some(&request.new_name).filter(|name| !name.is_empty()).map(|name| name.parse()).transpose()?;
    Ok((id_of(IdType::Trash, &request.id)?, name))
}

pub fn offer(request: &berth::OfferRequest) -> Result<(VolumeId, VolumeName)> {
    let source = request.source.parse().map_err(|_| RequestError::NoSuch(IdType::Volume, request.source.clone()))?;
    Ok((source, request.borrower.parse()?))
}

pub fn ticket(ticket: &berth::Ticket) -> Result<(TicketSource, Shape, Version)> {
    let kind = ticket.kind.parse()?;
    let (size, filesystem_size) = (Bytes(ticket.size_bytes), Bytes(ticket.filesystem_bytes));
    let shape = Shape { kind, size, filesystem_size, needs: ticket.needs.into() };
    let address = ticket.address.parse().map_err(|_| RequestError::Missing("address"))?;
    Ok((TicketSource { address, node: ticket.source.clone().map(Into::into) }, shape, Version(ticket.version)))
}

/// That of something in the trash, or of a standby.
pub fn purged(text: &str) -> Result<VolumeId> {
    VolumeId::parse_as(IdType::Standby, text).map_or_else(|| id_of(IdType::Trash, text), Ok)
}

pub fn volume_or_snapshot(text: &str) -> Result<VolumeId> {
    VolumeId::parse_as(IdType::Snapshot, text).map_or_else(|| id(text), Ok)
}

/// The volume, its claim, and the objects if there are any.
pub fn claim_note(request: &berth::NoteClaimRequest) -> Result<(VolumeId, String, Option<Box<str>>)> {
    if request.objects.len() > LARGEST_OBJECTS || request.claim.len() > MOST_MAP_BYTES {
        return Err(RequestError::ObjectsTooLarge);
    }
    let objects = Some(request.objects.as_str()).filter(|objects| !objects.is_empty()).map(Into::into);
    Ok((id(&request.volume)?, required("claim", &request.claim)?.into(), objects))
}

/// Call it last: a missing field outranks an absent volume.
pub fn id(text: &str) -> Result<VolumeId> {
    id_of(IdType::Volume, required("volume_id", text)?)
}

pub fn mount_point(field: &'static str, text: &str) -> Result<MountPoint> {
    required(field, text)?.parse().map_err(|error| RequestError::Path(field, error))
}

/// Nothing can be mounted at a malformed path.
pub fn mounted_volume(volume_id: &str, path: &str) -> Result<(VolumeId, MountPoint)> {
    let path = required("volume_path", path)?;
    Ok((id(volume_id)?, path.parse().map_err(|_| RequestError::NotMounted(path.into()))?))
}

pub fn range(range: Option<&csi::CapacityRange>) -> Result<SizeRange> {
    Ok(range.map(|range| SizeRange::new(range.required_bytes, range.limit_bytes)).transpose()?.unwrap_or_default())
}

pub fn capability(capability: Option<&csi::VolumeCapability>) -> Result<Capability> {
    let capability = capability.ok_or(RequestError::Missing("volume_capability"))?;
    let (kind, flags) = match capability.access_type.as_ref().ok_or(RequestError::Missing("access_type"))? {
        WireAccessType::Block(_) => (Some(AccessType::Block), MountFlags::parse(&[])?),
        WireAccessType::Mount(mount) => {
            let named = Some(&mount.fs_type).filter(|name| !name.is_empty());
            (named.map(|name| name.parse().map(AccessType::Mount)).transpose()?, MountFlags::parse(&mount.mount_flags)?)
        }
    };
    let mode = match capability.access_mode.unwrap_or_default().mode() {
        Mode::Unknown => return Err(RequestError::Missing("access_mode")),
        Mode::SingleNodeWriter => AccessMode::Writer,
        Mode::SingleNodeReaderOnly => AccessMode::ReaderOnly,
        Mode::SingleNodeSingleWriter => AccessMode::SingleWriter,
        Mode::SingleNodeMultiWriter => AccessMode::MultiWriter,
        mode @ (Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter) => {
            return Err(RequestError::MultiNode(mode.as_str_name()));
        }
    };
    Ok(Capability { kind, mode, flags })
}

pub fn capabilities(list: &[csi::VolumeCapability]) -> Result<Vec<Capability>> {
    if list.is_empty() {
        return Err(RequestError::Missing("volume_capabilities"));
    }
    list.iter().map(|entry| capability(Some(entry))).collect()
}

/// The one kind of volume that serves all of `list`.
fn kind(list: &[csi::VolumeCapability], fallback: Option<Filesystem>) -> Result<AccessType> {
    let all = capabilities(list)?;
    let kind =
        all.iter().find_map(|capability| capability.kind).unwrap_or(AccessType::Mount(fallback.unwrap_or_default()));
    all.iter().all(|capability| capability.check(kind).is_ok()).then_some(kind).ok_or(RequestError::MixedKinds)
}

fn bounded<'a>(field: &'static str, map: &'a Map) -> Result<&'a Map> {
    let bytes: usize = map.iter().map(|(key, value)| key.len() + value.len()).sum();
    (bytes <= MOST_MAP_BYTES).then_some(map).ok_or(RequestError::TooLarge(field))
}

pub fn parameters(kind: AccessType, fixed: &Map, mutable: &Map) -> Result<Parameters> {
    Ok(Parameters::parse(kind, bounded("parameters", fixed)?, bounded("mutable_parameters", mutable)?)?)
}

pub fn create(request: &csi::CreateVolumeRequest) -> Result<CreateRequest> {
    let name = request.name.parse()?;
    let capabilities = capabilities(&request.volume_capabilities)?;
    let is_open = capabilities.iter().all(|it| it.kind.is_none());
    let named = match filesystem_of(&request.parameters)? {
        None if is_open => prefixed_filesystem_of(&request.parameters)?,
        named => named,
    };
    let kind = kind(&request.volume_capabilities, named)?;
    let segments = |list: &[csi::Topology]| list.iter().map(|topology| Segment::parse(&topology.segments)).collect();
    let topology = request.accessibility_requirements.as_ref();
    let source = request.volume_content_source.as_ref().and_then(|source| source.r#type.as_ref());
    Ok(CreateRequest {
        name,
        kind,
        any_filesystem: is_open && named.is_none(),
        kind_is_from_parameter: is_open && named.is_some(),
        mount_options: MountOptions(capabilities.iter().flat_map(|it| it.flags.kernel_options()).collect()),
        range: range(request.capacity_range.as_ref())?,
        parameters: parameters(kind, &request.parameters, &request.mutable_parameters)?,
        topology: topology
            .map(|topology| Requirement {
                requisite: segments(&topology.requisite),
                preferred: segments(&topology.preferred),
            })
            .unwrap_or_default(),
        source: source.map(|source| match source {
            SourceType::Snapshot(snapshot) => Source { id_type: IdType::Snapshot, text: snapshot.snapshot_id.clone() },
            SourceType::Volume(volume) => Source { id_type: IdType::Volume, text: volume.volume_id.clone() },
        }),
        claim: claim_of(&request.parameters),
        cluster: request.parameters.get(CLUSTER_KEY).cloned(),
        secrets: Secrets::parse(&request.secrets),
    })
}

pub fn modify(request: &csi::ControllerModifyVolumeRequest) -> Result<(VolumeId, Change)> {
    Ok((id(&request.volume_id)?, Change::parse(bounded("mutable_parameters", &request.mutable_parameters)?)?))
}

pub fn expand(request: &csi::ControllerExpandVolumeRequest) -> Result<(VolumeId, SizeRange)> {
    required("volume_id", &request.volume_id)?;
    let range = Some(range(request.capacity_range.as_ref())?).filter(|range| !range.is_open());
    let range = range.ok_or(RequestError::Missing("capacity_range"))?;
    Ok((id(&request.volume_id)?, range))
}

pub fn validate(request: &csi::ValidateVolumeCapabilitiesRequest) -> Result<VolumeId> {
    required("volume_id", &request.volume_id)?;
    match capabilities(&request.volume_capabilities) {
        Err(missing @ RequestError::Missing(_)) => Err(missing),
        // An unsupported capability is an answer, not an error.
        _ => id(&request.volume_id),
    }
}

/// `None` when no volume could have the capabilities asked about.
pub fn capacity(request: &csi::GetCapacityRequest) -> Result<Option<(Segment, PoolName, Provisioning)>> {
    let (pool, provisioning) = placement_of(bounded("parameters", &request.parameters)?)?;
    let segment =
        request.accessible_topology.as_ref().map_or(Segment::Anywhere, |topology| Segment::parse(&topology.segments));
    // Some provisioners send a capability with no access mode.
    let possible = matches!(kind(&request.volume_capabilities, None), Ok(_) | Err(RequestError::Missing(_)));
    Ok(possible.then_some((segment, pool, provisioning)))
}
