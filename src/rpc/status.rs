//! The one map from errors to gRPC codes. docs/errors.md says what each code makes a client do.

use tonic::{Code, Status};

use super::{
    csi::group::GroupError,
    request::RequestError,
    routed_status::{ownership_code, route_code},
};
use crate::{
    cluster::RouteError,
    kubernetes::OwnershipError,
    node::NodeError,
    pool::RemovalError,
    volume::{Quoted, SizeError},
};

/// A status travels in a header, and clients drop a stream whose headers are too large.
const LONGEST_MESSAGE: usize = 2000;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error(transparent)]
    Group(#[from] GroupError),
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error(transparent)]
    Ownership(#[from] OwnershipError),
}

impl Refusal {
    pub fn code(&self) -> Code {
        match self {
            Self::Request(error) => request_code(error),
            Self::Node(error) => node_code(error),
            Self::Group(GroupError::TooLarge(_)) => Code::InvalidArgument,
            Self::Group(GroupError::Namesakes(..) | GroupError::SeveralNodes(_)) => Code::FailedPrecondition,
            Self::Route(error) => route_code(error),
            Self::Ownership(error) => ownership_code(error),
        }
    }

    /// `subject` is the name or id that the call was about, if any.
    pub fn about(self, subject: Option<&str>) -> Status {
        let mut message = self.to_string();
        if let Some(subject) =
            subject.map(|subject| Quoted(subject).to_string()).filter(|subject| !message.contains(subject))
        {
            message = format!("{subject}: {message}");
        }
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        if self.code() == Code::Internal {
            message.push_str("; try again, and see `berth doctor` and the agent's log if that fails too");
        }
        Status::new(self.code(), message)
    }
}

fn request_code(error: &RequestError) -> Code {
    use RequestError::*;
    match error {
        Missing(_) | Negative(_) | Name(_) | Filesystem(_) | MultiNode(_) | MixedKinds | Flags(_) | Path(..)
        | Parameter(_) | TooLarge(_) | ObjectsTooLarge | Record(_) => Code::InvalidArgument,
        Size(error) => size_code(error),
        NoStagingPath | NoMetadataOfBackup | Certificate(_) => Code::FailedPrecondition,
        NoSuch(..) | NotMounted(_) => Code::NotFound,
        Ticket | TicketOfAnother(_) => Code::PermissionDenied,
        Overloaded => Code::Unavailable,
        Token(_) => Code::Aborted,
    }
}

fn size_code(error: &SizeError) -> Code {
    match error {
        SizeError::Negative | SizeError::Inverted { .. } => Code::InvalidArgument,
        SizeError::AboveLimit { .. } | SizeError::Shrink { .. } | SizeError::BelowSource { .. } => Code::OutOfRange,
    }
}

fn node_code(error: &NodeError) -> Code {
    use NodeError::*;
    match error {
        Parameter(_)
        | Passphrase(_)
        | SourceKind { .. }
        | BadMountPoint(..)
        | MountFlags(_)
        | GroupMember(_)
        | OtherMembers
        | UnrelatedSnapshots => Code::InvalidArgument,
        Size(error) => size_code(error),
        Incompatible { .. }
        | SnapshotOfAnother(_)
        | SnapshotProvisioning { .. }
        | NameTaken(_)
        | MountedDifferently(_)
        | Occupied(_) => Code::AlreadyExists,
        WrongKind { .. }
        | CannotCopy(_)
        | SnapshotFailed(_)
        | BackupFailed(_)
        | BaseElsewhere
        | Outdated(_)
        | InUse(_)
        | NotStaged(_)
        | SingleTarget(_)
        | GrowsWhenStaged(..)
        | CannotGrow(..)
        | GrowsOnlyMounted
        | Stopped { .. }
        | PoolIsAvailable(_) => Code::FailedPrecondition,
        NodeNotAllowed(_) | NoRoom { .. } | Unfit { .. } | TakesNoVolumes { .. } => Code::ResourceExhausted,
        // RESOURCE_EXHAUSTED would make the resizer hold on to the size that cannot be had.
        NoRoomToGrow { .. } | NotExpanded { .. } | BadOffset { .. } => Code::OutOfRange,
        NotFound(_) | NoSource(_) | NotMounted(_) => Code::NotFound,
        Busy | Copying(..) | ChangingHands => Code::Aborted,
        Elsewhere
        | InEarlierPool { .. }
        | PoolUnavailable { .. }
        | PoolFailed { .. }
        | Damaged(_)
        | Unsaved { .. }
        | NeedsTicket(_)
        | Moved(_)
        | NeedsConsent(_)
        | Transfer(_)
        | BackupWaits(_)
        | Stalled
        | Interrupted => Code::Unavailable,
        Store(error) if error.fault.may_pass() => Code::Unavailable,
        Store(_) => Code::FailedPrecondition,
        Removal(RemovalError::Refused(_)) => Code::FailedPrecondition,
        Removal(RemovalError::System(_)) => Code::Unavailable,
        Format(_) | System(_) => Code::Internal,
    }
}
