//! The peer protocol as typed reports and calls. Nothing else below `rpc/` knows protobuf or gRPC's codes.

use std::{sync::Arc, time::Duration};

use tonic::{Code, Response, Status, Streaming, transport::Channel};

use super::{
    Failure, Link, RouteError,
    link::{REVISION_HEADER, VERDICT_HEADER},
    reports::{CopyState, Deleted, Group, Holding, PoolReport, Problems, Progress, SnapshotCost, Update, VolumeReport},
    root_cause,
};
use crate::{
    proto::{
        berth::{
            self, admin_client::AdminClient, agent_client::AgentClient, custodian_client::CustodianClient,
            sweeper_client::SweeperClient,
        },
        csi::{self, VolumeHealthErrorType, controller_client::ControllerClient, volume_capability},
    },
    volume::{
        AccessType, Bytes, CLUSTER_KEY, Generation, IdType, KernelVersion, Location, Map, Needs, Owner, PoolName,
        Reason, SectorSize, Tombstone, Version, VolumeId, VolumeName,
    },
};

// What the controller passes on without reading it.
pub struct CreateCall<'a>(pub &'a csi::CreateVolumeRequest);
pub struct Created(pub csi::CreateVolumeResponse);
pub struct Ticket(berth::Ticket);
pub struct Handover(berth::Handover);
#[derive(Clone)]
pub struct PoolFigures(berth::Pool);
/// A newer agent may give reasons that this release lacks.
#[derive(Clone, PartialEq)]
pub struct WireReason(berth::Ailment);

/// A node's own refusal.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Verdict {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum VerdictKind {
    NoRoom,
    /// The work goes on, or other work is in its way.
    Busy,
    /// The node cannot tell what has become of the work.
    Unsure,
    /// The volume is not in the state that the call needs.
    WrongState,
    Other,
}

impl Verdict {
    pub fn kind(&self) -> VerdictKind {
        match self.code {
            Code::ResourceExhausted => VerdictKind::NoRoom,
            Code::Aborted => VerdictKind::Busy,
            Code::Unavailable => VerdictKind::Unsure,
            Code::FailedPrecondition => VerdictKind::WrongState,
            _ => VerdictKind::Other,
        }
    }
}

/// An empty volume that takes the place of a lost one.
pub struct Replacement {
    pub id: VolumeId,
    pub generation: Generation,
    pub origin: Location,
    pub name: String,
    pub kind: AccessType,
    pub size: Bytes,
    pub parameters: Map,
    pub mutable_parameters: Map,
    pub cluster: Option<String>,
    /// Its namespace and name.
    pub claim: Option<(String, String)>,
}

pub enum Imported {
    Whole(Created),
    NeedsTicket { half_made: Option<VolumeId>, resuming: Option<Version> },
}

/// A name's turn at its arbiter, until this is dropped.
pub struct NameTurn(Streaming<berth::HoldNameResponse>);

impl NameTurn {
    /// Where earlier holders meant to create the name, and how long ago. `None` if the arbiter has gone.
    pub async fn granted(&mut self) -> Result<Option<Vec<(Location, Duration)>>, RouteError> {
        let read =
            |it: berth::hold_name_response::Attempt| (Location::of(&it.node), Duration::from_millis(it.age_millis));
        match self.0.message().await {
            Err(status) if status.code() == Code::Aborted => Err(RouteError::Busy),
            other => Ok(other.ok().flatten().map(|granted| granted.earlier.into_iter().map(read).collect())),
        }
    }
}

pub struct Updates(Streaming<berth::Inventory>);

impl Updates {
    pub async fn watch(channel: Channel) -> Result<Self, Failure> {
        Ok(Self(AgentClient::new(channel).watch(berth::WatchRequest {}).await?.into_inner()))
    }

    /// Joins the messages of one update, so that half an inventory is never taken for all of it.
    pub async fn next(&mut self) -> Result<Update, Failure> {
        let (mut changed, mut removed) = (Vec::new(), Vec::new());
        loop {
            let mut message = self.0.message().await?.ok_or("the agent has stopped")?;
            changed.append(&mut message.changed);
            removed.extend(message.removed.iter().filter_map(|id| id.parse::<VolumeId>().ok()));
            if !message.more {
                let node = Location::of(&message.node);
                return Ok(Update {
                    homes: message.homes.iter().map(|home| Location::of(home)).collect(),
                    revision: message.revision,
                    pools: message.pools.into_iter().filter_map(|pool| pool_report(&node, pool)).collect(),
                    changed: changed.into_iter().filter_map(|volume| VolumeReport::read(&node, volume)).collect(),
                    removed,
                    node,
                });
            }
        }
    }
}

