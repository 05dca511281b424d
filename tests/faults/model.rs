//! Random calls from several callers, with restarts and hang-ups, against a simple model.

use std::{
    fs,
    sync::{
        RwLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use tonic::{Code, Status};

use crate::support::*;

pub const POOL_OPTIONS: &str = ",size=2Gi";
const CALLERS: u64 = 4;
const NAMES_EACH: usize = 3;

/// What a volume or a snapshot must hold.
#[derive(Clone)]
struct Content {
    id: String,
    kind: &'static str,
    size: i64,
    data: Option<u8>,
}

#[derive(Clone)]
struct Volume {
    content: Content,
    spec: Spec,
    is_thin: bool,
    /// A delete puts it into the trash.
    is_kept: bool,
}

/// One name, as a volume's and as a snapshot's.
#[derive(Default)]
struct Slot {
    volume: Option<Volume>,
    /// With its id there.
    trash: Option<(Volume, String)>,
    is_staged: bool,
    is_published: bool,
    /// With its source's id.
    snapshot: Option<(Content, String)>,
}

struct Caller<'a> {
    berth: &'a RwLock<Server>,
    dice: Dice,
    /// The operations of all callers so far.
    done: &'a AtomicU64,
}

impl Caller<'_> {
    /// May first hang up on the call. Then repeats it until the answer is the driver's last word.
    fn call<T>(&mut self, call: impl Fn(&Client) -> Result<T, Status>) -> Result<T, Code> {
        let client = || Client::clone(&self.berth.read().unwrap());
        if self.dice.roll(8) == 0 {
            let _ = hanging_up_after(Duration::from_micros(self.dice.roll(3000)), || call(&client()));
        }
        let mut answer = None;
        eventually("a call has a final answer", || {
            // A thick lvm volume has to wait for clean space.
            let is_open = |status: &Status| {
                std::error::Error::source(status).is_some()
                    || matches!(status.code(), Code::Aborted | Code::Unavailable)
                    || status.message().contains("being wiped")
            };
            !answer.insert(call(&client())).as_ref().is_err_and(is_open)
        });
        answer.unwrap().map_err(|status| status.code())
    }

    fn create(&mut self, name: &str, source: Option<Content>) -> Volume {
        let fresh =
            Content { id: String::new(), kind: self.dice.pick(["block", "block", "ext4"]), size: 16 * MI, data: None };
        let (content, provisioning) = (source.clone().unwrap_or(fresh), self.dice.pick(["thick", "thin"]));
        let spec = Spec::new(name, content.kind, content.size).with("provisioning", provisioning);
        let spec = source.map_or(spec.clone(), |source| spec.from(&source.id));
        let made = self.call(|berth| berth.create(&spec)).unwrap();
        assert_eq!(made.capacity_bytes, content.size);
        Volume {
            content: Content { id: made.volume_id, ..content },
            spec,
            is_thin: provisioning == "thin",
            is_kept: false,
        }
    }

    fn paths(&self, name: &str, volume: &Volume) -> Mounted {
        Mounted { id: volume.content.id.clone(), ..self.berth.read().unwrap().paths(name, &volume.spec) }
    }

    /// The ids of this name among volumes, snapshots and trash.
    fn listed(&mut self, name: &str) -> [Vec<String>; 3] {
        let lists = self.call(|berth| berth.inventory()).unwrap();
        lists.map(|list| list.into_iter().filter(|it| it.name == name).map(|it| it.id).collect())
    }

    fn check_lists(&mut self, name: &str, slot: &Slot) {
        let id = slot.volume.as_ref().map(|volume| volume.content.id.clone());
        let (snapshot, key) = (slot.snapshot.as_ref().map(|(it, _)| it.id.clone()), slot.trash.clone().map(|it| it.1));
        assert_eq!(self.listed(name), [id.clone(), snapshot.clone(), key].map(Vec::from_iter));

        // Others come and go between the pages.
        let (mut paged, mut token) = (Vec::new(), None);
        while token.as_ref().is_none_or(|token: &String| !token.is_empty()) {
            let page = self.call(|berth| berth.page(token.as_deref().unwrap_or_default(), 3)).unwrap();
            paged.extend(page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id));
            token = Some(page.next_token);
        }
        assert!(paged.is_sorted_by(|a, b| a < b) && id.is_none_or(|id| paged.contains(&id)), "{paged:?}");
        if let Some((content, source)) = &slot.snapshot {
            let request = csi::ListSnapshotsRequest { source_volume_id: source.clone(), ..Default::default() };
            assert_eq!(self.call(|berth| berth.snapshots(request.clone())).unwrap().0, [content.id.as_str()]);
        }
        let own: i64 = slot.volume.iter().chain(slot.trash.iter().map(|it| &it.0)).map(|it| it.content.size).sum();
        let room = self.call(|berth| berth.try_capacity_at(None, &[("provisioning", "thin")])).unwrap();
        assert!((1..=2 * GI - own).contains(&room.available_capacity));
    }

    fn purge(&mut self, slot: &mut Slot) {
        slot.trash.take().inspect(|(_, key)| self.call(|berth| berth.purge(key)).unwrap());
    }

    fn undelete(&mut self, slot: &mut Slot) {
        let Some((_, key)) = &slot.trash else { return };
        let answer = self.call(|berth| berth.undelete(key));
        if slot.volume.is_some() {
            return assert_eq!(answer, Err(Code::AlreadyExists));
        }
        // After a try whose answer was lost, the trash no longer has it.
        assert!(matches!(answer, Ok(()) | Err(Code::NotFound)), "{answer:?}");
        slot.volume = slot.trash.take().map(|(volume, _)| volume);
    }

    fn delete(&mut self, name: &str, slot: &mut Slot, id: &str) {
        assert_eq!(self.call(|berth| berth.delete(id)), refused_if(slot.is_staged));
        let Some(volume) = slot.volume.take_if(|_| !slot.is_staged) else { return };
        assert_eq!(self.call(|berth| berth.get(id)).err(), Some(Code::NotFound));
        if volume.is_kept {
            self.purge(slot);
            let [_, _, trash] = self.listed(name);
            let [key] = trash.try_into().unwrap();
            slot.trash = Some((volume, key));
        }
    }

    fn modify(&mut self, volume: &mut Volume) {
        let (provisioning, keep) = (self.dice.pick(["thin", "thick", "thik"]), self.dice.pick(["0", "1d"]));
        let is_fixed = self.berth.read().unwrap().is_on_lvm() && (provisioning == "thin") != volume.is_thin;
        let change = [("provisioning", provisioning), ("keepDeletedFor", keep)];
        let answer = self.call(|berth| berth.modify(&volume.content.id, &change));
        assert_eq!(answer.err(), (is_fixed || provisioning == "thik").then_some(Code::InvalidArgument));
        if answer.is_ok() {
            (volume.is_thin, volume.is_kept) = (provisioning == "thin", keep != "0");
        }
    }

    fn inspect(&mut self, Volume { content, spec, is_thin, is_kept }: &Volume) {
        let (found, condition) = self.call(|berth| berth.get(&content.id)).unwrap();
        assert_eq!((found.capacity_bytes, condition.abnormal), (content.size, false), "{}", condition.message);
        let settings = [
            ("provisioning", if *is_thin { "thin" } else { "thick" }),
            ("keepDeletedFor", if *is_kept { "1d" } else { "0" }),
        ];
        let request = csi::ValidateVolumeCapabilitiesRequest {
            volume_id: content.id.clone(),
            volume_capabilities: vec![spec.capability()],
            mutable_parameters: map(&settings),
            ..Default::default()
        };
        let verdict =
            self.call(|berth| call(berth.controller().validate_volume_capabilities(request.clone()))).unwrap();
        assert!(verdict.confirmed.is_some(), "{}", verdict.message);
        let request = csi::NodeGetVolumeHealthRequest { volume_id: content.id.clone() };
        let health = self.call(|berth| call(berth.node().node_get_volume_health(request.clone()))).unwrap();
        assert_eq!(health.volume_health.unwrap().health_statuses, []);
    }

    fn act(&mut self, name: &str, slot: &mut Slot, other: Option<Content>) {
        match self.dice.roll(20) {
            0 => _ = slot.snapshot.take().inspect(|(it, _)| self.call(|berth| berth.delete_snapshot(&it.id)).unwrap()),
            1 => self.check_lists(name, slot),
            2 => self.purge(slot),
            3..8 if slot.volume.is_none() && slot.trash.is_some() => self.undelete(slot),
            3 => self.undelete(slot),
            _ if slot.volume.is_some() => self.act_on_volume(name, slot),
            _ => {
                let source = self.dice.pick([None, other, slot.snapshot.clone().map(|(content, _)| content)]);
                slot.volume = Some(self.create(name, source));
            }
        }
    }

    fn act_on_volume(&mut self, name: &str, slot: &mut Slot) {
        let (volume, choice) = (slot.volume.as_mut().unwrap(), self.dice.roll(16));
        let (at, Content { id, size, kind, .. }) = (self.paths(name, volume), volume.content.clone());
        match choice {
            0 => {
                let again = self.call(|berth| berth.create(&volume.spec)).unwrap();
                assert_eq!((again.volume_id, again.capacity_bytes), (id, size));
            }
            1 | 2 => slot.is_staged = self.call(|berth| berth.stage(&at)).map(|()| true).unwrap(),
            3 | 4 => {
                assert_eq!(self.call(|berth| berth.publish(&at, false)), refused_if(!slot.is_staged));
                slot.is_published = slot.is_staged;
            }
            5 => slot.is_published = self.call(|berth| berth.unpublish(&at)).map(|()| false).unwrap(),
            6 | 7 => {
                assert_eq!(self.call(|berth| berth.unstage(&at)), refused_if(slot.is_published));
                slot.is_staged = slot.is_published;
            }
            8 | 9 => self.delete(name, slot, &id),
            10 => {
                volume.content.size = (size + MI).min(32 * MI);
                assert_eq!(self.call(|berth| berth.expand(&id, volume.content.size)), Ok(volume.content.size));
            }
            11 => match self.call(|berth| berth.node_expand(&at)) {
                // Whether it grows while mounted is up to the kernel.
                Err(Code::FailedPrecondition) if slot.is_published && kind == "ext4" => {}
                answer => assert_eq!(answer, if slot.is_published { Ok(size) } else { Err(Code::NotFound) }),
            },
            12 => self.modify(volume),
            13 => {
                let taken = self.call(|berth| berth.snapshot(name, &id)).map(|it| it.snapshot_id);
                match &slot.snapshot {
                    Some((earlier, source)) => {
                        assert_eq!(taken, if *source == id { Ok(earlier.id.clone()) } else { Err(Code::AlreadyExists) })
                    }
                    None => slot.snapshot = Some((Content { id: taken.unwrap(), ..volume.content.clone() }, id)),
                }
            }
            14 => assert_eq!(self.call(|berth| berth.stats(&at)).err(), (!slot.is_published).then_some(Code::NotFound)),
            _ => self.inspect(volume),
        }
        if let Some(Volume { content, .. }) = slot.volume.as_mut().filter(|_| slot.is_published && choice < 5) {
            content.data.inspect(|seed| assert_data(&at.target, *seed));
            write_data(&at.target, *content.data.insert(self.dice.roll(256).try_into().unwrap())).unwrap();
        }
    }

    /// Leaves nothing behind.
    fn run(&mut self, number: u64, operations: u64) {
        let (mut slots, name): ([Slot; NAMES_EACH], _) = (Default::default(), |index| format!("{number}-{index}"));
        for _ in 0..operations {
            let index = usize::try_from(self.dice.roll(NAMES_EACH as u64)).unwrap();
            let other = slots[(index + 1) % NAMES_EACH].volume.clone().map(|volume| volume.content);
            self.act(&name(index), &mut slots[index], other);
            self.done.fetch_add(1, Ordering::Relaxed);
        }
        for (index, mut slot) in slots.into_iter().enumerate() {
            if let Some(at) = slot.volume.as_ref().map(|volume| self.paths(&name(index), volume)) {
                self.call(|berth| berth.unpublish(&at).and_then(|()| berth.unstage(&at))).unwrap();
                slot.is_staged = false;
                self.delete(&name(index), &mut slot, &at.id);
            }
            self.purge(&mut slot);
            slot.snapshot.inspect(|(snapshot, _)| self.call(|berth| berth.delete_snapshot(&snapshot.id)).unwrap());
        }
    }
}

