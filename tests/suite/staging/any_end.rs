//! Plans whose ends are files, host memory and device memory of any shape.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinmem::{
    AnyDest, AnySource, ErrorKind, FileRange, Part, Pieces, Rows, Stager, StagerOptions,
    StagingPlan,
};

use super::direct::on_disk;
use super::{MIB, assert_settled, contents, small};
use crate::faults::intercept::{self, Answer, intercepting};
use crate::support::{Rig, assert_same, file_of, pattern, race_size, refused, wipe};

const BUFFER: usize = 2 * MIB;

/// Some bytes of a buffer of [`BUFFER`] bytes.
#[derive(Clone, Debug)]
enum Pick {
    Range(usize),
    Rows {
        start: usize,
        width: usize,
        pitch: usize,
    },
    Blocks {
        len: usize,
        numbers: Vec<usize>,
    },
}

impl Pick {
    /// One of `count` times `unit` bytes.
    fn random(rng: &mut fastrand::Rng, unit: usize, count: usize) -> Self {
        match rng.u8(..3) {
            0 => Self::Range(rng.usize(..=BUFFER - unit * count)),
            1 => {
                let pitch = unit + (rng.usize(..=BUFFER / count - unit) >> rng.u32(..8));
                let start = rng.usize(..=BUFFER - pitch * count);
                Self::Rows {
                    start,
                    width: unit,
                    pitch,
                }
            }
            _ => {
                let mut numbers = Vec::from_iter(0..(BUFFER / unit).min(4 * count));
                rng.shuffle(&mut numbers);
                numbers.truncate(count);
                Self::Blocks { len: unit, numbers }
            }
        }
    }

    /// Where each of its `count` runs of `unit` bytes starts.
    fn starts(&self, unit: usize, count: usize) -> Vec<usize> {
        match self {
            Self::Range(start) => (0..count).map(|n| start + n * unit).collect(),
            Self::Rows { start, pitch, .. } => (0..count).map(|n| start + n * pitch).collect(),
            Self::Blocks { numbers, .. } => numbers.iter().map(|n| n * unit).collect(),
        }
    }
}

/// Evaluates `$body` with `$end` as the endpoint that picks `$bytes` from `$buffer`.
macro_rules! picked {
    ($pick:expr, $buffer:expr, $bytes:expr, |$end:ident| $body:expr) => {
        match $pick.clone() {
            Pick::Range(start) => {
                let $end = Part::new($buffer, start..start + $bytes);
                $body
            }
            Pick::Rows {
                start,
                width,
                pitch,
            } => {
                let rows = Part::new($buffer, start..start + $bytes / width * pitch);
                let $end = Rows::new(rows, width, pitch);
                $body
            }
            Pick::Blocks { len, numbers } => {
                let $end = Pieces::blocks([$buffer], len, numbers);
                $body
            }
        }
    };
}

/// Adds a copy of random bytes of `data` to the plan, and gives what a zeroed `dest` will then hold.
fn add<'a>(
    (plan, rng): (&mut StagingPlan<'a>, &mut fastrand::Rng),
    data: &[u8],
    source: impl AnySource<Item = u8> + 'a,
    dest: impl AnyDest<Item = u8> + 'a,
) -> Vec<u8> {
    let unit = 1 + (rng.usize(..200_000) >> rng.u32(..18));
    let count = rng.usize(1..=(BUFFER / 2 / unit).min(300));
    let [from, to] = [(); 2].map(|()| Pick::random(rng, unit, count));
    picked!(from, source, unit * count, |source| {
        picked!(to, dest, unit * count, |dest| plan.copy(source, dest))
    });
    let mut expected = vec![0; BUFFER];
    for (from, to) in from
        .starts(unit, count)
        .into_iter()
        .zip(to.starts(unit, count))
    {
        expected[to..to + unit].copy_from_slice(&data[from..from + unit]);
    }
    expected
}

