//! Deletes a backup, and frees the objects of its volume that nothing needs any more.
//!
//! It takes no lock. An object goes only if the volume's backups were listed alike before and after it was.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Bucket, Fault, IN_FLIGHT, Store, StoreError,
    format::{Manifest, Part, backups_of, data_key, data_of, name_marker},
    objects::Listed,
};
use crate::volume::{BackupId, Digest, Version, VolumeKey};

/// Far more than two clocks differ by.
const LEASE_LIFE: Duration = Duration::from_secs(24 * 3600);
const MOST_TRIES: usize = 5;

/// What a volume's backups and restores need, as of one listing.
struct Needs {
    listing: Vec<Listed>,
    /// Those that are being written. All that they have written stays.
    unfinished: HashSet<Version>,
    /// Those whose manifest, and all that it lists, stays.
    kept: HashSet<Version>,
    manifests: Vec<Manifest>,
}

impl Store {
    /// It goes on if the caller hangs up. Repeating it frees what an earlier call has left.
    pub async fn delete(self: &Arc<Self>, id: &BackupId, turn: impl Send + 'static) -> Result<(), StoreError> {
        let id = id.clone();
        let delete = async move |store: Arc<Self>| {
            let (bucket, _turn) = (store.open().await?, turn);
            bucket.store.objects.delete(vec![Part::Record(id.name).key(id.volume)]).await?;
            bucket.store.objects.delete(vec![name_marker(&id)]).await?;
            bucket.collect(id.volume).await
        };
        self.run(async |store| tokio::spawn(delete(store)).await?).await
    }

    /// Frees the backups that were deleted while another needed them.
    pub async fn collect(self: &Arc<Self>, volume: VolumeKey) -> Result<(), StoreError> {
        self.run(async move |store| store.open().await?.collect(volume).await).await
    }
}

/// The version that an object, or a draft of one, is named after.
fn version_in(name: &str) -> Option<Version> {
    name.get(..16)?.parse().ok().map(|digest: Digest| Version(digest.number()))
}

impl Needs {
    /// The manifests and other parts of deleted backups. They go last, and so tell that there is work left.
    fn leftovers(&self) -> Vec<&Listed> {
        let is_left = |listed: &&Listed| {
            !listed.name.contains(".record") && version_in(&listed.name).is_some_and(|it| !self.kept.contains(&it))
        };
        self.listing.iter().filter(is_left).collect()
    }
}

impl Bucket {
    /// A progress and a live lease are written again and again, which changes no need, so they have no date here.
    async fn listing(&self, volume: VolumeKey) -> Result<Vec<Listed>, Fault> {
        let is_live = |listed: &Listed| listed.modified.elapsed().unwrap_or_default() < LEASE_LIFE;
        let steady = |listed: Listed| match listed.name.parse() {
            Ok(Part::Record(_) | Part::Manifest(_)) => Some(listed),
            Ok(Part::Lease(..)) if is_live(&listed) => Some(listed.undated()),
            Ok(Part::Lease(..)) => Some(listed),
            // A draft in a directory, which is about to be renamed unless its writer has crashed.
            Err(()) if is_live(&listed) => None,
            _ => Some(listed.undated()),
        };
        Ok(self.store.objects.list(&backups_of(volume)).await?.into_iter().filter_map(steady).collect())
    }

