//! The seeded fault tests, on dir pools.

use crate::{
    harness::{model, steps},
    support::*,
};

#[test]
fn random_calls_with_restarts_and_hang_ups_follow_the_model() {
    model::follow(Server::on_disk("xfs", 4 * GI, model::POOL_OPTIONS), if is_soak() { 100_000 } else { 2000 });
}

fn crash_at_each_step(filesystem: &str, aftermath: fn(&Sandbox)) {
    assert!(steps::crash_at(Server::on_disk(filesystem, 400 * MI, steps::POOL_OPTIONS), 1.., aftermath) > 80);
}

#[test]
fn a_kill_at_any_step_on_xfs() {
    crash_at_each_step("xfs", |_| {});
}

#[test]
fn a_kill_at_any_step_on_ext4() {
    crash_at_each_step("ext4", |_| {});
}

#[test]
fn a_power_cut_at_any_step_on_xfs() {
    crash_at_each_step("xfs", |sandbox| sandbox.cut_power("pool"));
}

#[test]
fn a_power_cut_at_any_step_on_ext4() {
    crash_at_each_step("ext4", |sandbox| sandbox.cut_power("pool"));
}

#[test]
fn a_kill_in_a_repeated_stage_forgets_no_target() {
    let mut berth = Server::on_disk("xfs", 400 * MI, "");
    berth.count_steps();
    let at = berth.provide(&Spec::new("db", "block", MI));
    let crashes = (1..).take_while(|step| {
        std::fs::write(berth.path("CRASH_AT"), format!("1 {step}")).unwrap();
        let is_cut_off = berth.stage(&at).is_err();
        std::fs::remove_file(berth.path("CRASH_AT")).unwrap();
        berth.crash_and_restart();
        refused(berth.unstage(&at), tonic::Code::FailedPrecondition, &["still published"]);
        is_cut_off
    });
    assert!(crashes.count() > 1);
}

#[test]
fn a_kill_in_an_undelete_under_a_new_name_leaves_the_volume_as_it_was_or_restored() {
    let mut berth = Server::with_pool("");
    berth.count_steps();
    let spec = Spec::new("db", "block", 4 * MI).with("keepDeletedFor", "1h");
    let crashes = (1..).take_while(|step| {
        let at = berth.provide(&spec);
        write_data(&at.target, *step).unwrap();
        berth.unmount(&at);
        berth.delete(&at.id).unwrap();
        let [_, _, trash] = berth.inventory().unwrap();
        std::fs::write(berth.path("CRASH_AT"), format!("{step} {step}")).unwrap();
        let is_cut_off = !berth.berth(&["volume", "undelete", "db", "--as", "new"]).status.success();
        std::fs::remove_file(berth.path("CRASH_AT")).unwrap();
        berth.crash_and_restart();

        let [volumes, _, left] = berth.inventory().unwrap();
        if volumes.is_empty() {
            assert_eq!(left, trash);
            berth.undelete(&left[0].id).unwrap();
        }
        let name = if volumes.is_empty() { "db" } else { "new" };
        let id = berth.json(&["volume", "get", name])["id"].as_str().unwrap().to_owned();
        assert_eq!((berth.ids(), id == at.id), (vec![id.clone()], name == "db"));
        let at = berth.paths(&id, &spec);
        berth.mount(&at);
        assert_data(&at.target, *step);
        berth.unmount(&at);
        berth.modify(&id, &[("keepDeletedFor", "0")]).unwrap();
        berth.delete(&id).unwrap();
        is_cut_off
    });
    assert!(crashes.count() > 1);
}
