//! The memory that the copy kernel's tables take.

use std::thread;

use pinmem::{Pieces, Stream};

use crate::support::{Machine, Rig, eventually, pattern};

const TABLE: u64 = 768 << 10;

#[test]
fn tables_are_reused_once_their_launch_has_ended() {
    let rig = Rig::simulated("");
    let (host, mut gpu) = (rig.host::<u8>(64), rig.gpu::<u8>(64));
    let allocations = || rig.sim().calls("cuMemAlloc_v2");
    let before = allocations();
    for _ in 0..10 {
        let backwards = Pieces::blocks([&mut gpu], 4, (0..16).rev());
        rig.stream.upload_blocking(&host, backwards).unwrap();
    }
    assert_eq!(allocations(), before + 1);
}

#[test]
fn a_gpu_with_no_room_for_a_table_still_takes_batches() {
    for settings in ["", "uva=0"] {
        let (rig, data) = (Rig::simulated(settings), pattern(64, 7));
        let (host, mut gpu) = (rig.pinned(&data), rig.gpu::<u8>(64));
        rig.sim().set("fail=cuMemAlloc:2");
        let backwards = Pieces::blocks([&mut gpu], 1, (0..64).rev());
        rig.stream.upload_blocking(&host, backwards).unwrap();
        assert!(gpu.to_vec().unwrap().iter().rev().eq(&data));
        assert_eq!(rig.sim().calls("cuLaunchKernel"), 1);
    }
}

/// Starts an upload of `count` single bytes, and does not wait for it.
fn start_batch(rig: &Rig, stream: &Stream, count: usize) -> impl Sized + use<> {
    let (host, gpu) = (rig.host::<u8>(count), rig.gpu::<u8>(count));
    stream
        .upload(host, Pieces::blocks([gpu], 1, (0..count).rev()))
        .unwrap()
}

#[test]
fn a_busy_stream_makes_neither_itself_nor_others_take_more_tables() {
    let rig = Rig::simulated("");
    let (busy, host, mut gpu) = (rig.new_stream(), rig.host::<u8>(8), rig.gpu::<u8>(8));
    let before = rig.sim().pinned_bytes();
    let _stuck = rig.stalled(&busy, || {
        let round = |_| {
            let backwards = Pieces::blocks([&mut gpu], 1, (0..8).rev());
            rig.stream.upload_blocking(&host, backwards).unwrap();
            start_batch(&rig, &busy, 8)
        };
        Vec::from_iter((0..200).map(round))
    });
    assert!(rig.sim().pinned_bytes() - before <= 2 * TABLE + 200 * 8);
}

#[test]
fn a_stream_that_falls_far_behind_holds_up_its_caller_and_takes_no_more() {
    const PIECES: usize = 700_000;
    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let (hold, before) = (
        rig.sim().hold(rig.stream.as_raw()),
        rig.sim().pinned_bytes(),
    );
    thread::scope(|threads| {
        let caller = threads.spawn(|| drop(start_batch(&rig, &rig.stream, PIECES)));
        eventually("the caller waits", || {
            rig.sim().calls("cuEventQuery") > 2000
        });
        let tables = rig.sim().pinned_bytes() - before - PIECES as u64;
        // Running so many pieces would take the simulator minutes.
        rig.sim().kill_contexts(719);
        drop((hold, caller.join()));
        assert!(tables <= 16 * TABLE, "{tables} bytes of tables");
    });
}
