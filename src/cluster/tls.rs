//! A process's certificates and whom it trusts: from files, from the controllers' authority, or from both.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::CertifiedKey,
};

use super::{
    Authority, Failure, Identity, Particulars,
    handshake::{AnyServer, Choice, Held, TRUSTS_AUTHORITY},
};
use crate::{
    linux::{Doing, SysError},
    volume::Location,
};

pub const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{0}; --tls-dir takes one identity's directory, as written by `berth certs`")]
    Unreadable(#[from] SysError),
    #[error("{0:?} holds no usable PEM")]
    Malformed(PathBuf),
    #[error("the certificate and key in {0:?} cannot be used: {1}")]
    Unusable(PathBuf, String),
    #[error("no authority is known yet; the controllers publish theirs once they reach the Kubernetes API")]
    NoAuthority,
    #[error("cannot set up TLS: {0}")]
    Other(#[from] Failure),
}

#[derive(Clone)]
pub struct Configs {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
    /// Takes any server, to give an agent its first certificate. The agent's token then says who it is.
    pub(super) trusting_client: Arc<ClientConfig>,
}

/// Where credentials come from.
#[derive(Default)]
pub struct Sources {
    pub dir: Option<PathBuf>,
    /// Whether the controllers' authority issues a certificate too. Then `dir` may be empty.
    pub is_issued: bool,
    /// Where an agent finds that authority's certificate, once it is published.
    pub authority_file: Option<PathBuf>,
}

#[derive(Clone, Default, PartialEq)]
struct Read {
    files: Option<[Vec<u8>; 3]>,
    authority: Vec<u8>,
}

#[derive(Clone, Default)]
struct State {
    /// What was last usable.
    read: Read,
    /// With the time to renew it.
    issued: Option<(Held, SystemTime)>,
    from_files: Option<Held>,
    /// `None` while nobody is trusted.
    configs: Option<Configs>,
}

pub struct Credentials {
    pub identity: Identity,
    sources: Sources,
    /// That of the issued certificates. It never leaves this process.
    key: KeyPair,
    state: Mutex<State>,
    /// Usable or not.
    last_read: Mutex<Read>,
}

pub(super) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and a large C build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(pem: &[u8], path: PathBuf) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or(TlsError::Malformed(path))
}

