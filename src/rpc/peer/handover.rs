//! The services by which a node gives up a volume: to another node, or to the sweeper.

use std::sync::Arc;

use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use crate::rpc::{
    call::Reply,
    peer::{agent::AgentService, transfer::Issued},
    reply,
    request::{self, RequestError},
    status::Refusal,
};
use crate::{
    node::{Differences, Held, Holding, NameLock, Node, NodeError, Offered, Reclaim, RemoteView, Round},
    pool::{decode_record, encode_volume},
    proto::berth::{self, custodian_server::Custodian, sweeper_server::Sweeper},
    volume::{Bytes, Disposal, Generation, IdType, Location, Owner, Tombstone, Version, Volume, VolumeId},
};

impl AgentService {
    async fn obey<T: Send + 'static>(
        &self,
        method: &'static str,
        order: berth::Order,
        step: impl FnOnce(&NameLock, VolumeId, Owner) -> Result<T, NodeError> + Send + 'static,
    ) -> Reply<T> {
        let work = async {
            let (id, owner) =
                (request::volume_or_snapshot(&order.volume)?, order.title.ok_or(RequestError::Missing("title"))?);
            Ok(self.local.node.exclusively(id, move |lock| step(lock, id, owner.into())).await?)
        };
        self.local.calls.change(method, &order.volume, work).await
    }

    fn handover(
        &self,
        offered: Offered,
        is_round: bool,
        reader: Option<berth::Party>,
    ) -> Result<berth::Handover, NodeError> {
        let Offered { offer, volume, unix_nanos } = offered;
        let secret = self.transfers.issue(Issued { offer, is_round, reader: reader.map(Into::into) })?;
        let bases = self.local.node.bases(volume.id).into_iter().map(|version| version.0).collect();
        let differences = Some(berth::ticket::Differences { bases, unix_nanos, is_round });
        let ticket = berth::Ticket { differences, ..reply::ticket(offer, secret) };
        Ok(berth::Handover { ticket: Some(ticket), record: encode_volume(&volume, None)? })
    }

    /// Has `work` take in what another node has handed over.
    async fn take_in<T>(
        &self,
        method: &'static str,
        berth::Handover { ticket, record }: berth::Handover,
        is_expected: fn(&Volume) -> bool,
        work: impl AsyncFnOnce(Volume, RemoteView, Option<Differences>) -> Result<T, Refusal>,
    ) -> Reply<T> {
        let volume = decode_record::<Volume>(&record).map_err(RequestError::from);
        let subject = volume.as_ref().map(|volume| volume.id.to_string()).unwrap_or_default();
        let work = async {
            let volume = Some(volume?)
                .filter(|it| is_expected(it) && it.id.is_in(it.pool.as_str()))
                .ok_or(NodeError::Outdated("it is not one that moves in this way"))?;
            let mut ticket = ticket.ok_or(NodeError::NeedsTicket(None))?;
            let (source, secret) = (request::ticket(&ticket)?.0, ticket.secret.clone());
            let differences = ticket.differences.take().map(|it| self.transfers.differences(source, secret, it));
            work(volume, self.remote(ticket)?, differences).await
        };
        self.local.calls.change(method, &subject, work).await
    }
}

fn is_unpinned(volume: &Volume) -> bool {
    !volume.is_pinned() && volume.id.id_type() == IdType::Volume
}

