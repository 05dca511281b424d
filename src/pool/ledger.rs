//! A pool's accounts: what is promised to volumes, and how much room that leaves.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{Disks, PoolSpec, Space};
use crate::{
    linux::SysError,
    volume::{Bytes, Provisioning, VolumeId},
};

/// How long the measured use of thin volumes is trusted. A refusal always measures anew.
const MEASUREMENT_LIFE: Duration = Duration::from_secs(1);
/// With more than a few of them, measuring takes one part in this many of the time.
const REST_FACTOR: u32 = 5000;
const FEW: usize = 100;
const LONGEST_LIFE: Duration = Duration::from_secs(30);
/// A stream of other bookings must not put a refusal off for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Booking {
    size: Bytes,
    provisioning: Provisioning,
    /// What it takes on the disk.
    held: Bytes,
    /// What it is about to take.
    pending: Bytes,
}

impl Booking {
    fn thick_size(&self) -> Bytes {
        if self.provisioning == Provisioning::Thick { self.size } else { Bytes(0) }
    }
}

#[derive(Default)]
struct Books {
    bookings: HashMap<VolumeId, Booking>,
    totals: Totals,
    /// When thin volumes are next measured.
    fresh_until: Option<Instant>,
    /// The free space as their last long measurement began, and when that was.
    measured_with: Option<(Bytes, Instant)>,
}

/// Wide enough never to overflow, so that what is added can be taken off again.
#[derive(Default)]
struct Totals {
    size: i128,
    thick: i128,
    held: i128,
    pending: i128,
}

fn bytes(total: i128) -> Bytes {
    Bytes(total.try_into().unwrap_or(u64::MAX))
}

impl Books {
    /// `None` removes it. Returns what was there.
    fn set(&mut self, id: VolumeId, booking: Option<Booking>) -> Option<Booking> {
        let earlier = match booking {
            Some(booking) => self.bookings.insert(id, booking),
            None => self.bookings.remove(&id),
        };
        for (sign, booking) in
            [(-1, earlier), (1, booking)].into_iter().filter_map(|(sign, booking)| Some((sign, booking?)))
        {
            self.totals.size += sign * i128::from(booking.size.0);
            self.totals.thick += sign * i128::from(booking.thick_size().0);
            self.totals.held += sign * i128::from(booking.held.0);
            self.totals.pending += sign * i128::from(booking.pending.0);
        }
        earlier
    }

    fn edit(&mut self, id: VolumeId, edit: impl FnOnce(Booking) -> Booking) {
        self.set(id, self.bookings.get(&id).copied().map(edit));
    }
}

/// What is left under each of a pool's three bounds.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub size: Bytes,
    pub provisioned: Bytes,
    /// For all volumes: the size, or what the disk can really give, times the overcommit.
    promises: Bytes,
    /// For thick volumes: the size.
    reservations: Bytes,
    disk: Bytes,
    step: Bytes,
    pub space: Space,
}

impl Room {
    /// The largest new volume that could be made right now.
    pub fn available(&self, provisioning: Provisioning) -> Bytes {
        match provisioning {
            _ if self.space.missing_disks > 0 => Bytes(0),
            Provisioning::Thick => self.bookable(provisioning).min(self.space.ready).round_down(self.step),
            Provisioning::Thin => self.bookable(provisioning).round_down(self.step),
        }
    }

