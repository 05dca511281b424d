//! Serves metrics for Prometheus.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{net::TcpListener, sync::Mutex};

/// Scrapes take turns, so that many at once cost one thread.
async fn scrape(State(registry): State<Arc<Mutex<Registry>>>) -> Result<impl IntoResponse, StatusCode> {
    let registry = registry.lock_owned().await;
    let text = tokio::task::spawn_blocking(move || {
        let mut text = String::new();
        encode(&mut text, &registry).ok().map(|()| text)
    });
    let text = text.await.ok().flatten().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

pub async fn serve(listener: TcpListener, registry: Registry) {
    let router = Router::new().route("/metrics", get(scrape)).with_state(Arc::new(Mutex::new(registry)));
    if let Err(error) = axum::serve(listener, router).await {
        tracing::error!(%error, "no more metrics are served");
    }
}
