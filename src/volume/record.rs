//! All that is recorded about a volume or snapshot. Its serialized form is the on-disk format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    AccessType, BackupId, BackupNote, Bytes, CreateRequest, ENCRYPTION_KEY, Failover, FilesystemNotes, Generation,
    IdType, LastBackup, Location, Map, MkfsOptions, Needs, Parameters, PoolName, PoolTag, Provisioning, Settings,
    State, Status, Trash, Version, VolumeId, VolumeName,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    pub id: VolumeId,
    pub name: VolumeName,
    pub node: Location,
    pub pool: PoolName,
    /// A filesystem here means "was formatted", unless `needs` says that it awaits that.
    pub kind: AccessType,
    pub mkfs_options: MkfsOptions,
    pub claim: Option<String>,
    pub created_unix_nanos: u64,
    pub created_size: Bytes,
    pub created_settings: Settings,
    /// Like the other sizes but the requested one, it includes a LUKS header.
    pub size: Bytes,
    pub settings: Settings,
    /// The device size that the filesystem was last made or grown for.
    pub filesystem_size: Bytes,
    #[serde(default, skip_serializing_if = "FilesystemNotes::is_empty")]
    pub filesystem: FilesystemNotes,
    /// The size before it was rounded up. The first release did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_size: Option<Bytes>,
    #[serde(flatten)]
    pub needs: Needs,
    /// What it is a copy or a snapshot of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<VolumeId>,
    #[serde(flatten)]
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Membership>,
    /// What a thin snapshot counts as in its pool, in place of its size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub booked_size: Option<Bytes>,
    /// How long a snapshot's cut held back the writes to its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_micros: Option<u32>,
    /// A snapshot that only serves a backup, or a clone on another node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub temporary: bool,
    /// The Kubernetes cluster that it was made for. Only that cluster's sweeper may judge it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Made empty for a cluster, and never staged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untouched: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_from: Option<Box<BackupId>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_backup: Option<Box<LastBackup>>,
    /// On a temporary snapshot that a backup is made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<Box<BackupNote>>,
    /// While a volume that asks for a standby changes hands: the time that this copy's data is as of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub point_unix_nanos: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<Box<Replaced>>,
    /// Its PersistentVolume and claim as they were when it was deleted. Only a client reads this JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objects: Option<Box<str>>,
}

/// What an evacuation has copied a volume or snapshot from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Replaced {
    pub id: VolumeId,
    pub version: Version,
}

/// The group that a snapshot was taken in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Membership {
    pub id: VolumeId,
    pub name: VolumeName,
    pub members: usize,
}

/// What a copy takes over from its source.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kind: AccessType,
    pub size: Bytes,
    pub filesystem_size: Bytes,
    pub needs: Needs,
}

/// When a view was cut, and what that cost its source's writer.
#[derive(Clone, Copy)]
pub struct Moment {
    pub unix_nanos: u64,
    pub pause: Duration,
}

/// What makes a new id and record unlike any other.
pub struct Birth {
    pub node: Location,
    pub tag: PoolTag,
    pub random: u32,
    pub unix_nanos: u64,
}

impl Volume {
    pub fn new(request: &CreateRequest, size: Bytes, birth: Birth) -> Self {
        let Parameters { pool, failover, mkfs_options, encryption, .. } = &request.parameters;
        let capacity = size.minus(encryption.data_offset());
        let settings = request.parameters.settings();
        Self {
            id: VolumeId::new(IdType::Volume, &birth.node, pool, birth.tag, &request.name, birth.random),
            name: request.name.clone(),
            status: Status::new(*failover, birth.node.clone()),
            node: birth.node,
            pool: pool.clone(),
            kind: request.kind,
            mkfs_options: mkfs_options.clone(),
            claim: request.claim.clone(),
            created_unix_nanos: birth.unix_nanos,
            created_size: size,
            created_settings: settings.clone(),
            size,
            settings,
            filesystem_size: size,
            filesystem: FilesystemNotes::default(),
            requested_size: Some(Some(request.range.required()).filter(|asked| asked.0 > 0).unwrap_or(capacity)),
            needs: Needs { encryption: *encryption, awaits_format: !encryption.is_none(), ..Needs::default() },
            source: request.source_id(),
            group: None,
            booked_size: None,
            pause_micros: None,
            temporary: false,
            cluster: request.cluster.clone(),
            untouched: request.cluster.is_some() && request.source.is_none(),
            restored_from: request.backup_id().map(Box::new),
            last_backup: None,
            backup: None,
            point_unix_nanos: None,
            replaces: None,
            objects: None,
        }
    }

