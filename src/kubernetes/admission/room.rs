//! What volumes take on another node, and whether it has that.

use super::Placer;
use crate::{
    cluster::VolumeReport,
    kubernetes::caches::Pv,
    volume::{
        Bytes, Encryption, IdType, Location, Needs, PoolName, Provisioning, VolumeId, largest_journal, placement_of,
    },
};

/// A volume, and what it takes on a node that does not have it.
#[derive(Clone, Default)]
pub(super) struct Load {
    pub owner: Option<Location>,
    pool: PoolName,
    provisioning: Provisioning,
    pub size: Bytes,
    needs: Needs,
    /// The room that nodes have booked for it: in a copy that is arriving, a standby or an old copy.
    booked: Vec<(Location, Bytes)>,
    /// With the time of each one's data.
    pub standbys: Vec<(Location, Option<u64>)>,
    /// Those of their nodes that had no room for the last round.
    pub full: Vec<Location>,
    pub move_to: Option<Location>,
    pub passed_over: Option<Location>,
}

impl Load {
    pub fn new(pool: PoolName, provisioning: Provisioning, size: Bytes) -> Self {
        Self { pool, provisioning, size, ..Default::default() }
    }

    /// `copies` are what an earlier try has made of it.
    pub fn of_copy(copy: &VolumeReport, copies: &[VolumeReport]) -> Self {
        let reported = copy.cost.as_ref().and_then(|cost| cost.booked);
        let size = reported.unwrap_or(copy.size.plus(copy.needs.encryption.data_offset()));
        let booked = copies.iter().map(|it| (it.holder.clone(), size)).collect();
        let provisioning = placement_of(&copy.parameters).unwrap_or_default().1;
        Self { needs: copy.needs, booked, ..Self::new(copy.pool.clone(), provisioning, size) }
    }

    /// Adds what it will take on `node` to `sums`, which have one entry for each pool and provisioning.
    pub fn add_to(&self, node: &Location, sums: &mut Vec<Self>) {
        let more = self.size.minus(self.booked_on(node).unwrap_or_default());
        match sums.iter_mut().find(|sum| (&sum.pool, sum.provisioning) == (&self.pool, self.provisioning)) {
            Some(sum) => sum.size = sum.size.plus(more),
            None => sums.push(Self::new(self.pool.clone(), self.provisioning, more)),
        }
    }

    /// As room that is really there, and not merely promised.
    pub fn with_largest_journal(&self) -> Self {
        Self { size: self.size.plus(largest_journal(self.size)), provisioning: Provisioning::Thick, ..self.clone() }
    }

    pub fn booked_on(&self, node: &Location) -> Option<Bytes> {
        let its = self.booked.iter().filter(|(holder, _)| holder == node).map(|(_, size)| *size);
        its.chain((self.owner.as_ref() == Some(node)).then_some(self.size)).max()
    }
}

/// How much of `loads` has a standby on `node`, and the time of the oldest of those.
pub(super) fn standing_by(node: &Location, loads: &[Load]) -> (Bytes, Option<u64>) {
    let on_node = |load: &Load| Some((load.size, load.standbys.iter().find(|(holder, _)| holder == node)?.1));
    let (sizes, times): (Vec<_>, Vec<_>) = loads.iter().filter_map(on_node).unzip();
    (sizes.into_iter().fold(Bytes(0), Bytes::plus), times.into_iter().min().flatten())
}

/// Why a node cannot take volumes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lack {
    Room(Bytes, String),
    Other(String),
}

impl Placer {
    pub(super) fn load_of(&self, pv: &Pv) -> Load {
        let reports = self.owners.reports(pv);
        let (owner, first) = (reports.likely_owner(pv).map(|owner| owner.node), reports.copies.first());
        let placement = |it: &VolumeReport| placement_of(&it.parameters).unwrap_or_default();
        let (pool, provisioning) = first.map_or_else(|| placement_of(&pv.context).unwrap_or_default(), placement);
        // What a failover has left behind serves for nothing.
        let is_same_volume =
            |copy: &&VolumeReport| first.is_none_or(|it| it.created_unix_nanos == copy.created_unix_nanos);
        let standbys: Vec<_> = reports.standbys.iter().filter(is_same_volume).collect();
        let directory = self.cluster.directory();
        let trash = pv.id.into_iter().flat_map(|id| directory.all(VolumeId::range_of(IdType::Trash, id.name_digest())));
        let bases = trash.filter(is_same_volume).filter(|old| old.sealed_copy_of() == pv.id);
        let in_place = bases.chain(standbys.iter().copied()).filter(|it| placement(it).1 == provisioning);
        let in_place = in_place.filter(|it| directory.makes_rounds(&it.holder));
        let booked = reports.copies.iter().filter(|copy| copy.is_incoming()).chain(in_place);
        let header = Encryption::among(&pv.context).data_offset();
        let booked =
            booked.filter(|it| directory.reaches(&it.holder)).map(|it| (it.holder.clone(), it.size.plus(header)));
        Load {
            booked: booked.collect(),
            standbys: standbys.iter().map(|it| (it.holder.clone(), it.point_unix_nanos)).collect(),
            full: standbys.iter().filter(|it| it.lacks_room()).map(|it| it.holder.clone()).collect(),
            move_to: pv.move_to.clone().filter(|node| Some(node) != owner.as_ref()),
            passed_over: pv.passed_over.clone(),
            owner,
            pool,
            provisioning,
            size: pv.size.plus(header),
            needs: first.map(|it| it.needs).unwrap_or_default(),
        }
    }

    /// The least room that would be left in a pool of `node` with all of `loads` there.
    pub(super) fn room_after(&self, node: &Location, loads: &[Load]) -> Result<Bytes, Lack> {
        let more = |load: &Load| load.size.minus(load.booked_on(node).unwrap_or_default());
        let coming: Vec<_> = loads.iter().filter(|load| load.owner.as_ref() != Some(node)).collect();
        let directory = self.cluster.directory();
        coming.iter().try_fold(Bytes(u64::MAX), |least, load| {
            directory.expect_fit(node, &load.pool, load.needs).map_err(|unfit| Lack::Other(unfit.to_string()))?;
            // Thin volumes need no more than a promise, which thick ones use up too.
            let competes = |other: &&&Load| {
                other.pool == load.pool
                    && (load.provisioning == Provisioning::Thin || other.provisioning == Provisioning::Thick)
            };
            let needed = coming.iter().filter(competes).map(|other| more(other)).fold(Bytes(0), Bytes::plus);
            let state = directory.node(node).filter(|_| directory.serves(node, &load.pool));
            let away = || Lack::Other(format!("the pool \"{}\" on {node} is missing, down or out of reach", load.pool));
            let available = state.ok_or_else(away)?.available(&load.pool, load.provisioning);
            if needed > available {
                return Err(Lack::Room(needed.minus(available), load.pool.to_string()));
            }
            Ok(least.min(available.minus(needed)))
        })
    }

    pub(super) fn explain(&self, node: &Location, lack: Lack) -> String {
        let (lacking, pool) = match lack {
            Lack::Room(lacking, pool) => (lacking, pool),
            Lack::Other(why) => return why,
        };
        let directory = self.cluster.directory();
        let trash = directory.all(VolumeId::starting_at(IdType::Trash, None));
        let trash = trash.filter(|it| it.holder == *node && it.pool.as_str() == pool).map(|it| it.size);
        let purge =
            trash.reduce(Bytes::plus).map(|size| format!(", where `berth volume purge` would free up to {size}"));
        format!("{node} lacks {lacking} in the pool \"{pool}\"{}", purge.unwrap_or_default())
    }
}
