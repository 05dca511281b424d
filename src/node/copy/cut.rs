//! Begins copies of one moment: all sources are frozen, all views are cut, and all are thawed.
//!
//! A group's members are uncut until every view is durable, so a crash leaves all of them or an uncut one.

use std::{iter::zip, path::Path, sync::Arc};

use super::{
    passes,
    source::{Source, marks, written_under_freeze},
};
use crate::{
    linux::{self, filesystem, freeze},
    node::{NameLock, NodeError, OpenPool, pools::LockedVolume},
    pool::{Cut, Hold},
    volume::{Progress, Version, Volume},
};

/// A copy that is yet to be made.
pub struct Plan<'a> {
    pub lock: &'a NameLock,
    pub pool: Arc<OpenPool>,
    pub copy: Volume,
}

impl<'a> Plan<'a> {
    fn create(
        &self,
        progress: Option<Progress>,
        hold: Hold,
        cut: Option<(Box<dyn Cut + '_>, u64)>,
    ) -> Result<LockedVolume<'a>, NodeError> {
        let mut copy = progress
            .map_or_else(|| self.copy.clone(), |progress| self.copy.with_status(self.copy.status.copying(progress)));
        cut.iter().for_each(|(_, time)| copy.note_cut(*time));
        let renew_uuid = |data: &Path, copy: &mut Volume| Ok(filesystem::renew_uuid(copy, data)?);
        let is_shared_clone = cut.is_some() && !copy.is_snapshot();
        self.lock.create(&self.pool, copy, hold, cut.map(|(cut, _)| cut), is_shared_clone.then_some(&renew_uuid))
    }
}

/// Each plan copies the source in its place. Jobs go on with what is not whole. An error leaves nothing.
pub fn begin(plans: &[Plan], sources: &[Source]) -> Result<Vec<Arc<Volume>>, NodeError> {
    let holds = plans.iter().map(|plan| plan.pool.book_new(&plan.copy)).collect::<Result<Vec<_>, _>>()?;
    let cuts = zip(plans, sources).map(|(plan, source)| prepare(plan, source, plans.len() > 1));
    let cuts = cuts.collect::<Result<Option<Vec<_>>, _>>()?;
    // One that is cut in a single step needs no holding while all the others stand still.
    let allowed = usize::from(cuts.is_some() || plans.len() == 1);
    if let Some(source) = sources.iter().filter(|source| source.is_unfreezable).nth(allowed) {
        return Err(source.cannot_be_held());
    }
    let begun = match cuts {
        Some(cuts) => cut_first(plans, sources, holds, cuts),
        None => copy_first(plans, sources, holds),
    };
    begun.inspect_err(|_| {
        if let Err(error) =
            erase_together(plans.iter().filter_map(|plan| plan.lock.stored(plan.copy.id).ok()).collect())
        {
            tracing::warn!(%error, "a half-made copy stays until it counts as abandoned");
        }
    })
}

fn prepare<'a>(plan: &Plan, source: &'a Source, is_group: bool) -> Result<Option<Box<dyn Cut + 'a>>, NodeError> {
    let (volume, pool) = (&source.volume, &source.volume.pool);
    let would_freeze_twice = is_group && source.mount.is_some() && pool.views().cut_freezes(volume.kind);
    if (would_freeze_twice && !freeze::can_nest()) || pool.expect_no_fault().is_err() {
        return Ok(None);
    }
    pool.views().prepare_cut(volume, &plan.copy, &pool.ledger).map_err(|error| NodeError::unmade(&plan.copy, error))
}

