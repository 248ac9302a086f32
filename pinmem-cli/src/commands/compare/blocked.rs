//! What stops a case before it reaches the call in question.

use std::fmt;

use cuda_sys::MissingSymbol;

use crate::gpu::status::{CallError, Status};

impl Status {
    /// Checks a step that only prepares a case. Its failure does not answer the case's question,
    /// so it blocks the case.
    pub(super) fn or_blocked(self, step: &str) -> CaseResult<()> {
        if self.is_success() {
            return Ok(());
        }
        Err(Blocked {
            reason: format!("{step} gave {self}"),
            unsupported: self == Self::NOT_SUPPORTED,
        })
    }
}

/// Why a case did not reach the call it is about.
#[derive(Clone, Debug)]
pub(super) struct Blocked {
    pub reason: String,
    /// The machine lacks the feature; nothing went wrong.
    pub unsupported: bool,
}

impl Blocked {
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            unsupported: false,
        }
    }
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Blocked {}

impl From<CallError> for Blocked {
    fn from(error: CallError) -> Self {
        Self {
            reason: error.to_string(),
            unsupported: error.status.is_none_or(|s| s == Status::NOT_SUPPORTED),
        }
    }
}

impl From<MissingSymbol> for Blocked {
    fn from(missing: MissingSymbol) -> Self {
        Self {
            reason: missing.to_string(),
            unsupported: true,
        }
    }
}

pub(super) type CaseResult<T> = Result<T, Blocked>;
