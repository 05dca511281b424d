//! A kill at each durable step of a backup, a deletion and a restore: on the node's disk, and in the store.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tonic::Status;

use super::*;

/// Each act can be repeated. It is given the volume's id, and the backups' so far.
type Act = fn(&Server, &str, &mut [String; 2]) -> Result<(), Status>;

fn back_up<const WHICH: usize>(berth: &Server, volume: &str, ids: &mut [String; 2]) -> Result<(), Status> {
    ids[WHICH] = berth.back_up(&WHICH.to_string(), volume)?.snapshot_id;
    // Its base is noted after it is whole.
    let is_busy = || {
        let [volumes, ..] = berth.inventory()?;
        Ok::<_, Status>(volumes.iter().any(|it| it.backups.as_ref().is_some_and(|it| !it.running.is_empty())))
    };
    while is_busy()? {}
    Ok(())
}

const SCRIPT: [Act; 5] = [
    back_up::<0>,
    back_up::<1>,
    |berth, _, ids| berth.delete_snapshot(&ids[0]),
    |berth, _, ids| berth.create(&Spec::new("copy", "block", 0).from(&ids[1])).map(drop),
    |berth, _, ids| berth.delete_snapshot(&ids[1]),
];

/// `arm` is given a round and its fatal step, or 0 for none. Returns the number of kills.
fn kill_at_each_step(s3: &S3, berth: &mut Server, arm: impl Fn(&Server, usize, u64)) -> usize {
    let (at, mut kills) = (volume_with_noise(berth, "data", 2 * MI, 2 * MI), 0);
    let free = berth.capacity(&[]);
    for fatal in 1.. {
        let (before, mut ids) = (kills, Default::default());
        for (index, act) in SCRIPT.iter().enumerate() {
            (index < 2).then(|| write_noise(&at.target, 0, MI, fatal * 2 + index as u64));
            arm(berth, index + 1, fatal);
            let outcome = act(berth, &at.id, &mut ids);
            arm(berth, index + 1, 0);
            if let Err(error) = outcome.and_then(|()| berth.inventory().map(drop)) {
                println!("act {index} is cut off at step {fatal}");
                assert!(std::error::Error::source(&error).is_some(), "the driver refused: {error}");
                berth.wait();
                berth.start();
                eventually("the act is done", || act(berth, &at.id, &mut ids).is_ok());
                kills += 1;
            }
            if index == 3 {
                let copy = berth.create(&Spec::new("copy", "block", 0).from(&ids[1])).unwrap().volume_id;
                assert!(fs::read(berth.file(&copy, "data.img")).unwrap() == fs::read(&at.target).unwrap());
                berth.delete(&copy).unwrap();
            }
        }
        eventually("all is freed", || {
            s3.objects().len() == 1 && berth.on_disk_count() == 1 && berth.capacity(&[]) == free
        });
        if kills == before {
            break;
        }
    }
    println!("{kills} kills");
    kills
}

#[test]
fn on_the_disk() {
    let s3 = S3::start();
    let mut berth = serve(Some("xfs"), ",size=64Mi", &s3.plain_flag(&s3.address));
    berth.count_steps();
    let arm = |berth: &Server, round, fatal| fs::write(berth.path("CRASH_AT"), format!("{round} {fatal}")).unwrap();
    assert!(kill_at_each_step(&s3, &mut berth, arm) > 40);
}

#[test]
fn in_the_store() {
    let s3 = S3::start();
    let proxy = S3Proxy::before(&s3);
    let mut berth = serve(Some("xfs"), ",size=64Mi", &s3.plain_flag(&proxy.address));
    let arm = |berth: &Server, _, fatal| {
        let (steps, pid) = (AtomicU64::new(0), Pid::from_raw(berth.pid().cast_signed()));
        proxy.set(move |line| match !line.starts_with("GET") && steps.fetch_add(1, Relaxed) + 1 == fatal {
            true => (kill(pid, Signal::SIGKILL), Fate::Drop).1,
            false => Fate::Pass,
        });
    };
    assert!(kill_at_each_step(&s3, &mut berth, arm) > 25);
}
