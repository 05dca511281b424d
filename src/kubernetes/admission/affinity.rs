//! The scheduler's rules for which nodes a pod may have, and the patch that narrows them.

use json_patch::{AddOperation, Patch, PatchOperation, jsonptr::PointerBuf};
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Taint};
use serde_json::{Value, json};

use crate::{
    kubernetes::caches::{Host, PLACEMENT, Wishes, tolerates},
    volume::TOPOLOGY_KEY,
};

const TERMS: [&str; 5] =
    ["spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"];

pub fn confinement(nodes: &[String]) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: TOPOLOGY_KEY.into(), operator: "In".into(), values: Some(nodes.into()) }
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(has, bound)| has > bound),
        "Lt" => numbers().is_some_and(|(has, bound)| has < bound),
        _ => false,
    }
}

/// A term that asks for nothing matches no node. `ignored` counts as met.
pub fn matches(terms: &[NodeSelectorTerm], host: &Host, ignored: Option<&NodeSelectorRequirement>) -> bool {
    terms.iter().any(|term| {
        let [labels, fields] =
            [&term.match_expressions, &term.match_fields].map(|list| list.as_deref().unwrap_or_default());
        labels.len() + fields.len() > 0
            && labels.iter().all(|it| Some(it) == ignored || meets(it, host.labels.get(&it.key)))
            && fields.iter().all(|it| meets(it, Some(&host.name)))
    })
}

impl Wishes {
    pub fn allow(&self, host: &Host, ignored: Option<&NodeSelectorRequirement>) -> bool {
        let is_tolerated = |taint: &Taint| {
            taint.effect == "PreferNoSchedule" || self.tolerations.iter().any(|it| tolerates(it, taint))
        };
        host.taints.iter().all(is_tolerated)
            && self.selector.iter().all(|(key, value)| host.labels.get(key) == Some(value))
            && (self.terms.is_empty() || matches(&self.terms, host, ignored))
    }
}

/// Sets `value` at `path`. The first missing parent is made with all that lies below it.
fn add(pod: &Value, path: &[&str], mut value: Value) -> PatchOperation {
    let mut depth = path.len();
    while depth > 1
        && pod.pointer(PointerBuf::from_tokens(path[..depth - 1].iter().copied()).as_str()).is_none_or(Value::is_null)
    {
        depth -= 1;
        value = if path[depth] == "-" { json!([value]) } else { json!({path[depth]: value}) };
    }
    PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(path[..depth].iter().copied()), value })
}

/// Confines the pod to `nodes`, and notes that on it.
pub fn confine(pod: &Value, nodes: &[String]) -> Patch {
    let Patch(mut operations) = require(pod, confinement(nodes));
    if pod["metadata"]["annotations"][PLACEMENT] != nodes.join(",") {
        operations.push(add(pod, &["metadata", "annotations", PLACEMENT], nodes.join(",").into()));
    }
    Patch(operations)
}

pub fn exclude(pod: &Value, nodes: &[String]) -> Patch {
    require(pod, NodeSelectorRequirement { operator: "NotIn".into(), ..confinement(nodes) })
}

/// Terms are ORed, so each one gets the requirement, unless it matches nothing anyway.
fn require(pod: &Value, requirement: NodeSelectorRequirement) -> Patch {
    let requirement = json!(requirement);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let terms = list(TERMS.iter().fold(pod, |value, key| &value[key]));
    let mut operations = Vec::new();
    if terms.is_empty() {
        operations.push(add(pod, &[&TERMS[..], &["-"]].concat(), json!({"matchExpressions": [requirement]})));
    }
    for (index, term) in terms.iter().enumerate() {
        let (labels, fields) = (list(&term["matchExpressions"]), list(&term["matchFields"]));
        if labels.len() + fields.len() > 0 && !labels.contains(&requirement) {
            operations.push(add(
                pod,
                &[&TERMS[..], &[&index.to_string(), "matchExpressions", "-"]].concat(),
                requirement.clone(),
            ));
        }
    }
    Patch(operations)
}

#[cfg(test)]
mod properties;
