//! The flags that give an encrypted volume's passphrase.

use std::path::PathBuf;

use clap::Args;

use super::Outcome;
use crate::{
    proto::berth,
    volume::{Map, PASSPHRASE_KEY, PREVIOUS_PASSPHRASE_KEY},
};

/// The specification's bound on a call's secrets.
const LARGEST_FILE: u64 = 4096;

#[derive(Args)]
pub struct PassphraseArgs {
    /// The file with an encrypted volume's passphrase, or /dev/stdin
    #[arg(long, value_name = "PATH")]
    passphrase_file: Option<PathBuf>,
    /// The file with the passphrase that it had before, which is then replaced
    #[arg(long, value_name = "PATH", requires = "passphrase_file")]
    previous_passphrase_file: Option<PathBuf>,
}

impl PassphraseArgs {
    pub fn secrets(&self) -> Outcome<Map> {
        let files =
            [(PASSPHRASE_KEY, &self.passphrase_file), (PREVIOUS_PASSPHRASE_KEY, &self.previous_passphrase_file)];
        let read = |(key, path): (&str, &PathBuf)| {
            let file = std::fs::File::open(path).map(|file| std::io::Read::take(file, LARGEST_FILE));
            Ok((
                key.into(),
                file.and_then(std::io::read_to_string).map_err(super::failed_to("read a passphrase from", path))?,
            ))
        };
        files.into_iter().filter_map(|(key, path)| Some((key, path.as_ref()?))).map(read).collect()
    }
}

pub fn is_encrypted(volume: &berth::Volume) -> bool {
    volume.needs.is_some_and(|needs| needs.luks2)
}
