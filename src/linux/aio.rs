//! Many small reads or writes in one system call. That costs a third of what threads do, and the disk can merge them.
//!
//! It is the kernel's older interface, since many nodes forbid io_uring. Layouts follow the kernel's UAPI headers.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr,
};

use nix::{errno::Errno, libc};
use parking_lot::Mutex;

const DEPTH: usize = 128;
/// With fewer, the plain calls are as quick.
const FEWEST: usize = 4;
/// Ending a context takes tens of milliseconds, but those that are kept count against `fs.aio-max-nr`, which databases need.
const MOST_IDLE: usize = 8;
const READ: u16 = 0;
const WRITE: u16 = 1;

static IDLE: Mutex<Vec<Context>> = Mutex::new(Vec::new());

/// `struct iocb`.
#[repr(C)]
#[derive(Default)]
struct Request {
    index: u64,
    key_and_flags: u64,
    operation: u16,
    priority: i16,
    descriptor: i32,
    address: u64,
    length: u64,
    offset: u64,
    unused: [u64; 2],
}

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    index: u64,
    request: u64,
    result: [i64; 2],
}

const _: () = assert!(size_of::<Request>() == 64 && size_of::<Event>() == 32);

struct Context(libc::c_ulong);

impl Context {
    fn new() -> nix::Result<Self> {
        let mut id = 0;
        // SAFETY: the kernel writes one `aio_context_t`.
        Errno::result(unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut id) }).map(|_| Self(id))
    }

    /// Notes in `is_done` which were carried out whole. After an error it has been dropped, so none is under way.
    ///
    /// # Safety
    /// Each request's memory must be fit for its operation until this returns.
    unsafe fn run(self, requests: &mut [Request], is_done: &mut [bool]) -> nix::Result<Self> {
        let (mut all, mut events) =
            (requests.iter_mut().map(ptr::from_mut).collect::<Vec<_>>(), [Event::default(); DEPTH]);
        // SAFETY: the pointers are to live requests, and the caller vouches for what those point to.
        let mut running =
            Errno::result(unsafe { libc::syscall(libc::SYS_io_submit, self.0, all.len(), all.as_mut_ptr()) })?;
        while running > 0 {
            let (room, forever) = (events.as_mut_ptr(), ptr::null::<libc::timespec>());
            // SAFETY: the kernel writes at most `DEPTH` events.
            let ended = match Errno::result(unsafe {
                libc::syscall(libc::SYS_io_getevents, self.0, running, DEPTH, room, forever)
            }) {
                Err(Errno::EINTR) => 0,
                other => other?,
            };
            running -= ended;
            for (Event { index, result: [bytes, _], .. }, _) in events.into_iter().zip(0..ended) {
                let found =
                    usize::try_from(index).ok().and_then(|index| requests.get(index).zip(is_done.get_mut(index)));
                found.into_iter().for_each(|(request, is_done)| *is_done = u64::try_from(bytes) == Ok(request.length));
            }
        }
        Ok(self)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is this value's alone. The kernel returns once its requests have ended.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}

/// Returns which parts were carried out whole. The caller repeats the others, and so learns what is wrong.
///
/// # Safety
/// Each part's memory must be fit for `operation` until this returns.
unsafe fn attempt(file: &File, operation: u16, parts: &[(u64, *const [u8])]) -> Vec<bool> {
    let mut is_done = vec![false; parts.len()];
    for (parts, is_done) in
        parts.chunks(DEPTH).zip(is_done.chunks_mut(DEPTH)).filter(|(parts, _)| parts.len() >= FEWEST)
    {
        let request = |(index, (offset, bytes)): (u64, &(u64, *const [u8]))| Request {
            index,
            operation,
            descriptor: file.as_raw_fd(),
            address: bytes.expose_provenance() as u64,
            length: bytes.len() as u64,
            offset: *offset,
            ..Request::default()
        };
        let (mut requests, idle) = ((0..).zip(parts).map(request).collect::<Vec<_>>(), IDLE.lock().pop());
        // SAFETY: the caller vouches for the memory.
        let mut used = idle.map_or_else(Context::new, Ok).and_then(|it| unsafe { it.run(&mut requests, is_done) }).ok();
        let mut idle = IDLE.lock();
        let has_room = idle.len() < MOST_IDLE;
        idle.extend(used.take_if(|_| has_room));
    }
    is_done
}

/// Fills each part from its offset.
pub fn read_all(file: &File, parts: &mut [(u64, &mut [u8])]) -> io::Result<()> {
    let memory: Vec<_> =
        parts.iter_mut().map(|(offset, bytes)| (*offset, ptr::from_mut(*bytes).cast_const())).collect();
    // SAFETY: the parts are borrowed mutably, and are not touched meanwhile.
    let is_done = unsafe { attempt(file, READ, &memory) };
    let mut rest = parts.iter_mut().zip(is_done).filter(|(_, is_done)| !is_done);
    rest.try_for_each(|((offset, bytes), _)| file.read_exact_at(bytes, *offset))
}

/// In any order, so the parts must not overlap.
pub fn write_all(file: &File, parts: &[(u64, &[u8])]) -> io::Result<()> {
    let memory: Vec<_> = parts.iter().map(|(offset, bytes)| (*offset, ptr::from_ref(*bytes))).collect();
    // SAFETY: the parts are borrowed, and the kernel only reads them.
    let is_done = unsafe { attempt(file, WRITE, &memory) };
    let mut rest = parts.iter().zip(is_done).filter(|(_, is_done)| !is_done);
    rest.try_for_each(|((offset, bytes), _)| file.write_all_at(bytes, *offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_reaches_its_place_and_a_short_or_failed_one_is_an_error() {
        let (dir, count) = (tempfile::tempdir().unwrap(), 2 * DEPTH + 1);
        let path = dir.path().join("file");
        let (file, data) = (File::create_new(&path).unwrap(), (0..count).map(usize::to_le_bytes).collect::<Vec<_>>());
        let parts: Vec<_> = (0..).step_by(16).zip(data.iter().map(|it| &it[..])).collect();
        let memory: Vec<_> = parts.iter().map(|(offset, bytes)| (*offset, ptr::from_ref(*bytes))).collect();
        // SAFETY: `data` outlives the call.
        let is_done = unsafe { attempt(&file, WRITE, &memory) };
        assert_eq!(is_done.iter().position(|is_done| !is_done), Some(2 * DEPTH));
        write_all(&file, &parts).unwrap();
        assert!(std::fs::read(&path).unwrap().chunks(16).map(|it| &it[..8]).eq(data.iter().map(|it| &it[..])));
        assert!(write_all(&File::open(&path).unwrap(), &parts[..DEPTH]).is_err());

        let read = |first: u64, count| {
            let mut found = vec![[1; 8]; count];
            let mut parts: Vec<_> = (first..).step_by(16).zip(found.iter_mut().map(|it| &mut it[..])).collect();
            read_all(&file, &mut parts).map(|()| found)
        };
        assert_eq!(read(0, count).unwrap(), data);
        assert_eq!(read(16 * (count as u64 - 8) + 4, 8).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
