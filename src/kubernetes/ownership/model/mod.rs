//! Checks ownership over every interleaving of a few controllers and nodes, with stateright.
//!
//! A controller may stall for ever between two observations or orders, lose its place, or send an order twice.
//! Any node may be out of reach for any call, and any may be found lost. It is off at that moment, and may be back
//! at the next.

mod checks;
mod controllers;
mod nodes;
mod shared;

use std::{collections::HashMap, sync::Arc};

use controllers::{Next, Round, Task, View, index, location, lost_node};
use nodes::{Copy, Node};
use parking_lot::Mutex;
use shared::Shared;
use stateright::{Model, Property};

use super::step::Order;
use crate::volume::{Failover, Generation, Owner, State, Status, Version};

#[derive(Clone, Debug, PartialEq, Hash)]
struct World {
    nodes: Vec<Shared<Node>>,
    /// The PersistentVolume's annotations.
    owner: Owner,
    /// What a pod must find: the last write, or what a failover that was allowed has put in its place.
    newest: Version,
    has_served_old_data: bool,
    writes: u64,
    /// These two hold for one step, in which they take effect on the tasks.
    lost: Option<usize>,
    is_marked: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Everything {
    world: Shared<World>,
    /// Sorted, since controllers are all alike.
    tasks: Vec<Shared<Task>>,
}

#[derive(Clone, Copy, Debug)]
struct Bounds {
    failover: Failover,
    nodes: usize,
    controllers: usize,
    generations: u64,
    /// Later stages only read.
    writes: u64,
    /// Whether reports may lack a node, or be older or newer than the read of the PersistentVolume.
    reports_lag: bool,
    has_standby: bool,
    /// Whether a drain may begin rounds for any volume, and any copy that rounds have made may be given up.
    is_drained: bool,
    /// Whether old copies stay in the trash, where rounds and moves find their bases.
    keeps_old_copies: bool,
}

impl Bounds {
    fn first_copy(&self) -> Copy {
        let (status, birth) = (Status::new(self.failover, location(0)), Generation::FIRST);
        let (asks_for_standby, is_kept) = (self.has_standby, self.keeps_old_copies);
        Copy { status, data: Version(0), birth, asks_for_standby, has_point: false, is_kept }
    }
}

/// The data of the empty volumes starts here. Below, a later write has a higher number.
const EMPTY: u64 = 100;

/// What one controller's step leads to.
type Outcomes = Vec<(Shared<World>, Shared<Task>)>;

struct Handover {
    bounds: Bounds,
    idle: Shared<Task>,
    /// Both by the hashes of what they depend on.
    options: Mutex<HashMap<u64, Arc<[Next]>>>,
    outcomes: Mutex<HashMap<(u64, u64), Arc<Outcomes>>>,
}

impl World {
    fn on<T>(&mut self, node: usize, step: impl FnOnce(&mut Node) -> Option<T>) -> Option<T> {
        let mut state = Node::clone(self.nodes.get(node)?);
        let outcome = step(&mut state);
        self.nodes[node] = state.into();
        outcome
    }

    fn fenced(&self, node: usize) -> Self {
        let mut world = self.clone();
        world.on(node, |node| Some(std::mem::take(&mut node.is_staged)));
        Self { lost: Some(node), ..world }
    }

    fn owners_copy(&self) -> Option<&Copy> {
        self.nodes[index(&self.owner.node)].copy.as_ref()
    }

    fn is_staged_with(&self, is_wanted: impl Fn(&Copy) -> bool) -> bool {
        self.nodes.iter().any(|node| node.is_staged && node.copy.as_ref().is_some_and(&is_wanted))
    }

