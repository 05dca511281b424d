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
use kube::{Api, Client, Resource, ResourceExt};
use lease::Election;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use survey::Verdict;
pub use survey::{Finding, Survey};

use super::{
    ApiError,
    caches::Caches,
    events::Events,
    loss::Losses,
    meters::{Counters, counters},
    ownership::{Owners, highest_claim},
};
use crate::{
    cluster::{Cluster, Failure, VolumeReport},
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

pub struct Meters {
    sweeps: Counters,
    reclaimed: Counters,
    orphans: Gauge,
    halted: Gauge,
}

impl Meters {
    pub fn new(registry: &mut Registry) -> Self {
        let help = "Sweeps by outcome: done, unknown or halted";
        let sweeps = counters(registry, "sweeps", help, "outcome", &["done", "unknown", "halted"]);
        let help = "Orphans by what was done: erase or trash";
        let reclaimed = counters(registry, "sweep_reclaimed", help, "action", &["erase", "trash"]);
        let (orphans, halted) = (Gauge::default(), Gauge::default());
        registry.register("sweep_orphans", "Orphans that the last whole sweep found", orphans.clone());
        registry.register("sweep_halted", "1 while too many volumes look orphaned", halted.clone());
        Self { sweeps, reclaimed, orphans, halted }
    }
}

pub struct Sweeper {
    pub(super) client: Client,
    pub(super) cluster: Arc<Cluster>,
    pub(super) caches: Arc<Caches>,
    pub(super) owners: Arc<Owners>,
    pub(super) losses: Arc<Losses>,
    pub(super) events: Arc<Events>,
    pub(super) options: SweepOptions,
    pub(super) meters: Meters,
}

impl Sweeper {
    /// The two names are those of its Lease.
    pub(super) async fn run(self: Arc<Self>, namespace: String, driver_name: String) {
        let interval = self.options.interval;
        let Some(random) = linux::random::<16>().ok().filter(|_| !interval.is_zero()) else { return };
        let mut election = Election {
            leases: Api::namespaced(self.client.clone(), &namespace),
            name: format!("{}-sweeper", driver_name.to_lowercase()),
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
                    self.meters.orphans.set(0);
                    self.meters.halted.set(0);
                    continue;
                }
                Err(error) => self.give_up(None, &error).await,
            };
            self.meters.sweeps.get_or_create(&[("outcome", outcome)]).inc();
        }
    }

    async fn give_up(&self, about: Option<&ObjectReference>, error: &ApiError) -> &'static str {
        let about = about.filter(|_| self.events.is_news("sweep unknown".into(), REMINDER_PAUSE));
        self.events.warn(about, "SweepUnknown", format!("Nothing is swept: {error}")).await;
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
        self.meters.orphans.set(survey.findings.len().try_into().unwrap_or(i64::MAX));
        self.meters.halted.set(survey.alarm.is_some().into());
        if let Some(alarm) = survey.alarm {
            let about = Some(&about).filter(|_| self.events.is_news("sweep halted".into(), REMINDER_PAUSE));
            self.events.warn(about, "SweepHalted", format!("Nothing is swept: {alarm}")).await;
            return "halted";
        }
        orphans.extend(survey.findings.iter().map(|finding| finding.volume.id));
        for finding in survey.findings.iter().filter(|finding| earlier.contains(&finding.volume.id)) {
            // Someone may have made an object for it since the lists were read.
            if Instant::now() < end && self.caches.volumes.by_alias(&finding.volume.id.to_string()).is_empty() {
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
                    self.meters.reclaimed.get_or_create(&[("action", verdict.name())]).inc();
                    let fate = if *fate == Tombstone::Erase { "is erased" } else { "is in the trash" };
                    let message = format!("{what} {fate}: {evidence}");
                    return self.events.note(Some(about), "OrphanReclaimed", message).await;
                }
                Err(why) => why,
            },
            Verdict::Keep(_) | Verdict::Report => "it may have been kept on purpose".into(),
        };
        if self.events.is_news(format!("orphan {id}"), REMINDER_PAUSE) {
            self.events
                .warn(
                    Some(about),
                    "OrphanFound",
                    format!("{what} is an orphan: {evidence}. It is left: {left_because}"),
                )
                .await;
        }
    }

    /// False if it was gone already.
    async fn reclaim(&self, orphan: &VolumeReport, fate: Tombstone) -> Result<bool, Failure> {
        let dir = self.options.tls_dir.clone().ok_or("the controller has no --sweeper-tls-dir")?;
        let credentials = self.cluster.sweeper_credentials(dir).await?;
        let link = self.cluster.directory().link(&orphan.holder)?;
        let link = link.as_other(&credentials).await?;
        let owner = highest_claim(self.cluster.directory().copies(orphan.id)).filter(|_| !orphan.is_pinned());
        let was_there = link.reclaim(orphan, fate).await?;
        if let Some(owner) = owner.filter(|_| was_there) {
            self.owners.retire_remains(orphan.id, &owner).await;
        }
        Ok(was_there)
    }
}
