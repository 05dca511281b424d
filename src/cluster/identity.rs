//! Who is who on the network, as a certificate says it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName},
    server::ParsedCertificate,
};
use x509_parser::{extensions::GeneralName, parse_x509_certificate, time::ASN1Time};

use crate::volume::Location;

/// Starts the URI by which a certificate names its node.
pub(super) const NODE_URI: &str = "berth:node:";
const LONGEST_NOTICE: Duration = Duration::from_secs(30 * 86_400);

/// A certificate's identity is its DNS name, so addresses may change freely.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    Controller,
    Node,
    Sweeper,
}

impl Identity {
    pub const ALL: [Self; 3] = [Self::Controller, Self::Node, Self::Sweeper];

    pub fn dns_name(self) -> &'static str {
        match self {
            Self::Controller => "controller.berth.csi.local",
            Self::Node => "node.berth.csi.local",
            Self::Sweeper => "sweeper.berth.csi.local",
        }
    }

    /// Reads the name only. The handshake has checked the signature.
    pub fn is_named_in(self, certificate: &CertificateDer) -> bool {
        let parsed = ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(self.dns_name()).ok());
        parsed.is_some_and(|(certificate, name)| verify_server_name(&certificate, &name).is_ok())
    }
}

/// What a certificate says beside its identity.
#[derive(Clone, Debug)]
pub struct Particulars {
    /// `None` for the one that nodes share, and for the other identities.
    pub node: Option<Location>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    /// Names, in DER.
    pub(super) subject: Vec<u8>,
    pub(super) issuer: Vec<u8>,
}

impl Particulars {
    pub fn of(certificate: &CertificateDer) -> Option<Self> {
        let (_, parsed) = parse_x509_certificate(certificate).ok()?;
        let mut names = parsed.subject_alternative_name().ok()?.into_iter().flat_map(|it| &it.value.general_names);
        let node =
            names.find_map(|name| if let GeneralName::URI(uri) = name { uri.strip_prefix(NODE_URI) } else { None });
        let time = |time: ASN1Time| UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0));
        Some(Self {
            node: node.map(Location::of),
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            subject: parsed.subject().as_raw().into(),
            issuer: parsed.issuer().as_raw().into(),
        })
    }

    pub fn time_left(&self) -> Duration {
        self.not_after.duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// In the last quarter of its life, and its last 30 days.
    pub fn expires_soon(&self) -> bool {
        self.time_left() <= (self.not_after.duration_since(self.not_before).unwrap_or_default() / 4).min(LONGEST_NOTICE)
    }
}

/// The node that must be at the other end of a transfer.
#[derive(Clone, Debug)]
pub struct Party {
    pub node: Location,
    /// Otherwise it may show the shared one, which names nobody.
    pub has_own_certificate: bool,
}

impl Party {
    /// `named` is the node in the certificate that was shown.
    pub fn check(&self, named: Option<&Location>) -> Result<(), String> {
        match named {
            Some(node) if *node != self.node => Err(format!("the certificate is that of {node}, not of {}", self.node)),
            None if self.has_own_certificate => {
                Err(format!("the certificate is the shared one, not that of {}", self.node))
            }
            _ => Ok(()),
        }
    }
}
