//! Tells the user's callback how far a transfer has got.

use crate::sync::{Mutex, lock};

/// How far a staged transfer has got, in bytes.
/// [`StagerOptions::on_progress`](crate::StagerOptions::on_progress) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What has arrived. Pieces may arrive out of order, so this is no place to resume from.
    pub done: usize,
    /// The size of the transfer.
    pub total: usize,
}

/// The user's callback, and the progress that it was last told of.
pub(super) struct Observer {
    pub callback: Box<dyn FnMut(Progress) + Send>,
    pub done: usize,
}

/// Starts counting a transfer of `total` bytes. Any thread may call the result with a number of
/// bytes that have arrived.
pub(super) fn counter(observer: Option<&Mutex<Observer>>, total: usize) -> impl Fn(usize) + Sync {
    observer.inspect(|observer| lock(observer).done = 0);
    move |bytes| {
        if let Some(mut observer) = observer.map(lock) {
            observer.done += bytes;
            let done = observer.done;
            (observer.callback)(Progress { done, total });
        }
    }
}
