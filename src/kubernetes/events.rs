//! Events, which tell users what they would otherwise find only in the controller's log.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::ObjectMeta};
use parking_lot::Mutex;

use super::api;

/// Until when each subject rests.
#[derive(Default)]
pub struct Pauses(Mutex<HashMap<String, Instant>>);

impl Pauses {
    /// False while an earlier pause of this subject lasts.
    pub fn begin(&self, subject: String, pause: Duration) -> bool {
        let (now, mut all) = (Instant::now(), self.0.lock());
        all.retain(|_, until| *until > now);
        !all.contains_key(&subject) && all.insert(subject, now + pause).is_none()
    }

    pub fn lasts(&self, subject: &str) -> bool {
        self.0.lock().get(subject).is_some_and(|until| *until > Instant::now())
    }
}

pub struct Events {
    pub client: Client,
    pub driver_name: String,
    pub pauses: Pauses,
}

fn name_of(object: Option<&ObjectReference>) -> &str {
    object.and_then(|object| object.name.as_deref()).unwrap_or_default()
}

impl Events {
    /// True at most once in `pause` for one subject.
    pub fn is_news(&self, subject: String, pause: Duration) -> bool {
        self.pauses.begin(subject, pause)
    }

    pub async fn note(&self, about: Option<&ObjectReference>, reason: &str, message: String) {
        tracing::info!(reason, object = name_of(about), "{message}");
        self.create(about, "Normal", reason, message).await;
    }

    pub async fn warn(&self, about: Option<&ObjectReference>, reason: &str, message: String) {
        tracing::warn!(reason, object = name_of(about), "{message}");
        self.create(about, "Warning", reason, message).await;
    }

    /// A failure is only logged: no work waits on being reported.
    async fn create(&self, about: Option<&ObjectReference>, kind: &str, reason: &str, message: String) {
        let Some(about) = about else { return };
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("berth-".into()), ..Default::default() },
            involved_object: about.clone(),
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some(self.driver_name.clone()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        let events = Api::<Event>::namespaced(self.client.clone(), about.namespace.as_deref().unwrap_or("default"));
        if let Err(error) = api::ask(events.create(&Default::default(), &event)).await {
            tracing::warn!(%error, reason, "cannot record an event");
        }
    }
}
