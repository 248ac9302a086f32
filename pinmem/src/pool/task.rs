//! How a task waits for a block. It joins the same queue as threads do, but it must not block. So
//! while it is first, the pool's *agent*, a thread, makes room for it and watches the clock.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::allocator::{Allocator, Block, Locked};
use super::class::Request;
use super::queue::Ticket;
use super::signal::Signal;
use crate::error::{Error, Result};
use crate::os::fork;
use crate::sync::thread::Builder;

/// How long the agent lingers with no task to work for. The figure is a choice: a busy server then
/// keeps one thread, and a quiet one keeps none.
const AGENT_LINGERS: Duration = Duration::from_millis(500);

/// A block being awaited. Dropping it gives up its place, and any block that it was given.
pub(super) struct Acquire<'a> {
    allocator: &'a Arc<Allocator>,
    request: Request,
    /// Set while it waits, or has an outcome to collect.
    ticket: Option<Ticket>,
}

impl<'a> Acquire<'a> {
    pub fn new(allocator: &'a Arc<Allocator>, request: Request) -> Self {
        Self {
            allocator,
            request,
            ticket: None,
        }
    }
}

impl Future for Acquire<'_> {
    type Output = Result<Box<Block>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        fork::refuse_in_child()?;
        let (allocator, request) = (self.allocator, self.request);
        if self.ticket.is_none()
            && let Some(block) = allocator.try_acquire(request)
        {
            return Poll::Ready(Ok(block));
        }
        // Cloning or dropping a waker can run any code, so this one outlives the lock.
        let mut waker = context.waker().clone();
        let mut state = allocator.lock();
        let Some(ticket) = self.ticket else {
            state.check_fits(request.size)?;
            start_agent(allocator, &mut state)?;
            self.ticket = Some(state.queue.join(request, waker, true));
            return Poll::Pending;
        };
        let Some(outcome) = state.queue.collect(ticket) else {
            state.queue.swap_waker(ticket, &mut waker);
            return Poll::Pending;
        };
        self.ticket = None;
        Poll::Ready(outcome.map(|(request, range)| allocator.block(request, range)))
    }
}

impl Drop for Acquire<'_> {
    fn drop(&mut self) {
        // A thread of the parent may have held the pool's lock at a `fork`.
        let Some(ticket) = self.ticket.filter(|_| !fork::in_child()) else {
            return;
        };
        let mut state = self.allocator.lock();
        let (_waker, outcome) = (state.queue.leave(ticket), state.queue.collect(ticket));
        drop(state);
        if let Some(Ok((request, range))) = outcome {
            self.allocator.block(request, range).release();
        }
    }
}

fn start_agent(allocator: &Arc<Allocator>, state: &mut Locked<'_>) -> Result<()> {
    if state.queue.agent.is_none() {
        let (allocator, signal) = (allocator.clone(), Arc::<Signal>::default());
        let waker = Waker::from(signal.clone());
        let builder = Builder::new().name("pinmem-pool".into());
        let thread = crate::os::signals::blocked_in(|| {
            builder.spawn(move || run_agent(&allocator, &signal))
        });
        let thread = thread.map_err(|cause| Error::io("starting the pool's thread", cause))?;
        (state.queue.agent, state.agent_thread) = (Some(waker), Some(thread));
    }
    Ok(())
}

fn run_agent(allocator: &Allocator, signal: &Signal) {
    let mut last_needed = Instant::now();
    loop {
        let mut state = allocator.lock();
        if state.queue.has_tasks() && !state.closed {
            last_needed = Instant::now();
        } else if state.closed || last_needed.elapsed() >= AGENT_LINGERS {
            state.queue.agent = None;
            return;
        }
        let first = state.queue.first().filter(|first| first.is_task);
        drop(state);
        // A task that is cancelled may leave the queue empty, of which nobody is told.
        let sleep = first.map_or(Duration::MAX, |first| allocator.make_room(first));
        signal.wait(sleep.min(AGENT_LINGERS));
    }
}