fn is_pinned_or_snapshot(volume: &Volume) -> bool {
    let has_its_name = volume.name.digest_as(volume.id.id_type()) == volume.id.name_digest();
    volume.is_pinned() && has_its_name && matches!(volume.id.id_type(), IdType::Volume | IdType::Snapshot)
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
            let look = move |node: &Arc<Node>| Ok((node.holding(id)?, node.may_have_standby(id)?));
            let (holding, has_standby) = self.local.node.inspect("the record", Some(id), look).await?;
            let (copy, gone) = match holding {
                Holding::Nothing => (None, None),
                Holding::Gone(owner) => (None, Some((&owner).into())),
                Holding::Copy(copy) => (Some(reply::record(&copy)), None),
            };
            Ok(berth::Holding { copy, gone, has_standby })
        };
        self.local.calls.read("Custodian.GetHolding", volume, work).await
    }

    async fn release(&self, call: Request<berth::Order>) -> Reply<berth::Handover> {
        let (agent, reader) = (self.clone(), call.get_ref().reader.clone());
        let step = move |lock: &NameLock, id, owner: Owner| {
            agent.handover(lock.ready(id)?.release(owner.generation)?, false, reader)
        };
        self.obey("Custodian.Release", call.into_inner(), step).await
    }

    async fn adopt(&self, call: Request<berth::Handover>) -> Reply<berth::Done> {
        let node = self.local.node.clone();
        let adopt =
            async move |released, remote, differences| Ok(node.adopt(released, remote, differences).await.map(done)?);
        self.take_in("Custodian.Adopt", call.into_inner(), is_unpinned, adopt).await
    }

    async fn offer_pinned(&self, call: Request<berth::Order>) -> Reply<berth::Handover> {
        let (agent, reader) = (self.clone(), call.get_ref().reader.clone());
        let step = move |lock: &NameLock, id, _| agent.handover(lock.ready(id)?.offer_pinned()?, false, reader);
        self.obey("Custodian.OfferPinned", call.into_inner(), step).await
    }

    async fn import_pinned(&self, call: Request<berth::Handover>) -> Reply<berth::Volume> {
        let node = self.local.node.clone();
        let import = async move |original, remote, _| Ok(reply::record(&*node.import_pinned(original, remote).await?));
        self.take_in("Custodian.ImportPinned", call.into_inner(), is_pinned_or_snapshot, import).await
    }

    async fn retire_pinned(&self, call: Request<berth::Order>) -> Reply<berth::Done> {
        let version = Version(call.get_ref().version);
        let step = move |lock: &NameLock, id, to: Owner| lock.ready(id)?.retire_pinned(version, to.node).map(done);
        self.obey("Custodian.RetirePinned", call.into_inner(), step).await
    }

    async fn cut_round(&self, call: Request<berth::RoundRequest>) -> Reply<berth::Handover> {
        let berth::RoundRequest { volume, generation, version, point_unix_nanos, reader, is_last, .. } =
            call.into_inner();
        let work = async {
            let held = Held { version: version.map(Version), point_unix_nanos };
            let (node, id, generation) = (&self.local.node, request::id(&volume)?, Generation(generation));
            let offered = match is_last {
                true => node.offer_last_round(id, generation).await?,
                false => node.cut_round(id, generation, held).await?,
            };
            // A pod waits for the last one, so it does not queue behind other rounds.
            Ok(self.handover(offered, !is_last, reader)?)
        };
        self.local.calls.change("Custodian.CutRound", &volume, work).await
    }

    async fn follow(&self, call: Request<berth::FollowRequest>) -> Reply<berth::Done> {
        let (berth::FollowRequest { handover, base }, node) = (call.into_inner(), self.local.node.clone());
        let follow = async move |volume, remote, differences: Option<_>| {
            let round = Round { volume, remote, differences: differences.ok_or(RequestError::Missing("differences"))? };
            Ok(node.follow(round, base.map(Version)).await.map(done)?)
        };
        self.take_in("Custodian.Follow", handover.unwrap_or_default(), is_unpinned, follow).await
    }

    async fn end_round(&self, call: Request<berth::RoundRequest>) -> Reply<berth::Done> {
        let berth::RoundRequest { volume, version, .. } = call.get_ref();
        let work = async { Ok(self.local.node.end_round(request::id(volume)?, version.map(Version)).await.map(done)?) };
        self.local.calls.change("Custodian.EndRound", volume, work).await
    }

    async fn drop_standby(&self, call: Request<berth::DropStandbyRequest>) -> Reply<berth::Done> {
        let berth::DropStandbyRequest { volume, generation, to_trash } = call.into_inner();
        let work = async {
            let (id, disposal) = (request::id(&volume)?, if to_trash { Disposal::Trash } else { Disposal::Erase });
            let step = move |lock: &NameLock| lock.drop_standby(id, Generation(generation), disposal).map(done);
            Ok(self.local.node.exclusively(id, step).await?)
        };
        self.local.calls.change("Custodian.DropStandby", &volume, work).await
    }

    async fn promote(&self, call: Request<berth::PromoteRequest>) -> Reply<berth::Done> {
        let berth::PromoteRequest { volume, generation, size_bytes } = call.into_inner();
        let work = async {
            let id = request::id(&volume)?;
            let step = move |lock: &NameLock| lock.promote(id, Generation(generation), Bytes(size_bytes)).map(done);
            Ok(self.local.node.exclusively(id, step).await?)
        };
        self.local.calls.change("Custodian.Promote", &volume, work).await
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
