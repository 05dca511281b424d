//! The Admin service of one node, which the `berth` client uses.

use tonic::Request;

use crate::rpc::{
    Local, backups,
    call::Reply,
    catalogue::Catalogue,
    certificate, reply,
    request::{self, RequestError},
};
use crate::{
    cluster::RouteError,
    node::{Checkup, NodeError, examine_stores},
    pool::{Removal, RemovalOrder},
    proto::berth::{self, admin_server::Admin},
    volume::{IdType, Location, Secrets},
};

impl Local {
    /// Empty is this one.
    fn expect_this_node(&self, node: &str) -> Result<(), NodeError> {
        (node.is_empty() || Location::of(node) == self.node.location).then_some(()).ok_or(NodeError::Elsewhere)
    }
}

#[tonic::async_trait]
impl Admin for Local {
    async fn list_volumes(&self, call: Request<berth::ListVolumesRequest>) -> Reply<berth::ListVolumesResponse> {
        self.answer_admin_list("Admin.ListVolumes", IdType::Volume, call.get_ref()).await
    }

    async fn get_volume(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::VolumeDetail> {
        self.answer_admin_get("Admin.GetVolume", IdType::Volume, &call.get_ref().volume).await
    }

    async fn list_snapshots(&self, call: Request<berth::ListVolumesRequest>) -> Reply<berth::ListVolumesResponse> {
        self.answer_admin_list("Admin.ListSnapshots", IdType::Snapshot, call.get_ref()).await
    }

    async fn get_snapshot(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::VolumeDetail> {
        self.answer_admin_get("Admin.GetSnapshot", IdType::Snapshot, &call.get_ref().volume).await
    }

    async fn list_deleted(&self, call: Request<berth::ListVolumesRequest>) -> Reply<berth::ListVolumesResponse> {
        self.answer_admin_list("Admin.ListDeleted", IdType::Trash, call.get_ref()).await
    }

    async fn undelete(&self, call: Request<berth::UndeleteRequest>) -> Reply<berth::Volume> {
        let work = async {
            let (id, name) = request::undelete(call.get_ref())?;
            Ok(reply::record(&*self.node.exclusively(id, move |lock| lock.stored(id)?.undelete(name)).await?))
        };
        self.calls.change("Admin.Undelete", &call.get_ref().id, work).await
    }

    async fn purge(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::Done> {
        let work = async {
            let id = request::purged(&call.get_ref().volume)?;
            self.node.exclusively(id, move |lock| lock.delete(id)).await?;
            Ok(berth::Done {})
        };
        self.calls.change("Admin.Purge", &call.get_ref().volume, work).await
    }

    async fn check_volume(&self, call: Request<berth::CheckRequest>) -> Reply<berth::FilesystemReport> {
        let work = async {
            let (id, secrets) = (request::id(&call.get_ref().volume)?, Secrets::parse(&call.get_ref().secrets));
            let report = self.node.exclusively(id, move |lock| lock.ready(id)?.check_filesystem(&secrets)).await?;
            Ok(reply::filesystem(report))
        };
        self.calls.change("Admin.CheckVolume", &call.get_ref().volume, work).await
    }

    async fn repair_volume(&self, call: Request<berth::RepairRequest>) -> Reply<berth::FilesystemReport> {
        let work = async {
            let (id, with_snapshot) = (request::id(&call.get_ref().volume)?, !call.get_ref().without_snapshot);
            let secrets = Secrets::parse(&call.get_ref().secrets);
            Ok(reply::filesystem(self.node.repair_filesystem(id, with_snapshot, secrets).await?))
        };
        self.calls.change("Admin.RepairVolume", &call.get_ref().volume, work).await
    }

    async fn list_stores(&self, _: Request<berth::ListStoresRequest>) -> Reply<berth::ListStoresResponse> {
        let names = self.node.backups.stores.names();
        self.calls.read("Admin.ListStores", "", async { Ok(berth::ListStoresResponse { names }) }).await
    }

    async fn list_backups(&self, call: Request<berth::ListBackupsRequest>) -> Reply<berth::ListVolumesResponse> {
        self.calls.read("Admin.ListBackups", "", backups::list(&self.node.backups.stores, call.get_ref())).await
    }

    async fn check_store(&self, call: Request<berth::CheckStoreRequest>) -> Reply<berth::StoreCheck> {
        let work = async {
            let check = backups::check(&self.node.backups.stores, call.get_ref()).await?;
            backups::describe_spoiled(&check, |id| async move { Ok(self.node.backup(&id).await?) }).await;
            Ok(check)
        };
        self.calls.change("Admin.CheckStore", "", work).await
    }

    async fn move_volume(&self, _: Request<berth::MoveRequest>) -> Reply<berth::Done> {
        self.calls.change("Admin.MoveVolume", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn prepare_move(&self, _: Request<berth::MoveRequest>) -> Reply<berth::PreparedMove> {
        self.calls.change("Admin.PrepareMove", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn promote_volume(&self, _: Request<berth::GetVolumeRequest>) -> Reply<berth::Done> {
        self.calls.change("Admin.PromoteVolume", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn list_standbys(&self, call: Request<berth::ListVolumesRequest>) -> Reply<berth::ListVolumesResponse> {
        self.answer_admin_list("Admin.ListStandbys", IdType::Standby, call.get_ref()).await
    }

    async fn preview_sweep(&self, _: Request<berth::PreviewSweepRequest>) -> Reply<berth::SweepPreview> {
        self.calls.read("Admin.PreviewSweep", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn plan_evacuation(&self, _: Request<berth::EvacuationRequest>) -> Reply<berth::EvacuationPlan> {
        self.calls.read("Admin.PlanEvacuation", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn evacuate(&self, _: Request<berth::EvacuateRequest>) -> Reply<berth::Volume> {
        self.calls.change("Admin.Evacuate", "", async { Err(RouteError::OnlyWithKubernetes.into()) }).await
    }

    async fn forget_node(&self, _: Request<berth::ForgetNodeRequest>) -> Reply<berth::ListVolumesResponse> {
        let refusal = RouteError::CannotForget("only a controller remembers nodes; run this against one");
        self.calls.change("Admin.ForgetNode", "", async { Err(refusal.into()) }).await
    }

    async fn note_claim(&self, call: Request<berth::NoteClaimRequest>) -> Reply<berth::Done> {
        let work = async {
            let (id, claim, objects) = request::claim_note(call.get_ref())?;
            self.node.exclusively(id, move |lock| lock.ready(id)?.note_claim(claim, objects)).await?;
            Ok(berth::Done {})
        };
        self.calls.change("Admin.NoteClaim", &call.get_ref().volume, work).await
    }

    async fn list_usage(&self, call: Request<berth::ListUsageRequest>) -> Reply<berth::UsageList> {
        let work = async {
            self.expect_this_node(&call.get_ref().node)?;
            let Checkup { volumes, copies, .. } = self.node.concurrently(|node| Ok(node.checkup())).await?;
            let entries = volumes.into_iter().chain(copies).map(|it| reply::usage(&self.node.location, it));
            Ok(berth::UsageList { entries: entries.collect(), problems: Vec::new() })
        };
        self.calls.read("Admin.ListUsage", "", work).await
    }

    async fn remove_disk(&self, call: Request<berth::RemoveDiskRequest>) -> Reply<berth::DiskRemoval> {
        let berth::RemoveDiskRequest { disk, node, cancel, only_watch } = call.into_inner();
        let order = match (cancel, only_watch) {
            (true, _) => RemovalOrder::Cancel,
            (_, true) => RemovalOrder::Watch,
            _ => RemovalOrder::Start,
        };
        let work = async {
            self.expect_this_node(&node)?;
            let which = request::required("disk", disk.trim())?.to_owned();
            let (path, left) =
                self.node.inspect("a removal", None, move |node| node.remove_disk(&which, order)).await?;
            let mut reply = berth::DiskRemoval { path: path.display().to_string(), ..Default::default() };
            if let Some((pool, Removal { remaining, obstacle })) = left {
                (reply.pool, reply.remaining_bytes) = (pool.to_string(), remaining.0);
                reply.obstacle = obstacle.unwrap_or_default();
            }
            Ok(reply)
        };
        self.calls.read("Admin.RemoveDisk", &disk, work).await
    }

    async fn list_pools(&self, _: Request<berth::ListPoolsRequest>) -> Reply<berth::ListPoolsResponse> {
        let work = async {
            let reports = self.node.concurrently(|node| Ok(node.pool_reports())).await?;
            let pools = reports.into_iter().map(|report| reply::pool(&self.node.location, report));
            Ok(berth::ListPoolsResponse { pools: pools.collect() })
        };
        self.calls.read("Admin.ListPools", "", work).await
    }

    async fn list_disks(&self, _: Request<berth::ListDisksRequest>) -> Reply<berth::ListDisksResponse> {
        let work = async {
            let verdicts = self.node.inspect("disks", None, |node| node.disks()).await?;
            let disks = verdicts.into_iter().map(|verdict| reply::disk(&self.node.location, verdict));
            Ok(berth::ListDisksResponse { disks: disks.collect() })
        };
        self.calls.read("Admin.ListDisks", "", work).await
    }

    async fn list_traffic(&self, _: Request<berth::ListTrafficRequest>) -> Reply<berth::TrafficList> {
        let work = async {
            let attached = self.node.concurrently(|node| Ok(node.traffic()?)).await?;
            Ok(berth::TrafficList { entries: attached.into_iter().map(reply::traffic).collect(), problems: Vec::new() })
        };
        self.calls.read("Admin.ListTraffic", "", work).await
    }

    async fn examine(&self, _: Request<berth::ExamineRequest>) -> Reply<berth::Examination> {
        let socket = self.socket.clone();
        let work = async {
            let of_node = self.node.concurrently(move |node| Ok(node.examine(&socket)));
            let (of_node, of_stores) = tokio::join!(of_node, examine_stores(&self.node.backups.stores));
            let of_certificate = self.identity.as_ref().map(|it| certificate::examine(&it.credentials));
            let checks = of_node?.into_iter().chain(of_stores).chain(of_certificate);
            Ok(berth::Examination {
                checks: checks.map(|check| reply::check(self.node.location.as_str(), check)).collect(),
            })
        };
        self.calls.read("Admin.Examine", "", work).await
    }

    async fn forget_pool(&self, call: Request<berth::ForgetPoolRequest>) -> Reply<berth::Pool> {
        let work = async {
            self.expect_this_node(&call.get_ref().node)?;
            let name = call.get_ref().name.parse().map_err(RequestError::Parameter)?;
            Ok(reply::pool(&self.node.location, self.node.concurrently(move |node| node.forget_pool(&name)).await?))
        };
        self.calls.change("Admin.ForgetPool", "", work).await
    }
}
