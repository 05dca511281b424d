//! Volumes that are gone for CSI and can still be brought back.

use std::{sync::Arc, time::Duration};

use super::{Node, NodeError, OpenPool};
use crate::{
    linux::{self, filesystem},
    volume::{Cause, IdType, Phase, Trash, Volume, VolumeId, VolumeName},
};

pub(super) fn unix_seconds() -> u64 {
    linux::unix_nanos() / 1_000_000_000
}

impl Node {
    pub(super) fn move_to_trash(
        &self,
        pool: &OpenPool,
        volume: &Volume,
        cause: Cause,
        keep: Duration,
    ) -> Result<(), NodeError> {
        self.let_go(pool, volume.id)?;
        let (key, now) = (volume.id.in_trash(pool.store.tag(), u32::from_ne_bytes(linux::random()?)), unix_seconds());
        tracing::info!(id = %volume.id, name = %volume.name, %key, %cause, "into the trash");
        // The second that has begun does not count.
        let until_unix_seconds = now.saturating_add(keep.as_secs()).saturating_add(1);
        let trash =
            Trash { key, was: volume.id, cause, since_unix_seconds: now, until_unix_seconds, before_undelete: None };
        pool.rename(volume.id, key, Volume { trash: Some(trash), ..volume.clone() }).map(drop)
    }

    /// Under its old id, unless it gets a new name or is an old copy: then it becomes a pinned volume of its own.
    pub fn undelete(&self, key: VolumeId, new_name: Option<VolumeName>) -> Result<Arc<Volume>, NodeError> {
        let (pool, kept) = self.stored(key)?;
        let trash = kept.trash.clone().ok_or(NodeError::NotFound(IdType::Trash))?;
        let (was, is_old_copy) = (trash.was, matches!(trash.cause, Cause::Superseded(_)));
        // A crash in the first release could leave the new name here, and no id may go with another name than its own.
        let new_name = new_name
            .or_else(|| Some(kept.name.clone()).filter(|name| name.digest_as(was.id_type()) != was.name_digest()));
        // Nobody has made an object for it yet, so no sweeper may judge it.
        let mut volume = Volume {
            id: was,
            cluster: None,
            untouched: false,
            lent: None,
            trash: Some(Trash { before_undelete: Some(Volume::clone(&kept).into()), ..trash }),
            ..kept.in_phase(kept.generation(), Phase::Owned)
        };
        if new_name.is_some() || is_old_copy {
            volume.name =
                new_name.unwrap_or_else(|| kept.name.with_suffix(&format!("-generation-{}", kept.generation())));
            let birth = self.birth(&pool)?;
            volume.id = VolumeId::new(was.id_type(), &birth.node, &volume.pool, birth.tag, &volume.name, birth.random);
            (volume.node, volume.custody, volume.source) =
                (birth.node, None, if was.id_type() == IdType::Volume { Some(was) } else { kept.source });
        }
        let _name_turn =
            (volume.id.name_digest() != key.name_digest()).then(|| self.await_turn(volume.id)).transpose()?;
        if self.id_of(was.id_type(), &volume.name).is_some() || pool.entry(volume.id).is_some() {
            return Err(NodeError::NameTaken(volume.name));
        }
        if volume.id != was && was.id_type() == IdType::Volume {
            filesystem::renew_uuid(&volume, &pool.store.open(key, true)?.path)?;
        }
        self.let_go(&pool, key)?;
        tracing::info!(%key, id = %volume.id, name = %volume.name, "undeleted");
        pool.rename(key, volume.id, volume)
    }
}
