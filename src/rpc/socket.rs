//! The Unix socket that CSI is served on, and the port that `kubectl berth` forwards to.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::PathBuf,
};

use nix::{
    errno::Errno,
    sys::stat::{Mode, fchmod},
};
use tokio::net::{TcpListener, UnixSocket};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};

use crate::{
    endpoint::Endpoint,
    linux::{Doing, SysError, durable},
};

const BACKLOG: u32 = 1024;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another process is serving {0}")]
    InUse(Endpoint),
    #[error("{0:?} exists and is not a socket")]
    NotASocket(PathBuf),
    #[error(transparent)]
    System(#[from] SysError),
    #[error("cannot serve: {0}")]
    Transport(#[from] tonic::transport::Error),
}

impl Endpoint {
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

/// With no authentication, so only what is in the pod, or may forward a port to it, must reach the listener.
pub async fn serve_on_loopback(listener: TcpListener, routes: Routes) {
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    if let Err(error) = Server::builder().add_routes(routes).serve_with_incoming(incoming).await {
        tracing::error!(%error, "`kubectl berth` is no longer served");
    }
}
