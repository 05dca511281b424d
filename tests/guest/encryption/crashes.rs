//! The driver is killed before each step of a create, a growth and a change of passphrase.

use super::{
    passphrases::{giving, opens},
    *,
};

/// Runs `attempt` with a kill before its first step, then before each `stride`th, until it is not killed any more.
/// `recover` follows each.
fn at_each_step(berth: &mut Server, stride: usize, attempt: impl Fn(&Server) -> bool, recover: impl Fn(&Server)) {
    berth.count_steps();
    for (round, step) in (1..).step_by(stride).enumerate() {
        fs::write(berth.path("CRASH_AT"), format!("{} {step}", round + 1)).unwrap();
        let has_ended = attempt(berth);
        fs::remove_file(berth.path("CRASH_AT")).unwrap();
        if !has_ended {
            berth.wait();
            berth.start();
        }
        recover(berth);
        if has_ended {
            return assert!(round > 1, "it took only {step} steps");
        }
    }
}

fn stride() -> usize {
    if is_soak() { 1 } else { 3 }
}

#[test]
fn a_create_completes_on_retry() {
    for pool in ["xfs", "lvm"] {
        let (mut berth, spec) = (serve(pool, &[]), Spec::new("data", "ext4", 16 * MI).encrypted(KEY));
        let recover = |berth: &Server| {
            assert!(
                !run("dmsetup", &["ls"]).contains(&format!("crypt#{}", berth.ids().pop().unwrap_or("none".into())))
            );
            let at = berth.provide(&spec);
            write_marker(&at.target);
            berth.unmount(&at);
            berth.delete(&at.id).unwrap();
            berth.assert_nothing_is_left(POOL);
        };
        at_each_step(&mut berth, stride(), |berth| berth.create(&spec).is_ok(), recover);
    }
}

#[test]
fn a_growth_completes_on_retry() {
    for pool in ["ext4", "lvm"] {
        let mut berth = serve(pool, &[]);
        let at = berth.provide(&Spec::new("data", "ext4", 16 * MI).encrypted(KEY));
        write_marker(&at.target);
        let size = std::cell::Cell::new(24 * MI);
        let grow = |berth: &Server| berth.expand(&at.id, size.get()).and_then(|_| berth.node_expand(&at));
        let recover = |berth: &Server| assert_eq!(grow(berth).unwrap(), size.replace(size.get() + 8 * MI));
        at_each_step(&mut berth, 1, |berth| grow(berth).is_ok(), recover);
        assert!(has_marker(&at.target));
        berth.unmount(&at);
        assert_holds(berth.json(&["volume", "check", "data", "--passphrase-file", "key"]), &["clean"]);
    }
}

#[test]
fn a_change_of_passphrase_completes_on_retry() {
    let mut berth = serve("xfs", &[]);
    let at = berth.provide(&Spec::new("data", "block", 4 * MI).encrypted("0"));
    write_marker(&at.target);
    berth.unmount(&at);
    let number = std::cell::Cell::new(0);
    let changing = || {
        let [previous, new] = [number.get(), number.get() + 1].map(|it: u32| it.to_string());
        giving(&at, &[("passphrase", &new), ("previousPassphrase", &previous)])
    };
    let recover = |berth: &Server| {
        berth.mount(&changing());
        assert!(has_marker(&at.target));
        berth.unmount(&at);
        assert!(!opens(&berth.file(&at.id, "data.img"), &number.replace(number.get() + 1).to_string()));
    };
    at_each_step(&mut berth, 1, |berth| berth.stage(&changing()).is_ok(), recover);
}
