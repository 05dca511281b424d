//! The CSI SnapshotMetadata service, of one node and of a cluster.

use tokio_stream::StreamExt;
use tonic::{Request, Status, Streaming, codegen::BoxStream};

use crate::{
    cluster::{RouteError, root_cause},
    node::{Changes, NodeError},
    proto::csi::{
        self, BlockMetadataType::VariableLength, snapshot_metadata_client::SnapshotMetadataClient,
        snapshot_metadata_server::SnapshotMetadata,
    },
    rpc::{
        Local, Routed,
        call::Reply,
        catalogue::Catalogue,
        request::{self, RequestError},
        status::Refusal,
    },
    volume::{BackupId, Bytes, IdType, Location, VolumeId},
};

const MOST_IN_A_MESSAGE: usize = 4096;

struct Query {
    base: Option<VolumeId>,
    target: VolumeId,
    start: u64,
    most: usize,
}

impl Query {
    fn new(base: Option<&str>, target: &str, starting_offset: i64, max_results: i32) -> Result<Self, Refusal> {
        let most = usize::try_from(max_results).map_err(|_| RequestError::Negative("max_results"))?;
        let most = if most == 0 { MOST_IN_A_MESSAGE } else { most.min(MOST_IN_A_MESSAGE) };
        let id = |text: &str| match text.parse::<BackupId>() {
            Ok(_) => Err(RequestError::NoMetadataOfBackup),
            Err(_) => request::id_of(IdType::Snapshot, text),
        };
        let start =
            u64::try_from(starting_offset).map_err(|_| NodeError::BadOffset { offset: starting_offset, size: None });
        Ok(Self { target: id(target)?, base: base.map(id).transpose()?, start: start?, most })
    }

    fn allocated(asked: &csi::GetMetadataAllocatedRequest) -> Result<Self, Refusal> {
        Self::new(None, request::required("snapshot_id", &asked.snapshot_id)?, asked.starting_offset, asked.max_results)
    }

    fn delta(asked: &csi::GetMetadataDeltaRequest) -> Result<Self, Refusal> {
        let base = request::required("base_snapshot_id", &asked.base_snapshot_id)?;
        Self::new(
            Some(base),
            request::required("target_snapshot_id", &asked.target_snapshot_id)?,
            asked.starting_offset,
            asked.max_results,
        )
    }
}

impl Local {
    /// There is always a message, since that tells the size.
    async fn ranges<T: 'static>(
        &self,
        query: Query,
        message: fn(i64, Vec<csi::BlockMetadata>) -> T,
    ) -> Result<BoxStream<T>, Refusal> {
        let Changes { ranges, size } = self.node.changes(query.base, query.target, query.start).await?;
        let mut start = Some(query.start);
        Ok(Box::pin(tokio_stream::iter(std::iter::from_fn(move || {
            let mut rest = ranges.within(start?..size.0).fuse();
            let describe = |range: std::ops::Range<u64>| csi::BlockMetadata {
                byte_offset: Bytes(range.start).signed(),
                size_bytes: Bytes(range.end - range.start).signed(),
            };
            let batch = rest.by_ref().take(query.most).map(describe).collect();
            start = rest.next().map(|range| range.start);
            Some(Ok(message(size.signed(), batch)))
        }))))
    }
}

#[tonic::async_trait]
impl SnapshotMetadata for Local {
    type GetMetadataAllocatedStream = BoxStream<csi::GetMetadataAllocatedResponse>;
    type GetMetadataDeltaStream = BoxStream<csi::GetMetadataDeltaResponse>;

    async fn get_metadata_allocated(
        &self,
        call: Request<csi::GetMetadataAllocatedRequest>,
    ) -> Reply<Self::GetMetadataAllocatedStream> {
        let message = |volume_capacity_bytes, block_metadata| csi::GetMetadataAllocatedResponse {
            block_metadata_type: VariableLength.into(),
            volume_capacity_bytes,
            block_metadata,
        };
        let work = async { self.ranges(Query::allocated(call.get_ref())?, message).await };
        self.calls.change("GetMetadataAllocated", &call.get_ref().snapshot_id, work).await
    }

    async fn get_metadata_delta(
        &self,
        call: Request<csi::GetMetadataDeltaRequest>,
    ) -> Reply<Self::GetMetadataDeltaStream> {
        let message = |volume_capacity_bytes, block_metadata| csi::GetMetadataDeltaResponse {
            block_metadata_type: VariableLength.into(),
            volume_capacity_bytes,
            block_metadata,
        };
        let work = async { self.ranges(Query::delta(call.get_ref())?, message).await };
        self.calls.change("GetMetadataDelta", &call.get_ref().target_snapshot_id, work).await
    }
}

/// The node has given its verdict before the first message, so what fails later is the connection.
fn relay<T: 'static>(node: Location, stream: Streaming<T>) -> BoxStream<T> {
    let lost = move |status: Status| {
        Refusal::from(RouteError::Unreachable { node: node.clone(), why: root_cause(&status) }).about(None)
    };
    Box::pin(stream.map(move |message| message.map_err(&lost)))
}

#[tonic::async_trait]
impl SnapshotMetadata for Routed {
    type GetMetadataAllocatedStream = BoxStream<csi::GetMetadataAllocatedResponse>;
    type GetMetadataDeltaStream = BoxStream<csi::GetMetadataDeltaResponse>;

    async fn get_metadata_allocated(
        &self,
        call: Request<csi::GetMetadataAllocatedRequest>,
    ) -> Reply<Self::GetMetadataAllocatedStream> {
        let asked = call.get_ref();
        let work = async {
            let link = self.cluster.route(Query::allocated(asked)?.target)?;
            let stream =
                link.ask(SnapshotMetadataClient::new(link.channel()).get_metadata_allocated(asked.clone())).await?;
            Ok(relay(link.node, stream))
        };
        self.calls.change("GetMetadataAllocated", &asked.snapshot_id, work).await
    }

    async fn get_metadata_delta(
        &self,
        call: Request<csi::GetMetadataDeltaRequest>,
    ) -> Reply<Self::GetMetadataDeltaStream> {
        let asked = call.get_ref();
        let work = async {
            let Query { base, target, .. } = Query::delta(asked)?;
            let (base, link) = (base.unwrap_or(target), self.cluster.route(target)?);
            if self.cluster.route(base)?.node != link.node {
                let is_related = self.known(base).await?.source == self.known(target).await?.source;
                return Err(if is_related { NodeError::BaseElsewhere } else { NodeError::UnrelatedSnapshots }.into());
            }
            let stream =
                link.ask(SnapshotMetadataClient::new(link.channel()).get_metadata_delta(asked.clone())).await?;
            Ok(relay(link.node, stream))
        };
        self.calls.change("GetMetadataDelta", &asked.target_snapshot_id, work).await
    }
}
