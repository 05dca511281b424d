//! What names a backup, and what a volume's record says of its backups.

use std::{fmt, num::NonZeroU32, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Digest, ParameterError, Volume, VolumeId, VolumeName,
    id::{NotAnId, VolumeKey},
    is_label_value, show_duration,
};

const USUAL_KEEP: u32 = 7;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StoreName(String);

impl StoreName {
    /// `key` is for the message.
    pub fn parse(key: &str, text: &str) -> Result<Self, ParameterError> {
        let accepted = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends";
        is_label_value(text.trim())
            .then(|| Self(text.trim().into()))
            .ok_or_else(|| ParameterError::new(key, text, "it is not a store's name", accepted))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for StoreName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `b-VOLUME-NAME-STORE`, at most 115 bytes. The members of a group all have the digest of the group's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BackupId {
    pub store: StoreName,
    pub volume: VolumeKey,
    pub name: Digest,
}

/// `bg-SOURCES-NAME-STORE`. A group has no record but its members'.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupGroupId {
    pub store: StoreName,
    /// Of its volumes' ids, so that two clusters can use one name.
    pub sources: Digest,
    pub name: Digest,
}

fn parse_id<T: FromStr>(prefix: &str, text: &str) -> Option<(T, Digest, StoreName)> {
    let mut parts = text.strip_prefix(prefix)?.splitn(3, '-');
    let (first, name) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    Some((first, name, parts.next().filter(|store| is_label_value(store)).map(|store| StoreName(store.into()))?))
}

impl FromStr for BackupId {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        parse_id("b-", text).map(|(volume, name, store)| Self { store, volume, name }).ok_or(NotAnId)
    }
}

impl FromStr for BackupGroupId {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        parse_id("bg-", text).map(|(sources, name, store)| Self { store, sources, name }).ok_or(NotAnId)
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b-{}-{}-{}", self.volume, self.name, self.store)
    }
}

impl fmt::Display for BackupGroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bg-{}-{}-{}", self.sources, self.name, self.store)
    }
}

impl TryFrom<String> for BackupId {
    type Error = NotAnId;

    fn try_from(text: String) -> Result<Self, NotAnId> {
        text.parse()
    }
}

impl From<BackupId> for String {
    fn from(id: BackupId) -> Self {
        id.to_string()
    }
}

/// The mutable parameters `backupStore`, `backupEvery` and `backupKeep`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Schedule {
    pub store: Option<StoreName>,
    /// 0 is off.
    pub every_seconds: u64,
    pub keep: Option<NonZeroU32>,
}

impl Schedule {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// The store, unless it is off.
    pub fn target(&self) -> Option<&StoreName> {
        self.store.as_ref().filter(|_| self.every_seconds > 0)
    }

    pub fn keep(&self) -> u32 {
        self.keep.map_or(USUAL_KEEP, u32::from)
    }

    /// Empty while nothing is set, since an earlier release refuses these keys.
    pub fn entries(&self) -> [(&'static str, String); 3] {
        let shown = |value: String| if self.is_unset() { String::new() } else { value };
        [
            ("backupStore", self.store.as_ref().map(ToString::to_string).unwrap_or_default()),
            ("backupEvery", shown(show_duration(Duration::from_secs(self.every_seconds)))),
            ("backupKeep", shown(self.keep().to_string())),
        ]
    }
}

/// The parts of a schedule that a request names.
#[derive(Clone, Debug, Default)]
pub struct ScheduleChange {
    /// `Some(None)` takes it away.
    pub store: Option<Option<StoreName>>,
    pub every_seconds: Option<u64>,
    pub keep: Option<NonZeroU32>,
}

impl ScheduleChange {
    pub(super) fn then(self, later: Self) -> Self {
        let (store, every_seconds) = (later.store.or(self.store), later.every_seconds.or(self.every_seconds));
        Self { store, every_seconds, keep: later.keep.or(self.keep) }
    }

    pub fn applied_to(&self, schedule: &Schedule) -> Schedule {
        Schedule {
            store: self.store.clone().unwrap_or_else(|| schedule.store.clone()),
            every_seconds: self.every_seconds.unwrap_or(schedule.every_seconds),
            keep: self.keep.or(schedule.keep).filter(|keep| keep.get() != USUAL_KEEP),
        }
    }
}

/// On the snapshot that a backup is made from. Once that is stored, it may stay as the base of the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupNote {
    pub id: BackupId,
    /// These three are what the store needs, and the snapshot's record lacks.
    pub source_name: VolumeName,
    pub source_created_unix_nanos: u64,
    pub group_sources: Option<Digest>,
    pub is_scheduled: bool,
    /// It shares its volume's blocks, so it can tell what changes. Otherwise it is not worth its room.
    pub can_be_base: bool,
    pub stage: BackupStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackupStage {
    Cut,
    /// The store has had its record. If that is gone, the backup was deleted.
    Begun,
    Stored,
}

/// On a volume: its newest backup that is whole.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastBackup {
    pub id: BackupId,
    pub unix_nanos: u64,
    /// The snapshot that it was made from, if that was kept.
    pub base: Option<VolumeId>,
    pub scheduled: Option<ScheduledBackup>,
}

/// The newest that a schedule has made.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScheduledBackup {
    pub store: StoreName,
    pub unix_nanos: u64,
}

impl Volume {
    fn backup_interval_nanos(&self) -> u64 {
        self.settings.backups.every_seconds.saturating_mul(1_000_000_000)
    }

    /// `None` with no schedule. The first backup into a store has been due since the volume was made.
    pub fn backup_due_unix_nanos(&self) -> Option<u64> {
        let (store, last) = (self.settings.backups.target()?, self.last_backup.as_ref());
        let last = last.and_then(|last| last.scheduled.as_ref()).filter(|last| last.store == *store);
        Some(last.map_or(self.created_unix_nanos, |last| last.unix_nanos.saturating_add(self.backup_interval_nanos())))
    }

    /// A clock that has been set back does not put it off.
    pub fn is_backup_due(&self, now: u64) -> bool {
        self.backup_due_unix_nanos().is_some_and(|due| due <= now || due - now > self.backup_interval_nanos())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_with_the_longest_store_name_fits_csi_and_reads_back() {
        let text = format!("b-{}-{}-{}", "0a".repeat(16), "f1".repeat(8), "a-".repeat(31) + "z");
        assert_eq!((text.len(), text.parse::<BackupId>().unwrap().to_string()), (115, text.clone()));
        for wrong in [text.to_uppercase(), format!("{text}z"), text.replace("-z", "/z"), text.replacen("0a", "+a", 1)] {
            assert!(wrong.parse::<BackupId>().is_err(), "{wrong}");
        }
    }
}
