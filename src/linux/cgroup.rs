//! The cgroups that hold workloads, and the I/O rules on them.

use std::{
    fs::{self, File},
    io::Write,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use nix::errno::Errno;

use super::{DeviceNumber, Doing, MountTable, SysError};
use crate::volume::{LimitKind, Limits};

/// kubelet's, under each cgroup driver and inside kind, then Nomad's.
const USUAL_NAMES: [&str; 6] =
    ["kubepods.slice", "kubepods", "kubelet.slice/kubelet-kubepods.slice", "kubelet/kubepods", "nomad.slice", "nomad"];
/// Docker keeps its containers outside Nomad's cgroup: in the first with its systemd driver, and else in the second.
const DOCKER_NAMES: [&str; 2] = ["system.slice", "docker"];
const V2_FILE: &str = "io.max";

/// A cgroup's path below the hierarchy's root.
#[derive(Clone, Debug)]
pub struct CgroupName(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("name a cgroup below the hierarchy's root, such as kubepods.slice, with no \"..\"")]
pub struct BadCgroupName;

impl FromStr for CgroupName {
    type Err = BadCgroupName;

    fn from_str(text: &str) -> Result<Self, BadCgroupName> {
        let path = Path::new(text.trim_start_matches('/'));
        let below = path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)));
        below.then(|| Self(path.into())).ok_or(BadCgroupName)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unenforceable {
    #[error("no cgroup hierarchy is mounted")]
    NoHierarchy,
    #[error("the workload cgroup {0:?} does not exist")]
    Missing(PathBuf),
    #[error("neither kubelet's nor Nomad's cgroup is in {0:?}, and --workload-cgroup names no other")]
    NotFound(PathBuf),
    #[error("the I/O controller is not enabled for the cgroup {0:?}")]
    NoController(PathBuf),
    #[error("cgroup v2 takes no limit below 2")]
    TooLow,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    /// A rule holds only in its own cgroup, and only for direct I/O.
    V1,
    /// A rule holds for all descendants together.
    V2,
}

/// The hierarchy that carries the I/O controller.
pub struct Hierarchy {
    pub version: Version,
    root: PathBuf,
    /// Whether this process is one of its tasks.
    is_under_nomad: bool,
}

fn v1_file(kind: LimitKind) -> &'static str {
    match kind {
        LimitKind::ReadIops => "blkio.throttle.read_iops_device",
        LimitKind::WriteIops => "blkio.throttle.write_iops_device",
        LimitKind::ReadThroughput => "blkio.throttle.read_bps_device",
        LimitKind::WriteThroughput => "blkio.throttle.write_bps_device",
    }
}

impl Hierarchy {
    pub fn find(table: &MountTable) -> Option<Self> {
        // A container may see the host's mounts under other paths too.
        let mut mounts: Vec<_> = table.iter().rev().collect();
        mounts.sort_by_key(|mount| !mount.path.starts_with("/sys/fs/cgroup"));
        let v1 = mounts.iter().find(|mount| mount.fs_type == "cgroup" && mount.has_superblock_option("blkio"));
        let v2 = mounts.iter().find(|mount| mount.fs_type == "cgroup2");
        let (mount, version) = v1.map(|mount| (mount, Version::V1)).or(v2.map(|mount| (mount, Version::V2)))?;
        Some(Self { version, root: mount.path.clone(), is_under_nomad: std::env::var_os("NOMAD_ALLOC_ID").is_some() })
    }

    pub fn workloads(&self, named: &[CgroupName]) -> Result<Vec<PathBuf>, Unenforceable> {
        let present = |names: &[&str]| -> Vec<_> {
            names.iter().map(|name| self.root.join(name)).filter(|dir| dir.is_dir()).collect()
        };
        let mut found: Vec<_> = named.iter().map(|name| self.root.join(&name.0)).collect();
        if named.is_empty() {
            found = present(&USUAL_NAMES);
            // Nomad may make its own only with its first task that is no container.
            if self.is_under_nomad || found.iter().any(|dir| dir.ends_with("nomad.slice") || dir.ends_with("nomad")) {
                found.extend(present(&DOCKER_NAMES));
            }
        }
        let first = found.first().cloned().ok_or_else(|| Unenforceable::NotFound(self.root.clone()))?;
        found.retain(|dir| dir.join(self.files()[0]).exists());
        match found.is_empty() {
            false => Ok(found),
            true if first.is_dir() => Err(Unenforceable::NoController(first)),
            true => Err(Unenforceable::Missing(first)),
        }
    }

    fn files(&self) -> Vec<&'static str> {
        match self.version {
            Version::V1 => LimitKind::ALL.map(v1_file).into(),
            Version::V2 => vec![V2_FILE],
        }
    }

    pub fn has_rule(&self, cgroup: &Path, device: DeviceNumber) -> Result<bool, SysError> {
        let start = format!("{device} ");
        for path in self.files().into_iter().map(|file| cgroup.join(file)) {
            if fs::read_to_string(&path).at("read", &path)?.lines().any(|line| line.starts_with(&start)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sets or clears all four limits in this one cgroup.
    pub fn write_rule(&self, cgroup: &Path, device: DeviceNumber, limits: Limits) -> Result<(), SysError> {
        match self.version {
            Version::V1 => LimitKind::ALL.into_iter().try_for_each(|kind| {
                write(&cgroup.join(v1_file(kind)), &format!("{device} {}", limits.get(kind).map_or(0, u64::from)))
            }),
            Version::V2 => {
                let [riops, wiops, rbps, wbps] =
                    LimitKind::ALL.map(|kind| limits.get(kind).map_or("max".into(), |limit| limit.to_string()));
                write(&cgroup.join(V2_FILE), &format!("{device} riops={riops} wiops={wiops} rbps={rbps} wbps={wbps}"))
            }
        }
    }
}

/// A cgroup or device that has just gone needs no rule.
fn write(path: &Path, rule: &str) -> Result<(), SysError> {
    let written = File::options().write(true).open(path).and_then(|mut file| file.write_all(rule.as_bytes()));
    match written.if_present("write", path) {
        Err(error) if error.is(Errno::ENODEV) => Ok(()),
        other => other.map(drop),
    }
}

/// Visits `cgroup` before listing its children, so that a watch set there misses none of them.
pub fn walk(cgroup: &Path, visit: &mut impl FnMut(&Path) -> Result<(), SysError>) -> Result<(), SysError> {
    visit(cgroup)?;
    let entries = fs::read_dir(cgroup).if_present("list", cgroup)?.into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .try_for_each(|child| walk(&child.path(), visit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_cgroups_count_only_beside_nomad() {
        let root = tempfile::tempdir().unwrap();
        let add = |name: &str| {
            fs::create_dir(root.path().join(name)).and_then(|()| fs::write(root.path().join(name).join(V2_FILE), ""))
        };
        let names = |is_under_nomad| {
            let all = Hierarchy { version: Version::V2, root: root.path().into(), is_under_nomad }.workloads(&[]);
            Vec::from_iter(all.unwrap_or_default().iter().map(|dir| dir.file_name().unwrap().to_owned()))
        };
        add("system.slice").unwrap();
        assert_eq!((names(false), names(true)), (vec![], vec!["system.slice".into()]));
        add("nomad.slice").and(add("docker")).unwrap();
        assert_eq!(names(false), ["nomad.slice", "system.slice", "docker"]);
    }
}
