//! Snapshots of several volumes at one moment. A group has no record but its members'.

use std::{iter::zip, sync::Arc};

use super::{
    cut::{self, Plan},
    snapshot::{expect_parameters, made_final},
};
use crate::{
    node::{NameLock, Node, NodeError, OpenPool, threads::Work},
    volume::{Digest, IdType, Membership, SnapshotParameters, State, Volume, VolumeId, VolumeName},
};

pub struct GroupSnapshot {
    pub id: VolumeId,
    /// In the order of their sources' ids.
    pub members: Vec<Arc<Volume>>,
}

impl GroupSnapshot {
    fn first_uncut(&self) -> Option<&Volume> {
        self.members.iter().map(Arc::as_ref).find(|member| member.state().is_uncut())
    }

    /// With no ids, the caller has nothing to compare.
    fn expect_members(&self, ids: &[VolumeId]) -> Result<(), NodeError> {
        let are_all = ids.len() == self.members.len() && self.members.iter().all(|member| ids.contains(&member.id));
        if ids.is_empty() || are_all { Ok(()) } else { Err(NodeError::OtherMembers) }
    }

    fn expect_all(self, node: &Node) -> Result<Self, NodeError> {
        let missing = self
            .members
            .first()
            .and_then(|member| member.group.as_ref())
            .map_or(0, |group| group.members)
            .saturating_sub(self.members.len());
        let damaged =
            || NodeError::Damaged(format!("the records of {missing} of its snapshots are missing or unreadable"));
        if missing == 0 { Ok(self) } else { Err(node.pools.first_unavailable().unwrap_or_else(damaged)) }
    }
}

impl Node {
    /// `sources` ascend. Returns once all are cut.
    pub async fn create_group(
        self: &Arc<Self>,
        name: VolumeName,
        sources: Vec<VolumeId>,
        parameters: SnapshotParameters,
    ) -> Result<GroupSnapshot, NodeError> {
        self.cut_group(name, sources, parameters, |_| {}).await.map_err(made_final)
    }

    /// The same, and it tells a lack of room from other refusals.
    pub(super) async fn cut_group(
        self: &Arc<Self>,
        name: VolumeName,
        sources: Vec<VolumeId>,
        parameters: SnapshotParameters,
        edit: impl Fn(&mut Volume) + Send + 'static,
    ) -> Result<GroupSnapshot, NodeError> {
        let digest = name.digest_as(IdType::Group);
        let share = sources.first().and_then(|id| self.pools.slot_of(*id)).map(|slot| (slot, Work::Change));
        let group = self
            .exclusively_in(share, digest, move |lock| lock.find_or_take_group(&name, &sources, &parameters, edit))
            .await?;
        let Some(uncut) = group.first_uncut() else { return Ok(group) };
        self.await_job(uncut.id).await;
        self.exclusively(group.id, move |lock| lock.expect_group_cut(digest)?.ok_or(NodeError::Busy)).await
    }

    pub fn group(&self, id: VolumeId, members: &[VolumeId]) -> Result<GroupSnapshot, NodeError> {
        let group = self.find_group(id)?.filter(|group| group.first_uncut().is_none());
        let group = group.ok_or(NodeError::NotFound(IdType::Group))?.expect_all(self)?;
        group.expect_members(members).map(|()| group)
    }

    /// `None` only when every pool has been read.
    fn find_group(&self, id: VolumeId) -> Result<Option<GroupSnapshot>, NodeError> {
        let unavailable = self.pools.first_unavailable();
        match (self.group_named(id.name_digest()).filter(|group| group.id == id), self.pools.find(id)) {
            (Some(group), _) => Ok(Some(group)),
            (None, Ok(_) | Err(NodeError::NotFound(_))) => unavailable.map_or(Ok(None), Err),
            (None, Err(error)) => Err(error),
        }
    }

    fn group_named(&self, name: Digest) -> Option<GroupSnapshot> {
        let mut members: Vec<_> =
            self.pools.iter().filter_map(|slot| slot.at_hand()).flat_map(|pool| pool.members(name)).collect();
        members.sort_by_key(|member| member.source);
        Some(GroupSnapshot { id: members.first()?.group.as_ref()?.id, members })
    }
}

