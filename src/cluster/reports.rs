//! Reads and writes the parts of what nodes report.

use crate::{
    proto::{berth, csi::VolumeHealthErrorType},
    volume::{Generation, KernelVersion, Location, Needs, Owner, Reason, SectorSize, Unmet},
};

impl From<Reason> for berth::Ailment {
    fn from(ailment: Reason) -> Self {
        use Reason::*;
        let status = match ailment {
            DataTruncated => VolumeHealthErrorType::DataLoss,
            NodeUnreachable | PoolUnavailable | RecordDamaged | DataUnreachable | CopyStopped | Sealed
            | FilesystemDamaged => VolumeHealthErrorType::Inaccessible,
            FilesystemFault | SpaceNotReserved | PoolFull | LimitsNotInForce | NameClash | Conflict => {
                VolumeHealthErrorType::Degraded
            }
        };
        Self { status: status.into(), reason: format!("{ailment:?}") }
    }
}

impl berth::Volume {
    /// 0 for a pinned volume.
    pub fn generation(&self) -> Generation {
        Generation(self.custody.as_ref().map_or(0, |custody| custody.generation))
    }

    pub fn is_arriving(&self) -> bool {
        self.custody.as_ref().is_some_and(|custody| custody.arriving)
    }

    /// It is whole, and not yet the volume.
    pub fn has_arrived(&self) -> bool {
        self.is_arriving() && self.copying.is_none()
    }

    /// A whole, readable copy that its node takes for the volume.
    pub fn is_claimed(&self) -> bool {
        !self.is_changing_hands() && self.copying.is_none() && !self.name.is_empty() && !self.condemned
    }

    pub fn is_changing_hands(&self) -> bool {
        self.custody.as_ref().is_some_and(|custody| custody.arriving || custody.leaving.is_some())
    }
}

impl From<&Owner> for berth::Title {
    fn from(title: &Owner) -> Self {
        Self { node: title.node.to_string(), generation: title.generation.0 }
    }
}

impl From<berth::Title> for Owner {
    fn from(title: berth::Title) -> Self {
        Self { node: Location::of(&title.node), generation: Generation(title.generation) }
    }
}

impl berth::Pool {
    pub fn meets(&self, needs: Needs) -> Result<(), Unmet> {
        let sizes: Option<Vec<_>> = match self.kernel {
            Some(_) => Some(self.sector_sizes.iter().copied().map(SectorSize).collect()),
            // An agent of the first release gives every file the same, and does not say what its disks have.
            None => (self.kind == "dir" && self.problem.is_empty()).then(|| vec![SectorSize::OF_LOOPS]),
        };
        needs.check(sizes.as_deref(), self.kernel.map(KernelVersion::from))
    }
}

impl From<KernelVersion> for berth::KernelVersion {
    fn from(KernelVersion(major, minor): KernelVersion) -> Self {
        Self { major, minor }
    }
}

impl From<berth::KernelVersion> for KernelVersion {
    fn from(version: berth::KernelVersion) -> Self {
        Self(version.major, version.minor)
    }
}

impl From<Needs> for Option<berth::Needs> {
    fn from(needs: Needs) -> Self {
        let sector_size = needs.sector_size.map_or(0, |size| size.0);
        (needs != Needs::default())
            .then(|| berth::Needs { sector_size, oldest_kernel: needs.oldest_kernel.map(Into::into) })
    }
}

impl From<Option<berth::Needs>> for Needs {
    fn from(needs: Option<berth::Needs>) -> Self {
        let berth::Needs { sector_size, oldest_kernel } = needs.unwrap_or_default();
        Self {
            sector_size: (sector_size > 0).then_some(SectorSize(sector_size)),
            oldest_kernel: oldest_kernel.map(Into::into),
        }
    }
}
