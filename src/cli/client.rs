//! The client's connection to a running server.

use std::{collections::HashMap, error::Error, io};

use clap::{Args, Subcommand};
use tonic::{
    Response, Status,
    transport::{self, Channel},
};

use super::{
    Outcome,
    kubernetes::{Kubernetes, KubernetesArgs},
    output::{Format, Report},
};
use crate::{
    endpoint::{DEFAULT_ENDPOINT, Endpoint},
    proto::{
        berth::{self, admin_client::AdminClient},
        csi::{
            GetPluginInfoRequest, ProbeRequest, controller_client::ControllerClient,
            group_controller_client::GroupControllerClient, identity_client::IdentityClient, node_client::NodeClient,
            snapshot_metadata_client::SnapshotMetadataClient,
        },
    },
    volume::{IdType, VolumeId},
};

/// The usage of some hundred thousand volumes.
const LARGEST_REPLY: usize = 64 << 20;

#[derive(Args)]
pub struct Connection {
    /// The server's socket [default: unix:///run/berth/csi.sock, or with a kubeconfig the controller's pod]
    #[arg(long, global = true, env = "CSI_ENDPOINT", value_name = "unix://PATH")]
    endpoint: Option<Endpoint>,
    #[arg(skip)]
    pub kubernetes: Option<KubernetesArgs>,
}

impl Connection {
    /// `None` where a port is forwarded instead.
    pub fn socket(&self) -> Option<Endpoint> {
        self.endpoint.clone().or_else(|| DEFAULT_ENDPOINT.parse().ok().filter(|_| self.kubernetes.is_none()))
    }

    pub fn run<T>(self, work: impl AsyncFnOnce(&Client) -> Outcome<T>) -> Outcome<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(&Client::connect(self).await?).await })
    }
}

/// Of a command that has no others below it.
#[derive(Args)]
pub struct SingleArgs<A: Args> {
    #[command(flatten)]
    pub args: A,
    #[command(flatten)]
    pub report: ReportArgs,
}

impl<A: Args> SingleArgs<A> {
    pub fn run(self, command: impl AsyncFnOnce(&Client, A) -> Outcome<Report>) -> Outcome {
        self.report.connection.run(async |client| command(client, self.args).await)?.print(self.report.output)
    }
}

#[derive(Args)]
pub struct ClientArgs<C: Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub report: ReportArgs,
}

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub connection: Connection,
    /// How to print the result
    #[arg(short, long, global = true, default_value = "table", value_name = "FORMAT", ignore_case = true)]
    pub output: Format,
}

impl<C: Subcommand> ClientArgs<C> {
    pub fn run(self, command: impl AsyncFnOnce(&Client, C) -> Outcome<Report>) -> Outcome {
        self.report.connection.run(async |client| command(client, self.command).await)?.print(self.report.output)
    }
}

/// A server's refusal.
#[derive(Debug, thiserror::Error)]
#[error("{} [{:?}]", explain(.0), .0.code())]
pub struct Refused(pub Status);

impl Refused {
    /// The server, or the node behind it, did not answer. Only an error of the connection has a source.
    pub fn is_unanswered(&self) -> bool {
        self.0.code() == tonic::Code::Unavailable || self.0.source().is_some()
    }
}

fn explain(status: &Status) -> &str {
    match status.code() {
        tonic::Code::Unimplemented => {
            "this server does not do that; upgrade it, or mount and unmount on the volume's node"
        }
        _ => status.message(),
    }
}

pub fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T, Refused> {
    reply.map(Response::into_inner).map_err(Refused)
}

pub struct Client {
    /// `None` through a forwarded port.
    pub socket: Option<Endpoint>,
    pub kubernetes: Option<Kubernetes>,
    channel: Channel,
}

async fn dial(endpoint: &Endpoint) -> Outcome<Channel> {
    transport::Endpoint::from_shared(endpoint.to_string())?.connect().await.map_err(|error| {
        let cause = crate::causes::deepest(&error);
        let hint = match cause.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => "only the server's owner may use it, so try sudo",
            _ => "start `berth serve`, or give --endpoint",
        };
        format!("cannot reach {endpoint}: {cause}; {hint}").into()
    })
}

impl Client {
    async fn connect(connection: Connection) -> Outcome<Self> {
        let socket = connection.socket();
        let kubernetes = match connection.kubernetes {
            Some(args) => Some(Kubernetes::connect(args).await?),
            None => None,
        };
        let channel = match (&socket, &kubernetes) {
            (None, Some(kubernetes)) => kubernetes.forward_to_controller().await?,
            (socket, _) => dial(socket.as_ref().ok_or("give --endpoint")?).await?,
        };
        Ok(Self { socket, kubernetes, channel })
    }

