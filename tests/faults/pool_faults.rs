//! One fault of a pool against each call: what it answers meanwhile, and that all is whole afterwards.

use std::sync::Arc;

use tonic::{Code, Code::*, Status};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// It takes no changes, and still knows its volumes.
    Failed,
    Hung,
    Gone,
    Full,
}

pub struct PoolFault<'a> {
    pub effect: Effect,
    pub inflict: &'a dyn Fn(&Server),
    /// Called with no volume staged, unless the pool hangs.
    pub mend: &'a dyn Fn(&Server),
}

struct Scene<'a> {
    berth: &'a Server,
    idle: Mounted,
    doomed: String,
    trashed: String,
    snapshots: [String; 2],
}

type Call = fn(&Scene) -> Result<(), Status>;

/// Each call with its answers from a pool that has failed or hangs, and from one that is full.
const CALLS: [(&str, &[Code], Code, Call); 9] = [
    ("create", &[ResourceExhausted], ResourceExhausted, |it| it.berth.create(&block("new")).map(drop)),
    ("restore", &[ResourceExhausted], ResourceExhausted, |it| {
        it.berth.create_patiently(&block("copy").from(&it.snapshots[0])).map(drop)
    }),
    ("snapshot", &[FailedPrecondition, Unavailable], FailedPrecondition, |it| {
        it.berth.snapshot("later", &it.idle.id).map(drop)
    }),
    ("expand", &[Unavailable], OutOfRange, |it| it.berth.expand(&it.idle.id, 8 * MI).map(drop)),
    ("modify", &[Unavailable], Code::Ok, |it| it.berth.modify(&it.idle.id, &[("keepDeletedFor", "5h")])),
    ("stage", &[Unavailable], Code::Ok, |it| it.berth.stage(&it.idle).and_then(|()| it.berth.unstage(&it.idle))),
    ("delete to the trash", &[Unavailable], Code::Ok, |it| it.berth.delete(&it.doomed)),
    ("undelete", &[Unavailable], Code::Ok, |it| it.berth.undelete(&it.trashed)),
    ("delete a snapshot", &[Unavailable], Code::Ok, |it| it.berth.delete_snapshot(&it.snapshots[1])),
];

fn block(name: &str) -> Spec {
    Spec::new(name, "block", 4 * MI).with("keepDeletedFor", "1h")
}

/// For a fault that only a write finds.
pub fn try_a_write(berth: &Server) {
    let [volumes, ..] = berth.inventory().unwrap();
    let id = &volumes.iter().find(|volume| volume.name == "doomed").unwrap().id;
    berth.modify(id, &[("keepDeletedFor", "2h")]).unwrap_err();
}

/// A server that hangs could not even be killed.
pub struct OnDrop<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn set_scene(berth: &Server) -> Scene<'_> {
    let idle = berth.provide(&block("idle"));
    write_data(&idle.target, 2).unwrap();
    berth.unmount(&idle);
    let [doomed, trashed] = ["doomed", "trashed"].map(|name| berth.create(&block(name)).unwrap().volume_id);
    berth.delete(&trashed).unwrap();
    let snapshots = ["kept", "old"].map(|name| berth.snapshot(name, &idle.id).unwrap().snapshot_id);
    let [.., trash] = berth.inventory().unwrap();
    Scene { berth, idle, doomed, trashed: trash[0].id.clone(), snapshots }
}

pub fn endure(sandbox: &Arc<Sandbox>, pool: &str, PoolFault { effect, inflict, mend }: PoolFault) {
    let address = new_address();
    let berth = Server::serve(sandbox, &["--pool", pool, "--pool", "other=dir:other", "--metrics-listen", &address]);
    let is_up = |value| has_sample(&http_get(&address, "/metrics").unwrap(), &["berth_pool_up", "\"default\"", value]);
    let (scene, used) = (set_scene(&berth), berth.provide(&Spec::new("used", "ext4", 16 * MI)));
    write_data(&used.target, 1).unwrap();

    inflict(&berth);
    let unhang = (effect == Effect::Hung).then(|| OnDrop(|| mend(&berth)));
    if effect != Effect::Full {
        eventually("the pool is down", || is_up("} 0"));
        assert_eq!((berth.capacity(&[]), berth.finding("pool default")["level"].as_str()), (0, Some("failure")));
        assert!(berth.stats(&used).unwrap().volume_condition.unwrap().abnormal);
        match effect {
            Effect::Gone => refused(berth.get(&scene.idle.id), Unavailable, &[]),
            _ => assert!(berth.get(&scene.idle.id).unwrap().1.abnormal),
        }
    }
    let is_refused = |(name, when_failed, when_full, call): &&(&str, &[Code], Code, Call)| {
        let (expected, answer) = match effect {
            // That one would be repeated for good.
            Effect::Gone if *name == "restore" => return true,
            Effect::Gone => (&[Unavailable][..], call(&scene)),
            Effect::Full => (&[*when_full][..], call(&scene)),
            Effect::Failed | Effect::Hung => (*when_failed, call(&scene)),
        };
        assert!(expected.contains(&answer.as_ref().map_or_else(Status::code, |()| Code::Ok)), "{name}: {answer:?}");
        answer.is_err()
    };
    let refused_calls: Vec<_> = CALLS.iter().filter(is_refused).collect();
    berth.unmount(&berth.provide(&block("apart").with("pool", "other")));

    berth.unpublish(&used).unwrap();
    drop(unhang);
    berth.unstage(&used).unwrap();
    if effect != Effect::Hung {
        mend(&berth);
    }
    eventually("the pool is back", || is_up("} 1") && berth.capacity(&[]) > 32 * MI);
    refused_calls.iter().for_each(|(name, .., call)| call(&scene).expect(name));
    for (at, seed) in [(&used, 1), (&scene.idle, 2)] {
        berth.mount(at);
        assert_data(&at.target, seed);
    }
    assert_eq!(berth.finding("volumes")["level"], "ok");
}
