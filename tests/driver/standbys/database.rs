//! PostgreSQL's node is killed in the middle of rounds, and its standby takes over.

use std::{collections::HashSet, path::Path, thread, time::Duration};

use super::*;

/// pgbench's usual transaction, with a receipt.
const TRANSACTION: &str = r"\set aid random(1, 100000)
\set delta random(-5000, 5000)
\set number :number + 1
begin;
update pgbench_accounts set abalance = abalance + :delta where aid = :aid;
update pgbench_branches set bbalance = bbalance + :delta;
insert into receipts values (:run, :client_id, :number);
end;
";

/// The receipts of the commits that pgbench saw acknowledged before that time.
fn acknowledged(logs: &Path, run: u64, before_unix_nanos: u64) -> Vec<String> {
    let files = glob::glob(&format!("{}/{run}.*", text(logs))).unwrap();
    let all: String = files.map(|file| fs::read_to_string(file.unwrap()).unwrap()).collect();
    let receipt = |line: &str| {
        let [client, number, _, _, seconds, micros] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let time = seconds.parse::<u64>().unwrap() * 1_000_000_000 + micros.parse::<u64>().unwrap() * 1000;
        (time < before_unix_nanos).then(|| format!("{run}|{client}|{number}"))
    };
    all.lines().filter_map(receipt).collect()
}

#[test]
fn the_promoted_copy_is_sound_and_has_every_commit_before_its_time() {
    let (mut agents, spec) = (Agent::pair_on("xfs", 4 * GI, ""), with_standby("ext4", 512 * MI));
    agents.iter().for_each(|agent| open_to_postgres(&agent.sandbox));
    let (id, logs, mut dice) = (agents[0].create_unpinned(&spec).unwrap(), agents[0].path("logs"), Dice(seed()));
    run("install", &["-d", "-o", "nobody", text(&logs)]);
    fs::write(logs.join("script"), TRANSACTION).unwrap();
    let mut postgres =
        Postgres::create(&agents[0].use_volume(&spec, &id).target, 1, "max_wal_size=48MB\nmin_wal_size=32MB");
    postgres.query("create extension amcheck; create table receipts(run int, client int, number int, primary key(run, client, number))");
    let mut expected = Vec::new();

    for number in 0..if is_soak() { 20 } else { 2 } {
        let [owner, standby] = &mut agents;
        let (script, prefix, run) = (logs.join("script"), logs.join(number.to_string()), format!("run={number}"));
        let load = ["-n", "-c", "4", "-T", "600", "-D", "number=0", "-D", &run, "-f", text(&script)];
        let (delay, loses_power_too) = (Duration::from_millis(dice.roll(1500)), dice.roll(3) == 0);
        let point = |standby: &Agent| Some(standby.standby(&id).ok()??.custody?.point_unix_nanos.unwrap());
        owner.round(&id, standby).unwrap();
        let reported_before = thread::scope(|scope| {
            scope.spawn(|| postgres.try_run("pgbench", &[&load[..], &["-l", "--log-prefix", text(&prefix)]].concat()));
            let killing = scope.spawn(|| {
                eventually("it commits", || {
                    postgres.query(&format!("select count(*) > 20 from receipts where {run}")) == "t"
                });
                owner.round(&id, standby).unwrap();
                thread::scope(|scope| {
                    let points = std::iter::from_fn(|| owner.round(&id, standby).ok().and_then(|()| point(standby)));
                    let rounds = scope.spawn(|| points.last());
                    thread::sleep(delay);
                    let was_in_a_round = !rounds.is_finished();
                    owner.signal(nix::sys::signal::Signal::SIGKILL);
                    loses_power_too.then(|| standby.signal(nix::sys::signal::Signal::SIGKILL));
                    assert!(was_in_a_round, "a round has failed by itself");
                    rounds.join().unwrap()
                })
            });
            let killed = killing.join();
            postgres.stop();
            killed.unwrap()
        });
        owner.wait();
        if loses_power_too {
            standby.wait();
            standby.sandbox.cut_power("pool");
            standby.start();
        }

        let reported = point(standby).unwrap();
        assert!(Some(reported) >= reported_before, "a point that was reported is lost");
        standby.promote(&id, 1 + 2 * number).unwrap();
        postgres = Postgres::recover(&standby.use_volume(&spec, &id).target);
        let new = acknowledged(&logs, number, reported);
        assert!(!new.is_empty());
        expected.extend(new);
        let found = postgres.query("select * from receipts");
        let found: HashSet<_> = found.lines().collect();
        assert!(expected.iter().all(|receipt| found.contains(receipt.as_str())), "a commit is lost in run {number}");
        let books =
            "select (select sum(abalance) from pgbench_accounts) = (select sum(bbalance) from pgbench_branches)";
        assert_eq!(postgres.query(books), "t");
        postgres.run("pg_amcheck", &["--heapallindexed", "--parent-check"]);
        println!("kill {number} after {delay:?}: all of {} commits are there", expected.len());

        owner.sandbox.cut_power("pool");
        owner.start();
        owner.retire(&id, standby).unwrap();
        owner.json(&["volume", "purge", "data"]);
        agents.reverse();
    }
}