#[test]
fn every_kind_and_shape_of_end_reaches_every_other() {
    let (rig, data) = (Rig::new(), pattern(BUFFER, 1));
    let (gpu, pinned) = (rig.uploaded(&data), rig.pinned(&data));
    let mut rng = fastrand::Rng::with_seed(19);
    for round in 0..24 {
        let mut options = File::options();
        options.read(true).write(true);
        if round % 4 == 3 {
            options.custom_flags(libc::O_DIRECT);
        }
        let (_named, input) = on_disk(&data, &options);
        let outputs = [(); 2].map(|()| on_disk(&vec![0; BUFFER], &options));
        let mut gpus = [(); 3].map(|()| rig.gpu::<u8>(BUFFER));
        let mut hosts = [(); 3].map(|()| vec![0u8; BUFFER]);
        let ([gpu_a, gpu_b, gpu_c], [host_a, host_b, host_c]) = (&mut gpus, &mut hosts);
        let range = |file| FileRange::new(file, 0, BUFFER);

        let (mut plan, rng) = (StagingPlan::new(), &mut rng);
        let expected = [
            add((&mut plan, rng), &data, range(&input), gpu_a),
            add((&mut plan, rng), &data, range(&input), host_a),
            add((&mut plan, rng), &data, &pinned, gpu_b),
            add((&mut plan, rng), &data, &data, host_b),
            add((&mut plan, rng), &data, &gpu, gpu_c),
            add((&mut plan, rng), &data, &gpu, host_c),
            add((&mut plan, rng), &data, &gpu, range(&outputs[0].1)),
            add((&mut plan, rng), &data, &data, range(&outputs[1].1)),
        ];
        let stagers = [small(), StagerOptions::new(), small().max_bytes(64 << 10)];
        let stager = stagers.into_iter().nth(round % 3).unwrap();
        stager
            .build(&rig.device)
            .unwrap()
            .run(&rig.stream, plan)
            .unwrap();

        let [gpu_a, gpu_b, gpu_c] = gpus.map(|gpu| gpu.to_vec().unwrap());
        let [file_a, file_b] = outputs.map(|(named, _)| std::fs::read(named).unwrap());
        let [host_a, host_b, host_c] = hosts;
        let found = [gpu_a, host_a, gpu_b, host_b, gpu_c, host_c, file_a, file_b];
        for (piece, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert!(found == expected, "piece {piece} of round {round}");
        }
    }
}

#[test]
fn host_and_device_memory_take_turns_in_one_file() {
    let (rig, data) = (Rig::new(), pattern(2 * MIB, 2));
    let (file, gpu) = (file_of(&[]), rig.uploaded(&data));
    let mut back = rig.host::<u8>(data.len());
    let told = std::sync::Arc::new(AtomicUsize::new(0));
    let done = told.clone();
    let options = small().on_progress(move |progress| done.store(progress.done, Relaxed));
    let (mut stager, mut plan) = (options.build(&rig.device).unwrap(), StagingPlan::new());
    for (turn, start) in (0..data.len()).step_by(50_001).enumerate() {
        let range = start..data.len().min(start + 50_001);
        let to = FileRange::new(&file, start as u64, range.len());
        match turn % 2 {
            0 => plan.copy(gpu.slice(range).unwrap(), to),
            _ => plan.copy(&data[range], to),
        };
    }
    plan.copy(FileRange::new(&file, 0, data.len()), &mut back);
    stager.run(&rig.stream, plan).unwrap();
    assert_same(&back, &data);
    assert_eq!(told.load(Relaxed), 2 * data.len());
}

/// Rows that are read with their gaps, through a mapping, and one by one.
const ROWS: [(usize, usize); 3] = [(24, 100), (1000, 9000), (40_000, 50_000)];

fn columns(data: &[u8], width: usize, pitch: usize) -> Vec<u8> {
    let rows = data.chunks(pitch).map(|row| &row[..width.min(row.len())]);
    rows.collect::<Vec<_>>().concat()
}

