//! Reclaims what has leaked. Every doubt counts in favour of the data.

mod census;
mod lease;
mod survey;

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ObjectReference};
use kube::{Api, Resource, ResourceExt};
use lease::Election;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use survey::{Finding, Verdict};

use super::{
    ApiError, Kubernetes,
    events::Tone,
    meters::{Label, counters},
};
use crate::{
    cluster::{Credentials, Failure, Identity},
    linux,
    proto::berth::{self, sweeper_client::SweeperClient},
    volume::{Digest, VolumeId},
};

const SHORTEST_TERM: Duration = Duration::from_secs(3);
const REMINDER_PAUSE: Duration = Duration::from_secs(1800);
/// Keeps a preview under the size that clients accept.
const MOST_PREVIEWED: usize = 2000;

pub struct SweepOptions {
    /// Zero turns sweeps off.
    pub interval: Duration,
    pub grace: Duration,
    pub most_percent: u8,
    pub trashes_data: bool,
    /// Without the sweeper's identity, orphans are only reported.
    pub tls_dir: Option<PathBuf>,
}

type Labelled = Family<Label, Counter>;

pub struct Sweeper {
    sweeps: Labelled,
    reclaimed: Labelled,
    orphans: Gauge,
    halted: Gauge,
}

impl Sweeper {
    pub fn new(registry: &mut Registry) -> Self {
        let (sweeps, reclaimed) =
            (counters("outcome", &["done", "unknown", "halted"]), counters("action", &["erase", "trash"]));
        let (orphans, halted) = Default::default();
        let sweeper = Self { sweeps, reclaimed, orphans, halted };
        registry.register("sweeps", "Sweeps by outcome: done, unknown or halted", sweeper.sweeps.clone());
        registry.register("sweep_reclaimed", "Orphans by what was done: erase or trash", sweeper.reclaimed.clone());
        registry.register("sweep_orphans", "Orphans that the last whole sweep found", sweeper.orphans.clone());
        registry.register("sweep_halted", "1 while too many volumes look orphaned", sweeper.halted.clone());
        sweeper
    }
}

impl Kubernetes {
    pub(super) async fn keep_sweeping(self: Arc<Self>) {
        let interval = self.options.sweeps.interval;
        let Some(random) = linux::random::<16>().ok().filter(|_| !interval.is_zero()) else { return };
        let mut election = Election {
            leases: Api::namespaced(self.client.clone(), &self.options.namespace),
            name: format!("{}-sweeper", self.options.driver_name.to_lowercase()),
            candidate: format!("{}-{}", nix::unistd::gethostname().unwrap_or_default().display(), Digest::of(random)),
            term: (interval * 3).max(SHORTEST_TERM),
            seen: None,
        };
        let mut orphans = HashSet::new();
        loop {
            tokio::time::sleep(interval).await;
            // Only a whole sweep carries them on to the next.
            let (earlier, end) = (std::mem::take(&mut orphans), Instant::now() + election.term);
            let outcome = match election.stand().await {
                Ok(Some(lease)) => self.sweep(&lease, &earlier, &mut orphans, end).await,
                Ok(None) => {
                    self.sweeper.orphans.set(0);
                    self.sweeper.halted.set(0);
                    continue;
                }
                Err(error) => self.give_up(None, &error).await,
            };
            self.sweeper.sweeps.get_or_create(&[("outcome", outcome)]).inc();
        }
    }

