//! Makes and removes Berth's own loop devices.
//!
//! Forbidding discards takes some 17 ms, and on newer kernels lasts until the device is removed,
//! which takes 30 ms more. So Berth never borrows the machine's devices, and a background thread
//! keeps a few spares ready and removes the rest.

use std::{
    fs::File,
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use nix::errno::Errno;
use parking_lot::Mutex;

use super::{
    Device, Doing, SysError, loop_device, mapper,
    sys::{self, LoopRequest},
};
use crate::volume::SectorSize;

/// Far above what `losetup` reaches, and within the minor numbers left by `loop.max_part=63`.
pub(super) const INDEXES: Range<u32> = 8192..16384;
const FEWEST_SPARES: usize = 2;
const MOST_SPARES: usize = 8;
const ATTACH_TRIES: usize = MOST_SPARES + 4;

enum Chore {
    Refill,
    Remove(u32),
    Close,
}

#[derive(Default)]
struct Shelf {
    /// Free devices that already refuse discards.
    spares: Mutex<Vec<u32>>,
    turns: AtomicU32,
}

pub struct LoopStock {
    shelf: Arc<Shelf>,
    chores: mpsc::Sender<Chore>,
    keeper: Mutex<Option<JoinHandle<()>>>,
}

fn control(request: LoopRequest, index: u32) -> Result<(), SysError> {
    let path = Path::new("/dev/loop-control");
    sys::loop_request(&File::open(path).at("open", path)?, request, index).at("use", path)
}

impl Shelf {
    fn add_device(&self) -> Result<u32, SysError> {
        for _ in INDEXES {
            let index = INDEXES.start + self.turns.fetch_add(1, Ordering::Relaxed) % (INDEXES.end - INDEXES.start);
            match control(LoopRequest::Add, index) {
                Err(error) if error.is(Errno::EEXIST) => {}
                other => return other.map(|()| index),
            }
        }
        Err(Errno::EMFILE).doing(|| "find an unused loop device number".into())
    }

    fn refill(&self) -> Result<(), SysError> {
        while self.spares.lock().len() < FEWEST_SPARES {
            let index = self.add_device()?;
            loop_device::forbid_discard(index).inspect_err(|_| remove(index))?;
            self.spares.lock().push(index);
        }
        Ok(())
    }

    fn keep(&self, chores: &mpsc::Receiver<Chore>) {
        for chore in chores {
            match chore {
                Chore::Refill => self.refill().unwrap_or_else(|error| tracing::warn!(%error, "no spare loop device")),
                Chore::Remove(index) => remove(index),
                Chore::Close => break,
            }
        }
        std::mem::take(&mut *self.spares.lock()).into_iter().for_each(remove);
    }
}

/// The kernel refuses if someone has taken the device meanwhile.
fn remove(index: u32) {
    let _ = control(LoopRequest::Remove, index);
}

impl LoopStock {
    pub fn start() -> Result<Self, SysError> {
        let shelf = Arc::new(Shelf::default());
        // Spares that a killed driver left behind are used up first.
        let free = |index: &u32| INDEXES.contains(index) && matches!(loop_device::backing_path(*index), Ok(None));
        let mut left = loop_device::all_indexes()?.into_iter().filter(free);
        shelf.spares.lock().extend(left.by_ref().take(MOST_SPARES));
        let (chores, inbox) = mpsc::channel();
        for chore in left.take(MOST_SPARES).map(Chore::Remove) {
            let _ = chores.send(chore);
        }
        let kept = shelf.clone();
        let keeper = thread::Builder::new().name("loop-stock".into()).spawn(move || kept.keep(&inbox));
        Ok(Self { shelf, chores, keeper: Mutex::new(Some(keeper.doing(|| "start a thread".into())?)) })
    }

    pub fn prepare_spares(&self) {
        self.order(Chore::Refill);
    }

    /// `label` marks the device as Berth's. With `discards`, it can punch holes in the file.
    pub fn attach(
        &self,
        file: &Path,
        label: &str,
        read_only: bool,
        discards: bool,
        sector: SectorSize,
    ) -> Result<Device, SysError> {
        let backing = File::options().read(true).write(!read_only).open(file).at("open", file)?;
        let mut tries = 1;
        let device = loop {
            let spare = if discards { None } else { self.shelf.spares.lock().pop() };
            let index = spare.map_or_else(|| self.shelf.add_device(), Ok)?;
            match Device::configure_loop(index, &backing, label, read_only, sector) {
                Ok(device) => break device,
                Err(error) => {
                    self.order(Chore::Remove(index));
                    // Any process may take or remove a free device.
                    let lost = [Errno::EBUSY, Errno::ENXIO, Errno::ENOENT].into_iter().any(|errno| error.is(errno));
                    if !lost || tries == ATTACH_TRIES {
                        return Err(error);
                    }
                    tries += 1;
                }
            }
        };
        self.prepare_spares();
        if !discards {
            device.forbid_discard().inspect_err(|_| drop(self.detach(&device)))?;
        }
        Ok(device)
    }

    /// False when someone still holds the device open.
    pub fn detach(&self, device: &Device) -> Result<bool, SysError> {
        if let Some(base) = &device.below {
            // With no origin, later writes would show in them.
            if super::linear::has_snapshots(base)? {
                return Ok(false);
            }
            let removed = mapper::remove(device).inspect_err(|error| tracing::warn!(%error, "the device stays"));
            return removed.map_or(Ok(false), |()| self.detach(base));
        }
        let reusable = !device.discards()?;
        if !device.detach()? {
            return Ok(false);
        }
        let mut spares = self.shelf.spares.lock();
        if reusable && spares.len() < MOST_SPARES {
            spares.push(device.loop_index()?);
        } else {
            self.order(Chore::Remove(device.loop_index()?));
        }
        Ok(true)
    }

    /// Removes the spares.
    pub fn close(&self) {
        self.order(Chore::Close);
        if let Some(keeper) = self.keeper.lock().take() {
            let _ = keeper.join();
        }
    }

    fn order(&self, chore: Chore) {
        let _ = self.chores.send(chore);
    }
}

impl Drop for LoopStock {
    fn drop(&mut self) {
        self.close();
    }
}
