//! Mount flags as `mount -o` takes them, split into what mount(2) takes.
//!
//! Flags may hold secrets. The type has no `Debug`, and an error gives a flag's name but never its value.

use std::fs;

use nix::mount::MsFlags;

use crate::volume::{Digest, Quoted};

/// The word that sets a bit, the word that clears it, and the bit.
const SWITCHES: [(&str, &str, MsFlags); 14] = [
    ("ro", "rw", MsFlags::MS_RDONLY),
    ("nosuid", "suid", MsFlags::MS_NOSUID),
    ("nodev", "dev", MsFlags::MS_NODEV),
    ("noexec", "exec", MsFlags::MS_NOEXEC),
    ("sync", "async", MsFlags::MS_SYNCHRONOUS),
    ("dirsync", "nodirsync", MsFlags::MS_DIRSYNC),
    ("noatime", "atime", MsFlags::MS_NOATIME),
    ("nodiratime", "diratime", MsFlags::MS_NODIRATIME),
    ("relatime", "norelatime", MsFlags::MS_RELATIME),
    ("strictatime", "nostrictatime", MsFlags::MS_STRICTATIME),
    ("lazytime", "nolazytime", MsFlags::MS_LAZYTIME),
    ("iversion", "noiversion", MsFlags::MS_I_VERSION),
    ("silent", "loud", MsFlags::MS_SILENT),
    ("nosymfollow", "symfollow", NOSYMFOLLOW),
];
pub(super) const NOSYMFOLLOW: MsFlags = MsFlags::from_bits_retain(256);
/// Each also works with an `r` before it.
const PROPAGATIONS: [(&str, MsFlags); 4] = [
    ("shared", MsFlags::MS_SHARED),
    ("slave", MsFlags::MS_SLAVE),
    ("private", MsFlags::MS_PRIVATE),
    ("unbindable", MsFlags::MS_UNBINDABLE),
];
/// Names for fstab's readers, which the kernel does not know.
const FOR_USERSPACE: [&str; 14] = [
    "", "defaults", "auto", "noauto", "nofail", "user", "nouser", "nousers", "noowner", "nogroup", "_netdev",
    "comment", "helper", "uhelper",
];
/// With these mount(8) would change what is mounted, so they cannot be dropped.
const NOT_COMMENTS: [&str; 5] = ["X-mount.subdir", "X-mount.idmap", "X-mount.owner", "X-mount.group", "X-mount.mode"];
const FOR_SELINUX: [&str; 5] = ["context", "fscontext", "defcontext", "rootcontext", "seclabel"];
/// With these a journal is left as it is.
const NO_REPLAY: [&str; 4] = ["norecovery", "noload", "nologreplay", "rescue"];
/// The kernel reads one page of options and drops the rest.
const MOST_BYTES: usize = 4095;

#[derive(Debug, thiserror::Error)]
pub enum BadMountFlags {
    #[error("mount_flags hold a control character, in the flag {}", Quoted(.0))]
    Control(String),
    #[error("mount_flags hold an unclosed quote, in the flag {}", Quoted(.0))]
    Quote(String),
    #[error("mount_flags exceed {MOST_BYTES} bytes")]
    TooLong,
}

#[derive(Clone)]
pub struct MountFlags {
    pub(super) bits: MsFlags,
    /// For a target.
    pub(super) propagation: Option<MsFlags>,
    options: Vec<String>,
}

/// What follows a space may be a value too.
pub(super) fn name_of(flag: &str) -> String {
    let name = flag.split('=').next().unwrap_or(flag);
    name.split_once(char::is_whitespace).map_or(name.into(), |(first, _)| format!("{first} ..."))
}

