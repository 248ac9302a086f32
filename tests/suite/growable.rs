//! Buffers that grow in a pool.

use std::{
    io::Write,
    pin::pin,
    sync::{Arc, Barrier},
    thread,
    time::{Duration, Instant},
};

use bytes::BufMut;
use pinmem::{ErrorKind, Pool, PoolOptions};

use crate::{
    buffer::Aligned,
    future::{Task, block_on},
    pool::fixed,
    support::{Rig, assert_same, pattern, refused},
};

const MIB: usize = 1 << 20;

#[test]
fn every_way_of_appending_gives_an_ordinary_lease() {
    let rig = Rig::new();
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let data = pattern(rng.usize(1..3 * MIB), seed);
        let pool = match seed % 2 {
            0 => Pool::new(&rig.device),
            _ => fixed(&rig, 3 * MIB, Duration::ZERO),
        };
        let (mut body, mut rest) = (pool.growable(), &data[..]);
        while !rest.is_empty() {
            let len = (rng.usize(..MIB) >> rng.u32(..16)).min(rest.len());
            let chunk = rest.split_off(..len).unwrap();
            match rng.u8(..4) {
                0 => body.extend_from_slice(chunk).unwrap(),
                1 => body.write_all(chunk).unwrap(),
                2 => body.put_slice(chunk),
                _ => {
                    block_on(body.reserve_async(len)).0.unwrap();
                    assert!(body.capacity() >= body.len() + len);
                    body.put_slice(chunk);
                }
            }
        }
        let lease = body.finish().unwrap();
        assert!(rig.is_pinned(lease.as_ptr()));
        let copy = rig.stream.upload(lease, rig.gpu(data.len())).unwrap();
        assert_same(&copy.wait().unwrap().1.to_vec().unwrap(), &data);
        assert_eq!(pool.stats().requested, 0);
    }
}

#[test]
fn half_grown_buffers_do_not_deadlock_at_the_cap() {
    let rig = Rig::new();
    let pool = &fixed(&rig, 4 * MIB, Duration::from_secs(60));
    let full = &Barrier::new(4);
    thread::scope(|threads| {
        for seed in 0..4 {
            threads.spawn(move || {
                // Together the four fill the pool, and then each needs all of it.
                let (data, mut body) = (pattern(4 * MIB, seed), pool.growable());
                body.extend_from_slice(&data[..MIB]).unwrap();
                full.wait();
                for chunk in data[MIB..].chunks(64 << 10) {
                    if seed % 2 == 0 {
                        block_on(body.reserve_async(chunk.len())).0.unwrap();
                    }
                    body.extend_from_slice(chunk).unwrap();
                }
                assert_same(&body.finish().unwrap(), &data);
            });
        }
    });
    assert_eq!(pool.stats().peak_held, 4 * MIB);
}

#[test]
fn growing_takes_few_leases_even_up_to_the_cap() {
    let rig = Rig::new();
    let pool = fixed(&rig, 8 * MIB, Duration::ZERO);
    let mut body = pool.growable();
    for _ in 0..8192 {
        body.extend_from_slice(&[1u8; 1024]).unwrap();
    }
    assert!(pool.stats().hits < 40, "{:?}", pool.stats());
}

#[test]
fn a_failed_or_cancelled_wait_loses_no_contents() {
    let rig = Rig::new();
    let (data, exhausted) = (pattern(MIB / 4, 1), ErrorKind::PoolExhausted);
    let pool = fixed(&rig, MIB, Duration::from_millis(5));
    let (_half, mut body) = (pool.lease::<u8>(MIB / 2).unwrap(), pool.growable());
    body.extend_from_slice(&data).unwrap();
    refused(
        body.reserve(usize::MAX),
        ErrorKind::InvalidInput,
        "overflow",
    );
    let polled = Arc::<Task>::default().poll(&mut pin!(body.reserve_async(MIB / 2)));
    assert!(polled.is_pending());
    refused(body.extend_from_slice(&[0; MIB / 2]), exhausted, "no room");
    refused(body.reserve(MIB), exhausted, "can never fit");

    let other_half = pool.lease::<u8>(MIB / 2).unwrap();
    let (error, body) = body.finish().unwrap_err().into_parts();
    assert_eq!((error.kind(), body.capacity()), (exhausted, 0));
    drop(other_half);
    assert_same(&block_on(body.finish_async()).0.unwrap(), &data);
}

#[test]
fn spare_room_is_given_up_before_a_write_is_refused() {
    let rig = Rig::new();
    let pool = fixed(&rig, 16 * MIB, Duration::ZERO);
    let (_rest, mut body) = (pool.lease::<u8>(12 * MIB).unwrap(), pool.growable());
    for len in [3 * MIB, MIB] {
        body.extend_from_slice(&vec![1u8; len]).unwrap();
    }
    assert_eq!(body.capacity(), 4 * MIB);
}

#[test]
fn it_does_not_wait_for_spare_room_that_a_kept_lease_has() {
    let (rig, data) = (Rig::new(), pattern(15 * MIB / 2, 2));
    for (awaited, reserve) in [(false, 16 * MIB), (true, 16 * MIB), (false, 0), (true, 0)] {
        // With a wait for the spare room, each of some twenty appends would take all this time.
        let timeout = Duration::from_secs(60);
        let options = PoolOptions::new().max_bytes(16 * MIB).reserve(reserve);
        let pool = options.wait_timeout(timeout).build(&rig.device).unwrap();
        let (_kept, mut body) = (pool.lease::<u8>(8 * MIB).unwrap(), pool.growable());
        for chunk in data.chunks(64 << 10) {
            let start = Instant::now();
            if awaited {
                block_on(body.reserve_async(chunk.len())).0.unwrap();
            }
            body.extend_from_slice(chunk).unwrap();
            assert!(start.elapsed() < timeout, "it waited at {}", body.len());
        }
        let stats = pool.stats();
        assert!(stats.hits + stats.misses < 25, "{stats:?}");
        assert_eq!(stats.requested, 8 * MIB + body.capacity());
        assert_same(&body.finish().unwrap(), &data);
    }
}

#[test]
fn buf_mut_neither_waits_nor_stops_at_a_full_pool() {
    let rig = Rig::new();
    let (pool, data) = (fixed(&rig, MIB, Duration::MAX), pattern(MIB, 1));
    let (all, mut body) = (pool.lease::<u8>(MIB).unwrap(), pool.growable());
    body.put_slice(&data);
    assert!(body.has_remaining_mut() && !rig.is_pinned(body.as_ptr()));
    drop(all);
    assert_same(&body.finish().unwrap(), &data);
}

#[test]
fn odd_types_and_empty_buffers_are_handled() {
    let rig = Rig::new();
    let pool = Pool::new(&rig.device);
    assert!(pool.growable::<u32>().finish().unwrap().is_empty());
    let (mut units, mut aligned) = (pool.growable(), pool.growable::<Aligned>());
    for _ in 0..5 {
        units.extend_from_slice(&[(); 3]).unwrap();
        let item = bytemuck::Zeroable::zeroed();
        aligned.extend_from_slice(&[item]).unwrap();
        assert!(aligned.as_ptr().is_aligned());
    }
    refused(
        units.reserve(usize::MAX),
        ErrorKind::InvalidInput,
        "overflow",
    );
    assert_eq!(units.finish().unwrap().len(), 15);
    assert_eq!(aligned.finish().unwrap().len(), 5);
}