fn refused_if(is_refused: bool) -> Result<(), Code> {
    if is_refused { Err(Code::FailedPrecondition) } else { Ok(()) }
}

/// Returns the number of restarts.
fn play(berth: &RwLock<Server>, seed: u64, operations: u64, with_restarts: bool) -> u64 {
    let (done, mut restarts) = (&AtomicU64::new(0), 0);
    thread::scope(|scope| {
        let start = |number| {
            let mut caller = Caller { berth, dice: Dice(seed * CALLERS + number), done };
            scope.spawn(move || caller.run(number, operations / CALLERS))
        };
        let callers: Vec<_> = (0..CALLERS).map(start).collect();
        let (mut dice, mut due) = (Dice(seed), 10);
        while with_restarts && !callers.iter().all(|caller| caller.is_finished()) {
            thread::sleep(Duration::from_micros(dice.roll(20_000)));
            if done.load(Ordering::Relaxed) >= due {
                berth.write().unwrap().crash_and_restart();
                (due, restarts) = (done.load(Ordering::Relaxed) + 10 + dice.roll(60), restarts + 1);
            }
        }
    });
    berth.read().unwrap().assert_nothing_is_left(2 * GI);
    restarts
}

pub fn follow(berth: Server, operations: u64) {
    let (berth, seed, half) = (RwLock::new(berth), seed(), operations / 2);
    let restarts = play(&berth, seed, half, true);
    assert!(restarts > 0);

    // One process for the second half, so that what it leaks adds up.
    let open_files = || fs::read_dir(format!("/proc/{}/fd", berth.read().unwrap().pid())).unwrap().count();
    play(&berth, seed + 1, half / 5, false);
    let (files, early) = (open_files(), berth.read().unwrap().memory("VmRSS"));
    play(&berth, seed + 2, half - half / 5, false);
    eventually("no descriptor is left open", || open_files() <= files);
    let late = berth.read().unwrap().memory("VmRSS");
    println!(
        "{operations} operations, {restarts} restarts, {files} descriptors, {early:.1} MiB and then {late:.1} MiB"
    );
    // A short run is still warming up.
    assert!(!is_soak() || late < early * 1.25);
}
