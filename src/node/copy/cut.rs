//! Begins copies of one moment: all sources are frozen, all views are cut, and all are thawed.
//!
//! A group's members are uncut until every view is durable, so a crash leaves all of them or an uncut one.

use std::{
    iter::zip,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    passes,
    source::{Source, marks, written_under_freeze},
    standby::served_by,
};
use crate::{
    linux::{self, filesystem, freeze},
    node::{NameLock, NodeError, OpenPool, pools::LockedVolume},
    pool::{Cut, Hold, Steps},
    volume::{Moment, Progress, Version, Volume},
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
        cut: Option<(Box<dyn Cut + '_>, Moment)>,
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
pub fn begin(mut plans: Vec<Plan>, sources: Vec<Source>) -> Result<Vec<Arc<Volume>>, NodeError> {
    let targets: Vec<_> = plans.iter().map(|plan| plan.pool.clone()).collect();
    let pools: Vec<_> = sources.iter().map(|source| source.volume.pool.clone()).collect();
    let holds = zip(&plans, &targets).map(|(plan, pool)| pool.book_new(&plan.copy)).collect::<Result<Vec<_>, _>>()?;
    let (cuts, sources) = prepare_all(&plans, sources, &pools, false)?;
    let begun = match cuts {
        Some(cuts) => cut_first(&mut plans, &sources, holds, cuts),
        None => copy_first(&plans, &sources, holds),
    };
    begun.inspect_err(|_| {
        if let Err(error) =
            erase_together(plans.iter().filter_map(|plan| plan.lock.stored(plan.copy.id).ok()).collect())
        {
            tracing::warn!(%error, "a half-made copy stays until it counts as abandoned");
        }
    })
}

/// Cuts only the view that each plan's copy would be made from. `None` if some source can have none.
pub fn views(plans: &[Plan], sources: Vec<Source>) -> Result<Option<Moment>, NodeError> {
    let pools: Vec<_> = sources.iter().map(|source| source.volume.pool.clone()).collect();
    let (Some(cuts), sources) = prepare_all(plans, sources, &pools, true)? else { return Ok(None) };
    let time = cut_together(plans, &sources, &cuts)?;
    zip(plans, cuts)
        .try_for_each(|(plan, cut)| cut.keep_view().map_err(|error| NodeError::unmade(&plan.copy, error)))?;
    Ok(Some(time))
}

type Cuts<'a> = Vec<Box<dyn Cut + 'a>>;

/// No cuts, unless each source can have one.
fn prepare_all<'a, 'b>(
    plans: &[Plan],
    mut sources: Vec<Source<'b>>,
    pools: &'a [Arc<OpenPool>],
    only_views: bool,
) -> Result<(Option<Cuts<'a>>, Vec<Source<'b>>), NodeError> {
    let cuts = zip(zip(plans, &sources), pools);
    let cuts = cuts.map(|((plan, source), pool)| prepare(plan, source, pool, plans.len() > 1, only_views));
    let mut cuts = cuts.collect::<Result<Option<Vec<_>>, _>>()?;
    if let Some(cuts) = cuts.as_mut().filter(|cuts| cuts.iter().any(|cut| cut.needs_passes())) {
        sources = make_passes(plans, sources, cuts)?;
    }
    // One that is cut in a single step needs no holding while all the others stand still.
    let allowed = usize::from(cuts.is_some() || plans.len() == 1);
    let loose = sources.iter().filter(|source| source.is_unfreezable).nth(allowed).map(Source::cannot_be_held);
    loose.map_or(Ok((cuts, sources)), Err)
}

fn prepare<'a>(
    plan: &Plan,
    source: &Source,
    pool: &'a OpenPool,
    is_group: bool,
    only_view: bool,
) -> Result<Option<Box<dyn Cut + 'a>>, NodeError> {
    let volume = &source.volume;
    let would_freeze_twice = is_group && source.mount.is_some() && pool.views().cut_freezes(volume);
    if (would_freeze_twice && !freeze::can_nest()) || pool.expect_no_fault().is_err() {
        return Ok(None);
    }
    match only_view {
        true => pool.views().prepare_view(volume, Version::of(plan.copy.id), &pool.ledger),
        false => pool.views().prepare_cut(volume, &plan.copy, &pool.ledger),
    }
    .map_err(|error| NodeError::unmade(&plan.copy, error))
}

