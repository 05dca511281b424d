//! Checks what Berth needs of its machine, and says how to mend what is wrong. It changes nothing.

use std::{path::Path, sync::Arc, time::Duration};

use super::{Checkup, PoolReport, PoolTrouble, Reading, Summary};
use crate::{
    linux::{self, MountTable, Throttle, command, filesystem, nvme::Wear},
    node::Node,
    store::{Store, StoreSpec, Stores},
    volume::{Filesystem, KernelVersion, Volume, show_duration},
};

const MOST_NAMED: usize = 5;
const BACKUP_GRACE: u64 = 900;
/// As the alert has it.
const WORN_PERCENT: u8 = 90;
const WEEK: u64 = 7 * 86_400;

#[derive(Clone, Copy)]
pub enum Level {
    Ok,
    /// Some volumes or features will not work.
    Warning,
    Failure,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failure => "failure",
        }
    }
}

pub struct Check {
    pub subject: String,
    pub level: Level,
    pub finding: String,
    /// Empty if all is well.
    pub remedy: String,
}

impl Check {
    /// `level` and `remedy` apply to a finding that is an error.
    pub fn new(subject: &str, finding: Result<String, String>, level: Level, remedy: &str) -> Self {
        let (level, remedy) = if finding.is_ok() { (Level::Ok, "") } else { (level, remedy) };
        Self { subject: subject.into(), level, finding: finding.unwrap_or_else(|wrong| wrong), remedy: remedy.into() }
    }

    /// A warning that gives the first few of `findings`, if there are any.
    pub fn of_all(subject: &str, findings: &[String], adjective: &str, remedy: &str) -> Self {
        let named = findings[..findings.len().min(MOST_NAMED)].join("; ");
        let finding = either(
            findings.is_empty(),
            format!("none is {adjective}"),
            format!("{} {adjective}: {named}", findings.len()),
        );
        Self::new(subject, finding, Level::Warning, remedy)
    }

    pub fn of_settings(warnings: &[String]) -> Self {
        Self::of_all("settings", warnings, "likely to be a mistake", "Write what was meant.")
    }
}

fn either(is_well: bool, well: impl ToString, wrong: impl ToString) -> Result<String, String> {
    if is_well { Ok(well.to_string()) } else { Err(wrong.to_string()) }
}

fn tools(subject: &str, programs: &[&str], package: &str, level: Level) -> Check {
    let missing: Vec<_> = programs.iter().copied().filter(|program| !command::is_on_path(program)).collect();
    let finding = either(missing.is_empty(), programs.join(", "), format!("not on PATH: {}", missing.join(", ")));
    Check::new(subject, finding, level, &format!("Install {package}."))
}

