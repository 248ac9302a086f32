//! The native half of the Python package. It takes arrays as DLPack capsules and streams as handles,
//! and the Python half knows the libraries that they come from.

mod array;
mod checkpoints;
mod copies;
mod errors;
mod gpu;
mod interpreter;
mod pinned;
mod release;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoints::{Checkpoint, Snapshot, save};
    #[pymodule_export]
    use crate::copies::{Running, copy, copy_blocks};
    #[pymodule_export]
    use crate::gpu::{free_stagers, has_context};
    #[pymodule_export]
    use crate::interpreter::before_exit;
    #[pymodule_export]
    use crate::pinned::{Pin, PinnedArray};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
