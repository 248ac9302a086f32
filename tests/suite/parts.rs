//! Owned parts of pinned and device buffers.

use std::thread;

use pinmem::{DeviceBuffer, ErrorKind, PinnedBuffer, Pool};

use crate::support::{Rig, assert_same, pattern, race_size, refused, wipe};

/// Runs the same random splits and joins on `$buffer` and on a list of ranges.
macro_rules! splits_and_joins {
    ($buffer:expr, $data:expr, $read:expr) => {{
        let mut rng = fastrand::Rng::with_seed(1);
        let mut parts = vec![(0..$data.len(), $buffer)];
        for _ in 0..400 {
            let index = rng.usize(..parts.len());
            let (mut range, mut part) = parts.swap_remove(index);
            let at = rng.usize(..=range.len() + 1);
            let (front, back) = (range.start..range.start + at, range.start + at..range.end);
            match rng.u8(..4) {
                _ if at > range.len() => {
                    refused(part.split_off(at), ErrorKind::InvalidInput, "within");
                }
                0 => {
                    parts.push((back, part.split_off(at).unwrap()));
                    range = front;
                }
                1 => {
                    parts.push((front, part.split_to(at).unwrap()));
                    range = back;
                }
                _ if parts.is_empty() => {}
                _ => {
                    let next = parts.iter().position(|(other, _)| other.start == range.end);
                    let any = rng.usize(..parts.len());
                    let (other, back) =
                        parts.swap_remove(next.filter(|_| rng.bool()).unwrap_or(any));
                    match part.unsplit(back) {
                        Ok(()) if range.is_empty() && !other.is_empty() => range = other,
                        Ok(()) => {
                            assert!(other.is_empty() || other.start == range.end);
                            range.end += other.len();
                        }
                        Err(rejected) => {
                            assert!(other.start != range.end);
                            parts.push((other, rejected.into_parts().1));
                        }
                    }
                }
            }
            assert_eq!($read(&part), $data[range.clone()]);
            parts.push((range, part));
        }
        assert_eq!(
            parts.iter().map(|(_, p)| p.len()).sum::<usize>(),
            $data.len()
        );
    }};
}

#[test]
fn splits_and_joins_agree_with_a_list_of_ranges() {
    let (rig, data) = (Rig::new(), (0..3000u32).collect::<Vec<_>>());
    splits_and_joins!(rig.pinned(&data), data, |p: &PinnedBuffer<_>| p.to_vec());
    let read = |part: &DeviceBuffer<_>| part.to_vec().unwrap();
    splits_and_joins!(rig.uploaded(&data), data, read);
}

#[test]
fn neighbours_in_memory_that_are_not_of_one_buffer_do_not_join() {
    let rig = Rig::new();
    let pool = Pool::new(&rig.device);
    let mut leases = [(); 2].map(|()| pool.lease::<u8>(4096).unwrap());
    leases.sort_by_key(|lease| lease.as_ptr());
    let [mut first, mut second] = leases;
    assert_eq!(first.as_ptr_range().end, second.as_ptr());
    let _shares = (first.split_off(4096), second.split_off(4096));
    refused(first.unsplit(second), ErrorKind::InvalidInput, "one buffer");

    let mut front = rig.host::<u8>(100);
    let back = front.split_off(50).unwrap();
    front.truncate(49);
    refused(front.unsplit(back), ErrorKind::InvalidInput, "neighbouring");
}

#[test]
fn the_memory_goes_with_the_last_part() {
    let rig = Rig::simulated("");
    let idle = rig.sim().leaks().len();
    let mut host = rig.host::<u8>(1000).into_chunks(300).unwrap();
    let mut gpu = rig.gpu::<u8>(1000).into_chunks(300).unwrap();
    while !host.is_empty() {
        assert_eq!(rig.sim().leaks().len(), idle + 2);
        drop((host.swap_remove(0), gpu.swap_remove(0)));
    }
    assert_eq!(rig.sim().leaks().len(), idle);
}