/// All that needs no running server. `socket` lies beside the paths where volumes will be mounted.
pub fn examine_machine(throttle: &Throttle, socket: &Path) -> Vec<Check> {
    let running = filesystem::kernel_version();
    let kernel = either(running >= KernelVersion::OLDEST_SUPPORTED, running, format!("{running} is too old"));
    let discards = either(
        linux::can_forbid_discard(),
        "a thick volume's discards are refused",
        format!("{running} cannot refuse a loop device's discards, so fstrim unreserves thick volumes in dir pools"),
    );
    let loops =
        either(Path::new("/dev/loop-control").exists(), "/dev/loop-control is there", "/dev/loop-control is missing");
    let limits = throttle.scope().map_err(|cause| format!("I/O limits cannot be enforced: {cause}"));
    let limits_remedy = match &limits {
        Ok(_) => "Boot with cgroup v2.",
        Err(_) => {
            "Name the workloads' cgroup with --workload-cgroup, enable its io controller, and in a container mount the host's /sys/fs/cgroup."
        }
    };
    let limits = limits.and_then(|(tops, is_v2)| {
        either(is_v2, format!("limits are set on {tops:?}"), "on cgroup v1, limits cover direct I/O only")
    });
    let dir = std::path::absolute(socket)
        .ok()
        .and_then(|socket| socket.ancestors().skip(1).find_map(|dir| dir.canonicalize().ok()))
        .unwrap_or_default();
    let propagation = MountTable::read().map_err(|error| error.to_string()).and_then(|table| {
        let mount = table.holding(&dir).ok_or("no mount holds the socket")?;
        either(
            mount.is_shared,
            format!("{:?} is shared", mount.path),
            format!("{:?} is not shared, so containers will not see Berth's mounts", mount.path),
        )
    });
    let growth = either(
        filesystem::grows_while_mounted(Filesystem::Ext4),
        "ext4 grows while mounted",
        "ext4 grows only at its next stage",
    );
    vec![
        Check::new("kernel", kernel, Level::Failure, "Upgrade to Linux 5.8 or later."),
        Check::new(
            "loop devices",
            loops,
            Level::Failure,
            "Run `modprobe loop`, and in a container mount the host's /dev.",
        ),
        Check::new("reservations", discards, Level::Warning, "Upgrade to Linux 5.19 or later, or use an lvm pool."),
        tools("ext4 tools", &["mkfs.ext4", "e2fsck", "e2undo", "resize2fs"], "e2fsprogs", Level::Failure),
        tools("xfs tools", &["mkfs.xfs", "xfs_repair"], "xfsprogs", Level::Warning),
        tools("btrfs tools", &["mkfs.btrfs", "btrfs"], "btrfs-progs", Level::Warning),
        Check::new("cgroups", limits, Level::Warning, limits_remedy),
        Check::new(
            "mount propagation",
            propagation,
            Level::Warning,
            "Run `mount --make-rshared` on it, and in a pod set mountPropagation: Bidirectional.",
        ),
        Check::new("capabilities", growth, Level::Warning, "Give the server CAP_SYS_RESOURCE."),
    ]
}

fn examine_pool(report: PoolReport) -> Check {
    let trouble = report.trouble();
    let (level, remedy) = match trouble.as_ref().map(|(trouble, _)| trouble) {
        Some(PoolTrouble::Unavailable) => (
            Level::Failure,
            "Mount or connect its disk. If it has failed or hangs, see the kernel's log and \"A disk has failed\" in the manual. If it is gone for good, run `berth pool forget POOL --node NODE`.",
        ),
        Some(PoolTrouble::DiskMissing) => {
            (Level::Failure, "Connect them again; `berth disk list` shows what is there.")
        }
        Some(PoolTrouble::Full) | None => (Level::Warning, "Free space on its disk, purge its trash, or add a disk."),
    };
    let well = || format!("{}, volumes: {}", report.spec.backend, report.state.as_ref().map_or(0, |it| it.volumes));
    Check::new(
        &format!("pool {}", report.spec.name),
        trouble.map_or_else(|| Ok(well()), |(_, why)| Err(why)),
        level,
        remedy,
    )
}

fn examine_wear(wear: &Wear) -> Check {
    let Wear { used_percent, spare_percent, media_errors, .. } = wear;
    let figures = format!(
        "{used_percent}% of its rated life is used, {spare_percent}% of its spare blocks are left, media errors: {media_errors}"
    );
    let warnings: String = wear.warnings().map(|warning| format!("; it warns that {warning}")).collect();
    let finding = either(warnings.is_empty() && *used_percent < WORN_PERCENT, &figures, format!("{figures}{warnings}"));
    let remedy = "Replace it: `berth disk remove` empties a disk of an lvm pool, and `berth evacuate` a node.";
    Check::new(&format!("disk {}", wear.disk.display()), finding, Level::Warning, remedy)
}

