//! The next step of an unpinned volume's ownership, as a pure function. docs/failover.md has the steps of a move.
//!
//! Controllers share nothing but the PersistentVolume, so each step that decides is a swap on that.

mod failover;

use super::{
    OwnershipError,
    observed::{Contact, Observed, Question},
};
use crate::{
    cluster::{Conflict, CopyState, Holding, RouteError, VolumeReport},
    volume::{Location, Owner, Version},
};

/// Every goal first finishes or undoes whatever a crash has left half done.
#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Settle,
    RetireOldCopies,
    /// Ends a move whose copy is whole, though nobody asks for it any more.
    ConcludeMove,
    BringTo(Location),
    /// Accepts the loss of what a lost owner's standby lacks.
    Promote,
}

pub enum Step {
    /// These two add to what has been observed.
    AskNode(Location),
    AskApi(Question),
    /// Orders that bring the volume to rest. They are carried out until one fails, and then a new round begins.
    Repair(Vec<Order>),
    /// The same, towards the goal.
    Advance(Vec<Order>),
    /// The owner has the volume at rest, or cannot be asked for this reason.
    Done(Owner, Result<(), RouteError>),
    /// Done, once the PersistentVolume is written, so that any failover which has read it fails to swap.
    Mark(Owner),
    Fail(OwnershipError),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Order {
    /// Swaps the annotations, unless the PersistentVolume has changed since it was read.
    Record(Owner),
    /// The owner offers its data, and the other node starts or resumes its copy.
    Copy {
        from: Owner,
        to: Location,
    },
    Seal {
        node: Location,
        version: Version,
        to: Owner,
    },
    /// Its failure stops nothing: what is out of reach or in use is left for later.
    Retire {
        node: Location,
        owner: Owner,
    },
    Announce {
        owner: Owner,
        arrival: Arrival,
    },
    Confirm(Owner),
    /// Makes a new, empty volume.
    Replace(Owner),
    /// The same, with the data of the node's standby.
    Promote(Owner),
    /// Fails, since the node is being drained.
    Refuse(Location),
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Arrival {
    Moved,
    /// With the time of its data.
    Promoted(u64),
    Replaced,
}

/// `Err` is a step that must come first.
type Flow<T> = Result<T, Step>;

impl<E: Into<OwnershipError>> From<E> for Step {
    fn from(error: E) -> Self {
        Self::Fail(error.into())
    }
}

pub fn next_step(goal: &Goal, seen: &Observed) -> Step {
    let (Ok(step) | Err(step)) = seen.pursue(goal);
    step
}

/// The nodes whose copies `owner` has outdated.
pub fn old_copies(copies: &[VolumeReport], owner: &Owner, is_deleted: bool) -> impl Iterator<Item = Location> {
    let is_old = move |copy: &&VolumeReport| {
        copy.generation < owner.generation
            || (copy.is_incoming() && (is_deleted || copy.generation == owner.generation))
    };
    copies.iter().filter(is_old).map(|copy| copy.holder.clone()).filter(|node| *node != owner.node)
}

fn record(owner: Owner) -> Step {
    Step::Repair(vec![Order::Record(owner)])
}

impl Observed {
    fn ask(&self, question: Question) -> Flow<bool> {
        let answer = self.answers.iter().find(|(asked, _)| *asked == question);
        Ok(answer.ok_or(Step::AskApi(question))?.1.clone()?)
    }

    /// The inner error is why there is no link to the node.
    fn holding(&self, node: &Location) -> Flow<Result<&Holding, RouteError>> {
        match self.contact(node).ok_or_else(|| Step::AskNode(node.clone()))? {
            Contact::Holds(holding) => Ok(Ok(holding)),
            Contact::NoLink(why) => Ok(Err(why.clone())),
            Contact::Failed(error) => Err(error.clone().into()),
        }
    }

    fn retirements(&self, owner: &Owner) -> impl Iterator<Item = Order> {
        old_copies(&self.reports.copies, owner, false).map(|node| Order::Retire { node, owner: owner.clone() })
    }

    fn pursue(&self, goal: &Goal) -> Flow<Step> {
        if self.pv.is_deleted {
            return Err(OwnershipError::Deleted.into());
        }
        let owner =
            self.reports.likely_owner(&self.pv).ok_or_else(|| RouteError::Unheard("the volume's node".into()))?;
        if self.pv.owner.as_ref() != Some(&owner) {
            return Err(record(owner));
        }
        let copy = match self.holding(&owner.node)? {
            Ok(holding) => Ok(self.at_rest(&owner, holding)?),
            Err(why) => self.successor(&owner)?.map_or(Ok(Err(why)), |next| Err(record(next)))?,
        };
        let orders = match (goal, copy) {
            (Goal::BringTo(node), Err(why)) => self.fail_over(&owner, why, node)?,
            (Goal::Promote, Err(_)) if self.ask(Question::IsLost(owner.node.clone()))? => {
                self.promote(&owner, |_| true)?.ok_or(OwnershipError::NoStandby)?
            }
            (Goal::Promote, _) => return Err(OwnershipError::NotLost(owner.node).into()),
            // An old copy stays as it is until the newer one has been seen.
            (_, Err(why)) => return Ok(Step::Done(owner, Err(why))),
            (Goal::BringTo(node), Ok(copy)) if *node != owner.node => self.advance_move(copy, node)?,
            // The node may be just back from being lost, while another controller still replaces its volume.
            (Goal::BringTo(_), Ok(_)) => return Ok(Step::Mark(owner)),
            (Goal::ConcludeMove, Ok(copy)) => self.conclude_any_move(copy)?,
            (Goal::RetireOldCopies, Ok(_)) => self.retirements(&owner).collect(),
            (Goal::Settle, Ok(_)) => Vec::new(),
        };
        Ok(if orders.is_empty() { Step::Done(owner, Ok(())) } else { Step::Advance(orders) })
    }

    /// The owner's copy, once it is ready and of the generation that the PersistentVolume names.
    fn at_rest<'a>(&self, owner: &Owner, holding: &'a Holding) -> Flow<&'a VolumeReport> {
        let is_its = |it: &&VolumeReport| it.is_whole() && (!it.is_incoming() || it.generation == owner.generation);
        let Some(copy) = holding.copy().filter(is_its) else { return Err(self.follow(owner, holding)?) };
        let confirm = Order::Confirm(owner.clone());
        Err(match &copy.state {
            _ if copy.is_pinned() => OwnershipError::Pinned.into(),
            _ if copy.generation > owner.generation => record(copy.as_owner()),
            CopyState::Arrived => {
                let instead = copy.point_unix_nanos.map_or(Arrival::Replaced, Arrival::Promoted);
                let announce =
                    Order::Announce { owner: owner.clone(), arrival: copy.version.map_or(instead, |_| Arrival::Moved) };
                // The old copy goes first, so that it cannot be taken for the volume once the new one is in use.
                Step::Repair(self.retirements(owner).chain([announce, confirm]).collect())
            }
            CopyState::Sealed(to) if to.generation >= owner.generation => match self.has_taken_over(to)? {
                true => record(to.clone()),
                false => record(Owner { node: owner.node.clone(), generation: to.generation.next() }),
            },
            _ if copy.generation < owner.generation => Step::Repair(vec![confirm]),
            _ => return self.expect_no_forgotten_failover(copy).map(|()| copy),
        })
    }

