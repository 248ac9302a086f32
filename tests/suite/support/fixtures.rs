//! What a test does on a machine that lacks something it needs.

use std::{
    env,
    io::{self, Write},
    panic::Location,
    thread,
};

/// Starts the line that reports a skipped case.
pub(super) const SKIPPED: &str = "SKIPPED";

/// Says that this machine cannot run a case for want of `fixture`.
///
/// A skipped case proves nothing, so with `PINMEM_TEST_STRICT` set it fails the test. The value is
/// `1`, or the fixtures that may still be missing, between commas.
#[track_caller]
pub fn skip(fixture: &str, why: &str) {
    let strict = env::var("PINMEM_TEST_STRICT").unwrap_or_default();
    assert!(
        matches!(&*strict, "" | "0") || strict.split(',').any(|excused| excused == fixture),
        "PINMEM_TEST_STRICT={strict}, but the fixture `{fixture}` is missing: {why}"
    );
    // Only a test's own thread has its name.
    let (thread, place) = (thread::current(), Location::caller().to_string());
    let test = thread.name().unwrap_or(&place);
    report(&format!("{SKIPPED} {test} (needs {fixture}): {why}"));
}

/// The harness hides what a passing test prints, so this bypasses it.
pub(super) fn report(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
