//! Moves the bytes of a route between its ends and the ring.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{ptr, slice};

use super::io::{Failure, Outcome};
use super::job::Carry;
use super::route::{Route, Routes};
use super::tuning::{ChunkLayout, suits_a_batch};
use crate::api::{Direction, RawEvent, RawStream};
use crate::batch::Router;
use crate::error::Result;
use crate::memory::{Home, Span};

pub(super) struct Carrier<'a> {
    pub stream: &'a RawStream,
    pub routes: &'a Routes<'a>,
    pub route: &'a Route,
    pub layout: ChunkLayout,
    /// Told of each number of bytes that arrives.
    pub count: &'a (dyn Fn(usize) + Sync),
}

impl Carry for Carrier<'_> {
    type Event = RawEvent;

    unsafe fn handle(&self, positions: Range<usize>, ring: &mut [u8]) -> Outcome {
        let (start, stores) = (positions.start, self.layout.stores_at(positions.start));
        for (at, span) in self.route.near.spans(positions) {
            let ring = &mut ring[at - start..][..span.bytes];
            let host = ptr::with_exposed_provenance_mut(span.address as usize);
            let in_slice = |failure: Failure| failure.after(at - start);
            // SAFETY: the job holds the span, which is a destination only if it is writable and no
            // other position stands for its bytes. So the caller's promise holds for those too.
            unsafe {
                match (self.routes.file(span), self.route.direction) {
                    (Some(file), Direction::Upload) => {
                        file.read(span.address, ring, stores).map_err(in_slice)?
                    }
                    (Some(file), _) => file.write(span.address, ring).map_err(in_slice)?,
                    (None, Direction::Upload) => {
                        stores.copy(ring, slice::from_raw_parts(host, span.bytes))
                    }
                    (None, _) => stores.copy(slice::from_raw_parts_mut(host, span.bytes), ring),
                }
            }
        }
        Ok(())
    }

    unsafe fn enqueue(&self, positions: Range<usize>, chunk: u64) -> Result<RawEvent> {
        let (stream, route, direction) = (self.stream, self.route, self.route.direction);
        // A reader or writer may have made another context current since the last copy.
        let current = stream.context.enter()?;
        let chunk = Span {
            home: Home::Host,
            address: chunk,
            bytes: positions.len(),
        };
        let mut batch = suits_a_batch(route)
            .then(|| Router::new(&current, stream, direction, route.copy_engines_only));
        for (at, far) in route.far.spans(positions.clone()) {
            let near = chunk.part(at - positions.start, far.bytes);
            let (from, to) = (direction.host_end(near, far), direction.host_end(far, near));
            // SAFETY: the caller's promise, since each span lies within the positions.
            unsafe {
                match &mut batch {
                    Some(batch) => batch.add(from, to, &chunk),
                    None => current.enqueue_copy(stream, direction, from.to(to)),
                }
            }?;
        }
        batch.map_or(Ok(()), Router::finish)?;
        RawEvent::record(&current, stream, false)
    }

    fn wait(&self, event: RawEvent) -> Result<()> {
        event.wait()
    }

    fn wait_or_abort(&self) {
        self.stream.wait_or_abort();
    }

    fn arrived(&self, positions: Range<usize>) {
        let shares = self.route.far.runs(positions).map(|(_, it)| it.len());
        if let bytes @ 1.. = shares.sum() {
            (self.count)(bytes);
        }
    }
}