    pub fn snapshot(&self, name: &VolumeName, birth: Birth) -> Self {
        let settings = Settings { provisioning: self.settings.provisioning, ..Settings::default() };
        Self {
            id: VolumeId::new(IdType::Snapshot, &birth.node, &self.pool, birth.tag, name, birth.random),
            name: name.clone(),
            node: birth.node,
            created_unix_nanos: birth.unix_nanos,
            created_size: self.size,
            created_settings: settings.clone(),
            settings,
            source: Some(self.id),
            status: Status::default(),
            cluster: None,
            untouched: false,
            restored_from: None,
            last_backup: None,
            replaces: None,
            objects: None,
            ..self.clone()
        }
    }

    /// The record of what takes its place on another node. Topology never changes, so a volume gets a new id.
    pub fn evacuated(&self, version: Version, birth: Birth) -> Self {
        let replaces = Some(Replaced { id: self.id, version }.into());
        let copy = Self { node: birth.node.clone(), status: Status::default(), replaces, ..self.clone() };
        if self.is_snapshot() {
            return copy;
        }
        // No sweeper may judge it, since it is all there is for a moment before it has a PersistentVolume.
        let id = VolumeId::new(IdType::Volume, &birth.node, &self.pool, birth.tag, &self.name, birth.random);
        Self { id, cluster: None, untouched: false, last_backup: None, ..copy }
    }

    /// The record as it counts under the name that it is stored by. `None` if it is another's.
    pub fn stored_as(self, key: VolumeId) -> Option<Self> {
        if let Some(standby) = self.state().standby() {
            return match self.id.as_type(IdType::Standby) == key {
                true => Some(Self { id: key, created_unix_nanos: standby.volume_created_unix_nanos, ..self }),
                false => self.with_status(self.status.out_of_standby()).stored_as(key),
            };
        }
        match self.state().trash() {
            Some(Trash { key: its, before_undelete: Some(kept), .. }) if *its == key => {
                Self::clone(kept).stored_as(key)
            }
            Some(trash) if trash.key == key => Some(Self { id: key, ..self }),
            _ => (self.id == key).then(|| self.with_status(self.status.out_of_trash())),
        }
    }

    /// A younger volume, so that no copy of the lost one is ever taken for its past.
    pub fn promoted(&self, status: Status, point_unix_nanos: u64, now_unix_nanos: u64) -> Self {
        let (created_unix_nanos, point_unix_nanos) = (now_unix_nanos, Some(point_unix_nanos));
        Self { created_unix_nanos, point_unix_nanos, last_backup: None, ..self.with_status(status) }
    }

    /// An expansion that crashed before its record was written is completed, never cut back.
    pub fn with_length(self, length: Bytes) -> Self {
        if length > self.size { Self { size: length, status: self.status.withdrawn(), ..self } } else { self }
    }

    /// A snapshot's time is that of its content: nothing in it was written later.
    pub fn note_cut(&mut self, moment: Moment) {
        if self.is_snapshot() {
            self.created_unix_nanos = moment.unix_nanos;
            self.pause_micros = Some(moment.pause.as_micros().try_into().unwrap_or(u32::MAX));
        }
    }

    /// Makes a snapshot thin, at the size of the data that it is to hold.
    pub fn holding(self, data: Bytes) -> Self {
        let settings = Settings { provisioning: Provisioning::Thin, ..self.settings.clone() };
        Self { booked_size: Some(data.min(self.size)), created_settings: settings.clone(), settings, ..self }
    }

