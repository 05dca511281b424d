//! Numbers as Kubernetes spells them, and durations.

use std::time::Duration;

use super::Bytes;

const DECIMAL: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadNumber {
    #[error("it is not a number")]
    Malformed,
    #[error("it is not a whole number")]
    Fraction,
    #[error("it is negative")]
    Negative,
    #[error("it is too large")]
    TooLarge,
    #[error("its unit is not one of k, M, G, T, P, E, Ki, Mi, Gi, Ti, Pi, Ei{0}")]
    Unit(String),
    #[error(
        "it has a comma or other separator among its digits; write 5000 for five thousand, and 1.5 for one and a half"
    )]
    Separator,
    #[error(
        "a small b means bits, and this counts bytes: write {as_bits} for that many bits, or {as_bytes} for that many bytes"
    )]
    Bits { as_bits: Bytes, as_bytes: Bytes },
}

#[derive(Debug, thiserror::Error)]
pub enum BadDuration {
    #[error("it is not a duration, as it has no unit such as s, m, h or d")]
    NoUnit,
    #[error("it is not a duration")]
    Malformed,
}

/// Letter case matters only where it tells minutes from months.
pub fn parse_duration(text: &str) -> Result<Duration, BadDuration> {
    let text = text.trim();
    let parsed = humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&text.to_lowercase()));
    parsed.map_err(|_| if text.parse::<f64>().is_ok() { BadDuration::NoUnit } else { BadDuration::Malformed })
}

/// A number of bytes such as `10Gi`, `1.5G` or `1e6`. A fraction of a byte rounds up.
pub fn parse_quantity(text: &str) -> Result<u64, BadNumber> {
    let (numerator, denominator) = parse_ratio(text)?;
    narrow(numerator.div_ceil(denominator))
}

/// A whole number such as `5000` or `5k`.
pub fn parse_count(text: &str) -> Result<u64, BadNumber> {
    match parse_ratio(text)? {
        (numerator, denominator) if numerator % denominator == 0 => narrow(numerator / denominator),
        _ => Err(BadNumber::Fraction),
    }
}

/// CSI carries sizes as signed 64-bit numbers.
fn narrow(value: u128) -> Result<u64, BadNumber> {
    i64::try_from(value).map(i64::unsigned_abs).map_err(|_| BadNumber::TooLarge)
}

fn parse_ratio(text: &str) -> Result<(u128, u128), BadNumber> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err(BadNumber::Negative);
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || fraction.contains('.') {
        return Err(BadNumber::Malformed);
    }
    let after_separator = unit.strip_prefix(|c: char| c.is_whitespace() || ",_'".contains(c));
    if after_separator.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit())) {
        return Err(BadNumber::Separator);
    }
    let scale = scale_of(unit.trim_start()).map_err(|error| in_bits(number, unit.trim_start()).unwrap_or(error))?;
    let numerator = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(scale));
    let denominator = u32::try_from(fraction.len()).ok().and_then(|n| 10u128.checked_pow(n));
    numerator.zip(denominator).ok_or(BadNumber::TooLarge)
}

/// For a unit such as `Mb`, `Gbit/s` or `Mbps`.
fn in_bits(number: &str, unit: &str) -> Option<BadNumber> {
    let unit = unit.trim_end_matches("/s").trim_end_matches("ps");
    let prefix = ["b", "bit", "bits", "Bit"].iter().find_map(|bits| unit.strip_suffix(bits))?;
    let as_bytes = parse_quantity(&format!("{number}{}", known_unit_like(prefix)?)).ok()?;
    Some(BadNumber::Bits { as_bits: Bytes(as_bytes.div_ceil(8)), as_bytes: Bytes(as_bytes) })
}

fn known_unit_like(typed: &str) -> Option<&'static str> {
    DECIMAL.into_iter().chain(BINARY).find(|known| !known.is_empty() && known.eq_ignore_ascii_case(typed))
}

fn scale_of(unit: &str) -> Result<u128, BadNumber> {
    for (units, base) in [(DECIMAL, 1000u128), (BINARY, 1024)] {
        if let Some((power, _)) = (0..).zip(units).find(|(_, known)| *known == unit) {
            return Ok(base.pow(power));
        }
    }
    if let Some(power) = unit.strip_prefix(['e', 'E']).and_then(|power| power.parse().ok()) {
        return 10u128.checked_pow(power).ok_or(BadNumber::TooLarge);
    }
    // Kubernetes reads "m" as a thousandth, which nobody means for bytes.
    let meant = known_unit_like(unit.trim_end_matches("/s").trim_end_matches("ps").trim_end_matches('B'));
    Err(BadNumber::Unit(meant.map(|unit| format!(" (did you mean \"{unit}\"?)")).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quantities_as_people_type_them() {
        for (text, value) in [
            ("10Gi", 10 << 30),
            ("1.5G", 1_500_000_000),
            (" 500M ", 500_000_000),
            ("2 Ki", 2048),
            ("1e3", 1000),
            (".5Ki", 512),
            ("0.1Ki", 103),
        ] {
            assert_eq!(parse_quantity(text), Ok(value), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        assert_eq!(parse_quantity("fast"), Err(BadNumber::Malformed));
        assert_eq!(parse_quantity("1.2.3"), Err(BadNumber::Malformed));
        assert_eq!(parse_quantity("-1"), Err(BadNumber::Negative));
        assert_eq!(parse_quantity("8Ei"), Err(BadNumber::TooLarge));
        assert_eq!(parse_count("1.5"), Err(BadNumber::Fraction));
        for (text, meant) in [("100m", "\"M\"?"), ("1GiB", "\"Gi\"?"), ("5MB/s", "\"M\"?")] {
            assert!(parse_quantity(text).unwrap_err().to_string().contains(meant), "{text}");
        }
    }
}
