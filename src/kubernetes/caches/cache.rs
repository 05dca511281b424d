//! The few fields that Berth needs of every object of a kind, kept up to date by a watch.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Debug,
    pin::pin,
    sync::Arc,
};

use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio_stream::StreamExt;

pub trait Slim: Sized + Send + Sync + 'static {
    type Full: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static;

    fn of(full: Self::Full) -> Self;
    /// What else it is looked up by.
    fn aliases(&self) -> Vec<String> {
        Vec::new()
    }
    fn is_of_interest(&self) -> bool {
        true
    }
}

/// `NAMESPACE/NAME`, with an empty namespace for what has none.
pub fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

struct Store<T> {
    by_key: HashMap<String, Arc<T>>,
    /// Each alias with a key.
    aliases: BTreeSet<(String, String)>,
}

impl<T: Slim> Store<T> {
    fn new() -> Self {
        Self { by_key: HashMap::new(), aliases: BTreeSet::new() }
    }

    fn put(&mut self, full: T::Full, exists: bool) {
        let key = key(&full.namespace().unwrap_or_default(), &full.name_any());
        for alias in self.by_key.remove(&key).map(|old| old.aliases()).unwrap_or_default() {
            self.aliases.remove(&(alias, key.clone()));
        }
        if let Some(new) = exists.then(|| T::of(full)).filter(T::is_of_interest) {
            self.aliases.extend(new.aliases().into_iter().map(|alias| (alias, key.clone())));
            self.by_key.insert(key, Arc::new(new));
        }
    }
}

/// `None` until the first list is whole. A miss proves nothing even then.
pub struct Cache<T>(RwLock<Option<Store<T>>>);

impl<T: Slim> Cache<T> {
    /// `on_delete` is shown each object that goes, while the cache still has it.
    pub fn follow(client: &Client, on_delete: impl Fn(&T::Full) + Send + 'static) -> Arc<Self> {
        let (cache, api) = (Arc::new(Self(RwLock::new(None))), Api::<T::Full>::all(client.clone()));
        tokio::spawn(cache.clone().fill(api, on_delete));
        cache
    }

    async fn fill(self: Arc<Self>, api: Api<T::Full>, on_delete: impl Fn(&T::Full)) {
        let (mut events, mut next) = (pin!(watcher(api, watcher::Config::default()).default_backoff()), Store::new());
        let put = |full, exists| self.0.write().as_mut().map(|store| store.put(full, exists));
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => next = Store::new(),
                Ok(watcher::Event::InitApply(full)) => next.put(full, true),
                Ok(watcher::Event::InitDone) => *self.0.write() = Some(std::mem::replace(&mut next, Store::new())),
                Ok(watcher::Event::Apply(full)) => drop(put(full, true)),
                Ok(watcher::Event::Delete(full)) => {
                    on_delete(&full);
                    put(full, false);
                }
                Err(error) => tracing::warn!(%error, "cannot watch {}", T::Full::plural(&())),
            }
        }
    }

    pub fn is_filled(&self) -> bool {
        self.0.read().is_some()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        self.0.read().as_ref()?.by_key.get(&key(namespace, name)).cloned()
    }

    pub fn by_alias(&self, alias: &str) -> Vec<Arc<T>> {
        let Some(store) = &*self.0.read() else { return Vec::new() };
        let keys = store.aliases.range((alias.to_owned(), String::new())..).take_while(|(its, _)| its == alias);
        keys.filter_map(|(_, key)| store.by_key.get(key).cloned()).collect()
    }

    /// `NAMESPACE/NAME` of each.
    pub fn keys(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<String> {
        let store = self.0.read();
        store
            .iter()
            .flat_map(|store| &store.by_key)
            .filter(|(_, it)| is_wanted(it))
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub fn filter(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.0.read().iter().flat_map(|store| store.by_key.values()).filter(|it| is_wanted(it)).cloned().collect()
    }
}
