//! Finds out who owns an unpinned volume, and finishes or undoes whatever a crash has left half done.
//!
//! Controllers share nothing but the PersistentVolume, so each step that decides is a swap on that.

use std::time::Duration;

use super::{ApiError, Kubernetes, events::Tone, objects::Pv};
use crate::{
    cluster::{Link, RouteError, VolumeReport},
    volume::{Location, Owner, VolumeId},
};

/// Each round ends with one step taken, and no state is this many steps from rest.
const MOST_ROUNDS: usize = 12;
const ARRIVAL_MEMORY: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum OwnershipError {
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("its data is on the node {node}, which is not confirmed lost: {why}")]
    OwnerAway { node: Location, why: RouteError },
    #[error("its data is on the node {0}, which is lost, and failover=durability waits for that node to return")]
    OwnerLost(Location),
    #[error("the volume is changing hands; try again")]
    Contended,
    #[error("the volume has been deleted")]
    Deleted,
    #[error("its owner, the node {0}, no longer has the volume")]
    Missing(Location),
    #[error("the volume is not pinned, and no PersistentVolume holds its ownership")]
    NoPersistentVolume,
    #[error("the volume is pinned to its node; clone it to get its data elsewhere")]
    Pinned,
    #[error("its node is lost, and it cannot be made anew: {0}")]
    Unreplaceable(&'static str),
    #[error("the pod {0} uses the volume")]
    UsedBy(String),
    #[error("the node {0} is being drained or has been deleted, and no pod that stays there needs the volume")]
    Draining(Location),
    #[error("no other node that takes pods has room for the volume")]
    NoRoom,
}

pub struct Standing {
    pub pv: Pv,
    pub title: Owner,
    /// The link to the owner and its copy, which is at rest, or why it cannot be asked.
    pub owner: Result<(Link, VolumeReport), RouteError>,
}

impl Standing {
    pub fn reached(self) -> Result<(Link, VolumeReport), OwnershipError> {
        self.owner.map_err(|why| OwnershipError::OwnerAway { node: self.title.node, why })
    }
}

impl Kubernetes {
    pub(super) async fn settle(&self, id: VolumeId) -> Result<Standing, OwnershipError> {
        for _ in 0..MOST_ROUNDS {
            let pv = self.deed(id).await?.ok_or(OwnershipError::NoPersistentVolume)?;
            match self.step(id, pv).await {
                Ok(Some(standing)) => return Ok(standing),
                Ok(None) | Err(OwnershipError::Contended) => {}
                Err(error) => return Err(error),
            }
        }
        Err(OwnershipError::Contended)
    }

    /// `None` after a change.
    async fn step(&self, id: VolumeId, pv: Pv) -> Result<Option<Standing>, OwnershipError> {
        if pv.is_deleted {
            return Err(OwnershipError::Deleted);
        }
        let title = self.likely_title(&pv).ok_or_else(|| RouteError::Unheard("the volume's node".into()))?;
        if pv.title.as_ref() != Some(&title) {
            return self.entitle(&pv, &title).await.map(|()| None);
        }
        let link = self.cluster.directory().link(&title.node);
        let (link, holding) = match link {
            Ok(link) => link.holding(id).await.map(|holding| (link, holding))?,
            Err(why) => match self.successor(id, &title).await {
                Some(heir) => return self.entitle(&pv, &heir).await.map(|()| None),
                None => return Ok(Some(Standing { pv, title, owner: Err(why) })),
            },
        };
        let is_its =
            |copy: &&VolumeReport| copy.is_whole() && (!copy.is_incoming() || copy.generation == title.generation);
        let Some(copy) = holding.copy().filter(is_its).cloned() else {
            let onward = holding.gone_to().cloned().filter(|gone| gone.generation > title.generation);
            return match onward.or_else(|| self.heir(id, &title)) {
                Some(next) => self.entitle(&pv, &next).await.map(|()| None),
                // It may have moved while this was looked up.
                None if self.read_pv(&pv.name).await?.is_some_and(|now| now.version != pv.version) => Ok(None),
                None if let Some(conflict) = self.cluster.directory().conflict(id) => {
                    Err(RouteError::Conflict(conflict).into())
                }
                None if self.cluster.has_heard_all() => Err(OwnershipError::Missing(title.node)),
                None => Err(RouteError::Unheard("every node, and the volume's owner lacks it".into()).into()),
            };
        };

        if copy.is_pinned() {
            return Err(OwnershipError::Pinned);
        }
        let leaving = copy.sealed_for().cloned().filter(|to| to.generation >= title.generation);
        if copy.generation > title.generation {
            self.entitle(&pv, &Owner { generation: copy.generation, ..title }).await?;
        } else if copy.is_incoming() {
            // The old copy goes first, so that it cannot be taken for the volume once the new one is in use.
            self.retire_others(id, &title, false).await;
            self.announce_arrival(id, &pv, &title, copy.version.is_some()).await;
            link.confirm(id, &title).await?;
        } else if let Some(to) = leaving {
            let next = if self.has_taken_over(id, &to).await? {
                to
            } else {
                Owner { generation: to.generation.next(), ..title }
            };
            self.entitle(&pv, &next).await?;
        } else if copy.generation < title.generation {
            link.confirm(id, &title).await?;
        } else {
            self.expect_no_forgotten_failover(id, &copy)?;
            self.cluster.note_owner(id, &title.node);
            return Ok(Some(Standing { pv, title, owner: Ok((link, copy)) }));
        }
        Ok(None)
    }