    /// `None` if the order fails.
    fn obey(&mut self, order: &Order, read: Option<&Owner>, lost: Option<usize>, bounds: Bounds) -> Option<()> {
        let failover = bounds.failover;
        match order {
            Order::Record(owner) if read == Some(&self.owner) => {
                let may_lose_data = lost == Some(index(&self.owner.node));
                self.owner = owner.clone();
                let is_allowed = |it: &&Copy| {
                    it.is_promoted()
                        || (failover == Failover::Availability && *it.status.state() == State::Arrived(None))
                };
                self.newest =
                    self.owners_copy().filter(|_| may_lose_data).filter(is_allowed).map_or(self.newest, |it| it.data);
                Some(())
            }
            Order::Seal { node, version, to } => self.on(index(node), |node| node.seal(*version, to)),
            Order::Retire { node, owner } => self.on(index(node), |node| node.retire(owner)),
            Order::Confirm(owner) => self.on(index(&owner.node), |node| node.confirm(owner.generation)),
            Order::Replace(Owner { node: here, generation }) => {
                let first = bounds.first_copy();
                let (status, data) = (first.status.replacing(*generation), Version(EMPTY + generation.0));
                self.on(index(here), |node| node.replace(here, Copy { status, data, birth: *generation, ..first }))
            }
            Order::Promote(Owner { node: here, generation }) => {
                self.on(index(here), |node| node.promote(here, *generation))
            }
            Order::Record(_) | Order::Copy { .. } | Order::Announce { .. } | Order::Refuse(_) => None,
        }
    }
}

impl Handover {
    fn options(&self, task: &Shared<Task>, round: &Round) -> Arc<[Next]> {
        let Bounds { failover, nodes, .. } = self.bounds;
        self.options.lock().entry(task.0).or_insert_with(|| round.options(failover, nodes).into()).clone()
    }

    /// Deciding is no step of its own, since nobody else can tell when it happens.
    fn decide(&self, round: Round) -> Vec<Shared<Task>> {
        let task = Shared::from(Task::Observing(round.clone()));
        if round.owner.is_none() || round.reports.is_none() {
            return vec![task];
        }
        let then = |next: &Next| if let Next::Become(decided) = next { decided.clone() } else { task.clone() };
        self.options(&task, &round).iter().map(then).collect()
    }

    fn observe(&self, world: &World, task: &Shared<Task>, round: &Round) -> Vec<Round> {
        let mut rounds = Vec::new();
        let mut add = |note: &dyn Fn(&mut Round)| {
            let mut round = round.clone();
            note(&mut round);
            rounds.push(round);
        };
        if round.owner.is_none() && self.bounds.reports_lag {
            add(&|round| round.owner = Some(world.owner.clone()));
        }
        if round.reports.is_none() {
            let holders = (0..world.nodes.len())
                .filter(|node| world.nodes[*node].copy.is_some() || world.nodes[*node].standby.is_some());
            for unheard in holders.filter(|_| self.bounds.reports_lag).map(Some).chain([None]) {
                let heard = |(node, state): (usize, &Shared<Node>)| {
                    let Node { copy, standby, .. } =
                        if Some(node) == unheard { Node::default() } else { state.outside() };
                    (copy, standby)
                };
                let (copies, standbys): (Vec<_>, Vec<_>) = world.nodes.iter().enumerate().map(heard).unzip();
                add(&|round| {
                    round.reports = Some(View { copies: copies.clone(), standbys: standbys.clone(), unheard });
                    if !self.bounds.reports_lag {
                        round.owner = Some(world.owner.clone());
                    }
                });
            }
        }
        for option in self.options(task, round).iter() {
            match option {
                Next::AskNode(node) => {
                    add(&|round| round.holdings.push((*node, None)));
                    add(&|round| round.holdings.push((*node, Some(world.nodes[*node].outside().into()))));
                }
                Next::AskApi(question) => {
                    add(&|round| round.answers.push((question.clone(), false)));
                    add(&|round| round.answers.push((question.clone(), true)));
                }
                Next::Become(_) => {}
            }
        }
        rounds
    }

