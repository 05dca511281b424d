//! Which loop and device-mapper devices may be a volume's, from one look at all of them.

use std::{collections::BTreeSet, fs, sync::Arc};

use parking_lot::Mutex;

use super::{SysError, device, loop_device, mapper};

/// A volume's id is in the name of a backing file, or of its directory.
const DEPTH: usize = 2;

/// The last table, and how many events the kernel had announced by then. Each attach is one.
static LAST: Mutex<Option<(String, Arc<DeviceTable>)>> = Mutex::new(None);

/// Each word of a backing file's path or of a mapper name, with the device's name.
pub struct DeviceTable(BTreeSet<(String, String)>);

impl DeviceTable {
    pub fn read() -> Result<Arc<Self>, SysError> {
        let mut events = fs::read_to_string("/sys/kernel/uevent_seqnum").ok();
        if let Some((_, table)) = LAST.lock().as_ref().filter(|(then, _)| Some(then) == events.as_ref()) {
            return Ok(table.clone());
        }
        let mut words = BTreeSet::new();
        for name in device::whole_devices()? {
            let its = if let Some(index) = loop_device::index_of(&name) {
                let path = loop_device::backing_path(index)?.unwrap_or_default();
                path.rsplit('/').take(DEPTH).flat_map(|name| name.split('.')).map(String::from).collect()
            } else if name.starts_with("dm-") {
                // It is announced before it has a name.
                mapper::words_of(&name).inspect_err(|_| events = None).unwrap_or_default()
            } else {
                Vec::new()
            };
            words.extend(its.into_iter().map(|word| (word, name.clone())));
        }
        let table = Arc::new(Self(words));
        *LAST.lock() = events.map(|events| (events, table.clone()));
        Ok(table)
    }

    /// Only narrows a search, since a device can change at any moment.
    pub(super) fn candidates<'a>(&'a self, label: &'a str) -> impl Iterator<Item = &'a str> {
        let found = self.0.range((label.to_owned(), String::new())..).take_while(|(word, _)| word.starts_with(label));
        found.map(|(_, name)| name.as_str()).collect::<BTreeSet<_>>().into_iter()
    }
}