fn order(id: VolumeId, owner: &Owner) -> berth::Order {
    berth::Order { volume: id.into(), title: Some(owner.into()), ..Default::default() }
}

fn offer(source: VolumeId, borrower: &VolumeName, resuming: Option<Version>) -> berth::OfferRequest {
    berth::OfferRequest { source: source.into(), borrower: borrower.as_str().into(), resuming: resuming.map(|it| it.0) }
}

impl Link {
    pub async fn ask<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, RouteError> {
        call.await.map(Response::into_inner).map_err(|status| self.judge(&status))
    }

    /// As `ask`, but returns only once lists and capacity show the change.
    pub async fn change<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, RouteError> {
        let response = call.await.map_err(|status| self.judge(&status))?;
        if let Some(revision) = response.metadata().get(REVISION_HEADER).and_then(|it| it.to_str().ok()?.parse().ok()) {
            self.catch_up(revision).await;
        }
        Ok(response.into_inner())
    }

    /// tonic gives a broken connection any of several codes, so only a marked status is the node's.
    fn judge(&self, status: &Status) -> RouteError {
        let why = match status.code() {
            Code::Unimplemented => "its agent is too old for this call".into(),
            code if status.metadata().contains_key(VERDICT_HEADER) => {
                return RouteError::Verdict(Verdict { code, message: status.message().into() });
            }
            _ => root_cause(status),
        };
        RouteError::Unreachable { node: self.node.clone(), why }
    }

    fn agent(&self) -> AgentClient<Channel> {
        AgentClient::new(self.channel())
    }

    fn handovers(&self) -> CustodianClient<Channel> {
        CustodianClient::new(self.channel())
    }

    pub async fn create(&self, call: &CreateCall<'_>) -> Result<Created, RouteError> {
        self.change(ControllerClient::new(self.channel()).create_volume(call.0.clone())).await.map(Created)
    }

    pub async fn delete(&self, id: VolumeId) -> Result<(), RouteError> {
        let mut controller = ControllerClient::new(self.channel());
        if id.id_type() == IdType::Snapshot {
            let request = csi::DeleteSnapshotRequest { snapshot_id: id.into() };
            return self.change(controller.delete_snapshot(request)).await.map(drop);
        }
        self.change(controller.delete_volume(csi::DeleteVolumeRequest { volume_id: id.into() })).await.map(drop)
    }

    pub async fn hold_name(&self, name: &VolumeName, node: &Location) -> Result<NameTurn, RouteError> {
        let request = berth::HoldNameRequest { name: name.as_str().into(), node: node.to_string() };
        self.ask(self.agent().hold_name(request)).await.map(NameTurn)
    }

    pub async fn has_name(&self, name: &VolumeName, pool: &PoolName) -> Result<bool, RouteError> {
        let request = berth::FindNameRequest { name: name.as_str().into(), pool: pool.to_string() };
        Ok(self.ask(self.agent().find_name(request)).await?.found)
    }

    pub async fn offer(&self, id: VolumeId, to: &VolumeName, resuming: Option<Version>) -> Result<Ticket, RouteError> {
        let ticket = self.ask(self.agent().offer(offer(id, to, resuming))).await?;
        Ok(Ticket(berth::Ticket { address: self.address.to_string(), ..ticket }))
    }

    pub async fn withdraw(&self, id: VolumeId, to: &VolumeName) -> Result<(), RouteError> {
        self.change(self.agent().withdraw(offer(id, to, None))).await.map(drop)
    }

    pub async fn import(&self, call: &CreateCall<'_>, ticket: Option<Ticket>) -> Result<Imported, RouteError> {
        let request = berth::ImportRequest { request: Some(call.0.clone()), ticket: ticket.map(|it| it.0) };
        let berth::ImportResponse { volume, half_made, resuming } = self.change(self.agent().import(request)).await?;
        Ok(match volume {
            Some(_) => Imported::Whole(Created(csi::CreateVolumeResponse { volume })),
            None => Imported::NeedsTicket { half_made: half_made.parse().ok(), resuming: resuming.map(Version) },
        })
    }

