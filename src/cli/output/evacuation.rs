//! The plan of an evacuation, and what is left after one.

use serde_json::json;

use super::{Report, present, row, size};
use crate::{
    cli::table::table,
    proto::berth::{
        self,
        evacuation_plan::{Action, Step},
    },
    volume::{IdType, VolumeId},
};

/// As a person knows it.
pub fn label(copy: &berth::Volume) -> String {
    match copy.id.parse().map_or(IdType::Volume, |id: VolumeId| id.id_type()) {
        IdType::Volume if !copy.claim.is_empty() => format!("claim {}", copy.claim),
        id_type => format!("{id_type} {}", present(&copy.name).unwrap_or(&copy.id)),
    }
}

impl Report {
    /// `is_done` says that the plan is what a run has left.
    pub fn evacuation(plan: &berth::EvacuationPlan, is_done: bool) -> Self {
        let describe = |(step, copy): (&Step, &berth::Volume)| {
            let action = step.action().as_str_name().to_lowercase();
            let json = json!({
                "id": copy.id, "name": copy.name, "claim": present(&copy.claim), "sizeBytes": copy.size_bytes,
                "action": action, "to": present(&step.to), "pods": step.pods, "reason": present(&step.reason),
            });
            (row([&label(copy), &size(copy.size_bytes), &action, &step.to, &step.pods.join(","), &step.reason]), json)
        };
        let entries = plan.steps.iter().flat_map(|step| step.volumes.iter().map(move |copy| (step, copy)));
        let (rows, json): (Vec<_>, Vec<_>) = entries.map(describe).unzip();
        let count = |is_it: fn(Action) -> bool| {
            plan.steps.iter().filter(|step| is_it(step.action())).map(|step| step.volumes.len()).sum::<usize>()
        };
        let (node, left, blocked) = (&plan.node, count(|it| it != Action::Leave), count(|it| it == Action::Blocked));
        let header = (!rows.is_empty()).then(|| row(["WHAT", "SIZE", "ACTION", "TO", "STOPS", "WHY"]));
        let mut report =
            Self::new(header.into_iter().chain(rows), json!({"node": node, "canGo": left == 0, "held": json}));
        match (left, blocked) {
            (0, _) => {
                report.text += &table(&[row([&format!("{node} holds nothing that is needed. The machine can go")])])
            }
            (_, 0) if !is_done => {}
            _ if is_done => report.failure = Some(format!("the machine cannot go yet: {left} stay on {node}")),
            _ => report.failure = Some(format!("{blocked} could not leave {node}")),
        }
        report
    }
}
