//! An ext4's superblock, and where it keeps the metadata that growing it rewrites.
//!
//! Offsets are those of the kernel's Documentation/filesystems/ext4.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use crate::{
    linux::{Doing, SysError},
    volume::Bytes,
};

pub const BLOCK: u64 = 4096;

const STATE_CLEAN: u64 = 0x1;
const STATE_ERRORS: u64 = 0x2;
const COMPAT_RESIZE_INODE: u64 = 0x10;
const COMPAT_SPARSE_SUPER2: u64 = 0x200;
const INCOMPAT_RECOVER: u64 = 0x4;
const INCOMPAT_META_BG: u64 = 0x10;
const INCOMPAT_64BIT: u64 = 0x80;
const INCOMPAT_MMP: u64 = 0x100;
const RO_COMPAT_SPARSE_SUPER: u64 = 0x1;
const RO_COMPAT_QUOTA: u64 = 0x100;
const RO_COMPAT_BIGALLOC: u64 = 0x200;
const RO_COMPAT_METADATA_CSUM: u64 = 0x400;
const RESIZE_INODE: u64 = 7;

fn number(bytes: &[u8], offset: usize, width: usize) -> u64 {
    let field = bytes.get(offset..offset + width).unwrap_or_default();
    field.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

pub struct Layout([u8; 1024]);

impl From<[u8; 1024]> for Layout {
    fn from(superblock: [u8; 1024]) -> Self {
        Self(superblock)
    }
}

impl Layout {
    pub fn read(device: &Path) -> Result<Self, SysError> {
        let mut superblock = [0; 1024];
        File::open(device).and_then(|file| file.read_exact_at(&mut superblock, 1024)).at("read", device)?;
        Ok(Self(superblock))
    }

    fn field(&self, offset: usize, width: usize) -> u64 {
        number(&self.0, offset, width)
    }

    fn has_4k_blocks(&self) -> bool {
        self.field(0x18, 4) == 2
    }

    fn incompat(&self, features: u64) -> bool {
        self.field(0x60, 4) & features != 0
    }

    pub fn has_magic(&self) -> bool {
        self.field(0x38, 2) == 0xEF53
    }

    /// The filesystem's UUID and its last mount time, if the superblock is whole.
    pub fn last_mount(&self) -> Option<(&[u8], u64)> {
        self.has_magic().then(|| (&self.0[0x68..0x78], self.field(0x2C, 4)))
    }

    pub fn has_errors(&self) -> bool {
        self.field(0x3A, 2) & STATE_ERRORS != 0 || self.field(0x194, 4) != 0
    }

    /// With a journal, this holds after a crash too.
    pub fn was_unmounted_cleanly(&self) -> bool {
        self.field(0x3A, 2) & STATE_CLEAN != 0
    }

    pub fn journal_awaits_replay(&self) -> bool {
        self.incompat(INCOMPAT_RECOVER)
    }

    pub fn was_used_or_checked_since(&self, earlier: &Self) -> bool {
        let differs = |offset| self.field(offset, 4) != earlier.field(offset, 4);
        // e2fsck writes the superblock a field at a time, and the checksum last.
        let is_whole = self.field(0x64, 4) & RO_COMPAT_METADATA_CSUM == 0
            || self.field(0x3FC, 4) == u64::from(!crc32c::crc32c(&self.0[..0x3FC]));
        is_whole
            && self.last_mount().is_some_and(|(id, _)| *id == earlier.0[0x68..0x78])
            && (differs(0x2C) || differs(0x40))
    }

    pub fn from_block_zero(block: &[u8]) -> Option<Self> {
        Some(Self(block.get(1024..2048)?.try_into().ok()?))
    }

    fn blocks(&self) -> u64 {
        self.field(0x4, 4) | if self.incompat(INCOMPAT_64BIT) { self.field(0x150, 4) << 32 } else { 0 }
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.blocks().saturating_mul(BLOCK))
    }

    fn blocks_per_group(&self) -> u64 {
        self.field(0x20, 4).max(1)
    }

    fn descriptor_size(&self) -> u64 {
        if self.incompat(INCOMPAT_64BIT) { self.field(0xFE, 2).max(1) } else { 32 }
    }

    fn groups(&self) -> u64 {
        self.blocks().div_ceil(self.blocks_per_group())
    }

    /// The blocks that hold group descriptors or are reserved for more.
    fn table_room(&self) -> u64 {
        (self.groups() * self.descriptor_size()).div_ceil(BLOCK) + self.field(0xCE, 2)
    }

    /// The size up to which resize2fs moves nothing. `None` for a layout that is not the usual one.
    pub fn in_place_limit(&self) -> Option<Bytes> {
        let unusual_ro = RO_COMPAT_QUOTA | RO_COMPAT_BIGALLOC;
        let usual = matches!(self.descriptor_size(), 32 | 64)
            && self.field(0x5C, 4) & (COMPAT_RESIZE_INODE | COMPAT_SPARSE_SUPER2) == COMPAT_RESIZE_INODE
            && !self.incompat(INCOMPAT_META_BG | INCOMPAT_MMP)
            && self.field(0x64, 4) & (RO_COMPAT_SPARSE_SUPER | unusual_ro) == RO_COMPAT_SPARSE_SUPER;
        let groups = self.table_room() * (BLOCK / self.descriptor_size());
        usual.then(|| Bytes(groups.saturating_mul(self.blocks_per_group() * BLOCK)))
    }

    pub fn grows_in_place(&self, size: Bytes) -> bool {
        self.in_place_limit().is_some_and(|limit| size <= limit)
    }

    /// The blocks in use that resize2fs may overwrite on the way to `size`, block 0 first.
    ///
    /// In place, those are superblocks, descriptors, bitmaps and the resize inode. Otherwise the
    /// answer is the whole filesystem.
    pub fn blocks_at_risk(&self, device: &File, size: Bytes) -> io::Result<Vec<Range<u64>>> {
        if !self.has_4k_blocks() {
            return Err(io::Error::other("the ext4 superblock has an unexpected block size"));
        }
        if !self.grows_in_place(size) {
            return Ok(std::iter::once(0..self.blocks()).collect());
        }
        let (groups, per_group, descriptor) = (self.groups(), self.blocks_per_group(), self.descriptor_size());
        let starts = (0..groups).filter(|group| holds_superblock(*group)).map(|group| group * per_group);
        let mut ranges: Vec<_> =
            starts.map(|start| start..(start + 1 + self.table_room()).min(self.blocks())).collect();
        let mut add = |block: u64| ranges.push(block..block + 1);
        for group in 0..groups {
            let mut entry = [0; 64];
            device.read_exact_at(&mut entry, BLOCK + group * descriptor)?;
            let high = |offset| if descriptor == 64 { number(&entry, offset + 0x20, 4) << 32 } else { 0 };
            let [block_bitmap, inode_bitmap, inode_table] =
                [0, 4, 8].map(|offset| number(&entry, offset, 4) | high(offset));
            add(block_bitmap);
            add(inode_bitmap);
            if group == 0 {
                let inode = inode_table * BLOCK + (RESIZE_INODE - 1) * self.field(0x58, 2);
                let mut double_indirect = [0; 4];
                device.read_exact_at(&mut double_indirect, inode + 0x28 + 13 * 4)?;
                add(inode / BLOCK);
                add(u32::from_le_bytes(double_indirect).into());
            }
        }
        Ok(ranges)
    }
}

/// Group 0, and the powers of 3, 5 and 7.
fn holds_superblock(group: u64) -> bool {
    group == 0 || [3u64, 5, 7].into_iter().any(|base| base.pow(group.ilog(base)) == group)
}