    async fn needs(&self, volume: VolumeKey) -> Result<Needs, Fault> {
        let listing = self.listing(volume).await?;
        let parts: Vec<Part> = listing.iter().filter_map(|listed| listed.name.parse().ok()).collect();
        let is_live_lease = |it: &&Listed| matches!(it.name.parse(), Ok(Part::Lease(..))) && it.is_undated();
        let leases = listing.iter().filter(is_live_lease);
        let (mut unfinished, mut kept) =
            (HashSet::new(), HashSet::from_iter(leases.filter_map(|it| version_in(&it.name))));
        for (_, record) in self.records(volume, &parts).await? {
            let record = record?;
            kept.insert(record.version);
            if parts.contains(&Part::Progress(record.version)) || !parts.contains(&Part::Manifest(record.version)) {
                unfinished.insert(record.version);
                kept.extend(record.parent.map(|parent| parent.0));
            }
        }
        let mut needs = Needs { listing, unfinished, kept, manifests: Vec::new() };
        if !needs.leftovers().is_empty() {
            let is_needed = |part: &Part| matches!(part, Part::Manifest(version) if needs.kept.contains(version));
            let wanted: Vec<_> = parts.into_iter().filter(is_needed).collect();
            let each = stream::iter(wanted).map(|part| self.manifest(volume, part)).buffered(IN_FLIGHT);
            // One that has gone since shows in the next listing.
            needs.manifests = each.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        }
        Ok(needs)
    }

    /// Where damage hides what a backup needs, the space stays taken until that one is deleted too.
    pub async fn collect(&self, volume: VolumeKey) -> Result<(), Fault> {
        for _ in 0..MOST_TRIES {
            match self.try_to_collect(volume).await {
                Ok(false) => {}
                Err(damage) if damage.is_damage() => {
                    tracing::warn!(%damage, "space in the store stays taken");
                    return Ok(());
                }
                other => return other.map(drop),
            }
        }
        Err(Fault::Unavailable("the volume's backups keep changing, so its space is not freed yet".into()))
    }

    /// False if the backups have changed meanwhile.
    async fn try_to_collect(&self, volume: VolumeKey) -> Result<bool, Fault> {
        let needs = self.needs(volume).await?;
        let leftovers: Vec<_> =
            needs.leftovers().iter().map(|it| format!("{}/{}", backups_of(volume), it.name)).collect();
        if leftovers.is_empty() {
            return Ok(true);
        }
        let dirs = self.store.objects.list(&data_of(volume)).await?;
        let numbers: Vec<u64> = dirs.iter().filter_map(|listed| listed.name.parse().ok()).collect();
        let mut damage = None;
        for number in numbers {
            match self.unneeded(volume, number, &needs).await {
                Err(fault) if fault.is_damage() => damage = Some(fault),
                keys => {
                    if !self.delete_unless_changed(volume, keys?, &needs).await? {
                        return Ok(false);
                    }
                }
            }
        }
        match damage {
            // Another deletion may have freed the index of a backup that it has ended.
            Some(damage) => {
                if self.listing(volume).await? == needs.listing {
                    Err(damage)
                } else {
                    Ok(false)
                }
            }
            None => self.delete_unless_changed(volume, leftovers, &needs).await,
        }
    }

    async fn delete_unless_changed(&self, volume: VolumeKey, keys: Vec<String>, needs: &Needs) -> Result<bool, Fault> {
        if !keys.is_empty() && self.listing(volume).await? != needs.listing {
            return Ok(false);
        }
        self.store.objects.delete(keys).await.map(|()| true)
    }

    /// Of one GiB.
    async fn unneeded(&self, volume: VolumeKey, number: u64, needs: &Needs) -> Result<Vec<String>, Fault> {
        let listed = self.store.objects.list(&format!("{}/{number}", data_of(volume))).await?;
        let is_finished = |name: &String| version_in(name).is_some_and(|writer| !needs.unfinished.contains(&writer));
        let mut names: HashSet<_> = listed.into_iter().map(|listed| listed.name).filter(is_finished).collect();
        let indexes: HashSet<_> = needs.manifests.iter().filter_map(|it| it.indexes.get(&number).copied()).collect();
        indexes.iter().for_each(|index| _ = names.remove(&index.name()));
        let mut each = stream::iter(indexes).map(|index| self.get_index(volume, number, index)).buffered(IN_FLIGHT);
        while let Some(index) = each.try_next().await? {
            index.values().for_each(|chunk| _ = names.remove(&chunk.name()));
        }
        Ok(names.iter().map(|name| data_key(volume, number, name)).collect())
    }
}
