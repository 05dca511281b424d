//! What every call has in common: a span, one log line, a metric, and a place in the count of running calls.

use std::time::Instant;

use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use tokio_util::task::TaskTracker;
use tonic::{Code, Response, Status};
use tracing::Instrument;

use super::{request::RequestError, status::Refusal};

pub const MOST_IN_FLIGHT: usize = 1024;
const LONGEST_SUBJECT: usize = 128;

pub type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Labels {
    method: &'static str,
    code: String,
}

#[derive(Clone)]
pub struct Calls {
    running: TaskTracker,
    durations: Family<Labels, Histogram, fn() -> Histogram>,
}

/// Counts a call when it ends, even if that is because its caller has hung up.
struct Timer<'a> {
    calls: &'a Calls,
    method: &'static str,
    span: &'a tracing::Span,
    start: Instant,
    code: Option<Code>,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let (code, time) = (format!("{:?}", self.code.unwrap_or(Code::Cancelled)), self.start.elapsed());
        self.calls.durations.get_or_create(&Labels { method: self.method, code }).observe(time.as_secs_f64());
        if self.code.is_none() {
            self.span.in_scope(|| tracing::warn!(micros = time.as_micros(), "the caller has hung up"));
        }
    }
}

impl Calls {
    pub fn new(registry: &mut Registry) -> Self {
        let durations: Family<_, _, fn() -> _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 10)));
        registry.register_with_unit("call_duration", "Calls by method and code", Unit::Seconds, durations.clone());
        Self { running: TaskTracker::new(), durations }
    }

    /// `subject` is the volume's name or id. Nothing else of a request is ever logged.
    pub async fn change<T>(
        &self,
        method: &'static str,
        subject: &str,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Reply<T> {
        self.answer(method, subject, true, work).await
    }

    /// As `change`, for calls that are polled: their successes are logged at debug level.
    pub async fn read<T>(
        &self,
        method: &'static str,
        subject: &str,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Reply<T> {
        self.answer(method, subject, false, work).await
    }

    async fn answer<T>(
        &self,
        method: &'static str,
        subject: &str,
        notable: bool,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Reply<T> {
        let volume =
            Some(&subject[..subject.floor_char_boundary(LONGEST_SUBJECT)]).filter(|subject| !subject.is_empty());
        // At error level, so that the span is there whichever events are logged.
        let span = tracing::error_span!("call", method, volume);
        let _running = self.running.token();
        let mut timer = Timer { calls: self, method, span: &span, start: Instant::now(), code: None };
        // A refused probe would have the driver restarted.
        let is_refused = self.running.len() > MOST_IN_FLIGHT && method != "Probe";
        let result =
            if is_refused { Err(RequestError::Overloaded.into()) } else { work.instrument(span.clone()).await }
                .map_err(|refusal| refusal.about(volume));
        timer.code = Some(result.as_ref().map_or_else(Status::code, |_| Code::Ok));
        let micros = timer.start.elapsed().as_micros();
        span.in_scope(|| match &result {
            Ok(_) if notable => tracing::info!(code = "Ok", micros, "answered"),
            Ok(_) => tracing::debug!(code = "Ok", micros, "answered"),
            Err(status) => tracing::warn!(code = ?status.code(), micros, error = %status.message(), "answered"),
        });
        result.map(Response::new)
    }

    pub async fn drained(&self) {
        self.running.close();
        self.running.wait().await;
    }
}