#[test]
fn rows_of_a_file_that_was_cut_short_arrive_up_to_the_cut() {
    let rig = Rig::new();
    let mut stager = small().build(&rig.device).unwrap();
    for (width, pitch) in ROWS {
        let data = pattern(4_500_000, 3);
        let bytes = data.len() / pitch * width;
        // The first cut is in the last row, where a mapping would go on with zeros.
        for cut in [data.len() - pitch + width - 1, 2_250_000 + 7, 0] {
            let (file, expected) = (file_of(&data[..cut]), columns(&data[..cut], width, pitch));
            let rows = || Rows::new(FileRange::new(&file, 0, data.len()), width, pitch);
            let (mut gpu, mut host) = (rig.gpu::<u8>(bytes), vec![0u8; bytes]);
            for to_gpu in [true, false] {
                let mut plan = StagingPlan::new();
                match to_gpu {
                    true => plan.copy(rows(), &mut gpu),
                    false => plan.copy(rows(), &mut host),
                };
                let error = refused(stager.run(&rig.stream, plan), ErrorKind::Io, "input ends");
                assert_eq!(
                    (error.piece(), error.offset()),
                    (Some(0), Some(expected.len()))
                );
            }
            assert_same(&gpu.to_vec().unwrap()[..expected.len()], &expected);
            assert_same(&host[..expected.len()], &expected);
        }
    }
    assert_settled(&rig, &mut stager);
}

#[test]
fn a_file_that_is_cut_short_under_its_mapping_gives_an_error() {
    let (rig, (width, pitch)) = (Rig::new(), ROWS[1]);
    let data = pattern(300 * pitch, 4);
    // Pages that are gone, and then only the end of the last one.
    for cut in [200 * pitch + 5, data.len() - pitch + width - 1] {
        let file = file_of(&data);
        let cutter = file.try_clone().unwrap();
        let options = StagerOptions::new().threads(1).max_bytes(16 << 10);
        let options = options.on_progress(move |_| cutter.set_len(cut as u64).unwrap());
        let (mut gpu, mut plan) = (rig.gpu::<u8>(300 * width), StagingPlan::new());
        plan.copy(
            Rows::new(FileRange::new(&file, 0, data.len()), width, pitch),
            &mut gpu,
        );
        let run = options.build(&rig.device).unwrap().run(&rig.stream, plan);
        let expected = columns(&data[..cut], width, pitch);
        assert_eq!(
            refused(run, ErrorKind::Io, "input ends").offset(),
            Some(expected.len())
        );
        assert_same(&gpu.to_vec().unwrap()[..expected.len()], &expected);
    }
}

#[test]
fn short_rows_take_few_calls_and_still_arrive_where_a_sandbox_forbids_one() {
    if !intercept::is_possible() {
        return;
    }
    let rig = Rig::new();
    for ((width, pitch), allowed) in [(ROWS[0], true), (ROWS[1], true), (ROWS[1], false)] {
        let data = pattern(1000 * pitch, 5);
        let (file, mut host, mut reads) = (file_of(&data), vec![0u8; 1000 * width], 0);
        let answer = |call, _| match call {
            libc::SYS_process_vm_writev if !allowed => Answer::Fail(libc::EPERM),
            _ => {
                reads += 1;
                Answer::Proceed
            }
        };
        intercepting(
            &[libc::SYS_pread64, libc::SYS_process_vm_writev],
            answer,
            || {
                let mut plan = StagingPlan::new();
                plan.copy(
                    Rows::new(FileRange::new(&file, 0, data.len()), width, pitch),
                    &mut host,
                );
                small()
                    .build(&rig.device)
                    .unwrap()
                    .run(&rig.stream, plan)
                    .unwrap();
            },
        );
        assert_same(&host, &columns(&data, width, pitch));
        assert_eq!(reads < 100, allowed, "{reads} calls");
    }
}

#[test]
fn host_memory_that_is_in_flight_is_waited_for() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 6));
    let (mut stager, other) = (Stager::new(&rig.device), rig.new_stream());
    let (gpu, host, file) = (rig.uploaded(&data), rig.host(data.len()), file_of(&[]));
    let range = FileRange::new(&file, 0, data.len());
    let mut run = |plan| stager.run(&rig.stream, plan).unwrap();

    rig.delay(&other);
    let (gpu, host) = other.download(gpu, host).unwrap().split();
    let mut plan = StagingPlan::new();
    plan.copy(host, range);
    run(plan);
    assert_same(&contents(&file), &data);

    let (mut host, fresh) = (rig.pinned(&data), rig.gpu(data.len()));
    let mut zeros = data.clone();
    wipe(&mut zeros);
    file.write_all_at(&zeros, 0).unwrap();
    let fresh = other.scope(|s| {
        rig.delay(&other);
        let (host, fresh) = s.upload(&mut host, fresh)?.split();
        let mut plan = StagingPlan::new();
        plan.copy(range, host);
        Stager::new(&rig.device).run(&rig.stream, plan)?;
        fresh.wait()
    });
    assert_same(&fresh.unwrap().to_vec().unwrap(), &data);
    assert_same(&host, &zeros);
    drop(gpu);
}

