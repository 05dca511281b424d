//! The nodes of the model. Each step is a real transition of `Status`, in the order that an agent takes them.

use super::{EMPTY, controllers::location};
use crate::{
    cluster::{CopyState, Following, Holding, VolumeReport},
    volume::{
        Bytes, Content, Disposal, Generation, IdType, Location, Map, Owner, Point, Standby, State, Status, Version,
        VolumeId,
    },
};

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Copy {
    pub status: Status,
    /// Each write makes new data, and equal data is one version.
    pub data: Version,
    /// The generation that it was made empty or was promoted as.
    pub birth: Generation,
    pub asks_for_standby: bool,
    /// Its record has the time of its data.
    pub has_point: bool,
    /// Whether the trash keeps it until it serves as a base.
    pub is_kept: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Node {
    pub copy: Option<Copy>,
    /// The oldest first.
    pub trash: Vec<Copy>,
    /// Whether the last base from the trash had data that its volume lacked.
    pub base_was_ahead: Option<bool>,
    /// Only a whole one counts, so a round is one step.
    pub standby: Option<Copy>,
    pub gone: Option<Owner>,
    pub is_staged: bool,
}

/// No decision depends on a point's version or time.
fn standby_of(owner: Owner, birth: Generation) -> Standby {
    let content = Content::Whole(Point { version: Version(0), unix_nanos: 0, round_millis: 0 });
    Standby { owner, volume_created_unix_nanos: birth.0, content }
}

pub fn id() -> VolumeId {
    *VolumeId::starting_at(IdType::Volume, None).start()
}

impl Copy {
    fn parameters(&self) -> Map {
        let failover = self.status.ownership().map(|it| ("failover", it.failover.name()));
        let all = failover.into_iter().chain(self.asks_for_standby.then_some(("standbyEvery", "10s")));
        all.map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub fn is_promoted(&self) -> bool {
        self.has_point && *self.status.state() == State::Arrived(None)
    }

    pub fn is_ahead_of(&self, other: &Self) -> bool {
        let written = |copy: &Self| Some(copy.data.0).filter(|data| *data < EMPTY);
        written(self) > written(other)
    }

    fn as_standby(&self) -> Option<&Standby> {
        self.status.state().standby()
    }

    pub fn report(&self, holder: &Location) -> VolumeReport {
        let (state, version) = match self.status.state().clone() {
            State::Ready => (CopyState::Ready, None),
            State::Offered(version) => (CopyState::Ready, Some(version)),
            State::Sealed { to, version } => (CopyState::Sealed(to), version),
            State::Arriving(progress) => (CopyState::Arriving(Default::default()), progress.version),
            State::Arrived(version) => (CopyState::Arrived, version),
            State::Standby(standby, _) => {
                (CopyState::Standby(Following { owner: standby.owner, progress: None, round_millis: 0 }.into()), None)
            }
            other => panic!("no handover leads to {other:?}"),
        };
        VolumeReport {
            name: "data".parse().ok(),
            recorded_node: holder.clone(),
            state,
            generation: self.status.generation(),
            version,
            point_unix_nanos: self.has_point.then_some(0),
            context: Some(self.parameters().into()),
            parameters: self.parameters().into(),
            created_unix_nanos: self.birth.0,
            ..VolumeReport::blank(id(), holder)
        }
    }
}

/// Each returns `None` where an agent refuses.
impl Node {
    pub fn holding(&self, holder: &Location) -> Holding {
        // The pool where the volume was made goes by its note alone.
        let followed = self.standby.as_ref().and_then(Copy::as_standby).filter(|_| *holder != location(0));
        let gone = self.gone.iter().chain(followed.map(|standby| &standby.owner)).max_by_key(|owner| owner.generation);
        let gone = gone.cloned().map_or(Holding::Nothing, Holding::Gone);
        self.copy.as_ref().map_or(gone, |copy| Holding::Copy(copy.report(holder).into()))
    }

    /// Without what a controller cannot see, so that rounds which saw the same are one state.
    pub fn outside(&self) -> Self {
        let [copy, standby] =
            [&self.copy, &self.standby].map(|it| it.clone().map(|it| Copy { data: Version(0), ..it }));
        Self { gone: self.gone.clone().filter(|_| copy.is_none()), copy, standby, ..Self::default() }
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

    /// Its order may come at any time, and whether or not a move follows. `follow` is the other node's part.
    pub fn offer_last_round(&mut self) -> Option<()> {
        self.release(self.status()?.generation()).map(drop)
    }

    pub fn adopt(&mut self, here: &Location, released: &Copy) -> Option<()> {
        let status = released.status.arriving(released.data, Bytes(1));
        let arriving = Copy { status, has_point: released.asks_for_standby, ..released.clone() };
        let is_new = self.take_in(here, Some(released.data), arriving)?;
        // A standby gets the data as its last round, and arrives whole.
        let last_round =
            |standby: &mut Copy| standby.as_standby().is_some_and(|it| it.obeys(released.status.generation()));
        let has_base = is_new && (self.standby.take_if(last_round).is_some() || self.take_base(released));
        if has_base { self.finish_copy() } else { Some(()) }
    }

    /// A round overwrites it, so it leaves the trash for good.
    fn take_base(&mut self, volume: &Copy) -> bool {
        let is_base = |old: &Copy| old.status.was_moved_away() && old.birth == volume.birth;
        let Some(place) = self.trash.iter().rposition(is_base).filter(|_| self.standby.is_none()) else { return false };
        let base = self.trash.remove(place);
        self.base_was_ahead = Some(base.birth != volume.birth || base.is_ahead_of(volume));
        true
    }

    /// A round from a node that takes its copy for the volume, rightly or not.
    pub fn follow(&mut self, from: Location, volume: &Copy, is_drained: bool) -> Option<()> {
        let generation = volume.status.generation();
        let obeys = self.standby.as_ref().and_then(Copy::as_standby).is_none_or(|it| it.obeys(generation));
        let status = volume.status.of_standby(standby_of(Owner { node: from, generation }, volume.birth));
        let is_wanted = volume.asks_for_standby || is_drained;
        (obeys && self.copy.is_none() && is_wanted && volume.status.allows_release(generation)).then(|| {
            self.take_base(volume);
            self.standby = Some(Copy { status, has_point: true, ..volume.clone() });
        })
    }

    /// It is dropped, or a round writes to it in place, so that it has no point until that ends.
    pub fn lose_standby(&mut self) -> Option<()> {
        self.standby.take().map(drop)
    }

    pub fn promote(&mut self, here: &Location, generation: Generation) -> Option<()> {
        if let Some(copy) = &mut self.copy {
            if copy.has_point && matches!(copy.status.state(), State::Arrived(_)) {
                (copy.status, copy.birth) = (copy.status.promoted(generation).ok()?, generation);
                return Some(());
            }
            copy.status.allows_replacement(generation).then_some(())?;
        }
        let standby =
            self.standby.clone().filter(|it| it.as_standby().is_some_and(|it| it.allows_promotion(generation)))?;
        let promoted = Copy { status: standby.status.replacing(generation), birth: generation, ..standby };
        self.take_in(here, None, promoted)?.then(|| self.standby = None);
        Some(())
    }

    pub fn finish_copy(&mut self) -> Option<()> {
        self.change(|status| status.state().progress().map(|_| status.copied()))
    }

    pub fn replace(&mut self, here: &Location, empty: Copy) -> Option<()> {
        let is_allowed = self.status().is_none_or(|status| status.allows_replacement(empty.birth));
        is_allowed.then(|| self.take_in(here, None, empty))?.map(drop)
    }

    /// False if that very copy is here already.
    fn take_in(&mut self, here: &Location, version: Option<Version>, new: Copy) -> Option<bool> {
        let generation = new.status.generation();
        if let Some(status) = self.status() {
            let Some(disposal) = status.make_way(generation, version).ok()? else { return Some(false) };
            self.dispose(disposal, Owner { node: here.clone(), generation })?;
        }
        self.copy = Some(new);
        Some(true)
    }

    pub fn seal(&mut self, version: Version, to: &Owner) -> Option<()> {
        self.change(|status| status.sealed(version, to.clone()).ok())?;
        self.copy.as_mut().map(|copy| copy.has_point = copy.asks_for_standby)
    }

    pub fn confirm(&mut self, generation: Generation) -> Option<()> {
        self.change(|status| status.confirmed(generation).ok())?;
        self.gone = None;
        self.copy.as_mut().map(|copy| copy.has_point = false)
    }

    pub fn retire(&mut self, owner: &Owner) -> Option<()> {
        let copy = self.copy.clone()?;
        let disposal = copy.status.retirement(owner.generation, false).ok()?;
        if !copy.has_point || self.standby.is_some() || copy.status.version_for_standby(owner).is_none() {
            return self.dispose(disposal, owner.clone());
        }
        let status = copy.status.of_standby(standby_of(owner.clone(), copy.birth));
        (self.copy, self.standby, self.gone) = (None, Some(Copy { status, ..copy }), Some(owner.clone()));
        Some(())
    }

    fn dispose(&mut self, disposal: Disposal, owner: Owner) -> Option<()> {
        let is_trashed = disposal == Disposal::Trash || self.copy.as_ref().is_some_and(Copy::is_promoted);
        if is_trashed {
            self.change(|status| Some(status.superseded(owner.clone())))?;
            self.gone = Some(owner);
        }
        (!self.is_staged).then(|| self.trash.extend(self.copy.take().filter(|old| is_trashed && old.is_kept)))
    }
}