    fn outcomes(&self, before: &Shared<World>, task: &Shared<Task>) -> Outcomes {
        let observe = |round: &Round| {
            let mut outcomes = Vec::new();
            for next in self.observe(before, task, round) {
                let lost = next.answers.get(round.answers.len()).and_then(lost_node);
                let world = lost.map_or(before.clone(), |node| before.fenced(node).into());
                outcomes.extend(self.decide(next).into_iter().map(|task| (world.clone(), task)));
            }
            outcomes
        };
        let mut world = World::clone(before);
        let tasks = match &**task {
            Task::Idle => return observe(&Round::default()),
            Task::Observing(round) => return observe(round),
            Task::Marking(owner) => {
                world.is_marked = *owner == world.owner;
                world.is_marked.then(|| Task::Consent(owner.clone()).into()).into_iter().collect()
            }
            Task::Consent(owner) => {
                let write = (world.writes < self.bounds.writes).then_some(Version(world.writes + 1));
                if let Some(found) = world.on(index(&owner.node), |node| node.stage(owner.generation, write)) {
                    world.has_served_old_data |= found != world.newest;
                    (world.newest, world.writes) = write.map_or((world.newest, world.writes), |data| (data, data.0));
                }
                vec![self.idle.clone()]
            }
            Task::Ordering { read, orders, released, lost } => {
                let then = |orders: &[Order], released| match orders {
                    [] => self.idle.clone(),
                    _ => Task::Ordering { read: read.clone(), orders: orders.into(), released, lost: *lost }.into(),
                };
                let next = match (orders.split_first(), released) {
                    (Some((Order::Copy { from, .. }, _)), None) => world
                        .on(index(&from.node), |node| node.release(from.generation))
                        .map(|it| then(orders, Some(it))),
                    (Some((Order::Copy { to, .. }, rest)), Some(released)) => {
                        world.on(index(to), |node| node.adopt(to, released)).map(|()| then(rest, None))
                    }
                    (Some((order, rest)), _) => {
                        let is_done = world.obey(order, read.as_ref(), *lost, self.bounds).is_some();
                        (is_done || matches!(order, Order::Retire { .. })).then(|| then(rest, None))
                    }
                    (None, _) => None,
                };
                // The task itself is for an order that comes again.
                next.into_iter().chain([task.clone()]).collect()
            }
        };
        let world = Shared::from(world);
        let mut outcomes: Outcomes = tasks.into_iter().map(|task| (world.clone(), task)).collect();
        // A node that is out of reach keeps its old copy.
        if let Task::Ordering { read, orders, lost, .. } = &**task
            && let [Order::Retire { .. }, rest @ ..] = &orders[..]
        {
            let (read, orders) = (read.clone(), rest.into());
            outcomes.push((before.clone(), Task::Ordering { read, orders, released: None, lost: *lost }.into()));
        }
        outcomes
    }

    /// What nodes do by themselves, and rounds, which any controller may have ordered at any time.
    fn events(&self, before: &World) -> Outcomes {
        let mut outcomes = Vec::new();
        for node in 0..before.nodes.len() {
            let unstage = |node: &mut Node| std::mem::take(&mut node.is_staged).then_some(());
            let events = [Node::finish_copy, Node::offer_last_round, unstage];
            for event in events.into_iter().chain(self.bounds.is_drained.then_some(Node::lose_standby as _)) {
                let mut world = before.clone();
                outcomes.extend(world.on(node, event).map(|()| (world.into(), self.idle.clone())));
            }
            for (from, volume) in
                before.nodes.iter().enumerate().filter_map(|(from, it)| Some((from, it.copy.as_ref()?)))
            {
                let mut world = before.clone();
                outcomes.extend(
                    world
                        .on(node, |node| node.follow(location(from), volume, self.bounds.is_drained))
                        .map(|()| (world.into(), self.idle.clone())),
                );
            }
        }
        outcomes
    }

    fn remembered(&self, key: (u64, u64), work_out: impl FnOnce() -> Outcomes) -> Arc<Outcomes> {
        let is_in_bounds = |world: &World| {
            let generations = world.nodes.iter().filter_map(|node| node.status()).map(Status::generation);
            generations.chain([world.owner.generation]).all(|it| it.0 <= self.bounds.generations)
        };
        let bounded = || work_out().into_iter().filter(|(world, _)| is_in_bounds(world)).collect::<Vec<_>>().into();
        self.outcomes.lock().entry(key).or_insert_with(bounded).clone()
    }
}

impl Model for Handover {
    type State = Everything;
    /// The state that follows.
    type Action = Everything;

    fn init_states(&self) -> Vec<Everything> {
        let (first, mut nodes) = (self.bounds.first_copy(), vec![Shared::from(Node::default()); self.bounds.nodes]);
        let data = first.data;
        nodes[0] = Node { copy: Some(first), ..Node::default() }.into();
        let owner = Owner { node: location(0), generation: Generation::FIRST };
        let world =
            World { nodes, owner, newest: data, has_served_old_data: false, writes: 0, lost: None, is_marked: false };
        vec![Everything { world: world.into(), tasks: vec![self.idle.clone(); self.bounds.controllers] }]
    }