fn hold(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Held, Failure> {
    let particulars = chain.first().and_then(Particulars::of).ok_or("it is no X.509 certificate")?;
    Ok(Held { key: CertifiedKey::from_der(chain, key, &provider())?.into(), particulars })
}

impl Sources {
    fn read(&self) -> Result<Read, SysError> {
        let read = |path: &Path| fs::read(path).at("read", path);
        let dir = self.dir.as_ref().filter(|dir| !self.is_issued || FILES.iter().any(|name| dir.join(name).exists()));
        let files = dir.map(|dir| {
            let [ca, certificate, key] = FILES.map(|name| read(&dir.join(name)));
            Ok([ca?, certificate?, key?])
        });
        let authority = self.authority_file.as_ref().map(|path| fs::read(path).if_present("read", path));
        Ok(Read { files: files.transpose()?, authority: authority.transpose()?.flatten().unwrap_or_default() })
    }
}

impl Credentials {
    pub fn load(identity: Identity, sources: Sources) -> Result<Arc<Self>, TlsError> {
        let (key, (state, last_read)) = (KeyPair::generate().map_err(Failure::from)?, Default::default());
        let credentials = Self { identity, sources, key, state, last_read };
        credentials.reload().map(|()| credentials.into())
    }

    /// What the files say now. While they are half replaced, what they said before.
    pub async fn current(self: &Arc<Self>) -> Result<Configs, TlsError> {
        let credentials = self.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || credentials.reload()).await {
            tracing::warn!(%error, "keeping the earlier certificates");
        }
        self.state.lock().configs.clone().ok_or(TlsError::NoAuthority)
    }

    fn reload(&self) -> Result<(), TlsError> {
        let mut last_read = self.last_read.lock();
        let Read { files, authority } = self.sources.read()?;
        if (&files, &authority) == (&last_read.files, &last_read.authority) {
            return Ok(());
        }
        *last_read = Read { files: files.clone(), authority: authority.clone() };
        self.change(|state| {
            state.read.files = files;
            self.sources.authority_file.iter().for_each(|_| state.read.authority.clone_from(&authority));
        })?;
        tracing::info!(identity = ?self.identity, "read the certificates");
        Ok(())
    }

    /// All or nothing. Connections that are open stay as they are.
    fn change(&self, edit: impl FnOnce(&mut State)) -> Result<(), TlsError> {
        let mut current = self.state.lock();
        let (mut state, mut roots) = (current.clone(), RootCertStore::empty());
        edit(&mut state);
        let mut trust = |pem, path: PathBuf| {
            let added = certificates(pem, path.clone())?.into_iter().try_for_each(|root| roots.add(root));
            added.map_err(|_| TlsError::Malformed(path))
        };
        if !state.read.authority.is_empty() {
            trust(&state.read.authority, self.sources.authority_file.clone().unwrap_or_default())?;
        }
        state.from_files = None;
        if let Some((dir, [ca, certificate, key])) = self.sources.dir.as_ref().zip(state.read.files.as_ref()) {
            trust(ca, dir.join(FILES[0]))?;
            let chain = certificates(certificate, dir.join(FILES[1]))?;
            let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::Malformed(dir.join(FILES[2])))?;
            if !chain.first().is_some_and(|first| self.identity.is_named_in(first)) {
                tracing::error!(
                    ?dir,
                    "the certificate is not for {}, so peers will refuse it",
                    self.identity.dns_name()
                );
            }
            state.from_files = Some(hold(chain, key).map_err(|why| TlsError::Unusable(dir.clone(), why.to_string()))?);
        }
        state.configs = (!roots.is_empty()).then(|| self.configure(&state, roots.into())).transpose()?;
        *current = state;
        Ok(())
    }

    fn with_own_key(&self, certificate: CertificateDer<'static>) -> Result<Held, Failure> {
        hold(vec![certificate], self.key.serialize_der().try_into()?)
    }

    fn configure(&self, state: &State, roots: Arc<RootCertStore>) -> Result<Configs, Failure> {
        let unsigned = || self.with_own_key(CertificateParams::default().self_signed(&self.key)?.into());
        // Whoever is shown it may then count on being trusted with their own.
        let issued = state.issued.clone().map(|(held, _)| held).filter(|_| !state.read.authority.is_empty());
        let fallback = state.from_files.clone().or(issued.clone()).map_or_else(unsigned, Ok)?;
        let (choice, provider, tls13) = (Arc::new(Choice { issued, fallback }), provider(), [&rustls::version::TLS13]);

        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&tls13)?;
        let mut server = server.with_client_cert_verifier(verifier).with_cert_resolver(choice.clone());
        server.alpn_protocols = vec![b"h2".into()];
        // A resumed session would skip the check of a certificate that has expired since.
        server.send_tls13_tickets = 0;

        let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&tls13)?;
        let mut client = client.with_root_certificates(roots).with_client_cert_resolver(choice);
        client.alpn_protocols.clone_from(&server.alpn_protocols);
        client.alpn_protocols.extend((!state.read.authority.is_empty()).then(|| TRUSTS_AUTHORITY.into()));
        let mut trusting_client = client.clone();
        trusting_client.dangerous().set_certificate_verifier(Arc::new(AnyServer(provider)));
        Ok(Configs { server: server.into(), client: client.into(), trusting_client: trusting_client.into() })
    }

    /// Whether it needs a certificate from the authority of this name. It is renewed after a third of its life.
    fn is_due(&self, authority: &[u8]) -> bool {
        let is_fresh = |(held, due): &(Held, _)| held.particulars.issuer == authority && SystemTime::now() < *due;
        !self.state.lock().issued.as_ref().is_some_and(is_fresh)
    }

    /// An agent's request for a certificate, in DER, if one is due.
    pub fn signing_request(&self, authority: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        let request = || CertificateParams::default().serialize_request(&self.key).map(|it| it.der().to_vec());
        Ok(self.is_due(authority).then(request).transpose()?)
    }

    /// Takes a certificate for its own key, its identity and `node`.
    pub fn install(&self, certificate: Vec<u8>, node: Option<&Location>) -> Result<(), Failure> {
        let certificate = CertificateDer::from(certificate);
        let (is_named, held) = (self.identity.is_named_in(&certificate), self.with_own_key(certificate)?);
        if !is_named || held.particulars.node.as_ref() != node {
            return Err("the certificate is another's".into());
        }
        let due = SystemTime::now() + held.particulars.time_left() / 3;
        Ok(self.change(|state| state.issued = Some((held, due)))?)
    }

    /// For a controller: trusts the authority, and has it sign a certificate when one is due.
    pub fn renew_from(&self, authority: &Authority, lifetime: Duration) -> Result<(), Failure> {
        if self.is_due(&authority.name) {
            self.change(|state| state.read.authority = authority.certificate.clone().into())?;
            self.install(authority.sign(&self.key, self.identity, None, Some(lifetime))?.der().to_vec(), None)?;
        }
        Ok(())
    }

    /// The certificate that was issued, and the one in its files.
    pub fn held(&self) -> [Option<Particulars>; 2] {
        let state = self.state.lock();
        [state.issued.as_ref().map(|(held, _)| held), state.from_files.as_ref()].map(|it| Some(it?.particulars.clone()))
    }
}
