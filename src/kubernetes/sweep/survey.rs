//! Judges every volume and snapshot that has no object. It changes nothing.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use super::census::Census;
use crate::{
    kubernetes::{ApiError, Kubernetes},
    proto::berth::{self, admin_client::AdminClient},
    volume::{IdType, Location, VolumeId},
};

/// Such a volume is kept, and still counts towards the alarm.
const OUT_OF_REACH: &str = "its node is out of reach";
/// Such a volume is kept, and does not count: its object is expected to go.
const LOST: &str = "its node is lost";

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Keep,
    Report,
    Trash,
    Erase,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keep => "keep",
            Self::Report => "report",
            Self::Trash => "trash",
            Self::Erase => "erase",
        }
    }
}

pub struct Finding {
    pub id: VolumeId,
    pub node: Location,
    pub volume: berth::Volume,
    pub verdict: Verdict,
    pub evidence: String,
}

pub struct Survey {
    pub findings: Vec<Finding>,
    /// Set when so many are orphans that the API server's word is in doubt.
    pub alarm: Option<String>,
}

impl Kubernetes {
    pub(super) async fn survey(&self, floor: u64) -> Result<Survey, ApiError> {
        // Read each time, since etcd may have been emptied under a running controller.
        let identity = &self.read_identity().await?;
        // Taken before the lists, so that nothing is younger than they are.
        let all: Vec<_> = {
            let directory = self.cluster.directory();
            let all = [IdType::Volume, IdType::Snapshot]
                .into_iter()
                .flat_map(|id_type| directory.all(VolumeId::starting_at(id_type, None)));
            all.map(|(id, (_, volume))| (id, volume.cluster == *identity)).collect()
        };
        let with_snapshots = all.iter().any(|(id, is_ours)| *is_ours && id.id_type() == IdType::Snapshot);
        let census = Census::take(&self.client, floor, with_snapshots).await?;
        let mut findings: Vec<_> = all.iter().filter_map(|(id, _)| self.judge(*id, identity, &census)).collect();

        let all = all.len() - self.mark_lost(&mut findings).await?;
        let (orphans, most) = (
            findings.iter().filter(|it| it.verdict != Verdict::Keep || it.evidence == OUT_OF_REACH).count(),
            self.options.sweeps.most_percent,
        );
        let alarm = (orphans * 100 > all * usize::from(most)).then(|| {
            format!("{orphans} of {all} volumes and snapshots look orphaned, which is more than {most}%; if that is right, delete them by hand")
        });
        for finding in findings.iter_mut().filter(|it| it.verdict != Verdict::Keep && alarm.is_none()) {
            if let Some(why) = self.use_of(finding).await {
                (finding.verdict, finding.evidence) = (Verdict::Keep, why);
            }
        }
        Ok(Survey { findings, alarm })
    }

    /// Returns how many lie on nodes that are confirmed lost.
    async fn mark_lost(&self, findings: &mut [Finding]) -> Result<usize, ApiError> {
        let away: HashSet<_> =
            findings.iter().filter(|it| it.evidence == OUT_OF_REACH).map(|it| it.node.digest()).collect();
        for node in away {
            if self.is_lost(node).await? {
                let on_it = findings.iter_mut().filter(|it| it.evidence == OUT_OF_REACH && it.node.digest() == node);
                on_it.for_each(|finding| finding.evidence = LOST.into());
            }
        }
        Ok(findings.iter().filter(|it| it.evidence == LOST).count())
    }

    fn judge(&self, id: VolumeId, identity: &str, census: &Census) -> Option<Finding> {
        let (options, directory) = (&self.options.sweeps, self.cluster.directory());
        let (node, volume) = directory.volume(id).filter(|(_, volume)| !census.has_object_for(volume))?;
        let age =
            (SystemTime::UNIX_EPOCH + Duration::from_nanos(volume.created_unix_nanos)).elapsed().unwrap_or_default();
        let in_transfer = directory.copies(id).iter().any(|(_, copy)| copy.copying.is_some());
        let doubts = [
            (volume.name.is_empty(), "its record is unreadable"),
            (volume.temporary || in_transfer, "it is in transfer"),
            (directory.conflict(id).is_some(), "several nodes have it"),
            (volume.cluster.is_empty(), "it was made by hand"),
            (volume.cluster != identity, "it was made for another cluster"),
            (census.is_awaited(volume), "what it was made for still exists"),
            (age < options.grace, "it is younger than the grace period"),
            (directory.link(node).is_err(), OUT_OF_REACH),
        ];
        let (verdict, evidence) = match doubts.into_iter().find(|(holds, _)| *holds) {
            Some((_, why)) => (Verdict::Keep, why.into()),
            None => {
                let kind = if id.id_type() == IdType::Volume { "PersistentVolume" } else { "VolumeSnapshotContent" };
                let (verdict, data) = match volume.untouched {
                    true => (Verdict::Erase, "has never held data"),
                    false => (if options.trashes_data { Verdict::Trash } else { Verdict::Report }, "has held data"),
                };
                let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
                (verdict, format!("no {kind} has its id, it is {age} old, and it {data}"))
            }
        };
        Some(Finding { id, node: node.clone(), volume: volume.clone(), verdict, evidence })
    }

    async fn use_of(&self, finding: &Finding) -> Option<String> {
        if finding.id.id_type() != IdType::Volume {
            return None;
        }
        let link = self.cluster.directory().link(&finding.node);
        let detail = async {
            let link = link?;
            link.ask(AdminClient::new(link.channel()).get_volume(berth::GetVolumeRequest { volume: finding.id.into() }))
                .await
        };
        match detail.await {
            Ok(detail) => detail.mounts.first().map(|mount| format!("it is in use, at {:?}", mount.path)),
            Err(error) => Some(format!("its use is unknown: {error}")),
        }
    }
}
