//! A power cut at each durable step of a round, of a move by way of a standby, of a last round, of a promotion, and of a drain.

use tonic::{Code::*, Status};

use super::*;

struct Story {
    agents: [Agent; 2],
    spec: Spec,
    id: String,
    /// All that the volume has ever been at a round.
    points: Vec<Vec<u8>>,
    kills: usize,
    acts: usize,
}

impl Story {
    fn write(&mut self, node: usize) {
        let seed = self.points.len() as u64;
        // More than one batch of a journal.
        self.points.push(write(&self.agents[node], &self.spec, &self.id, 4096, MI + 4096, seed));
    }

    /// Each node dies before its `fatal`th step. `act` is then repeated.
    fn act(&mut self, fatal: u64, act: impl Fn(&[Agent; 2], &str) -> Result<(), Status>) {
        self.acts += 1;
        let has_point = |agent: &Agent| {
            agent.standby(&self.id).unwrap().is_some_and(|it| it.custody.unwrap().point_unix_nanos.is_some())
        };
        // The copy for a mere move is written in place.
        let stays_whole = self.spec.0.parameters.contains_key("standbyEvery");
        let had_point = self.agents.each_ref().map(|agent| stays_whole && has_point(agent));
        let arm = |fatal| {
            self.agents.iter().for_each(|it| fs::write(it.path("CRASH_AT"), format!("{} {fatal}", self.acts)).unwrap())
        };
        arm(fatal);
        let outcome = act(&self.agents, &self.id);
        arm(0);
        let dead: Vec<_> = (0..2).filter(|node| self.agents[*node].inventory().is_err()).collect();
        assert!(outcome.is_ok() || !dead.is_empty(), "{outcome:?}");
        for agent in dead.iter().copied() {
            let agent = &mut self.agents[agent];
            agent.wait();
            agent.sandbox.cut_power("pool");
            agent.start();
            self.kills += 1;
        }
        for (agent, _) in self.agents.iter().zip(had_point).filter(|(_, had_point)| *had_point && !dead.is_empty()) {
            // Only its arrival as the volume ends it.
            let is_at_rest = || agent.standby(&self.id).unwrap().is_none_or(|it| it.copying.is_none());
            eventually("the journal is applied", || {
                is_at_rest() && agent.metric(&["transfers_running", "received"]) == 0.0
            });
            let id = if has_point(agent) { standby_id(&self.id) } else { self.id.clone() };
            let is_a_point = || self.points[self.points.len().saturating_sub(2)..].contains(&agent.bytes_of(&id));
            // A round whose source has died may have had all its data by then.
            assert!(
                is_a_point() || (eventually("it is applied", is_at_rest), is_a_point()).1,
                "it is torn at step {fatal}"
            );
        }
        if outcome.is_err() {
            eventually("the act is done", || act(&self.agents, &self.id).is_ok());
        }
    }

    #[track_caller]
    fn assert_newest(&self, node: usize, id: &str) {
        assert!(Some(&self.agents[node].bytes_of(id)) == self.points.last());
    }
}

/// Tells `tale` of a new volume over and over, with the cuts at one step after another, until there is none so late.
/// The tale ends by deleting the volume.
fn at_each_step(spec: Spec, fewest_kills: usize, tale: impl Fn(&mut Story, u64, &str)) {
    let mut agents = on_xfs(",size=64Mi");
    agents.iter_mut().for_each(|agent| agent.count_steps());
    let mut story = Story { agents, spec, id: String::new(), points: Vec::new(), kills: 0, acts: 0 };
    let stride = if is_soak() { 1 } else { 2 };
    for fatal in (1 + seed() % stride..).step_by(stride.try_into().unwrap()) {
        let (id, before) = (story.agents[0].create_unpinned(&story.spec).unwrap(), story.kills);
        (story.id, story.points) = (id.clone(), Vec::new());
        tale(&mut story, fatal, &id);
        for agent in &mut story.agents {
            let [_, snapshots, trash] = agent.inventory().unwrap();
            snapshots.iter().for_each(|snapshot| agent.delete_snapshot(&snapshot.id).unwrap());
            trash.iter().for_each(|old| agent.purge(&old.id).unwrap());
            eventually("all is freed", || agent.on_disk_count() == 0 && agent.capacity(&[]) == 64 * MI);
        }
        if story.kills == before {
            break;
        }
    }
    println!("{} kills", story.kills);
    assert!(story.kills > fewest_kills, "hardly any step was cut");
}

