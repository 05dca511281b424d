//! The patch, applied to generated pods and judged by a reading of the scheduler's rules of its own.

use std::collections::BTreeSet;

use proptest::{
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::kubernetes::caches::{Slim, Workload};

const NODES: [&str; 6] = ["n0", "n1", "n2", "n3", "n4", "n5"];

fn labels(node: usize) -> Value {
    let mut labels = json!({TOPOLOGY_KEY: NODES[node], "zone": (node % 3).to_string()});
    if node < 2 {
        labels["disk"] = "1".into();
    }
    labels
}

fn allowed(pod: &Value) -> BTreeSet<&'static str> {
    let holds = |rule: &Value, found: &Value| {
        let (listed, number) =
            (rule["values"].as_array().is_some_and(|values| values.contains(found)), |it: &Value| {
                it.as_str()?.parse::<i64>().ok()
            });
        match rule["operator"].as_str().unwrap() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => !found.is_null(),
            "DoesNotExist" => found.is_null(),
            order => number(found).is_some_and(|it| {
                it.cmp(&number(&rule["values"][0]).unwrap()) as i8 == if order == "Gt" { 1 } else { -1 }
            }),
        }
    };
    let terms =
        pod.pointer(&format!("/{}", TERMS.join("/"))).and_then(Value::as_array).filter(|terms| !terms.is_empty());
    let admits = |term: &Value, node: usize| {
        let rules = |key| term[key].as_array().into_iter().flatten();
        let mut verdicts: Vec<_> =
            rules("matchExpressions").map(|rule| holds(rule, &labels(node)[rule["key"].as_str().unwrap()])).collect();
        verdicts.extend(rules("matchFields").map(|rule| holds(rule, &NODES[node].into())));
        !verdicts.is_empty() && !verdicts.contains(&false)
    };
    (0..NODES.len())
        .filter(|node| terms.is_none_or(|terms| terms.iter().any(|term| admits(term, *node))))
        .map(|node| NODES[node])
        .collect()
}

/// An object in which `key` is absent, null or drawn from `inner`, beside a field from the future.
fn holding(key: &'static str, inner: impl Strategy<Value = Value> + 'static) -> impl Strategy<Value = Value> {
    (option::weighted(0.85, option::weighted(0.9, inner)), any::<bool>()).prop_map(move |(value, is_newer)| {
        let fields = value.map(|value| (key.to_owned(), value.unwrap_or_default())).into_iter();
        Value::Object(fields.chain(is_newer.then(|| ("future/~".to_owned(), json!([1])))).collect())
    })
}

fn pods() -> impl Strategy<Value = Value> {
    let on_nodes = |key: &'static str| {
        (select(vec!["In", "NotIn"]), subsequence(NODES.to_vec(), 1..4))
            .prop_map(move |(operator, values)| json!({"key": key, "operator": operator, "values": values}))
    };
    let on_label =
        (select(vec!["zone", "disk"]), select(vec!["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]), 0..3u8)
            .prop_map(
                |(key, operator, value)| json!({"key": key, "operator": operator, "values": [value.to_string()]}),
            );
    let rules = |rule: BoxedStrategy<Value>| prop::collection::vec(rule, 0..3).prop_map(Value::Array);
    let term = (
        holding("matchExpressions", rules(prop_oneof![on_label, on_nodes(TOPOLOGY_KEY)].boxed())),
        option::of(rules(on_nodes("metadata.name").boxed())),
    );
    let term = term.prop_map(|(mut term, fields)| {
        term.as_object_mut().unwrap().extend(fields.map(|fields| ("matchFields".into(), fields)));
        term
    });
    let spec = holding(TERMS[1], holding(TERMS[2], holding(TERMS[3], holding(TERMS[4], rules(term.boxed())))));
    (holding("annotations", holding("mine", Just("kept".into()))), spec).prop_map(|(mut metadata, spec)| {
        if let Some(all) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
            all.retain(|_, value| value.is_string());
        }
        json!({"metadata": metadata, "spec": spec})
    })
}

/// All of `before` is in `after`, at the same place.
fn survives(before: &Value, after: &Value) -> bool {
    match before {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, value)| survives(value, &after[key])),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| survives(item, &after[index])),
        leaf => leaf == after,
    }
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_patched_pod_may_have_exactly_its_own_nodes_among_ours(pod in pods(), ours in subsequence(NODES.to_vec(), 1..5)) {
        let (nodes, mut patched): (Vec<String>, _) = (ours.iter().map(|node| (*node).into()).collect(), pod.clone());
        json_patch::patch(&mut patched, &confine(&pod, &nodes)).unwrap();
        prop_assert_eq!(allowed(&patched), &allowed(&pod) & &ours.into_iter().collect());
        prop_assert!(survives(&pod, &patched));
        prop_assert!(confine(&patched, &nodes).is_empty());
    }

    #[test]
    fn berth_reads_a_pods_wishes_as_the_scheduler_does(pod in pods()) {
        let wishes = Workload::of(serde_json::from_value(pod.clone()).unwrap()).wishes;
        let host = |node: usize| Host::of(serde_json::from_value(json!({"metadata": {"name": NODES[node], "labels": labels(node)}})).unwrap());
        let found: BTreeSet<_> = (0..NODES.len()).filter(|node| wishes.allow(&host(*node), None)).map(|node| NODES[node]).collect();
        prop_assert_eq!(found, allowed(&pod));
    }
}
