//! Registers a range with CUDA and unregisters it, at once or in pieces.
#![allow(unsafe_code)]

use std::ops::{ControlFlow, Range};
use std::ptr::NonNull;
use std::time::Duration;
use std::{mem, thread};

use super::explain;
use super::pinned_ranges::Entry;
use super::progress::{self, PinProgress};
use crate::api::{CONTEXT_GONE, Current, Piecewise};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::flags::{Api, Origin, RegisterFlags};
use crate::os::pages;
use crate::size::Size;

/// After each piece the thread sleeps for this long, so that those that wait for the driver's lock
/// can wake and use it before the next piece takes it. On an H200, with pieces of 32 MiB, this let
/// five times as many launches through during a release, which took a sixth longer for it.
const PAUSE: Duration = Duration::from_micros(100);

/// What to register, and how.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub api: Api,
    pub start: NonNull<u8>,
    /// Not zero.
    pub bytes: usize,
    pub flags: RegisterFlags,
    /// The size of a piece (not zero), or `None` to register the range at once.
    pub piece: Option<usize>,
    /// If a fork can part the range from the GPU, how many such forks there have been so far.
    pub forks: Option<usize>,
}

/// A range of which the first `pinned.len()` pieces are registered. One that is not in pieces has a
/// single one.
pub(super) struct Registration {
    request: Request,
    pub origin: Origin,
    pinned: Vec<Entry>,
    piecewise: Option<Piecewise>,
}

impl Registration {
    /// Registers nothing yet.
    pub fn new(request: Request, origin: Origin) -> Self {
        let first = request.start.addr().get();
        let cut = |piece| Piecewise::new(first..first + request.bytes, piece, pages::page_size());
        Self {
            request,
            origin,
            pinned: Vec::new(),
            piecewise: request.piece.map(cut),
        }
    }

    /// Registers each piece, after calling `prepare` with the offset of its end. After an error,
    /// the pieces before it are still registered.
    ///
    /// # Safety
    /// The range stays mapped until [`unregister`](Self::unregister) has succeeded.
    pub unsafe fn register(
        &mut self,
        device: &Device,
        mut prepare: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let Request {
            api,
            start,
            bytes,
            flags,
            ..
        } = self.request;
        let (first, mut done) = (start.addr().get(), 0);
        while self.between_pieces(done, false).is_continue() {
            if done == bytes {
                return Ok(());
            }
            let end_of_piece = |all: &Piecewise| all.end_of_piece(first + done) - first;
            let end = self.piecewise.as_ref().map_or(bytes, end_of_piece);
            prepare(end)?;
            // SAFETY: the caller's promise, and the piece lies within the range.
            unsafe {
                device
                    .enter()?
                    .register(api, start.add(done), end - done, flags)
            }
            .map_err(|error| explain::add_size_cause(self.note_size(error, done), end - done))?;
            let piece = Entry::new(first + done..first + end, self.origin, self.request.forks);
            self.pinned.push(piece);
            done = end;
        }
        let (done, bytes) = (Size::of(done), Size::of(bytes));
        let message = format!("pinning was cancelled after {done} of {bytes}");
        Err(Error::new(ErrorKind::Cancelled, message))
    }

    /// How many bytes are registered, from the start of the range.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned.iter().map(|piece| piece.range.len()).sum()
    }

    /// Unregisters each piece, from the last, and then calls `discard` with its offsets. A piece
    /// that CUDA refuses stays pinned and listed for good, and the first such error is returned.
    ///
    /// # Safety
    /// `device` registered the pieces, and the GPU has finished with them.
    pub unsafe fn unregister(
        &mut self,
        device: &Device,
        discard: impl Fn(Range<usize>),
    ) -> Result<()> {
        let Request { api, start, .. } = self.request;
        let (first, mut outcome) = (start.addr().get(), Ok(()));
        while let Some(piece) = self.pinned.pop() {
            let offsets = piece.range.start - first..piece.range.end - first;
            // SAFETY: the caller's promise, and the piece lies within the range.
            let unregister =
                |current: Current<'_>| unsafe { current.unregister(api, start.add(offsets.start)) };
            if let Err(error) = unless_gone(device, unregister) {
                mem::forget(piece);
                outcome = outcome.and(Err(error));
                continue;
            }
            drop(piece);
            if self.piecewise.is_some() {
                discard(offsets.clone());
            }
            let _ = self.between_pieces(offsets.start, true);
        }
        outcome
    }

    /// Gives other threads their turn, and asks the observer whether to go on.
    fn between_pieces(&self, pinned: usize, releasing: bool) -> ControlFlow<()> {
        if self.piecewise.is_none() {
            return ControlFlow::Continue(());
        }
        thread::sleep(PAUSE);
        progress::report(PinProgress {
            pinned,
            total: self.request.bytes,
            releasing,
        })
    }

    fn note_size(&self, error: Error, done: usize) -> Error {
        let bytes = self.request.bytes;
        match (&self.piecewise, self.origin) {
            (None, Origin::Registered(_)) => error,
            (None, _) => explain::note_size(error, bytes),
            (Some(_), _) => {
                explain::note_size(error, bytes).note(format_args!("it got to {}", Size::of(done)))
            }
        }
    }
}

/// Makes a call that releases memory, unless the context was reset or shut down. Such a context has
/// unpinned all its memory, and the address may be someone else's by now. So there is nothing to
/// release, and trying could free theirs. A context that a fault has killed still has its memory.
pub(super) fn unless_gone(
    device: &Device,
    release: impl FnOnce(Current<'_>) -> Result<()>,
) -> Result<()> {
    let says_gone = |code| CONTEXT_GONE.iter().any(|status| status.0 as i32 == code);
    match device.enter() {
        Ok(current) => release(current),
        Err(e) if e.kind() == ErrorKind::ContextLost && e.code().is_none_or(says_gone) => Ok(()),
        Err(error) => Err(error),
    }
}
