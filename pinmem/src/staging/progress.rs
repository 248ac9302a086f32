//! Tells the user's callback how far a transfer has got.

use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Mutex, lock};

/// How far a staged transfer has got, in bytes.
/// [`StagerOptions::on_progress`](crate::StagerOptions::on_progress) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What has arrived. Bytes may arrive out of order, so this is no place to resume from.
    pub done: usize,
    /// The size of the transfer.
    pub total: usize,
}

/// The user's callback.
pub(super) type Observer = Mutex<Box<dyn FnMut(Progress) + Send>>;

/// Starts counting a transfer of `total` bytes. Any thread may call the result with a number of
/// bytes that have arrived.
pub(super) fn counter(observer: Option<&Observer>, total: usize) -> impl Fn(usize) + Sync {
    let before = AtomicUsize::new(0);
    move |bytes| {
        if let Some(mut observer) = observer.map(lock) {
            let done = before.fetch_add(bytes, Relaxed) + bytes;
            observer(Progress { done, total });
        }
    }
}
