//! What can be wrong with a volume.

/// Its name is the reason in CSI's health calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    NodeUnreachable,
    PoolUnavailable,
    RecordDamaged,
    DataUnreachable,
    DataTruncated,
    CopyStopped,
    Sealed,
    FilesystemFault,
    FilesystemDamaged,
    SpaceNotReserved,
    PoolFull,
    LimitsNotInForce,
    NameClash,
    Conflict,
    StandbyBehind,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl ToString) -> Problem {
        Problem { reason: self, message: message.to_string() }
    }
}
