//! Runs `mkfs` on a new volume.

use std::{path::Path, process::Command, sync::OnceLock, time::Duration};

use super::{CommandError, is_present, needs_small_sectors};
use crate::{
    linux::{SysError, command},
    volume::{Filesystem, KernelVersion, MkfsOptions, ParameterError},
};

const DEADLINE: Duration = Duration::from_secs(100);
const QUESTION_DEADLINE: Duration = Duration::from_secs(10);

type Version = (u32, u32);

/// Features that newer `mkfs.xfs` turn on: flag, name, and the first kernel and xfsprogs with it.
const XFS_FEATURES: [(&str, &str, Version); 6] = [
    ("-m", "bigtime", (5, 10)),
    ("-m", "inobtcount", (5, 10)),
    ("-i", "nrext64", (5, 19)),
    ("-i", "exchange", (6, 10)),
    ("-n", "parent", (6, 10)),
    ("-m", "metadir", (6, 13)),
];

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(transparent)]
    Options(ParameterError),
    #[error(transparent)]
    Program(#[from] CommandError),
    #[error(transparent)]
    System(#[from] SysError),
    #[error("mkfs.{0} succeeded but wrote no filesystem")]
    NothingWritten(Filesystem),
}

impl FormatError {
    pub fn bad_options(filesystem: Filesystem, options: &MkfsOptions, why: impl ToString) -> Self {
        let accepted =
            format!("options that mkfs.{filesystem} and this kernel take, with blocks and sectors of 4096 bytes");
        Self::Options(ParameterError::new("mkfsOptions", &options.to_string(), why, accepted))
    }
}

/// Formats a file or device that holds nothing. After an error it must be thrown away.
pub fn format(filesystem: Filesystem, file: &Path, options: &MkfsOptions, is_zeros: bool) -> Result<(), FormatError> {
    let tools = tools_version(filesystem);
    let mkfs = |options| {
        let mut mkfs = Command::new(format!("mkfs.{filesystem}"));
        command::run(mkfs.args(arguments(filesystem, options, tools, is_zeros)).arg(file), DEADLINE)
    };
    let no_options = MkfsOptions::default();
    match mkfs(options) {
        // The options are to blame only if mkfs works without them.
        Err(error @ CommandError::Failed { .. }) if !options.is_empty() => {
            mkfs(&no_options)?;
            return Err(FormatError::bad_options(filesystem, options, error));
        }
        other => other?,
    };
    if !is_present(filesystem, file)? {
        return Err(FormatError::NothingWritten(filesystem));
    } else if !options.is_empty() && needs_small_sectors(filesystem, file)? {
        return Err(FormatError::bad_options(filesystem, options, "its blocks or sectors are smaller than 4096 bytes"));
    }
    Ok(())
}

/// Berth's defaults, then the user's options. Nothing discards, and the result mounts on any supported kernel.
fn arguments(filesystem: Filesystem, options: &MkfsOptions, tools: Version, is_zeros: bool) -> Vec<String> {
    let parts_of = |flag: &str| -> Vec<&str> {
        let values = options.flags().filter(|(given, _)| *given == flag).filter_map(|(_, value)| value);
        values.flat_map(|value| value.split(',')).collect()
    };
    // Whoever asks for a newer feature of XFS gets those that it builds on.
    let asked = XFS_FEATURES.into_iter().filter(|(flag, name, _)| {
        filesystem == Filesystem::Xfs && parts_of(flag).iter().any(|part| [*name, &format!("{name}=1")].contains(part))
    });
    let KernelVersion(major, minor) = KernelVersion::OLDEST_SUPPORTED;
    let kernel = asked.map(|(.., since)| since).max().unwrap_or((major, minor));
    let lacks = |in_kernel, in_tools| kernel < in_kernel && tools >= in_tools;
    let mut defaults: Vec<(&str, String)> = Vec::new();
    let mut add = |flag, value: &str| defaults.push((flag, value.into()));
    let switches = match filesystem {
        Filesystem::Ext4 => {
            add("-b", "4096");
            add("-m", "0");
            add("-E", "nodiscard");
            if is_zeros && tools >= (1, 47) {
                add("-E", "assume_storage_prezeroed=1");
            }
            if lacks((5, 15), (1, 47)) {
                add("-O", "^orphan_file");
            }
            ["-q", "-F"].as_slice()
        }
        Filesystem::Xfs => {
            add("-s", "size=4096");
            for (flag, name, _) in XFS_FEATURES.into_iter().filter(|(_, _, since)| lacks(*since, *since)) {
                add(flag, &format!("{name}=0"));
            }
            &["-q", "-f", "-K"]
        }
        Filesystem::Btrfs => {
            add("-s", "4096");
            if lacks((6, 1), (6, 3)) {
                add("-O", "^block-group-tree");
            }
            &["-q", "-f", "-K"]
        }
    };
    // mkfs.xfs refuses an option that is given twice.
    let name = |part: &str| part.split('=').next().map(str::to_owned);
    let given = |flag: &str, value: &str| parts_of(flag).iter().any(|part| name(part) == name(value));
    let kept =
        defaults.iter().filter(|(flag, value)| !given(flag, value)).map(|(flag, value)| (*flag, Some(value.as_str())));
    let all = kept.chain(options.flags().filter(|(flag, _)| !switches.contains(flag)));

    // mke2fs heeds only its last -E.
    let (extended, others): (Vec<_>, Vec<_>) = all.partition(|(flag, _)| *flag == "-E");
    let extended = extended.iter().filter_map(|(_, value)| *value).collect::<Vec<_>>().join(",");
    let flags = others.into_iter().chain((!extended.is_empty()).then_some(("-E", Some(extended.as_str()))));
    switches
        .iter()
        .copied()
        .chain(flags.flat_map(|(flag, value)| [flag].into_iter().chain(value)))
        .map(String::from)
        .collect()
}

pub fn kernel_version() -> KernelVersion {
    let release = nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into_owned());
    let (major, minor) = release.ok().as_deref().and_then(first_version).unwrap_or_default();
    KernelVersion(major, minor)
}

