//! Why a store refused or failed.

use std::path::PathBuf;

use nix::errno::Errno;

use crate::{linux::SysError, volume::StoreName};

#[derive(Clone, Debug, thiserror::Error)]
#[error("the store \"{store}\": {fault}")]
pub struct StoreError {
    pub store: StoreName,
    pub fault: Fault,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    // It is set up wrongly.
    #[error("it is given twice")]
    Twice,
    #[error("it is not known here{0}; name it with --store, or in the configuration file")]
    Unknown(String),
    #[error(
        "it has no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give credentialsFile=PATH or credentials=instance"
    )]
    NoKeys,
    #[error("{path:?} cannot be used: {why}")]
    File { path: PathBuf, why: String },
    #[error("{0}")]
    Refused(String),
    #[error("the passphrase is wrong, or its store.json is damaged; give the one that its first backup was made with")]
    WrongPassphrase,
    #[error("its backups are encrypted, and no passphrase is given; give passphraseFile=PATH")]
    NoPassphrase,
    #[error(
        "a passphrase is given, and it was begun without one; for encrypted backups, name another prefix as a new store"
    )]
    NotEncrypted,
    #[error("it has format {0}, from a newer Berth; upgrade this one")]
    Newer(u32),

    // What it holds is not what was written.
    #[error("the object {0} is missing; see `berth store check`")]
    Missing(String),
    #[error("the object {key} is damaged: {why}; see `berth store check`")]
    Damaged { key: String, why: &'static str },
    #[error("the backup has been deleted")]
    Deleted,

    // The answer is unknown for now.
    #[error("{0}; try again, and see `berth doctor`")]
    Unavailable(String),
    #[error("it does not answer; try again, and see `berth doctor`")]
    Silent,
    #[error("it has no store.json; check its bucket and prefix, or that its share is mounted")]
    Unmarked,
    #[error(
        "its directory has held a store, and has none now; see that its share is mounted, or delete {0:?} to begin a new one"
    )]
    Unmounted(PathBuf),
    #[error("the backup is not whole yet; ask again once it is ready")]
    Unfinished,
    #[error("the work was called off")]
    Stopped,
}

impl Fault {
    pub(super) fn at(self, store: &StoreName) -> StoreError {
        StoreError { store: store.clone(), fault: self }
    }

    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::Damaged { .. })
    }

    /// Whether the same request may succeed with nobody's help.
    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_)
                | Self::Silent
                | Self::Unmarked
                | Self::Unmounted(_)
                | Self::Unfinished
                | Self::Stopped
        )
    }
}

impl From<SysError> for Fault {
    fn from(error: SysError) -> Self {
        let is_refusal =
            [Errno::EROFS, Errno::EACCES, Errno::EPERM, Errno::ENOSPC, Errno::EDQUOT].iter().any(|it| error.is(*it));
        if is_refusal {
            Self::Refused(format!("{error}; mend its share"))
        } else {
            Self::Unavailable(error.to_string())
        }
    }
}

impl From<tokio::task::JoinError> for Fault {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::Stopped
    }
}
