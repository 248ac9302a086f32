//! Streams as queues of work that runs only when somebody waits for it.

use std::{collections::VecDeque, time::Instant};

use super::{Handle, Machine, Work, capture::Capture, memory::Region};
use crate::status::*;

/// A stream's oldest work starts unasked once this much is queued behind it.
const DEPTH: u64 = 1024;

/// The point at which a stream has finished its first `count` operations.
#[derive(Clone, Copy)]
pub struct StreamPosition {
    pub stream: Handle,
    pub count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Legacy,
    PerThread(u64),
    Created,
    /// The caller has let go, but work remains.
    Destroyed,
}

pub struct Operation {
    pub work: Work,
    after: Vec<StreamPosition>,
    queued: Instant,
    /// Left over from a call without `Async`, so the caller may take it for finished.
    pub from_blocking_call: bool,
}

pub struct Stream {
    pub context: Handle,
    pub role: Role,
    /// Whether it takes turns with the legacy stream.
    pub blocking: bool,
    pub priority: i32,
    pub capture: Option<Capture>,
    pub polls: u32,
    pub ops: VecDeque<Operation>,
    done: u64,
    /// When its last operation would have ended, had each begun as early as it could.
    pub clock: Instant,
}

impl Stream {
    pub fn new(context: Handle, role: Role, blocking: bool) -> Self {
        let (ops, clock) = (VecDeque::new(), Instant::now());
        Self {
            context,
            role,
            blocking,
            priority: 0,
            capture: None,
            polls: 0,
            ops,
            done: 0,
            clock,
        }
    }

    pub fn is_users(&self) -> bool {
        self.role == Role::Created
    }

    pub fn abandon(&mut self) {
        self.done += self.ops.len() as u64;
        self.ops.clear();
    }

    fn tail(&self, stream: Handle) -> StreamPosition {
        StreamPosition {
            stream,
            count: self.done + self.ops.len() as u64,
        }
    }
}

impl Machine {
    /// The ends of all busy streams, in one context or in all.
    pub fn tails(&self, context: Option<Handle>) -> Vec<StreamPosition> {
        let busy = self
            .streams
            .iter()
            .filter(|(_, stream)| !stream.ops.is_empty());
        let chosen = busy.filter(|(_, stream)| context.is_none_or(|c| c == stream.context));
        chosen
            .map(|(&handle, stream)| stream.tail(handle))
            .collect()
    }

    /// Everything that new work on a stream would come after.
    pub fn predecessors(&self, handle: Handle) -> Vec<StreamPosition> {
        let stream = &self.streams[&handle];
        let mut positions = self.tails(Some(stream.context));
        positions.retain(|position| {
            let other = &self.streams[&position.stream];
            let legacy = stream.role == Role::Legacy || other.role == Role::Legacy;
            position.stream == handle || (legacy && stream.blocking && other.blocking)
        });
        positions
    }

