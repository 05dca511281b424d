//! Counters with one label.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

pub type Label = [(&'static str, &'static str); 1];
pub type Counters = Family<Label, Counter>;

/// With each value there from the start, so that its first rise shows.
pub fn counters(
    registry: &mut Registry,
    name: &str,
    help: &str,
    key: &'static str,
    values: &[&'static str],
) -> Counters {
    let family = Counters::default();
    values.iter().for_each(|value| drop(family.get_or_create(&[(key, value)])));
    registry.register(name, help, family.clone());
    family
}