impl Node {
    pub fn examine(self: &Arc<Self>, socket: &Path) -> Vec<Check> {
        let mut checks = examine_machine(&self.throttle, socket);
        for needed in self.pools.iter().flat_map(|slot| slot.spec.backend.tools()) {
            let level = if needed.is_required { Level::Failure } else { Level::Warning };
            if checks.iter().all(|check| check.subject != needed.subject) {
                checks.push(tools(needed.subject, needed.programs, needed.packages, level));
            }
        }
        let Checkup { pools, volumes, copies, wear, .. } = self.checkup();
        checks.extend(pools.into_iter().map(examine_pool));
        checks.extend(wear.iter().map(|(_, wear)| examine_wear(wear)));
        let stop = |it: &Reading| Some(format!("{}: {}", describe(&it.summary), it.growth_stop?));
        let stops: Vec<_> = volumes.iter().filter_map(stop).collect();
        let remedy = "It grows again by itself once it can.";
        checks.extend((!stops.is_empty()).then(|| Check::of_all("growth", &stops, "past growAt and stopped", remedy)));
        let volumes: Vec<_> = volumes.into_iter().map(|reading| reading.summary).collect();
        let problem = |it: &Summary| Some(format!("{}: {}", describe(it), it.problem.as_ref()?.message));
        let problems: Vec<_> = volumes.iter().chain(copies.iter().map(|it| &it.summary)).filter_map(problem).collect();
        let remedy = "`berth volume get` and `berth snapshot list` give each problem.";
        checks.push(Check::of_all("volumes", &problems, "abnormal", remedy));

        let notes = |of: fn(&Volume) -> Vec<String>| -> Vec<_> {
            let records = volumes.iter().filter_map(|it| Some((it, of(it.record.as_ref()?))));
            records.flat_map(|(it, notes)| notes.into_iter().map(|note| format!("{}: {note}", describe(it)))).collect()
        };
        let remedy = "After a repair, look for its cause in the kernel's log. Growth is tried again at each stage.";
        checks.push(Check::of_all("filesystems", &notes(filesystem_notes), "newly repaired or unable to grow", remedy));
        let failure = |it: &Summary| Some(format!("{}: {}", describe(it), it.backups.as_ref()?.failure.as_ref()?));
        let late: Vec<_> = volumes.iter().filter_map(failure).chain(notes(backup_notes)).collect();
        if !late.is_empty() || self.backups.stores.iter().next().is_some() {
            checks.push(Check::of_all(
                "backups",
                &late,
                "failing or overdue",
                "Mend the cause. They go on by themselves.",
            ));
        }
        checks.push(Check::of_settings(&[self.warnings.clone(), notes(Volume::warnings)].concat()));
        checks
    }
}

fn describe(summary: &Summary) -> String {
    let name = summary.record.as_ref().map(|record| format!(" {}", record.name)).unwrap_or_default();
    format!("the {}{name} ({})", summary.id.id_type(), summary.id)
}

/// As the alert has it.
fn backup_notes(volume: &Volume) -> Vec<String> {
    let late = volume.backup_due_unix_nanos().map(|due| linux::unix_nanos().saturating_sub(due) / 1_000_000_000);
    let late = late.filter(|late| *late > volume.settings.backups.every_seconds.max(BACKUP_GRACE));
    late.map(|late| format!("a backup has been due for {}", show_duration(Duration::from_secs(late))))
        .into_iter()
        .collect()
}

/// All at once, so that one that hangs hides no other.
pub async fn examine_stores(stores: &Stores) -> Vec<Check> {
    let examine = async |store: &Arc<Store>| {
        let (StoreSpec { name, place, passphrase_file }, probe) = (&store.spec, store.probe().await);
        let reach = probe.map(|()| format!("{place} answers")).map_err(|error| error.fault.to_string());
        let secrecy = either(
            passphrase_file.is_some(),
            "its backups are encrypted",
            "it has no passphrase, so its backups are not encrypted",
        );
        [
            Check::new(&format!("store {name}"), reach, Level::Failure, "Mend that. Until then its backups wait."),
            Check::new(
                &format!("store {name} encryption"),
                secrecy,
                Level::Warning,
                "Give passphraseFile=PATH before its first backup, or to a new store.",
            ),
        ]
    };
    futures_util::future::join_all(stores.iter().map(examine)).await.into_iter().flatten().collect()
}

fn filesystem_notes(volume: &Volume) -> Vec<String> {
    let repair =
        volume.filesystem.last_repair.iter().filter(|it| linux::unix_seconds() < it.unix_seconds.saturating_add(WEEK));
    let growth = volume.filesystem.growth_failure.iter().map(|why| format!("it cannot grow: {why}"));
    repair.map(|repair| format!("it was repaired: {}", repair.summary)).chain(growth).collect()
}