    /// Who has all the data of an owner that is out of reach.
    async fn successor(&self, id: VolumeId, title: &Owner) -> Option<Owner> {
        let last_report = self
            .cluster
            .directory()
            .copies(id)
            .iter()
            .find(|copy| copy.holder == title.node)
            .and_then(|copy| copy.sealed_for().cloned());
        // Only a higher generation on the PersistentVolume can have undone a seal.
        match last_report.filter(|to| to.generation > title.generation) {
            Some(to) => self.has_taken_over(id, &to).await.ok()?.then_some(to),
            None => self.heir(id, title).filter(|_| self.looks_gone(title.node.digest())),
        }
    }

    /// Another node that has this very generation has been given the owner's disk.
    fn heir(&self, id: VolumeId, title: &Owner) -> Option<Owner> {
        let directory = self.cluster.directory();
        let is_heir = |copy: &&VolumeReport| {
            copy.holder != title.node
                && copy.generation == title.generation
                && !copy.is_changing_hands()
                && directory.reaches(&copy.holder)
        };
        directory.copies(id).iter().find(is_heir).map(VolumeReport::as_owner)
    }

    /// Whether the node that a copy was sealed for has all of it, or has had.
    async fn has_taken_over(&self, id: VolumeId, to: &Owner) -> Result<bool, OwnershipError> {
        let link = self.cluster.directory().link(&to.node);
        if link.is_err() && self.is_lost(to.node.digest()).await? {
            return Ok(false);
        }
        let holding = link?.holding(id).await?;
        let has = |copy: &VolumeReport| {
            copy.is_whole()
                && if copy.is_incoming() { copy.generation == to.generation } else { copy.generation >= to.generation }
        };
        Ok(holding.copy().is_some_and(has) || holding.gone_to().is_some_and(|gone| gone.generation > to.generation))
    }

    async fn announce_arrival(&self, id: VolumeId, pv: &Pv, title: &Owner, has_data: bool) {
        // Several callers can settle one arrival at once.
        if !self.is_news(format!("arrived {id} {}", title.generation), ARRIVAL_MEMORY) {
            return;
        }
        self.meters.arrivals.get_or_create(&[("outcome", if has_data { "moved" } else { "replaced" })]).inc();
        let (tone, reason, what) = match has_data {
            true => (Tone::Normal, "VolumeMoved", "has arrived with all its data"),
            false => (Tone::Warning, "VolumeReplaced", "has lost its node, and is now a new, empty volume"),
        };
        self.tell(pv.claim.as_ref(), tone, reason, format!("The volume {} {what} on the node {}", pv.name, title.node))
            .await;
    }

    /// What is out of reach or in use is left for later.
    pub(super) async fn retire_others(&self, id: VolumeId, owner: &Owner, deleted: bool) {
        let links: Vec<_> = {
            let directory = self.cluster.directory();
            let is_older = |copy: &VolumeReport| {
                copy.generation < owner.generation
                    || (copy.is_incoming() && (deleted || copy.generation == owner.generation))
            };
            let mut nodes: Vec<_> =
                directory.copies(id).iter().filter(|copy| is_older(copy)).map(|copy| &copy.holder).collect();
            nodes.extend(directory.node_by_digest(id.node_digest()).filter(|_| deleted));
            nodes.into_iter().filter(|node| **node != owner.node).filter_map(|node| directory.link(node).ok()).collect()
        };
        for link in links {
            if let Err(error) = link.retire(id, owner, deleted).await {
                tracing::warn!(volume = %id, node = %link.node, %error, "an old copy is not set aside yet");
            }
        }
    }

    /// The node that calls for a volume or snapshot go to.
    pub async fn locate(&self, id: VolumeId) -> Result<Link, OwnershipError> {
        if self.is_known_to_move(id) {
            match self.settle(id).await {
                Err(OwnershipError::NoPersistentVolume) => {}
                other => return Ok(other?.reached()?.0),
            }
        }
        Ok(self.cluster.route(id)?)
    }
}
