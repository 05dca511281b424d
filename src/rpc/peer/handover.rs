//! The services by which a node gives up a volume: to another node, or to the sweeper.

use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use crate::rpc::{
    call::Reply,
    peer::agent::AgentService,
    reply,
    request::{self, RequestError},
};
use crate::{
    node::{Holding, NameLock, NodeError, Reclaim},
    pool::{decode_record, encode_record},
    proto::berth::{self, custodian_server::Custodian, sweeper_server::Sweeper},
    volume::{Generation, IdType, Location, Owner, Tombstone, Version, Volume, VolumeId},
};

impl AgentService {
    async fn obey<T: Send + 'static>(
        &self,
        method: &'static str,
        order: berth::Order,
        step: impl FnOnce(&NameLock, VolumeId, Owner) -> Result<T, NodeError> + Send + 'static,
    ) -> Reply<T> {
        let work = async {
            let (id, owner) = (request::id(&order.volume)?, order.title.ok_or(RequestError::Missing("title"))?);
            Ok(self.local.node.exclusively(id, move |lock| step(lock, id, owner.into())).await?)
        };
        self.local.calls.change(method, &order.volume, work).await
    }
}

fn done((): ()) -> berth::Done {
    berth::Done {}
}

#[tonic::async_trait]
impl Custodian for AgentService {
    type PetitionsStream = ReceiverStream<Result<berth::Petition, Status>>;

    async fn petitions(&self, call: Request<Streaming<berth::Ruling>>) -> Reply<Self::PetitionsStream> {
        let consents = self.local.consents.clone();
        let attach = async move |petitions| {
            consents.attach(petitions, call.into_inner()).await;
            Ok(())
        };
        self.local.calls.read("Custodian.Petitions", "", async { Ok(self.stream(attach)) }).await
    }

    async fn get_holding(&self, call: Request<berth::GetVolumeRequest>) -> Reply<berth::Holding> {
        let volume = &call.get_ref().volume;
        let work = async {
            let id = request::id(volume)?;
            Ok(match self.local.node.inspect("the record", Some(id), move |node| node.holding(id)).await? {
                Holding::Nothing => berth::Holding::default(),
                Holding::Gone(owner) => berth::Holding { copy: None, gone: Some((&owner).into()) },
                Holding::Copy(copy) => berth::Holding { copy: Some(reply::record(&copy)), gone: None },
            })
        };
        self.local.calls.read("Custodian.GetHolding", volume, work).await
    }

    async fn release(&self, call: Request<berth::Order>) -> Reply<berth::Handover> {
        let transfers = self.transfers.clone();
        let step = move |lock: &NameLock, id, owner: Owner| {
            let (offer, record) = lock.ready(id)?.release(owner.generation)?;
            Ok(berth::Handover {
                ticket: Some(reply::ticket(offer, transfers.issue(offer)?)),
                record: encode_record(&*record)?,
            })
        };
        self.obey("Custodian.Release", call.into_inner(), step).await
    }

    async fn adopt(&self, call: Request<berth::Handover>) -> Reply<berth::Done> {
        let berth::Handover { ticket, record } = call.into_inner();
        let released = decode_record::<Volume>(&record).map_err(RequestError::from);
        let subject = released.as_ref().map(|volume| volume.id.to_string()).unwrap_or_default();
        let work = async {
            let released = Some(released?)
                .filter(|it| !it.is_pinned() && it.id.id_type() == IdType::Volume && it.id.is_in(it.pool.as_str()));
            self.local
                .node
                .adopt(
                    released.ok_or(NodeError::Outdated("it is not one that moves"))?,
                    self.remote(ticket.ok_or(NodeError::NeedsTicket(None))?)?,
                )
                .await?;
            Ok(berth::Done {})
        };
        self.local.calls.change("Custodian.Adopt", &subject, work).await
    }

    async fn replace(&self, call: Request<berth::ReplaceRequest>) -> Reply<berth::Done> {
        let berth::ReplaceRequest { volume, generation, origin, request: asked } = call.into_inner();
        let work = async {
            let (id, asked) = (request::id(&volume)?, request::create(&asked.unwrap_or_default())?);
            let replace =
                move |lock: &NameLock| lock.replace(id, Generation(generation), Location::of(&origin), &asked);
            self.local.node.exclusively(id, replace).await?;
            Ok(berth::Done {})
        };
        self.local.calls.change("Custodian.Replace", &volume, work).await
    }

    async fn seal(&self, call: Request<berth::Order>) -> Reply<berth::Done> {
        let version = Version(call.get_ref().version);
        self.obey("Custodian.Seal", call.into_inner(), move |lock, id, to| lock.stored(id)?.seal(version, to).map(done))
            .await
    }

    async fn confirm(&self, call: Request<berth::Order>) -> Reply<berth::Done> {
        self.obey("Custodian.Confirm", call.into_inner(), |lock, id, owner| {
            lock.stored(id)?.confirm(owner.generation).map(done)
        })
        .await
    }

    async fn retire(&self, call: Request<berth::Order>) -> Reply<berth::Done> {
        let deleted = call.get_ref().deleted;
        self.obey("Custodian.Retire", call.into_inner(), move |lock, id, owner| {
            lock.retire(id, owner, deleted).map(done)
        })
        .await
    }
}

#[tonic::async_trait]
impl Sweeper for AgentService {
    async fn reclaim(&self, call: Request<berth::ReclaimRequest>) -> Reply<berth::ReclaimResponse> {
        let berth::ReclaimRequest { id: subject, generation, kind, cluster, to_trash } = call.into_inner();
        let work = async {
            let id: VolumeId = subject.parse().map_err(|_| RequestError::NoSuch(IdType::Volume, subject.clone()))?;
            let tombstone = if to_trash { Tombstone::Trash } else { Tombstone::Erase };
            let order = Reclaim { id, generation: Generation(generation), kind, cluster, tombstone };
            let was_there = self.local.node.exclusively(id, move |lock| lock.reclaim(&order)).await?;
            Ok(berth::ReclaimResponse { was_there })
        };
        self.local.calls.change("Sweeper.Reclaim", &subject, work).await
    }
}
