//! The transitions to and from a standby.

use super::{Misfit, State, Status, Version};
use crate::volume::{Content, Generation, Owner, Standby};

impl Status {
    /// That of a standby of this volume. Under another id it would be an old copy, which is never staged.
    pub fn of_standby(&self, standby: Standby) -> Self {
        let old_copy = State::Sealed { to: standby.owner.clone(), version: None };
        self.to_generation(standby.owner.generation, old_copy).standing_by(standby)
    }

    /// It counts as `standby` under a standby's id, and as before under any other.
    pub fn standing_by(&self, standby: Standby) -> Self {
        self.to(State::Standby(standby.into(), self.out_of_standby().state.into()))
    }

    pub fn out_of_standby(&self) -> Self {
        if let State::Standby(_, other) = &self.state { self.to(State::clone(other)) } else { self.clone() }
    }

    pub fn holding(&self, content: Content) -> Self {
        self.state.standby().map_or_else(|| self.clone(), |it| self.of_standby(Standby { content, ..it.clone() }))
    }

    /// The version of a copy that may stay as the standby of `owner`. Only a move leaves one: a lost node's is kept whole.
    pub fn version_for_standby(&self, owner: &Owner) -> Option<Version> {
        match &self.state {
            State::Sealed { to, version } if to == owner => *version,
            State::Arrived(version) => *version,
            _ => None,
        }
    }

    /// Whether a move has left this copy behind, so that all it holds went on to the next owner.
    pub fn was_moved_away(&self) -> bool {
        matches!(self.out_of_trash().state, State::Sealed { version: Some(_), .. })
    }

    /// That of a whole copy that has arrived, once it takes the place of a lost volume.
    pub fn promoted(&self, generation: Generation) -> Result<Self, Misfit> {
        let fits = match self.state {
            State::Arrived(None) => self.generation() <= generation,
            // No controller can still give it the volume under its own generation.
            State::Arrived(Some(_)) => self.generation().next().next() <= generation,
            _ => false,
        };
        if fits { Ok(self.replacing(generation)) } else { Err(Misfit::Generation) }
    }
}
