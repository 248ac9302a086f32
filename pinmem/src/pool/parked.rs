//! The blocks of detached leases, which the pool keeps out of use until the GPU is done with them.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use crate::error::Result;

/// The end of the GPU's work on a block.
pub(super) trait Fence: Send + Sync {
    /// Whether the work has ended. An error means that this cannot be known.
    fn poll(&self) -> Result<bool>;
    fn wait(&self) -> Result<()>;
    /// Its stream, and its place in that. The fences of one stream are done in order.
    fn position(&self) -> (u64, u64);
}

/// Fences are polled outside the lock, while blocks come and go. This finds a block again.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    stream: u64,
    order: u64,
    /// Counts the blocks that were ever parked. Several can share a fence.
    serial: u64,
}

impl Key {
    /// The least key after this one.
    pub fn next(self) -> Self {
        let serial = self.serial + 1;
        Self { serial, ..self }
    }

    /// The least key after those of its stream.
    pub fn next_stream(self) -> Self {
        Self {
            stream: self.stream + 1,
            ..Self::default()
        }
    }
}

/// Sorted by stream and place, so that a stream's blocks can be skipped from the first unfinished
/// one on. Polling then costs as much as there are streams, however many blocks are parked.
pub(super) struct Parked<B> {
    blocks: BTreeMap<Key, (Arc<dyn Fence>, B)>,
    last_serial: u64,
    /// Where the last round of polls stopped, so that short rounds come to every stream in turn.
    pub resume_at: Key,
}

impl<B> Parked<B> {
    pub fn new() -> Self {
        Self {
            blocks: BTreeMap::new(),
            last_serial: 0,
            resume_at: Key::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn insert(&mut self, block: B, fence: Arc<dyn Fence>) {
        self.last_serial += 1;
        let (stream, order) = fence.position();
        let key = Key {
            stream,
            order,
            serial: self.last_serial,
        };
        self.blocks.insert(key, (fence, block));
    }

    /// The first fence at or after `from`, among the blocks parked up to `last_serial`.
    pub fn find(&self, from: Key, last_serial: u64) -> Option<(Key, Arc<dyn Fence>)> {
        let mut later = self.blocks.range(from..);
        let (key, (fence, _)) = later.find(|(key, _)| key.serial <= last_serial)?;
        Some((*key, fence.clone()))
    }

    pub fn remove(&mut self, key: Key) -> Option<B> {
        self.blocks.remove(&key).map(|(_, block)| block)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = (Arc<dyn Fence>, B)> + use<B> {
        mem::take(&mut self.blocks).into_values()
    }
}
