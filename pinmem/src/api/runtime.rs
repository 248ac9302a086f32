//! Calls through the runtime API, which adopts the context that is current.

use cuda_sys::Runtime;
use cuda_sys::runtime::cudaError_t;

use super::{Current, status};
use crate::error::Result;

impl Current<'_> {
    /// Runs `call` on the runtime, loading it first if need be.
    ///
    /// The runtime remembers a failure until someone asks, and the application would blame its
    /// own next launch for ours. So ours is cleared, unless the application had one pending.
    pub(super) fn runtime(&self, call: impl FnOnce(Runtime) -> Result<()>) -> Result<()> {
        let runtime = match self.context.runtime.get() {
            Some(runtime) => *runtime,
            None => {
                let loaded = Runtime::load().map_err(status::not_loaded)?;
                *self.context.runtime.get_or_init(|| loaded)
            }
        };
        // SAFETY: takes no arguments and changes nothing.
        let pending = unsafe { runtime.cudaPeekAtLastError() };
        call(runtime).inspect_err(|_| {
            if matches!(pending, Ok(cudaError_t::cudaSuccess)) {
                // SAFETY: takes no arguments, and clears only the error that we caused.
                let _ = unsafe { runtime.cudaGetLastError() };
            }
        })
    }
}
