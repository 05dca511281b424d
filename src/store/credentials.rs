//! The keys of an S3 store, from the standard variables or a file.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use object_store::{
    CredentialProvider, StaticCredentialProvider,
    aws::{AwsCredential, AwsCredentialProvider},
};

use super::Fault;

const KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Without the byte order mark and the white space around it.
pub fn read_text(path: &Path) -> Result<String, Fault> {
    let text = std::fs::read_to_string(path).map_err(|why| Fault::File { path: path.into(), why: why.to_string() })?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}

fn credential([key_id, secret_key, token]: [Option<String>; 3]) -> Option<AwsCredential> {
    // They go into headers, which the library makes unchecked.
    let are_printable = key_id.iter().chain(&token).all(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
    Some(AwsCredential { key_id: key_id.filter(|_| are_printable)?, secret_key: secret_key?, token })
}

/// AWS's credentials file, or the variables one to a line.
fn parse(text: &str, profile: &str) -> Option<AwsCredential> {
    let (mut values, mut counts) = ([None, None, None], true);
    for line in text.lines().map(str::trim) {
        if let Some(section) = line.strip_prefix('[') {
            counts = section.trim_end_matches(']').trim() == profile;
        } else if let Some((key, value)) = line.trim_start_matches("export ").split_once('=').filter(|_| counts)
            && let Some(index) = KEYS.iter().position(|known| known.eq_ignore_ascii_case(key.trim()))
        {
            values[index] = Some(value.trim().trim_matches(['"', '\'']).to_owned()).filter(|value| !value.is_empty());
        }
    }
    credential(values)
}

/// Read for each request, so that keys can be rotated.
#[derive(Debug)]
struct KeyFile(PathBuf);

impl KeyFile {
    fn read(&self) -> Result<AwsCredential, Fault> {
        let profile = variable("AWS_PROFILE").unwrap_or("default".into());
        let why = || format!("it has no aws_access_key_id and aws_secret_access_key for the profile {profile:?}");
        parse(&read_text(&self.0)?, &profile).ok_or_else(|| Fault::File { path: self.0.clone(), why: why() })
    }
}

#[tonic::async_trait]
impl CredentialProvider for KeyFile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.read().map(Arc::new).map_err(|fault| object_store::Error::Generic { store: "S3", source: fault.into() })
    }
}

pub fn from_file(path: &Path) -> Result<AwsCredentialProvider, Fault> {
    let file = KeyFile(path.into());
    file.read().map(|_| Arc::new(file) as _)
}

/// With none it refuses, where the library would ask the cloud's metadata address.
pub fn from_variables() -> Result<AwsCredentialProvider, Fault> {
    match (credential(KEYS.map(variable)), variable("AWS_SHARED_CREDENTIALS_FILE")) {
        (Some(keys), _) => Ok(Arc::new(StaticCredentialProvider::new(keys))),
        (None, Some(path)) => from_file(path.as_ref()),
        (None, None) => Err(Fault::NoKeys),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_keys_of_its_profile_however_it_is_written() {
        let keys = |text: &str| parse(text, "default").map(|it| (it.key_id, it.secret_key));
        for text in [
            "[other]\naws_access_key_id=no\n[default]\r\n aws_access_key_id = id \r\naws_secret_access_key = a/b=\r\n",
            "export AWS_ACCESS_KEY_ID=\"id\"\n# AWS_ACCESS_KEY_ID=old\nAWS_SECRET_ACCESS_KEY=a/b=",
        ] {
            assert_eq!(keys(text), Some(("id".into(), "a/b=".into())), "{text}");
        }
        assert_eq!(keys("[other]\naws_access_key_id=id\naws_secret_access_key=key"), None);
    }
}