#[test]
fn blocks_of_a_file_must_not_overlap_and_nothing_is_filled_before_that_is_known() {
    let rig = Rig::new();
    let (file, gpu) = (file_of(&[]), rig.uploaded(&[1u8; 8]));
    let (slots, mut padded) = (FileRange::new(&file, 0, 100), rig.gpu::<u8>(9));
    let mut plan = StagingPlan::new();
    plan.copy(&gpu, Rows::new(&mut padded, 4, 5).fill(7))
        .copy(&gpu, Pieces::blocks([slots], 4, [9, 2]))
        .copy(&[2u8; 8], Rows::new(Part::new(slots, ..80), 1, 10));
    let run = Stager::new(&rig.device).run(&rig.stream, plan);
    let error = refused(run, ErrorKind::InvalidInput, "overlaps piece 1 at byte 10");
    assert_eq!((error.piece(), error.offset()), (Some(2), None));
    assert_eq!(
        (contents(&file), padded.to_vec().unwrap()),
        (vec![], vec![0; 9])
    );
}

#[test]
fn an_error_tells_a_plans_piece_from_those_within_it_and_says_how_to_open_the_file() {
    let (rig, file) = (Rig::new(), tempfile::NamedTempFile::new().unwrap());
    let read_only = std::fs::File::open(&file).unwrap();
    let (mut stager, slots) = (Stager::new(&rig.device), FileRange::new(&read_only, 0, 8));
    let mut write = |to| {
        let mut plan = StagingPlan::new();
        plan.copy(&[1u8; 8], to);
        stager.run(&rig.stream, plan)
    };
    let beyond = write(Pieces::blocks([slots], 4, [0, 2]));
    refused(beyond, ErrorKind::InvalidInput, "piece 0: its piece 1: ");
    let twice = write(Pieces::blocks([slots, slots], 4, [1]));
    refused(twice, ErrorKind::InvalidInput, "byte 4 of its file twice");
    let unwritable = write(Pieces::new([slots]));
    refused(unwritable, ErrorKind::Io, "with `write(true)`");
}

#[test]
fn a_file_range_beyond_all_sizes_is_an_error() {
    let (rig, file) = (Rig::new(), file_of(&[1; 64]));
    let mut stager = Stager::new(&rig.device);
    for (offset, len, kind) in [
        (0, usize::MAX, ErrorKind::InvalidInput),
        (u64::MAX - 9, 16, ErrorKind::Io),
        (1 << 63, 16, ErrorKind::Io),
    ] {
        let (mut host, mut plan) = ([0u32; 4], StagingPlan::new());
        plan.copy(
            Rows::new(FileRange::new(&file, offset, len), 1, 4),
            &mut host,
        );
        refused(stager.run(&rig.stream, plan), kind, "piece 0");
    }
}

#[test]
fn thousands_of_small_buffers_go_as_batches() {
    let (rig, data) = (Rig::simulated(""), pattern(2000 * 100, 7));
    let (file, mut buffers) = (
        file_of(&data),
        Vec::from_iter((0..2000).map(|_| rig.gpu::<u8>(100))),
    );
    let (before, mut plan) = (rig.sim().calls("cuMemcpyHtoDAsync"), StagingPlan::new());
    for (number, buffer) in buffers.iter_mut().enumerate() {
        plan.upload_file(&file, 100 * number as u64, buffer);
    }
    Stager::new(&rig.device).run(&rig.stream, plan).unwrap();
    assert!(rig.sim().calls("cuMemcpyHtoDAsync") - before < 10);
    let arrived = Vec::from_iter(buffers.iter().flat_map(|it| it.to_vec().unwrap()));
    assert_same(&arrived, &data);
}