    async fn give_up(&self, about: Option<&ObjectReference>, error: &ApiError) -> &'static str {
        let about = about.filter(|_| self.is_news("sweep unknown".into(), REMINDER_PAUSE));
        self.tell(about, Tone::Warning, "SweepUnknown", format!("Nothing is swept: {error}")).await;
        "unknown"
    }

    async fn sweep(
        &self,
        lease: &Lease,
        earlier: &HashSet<VolumeId>,
        orphans: &mut HashSet<VolumeId>,
        end: Instant,
    ) -> &'static str {
        let (about, floor) = (lease.object_ref(&()), lease.resource_version().and_then(|version| version.parse().ok()));
        let mut survey = match self.survey(floor.unwrap_or(u64::MAX)).await {
            Ok(survey) => survey,
            Err(error) => return self.give_up(Some(&about), &error).await,
        };
        survey.findings.retain(|finding| finding.verdict != Verdict::Keep);
        self.sweeper.orphans.set(survey.findings.len().try_into().unwrap_or(i64::MAX));
        self.sweeper.halted.set(survey.alarm.is_some().into());
        if let Some(alarm) = survey.alarm {
            let about = Some(&about).filter(|_| self.is_news("sweep halted".into(), REMINDER_PAUSE));
            self.tell(about, Tone::Warning, "SweepHalted", format!("Nothing is swept: {alarm}")).await;
            return "halted";
        }
        orphans.extend(survey.findings.iter().map(|finding| finding.id));
        for finding in survey.findings.iter().filter(|finding| earlier.contains(&finding.id)) {
            // Someone may have made an object for it since the lists were read.
            if Instant::now() < end && self.volumes.by_alias(&finding.volume.id).is_empty() {
                self.act_on(finding, &about).await;
            }
        }
        "done"
    }

    async fn act_on(&self, finding: &Finding, about: &ObjectReference) {
        let Finding { id, node, volume, verdict, evidence } = finding;
        let what = format!("The {} {:?} ({id}) on {node}", id.id_type(), volume.name);
        let left_because = match if *verdict == Verdict::Report {
            Err("it may have been kept on purpose".into())
        } else {
            self.order(finding).await
        } {
            Ok(false) => return,
            Ok(true) => {
                self.sweeper.reclaimed.get_or_create(&[("action", verdict.name())]).inc();
                let fate = if *verdict == Verdict::Erase { "is erased" } else { "is in the trash" };
                return self
                    .tell(Some(about), Tone::Normal, "OrphanReclaimed", format!("{what} {fate}: {evidence}"))
                    .await;
            }
            Err(why) => why,
        };
        if self.is_news(format!("orphan {id}"), REMINDER_PAUSE) {
            self.tell(
                Some(about),
                Tone::Warning,
                "OrphanFound",
                format!("{what} is an orphan: {evidence}. It is left: {left_because}"),
            )
            .await;
        }
    }

    /// False if it was gone already.
    async fn order(&self, Finding { id, node, volume, verdict, .. }: &Finding) -> Result<bool, Failure> {
        let dir = self.options.sweeps.tls_dir.clone().ok_or("the controller has no --sweeper-tls-dir")?;
        let credentials = tokio::task::spawn_blocking(move || Credentials::load(&dir, Identity::Sweeper)).await??;
        let link = self.cluster.directory().link(node)?;
        let link = link.as_other(&credentials).await?;
        let order = berth::ReclaimRequest {
            id: volume.id.clone(),
            generation: volume.generation().0,
            kind: volume.kind.clone(),
            cluster: volume.cluster.clone(),
            to_trash: *verdict == Verdict::Trash,
        };
        let title = self.reported_title(*id).filter(|_| volume.custody.is_some());
        let was_there = link.change(SweeperClient::new(link.channel()).reclaim(order)).await?.was_there;
        if let Some(title) = title.filter(|_| was_there) {
            self.retire_others(*id, &title, true).await;
        }
        Ok(was_there)
    }

    pub async fn preview_sweep(&self) -> berth::SweepPreview {
        match self.survey(0).await {
            Err(error) => berth::SweepPreview { halt: error.to_string(), ..Default::default() },
            Ok(mut survey) => {
                survey.findings.sort_by_key(|finding| finding.verdict == Verdict::Keep);
                let describe = |Finding { volume, verdict, evidence, .. }| berth::sweep_preview::Finding {
                    volume: Some(volume),
                    verdict: verdict.name().into(),
                    evidence,
                };
                let omitted = survey.findings.len().saturating_sub(MOST_PREVIEWED) as u64;
                let findings = survey.findings.into_iter().take(MOST_PREVIEWED).map(describe).collect();
                berth::SweepPreview { findings, omitted, halt: survey.alarm.unwrap_or_default() }
            }
        }
    }
}
