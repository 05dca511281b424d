//! A store in a directory. object_store's own skips what it cannot read in a listing, and flushes no deletion.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    Fault,
    objects::{Listed, expect_small},
};
use crate::linux::{self, Doing, durable};

const LONGEST_WAIT: Duration = Duration::from_secs(150);

pub struct Dir(PathBuf);

impl Dir {
    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    /// The directory itself is never made: it may be where a share has yet to be mounted.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let root = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            fs::metadata(&root).at("open", &root)?;
            work(&root)
        });
        tokio::time::timeout(LONGEST_WAIT, task).await.map_err(|_| Fault::Silent)??
    }

    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let key = key.to_owned();
        self.run(move |root| {
            let path = root.join(key);
            // Several nodes may write one key. What a crash leaves is freed with the backup that it is named after.
            let draft = path.with_added_extension(format!("next-{:x}", u32::from_ne_bytes(linux::random()?)));
            let write = || {
                let dir = path.parent().unwrap_or(root);
                durable::create_dir(dir)?;
                let mut file = durable::private_file(&draft)?;
                file.write_all(&bytes).and_then(|()| file.sync_all()).at("write", &draft)?;
                fs::rename(&draft, &path).at("write", &path)?;
                durable::sync(dir)
            };
            Ok(write().inspect_err(|_| drop(fs::remove_file(&draft)))?)
        })
        .await
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let key = key.to_owned();
        self.run(move |root| {
            let (path, mut bytes) = (root.join(&key), Vec::new());
            let Some(mut file) = File::open(&path).if_present("open", &path)? else { return Ok(None) };
            expect_small(&key, file.metadata().at("read", &path)?.len())?;
            file.read_to_end(&mut bytes).at("read", &path)?;
            Ok(Some(bytes))
        })
        .await
    }

    pub async fn list(&self, prefix: &str) -> Result<Vec<Listed>, Fault> {
        let prefix = prefix.to_owned();
        self.run(move |root| {
            let (dir, mut all) = (root.join(prefix), Vec::new());
            for entry in fs::read_dir(&dir).if_present("list", &dir)?.into_iter().flatten() {
                let entry = entry.at("list", &dir)?;
                if let Some(meta) = entry.metadata().if_present("list", &dir)? {
                    let (name, modified) =
                        (entry.file_name().to_string_lossy().into(), meta.modified().at("list", &dir)?);
                    all.push(Listed { name, modified, tag: Some(meta.ino().to_string()) });
                }
            }
            Ok(all)
        })
        .await
    }

    pub async fn delete(&self, keys: Vec<String>) -> Result<(), Fault> {
        self.run(move |root| {
            let mut dirs = BTreeSet::new();
            for path in keys.into_iter().map(|key| root.join(key)) {
                dirs.extend(fs::remove_file(&path).if_present("remove", &path)?.and(path.parent().map(PathBuf::from)));
            }
            for dir in dirs {
                File::open(&dir).and_then(|dir| dir.sync_all()).if_present("flush", &dir)?;
                // A write that loses its directory to this fails, and is tried again.
                dir.ancestors().take_while(|dir| *dir != root && fs::remove_dir(dir).is_ok()).for_each(drop);
            }
            Ok(())
        })
        .await
    }
}
