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
    node::{NodeError, examine_stores},
    proto::berth::{self, admin_server::Admin},
    volume::{IdType, Location, Secrets},
};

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
        self.calls.change("Admin.CheckStore", "", backups::check(&self.node.backups.stores, call.get_ref())).await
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
            let node = &call.get_ref().node;
            if !node.is_empty() && Location::of(node) != self.node.location {
                return Err(NodeError::Elsewhere.into());
            }
            let name = call.get_ref().name.parse().map_err(RequestError::Parameter)?;
            Ok(reply::pool(&self.node.location, self.node.concurrently(move |node| node.forget_pool(&name)).await?))
        };
        self.calls.change("Admin.ForgetPool", "", work).await
    }
}
