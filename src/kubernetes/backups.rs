//! Tells a claim's user how its backups fare, as its node reports that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{caches::Caches, events::Events};
use crate::{
    cluster::{BackupStatus, Cluster},
    volume::{IdType, VolumeId},
};

const TICK: Duration = Duration::from_secs(1);
const PROGRESS_PAUSE: Duration = Duration::from_secs(30);
const FAILURE_PAUSE: Duration = Duration::from_secs(300);

pub async fn report(cluster: Arc<Cluster>, caches: Arc<Caches>, events: Arc<Events>) {
    let (started, mut told) = (crate::linux::unix_nanos(), HashMap::new());
    loop {
        tokio::time::sleep(TICK).await;
        let statuses: Vec<_> = {
            let directory = cluster.directory();
            let volumes = directory.all(VolumeId::starting_at(IdType::Volume, None));
            volumes.filter_map(|volume| Some((volume.id, volume.backups.clone()?))).collect()
        };
        let earlier: HashMap<VolumeId, u64> = std::mem::take(&mut told);
        for (volume, status) in statuses {
            let BackupStatus { last, running, failure, .. } = *status;
            let (known, time) = (earlier.get(&volume).copied(), last.as_ref().map_or(0, |(_, time)| *time));
            told.insert(volume, time);
            let claim = || caches.pv_of(volume).and_then(|pv| pv.claim.clone());
            if let Some((id, _)) = last.filter(|_| time > known.unwrap_or(started)) {
                events.note(claim().as_ref(), "BackupStored", format!("The backup {id} is stored")).await;
            }
            if let Some(why) = failure {
                if events.is_news(format!("backup failure {volume}"), FAILURE_PAUSE) {
                    events.warn(claim().as_ref(), "BackupFailed", format!("A backup has failed: {why}")).await;
                }
            } else if let Some((id, progress)) =
                running.filter(|(id, _)| events.is_news(id.to_string(), PROGRESS_PAUSE))
            {
                let message = format!("The backup {id} has passed {} of {}", progress.done, progress.total);
                events.note(claim().as_ref(), "BackingUp", message).await;
            }
        }
    }
}
