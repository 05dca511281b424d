//! The stream that tells a controller what a node holds.

use std::{sync::Arc, time::Duration};

use tokio::{
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};

use crate::rpc::{peer::agent::Sender, reply};
use crate::{
    node::{Node, NodeError, Seen, Update},
    proto::berth::Inventory,
};

/// Free space also changes without any call.
const CAPACITY_INTERVAL: Duration = Duration::from_secs(2);
const HEALTH_INTERVAL: Duration = Duration::from_secs(30);
/// A pool that takes longer is reported as unavailable, so that a hung disk hides no other.
const POOL_DEADLINE: Duration = Duration::from_secs(2);
const VOLUMES_PER_MESSAGE: usize = 256;

#[derive(Default)]
struct Survey {
    seen: Seen,
    running: Option<(JoinHandle<(Update, Seen)>, Instant)>,
}

impl Survey {
    /// A survey that is overdue keeps running, and none is piled on top of it.
    fn start(&mut self, node: &Arc<Node>, pool: usize, thorough: bool) {
        self.running.get_or_insert_with(|| {
            let (node, mut seen) = (node.clone(), std::mem::take(&mut self.seen));
            let task = tokio::task::spawn_blocking(move || (node.update(pool, &mut seen, thorough), seen));
            (task, Instant::now() + POOL_DEADLINE)
        });
    }

    async fn finish(&mut self) -> Result<Option<Update>, NodeError> {
        let Some((task, deadline)) = &mut self.running else { return Ok(None) };
        let Ok(finished) = timeout_at(*deadline, task).await else { return Ok(None) };
        let (update, seen) = finished.map_err(|_| NodeError::Interrupted)?;
        *self = Self { seen, running: None };
        Ok(Some(update))
    }
}

pub async fn send(node: Arc<Node>, sender: Sender<Inventory>) -> Result<(), NodeError> {
    let mut revisions = node.revisions();
    let mut surveys: Vec<Survey> = std::iter::repeat_with(Survey::default).take(node.pools.len()).collect();
    let (mut last_sent, mut last_thorough) = (None, Instant::now());
    loop {
        let thorough = last_thorough.elapsed() > HEALTH_INTERVAL;
        if thorough {
            last_thorough = Instant::now();
        }
        // Read first, so that the surveys see at least what this revision did.
        let revision = *revisions.borrow_and_update();
        surveys.iter_mut().enumerate().for_each(|(pool, survey)| survey.start(&node, pool, thorough));
        let mut updates = Vec::new();
        for (pool, survey) in surveys.iter_mut().enumerate() {
            updates.push(survey.finish().await?.unwrap_or_else(|| node.late_update(pool)));
        }

        let (changes, closing) = messages(&node, revision, updates);
        if !changes.is_empty() || Some(&closing) != last_sent.as_ref() {
            last_sent = Some(closing.clone());
            for message in changes.into_iter().chain([closing]) {
                let _ = sender.send(Ok(message)).await;
            }
        }
        let _ = timeout(CAPACITY_INTERVAL, revisions.changed()).await;
    }
}

/// The changes, in messages well under the size limit, and the message that completes them.
fn messages(node: &Node, revision: u64, updates: Vec<Update>) -> (Vec<Inventory>, Inventory) {
    let (stores, node) = (node.backups.stores.names(), &node.location);
    let mut closing = Inventory { node: node.to_string(), revision, stores, makes_rounds: true, ..Default::default() };
    let mut changes = Vec::new();
    for update in updates {
        closing.homes.extend(update.homes.iter().map(ToString::to_string));
        closing.pools.push(reply::pool(node, update.report));
        let mut changed = update.changed.into_iter().map(reply::summary);
        let mut removed = update.removed.into_iter().map(String::from);
        while changed.len() + removed.len() > 0 {
            changes.push(Inventory {
                changed: changed.by_ref().take(VOLUMES_PER_MESSAGE).collect(),
                removed: removed.by_ref().take(VOLUMES_PER_MESSAGE).collect(),
                more: true,
                ..Default::default()
            });
        }
    }
    (changes, closing)
}
