//! Parses sizes, thread counts and time limits as people type them.

use std::time::Duration;

// These bounds are beyond any useful value. They catch slips, and keep sums of sizes from
// overflowing.
const MAX_SIZE: u128 = 1 << 40;
const MAX_THREADS: usize = 1024;
const UNITS: &str = "K, M, G, T and KiB, MiB, GiB, TiB count in 1024s; KB, MB, GB, TB in 1000s";

/// Parses a size from 1 byte to 1 TiB, rounding a fraction of a byte down.
pub(crate) fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err("a size cannot be negative; write it like 64M".into());
    }
    if text.contains(',') {
        return Err("a comma is ambiguous; write 1.5M for a fraction, 1500 for thousands".into());
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
        return Err("expected a number and an optional unit, like 4096, 64M or 1.5GB".into());
    }
    let scale = scale(unit.trim_start()).ok_or_else(|| format!("unknown unit; {UNITS}"))?;
    if scale == 1 && !fraction.is_empty() {
        return Err("a fraction needs a unit, like 1.5M or 1.5G".into());
    }
    // A float would round a long fraction. Multiplying digit by digit from the last one, and
    // keeping only the carry, gives the exact whole bytes for any number of digits.
    let digit = |byte: u8| u128::from(byte - b'0');
    let part = fraction
        .bytes()
        .rfold(0, |carry, d| (digit(d) * scale + carry) / 10);
    let whole = whole
        .bytes()
        .fold(0, |n, d| (n * 10 + digit(d)).min(MAX_SIZE + 1));
    match whole * scale + part {
        0 => Err("a size must be at least 1 byte".into()),
        bytes if bytes > MAX_SIZE => Err("a size must be at most 1 TiB".into()),
        bytes => usize::try_from(bytes).map_err(|_| "too large for this machine".into()),
    }
}

fn scale(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    if unit.is_empty() || unit == "b" {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = "kmgtpe".find(prefix)? as u32 + 1;
    match rest {
        "" | "i" | "ib" => Some(1024u128.pow(power)),
        "b" => Some(1000u128.pow(power)),
        _ => None,
    }
}

/// Parses a thread count from 1 to 1024.
pub(crate) fn parse_threads(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok();
    count
        .filter(|n| (1..=MAX_THREADS).contains(n))
        .ok_or_else(|| format!("expected a whole number from 1 to {MAX_THREADS}"))
}

/// Parses a time limit from a tenth of a second to an hour.
pub(crate) fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(seconds @ 0.1..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds from 0.1 to 3600".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::format_size;

    #[test]
    fn sizes_follow_the_stated_rule() {
        for (text, bytes) in [
            ("4096", 4096),
            ("1b", 1),
            ("64M", 64 << 20),
            (" 64 MiB ", 64 << 20),
            ("64Mi", 64 << 20),
            ("64MB", 64_000_000),
            ("1.5gb", 1_500_000_000),
            ("1.5g", 3 << 29),
            (".5k", 512),
            ("0.1K", 102),
            ("1T", 1 << 40),
            ("0.99999999999999999999999999999999999999999999K", 1023),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn bad_sizes_say_why() {
        for (text, why) in [
            ("", "expected a number"),
            (".", "expected a number"),
            ("M", "expected a number"),
            ("NaN", "expected a number"),
            ("1.2.3M", "expected a number"),
            ("0", "at least"),
            ("0.0001K", "at least"),
            ("-1M", "negative"),
            ("1,5G", "ambiguous"),
            ("1.5", "needs a unit"),
            ("1.000", "needs a unit"),
            ("1e9", "unknown unit"),
            ("64 Mbit", "unknown unit"),
            ("1 000", "unknown unit"),
            ("6é", "unknown unit"),
            ("1.1T", "at most"),
            ("99999999999999999999999999999999999999999999E", "at most"),
        ] {
            let error = parse_size(text).unwrap_err();
            assert!(error.contains(why), "{text}: {error}");
        }
    }

    #[test]
    fn a_written_size_reads_back_within_its_rounding() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let bits = rng.u32(0..=40);
            let bytes = rng.u64(1..=1 << bits);
            let back = parse_size(&format_size(bytes)).unwrap() as u64;
            assert!(back.abs_diff(bytes) <= bytes / 19, "{bytes} became {back}");
        }
        assert_eq!(format_size((1 << 20) - 1), "1 MiB");
        assert_eq!(format_size(u64::MAX), "16 EiB");
    }

    #[test]
    fn any_text_gives_an_error_or_a_size_in_range() {
        let mut rng = fastrand::Rng::with_seed(2);
        let alphabet: Vec<char> = "0011599..,- kMgTeiBb\u{e9}\u{1f600}".chars().collect();
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..7))
                .filter_map(|_| rng.choice(&alphabet))
                .collect();
            if let Ok(bytes) = parse_size(&text) {
                assert!((1..=MAX_SIZE).contains(&(bytes as u128)), "{text}");
            }
        }
    }

    #[test]
    fn thread_counts_are_bounded() {
        assert_eq!(parse_threads("8"), Ok(8));
        for text in ["0", "-1", "1025", "1.5", "", "99999999999999999999999"] {
            assert!(parse_threads(text).is_err(), "{text}");
        }
    }
}