    pub fn is_encrypted(&self) -> bool {
        !self.needs.encryption.is_none()
    }

    pub fn data_offset(&self) -> Bytes {
        self.needs.encryption.data_offset()
    }

    /// The size that its workload sees.
    pub fn capacity(&self) -> Bytes {
        self.size.minus(self.data_offset())
    }

    /// What it counts as in its pool.
    pub fn booking(&self) -> Bytes {
        self.booked_size.unwrap_or(self.size)
    }

    pub fn state(&self) -> &State {
        self.status.state()
    }

    pub fn with_status(&self, status: Status) -> Self {
        Self { status, ..self.clone() }
    }

    pub fn is_snapshot(&self) -> bool {
        self.id.id_type() == IdType::Snapshot
    }

    /// The volume whose data it has: itself, or a snapshot's source.
    pub fn origin(&self) -> Option<VolumeId> {
        if self.is_snapshot() { self.source } else { Some(self.id) }
    }

    /// The id of the volume, snapshot or backup that it was made from.
    pub fn source_text(&self) -> Option<String> {
        self.source.map(String::from).or_else(|| self.restored_from.as_ref().map(ToString::to_string))
    }

    /// Whether another filesystem may have its UUID.
    pub fn is_copy(&self) -> bool {
        self.source.is_some() || self.restored_from.is_some()
    }

    pub fn is_pinned(&self) -> bool {
        self.status.ownership().is_none()
    }

    pub fn failover(&self) -> Failover {
        self.status.ownership().map(|ownership| ownership.failover).unwrap_or_default()
    }

    pub fn generation(&self) -> Generation {
        self.status.generation()
    }

    /// What a PersistentVolume keeps of an unpinned volume: enough to make it anew. It never changes.
    pub fn context(&self) -> Map {
        let Some(ownership) = self.status.ownership() else { return Map::new() };
        let mut context = self.parameters(&self.created_settings);
        let more = [
            ("name", self.name.as_str().into()),
            ("kind", self.kind.to_string()),
            ("origin", ownership.origin.to_string()),
        ];
        context.extend(more.map(|(key, value)| (key.into(), value)));
        context
    }

    pub fn shape(&self) -> Shape {
        Shape { kind: self.kind, size: self.size, filesystem_size: self.filesystem_size, needs: self.needs }
    }

    /// Whether its writes must never lack space. Nothing writes to a snapshot.
    pub fn is_reserved(&self) -> bool {
        self.id.id_type() == IdType::Volume && self.settings.provisioning == Provisioning::Thick
    }

    pub fn effective_parameters(&self) -> Map {
        self.parameters(&self.settings)
    }

    fn parameters(&self, settings: &Settings) -> Map {
        let fixed = [
            ("pool", self.pool.to_string()),
            ("failover", self.failover().to_string()),
            ("mkfsOptions", self.mkfs_options.to_string()),
            (ENCRYPTION_KEY, if self.is_encrypted() { self.needs.encryption.to_string() } else { String::new() }),
        ];
        let all = fixed.into_iter().chain(settings.entries());
        all.filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value)).collect()
    }

    /// What the filesystem has yet to grow by.
    pub fn pending_growth(&self) -> Option<Bytes> {
        (self.kind != AccessType::Block && self.filesystem_size < self.size)
            .then(|| self.size.minus(self.filesystem_size))
    }

    /// The size to give for a snapshot: Kubernetes restores into no claim that asks for less. 0 is unknown.
    pub fn restore_size(&self) -> Bytes {
        let is_round = [16, 100].into_iter().any(|step| self.size.round_down(Bytes::mebi(step)) == self.size);
        let looks_unrounded = self.claim.is_none() || (is_round && self.size > self.kind.minimum_size());
        self.requested_size.unwrap_or(if looks_unrounded { self.size } else { Bytes(0) })
    }
}
