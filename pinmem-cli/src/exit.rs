//! Exit codes, and the errors that choose one.

use std::fmt::{self, Display};

/// How the program ends. An error that does not choose gives [`Exit::Failed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Exit {
    Done = 0,
    /// A requirement, a data check or a measurement failed.
    Failed = 1,
    Usage = 2,
    NoGpu = 3,
    /// The program of `run` cannot be started, or is not there. A shell gives the same two codes.
    CannotStart = 126,
    NotFound = 127,
}

impl Exit {
    /// An error that ends the program with this code, whatever context is added to it.
    pub fn because(self, message: impl Display) -> anyhow::Error {
        let message = message.to_string();
        anyhow::Error::new(ExitError {
            exit: self,
            message,
        })
    }

    pub fn of(error: &anyhow::Error) -> Self {
        let chosen = error.downcast_ref::<ExitError>();
        chosen.map_or(Self::Failed, |error| error.exit)
    }
}

/// The error for a command that needs a GPU and has none.
pub(crate) fn no_gpu(cause: impl Display) -> anyhow::Error {
    Exit::NoGpu.because(format_args!(
        "no usable GPU: {cause}\nRun `pinmem-cli probe` for the cause and the fix."
    ))
}

#[derive(Debug)]
struct ExitError {
    exit: Exit,
    message: String,
}

impl Display for ExitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ExitError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_keeps_the_code() {
        assert_eq!(Exit::of(&no_gpu("none").context("bench")), Exit::NoGpu);
        assert_eq!(Exit::of(&anyhow::anyhow!("other")), Exit::Failed);
    }
}
