//! Volumes that are gone for CSI and can still be brought back.

use std::{sync::Arc, time::Duration};

use crate::{
    linux::{self, filesystem},
    node::{NodeError, pools::LockedVolume},
    volume::{Cause, IdType, Status, Trash, Volume, VolumeId, VolumeName},
};

impl LockedVolume<'_> {
    pub fn note_claim(&mut self, claim: String, objects: Option<Box<str>>) -> Result<(), NodeError> {
        self.change(|volume| (volume.claim, volume.objects) = (Some(claim), objects))
    }

    pub fn move_to_trash(self, cause: Cause, keep: Duration) -> Result<(), NodeError> {
        self.let_go()?;
        let was = if self.state().standby().is_some() { self.id.as_type(IdType::Volume) } else { self.id };
        let now = linux::unix_seconds();
        let key = was.in_trash(self.pool.disks().tag(), u32::from_ne_bytes(linux::random()?));
        tracing::info!(id = %was, name = %self.name, %key, %cause, "into the trash");
        // The second that has begun does not count.
        let until_unix_seconds = now.saturating_add(keep.as_secs()).saturating_add(1);
        let trash = Trash { key, was, cause, since_unix_seconds: now, until_unix_seconds, before_undelete: None };
        let record = Volume { id: was, ..self.with_status(self.status.trashed(trash)) };
        self.rename(key, record).map(drop)
    }

    /// Under its old id, unless it gets a new name or is an old copy: then it becomes a pinned volume of its own.
    pub fn undelete(self, new_name: Option<VolumeName>) -> Result<Arc<Volume>, NodeError> {
        let (node, key, kept) = (self.node(), self.id, self.record());
        let trash = kept.state().trash().cloned().ok_or(NodeError::NotFound(IdType::Trash))?;
        let (was, is_old_copy) = (trash.was, matches!(trash.cause, Cause::Superseded(_)));
        // A crash in the first release could leave the new name here, and no id may go with another name than its own.
        let new_name = new_name
            .or_else(|| Some(kept.name.clone()).filter(|name| name.digest_as(was.id_type()) != was.name_digest()));
        // Nobody has made an object for it yet, so no sweeper may judge it.
        let mut volume = Volume {
            id: was,
            cluster: None,
            untouched: false,
            group: None,
            replaces: None,
            point_unix_nanos: None,
            ..kept.with_status(kept.status.undeleted())
        };
        if new_name.is_some() || is_old_copy {
            volume.name =
                new_name.unwrap_or_else(|| kept.name.with_suffix(&format!("-generation-{}", kept.generation())));
            let birth = self.pool.birth(&node.location)?;
            volume.id = VolumeId::new(was.id_type(), &birth.node, &volume.pool, birth.tag, &volume.name, birth.random);
            volume.source = if was.id_type() == IdType::Volume { Some(was) } else { kept.source };
            (volume.node, volume.status) = (birth.node, Status::default());
            // Its backups were the other volume's.
            (volume.restored_from, volume.last_backup) = (None, None);
        }
        volume.status = volume.status.trashed(Trash { before_undelete: Some(Volume::clone(&kept).into()), ..trash });
        let _new_name = (!self.lock.covers(volume.id)).then(|| self.lock.then(volume.id)).transpose()?;
        if node.pools.id_of(was.id_type(), &volume.name).is_some() || self.pool.entry(volume.id).is_some() {
            return Err(NodeError::NameTaken(volume.name));
        }
        if volume.id != was && was.id_type() == IdType::Volume {
            filesystem::renew_uuid(&volume, &self.pool.views().open(key, true)?.path)?;
        }
        self.let_go()?;
        tracing::info!(%key, id = %volume.id, name = %volume.name, "undeleted");
        self.rename(volume.id, volume)
    }
}
