//! Snapshots and clones: their calls, and data that shows a torn copy.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use tonic::{Code, Status, transport::Channel};

use super::{
    Client, Spec, call,
    csi::{
        self,
        group_controller_client::GroupControllerClient,
        snapshot_metadata_client::SnapshotMetadataClient,
        volume_content_source::{SnapshotSource, Type, VolumeSource},
    },
    data_file, eventually, pattern,
};

const TO_STORE: &[(&str, &str)] = &[("store", "far")];

impl Spec {
    /// `id` is a snapshot's, a backup's or a volume's.
    pub fn from(mut self, id: &str) -> Self {
        let source = match id.starts_with(['s', 'b']) {
            true => Type::Snapshot(SnapshotSource { snapshot_id: id.into() }),
            false => Type::Volume(VolumeSource { volume_id: id.into() }),
        };
        self.0.volume_content_source = Some(csi::VolumeContentSource { r#type: Some(source) });
        self
    }
}

pub fn all_of<T>(stream: tonic::Streaming<T>) -> Result<Vec<T>, Status> {
    super::RUNTIME.block_on(tokio_stream::StreamExt::collect(stream))
}

fn ids_of(group: &csi::VolumeGroupSnapshot) -> (String, Vec<String>) {
    (group.group_snapshot_id.clone(), group.snapshots.iter().map(|it| it.snapshot_id.clone()).collect())
}

fn until_ready<T>(ask: impl Fn() -> Result<T, Status>, is_ready: fn(&T) -> bool) -> Result<T, Status> {
    let mut answer = None;
    eventually("the snapshot is ready or refused", || match answer.insert(ask()) {
        Ok(snapshot) => is_ready(snapshot),
        Err(status) => status.code() != Code::Aborted,
    });
    answer.unwrap()
}

impl Client {
    /// One call.
    pub fn begin_snapshot(&self, name: &str, source: &str) -> Result<csi::Snapshot, Status> {
        self.begin_snapshot_with(name, source, &[])
    }

    fn begin_snapshot_with(&self, name: &str, source: &str, pairs: &[(&str, &str)]) -> Result<csi::Snapshot, Status> {
        let (name, source_volume_id, parameters) = (name.into(), source.into(), super::map(pairs));
        let request = csi::CreateSnapshotRequest { name, source_volume_id, parameters };
        Ok(call(self.controller().create_snapshot(request))?.snapshot.unwrap())
    }

    pub fn snapshot_with(&self, name: &str, source: &str, pairs: &[(&str, &str)]) -> Result<csi::Snapshot, Status> {
        until_ready(|| self.begin_snapshot_with(name, source, pairs), |snapshot| snapshot.ready_to_use)
    }

    /// Until it is cut, for the store `far`.
    pub fn begin_backup(&self, name: &str, source: &str) -> Result<csi::Snapshot, Status> {
        until_ready(|| self.begin_snapshot_with(name, source, TO_STORE), |_| true)
    }

    pub fn back_up(&self, name: &str, source: &str) -> Result<csi::Snapshot, Status> {
        self.snapshot_with(name, source, TO_STORE)
    }

    /// Through any error. Returns its id.
    pub fn back_up_patiently(&self, name: &str, source: &str) -> String {
        let mut backup = None;
        eventually("the backup is whole", || backup.insert(self.back_up(name, source)).is_ok());
        backup.unwrap().unwrap().snapshot_id
    }

    pub fn back_up_group(&self, name: &str, sources: &[&str]) -> Result<csi::VolumeGroupSnapshot, Status> {
        until_ready(|| self.begin_group_with(name, sources, TO_STORE), |group| group.ready_to_use)
    }

    /// Repeats the call while the copy runs, as a snapshotter does.
    pub fn snapshot(&self, name: &str, source: &str) -> Result<csi::Snapshot, Status> {
        self.snapshot_with(name, source, &[])
    }

    pub fn begin_group(&self, name: &str, sources: &[&str]) -> Result<csi::VolumeGroupSnapshot, Status> {
        self.begin_group_with(name, sources, &[])
    }

    fn begin_group_with(
        &self,
        name: &str,
        sources: &[&str],
        pairs: &[(&str, &str)],
    ) -> Result<csi::VolumeGroupSnapshot, Status> {
        let (source_volume_ids, parameters) = (sources.iter().map(|id| (*id).into()).collect(), super::map(pairs));
        let request = csi::CreateVolumeGroupSnapshotRequest { name: name.into(), source_volume_ids, parameters };
        Ok(call(self.groups().create_volume_group_snapshot(request))?.group_snapshot.unwrap())
    }

    pub fn group(&self, name: &str, sources: &[&str]) -> Result<csi::VolumeGroupSnapshot, Status> {
        until_ready(|| self.begin_group(name, sources), |group| group.ready_to_use)
    }

    pub fn groups(&self) -> GroupControllerClient<Channel> {
        GroupControllerClient::new(self.0.clone())
    }

    pub fn get_group(&self, group: &csi::VolumeGroupSnapshot) -> Result<csi::VolumeGroupSnapshot, Status> {
        let (group_snapshot_id, snapshot_ids) = ids_of(group);
        let request = csi::GetVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids };
        Ok(call(self.groups().get_volume_group_snapshot(request))?.group_snapshot.unwrap())
    }

    pub fn delete_group(&self, group: &csi::VolumeGroupSnapshot) -> Result<(), Status> {
        let (group_snapshot_id, snapshot_ids) = ids_of(group);
        let request = csi::DeleteVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids };
        call(self.groups().delete_volume_group_snapshot(request)).map(drop)
    }

