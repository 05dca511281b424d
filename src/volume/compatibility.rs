//! A request for a volume, and whether a volume satisfies it.

use super::{
    AccessType, BackupId, Bytes, ENCRYPTION_KEY, Filesystem, IdType, Map, MountOptions, Needs, ParameterError,
    Parameters, Quoted, Requirement, Secrets, Settings, Shape, SizeError, SizeRange, Volume, VolumeId, VolumeName,
};

#[derive(Clone, Debug)]
pub struct CreateRequest {
    pub name: VolumeName,
    pub kind: AccessType,
    /// No filesystem was named, so a copy keeps its source's.
    pub any_filesystem: bool,
    /// Only a parameter names the filesystem.
    pub kind_is_from_parameter: bool,
    pub mount_options: MountOptions,
    pub range: SizeRange,
    pub parameters: Parameters,
    pub topology: Requirement,
    pub source: Option<Source>,
    pub claim: Option<String>,
    /// The Kubernetes cluster that asks.
    pub cluster: Option<String>,
    pub secrets: Secrets,
}

/// The snapshot or volume to copy, as the caller named it.
#[derive(Clone, Debug)]
pub struct Source {
    pub id_type: IdType,
    pub text: String,
}

impl Source {
    pub fn id(&self) -> Option<VolumeId> {
        VolumeId::parse_as(self.id_type, &self.text)
    }
}

impl CreateRequest {
    pub fn source_id(&self) -> Option<VolumeId> {
        self.source.as_ref()?.id()
    }

    pub fn backup_id(&self) -> Option<BackupId> {
        self.source.as_ref().filter(|source| source.id_type == IdType::Snapshot)?.text.parse().ok()
    }

    /// What a copy of `source` is made as. Anything can be read as a block device.
    pub fn kind_for(&self, source: &Shape) -> Option<AccessType> {
        if self.kind == AccessType::Block {
            Some(AccessType::Block)
        } else {
            Some(source.kind).filter(|kind| self.accepts(*kind))
        }
    }

    /// The stored size of a new volume, or of a copy of `source`.
    pub fn size(&self, source: Option<(AccessType, Bytes)>, step: Bytes) -> Result<Bytes, SizeError> {
        let (kind, offset) = (source.map_or(self.kind, |(kind, _)| kind), self.parameters.encryption.data_offset());
        let finer = self.parameters.encryption.capacity_step(step);
        let capacity = match source {
            Some((_, size)) => self.range.size_for_copy(kind, size.minus(offset), finer),
            None => self.range.size_for_new(kind, finer),
        };
        self.range.with_header(kind, capacity?, offset, step)
    }

    /// A copy has the bytes of its source, so it can be neither encrypted nor decrypted on the way.
    pub fn expect_encryption_of(&self, source: Needs) -> Result<(), ParameterError> {
        let (wanted, has) = (self.parameters.encryption, source.encryption);
        let why = format!("volume_content_source was made with encryption={has}, and a copy has the same bytes");
        (wanted == has).then_some(()).ok_or_else(|| ParameterError::new(ENCRYPTION_KEY, wanted.name(), why, has))
    }

    fn accepts(&self, kind: AccessType) -> bool {
        kind == self.kind || (self.any_filesystem && self.source.is_some() && kind != AccessType::Block)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{field}: the volume has {has}, the request has {wants}")]
pub struct Mismatch {
    pub field: String,
    has: String,
    wants: String,
}

fn differs<T>(field: &str, has: impl ToString, wants: impl ToString) -> Result<T, Mismatch> {
    Err(Mismatch { field: field.into(), has: has.to_string(), wants: wants.to_string() })
}

impl Volume {
    /// A request is compatible when it describes the volume as it was created or as it is now.
    pub fn satisfies(&self, request: &CreateRequest) -> Result<(), Mismatch> {
        if self.is_pinned() && !request.topology.allows(&self.node) {
            return differs("accessibility_requirements", format!("the topology {}", self.node), "only other nodes");
        }
        // The first release could overlook that parameter, and made ext4.
        let was_overlooked = self.requested_size.is_none() && self.kind == AccessType::Mount(Filesystem::Ext4);
        if !(request.accepts(self.kind) || (request.kind_is_from_parameter && was_overlooked)) {
            let field = match (self.kind, request.kind) {
                (AccessType::Mount(_), AccessType::Mount(_)) => "volume_capabilities (fs_type)",
                _ => "volume_capabilities (access_type)",
            };
            return differs(field, self.kind, request.kind);
        }
        if ![self.size, self.created_size].iter().any(|size| request.range.contains(size.minus(self.data_offset()))) {
            return differs("capacity_range", format!("the size {}", self.capacity()), request.range);
        }
        let made_from = || (self.source, self.restored_from.as_deref().cloned());
        if request.source.as_ref().map(|source| (source.id(), request.backup_id())) != self.is_copy().then(made_from) {
            let show = |text: Option<String>| text.map_or("none".into(), |text| Quoted(&text).to_string());
            let wants = request.source.as_ref().map(|source| source.text.clone());
            return differs("volume_content_source", show(self.source_text()), show(wants));
        }
        self.has_parameters(&request.parameters, &Settings::default())
    }

    /// Judges only the parameters that `given` names, where a create takes the others as defaults.
    pub fn agrees_with(&self, parameters: &Parameters, given: &Map) -> Result<(), Mismatch> {
        let Parameters { pool, failover, mkfs_options, encryption, change } = parameters;
        let encryption = if given.contains_key(ENCRYPTION_KEY) { *encryption } else { self.needs.encryption };
        let failover = if given.contains_key("failover") { *failover } else { self.failover() };
        let pool = if given.contains_key("pool") { pool } else { &self.pool };
        let mkfs_options = if given.contains_key("mkfsOptions") { mkfs_options } else { &self.mkfs_options };
        let parameters = Parameters {
            pool: pool.clone(),
            failover,
            mkfs_options: mkfs_options.clone(),
            encryption,
            change: change.clone(),
        };
        self.has_parameters(&parameters, &self.created_settings)
            .or_else(|_| self.has_parameters(&parameters, &self.settings))
    }

    fn has_parameters(&self, parameters: &Parameters, unnamed: &Settings) -> Result<(), Mismatch> {
        if self.pool != parameters.pool {
            return differs("parameter pool", &self.pool, &parameters.pool);
        }
        if self.failover() != parameters.failover {
            return differs("parameter failover", self.failover(), parameters.failover);
        }
        if self.needs.encryption != parameters.encryption {
            return differs("parameter encryption", self.needs.encryption, parameters.encryption);
        }
        if self.mkfs_options != parameters.mkfs_options {
            let (has, wants) = (self.mkfs_options.to_string(), parameters.mkfs_options.to_string());
            return differs("parameter mkfsOptions", Quoted(&has), Quoted(&wants));
        }
        let wanted = parameters.change.applied_to(unnamed);
        let difference = self.settings.entries().zip(wanted.entries()).find(|(has, wants)| has != wants);
        match difference {
            Some(((key, has), (_, wants))) if wanted != self.created_settings => {
                let spelled = parameters.change.limits.iter().find(|change| change.kind.key() == key);
                differs(&format!("parameter {}", spelled.map_or(key, |change| &change.key)), has, wants)
            }
            _ => Ok(()),
        }
    }
}
