//! The shipped allocator and caches under shuttle's scheduler, which also reports deadlocks.
//! Run with `RUSTFLAGS='--cfg pinmem_shuttle' cargo test -p pinmem --lib pool::model`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use shuttle::future::block_on;
use shuttle::thread;

use super::biased::Visitor;
use super::class::Request;
use super::fakes::{lease, overlap, patient_pool, pool};
use super::task::Acquire;
use crate::size::MIB;
use crate::sync::atomic::{AtomicBool, Ordering::SeqCst};

const BLOCK: usize = 4096;

/// Random schedules, and PCT's, which look for bugs that need a few particular switches.
fn check(model: impl Fn() + Send + Sync + Clone + 'static) {
    use shuttle::scheduler::{PctScheduler, RandomScheduler};
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, 3000), Default::default())
        .run(model.clone());
    shuttle::Runner::new(
        PctScheduler::new_from_seed(1, 3, 10_000),
        Default::default(),
    )
    .run(model);
}

#[test]
fn a_waiter_gets_a_block_that_goes_to_another_threads_cache() {
    check(|| {
        let (allocator, pinned) = patient_pool(BLOCK);
        let block = lease(&allocator, BLOCK).unwrap();
        let waiter = {
            let allocator = allocator.clone();
            thread::spawn(move || lease(&allocator, BLOCK).unwrap().release())
        };
        block.release();
        waiter.join().unwrap();
        allocator.close();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn racing_leases_and_trims_neither_overlap_nor_pass_the_cap() {
    check(|| {
        let (allocator, pinned) = patient_pool(2 * BLOCK);
        let threads = [(); 2].map(|()| {
            let allocator = allocator.clone();
            thread::spawn(move || {
                lease(&allocator, BLOCK).unwrap().release();
                lease(&allocator, BLOCK).unwrap()
            })
        });
        allocator.trim();
        let [a, b] = threads.map(|thread| thread.join().unwrap());
        assert!(!overlap(&a, &b));
        assert_eq!(allocator.stats().requested, 2 * BLOCK);
        a.release();
        b.release();
        allocator.trim();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn a_parked_block_is_reclaimed_once_and_never_early() {
    check(|| {
        let (allocator, _) = pool(BLOCK);
        let fence = Arc::new(AtomicBool::new(false));
        assert!(
            lease(&allocator, BLOCK)
                .unwrap()
                .park(fence.clone())
                .is_none()
        );
        let threads = [(); 2].map(|()| {
            let (allocator, fence) = (allocator.clone(), fence.clone());
            thread::spawn(move || {
                lease(&allocator, BLOCK)
                    .inspect(|_| assert!(fence.load(SeqCst)))
                    .ok()
            })
        });
        fence.store(true, SeqCst);
        let won: Vec<_> = threads
            .into_iter()
            .filter_map(|thread| thread.join().unwrap())
            .collect();
        assert!(won.len() <= 1);
        won.into_iter().for_each(|block| block.release());
        assert_eq!((allocator.trim(), allocator.stats().in_flight), (BLOCK, 0));
    });
}

#[test]
fn closing_while_blocks_come_back_frees_everything() {
    check(|| {
        let (allocator, pinned) = pool(2 * BLOCK);
        let (cached, parked) = (
            lease(&allocator, BLOCK).unwrap(),
            lease(&allocator, BLOCK).unwrap(),
        );
        let closer = thread::spawn(move || allocator.close());
        cached.release();
        if let Some(block) = parked.park(Arc::new(AtomicBool::new(false))) {
            block.release();
        }
        closer.join().unwrap();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn statistics_add_up_while_a_lease_moves_between_caches() {
    check(|| {
        let (allocator, _) = pool(BLOCK);
        lease(&allocator, BLOCK).unwrap().release();
        let watcher = {
            let allocator = allocator.clone();
            thread::spawn(move || {
                let stats = allocator.stats();
                assert!([0, BLOCK].contains(&stats.requested));
                assert_eq!(stats.requested + stats.cached, BLOCK);
            })
        };
        let block = lease(&allocator, BLOCK).unwrap();
        let other = {
            let allocator = allocator.clone();
            thread::spawn(move || {
                // The refused lease gives this thread a cache for the block to go to.
                assert!(lease(&allocator, BLOCK).is_err());
                block.release();
            })
        };
        watcher.join().unwrap();
        other.join().unwrap();
        let stats = allocator.stats();
        assert_eq!((stats.requested, stats.hits, stats.misses), (0, 1, 1));
        allocator.close();
    });
}

#[test]
fn a_free_block_is_found_however_its_thread_is_interrupted() {
    check(|| {
        let (allocator, _) = pool(2 * BLOCK);
        let blocks = [(); 2].map(|()| lease(&allocator, BLOCK).unwrap());
        blocks.into_iter().for_each(|block| block.release());
        let other = {
            let allocator = allocator.clone();
            thread::spawn(move || lease(&allocator, BLOCK).unwrap().release())
        };
        lease(&allocator, BLOCK).unwrap().release();
        other.join().unwrap();
        assert_eq!(allocator.trim(), 2 * BLOCK);
    });
}

#[test]
fn threads_that_outgrow_the_slabs_together_free_only_idle_ones() {
    check(|| {
        let (allocator, pinned) = pool(usize::MAX);
        for mib in [1000, 1010, 1020] {
            lease(&allocator, mib * MIB).unwrap().release();
        }
        let threads = [BLOCK, 1030 * MIB, 1040 * MIB].map(|bytes| {
            let allocator = allocator.clone();
            thread::spawn(move || lease(&allocator, bytes).unwrap())
        });
        let [a, b, c] = threads.map(|thread| thread.join().unwrap());
        assert!(!overlap(&a, &b) && !overlap(&a, &c) && !overlap(&b, &c));
        assert!(pinned.now() < pinned.ever());
        assert_eq!(allocator.stats().held, pinned.now());
        [a, b, c].into_iter().for_each(|block| block.release());
        allocator.close();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn an_owner_and_a_visitor_are_never_inside_together() {
    check(|| {
        let mut visitor = Visitor::new();
        let mut owner = visitor.new_owner(|| AtomicBool::new(false));
        // The value is atomic so that the scheduler can switch threads while one is inside.
        let enter = |inside: &mut AtomicBool| {
            assert!(!inside.swap(true, SeqCst));
            inside.store(false, SeqCst);
        };
        let owner = thread::spawn(move || [(); 2].map(|()| owner.with(enter)));
        let bypass = visitor.bypass();
        let mut guard = bypass.begin();
        let visited = loop {
            match visitor.try_visit(&mut guard) {
                Some(values) => break values.map(enter).count(),
                None => thread::yield_now(),
            }
        };
        assert_eq!(visited, 1);
        owner.join().unwrap();
    });
}

/// Polls a task's lease once, so that it joins the queue unless a block is ready.
fn join_queue(acquire: &mut Acquire<'_>) {
    let polled = Pin::new(acquire).poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
}

#[test]
fn nobody_overtakes_a_waiting_task_through_the_heap_or_a_cache() {
    check(|| {
        let (allocator, pinned) = patient_pool(2 * BLOCK);
        let [cached, held] = [(); 2].map(|()| lease(&allocator, BLOCK).unwrap());
        cached.release();
        let mut large = Acquire::new(&allocator, Request::new(2 * BLOCK, 0));
        join_queue(&mut large);
        assert!(allocator.try_acquire(Request::new(BLOCK, 0)).is_none());
        let served = Arc::new(AtomicBool::new(false));
        let later = {
            let (allocator, served) = (allocator.clone(), served.clone());
            thread::spawn(move || {
                held.release();
                let block = lease(&allocator, BLOCK).unwrap();
                assert!(served.load(SeqCst));
                block.release();
            })
        };
        let block = block_on(large).unwrap();
        served.store(true, SeqCst);
        block.release();
        later.join().unwrap();
        allocator.close();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn a_cancelled_task_passes_on_its_turn_and_its_block() {
    check(|| {
        let (allocator, pinned) = patient_pool(BLOCK);
        let held = lease(&allocator, BLOCK).unwrap();
        let mut cancelled = Acquire::new(&allocator, Request::new(BLOCK, 0));
        join_queue(&mut cancelled);
        let releaser = thread::spawn(move || held.release());
        let later = {
            let allocator = allocator.clone();
            thread::spawn(move || lease(&allocator, BLOCK).unwrap().release())
        };
        drop(cancelled);
        releaser.join().unwrap();
        later.join().unwrap();
        assert_eq!(allocator.stats().requested, 0);
        allocator.close();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn closing_waits_for_a_slab_that_is_pinned_for_a_cancelled_task() {
    check(|| {
        let (allocator, pinned) = patient_pool(BLOCK);
        join_queue(&mut Acquire::new(&allocator, Request::new(BLOCK, 0)));
        allocator.close();
        assert_eq!((pinned.now(), Arc::strong_count(&allocator)), (0, 1));
    });
}

#[test]
fn threads_and_tasks_are_all_served_while_slabs_are_replaced() {
    check(|| {
        let (allocator, pinned) = patient_pool(8 * MIB);
        let held = lease(&allocator, BLOCK).unwrap();
        let waiters = [(8 * MIB, true), (7 * MIB, false), (BLOCK, true)].map(|(bytes, is_task)| {
            let allocator = allocator.clone();
            thread::spawn(move || {
                let block = match is_task {
                    true => block_on(Acquire::new(&allocator, Request::new(bytes, 0))),
                    false => lease(&allocator, bytes),
                };
                block.unwrap().release();
            })
        });
        held.release();
        allocator.trim();
        waiters.into_iter().for_each(|it| it.join().unwrap());
        allocator.close();
        assert_eq!(pinned.now(), 0);
    });
}

#[test]
fn a_sleeping_waiter_hears_of_a_block_that_is_parked() {
    check(|| {
        let (allocator, _) = patient_pool(BLOCK);
        let held = lease(&allocator, BLOCK).unwrap();
        let waiter = {
            let allocator = allocator.clone();
            thread::spawn(move || lease(&allocator, BLOCK).unwrap().release())
        };
        assert!(held.park(Arc::new(AtomicBool::new(true))).is_none());
        waiter.join().unwrap();
        allocator.close();
    });
}
