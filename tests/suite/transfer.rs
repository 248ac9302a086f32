//! Copies in their three forms, streams and events.

use std::{mem, sync::Arc, time::Duration};

use cuda_sim::Fault;
use pinmem::{ErrorKind, Part, Priority, Registered, Stream};

use crate::support::{Machine, Rig, assert_same, eventually, pattern, refused};

#[test]
fn each_form_of_copy_goes_there_and_back() {
    let rig = Rig::new();
    let stream = &rig.stream;
    for len in [0, 1, 4097, (2 << 20) + 1] {
        let data = pattern(len, len as u64);
        let (host, gpu) = stream
            .upload(rig.pinned(&data), rig.gpu(len))
            .unwrap()
            .wait()
            .unwrap();
        let (_, back) = stream.download(gpu, rig.host(len)).unwrap().wait().unwrap();
        assert_same(&back, &data);

        let (mut gpu, mut back) = (rig.gpu(len), rig.host(len));
        stream
            .scope(|s| s.upload(&host, &mut gpu).map(drop))
            .unwrap();
        stream
            .scope(|s| s.download(&gpu, &mut back).map(drop))
            .unwrap();
        assert_same(&back, &data);

        let (mut gpu, mut back) = (rig.gpu(len), rig.host(len));
        stream.upload_blocking(&host, &mut gpu).unwrap();
        stream.download_blocking(&gpu, &mut back).unwrap();
        assert_same(&back, &data);
    }
}

#[test]
fn plain_containers_are_ends_of_a_copy() {
    let rig = Rig::new();
    let (vec, boxed, array) = (vec![1, 2], Box::<[u64]>::from([3, 4]), [5, 6]);
    let mut gpu = rig.gpu(8);
    let up = rig.stream.scope(|s| {
        let mut chunks = gpu.chunks_mut(2)?;
        s.upload(&vec, chunks.next().unwrap())?;
        s.upload(&boxed, chunks.next().unwrap())?;
        s.upload(&array, chunks.next().unwrap())?;
        s.upload(&vec[..], chunks.next().unwrap()).map(drop)
    });
    up.unwrap();
    let (mut vec, mut boxed, mut array) = (vec, boxed, array);
    let down = rig.stream.scope(|s| {
        s.download(gpu.slice(1..3)?, &mut vec)?;
        s.download(gpu.slice(3..5)?, &mut boxed)?;
        s.download(gpu.slice(5..7)?, &mut array).map(drop)
    });
    down.unwrap();
    assert_eq!([&vec[..], &boxed, &array].concat(), [2, 3, 4, 5, 6, 1]);
}

#[test]
fn zero_sized_elements_copy_nothing_but_their_lengths_count() {
    let rig = Rig::new();
    let started = rig.stream.upload(rig.host::<()>(5), rig.gpu(5));
    let (host, gpu) = started.unwrap().wait().unwrap();
    assert_eq!(gpu.to_vec().unwrap().len(), 5);
    let short = rig.stream.download(gpu, Part::new(host, 1..));
    refused(
        short,
        ErrorKind::LengthMismatch,
        "5 elements but the destination has 4",
    );
}

#[test]
fn mismatched_lengths_copy_nothing_and_the_buffers_come_back() {
    let rig = Rig::new();
    let (mismatch, words) = (
        ErrorKind::LengthMismatch,
        "3 elements but the destination has 4",
    );
    let rejected = rig
        .stream
        .upload(rig.pinned(&[1, 2, 3]), rig.gpu(4))
        .unwrap_err();
    assert_eq!(rejected.error().kind(), mismatch);
    let (_, (mut host, mut gpu)) = rejected.into_parts();
    refused(rig.stream.upload_blocking(&host, &mut gpu), mismatch, words);
    refused(
        rig.stream.scope(|s| s.upload(&host, &mut gpu).map(drop)),
        mismatch,
        words,
    );
    refused(
        rig.stream.download_blocking(&gpu, &mut host),
        mismatch,
        "destination has 3",
    );
    assert_eq!(
        (&*host, gpu.to_vec().unwrap()),
        (&[1, 2, 3][..], vec![0; 4])
    );

    let with_anyhow = || -> anyhow::Result<_> { Ok(rig.stream.upload(host, gpu)?.wait()?) };
    assert!(with_anyhow().unwrap_err().to_string().contains(words));
}

