//! Copies and loans that cross from one piece into the next.

use std::{ops::ControlFlow, sync::mpsc, thread};

use cuda_sim::Fault;
use pinmem::{
    AllocOptions, Arena, ErrorKind, Part, PinProgress, PinnedMemory, RegisterOptions, Stager,
    StagerOptions, watch_pinning,
};

use super::{MIB, PIECE, assert_unpinned, existing_memory, new_memory};
use crate::support::{Rig, assert_same, pattern, race_size, refused, wipe};

#[test]
fn any_slice_arrives_in_both_directions() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let len = 4 * PIECE + 77;
    let mut new = new_memory().zeroed::<u8>(&rig.device, len).unwrap();
    let mut existing = (existing_memory().register(&rig.device, vec![0u8; len])).unwrap();
    for host in [&mut *new, &mut *existing] {
        let near_edges = [0..len, PIECE - 1..PIECE + 1, PIECE..2 * PIECE + 1];
        let random = (0..20).map(|_| [rng.usize(..len), rng.usize(..len)]);
        let random = random.map(|[a, b]| a.min(b)..a.max(b));
        for (seed, range) in near_edges.into_iter().chain(random).enumerate() {
            let (data, mut model) = (pattern(range.len(), seed as u64), host.to_vec());
            model[range.clone()].copy_from_slice(&data);
            let gpu = rig.uploaded(&data);
            (rig.stream.download_blocking(&gpu, &mut host[range.clone()])).unwrap();
            assert_same(host, &model);
            assert_same(&rig.uploaded(&host[range]).to_vec().unwrap(), &data);
        }
    }
}

/// As in `race.rs`, each copy is made late, and the memory is used the moment that is allowed.
#[test]
fn every_kind_of_copy_waits_for_its_last_piece() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 2));
    let (stream, full) = (&rig.stream, rig.uploaded(&data));
    let options = AllocOptions::new().in_pieces(data.len() / 4);
    let mut host = options.zeroed::<u8>(&rig.device, data.len()).unwrap();
    let mut stager = Stager::new(&rig.device);
    for kind in ["blocking", "scoped", "owned", "staged"] {
        let mut gpu = rig.gpu::<u8>(data.len());
        rig.delay(stream);
        match kind {
            "blocking" => stream.download_blocking(&full, &mut host).unwrap(),
            "scoped" => (stream.scope(|s| s.download(&full, &mut host[..]).map(drop))).unwrap(),
            "owned" => {
                let download = stream.download(rig.uploaded(&data), Part::new(host, ..));
                host = download.unwrap().wait().unwrap().1;
            }
            _ => stager.download(stream, &full, &mut host).unwrap(),
        }
        assert_same(&host[data.len() - 100..], &data[data.len() - 100..]);
        assert_same(&host, &data);
        rig.delay(stream);
        match kind {
            "blocking" => stream.upload_blocking(&host, &mut gpu).unwrap(),
            "scoped" => (stream.scope(|s| s.upload(&host[..], &mut gpu).map(drop))).unwrap(),
            "owned" => (host, gpu) = stream.upload(host, gpu).unwrap().wait().unwrap(),
            _ => stager.upload(stream, &host, &mut gpu).unwrap(),
        }
        wipe(&mut host);
        rig.device.synchronize().unwrap();
        assert_same(&gpu.to_vec().unwrap(), &data);
    }
}

#[test]
fn only_a_copy_that_crosses_takes_more_than_one_call() {
    let rig = Rig::simulated("");
    let host = new_memory().zeroed::<u8>(&rig.device, 3 * PIECE).unwrap();
    let (whole, mut gpu) = (rig.host::<u8>(PIECE), rig.gpu::<u8>(PIECE));
    let mut calls = |slice: &[u8]| {
        let before = rig.sim().calls("*");
        rig.stream.upload_blocking(slice, &mut gpu).unwrap();
        rig.sim().calls("*") - before
    };
    let ordinary = calls(&whole);
    assert_eq!(calls(&host[PIECE..][..PIECE]), ordinary);
    assert_eq!(calls(&host[PIECE + 1..][..PIECE]), ordinary + 2);
}