    /// Looks for a volume that its owner lacks.
    fn follow(&self, owner: &Owner, holding: &Holding) -> Flow<Step> {
        let onward = holding.gone_to().filter(|to| to.generation > owner.generation).cloned();
        Ok(match onward.or_else(|| self.reports.holder_of_moved_disk(owner)) {
            Some(next) => record(next),
            // It may have moved while this was looked up.
            None if self.ask(Question::HasChanged)? => Step::Repair(Vec::new()),
            None if let Some(conflict) = &self.reports.conflict => RouteError::Conflict(conflict.clone()).into(),
            None if self.reports.has_heard_all => OwnershipError::Missing(owner.node.clone()).into(),
            None => RouteError::Unheard("every node, and the volume's owner lacks it".into()).into(),
        })
    }

    /// Who has all the data of an owner that is out of reach.
    fn successor(&self, owner: &Owner) -> Flow<Option<Owner>> {
        let last_report = self.reports.copies.iter().find(|copy| copy.holder == owner.node);
        // Only a higher generation on the PersistentVolume can have undone a seal.
        let Some(to) = last_report.and_then(VolumeReport::sealed_for).filter(|to| to.generation > owner.generation)
        else {
            return Ok(self.reports.holder_of_moved_disk(owner).filter(|_| self.reports.owner_looks_gone));
        };
        match self.has_taken_over(to) {
            Err(Step::Fail(_)) => Ok(None),
            other => Ok(other?.then(|| to.clone())),
        }
    }

