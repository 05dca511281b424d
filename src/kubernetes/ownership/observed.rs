//! All that the next step of a volume's ownership depends on, as plain values.

use crate::{
    cluster::{Conflict, Holding, RouteError, VolumeReport},
    kubernetes::{ApiError, caches::Pv},
    volume::{Location, Map, Owner},
};

/// One round's picture. It starts with the PersistentVolume and the reports, and grows by the answers.
pub struct Observed {
    /// Read uncached, and before all else.
    pub pv: Pv,
    pub reports: Reports,
    /// A node in service whose agent has never been heard.
    pub unheard: Option<String>,
    pub holdings: Vec<(Location, Contact)>,
    pub answers: Vec<(Question, Result<bool, ApiError>)>,
}

/// What came of asking a node what it holds.
pub enum Contact {
    Holds(Holding),
    NoLink(RouteError),
    Failed(RouteError),
}

/// For the API server or a node, uncached.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Question {
    IsLost(Location),
    /// Whether the node has a standby that is whole, or may be.
    HasStandby(Location),
    /// Whether the PersistentVolume has changed since it was read.
    HasChanged,
    /// Whether the node is not being drained, or has a pod that stays there and needs the volume.
    /// With `guard` it gets its guard first, so that any drain which the answer misses will wait.
    CanKeep {
        node: Location,
        guard: bool,
    },
}

/// What a controller knows of a volume from memory. Any of it may be behind.
#[derive(Default)]
pub struct Reports {
    /// The one that counts first.
    pub copies: Vec<VolumeReport>,
    pub standbys: Vec<VolumeReport>,
    /// Those of the copies' holders that are connected.
    pub in_reach: Vec<Location>,
    pub conflict: Option<Conflict>,
    pub has_heard_all: bool,
    /// These two are about the owner that the PersistentVolume names.
    pub has_heard_owner: bool,
    pub owner_looks_gone: bool,
    /// The owner that this controller last wrote, which stays true if etcd forgets it.
    pub recorded: Option<Owner>,
}

impl Observed {
    pub fn contact(&self, node: &Location) -> Option<&Contact> {
        self.holdings.iter().find(|(asked, _)| asked == node).map(|(_, contact)| contact)
    }

    /// The copy that the node has just said it holds.
    pub fn copy_on(&self, node: &Location) -> Option<&VolumeReport> {
        if let Contact::Holds(holding) = self.contact(node)? { holding.copy() } else { None }
    }

    /// The last report of the volume, unless its record was damaged.
    pub fn last_report(&self) -> Option<&VolumeReport> {
        self.reports.copies.first().filter(|copy| !copy.is_pinned())
    }

    /// What the volume was made with.
    pub fn context(&self) -> &Map {
        self.last_report().and_then(|copy| copy.context.as_deref()).unwrap_or(&self.pv.context)
    }
}

/// The highest generation that any node has reported as its own.
pub fn highest_claim(copies: &[VolumeReport]) -> Option<Owner> {
    copies
        .iter()
        .filter(|copy| !copy.is_incoming())
        .rev()
        .max_by_key(|copy| copy.generation)
        .map(VolumeReport::as_owner)
}

impl Reports {
    /// The best guess that memory allows.
    pub fn likely_owner(&self, pv: &Pv) -> Option<Owner> {
        match (pv.implied_owner(), highest_claim(&self.copies)) {
            (Some(written), Some(reported)) if !self.outdates(&reported, &written) => Some(written),
            (None, _) if self.conflict.is_some() => None,
            (written, reported) => reported.or(written),
        }
    }

    /// Whether a report shows that the PersistentVolume is behind, as after a restore of etcd.
    ///
    /// Not while another node has a copy that it never gave up. Only a failover gets past one, and makes a new volume.
    fn outdates(&self, reported: &Owner, written: &Owner) -> bool {
        if reported.generation <= written.generation {
            return false;
        } else if reported.node == written.node || self.recorded.as_ref() == Some(reported) {
            return true;
        } else if !self.has_heard_owner && !self.has_heard_all && !self.owner_looks_gone {
            return false;
        }
        let birth = self.copies.iter().find(|copy| copy.holder == reported.node).map(|copy| copy.created_unix_nanos);
        !self.copies.iter().filter(|copy| copy.holder != reported.node).any(|copy| {
            (copy.generation >= written.generation || copy.holder == written.node)
                && !copy.is_incoming()
                && copy.sealed_for().is_none_or(|to| to.node != reported.node)
                && (self.in_reach.contains(&copy.holder) || Some(copy.created_unix_nanos) == birth)
        })
    }

    /// What could take the place of the owner's copy, newest first: its standbys, whole copies that have arrived,
    /// and the copy that it was made from.
    pub fn substitutes(&self, owner: &Owner) -> Vec<&VolumeReport> {
        let birth =
            self.copies.iter().find(|it| it.holder == owner.node && it.name.is_some()).map(|it| it.created_unix_nanos);
        let is_its = |copy: &&VolumeReport| match copy.has_arrived() && copy.version.is_none() {
            // A promotion that was cut short has made it a younger volume already.
            true => copy.generation > owner.generation,
            false => birth.is_none_or(|birth| birth == copy.created_unix_nanos),
        };
        let all =
            self.copies.iter().filter(|it| it.has_arrived() || it.sealed_for() == Some(owner)).chain(&self.standbys);
        let mut all: Vec<_> =
            all.filter(|it| it.holder != owner.node && it.point_unix_nanos.is_some()).filter(is_its).collect();
        all.sort_by_key(|copy| std::cmp::Reverse(copy.point_unix_nanos));
        all
    }

    /// Another node that has this very generation has been given the owner's disk.
    pub fn holder_of_moved_disk(&self, owner: &Owner) -> Option<Owner> {
        let others = self.copies.iter().filter(|it| it.holder != owner.node && self.in_reach.contains(&it.holder));
        others
            .filter(|it| !it.is_changing_hands())
            .map(VolumeReport::as_owner)
            .find(|it| it.generation == owner.generation)
    }
}
