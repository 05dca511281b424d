//! Reaches a controller through a port that the API server forwards, if the caller may ask for that.

use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};

use super::{Kubernetes, ask, list};
use crate::cli::Outcome;

const CONTROLLERS: &str = "app.kubernetes.io/name=berth,app.kubernetes.io/component=controller";
const PORT_FLAG: &str = "--client-port=";

pub(super) struct Controller {
    name: String,
    port: u16,
    pub image: String,
}

fn controller(pod: &Pod) -> Option<Controller> {
    let mut statuses = pod.status.as_ref()?.container_statuses.iter().flatten();
    statuses.find(|it| it.name == "berth" && it.ready && pod.metadata.deletion_timestamp.is_none())?;
    let container = pod.spec.as_ref()?.containers.iter().find(|it| it.name == "berth")?;
    let port = container.args.iter().flatten().find_map(|flag| flag.strip_prefix(PORT_FLAG)?.parse().ok())?;
    Some(Controller { name: pod.name_any(), port, image: container.image.clone()? })
}

impl Kubernetes {
    fn own_pods(&self) -> Api<Pod> {
        Api::namespaced(self.api.clone(), &self.berth_namespace)
    }

    /// At least one.
    pub(super) async fn controllers(&self) -> Outcome<Vec<Controller>> {
        let pods = list(&self.own_pods(), ListParams::default().labels(CONTROLLERS)).await?;
        let (ready, namespace): (Vec<_>, _) = (pods.iter().filter_map(controller).collect(), &self.berth_namespace);
        match (pods.len(), ready.len()) {
            (0, _) => Err(format!("Berth does not run in the namespace {namespace}; give --berth-namespace").into()),
            (_, 0) => {
                Err(format!("no controller in {namespace} is ready, or the chart is older than this plugin").into())
            }
            _ => Ok(ready),
        }
    }

    /// A node that has just died still shows its pods as ready, so each is tried.
    async fn open_tunnel(self) -> Outcome<TokioIo<impl AsyncRead + AsyncWrite + Unpin + use<>>> {
        let mut failure = String::new();
        for Controller { name, port, .. } in self.controllers().await? {
            match ask(self.own_pods().portforward(&name, &[port])).await {
                Ok(mut forwarder) => {
                    return Ok(TokioIo::new(forwarder.take_stream(port).ok_or("no port is forwarded")?));
                }
                Err(error) => failure = format!("cannot forward a port to {name}: {error}"),
            }
        }
        Err(format!("{failure}; that takes the right to get and create pods/portforward in {}", self.berth_namespace)
            .into())
    }

    /// A call that finds the controller gone opens a way to another.
    pub async fn forward_to_controller(&self) -> Outcome<Channel> {
        let kubernetes = self.clone();
        let connector = tower::service_fn(move |_| kubernetes.clone().open_tunnel());
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        Ok(channel.map_err(|error| crate::causes::deepest(&error).to_string())?)
    }
}
