//! What users hear of standbys and moves: at an eviction, in events, and from the doctor.

use std::time::Duration;

use super::Standbys;
use crate::{
    kubernetes::{admission::Plan, caches::Pv},
    node::Check,
    volume::Location,
};

const PROGRESS_PAUSE: Duration = Duration::from_secs(30);
const REMINDER_PAUSE: Duration = Duration::from_secs(120);

/// How far a move has come before its pod stops.
pub enum Readiness {
    NoRoom(String),
    Copying(Location, String),
    /// Little is left, or the time for copying is up.
    Ready,
    /// It cannot be copied in rounds, for this reason.
    OnePass(String),
}

impl Readiness {
    /// It follows the volume's name.
    pub fn why_to_wait(&self) -> Option<String> {
        match self {
            Self::NoRoom(why) => Some(format!("cannot leave, since {why}")),
            Self::Copying(node, progress) => Some(format!("is being copied to {node}: {progress}")),
            Self::Ready | Self::OnePass(_) => None,
        }
    }
}

impl Standbys {
    /// For a plan that is a move, or would be one with room.
    pub fn readiness(&self, plan: &Plan) -> Readiness {
        let node = match &plan.move_to {
            Some(Ok(node)) => node,
            Some(Err(why)) if self.cluster.directory().reaches(&plan.copy.holder) => {
                return Readiness::NoRoom(why.clone());
            }
            _ => return Readiness::OnePass("its node's agent is out of reach".into()),
        };
        let is_idle = || (!plan.is_in_use).then(|| "no pod runs on its node".into());
        if let Some(obstacle) = self.obstacle(plan, node).or_else(is_idle) {
            return Readiness::OnePass(obstacle);
        }
        let progress = self.copy_for(plan).map(|copy| copy.progress().unwrap_or_default()).unwrap_or_default();
        let percent = progress.done.0.saturating_mul(100) / progress.total.0.max(1);
        let paces = self.memory.paces.lock();
        let pace = paces.get(&plan.copy.id).filter(|pace| pace.node.as_ref() == Some(node));
        match (pace, pace.and_then(|pace| pace.failure.as_ref())) {
            (_, Some(failure)) if failure.is_refusal => Readiness::OnePass(failure.why.clone()),
            (Some(pace), _) if pace.is_caught_up || pace.has_copied_for(self.longest_hold) => Readiness::Ready,
            _ if self.longest_hold.is_zero() => Readiness::Ready,
            (_, Some(failure)) => Readiness::Copying(node.clone(), failure.why.clone()),
            _ => Readiness::Copying(node.clone(), format!("{percent}% of this round is done")),
        }
    }

    pub(super) async fn tell(&self, pv: &Pv, plan: &Plan, trouble: Option<&String>, waits: &mut Vec<String>) {
        let (claim, events) = (pv.claim.as_ref(), &self.events);
        let is_news = |about: &str, pause| events.is_news(format!("{about} {}", plan.copy.id), pause);
        if let Some(trouble) = trouble.filter(|_| is_news("standby", REMINDER_PAUSE)) {
            events.warn(claim, "StandbyBehind", format!("The volume {} is at risk: {trouble}", pv.name)).await;
        }
        match plan.move_to.is_some().then(|| self.readiness(plan)) {
            Some(Readiness::NoRoom(why))
                if self.cluster.has_heard_all() || !self.placer.owners.losses.is_starting() =>
            {
                let what = if plan.is_drained { "drain of" } else { "move from" };
                let message = format!("The {what} {} waits for the volume {}: {why}", plan.copy.holder, pv.name);
                waits.push(message.clone());
                if is_news("waits", REMINDER_PAUSE) {
                    events.warn(claim, "DrainWaits", message).await;
                }
            }
            Some(Readiness::Copying(node, progress)) if plan.is_in_use && is_news("early", PROGRESS_PAUSE) => {
                let message = format!("Copying the volume {} to {node} while it is in use: {progress}", pv.name);
                events.note(claim, "VolumeCopying", message).await;
            }
            Some(Readiness::OnePass(why)) if plan.is_in_use && is_news("one pass", REMINDER_PAUSE) => {
                let message = format!("The volume {} moves in one pass, once its pod has stopped: {why}", pv.name);
                events.warn(claim, "VolumeMovesInOnePass", message).await;
            }
            _ => {}
        }
    }

    pub fn examine(&self) -> [Check; 2] {
        let (waits, directory) = (self.memory.waits.lock().clone(), self.cluster.directory());
        let troubles =
            directory.standby_troubles().filter_map(|(volume, why)| Some(format!("{}: {}", volume.id, why?)));
        [
            Check::of_all("drains", &waits, "waiting for room", "Free the room that it names."),
            Check::of_all(
                "standbys",
                &troubles.collect::<Vec<_>>(),
                "far behind",
                "Mend the cause, or set standbyEvery=0.",
            ),
        ]
    }
}
