//! The Admin service of a cluster.

use tonic::Request;

use crate::rpc::{Routed, backups, call::Reply, catalogue::Catalogue, certificate, reply, request, status::Refusal};
use crate::{
    cluster::{Link, RouteError},
    kubernetes::{ApiError, EvacuationAction, EvacuationStep, Finding, Kubernetes, OwnershipError, Prepared, Survey},
    node::{Check, Level, NodeError, examine_stores},
    proto::berth::{self, admin_client::AdminClient, admin_server::Admin},
    volume::{IdType, Location, VolumeId, VolumeName},
};

/// Keeps a preview under the size that clients accept.
const MOST_PREVIEWED: usize = 2000;

fn preview(survey: Result<Survey, ApiError>) -> berth::SweepPreview {
    let Survey { mut findings, alarm } =
        survey.unwrap_or_else(|error| Survey { findings: Vec::new(), alarm: Some(error.to_string()) });
    findings.sort_by_key(|finding| !finding.is_orphan());
    let describe = |finding: Finding| berth::sweep_preview::Finding {
        verdict: finding.verdict.name().into(),
        evidence: finding.evidence(),
        volume: Some(finding.volume.into()),
    };
    let omitted = findings.len().saturating_sub(MOST_PREVIEWED) as u64;
    let findings = findings.into_iter().take(MOST_PREVIEWED).map(describe).collect();
    berth::SweepPreview { findings, omitted, halt: alarm.unwrap_or_default() }
}

fn evacuation_step(step: EvacuationStep) -> berth::evacuation_plan::Step {
    use berth::evacuation_plan::{Action, Step};
    let (action, to, reason) = match step.action {
        EvacuationAction::Copy(to) => (Action::Copy, Some(to), String::new()),
        EvacuationAction::Wait(to, why) => (Action::Wait, to, why.into()),
        EvacuationAction::Leave(why) => (Action::Leave, None, why.into()),
        EvacuationAction::Blocked(why) => (Action::Blocked, None, why),
    };
    let (volumes, to) =
        (step.copies.into_iter().map(Into::into).collect(), to.map(|to| to.to_string()).unwrap_or_default());
    Step { action: action.into(), volumes, pods: step.pods, to, reason }
}

impl Routed {
    fn kubernetes(&self) -> Result<&Kubernetes, RouteError> {
        self.kubernetes.as_deref().ok_or(RouteError::OnlyWithKubernetes)
    }

    fn link_to(&self, node: &str) -> Result<Link, Refusal> {
        Ok(self.cluster.directory().link(&Location::of(request::required("node", node)?))?)
    }

    fn examine_conflicts(&self) -> Check {
        let conflicts = self.cluster.directory().conflicts();
        let finding = conflicts.first().map(|first| format!("{} in all, such as this {first}", conflicts.len()));
        let remedy = "If a pool was cloned, stop the clone's agent, empty that pool, start it and run `berth pool forget`. \
            For a volume that is not pinned, name the right node and a generation above both in its PersistentVolume's \
            annotations; the other copy then goes to the trash.";
        Check::new(
            "volume conflicts",
            finding.map_or(Ok("no volume is on two nodes".into()), Err),
            Level::Failure,
            remedy,
        )
    }

    /// The node knows only its own names.
    fn expect_free_name(&self, id: VolumeId, new_name: Option<VolumeName>) -> Result<(), Refusal> {
        let directory = self.cluster.directory();
        let kept = directory.volume(id).ok_or(RouteError::NotFound(IdType::Trash))?;
        let Some(deleted) = &kept.deleted else { return Ok(()) };
        let id_type = deleted.was.map_or(IdType::Volume, |was| was.id_type());
        let name = new_name.or_else(|| kept.name.clone().filter(|_| !deleted.is_old_copy));
        name.filter(|name| directory.named(id_type, name).is_some())
            .map_or(Ok(()), |name| Err(NodeError::NameTaken(name).into()))
    }
}

