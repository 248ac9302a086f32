//! However a lease is wrapped or cut up, its pool gets it back once its detached work has ended.

use std::sync::Arc;
use std::time::Duration;

use pinmem::{ErrorKind, Pieces, PinnedBuffer, Stream};

use crate::pool::fixed;
use crate::support::{Rig, eventually, refused};

const MIB: usize = 1 << 20;

/// Detaches work on a lease of 1 MiB, on the first stream or on both.
type Detach = fn(&Rig, [&Stream; 2], PinnedBuffer<u8>);

fn hold_and_detach(stream: &Stream, lease: impl pinmem::Endpoint + Send + 'static) {
    stream.hold(lease).unwrap().detach();
}

const WAYS: [Detach; 6] = [
    |_, [stream, _], mut lease| hold_and_detach(stream, lease.split_off(5).unwrap()),
    |_, [first, second], mut lease| {
        hold_and_detach(first, lease.split_off(5).unwrap());
        hold_and_detach(second, lease.split_off(3).unwrap());
    },
    |_, [stream, _], lease| hold_and_detach(stream, Arc::new(lease)),
    |_, [stream, _], lease| stream.lend(vec![lease], |_| Ok(())).unwrap().detach(),
    |rig, [stream, _], lease| {
        let gpu = pinmem::DeviceBuffer::<u8>::zeroed_on(&rig.stream, 1).unwrap();
        stream
            .lend(vec![(lease, gpu)], |_| Ok(()))
            .unwrap()
            .detach();
    },
    |rig, [stream, _], lease| {
        let gpu = pinmem::DeviceBuffer::zeroed_on(&rig.stream, MIB).unwrap();
        let parts = Pieces::new(lease.into_chunks(MIB / 2).unwrap());
        stream.upload(parts, gpu).unwrap().detach();
    },
];

#[test]
fn it_is_back_as_soon_as_the_work_has_ended_and_no_sooner() {
    let rig = Rig::new();
    let (pool, other) = (fixed(&rig, MIB, Duration::ZERO), rig.new_stream());
    for detach in [WAYS; 3].concat() {
        let lease = pool.lease(MIB).unwrap();
        rig.stalled(&rig.stream, || {
            detach(&rig, [&rig.stream, &other], lease);
            other.synchronize().unwrap();
            refused(
                pool.lease::<u8>(MIB),
                ErrorKind::PoolExhausted,
                "1.0 MiB of that by detached",
            );
        });
        rig.stream.synchronize().unwrap();
    }
    pool.lease::<u8>(MIB).unwrap();
}

#[test]
fn a_part_that_outlives_its_pool_still_waits_for_its_detached_neighbour() {
    let rig = Rig::simulated("");
    let pool = fixed(&rig, MIB, Duration::ZERO);
    let mut front = pool.lease::<u8>(MIB).unwrap();
    let upload = rig
        .stream
        .upload(front.split_off(MIB - 8).unwrap(), rig.gpu(8));
    let (back, _gpu) = upload.unwrap().split();
    back.detach();
    // The simulator counts it as a violation if the slab is unpinned under the copy.
    drop((pool, front));
    assert_eq!(rig.sim().pinned_bytes(), 0);
}

#[test]
fn a_shared_lease_cannot_be_written_through_another_clone_until_the_work_has_ended() {
    let rig = Rig::new();
    let pool = fixed(&rig, MIB, Duration::ZERO);
    let mut lease = Arc::new(pool.lease::<u8>(MIB).unwrap());
    rig.stalled(&rig.stream, || {
        hold_and_detach(&rig.stream, lease.clone());
        assert!(Arc::get_mut(&mut lease).is_none());
    });
    eventually("the clone is dropped", || {
        Arc::get_mut(&mut lease).is_some()
    });

    let weak = Arc::downgrade(&lease);
    rig.stalled(&rig.stream, || {
        hold_and_detach(&rig.stream, lease);
        assert!(weak.upgrade().and_then(Arc::into_inner).is_none());
    });
}
