//! The CSI GroupController service, of one node and of a cluster.

use tonic::Request;

use crate::{
    node::{GroupSnapshot, NodeError},
    proto::csi::{
        self,
        group_controller_client::GroupControllerClient,
        group_controller_server::GroupController,
        group_controller_service_capability::{Rpc, Type, rpc},
    },
    rpc::{
        Calls, Local, Routed,
        call::Reply,
        reply,
        request::{self, RequestError},
        status::Refusal,
    },
    volume::{IdType, SnapshotParameters, VolumeId, VolumeName},
};

/// All are frozen for as long as it takes to cut all.
const MOST_MEMBERS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum GroupError {
    #[error("a group snapshot has at most {MOST_MEMBERS} volumes, and {0} are named; split the group")]
    TooLarge(usize),
    #[error("the volumes {0} and {1} have one name; delete the one that is not meant")]
    Namesakes(VolumeId, VolumeId),
    #[error("the write order cannot be kept, since the volumes lie on several nodes ({0}); bring them to one node")]
    SeveralNodes(String),
}

/// The name, and the sources in ascending order.
fn parse_create(
    asked: &csi::CreateVolumeGroupSnapshotRequest,
) -> Result<(VolumeName, Vec<VolumeId>, SnapshotParameters), Refusal> {
    let name = asked.name.parse().map_err(RequestError::Name)?;
    let parameters = match asked.source_volume_ids.len() {
        0 => return Err(RequestError::Missing("source_volume_ids").into()),
        count if count > MOST_MEMBERS => return Err(GroupError::TooLarge(count).into()),
        _ => SnapshotParameters::parse(&asked.parameters).map_err(RequestError::Parameter)?,
    };
    let mut sources = asked.source_volume_ids.iter().map(|id| request::id(id)).collect::<Result<Vec<_>, _>>()?;
    sources.sort();
    sources.dedup();
    match sources.array_windows().find(|[one, other]| one.name_digest() == other.name_digest()) {
        Some([one, other]) => Err(GroupError::Namesakes(*one, *other).into()),
        None => Ok((name, sources, parameters)),
    }
}

/// `None` for an id that Berth never issued.
fn parse_group(id: &str, members: &[String]) -> Result<Option<(VolumeId, Vec<VolumeId>)>, Refusal> {
    let Some(id) = VolumeId::parse_as(IdType::Group, request::required("group_snapshot_id", id)?) else {
        return Ok(None);
    };
    let parsed = members.iter().map(|member| VolumeId::parse_as(IdType::Snapshot, member)).collect::<Option<Vec<_>>>();
    Ok(Some((id, parsed.filter(|parsed| parsed.len() <= MOST_MEMBERS).ok_or(NodeError::OtherMembers)?)))
}

fn parse_get(asked: &csi::GetVolumeGroupSnapshotRequest) -> Result<(VolumeId, Vec<VolumeId>), Refusal> {
    Ok(parse_group(&asked.group_snapshot_id, &asked.snapshot_ids)?.ok_or(NodeError::NotFound(IdType::Group))?)
}

fn describe(group: GroupSnapshot) -> Option<csi::VolumeGroupSnapshot> {
    let snapshots: Vec<_> = group.members.iter().map(|member| reply::snapshot(reply::record(member))).collect();
    Some(csi::VolumeGroupSnapshot {
        group_snapshot_id: group.id.into(),
        creation_time: snapshots.first()?.creation_time,
        ready_to_use: snapshots.iter().all(|member| member.ready_to_use),
        snapshots,
    })
}

