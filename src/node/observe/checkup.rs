//! Looks at all pools at once, each from a thread of its own, so that what hangs hides nothing else.

use std::{
    collections::HashMap,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use super::{Fullness, PoolReport, Summary};
use crate::{
    linux::{
        DeviceTable, MountTable,
        nvme::{self, Wear},
    },
    node::{Node, OpenPool, access::Attachments, pools::LONGEST_SILENCE},
    volume::{Bytes, GrowthStop, IdType, PoolName, Reason, Volume, VolumeId},
};

/// With this many looks stuck in one pool, it is the pool that hangs.
const MOST_STUCK: usize = 4;

/// One thread's look at one pool. What it is stuck at is not looked at again until it returns.
pub struct Look {
    pool: usize,
    /// `None` while it is at the pool itself.
    volume: Option<VolumeId>,
    thread: JoinHandle<()>,
}

type Tables = (Arc<MountTable>, Arc<DeviceTable>);

pub type Overdue = parking_lot::Mutex<Vec<Look>>;

pub struct Reading {
    /// With the problems of its mounts, which a listing leaves out.
    pub summary: Summary,
    pub allocated: Bytes,
    pub fullness: Option<Fullness>,
    /// Why it does not grow, though it has passed its `growAt`.
    pub growth_stop: Option<GrowthStop>,
}

pub struct Checkup {
    pub pools: Vec<PoolReport>,
    pub volumes: Vec<Reading>,
    /// Snapshots, standbys and trash.
    pub copies: Vec<Reading>,
    pub wear: Vec<(PoolName, Wear)>,
    /// The volumes and snapshots that are being copied.
    pub unfinished: Vec<Arc<Volume>>,
}

enum Finding {
    Pool(PoolReport),
    NextIs(VolumeId),
    Volume(Reading),
    Wear(Vec<Wear>),
    End,
}

impl Node {
    pub fn pool_reports(self: &Arc<Self>) -> Vec<PoolReport> {
        self.ask_pools(false).pools
    }

    pub fn checkup(self: &Arc<Self>) -> Checkup {
        self.ask_pools(true)
    }

    fn ask_pools(self: &Arc<Self>, with_volumes: bool) -> Checkup {
        let (sender, findings) = mpsc::channel();
        let mut overdue = self.overdue.lock();
        overdue.retain(|look| !look.thread.is_finished());
        let start = |pool| {
            let stuck: Option<Vec<_>> = overdue.iter().filter(|look| look.pool == pool).map(|it| it.volume).collect();
            let (node, sender, stuck) = (self.clone(), sender.clone(), stuck.filter(|it| it.len() < MOST_STUCK)?);
            let look = move || node.look_at(pool, with_volumes, &stuck, |finding| drop(sender.send((pool, finding))));
            Some((pool, Look { pool, volume: None, thread: thread::Builder::new().spawn(look).ok()? }))
        };
        let mut looks: HashMap<_, _> = (0..self.pools.len()).filter_map(start).collect();
        drop((overdue, sender));

        let mut pools: Vec<_> = self.pools.iter().map(|slot| PoolReport::silent(slot)).collect();
        let (mut readings, mut wear) = (Vec::new(), Vec::new());
        while let Ok((pool, finding)) = findings.recv_timeout(LONGEST_SILENCE) {
            match finding {
                Finding::Pool(report) => pools[pool] = report,
                Finding::NextIs(id) => _ = looks.entry(pool).and_modify(|look| look.volume = Some(id)),
                Finding::Volume(reading) => readings.push(reading),
                Finding::Wear(all) => wear.extend(all.into_iter().map(|it| (self.pools[pool].spec.name.clone(), it))),
                Finding::End => _ = looks.remove(&pool),
            }
        }
        let stuck_at = |look: &Look| Some(self.silent(&*self.pools[look.pool].last_opened()?, look.volume?));
        readings.extend(looks.values().filter_map(stuck_at));
        self.overdue.lock().extend(looks.into_values());
        let records = readings.iter().filter_map(|it| it.summary.record.clone());
        let unfinished =
            records.filter(|it| it.state().progress().is_some() && it.id.id_type() != IdType::Journal).collect();
        let (volumes, copies) = readings.into_iter().partition(|it| it.summary.id.id_type() == IdType::Volume);
        Checkup { pools, volumes, copies, wear, unfinished }
    }

    fn look_at(&self, index: usize, with_volumes: bool, stuck: &[VolumeId], tell: impl Fn(Finding)) {
        let slot = &self.pools[index];
        let opened = slot.open();
        tell(Finding::Pool(PoolReport::new(slot, opened.as_deref())));
        if with_volumes && let Ok(pool) = &opened {
            if pool.expect_no_fault().is_ok() {
                tell(Finding::Wear(nvme::wear_under(&pool.disks().places())));
            }
            let tables = MountTable::read().ok().map(Arc::new).zip(DeviceTable::read().ok());
            for (id, _) in pool.entries() {
                tell(Finding::NextIs(id));
                let is_stuck = stuck.contains(&id);
                let reading = if is_stuck { Some(self.silent(pool, id)) } else { self.read(pool, id, tables.as_ref()) };
                reading.into_iter().map(Finding::Volume).for_each(&tell);
            }
        }
        tell(Finding::End);
    }

    /// Touches no disk.
    fn silent(&self, pool: &OpenPool, id: VolumeId) -> Reading {
        let record = pool.records(id..=id).pop();
        let summary = Summary {
            id,
            node: self.location.clone(),
            pool: pool.spec.name.clone(),
            size: record.as_ref().map_or(Bytes(0), |volume| volume.capacity()),
            record,
            problem: Some(Reason::DataUnreachable.because("it does not answer")),
            backups: self.backup_activity(id),
        };
        Reading { summary, allocated: Bytes(0), fullness: None, growth_stop: None }
    }

    fn read(&self, pool: &OpenPool, id: VolumeId, tables: Option<&Tables>) -> Option<Reading> {
        let (mut summary, mut fullness) = (self.summarise(pool, id, pool.entry(id)?), None);
        let tables = tables.filter(|_| id.id_type() == IdType::Volume && !self.uses.of(id).is_empty());
        if let Some(attachments) =
            tables.and_then(|(mounts, all)| Attachments::survey_in(self, id, mounts.clone(), all).ok())
        {
            self.add_problems_in_use(&mut summary, &attachments);
            let mut mounts = attachments.uses().filter_map(|note| attachments.at(&note.path));
            fullness = mounts.find_map(|(mount, _)| Fullness::of(summary.record.as_ref()?, mount));
        }
        let growth_stop = summary.record.as_ref().zip(fullness).and_then(|(it, full)| pool.next_size(it, full)?.err());
        Some(Reading { summary, allocated: pool.footprint(id).allocated, fullness, growth_stop })
    }
}