    pub async fn holding(&self, id: VolumeId) -> Result<Holding, RouteError> {
        let holding = self.ask(self.handovers().get_holding(berth::GetVolumeRequest { volume: id.into() })).await?;
        Ok(match holding.copy {
            Some(copy) => Holding::Copy(volume_report(id, &self.node, copy).into()),
            None => holding.gone.map_or(Holding::Nothing, |to| Holding::Gone(to.into())),
        })
    }

    pub async fn release(&self, id: VolumeId, owner: &Owner) -> Result<Handover, RouteError> {
        let mut handover = self.ask(self.handovers().release(order(id, owner))).await?;
        handover.ticket.get_or_insert_default().address = self.address.to_string();
        Ok(Handover(handover))
    }

    pub async fn adopt(&self, handover: Handover) -> Result<(), RouteError> {
        self.change(self.handovers().adopt(handover.0)).await.map(drop)
    }

    pub async fn seal(&self, id: VolumeId, version: Version, to: &Owner) -> Result<(), RouteError> {
        self.change(self.handovers().seal(berth::Order { version: version.0, ..order(id, to) })).await.map(drop)
    }

    pub async fn confirm(&self, id: VolumeId, owner: &Owner) -> Result<(), RouteError> {
        self.change(self.handovers().confirm(order(id, owner))).await.map(drop)
    }

    pub async fn retire(&self, id: VolumeId, owner: &Owner, deleted: bool) -> Result<(), RouteError> {
        self.change(self.handovers().retire(berth::Order { deleted, ..order(id, owner) })).await.map(drop)
    }

    pub async fn replace(&self, replacement: Replacement) -> Result<(), RouteError> {
        self.change(self.handovers().replace(berth::ReplaceRequest::from(replacement))).await.map(drop)
    }

    /// One of the paths where the volume is mounted.
    pub async fn mount_of(&self, id: VolumeId) -> Result<Option<String>, RouteError> {
        let request = berth::GetVolumeRequest { volume: id.into() };
        let detail = self.ask(AdminClient::new(self.channel()).get_volume(request)).await?;
        Ok(detail.mounts.into_iter().next().map(|mount| mount.path))
    }

    /// False if it was gone already.
    pub async fn reclaim(&self, orphan: &VolumeReport, fate: Tombstone) -> Result<bool, RouteError> {
        let request = berth::ReclaimRequest {
            id: orphan.id.into(),
            generation: orphan.generation.0,
            kind: orphan.kind.clone(),
            cluster: orphan.cluster.clone(),
            to_trash: fate == Tombstone::Trash,
        };
        Ok(self.change(SweeperClient::new(self.channel()).reclaim(request)).await?.was_there)
    }
}

/// Agents take it as the CreateVolume that would have made the volume.
impl From<Replacement> for berth::ReplaceRequest {
    fn from(mut new: Replacement) -> Self {
        use volume_capability::{AccessMode, AccessType as Wire, BlockVolume, MountVolume, access_mode::Mode};
        let access_type = Some(match new.kind {
            AccessType::Block => Wire::Block(BlockVolume {}),
            AccessType::Mount(kind) => Wire::Mount(MountVolume { fs_type: kind.to_string(), ..Default::default() }),
        });
        let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
        let claim = new.claim.into_iter().flat_map(|(namespace, name)| [("namespace", namespace), ("name", name)]);
        new.parameters.extend(claim.map(|(key, value)| (format!("csi.storage.k8s.io/pvc/{key}"), value)));
        new.parameters.extend(new.cluster.map(|cluster| (CLUSTER_KEY.into(), cluster)));
        let request = Some(csi::CreateVolumeRequest {
            name: new.name,
            capacity_range: Some(csi::CapacityRange { required_bytes: new.size.signed(), limit_bytes: 0 }),
            volume_capabilities: vec![csi::VolumeCapability { access_type, access_mode }],
            parameters: new.parameters,
            mutable_parameters: new.mutable_parameters,
            ..Default::default()
        });
        Self { volume: new.id.into(), generation: new.generation.0, origin: new.origin.to_string(), request }
    }
}

