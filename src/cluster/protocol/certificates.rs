//! The two calls that may be made to an agent that has not proved who it is.

use super::{AgentClient, Channel, Code, Failure, Location, berth};

pub struct Applicant(pub Channel);

pub struct Application {
    /// By its own word.
    pub node: Location,
    pub token: String,
    /// PKCS #10, in DER.
    pub request: Vec<u8>,
}

impl Applicant {
    /// `None` if it needs no certificate from the authority of this name, or is too old to take one.
    pub async fn application(&self, authority: &[u8]) -> Result<Option<Application>, Failure> {
        let query = berth::SigningQuery { authority: authority.into() };
        let berth::SigningRequest { node, token, request } =
            match AgentClient::new(self.0.clone()).get_signing_request(query).await {
                Err(status) if status.code() == Code::Unimplemented => return Ok(None),
                other => other?.into_inner(),
            };
        Ok((!request.is_empty()).then(|| Application { node: Location::of(&node), token, request }))
    }

    pub async fn install(self, certificate: &[u8]) -> Result<(), Failure> {
        let certificate = berth::Certificate { der: certificate.into() };
        Ok(AgentClient::new(self.0).install_certificate(certificate).await.map(drop)?)
    }
}