    /// The size and the ranges in each message. With no base, they are the allocated ones.
    pub fn metadata(
        &self,
        base: Option<&str>,
        target: &str,
        starting_offset: i64,
        max_results: i32,
    ) -> Result<Vec<(i64, Vec<csi::BlockMetadata>)>, Status> {
        let mut client = SnapshotMetadataClient::new(self.0.clone());
        let Some(base) = base else {
            let request = csi::GetMetadataAllocatedRequest { snapshot_id: target.into(), starting_offset, max_results };
            let messages = all_of(call(client.get_metadata_allocated(request))?)?;
            return Ok(messages.into_iter().map(|it| (it.volume_capacity_bytes, it.block_metadata)).collect());
        };
        let (base_snapshot_id, target_snapshot_id) = (base.into(), target.into());
        let request =
            csi::GetMetadataDeltaRequest { base_snapshot_id, target_snapshot_id, starting_offset, max_results };
        let messages = all_of(call(client.get_metadata_delta(request))?)?;
        Ok(messages.into_iter().map(|it| (it.volume_capacity_bytes, it.block_metadata)).collect())
    }

    pub fn ranges(&self, base: Option<&str>, target: &str) -> Result<Vec<Range<u64>>, Status> {
        let all = self.metadata(base, target, 0, 0)?.into_iter().flat_map(|(_, ranges)| ranges);
        Ok(all.map(|it| it.byte_offset.unsigned_abs()..(it.byte_offset + it.size_bytes).unsigned_abs()).collect())
    }

    pub fn delete_snapshot(&self, id: &str) -> Result<(), Status> {
        call(self.controller().delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: id.into() })).map(drop)
    }

    /// The ids, and the next token.
    pub fn snapshots(&self, request: csi::ListSnapshotsRequest) -> Result<(Vec<String>, String), Status> {
        let page = call(self.controller().list_snapshots(request))?;
        Ok((page.entries.into_iter().map(|entry| entry.snapshot.unwrap().snapshot_id).collect(), page.next_token))
    }

    /// Repeats the call after an uncertain answer, as a provisioner does.
    pub fn create_patiently(&self, spec: &Spec) -> Result<csi::Volume, Status> {
        let mut answer = None;
        eventually("the create has a final answer", || {
            let latest = answer.insert(self.create(spec));
            !latest.as_ref().is_err_and(|status| matches!(status.code(), Code::Aborted | Code::Unavailable))
        });
        answer.unwrap()
    }
}

fn open_data(target: &Path) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(data_file(target)).unwrap()
}

/// Writes this many MiB durably, of which no two neighbours are alike.
pub fn write_much(target: &Path, mebibytes: u8, seed: u8) -> std::io::Result<()> {
    let file = open_data(target);
    for index in 0..mebibytes {
        file.write_all_at(&pattern(seed.wrapping_add(index.wrapping_mul(2))), u64::from(index) << 20)?;
    }
    file.sync_all()
}

#[track_caller]
pub fn assert_much(target: &Path, mebibytes: u8, seed: u8) {
    let (file, mut found) = (File::open(data_file(target)).unwrap(), vec![0; 1 << 20]);
    for index in 0..mebibytes {
        file.read_exact_at(&mut found, u64::from(index) << 20).unwrap();
        assert!(found == pattern(seed.wrapping_add(index.wrapping_mul(2))), "MiB {index} at {target:?} differs");
    }
}

/// Far apart, with data between them, so that copying takes a while from one to the other.
const COUNTERS: [u64; 2] = [0, 8 << 20];

/// Runs `work` while a writer raises two counters durably, always the first before the second.
pub fn while_counting<T>(target: &Path, work: impl FnOnce() -> T) -> T {
    write_much(target, 9, 1).unwrap();
    let (file, stop) = (open_data(target), AtomicBool::new(false));
    let count = |number: u64| {
        for offset in COUNTERS {
            file.write_all_at(&number.to_le_bytes(), offset).and_then(|()| file.sync_data()).unwrap();
            super::spare_emulated_cpu(std::time::Duration::from_millis(50));
        }
    };
    count(1);
    thread::scope(|scope| {
        scope.spawn(|| (2..).take_while(|_| !stop.load(Ordering::Relaxed)).for_each(count));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, Ordering::Relaxed);
        outcome.unwrap()
    })
}

/// The counters are as they were at one moment.
#[track_caller]
pub fn assert_untorn(target: &Path) {
    let [first, second] = COUNTERS.map(|offset| {
        let mut bytes = [0; 8];
        open_data(target).read_exact_at(&mut bytes, offset).unwrap();
        u64::from_le_bytes(bytes)
    });
    assert!(second >= 1 && (second..=second + 1).contains(&first), "the counters are {first} and {second}");
}
