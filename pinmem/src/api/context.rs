//! A context, and the guard under which every call on it is made.

use std::any::Any;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::panic::RefUnwindSafe;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::{mem, process, ptr};

use cuda_sys::driver::{CUcontext, CUctx_flags, CUevent, CUstreamCaptureMode};
use cuda_sys::{Driver, Runtime};

use super::device::{self, Description};
use super::status::{INVALID_CONTEXT, INVALID_VALUE};
use crate::error::{Error, ErrorKind, Result};
use crate::os::fork;
use crate::sync::{Mutex, lock};

/// Whatever keeps an adopted handle valid.
pub(crate) type KeepAlive = Box<dyn Any + Send + Sync>;

pub(crate) struct Context {
    pub driver: Driver,
    pub raw: CUcontext,
    pub device: Description,
    /// Set once the GPU has refused to register our own pages, although it claims that it can.
    pub refuses_registration: AtomicBool,
    /// Set by a caller who answers for memory that the GPU may still use after a failed wait.
    pub never_aborts: AtomicBool,
    pub(super) runtime: OnceLock<Runtime>,
    /// Untimed events that nobody uses: creating one costs more than recording it.
    pub(super) spare_events: Mutex<Vec<CUevent>>,
    #[cfg(feature = "batch")]
    pub(super) copy_kernel: super::copy_kernel::CopyKernel,
    #[cfg(feature = "device-pool")]
    pub(super) device_pool: super::device_pool::DevicePool,
    /// A [`WaitMode`](super::WaitMode) as a number.
    pub(super) wait_mode: AtomicU8,
    identity: Identity,
    /// `None` for a primary context that we retained.
    adopted: Option<KeepAlive>,
}

/// Tells this life of a context from a later one. After a reset the handle is the same, but every
/// address, stream and event from before may be someone else's.
#[derive(Clone, Copy)]
enum Identity {
    /// Still being opened.
    Unknown,
    Id(u64),
    /// Drivers before CUDA 12 do not number contexts, but they do number allocations. A reset frees
    /// this one-byte allocation, and any later one at its address has another number.
    Sentinel {
        address: u64,
        id: u64,
    },
}

// SAFETY: CUDA's handles may be used from any thread, and the rest is `Send` and `Sync`.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}
impl RefUnwindSafe for Context {}

