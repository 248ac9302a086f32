//! Copies whose ends are in pieces: their bytes, their refusals and the choice of method.

mod bounce;
mod foreign;
mod races;
mod rows;
mod tables;
mod within;

use std::ops::Range;

use pinmem::{
    AllocFlags, AllocOptions, DeviceBuffer, ErrorKind, Method, Pieces, RegisterOptions, Registered,
    Stager, Stream,
};

use crate::support::{Rig, assert_same, on_gpu, open, pattern, refused};

/// Simulated machines that each take another way through the choice of method.
const MACHINES: [&str; 7] = [
    "driver=12.7",
    "driver=11.8,uva=0",
    "host-pointer=0",
    "mapping=0",
    "fail=cuModuleLoadData:221",
    "fail=cuModuleLoadData:221,host-pointer=0",
    "register=0",
];

/// The kernel launches, batch calls and single uploads that `work` makes.
fn calls(rig: &Rig, work: impl FnOnce()) -> [u64; 3] {
    let names = [
        "cuLaunchKernel",
        "cuMemcpyBatchAsync",
        "cuMemcpyHtoDAsync_v2",
    ];
    let before = names.map(|name| rig.sim().calls(name));
    work();
    let [kernel, batch, single] = [0, 1, 2].map(|i| rig.sim().calls(names[i]) - before[i]);
    // Each launch uploads its table.
    [kernel, batch, single - kernel]
}

#[allow(unsafe_code)]
fn legacy_stream(rig: &Rig) -> Stream {
    // SAFETY: the default stream lives as long as its context.
    unsafe { Stream::adopt(&rig.device, std::ptr::null_mut()) }.unwrap()
}

/// Disjoint ranges of these lengths, in a random order and with gaps of every alignment.
fn place(rng: &mut fastrand::Rng, lens: &[usize], buffers: usize) -> Vec<(usize, Range<usize>)> {
    let mut order: Vec<_> = (0..lens.len()).collect();
    // Left in order and without gaps, neighbours merge.
    let tidy = rng.u8(..4) == 0;
    if !tidy {
        rng.shuffle(&mut order);
    }
    let (mut ranges, mut ends) = (vec![(0, 0..0); lens.len()], vec![0usize; buffers]);
    for index in order {
        let buffer = if tidy { 0 } else { rng.usize(..buffers) };
        let start = match tidy {
            true => ends[buffer],
            false => ends[buffer].next_multiple_of(16) + [0, 0, 4, rng.usize(..16)][rng.usize(..4)],
        };
        ends[buffer] = start + lens[index];
        ranges[index] = (buffer, start..ends[buffer]);
    }
    ranges
}

