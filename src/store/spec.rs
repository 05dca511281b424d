//! A store as `--store` or the configuration file names it.

use std::{fmt, path::PathBuf, str::FromStr};

use reqwest::Url;

use crate::volume::{Map, ParameterError, Quoted, StoreName, did_you_mean};

const S3_OPTIONS: [&str; 6] = ["passphraseFile", "endpoint", "region", "credentials", "credentialsFile", "caFile"];

#[derive(Clone, Debug, PartialEq)]
pub struct StoreSpec {
    pub name: StoreName,
    pub place: Place,
    pub passphrase_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    S3(Box<S3Spec>),
    Dir(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct S3Spec {
    pub bucket: String,
    /// With no slash at either end.
    pub prefix: String,
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub credentials: Credentials,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Credentials {
    #[default]
    Variables,
    File(PathBuf),
    Instance,
}

/// None quotes a URL or the value of an unknown option, where someone may have put a key.
#[derive(Debug, thiserror::Error)]
pub enum BadStoreSpec {
    #[error("write a store as NAME=s3://BUCKET/PREFIX or NAME=dir:PATH, then its options as ,KEY=VALUE")]
    Form,
    #[error("a store needs a name, and either url: s3://BUCKET/PREFIX or dir: PATH")]
    Entry,
    #[error(transparent)]
    Name(#[from] ParameterError),
    #[error("the option {} is unknown{}; accepted: {}", Quoted(.0), did_you_mean(.0, .1.iter().copied()), .1.join(", "))]
    Option(String, &'static [&'static str]),
    #[error("{0}: {1}")]
    Value(&'static str, &'static str),
}

fn is_made_of(text: &str, more: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
}

pub fn parse_endpoint(text: &str) -> Result<Url, BadStoreSpec> {
    if !is_made_of(text, "-._~:/[]") {
        return Err(BadStoreSpec::Value("endpoint", "it must hold no user, password, query or unusual character"));
    }
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or(BadStoreSpec::Value("endpoint", "write it as https://HOST or http://HOST:PORT"))
}

impl Place {
    fn parse(text: &str) -> Result<Self, BadStoreSpec> {
        let (scheme, rest) = text.trim().split_once(':').ok_or(BadStoreSpec::Form)?;
        match (scheme.trim().to_lowercase().as_str(), rest.trim()) {
            ("dir", path) if !path.is_empty() => Ok(Self::Dir(path.into())),
            ("s3", rest) => {
                let mut parts = rest.strip_prefix("//").ok_or(BadStoreSpec::Form)?.split('/');
                let bucket = parts.next().filter(|bucket| is_made_of(bucket, ".-_"));
                let bucket = bucket.ok_or(BadStoreSpec::Value("bucket", "use letters, digits, '.', '-' and '_'"))?;
                let prefix = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
                object_store::path::Path::parse(&prefix)
                    .map_err(|_| BadStoreSpec::Value("prefix", "it must hold no '.', '..' or control character"))?;
                Ok(Self::S3(S3Spec { bucket: bucket.into(), prefix, ..S3Spec::default() }.into()))
            }
            _ => Err(BadStoreSpec::Form),
        }
    }
}

impl StoreSpec {
    fn new(name: &str, place: &str) -> Result<Self, BadStoreSpec> {
        let place = Place::parse(place)?;
        Ok(Self { name: StoreName::parse("store", name)?, place, passphrase_file: None })
    }

    /// An entry under `stores`.
    pub fn from_entry(mut entry: Map) -> Result<Self, BadStoreSpec> {
        let (name, url, dir) = (entry.remove("name"), entry.remove("url"), entry.remove("dir"));
        let place = url.xor(dir.map(|path| format!("dir:{path}"))).filter(|it| !matches!(it.trim(), "" | "dir:"));
        let mut spec = name.zip(place).map_or(Err(BadStoreSpec::Entry), |(name, place)| Self::new(&name, &place))?;
        entry.iter().try_for_each(|(key, value)| spec.set(key, value.trim())).map(|()| spec)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), BadStoreSpec> {
        let known = if matches!(self.place, Place::S3(_)) { &S3_OPTIONS[..] } else { &S3_OPTIONS[..1] };
        let key =
            *known.iter().find(|it| it.eq_ignore_ascii_case(key)).ok_or(BadStoreSpec::Option(key.into(), known))?;
        let refuse = |why| Err(BadStoreSpec::Value(key, why));
        match (key, &mut self.place) {
            _ if value.is_empty() => return refuse("it has no value"),
            ("credentials" | "credentialsFile", Place::S3(s3)) if s3.credentials != Credentials::Variables => {
                return refuse("give only one of credentials and credentialsFile");
            }
            ("credentials", _) if !value.eq_ignore_ascii_case("instance") => {
                return refuse("the one value is instance; give a file of keys as credentialsFile");
            }
            ("region", _) if !is_made_of(value, "-_.") => return refuse("write it as in eu-west-1"),
            ("credentials", Place::S3(s3)) => s3.credentials = Credentials::Instance,
            ("credentialsFile", Place::S3(s3)) => s3.credentials = Credentials::File(value.into()),
            ("endpoint", Place::S3(s3)) => s3.endpoint = Some(parse_endpoint(value)?),
            ("region", Place::S3(s3)) => s3.region = Some(value.into()),
            ("caFile", Place::S3(s3)) => s3.ca_file = Some(value.into()),
            _ => self.passphrase_file = Some(value.into()),
        }
        Ok(())
    }
}

impl FromStr for StoreSpec {
    type Err = BadStoreSpec;

    fn from_str(text: &str) -> Result<Self, BadStoreSpec> {
        let mut pairs = text.split(',').filter(|part| !part.trim().is_empty()).map(|part| part.split_once('='));
        let (name, place) = pairs.next().flatten().ok_or(BadStoreSpec::Form)?;
        let mut spec = Self::new(name, place)?;
        for pair in pairs {
            let (key, value) = pair.ok_or(BadStoreSpec::Form)?;
            spec.set(key.trim(), value.trim())?;
        }
        Ok(spec)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3(s3) => write!(f, "s3://{}/{}", s3.bucket, s3.prefix),
            Self::Dir(path) => write!(f, "dir:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_as_people_type_it_and_an_entry_mean_the_same() {
        let entry = [("name", "far"), ("url", "s3://b/p/q"), ("endpoint", "http://s3:9000"), ("passphraseFile", "/p")];
        let entry = StoreSpec::from_entry(entry.map(|(key, value)| (key.into(), value.into())).into()).unwrap();
        let typed = " far = S3://b//p/q/ , Endpoint = HTTP://s3:9000/, passphrasefile=/p,";
        assert_eq!(typed.parse::<StoreSpec>().unwrap(), entry);
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_repeated() {
        for (text, cause) in [
            ("s3://b/p", "NAME=s3://"),
            ("a=s3://key:SECRET@b/p", "bucket"),
            ("a=s3://b/../p", "prefix"),
            ("a=s3://b,endpoint=s3:9000", "https://HOST"),
            ("a=s3://b,endpoint=https://key:SECRET@s3", "no user"),
            ("a=s3://b,passphrase=SECRET", "passphraseFile"),
            ("a=s3://b,credentials=SECRET", "credentialsFile"),
            ("a=s3://b,credentials=instance,credentialsFile=/k", "only one"),
            ("a=s3://b,passphraseFile=", "no value"),
            ("a=dir:/mnt,region=eu", "unknown"),
            ("a/b=dir:/mnt", "a store's name"),
        ] {
            let message = text.parse::<StoreSpec>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("SECRET"), "{text}: {message}");
        }
    }
}