#[test]
fn a_part_narrows_either_end_and_the_whole_comes_back() {
    let rig = Rig::new();
    let (host, gpu) = (rig.pinned(&[1u32, 2, 3, 4, 5]), rig.gpu(4));
    let started = rig
        .stream
        .upload(Part::new(Part::new(host, 1..), 1..=2), Part::new(gpu, 1..3));
    let (host, gpu) = started.unwrap().wait().unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [0, 3, 4, 0]);

    let host = Registered::new(&rig.device, host.to_vec()).unwrap();
    let started = rig
        .stream
        .download(Part::new(gpu, ..2), Part::new(host, 3..));
    let (gpu, host) = started.unwrap().wait().unwrap();
    assert_eq!(*host, [1, 2, 3, 0, 3]);

    let rejected = rig.stream.upload(Part::new(host, 2..6), gpu).unwrap_err();
    let (error, (part, mut gpu)) = rejected.into_parts();
    refused(Err::<(), _>(error), ErrorKind::InvalidInput, "2..6");
    let host = part.into_inner();
    assert_eq!(host.len(), 5);
    let nothing = (Part::new(&host, 5..), Part::new(&mut gpu, 4..));
    rig.stream.upload_blocking(nothing.0, nothing.1).unwrap();
    let endless = rig
        .stream
        .upload_blocking(Part::new(&host, ..=usize::MAX), &mut gpu);
    refused(endless, ErrorKind::InvalidInput, "5 elements");
}

#[test]
fn one_shared_source_feeds_several_transfers() {
    let rig = Rig::new();
    let host = Arc::new(rig.pinned(&[1, 2, 3]));
    let streams = [rig.new_stream(), rig.new_stream()];
    let running = streams
        .each_ref()
        .map(|s| s.upload(host.clone(), rig.gpu(3)).unwrap());
    assert_eq!((Arc::strong_count(&host), host[2]), (3, 3));
    for transfer in running {
        assert_eq!(transfer.wait().unwrap().1.to_vec().unwrap(), [1, 2, 3]);
    }
    assert_eq!(Arc::strong_count(&host), 1);
}

#[test]
fn starting_chaining_and_polling_do_not_block() {
    let rig = Rig::new();
    let other = rig.new_stream();
    let (host, gpu, back) = (rig.pinned(&[1, 2, 3]), rig.gpu(3), rig.host(3));
    let (host, down) = rig.stalled(&rig.stream, || {
        let (host, gpu) = rig.stream.upload(host, gpu).unwrap().split();
        let down = other.download(gpu, back).unwrap();
        for _ in 0..10 {
            assert!(!host.is_done().unwrap() && !down.is_done().unwrap());
            assert!(!rig.stream.is_done().unwrap() && !other.is_done().unwrap());
        }
        (host, down)
    });
    eventually("the download is done", || down.is_done().unwrap());
    assert!(host.event().is_done().unwrap() && other.is_done().unwrap());
    assert_eq!(down.wait().unwrap().1, host.wait().unwrap());
}

