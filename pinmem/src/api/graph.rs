//! Capturing a stream's work as a graph, and launching that.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr;
use std::sync::Arc;

use cuda_sys::driver::{CUgraph, CUgraphExec, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::copy_tables::Tables;
use super::{Context, Current, RawStream};
use crate::error::{Error, ErrorKind, Result};

/// An executable graph. Its owner drops it only after its launches have ended.
pub(crate) struct RawGraph {
    context: Arc<Context>,
    /// Null until the capture has ended.
    raw: CUgraphExec,
    tables: Tables,
}

// SAFETY: a graph may be used from any thread, and launches take `&mut`, so from one at a time.
unsafe impl Send for RawGraph {}
// SAFETY: as for `Send`. The tables are behind a lock.
unsafe impl Sync for RawGraph {}
impl RefUnwindSafe for RawGraph {}
impl UnwindSafe for RawGraph {}

impl RawGraph {
    /// Captures what `record` enqueues on `stream`, through [`enter`](Self::enter) or by raw calls.
    pub fn capture(stream: &RawStream, record: impl FnOnce(&Self) -> Result<()>) -> Result<Self> {
        let (driver, _current) = (stream.context.driver, stream.begin()?);
        let mut graph = Self {
            context: stream.context.clone(),
            raw: ptr::null_mut(),
            tables: Tables::default(),
        };
        // In any other mode, an allocation or a wait elsewhere in the program would fail and ruin it.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is valid.
        unsafe { call!(driver, cuStreamBeginCapture_v2(stream.raw, mode)) }?;
        let mut capture = Capture {
            stream,
            result: ptr::null_mut(),
        };
        let recorded = record(&graph).and_then(|()| graph.enter(stream).map(drop));
        // CUDA's own errors advise ending the capture, which is not the caller's to end.
        recorded
            .and_then(|()| capture.end())
            .map_err(|error| match error.kind() {
                ErrorKind::Capturing if error.call().is_some() => ruined().caused_by(error),
                _ => error,
            })?;
        let mut raw = ptr::null_mut();
        // SAFETY: the graph and the out-pointer are valid.
        unsafe {
            call!(
                driver,
                cuGraphInstantiateWithFlags(&mut raw, capture.result, 0)
            )
        }?;
        graph.raw = raw;
        Ok(graph)
    }

    /// Enters the context in order to add work to the capture on `stream`. If that is over, the work
    /// would run at once with nothing to wait for it, so it is refused.
    pub fn enter<'a>(&'a self, stream: &RawStream) -> Result<Current<'a>> {
        let mut current = self.context.enter()?;
        current.graph_tables = Some(&self.tables);
        match stream.capture_status(&current)? {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(current),
            _ => Err(ruined()),
        }
    }

    /// After an error none of it is in flight.
    ///
    /// # Safety
    /// `stream` is of the graph's context. The graph and all memory that it uses stay, and are kept
    /// from the host, until the stream has run it.
    pub unsafe fn launch(&mut self, _: &Current<'_>, stream: &RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.driver, cuGraphLaunch(self.raw, stream.raw)) }
            .inspect_err(|_| stream.wait_or_abort())
    }
}

fn ruined() -> Error {
    Error::new(
        ErrorKind::Capturing,
        "the recording was ruined by a call that CUDA forbids during a capture, such as a wait for \
         its stream or for the whole device on any thread; record it again",
    )
}

impl Drop for RawGraph {
    fn drop(&mut self) {
        let Ok(current) = self.context.enter() else {
            return;
        };
        if !self.raw.is_null() {
            // SAFETY: it is ours, and its context lives.
            let _ = unsafe { call!(self.context.driver, cuGraphExecDestroy(self.raw)) };
        }
        let _ = self.tables.release(&current);
    }
}

/// Ends a capture whatever happens, and destroys its result, which instantiating copies.
struct Capture<'a> {
    stream: &'a RawStream,
    result: CUgraph,
}

impl Capture<'_> {
    fn end(&mut self) -> Result<()> {
        let (driver, raw) = (self.stream.context.driver, self.stream.raw);
        // SAFETY: the stream and the out-pointer are valid.
        unsafe { call!(driver, cuStreamEndCapture(raw, &mut self.result)) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let Ok(_current) = self.stream.context.enter() else {
            return;
        };
        if self.result.is_null() {
            let _ = self.end();
        }
        if !self.result.is_null() {
            // SAFETY: it is ours, and its context lives.
            let _ = unsafe { call!(self.stream.context.driver, cuGraphDestroy(self.result)) };
        }
    }
}