impl VolumeReport {
    /// `None` for a type of id that this release lacks.
    pub fn read(holder: &Location, volume: berth::Volume) -> Option<Self> {
        Some(volume_report(volume.id.parse().ok()?, holder, volume))
    }

    #[cfg(test)]
    pub fn blank(id: VolumeId, holder: &Location) -> Self {
        volume_report(id, holder, berth::Volume::default())
    }
}

fn volume_report(id: VolumeId, holder: &Location, volume: berth::Volume) -> VolumeReport {
    let is_pinned = volume.custody.is_none();
    let berth::Custody { generation, arriving, leaving, version, context } = volume.custody.unwrap_or_default();
    let progress = volume.copying.map(|it| Progress { done: Bytes(it.done_bytes), total: Bytes(it.total_bytes) });
    let deleted = volume.deleted.map(|it| Deleted {
        was: it.was.parse().ok(),
        cause: it.cause,
        since_unix_seconds: it.since_unix_seconds,
        until_unix_seconds: it.until_unix_seconds,
        is_old_copy: it.is_old_copy,
    });
    VolumeReport {
        id,
        holder: holder.clone(),
        recorded_node: Location::of(&volume.node),
        pool: volume.pool.parse().unwrap_or_default(),
        size: Bytes(volume.size_bytes),
        name: volume.name.parse().ok(),
        state: match (progress, arriving) {
            (Some(progress), true) => CopyState::Arriving(progress),
            (Some(progress), false) => CopyState::Copying(progress),
            (None, true) => CopyState::Arrived,
            (None, false) => leaving.map_or(CopyState::Ready, |to| CopyState::Sealed(to.into())),
        },
        generation: Generation(generation),
        version: version.map(Version),
        context: (!is_pinned).then(|| context.into()),
        parameters: volume.parameters.into(),
        kind: volume.kind,
        needs: volume.needs.into(),
        rounding: Bytes(volume.rounding_bytes),
        created_unix_nanos: volume.created_unix_nanos,
        claim: volume.claim,
        cluster: volume.cluster,
        source: volume.source.parse().ok(),
        group: volume.group.parse().ok().map(|id| Group { id, name: volume.group_name }.into()),
        deleted: deleted.map(Box::new),
        cost: (volume.pause_micros.is_some() || volume.booked_bytes.is_some())
            .then(|| SnapshotCost { pause_micros: volume.pause_micros, booked: volume.booked_bytes.map(Bytes) }.into()),
        is_temporary: volume.temporary,
        is_untouched: volume.untouched,
        is_condemned: volume.condemned,
        is_only_copying: volume.only_copying,
        problems: Problems {
            message: if volume.only_copying { String::new() } else { volume.problem },
            reasons: volume.ailments.into_iter().map(WireReason).collect(),
        },
    }
}

impl From<VolumeReport> for berth::Volume {
    fn from(report: VolumeReport) -> Self {
        let custody = report.context.as_deref().map(|context| berth::Custody {
            generation: report.generation.0,
            arriving: report.is_incoming(),
            leaving: report.sealed_for().map(Into::into),
            version: report.version.map(|version| version.0),
            context: context.clone(),
        });
        let only_copying = report.is_only_copying && report.problems.message.is_empty();
        let copying = report.progress().map(Into::into);
        let (group, group_name) = report.group.map(|group| (group.id.into(), group.name)).unwrap_or_default();
        Self {
            id: report.id.into(),
            name: report.name.map(|name| name.as_str().into()).unwrap_or_default(),
            node: report.recorded_node.to_string(),
            pool: report.pool.to_string(),
            size_bytes: report.size.0,
            kind: report.kind,
            parameters: Arc::unwrap_or_clone(report.parameters),
            problem: if only_copying { "it is still being copied".into() } else { report.problems.message },
            created_unix_nanos: report.created_unix_nanos,
            claim: report.claim,
            source: report.source.map(String::from).unwrap_or_default(),
            copying,
            temporary: report.is_temporary,
            custody,
            cluster: report.cluster,
            untouched: report.is_untouched,
            condemned: report.is_condemned,
            deleted: report.deleted.map(|it| berth::Deleted {
                was: it.was.map(String::from).unwrap_or_default(),
                cause: it.cause,
                since_unix_seconds: it.since_unix_seconds,
                until_unix_seconds: it.until_unix_seconds,
                is_old_copy: it.is_old_copy,
            }),
            destination: String::new(),
            ailments: report.problems.reasons.into_iter().map(|reason| reason.0).collect(),
            needs: report.needs.into(),
            rounding_bytes: report.rounding.0,
            group,
            group_name,
            only_copying,
            pause_micros: report.cost.as_ref().and_then(|cost| cost.pause_micros),
            booked_bytes: report.cost.and_then(|cost| cost.booked).map(|size| size.0),
        }
    }
}

