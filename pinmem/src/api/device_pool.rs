//! Device memory that is allocated and freed in the order of a stream, on a memory pool of CUDA's.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys::driver::{
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUmemoryPool,
    CUresult,
};

use super::{Context, Current, RawEvent, RawStream};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Mutex, lock};

/// How much freed memory the pool keeps for later allocations. The device's default pool keeps none
/// past a wait, and getting it back takes milliseconds; but that pool is other libraries' too, so
/// we make our own and leave its setting alone. The figure is a choice.
const KEPT_BYTES: u64 = 1 << 30;

/// A context's pool, made on first use.
#[derive(Default)]
pub(super) struct DevicePool {
    handle: Mutex<Handle>,
    /// The bytes of it that are allocated.
    live: AtomicU64,
}

#[derive(Clone, Copy, Default)]
enum Handle {
    #[default]
    Unmade,
    Made(CUmemoryPool),
    Unsupported,
}

/// Passes an event to a function once it is done, without blocking.
pub(crate) type WhenDone = fn(Arc<RawEvent>, fn(Arc<RawEvent>));

/// Zeroed memory from the pool. Dropping it frees it after the work so far on its stream, so all
/// work on it in other streams must have ended by then.
pub(crate) struct PooledMemory {
    pub address: u64,
    bytes: u64,
    when_done: WhenDone,
    stream: Arc<RawStream>,
    /// The end of its allocation and zeroing. `None` only if that could not be recorded.
    ready: Option<RawEvent>,
}

impl PooledMemory {
    /// `bytes` (not zero) on `stream`, or `None` if the GPU has no memory pools.
    pub fn zeroed(
        stream: &Arc<RawStream>,
        bytes: usize,
        when_done: WhenDone,
    ) -> Result<Option<Self>> {
        let current = stream.begin()?;
        let Handle::Made(pool) = current.device_pool()? else {
            return Ok(None);
        };
        let (driver, mut address) = (stream.context.driver, 0);
        // SAFETY: the out-pointer and both handles are valid.
        unsafe {
            call!(
                driver,
                cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream.raw)
            )
        }?;
        stream
            .context
            .device_pool
            .live
            .fetch_add(bytes as u64, Relaxed);
        let mut memory = Self {
            address,
            bytes: bytes as u64,
            when_done,
            stream: stream.clone(),
            ready: None,
        };
        // SAFETY: the memory is freed on the same stream, and so after this.
        unsafe { current.enqueue_zero(stream, address, bytes) }?;
        memory.ready = Some(RawEvent::record(&current, stream, false)?);
        Ok(Some(memory))
    }

    /// Makes later work on `stream` wait until the memory exists and is zeroed.
    pub fn order_before(&self, stream: &Arc<RawStream>, current: &Current<'_>) -> Result<()> {
        match &self.ready {
            Some(ready) if !Arc::ptr_eq(stream, &self.stream) => stream.wait_for(current, ready),
            _ => Ok(()),
        }
    }

    fn free(&self) -> Result<()> {
        let (context, address) = (&self.stream.context, self.address);
        let live = context.device_pool.live.fetch_sub(self.bytes, Relaxed) - self.bytes;
        match (self.stream.begin(), &self.ready) {
            (Ok(current), _) => {
                // SAFETY: we allocated it, and no transfer holds it.
                unsafe { call!(context.driver, cuMemFreeAsync(address, self.stream.raw)) }?;
                // CUDA gives a pool's memory back only in its own waits, and ours poll instead.
                if context.reserved_in_pool()? > live + KEPT_BYTES {
                    let freed = RawEvent::record(&current, &self.stream, false)?;
                    (self.when_done)(Arc::new(freed), |freed| drop(trim_after(&freed)));
                }
                Ok(())
            }
            // A free on a capturing stream would become part of the graph.
            (Err(error), Some(ready)) if error.kind() == ErrorKind::Capturing => {
                ready.wait()?;
                let current = context.enter()?;
                // SAFETY: as above, and its zeroing has ended.
                unsafe { current.device_free(address) }
            }
            // A pool belongs to the GPU and not to a context, so its memory outlives a reset.
            (Err(error), _) if is_reset(&error) => context.in_any_context(|| {
                // SAFETY: the memory is still ours, and the reset has ended all work on it.
                unsafe { call!(context.driver, cuMemFree_v2(address)) }
            }),
            (Err(error), _) => Err(error),
        }
    }
}

/// Has CUDA trim the pool of what was freed before `event`, which is done. `cuMemPoolTrimTo` would
/// not do: it counts that memory as in use until CUDA has been asked to wait for the free.
fn trim_after(event: &RawEvent) -> Result<()> {
    let _current = event.context.enter()?;
    // SAFETY: the event is valid once its context has been entered.
    unsafe { call!(event.context.driver, cuEventSynchronize(event.raw)) }
}

fn is_reset(error: &Error) -> bool {
    let destroyed = CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED.0 as i32;
    error.kind() == ErrorKind::ContextLost && error.code().is_none_or(|code| code == destroyed)
}

impl Drop for PooledMemory {
    fn drop(&mut self) {
        let _ = self.free();
    }
}

impl Current<'_> {
    fn device_pool(&self) -> Result<Handle> {
        let mut pool = lock(&self.context.device_pool.handle);
        if let Handle::Unmade = *pool {
            *pool = match self.make_device_pool() {
                Err(error) if error.kind() == ErrorKind::Unsupported => Handle::Unsupported,
                made => Handle::Made(made?),
            };
        }
        Ok(*pool)
    }

    fn make_device_pool(&self) -> Result<CUmemoryPool> {
        let mut properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            ..Default::default()
        };
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.__bindgen_anon_1.id = self.context.device.handle;
        let (driver, mut pool, mut kept) = (self.context.driver, ptr::null_mut(), KEPT_BYTES);
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pointers are valid, that attribute has 64 bits, and the pool is ours.
        unsafe {
            call!(driver, cuMemPoolCreate(&mut pool, &properties))?;
            call!(
                driver,
                cuMemPoolSetAttribute(pool, threshold, (&raw mut kept).cast())
            )
            .inspect_err(|_| drop(call!(driver, cuMemPoolDestroy(pool))))?;
        }
        Ok(pool)
    }
}

impl Context {
    fn made_pool(&self) -> CUmemoryPool {
        match *lock(&self.device_pool.handle) {
            Handle::Made(pool) => pool,
            _ => ptr::null_mut(),
        }
    }

    /// The bytes that the pool has taken from the GPU, allocated or not.
    fn reserved_in_pool(&self) -> Result<u64> {
        let (pool, mut bytes) = (self.made_pool(), 0u64);
        let reserved = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        // SAFETY: the pool is ours, and that attribute has 64 bits.
        unsafe {
            call!(
                self.driver,
                cuMemPoolGetAttribute(pool, reserved, (&raw mut bytes).cast())
            )
        }?;
        Ok(bytes)
    }

    /// Destroys the pool, as the context is dropped. CUDA lets frees that are still queued finish.
    pub(super) fn release_device_pool(&self) {
        let pool = self.made_pool();
        if !pool.is_null() {
            // SAFETY: the pool is ours, and all memory from it held the context until it was freed.
            let _ = unsafe { call!(self.driver, cuMemPoolDestroy(pool)) };
        }
    }
}
