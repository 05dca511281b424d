//! Reads the parameter maps of a request.

use std::{
    collections::BTreeMap,
    fmt,
    num::{NonZeroU32, NonZeroU64},
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    AccessType, Change, ENCRYPTION_KEY, Encryption, Failover, Filesystem, Limit, LimitKind, MkfsOptions, Provisioning,
    Quoted, SHORTEST_STANDBY_INTERVAL, Settings, StoreName, UnknownFilesystem, did_you_mean, growth, parse_count,
    parse_duration, parse_quantity, settings::LimitChange, show_duration, topology::is_label_value,
};

pub type Map = BTreeMap<String, String>;

const METADATA_PREFIX: &str = "csi.storage.k8s.io/";
/// The controller adds it to what a sidecar asks for.
pub const CLUSTER_KEY: &str = "csi.storage.k8s.io/berth/cluster";
const LONGEST_KEEP: Duration = Duration::from_secs(100 * 366 * 86_400);
const IMMUTABLE_KEYS: [&str; 4] = ["pool", "failover", "mkfsOptions", ENCRYPTION_KEY];
pub(super) const STANDBY_KEY: &str = "standbyEvery";
const MUTABLE_KEYS: [&str; 14] = [
    "provisioning",
    "iops",
    "readIops",
    "writeIops",
    "throughput",
    "readThroughput",
    "writeThroughput",
    "keepDeletedFor",
    "backupStore",
    "backupEvery",
    "backupKeep",
    STANDBY_KEY,
    growth::AT_KEY,
    growth::TO_KEY,
];
/// Each backup reads the records of all its volume's others.
const MOST_KEPT: u32 = 1000;
/// The kernel keeps an IOPS limit in 32 bits, and the top value means none.
const MOST_IOPS: u64 = u32::MAX as u64 - 1;

/// Why one parameter cannot be honoured. Users read this in `kubectl describe pvc`.
#[derive(Debug, thiserror::Error)]
#[error("parameter {} = {}: {why}; accepted: {accepted}", Quoted(.key), Quoted(.value))]
pub struct ParameterError {
    key: String,
    value: String,
    why: String,
    accepted: String,
}