    fn bookable(&self, provisioning: Provisioning) -> Bytes {
        match provisioning {
            Provisioning::Thick => self.promises.min(self.reservations).min(self.disk),
            Provisioning::Thin if self.space.thin_is_full => Bytes(0),
            Provisioning::Thin => self.promises,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it needs {needed} more, and {available} is available")]
pub struct NoRoom {
    needed: Bytes,
    available: Bytes,
    pub passing_shortage: Option<&'static str>,
}

pub struct Ledger {
    size: Option<Bytes>,
    overcommit_percent: u64,
    books: Mutex<Books>,
    settled: Condvar,
}

/// A booking that is undone unless it is kept.
pub struct Hold<'a> {
    ledger: &'a Ledger,
    id: VolumeId,
    /// `None` once kept.
    earlier: Option<Option<Booking>>,
}

impl Ledger {
    pub fn new(spec: &PoolSpec) -> Self {
        Self {
            size: spec.size,
            overcommit_percent: spec.overcommit_percent,
            books: Mutex::default(),
            settled: Condvar::new(),
        }
    }

    /// Enters a volume that exists already, room or no room.
    pub fn enter(&self, id: VolumeId, size: Bytes, provisioning: Provisioning, held: Bytes) {
        self.books.lock().set(id, Some(Booking { size, provisioning, held, pending: Bytes(0) }));
    }

    pub fn rename(&self, from: VolumeId, to: VolumeId) {
        let mut books = self.books.lock();
        let booking = books.set(from, None);
        books.set(to, booking);
    }

    pub fn release(&self, id: VolumeId) {
        self.books.lock().set(id, None);
    }

    /// What a copy may borrow: the free space beside all bookings and, unless the pool overcommits, all that thin volumes may still write.
    pub fn spare(&self, pool: &dyn Disks) -> Result<Bytes, SysError> {
        let (room, books) = (self.room(pool)?, self.books.lock());
        let unwritten = bytes(books.totals.size).minus(bytes(books.totals.held + books.totals.pending));
        let promised = if self.overcommit_percent > 100 { Bytes(0) } else { unwritten };
        Ok(room.disk.minus(promised.minus(room.space.thin_reserve)))
    }

    pub fn room(&self, pool: &dyn Disks) -> Result<Room, SysError> {
        self.measure(pool, false);
        let books = self.books.lock();
        Ok(self.room_in(&books, pool.space()?, pool.step()))
    }

    /// Books a new volume, or a new size or provisioning for one that takes `held` on the disk.
    pub fn book(
        &self,
        pool: &dyn Disks,
        id: VolumeId,
        size: Bytes,
        provisioning: Provisioning,
        held: Bytes,
    ) -> Result<Result<Hold<'_>, NoRoom>, SysError> {
        let mut wanted = Booking { size, provisioning, held, pending: Bytes(0) };
        wanted.pending = wanted.thick_size().minus(held);
        let (mut thoroughly, end) = (false, Instant::now() + LONGEST_WAIT);
        loop {
            self.measure(pool, thoroughly);
            let mut books = self.books.lock();
            books.edit(id, |booking| Booking { held, ..booking });
            let room = self.room_in(&books, pool.space()?, pool.step());
            let earlier = books.bookings.get(&id).copied();
            let promised = if earlier.is_none() { room.bookable(provisioning) } else { room.promises };
            let needs = [
                (size.minus(earlier.map_or(Bytes(0), |earlier| earlier.size)), promised),
                (
                    wanted.thick_size().minus(earlier.map_or(Bytes(0), |earlier| earlier.thick_size())),
                    room.reservations,
                ),
                (wanted.pending, room.disk),
            ];
            let Some((needed, available)) = needs.into_iter().find(|(needed, available)| needed > available) else {
                books.set(id, Some(wanted));
                return Ok(Ok(Hold { ledger: self, id, earlier: Some(earlier) }));
            };
            // An allocation under way may count twice: as pending, and as gone from the free space.
            let unsettled = books.totals.pending > 0 && Instant::now() < end;
            if unsettled && !self.settled.wait_for(&mut books, MEASUREMENT_LIFE).timed_out() {
                continue;
            }
            if thoroughly {
                let (available, passing_shortage) = (available.round_down(room.step), room.space.passing_shortage);
                return Ok(Err(NoRoom { needed, available, passing_shortage }));
            }
            thoroughly = true;
        }
    }

    /// Thin volumes take and give back space without asking.
    fn measure(&self, pool: &dyn Disks, thoroughly: bool) {
        let is_thin = |booking: &Booking| booking.provisioning == Provisioning::Thin;
        let mut books = self.books.lock();
        let start = Instant::now();
        if !thoroughly && books.fresh_until.is_some_and(|end| start < end) {
            return;
        }
        books.fresh_until = Some(start + MEASUREMENT_LIFE);
        let earlier = books.measured_with.filter(|(_, at)| !thoroughly && start < *at + LONGEST_LIFE);
        drop(books);
        pool.remeasure(thoroughly);
        let free = || pool.space().ok().map(|space| space.free);
        // What they take or give back shows in the free space, so an idle pool need not look at each.
        if earlier.is_some_and(|(then, _)| Some(then) == free()) {
            return;
        }
        let thin: Vec<_> = self.books.lock().bookings.iter().filter(|(_, it)| is_thin(it)).map(|(id, _)| *id).collect();
        let (start, is_long) = (Instant::now(), thin.len() > FEW);
        let measured_with = is_long.then(free).flatten().map(|free| (free, start));
        for (id, footprint) in thin.into_iter().filter_map(|id| Some((id, pool.footprint(id).ok()?))) {
            let held =
                |booking: &Booking| if is_thin(booking) { footprint.allocated.min(booking.size) } else { booking.held };
            self.books.lock().edit(id, |booking| Booking { held: held(&booking), ..booking });
        }
        let mut books = self.books.lock();
        books.measured_with = measured_with;
        if is_long {
            books.fresh_until = Some(start + (start.elapsed() * REST_FACTOR).clamp(MEASUREMENT_LIFE, LONGEST_LIFE));
        }
    }

    fn room_in(&self, books: &Books, space: Space, step: Bytes) -> Room {
        let totals = &books.totals;
        let size = self.size.unwrap_or(space.total);
        let real = size.min(space.free.plus(bytes(totals.held)));
        let promisable = u128::from(real.0) * u128::from(self.overcommit_percent) / 100;
        let provisioned = bytes(totals.size);
        Room {
            size,
            step,
            space,
            provisioned,
            promises: Bytes(i64::try_from(promisable).unwrap_or(i64::MAX).unsigned_abs()).minus(provisioned),
            reservations: size.minus(bytes(totals.thick)),
            disk: space.free.minus(space.thin_reserve).minus(bytes(totals.pending)),
        }
    }
}

impl Hold<'_> {
    /// The space has left the disk's free space.
    pub fn allocated(&self) {
        self.ledger.books.lock().edit(self.id, |booking| Booking {
            held: booking.held.plus(booking.pending),
            pending: Bytes(0),
            ..booking
        });
        self.ledger.settled.notify_all();
    }