#[test]
fn a_copy_that_fails_halfway_has_ended_when_its_buffers_come_back() {
    let (rig, data) = (Rig::simulated(""), pattern(3 * PIECE, 3));
    let host = new_memory().zeroed::<u8>(&rig.device, data.len()).unwrap();
    let gpu = rig.uploaded(&data);
    // The first call is for the whole, and the next two are for the first two pieces.
    rig.sim().fail(Fault::call("cuMemcpyDtoHAsync").nth(4));
    let (error, (_, host)) = rig.stream.download(gpu, host).unwrap_err().into_parts();
    assert_eq!((error.code(), rig.sim().pending()), (Some(999), 0));
    assert_same(&host[..2 * PIECE], &data[..2 * PIECE]);
}

#[test]
fn a_copy_past_the_last_piece_is_refused_before_it_starts() {
    let (rig, data) = (Rig::new(), pattern(4 * PIECE, 4));
    let mut gpu = rig.gpu::<u8>(data.len());
    let copied = existing_memory().with_read_only_slice(&rig.device, &data[..3 * PIECE], |_| {
        rig.stream.upload_blocking(&data, &mut gpu)
    });
    refused(copied, ErrorKind::InvalidInput, "past the end");
    assert_same(&gpu.to_vec().unwrap(), &vec![0; data.len()]);
}

#[test]
fn a_piece_that_runs_past_another_registration_names_the_cause() {
    let (rig, data) = (Rig::new(), pattern(4 * PIECE, 4));
    let (mut gpu, mut copied) = (rig.gpu::<u8>(data.len()), None);
    // The observer is first called when the slice counts as cut, but none of its pieces is pinned.
    let observer = |_| {
        copied = Some(rig.stream.upload_blocking(&data, &mut gpu));
        ControlFlow::Break(())
    };
    let whole = || existing_memory().with_read_only_slice(&rig.device, &data, |_| Ok(()));
    let options = RegisterOptions::new();
    let pinned =
        options.with_read_only_slice(&rig.device, &data[..1], |_| watch_pinning(observer, whole));
    refused(pinned, ErrorKind::Cancelled, "after");
    refused(copied.unwrap(), ErrorKind::InvalidInput, "past the end");
}

/// It is why pieces are not the default.
#[test]
#[allow(unsafe_code)]
fn a_raw_copy_works_within_a_piece_only() {
    let rig = Rig::new();
    let host = new_memory().zeroed::<u8>(&rig.device, 3 * PIECE).unwrap();
    let (cu, gpu) = (rig.device.driver(), rig.gpu::<u8>(PIECE));
    let status = |from: usize| {
        let (from, raw) = (host[from..].as_ptr().cast(), rig.stream.as_raw());
        let copy = || status!(cu.cuMemcpyHtoDAsync_v2(gpu.address(), from, PIECE, raw));
        rig.device.with_context(copy).unwrap()
    };
    assert_eq!([0, PIECE, PIECE + 1].map(status), [0, 0, 1]);
    rig.stream.synchronize().unwrap();
}

#[test]
fn a_stager_copies_pieces_directly_and_can_have_its_ring_in_pieces() {
    let (rig, data) = (Rig::new(), pattern(2 * MIB + 9, 5));
    let mut host = new_memory().copy_of(&rig.device, &data).unwrap();
    let mut gpu = rig.gpu::<u8>(data.len());
    let pinned_bytes = || rig.machine.simulator().map(|sim| sim.pinned_bytes());
    let (mut stager, before) = (Stager::new(&rig.device), pinned_bytes());
    stager.upload(&rig.stream, &host, &mut gpu).unwrap();
    wipe(&mut host);
    stager.download(&rig.stream, &gpu, &mut host).unwrap();
    assert_same(&host, &data);
    assert_eq!(pinned_bytes(), before, "the stager pinned a ring");

    let options = StagerOptions::new().max_bytes(MIB);
    let stager = options.alloc_options(new_memory()).build(&rig.device);
    let (mut stager, data) = (stager.unwrap(), pattern(data.len(), 6));
    let mut back = vec![0; data.len()];
    stager.upload(&rig.stream, &data, &mut gpu).unwrap();
    stager.download(&rig.stream, &gpu, &mut back).unwrap();
    assert_same(&back, &data);
}

