//! Safe wrappers for the system calls that nix and rustix lack. Layouts follow the kernel's UAPI headers.
#![allow(unsafe_code)]

use std::{
    fs::File,
    ops::Range,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use nix::{
    Result,
    errno::Errno,
    libc, request_code_read, request_code_readwrite, request_code_write,
    sys::{ioctl::ioctl_num_type, prctl, signal::Signal},
};

/// # Safety
/// `request` must read and write no more than a `T`, and leave a valid `T` behind.
unsafe fn ioctl<T>(file: &File, request: ioctl_num_type, argument: &mut T) -> Result<()> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument's layout.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(argument)) }).map(drop)
}

/// The loop requests whose argument is a plain number.
#[derive(Clone, Copy)]
pub enum LoopRequest {
    Detach = 0x4C01,
    RereadSize = 0x4C07,
    Add = 0x4C80,
    Remove = 0x4C81,
}

pub fn loop_request(file: &File, request: LoopRequest, number: u32) -> Result<()> {
    // SAFETY: none of these requests takes a pointer.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as ioctl_num_type, libc::c_ulong::from(number)) };
    Errno::result(result).map(drop)
}

pub const LO_FLAGS_READ_ONLY: u32 = 1;
pub const LO_FLAGS_AUTOCLEAR: u32 = 4;
pub const LO_FLAGS_DIRECT_IO: u32 = 16;

/// `struct loop_info64`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LoopInfo {
    pub backing_device: u64,
    pub backing_inode: u64,
    /// Set if what backs it is a device, and no file.
    pub backing_block_device: u64,
    offset_and_limit: [u64; 2],
    number_and_cipher: [u32; 2],
    pub key_size: u32,
    pub flags: u32,
    file_name: [[u8; 32]; 2],
    unused: [u64; 14],
}

impl LoopInfo {
    pub fn label(&self) -> &[u8] {
        self.file_name.as_flattened().split(|byte| *byte == 0).next().unwrap_or_default()
    }
}

#[repr(C)]
#[derive(Default)]
struct LoopConfig {
    fd: i32,
    block_size: u32,
    info: LoopInfo,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<LoopInfo>() == 232 && size_of::<LoopConfig>() == 304);

pub fn loop_configure(device: &File, backing: &File, block_size: u32, flags: u32, label: &str) -> Result<()> {
    let mut config = LoopConfig { fd: backing.as_raw_fd(), block_size, ..Default::default() };
    config.info.flags = flags;
    let name = config.info.file_name.as_flattened_mut();
    name.iter_mut().zip(label.bytes().take(63)).for_each(|(slot, byte)| *slot = byte);
    // SAFETY: LOOP_CONFIGURE reads a `struct loop_config`.
    unsafe { ioctl(device, 0x4C0A, &mut config) }
}

pub fn loop_status(device: &File) -> Result<LoopInfo> {
    let mut info = LoopInfo::default();
    // SAFETY: LOOP_GET_STATUS64 fills a `struct loop_info64`.
    unsafe { ioctl(device, 0x4C05, &mut info) }.map(|()| info)
}

pub fn loop_set_status(device: &File, mut info: LoopInfo) -> Result<()> {
    // SAFETY: LOOP_SET_STATUS64 reads a `struct loop_info64`.
    unsafe { ioctl(device, 0x4C04, &mut info) }
}

/// `struct nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default)]
struct NvmeCommand {
    opcode: u8,
    flags_and_reserved: [u8; 3],
    namespace: u32,
    unused: [u64; 2],
    address: u64,
    metadata_length: u32,
    data_length: u32,
    dword_10: u32,
    rest: [u32; 7],
}

const _: () = assert!(size_of::<NvmeCommand>() == 72);

pub fn nvme_smart_log(disk: &File) -> Result<[u8; 512]> {
    const GET_LOG_PAGE: u8 = 2;
    const SMART: u32 = 2;
    const RETAIN_EVENT: u32 = 1 << 15;
    let mut log = [0; 512];
    let mut command = NvmeCommand {
        opcode: GET_LOG_PAGE,
        namespace: u32::MAX,
        address: log.as_mut_ptr().expose_provenance() as u64,
        data_length: 512,
        // The length is in dwords, less one.
        dword_10: 127 << 16 | RETAIN_EVENT | SMART,
        ..Default::default()
    };
    // SAFETY: NVME_IOCTL_ADMIN_CMD takes this struct, and writes `data_length` bytes to `log`, which outlives the call.
    unsafe { ioctl(disk, request_code_readwrite!(b'N', 0x41, size_of::<NvmeCommand>()), &mut command) }.map(|()| log)
}

