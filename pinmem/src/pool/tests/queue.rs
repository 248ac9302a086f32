//! The order in which waiters are served, and what their waiting costs.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};

use super::log_uniform;
use crate::error::Result;
use crate::pool::allocator::Block;
use crate::pool::class::Request;
use crate::pool::fakes::{lease, overlap, patient_pool, pool};
use crate::pool::parked::Fence;
use crate::pool::task::Acquire;
use crate::size::MIB;

fn poll(acquire: &mut Acquire<'_>) -> Option<Box<Block>> {
    match Pin::new(acquire).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(block) => Some(block.unwrap()),
        Poll::Pending => None,
    }
}

#[test]
fn tasks_are_served_in_order_and_cancelled_ones_lose_nothing() {
    for seed in 0..20 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (allocator, pinned) = patient_pool(8 * MIB);
        allocator.reserve(8 * MIB).unwrap();
        let (mut waiting, mut live) = (VecDeque::new(), Vec::<Box<Block>>::new());
        for _ in 0..500 {
            match rng.u8(..8) {
                0..=3 => {
                    let request = Request::new(log_uniform(rng, 4096, 8 * MIB), 0);
                    let mut acquire = Acquire::new(&allocator, request);
                    match poll(&mut acquire) {
                        Some(block) => {
                            live.push(block);
                            live.extend(waiting.drain(..).map(|mut earlier| {
                                poll(&mut earlier).expect("a newcomer overtook the queue")
                            }));
                        }
                        None => waiting.push_back(acquire),
                    }
                }
                4 if !waiting.is_empty() => drop(waiting.remove(rng.usize(..waiting.len()))),
                5 if !waiting.is_empty() => {
                    let index = rng.usize(..waiting.len());
                    if let Some(block) = poll(&mut waiting[index]) {
                        live.push(block);
                        live.extend(waiting.drain(..index).map(|mut earlier| {
                            poll(&mut earlier).expect("a waiter overtook another")
                        }));
                        waiting.pop_front();
                    }
                }
                _ if !live.is_empty() => live.swap_remove(rng.usize(..live.len())).release(),
                _ => {}
            }
            if let Some((last, others)) = live.split_last() {
                assert!(others.iter().all(|other| !overlap(other, last)));
            }
        }
        drop(waiting);
        live.into_iter().for_each(Block::release);
        assert_eq!(allocator.stats().requested, 0);
        allocator.close();
        assert_eq!(pinned.now(), 0);
    }
}

#[derive(Default)]
struct Stream {
    /// How many of its fences are done.
    done: AtomicU64,
    polls: AtomicU64,
}

struct StreamFence {
    stream: Arc<Stream>,
    position: (u64, u64),
}

impl Fence for StreamFence {
    fn poll(&self) -> Result<bool> {
        self.stream.polls.fetch_add(1, SeqCst);
        Ok(self.position.1 < self.stream.done.load(SeqCst))
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn position(&self) -> (u64, u64) {
        self.position
    }
}

#[test]
fn only_the_first_unfinished_block_of_each_stream_is_polled() {
    let (allocator, _) = pool(3000 * 512);
    let streams = [(); 3].map(|()| Arc::<Stream>::default());
    // Leases can be detached in any order, whatever that of their copies.
    let mut numbers: Vec<_> = (0..3000).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    for number in numbers {
        let fence = Arc::new(StreamFence {
            stream: streams[number as usize % 3].clone(),
            position: (number % 3, number / 3),
        });
        assert!(lease(&allocator, 512).unwrap().park(fence).is_none());
    }
    let polls = || streams.each_ref().map(|it| it.polls.swap(0, SeqCst));
    polls();
    assert!(lease(&allocator, 512).is_err());
    assert_eq!(polls(), [1, 1, 1]);
    streams[1].done.store(10, SeqCst);
    lease(&allocator, 512).unwrap().release();
    assert_eq!(polls(), [1, 11, 1]);
    assert_eq!(allocator.stats().in_flight, 2990 * 512);
    allocator.close();
}

#[test]
fn finished_blocks_do_not_pile_up_behind_a_stalled_stream() {
    let (allocator, _) = pool(usize::MAX);
    allocator.reserve(64 * MIB).unwrap();
    let (stalled, finished) = (Arc::<Stream>::default(), Arc::<Stream>::default());
    finished.done.store(u64::MAX, SeqCst);
    for number in 0..3000 {
        let (stream, position) = match number {
            0..3 => (stalled.clone(), (number, 0)),
            _ => (finished.clone(), (3 + number % 20, number)),
        };
        let fence = Arc::new(StreamFence { stream, position });
        assert!(lease(&allocator, 512).unwrap().park(fence).is_none());
        assert!(allocator.lock().parked.len() < 100);
    }
    allocator.close();
}
