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
use survey::Verdict;
pub use survey::{Finding, Survey};

use super::{
    ApiError, Kubernetes,
    events::Tone,
    meters::{Label, counters},
};
use crate::{
    cluster::{Credentials, Failure, Identity, VolumeReport},
    linux,
    volume::{Digest, Tombstone, VolumeId},
};

const SHORTEST_TERM: Duration = Duration::from_secs(3);
const REMINDER_PAUSE: Duration = Duration::from_secs(1800);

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
        survey.findings.retain(Finding::is_orphan);
        self.sweeper.orphans.set(survey.findings.len().try_into().unwrap_or(i64::MAX));
        self.sweeper.halted.set(survey.alarm.is_some().into());
        if let Some(alarm) = survey.alarm {
            let about = Some(&about).filter(|_| self.is_news("sweep halted".into(), REMINDER_PAUSE));
            self.tell(about, Tone::Warning, "SweepHalted", format!("Nothing is swept: {alarm}")).await;
            return "halted";
        }
        orphans.extend(survey.findings.iter().map(|finding| finding.volume.id));
        for finding in survey.findings.iter().filter(|finding| earlier.contains(&finding.volume.id)) {
            // Someone may have made an object for it since the lists were read.
            if Instant::now() < end && self.volumes.by_alias(&finding.volume.id.to_string()).is_empty() {
                self.act_on(finding, &about).await;
            }
        }
        "done"
    }

    async fn act_on(&self, finding: &Finding, about: &ObjectReference) {
        let (Finding { volume, verdict }, id, evidence) = (finding, finding.volume.id, finding.evidence());
        let name = volume.name.as_ref().map_or("", |name| name.as_str());
        let what = format!("The {} {name:?} ({id}) on {}", id.id_type(), volume.holder);
        let left_because = match verdict {
            Verdict::Reclaim(fate) => match self.reclaim(volume, *fate).await {
                Ok(false) => return,
                Ok(true) => {
                    self.sweeper.reclaimed.get_or_create(&[("action", verdict.name())]).inc();
                    let fate = if *fate == Tombstone::Erase { "is erased" } else { "is in the trash" };
                    let message = format!("{what} {fate}: {evidence}");
                    return self.tell(Some(about), Tone::Normal, "OrphanReclaimed", message).await;
                }
                Err(why) => why,
            },
            Verdict::Keep(_) | Verdict::Report => "it may have been kept on purpose".into(),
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
    async fn reclaim(&self, orphan: &VolumeReport, fate: Tombstone) -> Result<bool, Failure> {
        let dir = self.options.sweeps.tls_dir.clone().ok_or("the controller has no --sweeper-tls-dir")?;
        let credentials = tokio::task::spawn_blocking(move || Credentials::load(&dir, Identity::Sweeper)).await??;
        let link = self.cluster.directory().link(&orphan.holder)?;
        let link = link.as_other(&credentials).await?;
        let owner = self.reported_title(orphan.id).filter(|_| !orphan.is_pinned());
        let was_there = link.reclaim(orphan, fate).await?;
        if let Some(owner) = owner.filter(|_| was_there) {
            self.retire_others(orphan.id, &owner, true).await;
        }
        Ok(was_there)
    }
}
