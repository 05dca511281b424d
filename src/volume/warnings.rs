//! Values that can be taken as written, and were probably meant otherwise.
//!
//! Someone may rely on each of them, so most are kept, with a warning that gives the likely meaning.

use std::time::Duration;

use super::{Bytes, LimitKind, ParameterError, Volume, settings::LimitChange};

/// Under this, writing one block takes more than a second.
const LEAST_THROUGHPUT: Bytes = Bytes(4096);
/// Above the MB/s of any disk.
const LEAST_LIKELY_RATE: Bytes = Bytes(32 << 10);
const MOST_LIKELY_IOPS: u64 = 20_000_000;
/// As durations count it.
const MONTH: u64 = 2_630_016;

/// For a size that was written with no unit.
pub fn of_size(key: &str, size: Bytes) -> Option<String> {
    (size.0 > 0 && size < Bytes::FINEST_STEP)
        .then(|| format!("{key} is {0} bytes, as it has no unit (did you mean {0}Gi?)", size.0))
}

pub fn of_rate(key: &str, rate: Bytes) -> Option<String> {
    (rate < LEAST_LIKELY_RATE && !rate.0.is_multiple_of(1024))
        .then(|| format!("{key} is {0} bytes a second (did you mean {0}Mi?)", rate.0))
}

/// For a duration that is usually minutes.
pub fn of_wait(key: &str, wait: Duration) -> Option<String> {
    let months = wait.as_secs() / MONTH;
    (months > 0 && wait.as_secs().is_multiple_of(MONTH))
        .then(|| format!("{key} is {months} months, as a large M means (did you mean {months}m?)"))
}

/// For how long data is kept.
pub fn of_keep(key: &str, keep: Duration) -> Option<String> {
    let minutes = [1, 2, 3, 6, 12].into_iter().find(|minutes| keep.as_secs() == minutes * 60)?;
    Some(format!("{key} is {minutes} minutes, as a small m means (did you mean {minutes}M, for months?)"))
}

impl LimitChange {
    /// Refuses what nobody can mean. Only for a limit that a volume does not have yet.
    pub fn check_meaning(&self) -> Result<(), ParameterError> {
        let Some(limit) = self.limit.map(u64::from) else { return Ok(()) };
        let refuse = |why: String, accepted: &str| Err(ParameterError::new(&self.key, &self.value, why, accepted));
        if !self.kind.counts_operations() && Bytes(limit) < LEAST_THROUGHPUT {
            let why =
                format!("that is {limit} bytes a second, so one write would take seconds (did you mean {limit}Mi?)");
            refuse(why, &format!("unlimited, or at least {LEAST_THROUGHPUT}"))
        } else if limit < 1000 && self.value.trim().ends_with(".000") {
            refuse(
                format!("the point is a decimal point, so that is {limit} (did you mean {limit}000?)"),
                "a count such as 5000",
            )
        } else {
            Ok(())
        }
    }
}

impl Volume {
    pub fn warnings(&self) -> Vec<String> {
        let of_limit = |kind: LimitKind| match self.settings.limits.get(kind)?.get() {
            limit if !kind.counts_operations() => of_rate(kind.key(), Bytes(limit)),
            limit => (limit > MOST_LIKELY_IOPS)
                .then(|| format!("{} is {limit}, more than any disk does (did you mean a throughput?)", kind.key())),
        };
        let others = [
            of_keep("keepDeletedFor", self.settings.keep_deleted_for()),
            of_wait("backupEvery", Duration::from_secs(self.settings.backups.every_seconds)),
            of_wait("standbyEvery", self.settings.standby_every()),
            self.requested_size.and_then(|size| of_size("the size asked for", size)),
        ];
        LimitKind::ALL.map(of_limit).into_iter().chain(others).flatten().collect()
    }
}
