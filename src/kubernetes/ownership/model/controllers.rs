//! The controllers of the model. They observe one thing at a time, and the real `next_step` says what follows.

use super::{
    Shared,
    nodes::{Copy, Node, id},
};
use crate::{
    cluster::{Conflict, RouteError},
    kubernetes::{
        caches::Pv,
        ownership::{
            observed::{Contact, Observed, Question, Reports},
            step::{Goal, Order, Step, next_step},
        },
    },
    volume::{Failover, Location, Map, Owner},
};

pub fn location(node: usize) -> Location {
    Location::of(["a", "b", "c"][node])
}

pub fn index(node: &Location) -> usize {
    usize::from(node.as_str().as_bytes()[0] - b'a')
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Task {
    Idle,
    Observing(Round),
    /// With the owner as it was read, until the PersistentVolume is written, and that node if it was found lost
    /// and its last writes may be given up.
    Ordering {
        read: Option<Owner>,
        orders: Vec<Order>,
        released: Option<Copy>,
        lost: Option<usize>,
    },
    Marking(Owner),
    /// On its way to the node.
    Consent(Owner),
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Round {
    /// `None` while only the reports are there, which can so be older than it by any number of steps.
    pub owner: Option<Owner>,
    pub reports: Option<View>,
    /// `None` is a node with no link.
    pub holdings: Vec<(usize, Option<Shared<Node>>)>,
    pub answers: Vec<(Question, bool)>,
    /// The nodes that were lost during this round. If one asked for consent, it no longer waits for the answer.
    pub cut_off: [bool; 3],
    /// The PersistentVolume has been marked since it was read.
    pub is_outdated: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct View {
    pub copies: Vec<Option<Copy>>,
    pub standbys: Vec<Option<Copy>>,
    /// As after a restart of the controller.
    pub unheard: Option<usize>,
}

#[derive(Clone, PartialEq)]
pub enum Next {
    AskNode(usize),
    AskApi(Question),
    Become(Shared<Task>),
}

pub fn lost_node(answer: &(Question, bool)) -> Option<usize> {
    if let (Question::IsLost(node), true) = answer { Some(index(node)) } else { None }
}

impl Round {
    fn observed(&self, failover: Failover) -> Option<Observed> {
        let (owner, View { copies, standbys, unheard }) = (self.owner.clone()?, self.reports.as_ref()?);
        let [copies, standbys] = [copies, standbys].map(|all| {
            let reports =
                all.iter().enumerate().filter_map(|(node, copy)| Some(copy.as_ref()?.report(&location(node))));
            reports.collect::<Vec<_>>()
        });
        let in_reach: Vec<_> = copies.iter().map(|it| it.holder.clone()).collect();
        let claims = copies.iter().filter(|copy| copy.is_claimed());
        let nodes: Vec<_> = claims.map(|copy| copy.holder.clone()).collect();
        let reports = Reports {
            conflict: (nodes.len() > 1).then_some(Conflict { id: id(), nodes, owner: None }),
            copies,
            standbys,
            in_reach,
            has_heard_all: unheard.is_none(),
            has_heard_owner: *unheard != Some(index(&owner.node)),
            // This and `unheard` can only hold a controller back, so the model lets it go ahead.
            owner_looks_gone: true,
            recorded: None,
        };
        let contact = |(node, state): &(usize, Option<Shared<Node>>)| {
            let no_link = Contact::NoLink(RouteError::Unheard(String::new()));
            (location(*node), state.as_ref().map_or(no_link, |it| Contact::Holds(it.holding(&location(*node)))))
        };
        let context = Map::from([("failover".into(), failover.name().into())]);
        Some(Observed {
            pv: Pv { owner: Some(owner), context, ..Pv::default() },
            reports,
            unheard: None,
            holdings: self.holdings.iter().map(contact).collect(),
            answers: self.answers.iter().map(|(question, yes)| (question.clone(), Ok(*yes))).collect(),
        })
    }

    /// What follows for any of the goals. A round that fails is like one that is cut off, so it adds nothing.
    pub fn options(&self, failover: Failover, nodes: usize) -> Vec<Next> {
        let Some((seen, owner)) = self.observed(failover).zip(self.owner.clone()) else { return Vec::new() };
        let goals =
            (0..nodes).map(|node| Goal::BringTo(location(node))).chain([Goal::RetireOldCopies, Goal::ConcludeMove]);
        let mut options = Vec::new();
        for goal in goals.chain((!seen.reports.substitutes(&owner).is_empty()).then_some(Goal::Promote)) {
            let next = match next_step(&goal, &seen) {
                Step::AskNode(node) => Next::AskNode(index(&node)),
                Step::AskApi(question) => Next::AskApi(question),
                Step::Repair(mut orders) | Step::Advance(mut orders) => {
                    orders.retain(|order| !matches!(order, Order::Announce { .. } | Order::Refuse(_)));
                    let swaps = !self.is_outdated && orders.iter().any(|it| matches!(it, Order::Record(_)));
                    let accepts_loss = failover == Failover::Availability || goal == Goal::Promote;
                    let lost = self.answers.iter().filter_map(lost_node).find(|node| *node == index(&owner.node));
                    let (read, lost) = (swaps.then(|| owner.clone()), lost.filter(|_| swaps && accepts_loss));
                    Next::Become(Task::Ordering { read, orders, released: None, lost }.into())
                }
                Step::Mark(owner) if self.is_outdated || self.cut_off[index(&owner.node)] => continue,
                Step::Mark(owner) => Next::Become(Task::Marking(owner).into()),
                Step::Done(owner, Ok(())) if goal == Goal::BringTo(owner.node.clone()) => {
                    if self.cut_off[index(&owner.node)] {
                        continue;
                    }
                    Next::Become(Task::Consent(owner).into())
                }
                Step::Done(..) | Step::Fail(_) => continue,
            };
            if !options.contains(&next) {
                options.push(next);
            }
        }
        options
    }
}