    pub fn kubernetes(&self) -> Outcome<&Kubernetes> {
        Ok(self.kubernetes.as_ref().ok_or("this needs the Kubernetes API; run it as `kubectl berth`")?)
    }

    /// The id behind a claim's name, for the plugin. Anything else stays as it is.
    pub async fn resolve(&self, id_type: IdType, which: &str) -> Result<String, Refused> {
        match self.kubernetes.as_ref().filter(|_| id_type == IdType::Volume && which.parse::<VolumeId>().is_err()) {
            Some(kubernetes) => kubernetes.volume_of(which).await.map_err(Refused),
            None => Ok(which.into()),
        }
    }

    pub async fn probe(&self) -> Outcome {
        answer(IdentityClient::new(self.channel.clone()).probe(ProbeRequest {}).await)?;
        Ok(())
    }

    pub async fn driver_name(&self) -> Outcome<String> {
        Ok(answer(IdentityClient::new(self.channel.clone()).get_plugin_info(GetPluginInfoRequest {}).await)?.name)
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_REPLY)
    }

    pub fn controller(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel.clone())
    }

    pub fn groups(&self) -> GroupControllerClient<Channel> {
        GroupControllerClient::new(self.channel.clone())
    }

    pub fn metadata(&self) -> SnapshotMetadataClient<Channel> {
        SnapshotMetadataClient::new(self.channel.clone())
    }

    pub fn node(&self) -> NodeClient<Channel> {
        NodeClient::new(self.channel.clone())
    }

    /// `volume` is an id or a name.
    pub async fn detail(&self, volume: &str) -> Result<berth::VolumeDetail, Refused> {
        self.detail_of(IdType::Volume, volume).await
    }

    pub async fn detail_of(&self, id_type: IdType, which: &str) -> Result<berth::VolumeDetail, Refused> {
        let request = berth::GetVolumeRequest { volume: self.resolve(id_type, which).await? };
        answer(match id_type {
            IdType::Snapshot | IdType::Group => self.admin().get_snapshot(request).await,
            _ => self.admin().get_volume(request).await,
        })
    }

    /// An id is taken as it is, so that it can name what has been deleted.
    pub async fn id(&self, id_type: IdType, which: &str) -> Outcome<VolumeId> {
        let which = &self.resolve(id_type, which).await?;
        match VolumeId::parse_as(id_type, which) {
            Some(id) => Ok(id),
            None => Ok(self.detail_of(id_type, which).await?.volume.unwrap_or_default().id.parse()?),
        }
    }

    /// As `detail_of`, or else what a controller remembers of one whose node is out of reach.
    pub async fn last_known(&self, id_type: IdType, which: &str) -> Outcome<berth::Volume> {
        let which = self.resolve(id_type, which).await?;
        match self.detail_of(id_type, &which).await {
            Err(away) if away.0.code() == tonic::Code::Unavailable => {
                let mut all = self.list(id_type, Default::default()).await?;
                all.retain(|it| it.id == which || it.name == which);
                let bare =
                    VolumeId::parse_as(id_type, &which).map(|_| berth::Volume { id: which, ..Default::default() });
                Ok(all.pop().filter(|_| all.is_empty()).or(bare).ok_or(away)?)
            }
            other => Ok(other?.volume.unwrap_or_default()),
        }
    }

    /// By node and id. An empty `node` is all that answer.
    pub async fn usage(&self, node: &str) -> Outcome<HashMap<(String, String), berth::usage_list::Entry>> {
        let list = answer(self.admin().list_usage(berth::ListUsageRequest { node: node.into() }).await)?;
        Ok(list.entries.into_iter().map(|it| ((it.node.clone(), it.id.clone()), it)).collect())
    }

    /// All pages, by name.
    pub async fn list(&self, id_type: IdType, mut request: berth::ListVolumesRequest) -> Outcome<Vec<berth::Volume>> {
        let mut all = Vec::new();
        loop {
            let page = answer(match id_type {
                IdType::Volume => self.admin().list_volumes(request.clone()).await,
                IdType::Snapshot | IdType::Group => self.admin().list_snapshots(request.clone()).await,
                IdType::Trash => self.admin().list_deleted(request.clone()).await,
                IdType::Standby | IdType::Journal => self.admin().list_standbys(request.clone()).await,
            })?;
            all.extend(page.volumes);
            request.starting_token = page.next_token;
            if request.starting_token.is_empty() {
                break;
            }
        }
        for pool in self.pools().await?.iter().filter(|pool| !pool.problem.is_empty()) {
            eprintln!("berth: the list may be incomplete: on {}, {}", pool.node, pool.problem);
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub async fn pools(&self) -> Result<Vec<berth::Pool>, Refused> {
        Ok(answer(self.admin().list_pools(berth::ListPoolsRequest {}).await)?.pools)
    }
}