pub const EXTENTS_PER_CALL: u32 = 128;

#[repr(C)]
struct ExtentMap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
    /// `struct fiemap_extent`: logical offset, physical offset, length, and four more words.
    extents: [[u64; 7]; EXTENTS_PER_CALL as usize],
}

pub struct Extent {
    pub in_file: Range<u64>,
    pub on_disk: Range<u64>,
    pub is_shared: bool,
    /// It reads as zeros.
    pub is_unwritten: bool,
    /// Its address says nothing about its content, as when it is compressed.
    pub is_opaque: bool,
}

/// The next allocated ranges of a file from `start` on, unwritten ones included.
pub fn next_extents(file: &File, start: u64, length: u64, flush: bool) -> Result<Vec<Extent>> {
    const SHARED: u32 = 0x2000;
    const UNWRITTEN: u32 = 0x800;
    // Unknown, delayed, encoded, not aligned, inline and tail.
    const OPAQUE: u32 = 0x2 | 0x4 | 0x8 | 0x100 | 0x200 | 0x400;
    let extents = [[0; 7]; EXTENTS_PER_CALL as usize];
    let mut map =
        ExtentMap { start, length, flags: flush.into(), mapped: 0, capacity: EXTENTS_PER_CALL, reserved: 0, extents };
    // SAFETY: FS_IOC_FIEMAP fills its 32-byte header and at most `capacity` extents.
    unsafe { ioctl(file, request_code_readwrite!(b'f', 11, 32), &mut map) }?;
    let describe = |&[logical, physical, length, _, _, flags, _]: &[u64; 7]| {
        let [a, b, c, d, ..] = flags.to_ne_bytes();
        let [is_shared, is_unwritten, is_opaque] =
            [SHARED, UNWRITTEN, OPAQUE].map(|mask| u32::from_ne_bytes([a, b, c, d]) & mask != 0);
        let (in_file, on_disk) = (logical..logical + length, physical..physical + length);
        Extent { in_file, on_disk, is_shared, is_unwritten: is_unwritten && !is_opaque, is_opaque }
    };
    Ok(map.extents.iter().take(map.mapped as usize).map(describe).collect())
}

pub fn clone_range(from: &File, to: &File, range: Range<u64>) -> Result<()> {
    // `struct file_clone_range`: the source's descriptor, its offset, the length, and the target's offset.
    let mut request = [from.as_raw_fd().unsigned_abs().into(), range.start, range.end - range.start, range.start];
    // SAFETY: FICLONERANGE reads these 32 bytes.
    unsafe { ioctl(to, request_code_write!(0x94, 13, 32), &mut request) }
}

/// Has `to` share the blocks of `from` in place of its own, unless the bytes differ. Returns how many it does.
pub fn dedupe_range(from: &File, start: u64, to: &File, range: Range<u64>) -> Result<u64> {
    /// `struct file_dedupe_range`, with one `struct file_dedupe_range_info`.
    #[repr(C)]
    #[derive(Default)]
    struct Request {
        start: u64,
        length: u64,
        targets: u16,
        reserved: [u16; 3],
        target: i64,
        target_start: u64,
        shared: u64,
        /// 0 if they were the same, 1 if not, or else a negative errno.
        status: i32,
        padding: u32,
    }
    let (length, target, target_start) = (range.end - range.start, to.as_raw_fd().into(), range.start);
    let mut request = Request { start, length, targets: 1, target, target_start, ..Request::default() };
    // SAFETY: FIDEDUPERANGE reads and fills its 24-byte header and `targets` entries of 32 bytes.
    unsafe { ioctl(from, request_code_readwrite!(0x94, 54, 24), &mut request) }?;
    if request.status < 0 { Err(Errno::from_raw(-request.status)) } else { Ok(request.shared) }
}

const RECORDS_PER_CALL: u32 = 512;

/// `struct fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct SpaceRecord {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

#[repr(C)]
struct SpaceMap {
    flags: [u32; 2],
    capacity: u32,
    entries: u32,
    reserved: [u64; 6],
    keys: [SpaceRecord; 2],
    records: [SpaceRecord; RECORDS_PER_CALL as usize],
}