/// Copies random pieces up and down, between pinned, registered and pageable memory and two device
/// buffers. Every byte of every buffer is then compared with what plain slices give.
fn random_batches(rig: &Rig, stream: &Stream, rounds: u64) {
    for seed in 0..rounds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let most = if on_gpu() { 3000 } else { 60 };
        let mut len = || (rng.usize(..20_000) >> rng.u32(..14)) & [!0, !15][rng.usize(..2)];
        let mut lens: Vec<_> = (0..most).map(|_| len()).collect();
        lens.truncate(rng.usize(..=most));
        lens.extend([600_000, 40_001].iter().take(rng.usize(..3)));
        let size = lens.iter().sum::<usize>() + 32 * lens.len() + 1;
        let (on_host, on_gpu) = (place(&mut rng, &lens, 3), place(&mut rng, &lens, 2));

        let mut host_model = [1, 2, 3].map(|n| pattern(size, seed + n));
        let mut gpu_model = [4, 5].map(|n| pattern(size, seed + n));
        let mut gpu = gpu_model.each_ref().map(|data| rig.uploaded(data));
        let (mut pinned, mut pageable) = (rig.pinned(&host_model[0]), host_model[2].clone());
        let mut registered = Registered::new(&rig.device, host_model[1].clone())
            .map_err(|refusal| refusal.into_parts().1);
        let second = registered.as_deref_mut().unwrap_or_else(|vec| vec);
        let mut host = [&mut pinned[..], second, &mut pageable];

        let from = Pieces::ranges(host.iter().map(|h| &**h), on_host.clone());
        let to = Pieces::ranges(&mut gpu, on_gpu.clone());
        let to = if seed % 5 == 4 {
            to.copy_engines_only()
        } else {
            to
        };
        stream.upload_blocking(from, to).unwrap();
        for ((h, from), (g, to)) in on_host.iter().cloned().zip(on_gpu) {
            gpu_model[g][to].copy_from_slice(&host_model[h][from]);
        }
        for (gpu, model) in gpu.iter().zip(&gpu_model) {
            assert_same(&gpu.to_vec().unwrap(), model);
        }

        let elsewhere = place(&mut rng, &lens, 2);
        let from = Pieces::ranges(&gpu, elsewhere.clone());
        let to = Pieces::ranges(host.iter_mut().map(|h| &mut **h), on_host.clone());
        stream.download_blocking(from, to).unwrap();
        for ((h, to), (g, from)) in on_host.into_iter().zip(elsewhere) {
            host_model[h][to].copy_from_slice(&gpu_model[g][from]);
        }
        for (host, model) in host.iter().zip(&host_model) {
            assert_same(host, model);
        }
    }
}

#[test]
fn pieces_of_any_size_and_alignment_arrive_and_nothing_else_changes() {
    let rig = Rig::new();
    random_batches(&rig, &rig.stream, 20);
    random_batches(&rig, &legacy_stream(&rig), 5);
}

#[test]
fn they_arrive_on_every_kind_of_machine() {
    for settings in MACHINES {
        println!("on {settings}");
        let rig = Rig::simulated(settings);
        random_batches(&rig, &rig.stream, 5);
    }
}

/// While a warp downloads a long piece it already stores to its next one, of whatever kind that is.
#[test]
fn many_long_downloads_change_their_own_bytes_only() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(4));
    let kinds = [16 << 10, 16 << 10, 48 << 10, 20_000, 8192, 100, 1, 0];
    let lens = Vec::from_iter((0..300).map(|_| kinds[rng.usize(..kinds.len())]));
    let ranges = place(&mut rng, &lens, 1);
    let size = lens.iter().sum::<usize>() + 32 * lens.len();
    // Neither side has a zero, so that one stored in the wrong place or too late always shows.
    let data = Vec::from_iter(pattern(size, 1).iter().map(|byte| byte | 1));
    let mut model = vec![2; size];
    let (gpu, mut host) = (rig.uploaded(&data), rig.pinned(&model));
    let from = Pieces::ranges([&gpu], ranges.clone());
    let to = Pieces::ranges([&mut host], ranges.clone());
    rig.stream.download_blocking(from, to).unwrap();
    for (_, range) in ranges {
        model[range.clone()].copy_from_slice(&data[range]);
    }
    assert_same(&host, &model);
    if let Some(sim) = rig.machine.simulator() {
        assert_eq!(sim.calls("cuLaunchKernel"), 1);
    }
}

/// Uploads every other block of `len` bytes, `count` of them, so that none merge.
fn upload_blocks(rig: &Rig, stream: &Stream, len: usize, count: usize, engines: bool) -> [u64; 3] {
    let data = pattern(len * count, 1);
    let (host, mut gpu) = (rig.pinned(&data), rig.gpu::<u8>(2 * data.len()));
    let to = Pieces::blocks([&mut gpu], len, (0..count).map(|n| 2 * n));
    let to = if engines { to.copy_engines_only() } else { to };
    let made = calls(rig, || stream.upload_blocking(&host, to).unwrap());
    let all = gpu.to_vec().unwrap();
    assert_same(&Vec::from_iter(all.chunks(len).step_by(2)).concat(), &data);
    made
}