#[test]
fn leaves_the_standby_at_one_point_and_loses_nothing() {
    at_each_step(with_standby("block", 2 * MI), 50, |story, fatal, id| {
        for _ in 0..2 {
            story.write(0);
            story.act(fatal, |[a, b], id| a.round(id, b));
            story.assert_newest(1, &standby_id(id));
        }
        story.write(0);
        story.act(fatal, |[a, b], id| a.hand_over(id, 1, b));
        story.assert_newest(1, id);
        story.assert_newest(0, &standby_id(id));
        story.write(1);
        story.act(fatal, |[a, b], id| b.round(id, a));
        story.write(1);
        story.act(fatal, |[a, b], id| b.last_round(id, a));
        story.act(fatal, |[a, _], id| a.promote(id, 2));
        story.assert_newest(0, id);
        assert!(story.agents.iter().all(|agent| agent.inventory().unwrap()[2].is_empty()));
        story.agents.iter().for_each(|agent| agent.delete(id).unwrap());
    });
}

#[test]
fn loses_nothing_in_a_drain_that_is_called_off_or_that_returns_to_its_old_copy() {
    at_each_step(Spec::new("data", "block", 2 * MI), 40, |story, fatal, id| {
        story.write(0);
        story.agents[0].round(id, &story.agents[1]).unwrap();
        story.act(fatal, |[_, b], id| b.drop_standby(id, 1));
        assert!(story.agents[1].standby(id).unwrap().is_none());
        for (from, generation) in [(0, 1), (1, 2)] {
            for _ in 0..2 {
                story.write(from);
                story.act(fatal, |agents, id| agents[from].early_round(id, &agents[1 - from]));
            }
            assert!(story.agents[1 - from].inventory().unwrap()[2].is_empty(), "the old copy is not the base");
            story.write(from);
            story.act(fatal, |agents, id| agents[from].last_round(id, &agents[1 - from]));
            story.act(fatal, |agents, id| agents[from].hand_over(id, generation, &agents[1 - from]));
            story.assert_newest(1 - from, id);
        }
        story.agents[0].delete(id).unwrap();
    });
}

/// The standby is killed while it applies a journal of 2 MiB. Returns the id, that journal's file, and the new point.
fn cut_off_while_applying([a, b]: &mut [Agent; 2]) -> (String, std::path::PathBuf, Vec<u8>) {
    let spec = with_standby("block", 4 * MI);
    let id = a.create_unpinned(&spec).unwrap();
    write(a, &spec, &id, 0, 2 * MI, 1);
    a.round(&id, b).unwrap();
    let at = a.use_volume(&spec, &id);
    (0..32).for_each(|piece| write_noise(&at.target, piece * MI / 8, MI / 16, piece.unsigned_abs()));
    let newest = fs::read(&at.target).unwrap();
    a.unmount(&at);
    b.slow_down();
    let order = a.cut_round(&id, b).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| b.follow(order));
        eventually("the journal is applied", || b.standby(&id).unwrap().unwrap().copying.is_some());
        fs::write(b.path("STALL"), "").unwrap();
        b.signal(nix::sys::signal::Signal::SIGKILL);
    });
    b.wait();
    fs::remove_file(b.path("STALL")).unwrap();
    a.kill();
    (id.clone(), b.file(&id.replacen('v', "j", 1), "data.img"), newest)
}

#[test]
fn a_promotion_waits_for_the_journal() {
    let mut agents = on_xfs("");
    let (id, _, newest) = cut_off_while_applying(&mut agents);
    agents[1].start();
    agents[1].promote(&id, 1).unwrap();
    assert!(agents[1].bytes_of(&id) == newest);
}

#[test]
fn a_standby_whose_journal_is_damaged_is_never_promoted_and_is_mended_by_the_next_round() {
    let mut agents = on_xfs("");
    let (id, journal, newest) = cut_off_while_applying(&mut agents);
    write_noise(&journal, 2 * MI, 1, 3);
    let [a, b] = &mut agents;
    b.hurry();
    b.start();
    refused(b.promote(&id, 1), FailedPrecondition, &["no whole standby"]);
    a.start();
    refused(a.round(&id, b), FailedPrecondition, &["journal is missing or damaged"]);
    a.round(&id, b).unwrap();
    assert!(b.bytes_of(&standby_id(&id)) == newest);
}