#[test]
fn a_split_lease_returns_only_after_its_detached_part() {
    let (rig, data) = (Rig::new(), pattern(8192, 2));
    let (pool, gpu) = (Pool::new(&rig.device), rig.gpu::<u8>(4096));
    let mut front = pool.lease(8192).unwrap();
    front.copy_from_slice(&data);
    let back = front.split_off(4096).unwrap();
    let gpu = rig.stalled(&rig.stream, || {
        let (back, gpu) = rig.stream.upload(back, gpu).unwrap().split();
        back.detach();
        drop(front);
        assert_eq!(pool.stats().in_flight, 8192);
        pool.lease::<u8>(8192).unwrap().fill(0);
        gpu
    });
    assert_same(&gpu.wait().unwrap().to_vec().unwrap(), &data[4096..]);
    assert_eq!((pool.stats().requested, pool.stats().in_flight), (0, 0));
}

#[test]
fn threads_copy_their_own_parts_at_the_same_time() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 3));
    let len = data.len() / 4 + 1;
    let host = rig.pinned(&data).into_chunks(len).unwrap();
    let gpu = rig.gpu::<u8>(data.len()).into_chunks(len).unwrap();
    let round_trip = |(host, gpu)| {
        let stream = rig.new_stream();
        rig.delay(&stream);
        let (mut host, gpu): (PinnedBuffer<u8>, DeviceBuffer<u8>) = stream
            .upload::<PinnedBuffer<_>, DeviceBuffer<_>>(host, gpu)
            .unwrap()
            .wait()
            .unwrap();
        wipe(&mut host);
        stream.download(gpu, host).unwrap().wait().unwrap().1
    };
    let mut parts = thread::scope(|threads| {
        let ends = host.into_iter().zip(gpu);
        let running: Vec<_> = ends
            .map(|ends| threads.spawn(|| round_trip(ends)))
            .collect();
        Vec::from_iter(running.into_iter().map(|thread| thread.join().unwrap()))
    });
    let mut whole = parts.remove(0);
    parts
        .into_iter()
        .for_each(|part| whole.unsplit(part).unwrap());
    assert_same(&whole, &data);
}

#[test]
fn a_vec_of_buffers_can_be_lent() {
    let rig = Rig::new();
    let pages = rig.uploaded(&[1u32, 2, 3, 4, 5]).into_chunks(2).unwrap();
    let blocks = rig.host::<u32>(5).into_chunks(2).unwrap();
    rig.delay(&rig.stream);
    let lent = rig.stream.lend((blocks, pages), |(blocks, pages)| {
        let mut pairs = blocks.into_iter().zip(pages);
        pairs.try_for_each(|(block, page)| rig.add(&rig.stream, block, page, 10))
    });
    let (blocks, pages) = lent.unwrap().split();
    pages.detach();
    let blocks = blocks.split().into_iter();
    let sums: Vec<_> = blocks.flat_map(|b| b.wait().unwrap().to_vec()).collect();
    assert_eq!(sums, [11, 12, 13, 14, 15]);

    let (pinned, pageable) = (rig.host::<u8>(4), [0u8; 4]);
    let slices = vec![&pinned[..], &pageable];
    let lent = rig.stream.scope(|s| s.lend(slices, |_| Ok(())).map(drop));
    let error = refused(
        lent,
        ErrorKind::InvalidInput,
        "piece 1: the memory is not mapped",
    );
    assert_eq!(error.piece(), Some(1));
}

#[test]
fn odd_requests_are_refused_and_give_the_buffer_back() {
    let rig = Rig::new();
    let (error, host) = rig.host::<u8>(3).into_chunks(0).unwrap_err().into_parts();
    assert_eq!((error.kind(), host.len()), (ErrorKind::InvalidInput, 3));
    let units = rig.gpu::<()>(usize::MAX).into_chunks(1);
    refused(units, ErrorKind::OutOfMemory, "malloc");

    let mut bytes = rig.uploaded(&[1u8, 0, 2, 0, 0]);
    let odd = bytes.split_off(1).unwrap();
    let (error, mut odd) = odd.cast::<u16>().unwrap_err().into_parts();
    assert!(error.to_string().contains("alignment 2"), "{error}");
    let mut even = odd.split_off(1).unwrap();
    let last = even.split_off(2).unwrap();
    refused(last.cast::<()>(), ErrorKind::InvalidInput, "size 0");
    assert_eq!(even.cast::<u16>().unwrap().to_vec().unwrap(), [2]);
}
