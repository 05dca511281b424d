//! A crash at each durable step of each mutation.
//!
//! One script makes every kind of change. It runs once undisturbed. In its Nth run after that, each
//! act is cut off at the Nth step that `crash_at.c` counts, until no act has that many.

use std::fs;

use tonic::Status;

use crate::support::*;

pub const POOL_OPTIONS: &str = ",size=200Mi";
const VOLUMES: usize = 0;
const SNAPSHOTS: usize = 1;
const TRASH: usize = 2;

type Act = fn(&Server) -> Result<(), Status>;

fn find(berth: &Server, list: usize, name: &str) -> Result<Option<String>, Status> {
    Ok(berth.inventory()?[list].iter().find(|it| it.name == name).map(|it| it.id.clone()))
}

fn id(berth: &Server, name: &str) -> Result<String, Status> {
    Ok(find(berth, VOLUMES, name)?.unwrap())
}

fn visit(berth: &Server, name: &str, work: impl FnOnce(&Mounted)) -> Result<(), Status> {
    let at = berth.paths(&id(berth, name)?, &Spec::new(name, "ext4", 0));
    berth.stage(&at).and_then(|()| berth.publish(&at, false))?;
    work(&at);
    berth.unpublish(&at).and_then(|()| berth.unstage(&at))
}

fn delete(berth: &Server, name: &str) -> Result<(), Status> {
    find(berth, VOLUMES, name)?.map_or(Ok(()), |id| berth.delete(&id))
}

fn delete_snapshot(berth: &Server, name: &str) -> Result<(), Status> {
    find(berth, SNAPSHOTS, name)?.map_or(Ok(()), |id| berth.delete_snapshot(&id))
}

fn restore(berth: &Server) -> Result<(), Status> {
    let spec = Spec::new("copy", "ext4", 0).from(&find(berth, SNAPSHOTS, "moment")?.unwrap());
    std::iter::repeat_with(|| berth.create(&spec).map(drop))
        .find(|answer| !answer.as_ref().is_err_and(|status| status.message().contains("not whole yet")))
        .unwrap()
}

/// Each act can be repeated.
const SCRIPT: [Act; 18] = [
    |berth| berth.create(&Spec::new("db", "ext4", 16 * MI).with("provisioning", "thin")).map(drop),
    |berth| visit(berth, "db", |at| write_data(&at.target, 1).unwrap()),
    |berth| {
        let provisioning = if berth.is_on_lvm() { "thin" } else { "thick" };
        berth.modify(&id(berth, "db")?, &[("provisioning", provisioning), ("keepDeletedFor", "1h")])
    },
    |berth| berth.expand(&id(berth, "db")?, 32 * MI).map(drop),
    |berth| visit(berth, "db", |at| assert!(berth.stats(at).unwrap().usage[0].total > 20 * MI)),
    |berth| berth.snapshot("moment", &id(berth, "db")?).map(drop),
    restore,
    |berth| delete_snapshot(berth, "moment"),
    |berth| berth.expand(&id(berth, "copy")?, 40 * MI).map(drop),
    |berth| berth.snapshot_with("later", &id(berth, "copy")?, &[("provisioning", "thin")]).map(drop),
    |berth| delete(berth, "db"),
    |berth| find(berth, TRASH, "db")?.map_or(Ok(()), |key| berth.undelete(&key)),
    |berth| visit(berth, "db", |at| assert_data(&at.target, 1)),
    |berth| visit(berth, "copy", |at| assert_data(&at.target, 1)),
    |berth| delete(berth, "copy"),
    |berth| delete_snapshot(berth, "later"),
    |berth| delete(berth, "db"),
    |berth| find(berth, TRASH, "db")?.map_or(Ok(()), |key| berth.purge(&key)),
];

/// All that a user can see, but for ids and copies that are not whole.
fn state(berth: &Server) -> String {
    let describe = |list: Vec<own::Volume>| {
        let whole = list.into_iter().filter(|it| it.copying.is_none());
        whole.map(|it| (it.name, it.size_bytes, it.parameters, it.problem)).collect::<Vec<_>>()
    };
    format!("{:?}", berth.inventory().unwrap().map(describe))
}

/// Returns how many acts had that many steps.
fn run_script(berth: &mut Server, states: &[String], fatal: u64, aftermath: fn(&Sandbox)) -> usize {
    let mut crashes = 0;
    for (index, act) in SCRIPT.iter().enumerate() {
        fs::write(berth.path("CRASH_AT"), format!("{} {fatal}", index + 1)).unwrap();
        let outcome = act(berth);
        fs::remove_file(berth.path("CRASH_AT")).unwrap();
        let Err(error) = outcome else { continue };
        println!("act {index} is cut off at step {fatal}");
        assert!(std::error::Error::source(&error).is_some(), "the driver refused: {error}");
        assert!(berth.wait().code().is_none());
        aftermath(&berth.sandbox);
        berth.start();
        let found = state(berth);
        assert!(states[index..=index + 1].contains(&found), "that left {found}");
        act(berth).unwrap();
        assert_eq!(state(berth), states[index + 1]);
        crashes += 1;
    }
    berth.assert_nothing_is_left(200 * MI);
    crashes
}

/// `aftermath` is what else befalls the machine while the driver is dead. Returns the number of crashes.
pub fn crash_at(mut berth: Server, steps: impl Iterator<Item = u64>, aftermath: fn(&Sandbox)) -> usize {
    berth.count_steps();
    let mut states = vec![state(&berth)];
    states.extend(SCRIPT.iter().map(|act| act(&berth).map(|()| state(&berth)).unwrap()));
    let runs = steps.map(|fatal| run_script(&mut berth, &states, fatal, aftermath));
    let crashes = runs.take_while(|crashes| *crashes > 0).sum();
    println!("{crashes} crashes");
    crashes
}
