//! Pools of device memory. A pool belongs to a GPU, and keeps what was freed until it is trimmed.

use super::{Handle, Machine, pointer};
use crate::status::*;

pub struct Pool {
    gpu: usize,
    /// How much a synchronising call leaves it.
    pub threshold: usize,
    /// What it has taken from the GPU, allocated or not.
    pub reserved: usize,
}

impl Machine {
    pub fn create_pool(&mut self, device: i32) -> Status<Handle> {
        self.gpu(device)?;
        let (handle, gpu) = (self.new_handle(), device as usize);
        self.pools.insert(
            handle,
            Pool {
                gpu,
                threshold: 0,
                reserved: 0,
            },
        );
        Ok(handle)
    }

    pub fn pool(&mut self, handle: Handle) -> Status<&mut Pool> {
        if !self.pools.contains_key(&handle) {
            self.stale("memory pool", handle);
        }
        self.pools.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    pub fn destroy_pool(&mut self, handle: Handle) -> Status {
        self.pool(handle)?;
        self.pools.remove(&handle);
        Ok(())
    }

    fn allocated_from(&self, pool: Handle) -> usize {
        let regions = self.memory.regions.values();
        regions
            .filter(|it| it.pool == Some(pool))
            .map(|it| it.len)
            .sum()
    }

    /// The bytes that a GPU's pools hold and nobody has allocated.
    pub fn idle_in_pools(&self, gpu: usize) -> usize {
        let pools = self.pools.iter().filter(|(_, pool)| pool.gpu == gpu);
        pools
            .map(|(&handle, pool)| pool.reserved.saturating_sub(self.allocated_from(handle)))
            .sum()
    }

    pub fn alloc_from_pool(&mut self, pool: Handle, len: usize) -> Status<usize> {
        // What the pool holds is room for this allocation.
        let held = std::mem::take(&mut self.pool(pool)?.reserved);
        let allocated = self.alloc_device(len);
        if let Ok(address) = allocated {
            let region = self.memory.regions.entry(pointer::untagged(address));
            region.and_modify(|region| region.pool = Some(pool));
        }
        self.pool(pool)?.reserved = held.max(self.allocated_from(pool));
        allocated
    }

    /// What every synchronising call does, and no query.
    pub fn trim_pools(&mut self) {
        for handle in Vec::from_iter(self.pools.keys().copied()) {
            let allocated = self.allocated_from(handle);
            self.pools.entry(handle).and_modify(|pool| {
                pool.reserved = pool.reserved.min(pool.threshold.max(allocated));
            });
        }
    }
}
