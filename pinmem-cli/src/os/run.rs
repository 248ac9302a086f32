//! Where, when and by what a report was made.

use std::time::SystemTime;

use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct Run {
    pub hostname: String,
    /// In UTC, as RFC 3339 writes it.
    pub time: String,
    pub tool_version: &'static str,
}

impl Run {
    pub fn now() -> Self {
        Self {
            hostname: gethostname::gethostname().to_string_lossy().into_owned(),
            time: humantime::format_rfc3339_seconds(now()).to_string(),
            tool_version: env!("CARGO_PKG_VERSION"),
        }
    }
}

pub(crate) fn unix_seconds() -> u64 {
    let since = now().duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_secs()
}

/// Neither form of the time can be before 1970, which a clock that was never set may be.
fn now() -> SystemTime {
    SystemTime::now().max(SystemTime::UNIX_EPOCH)
}
