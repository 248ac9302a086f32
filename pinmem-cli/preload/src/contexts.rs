//! The program's contexts, and what we keep in each until the program ends it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex};

use pinmem::cuda_sys::Driver;
use pinmem::cuda_sys::driver::{CUcontext, CUdevice_attribute as Attribute, CUresult};
use pinmem::{Device, DeviceOptions, ErrorKind, UnpinnedPages};

use crate::lanes::Lanes;
use crate::session::{Session, as_guest, lock, ok};

/// A context that we work in. We hold no reference to it, so it ends when it would without us.
pub(crate) struct Context {
    pub device: Device,
    pub lanes: Lanes,
}

/// Pages that the program takes for an allocation of the driver's.
pub(crate) struct Allocation {
    pub pages: UnpinnedPages,
    /// As the program gave them.
    pub flags: u32,
    /// The handle of the context that registered it.
    pub context: usize,
}

static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// By their first address.
pub(crate) static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

impl Context {
    /// The calling thread's context, if it has one in which we may take calls over.
    pub fn current(session: &Session) -> Option<Arc<Self>> {
        let (driver, mut raw) = (session.driver, ptr::null_mut());
        // SAFETY: the out-pointer is valid.
        ok(unsafe { driver.cuCtxGetCurrent(&mut raw) })?;
        if raw.is_null() || session.ledger.observes() {
            return None;
        }
        let mut contexts = lock(&CONTEXTS);
        forget_if(&mut contexts, |it| {
            it.device.as_raw() == raw && it.has_ended()
        });
        if let Some(known) = find(&contexts, raw.addr()) {
            return Some(known);
        }
        suits(driver)?;
        // SAFETY: `leave` drops the device before the context goes, and the handle of a primary
        // context stays valid. A lane that failed is kept and never used again, and the program's
        // memory is its own to free, as after a failed copy of the driver's.
        let device = unsafe {
            let device = DeviceOptions::new().driver(driver).adopt(raw).ok()?;
            device.never_abort();
            device
        };
        let lanes = Lanes::default();
        contexts.push(Arc::new(Self { device, lanes }));
        contexts.last().cloned()
    }

    pub fn known(handle: usize) -> Option<Arc<Self>> {
        find(&lock(&CONTEXTS), handle)
    }

    /// Whether it was reset or released. One that a fault has killed still has its memory.
    fn has_ended(&self) -> bool {
        let destroyed = CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED.0 as i32;
        self.device.with_context(|| ()).is_err_and(|error| {
            error.kind() == ErrorKind::ContextLost && error.code().is_none_or(|it| it == destroyed)
        })
    }
}

fn find(contexts: &[Arc<Context>], handle: usize) -> Option<Arc<Context>> {
    let has_handle = |it: &&Arc<Context>| it.device.as_raw().addr() == handle;
    contexts.iter().find(has_handle).cloned()
}

/// Leaves out green contexts, whose end we do not see, and GPUs that share the host's memory or its
/// page tables, where the driver neither pins nor stages.
fn suits(driver: Driver) -> Option<()> {
    let (mut gpu, mut green) = (0, ptr::null_mut());
    // SAFETY: the out-pointers are valid, and null is the default stream.
    unsafe {
        ok(driver.cuCtxGetDevice(&mut gpu))?;
        // Drivers before CUDA 12.4 have neither green contexts nor this call.
        let _ = driver.cuStreamGetGreenCtx(ptr::null_mut(), &mut green);
        for attribute in [
            Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED,
            Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        ] {
            let mut value = 0;
            ok(driver.cuDeviceGetAttribute(&mut value, attribute, gpu))?;
            (value == 0).then_some(())?;
        }
    }
    green.is_null().then_some(())
}

/// Drops contexts with their allocations, as the driver frees its own when a context ends.
fn forget_if(contexts: &mut Vec<Arc<Context>>, has_ended: impl Fn(&Context) -> bool) {
    for ended in contexts.extract_if(.., |context| has_ended(context)) {
        drop(take_allocations(ended.device.as_raw()));
    }
}

fn take_allocations(context: CUcontext) -> BTreeMap<usize, Allocation> {
    let mut all = lock(&ALLOCATIONS);
    let (taken, kept) = std::mem::take(&mut *all)
        .into_iter()
        .partition(|(_, allocation)| allocation.context == context.addr());
    *all = kept;
    taken
}

/// A call that may end a primary context.
pub(crate) fn release(own: impl FnOnce() -> CUresult) -> CUresult {
    let status = own();
    if Session::get().is_some() {
        as_guest(|| {
            forget_if(&mut lock(&CONTEXTS), Context::has_ended);
            Some(())
        });
    }
    status
}

/// Drops our lanes in a context that is about to be destroyed, while its handle is still valid.
pub(crate) fn leave(raw: CUcontext) {
    if Session::get().is_some() {
        let known = lock(&CONTEXTS)
            .extract_if(.., |it| it.device.as_raw() == raw)
            .next();
        as_guest(|| known.map(drop));
    }
}

/// A call that destroys `raw`. The allocations go only if it succeeds, but are taken out before it,
/// since a new context can get the handle at once.
pub(crate) fn destroy(raw: CUcontext, own: impl FnOnce() -> CUresult) -> CUresult {
    if Session::get().is_none() {
        return own();
    }
    leave(raw);
    let mut allocations = take_allocations(raw);
    let status = own();
    if status != CUresult::CUDA_SUCCESS {
        lock(&ALLOCATIONS).append(&mut allocations);
    }
    status
}