/// Tells `free` each range that a mounted ext4 or XFS has free on the device `device`.
pub fn free_ranges(root: &File, device: u64, mut free: impl FnMut(Range<u64>)) -> Result<()> {
    const SPECIAL_OWNER: u32 = 0x10;
    const LAST: u32 = 0x20;
    const OWNED_BY_NOBODY: u64 = 1;
    let (none, most) = (SpaceRecord::default(), u64::MAX);
    let end = SpaceRecord { device: u32::MAX, flags: u32::MAX, physical: most, owner: most, offset: most, ..none };
    let records = [none; RECORDS_PER_CALL as usize];
    let mut map = SpaceMap {
        flags: [0; 2],
        capacity: RECORDS_PER_CALL,
        entries: 0,
        reserved: [0; 6],
        keys: [none, end],
        records,
    };
    loop {
        // SAFETY: FS_IOC_GETFSMAP fills its 192-byte header and at most `capacity` records.
        unsafe { ioctl(root, request_code_readwrite!(b'X', 59, 192), &mut map) }?;
        let records = map.records.get(..map.entries as usize).unwrap_or_default();
        let is_free = |it: &&SpaceRecord| it.flags & SPECIAL_OWNER != 0 && it.owner == OWNED_BY_NOBODY;
        for record in records.iter().filter(is_free).filter(|it| u64::from(it.device) == device) {
            free(record.physical..record.physical + record.length);
        }
        match records.last().filter(|last| last.flags & LAST == 0) {
            Some(last) => map.keys[0] = *last,
            None => return Ok(()),
        }
    }
}

/// The unit in which XFS allocates for overwrites of shared blocks.
pub fn xfs_set_overwrite_unit(file: &File, bytes: u32) -> Result<()> {
    const FS_XFLAG_COWEXTSIZE: u32 = 0x1_0000;
    // `struct fsxattr`: the flags, three other numbers, this unit, and padding.
    let mut attributes = [0u32; 7];
    // SAFETY: FS_IOC_FSGETXATTR fills these 28 bytes.
    unsafe { ioctl(file, request_code_read!(b'X', 31, 28), &mut attributes) }?;
    (attributes[0], attributes[4]) = (attributes[0] | FS_XFLAG_COWEXTSIZE, bytes);
    // SAFETY: FS_IOC_FSSETXATTR reads them.
    unsafe { ioctl(file, request_code_write!(b'X', 32, 28), &mut attributes) }
}

pub fn set_frozen(root: &File, frozen: bool) -> Result<()> {
    let request = request_code_readwrite!(b'X', if frozen { 119 } else { 120 }, size_of::<libc::c_int>());
    // SAFETY: FIFREEZE and FITHAW ignore their argument.
    unsafe { ioctl(root, request, &mut 0i32) }
}

pub fn discard(device: &File, range: &Range<u64>) -> Result<()> {
    // SAFETY: BLKDISCARD reads a start and a length of 64 bits each.
    unsafe { ioctl(device, 0x1277, &mut [range.start, range.end - range.start]) }
}

/// Grows the data section to `bytes` and keeps the share that inodes may take.
pub fn xfs_grow(root: &File, bytes: u64) -> Result<()> {
    #[repr(C)]
    struct Growth {
        blocks: u64,
        inode_percent: u32,
    }
    let mut geometry = [0u32; 28];
    // SAFETY: XFS_IOC_FSGEOMETRY_V1 fills 112 bytes of integers.
    unsafe { ioctl(root, request_code_read!(b'X', 100, 112), &mut geometry) }?;
    let blocks = bytes.checked_div(geometry[0].into()).ok_or(Errno::EINVAL)?;
    let mut growth = Growth { blocks, inode_percent: geometry[7] };
    // SAFETY: XFS_IOC_FSGROWFSDATA reads a `struct xfs_growfs_data`.
    unsafe { ioctl(root, request_code_write!(b'X', 110, size_of::<Growth>()), &mut growth) }
}

pub fn btrfs_grow_to_device(root: &File) -> Result<()> {
    // `struct btrfs_ioctl_vol_args`: an unused descriptor, then the size as text.
    let mut arguments = [0u8; 4096];
    arguments[8..11].copy_from_slice(b"max");
    // SAFETY: BTRFS_IOC_RESIZE reads these 4096 bytes.
    unsafe { ioctl(root, request_code_write!(0x94, 3, 4096), &mut arguments) }
}

/// For a mount that is attached nowhere yet.
pub fn set_mount_attributes(tree: &OwnedFd, set: u64, clear: u64) -> Result<()> {
    let (fd, attributes) = (tree.as_raw_fd(), [set, clear, 0, 0]);
    let (pointer, size) = (attributes.as_ptr(), size_of_val(&attributes));
    // SAFETY: `attributes` has the layout of `struct mount_attr`, and its size is passed along.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, pointer, size) };
    Errno::result(result).map(drop)
}

/// The rest of this folder speaks nix's errors.
pub fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

/// Has the kernel kill the child when the thread that spawns it ends.
pub fn die_with_spawner(command: &mut Command) {
    // SAFETY: the closure makes one async-signal-safe system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}
