//! `berth doctor`.

use super::{
    Outcome,
    client::{ReportArgs, answer},
    output::Report,
};
use crate::{
    linux::Throttle,
    node::{Check, Level, examine_machine},
    proto::berth,
    rpc::check,
};

/// With no server to ask, it looks at this machine by itself.
pub fn run(args: ReportArgs) -> Outcome {
    let socket = args.connection.endpoint.path().to_owned();
    let checks =
        match args.connection.run(async |client| Ok(answer(client.admin().examine(berth::ExamineRequest {}).await)?)) {
            Ok(examination) => examination.checks,
            Err(error) => {
                let server = Check::new(
                    "server",
                    Err(error.to_string()),
                    Level::Failure,
                    "Start it, or give its socket with --endpoint.",
                );
                examine_machine(&*Throttle::start(None)?, &socket)
                    .into_iter()
                    .chain([server])
                    .map(|it| check("", it))
                    .collect()
            }
        };
    Report::checks(&checks).print(args.output)?;
    let failures = checks.iter().filter(|check| check.level == Level::Failure.name()).count();
    if failures == 0 { Ok(()) } else { Err(format!("failed checks: {failures}").into()) }
}