impl berth::Volume {
    pub fn is_arriving(&self) -> bool {
        self.custody.as_ref().is_some_and(|custody| custody.arriving)
    }
}

fn pool_report(node: &Location, pool: berth::Pool) -> Option<PoolReport> {
    Some(PoolReport {
        node: node.clone(),
        name: pool.name.parse().ok()?,
        problem: Some(pool.problem.clone()).filter(|problem| !problem.is_empty()),
        available_thick: Bytes(pool.available_thick_bytes),
        available_thin: Bytes(pool.available_thin_bytes),
        sector_sizes: match pool.kernel {
            Some(_) => Some(pool.sector_sizes.iter().copied().map(SectorSize).collect()),
            // An agent of the first release gives every file the same, and does not say what its disks have.
            None => (pool.kind == "dir" && pool.problem.is_empty()).then(|| vec![SectorSize::OF_LOOPS]),
        },
        kernel: pool.kernel.map(Into::into),
        figures: PoolFigures(pool),
    })
}

impl From<PoolReport> for berth::Pool {
    fn from(report: PoolReport) -> Self {
        Self {
            problem: report.problem.unwrap_or_default(),
            available_thick_bytes: report.available_thick.0,
            available_thin_bytes: report.available_thin.0,
            ..report.figures.0
        }
    }
}

impl From<Progress> for berth::Progress {
    fn from(progress: Progress) -> Self {
        Self { done_bytes: progress.done.0, total_bytes: progress.total.0 }
    }
}

impl From<Reason> for WireReason {
    fn from(reason: Reason) -> Self {
        Self(reason.into())
    }
}

impl From<Reason> for berth::Ailment {
    fn from(reason: Reason) -> Self {
        use Reason::*;
        let status = match reason {
            DataTruncated => VolumeHealthErrorType::DataLoss,
            NodeUnreachable | PoolUnavailable | RecordDamaged | DataUnreachable | CopyStopped | Sealed
            | FilesystemDamaged => VolumeHealthErrorType::Inaccessible,
            FilesystemFault | SpaceNotReserved | PoolFull | LimitsNotInForce | NameClash | Conflict => {
                VolumeHealthErrorType::Degraded
            }
        };
        Self { status: status.into(), reason: format!("{reason:?}") }
    }
}

impl From<&Owner> for berth::Title {
    fn from(owner: &Owner) -> Self {
        Self { node: owner.node.to_string(), generation: owner.generation.0 }
    }
}

impl From<berth::Title> for Owner {
    fn from(owner: berth::Title) -> Self {
        Self { node: Location::of(&owner.node), generation: Generation(owner.generation) }
    }
}

impl From<KernelVersion> for berth::KernelVersion {
    fn from(KernelVersion(major, minor): KernelVersion) -> Self {
        Self { major, minor }
    }
}

impl From<berth::KernelVersion> for KernelVersion {
    fn from(version: berth::KernelVersion) -> Self {
        Self(version.major, version.minor)
    }
}

impl From<Needs> for Option<berth::Needs> {
    fn from(needs: Needs) -> Self {
        let sector_size = needs.sector_size.map_or(0, |size| size.0);
        (needs != Needs::default())
            .then(|| berth::Needs { sector_size, oldest_kernel: needs.oldest_kernel.map(Into::into) })
    }
}

impl From<Option<berth::Needs>> for Needs {
    fn from(needs: Option<berth::Needs>) -> Self {
        let berth::Needs { sector_size, oldest_kernel } = needs.unwrap_or_default();
        Self {
            sector_size: (sector_size > 0).then_some(SectorSize(sector_size)),
            oldest_kernel: oldest_kernel.map(Into::into),
        }
    }
}

#[cfg(test)]
mod tests;