#[test]
fn the_method_suits_the_pieces_and_the_machine() {
    let rig = Rig::simulated("");
    let on = |rig: &Rig, len, count| upload_blocks(rig, &rig.stream, len, count, false);
    assert_eq!(on(&rig, 1024, 1), [0, 0, 1]);
    assert_eq!(on(&rig, 1024, 3), [0, 1, 0]);
    assert_eq!(on(&rig, 1 << 20, 8), [0, 1, 0]);
    assert_eq!(rig.sim().calls("cuModuleLoadData"), 0);
    assert_eq!(on(&rig, 1024, 50), [1, 0, 0]);
    assert_eq!(on(&rig, 16, 2500), [2, 0, 0]);
    assert_eq!(rig.sim().calls("cuModuleLoadData"), 1);
    assert_eq!(upload_blocks(&rig, &rig.stream, 1024, 50, true), [0, 2, 0]);
    let legacy = legacy_stream(&rig);
    assert_eq!(upload_blocks(&rig, &legacy, 1024, 50, true), [0, 0, 50]);

    assert_eq!(on(&Rig::simulated("mapping=0"), 1024, 50), [0, 2, 0]);
    assert_eq!(on(&Rig::simulated("driver=12.7"), 1 << 20, 3), [0, 1, 3]);
    assert_eq!(on(&Rig::simulated("host-pointer=0"), 1 << 20, 3), [0, 0, 3]);
    let rig = Rig::simulated("fail=cuModuleLoadData:218");
    assert_eq!([(); 2].map(|()| on(&rig, 1024, 50)), [[0, 2, 0]; 2]);
    assert_eq!(rig.sim().calls("cuModuleLoadData"), 1);
}

#[test]
fn batch_calls_are_short_and_ask_for_the_copy_engines() {
    // This driver counts a batch call that does not ask as a kernel launch.
    let rig = Rig::simulated("driver=13.1");
    assert_eq!(upload_blocks(&rig, &rig.stream, 64, 320, true), [0, 10, 0]);
}

#[test]
fn more_copies_than_one_driver_call_survives_are_spread_over_several() {
    let rig = Rig::new();
    let data = pattern(60_000, 2);
    let (host, mut gpu) = (rig.pinned(&data), rig.gpu::<u8>(data.len()));
    let backwards = Pieces::blocks([&mut gpu], 1, (0..data.len()).rev());
    let copied = rig
        .stream
        .upload_blocking(&host, backwards.copy_engines_only());
    copied.unwrap();
    assert!(gpu.to_vec().unwrap().iter().rev().eq(&data));
}

#[test]
fn neighbours_merge_within_one_allocation_only() {
    let rig = Rig::simulated("");
    let data = pattern(64 * 512, 3);
    let host = rig.pinned(&data).into_chunks(512).unwrap();
    let mut gpu = rig.gpu::<u8>(data.len()).into_chunks(512).unwrap();
    let upload = || (rig.stream).upload_blocking(Pieces::new(&host), Pieces::new(&mut gpu));
    assert_eq!(calls(&rig, || { upload }().unwrap()), [0, 0, 1]);

    // In two layers, blocks with consecutive numbers make one copy for each layer.
    let layers = [(); 2].map(|()| rig.pinned(&data));
    let mut on_gpu = [(); 2].map(|()| rig.gpu::<u8>(data.len()));
    let from = Pieces::blocks(&layers, 512, 0..32);
    let to = Pieces::blocks(&mut on_gpu, 512, 32..64).copy_engines_only();
    rig.sim().set("driver=12.7");
    let made = calls(&rig, || rig.stream.upload_blocking(from, to).unwrap());
    assert_eq!(made[2], 2);
    assert_same(&on_gpu[1].to_vec().unwrap()[32 * 512..], &data[..32 * 512]);
}

