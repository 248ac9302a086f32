//! Events: positions in a stream, with the time at which it passed them.

use std::time::Instant;

use super::{Handle, Machine, StreamPosition, Work};
use crate::{call::Call, status::*};

const DISABLE_TIMING: u32 = 2;

pub struct Event {
    pub context: Handle,
    timed: bool,
    /// Absent until it is recorded.
    position: Option<StreamPosition>,
    /// The capturing stream that took its last record.
    captured_by: Option<Handle>,
    /// Counts records, since only the last one sets the time.
    pub serial: u64,
    pub time: Instant,
    polls: u32,
}

impl Machine {
    pub fn create_event(&mut self, flags: u32) -> Status<Handle> {
        let context = self.current()?;
        require(flags < 8, INVALID_VALUE)?;
        let (handle, timed, time) = (
            self.new_handle(),
            flags & DISABLE_TIMING == 0,
            Instant::now(),
        );
        let event = Event {
            context,
            timed,
            position: None,
            captured_by: None,
            serial: 0,
            time,
            polls: 0,
        };
        self.events.insert(handle, event);
        Ok(handle)
    }

    fn event(&mut self, handle: Handle) -> Status<&mut Event> {
        match self.events.get(&handle) {
            Some(event) => self.health(event.context)?,
            None => return Err(self.stale("event", handle)),
        }
        self.events.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn destroy_event(&mut self, handle: Handle) -> Status {
        self.event(handle)?;
        self.events.remove(&handle);
        self.queried_events.remove(&handle);
        Ok(())
    }

    pub fn record_event(&mut self, handle: Handle, stream: Handle) -> Status {
        let stream = self.stream(stream)?;
        let context = self.streams[&stream].context;
        let event = self.event(handle)?;
        require(event.context == context, INVALID_HANDLE)?;
        event.serial += 1;
        let work = Work::Record {
            event: handle,
            serial: event.serial,
        };
        let position = self.enqueue(stream, work, false)?;
        let event = self.event(handle)?;
        (event.position, event.captured_by, event.polls) =
            (position, position.is_none().then_some(stream), 0);
        Ok(())
    }

    pub fn stream_wait_event(&mut self, stream: Handle, handle: Handle) -> Status {
        let stream = self.stream(stream)?;
        let Event {
            position,
            captured_by,
            ..
        } = *self.event(handle)?;
        // A capture that spreads over several streams is not simulated.
        require(
            captured_by.is_none_or(|captor| captor == stream),
            NOT_SUPPORTED,
        )?;
        let Some(position) = position else {
            return Ok(());
        };
        self.ruin_captures(|_, other| other == stream, CAPTURE_ISOLATION)?;
        self.enqueue(stream, Work::Wait(position), false).map(drop)
    }

    /// An event whose progress may be asked about now.
    fn observable_event(&mut self, handle: Handle) -> Status<&mut Event> {
        if let Some(captor) = self.event(handle)?.captured_by {
            self.ruin_captures(|_, stream| stream == captor, CAPTURED_EVENT)?;
            return Err(INVALID_VALUE);
        }
        self.unsafe_during_capture()?;
        self.event(handle)
    }

    pub fn query_event(&mut self, handle: Handle) -> Status {
        let event = self.observable_event(handle)?;
        event.polls = event.polls.saturating_add(1);
        let Event {
            context,
            position,
            polls,
            ..
        } = *event;
        self.queried_events.insert(handle);
        self.poll(position.as_slice(), polls)?;
        self.health(context)
    }

    pub fn elapsed_ms(&mut self, start: Handle, end: Handle) -> Status<f32> {
        let mut time = |handle| {
            let Event {
                timed,
                position,
                time,
                ..
            } = *self.event(handle)?;
            let position = position.filter(|_| timed).ok_or(INVALID_HANDLE)?;
            require(self.reached(position), NOT_READY).map(|()| time)
        };
        let (start, end) = (time(start)?, time(end)?);
        // One of the two differences saturates to zero.
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
    }
}

impl Call {
    pub fn synchronize_event(&mut self, handle: Handle) -> Status {
        let Event {
            context, position, ..
        } = *self.observable_event(handle)?;
        self.wait(position.as_slice());
        self.trim_pools();
        self.health(context)
    }
}
