//! The sizes, thread counts and time limits of the command line.
#![no_main]

#[path = "../../../pinmem-cli/src/args/values.rs"]
mod values;

use values::{parse_seconds, parse_size, parse_threads};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(bytes) = parse_size(text) {
        assert!((1..=1 << 40).contains(&bytes));
        assert_eq!(parse_size(&bytes.to_string()), Ok(bytes));
        // The parser counts in integers. Floating point must come to the same, within its rounding.
        let text = text.trim().to_ascii_lowercase();
        let number = text.trim_end_matches(|c: char| !c.is_ascii_digit() && c != '.');
        let unit = text[number.len()..].trim_start();
        let power = unit.chars().next().and_then(|c| "kmgtpe".find(c));
        let decimal = unit.len() == 2 && unit.ends_with('b');
        let base: f64 = if decimal { 1000.0 } else { 1024.0 };
        let exact = number.parse::<f64>().unwrap() * base.powi(power.map_or(0, |at| at as i32 + 1));
        assert!((-0.01..1.01).contains(&(exact - bytes as f64)));
    }
    if let Ok(threads) = parse_threads(text) {
        assert!((1..=1024).contains(&threads));
    }
    if let Ok(limit) = parse_seconds(text) {
        assert!((100..=3_600_000).contains(&limit.as_millis()));
    }
});
