//! Sizes, and the one place where they are rounded.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::AccessType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bytes(pub u64);

pub const DEFAULT_SIZE: Bytes = Bytes::mebi(1024);

impl Bytes {
    /// Every size is a multiple of this. A pool's own step is a multiple of it too.
    pub const FINEST_STEP: Self = Self::mebi(1);

    pub const fn mebi(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn round_down(self, step: Self) -> Self {
        Self(self.0 - self.0 % step.0.max(1))
    }

    pub fn round_up(self, step: Self) -> Self {
        self.plus(step.minus(Self(1))).round_down(step)
    }

    pub fn signed(self) -> i64 {
        i64::try_from(self.0).unwrap_or(i64::MAX)
    }
}

/// The shortest Kubernetes quantity that is exactly this size.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let binary = (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi"]).map(|(n, unit)| (1024u64.pow(n), unit));
        let decimal = (1..).zip(["k", "M", "G", "T", "P"]).map(|(n, unit)| (1000u64.pow(n), unit));
        let exact = binary.chain(decimal).filter(|(scale, _)| self.0 > 0 && self.0.is_multiple_of(*scale));
        let (scale, unit) = exact.max().unwrap_or((1, ""));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SizeError {
    #[error("capacity_range must not be negative")]
    Negative,
    #[error("capacity_range: required_bytes {required} exceeds limit_bytes {limit}")]
    Inverted { required: Bytes, limit: Bytes },
    #[error(
        "capacity_range: the smallest {kind} volume that would do has {smallest}, above limit_bytes \
         {limit} (sizes are whole multiples of {step}, from {})", .kind.minimum_size()
    )]
    AboveLimit { kind: AccessType, smallest: Bytes, limit: Bytes, step: Bytes },
    #[error("capacity_range: the volume has {size}, above limit_bytes {limit}, and cannot shrink")]
    Shrink { size: Bytes, limit: Bytes },
    #[error("capacity_range: the source has {source_size}, above limit_bytes {limit}, and a copy cannot be smaller")]
    BelowSource { source_size: Bytes, limit: Bytes },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SizeRange {
    required: Option<Bytes>,
    limit: Option<Bytes>,
}

impl SizeRange {
    pub fn new(required: i64, limit: i64) -> Result<Self, SizeError> {
        let bound = |value| match u64::try_from(value) {
            Ok(0) => Ok(None),
            Ok(value) => Ok(Some(Bytes(value))),
            Err(_) => Err(SizeError::Negative),
        };
        match (bound(required)?, bound(limit)?) {
            (Some(required), Some(limit)) if required > limit => Err(SizeError::Inverted { required, limit }),
            (required, limit) => Ok(Self { required, limit }),
        }
    }

    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    pub fn required(&self) -> Bytes {
        self.required.unwrap_or_default()
    }

    pub fn contains(&self, size: Bytes) -> bool {
        self.required() <= size && self.limit.is_none_or(|limit| size <= limit)
    }

    pub fn size_for_new(&self, kind: AccessType, step: Bytes) -> Result<Bytes, SizeError> {
        let default = self.limit.map_or(DEFAULT_SIZE, |limit| limit.round_down(step).min(DEFAULT_SIZE));
        let smallest = self.required.unwrap_or(default).max(kind.minimum_size()).round_up(step);
        match self.limit {
            Some(limit) if smallest > limit => Err(SizeError::AboveLimit { kind, smallest, limit, step }),
            _ => Ok(smallest),
        }
    }

    /// A copy is never smaller than its source, and by default no larger.
    pub fn size_for_copy(&self, kind: AccessType, source: Bytes, step: Bytes) -> Result<Bytes, SizeError> {
        match self.limit {
            Some(limit) if source > limit => Err(SizeError::BelowSource { source_size: source, limit }),
            _ if self.required() > source => self.size_after_growth(kind, source, step),
            limit => Self { required: Some(source), limit }.size_for_new(kind, step),
        }
    }

    /// What is stored for a volume that gives its workload `capacity`, which is within the range.
    pub fn with_header(
        &self,
        kind: AccessType,
        capacity: Bytes,
        header: Bytes,
        step: Bytes,
    ) -> Result<Bytes, SizeError> {
        let stored = capacity.plus(header).round_up(step);
        match self.limit {
            Some(limit) if stored.minus(header) > limit => {
                Err(SizeError::AboveLimit { kind, smallest: stored.minus(header), limit, step })
            }
            _ => Ok(stored),
        }
    }

    /// A volume that is large enough already keeps its size.
    pub fn size_after_growth(&self, kind: AccessType, size: Bytes, step: Bytes) -> Result<Bytes, SizeError> {
        match self.limit {
            Some(limit) if size > limit => Err(SizeError::Shrink { size, limit }),
            _ if self.required() <= size => Ok(size),
            limit => {
                Self { required: Some(self.required().max(kind.minimum_grown_size())), limit }.size_for_new(kind, step)
            }
        }
    }
}

impl fmt::Display for SizeRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit {
            Some(limit) => write!(f, "{} to {limit}", self.required()),
            None => write!(f, "at least {}", self.required()),
        }
    }
}
