//! `berth top`.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use clap::Args;
use serde_json::json;

use super::{
    Outcome,
    client::{Client, ReportArgs, answer},
    output::{Format, size},
    table::table,
};
use crate::{
    proto::berth::{self, traffic_list::Entry},
    volume::{LimitKind, parse_duration},
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct TopArgs {
    /// The time between two readings
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = parse_duration)]
    interval: Duration,
    /// Stop after this many
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    pub report: ReportArgs,
}

/// In the order of `LimitKind::ALL`.
fn counters(entry: &Entry) -> [u64; 4] {
    [entry.reads, entry.writes, entry.read_bytes, entry.written_bytes]
}

fn show(mut rates: Vec<(berth::Volume, [u64; 4])>, problems: &[String], format: Format) -> String {
    rates.sort_by_key(|(volume, [reads, writes, ..])| (std::cmp::Reverse(reads + writes), volume.name.clone()));
    let limit = |volume: &berth::Volume, kind: LimitKind| {
        volume.parameters.get(kind.key()).filter(|limit| *limit != "unlimited").cloned()
    };
    if matches!(format, Format::Json) {
        let describe = |(volume, rates): &(berth::Volume, [u64; 4])| {
            let mut entry = json!({"id": volume.id, "name": volume.name, "node": volume.node, "claim": Some(&volume.claim).filter(|it| !it.is_empty())});
            LimitKind::ALL
                .into_iter()
                .zip(rates)
                .for_each(|(kind, rate)| entry[kind.key()] = json!({"now": rate, "limit": limit(volume, kind)}));
            entry
        };
        return format!(
            "{}\n",
            json!({"volumes": rates.iter().map(describe).collect::<Vec<_>>(), "problems": problems})
        );
    }
    let row = |(volume, rates): &(berth::Volume, [u64; 4])| {
        let cell = |(kind, rate): (LimitKind, &u64)| {
            let now = if kind.counts_operations() { rate.to_string() } else { size(*rate) };
            limit(volume, kind).map_or_else(|| now.clone(), |limit| format!("{now} of {limit}"))
        };
        [&volume.name, &volume.claim, &volume.node]
            .map(Clone::clone)
            .into_iter()
            .chain(LimitKind::ALL.into_iter().zip(rates).map(cell))
            .collect()
    };
    let header = ["NAME", "CLAIM", "NODE", "READ IOPS", "WRITE IOPS", "READ/S", "WRITTEN/S"].map(String::from).into();
    let notes: Vec<_> = problems.iter().map(|problem| vec![problem.clone()]).collect();
    table(&[header].into_iter().chain(rates.iter().map(row)).collect::<Vec<_>>()) + &table(&notes)
}

async fn watch(client: &Client, interval: Duration, count: u64, format: Format) -> Outcome {
    let read = async || {
        answer(client.admin().list_traffic(berth::ListTrafficRequest {}).await).map(|list| (list, Instant::now()))
    };
    let (mut before, mut then) = read().await?;
    for _ in 0..count {
        tokio::time::sleep(interval).await;
        let (list, now) = read().await?;
        let earlier: HashMap<_, _> = before
            .entries
            .iter()
            .filter_map(|entry| entry.volume.as_ref().map(|it| ((it.id.clone(), it.node.clone()), counters(entry))))
            .collect();
        let per_second = |count: u64| {
            (u128::from(count) * 1_000_000 / (now - then).as_micros().max(1)).try_into().unwrap_or(u64::MAX)
        };
        let rates = |entry: &Entry| {
            let (volume, later) = (entry.volume.clone()?, counters(entry));
            let earlier = earlier.get(&(volume.id.clone(), volume.node.clone())).unwrap_or(&later);
            Some((volume, std::array::from_fn(|index| per_second(later[index].saturating_sub(earlier[index])))))
        };
        let clear = if matches!(format, Format::Table) && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        match write!(
            io::stdout(),
            "{clear}{}",
            show(list.entries.iter().filter_map(rates).collect(), &list.problems, format)
        ) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            other => other?,
        }
        (before, then) = (list, now);
    }
    Ok(())
}

pub fn run(TopArgs { interval, count, report }: TopArgs) -> Outcome {
    report.connection.run(async |client| watch(client, interval, count.unwrap_or(u64::MAX), report.output).await)
}
