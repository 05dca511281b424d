//! Keeps each device's I/O limits in force on the workload cgroups.

use std::{
    collections::HashMap,
    fs,
    num::NonZeroU64,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
};
use parking_lot::{Condvar, Mutex};

use super::{
    CgroupName, DeviceNumber, Doing, MountTable, SysError, Unenforceable,
    cgroup::{self, Hierarchy, Version},
};
use crate::volume::Limits;

/// How soon a workload cgroup that is made, or made again, gets its rules.
const RECHECK_MILLISECONDS: u16 = 1000;

pub struct Throttle {
    hierarchy: Option<Hierarchy>,
    named: Vec<CgroupName>,
    rules: Mutex<HashMap<DeviceNumber, Limits>>,
    has_rules: Condvar,
}

impl Throttle {
    pub fn start(named: Vec<CgroupName>) -> Result<Arc<Self>, SysError> {
        let hierarchy = Hierarchy::find(&MountTable::read()?);
        let throttle = Arc::new(Self { hierarchy, named, rules: Mutex::default(), has_rules: Condvar::new() });
        let followed = throttle.clone();
        thread::Builder::new()
            .name("throttle".into())
            .spawn(move || followed.follow())
            .doing(|| "start a thread".into())?;
        Ok(throttle)
    }

    fn workloads(&self) -> Result<(&Hierarchy, Vec<PathBuf>), Unenforceable> {
        let hierarchy = self.hierarchy.as_ref().ok_or(Unenforceable::NoHierarchy)?;
        Ok((hierarchy, hierarchy.workloads(&self.named)?))
    }

    pub fn can_enforce(&self, limit: NonZeroU64) -> Result<(), Unenforceable> {
        match self.workloads()?.0.version {
            Version::V2 if limit.get() < 2 => Err(Unenforceable::TooLow),
            _ => Ok(()),
        }
    }

    /// The cgroups that get the limits, and whether those cover writeback too.
    pub fn scope(&self) -> Result<(Vec<PathBuf>, bool), Unenforceable> {
        self.workloads().map(|(hierarchy, tops)| (tops, hierarchy.version == Version::V2))
    }

    /// Replaces the device's limits. With no workload cgroup yet, they are set once there is one.
    pub fn set(&self, device: DeviceNumber, limits: Limits) -> Result<(), SysError> {
        let mut rules = self.rules.lock();
        if limits.is_unlimited() {
            rules.remove(&device);
        } else {
            rules.insert(device, limits);
            self.has_rules.notify_one();
        }
        let Ok((hierarchy, workloads)) = self.workloads() else { return Ok(()) };
        for top in &workloads {
            // The top gets its rule first and loses it last, so it tells whether a walk is needed.
            if limits.is_unlimited() && !hierarchy.has_rule(top, device)? {
                continue;
            }
            if hierarchy.version == Version::V1 {
                let skip = limits.is_unlimited().then_some(top.as_path());
                cgroup::walk(top, &mut |dir| {
                    if Some(dir) == skip { Ok(()) } else { hierarchy.write_rule(dir, device, limits) }
                })?;
            }
            hierarchy.write_rule(top, device, limits)?;
        }
        Ok(())
    }

    /// Sleeps while nothing is limited.
    fn follow(&self) {
        loop {
            self.has_rules.wait_while(&mut self.rules.lock(), |rules| rules.is_empty());
            if let Err(error) = self.follow_current_workloads() {
                tracing::warn!(%error, "new workloads may run without their I/O limits");
                thread::sleep(std::time::Duration::from_millis(RECHECK_MILLISECONDS.into()));
            }
        }
    }

    /// The workload cgroups, each with the inode that tells it from a successor.
    fn identities(&self) -> Vec<(PathBuf, Option<u64>)> {
        let tops = self.workloads().map(|(_, tops)| tops).unwrap_or_default();
        tops.iter().map(|top| (top.clone(), fs::metadata(top).ok().map(|meta| meta.ino()))).collect()
    }

    /// Gives every new cgroup its rules. Returns when it is time to start over.
    fn follow_current_workloads(&self) -> Result<(), SysError> {
        let watching = || "watch the workload cgroup".to_owned();
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).doing(watching)?;
        let mut watches = HashMap::new();
        let tops = self.identities();
        tops.iter().try_for_each(|(top, _)| self.cover(top, &inotify, &mut watches))?;

        while !self.rules.lock().is_empty() && self.identities() == tops {
            let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], RECHECK_MILLISECONDS);
            let events = match inotify.read_events() {
                Err(Errno::EAGAIN) => continue,
                other => other.doing(watching)?,
            };
            for event in events {
                if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                    return Ok(());
                }
                let Some(child) = watches.get(&event.wd).zip(event.name).map(|(dir, name)| dir.join(name)) else {
                    continue;
                };
                if event.mask.contains(AddWatchFlags::IN_CREATE) {
                    self.cover(&child, &inotify, &mut watches)?;
                } else {
                    // A watch on a removed cgroup lingers until it is dropped by hand.
                    for (watch, _) in watches.extract_if(|_, dir| *dir == child) {
                        let _ = inotify.rm_watch(watch);
                    }
                }
            }
        }
        Ok(())
    }

    fn cover(
        &self,
        top: &Path,
        inotify: &Inotify,
        watches: &mut HashMap<WatchDescriptor, PathBuf>,
    ) -> Result<(), SysError> {
        let Some(hierarchy) = &self.hierarchy else { return Ok(()) };
        let write_all = |dir: &Path| {
            self.rules.lock().iter().try_for_each(|(device, limits)| hierarchy.write_rule(dir, *device, *limits))
        };
        match hierarchy.version {
            Version::V2 => write_all(top),
            Version::V1 => cgroup::walk(top, &mut |dir| {
                let watch = inotify.add_watch(dir, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE);
                watches.extend(watch.if_present("watch", dir)?.map(|watch| (watch, dir.to_owned())));
                write_all(dir)
            }),
        }
    }
}
