//! Errors that say which file and tensor they concern.
//!
//! A name, a shape or a parser's message may come from a stranger's file, where it can have any
//! characters and take megabytes. So all such text is made printable and cut short.

use std::fmt::{self, Display, Write};
use std::io;
use std::path::Path;

use crate::error::{Error, ErrorKind};

/// The most bytes of outside text in one part of a message. Real paths and names are far shorter.
const LONGEST_EXCERPT: usize = 600;

pub(super) fn in_file(path: &Path, error: Error) -> Error {
    error.within(excerpt(format_args!("{path:?}")))
}

pub(super) fn in_tensor(name: &str, error: Error) -> Error {
    error.within(excerpt(format_args!("tensor {name:?}")))
}

/// An error for a file's contents.
pub(super) fn malformed(problem: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, excerpt(problem))
}

/// An error for a system call on a file.
pub(super) fn failed(call: &'static str, path: &Path, cause: io::Error) -> Error {
    let error = in_file(path, Error::io(call, cause));
    #[cfg(target_os = "linux")]
    if error.code() == Some(libc::EMFILE) {
        return error.advise(
            "an open checkpoint keeps each of its shards open; drop one, or raise `ulimit -n`",
        );
    }
    error
}

/// The kind of the system's error, if that is what `error` holds.
pub(super) fn io_kind(error: &Error) -> Option<io::ErrorKind> {
    Some(error.get_ref()?.downcast_ref::<io::Error>()?.kind())
}

/// The start of `text`, without control characters.
pub(super) fn excerpt(text: impl Display) -> String {
    struct Excerpt(String);
    impl Write for Excerpt {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            for c in text.chars() {
                if self.0.len() >= LONGEST_EXCERPT {
                    return Err(fmt::Error);
                }
                self.0.push(if c.is_control() { '\u{fffd}' } else { c });
            }
            Ok(())
        }
    }
    let mut excerpt = Excerpt(String::new());
    match write!(excerpt, "{text}") {
        Ok(()) => excerpt.0,
        Err(_) => excerpt.0 + "...",
    }
}
