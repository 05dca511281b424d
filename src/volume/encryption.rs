//! Whether a volume is encrypted, and the passphrases that a call brings for it.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Bytes, Map, ParameterError, did_you_mean};

pub const ENCRYPTION_KEY: &str = "encryption";
pub const PASSPHRASE_KEY: &str = "passphrase";
pub const PREVIOUS_PASSPHRASE_KEY: &str = "previousPassphrase";
/// In bytes. `cryptsetup` takes no longer one from a keyboard.
const LONGEST_PASSPHRASE: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Encryption {
    #[default]
    None,
    Luks2,
}

impl Encryption {
    const ALL: [Self; 2] = [Self::None, Self::Luks2];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Luks2 => "luks2",
        }
    }

    pub fn is_none(&self) -> bool {
        *self == Self::None
    }

    /// Where in a volume's stored bytes those of its workload begin.
    pub fn data_offset(self) -> Bytes {
        Bytes::mebi(if self.is_none() { 0 } else { 16 })
    }

    /// What capacities are multiples of, where stored sizes are multiples of `step`.
    pub fn capacity_step(self, step: Bytes) -> Bytes {
        if self.is_none() { step } else { step.min(self.data_offset()) }
    }

    /// That of a class or a volume's context. A value that is unknown is left for CreateVolume to refuse.
    pub fn among(parameters: &Map) -> Self {
        parameters.get(ENCRYPTION_KEY).and_then(|value| value.parse().ok()).unwrap_or_default()
    }
}

impl FromStr for Encryption {
    type Err = ParameterError;

    fn from_str(value: &str) -> Result<Self, ParameterError> {
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(value.trim())).ok_or_else(|| {
            let why = format!("the value is unknown{}", did_you_mean(value, Self::ALL.map(Self::name)));
            ParameterError::new(ENCRYPTION_KEY, value, why, "none or luks2")
        })
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The allocator wipes it when it is dropped, as it does the buffers that it came through.
#[derive(Clone, PartialEq)]
pub struct Passphrase(String);

impl Passphrase {
    /// An editor or `echo` adds what is stripped here, and nobody could type it at a prompt.
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        (!text.trim().is_empty()).then(|| Self(text.into()))
    }

    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PassphraseError {
    #[error(
        "the volume is encrypted, and the call has no passphrase; give it as the key \"{PASSPHRASE_KEY}\" of the provisioner's and the node-stage Secret, or with --passphrase-file"
    )]
    Missing,
    #[error("the passphrase is longer than {LONGEST_PASSPHRASE} bytes; choose a shorter one")]
    TooLong,
    #[error(
        "the passphrase is wrong; correct it, or give the one that the volume had last as \"{PREVIOUS_PASSPHRASE_KEY}\""
    )]
    Wrong,
}

/// A call's CSI secrets. They are judged only once a volume needs them.
#[derive(Clone, Debug, Default)]
pub struct Secrets {
    passphrase: Option<Passphrase>,
    previous: Option<Passphrase>,
}

impl Secrets {
    pub fn parse(secrets: &Map) -> Self {
        let find = |wanted: &str| {
            let in_any_case = || Some(secrets.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(wanted))?.1);
            Passphrase::parse(secrets.get(wanted).or_else(in_any_case)?)
        };
        Self { passphrase: find(PASSPHRASE_KEY), previous: find(PREVIOUS_PASSPHRASE_KEY) }
    }

    pub fn passphrase(&self) -> Result<&Passphrase, PassphraseError> {
        if self.passphrase.iter().chain(&self.previous).any(|it| it.0.len() > LONGEST_PASSPHRASE) {
            return Err(PassphraseError::TooLong);
        }
        self.passphrase.as_ref().ok_or(PassphraseError::Missing)
    }

    /// The one to be replaced.
    pub fn previous(&self) -> Option<&Passphrase> {
        self.previous.as_ref().filter(|previous| Some(*previous) != self.passphrase.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(pairs: &[(&str, &str)]) -> Secrets {
        Secrets::parse(&pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect())
    }

    #[test]
    fn a_passphrase_is_what_one_would_type() {
        for (key, saved) in [("passphrase", " a b "), ("Passphrase", " a b \n"), ("passphrase", "\u{feff} a b \r\n")] {
            let given = secrets(&[(key, saved), ("previousPassphrase", " a b \n")]);
            assert_eq!((given.passphrase().unwrap().expose(), given.previous()), (&b" a b "[..], None));
            assert!(!format!("{given:?}").contains("a b"));
        }
        assert_eq!(secrets(&[("passphrase", " \n")]).passphrase(), Err(PassphraseError::Missing));
        assert_eq!(secrets(&[("passphrase", &"x".repeat(513))]).passphrase(), Err(PassphraseError::TooLong));
    }
}
