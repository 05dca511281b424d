//! The controller's part of the map from errors to gRPC codes.

use tonic::Code;

use crate::{cluster::RouteError, kubernetes::OwnershipError};

pub fn route_code(error: &RouteError) -> Code {
    use RouteError::*;
    match error {
        Verdict(verdict) => verdict.code,
        // Never a final code: the node may be doing the work, or holding the volume.
        Unreachable { .. } | Unheard(_) | Conflict(_) => Code::Unavailable,
        Busy => Code::Aborted,
        NoNode(_) | Unfit { .. } => Code::ResourceExhausted,
        NotFound(_) => Code::NotFound,
        OnlyWithKubernetes | NoStore(_) | CannotForget(_) | CannotEvacuate(_) => Code::FailedPrecondition,
    }
}

pub fn ownership_code(error: &OwnershipError) -> Code {
    use OwnershipError::*;
    match error {
        Route(error) => route_code(error),
        Api(_) | OwnerAway { .. } | OwnerLost { .. } | StandbyAway { .. } | RoundStopped(_) | ClaimIsPending(_) => {
            Code::Unavailable
        }
        Contended => Code::Aborted,
        Deleted | Missing(_) => Code::NotFound,
        NoPersistentVolume | Pinned | Unreplaceable(_) | UsedBy(_) | Draining(_) | NotLost(_) | NoStandby => {
            Code::FailedPrecondition
        }
        CannotMove(_) | NoRoomForPod { .. } => Code::ResourceExhausted,
    }
}
