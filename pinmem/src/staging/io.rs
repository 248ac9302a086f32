//! Reads and writes whole slices, and says how far a failed one got.

use std::io::{self, ErrorKind, Read, Write};

use crate::error::{Error, Result};

/// An error, and how many bytes were moved before it.
pub(crate) struct Failure {
    pub offset: usize,
    pub error: Error,
}

pub(super) type Outcome = Result<(), Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { offset: 0, error }
    }
}

impl Failure {
    /// The same failure, in data that has `bytes` more in front.
    pub fn after(mut self, bytes: usize) -> Self {
        self.offset += bytes;
        self
    }

    /// Whichever lies nearer the start, or in a tie the other, which was seen first.
    pub fn or_earlier(self, other: Option<Self>) -> Self {
        let earlier = other.filter(|other| other.offset <= self.offset);
        earlier.unwrap_or(self)
    }
}

/// What a read and a write that move nothing mean.
pub(super) const ENDED: (ErrorKind, &str) = (
    ErrorKind::UnexpectedEof,
    "the input ends here, short of the destination's length",
);
pub(super) const FULL: (ErrorKind, &str) = (ErrorKind::WriteZero, "the output takes no more");

pub(super) fn read(reader: &mut impl Read, to: &mut [u8]) -> Outcome {
    repeat("read", to.len(), ENDED, |done| reader.read(&mut to[done..]))
}

pub(super) fn write(writer: &mut impl Write, from: &[u8]) -> Outcome {
    repeat("write", from.len(), FULL, |at| writer.write(&from[at..]))
}

/// Flushes a writer after a transfer of `total` bytes, failed or not, and gives the final outcome.
///
/// A writer may hold in a buffer what it has accepted, and does not say how much. So those bytes
/// count as arrived only once a flush succeeds, and without one no byte does.
pub(super) fn flush(writer: &mut impl Write, written: Result<()>, total: usize) -> Result<()> {
    match (writer.flush(), written) {
        (Ok(()), written) => written,
        (Err(cause), Ok(())) => Err(Error::io("flush", cause).at(0, total)),
        (Err(cause), Err(error)) => Err(error
            .note(format_args!("resume from 0, as flush failed too: {cause}"))
            .resume_from(0)),
    }
}

/// Calls `step` with the bytes moved so far until they are `len`. `stalled` is the error for a step
/// that moves nothing.
pub(super) fn repeat(
    call: &'static str,
    len: usize,
    stalled: (ErrorKind, &str),
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> Outcome {
    const PIPE_ADVICE: &str = "pass a pipe or socket as a reader or writer";
    const BAD_DESCRIPTOR: i32 = 9;
    let mut done = 0;
    while done < len {
        let cause = match step(done) {
            Ok(0) => io::Error::new(stalled.0, stalled.1),
            Ok(count) if count <= len - done => {
                done += count;
                continue;
            }
            Ok(count) => io::Error::new(
                ErrorKind::InvalidData,
                format!("it claims {count} bytes of a buffer of {}", len - done),
            ),
            Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
            Err(cause) => cause,
        };
        let error = match cause.kind() {
            ErrorKind::NotSeekable => Error::io(call, cause).note(PIPE_ADVICE),
            _ if cfg!(unix) && cause.raw_os_error() == Some(BAD_DESCRIPTOR) => {
                Error::io(call, cause).note(format_args!("open the file with `{call}(true)`"))
            }
            _ => Error::io(call, cause),
        };
        return Err(Failure::from(error).after(done));
    }
    Ok(())
}
