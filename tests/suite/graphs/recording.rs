//! What a recording refuses, and what is left after it fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use cuda_sim::Fault;
use pinmem::{DeviceBuffer, ErrorKind, Graphs, Pieces};

use super::{DOWN, up_and_down};
use crate::support::{Machine, Rig, in_subprocess, refused};

#[test]
fn memory_that_the_graphs_do_not_own_is_refused_and_the_earlier_graph_stays() {
    let rig = Rig::new();
    let mut graphs = up_and_down(&rig, &[1, 2]);
    let (mut host, mut gpu) = (rig.host::<u8>(2), rig.gpu::<u8>(2));
    let pooled = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 2).unwrap();
    let in_flight = rig.stream.hold(rig.gpu::<u8>(2)).unwrap();
    let outcomes = [
        graphs.record(DOWN, |r, (own, _)| r.download(&pooled, own)),
        graphs.record(DOWN, |r, (own, _)| r.download(&in_flight, own)),
        graphs.record(DOWN, |r, (_, own)| r.download(own, &mut host)),
        graphs.record(DOWN, |r, (own, _)| r.upload(own, &mut gpu)),
        graphs.record(DOWN, |r, (_, own)| r.upload(&[1, 2], own)),
        graphs.record(DOWN, |r, (own, to)| {
            r.upload(Pieces::new([&own[..1], &host[1..]]), to)
        }),
        graphs.record(DOWN, |r, (own, _)| {
            r.lend((own, &gpu), |_| panic!("it was lent"))
        }),
    ];
    for outcome in outcomes {
        refused(
            outcome,
            ErrorKind::InvalidInput,
            "not in one of the graphs' buffers",
        );
    }
    rig.stream.launch_blocking(&mut graphs, DOWN).unwrap();
    assert_eq!((&*graphs.buffers().0, &*host), (&[1, 2][..], &[0, 0][..]));
}

#[test]
fn of_neighbouring_parts_just_those_that_the_graphs_own_are_admitted() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(3));
    for _ in 0..20 {
        let parts = rig.gpu::<u8>(32).into_chunks(4).unwrap().into_iter();
        let (mut own, others): (Vec<_>, Vec<_>) = parts.partition(|_| rng.bool());
        rng.shuffle(&mut own);
        let mut graphs = Graphs::new(&rig.device, own);
        let all = graphs.record(0, |r, own| r.lend(own, |_| Ok(())));
        assert!(all.is_ok(), "{all:?}");
        for other in &others {
            let start = rng.usize(..4);
            let outcome = graphs.record(0, |r, _| r.lend(other.slice(start..)?, |_| Ok(())));
            refused(outcome, ErrorKind::InvalidInput, "not in one of");
        }
    }
}

#[test]
fn a_step_that_fails_or_panics_fails_the_recording_even_if_that_is_ignored() {
    let rig = Rig::new();
    let mut graphs = Graphs::new(&rig.device, (rig.host::<u8>(2), rig.gpu::<u8>(2)));
    let ignored = graphs.record(0, |r, (host, mut gpu)| {
        refused(
            r.lend(&gpu, |_| Err("no kernel".into())),
            ErrorKind::Launch,
            "no kernel",
        );
        refused(
            r.upload(host, &mut gpu),
            ErrorKind::InvalidInput,
            "an earlier step",
        );
        Ok(())
    });
    refused(ignored, ErrorKind::InvalidInput, "an earlier step");
    let mut stream = None;
    let panics = || {
        graphs.record(0, |r, (_, gpu)| {
            stream = Some(r.stream().clone());
            r.lend(gpu, |_| panic!("on purpose"))
        })
    };
    catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
    stream
        .unwrap()
        .synchronize()
        .expect("the capture has ended");
    assert_eq!(graphs.keys().count(), 0);
}

#[test]
fn the_recording_stream_takes_no_ordinary_work_and_other_streams_go_on() {
    let rig = Rig::new();
    let (mut graphs, mut others) = (up_and_down(&rig, &[1]), up_and_down(&rig, &[2]));
    let recorded = graphs.record(DOWN, |r, (host, gpu)| {
        let stream = r.stream();
        let outcomes = thread::scope(|threads| {
            let theirs = || {
                rig.stream.launch_blocking(&mut others, DOWN).unwrap();
                let copy = stream.upload(rig.host::<u8>(1), rig.gpu(1));
                [
                    copy.map(drop).map_err(Into::into),
                    stream.launch_blocking(&mut others, DOWN),
                ]
            };
            threads.spawn(theirs).join().unwrap()
        });
        for outcome in outcomes {
            refused(outcome, ErrorKind::Capturing, "capturing a graph");
        }
        r.download(gpu, host)
    });
    recorded.unwrap();
    rig.stream.launch_blocking(&mut graphs, DOWN).unwrap();
    assert_eq!([graphs.buffers().0[0], others.buffers().0[0]], [1, 2]);
}

#[test]
fn a_ruined_capture_is_an_error_and_runs_nothing() {
    in_subprocess(|| {
        let rig = Rig::new();
        let mut graphs = up_and_down(&rig, &[1]);
        let ruined = graphs.record(DOWN, |r, (host, gpu)| {
            rig.device.synchronize().unwrap_err();
            r.download(gpu, host)
        });
        refused(ruined, ErrorKind::Capturing, "record it again");
        let simulated = Rig::simulated("");
        let mut others = up_and_down(&simulated, &[1]);
        simulated.sim().set("fail=cuMemcpyDtoHAsync:901");
        let ruined = others.record(DOWN, |r, (host, gpu)| r.download(gpu, host));
        refused(ruined, ErrorKind::Capturing, "record it again");
        rig.device.synchronize().unwrap();
        assert_eq!(graphs.buffers().0, [0]);
    });
}

#[test]
fn whichever_call_of_a_recording_fails_nothing_runs_and_a_graph_that_is_made_is_whole() {
    let (mut made, mut failed) = (0, 0);
    for n in 1.. {
        // A failed call that destroys something leaks it.
        let rig = Rig::on(Machine::simulated("").allow_leaks());
        let data = Vec::from_iter(1..=8u8);
        let mut graphs = Graphs::new(&rig.device, (rig.host(8), rig.uploaded(&data)));
        rig.sim().fail(Fault::any().nth(n));
        let outcome = graphs.record(0, |r, (host, mut gpu)| {
            // A failed batch ends the capture, so what follows it would run at once.
            _ = r.download(Pieces::blocks([&gpu], 1, (0..8).rev()), &mut *host);
            _ = r.download(gpu.slice_mut(..1)?, &mut host[..1]);
            Ok(())
        });
        let fired = rig.sim().fired();
        rig.sim().clear_faults();
        rig.sim().finish();
        assert_eq!(graphs.buffers().0, [0; 8], "{fired:?}");
        if outcome.is_ok() {
            rig.stream.launch_blocking(&mut graphs, 0).unwrap();
            assert_eq!(graphs.buffers().0, [1, 7, 6, 5, 4, 3, 2, 1], "{fired:?}");
        }
        *(if outcome.is_ok() {
            &mut made
        } else {
            &mut failed
        }) += 1;
        if fired.is_empty() {
            break;
        }
    }
    assert!(made > 1 && failed > 20, "{made} made, {failed} failed");
}
