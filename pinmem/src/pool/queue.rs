//! The threads and tasks that wait for a block, in the order in which they came.

use std::collections::BTreeMap;
use std::mem;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::block::Slab;
use super::class::Request;
use super::heap::Allocation;
use crate::error::Result;

/// Names a waiter. Tickets rise, so the queue is sorted by them.
pub(super) type Ticket = u64;

/// A waiter's request as it was served and its range, or why it gets none.
pub(super) type Outcome = Result<(Request, Allocation<Slab>)>;

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    pub ticket: Ticket,
    pub request: Request,
    pub since: Instant,
    /// A thread makes room for itself. A task must not block, so the pool's agent does it instead.
    pub is_task: bool,
    /// Since when it has been first and found no room for its request as that now is.
    blocked_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<Ticket, (Waiter, Waker)>,
    last_ticket: Ticket,
    /// What waiters that have left the queue are yet to collect.
    outcomes: BTreeMap<Ticket, Outcome>,
    /// Wakes the agent, while there is one.
    pub agent: Option<Waker>,
    /// Whether whoever makes room for the first waiter has something new to look at.
    pub has_news: bool,
    /// A waker can run any code, even code that uses the pool. So it is kept here until the pool's
    /// lock has been released.
    pub to_wake: Vec<Waker>,
}

impl Queue {
    pub fn join(&mut self, request: Request, waker: Waker, is_task: bool) -> Ticket {
        self.last_ticket += 1;
        self.has_news |= is_task && self.waiters.is_empty();
        let waiter = Waiter {
            ticket: self.last_ticket,
            request,
            since: Instant::now(),
            is_task,
            blocked_since: None,
        };
        self.waiters.insert(waiter.ticket, (waiter, waker));
        waiter.ticket
    }

    pub fn first(&self) -> Option<Waiter> {
        self.waiters
            .first_key_value()
            .map(|(_, (waiter, _))| *waiter)
    }

    pub fn is_first(&self, ticket: Ticket) -> bool {
        self.first().is_some_and(|first| first.ticket == ticket)
    }

    /// Has the first waiter ask for less, if it has bytes to spare and has been blocked for
    /// `patience`. Says whether it did.
    pub fn cut_spare_of_first(&mut self, patience: Duration) -> bool {
        let Some((first, _)) = self
            .waiters
            .values_mut()
            .next()
            .filter(|it| it.0.request.spare > 0)
        else {
            return false;
        };
        let is_due = first
            .blocked_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            >= patience;
        if is_due {
            (first.request, first.blocked_since) = (first.request.with_less_spare(), None);
        }
        is_due
    }

    /// Takes a waiter out, if it still waits. Its waker must be dropped outside the pool's lock.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Waker> {
        self.has_news |= self.is_first(ticket);
        self.waiters.remove(&ticket).map(|(_, waker)| waker)
    }

    /// Ends a wait. A range is only ever offered to a ticket that still waits, so none is lost.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome) {
        if let Some(waker) = self.leave(ticket) {
            self.outcomes.insert(ticket, outcome);
            self.to_wake.push(waker);
        }
    }

    pub fn collect(&mut self, ticket: Ticket) -> Option<Outcome> {
        self.outcomes.remove(&ticket)
    }

    /// All that must be woken once the pool's lock has been released.
    #[inline]
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        if mem::take(&mut self.has_news) {
            self.to_wake.extend(match self.waiters.values().next() {
                Some((first, _)) if first.is_task => self.agent.clone(),
                first => first.map(|(_, waker)| waker.clone()),
            });
        }
        mem::take(&mut self.to_wake)
    }
}

#[cfg(any(test, feature = "async"))]
impl Queue {
    pub fn has_tasks(&self) -> bool {
        self.waiters.values().any(|(waiter, _)| waiter.is_task)
    }

    /// Exchanges a waiter's waker for `waker`, if it still waits.
    pub fn swap_waker(&mut self, ticket: Ticket, waker: &mut Waker) {
        if let Some((_, theirs)) = self.waiters.get_mut(&ticket) {
            mem::swap(theirs, waker);
        }
    }
}
