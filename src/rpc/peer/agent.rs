//! What a node serves on the network alone: Agent to the controller, and Transfer to other nodes.

use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status, Streaming};

use crate::rpc::{
    Local,
    call::Reply,
    peer::{inventory, transfer::Issued},
    reply,
    request::{self, RequestError},
    status::Refusal,
};
use crate::{
    cluster::{Caller, NameHolds},
    node::{Node, NodeError, Remote, RemoteView},
    proto::berth::{self, agent_server::Agent, hold_name_response::Attempt, transfer_server::Transfer},
    rpc::Transfers,
    volume::{Location, Version, VolumeName},
};

pub type Sender<T> = mpsc::Sender<Result<T, Status>>;

#[derive(Clone)]
pub struct AgentService {
    pub local: Local,
    pub holds: Arc<NameHolds>,
    pub transfers: Arc<Transfers>,
    pub stop: CancellationToken,
}

impl AgentService {
    pub fn remote(&self, ticket: berth::Ticket) -> Result<RemoteView, RequestError> {
        let (address, shape, version) = request::ticket(&ticket)?;
        Ok(self.transfers.view(address, ticket.secret, shape, version))
    }

    fn send(
        &self,
        caller: Option<Caller>,
        request: berth::ReadRequest,
        theirs: Option<Streaming<berth::BlockDigests>>,
    ) -> Result<ReceiverStream<Result<berth::Chunk, Status>>, Refusal> {
        let offer = self.transfers.redeem(&request.secret, caller.and_then(|it| it.0).as_ref())?;
        Ok(self.stream(|sender| self.transfers.clone().send(self.local.node.clone(), offer, request, theirs, sender)))
    }

    /// A stream that `feed` fills until it returns, the caller hangs up, or the server stops.
    pub fn stream<T, F>(&self, feed: impl FnOnce(Sender<T>) -> F) -> ReceiverStream<Result<T, Status>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), NodeError>> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(1);
        let (feeding, stop) = (feed(sender.clone()), self.stop.clone());
        tokio::spawn(async move {
            tokio::select! {
                fed = feeding => if let Err(error) = fed {
                    let _ = sender.send(Err(Refusal::from(error).about(None))).await;
                },
                () = sender.closed() => {}
                () = stop.cancelled() => {}
            }
        });
        ReceiverStream::new(receiver)
    }
}

#[tonic::async_trait]
impl Agent for AgentService {
    type WatchStream = ReceiverStream<Result<berth::Inventory, Status>>;
    type HoldNameStream = ReceiverStream<Result<berth::HoldNameResponse, Status>>;

    async fn watch(&self, _: Request<berth::WatchRequest>) -> Reply<Self::WatchStream> {
        let work = async { Ok(self.stream(|sender| inventory::send(self.local.node.clone(), sender))) };
        self.local.calls.change("Agent.Watch", "", work).await
    }

    async fn hold_name(&self, call: Request<berth::HoldNameRequest>) -> Reply<Self::HoldNameStream> {
        let berth::HoldNameRequest { name, node } = call.get_ref();
        let work = async {
            let name: VolumeName = name.parse().map_err(RequestError::Name)?;
            let (holds, node) = (self.holds.clone(), Location::of(node));
            Ok(self.stream(|sender| async move {
                let (_hold, earlier) = holds.hold(name.digest(), node).await.ok_or(NodeError::Busy)?;
                let attempt = |(node, age): (Location, Duration)| Attempt {
                    node: node.to_string(),
                    age_millis: age.as_millis().try_into().unwrap_or(u64::MAX),
                };
                let _ = sender
                    .send(Ok(berth::HoldNameResponse { earlier: earlier.into_iter().map(attempt).collect() }))
                    .await;
                std::future::pending().await
            }))
        };
        self.local.calls.read("Agent.HoldName", name, work).await
    }

    async fn find_name(&self, call: Request<berth::FindNameRequest>) -> Reply<berth::FindNameResponse> {
        let name = &call.get_ref().name;
        let work = async {
            let name: VolumeName = name.parse().map_err(RequestError::Name)?;
            let pool = call.get_ref().pool.parse().map_err(RequestError::Parameter)?;
            let found = self.local.node.has_name(name, pool).await?;
            Ok(berth::FindNameResponse { found })
        };
        self.local.calls.read("Agent.FindName", name, work).await
    }