impl MountFlags {
    pub fn parse(flags: &[String]) -> Result<Self, BadMountFlags> {
        if flags.iter().map(|flag| flag.len() + 1).sum::<usize>() > MOST_BYTES {
            return Err(BadMountFlags::TooLong);
        }
        let mut parsed = Self { bits: MsFlags::empty(), propagation: None, options: Vec::new() };
        for flag in flags {
            // A comma inside quotes belongs to the value, as in an SELinux level.
            let mut quoted = false;
            let separates = |c| {
                quoted ^= c == '"';
                c == ',' && !quoted
            };
            flag.split(separates).try_for_each(|word| parsed.add(word.trim()))?;
        }
        Ok(parsed)
    }

    fn add(&mut self, word: &str) -> Result<(), BadMountFlags> {
        if word.contains(char::is_control) {
            return Err(BadMountFlags::Control(name_of(word)));
        } else if word.matches('"').count() % 2 == 1 {
            return Err(BadMountFlags::Quote(name_of(word)));
        }
        let name = name_of(word);
        let switch = word.strip_suffix("=recursive").unwrap_or(word);
        let is_comment = name.starts_with("x-") || (name.starts_with("X-") && !NOT_COMMENTS.contains(&name.as_str()));
        let propagation =
            PROPAGATIONS.iter().find(|(its, _)| [Some(word), word.strip_prefix('r')].contains(&Some(its)));
        if let Some((on, _, bit)) = SWITCHES.iter().find(|(on, off, _)| switch == *on || switch == *off) {
            self.bits.set(*bit, switch == *on);
        } else if let Some((_, propagation)) = propagation {
            self.propagation = Some(*propagation);
        } else if ["user", "users", "owner", "group"].contains(&word) {
            self.bits |= MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            if word.starts_with("user") {
                self.bits |= MsFlags::MS_NOEXEC;
            }
        } else if !FOR_USERSPACE.contains(&name.as_str()) && !is_comment {
            self.options.push(word.into());
        }
        Ok(())
    }

    pub fn is_read_only(&self) -> bool {
        self.bits.contains(MsFlags::MS_RDONLY)
    }

    pub fn with_read_only(mut self, read_only: bool) -> Self {
        self.bits.set(MsFlags::MS_RDONLY, read_only || self.is_read_only());
        self
    }

    pub fn forbids_replay(&self) -> bool {
        self.options.iter().any(|option| NO_REPLAY.contains(&name_of(option).as_str()))
    }

    /// Tells a repeated request from a different one without keeping the flags.
    pub fn fingerprint(&self) -> String {
        Digest::of(format!("{:x},{}", self.bits.bits(), self.options.join(","))).to_string()
    }

    /// Like mount(8), drops SELinux's options where the kernel would refuse them.
    pub fn kernel_options(&self) -> Vec<String> {
        self.options_for(selinux_is_active)
    }

    fn options_for(&self, selinux: impl Fn() -> bool) -> Vec<String> {
        self.options
            .iter()
            .filter(|option| !FOR_SELINUX.contains(&name_of(option).as_str()) || selinux())
            .cloned()
            .collect()
    }
}

/// Until a policy is loaded, every process has the context "kernel".
fn selinux_is_active() -> bool {
    fs::read_to_string("/proc/filesystems").is_ok_and(|known| known.contains("selinuxfs"))
        && fs::read_to_string("/proc/self/attr/current").is_ok_and(|context| context.contains(':'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: &str = r#"context="system_u:object_r:container_file_t:s0:c1,ro,c2""#;

    #[test]
    fn a_context_reaches_an_selinux_kernel_whole() {
        let flags = MountFlags::parse(&["noatime,commit=9".into(), CONTEXT.into(), "defaults".into()]).unwrap();
        assert_eq!(flags.bits, MsFlags::MS_NOATIME);
        assert_eq!(flags.options_for(|| true), ["commit=9", CONTEXT]);
        assert_eq!(flags.options_for(|| false), ["commit=9"]);
    }

    #[test]
    fn the_last_of_two_opposites_wins() {
        assert!(!MountFlags::parse(&["ro".into(), "rw".into()]).unwrap().is_read_only());
        assert!(MountFlags::parse(&["rw,ro".into()]).unwrap().is_read_only());
    }
}
