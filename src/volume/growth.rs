//! When a volume grows by itself, and by how much.

use serde::{Deserialize, Serialize};

use super::{Bytes, Map, ParameterError, parse_quantity};

pub(super) const AT_KEY: &str = "growAt";
pub(super) const TO_KEY: &str = "growTo";
/// An empty XFS is some percent full, and would grow without end.
const LOWEST_PERCENT: u8 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Growth {
    /// 0 is off.
    pub at_percent: u8,
    pub cap: Option<Bytes>,
}

/// The keys that a request names.
#[derive(Clone, Copy, Debug, Default)]
pub struct GrowthChange {
    pub at_percent: Option<u8>,
    pub cap: Option<Option<Bytes>>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum GrowthStop {
    #[error("it has reached growTo={0}; raise that, or free space in it")]
    Cap(Bytes),
    #[error("its pool has no room left; free space in the pool, or add a disk")]
    Pool,
}

pub(super) fn parse_at(value: &str) -> Result<u8, ParameterError> {
    let why = match value.trim().trim_end_matches('%').trim_end().parse::<u8>() {
        Ok(percent @ (0 | LOWEST_PERCENT..100)) => return Ok(percent),
        Ok(100..) => "a full filesystem has already refused writes",
        Ok(_) => "an empty filesystem can be that full",
        Err(_) => "it is not a whole percentage",
    };
    Err(ParameterError::new(AT_KEY, value, why, format!("0, or from {LOWEST_PERCENT} to 99, such as 80 or 80%")))
}

pub(super) fn parse_cap(value: &str) -> Result<Option<Bytes>, ParameterError> {
    let why = match parse_quantity(value).map(Bytes) {
        _ if ["unlimited", "max"].iter().any(|word| value.trim().eq_ignore_ascii_case(word)) => return Ok(None),
        Ok(Bytes(0)) => return Ok(None),
        Ok(cap) if cap >= Bytes::FINEST_STEP => return Ok(Some(cap)),
        Ok(Bytes(bytes)) => format!("that is {bytes} bytes (did you mean {bytes}Gi?)"),
        Err(error) => error.to_string(),
    };
    Err(ParameterError::new(TO_KEY, value, why, "unlimited, or a size such as 500Gi"))
}

impl Growth {
    /// That of a volume's effective parameters.
    pub fn among(parameters: &Map) -> Self {
        let at_percent = parameters.get(AT_KEY).and_then(|value| parse_at(value).ok()).unwrap_or_default();
        Self { at_percent, cap: parameters.get(TO_KEY).and_then(|value| parse_cap(value).ok()?) }
    }

    pub fn is_on(&self) -> bool {
        self.at_percent > 0
    }

    pub(super) fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// Empty while unset, since an earlier release refuses the keys.
    pub(super) fn entries(&self) -> [(&'static str, String); 2] {
        let at = self.is_on().then(|| self.at_percent.to_string());
        [(AT_KEY, at.unwrap_or_default()), (TO_KEY, self.cap.map(|cap| cap.to_string()).unwrap_or_default())]
    }

    /// `None` while the volume is not that full. `room` is what its pool has left.
    pub fn next_size(&self, size: Bytes, used_percent: u8, room: Bytes) -> Option<Result<Bytes, GrowthStop>> {
        if !self.is_on() || used_percent < self.at_percent {
            return None;
        }
        // By a quarter, or as far as brings it a tenth under the mark, and at most to double.
        let percent = (u64::from(used_percent) * 110 / u64::from(self.at_percent)).clamp(125, 200);
        let wanted = Bytes((size.0 / 100).saturating_mul(percent)).round_up(Bytes::FINEST_STEP);
        let cap = self.cap.unwrap_or(wanted).round_down(Bytes::FINEST_STEP);
        let next = wanted.min(cap).min(size.plus(room).round_down(Bytes::FINEST_STEP));
        Some(match self.cap {
            _ if next > size => Ok(next),
            Some(written) if cap <= size => Err(GrowthStop::Cap(written)),
            _ => Err(GrowthStop::Pool),
        })
    }
}

impl GrowthChange {
    pub(super) fn then(self, later: Self) -> Self {
        Self { at_percent: later.at_percent.or(self.at_percent), cap: later.cap.or(self.cap) }
    }

    pub(super) fn applied_to(self, growth: Growth) -> Growth {
        Growth { at_percent: self.at_percent.unwrap_or(growth.at_percent), cap: self.cap.unwrap_or(growth.cap) }
    }

    pub fn check_kind(self, kind: super::AccessType) -> Result<(), ParameterError> {
        let why = "Berth cannot tell how full a block volume is";
        let asked = self.at_percent.filter(|percent| *percent > 0 && kind == super::AccessType::Block);
        asked.map_or(Ok(()), |percent| Err(ParameterError::new(AT_KEY, &percent.to_string(), why, "0")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_ends_under_the_mark_and_within_cap_and_pool() {
        let next = |at_percent, cap: Option<u64>, used, room| {
            let growth = Growth { at_percent, cap: cap.map(Bytes::mebi) };
            growth.next_size(Bytes::mebi(1000), used, Bytes::mebi(room)).map(|step| step.map(|size| size.0 >> 20))
        };
        assert_eq!([next(0, None, 100, 9000), next(80, None, 79, 9000)], [None, None]);
        assert_eq!(next(80, None, 80, 9000), Some(Ok(1250)));
        assert_eq!(next(80, None, 100, 9000), Some(Ok(1370)));
        assert_eq!(next(10, None, 100, 9000), Some(Ok(2000)));
        assert_eq!([next(80, Some(1100), 90, 9000), next(80, None, 90, 100)], [Some(Ok(1100)); 2]);
        assert_eq!(next(80, Some(500), 90, 9000), Some(Err(GrowthStop::Cap(Bytes::mebi(500)))));
        assert_eq!(next(80, Some(5000), 90, 0), Some(Err(GrowthStop::Pool)));
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(["80", " 80 % ", "0"].map(|text| parse_at(text).unwrap()), [80, 80, 0]);
        assert!(["0.8", "100", "1", "-5", "", "80Gi"].iter().all(|text| parse_at(text).is_err()));
        assert_eq!(["1Gi", "Unlimited", "0"].map(|text| parse_cap(text).unwrap()), [Some(Bytes(1 << 30)), None, None]);
        assert!(parse_cap("500").unwrap_err().to_string().contains("did you mean 500Gi"));
    }
}
