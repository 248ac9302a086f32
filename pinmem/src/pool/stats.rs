//! The figures that a pool reports.

/// A [`Pool`](crate::Pool)'s sizes in bytes, and its counts since it was made.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// # let device = pinmem::Device::new(0)?;
/// let pool = pinmem::Pool::new(&device);
/// let _lease = pool.lease::<u8>(1000)?;
///
/// let stats = pool.stats();
/// assert_eq!((stats.requested, stats.misses), (1000, 1));
/// // The lease's block is rounded up, and the rest of its slab is ready for later leases.
/// assert_eq!(stats.held - stats.cached, 1024);
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// What live leases asked for.
    pub requested: usize,
    /// What is pinned. It is the sum of the live leases' rounded blocks, `in_flight` and `cached`.
    pub held: usize,
    /// What is ready to be leased.
    pub cached: usize,
    /// What was detached and is still in use by the GPU.
    pub in_flight: usize,
    /// The most that was ever held.
    pub peak_held: usize,
    /// Leases that needed no pinning.
    pub hits: u64,
    /// Leases that pinned a slab.
    pub misses: u64,
}
