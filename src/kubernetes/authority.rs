//! Keeps the controllers' authority in a Secret and its certificate in a ConfigMap, and reviews agents' tokens.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    core::v1::{ConfigMap, Node, Secret},
};
use kube::{Api, Client, api::ObjectMeta};
use parking_lot::Mutex;

use super::{MetadataService, api};
use crate::{
    cluster::{Authority, Credentials, Failure, Registrar},
    volume::Location,
};

const CERTIFICATE: &str = "ca.crt";
const KEY: &str = "ca.key";
const CHECK_PAUSE: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const FIRST_WAIT: Duration = Duration::from_secs(2);

pub struct AuthorityOptions {
    /// Of the Secret and the ConfigMap.
    pub name: String,
    pub namespace: String,
    /// The agents' service account, in that namespace.
    pub account: String,
    /// That of their tokens, which nothing else accepts.
    pub audience: String,
    pub lifetime: Duration,
    pub metadata: Option<MetadataService>,
}

pub struct Keeper {
    client: Client,
    options: AuthorityOptions,
    credentials: Arc<Credentials>,
    authority: Mutex<Option<Arc<Authority>>>,
}

impl Keeper {
    /// Waits a moment for the authority. While the API fails, the last one serves.
    pub async fn start(client: Client, options: AuthorityOptions, credentials: Arc<Credentials>) -> Arc<Self> {
        let keeper = Arc::new(Self { client, options, credentials, authority: Mutex::default() });
        let _ = tokio::time::timeout(FIRST_WAIT, keeper.keep()).await;
        tokio::spawn(keeper.clone().run());
        keeper
    }

    async fn run(self: Arc<Self>) {
        loop {
            let kept = self.keep().await.inspect_err(|error| tracing::warn!(%error, "cannot keep the authority"));
            tokio::time::sleep(if kept.is_ok() { CHECK_PAUSE.min(self.options.lifetime / 10) } else { RETRY_PAUSE })
                .await;
        }
    }

    fn metadata(&self) -> ObjectMeta {
        ObjectMeta { name: Some(self.options.name.clone()), ..Default::default() }
    }

    async fn keep(&self) -> Result<(), Failure> {
        let read = self.read_or_create().await.map(Arc::new);
        if let Some(authority) = read.as_ref().ok().cloned().or_else(|| self.authority()) {
            self.credentials.renew_from(&authority, self.options.lifetime)?;
            *self.authority.lock() = Some(authority);
        }
        let authority = read?;
        self.publish(&authority.certificate).await?;
        let Some(service) = &self.options.metadata else { return Ok(()) };
        service.keep(&self.client, &authority).await
    }

    /// Of two controllers that create it at once, one is refused, and reads the other's next time.
    async fn read_or_create(&self) -> Result<Authority, Failure> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), &self.options.namespace);
        let Some(secret) = api::ask(secrets.get_opt(&self.options.name)).await? else {
            let authority = Authority::generate()?;
            let data = [(CERTIFICATE.into(), authority.certificate.clone()), (KEY.into(), authority.key())];
            let secret = Secret { metadata: self.metadata(), string_data: Some(data.into()), ..Default::default() };
            api::ask(secrets.create(&Default::default(), &secret)).await?;
            tracing::info!(secret = self.options.name, "made a new authority");
            return Ok(authority);
        };
        let text = |key| {
            let found = secret.data.as_ref().and_then(|data| str::from_utf8(&data.get(key)?.0).ok());
            found.ok_or_else(|| format!("the Secret {} has no {key}; delete it to get a new one", self.options.name))
        };
        Ok(Authority::parse(text(CERTIFICATE)?, text(KEY)?)?)
    }

    async fn publish(&self, certificate: &str) -> Result<(), Failure> {
        let (maps, name) =
            (Api::<ConfigMap>::namespaced(self.client.clone(), &self.options.namespace), &self.options.name);
        let data = Some([(CERTIFICATE.into(), certificate.into())].into());
        match api::ask(maps.get_opt(name)).await? {
            Some(map) if map.data == data => return Ok(()),
            Some(map) => api::ask(maps.replace(name, &Default::default(), &ConfigMap { data, ..map })).await?,
            None => {
                let map = ConfigMap { metadata: self.metadata(), data, ..Default::default() };
                api::ask(maps.create(&Default::default(), &map)).await?
            }
        };
        tracing::info!(config_map = name, "published the authority's certificate");
        Ok(())
    }

    async fn review(&self, token: &str) -> Result<Location, Failure> {
        let AuthorityOptions { namespace, account, audience, .. } = &self.options;
        let spec = TokenReviewSpec { audiences: Some(vec![audience.clone()]), token: Some(token.into()) };
        let (reviews, review) = (Api::all(self.client.clone()), TokenReview { spec, ..Default::default() });
        let status = api::ask(reviews.create(&Default::default(), &review)).await?.status.unwrap_or_default();
        if status.authenticated != Some(true) || !status.audiences.is_some_and(|all| all.contains(audience)) {
            return Err(format!("its token is not valid for {audience}").into());
        }
        let user = status.user.unwrap_or_default();
        if user.username != Some(format!("system:serviceaccount:{namespace}:{account}")) {
            return Err(format!("its token is not that of the service account {account}").into());
        }
        let extra = |key: &str| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first();
        let node = extra("pod-name").and(extra("node-name")).ok_or("its token is bound to no pod on a node")?;
        // A token stays valid when the Node that it names has gone.
        match api::ask(Api::<Node>::all(self.client.clone()).get_metadata_opt(node)).await? {
            Some(_) => Ok(Location::of(node)),
            None => Err(format!("there is no Node {node}").into()),
        }
    }
}

impl Registrar for Keeper {
    fn authority(&self) -> Option<Arc<Authority>> {
        self.authority.lock().clone()
    }

    fn lifetime(&self) -> Duration {
        self.options.lifetime
    }

    fn node_of<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<Location, Failure>> {
        Box::pin(self.review(token))
    }
}
