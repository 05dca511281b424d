//! Finds a volume group's disks by the labels on them, so that LVM never has to scan.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use parking_lot::Mutex;

use super::{
    Doing, SysError,
    device::{self, read_attribute},
    mapper, stack,
};

const DEADLINE: Duration = Duration::from_secs(5);
const SECTOR: usize = 512;

/// Devices that have not answered a probe yet. They get no second one.
static PROBING: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Runs `probe` on all devices at once. One that hangs costs a thread and the deadline, once.
pub(super) fn probe_all<T: Send + 'static>(
    names: Vec<String>,
    probe: fn(&str) -> io::Result<T>,
) -> Vec<(String, io::Result<T>)> {
    let end = Instant::now() + DEADLINE;
    let start = |name: &String| {
        let (done, result) = mpsc::channel();
        let name = name.clone();
        if !PROBING.lock().contains(&name) {
            let _ = thread::Builder::new().spawn(move || {
                let outcome = probe(&name);
                let mut probing = PROBING.lock();
                probing.remove(&name);
                let _ = done.send(outcome);
            });
        }
        result
    };
    let running: Vec<_> = names.into_iter().map(|name| (start(&name), name)).collect();
    let finish = |(result, name): (mpsc::Receiver<_>, String)| {
        let outcome = result.recv_timeout(end.saturating_duration_since(Instant::now())).or_else(|_| {
            // Looked at again under the lock, since a probe that has just ended would never unmark it.
            let mut probing = PROBING.lock();
            result
                .try_recv()
                .inspect_err(|error| probing.extend((*error == mpsc::TryRecvError::Empty).then(|| name.clone())))
        });
        (name, outcome.unwrap_or_else(|_| Err(io::Error::other("the device does not answer"))))
    };
    running.into_iter().map(finish).collect()
}

pub(super) fn open_uncached(name: &str) -> io::Result<File> {
    let file = device::open(name, File::options().read(true)).map_err(io::Error::other)?;
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    Ok(file)
}

/// What LVM has written at the start of a disk.
pub struct Label {
    /// With no hyphens.
    pub disk_id: String,
    /// The group's name and id. `None` if the disk is in none, or holds no copy of the metadata.
    pub group: Option<(String, String)>,
    /// The sequence number of its copy of the metadata.
    seqno: Option<u64>,
}

/// The labelled devices: among `likely` if that is given, else among all.
pub fn scan(likely: Option<&[PathBuf]>) -> Result<Vec<(PathBuf, Label)>, SysError> {
    let path = |name: &String| Path::new("/dev").join(name);
    let mut names = device::names_in(Path::new("/sys/class/block"))?;
    names.retain(|name| likely.is_none_or(|likely| likely.contains(&path(name))) && may_hold_a_group(name));
    names.sort();
    // A label inside a volume is its user's.
    let probe = |name: &str| match stack::volume_under(name).map_err(io::Error::other)? {
        Some(_) => Ok(None),
        None => read_label(name),
    };
    Ok(probe_all(names, probe).into_iter().filter_map(|(name, label)| Some((path(&name), label.ok()??))).collect())
}

fn read_labels(disks: &[PathBuf]) -> Result<Vec<Option<Label>>, SysError> {
    let names = disks.iter().map(|disk| disk.file_name().unwrap_or_default().to_string_lossy().into()).collect();
    let labels = probe_all(names, read_label).into_iter();
    labels.map(|(name, label)| label.doing(|| format!("read the label of /dev/{name}"))).collect()
}

/// Fails unless each of the disks is known to have, or not to have, a label.
pub fn expect_readable(disks: &[PathBuf]) -> Result<(), SysError> {
    read_labels(disks).map(drop)
}

/// The latest sequence number on a group's disks, in a fraction of the time that asking LVM takes.
pub fn seqno(disks: &[PathBuf]) -> Option<u64> {
    read_labels(disks)
        .ok()?
        .into_iter()
        .map(|label| label.map(|label| label.seqno))
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .max()?
}

/// A label on a part of a RAID or multipath device is that device's.
fn may_hold_a_group(name: &str) -> bool {
    let holders = device::names_in(&device::attribute(name, "holders")).unwrap_or_default();
    is_connected(name.as_ref())
        && !["sr", "fd", "zram"].iter().any(|kind| name.starts_with(kind))
        && !mapper::is_suspended(name)
        && device::volume_on(name).is_none()
        && !mapper::is_logical_volume(name)
        && holders.iter().all(|holder| mapper::is_logical_volume(holder))
}

pub(super) fn read_label(name: &str) -> io::Result<Option<Label>> {
    let device = open_uncached(name)?;
    let read = |offset: u64| {
        let mut sectors = [0; 4 * SECTOR];
        device.read_exact_at(&mut sectors, offset).map(|()| sectors)
    };
    let number = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(bytes.get(at..at + 8)?.try_into().ok()?));

    let start = read(0)?;
    let Some(label) = start.chunks(SECTOR).find(|sector| sector.starts_with(b"LABELONE")) else { return Ok(None) };
    let disk_id = String::from_utf8_lossy(&label[32..64]).into();
    // After the disk's id and size come its data areas and then its metadata areas, each list ended by a zero.
    let areas = (72..SECTOR).step_by(16).filter_map(|at| number(label, at));
    let (mut group, mut seqno) = (None, None);
    if let Some(area) = areas.skip_while(|offset| *offset != 0).nth(1).filter(|offset| *offset != 0)
        && let Some(text) = number(&read(area)?, 40).filter(|offset| *offset != 0)
    {
        // The metadata starts: NAME { id = "ID" seqno = N
        let text = String::from_utf8_lossy(&read(area.saturating_add(text))?).into_owned();
        group = text.split(' ').next().zip(text.split('"').nth(1)).map(|(name, id)| (name.into(), id.into()));
        seqno = text.lines().find_map(|line| line.trim().strip_prefix("seqno = ")?.parse().ok());
    }
    Ok(Some(Label { disk_id, group, seqno }))
}

/// Whether the device is still there. A disk that was pulled may linger with no size.
pub fn is_connected(device: &Path) -> bool {
    let name = device.file_name().unwrap_or_default().to_string_lossy();
    read_attribute(&name, "size").is_ok_and(|sectors: u64| sectors > 0)
}
