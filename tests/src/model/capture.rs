//! Graph capture: which calls ruin one.

use super::{
    Handle, Machine,
    queue::{Role, Stream},
    thread_id,
};
use crate::status::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

#[derive(Clone, Copy)]
pub struct Capture {
    mode: u32,
    thread: u64,
    ruined: bool,
    /// The graph that the work goes into.
    pub graph: Handle,
}

impl Machine {
    /// Ruins the captures of the chosen streams, and fails with `code` if there were any.
    pub(super) fn ruin_captures(
        &mut self,
        chosen: impl Fn(&Stream, Handle) -> bool,
        code: u32,
    ) -> Status {
        let mut status = Ok(());
        for (&handle, stream) in &mut self.streams {
            if let Some(capture) = stream.capture.filter(|_| chosen(stream, handle)) {
                stream.capture = Some(Capture {
                    ruined: true,
                    ..capture
                });
                status = Err(code);
            }
        }
        status
    }

    /// The check made by calls that might synchronise behind a capture's back.
    pub fn unsafe_during_capture(&mut self) -> Status {
        let (mode, thread) = (self.thread().capture_mode, thread_id());
        let forbids = |capture: Capture| {
            let own = capture.thread == thread && capture.mode != RELAXED;
            mode != RELAXED && (own || (mode == GLOBAL && capture.mode == GLOBAL))
        };
        self.ruin_captures(
            |stream, _| stream.capture.is_some_and(forbids),
            CAPTURE_UNSUPPORTED,
        )
    }

    /// Whether new work on this stream goes into a graph.
    pub(super) fn captures(&mut self, handle: Handle) -> Status<bool> {
        let Stream {
            context,
            role,
            capture,
            ..
        } = *self.streams.get(&handle).ok_or(INVALID_HANDLE)?;
        if role == Role::Legacy {
            self.ruin_captures(
                |other, _| other.context == context && other.blocking,
                CAPTURE_IMPLICIT,
            )?;
        }
        require(
            !capture.is_some_and(|capture| capture.ruined),
            CAPTURE_INVALIDATED,
        )?;
        Ok(capture.is_some())
    }

    /// The check made by calls that cannot be captured.
    pub fn refuse_capture(&mut self, handle: Handle) -> Status {
        self.ruin_captures(|_, other| other == handle, CAPTURE_UNSUPPORTED)
    }

    /// 0 for none, 1 for active and 2 for ruined.
    pub fn capture_status(&mut self, handle: Handle) -> Status<u32> {
        let handle = self.stream(handle)?;
        let stream = &self.streams[&handle];
        let joins = |s: &Stream| s.context == stream.context && s.blocking && s.capture.is_some();
        require(
            stream.role != Role::Legacy || !self.streams.values().any(joins),
            CAPTURE_IMPLICIT,
        )?;
        Ok(stream
            .capture
            .map_or(0, |capture| 1 + u32::from(capture.ruined)))
    }

    pub fn begin_capture(&mut self, handle: Handle, mode: u32) -> Status {
        let handle = self.stream(handle)?;
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        require(mode <= RELAXED, INVALID_VALUE)?;
        require(stream.role != Role::Legacy, CAPTURE_UNSUPPORTED)?;
        require(stream.capture.is_none(), ILLEGAL_STATE)?;
        let context = stream.context;
        let capture = Capture {
            mode,
            thread: thread_id(),
            ruined: false,
            graph: self.add_graph(context),
        };
        (self.streams.entry(handle)).and_modify(|it| it.capture = Some(capture));
        Ok(())
    }

    pub fn end_capture(&mut self, handle: Handle) -> Status<Handle> {
        let handle = self.stream(handle)?;
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        let capture = stream.capture.take().ok_or(ILLEGAL_STATE)?;
        let is_own = capture.mode == RELAXED || capture.thread == thread_id();
        if !is_own || capture.ruined {
            self.graphs.remove(&capture.graph);
        }
        require(is_own, CAPTURE_WRONG_THREAD)?;
        require(!capture.ruined, CAPTURE_INVALIDATED).map(|()| capture.graph)
    }

    pub fn exchange_capture_mode(&mut self, mode: u32) -> Status<u32> {
        require(mode <= RELAXED, INVALID_VALUE)?;
        Ok(std::mem::replace(&mut self.thread().capture_mode, mode))
    }
}
