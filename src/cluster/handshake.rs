//! Which certificate to show. During an upgrade a process has two, and an older peer trusts only that in its files.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::{
        ResolvesClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::Particulars;

/// A client offers this protocol, which is never chosen, to say that it trusts the controllers' authority.
pub const TRUSTS_AUTHORITY: &[u8] = b"berth-authority";

#[derive(Clone, Debug)]
pub struct Held {
    pub key: Arc<CertifiedKey>,
    pub particulars: Particulars,
}

#[derive(Debug)]
pub struct Choice {
    pub issued: Option<Held>,
    pub fallback: Held,
}

impl Choice {
    fn choose(&self, is_trusted: impl Fn(&Particulars) -> bool) -> Option<Arc<CertifiedKey>> {
        let issued =
            self.issued.as_ref().filter(|it| is_trusted(&it.particulars) && !it.particulars.time_left().is_zero());
        Some(issued.unwrap_or(&self.fallback).key.clone())
    }
}

impl ResolvesServerCert for Choice {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.choose(|_| hello.alpn().into_iter().flatten().any(|protocol| protocol == TRUSTS_AUTHORITY))
    }
}

impl ResolvesClientCert for Choice {
    fn resolve(&self, authorities: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.choose(|issued| authorities.contains(&issued.issuer.as_slice()))
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Debug)]
pub struct AnyServer(pub Arc<CryptoProvider>);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
