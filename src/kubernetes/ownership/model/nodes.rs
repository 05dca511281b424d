//! The nodes of the model. Each step is a real transition of `Status`, in the order that an agent takes them.

use crate::{
    cluster::{CopyState, Holding, VolumeReport},
    volume::{Bytes, Disposal, Generation, IdType, Location, Map, Owner, State, Status, Version, VolumeId},
};

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Copy {
    pub status: Status,
    /// Each write makes new data, and equal data is one version.
    pub data: Version,
    /// The generation that it was made empty as.
    pub birth: Generation,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Node {
    /// The trash does not count.
    pub copy: Option<Copy>,
    pub gone: Option<Owner>,
    pub is_staged: bool,
}

pub fn parameters(status: &Status) -> Map {
    status.ownership().map(|it| ("failover".into(), it.failover.name().into())).into_iter().collect()
}

pub fn id() -> VolumeId {
    *VolumeId::starting_at(IdType::Volume, None).start()
}

impl Copy {
    pub fn report(&self, holder: &Location) -> VolumeReport {
        let (state, version) = match self.status.state().clone() {
            State::Ready => (CopyState::Ready, None),
            State::Offered(version) => (CopyState::Ready, Some(version)),
            State::Sealed { to, version } => (CopyState::Sealed(to), version),
            State::Arriving(progress) => (CopyState::Arriving(Default::default()), progress.version),
            State::Arrived(version) => (CopyState::Arrived, version),
            other => panic!("no handover leads to {other:?}"),
        };
        VolumeReport {
            name: "data".parse().ok(),
            recorded_node: holder.clone(),
            state,
            generation: self.status.generation(),
            version,
            context: Some(parameters(&self.status).into()),
            parameters: parameters(&self.status).into(),
            created_unix_nanos: self.birth.0,
            ..VolumeReport::blank(id(), holder)
        }
    }
}

/// Each returns `None` where an agent refuses.
impl Node {
    pub fn holding(&self, holder: &Location) -> Holding {
        let gone = self.gone.clone().map_or(Holding::Nothing, Holding::Gone);
        self.copy.as_ref().map_or(gone, |copy| Holding::Copy(copy.report(holder).into()))
    }

    /// Without what a controller cannot see, so that rounds which saw the same are one state.
    pub fn outside(&self) -> Self {
        let copy = self.copy.clone().map(|copy| Copy { data: Version(0), ..copy });
        Self { gone: self.gone.clone().filter(|_| copy.is_none()), copy, is_staged: false }
    }

    pub fn status(&self) -> Option<&Status> {
        Some(&self.copy.as_ref()?.status)
    }

    fn change(&mut self, transition: impl FnOnce(&Status) -> Option<Status>) -> Option<()> {
        let copy = self.copy.as_mut()?;
        copy.status = transition(&copy.status)?;
        Some(())
    }

    /// Returns the data that the pod finds.
    pub fn stage(&mut self, consent: Generation, write: Option<Version>) -> Option<Version> {
        self.change(|status| status.allows_stage(Some(consent)).then(|| status.withdrawn()))?;
        self.is_staged = true;
        let data = &mut self.copy.as_mut()?.data;
        Some(std::mem::replace(data, write.unwrap_or(*data)))
    }

    pub fn release(&mut self, generation: Generation) -> Option<Copy> {
        let version = self.copy.as_ref().filter(|_| !self.is_staged)?.data;
        self.change(|status| status.allows_release(generation).then(|| status.offered(version)))?;
        self.copy.clone()
    }

    pub fn adopt(&mut self, here: &Location, released: &Copy) -> Option<()> {
        let status = released.status.arriving(released.data, Bytes(1));
        self.take_in(here, Some(released.data), Copy { status, ..released.clone() })
    }

    pub fn finish_copy(&mut self) -> Option<()> {
        self.change(|status| status.state().progress().map(|_| status.copied()))
    }

    pub fn replace(&mut self, here: &Location, empty: Copy) -> Option<()> {
        let is_allowed = self.status().is_none_or(|status| status.allows_replacement(empty.birth));
        is_allowed.then(|| self.take_in(here, None, empty))?
    }

    fn take_in(&mut self, here: &Location, version: Option<Version>, new: Copy) -> Option<()> {
        let generation = new.status.generation();
        if let Some(status) = self.status() {
            let Some(disposal) = status.make_way(generation, version).ok()? else { return Some(()) };
            self.dispose(disposal, Owner { node: here.clone(), generation })?;
        }
        self.copy = Some(new);
        Some(())
    }

    pub fn seal(&mut self, version: Version, to: &Owner) -> Option<()> {
        self.change(|status| status.sealed(version, to.clone()).ok())
    }

    pub fn confirm(&mut self, generation: Generation) -> Option<()> {
        self.change(|status| status.confirmed(generation).ok())?;
        self.gone = None;
        Some(())
    }

    pub fn retire(&mut self, owner: &Owner) -> Option<()> {
        self.dispose(self.status()?.retirement(owner.generation, false).ok()?, owner.clone())
    }

    fn dispose(&mut self, disposal: Disposal, owner: Owner) -> Option<()> {
        if disposal == Disposal::Trash {
            self.change(|status| Some(status.superseded(owner.clone())))?;
            self.gone = Some(owner);
        }
        (!self.is_staged).then(|| self.copy = None)
    }
}