/// CUDA packs small allocations end to end, and refuses a copy that runs from one into the next.
#[test]
fn separate_allocations_that_touch_are_copied_separately() {
    let (rig, data) = (Rig::new(), pattern(4 * 512, 4));
    let host: Vec<_> = data.chunks(512).map(|part| rig.pinned(part)).collect();
    let mut gpu: Vec<_> = (0..4).map(|_| rig.gpu::<u8>(512)).collect();
    let (whole_host, mut whole_gpu) = (rig.pinned(&data), rig.gpu::<u8>(data.len()));
    let stream = &rig.stream;
    stream
        .upload_blocking(Pieces::new(&host), &mut whole_gpu)
        .unwrap();
    stream
        .upload_blocking(&whole_host, Pieces::new(&mut gpu))
        .unwrap();
    assert_same(&whole_gpu.to_vec().unwrap(), &data);
    let parts: Vec<_> = gpu.iter().map(|part| part.to_vec().unwrap()).collect();
    assert_same(&parts.concat(), &data);
}

#[test]
fn a_piece_can_cross_from_one_registration_into_the_next() {
    let (rig, data) = (Rig::new(), pattern(1 << 16, 5));
    let (mut gpu, options) = (rig.gpu::<u8>(data.len()), RegisterOptions::new());
    let copied = options.with_read_only_slice(&rig.device, &data[..20_000], |_| {
        options.with_read_only_slice(&rig.device, &data[20_000..50_000], |_| {
            rig.stream.upload_blocking(Pieces::new([&data]), &mut gpu)
        })
    });
    copied.unwrap();
    assert_same(&gpu.to_vec().unwrap(), &data);
}

#[test]
fn memory_that_is_pinned_but_not_mapped_or_write_combined_works() {
    for rig in [Rig::new(), Rig::simulated("uva=0")] {
        let data = pattern(32 * 64, 6);
        let unmapped = AllocOptions::new().flags(AllocFlags::empty());
        let host = unmapped.method(Method::Pages).copy_of(&rig.device, &data);
        let mut combined = unmapped.write_combined(&rig.device, data.len()).unwrap();
        let mut gpu = rig.gpu::<u8>(data.len());
        let backwards = || (0..32).rev();
        let to = Pieces::blocks([&mut gpu], 64, backwards());
        rig.stream.upload_blocking(&host.unwrap(), to).unwrap();
        let from = Pieces::blocks([&gpu], 64, backwards());
        rig.stream.download_blocking(from, &mut combined).unwrap();
        assert_same(&combined.read_slowly(), &data);
    }
}

#[test]
fn a_bad_piece_is_named_before_anything_starts_and_the_buffers_come_back() {
    let rig = Rig::new();
    let (mut host, mut gpu) = (rig.pinned(&[1u8; 8]), rig.gpu::<u8>(8));
    type Make = fn(DeviceBuffer<u8>) -> Pieces<DeviceBuffer<u8>>;
    #[allow(clippy::reversed_empty_ranges)]
    let cases: [(Make, _, _); 9] = [
        (
            |g| Pieces::blocks([g], 2, [0, 1, 4, 2]),
            Some(2),
            "no block 4",
        ),
        (
            |g| Pieces::blocks([g], 2, [0, usize::MAX]),
            Some(1),
            "no block",
        ),
        (
            |g| Pieces::blocks([g], 3, [2]),
            Some(0),
            "has 2 whole blocks",
        ),
        (
            |g| Pieces::blocks([g], 2, [3, 1, 0, 1]),
            Some(3),
            "overlaps piece 1",
        ),
        (
            |g| Pieces::blocks([g], 0, [0]),
            None,
            "at least one element",
        ),
        (
            |g| Pieces::ranges([g], [(0, 0..4), (0, 5..9)]),
            Some(1),
            "5..9",
        ),
        (|g| Pieces::ranges([g], [(0, 4..2)]), Some(0), "4..2"),
        (
            |g| Pieces::ranges([g], [(0, 0..4), (1, 0..4)]),
            Some(1),
            "no buffer 1",
        ),
        (
            |g| Pieces::ranges([g], [(0, 3..7), (0, 0..4)]),
            Some(1),
            "overlaps piece 0",
        ),
    ];
    for (make, piece, words) in cases {
        let (error, ends) = rig.stream.upload(host, make(gpu)).unwrap_err().into_parts();
        let error = refused(Err::<(), _>(error), ErrorKind::InvalidInput, words);
        assert_eq!(error.piece(), piece, "{error}");
        (host, gpu) = (ends.0, ends.1.into_inner().remove(0));
    }
    let short = Pieces::blocks([&mut gpu], 2, [0, 1, 2]).fill(9);
    let copied = rig.stream.upload_blocking(&host, short);
    refused(copied, ErrorKind::LengthMismatch, "8 elements in all");
    assert_eq!(gpu.to_vec().unwrap(), [0; 8]);

    // A source may repeat itself, and may not have a fill.
    let twice = Pieces::blocks([&host], 4, [1, 1]);
    rig.stream.upload_blocking(twice, &mut gpu).unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [1; 8]);
    let copied = rig
        .stream
        .download_blocking(Pieces::new([&mut gpu]).fill(0), &mut host);
    refused(copied, ErrorKind::InvalidInput, "only a destination");
}