    fn actions(&self, now: &Everything, next: &mut Vec<Everything>) {
        let Everything { world, tasks } = now;
        for (controller, task) in tasks.iter().enumerate() {
            let crash = (world.clone(), self.idle.clone());
            for (world, task) in
                self.remembered((world.0, task.0), || self.outcomes(world, task)).iter().chain([&crash])
            {
                let mut tasks = tasks.clone();
                tasks[controller] = task.clone();
                next.push(Everything { world: world.clone(), tasks });
            }
        }
        for (world, _) in self.remembered((world.0, 0), || self.events(world)).iter() {
            next.push(Everything { world: world.clone(), tasks: tasks.clone() });
        }
    }

    fn next_state(&self, _: &Everything, mut next: Everything) -> Option<Everything> {
        let World { lost, is_marked, ref owner, .. } = *next.world;
        for task in &mut next.tasks {
            match (&**task, lost) {
                (Task::Observing(round), Some(lost)) if !round.cut_off[lost] => {
                    let mut round = round.clone();
                    round.cut_off[lost] = true;
                    *task = Task::Observing(round).into();
                }
                (Task::Marking(owner) | Task::Consent(owner), Some(lost)) if index(&owner.node) == lost => {
                    *task = self.idle.clone();
                }
                (Task::Observing(round), _) if is_marked && round.owner.is_some() => {
                    *task = Task::Observing(Round { is_outdated: true, ..round.clone() }).into();
                }
                (Task::Marking(read), _) if is_marked || read != owner => *task = self.idle.clone(),
                // Its swap can only fail now.
                (Task::Ordering { read, orders, released, .. }, _) if is_marked || read.as_ref() != Some(owner) => {
                    let orders: Vec<_> =
                        orders.iter().take_while(|it| !matches!(it, Order::Record(_))).cloned().collect();
                    *task = match orders[..] {
                        [] => self.idle.clone(),
                        _ => Task::Ordering { read: None, orders, released: released.clone(), lost: None }.into(),
                    };
                }
                _ => {}
            }
        }
        if lost.is_some() || is_marked {
            next.world = World { lost: None, is_marked: false, ..World::clone(&next.world) }.into();
        }
        next.tasks.sort_by_key(|task| task.0);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::<Self>::always("at most one copy is writable", |_, now| {
                now.world.nodes.iter().filter(|node| node.is_staged).count() <= 1
            }),
            Property::<Self>::always("a pod finds the newest data", |_, now| !now.world.has_served_old_data),
            Property::<Self>::always("the owner has all of the newest data", |_, Everything { world, .. }| {
                world.owners_copy().is_some_and(|it| it.data == world.newest && it.status.state().progress().is_none())
            }),
            Property::<Self>::always(
                "rounds overwrite nothing that the volume lacks",
                |_, Everything { world, .. }| {
                    let is_newer =
                        |it: &Copy| world.owners_copy().is_some_and(|own| own.birth == it.birth && it.is_ahead_of(own));
                    !world.nodes.iter().filter_map(|node| node.standby.as_ref()).any(is_newer)
                },
            ),
            Property::<Self>::always("a base from the trash has nothing that its volume lacks", |_, now| {
                now.world.nodes.iter().all(|node| node.base_was_ahead != Some(true))
            }),
            Property::<Self>::sometimes("a moved volume is used", |_, now| {
                now.world.is_staged_with(|copy| copy.birth == Generation::FIRST) && !now.world.nodes[0].is_staged
            }),
        ];
        if self.bounds.failover == Failover::Availability {
            properties.push(Property::<Self>::sometimes("a replaced volume is used", |_, now| {
                now.world.is_staged_with(|copy| copy.birth > Generation::FIRST)
            }));
        }
        if self.bounds.has_standby {
            properties.push(Property::<Self>::sometimes("a standby is promoted", |_, now| {
                now.world.owners_copy().is_some_and(Copy::is_promoted)
            }));
        }
        if self.bounds.is_drained {
            properties.push(Property::<Self>::sometimes("a volume is copied while it is used", |_, now| {
                now.world.is_staged_with(|_| true) && now.world.nodes.iter().any(|node| node.standby.is_some())
            }));
        }
        if self.bounds.keeps_old_copies {
            properties.push(Property::<Self>::sometimes("an old copy is a base", |_, now| {
                now.world.nodes.iter().any(|node| node.base_was_ahead.is_some())
            }));
        }
        properties
    }
}
