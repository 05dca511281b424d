//! Gives agents their certificates, and gives up on one whose certificate has run out.
//!
//! An agent cannot call the controller, so the controller asks whether it needs one.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use rcgen::CertificateSigningRequestParams;
use tokio::time::{sleep, timeout};

use super::{
    Address, Authority, Cluster, Credentials, Failure, Identity, Particulars, Party, Sources, link,
    peers::CONNECT_TIMEOUT,
    protocol::{Applicant, Application},
};
use crate::volume::Location;

/// How often in a certificate's life its agent is asked.
const CHECKS: u32 = 24;
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Above the API's deadline for each of its two calls.
const ISSUE_TIMEOUT: Duration = Duration::from_secs(30);

/// What can tell which node an agent runs on.
pub trait Registrar: Send + Sync {
    /// `None` until it has been read.
    fn authority(&self) -> Option<Arc<Authority>>;
    fn lifetime(&self) -> Duration;
    fn node_of<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<Location, Failure>>;
}

impl Cluster {
    /// Does nothing unless a certificate is due.
    pub(super) async fn issue_to(&self, address: &Address) -> Result<(), Failure> {
        let Some((registrar, authority)) = self.registrar.as_ref().and_then(|it| Some((it, it.authority()?))) else {
            return Ok(());
        };
        let channel = timeout(CONNECT_TIMEOUT, link::connect_to_anyone(address, &self.credentials)).await??;
        let issue = async {
            let applicant = Applicant(channel);
            let Some(Application { node, token, request }) = applicant.application(&authority.name).await? else {
                return Ok(());
            };
            let refused = |why| format!("refused a certificate for {node}: {why}");
            let proven = registrar.node_of(&token).await.map_err(|why| refused(why.to_string()))?;
            if proven != node {
                return Err(refused(format!("its token is that of {proven}")).into());
            }
            // Nothing but the key is taken from the request.
            let key = CertificateSigningRequestParams::from_der(&request.into())?.public_key;
            let certificate = authority.sign(&key, Identity::Node, Some(&node), Some(registrar.lifetime()))?;
            applicant.install(certificate.der()).await?;
            tracing::info!(%address, %node, "issued a certificate");
            Ok(())
        };
        timeout(ISSUE_TIMEOUT, issue).await?
    }

    /// Renews the certificate of a node that is connected. Returns once that has run out all the same.
    pub(super) async fn keep_certified(
        &self,
        address: &Address,
        node: &Party,
        mut shown: Particulars,
    ) -> Result<Infallible, Failure> {
        let usual = self.registrar.as_ref().map_or(LONGEST_PAUSE, |it| (it.lifetime() / CHECKS).min(LONGEST_PAUSE));
        // The first try, before it was connected, may have failed.
        let mut pause = usual.min(RETRY_PAUSE);
        let authority = || Some(self.registrar.as_ref()?.authority()?.name.clone());
        let mut known = authority();
        loop {
            let replaced = async {
                while authority() == known {
                    sleep(RETRY_PAUSE).await;
                }
            };
            let _ =
                timeout(if node.has_own_certificate { pause.min(shown.time_left()) } else { pause }, replaced).await;
            known = authority();
            let issued = self.issue_to(address).await;
            pause = if issued.is_ok() { usual } else { usual.min(RETRY_PAUSE) };
            issued.unwrap_or_else(
                |why| tracing::warn!(%address, why = link::root_cause(why.as_ref()), "a certificate is not renewed"),
            );
            if !node.has_own_certificate {
                continue;
            }
            if let Ok(Ok((_, now))) = timeout(CONNECT_TIMEOUT, link::connect(address, &self.credentials)).await
                && node.check(now.node.as_ref()).is_ok()
            {
                shown = now;
            }
            if shown.time_left().is_zero() {
                return Err(format!("the certificate of {} has expired", node.node).into());
            }
        }
    }

    /// Whoever gives the controller its files decides whether it may sweep, by giving the sweeper's too.
    pub async fn sweeper_credentials(&self, dir: PathBuf) -> Result<Arc<Credentials>, Failure> {
        let [_, own_files] = self.credentials.held();
        let sources = Sources {
            dir: Some(dir),
            is_issued: self.registrar.is_some() && own_files.is_none(),
            authority_file: None,
        };
        let credentials = tokio::task::spawn_blocking(move || Credentials::load(Identity::Sweeper, sources)).await??;
        if let Some((registrar, authority)) = self.registrar.as_ref().and_then(|it| Some((it, it.authority()?))) {
            credentials.renew_from(&authority, registrar.lifetime())?;
        }
        Ok(credentials)
    }
}
