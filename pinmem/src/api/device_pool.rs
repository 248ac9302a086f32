//! Device memory that is allocated and freed in the order of a stream, on a memory pool of CUDA's.

use std::ptr;
use std::sync::Arc;

use cuda_sys::driver::{
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUmemoryPool,
};

use super::{Current, RawEvent, RawStream};
use crate::error::{ErrorKind, Result};
use crate::sync::lock;

/// How much freed memory the pool keeps for later allocations. The device's default pool keeps none
/// past a wait, and getting it back takes milliseconds; but that pool is other libraries' too, so
/// we make our own and leave its setting alone. The figure is a choice.
const KEPT_BYTES: u64 = 1 << 30;

/// A context's pool, made on first use.
#[derive(Clone, Copy, Default)]
pub(super) enum DevicePool {
    #[default]
    Unmade,
    Made(CUmemoryPool),
    Unsupported,
}

/// Zeroed memory from the pool. Dropping it frees it after the work so far on its stream, so all
/// work on it in other streams must have ended by then.
pub(crate) struct PooledMemory {
    pub address: u64,
    stream: Arc<RawStream>,
    /// The end of its allocation and zeroing. `None` only if that could not be recorded.
    ready: Option<RawEvent>,
}

impl PooledMemory {
    /// `bytes` (not zero) on `stream`, or `None` if the GPU has no memory pools.
    pub fn zeroed(stream: &Arc<RawStream>, bytes: usize) -> Result<Option<Self>> {
        let current = stream.begin()?;
        let DevicePool::Made(pool) = current.device_pool()? else {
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
        let mut memory = Self {
            address,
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
        match (self.stream.begin(), &self.ready) {
            // SAFETY: we allocated it in this life of the context, and no transfer holds it.
            (Ok(_current), _) => unsafe {
                call!(context.driver, cuMemFreeAsync(address, self.stream.raw))
            },
            // A free on a capturing stream would become part of the graph.
            (Err(error), Some(ready)) if error.kind() == ErrorKind::Capturing => {
                ready.wait()?;
                // SAFETY: as above, and its zeroing has ended.
                unsafe { context.enter()?.device_free(address) }
            }
            (Err(error), _) => Err(error),
        }
    }
}

impl Drop for PooledMemory {
    fn drop(&mut self) {
        let _ = self.free();
    }
}

impl Current<'_> {
    fn device_pool(&self) -> Result<DevicePool> {
        let mut pool = lock(&self.context.device_pool);
        if let DevicePool::Unmade = *pool {
            *pool = match self.make_device_pool() {
                Err(error) if error.kind() == ErrorKind::Unsupported => DevicePool::Unsupported,
                made => DevicePool::Made(made?),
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

    /// Destroys the pool, as the context is dropped. CUDA lets frees that are still queued finish.
    pub(super) fn release_device_pool(&self) {
        if let DevicePool::Made(pool) = std::mem::take(&mut *lock(&self.context.device_pool)) {
            // SAFETY: the pool is ours, and all memory from it held the context until it was freed.
            let _ = unsafe { call!(self.context.driver, cuMemPoolDestroy(pool)) };
        }
    }
}