#[test]
fn a_piece_of_another_gpu_is_named() {
    let rig = Rig::simulated("gpus=2");
    let other = DeviceBuffer::zeroed(&open(&rig.machine, 1), 1).unwrap();
    let gpu = Pieces::new([rig.gpu::<u8>(1), other]);
    let error = refused(
        rig.stream.upload(&[1, 2], gpu),
        ErrorKind::WrongDevice,
        "GPU 1",
    );
    assert_eq!(error.piece(), Some(1));
}

/// Lending or narrowing them does not compile, which `pinmem/src/misuse.rs` checks.
#[test]
fn a_stager_takes_pieces() {
    let rig = Rig::new();
    let (mut gpu, mut stager) = (rig.gpu::<u8>(4), Stager::new(&rig.device));
    let blocks = Pieces::blocks([&mut gpu], 1, [2, 0]).fill(9);
    stager.upload(&rig.stream, &[1, 2], blocks).unwrap();
    assert_eq!(gpu.to_vec().unwrap(), [2, 9, 1, 9]);
}

#[test]
fn no_pieces_and_no_bytes_are_fine() {
    let rig = Rig::new();
    let none = Pieces::new(Vec::<DeviceBuffer<u8>>::new());
    assert!(
        rig.stream
            .upload(&[], none)
            .unwrap()
            .wait()
            .unwrap()
            .1
            .is_empty()
    );
    let units = Pieces::blocks([rig.gpu::<()>(10)], 2, [4, 0]).fill(());
    let (_, units) = rig.stream.upload(&[(); 4], units).unwrap().wait().unwrap();
    assert_eq!(units[0].len(), 10);
}

#[test]
fn a_count_of_pieces_that_has_wrapped_is_refused() {
    let rig = Rig::new();
    let (host, mut gpu) = (rig.host::<u8>(8), rig.gpu::<u8>(8));
    let too_many = |copied| {
        refused(
            copied,
            ErrorKind::InvalidInput,
            "more than 4294967295 pieces",
        )
    };
    for count in [usize::MAX, 1 << 60] {
        let blocks = Pieces::blocks([&mut gpu], 1, 0..count);
        too_many(rig.stream.upload_blocking(&host, blocks));
        let ranges = Pieces::ranges([&host], (0..count).map(|n| (0, n..n + 1)));
        too_many(rig.stream.upload_blocking(ranges, &mut gpu));
        let buffers = Pieces::new(std::iter::repeat_n(&host, count));
        too_many(rig.stream.upload_blocking(buffers, &mut gpu));
        let told_late = Pieces::blocks([&mut gpu], 1, [count].into_iter().flat_map(|n| 0..n));
        too_many(rig.stream.upload_blocking(&host, told_late));
    }
}
