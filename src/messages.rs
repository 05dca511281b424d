//! The messages that the client and the servers both make.

use crate::{
    proto::{berth, csi},
    volume::{BackupId, IdType, TOPOLOGY_KEY, VolumeId},
};

pub fn topology(node: &str) -> csi::Topology {
    csi::Topology { segments: [(TOPOLOGY_KEY.into(), node.into())].into() }
}

/// `None` for what is no id.
pub fn content_source(id: String) -> Option<csi::VolumeContentSource> {
    use csi::volume_content_source::{SnapshotSource, Type, VolumeSource};
    let id_type = id.parse::<BackupId>().map(|_| IdType::Snapshot).or(id.parse().map(|id: VolumeId| id.id_type()));
    let source = match id_type.ok()? {
        IdType::Snapshot => Type::Snapshot(SnapshotSource { snapshot_id: id }),
        _ => Type::Volume(VolumeSource { volume_id: id }),
    };
    Some(csi::VolumeContentSource { r#type: Some(source) })
}

impl berth::Volume {
    pub fn is_arriving(&self) -> bool {
        self.custody.as_ref().is_some_and(|custody| custody.arriving)
    }
}
