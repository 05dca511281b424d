//! `berth doctor`.

use super::{
    Outcome,
    client::{ReportArgs, answer},
    machine,
    output::Report,
};
use crate::proto::berth;

/// With no server at its socket, it looks at this machine by itself.
pub fn run(ReportArgs { connection, output }: ReportArgs) -> Outcome {
    let socket = connection.socket();
    let examined = connection.run(async |client| Ok(answer(client.admin().examine(berth::ExamineRequest {}).await)?));
    let checks = match (examined, socket) {
        (Err(error), Some(socket)) => machine::examine(socket.path(), error.to_string())?,
        (examined, _) => examined?.checks,
    };
    Report::checks(&checks).print(output)?;
    let failures = checks.iter().filter(|check| check.level == "failure").count();
    if failures == 0 { Ok(()) } else { Err(format!("failed checks: {failures}").into()) }
}