/// They can take long, so the sources serve their other calls meanwhile.
fn make_passes<'a>(
    plans: &[Plan],
    sources: Vec<Source<'a>>,
    cuts: &mut [Box<dyn Cut + '_>],
) -> Result<Vec<Source<'a>>, NodeError> {
    let Some(node) = sources.first().filter(|it| !it.volume.is_snapshot()).map(|it| it.volume.node()) else {
        return Ok(sources);
    };
    let before: Vec<_> = sources.iter().map(|source| (source.volume.record(), source.user.is_some())).collect();
    let passes = || {
        zip(zip(plans, cuts), &before).try_fold(Duration::ZERO, |sum, ((plan, cut), (_, has_writer))| {
            // Once its pod has ended, the passes of a round would hold up the last one of a move.
            let served = served_by(&plan.copy).map(|id| (id, node.uses.of(id).len()));
            let is_in_the_way = |(id, uses)| node.jobs.awaits_last_round(id) && node.uses.of(id).len() < uses;
            let time =
                cut.make_passes(*has_writer, &|| !node.stopping.is_cancelled() && !served.is_some_and(is_in_the_way));
            Ok(sum + time.map_err(|error| NodeError::unmade(&plan.copy, error))?.ok_or(NodeError::Interrupted)?)
        })
    };
    let (volumes, time) = LockedVolume::unlocked(sources.into_iter().map(|it| it.volume).collect(), passes)?;
    // The plans were made from these.
    let basis = |it: &Volume| (it.size, it.filesystem_size, it.settings.provisioning, it.filesystem.clone());
    if zip(&volumes, &before).any(|(now, (then, _))| basis(now) != basis(then)) {
        return Err(NodeError::Busy);
    }
    let sources = volumes.into_iter().map(LockedVolume::into_source).collect::<Result<Vec<_>, _>>()?;
    // The cut of a block volume cannot be broken off, so it needs a margin.
    let margin = if sources.iter().any(|source| source.is_unfreezable) { 2 } else { 1 };
    if time * margin > node.freezer.longest && sources.iter().any(|source| source.user.is_some()) {
        return Err(too_fragmented(node.freezer.longest));
    }
    Ok(sources)
}

fn too_fragmented(longest: Duration) -> NodeError {
    NodeError::CannotCopy(format!(
        "it has so many extents that sharing them takes longer than the {} that --longest-freeze allows; raise that, or stop its workload first",
        humantime::format_duration(longest)
    ))
}

fn cut_first(
    plans: &mut [Plan],
    sources: &[Source],
    holds: Vec<Hold>,
    cuts: Vec<Box<dyn Cut + '_>>,
) -> Result<Vec<Arc<Volume>>, NodeError> {
    let uncut = |source: &Source| Progress::start(None, source.volume.size);
    // A target comes before its view, which would take the clean space that it needs.
    let mut unspent = Vec::new();
    for ((plan, source), (hold, cut)) in zip(zip(&*plans, sources), zip(holds, &cuts)) {
        unspent.push(if cut.shares() {
            Some(hold)
        } else {
            plan.create(Some(uncut(source)), hold, None).map(|_| None)?
        });
    }
    let time = cut_together(plans, sources, &cuts)?;
    // The source has gone on writing since a thin snapshot was booked. A job books its own growth.
    for ((plan, source), _) in zip(zip(&mut *plans, sources), &cuts).filter(|(_, cut)| cut.shares()) {
        if let Some(booked) = plan.copy.booked_size {
            plan.copy.booked_size = Some(source.data_size()?.max(booked));
            plan.pool.raise_booking(&plan.copy, plan.copy.booking())?;
        }
    }

    let mut made = Vec::new();
    for ((plan, source), (hold, cut)) in zip(zip(&*plans, sources), zip(unspent, cuts)) {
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
        copy.node().freezer.note_pause(copy.id, time.pause);
        copy.start_local_job()
    };
    Ok(made.into_iter().map(start).collect())
}

/// The moment's time is just after the cuts.
fn cut_together(plans: &[Plan], sources: &[Source], cuts: &[Box<dyn Cut + '_>]) -> Result<Moment, NodeError> {
    let (is_group, start) = (sources.len() > 1, Instant::now());
    let needs_freeze = |source: &&Source| is_group || !source.volume.pool.views().cut_freezes(&source.volume);
    let frozen = sources.iter().filter(needs_freeze).map(Source::freeze).collect::<Result<Vec<_>, _>>()?;
    let before = marks(sources)?;
    let cut = |((plan, source), cut): ((&Plan, &Source), &dyn Cut)| {
        let longest = source.volume.node().freezer.longest;
        match cut.cut(start.checked_add(longest).filter(|_| source.mount.is_some())) {
            Ok(Steps::TooMany) => Err(too_fragmented(longest)),
            other => other.map_err(|error| NodeError::unmade(&plan.copy, error)),
        }
    };
    let steps = zip(zip(plans, sources), cuts.iter().map(Box::as_ref)).map(cut).collect::<Result<Vec<_>, _>>()?;
    let (unix_nanos, after) = (linux::unix_nanos(), marks(sources)?);
    drop(frozen);
    // A freeze can end early, and a process can keep a device open behind Berth's back.
    let written = zip(zip(before, after), steps).filter(|((before, after), _)| before != after);
    match written.map(|(_, steps)| steps).collect::<Vec<_>>()[..] {
        [] | [Steps::One] => Ok(moment(sources, unix_nanos, start)),
        _ => Err(written_under_freeze()),
    }
}

/// Just after the thaw of a freeze that began at `start`.
pub fn moment(sources: &[Source], unix_nanos: u64, start: Instant) -> Moment {
    let has_writer = sources.iter().any(|source| source.user.is_some());
    Moment { unix_nanos, pause: if has_writer { start.elapsed() } else { Duration::ZERO } }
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
