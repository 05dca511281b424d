//! A path where a caller wants a volume, and the directory or file that Berth makes there.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Component, Path, PathBuf},
};

use nix::errno::Errno;

use crate::{
    linux::{Doing, SysError},
    node::NodeError,
    volume::Quoted,
};

const LONGEST_PATH: usize = 4095;
const LONGEST_COMPONENT: usize = 255;

#[derive(Debug, thiserror::Error)]
#[error("{} must be an absolute path below /, with no \"..\", no NUL and no overlong part", Quoted(.0))]
pub struct BadPath(String);

#[derive(Clone, Debug)]
pub struct MountPoint(PathBuf);

impl std::str::FromStr for MountPoint {
    type Err = BadPath;

    fn from_str(text: &str) -> Result<Self, BadPath> {
        let path = Path::new(text);
        let plain = |part: Component| part != Component::ParentDir && part.as_os_str().len() <= LONGEST_COMPONENT;
        let usable = path.is_absolute() && path.file_name().is_some() && path.components().all(plain);
        (usable && text.len() <= LONGEST_PATH && !text.contains('\0'))
            .then(|| Self(path.into()))
            .ok_or_else(|| BadPath(text.into()))
    }
}

impl MountPoint {
    /// The path as the mount table spells it. Its last part is not looked at: it may be a dead mount.
    pub fn resolve(&self) -> PathBuf {
        let parent = self.0.parent().and_then(|parent| parent.canonicalize().ok());
        parent.zip(self.0.file_name()).map_or_else(|| self.0.clone(), |(parent, name)| parent.join(name))
    }
}

/// Where a staged block volume's device is bound, so that the mount table shows it as staged.
pub fn staged_device(staging: &Path) -> PathBuf {
    staging.join("device")
}

/// What was made for a mount. It is removed again unless it is kept.
#[derive(Default)]
pub struct Scaffold(Vec<PathBuf>);

impl Scaffold {
    pub fn directory(&mut self, path: &Path) -> Result<(), NodeError> {
        let made = DirBuilder::new().mode(0o750).create(path);
        self.accept(path, made, fs::Metadata::is_dir, "exists and is not a directory")
    }

    pub fn file(&mut self, path: &Path) -> Result<(), NodeError> {
        let made = File::options().write(true).create_new(true).mode(0o600).open(path).map(drop);
        self.accept(path, made, fs::Metadata::is_file, "exists and is not a regular file")
    }

    fn accept(
        &mut self,
        path: &Path,
        made: io::Result<()>,
        fits: fn(&fs::Metadata) -> bool,
        misfit: &'static str,
    ) -> Result<(), NodeError> {
        match made.at("create", path) {
            Ok(()) => self.0.push(path.into()),
            // A symbolic link does not fit: it would carry the mount somewhere else.
            Err(error) if error.is(Errno::EEXIST) => {
                if !fits(&fs::symlink_metadata(path).at("inspect", path)?) {
                    return Err(NodeError::BadMountPoint(path.into(), misfit));
                }
            }
            Err(error) if error.is(Errno::ENOENT) || error.is(Errno::ENOTDIR) => {
                return Err(NodeError::BadMountPoint(path.into(), "has no parent directory"));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Scaffold {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            let _ = remove_if_empty(path);
        }
    }
}

/// Anything with content is somebody's data, and stays.
pub fn remove_if_empty(path: &Path) -> Result<(), SysError> {
    let removed = fs::symlink_metadata(path).and_then(|meta| match meta {
        _ if meta.is_dir() => fs::remove_dir(path),
        _ if meta.is_file() && meta.len() == 0 => fs::remove_file(path),
        _ => Ok(()),
    });
    match removed.if_present("remove", path) {
        Err(error) if error.is(Errno::ENOTEMPTY) || error.is(Errno::ENOTDIR) => Ok(()),
        other => other.map(drop),
    }
}