impl NameLock {
    fn find_or_take_group(
        &self,
        name: &VolumeName,
        sources: &[VolumeId],
        parameters: &SnapshotParameters,
        edit: impl Fn(&mut Volume),
    ) -> Result<GroupSnapshot, NodeError> {
        let (node, digest) = (&self.node, name.digest_as(IdType::Group));
        // Looked for first, so that a disk that has just returned is heard.
        let records: Vec<_> = sources.iter().map(|source| node.ready(*source)).collect();
        if let Some(group) = node
            .group_named(digest)
            .filter(|group| group.first_uncut().is_none_or(|uncut| node.jobs.is_running(uncut.id)))
        {
            let group = group.expect_all(node)?;
            if !group.members.iter().map(|member| member.source).eq(sources.iter().copied().map(Some)) {
                return Err(NodeError::SnapshotOfAnother(name.clone()));
            }
            group.members.iter().try_for_each(|member| expect_parameters(name, member, parameters))?;
            let failure = group.members.iter().find(|member| matches!(member.state(), State::Failed(_)));
            return failure.map_or(Ok(()), |member| node.expect_ready(member)).map(|()| group);
        } else if let Some(group) = self.expect_group_cut(digest)? {
            return Ok(group);
        }

        let records = records.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (first, _) = records.first().ok_or(NodeError::NotFound(IdType::Volume))?;
        let birth = first.birth(&node.location)?;
        let id = VolumeId::new(IdType::Group, &birth.node, &first.spec.name, birth.tag, name, birth.random);
        let group = Some(Membership { id, name: name.clone(), members: sources.len() });
        let lock_of = |(pool, source): &(Arc<OpenPool>, Arc<Volume>)| {
            self.then(source.snapshot(&name.of_member(&source.name), pool.birth(&node.location)?).id)
        };
        let locks = records.iter().map(lock_of).collect::<Result<Vec<_>, _>>()?;
        let source_locks = sources.iter().map(|source| self.then(*source)).collect::<Result<Vec<_>, _>>()?;
        let sources = zip(&source_locks, sources)
            .map(|(lock, id)| lock.ready(*id)?.into_source())
            .collect::<Result<Vec<_>, _>>()?;
        let mut plans = Vec::new();
        for (lock, source) in zip(&locks, &sources) {
            let mut copy =
                Volume { group: group.clone(), ..source.snapshot(&name.of_member(&source.volume.name), parameters)? };
            edit(&mut copy);
            if node.pools.id_of(IdType::Snapshot, &copy.name).is_some() {
                return Err(NodeError::NameTaken(copy.name));
            }
            plans.push(Plan { lock, pool: source.volume.pool.clone(), copy });
        }
        Ok(GroupSnapshot { id, members: cut::begin(plans, sources)? })
    }

    /// Removes a group that no job is going to cut. `None` if there is none, or it may be begun afresh.
    fn expect_group_cut(&self, name: Digest) -> Result<Option<GroupSnapshot>, NodeError> {
        // Asked first: once the job has ended, the records are as it has left them.
        let is_running = self
            .node
            .group_named(name)
            .is_some_and(|group| group.members.iter().any(|it| self.node.jobs.is_running(it.id)));
        let Some(group) = self.node.group_named(name) else { return Ok(None) };
        match group.first_uncut() {
            None => group.expect_all(&self.node).map(Some),
            Some(uncut) if is_running => self.node.expect_ready(uncut).map(|()| None),
            Some(uncut) => {
                let refusal = self.node.jobs.refusal(uncut.id);
                self.delete_group(group.id, &[]).and(refusal.map_or(Ok(None), Err))
            }
        }
    }

    pub fn delete_group(&self, id: VolumeId, members: &[VolumeId]) -> Result<(), NodeError> {
        let Some(group) = self.node.find_group(id)? else {
            // An unreadable record does not say what it belongs to.
            return members.iter().try_for_each(|member| match self.node.pools.stored(*member) {
                Err(NodeError::NotFound(_)) | Ok(_) => Ok(()),
                Err(error) => Err(error),
            });
        };
        let group = match group.first_uncut() {
            // Some members may never have been made, or be gone already, but none may be out of sight.
            Some(_) if group.members.len() < group.members[0].group.as_ref().map_or(0, |it| it.members) => {
                self.node.pools.first_unavailable().map_or(Ok(group), Err)?
            }
            Some(_) => group,
            None => group.expect_all(&self.node).and_then(|group| group.expect_members(members).map(|()| group))?,
        };
        let locks = group.members.iter().map(|member| self.then(member.id)).collect::<Result<Vec<_>, _>>()?;
        cut::erase_together(
            zip(&locks, &group.members).map(|(lock, member)| lock.stored(member.id)).collect::<Result<_, _>>()?,
        )
    }
}
