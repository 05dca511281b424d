//! What no call asks for: going on with copies after a crash, and removing what is over or abandoned.

use std::{sync::Arc, time::Duration};

use crate::{
    linux::unix_seconds,
    node::{
        NameLock, Node, NodeError,
        pools::{LONGEST_SILENCE, needs_tending},
    },
    volume::{Content, Disposal, IdType, State, Version, Volume},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Chore {
    Resume,
    Delete,
    DeleteGroup,
    DropBase,
    DropRound,
    Apply,
    EndStandby,
}

impl Node {
    /// The first round ends before any call is served, so that none finds half a group.
    pub async fn start_housekeeping(self: Arc<Self>) {
        self.do_chores(|chore| matches!(chore, Chore::Resume | Chore::DeleteGroup | Chore::Apply)).await;
        tokio::spawn(self.clone().tend_backups());
        tokio::spawn(self.clone().tend_growth());
        tokio::spawn(async move {
            loop {
                self.do_chores(|_| true).await;
                self.pools.rest((self.abandon_after / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            }
        });
    }

    async fn do_chores(self: &Arc<Self>, is_wanted: fn(Chore) -> bool) {
        let pools = self.pools.last_opened().filter(|pool| pool.expect_no_fault().is_ok());
        let records = pools.flat_map(|pool| pool.tended_records());
        let due = records.filter_map(|volume| Some((self.chore_for(&volume).filter(|it| is_wanted(*it))?, volume)));
        for (chore, volume) in due.collect::<Vec<_>>() {
            let (id, group) = (volume.id, volume.group.as_ref().map(|group| group.id));
            let subject = group.filter(|_| chore == Chore::DeleteGroup).unwrap_or(id);
            // Judged again under the lock, since a caller may have come back meanwhile.
            let work = move |lock: &NameLock| match chore {
                _ if !lock.node.pools.stored(id).is_ok_and(|(_, now)| lock.node.chore_for(&now) == Some(chore)) => {
                    Ok(())
                }
                Chore::Resume => lock.stored(id)?.resume_here().map(drop),
                Chore::Delete => lock.delete(id),
                Chore::DropBase => lock.stored(id)?.erase(),
                Chore::DropRound => lock.erase_round_snapshot(id),
                Chore::Apply => lock.stored(id)?.resume_applying(),
                Chore::EndStandby => lock.stored(id)?.end_standby(Disposal::Trash),
                Chore::DeleteGroup => lock.delete_group(subject, &[]),
            };
            // One that hangs goes on by itself, and holds up no other pool's.
            let done = tokio::time::timeout(LONGEST_SILENCE, self.exclusively(subject, work)).await;
            match done.unwrap_or(Err(NodeError::Stalled)) {
                Ok(()) => tracing::info!(%id, ?chore, "housekeeping"),
                Err(error) => tracing::warn!(%id, ?chore, %error, "housekeeping has failed"),
            }
        }
    }

    /// Touches no disk.
    fn chore_for(&self, volume: &Volume) -> Option<Chore> {
        let (id, jobs) = (volume.id, &self.jobs);
        let is_abandoned = || jobs.is_abandoned(id, self.abandon_after);
        match volume.state() {
            _ if !needs_tending(volume) => None,
            State::Trashed(trash, _) => (trash.until_unix_seconds <= unix_seconds()).then_some(Chore::Delete),
            State::Condemned(_) => Some(Chore::Delete),
            State::Standby(standby, _) if matches!(standby.content, Content::Applying(..)) => {
                (!jobs.is_running(id)).then_some(Chore::Apply)
            }
            State::Standby(..) => (volume.settings.standby_seconds == 0 && is_abandoned()).then_some(Chore::EndStandby),
            _ if id.id_type() == IdType::Journal => (!self.needs_journal(volume)).then_some(Chore::Delete),
            _ if self.is_outdated_round(volume) => Some(Chore::DropRound),
            State::Ready | State::Trimmed(_) if self.is_base_of_standby(volume) => None,
            _ if self.is_outdated_base(volume) => Some(Chore::DropBase),
            State::Failed(_) if self.is_left_by_schedule(volume, is_abandoned) => Some(Chore::Delete),
            _ if volume.temporary && volume.backup.is_none() && is_abandoned() => Some(Chore::Delete),
            State::Copying(progress) if progress.version == Some(Version::of(id)) && jobs.refusal(id).is_none() => {
                (!jobs.is_running(id)).then_some(Chore::Resume)
            }
            // A refusal waits for its caller.
            state if state.is_uncut() && volume.group.is_some() => {
                (!jobs.is_running(id) && (jobs.refusal(id).is_none() || is_abandoned())).then_some(Chore::DeleteGroup)
            }
            State::Copying(_) | State::Arriving(_) => is_abandoned().then_some(Chore::Delete),
            _ => None,
        }
    }

    fn needs_journal(&self, journal: &Volume) -> bool {
        let id = journal.id.as_type(IdType::Standby);
        let content = self.pools.last_record(id).and_then(|it| Some(it.state().standby()?.content));
        self.jobs.is_running(id) || matches!(content, Some(Content::Applying(..)))
    }
}
