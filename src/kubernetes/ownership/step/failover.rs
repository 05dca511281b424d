//! The steps for a volume whose owner is lost.

use super::{Flow, Observed, Order, OwnershipError, Question, Step, record};
use crate::{
    cluster::{Holding, RouteError, VolumeReport},
    volume::{Failover, Location, Map, Owner, standby_every},
};

fn may_fail_over(parameters: &Map) -> bool {
    parameters.get("failover").is_some_and(|mode| mode == Failover::Availability.name())
}

impl Observed {
    /// After a restore of etcd, a node that has not been heard may be the real owner. It may also have the standby.
    fn expect_all_heard(&self) -> Flow<()> {
        let unheard = |node| RouteError::Unheard(format!("the node {node}, which may have a newer copy")).into();
        self.unheard.as_ref().map_or(Ok(()), |node| Err(unheard(node)))
    }

    /// Gives the volume of a lost owner to the newest copy that `counts`. `None` if there is none, or only on lost nodes.
    pub(super) fn promote(&self, owner: &Owner, counts: impl Fn(&VolumeReport) -> bool) -> Flow<Option<Vec<Order>>> {
        self.expect_all_heard()?;
        for node in self.reports.substitutes(owner).into_iter().filter(|it| counts(it)).map(|it| it.holder.clone()) {
            match self.holding(&node)? {
                Err(_) if self.ask(Question::IsLost(node.clone()))? => {}
                Err(why) => return Err(OwnershipError::StandbyAway { node, why }.into()),
                // The owner was lost before that had been made its standby.
                Ok(Holding::Copy(copy)) if copy.sealed_for() == Some(owner) => {
                    return Err(Step::Repair(vec![Order::Retire { node, owner: owner.clone() }]));
                }
                Ok(holding) => {
                    outnumber_move(owner, holding)?;
                    let next = successor_on(owner, &node);
                    return Ok(Some(vec![Order::Promote(next.clone()), Order::Record(next)]));
                }
            }
        }
        self.expect_no_hidden_standby(owner).map(|()| None)
    }

    /// Reports lack what lies on a node that has not been heard, on a disk that is away, or under a damaged record.
    fn expect_no_hidden_standby(&self, owner: &Owner) -> Flow<()> {
        let Some(node) = self.pv.standby_on.clone().filter(|node| *node != owner.node) else { return Ok(()) };
        let is_reported = self.reports.standbys.iter().any(|it| it.holder == node && it.name.is_some());
        let why = match self.holding(&node)? {
            Err(_) if self.ask(Question::IsLost(node.clone()))? => return Ok(()),
            Err(why) => why,
            Ok(_) if is_reported || !self.ask(Question::HasStandby(node.clone()))? => return Ok(()),
            Ok(_) => RouteError::Unheard("that standby, whose record may be damaged".into()),
        };
        Err(OwnershipError::StandbyAway { node, why }.into())
    }

    /// Puts the standby in the place of a volume whose node is lost, or else an empty one on `target`, if the volume allows that.
    pub(super) fn fail_over(&self, owner: &Owner, why: RouteError, target: &Location) -> Flow<Vec<Order>> {
        let node = owner.node.clone();
        if !self.ask(Question::IsLost(node.clone()))? {
            return Err(OwnershipError::OwnerAway { node, why }.into());
        } else if !may_fail_over(self.context()) {
            return Err(
                OwnershipError::OwnerLost { node, has_standby: !self.reports.substitutes(owner).is_empty() }.into()
            );
        } else if self.pv.is_released {
            return Err(OwnershipError::Unreplaceable("its claim has been deleted").into());
        }
        // Nobody has chosen old data over none for a copy that only served a move.
        let is_asked_for = |copy: &VolumeReport| {
            [Some(copy), self.last_report()].into_iter().flatten().all(|it| standby_every(&it.parameters).is_some())
        };
        if let Some(orders) = self.promote(owner, is_asked_for)? {
            return Ok(orders);
        }
        let arrived = outnumber_move(owner, self.holding(target)??)?;
        let retirement = arrived.then(|| Order::Retire { node: target.clone(), owner: owner.clone() });
        let next = successor_on(owner, target);
        Ok(retirement.into_iter().chain([Order::Replace(next.clone()), Order::Record(next)]).collect())
    }
}

/// Returns whether the node has the whole copy of a move, once no controller can give the volume to that.
fn outnumber_move(lost: &Owner, holding: &Holding) -> Flow<bool> {
    match holding.copy().filter(|it| it.has_arrived() && it.version.is_some()) {
        // The lost node may have sealed its copy for this one, and a controller that has heard so could still swap to it.
        Some(arrived) if arrived.generation > lost.generation => {
            Err(record(Owner { node: lost.node.clone(), generation: arrived.generation.next() }))
        }
        arrived => Ok(arrived.is_some()),
    }
}

/// Above the generation of any move that the lost node had begun.
fn successor_on(lost: &Owner, node: &Location) -> Owner {
    Owner { node: node.clone(), generation: lost.generation.next().next() }
}
