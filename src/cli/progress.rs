//! Waits for a copy, with a progress bar on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;
use tonic::Code;

use super::{
    Outcome,
    client::{Client, Refused},
};
use crate::{proto::berth, volume::IdType};

const REFRESH: Duration = Duration::from_millis(500);

/// Repeats `attempt` for as long as `volume`, a name or an id, is being copied.
pub async fn await_copy<T>(
    client: &Client,
    id_type: IdType,
    volume: &str,
    attempt: impl AsyncFn() -> Result<T, Refused>,
) -> Outcome<T> {
    let style = ProgressStyle::with_template("{bar:30} {bytes} of {total_bytes}, {eta} left {wide_msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let told = std::cell::Cell::new(String::new());
    let show = async || {
        let berth::Volume { copying, problem, only_copying, backups, stored, standby, .. } =
            client.detail_of(id_type, volume).await.ok()?.volume?;
        // A backup waits for its store for as long as that takes, so a script's log must say why.
        if stored.and(copying).is_some() && !only_copying && bar.is_hidden() && told.replace(problem.clone()) != problem
        {
            super::warn(format!("the backup waits: {}", problem.escape_debug()));
        }
        copying.or(backups.and_then(|it| it.progress)).or(standby.and_then(|it| it.copying)).inspect(|progress| {
            bar.set_length(progress.total_bytes);
            bar.set_position(progress.done_bytes);
            bar.set_message(if only_copying { String::new() } else { problem.escape_debug().to_string() });
        })
    };
    let repeat = async {
        loop {
            match attempt().await {
                // Once a copy has begun, a node that is away may be restarting.
                Err(Refused(status))
                    if status.code() == Code::Aborted
                        || (status.code() == Code::Unavailable
                            && bar.length().is_some()
                            && client.probe().await.is_ok()) =>
                {
                    sleep(REFRESH).await
                }
                outcome => return Ok(outcome?),
            }
        }
    };
    let draw = async {
        loop {
            sleep(REFRESH).await;
            show().await;
        }
    };
    tokio::select! {
        outcome = repeat => outcome,
        never = draw => never,
    }
}
