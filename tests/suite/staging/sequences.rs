//! Seeded sequences of calls on one stager, whose ring, cursor and threads outlast each call.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use cuda_sim::Fault;
use fastrand::Rng;
use pinmem::{ErrorKind, Stager, StagerOptions, StagingPlan};

use super::MIB;
use super::direct::on_disk;
use crate::support::{Rig, assert_same, pattern};

/// One range to move. Its host end starts `at` bytes into memory or a file of its own.
#[derive(Debug)]
struct Piece {
    upload: bool,
    len: usize,
    at: usize,
    /// The flags that the file is opened with, or `None` for memory.
    file: Option<i32>,
    /// How many bytes the source has, which for a file may be too few.
    there: usize,
}

impl Piece {
    fn new(rng: &mut Rng, upload: bool, most: usize) -> Self {
        let len = rng.usize(..=most) >> [0, 0, 0, 3, 9, 20][rng.usize(..6)];
        let file = [None, None, Some(0), Some(0), Some(libc::O_DIRECT)][rng.usize(..5)];
        let is_short = upload && file.is_some() && rng.u8(..6) == 0;
        Self {
            upload,
            len,
            at: rng.usize(..5000),
            file,
            there: if is_short { rng.usize(..=len) } else { len },
        }
    }
}

/// Runs a random plan, perhaps with a failing CUDA call, and checks all that it says has arrived.
fn run_plan(rig: &Rig, stager: &mut Stager, rng: &mut Rng, most: usize) {
    let (count, mut upload) = (rng.usize(1..5), rng.bool());
    let pieces = Vec::from_iter((0..count).map(|_| {
        upload ^= rng.u8(..3) == 0;
        Piece::new(rng, upload, most / count)
    }));
    let mut hosts = Vec::from_iter(
        pieces
            .iter()
            .map(|it| pattern(it.at + it.there, rng.u64(..))),
    );
    let files = pieces.iter().zip(&hosts);
    let files = Vec::from_iter(files.map(|(it, host)| {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(it.file?);
        Some(on_disk(host, &options))
    }));
    let on_gpu = pattern(pieces.iter().map(|it| it.len).sum(), rng.u64(..));
    let (mut gpu, hosts_before) = (rig.uploaded(&on_gpu), hosts.clone());

    let (mut plan, mut rest) = (StagingPlan::new(), gpu.slice_mut(..).unwrap());
    for ((piece, host), file) in pieces.iter().zip(&mut hosts).zip(&files) {
        let device;
        (device, rest) = rest.split_at(piece.len).unwrap();
        match (piece.upload, file) {
            (true, None) => plan.upload(&host[piece.at..], device),
            (false, None) => plan.download(device, &mut host[piece.at..]),
            (true, Some((_, file))) => plan.upload_file(file, piece.at as u64, device),
            (false, Some((_, file))) => plan.download_file(device, file, piece.at as u64),
        };
    }
    let calls = ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuEventRecord"];
    let (call, nth) = (calls.get(rng.usize(..9)), rng.u64(1..12));
    call.inspect(|call| rig.sim().fail(Fault::call(call).nth(nth)));
    eprintln!("{pieces:?}, failing {call:?} {nth}");
    let error = stager.run(&rig.stream, plan).err();
    let fired = !rig.sim().fired().is_empty();
    rig.sim().clear_faults();
    assert_eq!(rig.sim().pending(), 0);

    let short = pieces.iter().position(|it| it.there < it.len);
    let input_ends = short.map_or((count, 0), |index| (index, pieces[index].there));
    let reached = match &error {
        Some(error) => (error.piece().unwrap(), error.offset().unwrap()),
        None => (count, 0),
    };
    match &error {
        Some(error) if error.kind() == ErrorKind::Cuda => assert!(fired && reached <= input_ends),
        Some(error) => assert_eq!((error.kind(), reached), (ErrorKind::Io, input_ends)),
        None => assert!(!fired && short.is_none()),
    }

    let (now_on_gpu, mut start) = (gpu.to_vec().unwrap(), 0);
    for (index, piece) in pieces.iter().enumerate().take(reached.0 + 1) {
        let arrived = if index < reached.0 {
            piece.len
        } else {
            reached.1
        };
        let (device, host) = (start..start + arrived, piece.at..piece.at + arrived);
        if piece.upload {
            assert_same(&now_on_gpu[device], &hosts_before[index][host]);
        } else {
            if let Some((named, _)) = &files[index] {
                hosts[index] = std::fs::read(named).unwrap();
            }
            assert_same(&hosts[index][host], &on_gpu[device]);
            assert_same(&hosts[index][..piece.at], &hosts_before[index][..piece.at]);
        }
        start += piece.len;
    }
}

/// A reader and a writer use the ring and the cursor too, but are no part of any plan.
fn round_trip(rig: &Rig, stager: &mut Stager, data: &[u8]) {
    let (mut gpu, mut back) = (rig.gpu::<u8>(data.len()), Vec::new());
    stager.upload_reader(&rig.stream, data, &mut gpu).unwrap();
    let result = stager.download_writer(&rig.stream, &gpu, &mut back);
    result.unwrap();
    assert_same(&back, data);
}

fn sequence(seed: u64, (threads, ring): (usize, usize), most: usize, steps: usize) {
    let (rig, mut rng) = (Rig::simulated(""), Rng::with_seed(seed));
    let options = StagerOptions::new().threads(threads).max_bytes(ring);
    let mut stager = options.build(&rig.device).unwrap();
    eprintln!("seed {seed}, {stager:?}");
    for _ in 0..steps {
        if rng.u8(..5) == 0 {
            let data = pattern(rng.usize(..2 * ring).min(most), rng.u64(..));
            round_trip(&rig, &mut stager, &data);
        } else {
            run_plan(&rig, &mut stager, &mut rng, most);
        }
    }
}

#[test]
fn mixed_and_failing_calls_leave_nothing_behind_for_the_next() {
    sequence(1, (1, 8 << 10), 50_000, 20);
    sequence(2, (2, 45_000), 200_000, 20);
    sequence(3, (3, 700_001), 2 * MIB, 20);
    // Only an upload of over four rings on five threads or more changes its stores part-way.
    sequence(4, (16, 700_001), 12 * MIB, 50);
}
