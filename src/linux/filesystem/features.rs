//! Which kernel a filesystem needs, going by the feature flags in its superblock.

use super::kernel_version;
use crate::{
    linux::{
        SysError,
        image::{Buffer, Image},
    },
    volume::{Filesystem, KernelVersion},
};

/// A word of flags that a kernel must know to mount for writing.
struct Flags {
    offset: usize,
    /// Those that the oldest supported kernel knows.
    old: u32,
    /// Each with the first kernel that knows it.
    newer: &'static [(u32, KernelVersion)],
}

/// The incompatible and the read-only-compatible features. Of btrfs's 64 bits, only the lower half is in use.
fn flags_of(filesystem: Filesystem) -> [Flags; 2] {
    match filesystem {
        Filesystem::Ext4 => [
            Flags { offset: 1024 + 0x60, old: 0x3_E7D6, newer: &[] },
            // Orphans are present. Without any, orphan_file mounts anywhere.
            Flags { offset: 1024 + 0x64, old: 0xB77F, newer: &[(0x1_0000, KernelVersion(5, 15))] },
        ],
        Filesystem::Xfs => [
            // bigtime, nrext64, exchange and parent, metadir
            Flags {
                offset: 216,
                old: 0x7,
                newer: &[
                    (0x8, KernelVersion(5, 10)),
                    (0x20, KernelVersion(5, 19)),
                    (0xC0, KernelVersion(6, 10)),
                    (0x100, KernelVersion(6, 13)),
                ],
            },
            // inobtcount
            Flags { offset: 212, old: 0x7, newer: &[(0x8, KernelVersion(5, 10))] },
        ],
        Filesystem::Btrfs => [
            // raid-stripe-tree and squota
            Flags { offset: 0xBC, old: 0xFFF, newer: &[(0x1_4000, KernelVersion(6, 7))] },
            // verity, block-group-tree
            Flags { offset: 0xB4, old: 0x3, newer: &[(0x4, KernelVersion(5, 15)), (0x8, KernelVersion(6, 1))] },
        ],
    }
}

/// `None` if any supported kernel will do. `known_good` is one that has mounted it, besides the running one.
///
/// Distributions backport features, so the answer is never newer than those two.
pub fn oldest_kernel(
    filesystem: Filesystem,
    data: &Image,
    known_good: Option<KernelVersion>,
) -> Result<Option<KernelVersion>, SysError> {
    let (start, mut buffer) = (if filesystem == Filesystem::Btrfs { 64 << 10 } else { 0 }, Buffer::default());
    let superblock = data.read(start..start + 4096, &mut buffer)?;
    let newest = kernel_version().max(known_good.unwrap_or_default());
    let needed = flags_of(filesystem).into_iter().filter_map(|Flags { offset, old, newer }| {
        let word = *superblock.get(offset..)?.first_chunk()?;
        let set =
            !old & if filesystem == Filesystem::Xfs { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) };
        let since = |bit: u32| newer.iter().find(|(bits, _)| bits & bit != 0).map_or(newest, |(_, since)| *since);
        (0..u32::BITS).map(|index| 1 << index).filter(|bit| set & bit != 0).map(since).max()
    });
    Ok(needed.max().map(|needed| needed.min(newest)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::{AccessType, MkfsOptions};

    #[test]
    fn the_flags_that_mkfs_sets_are_found() {
        for (filesystem, options, needed) in [
            (Filesystem::Ext4, "", None),
            (Filesystem::Xfs, "", None),
            (Filesystem::Btrfs, "", None),
            (Filesystem::Xfs, "-m bigtime=1", Some(KernelVersion(5, 10))),
            (Filesystem::Xfs, "-i nrext64=1", Some(KernelVersion(5, 19))),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(300 << 20).unwrap();
            super::super::format(
                filesystem,
                file.path(),
                &MkfsOptions::parse(AccessType::Mount(filesystem), options).unwrap(),
                true,
            )
            .unwrap();
            let found =
                oldest_kernel(filesystem, &Image::open(file.path(), false).unwrap(), Some(KernelVersion(99, 0)));
            assert_eq!(found.unwrap(), needed, "{filesystem} {options}");
        }
    }
}
