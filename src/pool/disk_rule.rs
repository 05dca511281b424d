//! Which disks a pool may claim.

use std::path::Path;

use glob::Pattern;

use super::{Backend, PoolSpec, spec::GroupSpec};
use crate::{
    linux::{
        SysError,
        disk::{self, Attachment, Disk, NotBlank},
    },
    volume::{Bytes, PoolName, Quoted},
};

/// A disk matches when it meets every condition that is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiskRule {
    pub path: Option<Pattern>,
    pub model: Option<Pattern>,
    pub serial: Option<Pattern>,
    pub min_size: Option<Bytes>,
    pub max_size: Option<Bytes>,
    pub rotational: Option<bool>,
    /// Why it matches more than was probably meant. Claiming erases a disk, so it then matches none.
    pub mistake: Option<String>,
}

impl DiskRule {
    /// Whether it can match only what the operator has named, or has linked in a directory outside /dev.
    fn is_deliberate(&self) -> bool {
        let is_exact = |pattern: &Pattern| !pattern.as_str().is_empty() && !pattern.as_str().contains(['*', '?', '[']);
        let is_own_directory = |pattern: &Pattern| {
            let dir = Path::new(pattern.as_str()).parent().and_then(|dir| dir.canonicalize().ok());
            dir.is_some_and(|dir| !dir.starts_with("/dev"))
        };
        self.path.iter().chain(&self.serial).any(is_exact) || self.path.iter().any(is_own_directory)
    }

    /// The first condition that the disk does not meet.
    fn objection(&self, disk: &Disk) -> Option<String> {
        let text = |what, pattern: &Option<Pattern>, value| {
            let pattern = pattern.as_ref().filter(|pattern| !pattern.matches(value))?;
            Some(format!("its {what} is not {}", Quoted(pattern.as_str())))
        };
        let path = match (&self.path, disk.attachment) {
            (Some(pattern), _) if !leads_to(pattern, disk) => Some(format!("its path is not {}", Quoted(pattern.as_str()))),
            (None, Attachment::Raid) => Some("it is a virtual device, which only a path can name".into()),
            (_, Attachment::Dynamic) if !self.is_deliberate() => Some(
                "it is a virtual or network device and may be a workload's volume, so only a path or serial with no wildcard can name it".into(),
            ),
            _ => None,
        };
        self.mistake
            .clone()
            .or(path)
            .or_else(|| text("model", &self.model, &disk.model))
            .or_else(|| text("serial", &self.serial, &disk.serial))
            .or_else(|| self.min_size.filter(|least| disk.size < *least).map(|least| format!("it is under {least}")))
            .or_else(|| self.max_size.filter(|most| disk.size > *most).map(|most| format!("it is over {most}")))
            .or_else(|| {
                let differs = self.rotational.is_some_and(|wanted| wanted != disk.rotational);
                differs.then(|| if disk.rotational { "it is rotational" } else { "it is not rotational" }.into())
            })
    }
}

/// Links such as those in /dev/disk/by-id count too.
fn leads_to(pattern: &Pattern, disk: &Disk) -> bool {
    let mut paths = glob::glob(pattern.as_str()).into_iter().flatten().flatten();
    pattern.matches_path(&disk.path()) || paths.any(|path| path.canonicalize().is_ok_and(|path| path == disk.path()))
}

impl GroupSpec {
    pub(super) fn wants(&self, disk: &Disk) -> bool {
        self.disks.iter().any(|rule| rule.objection(disk).is_none())
    }
}

pub struct Verdict {
    pub disk: Disk,
    /// The pool that has the disk or would claim it.
    pub pool: Option<PoolName>,
    pub reason: String,
}

pub fn survey_disks<'a>(pools: impl IntoIterator<Item = &'a PoolSpec>) -> Result<Vec<Verdict>, SysError> {
    let groups = pools.into_iter().filter_map(|spec| match &spec.backend {
        Backend::Lvm(group) => Some((&spec.name, group)),
        Backend::Dir(_) => None,
    });
    let groups: Vec<_> = groups.collect();
    Ok(disk::all()?.into_iter().map(|disk| judge(disk, &groups)).collect())
}

fn judge(disk: Disk, groups: &[(&PoolName, &GroupSpec)]) -> Verdict {
    let blank = disk.check_blank();
    let owner = groups.iter().find(|(_, group)| blank == Err(NotBlank::InGroup(group.name.clone())));
    let (pool, reason) = match (owner, blank, groups.iter().find(|(_, group)| group.wants(&disk))) {
        (Some((pool, _)), ..) => (Some(pool), "in the pool".into()),
        (None, Ok(()), Some((pool, _))) => (Some(pool), "would be claimed: it is blank and matches a rule".into()),
        (None, Err(why), _) => (None, format!("not claimed: {why}")),
        (None, Ok(()), None) => {
            let objections = groups.iter().flat_map(|(pool, group)| group.disks.iter().map(move |rule| (pool, rule)));
            let objections: String = objections
                .filter_map(|(pool, rule)| Some(format!("; for {pool}, {}", rule.objection(&disk)?)))
                .collect();
            (None, format!("not claimed: it is blank, but matches no rule{objections}"))
        }
    };
    Verdict { pool: pool.map(|pool| (*pool).clone()), disk, reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_condition_must_hold() {
        let disk = Disk {
            name: "imaginary7".into(),
            size: Bytes::mebi(1000),
            model: "Fast 980".into(),
            serial: "S1".into(),
            rotational: false,
            attachment: Attachment::Local,
        };
        let pattern = |text| Pattern::new(text).ok();
        let rule = DiskRule {
            path: pattern("/dev/imaginary*"),
            model: pattern("Fast *"),
            serial: pattern("S?"),
            min_size: Some(disk.size),
            max_size: Some(disk.size),
            rotational: Some(false),
            mistake: None,
        };
        assert_eq!(rule.objection(&disk), None);
        for (other, objection) in [
            (Disk { name: "other".into(), ..disk.clone() }, "path"),
            (Disk { model: "Slow".into(), ..disk.clone() }, "model"),
            (Disk { serial: String::new(), ..disk.clone() }, "serial"),
            (Disk { size: Bytes::mebi(999), ..disk.clone() }, "under 1000Mi"),
            (Disk { size: Bytes::mebi(1001), ..disk.clone() }, "over 1000Mi"),
            (Disk { rotational: true, ..disk.clone() }, "is rotational"),
        ] {
            assert!(rule.objection(&other).unwrap().contains(objection), "{objection}");
        }

        let [raid, dynamic] =
            [Attachment::Raid, Attachment::Dynamic].map(|attachment| Disk { attachment, ..disk.clone() });
        assert_eq!(rule.objection(&raid), None);
        assert!(DiskRule { path: None, ..rule.clone() }.objection(&raid).unwrap().contains("virtual"));
        for (path, serial, matches) in [
            (Some("/dev/imaginary*"), "S?", false),
            (Some("/d*/imaginary7"), "S?", false),
            (None, "S?", false),
            (Some("/dev/imaginary7"), "S?", true),
            (None, "S1", true),
        ] {
            let rule = DiskRule { path: path.and_then(pattern), serial: pattern(serial), ..rule.clone() };
            assert_eq!(rule.objection(&dynamic).is_none(), matches, "{path:?} {serial}");
        }
    }
}