    async fn offer(&self, call: Request<berth::OfferRequest>) -> Reply<berth::Ticket> {
        let work = async {
            let ((source, clone), resuming) = (request::offer(call.get_ref())?, call.get_ref().resuming.map(Version));
            let offer = self.local.node.offer(source, &clone, resuming).await?;
            let issued = Issued { offer, is_round: false, reader: call.get_ref().reader.clone().map(Into::into) };
            Ok(reply::ticket(offer, self.transfers.issue(issued).map_err(NodeError::from)?))
        };
        self.local.calls.change("Agent.Offer", &call.get_ref().source, work).await
    }

    async fn withdraw(&self, call: Request<berth::OfferRequest>) -> Reply<berth::Done> {
        let work = async {
            let (source, clone) = request::offer(call.get_ref())?;
            self.local.node.withdraw(source, &clone).await?;
            Ok(berth::Done {})
        };
        self.local.calls.read("Agent.Withdraw", &call.get_ref().source, work).await
    }

    async fn import(&self, call: Request<berth::ImportRequest>) -> Reply<berth::ImportResponse> {
        let berth::ImportRequest { request: asked, ticket } = call.into_inner();
        let asked = asked.unwrap_or_default();
        let work = async {
            let remote = ticket.map(|ticket| self.remote(ticket)).transpose()?.map_or(Remote::Unasked, Remote::Offered);
            match self.local.node.create(request::create(&asked)?, remote).await {
                Err(NodeError::NeedsTicket(half)) => Ok(berth::ImportResponse {
                    volume: None,
                    half_made: half.map(|(id, _)| id.into()).unwrap_or_default(),
                    resuming: half.and_then(|(_, progress)| progress.version).map(|version| version.0),
                }),
                other => Ok(berth::ImportResponse {
                    volume: Some(reply::volume(reply::record(&*other?))),
                    ..Default::default()
                }),
            }
        };
        self.local.calls.change("Agent.Import", &asked.name, work).await
    }

    async fn get_signing_request(&self, call: Request<berth::SigningQuery>) -> Reply<berth::SigningRequest> {
        let (identity, authority) = (self.local.identity.clone(), call.into_inner().authority);
        let work = async {
            let ask = move |node: &Arc<Node>| Ok(identity.map(|it| it.signing_request(&node.location, &authority)));
            let request = self.local.node.concurrently(ask).await?.transpose();
            Ok(request.map_err(|why| RequestError::Certificate(why.to_string()))?.unwrap_or_default())
        };
        self.local.calls.read("Agent.GetSigningRequest", "", work).await
    }

    async fn install_certificate(&self, call: Request<berth::Certificate>) -> Reply<berth::Done> {
        let work = async {
            let (identity, node) = (self.local.identity.as_ref(), &self.local.node.location);
            let installed = identity.map(|it| it.credentials.install(call.into_inner().der, Some(node))).transpose();
            Ok(installed.map(|_| berth::Done {}).map_err(|why| RequestError::Certificate(why.to_string()))?)
        };
        self.local.calls.change("Agent.InstallCertificate", "", work).await
    }
}

#[tonic::async_trait]
impl Transfer for AgentService {
    type ReadStream = ReceiverStream<Result<berth::Chunk, Status>>;
    type ReadDifferencesStream = Self::ReadStream;

    async fn read(&self, call: Request<berth::ReadRequest>) -> Reply<Self::ReadStream> {
        let caller = call.extensions().get().cloned();
        self.local.calls.change("Transfer.Read", "", async { self.send(caller, call.into_inner(), None) }).await
    }

    async fn read_differences(&self, call: Request<Streaming<berth::BlockDigests>>) -> Reply<Self::ReadStream> {
        let work = async {
            let (caller, mut theirs) = (call.extensions().get().cloned(), call.into_inner());
            let request = theirs.message().await.ok().flatten().and_then(|first| first.request);
            self.send(caller, request.ok_or(RequestError::Missing("request"))?, Some(theirs))
        };
        self.local.calls.change("Transfer.ReadDifferences", "", work).await
    }
}
