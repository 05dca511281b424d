//! The `--pool` flag.

use std::{fmt, num::NonZeroU64, path::PathBuf, str::FromStr};

use super::Tools;
use super::disk_rule::DiskRule;
use crate::volume::{Bytes, Limit, LimitKind, PoolName, Quoted, did_you_mean, parse_count, parse_quantity, warnings};

const OPTIONS: [&str; 8] =
    ["size", "overcommit", "maxIops", "maxThroughput", "stripes", "assumeClean", "shareBlocks", "defragment"];
const LONGEST_GROUP_NAME: usize = 48;
/// LVM's shell takes 64 words to a command.
pub const MOST_STRIPES: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Backend {
    Dir(PathBuf),
    Lvm(GroupSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSpec {
    pub name: String,
    /// The most disks that one volume is striped over.
    pub stripes: usize,
    /// The operator's word that the free space of a disk that is new to Berth reads as zeros.
    pub assume_clean: bool,
    pub disks: Vec<DiskRule>,
}

impl Backend {
    /// Whether opening it means a search of all disks, and perhaps a wipe.
    pub fn is_searched_for(&self) -> bool {
        matches!(self, Self::Lvm(_))
    }

    /// What it runs, beyond the filesystems' tools.
    pub fn tools(&self) -> &'static [Tools] {
        match self {
            Self::Dir(_) => &[],
            Self::Lvm(_) => &super::lvm::TOOLS,
        }
    }

    pub(super) fn parse(kind: &str, place: &str) -> Result<Self, BadPoolSpec> {
        match kind {
            // One spelling, because a pool is remembered by its path.
            "dir" => Ok(Self::Dir(std::path::absolute(place).map_err(|_| BadPoolSpec::Shape)?.components().collect())),
            "lvm" => {
                let plain = place.chars().all(|c| c.is_ascii_alphanumeric() || "+_.-".contains(c));
                // With a volume's id and doubled hyphens, it must fit a mapper name of 127 bytes.
                let fits = (1..=LONGEST_GROUP_NAME).contains(&place.replace('-', "--").len());
                if !plain || !fits || place.starts_with(['-', '.']) {
                    return Err(BadPoolSpec::Group(place.into()));
                }
                Ok(Self::Lvm(GroupSpec {
                    name: place.into(),
                    stripes: MOST_STRIPES,
                    assume_clean: false,
                    disks: Vec::new(),
                }))
            }
            _ => Err(BadPoolSpec::AccessType(kind.into())),
        }
    }

    /// The kind, and the path or the volume group.
    pub fn parts(&self) -> (&'static str, String) {
        match self {
            Self::Dir(path) => ("dir", path.display().to_string()),
            Self::Lvm(group) => ("lvm", group.name.clone()),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, place) = self.parts();
        write!(f, "{kind}:{place}")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolSpec {
    pub name: PoolName,
    pub backend: Backend,
    /// `None` is all of the disk.
    pub size: Option<Bytes>,
    pub overcommit_percent: u64,
    pub max_iops: Limit,
    pub max_throughput: Limit,
    share_blocks: bool,
    /// Whether a volume that rounds have fragmented is rewritten.
    pub defragment: bool,
    /// About options that are taken as written, and were probably not meant so.
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadPoolSpec {
    #[error(
        "write a pool as NAME=dir:PATH or NAME=lvm:VG, then any of ,size=100Gi ,overcommit=2 ,maxIops=N ,maxThroughput=Q"
    )]
    Shape,
    #[error("the name {} is not up to 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends", Quoted(.0))]
    Name(String),
    #[error("the pool kind {} is unknown; the kinds are dir and lvm", Quoted(.0))]
    AccessType(String),
    #[error("the volume group {} is not up to {LONGEST_GROUP_NAME} letters, digits, '+', '_', '.' and '-'", Quoted(.0))]
    Group(String),
    #[error("the option {} is unknown{}; the options are {}", Quoted(.0), did_you_mean(.0, OPTIONS), OPTIONS.join(", "))]
    Option(String),
    #[error("{key}={}: {why}", Quoted(.value))]
    Value { key: String, value: String, why: String },
}

impl PoolSpec {
    pub fn new(name: PoolName, backend: Backend) -> Self {
        Self {
            name,
            backend,
            size: None,
            overcommit_percent: 100,
            max_iops: None,
            max_throughput: None,
            share_blocks: true,
            defragment: true,
            warnings: Vec::new(),
        }
    }

    /// Overwriting a shared block takes free space, which thin volumes may have used up if they are overcommitted.
    pub fn thick_may_share(&self) -> bool {
        match self.backend {
            Backend::Dir(_) => self.share_blocks && self.overcommit_percent == 100,
            Backend::Lvm(_) => false,
        }
    }

    /// The highest limit of this kind that a volume may ask for, and the option that sets it.
    pub fn ceiling(&self, kind: LimitKind) -> (Limit, &'static str) {
        if kind.counts_operations() { (self.max_iops, "maxIops") } else { (self.max_throughput, "maxThroughput") }
    }

    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<(), BadPoolSpec> {
        let bad = |why: String| BadPoolSpec::Value { key: key.into(), value: value.into(), why };
        let positive = |number: Result<u64, _>| match number {
            Ok(number) => NonZeroU64::new(number).ok_or_else(|| bad("it must be above zero".into())),
            Err(error) => Err(bad(ToString::to_string(&error))),
        };
        let switch = || value.to_lowercase().parse().map_err(|_| bad("it must be true or false".into()));
        match key {
            "size" => self.size = Some(Bytes(positive(parse_quantity(value))?.get())),
            "maxIops" => self.max_iops = Some(positive(parse_count(value))?),
            "maxThroughput" => self.max_throughput = Some(positive(parse_quantity(value))?),
            "overcommit" => {
                let percent = parse_count(&format!("{value}e2")).ok().filter(|percent| *percent >= 100);
                self.overcommit_percent =
                    percent.ok_or_else(|| bad("it must be a number from 1 up, with at most two decimals".into()))?;
            }
            "shareBlocks" | "defragment" if !matches!(self.backend, Backend::Dir(_)) => {
                return Err(bad("it is for dir pools only".into()));
            }
            "shareBlocks" => self.share_blocks = switch()?,
            "defragment" => self.defragment = switch()?,
            "stripes" | "assumeClean" => {
                let Backend::Lvm(group) = &mut self.backend else { return Err(bad("it is for lvm pools only".into())) };
                if key == "stripes" {
                    let count = value.parse().ok().filter(|count| (1..=MOST_STRIPES).contains(count));
                    group.stripes = count.ok_or_else(|| bad(format!("it must be 1 to {MOST_STRIPES}")))?;
                } else {
                    group.assume_clean = switch()?;
                }
            }
            _ => return Err(BadPoolSpec::Option(key.into())),
        }
        self.warn(match key {
            "size" => self.size.and_then(|size| warning_of_size(key, value, size)),
            "maxThroughput" => self.max_throughput.and_then(|rate| warnings::of_rate(key, Bytes(rate.get()))),
            "overcommit" => {
                Some(self.overcommit_percent / 100).filter(|times| (100..1000).contains(times)).map(|times| {
                    format!(
                        "overcommit is {times} times the size, and no percentage (did you mean {}?)",
                        times as f64 / 100.0
                    )
                })
            }
            _ => None,
        });
        Ok(())
    }

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.extend(warnings.into_iter().map(|warning| format!("pool \"{}\": {warning}", self.name)));
    }
}

/// A unit shows that a small size is meant.
pub(super) fn warning_of_size(key: &str, text: &str, size: Bytes) -> Option<String> {
    warnings::of_size(key, size).filter(|_| !text.contains(char::is_alphabetic))
}

impl FromStr for PoolSpec {
    type Err = BadPoolSpec;

    fn from_str(text: &str) -> Result<Self, BadPoolSpec> {
        let mut parts = text.split(',');
        let (name, place) = parts.next().and_then(|first| first.split_once('=')).ok_or(BadPoolSpec::Shape)?;
        let name = name.parse().map_err(|_| BadPoolSpec::Name(name.into()))?;
        let (kind, place) = place.trim().split_once(':').ok_or(BadPoolSpec::Shape)?;
        let mut spec = Self::new(name, Backend::parse(&kind.to_lowercase(), place)?);
        let home = "its path starts with ~, which only a shell expands, so that is a directory's name";
        spec.warn(place.starts_with('~').then(|| home.into()));
        for option in parts.filter(|option| !option.trim().is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            spec.set(key.trim(), value.trim())?;
        }
        Ok(spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_option() {
        let spec: PoolSpec =
            "fast=dir:/mnt//a b/, size=1.5Gi,overcommit=2.5,maxIops=5k,maxThroughput=1M".parse().unwrap();
        let expected = PoolSpec {
            size: Some(Bytes::mebi(1536)),
            overcommit_percent: 250,
            max_iops: NonZeroU64::new(5000),
            max_throughput: NonZeroU64::new(1_000_000),
            ..PoolSpec::new("fast".parse().unwrap(), Backend::Dir("/mnt/a b".into()))
        };
        assert_eq!(spec, expected);
    }

    #[test]
    fn names_the_cause() {
        for (text, cause) in [
            ("/mnt/a", "NAME=dir:PATH"),
            ("a=dir:", "NAME=dir:PATH"),
            ("a b=dir:/x", "the name \"a b\""),
            ("a=zfs:tank", "\"zfs\""),
            ("a=dir:/x,sise=1Gi", "did you mean \"size\""),
            ("a=lvm:-vg", "volume group \"-vg\""),
            ("a=lvm:vg other", "volume group"),
            ("a=lvm:vg,assumeClean=perhaps", "true or false"),
            ("a=dir:/x,stripes=2", "lvm pools only"),
            ("a=lvm:vg,defragment=false", "dir pools only"),
            ("a=dir:/x,size=0", "above zero"),
            ("a=dir:/x,overcommit=0.5", "from 1 up"),
            ("a=dir:/x,overcommit=NaN", "from 1 up"),
        ] {
            let message = text.parse::<PoolSpec>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