    /// The unfinished work that uses a region, each with the position of its end.
    pub fn users<'a>(
        &'a self,
        region: &'a Region,
    ) -> impl Iterator<Item = (StreamPosition, &'a Operation)> {
        let all = self.streams.iter().flat_map(|(&stream, queue)| {
            (queue.done + 1..)
                .map(move |count| StreamPosition { stream, count })
                .zip(&queue.ops)
        });
        all.filter(|(_, op)| op.work.touches(region.range()))
    }

    /// Queues work and gives the position of its end, or nothing if a capture took it instead.
    pub fn enqueue(
        &mut self,
        handle: Handle,
        work: Work,
        blocking: bool,
    ) -> Status<Option<StreamPosition>> {
        if self.captures(handle)? {
            self.capture_step(handle, work);
            return Ok(None);
        }
        let mut after = self.predecessors(handle);
        if let Work::Wait(position) = work {
            after.push(position);
        }
        let instant = matches!(work, Work::Record { .. } | Work::Wait(_) | Work::Free(_))
            && after.iter().all(|&position| self.reached(position));
        after.retain(|position| position.stream != handle);
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        if stream.ops.is_empty() {
            stream.polls = 0;
        }
        let op = Operation {
            work,
            after,
            queued: Instant::now(),
            from_blocking_call: blocking,
        };
        stream.ops.push_back(op);
        let position = stream.tail(handle);
        let count = if instant {
            position.count
        } else {
            position.count.saturating_sub(DEPTH)
        };
        self.advance(StreamPosition { count, ..position });
        Ok(Some(position))
    }

    pub fn reached(&self, position: StreamPosition) -> bool {
        self.streams
            .get(&position.stream)
            .is_none_or(|stream| stream.done >= position.count)
    }

    /// Gives every position a turn, so that one stream can release a kernel spinning in another.
    pub fn advance_all(&mut self, positions: &[StreamPosition]) -> bool {
        positions
            .iter()
            .filter(|&&position| !self.advance(position))
            .count()
            == 0
    }

    /// Runs what `position` needs and nothing else, as far as possible without blocking.
    fn advance(&mut self, position: StreamPosition) -> bool {
        while !self.reached(position) {
            let Some(start) = self.start_next(position.stream) else {
                return self.reached(position);
            };
            let Some(stream) = self.streams.get_mut(&position.stream) else {
                break;
            };
            let Some(mut op) = stream.ops.pop_front() else {
                break;
            };
            let context = stream.context;
            match self.perform(&mut op.work, context, start) {
                Ok(Some(end)) => self.complete(position.stream, end),
                Ok(None) => {
                    self.streams
                        .entry(position.stream)
                        .and_modify(|s| s.ops.push_front(op));
                    return false;
                }
                Err(code) => {
                    self.complete(position.stream, Instant::now());
                    self.kill(context, code);
                }
            }
        }
        true
    }

    /// Runs what the stream's next operation comes after, and says when that could have begun.
    fn start_next(&mut self, handle: Handle) -> Option<Instant> {
        let stream = self.streams.get(&handle)?;
        let op = stream.ops.front().filter(|_| !self.is_held(handle))?;
        let (after, own) = (op.after.clone(), op.queued.max(stream.clock));
        self.advance_all(&after).then(|| {
            let others = after
                .iter()
                .filter_map(|position| self.streams.get(&position.stream));
            others.map(|stream| stream.clock).fold(own, Instant::max)
        })
    }

    /// Counts an operation that has been taken off the queue as finished.
    fn complete(&mut self, handle: Handle, end: Instant) {
        if let Some(stream) = self.streams.get_mut(&handle) {
            (stream.done, stream.clock) = (stream.done + 1, end);
            if stream.role == Role::Destroyed && stream.ops.is_empty() {
                self.streams.remove(&handle);
            }
        }
    }

    /// Says "not ready" to the first few polls, as if the work took time.
    pub fn poll(&mut self, positions: &[StreamPosition], polls: u32) -> Status {
        let reached = positions.iter().all(|&position| self.reached(position));
        require(
            reached || (polls > self.settings.polls && self.advance_all(positions)),
            NOT_READY,
        )
    }

    fn is_held(&self, handle: Handle) -> bool {
        self.holds
            .iter()
            .any(|hold| match (*hold, self.streams[&handle].role) {
                (None, _) | (Some(0 | 1), Role::Legacy) | (Some(2), Role::PerThread(_)) => true,
                (Some(held), _) => held == handle,
            })
    }

    pub fn hold(&mut self, stream: Option<Handle>) {
        self.holds.push(stream);
    }

    pub fn end_hold(&mut self, stream: Option<Handle>) {
        for handle in self
            .streams
            .keys()
            .copied()
            .filter(|&h| self.is_held(h))
            .collect::<Vec<_>>()
        {
            self.streams
                .entry(handle)
                .and_modify(|stream| stream.clock = Instant::now());
        }
        if let Some(index) = self.holds.iter().position(|hold| *hold == stream) {
            self.holds.remove(index);
        }
    }
}
