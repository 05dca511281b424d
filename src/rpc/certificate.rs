//! An agent's side of getting a certificate, and what `doctor` and the metrics say of a process's certificates.

use std::{path::PathBuf, sync::Arc};

use crate::{
    cluster::{Credentials, Failure, Identity, Particulars},
    linux::Doing,
    node::{Check, Level},
    proto::berth,
    volume::Location,
};

/// How an agent proves who it is.
#[derive(Clone)]
pub struct AgentIdentity {
    pub credentials: Arc<Credentials>,
    /// `None` where no controller issues certificates.
    pub token_file: Option<PathBuf>,
}

impl AgentIdentity {
    /// It blocks. The token is read each time, since kubelet replaces it.
    pub(super) fn signing_request(&self, node: &Location, authority: &[u8]) -> Result<berth::SigningRequest, Failure> {
        let Some(path) = &self.token_file else { return Ok(Default::default()) };
        let Some(request) = self.credentials.signing_request(authority)? else { return Ok(Default::default()) };
        let token = std::fs::read_to_string(path).at("read the token in", path)?.trim().into();
        Ok(berth::SigningRequest { node: node.to_string(), token, request })
    }
}

/// Whether it would still show the certificate that all nodes share.
pub(super) fn is_shared(credentials: &Credentials) -> bool {
    credentials.identity == Identity::Node && credentials.held().iter().flatten().any(|it| it.node.is_none())
}

/// The one that peers of this release are shown.
pub(super) fn in_use(credentials: &Credentials) -> Option<Particulars> {
    credentials.held().into_iter().flatten().next()
}

pub(super) fn examine(credentials: &Credentials) -> Check {
    let until = |it: &Particulars| humantime::format_rfc3339_seconds(it.not_after).to_string();
    let (finding, remedy) = match in_use(credentials) {
        None => (Err("it has none yet".into()), "The controller's log says why it issues none."),
        Some(it) if it.expires_soon() => (
            Err(format!("it {} at {}", if it.time_left().is_zero() { "expired" } else { "expires" }, until(&it))),
            "Renew it with `berth certs DIR --node NAME`. On Kubernetes, the controller's log says why it has not.",
        ),
        Some(_) if is_shared(credentials) => (
            Err("it has the one that all nodes share, so a stolen node can speak for any other".into()),
            "Set the chart's tls.sharedCertificate to false, or give each node its own with `berth certs DIR --node NAME`.",
        ),
        Some(it) => (Ok(format!("it is valid until {}", until(&it))), ""),
    };
    Check::new("certificate", finding, Level::Warning, remedy)
}