async fn capabilities(calls: &Calls) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
    let only = Type::Rpc(Rpc { r#type: rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into() });
    let capabilities = vec![csi::GroupControllerServiceCapability { r#type: Some(only) }];
    calls
        .read("GroupControllerGetCapabilities", "", async {
            Ok(csi::GroupControllerGetCapabilitiesResponse { capabilities })
        })
        .await
}

#[tonic::async_trait]
impl GroupController for Local {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<csi::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
        capabilities(&self.calls).await
    }

    async fn create_volume_group_snapshot(
        &self,
        call: Request<csi::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::CreateVolumeGroupSnapshotResponse> {
        let work = async {
            let (name, sources, parameters) = parse_create(call.get_ref())?;
            Ok(csi::CreateVolumeGroupSnapshotResponse {
                group_snapshot: describe(self.node.create_group(name, sources, parameters).await?),
            })
        };
        self.calls.change("CreateVolumeGroupSnapshot", &call.get_ref().name, work).await
    }

    async fn delete_volume_group_snapshot(
        &self,
        call: Request<csi::DeleteVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::DeleteVolumeGroupSnapshotResponse> {
        let asked = call.get_ref();
        let work = async {
            if let Some((id, members)) = parse_group(&asked.group_snapshot_id, &asked.snapshot_ids)? {
                self.node.exclusively(id, move |lock| lock.delete_group(id, &members)).await?;
            }
            Ok(csi::DeleteVolumeGroupSnapshotResponse {})
        };
        self.calls.change("DeleteVolumeGroupSnapshot", &asked.group_snapshot_id, work).await
    }

    async fn get_volume_group_snapshot(
        &self,
        call: Request<csi::GetVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::GetVolumeGroupSnapshotResponse> {
        let work = async {
            let (id, members) = parse_get(call.get_ref())?;
            let group = self.node.inspect("the state", Some(id), move |node| node.group(id, &members)).await?;
            Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot: describe(group) })
        };
        self.calls.read("GetVolumeGroupSnapshot", &call.get_ref().group_snapshot_id, work).await
    }
}

#[tonic::async_trait]
impl GroupController for Routed {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<csi::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
        capabilities(&self.calls).await
    }

    async fn create_volume_group_snapshot(
        &self,
        call: Request<csi::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::CreateVolumeGroupSnapshotResponse> {
        let asked = call.get_ref();
        let work = async {
            let (name, sources, _) = parse_create(asked)?;
            // Whoever has the name judges whether the sources are the same.
            let taken = self.cluster.directory().group_named(&name);
            let mut links = std::collections::BTreeMap::new();
            for id in taken.map_or(sources, |member| vec![member]) {
                let link = self.locate(id).await?;
                links.insert(link.node.to_string(), link);
            }
            let nodes = links.keys().cloned().collect::<Vec<_>>().join(", ");
            let link = links.pop_first().filter(|_| links.is_empty()).ok_or(GroupError::SeveralNodes(nodes))?.1;
            Ok(link
                .change(GroupControllerClient::new(link.channel()).create_volume_group_snapshot(asked.clone()))
                .await?)
        };
        self.calls.change("CreateVolumeGroupSnapshot", &asked.name, work).await
    }

    async fn delete_volume_group_snapshot(
        &self,
        call: Request<csi::DeleteVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::DeleteVolumeGroupSnapshotResponse> {
        let asked = call.get_ref();
        let work = async {
            let Some((id, members)) = parse_group(&asked.group_snapshot_id, &asked.snapshot_ids)? else {
                return Ok(csi::DeleteVolumeGroupSnapshotResponse {});
            };
            let link = match (self.cluster.route(routing_id(id, &members)), &self.kubernetes) {
                (Err(_), Some(kubernetes)) if kubernetes.ownership.write_off_group_if_lost(id).await? => {
                    return Ok(csi::DeleteVolumeGroupSnapshotResponse {});
                }
                (link, _) => link?,
            };
            Ok(link
                .change(GroupControllerClient::new(link.channel()).delete_volume_group_snapshot(asked.clone()))
                .await?)
        };
        self.calls.change("DeleteVolumeGroupSnapshot", &asked.group_snapshot_id, work).await
    }

    async fn get_volume_group_snapshot(
        &self,
        call: Request<csi::GetVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::GetVolumeGroupSnapshotResponse> {
        let asked = call.get_ref();
        let work = async {
            let (id, members) = parse_get(asked)?;
            let link = self.cluster.route(routing_id(id, &members))?;
            Ok(link.ask(GroupControllerClient::new(link.channel()).get_volume_group_snapshot(asked.clone())).await?)
        };
        self.calls.read("GetVolumeGroupSnapshot", &asked.group_snapshot_id, work).await
    }
}

/// Nodes report the members, and so where a disk has been moved to.
fn routing_id(group: VolumeId, members: &[VolumeId]) -> VolumeId {
    members.iter().copied().find(|member| member.node_digest() == group.node_digest()).unwrap_or(group)
}
