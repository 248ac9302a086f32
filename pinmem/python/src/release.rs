//! Unpinning memory that other libraries may still be copying.
//!
//! PyTorch keeps track only of memory that it pinned itself, and lets go of ours while a copy of it is
//! queued. Nothing tells us the stream, so we wait for every GPU. CUDA forbids that wait during a
//! capture, and a copy that was captured runs with each replay, so the graph then gets the memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem;
use std::ptr::{self, null_mut};
use std::sync::{Arc, Mutex};

use pinmem::cuda_sys::driver::{
    CUgraph, CUstreamCaptureStatus, CUuserObject_flags, CUuserObjectRetain_flags,
};
use pinmem::{BoxError, Device, ErrorKind};
use pyo3::prelude::*;

use crate::errors::Result;
use crate::gpu::{Gpu, in_child, lock};
use crate::interpreter;

/// Unpins its memory when its last clone is dropped.
type Memory = Arc<dyn Send + Sync>;

/// What could not be released at once, or has come back from a graph. The next release takes it along.
static LATER: Mutex<Vec<Memory>> = Mutex::new(Vec::new());

/// Pinned memory that is released only once no GPU can be using it.
pub struct Guarded {
    device: Device,
    memory: Option<Memory>,
}

impl Guarded {
    pub fn new(device: Device, memory: impl Send + Sync + 'static) -> Self {
        let memory = Some(Arc::new(memory) as _);
        Self { device, memory }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if !in_child() {
            Python::try_attach(|py| release(py, &self.device, self.memory.take()));
        }
        // It is left only in a forked child or at exit.
        mem::forget(self.memory.take());
    }
}

/// Releases what was left for later, if it can.
pub fn catch_up(py: Python<'_>, device: &Device) {
    if !lock(&LATER).is_empty() {
        release(py, device, None);
    }
}

fn release(py: Python<'_>, device: &Device, memory: Option<Memory>) {
    let ask = |py: Python<'_>| {
        py.import("pinmem._streams")?
            .call_method0("likely_to_capture")?
            .extract()
    };
    let Some::<Vec<usize>>(streams) = interpreter::run_in_drop(ask) else {
        return lock(&LATER).extend(memory);
    };
    py.detach(|| {
        let graphs = Vec::from_iter(streams.into_iter().filter_map(|it| capture_of(device, it)));
        if graphs.is_empty() {
            let mut all = mem::take(&mut *lock(&LATER));
            all.extend(memory);
            if wait_for_every_gpu(device).is_err() {
                lock(&LATER).append(&mut all);
            }
        } else if let Some(memory) = memory {
            // A capture that was ruined has no graph.
            for graph in graphs.into_iter().filter(|it| !it.is_null()) {
                let _ = device.with_context(|| give_to(device, graph, memory.clone()));
            }
            lock(&LATER).push(memory);
        }
    });
}

/// Pinned memory is portable, so any GPU that has a context may be using it.
fn wait_for_every_gpu(any: &Device) -> Result<()> {
    for index in 0..Device::count()? {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the out-pointers are valid.
        let _ = unsafe {
            any.driver()
                .cuDevicePrimaryCtxGetState(index as _, &mut flags, &mut is_active)
        };
        if is_active != 0
            && let Err(error) = Gpu::open(Some(index))?.device.synchronize()
            && error.kind() != ErrorKind::ContextLost
        {
            return Err(error.into());
        }
    }
    Ok(())
}

/// The graph that the stream is capturing, if it is.
fn capture_of(device: &Device, stream: usize) -> Option<CUgraph> {
    let (driver, stream) = (device.driver(), ptr::with_exposed_provenance_mut(stream));
    let (mut status, mut graph) = (
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        null_mut(),
    );
    // SAFETY: its library keeps the stream, and the out-pointers are valid or null.
    let _ = device.with_context(|| unsafe {
        driver.cuStreamGetCaptureInfo_v2(
            stream,
            &mut status,
            null_mut(),
            &mut graph,
            null_mut(),
            null_mut(),
        )
    });
    (status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(graph)
}

/// Has the graph, and all that are made from it, keep `memory`. If that fails, it is leaked.
fn give_to(device: &Device, graph: CUgraph, memory: Memory) -> std::result::Result<(), BoxError> {
    /// CUDA calls this on a thread of its own, where no CUDA call may be made.
    unsafe extern "C" fn give_back(boxed: *mut c_void) {
        // SAFETY: it is the box from below, and CUDA calls this once.
        lock(&LATER).push(*unsafe { Box::from_raw(boxed.cast::<Memory>()) });
    }
    let (driver, boxed, mut object) =
        (device.driver(), Box::into_raw(Box::new(memory)), null_mut());
    let (unordered, moved) = (
        CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0,
        CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0,
    );
    // SAFETY: the graph is being captured, and takes the object's one reference.
    unsafe {
        (driver.cuUserObjectCreate(&mut object, boxed.cast(), Some(give_back), 1, unordered)?)
            .result()?;
        Ok(driver
            .cuGraphRetainUserObject(graph, object, 1, moved)?
            .result()?)
    }
}
