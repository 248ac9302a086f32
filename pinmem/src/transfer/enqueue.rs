//! Puts copies and loans on a stream. Whoever calls this must keep the buffers from the host
//! until the work is done: by owning them, by a scope, or by waiting.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::mem;
use std::sync::Arc;

use super::endpoint::sealed::{Side, Span, Submission};
use super::stream::Started;
use super::{Buffers, Endpoint, Event, Stream, Transfer};
use crate::api::Direction;
#[cfg(feature = "batch")]
use crate::batch::Batch;
use crate::error::{BoxError, Error, ErrorKind, Rejected, Result};
use crate::memory::pinned_ranges;
use crate::memory::shared::{AccessKind, REGISTRY};

/// A copy whose ends have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub direction: Direction,
    pub host: u64,
    pub device: u64,
    pub bytes: usize,
}

impl Stream {
    pub(crate) fn begin(&self) -> Result<Submission<'_>> {
        let current = self.raw.begin()?;
        Ok(Submission {
            stream: self,
            uses: RefCell::default(),
            last_awaited: Cell::default(),
            current,
        })
    }

    pub(super) fn start_copy<S: Endpoint, D: Endpoint>(
        &self,
        source: S,
        mut dest: D,
    ) -> Started<S, D> {
        let started = self.begin().and_then(|submission| {
            // SAFETY: the endpoints vouch for their spans, and go into a transfer with the event.
            // If there is no event, `ends_at` has waited.
            unsafe { submission.copy(&source, &mut dest) }?;
            let event = submission.ends_at(Event::record(&submission.current, self, false))?;
            Ok((submission, event))
        });
        match started {
            Ok((submission, event)) => Ok(Transfer::new(
                (source.into_ready(&submission), dest.into_ready(&submission)),
                event,
                S::OWNS || D::OWNS,
            )),
            Err(error) => Err(Rejected::new(error, (source, dest))),
        }
    }

    pub(super) fn start_lend<B: Buffers>(
        &self,
        mut buffers: B,
        launch: impl FnOnce(B::Args) -> Result<(), BoxError>,
    ) -> Result<Transfer<B::Output>, Rejected<B>> {
        /// A closure that fails or panics may have launched something first, so the stream is
        /// waited for before the buffers are given up.
        struct WaitOnDrop<'a>(&'a Stream);
        impl Drop for WaitOnDrop<'_> {
            fn drop(&mut self) {
                self.0.raw.wait_or_abort();
            }
        }

        let started = self.begin().and_then(|submission| {
            let args = buffers.args(&submission)?;
            let wait = WaitOnDrop(self);
            launch(args).map_err(|cause| {
                Error::new(ErrorKind::Launch, format!("the launch failed: {cause}"))
                    .caused_by(cause)
            })?;
            mem::forget(wait);
            // The closure may have changed the current context or begun a capture, so the event
            // is recorded by the public call, which enters and checks afresh.
            let event = submission.ends_at(self.record())?;
            Ok((submission, event))
        });
        match started {
            Ok((submission, event)) => Ok(Transfer::new(
                buffers.into_output(&submission),
                event,
                B::ANY_OWNS,
            )),
            Err(error) => Err(Rejected::new(error, buffers)),
        }
    }
}

impl Submission<'_> {
    /// Makes the work wait for `event`, which one of its endpoints holds.
    pub(super) fn follow(&self, event: &Event) -> Result<()> {
        let address = Arc::as_ptr(&event.raw).addr();
        if self.last_awaited.get() != address {
            self.stream.raw.wait_for(&self.current, &event.raw)?;
            self.last_awaited.set(address);
        }
        Ok(())
    }

    /// Checks a copy and enqueues it. After an error none of it is in flight.
    ///
    /// # Safety
    /// Both endpoints are kept from the host until the copy is done.
    pub(super) unsafe fn copy<S: Endpoint, D: Endpoint>(
        &self,
        source: &S,
        dest: &mut D,
    ) -> Result<()> {
        #[cfg(feature = "batch")]
        if S::IN_PIECES || D::IN_PIECES {
            let (from, to) = (source.layout(self)?, dest.layout_mut(self)?);
            let batch = Batch::new(direction_from::<S>(), from, to, size_of::<S::Item>())?;
            let shared = batch.shared_ranges();
            if !shared.is_empty() {
                self.uses
                    .borrow_mut()
                    .push(REGISTRY.access(shared, AccessKind::Copy)?);
            }
            // SAFETY: the caller's promise, and each endpoint's for its spans.
            return unsafe { batch.enqueue(&self.current, &self.stream.raw) };
        }
        let plan = self.plan(source, dest)?;
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(plan) }
    }

    /// Keeps any registration of a shared slice from ending under the work on its `bytes`.
    pub(crate) fn announce(&self, span: Span, bytes: usize, kind: AccessKind) -> Result<()> {
        if span.shared {
            let range = span.address as usize..span.address as usize + bytes;
            self.uses
                .borrow_mut()
                .push(REGISTRY.access(vec![range], kind)?);
        }
        Ok(())
    }

    /// Checks a copy between the host and the device, in either direction.
    pub(crate) fn plan<S: Endpoint, D: Endpoint>(&self, source: &S, dest: &mut D) -> Result<Plan> {
        let (from, to) = (source.locate(self)?, dest.locate_mut(self)?);
        check_lengths(from.len, to.len)?;
        let direction = direction_from::<S>();
        let (host, device) = match direction {
            Direction::Upload => (from.address, to.address),
            Direction::Download => (to.address, from.address),
        };
        let bytes = from.len * size_of::<S::Item>();
        pinned_ranges::check_not_parted(host as usize, bytes)?;
        self.announce(from, bytes, AccessKind::Copy)?;
        Ok(Plan {
            direction,
            host,
            device,
            bytes,
        })
    }

    /// # Safety
    /// The endpoints that the copy was planned from are kept from the host until it is done.
    unsafe fn enqueue(&self, copy: Plan) -> Result<()> {
        let Plan {
            direction,
            host,
            device,
            bytes,
        } = copy;
        // SAFETY: the caller's promise, and each endpoint's for its span.
        unsafe {
            self.current
                .enqueue_copy(&self.stream.raw, direction, host, device, bytes)
        }
    }

    /// Copies and waits. Nothing is in flight afterwards, even on an error.
    ///
    /// # Safety
    /// The endpoints that the copy was planned from outlive the call.
    #[cfg(feature = "staging")]
    pub(crate) unsafe fn run(&self, copy: Plan) -> Result<()> {
        // SAFETY: the caller's promise; `finish` returns only when the copy has ended.
        unsafe { self.enqueue(copy) }?;
        self.stream.raw.finish(&self.current)
    }

    /// Takes the recorded end of the work just enqueued. If recording failed, waits for the work.
    fn ends_at(&self, recorded: Result<Event>) -> Result<Event> {
        let event = recorded.inspect_err(|_| self.stream.raw.wait_or_abort())?;
        self.uses
            .take()
            .into_iter()
            .for_each(|slice| slice.report(&event.raw));
        Ok(event)
    }
}

fn direction_from<S: Endpoint>() -> Direction {
    match S::Side::HOST {
        true => Direction::Upload,
        false => Direction::Download,
    }
}

pub(crate) fn check_lengths(source: usize, dest: usize) -> Result<()> {
    if source != dest {
        let message = format!(
            "the source has {source} elements but the destination has {dest}; \
             narrow the longer one with `Part::new` or by slicing it"
        );
        return Err(Error::new(ErrorKind::LengthMismatch, message));
    }
    Ok(())
}
