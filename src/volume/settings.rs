//! The mutable side of a volume: provisioning, I/O limits, the time in the trash, backups, the standby and growth.

use std::{fmt, num::NonZeroU64, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Bytes, Growth, Schedule, backup::ScheduleChange, growth::GrowthChange, parameters::STANDBY_KEY, show_duration,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provisioning {
    #[default]
    Thick,
    Thin,
}

impl fmt::Display for Provisioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Thick => "thick",
            Self::Thin => "thin",
        })
    }
}

/// Operations or bytes per second. `None` is unlimited.
pub type Limit = Option<NonZeroU64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    ReadIops,
    WriteIops,
    ReadThroughput,
    WriteThroughput,
}

impl LimitKind {
    pub const ALL: [Self; 4] = [Self::ReadIops, Self::WriteIops, Self::ReadThroughput, Self::WriteThroughput];

    pub fn key(self) -> &'static str {
        match self {
            Self::ReadIops => "readIops",
            Self::WriteIops => "writeIops",
            Self::ReadThroughput => "readThroughput",
            Self::WriteThroughput => "writeThroughput",
        }
    }

    /// The key that sets both directions.
    pub fn general_key(self) -> &'static str {
        if self.counts_operations() { "iops" } else { "throughput" }
    }

    pub fn counts_operations(self) -> bool {
        matches!(self, Self::ReadIops | Self::WriteIops)
    }

    pub fn show(self, limit: Limit) -> String {
        match limit {
            None => "unlimited".into(),
            Some(count) if self.counts_operations() => count.to_string(),
            Some(bytes) => Bytes(bytes.get()).to_string(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    read_iops: Limit,
    write_iops: Limit,
    read_throughput: Limit,
    write_throughput: Limit,
}

impl Limits {
    pub fn get(mut self, kind: LimitKind) -> Limit {
        *self.slot(kind)
    }

    pub fn slot(&mut self, kind: LimitKind) -> &mut Limit {
        match kind {
            LimitKind::ReadIops => &mut self.read_iops,
            LimitKind::WriteIops => &mut self.write_iops,
            LimitKind::ReadThroughput => &mut self.read_throughput,
            LimitKind::WriteThroughput => &mut self.write_throughput,
        }
    }

    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub provisioning: Provisioning,
    pub limits: Limits,
    #[serde(default)]
    pub keep_deleted_seconds: u64,
    #[serde(default, skip_serializing_if = "Schedule::is_unset")]
    pub backups: Schedule,
    /// 0 is no standby.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub standby_seconds: u64,
    #[serde(default, skip_serializing_if = "Growth::is_unset")]
    pub growth: Growth,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Settings {
    /// Every setting under its parameter key, in its canonical spelling.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let limits = LimitKind::ALL.map(|kind| (kind.key(), kind.show(self.limits.get(kind))));
        let kept = ("keepDeletedFor", show_duration(self.keep_deleted_for()));
        // Empty while there is none, since an earlier release refuses the key.
        let standby = if self.standby_seconds > 0 { show_duration(self.standby_every()) } else { String::new() };
        let always = [("provisioning", self.provisioning.to_string()), kept].into_iter().chain(limits);
        always.chain(self.backups.entries()).chain([(STANDBY_KEY, standby)]).chain(self.growth.entries())
    }

    pub fn standby_every(&self) -> Duration {
        Duration::from_secs(self.standby_seconds)
    }

    pub fn keep_deleted_for(&self) -> Duration {
        Duration::from_secs(self.keep_deleted_seconds)
    }
}

/// One limit that a request sets, with the caller's spelling for messages.
#[derive(Clone, Debug)]
pub struct LimitChange {
    pub kind: LimitKind,
    pub limit: Limit,
    pub key: String,
    pub value: String,
}

/// The settings that a request names. The others stay as they are.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub provisioning: Option<Provisioning>,
    pub keep_deleted_seconds: Option<u64>,
    pub standby_seconds: Option<u64>,
    /// At most one for each kind.
    pub limits: Vec<LimitChange>,
    pub backups: ScheduleChange,
    pub growth: GrowthChange,
}

impl Change {
    pub(super) fn set_limit(&mut self, change: LimitChange) {
        self.limits.retain(|earlier| earlier.kind != change.kind);
        self.limits.push(change);
    }

    /// This change followed by `later`.
    pub(super) fn then(mut self, later: Self) -> Self {
        self.provisioning = later.provisioning.or(self.provisioning);
        self.keep_deleted_seconds = later.keep_deleted_seconds.or(self.keep_deleted_seconds);
        self.standby_seconds = later.standby_seconds.or(self.standby_seconds);
        self.backups = self.backups.then(later.backups);
        self.growth = self.growth.then(later.growth);
        later.limits.into_iter().for_each(|change| self.set_limit(change));
        self
    }

    pub fn applied_to(&self, settings: &Settings) -> Settings {
        let mut settings = Settings { backups: self.backups.applied_to(&settings.backups), ..*settings };
        settings.provisioning = self.provisioning.unwrap_or(settings.provisioning);
        settings.keep_deleted_seconds = self.keep_deleted_seconds.unwrap_or(settings.keep_deleted_seconds);
        settings.standby_seconds = self.standby_seconds.unwrap_or(settings.standby_seconds);
        settings.growth = self.growth.applied_to(settings.growth);
        for change in &self.limits {
            *settings.limits.slot(change.kind) = change.limit;
        }
        settings
    }
}