/// (0, 0) when the program does not say, which asks for nothing that an old one lacks.
fn tools_version(filesystem: Filesystem) -> Version {
    static KNOWN: [OnceLock<Version>; 3] = [const { OnceLock::new() }; 3];
    let (known, program) = match filesystem {
        Filesystem::Ext4 => (&KNOWN[0], "mke2fs"),
        Filesystem::Xfs => (&KNOWN[1], "mkfs.xfs"),
        Filesystem::Btrfs => (&KNOWN[2], "mkfs.btrfs"),
    };
    let ask = || {
        let version = first_version(&command::run(Command::new(program).arg("-V"), QUESTION_DEADLINE).ok()?)?;
        Some(*known.get_or_init(|| version))
    };
    known.get().copied().or_else(ask).unwrap_or_default()
}

fn first_version(text: &str) -> Option<Version> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let mut numbers = word.split('.');
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::AccessType;

    fn line(filesystem: Filesystem, options: &str, tools: Version) -> String {
        arguments(filesystem, &MkfsOptions::parse(AccessType::Mount(filesystem), options).unwrap(), tools, true)
            .join(" ")
    }

    #[test]
    fn each_newer_feature_that_the_tools_know_is_turned_off() {
        assert_eq!(line(Filesystem::Xfs, "", (5, 9)), "-q -f -K -s size=4096");
        assert_eq!(
            line(Filesystem::Xfs, "", (6, 8)),
            "-q -f -K -s size=4096 -m bigtime=0 -m inobtcount=0 -i nrext64=0"
        );
        assert!(line(Filesystem::Xfs, "", (6, 13)).ends_with("-i exchange=0 -n parent=0 -m metadir=0"));
        assert!(line(Filesystem::Ext4, "", (1, 47)).contains("-O ^orphan_file"));
        assert!(line(Filesystem::Btrfs, "", (6, 19)).contains("-O ^block-group-tree"));
    }

    #[test]
    fn the_users_options_merge_with_the_defaults() {
        assert_eq!(line(Filesystem::Ext4, "-E stride=4", (1, 46)), "-q -F -b 4096 -m 0 -E nodiscard,stride=4");
        assert_eq!(line(Filesystem::Xfs, "-K -i nrext64=1", (6, 8)), "-q -f -K -s size=4096 -i nrext64=1");
        assert_eq!(line(Filesystem::Xfs, "-m bigtime", (6, 8)), "-q -f -K -s size=4096 -i nrext64=0 -m bigtime");
    }

    #[test]
    fn versions_are_found_in_what_programs_print() {
        assert_eq!(first_version("mke2fs 1.47.0 (5-Feb-2023)"), Some((1, 47)));
        assert_eq!(first_version("mkfs.btrfs, part of btrfs-progs v6.2"), Some((6, 2)));
        assert_eq!(first_version("5.10.0-28-amd64"), Some((5, 10)));
    }
}
