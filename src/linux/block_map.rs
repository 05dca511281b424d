//! The parts of a device that may hold data, in bounded memory. It errs only towards more.

use std::ops::Range;

use rangemap::RangeSet;

const USUAL_GRAIN: u64 = 64 << 10;
const MOST_RANGES: usize = 1 << 16;

/// Is shown a map while that is being made, with the offset below which it is whole. It may take that part.
pub type MapProgress<'a> = &'a mut dyn FnMut(&mut BlockMap, u64);

pub struct BlockMap {
    ranges: RangeSet<u64>,
    /// All ranges start and end at multiples of it.
    grain: u64,
}

impl Default for BlockMap {
    fn default() -> Self {
        Self::with_grain(USUAL_GRAIN)
    }
}

impl BlockMap {
    pub fn with_grain(grain: u64) -> Self {
        Self { ranges: RangeSet::new(), grain }
    }

    pub fn all(length: u64) -> Self {
        let mut map = Self::default();
        map.add(0..length);
        map
    }

    fn down(&self, offset: u64) -> u64 {
        offset / self.grain * self.grain
    }

    fn up(&self, offset: u64) -> u64 {
        self.down(offset.saturating_add(self.grain - 1))
    }

    pub fn add(&mut self, data: Range<u64>) {
        let outer = self.down(data.start)..self.up(data.end);
        if !data.is_empty() && !outer.is_empty() {
            self.ranges.insert(outer);
            self.coarsen();
        }
    }

    pub fn remove(&mut self, free: Range<u64>) {
        let inner = self.up(free.start)..self.down(free.end);
        if !inner.is_empty() {
            self.ranges.remove(inner);
            self.coarsen();
        }
    }

    fn coarsen(&mut self) {
        while self.ranges.len() > MOST_RANGES {
            self.grain *= 2;
            self.ranges = self.ranges.iter().map(|range| self.down(range.start)..self.up(range.end)).collect();
        }
    }

    /// Leaves what lies from `end` on.
    pub fn take_below(&mut self, end: u64) -> Self {
        let rest = Self { ranges: self.within(self.down(end)..u64::MAX).collect(), grain: self.grain };
        std::mem::replace(self, rest)
    }

    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let parts = self.ranges.overlapping(range.clone());
        parts.map(move |part| part.start.max(range.start)..part.end.min(range.end)).filter(|part| !part.is_empty())
    }

    pub fn first_in(&self, within: &Range<u64>) -> Option<Range<u64>> {
        self.within(within.clone()).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scattered_device_costs_precision_and_never_data() {
        let pieces = || (0..3 * MOST_RANGES as u64).map(|index| index * 300_000..index * 300_000 + 4096);
        let far = 1 << 40..2 << 40;
        let (mut added, mut carved) = (BlockMap::default(), BlockMap::default());
        carved.add(0..far.end);
        carved.remove(far.clone());
        for piece in pieces() {
            added.add(piece.clone());
            carved.remove(piece.end..piece.start + 300_000);
        }
        for map in [added, carved] {
            assert!(map.ranges.len() <= MOST_RANGES && map.first_in(&far).is_none());
            assert!(pieces().all(|piece| map.first_in(&piece) == Some(piece)));
        }
    }
}
