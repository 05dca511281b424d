//! A prefix in an S3 bucket, and what its errors mean.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use object_store::{
    BackoffConfig, Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};

use super::{
    Fault,
    credentials::{self, read_text, variable},
    objects::{Listed, expect_small},
    spec::{Credentials, S3Spec, parse_endpoint},
};
use crate::volume::Quoted;

/// Jobs try again for ever, so this only bridges a hiccup.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_secs(1), base: 2.0 },
    max_retries: 8,
    retry_timeout: Duration::from_secs(10),
};
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets a backup's requests through a line of 1 Mbit/s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(150);

pub struct S3 {
    client: AmazonS3,
    prefix: Path,
}

impl S3 {
    pub fn new(spec: &S3Spec) -> Result<Self, Fault> {
        #[allow(deprecated, reason = "as for the cluster's own TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let from_variable = || variable("AWS_ENDPOINT_URL_S3").or(variable("AWS_ENDPOINT_URL"));
        let endpoint = spec.endpoint.clone().map(Ok).or_else(|| from_variable().map(|text| parse_endpoint(&text)));
        let endpoint = endpoint.transpose().map_err(|why| Fault::Refused(format!("AWS_ENDPOINT_URL, as its {why}")))?;
        let is_plain = endpoint.as_ref().is_some_and(|url| url.scheme() == "http");
        let mut options = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_no_system_certificates(is_plain && spec.credentials != Credentials::Instance)
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_timeout(REQUEST_TIMEOUT);
        if let Some(path) = spec.ca_file.clone().or(variable("AWS_CA_BUNDLE").map(Into::into)) {
            let found = Certificate::from_pem_bundle(read_text(&path)?.as_bytes()).ok().filter(|all| !all.is_empty());
            let found = found.ok_or(Fault::File { path, why: "it holds no PEM certificate".into() })?;
            options = found.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        let mut builder = match &spec.credentials {
            Credentials::Variables => AmazonS3Builder::new().with_credentials(credentials::from_variables()?),
            Credentials::File(path) => AmazonS3Builder::new().with_credentials(credentials::from_file(path)?),
            Credentials::Instance => AmazonS3Builder::from_env(),
        };
        if let Some(region) = spec.region.clone().or(variable("AWS_REGION")).or(variable("AWS_DEFAULT_REGION")) {
            builder = builder.with_region(region);
        }
        if let Some(url) = endpoint {
            builder = builder.with_config(object_store::aws::AmazonS3ConfigKey::S3Endpoint, url);
        }
        let builder = builder.with_bucket_name(&spec.bucket).with_client_options(options).with_retry(RETRIES);
        Ok(Self { client: builder.build().map_err(fault)?, prefix: Path::parse(&spec.prefix).unwrap_or_default() })
    }

    fn path(&self, key: &str) -> Path {
        key.split('/').fold(self.prefix.clone(), Path::join)
    }

    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        self.client.put(&self.path(key), bytes.into()).await.map(drop).map_err(fault)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let Some(found) = unless_absent(self.client.get(&self.path(key)).await)? else { return Ok(None) };
        expect_small(key, found.meta.size)?;
        Ok(Some(found.bytes().await.map_err(fault)?.into()))
    }

    pub async fn list(&self, prefix: &str) -> Result<Vec<Listed>, Fault> {
        let found = self.client.list_with_delimiter(Some(&self.path(prefix))).await.map_err(fault)?;
        let dirs = found.common_prefixes.into_iter().map(|path| (path, std::time::UNIX_EPOCH, None));
        let objects = found.objects.into_iter().map(|it| (it.location, it.last_modified.into(), it.e_tag));
        let named = |(path, modified, tag): (Path, _, _)| Some(Listed { name: path.filename()?.into(), modified, tag });
        Ok(dirs.chain(objects).filter_map(named).collect())
    }

    pub async fn delete(&self, keys: Vec<String>) -> Result<(), Fault> {
        let paths: Vec<_> = keys.iter().map(|key| Ok(self.path(key))).collect();
        let mut outcomes = self.client.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            unless_absent(outcome)?;
        }
        Ok(())
    }
}

/// Only S3's own word counts: a missing bucket and a proxy's page have the same status.
fn unless_absent<T>(outcome: object_store::Result<T>) -> Result<Option<T>, Fault> {
    match outcome {
        Err(error) if element(&error.to_string(), "Code") == Some("NoSuchKey") => Ok(None),
        other => other.map(Some).map_err(fault),
    }
}

fn element<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("<{name}>"))?.1.split_once(&format!("</{name}>"))?.0)
}

/// An answer's body can repeat the key's id and the session token, so only its code is passed on.
fn fault(error: object_store::Error) -> Fault {
    let text = error.to_string();
    let cause = crate::causes::deepest(&error).to_string();
    let status = text.split_once("status code: ").and_then(|(_, rest)| rest.split(':').next());
    let Some(code) = element(&text, "Code").or(status) else {
        return if cause.contains("certificate") {
            Fault::Refused(format!("its certificate is not trusted ({cause}); give its authority as caFile=PATH"))
        } else if cause.contains("region") {
            Fault::Refused("its bucket is in another region; give that as region=R".into())
        } else {
            Fault::Unavailable(format!("it cannot be reached: {}", cause.split('<').next().unwrap_or_default()))
        };
    };
    let why = match code {
        "NoSuchBucket" => "there is no such bucket; make it, or correct its name",
        "InvalidAccessKeyId" => "it does not know the access key; correct the keys",
        "SignatureDoesNotMatch" => "the secret key is wrong; correct the keys",
        "ExpiredToken" | "InvalidToken" | "InvalidTokenId" => "the session token is no longer valid; renew the keys",
        "RequestTimeTooSkewed" => "its clock and this machine's are too far apart; set the clock",
        "AuthorizationHeaderMalformed" | "PermanentRedirect" => {
            "its bucket is in another region; give that as region=R"
        }
        _ if code.contains("Quota") || status.is_some_and(|status| status.starts_with("507")) => {
            "it is full; free space there"
        }
        _ if code == "AccessDenied" || status.is_some_and(|status| status.starts_with("403")) => {
            "access is denied; check the keys, and let them get, put, list and delete under the prefix"
        }
        _ => return Fault::Unavailable(format!("it answers {}", Quoted(code))),
    };
    Fault::Refused(format!("{why} ({})", code.escape_debug()))
}