    /// Whether the node that a copy was sealed for has all of it, or has had.
    fn has_taken_over(&self, to: &Owner) -> Flow<bool> {
        Ok(match self.holding(&to.node)? {
            Err(_) if self.ask(Question::IsLost(to.node.clone()))? => false,
            Err(why) => return Err(why.into()),
            Ok(Holding::Copy(copy)) if copy.is_incoming() => copy.is_whole() && copy.generation == to.generation,
            Ok(Holding::Copy(copy)) => copy.is_whole() && copy.generation >= to.generation,
            Ok(Holding::Gone(onward)) => onward.generation > to.generation,
            Ok(Holding::Nothing) => false,
        })
    }

    /// A younger volume under the same id may be a failover that etcd has forgotten.
    fn expect_no_forgotten_failover(&self, owned: &VolumeReport) -> Flow<()> {
        let replacements = self.reports.copies.iter().filter(|copy| {
            copy.is_claimed()
                && copy.generation > owned.generation
                && copy.created_unix_nanos != owned.created_unix_nanos
        });
        let nodes: Vec<_> =
            [&owned.recorded_node].into_iter().chain(replacements.map(|it| &it.holder)).cloned().collect();
        if nodes.len() > 1 {
            return Err(RouteError::Conflict(Conflict { id: owned.id, nodes, owner: None }).into());
        }
        Ok(())
    }

    fn advance_move(&self, copy: &VolumeReport, target: &Location) -> Flow<Vec<Order>> {
        match self.holding(target)??.copy().filter(|there| is_ahead(there, copy)) {
            Some(arrived) => self.conclude_move(copy, arrived),
            None => Ok(vec![Order::Copy { from: copy.as_owner(), to: target.clone() }]),
        }
    }

    fn conclude_any_move(&self, copy: &VolumeReport) -> Flow<Vec<Order>> {
        for reported in self.reports.copies.iter().filter(|there| is_ahead(there, copy)) {
            let there = self.holding(&reported.holder)?.ok().and_then(Holding::copy);
            if let Some(arrived) = there.filter(|there| is_ahead(there, copy)) {
                return self.conclude_move(copy, arrived);
            }
        }
        Ok(Vec::new())
    }

    /// Gives the volume to the node with a whole copy, or outnumbers that copy if it is out of date.
    fn conclude_move(&self, copy: &VolumeReport, arrived: &VolumeReport) -> Flow<Vec<Order>> {
        let is_current = arrived.version == copy.version && arrived.generation == copy.generation.next();
        let can_keep = self.ask(Question::CanKeep { node: arrived.holder.clone(), guard: is_current })?;
        if let Some(version) = arrived.version.filter(|_| is_current && can_keep) {
            // The next round finds the seal, and swaps the owner.
            return Ok(vec![Order::Seal { node: copy.holder.clone(), version, to: arrived.as_owner() }]);
        }
        let kept = Owner { node: copy.holder.clone(), generation: arrived.generation.next() };
        let refusal = (!can_keep).then(|| Order::Refuse(arrived.holder.clone()));
        Ok([Order::Record(kept.clone())].into_iter().chain(self.retirements(&kept)).chain(refusal).collect())
    }
}

/// Whether `there` is whole, and waits to take the place of the owner's copy.
fn is_ahead(there: &VolumeReport, owned: &VolumeReport) -> bool {
    there.has_arrived() && there.generation > owned.generation
}
