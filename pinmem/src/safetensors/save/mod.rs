//! Saves a checkpoint, so that whenever the save stops, the model is the old one or the new one.
//!
//! 1. Take the model's `lock`, so that saves of it take turns, and remove what killed ones left.
//! 2. Write every file as a `draft`: under a hidden name, and through to the disk.
//! 3. `commit`. One rename, of the single file or of the index, changes what the name gives.
//! 4. Remove the model's `earlier` files, and give the shards the usual names if those had them.
//!
//! The `saver` holds the tensors and writes them. A `snapshot` is a copy of them, to save later.

mod commit;
mod draft;
mod earlier;
mod lock;
mod saver;
mod snapshot;

pub use saver::Saver;
pub use snapshot::Snapshot;
