//! What an NVMe disk says of its own wear, in its SMART log.

use std::{collections::BTreeSet, fs::File, path::PathBuf};

use super::{
    device::{self, read_attribute},
    stack, sys,
};

/// By their bits in the log's first byte.
const WARNINGS: [&str; 5] = [
    "its spare blocks run out",
    "its temperature is out of range",
    "its reliability is degraded",
    "it has become read-only",
    "its cache is no longer safe from a power cut",
];
/// The log counts in thousands of sectors.
const DATA_UNIT: u64 = 512_000;

#[derive(Debug, PartialEq)]
pub struct Wear {
    pub disk: PathBuf,
    pub serial: String,
    /// Of the life that its maker rates it for. It goes on past 100.
    pub used_percent: u8,
    pub spare_percent: u8,
    pub written_bytes: u64,
    pub media_errors: u64,
    pub critical_warning: u8,
}

impl Wear {
    fn parse(disk: PathBuf, serial: String, log: &[u8; 512]) -> Self {
        let counter = |index: usize| u64::try_from(u128::from_le_bytes(log.as_chunks().0[index])).unwrap_or(u64::MAX);
        Self {
            disk,
            serial,
            used_percent: log[5],
            spare_percent: log[3],
            written_bytes: counter(3).saturating_mul(DATA_UNIT),
            media_errors: counter(10),
            critical_warning: log[0],
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = &'static str> {
        (0..).zip(WARNINGS).filter(|(bit, _)| self.critical_warning & 1 << bit != 0).map(|(_, text)| text)
    }
}

/// Of the NVMe disks that these devices or directories lie on. One that does not tell is left out.
pub fn wear_under(places: &[PathBuf]) -> Vec<Wear> {
    let disks: BTreeSet<_> = places.iter().flat_map(|place| stack::disks_under(place)).collect();
    let read = |name: &String| {
        let log = sys::nvme_smart_log(&device::open(name, File::options().read(true)).ok()?).ok()?;
        let serial = read_attribute(name, "device/serial").unwrap_or_default();
        Some(Wear::parse(PathBuf::from("/dev").join(name), serial, &log))
    };
    disks.iter().filter(|name| name.starts_with("nvme")).filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_read_at_the_offsets_of_the_specification() {
        let mut log = [0; 512];
        (log[0], log[3], log[4], log[5], log[32], log[49], log[160]) = (0b101, 7, 10, 112, 9, 1, 3);
        let wear = Wear::parse(PathBuf::new(), String::new(), &log);
        assert_eq!((wear.used_percent, wear.spare_percent, wear.media_errors), (112, 7, 3));
        assert_eq!(wear.written_bytes, 256 * 512_000);
        assert_eq!(wear.warnings().collect::<Vec<_>>(), [WARNINGS[0], WARNINGS[2]]);
    }
}
