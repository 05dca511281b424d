//! The CSI GroupController service, of one node and of a cluster.

use tonic::Request;

use crate::{
    cluster::Link,
    node::{GroupSnapshot, NodeError},
    proto::berth,
    proto::csi::{
        self,
        group_controller_client::GroupControllerClient,
        group_controller_server::GroupController,
        group_controller_service_capability::{Rpc, Type, rpc},
    },
    rpc::{
        Calls, Local, Routed, backups,
        call::Reply,
        reply,
        request::{self, RequestError},
        status::Refusal,
    },
    store::BackupReport,
    volume::{BackupGroupId, BackupId, IdType, SnapshotParameters, VolumeId, VolumeName},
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

/// `None` for the id of anything but a group in a store.
fn parse_backups(id: &str, members: &[String]) -> Result<Option<(BackupGroupId, Vec<BackupId>)>, Refusal> {
    let Ok(group) = id.parse() else { return Ok(None) };
    let parsed = members.iter().map(|member| member.parse().ok()).collect::<Option<Vec<_>>>();
    Ok(Some((group, parsed.filter(|parsed| parsed.len() <= MOST_MEMBERS).ok_or(NodeError::OtherMembers)?)))
}

fn describe(group: GroupSnapshot) -> Option<csi::VolumeGroupSnapshot> {
    of_members(group.members.iter().map(|member| reply::record(member)))
}

fn of_members(members: impl IntoIterator<Item = berth::Volume>) -> Option<csi::VolumeGroupSnapshot> {
    let snapshots: Vec<_> = members.into_iter().map(reply::snapshot).collect();
    Some(csi::VolumeGroupSnapshot {
        group_snapshot_id: snapshots.first()?.group_snapshot_id.clone(),
        creation_time: snapshots.first()?.creation_time,
        ready_to_use: snapshots.iter().all(|member| member.ready_to_use),
        snapshots,
    })
}

/// `found` are the members that `group` has, and `named` those that the caller expects.
fn describe_backups(
    group: &BackupGroupId,
    found: Vec<BackupReport>,
    named: &[BackupId],
) -> Result<csi::GetVolumeGroupSnapshotResponse, Refusal> {
    let count = found.first().and_then(|it| Some(it.backup.as_ref()?.group.as_ref()?.members));
    let count =
        count.filter(|_| found.iter().all(|it| it.unix_nanos() > 0)).ok_or(NodeError::NotFound(IdType::Group))?;
    BackupReport::members_to_delete(group, &found, named).ok_or(NodeError::OtherMembers)?;
    if found.len() < count {
        return Err(NodeError::BackupFailed("a part of the group has been lost or deleted".into()).into());
    }
    Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot: of_members(found.into_iter().map(backups::report)) })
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
            if let Some(backup) = request::backup(&name, &sources, &parameters, true) {
                let members = self.node.back_up(&backup).await?.into_iter().map(backups::report);
                return Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot: of_members(members) });
            }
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
            if let Some((group, members)) = parse_backups(&asked.group_snapshot_id, &asked.snapshot_ids)? {
                self.node.delete_backup_group(&group, &members).await?;
            } else if let Some((id, members)) = parse_group(&asked.group_snapshot_id, &asked.snapshot_ids)? {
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
            let asked = call.get_ref();
            if let Some((group, members)) = parse_backups(&asked.group_snapshot_id, &asked.snapshot_ids)? {
                return describe_backups(&group, self.node.backup_group(&group).await?, &members);
            }
            let (id, members) = parse_get(asked)?;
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
            let (name, sources, parameters) = parse_create(asked)?;
            let backup = request::backup(&name, &sources, &parameters, true);
            // Whoever has the name judges whether the sources are the same.
            let taken = self.cluster.directory().group_named(&name);
            let mut links = std::collections::BTreeMap::new();
            for id in taken.map_or(sources, |member| vec![member]) {
                match self.locate(id).await {
                    Ok(link) => links.insert(link.node.to_string(), link),
                    Err(error) => {
                        let group_snapshot = of_members(self.ready_backups(backup, error).await?);
                        return Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot });
                    }
                };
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
            let Some(link) = self.link_to_delete(asked).await? else {
                return Ok(csi::DeleteVolumeGroupSnapshotResponse {});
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
            let link = match parse_backups(&asked.group_snapshot_id, &asked.snapshot_ids)? {
                Some((group, members)) => match self.link_to_backups(&group.store, &members)? {
                    Some(link) => link,
                    None => {
                        return describe_backups(
                            &group,
                            self.stores.get(&group.store)?.members(&group).await?,
                            &members,
                        );
                    }
                },
                None => {
                    parse_get(asked).and_then(|(id, members)| Ok(self.cluster.route(routing_id(id, &members))?))?
                }
            };
            Ok(link.ask(GroupControllerClient::new(link.channel()).get_volume_group_snapshot(asked.clone())).await?)
        };
        self.calls.read("GetVolumeGroupSnapshot", &asked.group_snapshot_id, work).await
    }
}

impl Routed {
    /// `None` if nothing is left for a node to do.
    async fn link_to_delete(&self, asked: &csi::DeleteVolumeGroupSnapshotRequest) -> Result<Option<Link>, Refusal> {
        if let Some((group, named)) = parse_backups(&asked.group_snapshot_id, &asked.snapshot_ids)? {
            self.write_off_unsent(&named).await?;
            let link = self.link_to_backups(&group.store, &named)?;
            if link.is_none() {
                let store = self.stores.get(&group.store)?;
                let members = BackupReport::members_to_delete(&group, &store.members(&group).await?, &named);
                for member in members.ok_or(NodeError::OtherMembers)? {
                    store.delete(&member, ()).await?;
                }
            }
            return Ok(link);
        }
        let Some((id, members)) = parse_group(&asked.group_snapshot_id, &asked.snapshot_ids)? else { return Ok(None) };
        match (self.cluster.route(routing_id(id, &members)), &self.kubernetes) {
            (Err(_), Some(kubernetes)) if kubernetes.ownership.write_off_group_if_lost(id).await? => Ok(None),
            (link, _) => Ok(Some(link?)),
        }
    }
}

/// Nodes report the members, and so where a disk has been moved to.
fn routing_id(group: VolumeId, members: &[VolumeId]) -> VolumeId {
    members.iter().copied().find(|member| member.node_digest() == group.node_digest()).unwrap_or(group)
}
