//! Small pieces that lie side by side on the host, and so cross the link by the copy engines.

use std::thread;

use pinmem::{AllocOptions, DeviceBuffer, Pieces, PinnedBuffer, Stream};

use crate::support::{Rig, assert_same, pattern, wipe};

const PIECE: usize = 8 << 10;

/// The pieces of `gpu`, last first.
fn backwards(gpu: &mut DeviceBuffer<u8>) -> Pieces<&mut DeviceBuffer<u8>> {
    let count = gpu.len() / PIECE;
    Pieces::blocks([gpu], PIECE, (0..count).rev())
}

#[track_caller]
fn round_trip(stream: &Stream, host: &mut [u8], gpu: &mut DeviceBuffer<u8>) {
    let data = host.to_vec();
    stream.upload_blocking(&*host, backwards(gpu)).unwrap();
    let reversed = Vec::from_iter(data.chunks(PIECE).rev()).concat();
    assert_same(&gpu.to_vec().unwrap(), &reversed);
    wipe(host);
    stream
        .download_blocking(backwards(gpu), &mut *host)
        .unwrap();
    assert_same(host, &data);
}

#[test]
fn more_than_a_bounce_buffer_arrives_from_any_alignment_and_across_sections() {
    let rig = Rig::new();
    for (bytes, skew) in [(9 << 20, 0), (256 << 10, 4), (256 << 10, 3)] {
        let sections = AllocOptions::new().in_pieces(2 << 20);
        let mut host = sections
            .copy_of(&rig.device, &pattern(bytes + skew, 1))
            .unwrap();
        round_trip(&rig.stream, &mut host[skew..], &mut rig.gpu(bytes));
    }
}

#[test]
fn only_long_runs_bounce_and_only_by_default() {
    let rig = Rig::simulated("");
    let (mut host, mut gpu) = (rig.host::<u8>(32 * PIECE), rig.gpu::<u8>(32 * PIECE));
    let engine_copies =
        || rig.sim().calls("cuMemcpyDtoHAsync") + rig.sim().calls("cuMemcpyBatchAsync");
    let fastest = backwards(&mut gpu).fastest();
    rig.stream.download_blocking(fastest, &mut host).unwrap();
    let scattered = Pieces::blocks([&mut host], PIECE, (0..32).rev());
    rig.stream.download_blocking(&gpu, scattered).unwrap();
    assert_eq!((engine_copies(), rig.sim().calls("cuLaunchKernel")), (0, 2));
    rig.stream
        .download_blocking(backwards(&mut gpu), &mut host)
        .unwrap();
    assert_eq!((engine_copies(), rig.sim().calls("cuLaunchKernel")), (1, 3));
}

#[test]
fn the_kernel_crosses_the_link_itself_where_nothing_can_bounce() {
    for (machine, fault) in [("", "fail=cuMemAlloc:2"), ("uva=0", "")] {
        let rig = Rig::simulated(machine);
        let (mut host, mut gpu) = (rig.pinned(&pattern(32 * PIECE, 2)), rig.gpu(32 * PIECE));
        rig.sim().set(fault);
        round_trip(&rig.stream, &mut host, &mut gpu);
    }
}

#[test]
fn threads_on_one_stream_or_many_do_not_meet_in_a_bounce_buffer() {
    let rig = &Rig::new();
    thread::scope(|threads| {
        for number in 0..4 {
            let stream = if number < 2 {
                rig.stream.clone()
            } else {
                rig.new_stream()
            };
            threads.spawn(move || {
                let mut gpu = rig.gpu(32 * PIECE);
                for round in 0..4 {
                    let data = pattern(gpu.len(), 4 * number + round);
                    round_trip(&stream, &mut rig.pinned(&data), &mut gpu);
                }
            });
        }
    });
}

#[test]
fn a_stalled_streams_bounce_buffer_is_not_given_to_another() {
    let rig = Rig::simulated("");
    let (other, data) = (rig.new_stream(), pattern(32 * PIECE, 3));
    let (mut host, mut gpu) = (rig.pinned(&pattern(data.len(), 4)), rig.gpu(data.len()));
    let (from, to): (_, PinnedBuffer<u8>) = (rig.uploaded(&data), rig.host(data.len()));
    let before = rig.sim().calls("cuMemAlloc");
    let stuck = rig.stalled(&rig.stream, || {
        let from = Pieces::blocks([from], PIECE, (0..32).rev());
        let stuck = rig.stream.download(from, to).unwrap();
        round_trip(&other, &mut host, &mut gpu);
        stuck
    });
    // A table and a bounce buffer for each stream, however many batches follow.
    round_trip(&other, &mut host, &mut gpu);
    assert_eq!(rig.sim().calls("cuMemAlloc") - before, 4);
    assert!(
        stuck
            .wait()
            .unwrap()
            .1
            .chunks(PIECE)
            .rev()
            .eq(data.chunks(PIECE))
    );
}

#[test]
fn one_bounce_buffer_serves_streams_that_take_turns_and_a_full_gpu_is_asked_once() {
    for (fault, streams) in [("", 6), ("fail=cuMemAlloc:2", 1)] {
        let rig = Rig::simulated("");
        let (host, mut gpu) = (rig.host::<u8>(16 * PIECE), rig.gpu::<u8>(16 * PIECE));
        // Each of these leaves a free table.
        let start = |_| {
            let to = Pieces::blocks([rig.gpu::<u8>(8)], 1, (0..8).rev());
            (rig.new_stream(), rig.host::<u8>(8), to)
        };
        let (ends, hold) = (
            Vec::from_iter((0..streams).map(start)),
            rig.sim().hold_all(),
        );
        let running = Vec::from_iter(
            ends.into_iter()
                .map(|(stream, from, to)| stream.upload(from, to)),
        );
        drop(hold);
        drop(running);
        rig.sim().set(fault);
        let before = rig.sim().calls("cuMemAlloc");
        for _ in 0..3 {
            rig.new_stream()
                .upload_blocking(&host, backwards(&mut gpu))
                .unwrap();
        }
        assert_eq!(rig.sim().calls("cuMemAlloc") - before, 1);
    }
}
