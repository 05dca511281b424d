//! Which nodes have to do with a backup. Any node that has its store can read or delete it.

use super::Directory;
use crate::{
    cluster::{Cluster, Link, RouteError, VolumeReport},
    volume::{BackupId, StoreName, VolumeId},
};

impl Directory {
    fn snapshots_for<'a>(&'a self, ids: &'a [BackupId]) -> impl Iterator<Item = (&'a VolumeReport, bool)> {
        self.snapshots().filter_map(|snapshot| {
            let backups = snapshot.backups.as_deref()?;
            ids.contains(backups.serves.as_ref()?).then_some((snapshot, backups.is_unknown_to_store))
        })
    }

    pub fn unsent_out_of_reach(&self, ids: &[BackupId]) -> Vec<VolumeId> {
        let stranded = self.snapshots_for(ids).filter(|(it, is_unsent)| *is_unsent && !self.reaches(&it.holder));
        stranded.map(|(snapshot, _)| snapshot.id).collect()
    }

    /// The node in reach that has a snapshot for them, or else their volume. An error if only one out of reach knows.
    pub fn maker_of(&self, ids: &[BackupId]) -> Result<Option<Link>, RouteError> {
        let volumes = ids.iter().flat_map(|id| self.all(id.volume.ids()).filter(|it| it.id.key() == id.volume));
        for (copy, is_unsent) in self.snapshots_for(ids).chain(volumes.map(|volume| (volume, false))) {
            let has_store = |id: &BackupId| self.node(&copy.holder).is_some_and(|it| it.stores.contains(&id.store));
            match self.link(&copy.holder) {
                Ok(link) if ids.iter().all(has_store) => return Ok(Some(link)),
                Err(down) if is_unsent => return Err(down),
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Cluster {
    /// Any of them, so that one which cannot reach the store fails only its share of the tries.
    pub fn node_with_store(&self, store: &StoreName) -> Result<Link, RouteError> {
        let all_heard = self.has_heard_all();
        let directory = self.directory();
        let nodes = directory.nodes().filter(|(_, state)| state.stores.contains(store));
        let mut links: Vec<_> = nodes.map(|(node, _)| directory.link(node)).collect();
        let turn = usize::from_ne_bytes(crate::linux::random().unwrap_or_default()) % links.len().max(1);
        links.rotate_left(turn);
        links.into_iter().min_by_key(Result::is_err).unwrap_or_else(|| match all_heard {
            true if directory.nodes().next().is_some() => Err(RouteError::NoStore(store.clone())),
            _ => Err(RouteError::Unheard(format!("a node that has the store \"{store}\""))),
        })
    }
}
