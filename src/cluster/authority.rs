//! The authority that signs certificates.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{Identity, Particulars, identity::NODE_URI};
use crate::volume::{Digest, Location};

/// A certificate is valid from that long ago, for nodes whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// In PEM.
    pub certificate: String,
    /// In DER. No other authority has it.
    pub(super) name: Vec<u8>,
}

impl Authority {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, format!("Berth CA {}", Digest::of(key.public_key_raw())));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self::parse(&params.self_signed(&key)?.pem(), &key.serialize_pem())
    }

    /// Both are in PEM.
    pub fn parse(certificate: &str, key: &str) -> Result<Self, rcgen::Error> {
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).ok();
        let name = der.as_ref().and_then(Particulars::of).ok_or(rcgen::Error::CouldNotParseCertificate)?.subject;
        let issuer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key)?)?;
        Ok(Self { issuer, certificate: certificate.into(), name })
    }

    /// In PEM.
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// A new key and a certificate for it, in PEM, for a server that has none of Berth's identities.
    pub fn issue_for_host(&self, host: &str) -> Result<[String; 2], rcgen::Error> {
        let (mut params, key) = (CertificateParams::new([host.into()])?, KeyPair::generate()?);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok([key.serialize_pem(), params.signed_by(&key, &self.issuer)?.pem()])
    }

    /// With no `lifetime` it does not expire.
    pub fn sign(
        &self,
        key: &impl PublicKeyData,
        identity: Identity,
        node: Option<&Location>,
        lifetime: Option<Duration>,
    ) -> Result<Certificate, rcgen::Error> {
        let mut params = CertificateParams::new([identity.dns_name().into()])?;
        params.distinguished_name.push(DnType::CommonName, node.map_or(identity.dns_name(), Location::as_str));
        if let Some(node) = node {
            params.subject_alt_names.push(SanType::URI(format!("{NODE_URI}{node}").try_into()?));
        }
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        if let Some(lifetime) = lifetime {
            let now = SystemTime::now();
            // The default is far off, and a date much further cannot be written.
            let longest = SystemTime::from(params.not_after).duration_since(now).unwrap_or_default();
            (params.not_before, params.not_after) = ((now - CLOCK_SKEW).into(), (now + lifetime.min(longest)).into());
        }
        params.signed_by(key, &self.issuer)
    }
}