impl ParameterError {
    pub fn new(key: &str, value: &str, why: impl ToString, accepted: impl ToString) -> Self {
        Self { key: key.into(), value: value.into(), why: why.to_string(), accepted: accepted.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PoolName(String);

impl PoolName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for PoolName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for PoolName {
    type Err = ParameterError;

    fn from_str(text: &str) -> Result<Self, ParameterError> {
        let accepted = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends";
        is_label_value(text.trim())
            .then(|| Self(text.trim().into()))
            .ok_or_else(|| ParameterError::new("pool", text, "it is not a pool's name", accepted))
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What the two maps of a create request mean together.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    pub pool: PoolName,
    pub failover: Failover,
    pub mkfs_options: MkfsOptions,
    pub encryption: Encryption,
    pub change: Change,
}

impl Parameters {
    pub fn parse(kind: AccessType, parameters: &Map, mutable: &Map) -> Result<Self, ParameterError> {
        let mut parsed = Self::default();
        let mut rest = Vec::new();
        for (key, value) in entries(parameters) {
            match key {
                "pool" => parsed.pool = value.parse()?,
                "mkfsOptions" => parsed.mkfs_options = MkfsOptions::parse(kind, value)?,
                "failover" => parsed.failover = value.parse()?,
                ENCRYPTION_KEY => parsed.encryption = value.parse()?,
                _ if is_filesystem_key(key) => {}
                _ => rest.push((key, value)),
            }
        }
        if !parsed.encryption.is_none() && parsed.mkfs_options.assumes_zeros() {
            let (options, why) = (parsed.mkfs_options.to_string(), "an encrypted volume starts as noise, not as zeros");
            return Err(ParameterError::new("mkfsOptions", &options, why, "options without assume_storage_prezeroed"));
        }
        let known = [IMMUTABLE_KEYS.as_slice(), &MUTABLE_KEYS].concat();
        parsed.change = parse_change(rest, &known)?.then(Change::parse(mutable)?);
        parsed.change.growth.check_kind(kind)?;
        Ok(parsed)
    }

    pub fn settings(&self) -> Settings {
        self.change.applied_to(&Settings::default())
    }
}

impl Change {
    pub fn parse(mutable: &Map) -> Result<Self, ParameterError> {
        parse_change(entries(mutable).collect(), &MUTABLE_KEYS)
    }
}

/// The two parameters that decide how much room there is. The rest is not judged: a refused
/// GetCapacity is seen by nobody, while a refused CreateVolume shows on the claim.
pub fn placement_of(parameters: &Map) -> Result<(PoolName, Provisioning), ParameterError> {
    let pool = parameters.get("pool").map(|name| name.parse()).transpose()?;
    let provisioning = parameters.get("provisioning").map(|value| parse_provisioning(value)).transpose()?;
    Ok((pool.unwrap_or_default(), provisioning.unwrap_or_default()))
}

/// The `standbyEvery` among a volume's effective parameters. `None` if it asks for no standby.
pub fn standby_every(parameters: &Map) -> Option<Duration> {
    parse_duration(parameters.get(STANDBY_KEY)?).ok().filter(|every| !every.is_zero())
}

/// The filesystem named by the older, unprefixed StorageClass key.
pub fn filesystem_of(parameters: &Map) -> Result<Option<Filesystem>, UnknownFilesystem> {
    let named = entries(parameters).find(|(key, value)| is_filesystem_key(key) && !value.is_empty());
    named.map(|(_, value)| value.parse()).transpose()
}

/// The same by the newer key. Kubernetes moves that into the capability, but other callers leave it here.
pub fn prefixed_filesystem_of(parameters: &Map) -> Result<Option<Filesystem>, UnknownFilesystem> {
    let unprefixed =
        |(key, value): (&String, &String)| Some((key.strip_prefix(METADATA_PREFIX)?.into(), value.clone()));
    filesystem_of(&parameters.iter().filter_map(unprefixed).collect())
}

/// What the parameters of a snapshot or group mean.
#[derive(Clone, Debug, Default)]
pub struct SnapshotParameters {
    /// It books its data, and not its source's size.
    pub is_thin: bool,
    /// Makes it a backup.
    pub store: Option<StoreName>,
}

impl SnapshotParameters {
    pub fn parse(parameters: &Map) -> Result<Self, ParameterError> {
        let mut parsed = Self::default();
        for (key, value) in entries(parameters) {
            match key {
                "provisioning" => parsed.is_thin = parse_provisioning(value)? == Provisioning::Thin,
                "store" => parsed.store = Some(StoreName::parse(key, value)?),
                _ => {
                    let why =
                        format!("a snapshot has no such parameter{}", did_you_mean(key, ["provisioning", "store"]));
                    return Err(ParameterError::new(key, value, why, "the keys provisioning and store"));
                }
            }
        }
        Ok(parsed)
    }
}

/// `NAMESPACE/NAME` of the Kubernetes claim behind a request.
pub fn claim_of(parameters: &Map) -> Option<String> {
    let part = |key| parameters.get(&format!("{METADATA_PREFIX}pvc/{key}"));
    Some(format!("{}/{}", part("namespace")?, part("name")?))
}

/// Whether Kubernetes is about to make an object for what is created.
pub fn is_from_sidecar(parameters: &Map) -> bool {
    ["pv/name", "volumesnapshotcontent/name"]
        .iter()
        .any(|key| parameters.contains_key(&format!("{METADATA_PREFIX}{key}")))
}

fn is_filesystem_key(key: &str) -> bool {
    key.eq_ignore_ascii_case("fstype")
}

fn entries(map: &Map) -> impl Iterator<Item = (&str, &str)> {
    let all = map.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    all.filter(|(key, _)| !key.starts_with(METADATA_PREFIX))
}

fn parse_change(mut entries: Vec<(&str, &str)>, known: &[&str]) -> Result<Change, ParameterError> {
    // The keys for both directions go first, so that the specific ones win.
    entries.sort_by_key(|(key, _)| !matches!(*key, "iops" | "throughput"));
    let mut change = Change::default();
    for (key, value) in entries {
        match key {
            "provisioning" => change.provisioning = Some(parse_provisioning(value)?),
            "keepDeletedFor" => change.keep_deleted_seconds = Some(parse_seconds(key, value)?),
            "backupStore" if value.trim().is_empty() => change.backups.store = Some(None),
            "backupStore" => change.backups.store = Some(Some(StoreName::parse(key, value)?)),
            "backupEvery" => change.backups.every_seconds = Some(parse_seconds(key, value)?),
            "backupKeep" => change.backups.keep = Some(parse_backup_keep(value)?),
            STANDBY_KEY => change.standby_seconds = Some(parse_standby_every(value)?),
            growth::AT_KEY => change.growth.at_percent = Some(growth::parse_at(value)?),
            growth::TO_KEY => change.growth.cap = Some(growth::parse_cap(value)?),
            _ if MUTABLE_KEYS.contains(&key) => {
                for kind in LimitKind::ALL.into_iter().filter(|kind| key == kind.key() || key == kind.general_key()) {
                    let limit = parse_limit(kind, key, value)?;
                    change.set_limit(LimitChange { kind, limit, key: key.into(), value: value.into() });
                }
            }
            _ => {
                let why = if IMMUTABLE_KEYS.contains(&key) || is_filesystem_key(key) {
                    "it is immutable, and can be given only among the parameters of a new volume".into()
                } else {
                    format!("the key is unknown{}", did_you_mean(key, known.iter().copied()))
                };
                return Err(ParameterError::new(key, value, why, format!("the keys {}", known.join(", "))));
            }
        }
    }
    Ok(change)
}

fn parse_provisioning(value: &str) -> Result<Provisioning, ParameterError> {
    match value.trim().to_lowercase().as_str() {
        "thick" => Ok(Provisioning::Thick),
        "thin" => Ok(Provisioning::Thin),
        _ => {
            let why = format!("the value is unknown{}", did_you_mean(value, ["thick", "thin"]));
            Err(ParameterError::new("provisioning", value, why, "thick or thin"))
        }
    }
}

fn parse_limit(kind: LimitKind, key: &str, value: &str) -> Result<Limit, ParameterError> {
    // cgroups say "max".
    if ["unlimited", "max"].iter().any(|word| value.trim().eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    let (number, accepted) = if kind.counts_operations() {
        (parse_count(value), "unlimited, or a count per second such as 5000")
    } else {
        (parse_quantity(value), "unlimited, or bytes per second such as 100Mi")
    };
    let why = match number {
        Ok(0) => "a limit of zero would stop all I/O".into(),
        Ok(count) if kind.counts_operations() && count > MOST_IOPS => format!("the kernel's most is {MOST_IOPS}"),
        Ok(number) => return Ok(NonZeroU64::new(number)),
        Err(error) => format!("{error}{}", did_you_mean(value, ["unlimited"])),
    };
    Err(ParameterError::new(key, value, why, accepted))
}

impl FromStr for Failover {
    type Err = ParameterError;

    fn from_str(value: &str) -> Result<Self, ParameterError> {
        Self::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(value.trim())).ok_or_else(|| {
            let why = format!("the value is unknown{}", did_you_mean(value, Self::ALL.map(Self::name)));
            ParameterError::new("failover", value, why, "pinned, durability or availability")
        })
    }
}

/// Rounds up, since a promise to keep data must not be cut short.
fn parse_seconds(key: &str, value: &str) -> Result<u64, ParameterError> {
    let why = match parse_duration(value) {
        Ok(duration) if duration <= LONGEST_KEEP => {
            return Ok(duration.as_secs() + u64::from(duration.subsec_nanos() > 0));
        }
        Ok(_) => "it is longer than 100 years".into(),
        Err(error) => error.to_string(),
    };
    Err(ParameterError::new(key, value, why, "0, or a duration such as 24h or 7d"))
}

fn parse_standby_every(value: &str) -> Result<u64, ParameterError> {
    let seconds = parse_seconds(STANDBY_KEY, value)?;
    if seconds == 0 || seconds >= SHORTEST_STANDBY_INTERVAL.as_secs() {
        return Ok(seconds);
    }
    let accepted = format!("0, or a duration from {}", show_duration(SHORTEST_STANDBY_INTERVAL));
    Err(ParameterError::new(STANDBY_KEY, value, "each round takes a snapshot, and that is too often", accepted))
}

fn parse_backup_keep(value: &str) -> Result<NonZeroU32, ParameterError> {
    let why = match parse_count(value).map(|count| u32::try_from(count).ok().filter(|count| *count <= MOST_KEPT)) {
        Ok(Some(count)) => match NonZeroU32::new(count) {
            Some(count) => return Ok(count),
            None => "the last good backup is always kept".into(),
        },
        Ok(None) => "that is too many".into(),
        Err(error) => error.to_string(),
    };
    Err(ParameterError::new("backupKeep", value, why, format!("a count from 1 to {MOST_KEPT}")))
}