impl Context {
    /// Retains the primary context of GPU `index`.
    pub fn primary(driver: Driver, runtime: Option<Runtime>, index: usize) -> Result<Self> {
        let device = device::describe(driver, device::handle(driver, index)?)?;
        let _relaxed = Relaxed::new(driver)?;
        if device.capabilities.mapped_memory && !device.capabilities.unified_addressing {
            let (mut flags, mut active) = (0, 0);
            let map_host = CUctx_flags::CU_CTX_MAP_HOST.0;
            // SAFETY: the out-pointers are valid, and the other flags are kept.
            unsafe {
                call!(
                    driver,
                    cuDevicePrimaryCtxGetState(device.handle, &mut flags, &mut active)
                )?;
                if flags & map_host == 0 {
                    call!(
                        driver,
                        cuDevicePrimaryCtxSetFlags_v2(device.handle, flags | map_host)
                    )?;
                }
            }
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the out-pointer is valid. Dropping the context releases it.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device.handle)) }?;
        Self::identify(driver, runtime, raw, device, None)
    }

    /// # Safety
    /// `raw` is a context of `driver` that is not destroyed while the result lives.
    pub unsafe fn adopt(
        driver: Driver,
        runtime: Option<Runtime>,
        raw: CUcontext,
        owner: KeepAlive,
    ) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid("the context to adopt is null"));
        }
        let mut handle = 0;
        {
            // SAFETY: the caller vouches for the context.
            let _pushed = unsafe { Pushed::new(driver, raw) }?;
            // SAFETY: the out-pointer is valid.
            unsafe { call!(driver, cuCtxGetDevice(&mut handle)) }?;
        }
        let device = device::describe(driver, handle)?;
        Self::identify(driver, runtime, raw, device, Some(owner))
    }

    fn identify(
        driver: Driver,
        runtime: Option<Runtime>,
        raw: CUcontext,
        device: Description,
        adopted: Option<KeepAlive>,
    ) -> Result<Self> {
        let mut context = Self {
            driver,
            raw,
            device,
            refuses_registration: AtomicBool::new(false),
            never_aborts: AtomicBool::new(false),
            runtime: runtime.map_or_else(OnceLock::new, OnceLock::from),
            spare_events: Mutex::default(),
            #[cfg(feature = "batch")]
            copy_kernel: Default::default(),
            #[cfg(feature = "device-pool")]
            device_pool: Default::default(),
            wait_mode: AtomicU8::default(),
            identity: Identity::Unknown,
            adopted,
        };
        context.identity = match context.id() {
            Ok(id) => Identity::Id(id),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let current = context.enter()?;
                let address = current.device_alloc(1)?;
                let id = context.buffer_id(address).inspect_err(|_| {
                    // SAFETY: allocated just above and never used.
                    let _ = unsafe { current.device_free(address) };
                })?;
                Identity::Sentinel { address, id }
            }
            Err(error) => return Err(error),
        };
        Ok(context)
    }

    fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the handle is retained or vouched for, and the out-pointer is valid.
        unsafe { call!(self.driver, cuCtxGetId(self.raw, &mut id)) }?;
        Ok(id)
    }

    /// Whether both are handles to one context.
    pub fn is(&self, other: &Self) -> bool {
        self.driver == other.driver && self.raw == other.raw
    }

    /// Makes the context current until the guard drops, after checking that it still lives.
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        fork::refuse_in_child()?;
        if let Identity::Id(id) = self.identity {
            check_not_reset(id, self.id(), INVALID_CONTEXT)?;
        }
        let current = Current {
            context: self,
            #[cfg(feature = "batch")]
            graph_tables: None,
            // SAFETY: the handle is retained or vouched for.
            _pushed: unsafe { Pushed::new(self.driver, self.raw) }?,
            _relaxed: Relaxed::new(self.driver)?,
        };
        if let Identity::Sentinel { address, id } = self.identity {
            check_not_reset(id, self.buffer_id(address), INVALID_VALUE)?;
        }
        Ok(current)
    }

    /// Runs `work` in the present life of the GPU's primary context, for what has outlived a reset.
    #[cfg(feature = "device-pool")]
    pub(super) fn in_any_context(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let primary = Self::primary(self.driver, None, self.device.index)?;
        let _current = primary.enter()?;
        work()
    }

    /// The last resort before borrowed memory is handed back: tries `wait`, and then waits for the
    /// whole context. If CUDA can confirm neither that the work has ended nor that the context is
    /// dead, the GPU might still use memory that is about to be reused, so the process is aborted.
    pub fn wait_or_abort(&self, wait: impl Fn(&Current<'_>) -> Result<()>) {
        let ended = |outcome: Result<()>| match outcome.as_ref().map_err(Error::kind) {
            Err(ErrorKind::ContextLost | ErrorKind::Forked) => Ok(()),
            _ => outcome,
        };
        if ended(self.enter().and_then(|current| wait(&current))).is_err()
            && let Err(error) = ended(self.enter().and_then(|current| current.synchronize()))
            && !self.never_aborts.load(Ordering::Relaxed)
        {
            let _ = writeln!(
                io::stderr(),
                "pinmem: aborting, because the GPU may still be using borrowed memory: {error}"
            );
            process::abort();
        }
    }
}

