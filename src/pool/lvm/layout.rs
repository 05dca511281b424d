//! A volume group as LVM reports it.

use std::{collections::BTreeMap, ops::Range};

use rangemap::RangeSet;
use serde_json::Value;

use crate::{
    linux::{Doing, SysError, lvm_shell::LvmShell},
    volume::Bytes,
};

/// Extent numbers on one disk.
pub type Extents = RangeSet<u64>;

pub fn count(extents: &Extents) -> u64 {
    extents.iter().map(|range| range.end - range.start).sum()
}

#[derive(Clone, Default)]
pub struct Layout {
    pub uuid: String,
    /// Goes up with each change of the metadata, by anyone.
    pub seqno: u64,
    pub extent: Bytes,
    pub size: Bytes,
    pub tags: Vec<String>,
    /// By UUID.
    pub disks: BTreeMap<String, PhysicalVolume>,
    pub volumes: BTreeMap<String, LogicalVolume>,
}

#[derive(Clone, Default)]
pub struct PhysicalVolume {
    /// `None` while the disk is away.
    pub path: Option<String>,
    /// Stays set when a disk returns after the metadata has changed.
    pub missing: bool,
    pub tags: Vec<String>,
    pub free: Extents,
    pub extents: u64,
    /// As of the last report.
    pub used_extents: u64,
    /// Each with its logical volume. Only for a disk that is being emptied, since a layout is often cloned.
    pub segments: Vec<(String, Range<u64>)>,
}

impl PhysicalVolume {
    pub fn is_being_removed(&self) -> bool {
        self.tags.iter().any(|tag| tag == super::tags::REMOVING)
    }
}

#[derive(Clone, Default)]
pub struct LogicalVolume {
    pub size: Bytes,
    pub tags: Vec<String>,
    /// The thin pool that it lies in.
    pub pool: String,
    /// What a thin volume or thin pool has written. Known only while it is active.
    pub used: Bytes,
    pub metadata_size: Bytes,
    pub metadata_used: Bytes,
    pub on_missing_disk: bool,
    /// LVM reports some fault, such as a thin pool that has run out of space.
    pub is_unwell: bool,
    /// The volume that this is a snapshot of.
    pub origin: String,
}

impl LogicalVolume {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|its| its == tag)
    }
}

/// LVM gives every field as text.
struct Row<'a>(&'a Value);

impl Row<'_> {
    fn text(&self, field: &str) -> String {
        self.0[field].as_str().unwrap_or_default().into()
    }

    fn number(&self, field: &str) -> Result<u64, SysError> {
        self.text(field).parse().map_err(std::io::Error::other).doing(|| format!("read {field} in LVM's report"))
    }

    fn tags(&self, field: &str) -> Vec<String> {
        self.text(field).split_terminator(',').map(String::from).collect()
    }

    /// Percentages have two decimals.
    fn share(&self, field: &str, whole: Bytes) -> Bytes {
        let hundredths: u128 = self.text(field).replace('.', "").parse().unwrap_or(0);
        Bytes((u128::from(whole.0) * hundredths / 10_000).try_into().unwrap_or(whole.0))
    }
}

fn rows<'a>(report: &'a Value, section: &str) -> impl Iterator<Item = Row<'a>> + use<'a> {
    report[section].as_array().into_iter().flatten().map(Row)
}

impl Layout {
    pub fn read(shell: &mut LvmShell, group: &str) -> Result<Self, SysError> {
        let report = shell.run(&format!(
            "fullreport --configreport vg -o vg_uuid,vg_seqno,vg_extent_size,vg_size,vg_tags \
             --configreport pv -o pv_uuid,pv_name,pv_missing,pv_allocatable,pv_tags,pv_pe_count,pv_pe_alloc_count \
             --configreport pvseg -o pv_uuid,pvseg_start,pvseg_size,lv_name \
             --configreport lv -o lv_name,lv_size,lv_tags,pool_lv,origin,data_percent,lv_metadata_size,metadata_percent,lv_health_status \
             --configreport seg -o seg_start --all {group}"
        ))?;
        let vg = Row(&report["vg"][0]);
        let mut layout = Self {
            uuid: vg.text("vg_uuid"),
            seqno: vg.number("vg_seqno")?,
            extent: Bytes(vg.number("vg_extent_size")?),
            size: Bytes(vg.number("vg_size")?),
            tags: vg.tags("vg_tags"),
            ..Self::default()
        };
        for pv in rows(&report, "pv") {
            let mut disk = PhysicalVolume {
                path: Some(pv.text("pv_name")).filter(|path| path.starts_with('/')),
                missing: pv.text("pv_missing") == "1",
                tags: pv.tags("pv_tags"),
                extents: pv.number("pv_pe_count")?,
                used_extents: pv.number("pv_pe_alloc_count")?,
                ..Default::default()
            };
            let (uuid, usable) = (pv.text("pv_uuid"), !disk.missing && pv.text("pv_allocatable") == "1");
            for segment in rows(&report, "pvseg").filter(|segment| segment.0["pv_uuid"] == uuid) {
                let (start, length) = (segment.number("pvseg_start")?, segment.number("pvseg_size")?);
                if segment.0["lv_name"] == "" {
                    disk.free.extend((usable && length > 0).then_some(start..start + length));
                } else if disk.is_being_removed() {
                    disk.segments.push((segment.text("lv_name"), start..start + length));
                }
            }
            layout.disks.insert(uuid, disk);
        }
        for lv in rows(&report, "lv") {
            let (size, metadata_size) =
                (Bytes(lv.number("lv_size")?), Bytes(lv.number("lv_metadata_size").unwrap_or(0)));
            let volume = LogicalVolume {
                size,
                tags: lv.tags("lv_tags"),
                pool: lv.text("pool_lv"),
                used: lv.share("data_percent", size),
                metadata_size,
                metadata_used: lv.share("metadata_percent", metadata_size),
                on_missing_disk: lv.text("lv_health_status") == "partial",
                is_unwell: !lv.text("lv_health_status").is_empty(),
                origin: lv.text("origin"),
            };
            layout.volumes.insert(lv.text("lv_name"), volume);
        }
        Ok(layout)
    }

    pub fn bytes(&self, extents: u64) -> Bytes {
        Bytes(extents.saturating_mul(self.extent.0))
    }

    pub fn extents(&self, size: Bytes) -> u64 {
        size.0.div_ceil(self.extent.0.max(1))
    }

    pub fn free(&self) -> Bytes {
        self.bytes(self.disks.values().map(|disk| count(&disk.free)).sum())
    }

    pub fn missing_disks(&self) -> usize {
        self.disks.values().filter(|disk| disk.missing).count()
    }

    /// Extents in the form that LVM's commands take: ` /dev/a:0-9:20-29 /dev/b:0-19`.
    pub fn spell(&self, extents: &BTreeMap<String, Extents>) -> String {
        let on_disk = |(uuid, ranges): (&String, &Extents)| {
            let ranges: String = ranges.iter().map(|range| format!(":{}-{}", range.start, range.end - 1)).collect();
            // A disk that is away makes the command fail, where leaving it out would let LVM choose.
            format!(" {}{ranges}", self.disks.get(uuid).and_then(|disk| disk.path.as_deref()).unwrap_or("/missing"))
        };
        extents.iter().map(on_disk).collect()
    }
}
