//! Which nodes to offer a new volume to, and in which order.

use std::{cmp::Reverse, collections::HashMap};

use super::{RouteError, directory::Directory, link::Link};
use crate::volume::{Bytes, CreateRequest, Location, Segment};

pub struct Plan {
    pub nodes: Vec<Link>,
    /// An allowed node that could not be asked, which makes "no room" an uncertain answer.
    pub out_of_reach: Option<RouteError>,
    /// An allowed node where the copy could not be used.
    pub unfit: Option<RouteError>,
}

/// Only for choosing a node, which works out the size for itself.
pub fn expected_size(directory: &Directory, request: &CreateRequest) -> Bytes {
    let source = request.source_id().and_then(|source| directory.volume(source));
    let source = source.map(|it| (request.kind, it.size.plus(it.needs.encryption.data_offset())));
    request.size(source, Bytes::FINEST_STEP).unwrap_or_default()
}

/// `incoming` is what is being created on each node right now, so that a burst spreads too.
pub fn plan(
    directory: &Directory,
    all_heard: bool,
    request: &CreateRequest,
    incoming: &HashMap<Location, Bytes>,
) -> Result<Plan, RouteError> {
    let (topology, pool) = (&request.topology, &request.parameters.pool);
    let preferred: Vec<_> =
        topology.preferred.iter().filter_map(Segment::node).filter(|node| topology.allows(node)).collect();
    let named = || preferred.iter().copied().chain(topology.requisite.iter().filter_map(Segment::node));
    let is_unheard = |node: &&Location| directory.node(node).is_none();
    let unheard = |node| RouteError::Unheard(format!("the node {node}"));
    // An earlier try went to the first choice, and the controller may have restarted since.
    if let Some(first) = named().next().filter(is_unheard) {
        return Err(unheard(first));
    }
    if directory.nodes().next().is_none() {
        return Err(RouteError::Unheard("any node".into()));
    }

    // A pool that exists nowhere is a mistake, which a node will put into words.
    let pool_may_exist = !all_heard || directory.nodes().any(|(_, state)| state.has_pool(pool));
    let provisioning = request.parameters.settings().provisioning;
    let rank: HashMap<_, _> = preferred.iter().enumerate().rev().map(|(rank, node)| (*node, rank)).collect();
    let mut allowed: Vec<_> = directory
        .nodes()
        .filter(|(node, state)| topology.allows(node) && (state.has_pool(pool) || !pool_may_exist))
        .map(|(node, state)| (node, state.available(pool, provisioning)))
        .collect();
    // Where no allowed node has a store that it needs, one of them says so.
    let stores = [request.backup_id().map(|id| id.store), request.parameters.settings().backups.store];
    let has_stores = |node: &Location| {
        directory.node(node).is_some_and(|it| stores.iter().flatten().all(|name| it.stores.contains(name)))
    };
    if allowed.iter().any(|(node, _)| has_stores(node)) {
        allowed.retain(|(node, _)| has_stores(node));
    }
    // Beside its source, a copy needs no transfer and can share blocks.
    let source = request.source_id().and_then(|source| directory.volume(source));
    let home = source.map(|source| &source.holder);
    allowed.sort_by_cached_key(|(node, room)| {
        (
            Some(*node) != home,
            rank.get(node).copied().unwrap_or(usize::MAX),
            Reverse(room.minus(incoming.get(node).copied().unwrap_or_default())),
        )
    });

    let mut plan = Plan { nodes: Vec::new(), unfit: None, out_of_reach: named().find(is_unheard).map(unheard) };
    if !all_heard && (topology.requisite.is_empty() || topology.requisite.contains(&Segment::Anywhere)) {
        plan.out_of_reach.get_or_insert(RouteError::Unheard("every node, and no other has room".into()));
    }
    let size = expected_size(directory, request);
    let needs = source.map(|source| source.needs).unwrap_or_default().as_kind(request.kind);
    for (node, room) in allowed {
        if let Err(unfit) = directory.expect_fit(node, pool, needs) {
            plan.unfit.get_or_insert(unfit);
            continue;
        }
        match directory.link(node) {
            // The first is asked even if it looks full, so that a refusal is a node's own.
            Ok(link) if room >= size || plan.nodes.is_empty() => plan.nodes.push(link),
            Ok(_) => {}
            Err(down) => plan.out_of_reach = Some(down),
        }
    }
    Ok(plan)
}
