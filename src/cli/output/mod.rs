//! What the client prints: tables for people, JSON for programs.

mod backups;
mod bench;
mod claims;
mod evacuation;
mod nodes;
mod snapshots;
mod standbys;
mod usage;
mod volumes;

use std::io::{self, Write};

pub use backups::volume_name;
pub use bench::{Comparison, PoolFigures};
use clap::ValueEnum;
use serde_json::Value;
pub use {claims::ClaimRow, evacuation::label, volumes::moment};

use super::{Outcome, table::table};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub struct Report {
    text: String,
    json: Value,
    /// What the command fails with, once the report is printed.
    failure: Option<String>,
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

pub fn size(bytes: u64) -> String {
    let units = (1..6).zip(["Ki", "Mi", "Gi", "Ti", "Pi"]).map(|(power, unit)| (1u64 << (10 * power), unit));
    match units.take_while(|(scale, _)| bytes >= *scale).last() {
        None => bytes.to_string(),
        Some((scale, unit)) if bytes.is_multiple_of(scale) => format!("{}{unit}", bytes / scale),
        Some((scale, unit)) => format!("{:.1}{unit}", bytes as f64 / scale as f64),
    }
}

fn status(problem: &str) -> &str {
    present(problem).unwrap_or("ok")
}

fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl Report {
    fn new(rows: impl IntoIterator<Item = Vec<String>>, json: Value) -> Self {
        Self { text: table(&rows.into_iter().collect::<Vec<_>>()), json, failure: None }
    }

    pub fn print(&self, format: Format) -> Outcome {
        let text = match format {
            Format::Json => format!("{:#}\n", self.json),
            Format::Table => self.text.clone(),
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            other => other?,
        }
        self.failure.clone().map_or(Ok(()), |failure| Err(failure.into()))
    }
}
