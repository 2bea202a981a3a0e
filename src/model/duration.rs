//! Durations in the grammar of Go's `time.ParseDuration`.

use std::fmt::Write;
use std::time::Duration;

use crate::model::text::Shown;

const SECOND: u128 = 1_000_000_000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("it has no unit; add a unit, as in `{}s`", Shown(.0))]
    MissingUnit(String),
    #[error("`{}` is not a unit; use ns, us, ms, s, m or h, without spaces, as in `1h30m` (a day is `24h`)", Shown(.0))]
    UnknownUnit(String),
    #[error("expected a number and a unit, as in `30s` or `1h30m`")]
    MissingNumber,
    #[error("it is negative; remove the minus sign")]
    Negative,
    #[error("it is too long; the longest is `2562047h`")]
    TooLong,
}

pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut nanos = 0;
    loop {
        let (whole, after) = digits(rest);
        let (fraction, after) = after.strip_prefix('.').map_or(("", after), digits);
        if whole.is_empty() && fraction.is_empty() {
            return Err(DurationError::MissingNumber);
        }
        let unit_len = after.find(|c: char| c == '.' || c.is_ascii_digit()).unwrap_or(after.len());
        let (unit, after) = after.split_at(unit_len);
        let unit = match unit {
            "" => return Err(DurationError::MissingUnit(text.to_owned())),
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            other => return Err(DurationError::UnknownUnit(other.to_owned())),
        };
        // Digits past the eighteenth are less than a nanosecond in any unit.
        let fraction = &fraction[..fraction.len().min(18)];
        nanos += number(whole)? * unit + number(fraction)? * unit / 10u128.pow(fraction.len() as u32);
        if nanos > i64::MAX as u128 {
            return Err(DurationError::TooLong);
        }
        if after.is_empty() {
            break;
        }
        rest = after;
    }
    if text.starts_with('-') && nanos > 0 {
        return Err(DurationError::Negative);
    }
    Ok(Duration::from_nanos(nanos as u64))
}

/// Writes a duration so that [`parse`] reads it back.
pub fn format(duration: Duration) -> String {
    let mut left = duration.as_nanos();
    let mut text = String::new();
    let units = [
        (3600 * SECOND, "h"),
        (60 * SECOND, "m"),
        (SECOND, "s"),
        (1_000_000, "ms"),
        (1_000, "us"),
        (1, "ns"),
    ];
    for (size, unit) in units {
        if left >= size {
            let _ = write!(text, "{}{unit}", left / size);
            left %= size;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

fn digits(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()))
}

fn number(digits: &str) -> Result<u128, DurationError> {
    if digits.is_empty() {
        return Ok(0);
    }
    digits.parse::<u64>().map(u128::from).map_err(|_| DurationError::TooLong)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, nanos) in [
            ("0", 0),
            ("-0s", 0),
            ("+5s", 5_000_000_000),
            (".5s", 500_000_000),
            ("5.s", 5_000_000_000),
            ("1.5h", 5_400_000_000_000),
            ("1s1h", 3_601_000_000_000),
            ("5µs", 5_000),
            ("5μs", 5_000),
            ("0.3333333333333333333333h", 1_199_999_999_999),
            ("9223372036854775807ns", i64::MAX as u64),
        ] {
            let duration = Duration::from_nanos(nanos);
            assert_eq!(parse(text), Ok(duration), "{text}");
            assert_eq!(parse(&format(duration)), Ok(duration), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        use DurationError::*;
        for (text, error) in [
            ("30", MissingUnit("30".into())),
            ("1d", UnknownUnit("d".into())),
            ("1S", UnknownUnit("S".into())),
            ("1h 30m", UnknownUnit("h ".into())),
            ("", MissingNumber),
            (".s", MissingNumber),
            ("-1s", Negative),
            ("9223372036854775808ns", TooLong),
            ("99999999999999999999999h", TooLong),
        ] {
            assert_eq!(parse(text), Err(error), "{text}");
        }
    }
}
