//! How much I/O each volume does, for metrics and `berth top`.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    linux::{self, Counters, SysError},
    node::Node,
    volume::{IdType, Volume},
};

pub struct Traffic {
    pub volume: Arc<Volume>,
    pub counters: Counters,
}

impl Node {
    /// Of the volumes that are attached. Touches no disk.
    pub fn traffic(&self) -> Result<Vec<Traffic>, SysError> {
        let pools: Vec<_> = self.pools.last_opened().collect();
        let of_device = |name: &String| {
            let id =
                linux::volume_on(name).filter(|id| id.id_type() == IdType::Volume && linux::counts_traffic(name))?;
            pools.iter().find_map(|pool| pool.records(id..=id).pop()).zip(linux::counters(name).ok())
        };
        let mut all = BTreeMap::new();
        for (volume, more) in linux::whole_devices()?.iter().filter_map(of_device) {
            all.entry(volume.id).or_insert(Traffic { volume, counters: Counters::default() }).counters.add(more);
        }
        Ok(all.into_values().collect())
    }
}
