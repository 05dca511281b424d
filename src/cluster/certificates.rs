//! Makes certificates: those of `berth certs`, and the webhook's.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};

use super::{
    Authority, Failure, Identity,
    tls::{FILES, provider},
};
use crate::{
    linux::{Doing, SysError, durable},
    volume::{Digest, Location},
};

const AUTHORITY: [&str; 2] = ["authority/ca.crt", "authority/ca.key"];

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("{0:?} exists, and a cluster may depend on it; write new certificates to another directory")]
    Exists(PathBuf),
    #[error(
        "there is no authority at {0:?}; run `berth certs` on a new directory first, since earlier releases did not keep theirs"
    )]
    NoAuthority(PathBuf),
    #[error("cannot make a certificate: {0}")]
    Making(#[from] rcgen::Error),
    #[error(transparent)]
    System(#[from] SysError),
}

fn write_identity(
    home: &Path,
    authority: &Authority,
    identity: Identity,
    own: Option<(&Location, Duration)>,
) -> Result<(), CertificateError> {
    let (key, (node, lifetime)) = (KeyPair::generate()?, own.unzip());
    let certificate = authority.sign(&key, identity, node, lifetime)?;
    durable::create_dir(home)?;
    for (name, content) in FILES.into_iter().zip([&authority.certificate, &certificate.pem(), &key.serialize_pem()]) {
        durable::replace(&home.join(name), content.as_bytes())?;
    }
    Ok(())
}

/// A new authority, and a certificate for each identity. None of them expires.
pub fn write_certificates(dir: &Path) -> Result<(), CertificateError> {
    let dir = std::path::absolute(dir).at("resolve", dir)?;
    let home = |identity: Identity| dir.join(identity.dns_name().split('.').next().unwrap_or_default());
    let paths = Identity::ALL.into_iter().flat_map(|identity| FILES.map(|name| home(identity).join(name)));
    if let Some(taken) = paths.chain(AUTHORITY.map(|name| dir.join(name))).find(|it| it.symlink_metadata().is_ok()) {
        return Err(CertificateError::Exists(taken));
    }
    let authority = Authority::generate()?;
    durable::create_dir(&dir.join("authority"))?;
    for (name, content) in AUTHORITY.into_iter().zip([&authority.certificate, &authority.key()]) {
        durable::replace(&dir.join(name), content.as_bytes())?;
    }
    Identity::ALL.into_iter().try_for_each(|identity| write_identity(&home(identity), &authority, identity, None))
}

/// Writes or renews a node's own certificate, and returns its directory.
pub fn write_node_certificate(dir: &Path, node: &Location, lifetime: Duration) -> Result<PathBuf, CertificateError> {
    let dir = std::path::absolute(dir).at("resolve", dir)?;
    let [certificate, key] = AUTHORITY
        .map(|name| dir.join(name))
        .map(|path| fs::read_to_string(&path).if_present("read", &path)?.ok_or(CertificateError::NoAuthority(path)));
    let (authority, home) = (Authority::parse(&certificate?, &key?)?, dir.join("nodes").join(node.as_str()));
    write_identity(&home, &authority, Identity::Node, Some((node, lifetime))).map(|()| home)
}

/// A certificate that is its own authority, and a server that shows it and asks for none.
pub fn self_signed(host: &str) -> Result<(String, Arc<ServerConfig>), Failure> {
    let (mut params, key) = (CertificateParams::new([host.into()])?, KeyPair::generate()?);
    // Several share one bundle, where they are told apart by name.
    params.distinguished_name.push(DnType::CommonName, format!("Berth {}", Digest::of(key.public_key_raw())));
    let certificate = params.self_signed(&key)?;
    let server =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?.with_no_client_auth();
    let mut server =
        server.with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::try_from(key.serialize_der())?)?;
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok((certificate.pem(), server.into()))
}
