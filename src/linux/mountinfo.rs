//! The kernel's mount table. procfs would leave a path's escapes in, and takes only UTF-8.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use super::{Device, DeviceNumber, Doing, SysError};

#[derive(Debug)]
pub struct Mount {
    pub path: PathBuf,
    pub read_only: bool,
    pub fs_type: String,
    /// What is mounted below it appears in other namespaces too.
    pub is_shared: bool,
    pub device: DeviceNumber,
    root: PathBuf,
    pub(super) source: PathBuf,
    superblock_options: String,
}

pub struct MountTable {
    mounts: Vec<Mount>,
    /// Their places in the order of their paths, and from the top down.
    by_path: Vec<usize>,
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let mut fields = line.split(|byte| *byte == b' ');
        let device = text(fields.nth(2)?).parse().ok()?;
        let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
        let read_only = fields.next()?.starts_with(b"ro");
        let is_shared =
            fields.by_ref().take_while(|field| *field != b"-").filter(|field| field.starts_with(b"shared:")).count()
                > 0;
        let (fs_type, source) = (text(fields.next()?), unescape(fields.next()?));
        Some(Self {
            path,
            read_only,
            fs_type,
            is_shared,
            device,
            root,
            source,
            superblock_options: text(fields.next()?),
        })
    }

    /// Whether this is the device's filesystem, or a bind of the device's node.
    pub fn is_of(&self, device: &Device) -> bool {
        let is_mapped =
            |name: &String| self.source.strip_prefix("/dev/mapper").is_ok_and(|source| source == name.as_str());
        self.device == device.number
            || self.is_of_name(&device.name)
            || device.mapper_name.as_ref().is_some_and(is_mapped)
    }

    /// btrfs and device nodes show the number of no real device, so they go by name.
    pub fn is_of_name(&self, device: &str) -> bool {
        match self.fs_type.as_str() {
            "devtmpfs" | "tmpfs" => self.root.iter().nth(1).is_some_and(|name| name == device),
            _ => self.source.strip_prefix("/dev").is_ok_and(|name| name == device),
        }
    }

    pub fn has_superblock_option(&self, option: &str) -> bool {
        self.superblock_options.split(',').any(|present| present == option)
    }
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}

impl MountTable {
    pub fn read() -> Result<Self, SysError> {
        let path = Path::new("/proc/self/mountinfo");
        Ok(Self::parse(&fs::read(path).at("read", path)?))
    }

    pub fn parse(text: &[u8]) -> Self {
        let mounts: Vec<_> = text.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect();
        let mut by_path: Vec<_> = (0..mounts.len()).rev().collect();
        by_path.sort_by_key(|place| mounts[*place].path.as_os_str());
        Self { mounts, by_path }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Mount> {
        self.mounts.iter()
    }

    /// The mounts stacked on `path`, topmost first.
    pub fn stack<'a>(&'a self, path: &Path) -> impl Iterator<Item = &'a Mount> {
        let path: PathBuf = path.components().collect();
        let first = self.by_path.partition_point(|place| self.mounts[*place].path.as_os_str() < path.as_os_str());
        self.by_path[first..].iter().map(|place| &self.mounts[*place]).take_while(move |mount| mount.path == path)
    }

    /// The mount that `path` lies in.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|dir| self.top(dir))
    }

    pub fn top(&self, path: &Path) -> Option<&Mount> {
        self.stack(path).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_escaped_paths_stacks_and_device_binds() {
        let table = MountTable::parse(
            b"1 0 7:3 / /a\\040b\\134 rw shared:1 master:2 - ext4 /dev/loop3 rw,emergency_ro\n\
              2 1 0:5 /loop31//deleted /a\\040b\\134 ro,nosuid - devtmpfs udev rw\n\
              broken line\n",
        );
        let stack: Vec<_> = table.stack(Path::new("/a b\\")).collect();
        assert_eq!(stack.len(), 2);
        assert!(stack[0].read_only && stack[0].is_of_name("loop31") && !stack[0].is_of_name("loop3"));
        assert!(!stack[1].read_only && stack[1].is_of_name("loop3") && stack[1].has_superblock_option("emergency_ro"));
    }
}
