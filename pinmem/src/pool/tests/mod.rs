//! Seeded tests of the allocator's bookkeeping.

mod growth;
mod headroom;
#[cfg(pinmem_loom)]
mod orderings;
mod queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::fakes::{lease, overlap, pool};
use crate::error::ErrorKind;
use crate::size::MIB;

fn log_uniform(rng: &mut fastrand::Rng, from: usize, to: usize) -> usize {
    (from as f64 * (to as f64 / from as f64).powf(rng.f64())) as usize
}

#[test]
fn leases_never_overlap_and_the_figures_add_up() {
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (allocator, pinned) = pool(24 * MIB);
        let mut live = Vec::new();
        for _ in 0..1000 {
            match rng.u8(..20) {
                0 => drop(allocator.trim()),
                1..=10 => match lease(&allocator, log_uniform(&mut rng, 1, 12 * MIB)) {
                    Ok(block) => {
                        assert!(live.iter().all(|other: &Box<_>| !overlap(other, &block)));
                        live.push(block);
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::PoolExhausted),
                },
                _ if live.is_empty() => {}
                _ => live.swap_remove(rng.usize(..live.len())).release(),
            }
            let stats = allocator.stats();
            let rounded = live
                .iter()
                .map(|block| super::class::round(block.requested).0);
            assert_eq!(
                stats.requested,
                live.iter().map(|block| block.requested).sum::<usize>()
            );
            assert_eq!(stats.held, pinned.now());
            assert_eq!(stats.held, stats.cached + rounded.sum::<usize>());
        }
        live.into_iter().for_each(|block| block.release());
        allocator.trim();
        assert_eq!(pinned.now(), 0);
    }
}

#[test]
fn a_parked_block_comes_back_only_when_its_fence_is_done() {
    let (allocator, _) = pool(MIB);
    let fence = Arc::new(AtomicBool::new(false));
    assert!(
        lease(&allocator, MIB)
            .unwrap()
            .park(fence.clone())
            .is_none()
    );
    assert!(lease(&allocator, 1).is_err());
    assert_eq!((allocator.trim(), allocator.stats().in_flight), (0, MIB));
    fence.store(true, SeqCst);
    lease(&allocator, MIB).unwrap().release();
    assert_eq!(
        (allocator.stats().in_flight, allocator.stats().misses),
        (0, 1)
    );
    allocator.close();
}

#[test]
fn idle_slabs_make_way_for_a_larger_one() {
    let (allocator, _) = pool(8 * MIB);
    let small = [(); 4].map(|()| lease(&allocator, 2 * MIB).unwrap());
    small.into_iter().for_each(|block| block.release());
    lease(&allocator, 8 * MIB).unwrap().release();
    assert_eq!(allocator.trim(), 8 * MIB);
}

#[test]
fn churn_holds_little_more_than_is_live() {
    for seed in 0..3 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (allocator, pinned) = pool(usize::MAX);
        let next = |rng: &mut _| lease(&allocator, log_uniform(rng, 4096, 64 * MIB)).unwrap();
        let mut live: Vec<_> = (0..500).map(|_| next(&mut rng)).collect();
        let mut bytes: usize = live.iter().map(|block| block.requested).sum::<usize>();
        let mut peak = bytes;
        for _ in 0..100_000 {
            let old = live.swap_remove(rng.usize(..live.len()));
            bytes -= old.requested;
            old.release();
            let new = next(&mut rng);
            bytes += new.requested;
            peak = peak.max(bytes);
            live.push(new);
        }
        let ratio = allocator.stats().peak_held as f64 / peak as f64;
        assert!(ratio <= 1.35, "seed {seed}: {ratio}");
        assert_eq!(pinned.ever(), pinned.now(), "a steady load unpinned");
        live.into_iter().for_each(|block| block.release());
        allocator.close();
    }
}
