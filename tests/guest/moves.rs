//! A filesystem volume goes back and forth between a thin lvm pool and a dir pool, in rounds and under kills.

use std::{fs, thread};

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn a_filesystem_keeps_its_data_between_pool_kinds_whoever_is_killed() {
    let mut agents = Agent::pair(|sandbox, index| match index {
        0 => sandbox.lvm_pool_flag(",assumeClean=true"),
        _ => (sandbox.disk("pool", "xfs", GI), "default=dir:pool".into()).1,
    });
    let spec = Spec::new("data", "ext4", 16 * MI).with("provisioning", "thin").with("standbyEvery", "10s");
    let id = agents[0].create_unpinned(&spec).unwrap();
    // The target and then the source, each on both kinds of pool.
    for (generation, victim) in (1..).zip([1, 1, 0, 0].into_iter().take(if is_soak() { 4 } else { 2 })) {
        let seed = 4 * u8::try_from(generation).unwrap();
        let [from, to] = &agents;
        let at = from.use_volume(&spec, &id);
        (generation > 1).then(|| assert_much(&at.target, 4, seed - 2));
        write_much(&at.target, 4, seed).unwrap();
        from.round(&id, to).unwrap();
        write_much(&at.target, 4, seed + 2).unwrap();
        from.unmount(&at);

        agents[1].slow_down();
        fs::write(agents[1].path("STALL"), "").unwrap();
        thread::scope(|scope| {
            let [from, to] = &agents;
            let received = || to.metric(&["transfer_bytes_total", "received"]);
            let before = received();
            let moving = scope.spawn(|| from.hand_over(&id, generation, to));
            eventually("the last round runs", || received() > before);
            agents[victim].signal(Signal::SIGKILL);
            moving.join().unwrap().unwrap_err();
        });
        fs::remove_file(agents[1].path("STALL")).unwrap();
        agents[1].hurry();
        agents[victim].wait();
        agents[victim].start();
        eventually("it has moved", || agents[0].hand_over(&id, generation, &agents[1]).is_ok());
        assert!(agents[0].standby(&id).unwrap().is_some());
        agents.reverse();
    }
    let last = if is_soak() { 18 } else { 10 };
    assert_much(&agents[0].use_volume(&spec, &id).target, 4, last);
    assert!(agents.iter().all(|agent| !agent.log().contains("compared by content")));
}