fn cut_first(
    plans: &[Plan],
    sources: &[Source],
    holds: Vec<Hold>,
    cuts: Vec<Box<dyn Cut + '_>>,
) -> Result<Vec<Arc<Volume>>, NodeError> {
    let uncut = |source: &Source| Progress::start(None, source.volume.size);
    // A target comes before its view, which would take the clean space that it needs.
    let mut unspent = Vec::new();
    for ((plan, source), (hold, cut)) in zip(zip(plans, sources), zip(holds, &cuts)) {
        unspent.push(if cut.shares() {
            Some(hold)
        } else {
            plan.create(Some(uncut(source)), hold, None).map(|_| None)?
        });
    }
    let time = cut_together(plans, sources, &cuts)?;

    let mut made = Vec::new();
    for ((plan, source), (hold, cut)) in zip(zip(plans, sources), zip(unspent, cuts)) {
        let status = &plan.copy.status;
        made.push(match hold {
            Some(hold) => {
                (plan.create((plans.len() > 1).then(|| uncut(source)), hold, Some((cut, time)))?, status.clone())
            }
            None => {
                cut.keep_view().map_err(|error| NodeError::unmade(&plan.copy, error))?;
                let progress = Progress::start(Some(Version::of(plan.copy.id)), source.volume.size);
                (plan.lock.stored(plan.copy.id)?, status.copying(progress))
            }
        });
    }
    for (copy, status) in made.iter_mut().filter(|(copy, _)| copy.state().is_uncut()) {
        copy.change(|copy| (copy.note_cut(time), copy.status = status.clone()).0)?;
    }
    let start = |(copy, _): (LockedVolume, _)| {
        tracing::info!(id = %copy.id, shared = copy.state().is_ready(), "cut");
        copy.start_local_job()
    };
    Ok(made.into_iter().map(start).collect())
}

/// Returns a time just after the cuts.
fn cut_together(plans: &[Plan], sources: &[Source], cuts: &[Box<dyn Cut + '_>]) -> Result<u64, NodeError> {
    let is_group = sources.len() > 1;
    let needs_freeze = |source: &&Source| is_group || !source.volume.pool.views().cut_freezes(source.volume.kind);
    let _frozen = sources.iter().filter(needs_freeze).map(Source::freeze).collect::<Result<Vec<_>, _>>()?;
    let held = if is_group { sources } else { &[] };
    let before = marks(held)?;
    zip(plans, cuts).try_for_each(|(plan, cut)| cut.cut().map_err(|error| NodeError::unmade(&plan.copy, error)))?;
    let (time, after) = (linux::unix_nanos(), marks(held)?);
    // A freeze can end early, and a process can keep a device open behind Berth's back.
    if zip(before, after).filter(|(before, after)| before != after).count() > 1 {
        Err(written_under_freeze())
    } else {
        Ok(time)
    }
}

fn copy_first(plans: &[Plan], sources: &[Source], holds: Vec<Hold>) -> Result<Vec<Arc<Volume>>, NodeError> {
    let create = |((plan, source), hold): ((&Plan, &Source), _)| {
        let version = source.volume.is_snapshot().then(|| Version::of(source.volume.id));
        let copy = plan.create(Some(Progress::start(version, source.volume.size)), hold, None)?;
        tracing::info!(id = %copy.id, size = %copy.size, "created, to be filled from its source");
        Ok(if version.is_some() { copy.start_local_job() } else { copy.record() })
    };
    let copies = zip(zip(plans, sources), holds).map(create).collect::<Result<Vec<_>, NodeError>>()?;
    if let Some(plan) = plans.first().filter(|_| copies.iter().all(|copy| copy.state().is_uncut())) {
        passes::start(&plan.lock.node, copies.clone());
    }
    Ok(copies)
}

/// One is uncut before the first goes and until the last has, so that a crash leaves no part to be taken for the whole.
pub fn erase_together(mut copies: Vec<LockedVolume>) -> Result<(), NodeError> {
    copies.iter().try_for_each(LockedVolume::let_go)?;
    copies.sort_by_key(|copy| copy.state().is_uncut());
    if let [_, .., last] = &mut copies[..] {
        last.set_status(last.status.copying(Progress::start(None, last.size)))?;
    }
    copies.into_iter().try_for_each(LockedVolume::erase)
}