/// A reset changes the id of a context and frees its allocations. So the context is the same if the
/// id is as `expected`, and was reset if it differs or asking for it gives the status `gone`.
fn check_not_reset(expected: u64, found: Result<u64>, gone: i32) -> Result<()> {
    match found {
        Ok(id) if id == expected => Ok(()),
        Err(error) if error.code() != Some(gone) => Err(error),
        _ => Err(Error::new(
            ErrorKind::ContextLost,
            "the CUDA context was reset, as cudaDeviceReset does; \
             drop what was made from it and open the device again",
        )),
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if fork::in_child() {
            return mem::forget(self.adopted.take());
        }
        let events = mem::take(&mut *lock(&self.spare_events));
        if let Ok(current) = self.enter() {
            for event in events {
                // SAFETY: a spare event has no other owner, and its context lives.
                let _ = unsafe { call!(self.driver, cuEventDestroy_v2(event)) };
            }
            #[cfg(feature = "batch")]
            // SAFETY: a launch needs this context, which is going.
            unsafe {
                current.release_copy_kernel()
            };
            if let Identity::Sentinel { address, .. } = self.identity {
                // SAFETY: ours, and `enter` has just checked that it still is.
                let _ = unsafe { current.device_free(address) };
            }
        }
        let _relaxed = Relaxed::new(self.driver);
        // The pool outlives a reset, so it goes even if the context cannot be entered.
        #[cfg(feature = "device-pool")]
        self.release_device_pool();
        if self.adopted.is_none() {
            // SAFETY: pairs with the retain in `primary`. A reset leaves that reference in place.
            let _ = unsafe {
                call!(
                    self.driver,
                    cuDevicePrimaryCtxRelease_v2(self.device.handle)
                )
            };
        }
    }
}

/// The context that is current on this thread, or null.
#[cfg(feature = "cudarc")]
pub(crate) fn current_context(driver: Driver) -> Result<CUcontext> {
    let mut raw = ptr::null_mut();
    // SAFETY: the out-pointer is valid.
    unsafe { call!(driver, cuCtxGetCurrent(&mut raw)) }.map(|()| raw)
}

/// Proof that a live context is current on this thread.
pub(crate) struct Current<'a> {
    pub context: &'a Context,
    /// Set while the work goes into a graph of ours, which keeps the tables of its batches.
    #[cfg(feature = "batch")]
    pub(super) graph_tables: Option<&'a super::copy_tables::Tables>,
    _pushed: Pushed,
    _relaxed: Relaxed,
}

impl Current<'_> {
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current.
        unsafe { call!(self.context.driver, cuCtxSynchronize()) }
    }
}

/// Keeps a context on this thread's stack of them.
struct Pushed {
    driver: Driver,
    this_thread: PhantomData<*const ()>,
}

impl Pushed {
    /// # Safety
    /// `raw` is a context of `driver`.
    unsafe fn new(driver: Driver, raw: CUcontext) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { call!(driver, cuCtxPushCurrent_v2(raw)) }?;
        let this_thread = PhantomData;
        Ok(Self {
            driver,
            this_thread,
        })
    }
}

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: pops what `new` pushed on this thread.
        restore(|| unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut ptr::null_mut())) });
    }
}

/// Puts the thread in relaxed capture mode. In the default mode, allocating, freeing or waiting
/// here would ruin a graph capture on any other thread.
struct Relaxed {
    driver: Driver,
    /// The mode that the thread had. It is held beside a [`Pushed`], or within one function, so
    /// it stays on that thread.
    mode: CUstreamCaptureMode,
}

impl Relaxed {
    fn new(driver: Driver) -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self { driver, mode })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is valid, and holds the mode that this thread had.
        restore(|| unsafe {
            call!(
                self.driver,
                cuThreadExchangeStreamCaptureMode(&mut self.mode)
            )
        });
    }
}

/// Puts back a piece of the thread's state. A drop cannot report failure, so it tries twice.
fn restore(mut call: impl FnMut() -> Result<()>) {
    if !fork::in_child() && call().is_err() {
        let _ = call();
    }
}
