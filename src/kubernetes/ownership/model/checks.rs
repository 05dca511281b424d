//! The runs of the check, each with its bounds.

use parking_lot::Mutex;
use stateright::{Checker, Expectation, HasDiscoveries, Model};

use super::{Bounds, Handover, controllers::Task};
use crate::volume::Failover;

/// `deeper` is for `make soak`.
fn check(usual: Bounds, deeper: Bounds) {
    let bounds = if std::env::var_os("BERTH_SOAK").is_some() { deeper } else { usual };
    let model = Handover { bounds, idle: Task::Idle.into(), options: Mutex::default(), outcomes: Mutex::default() };
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    println!("{bounds:?}: {} states", checker.unique_state_count());
    for property in checker.model().properties().iter().filter(|it| it.expectation == Expectation::Always) {
        if let Some(path) = checker.discovery(property.name) {
            path.into_states().iter().for_each(|state| println!("{state:?}"));
            panic!("after the states above, it is not true that {}", property.name);
        }
    }
    checker.assert_properties();
}

const MOVE: Bounds = Bounds {
    failover: Failover::Durability,
    nodes: 2,
    controllers: 2,
    generations: 2,
    writes: 1,
    reports_lag: true,
    has_standby: false,
    is_drained: false,
    keeps_old_copies: false,
};
const FAILOVER: Bounds =
    Bounds { failover: Failover::Availability, generations: 3, writes: 0, reports_lag: false, ..MOVE };

#[test]
fn two_controllers_race_over_a_move() {
    check(MOVE, Bounds { generations: 3, ..MOVE });
}

#[test]
fn two_controllers_race_over_a_move_and_a_failover() {
    check(FAILOVER, Bounds { writes: 1, ..FAILOVER });
}

#[test]
fn a_volume_goes_back_and_forth() {
    let bounds = Bounds { controllers: 1, generations: 5, writes: 2, reports_lag: true, ..FAILOVER };
    check(bounds, Bounds { generations: 7, ..bounds });
}

#[test]
fn a_third_node_competes() {
    let bounds = Bounds { nodes: 3, controllers: 1, ..FAILOVER };
    check(bounds, Bounds { writes: 1, ..bounds });
}

#[test]
fn two_controllers_race_over_a_promotion() {
    let bounds = Bounds { failover: Failover::Durability, has_standby: true, ..FAILOVER };
    check(bounds, Bounds { writes: 1, ..bounds });
}

#[test]
fn a_volume_and_its_standby_change_places() {
    let bounds = Bounds { controllers: 1, generations: 4, writes: 2, reports_lag: true, has_standby: true, ..FAILOVER };
    check(bounds, Bounds { generations: 6, ..bounds });
}

#[test]
fn drains_begin_copies_and_give_them_up() {
    for has_standby in [false, true] {
        let bounds = Bounds { controllers: 1, generations: 4, writes: 2, reports_lag: true, ..FAILOVER };
        let bounds = Bounds { has_standby, is_drained: true, ..bounds };
        check(bounds, Bounds { generations: 6, ..bounds });
    }
}

#[test]
fn a_volume_returns_to_its_old_copies() {
    let bounds = Bounds { controllers: 1, generations: 6, writes: 1, ..FAILOVER };
    let bounds = Bounds { is_drained: true, keeps_old_copies: true, ..bounds };
    check(bounds, Bounds { writes: 2, ..bounds });
}
