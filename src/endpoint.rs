//! The address of a server's Unix socket.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

pub const DEFAULT_ENDPOINT: &str = "unix:///run/berth/csi.sock";
const LONGEST_PATH: usize = 107;

#[derive(Clone, Debug)]
pub struct Endpoint(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum BadEndpoint {
    #[error("an endpoint is a Unix socket, written as unix://PATH")]
    Scheme,
    #[error("a socket's path has at most {LONGEST_PATH} bytes")]
    TooLong,
}

impl FromStr for Endpoint {
    type Err = BadEndpoint;

    fn from_str(text: &str) -> Result<Self, BadEndpoint> {
        let path =
            text.strip_prefix("unix://").or(text.strip_prefix("unix:")).or(text.starts_with('/').then_some(text));
        match path {
            None | Some("") => Err(BadEndpoint::Scheme),
            Some(path) if path.len() > LONGEST_PATH => Err(BadEndpoint::TooLong),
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
}
