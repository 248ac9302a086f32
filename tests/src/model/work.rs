//! The kinds of work a stream holds, and doing them.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ops::Range,
    ptr, slice,
    sync::mpsc::{Receiver, Sender, TryRecvError},
    time::Instant,
};

use super::{
    Handle, Kind, Machine, StreamPosition,
    memory::{READ_ONLY, Region},
    pointer::untagged,
};
use crate::{
    ptx::{Launch, Window},
    report::ViolationKind,
    status::*,
};

/// Addresses here are host addresses, checked when the work was queued.
pub enum Work {
    Copy {
        to: usize,
        from: usize,
        len: usize,
        sample: Option<Sample>,
    },
    /// Pageable bytes that the driver has taken into a buffer of its own.
    Staged {
        to: usize,
        bytes: Vec<u8>,
    },
    Fill {
        to: usize,
        len: usize,
        pattern: Vec<u8>,
    },
    Kernel(Box<Launch>),
    /// A host function, on a thread that waits for `go` and hangs up `ended` afterwards.
    Host {
        go: Option<Sender<()>>,
        ended: Receiver<()>,
    },
    Record {
        event: Handle,
        serial: u64,
    },
    Wait(StreamPosition),
    Free(Region),
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Work {
    /// A kernel is taken to use whatever its arguments point into.
    pub fn touches(&self, range: Range<usize>) -> bool {
        let hit = |start: usize, len: usize| overlap(&range, &(start..start + len));
        match self {
            Self::Copy { to, from, len, .. } => hit(*to, *len) || hit(*from, *len),
            Self::Staged { to, bytes } => hit(*to, bytes.len()),
            Self::Fill { to, len, .. } => hit(*to, *len),
            Self::Kernel(launch) => launch.words().any(|word| hit(untagged(word), 1)),
            _ => false,
        }
    }
}

/// Part of a copy's source as it was when the copy was queued.
pub struct Sample {
    bytes: Vec<u8>,
    writes_before: u64,
}

/// All of up to 64 KiB; of more, 64 evenly spread pieces of 1 KiB that include both ends.
///
/// # Safety
/// The range must be readable.
unsafe fn sample(from: usize, len: usize) -> Vec<u8> {
    let (pieces, piece) = if len <= 64 << 10 {
        (1, len)
    } else {
        (64, 1 << 10)
    };
    let mut bytes = Vec::with_capacity(pieces * piece);
    for i in 0..pieces {
        let start = from + (len - piece) * i / 63;
        // SAFETY: the piece lies in the range.
        bytes.extend_from_slice(unsafe { slice::from_raw_parts(start as *const u8, piece) });
    }
    bytes
}

/// The latest writes by stream work, which may rightly change the source of a later copy.
#[derive(Default)]
pub struct WriteLog {
    latest: VecDeque<Range<usize>>,
    count: u64,
}

impl WriteLog {
    fn add(&mut self, range: Range<usize>) {
        self.count += 1;
        self.latest.truncate(4095);
        self.latest.push_front(range);
    }

    fn may_explain(&self, range: Range<usize>, since: u64) -> bool {
        let recent = (self.count - since) as usize;
        recent > self.latest.len() || self.latest.iter().take(recent).any(|w| overlap(w, &range))
    }
}

impl Machine {
    /// # Safety
    /// The range must be readable.
    pub unsafe fn sample_source(&self, from: usize, len: usize) -> Sample {
        Sample {
            // SAFETY: the caller's promise.
            bytes: unsafe { sample(from, len) },
            writes_before: self.writes.count,
        }
    }

    /// # Safety
    /// Both ranges must be valid, and not empty.
    pub unsafe fn move_bytes(&mut self, to: usize, from: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            ptr::copy(from as *const u8, to as *mut u8, len);
            if self.settings.corrupt {
                // Adding, because flipping a bit would cancel out over a round trip.
                let first = to as *mut u8;
                *first = (*first).wrapping_add(1);
            }
        }
        self.writes.add(to..to + len);
    }

    /// Does work that could have begun at `start`, and says when it ended, if it has.
    pub(super) fn perform(
        &mut self,
        work: &mut Work,
        context: Handle,
        start: Instant,
    ) -> Status<Option<Instant>> {
        let began = Instant::now();
        match work {
            Work::Copy {
                to,
                from,
                len,
                sample: before,
            } => {
                // SAFETY: a region is not released before the work that touches it has run, and a
                // pageable range is the caller's to keep valid during its call, which waits for this.
                unsafe {
                    if let Some(before) = before
                        && before.bytes != sample(*from, *len)
                        && !self
                            .writes
                            .may_explain(*from..*from + *len, before.writes_before)
                    {
                        let message =
                            format!("the {len} bytes at {from:#x} changed before their copy ran");
                        self.violate(ViolationKind::SourceChanged, message);
                    }
                    self.move_bytes(*to, *from, *len);
                }
            }
            // SAFETY: as for a copy.
            Work::Staged { to, bytes } => unsafe {
                self.move_bytes(*to, bytes.as_ptr() as usize, bytes.len());
            },
            Work::Fill { to, len, pattern } => {
                // SAFETY: as for a copy.
                let bytes = unsafe { slice::from_raw_parts_mut(*to as *mut u8, *len) };
                let mut filled = pattern.len();
                bytes[..filled].copy_from_slice(pattern);
                while filled < *len {
                    bytes.copy_within(..filled.min(*len - filled), filled);
                    filled *= 2;
                }
                self.writes.add(*to..*to + *len);
            }
            Work::Kernel(launch) => {
                self.writes.add(0..usize::MAX);
                let end = launch.resume(start, &|address| self.window(context, address))?;
                self.kernel_running |= end.is_none();
                return Ok(end);
            }
            Work::Host { go, ended } => {
                self.writes.add(0..usize::MAX);
                go.take().map(|go| go.send(()));
                return Ok((ended.try_recv() != Err(TryRecvError::Empty)).then(Instant::now));
            }
            Work::Record { event, serial } => {
                if let Some(event) = self.events.get_mut(event).filter(|e| e.serial == *serial) {
                    event.time = start;
                }
                return Ok(Some(start));
            }
            Work::Wait(_) => {}
            Work::Free(region) => {
                self.check_unused(region, "a stream-ordered free");
                if self.users(region).next().is_none() {
                    self.memory.remove(region.start);
                }
            }
        }
        Ok(Some(start + began.elapsed()))
    }

    /// The memory around a device address that a kernel of `context` may use.
    fn window(&self, context: Handle, address: usize) -> Option<Window> {
        let region = self.device_region(context, address)?;
        (region.kind != Kind::Device || region.context == context).then(|| Window {
            device: address - (untagged(address) - region.start),
            host: region.start,
            len: region.len,
            writable: region.flags & READ_ONLY == 0,
        })
    }
}