#[test]
fn a_detached_transfer_is_released_when_it_ends() {
    let rig = Rig::new();
    let (host, gpu) = (Arc::new(rig.pinned(&[1, 2, 3])), rig.gpu(3));
    let gpu = rig.stalled(&rig.stream, || {
        let (source, gpu) = rig.stream.upload(host.clone(), gpu).unwrap().split();
        source.detach();
        std::thread::sleep(Duration::from_millis(10));
        assert_eq!(Arc::strong_count(&host), 2);
        gpu
    });
    eventually("the source is released", || Arc::strong_count(&host) == 1);
    assert_eq!(gpu.wait().unwrap().to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn detached_buffers_are_freed_after_their_copy() {
    let rig = Rig::simulated("");
    let registered = Registered::new(&rig.device, vec![0u8; 9]).unwrap();
    let (host, first, second) = (rig.host::<u8>(9), rig.gpu(9), rig.gpu(9));
    let pinned = rig.sim().pinned_bytes();
    rig.stalled(&rig.stream, || {
        rig.stream.upload(host, first).unwrap().detach();
        rig.stream.download(second, registered).unwrap().detach();
        assert_eq!(rig.sim().pinned_bytes(), pinned);
    });
    eventually("both are freed", || rig.sim().pinned_bytes() == 0);
}

#[test]
fn a_forgotten_transfer_never_frees_its_buffers() {
    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let host = rig.host::<u8>(2 << 20);
    let start = host.as_ptr();
    mem::forget(rig.stream.download(rig.gpu(host.len()), host).unwrap());
    rig.stream.synchronize().unwrap();
    assert!(rig.is_pinned(start));
    assert_eq!(rig.sim().calls("cuMemFree"), 0);
}

#[test]
fn a_failed_enqueue_hands_the_buffers_back() {
    let rig = Rig::simulated("");
    let (host, gpu) = (rig.pinned(&[1, 2]), rig.gpu(2));
    rig.sim().fail(Fault::call("cuMemcpyHtoDAsync").nth(1));
    let (error, (host, gpu)) = rig.stream.upload(host, gpu).unwrap_err().into_parts();
    assert_eq!(
        (error.call(), error.code()),
        (Some("cuMemcpyHtoDAsync_v2"), Some(999))
    );
    let (_, gpu) = rig.stream.upload(host, gpu).unwrap().wait().unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [1, 2]);
}

#[test]
fn when_a_wait_fails_owned_buffers_leak_and_a_scope_waits_another_way() {
    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let (gpu, mut back) = (rig.uploaded(&[1, 2]), rig.host(2));
    let host = Arc::new(rig.host::<u8>(1));
    let [waited, dropped] = [(); 2].map(|()| rig.stream.upload(host.clone(), rig.gpu(1)).unwrap());
    rig.sim().fail(Fault::call("cuEventSynchronize"));
    refused(waited.wait(), ErrorKind::Cuda, "cuEventSynchronize");
    drop(dropped);
    assert_eq!(Arc::strong_count(&host), 3);

    for also in ["cuEventSynchronize", "cuStreamSynchronize"] {
        rig.sim().fail(Fault::call(also));
        back.fill(0);
        let scoped = rig.stream.scope(|s| s.download(&gpu, &mut back).map(drop));
        refused(scoped, ErrorKind::Cuda, "cuEventSynchronize");
        assert_eq!(*back, [1, 2]);
    }
    rig.sim().clear_faults();
    let killed = rig.stream.scope(|s| {
        s.download(&gpu, &mut back)?;
        rig.sim().kill_contexts(700);
        Ok(())
    });
    refused(killed, ErrorKind::ContextLost, "700");
}

#[test]
fn timed_events_measure_the_work_between_them() {
    let rig = Rig::new();
    let start = rig.stream.record_timed().unwrap();
    rig.launch(&rig.stream, c"spin", 1, &[2_000_000]).unwrap();
    let end = rig.stream.record_timed().unwrap();
    assert!(end.elapsed_since(&start).unwrap() > Duration::ZERO);
    assert_eq!(start.elapsed_since(&end).unwrap(), Duration::ZERO);
    let untimed = rig.stream.record().unwrap();
    refused(
        untimed.elapsed_since(&start),
        ErrorKind::InvalidInput,
        "record_timed",
    );
}

#[test]
fn a_part_can_be_copied_as_another_type() {
    let rig = Rig::new();
    let bytes = std::sync::Arc::new(rig.pinned(&[9u8, 1, 0, 2, 0, 9]));
    let part = |range| Part::new(bytes.clone(), range).cast::<u16>();
    let (_, gpu) = rig
        .stream
        .upload(part(1..5), rig.gpu(2))
        .unwrap()
        .wait()
        .unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [1u16.to_le(), 2u16.to_le()]);
    refused(
        rig.stream.upload(part(0..5), gpu),
        ErrorKind::InvalidInput,
        "whole number of u16",
    );
    let units = part(0..2).cast::<()>();
    refused(
        rig.stream.upload(units, rig.gpu(2)),
        ErrorKind::InvalidInput,
        "whole number",
    );
}

#[test]
fn a_held_buffer_waits_for_the_streams_earlier_work() {
    let rig = Rig::new();
    let (host, gpu) = (rig.pinned(&[5u8]), rig.gpu(1));
    let held = rig.stalled(&rig.stream, || {
        let held = rig.stream.hold(gpu).unwrap();
        assert!(!held.is_done().unwrap());
        held
    });
    let (_, gpu) = rig.new_stream().upload(host, held).unwrap().wait().unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [5]);
}

#[test]
#[allow(unsafe_code)]
fn each_priority_is_above_the_one_before() {
    let rig = Rig::new();
    let level = |priority| {
        let (stream, mut level) = (Stream::with_priority(&rig.device, priority).unwrap(), 1);
        ok!(rig
            .device
            .driver()
            .cuStreamGetPriority(stream.as_raw(), &mut level));
        level
    };
    let levels = [Priority::Normal, Priority::High, Priority::Highest].map(level);
    assert!(matches!(levels, [0, -1, ..-1]), "{levels:?}");
}