#[test]
fn a_kernel_crosses_pieces_that_are_mapped_end_to_end() {
    for rig in [Rig::new(), Rig::simulated("uva=0")] {
        let mut host = new_memory().zeroed::<u32>(&rig.device, PIECE).unwrap();
        let start = host.device_address(&rig.device).unwrap();
        let (source, first) = (rig.uploaded(&[1, 2, 3, 4]), PIECE / 4 - 2);
        let lent = rig.stream.scope(|s| {
            s.lend((&mut host[first..][..4], &source), |(dest, source)| {
                assert_eq!(dest.address(), start + 4 * first as u64);
                rig.add(&rig.stream, dest, source, 10)
            })?;
            Ok(())
        });
        lent.unwrap();
        assert_eq!(host[first..][..4], [11, 12, 13, 14]);

        let mut arena = Arena::from_buffer(&rig.device, host.cast().unwrap()).unwrap();
        arena.alloc_zeroed::<u8>(3 * PIECE).unwrap();
        let far = arena.alloc(0u64).unwrap();
        let store = |_| rig.launch(&rig.stream, c"store", 1, &[far.address(), 7]);
        let arena = rig.stream.lend(arena, store).unwrap().wait().unwrap();
        assert_eq!(*arena.get(far).unwrap(), 7);
    }
}

#[test]
fn pieces_that_are_mapped_apart_are_copied_but_not_lent_together() {
    let rig = Rig::simulated("host-pointer=0,contiguous=0");
    let data = pattern(3 * PIECE, 7);
    let host = new_memory().copy_of(&rig.device, &data).unwrap();
    assert_same(&rig.uploaded(&host).to_vec().unwrap(), &data);
    let lend = |slice| rig.stream.scope(|s| s.lend(slice, |_| Ok(())).map(drop));
    lend(&host[PIECE..2 * PIECE]).unwrap();
    let unsupported = ErrorKind::Unsupported;
    refused(lend(&host[PIECE - 2..]), unsupported, "byte 2 apart");
    refused(host.device_address(&rig.device), unsupported, "`in_pieces`");
    refused(Arena::from_buffer(&rig.device, host), unsupported, "apart");
}

/// Another thread starts a copy of a shared slice when only half of it is pinned, and then the
/// pinning is cancelled. The simulator reports a piece that is released under the copy.
#[test]
fn a_cancellation_waits_for_copies_of_a_half_pinned_slice() {
    let (rig, data) = (Rig::new(), pattern(4 * PIECE, 8));
    let (mut gpu, rig) = (rig.gpu::<u8>(data.len()), &rig);
    let mut front = rig.gpu::<u8>(PIECE);
    let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|threads| {
        let (data, gpu, front) = (&data, &mut gpu, &mut front);
        threads.spawn(move || {
            asked.recv().unwrap();
            let lent = rig.stream.scope(|s| s.lend(data, |_| Ok(())).map(drop));
            refused(lent, ErrorKind::InvalidInput, "not mapped");
            let copied = rig.stream.scope(|s| {
                s.upload(data, gpu)?;
                rig.delay(&rig.stream);
                s.upload(&data[..PIECE], front)?;
                answer.send(()).unwrap();
                // The scope's own wait must not be what ends the copy.
                asked.recv().unwrap_err();
                Ok(())
            });
            copied.unwrap();
        });
        let observer = move |progress: PinProgress| {
            if progress.releasing || progress.pinned <= PIECE {
                return ControlFlow::Continue(());
            }
            ask.send(()).unwrap();
            answered.recv().unwrap();
            ControlFlow::Break(())
        };
        let options = RegisterOptions::new().in_pieces(PIECE);
        let pin = || options.with_read_only_slice(&rig.device, data, |_| Ok(()));
        refused(watch_pinning(observer, pin), ErrorKind::Cancelled, "after");
    });
    assert_unpinned(rig, &data);
    assert_same(&gpu.to_vec().unwrap(), &data);
    assert_same(&front.to_vec().unwrap(), &data[..PIECE]);
}
