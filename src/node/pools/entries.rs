//! A pool's volumes in memory, kept so that no call costs more as they grow in number.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    ops::Deref,
    sync::Arc,
};

use tokio::sync::watch;

use crate::node::NodeError;
use crate::volume::{Digest, IdType, Volume, VolumeId};

/// A watcher that is further behind looks at everything.
const CHANGES_KEPT: usize = 256;

#[derive(Clone)]
pub enum Entry {
    Sound(Arc<Volume>),
    Damaged(Arc<str>),
}

impl Entry {
    pub fn sound(self) -> Result<Arc<Volume>, NodeError> {
        match self {
            Self::Sound(volume) => Ok(volume),
            Self::Damaged(why) => Err(NodeError::Damaged(why.to_string())),
        }
    }
}

/// The number of records that need tending, in all of a node's pools.
pub type TendedCount = watch::Sender<usize>;

#[derive(Default)]
pub struct Entries {
    all: BTreeMap<VolumeId, Entry>,
    counts: HashMap<IdType, usize>,
    /// By the digest of their group's name.
    members: BTreeSet<(Digest, VolumeId)>,
    /// Those that background work looks at, so that an idle node costs no more with more volumes.
    tended: BTreeSet<VolumeId>,
    tended_count: TendedCount,
    latest_changes: VecDeque<VolumeId>,
    change_count: usize,
}

impl Deref for Entries {
    type Target = BTreeMap<VolumeId, Entry>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

/// False for a whole volume or snapshot that only a call can change. Housekeeping, growth and backups never see those.
pub fn needs_tending(record: &Volume) -> bool {
    let Volume { id, settings, temporary, backup, .. } = record;
    let is_plain = match id.id_type() {
        IdType::Volume => !settings.growth.is_on() && settings.backups.target().is_none(),
        IdType::Snapshot => !temporary && backup.is_none(),
        _ => false,
    };
    !is_plain || !record.state().is_ready()
}

impl Drop for Entries {
    fn drop(&mut self) {
        self.tended_count.send_modify(|count| *count -= self.tended.len());
    }
}

impl Entries {
    pub fn counted_in(tended_count: TendedCount) -> Self {
        let mut entries = Self::default();
        entries.tended_count = tended_count;
        entries
    }

    /// `None` removes it.
    pub fn set(&mut self, id: VolumeId, entry: Option<Entry>) {
        let (is_there, count) = (entry.is_some(), self.counts.entry(id.id_type()).or_default());
        let membership = |entry: &Entry| Some((entry.clone().sound().ok()?.group.as_ref()?.id.name_digest(), id));
        let joined = entry.as_ref().and_then(membership);
        let is_tended = matches!(&entry, Some(Entry::Sound(volume)) if needs_tending(volume));
        if is_tended && self.tended.insert(id) {
            self.tended_count.send_modify(|count| *count += 1);
        } else if !is_tended && self.tended.remove(&id) {
            self.tended_count.send_modify(|count| *count -= 1);
        }
        let earlier = match entry {
            Some(entry) => self.all.insert(id, entry),
            None => self.all.remove(&id),
        };
        earlier.as_ref().and_then(membership).inspect(|left| _ = self.members.remove(left));
        self.members.extend(joined);
        *count = *count + usize::from(is_there) - usize::from(earlier.is_some());
        self.latest_changes.truncate(CHANGES_KEPT - 1);
        self.latest_changes.push_front(id);
        self.change_count += 1;
    }

    pub fn members(&self, group: Digest) -> impl Iterator<Item = VolumeId> {
        let (first, last) = VolumeId::starting_at(IdType::Snapshot, None).into_inner();
        self.members.range((group, first)..=(group, last)).map(|(_, id)| *id)
    }

    pub fn tended(&self) -> Vec<Arc<Volume>> {
        self.tended.iter().filter_map(|id| self.all.get(id)?.clone().sound().ok()).collect()
    }

    pub fn count(&self, id_type: IdType) -> usize {
        self.counts.get(&id_type).copied().unwrap_or_default()
    }

    /// The number of changes so far, and what those after `since` were to, if that is still known.
    pub fn changes(&self, since: Option<usize>) -> (usize, Option<BTreeSet<VolumeId>>) {
        let missed = since
            .and_then(|since| self.change_count.checked_sub(since))
            .filter(|missed| *missed <= self.latest_changes.len());
        (self.change_count, missed.map(|missed| self.latest_changes.iter().take(missed).copied().collect()))
    }
}