#[tonic::async_trait]
impl Admin for Routed {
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
        let asked = call.get_ref();
        let work = async {
            let (id, new_name) = request::undelete(asked)?;
            self.expect_free_name(id, new_name)?;
            let link = self.cluster.route(id)?;
            Ok(link.change(AdminClient::new(link.channel()).undelete(asked.clone())).await?)
        };
        self.calls.change("Admin.Undelete", &asked.id, work).await
    }

    async fn purge(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::Done> {
        let asked = call.get_ref();
        let work = async {
            let link = self.cluster.route(request::purged(&asked.volume)?)?;
            Ok(link.change(AdminClient::new(link.channel()).purge(asked.clone())).await?)
        };
        self.calls.change("Admin.Purge", &asked.volume, work).await
    }

    async fn check_volume(&self, call: Request<berth::CheckRequest>) -> Reply<berth::FilesystemReport> {
        let asked = call.get_ref();
        let work = async {
            let link = self.locate(request::id(&asked.volume)?).await?;
            Ok(link.change(AdminClient::new(link.channel()).check_volume(asked.clone())).await?)
        };
        self.calls.change("Admin.CheckVolume", &asked.volume, work).await
    }

    async fn repair_volume(&self, call: Request<berth::RepairRequest>) -> Reply<berth::FilesystemReport> {
        let asked = call.get_ref();
        let work = async {
            let link = self.locate(request::id(&asked.volume)?).await?;
            Ok(link.change(AdminClient::new(link.channel()).repair_volume(asked.clone())).await?)
        };
        self.calls.change("Admin.RepairVolume", &asked.volume, work).await
    }

    async fn list_stores(&self, _: Request<berth::ListStoresRequest>) -> Reply<berth::ListStoresResponse> {
        self.calls
            .read("Admin.ListStores", "", async { Ok(berth::ListStoresResponse { names: self.store_names() }) })
            .await
    }

    async fn list_backups(&self, call: Request<berth::ListBackupsRequest>) -> Reply<berth::ListVolumesResponse> {
        let asked = call.get_ref();
        let work = async {
            match self.link_to_store(&backups::store_name(&asked.store)?)? {
                Some(link) => Ok(link.ask(AdminClient::new(link.channel()).list_backups(asked.clone())).await?),
                None => backups::list(&self.stores, asked).await,
            }
        };
        self.calls.read("Admin.ListBackups", "", work).await
    }

    async fn check_store(&self, call: Request<berth::CheckStoreRequest>) -> Reply<berth::StoreCheck> {
        let asked = call.get_ref();
        let work = async {
            let check = match self.link_to_store(&backups::store_name(&asked.store)?)? {
                Some(link) => link.ask(AdminClient::new(link.channel()).check_store(asked.clone())).await?,
                None => backups::check(&self.stores, asked).await?,
            };
            backups::describe_spoiled(&check, |id| async move { self.describe_backup(&id).await }).await;
            Ok(check)
        };
        self.calls.change("Admin.CheckStore", "", work).await
    }

    async fn move_volume(&self, call: Request<berth::MoveRequest>) -> Reply<berth::Done> {
        let berth::MoveRequest { volume, node } = call.get_ref();
        let work = async {
            let target = Location::of(request::required("node", node)?);
            self.kubernetes()?.ownership.move_unused(request::id(volume)?, &target).await?;
            Ok(berth::Done {})
        };
        self.calls.change("Admin.MoveVolume", volume, work).await
    }

    async fn prepare_move(&self, call: Request<berth::MoveRequest>) -> Reply<berth::PreparedMove> {
        let berth::MoveRequest { volume, node } = call.get_ref();
        let work = async {
            let target = Location::of(request::required("node", node)?);
            let Prepared { pods, one_pass_because } =
                self.kubernetes()?.standbys.prepare_move(request::id(volume)?, &target).await?;
            Ok(berth::PreparedMove { pods, one_pass_because: one_pass_because.unwrap_or_default() })
        };
        self.calls.change("Admin.PrepareMove", volume, work).await
    }

    async fn promote_volume(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::Done> {
        let volume = &call.get_ref().volume;
        let work =
            async { Ok(self.kubernetes()?.ownership.promote(request::id(volume)?).await.map(|()| berth::Done {})?) };
        self.calls.change("Admin.PromoteVolume", volume, work).await
    }

    async fn list_standbys(&self, call: Request<berth::ListVolumesRequest>) -> Reply<berth::ListVolumesResponse> {
        self.answer_admin_list("Admin.ListStandbys", IdType::Standby, call.get_ref()).await
    }

    async fn preview_sweep(&self, _: Request<berth::PreviewSweepRequest>) -> Reply<berth::SweepPreview> {
        self.calls
            .read("Admin.PreviewSweep", "", async { Ok(preview(self.kubernetes()?.sweeper.survey(0).await)) })
            .await
    }

    async fn plan_evacuation(&self, call: Request<berth::EvacuationRequest>) -> Reply<berth::EvacuationPlan> {
        let berth::EvacuationRequest { node, to } = call.get_ref();
        let work = async {
            let (node, to) = (request::required("node", node)?, (!to.is_empty()).then_some(to.as_str()));
            let (host, steps) = self.kubernetes()?.placer.plan_evacuation(node, to).await?;
            Ok(berth::EvacuationPlan {
                node: host.name.clone(),
                from: host.location.to_string(),
                steps: steps.into_iter().map(evacuation_step).collect(),
            })
        };
        self.calls.read("Admin.PlanEvacuation", node, work).await
    }

    async fn evacuate(&self, call: Request<berth::EvacuateRequest>) -> Reply<berth::Volume> {
        let berth::EvacuateRequest { id, from, to, retire } = call.get_ref();
        let work = async {
            let losses = &self.kubernetes()?.losses;
            let (from, to) =
                (Location::of(request::required("from", from)?), Location::of(request::required("to", to)?));
            let id = request::volume_or_snapshot(id)?;
            let is_away = !self.cluster.directory().reaches(&from);
            if *retire && is_away && losses.is_lost(from.digest()).await.map_err(OwnershipError::from)? {
                return Ok(self.cluster.evacuate_lost(id, &from, &to)?.into());
            }
            Ok(self.cluster.evacuate(id, &from, &to, *retire).await?.into())
        };
        self.calls.change("Admin.Evacuate", id, work).await
    }

    async fn forget_node(&self, call: Request<berth::ForgetNodeRequest>) -> Reply<berth::ListVolumesResponse> {
        let work = async {
            let node = Location::of(request::required("node", &call.get_ref().node)?);
            let given_up = match &self.kubernetes {
                Some(kubernetes) => kubernetes.losses.forget(&node).await?,
                None => self.cluster.forget(&node)?,
            };
            let volumes = given_up.into_iter().take(MOST_PREVIEWED).map(Into::into).collect();
            Ok(berth::ListVolumesResponse { volumes, next_token: String::new() })
        };
        self.calls.change("Admin.ForgetNode", &call.get_ref().node, work).await
    }

    async fn note_claim(&self, call: Request<berth::NoteClaimRequest>) -> Reply<berth::Done> {
        let work = async {
            // An undelete makes these objects with its caller's rights, so only the controller itself notes any.
            let (id, claim, _) = request::claim_note(call.get_ref())?;
            Ok(self.locate(id).await?.note_claim(id, claim, None).await.map(|()| berth::Done {})?)
        };
        self.calls.change("Admin.NoteClaim", &call.get_ref().volume, work).await
    }

    async fn list_usage(&self, call: Request<berth::ListUsageRequest>) -> Reply<berth::UsageList> {
        let ask = async |link: Link| {
            link.ask(AdminClient::new(link.channel()).list_usage(berth::ListUsageRequest::default())).await
        };
        let work = async {
            if !call.get_ref().node.is_empty() {
                return Ok(ask(self.link_to(&call.get_ref().node)?).await?);
            }
            let mut all = berth::UsageList::default();
            for (node, answer) in self.cluster.ask_all(ask).await {
                match answer {
                    Ok(its) => all.entries.extend(its.entries),
                    Err(why) => all.problems.push(format!("{node}: {why}")),
                }
            }
            Ok(all)
        };
        self.calls.read("Admin.ListUsage", "", work).await
    }

    async fn remove_disk(&self, call: Request<berth::RemoveDiskRequest>) -> Reply<berth::DiskRemoval> {
        let asked = call.get_ref();
        let work = async {
            let link = self.link_to(&asked.node)?;
            Ok(link.change(AdminClient::new(link.channel()).remove_disk(asked.clone())).await?)
        };
        self.calls.read("Admin.RemoveDisk", &asked.disk, work).await
    }

    async fn list_pools(&self, _: Request<berth::ListPoolsRequest>) -> Reply<berth::ListPoolsResponse> {
        let work = async {
            let unheard = self.cluster.unheard_peers().into_iter();
            let unheard = unheard.map(|(node, problem)| berth::Pool { node, problem, ..Default::default() });
            Ok(berth::ListPoolsResponse {
                pools: self.cluster.pools().into_iter().map(Into::into).chain(unheard).collect(),
            })
        };
        self.calls.read("Admin.ListPools", "", work).await
    }

    /// A node that does not answer gets one row, with the reason.
    async fn list_disks(&self, _: Request<berth::ListDisksRequest>) -> Reply<berth::ListDisksResponse> {
        let work = async {
            let answers = self.cluster.ask_all(async |link| {
                link.ask(AdminClient::new(link.channel()).list_disks(berth::ListDisksRequest {})).await
            });
            let rows = |(node, answer): (_, Result<berth::ListDisksResponse, _>)| {
                answer.map_or_else(|reason| vec![berth::Disk { node, reason, ..Default::default() }], |it| it.disks)
            };
            Ok(berth::ListDisksResponse { disks: answers.await.into_iter().flat_map(rows).collect() })
        };
        self.calls.read("Admin.ListDisks", "", work).await
    }

    async fn list_traffic(&self, _: Request<berth::ListTrafficRequest>) -> Reply<berth::TrafficList> {
        let work = async {
            let (mut all, ask) = (berth::TrafficList::default(), async |link: Link| {
                link.ask(AdminClient::new(link.channel()).list_traffic(berth::ListTrafficRequest {})).await
            });
            for (node, answer) in self.cluster.ask_all(ask).await {
                match answer {
                    Ok(its) => all.entries.extend(its.entries),
                    Err(why) => all.problems.push(format!("{node}: {why}")),
                }
            }
            Ok(all)
        };
        self.calls.read("Admin.ListTraffic", "", work).await
    }

    async fn examine(&self, _: Request<berth::ExamineRequest>) -> Reply<berth::Examination> {
        let work = async {
            let mut checks = Vec::new();
            if let Some(kubernetes) = &self.kubernetes {
                checks.extend(kubernetes.examine().await.into_iter().map(|check| reply::check("controller", check)));
            }
            checks.push(reply::check("controller", self.examine_conflicts()));
            checks.push(reply::check("controller", certificate::examine(&self.cluster.credentials)));
            checks.push(reply::check("controller", Check::of_settings(&self.warnings)));
            checks.extend(examine_stores(&self.stores).await.into_iter().map(|it| reply::check("controller", it)));
            for (node, answer) in self
                .cluster
                .ask_all(async |link| {
                    link.ask(AdminClient::new(link.channel()).examine(berth::ExamineRequest {})).await
                })
                .await
            {
                let remedy = "Start its agent, open its port to the controller, and give both certificates of one authority. If it runs, look for a disk that hangs. If it is gone for good, run `berth forget NODE`.";
                let finding = answer.as_ref().map(|_| "its agent answers".into()).map_err(Clone::clone);
                checks.push(reply::check(&node, Check::new("peer", finding, Level::Failure, remedy)));
                checks.extend(answer.map(|its| its.checks).unwrap_or_default());
            }
            Ok(berth::Examination { checks })
        };
        self.calls.read("Admin.Examine", "", work).await
    }

    async fn forget_pool(&self, call: Request<berth::ForgetPoolRequest>) -> Reply<berth::Pool> {
        let asked = call.get_ref();
        let work = async {
            let link = self.link_to(&asked.node)?;
            Ok(link.change(AdminClient::new(link.channel()).forget_pool(asked.clone())).await?)
        };
        self.calls.change("Admin.ForgetPool", &asked.name, work).await
    }
}
