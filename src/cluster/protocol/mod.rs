//! The peer protocol as typed reports and calls. Nothing else below `rpc/` knows protobuf or gRPC's codes.

mod certificates;
mod conversions;
mod evacuation;
mod rounds;

use std::time::Duration;

use tonic::{Code, Response, Status, Streaming, transport::Channel};

pub use self::certificates::{Applicant, Application};
use self::conversions::{pool_report, volume_report};
use super::{
    Failure, Link, RouteError,
    link::{REVISION_HEADER, VERDICT_HEADER},
    reports::{Holding, Update, VolumeReport},
    root_cause,
};
use crate::{
    proto::{
        berth::{
            self, admin_client::AdminClient, agent_client::AgentClient, custodian_client::CustodianClient,
            sweeper_client::SweeperClient,
        },
        csi::{self, controller_client::ControllerClient, volume_capability},
    },
    volume::{
        AccessType, Bytes, CLUSTER_KEY, Generation, IdType, Location, Map, Owner, PoolName, StoreName, Tombstone,
        Version, VolumeId, VolumeName,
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
                    makes_rounds: message.makes_rounds,
                    stores: message.stores.iter().filter_map(|name| StoreName::parse("store", name).ok()).collect(),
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

fn offer(source: VolumeId, borrower: &VolumeName) -> berth::OfferRequest {
    berth::OfferRequest { source: source.into(), borrower: borrower.as_str().into(), ..Default::default() }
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

    /// A node shows its own certificate only to one that trusts its authority, as any with its own does.
    fn party(&self, other: &Self) -> Option<berth::Party> {
        let has_own_certificate = self.has_own_certificate && other.has_own_certificate;
        Some(berth::Party { node: self.node.to_string(), has_own_certificate })
    }

    fn issued_here(&self, ticket: berth::Ticket, reader: &Self) -> berth::Ticket {
        berth::Ticket { address: self.address.to_string(), source: self.party(reader), ..ticket }
    }

    pub async fn offer(
        &self,
        id: VolumeId,
        to: &VolumeName,
        resuming: Option<Version>,
        reader: &Self,
    ) -> Result<Ticket, RouteError> {
        let request =
            berth::OfferRequest { resuming: resuming.map(|it| it.0), reader: reader.party(self), ..offer(id, to) };
        Ok(Ticket(self.issued_here(self.ask(self.agent().offer(request)).await?, reader)))
    }

    pub async fn withdraw(&self, id: VolumeId, to: &VolumeName) -> Result<(), RouteError> {
        self.change(self.agent().withdraw(offer(id, to))).await.map(drop)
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

    pub async fn release(&self, id: VolumeId, owner: &Owner, reader: &Self) -> Result<Handover, RouteError> {
        let order = berth::Order { reader: reader.party(self), ..order(id, owner) };
        self.ask(self.handovers().release(order)).await.map(|handover| self.addressed(handover, reader))
    }

    fn addressed(&self, handover: berth::Handover, reader: &Self) -> Handover {
        Handover(berth::Handover {
            ticket: Some(self.issued_here(handover.ticket.unwrap_or_default(), reader)),
            ..handover
        })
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

#[cfg(test)]
mod tests;
