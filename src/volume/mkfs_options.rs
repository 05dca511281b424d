//! The `mkfsOptions` parameter.
//!
//! `mkfs` runs as root, and some of its arguments name other devices and files to write or to copy
//! in. So only flags that shape the new filesystem are let through.

use std::{collections::VecDeque, fmt};

use serde::{Deserialize, Serialize};

use super::{AccessType, Filesystem, ParameterError, Quoted};

/// Sub-options that point outside the volume, or move the filesystem within it.
const OUTSIDE: [&str; 6] = ["device", "logdev", "rtdev", "name", "file", "offset"];

struct Grammar {
    with_value: &'static str,
    switches: &'static str,
    long: &'static [(&'static str, &'static str)],
}

fn grammar(filesystem: Filesystem) -> Grammar {
    match filesystem {
        Filesystem::Ext4 => Grammar {
            with_value: "-b -C -e -E -g -G -i -I -J -L -m -M -N -o -O -t -T -U",
            switches: "-D -F -j -K -q -v",
            long: &[],
        },
        Filesystem::Xfs => Grammar { with_value: "-b -d -i -l -L -m -n -s", switches: "-f -K -q", long: &[] },
        Filesystem::Btrfs => Grammar {
            with_value: "-d -L -m -n -O -R -s -U --csum",
            switches: "-f -K -M -q -v",
            long: &[
                ("--data", "-d"),
                ("--label", "-L"),
                ("--metadata", "-m"),
                ("--nodesize", "-n"),
                ("--features", "-O"),
                ("--sectorsize", "-s"),
                ("--checksum", "--csum"),
                ("--mixed", "-M"),
                ("--runtime-features", "-R"),
                ("--uuid", "-U"),
                ("--force", "-f"),
                ("--nodiscard", "-K"),
                ("--quiet", "-q"),
                ("--verbose", "-v"),
            ],
        },
    }
}

/// Flags with their values, in one spelling and order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MkfsOptions(Vec<(String, Option<String>)>);

impl MkfsOptions {
    /// A block volume is never formatted, and may share its class with volumes that are.
    pub fn parse(kind: AccessType, text: &str) -> Result<Self, ParameterError> {
        let AccessType::Mount(filesystem) = kind else { return Ok(Self::default()) };
        let grammar = grammar(filesystem);
        grammar.parse(text).map_err(|why| {
            let Grammar { with_value, switches, .. } = grammar;
            let accepted = format!("for {filesystem}, {with_value} with a value, and {switches}");
            ParameterError::new("mkfsOptions", text, why, accepted)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn assumes_zeros(&self) -> bool {
        let extended = self.flags().filter(|(flag, _)| *flag == "-E").filter_map(|(_, value)| value);
        let mut values =
            extended.flat_map(|it| it.split(',')).filter_map(|it| it.strip_prefix("assume_storage_prezeroed"));
        values.any(|value| value != "=0")
    }

    pub fn flags(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.iter().map(|(flag, value)| (flag.as_str(), value.as_deref()))
    }
}

impl Grammar {
    fn parse(&self, text: &str) -> Result<MkfsOptions, String> {
        let words = shell_words::split(text).map_err(|error| error.to_string())?;
        if words.iter().any(|word| word.contains(char::is_control)) {
            return Err("it holds a control character".into());
        }
        let mut words = VecDeque::from(words);
        let mut flags = Vec::new();
        while let Some(word) = words.pop_front() {
            let (flag, attached) = self.split(&word);
            let among = |list: &str| list.split(' ').any(|known| known == flag);
            let value = if among(self.with_value) {
                let value = attached.map(String::from).or_else(|| words.pop_front());
                let value = value.ok_or_else(|| format!("{flag} lacks its value"))?;
                // Those two are only text in the superblock.
                if !["-L", "-M"].contains(&flag) && points_outside(&value) {
                    return Err(format!("{flag} {} points outside the volume", Quoted(&value)));
                }
                Some(value)
            } else if among(self.switches) && !(attached.is_some() && word.starts_with("--")) {
                // More flags may follow in the same word, as in -qF.
                attached.into_iter().for_each(|more| words.push_front(format!("-{more}")));
                None
            } else {
                return Err(format!("{} is not an allowed flag", Quoted(&word)));
            };
            flags.push((flag.to_owned(), value));
        }
        // Stable, because the last of a repeated flag wins.
        flags.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(MkfsOptions(flags))
    }

    fn split<'a>(&self, word: &'a str) -> (&'a str, Option<&'a str>) {
        if word.starts_with("--") {
            let (flag, value) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let short = self.long.iter().find(|(long, _)| *long == flag);
            return (short.map_or(flag, |(_, short)| short), value);
        }
        let (flag, value) = word.split_at_checked(2).unwrap_or((word, ""));
        (flag, Some(value).filter(|value| !value.is_empty()))
    }
}

fn points_outside(value: &str) -> bool {
    let names = |part: &str| OUTSIDE.contains(&part.split('=').next().unwrap_or(part).trim());
    value.contains('/') || value.split(',').any(names)
}

impl fmt::Display for MkfsOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.flags().flat_map(|(flag, value)| [flag].into_iter().chain(value));
        f.write_str(&shell_words::join(words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Filesystem::*;

    fn parse(filesystem: Filesystem, text: &str) -> Result<MkfsOptions, ParameterError> {
        MkfsOptions::parse(AccessType::Mount(filesystem), text)
    }

    #[test]
    fn spelling_does_not_matter() {
        assert_eq!(parse(Ext4, "-m1  -L 'my data'").unwrap(), parse(Ext4, "-L \"my data\" -m 1").unwrap());
        assert_eq!(parse(Btrfs, "--label=db").unwrap(), parse(Btrfs, "-L db").unwrap());
        assert_eq!(parse(Ext4, "-qFm0").unwrap(), parse(Ext4, "-F -q -m 0").unwrap());
        assert_ne!(parse(Ext4, "-m 1 -m 2").unwrap(), parse(Ext4, "-m 2 -m 1").unwrap());
    }

    #[test]
    fn nothing_may_point_outside_the_volume() {
        for (filesystem, text) in [
            (Btrfs, "other.img"),
            (Btrfs, "--rootdir data"),
            (Ext4, "-d data"),
            (Ext4, "-J device=LABEL=x"),
            (Ext4, "-E stride=1,offset=4096"),
            (Ext4, "-qd data"),
            (Xfs, "-d file,name=other"),
            (Xfs, "-l logdev=log"),
        ] {
            assert!(parse(filesystem, text).is_err(), "{text}");
        }
    }
}
