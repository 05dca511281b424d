//! `berth sweep`.

use clap::Args;

use super::{
    Outcome,
    client::{ReportArgs, answer},
    output::Report,
};
use crate::proto::berth;

#[derive(Args)]
pub struct SweepArgs {
    /// Change nothing. Only the controller itself sweeps
    #[arg(long, required = true)]
    dry_run: bool,
    #[command(flatten)]
    pub report: ReportArgs,
}

pub fn run(SweepArgs { report: args, .. }: SweepArgs) -> Outcome {
    let preview = args
        .connection
        .run(async |client| Ok(answer(client.admin().preview_sweep(berth::PreviewSweepRequest {}).await)?))?;
    Report::sweep(&preview).print(args.output)?;
    if preview.omitted > 0 {
        eprintln!("berth: {} more are not shown", preview.omitted);
    }
    if preview.halt.is_empty() { Ok(()) } else { Err(format!("a sweep would change nothing: {}", preview.halt).into()) }
}
