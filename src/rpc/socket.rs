//! The Unix socket that CSI is served on.

use std::{
    fmt, fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    str::FromStr,
};

use nix::{
    errno::Errno,
    sys::stat::{Mode, fchmod},
};
use tokio::net::UnixSocket;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Server};

use crate::linux::{Doing, SysError, durable};

const LONGEST_PATH: usize = 107;
const BACKLOG: u32 = 1024;

#[derive(Clone, Debug)]
pub struct Endpoint(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("an endpoint is a Unix socket, written as unix://PATH")]
    Scheme,
    #[error("a socket's path has at most {LONGEST_PATH} bytes")]
    TooLong,
    #[error("another process is serving {0}")]
    InUse(Endpoint),
    #[error("{0:?} exists and is not a socket")]
    NotASocket(PathBuf),
    #[error(transparent)]
    System(#[from] SysError),
    #[error("cannot serve: {0}")]
    Transport(#[from] tonic::transport::Error),
}

impl FromStr for Endpoint {
    type Err = SocketError;

    fn from_str(text: &str) -> Result<Self, SocketError> {
        let path =
            text.strip_prefix("unix://").or(text.strip_prefix("unix:")).or(text.starts_with('/').then_some(text));
        match path {
            None | Some("") => Err(SocketError::Scheme),
            Some(path) if path.len() > LONGEST_PATH => Err(SocketError::TooLong),
            Some(path) => Ok(Self(path.into())),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unix://{}", self.0.display())
    }
}

impl Endpoint {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Serves until `stop`, and then until the open connections end.
    pub async fn serve(&self, routes: Routes, stop: CancellationToken) -> Result<(), SocketError> {
        let path = self.path();
        self.clear()?;
        let socket = UnixSocket::new_stream().at("create", path)?;
        // Set before binding, so that the socket is never open to others.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR).at("protect", path)?;
        socket.bind(path).at("bind", path)?;
        let listener = UnixListenerStream::new(socket.listen(BACKLOG).at("listen on", path)?);
        let inode = || fs::symlink_metadata(path).ok().map(|meta| meta.ino());
        let ours = inode();
        tracing::info!(endpoint = %self, version = env!("CARGO_PKG_VERSION"), "serving");
        let stopped = async {
            stop.cancelled().await;
            if inode() == ours {
                let _ = fs::remove_file(path);
            }
        };
        Ok(Server::builder().add_routes(routes).serve_with_incoming_shutdown(listener, stopped).await?)
    }

    /// Removes the socket of a process that died, and nothing else.
    fn clear(&self) -> Result<(), SocketError> {
        let path = self.path();
        let Some(meta) = fs::symlink_metadata(path).if_present("inspect", path)? else {
            let absolute = std::path::absolute(path).at("resolve", path)?;
            return Ok(absolute.parent().map_or(Ok(()), durable::create_dir)?);
        };
        if !meta.file_type().is_socket() {
            return Err(SocketError::NotASocket(path.into()));
        }
        match std::os::unix::net::UnixStream::connect(path).at("probe", path) {
            Ok(_) => Err(SocketError::InUse(self.clone())),
            Err(error) if error.is(Errno::ECONNREFUSED) => Ok(fs::remove_file(path).at("remove", path)?),
            Err(error) => Err(error.into()),
        }
    }
}