    pub fn keep(mut self) {
        self.allocated();
        self.earlier = None;
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let Some(earlier) = self.earlier else { return };
        self.ledger.books.lock().set(self.id, earlier);
        self.ledger.settled.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, path::PathBuf};

    use super::*;
    use crate::{
        pool::{Condition, Footprint},
        volume::{Digest, IdType, Location, PoolTag, SectorSize},
    };

    /// Counts how often a volume is looked at.
    #[derive(Default)]
    struct Counting {
        free: Cell<Bytes>,
        looks: Cell<usize>,
    }

    impl Disks for Counting {
        fn condition(&self) -> Condition {
            Condition::Sound
        }
        fn probe(&self) {}
        fn tag(&self) -> PoolTag {
            PoolTag(0)
        }
        fn homes(&self) -> &[Location] {
            &[]
        }
        fn step(&self) -> Bytes {
            Bytes::FINEST_STEP
        }
        fn changes_provisioning(&self) -> bool {
            false
        }
        fn sector_sizes(&self) -> Vec<SectorSize> {
            Vec::new()
        }
        fn places(&self) -> Vec<PathBuf> {
            Vec::new()
        }
        fn space(&self) -> Result<Space, SysError> {
            let (unclean, thin_reserve, thin_is_full, missing_disks, shared_is_exposed, passing_shortage) =
                Default::default();
            let (total, free) = (Bytes::mebi(1024), self.free.get());
            Ok(Space {
                total,
                free,
                ready: free,
                unclean,
                thin_reserve,
                thin_is_full,
                missing_disks,
                shared_is_exposed,
                passing_shortage,
            })
        }
        fn footprint(&self, _: VolumeId) -> Result<Footprint, SysError> {
            self.looks.set(self.looks.get() + 1);
            Ok(Footprint::default())
        }
    }

    #[test]
    fn many_thin_volumes_are_measured_again_only_with_a_reason() {
        let (ledger, pool) = (Ledger::new(&"fast=dir:/pool".parse().unwrap()), Counting::default());
        let enter = |index: usize| {
            let id = *VolumeId::range_of(IdType::Volume, Digest::of(index.to_string())).start();
            ledger.enter(id, Bytes::mebi(1), Provisioning::Thin, Bytes(0));
        };
        let looks_when_stale = |thoroughly| {
            ledger.books.lock().fresh_until = None;
            ledger.measure(&pool, thoroughly);
            pool.looks.take()
        };
        (0..FEW).for_each(enter);
        assert_eq!([false, false].map(looks_when_stale), [FEW, FEW]);
        enter(FEW);
        assert_eq!([false, false, true].map(looks_when_stale), [FEW + 1, 0, FEW + 1]);
        pool.free.set(Bytes::mebi(1));
        assert_eq!([false, false].map(looks_when_stale), [FEW + 1, 0]);
        ledger.books.lock().measured_with.iter_mut().for_each(|(_, at)| *at -= LONGEST_LIFE);
        assert_eq!(looks_when_stale(false), FEW + 1);
    }
}
