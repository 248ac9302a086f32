//! pinmem's errors as Python's ordinary exceptions.

use std::io;

use pinmem::{Error, ErrorKind, Rejected};
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyValueError};

pub type Result<T> = std::result::Result<T, Exception>;

/// Lets `?` convert errors of both crates.
pub struct Exception(PyErr);

pub fn invalid(message: impl Into<String>) -> Exception {
    Exception(PyValueError::new_err(message.into()))
}

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let cause = error
            .get_ref()
            .and_then(|it| it.downcast_ref::<io::Error>());
        let text = error.to_string();
        Self(
            match (error.kind(), cause.and_then(io::Error::raw_os_error)) {
                (OutOfMemory, _) => PyMemoryError::new_err(text),
                (
                    InvalidInput | InvalidData | LengthMismatch | WrongDevice | Unsupported
                    | AlreadyPinned | Capturing,
                    _,
                ) => PyValueError::new_err(text),
                // Python picks the subclass, such as `FileNotFoundError`, by the number.
                (_, Some(number)) => PyOSError::new_err((number, text)),
                _ => io::Error::from(error).into(),
            },
        )
    }
}

impl<T> From<Rejected<T>> for Exception {
    fn from(rejected: Rejected<T>) -> Self {
        Error::from(rejected).into()
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}
