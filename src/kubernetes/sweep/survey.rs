//! Judges every volume and snapshot that has no object. It changes nothing.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use super::{Sweeper, census::Census};
use crate::{
    cluster::{RouteError, VolumeReport},
    kubernetes::{ApiError, identity},
    volume::{IdType, Tombstone, VolumeId},
};

/// Why something that has no object is kept.
#[derive(Debug, thiserror::Error)]
pub enum Doubt {
    #[error("its record is unreadable")]
    Unreadable,
    #[error("it is in transfer")]
    InTransfer,
    #[error("it belongs to a group snapshot")]
    InGroup,
    #[error("several nodes have it")]
    Conflict,
    #[error("it was made by hand")]
    MadeByHand,
    #[error("it was made for another cluster")]
    Foreign,
    #[error("what it was made for still exists")]
    Awaited,
    #[error("it is younger than the grace period")]
    Young,
    /// It still counts towards the alarm.
    #[error("its node is out of reach")]
    OutOfReach,
    /// It does not count at all: its object is expected to go.
    #[error("its node is lost")]
    NodeLost,
    #[error("it is in use, at {0:?}")]
    InUse(String),
    #[error("its use is unknown: {0}")]
    UseUnknown(RouteError),
}

pub enum Verdict {
    Keep(Doubt),
    Report,
    Reclaim(Tombstone),
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Keep(_) => "keep",
            Self::Report => "report",
            Self::Reclaim(Tombstone::Trash) => "trash",
            Self::Reclaim(Tombstone::Erase) => "erase",
        }
    }
}

pub struct Finding {
    pub volume: VolumeReport,
    pub verdict: Verdict,
}

fn age(volume: &VolumeReport) -> Duration {
    (SystemTime::UNIX_EPOCH + Duration::from_nanos(volume.created_unix_nanos)).elapsed().unwrap_or_default()
}

impl Finding {
    pub fn is_orphan(&self) -> bool {
        !matches!(self.verdict, Verdict::Keep(_))
    }

    fn is_out_of_reach(&self) -> bool {
        matches!(self.verdict, Verdict::Keep(Doubt::OutOfReach))
    }

    pub fn evidence(&self) -> String {
        if let Verdict::Keep(doubt) = &self.verdict {
            return doubt.to_string();
        }
        let kind =
            if self.volume.id.id_type() == IdType::Volume { "PersistentVolume" } else { "VolumeSnapshotContent" };
        let data = if self.volume.is_untouched { "has never held data" } else { "has held data" };
        let age = humantime::format_duration(Duration::from_secs(age(&self.volume).as_secs()));
        format!("no {kind} has its id, it is {age} old, and it {data}")
    }
}

pub struct Survey {
    pub findings: Vec<Finding>,
    /// Set when so many are orphans that the API server's word is in doubt.
    pub alarm: Option<String>,
}

impl Sweeper {
    /// `floor` is a revision that the API server is known to have reached.
    pub async fn survey(&self, floor: u64) -> Result<Survey, ApiError> {
        // Read each time, since etcd may have been emptied under a running controller.
        let identity = &identity::read(&self.client).await?;
        // Taken before the lists, so that nothing is younger than they are.
        let all: Vec<_> = {
            let directory = self.cluster.directory();
            let all = [IdType::Volume, IdType::Snapshot]
                .into_iter()
                .flat_map(|id_type| directory.all(VolumeId::starting_at(id_type, None)));
            // A backup's snapshot is its node's to keep or drop.
            let all = all.filter(|volume| volume.backups.as_ref().is_none_or(|it| it.serves.is_none()));
            all.map(|volume| (volume.id, volume.cluster == *identity)).collect()
        };
        let with_snapshots = all.iter().any(|(id, is_ours)| *is_ours && id.id_type() == IdType::Snapshot);
        let census = Census::take(&self.client, floor, with_snapshots).await?;
        let mut findings: Vec<_> = all.iter().filter_map(|(id, _)| self.judge(*id, identity, &census)).collect();

        let all = all.len() - self.mark_lost(&mut findings).await?;
        let orphans = findings.iter().filter(|it| it.is_orphan() || it.is_out_of_reach()).count();
        let most = self.options.most_percent;
        // One orphan is a leak and no sign of lost objects, however small the cluster.
        let alarm = (orphans * 100 > all * usize::from(most) && (orphans > 1 || most == 0)).then(|| {
            format!("{orphans} of {all} volumes and snapshots look orphaned, which is more than {most}%; if that is right, delete them by hand")
        });
        for finding in findings.iter_mut().filter(|it| it.is_orphan() && alarm.is_none()) {
            if let Some(doubt) = self.use_of(&finding.volume).await {
                finding.verdict = Verdict::Keep(doubt);
            }
        }
        Ok(Survey { findings, alarm })
    }

    /// Returns how many lie on nodes that are confirmed lost.
    async fn mark_lost(&self, findings: &mut [Finding]) -> Result<usize, ApiError> {
        let (mut away, mut count) = (HashMap::<_, Vec<_>>::new(), 0);
        for finding in findings.iter_mut().filter(|it| it.is_out_of_reach()) {
            away.entry(finding.volume.holder.digest()).or_default().push(finding);
        }
        for (node, on_it) in away {
            if self.losses.is_lost(node).await? {
                count += on_it.len();
                on_it.into_iter().for_each(|finding| finding.verdict = Verdict::Keep(Doubt::NodeLost));
            }
        }
        Ok(count)
    }

    fn judge(&self, id: VolumeId, identity: &str, census: &Census) -> Option<Finding> {
        let (options, directory) = (&self.options, self.cluster.directory());
        let volume = directory.volume(id).filter(|volume| !census.has_object_for(volume))?;
        let is_copying = directory.copies(id).iter().any(|copy| !copy.is_whole() || copy.is_only_copying);
        let doubts = [
            (volume.name.is_none(), Doubt::Unreadable),
            (volume.is_temporary || is_copying, Doubt::InTransfer),
            (volume.group.is_some(), Doubt::InGroup),
            (directory.conflict(id).is_some(), Doubt::Conflict),
            (volume.cluster.is_empty(), Doubt::MadeByHand),
            (volume.cluster != identity, Doubt::Foreign),
            (census.is_awaited(volume), Doubt::Awaited),
            (age(volume) < options.grace, Doubt::Young),
            (!directory.reaches(&volume.holder), Doubt::OutOfReach),
        ];
        let verdict = match doubts.into_iter().find(|(holds, _)| *holds) {
            Some((_, doubt)) => Verdict::Keep(doubt),
            None if volume.is_untouched => Verdict::Reclaim(Tombstone::Erase),
            None if options.trashes_data && !volume.has_failed() => Verdict::Reclaim(Tombstone::Trash),
            None => Verdict::Report,
        };
        Some(Finding { volume: volume.clone(), verdict })
    }

    async fn use_of(&self, volume: &VolumeReport) -> Option<Doubt> {
        if volume.id.id_type() != IdType::Volume {
            return None;
        }
        let link = self.cluster.directory().link(&volume.holder);
        let mount = async { link?.mount_of(volume.id).await }.await;
        mount.map_or_else(|error| Some(Doubt::UseUnknown(error)), |path| path.map(Doubt::InUse))
    }
}
