//! Graphs that own their buffers: what they replay, and each row of the table in docs/safety.md.

mod recording;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, sync::Arc};

use pinmem::{DeviceBuffer, ErrorKind, Graphs, Pieces, PinnedBuffer, Pool, Rows};

use crate::future::block_on;
use crate::support::{
    Machine, Rig, assert_same, eventually, open, pattern, race_size, refused, wipe,
};

type Ends = Graphs<(PinnedBuffer<u8>, DeviceBuffer<u8>)>;
const UP: usize = 0;
const DOWN: usize = 1;

/// A graph for each way between zeroed pinned memory and `data` on the GPU.
fn up_and_down(rig: &Rig, data: &[u8]) -> Ends {
    let mut graphs = Graphs::new(&rig.device, (rig.host(data.len()), rig.uploaded(data)));
    graphs
        .record(UP, |r, (host, gpu)| r.upload(host, gpu))
        .unwrap();
    graphs
        .record(DOWN, |r, (host, gpu)| r.download(gpu, host))
        .unwrap();
    graphs
}

#[test]
fn graphs_take_turns_on_the_same_buffers_and_see_each_new_input() {
    for rig in [Rig::new(), Rig::simulated("driver=11.8,uva=0")] {
        let pooled = DeviceBuffer::<u32>::zeroed_on(&rig.stream, 8).unwrap();
        let weights = Arc::new(rig.uploaded(&[5u32; 8]));
        let buffers = (
            vec![rig.host::<u32>(8), rig.host(8)],
            pooled,
            weights.clone(),
        );
        let mut graphs = Graphs::new(&rig.device, buffers);
        for batch in [1, 3, 8] {
            let recorded = graphs.record(batch, |r, (mut host, mut gpu, weights)| {
                r.copy(weights, &mut gpu)?;
                r.upload(&host[0][..batch], gpu.slice_mut(..batch)?)?;
                r.lend((&mut *host[1], &gpu), |(to, from)| {
                    rig.add(r.stream(), to, from, 100)
                })
            });
            recorded.unwrap();
        }
        assert_eq!(graphs.buffers().0[1], [0; 8], "recording ran something");
        for (input, batch) in (10..).zip([3, 8, 1, 3]) {
            graphs.buffers().0[0].fill(input);
            graphs = rig.stream.launch(graphs, batch).unwrap().wait().unwrap();
            let expected =
                Vec::from_iter((0..8).map(|at| 100 + if at < batch { input } else { 5 }));
            assert_eq!(graphs.buffers().0[1], expected);
        }
        drop(graphs);
        assert_eq!(Arc::strong_count(&weights), 1);
    }
}

#[test]
fn each_form_of_launch_has_ended_when_the_host_gets_the_buffers() {
    // The transfer that is forgotten leaks its event.
    let rig = Rig::on(Machine::new().allow_leaks());
    let data = pattern(race_size(), 1);
    let (stream, other) = (&rig.stream, &rig.new_stream());
    let forms: [&dyn Fn(Ends) -> Ends; 6] = [
        &|graphs| stream.launch(graphs, DOWN).unwrap().wait().unwrap(),
        &|graphs| block_on(stream.launch(graphs, DOWN).unwrap()).0.unwrap(),
        &|mut graphs| {
            stream
                .launch_blocking(&mut graphs, DOWN)
                .map(|()| graphs)
                .unwrap()
        },
        &|mut graphs| {
            stream
                .scope(|s| s.launch(&mut graphs, DOWN).map(mem::forget))
                .unwrap();
            graphs
        },
        &|mut graphs| {
            let panics = || stream.scope::<()>(|s| panic!("{:?}", s.launch(&mut graphs, DOWN)));
            catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
            graphs
        },
        // Unless the second follows the first, it uploads the wiped memory.
        &|graphs| {
            let first = stream.launch(graphs, DOWN).unwrap();
            other.launch(first, UP).unwrap().wait().unwrap()
        },
    ];
    let mut graphs = up_and_down(&rig, &data);
    for form in forms {
        rig.delay(stream);
        graphs = form(graphs);
        assert_same(graphs.buffers().0, &data);
        wipe(graphs.buffers().0);
    }
    assert_same(&graphs.into_inner().1.to_vec().unwrap(), &data);
}

#[test]
fn a_dropped_launch_waits_and_a_detached_or_cancelled_one_keeps_its_lease_until_it_ends() {
    let rig = Rig::new();
    let (pool, gpu) = (Pool::new(&rig.device), Arc::new(rig.gpu::<u8>(512)));
    let recorded = || {
        let mut graphs = Graphs::new(&rig.device, (gpu.clone(), pool.lease::<u8>(512).unwrap()));
        graphs
            .record(0, |r, (gpu, lease)| r.download(gpu, lease))
            .unwrap();
        graphs
    };
    let graphs = recorded();
    rig.delay(&rig.stream);
    let running = rig.stream.launch(graphs, 0).unwrap();
    let end = running.event().clone();
    drop(running);
    assert!(end.is_done().unwrap());
    for cancels in [false, true] {
        let graphs = recorded();
        rig.stalled(&rig.stream, || {
            let running = rig.stream.launch(graphs, 0).unwrap();
            match cancels {
                true => drop(running.into_future()),
                false => running.detach(),
            }
            assert_eq!((Arc::strong_count(&gpu), pool.stats().in_flight), (2, 512));
        });
        eventually("both are released", || {
            Arc::strong_count(&gpu) == 1 && pool.stats().in_flight == 0
        });
    }
}

#[test]
fn a_forgotten_launch_and_one_whose_wait_fails_never_release_their_buffers() {
    for fails in [false, true] {
        let rig = Rig::on(Machine::simulated("").allow_leaks());
        let running = rig
            .stream
            .launch(up_and_down(&rig, &[1; 64]), DOWN)
            .unwrap();
        if fails {
            rig.sim().set("fail=cuEventQuery:999");
            refused(running.wait(), ErrorKind::Cuda, "999");
        } else {
            mem::forget(running);
        }
        let releases = ["cuMemFree", "cuMemFreeHost", "cuGraphExecDestroy"];
        assert_eq!(releases.map(|call| rig.sim().calls(call)), [0; 3]);
    }
}

#[test]
fn a_launch_that_cannot_start_gives_the_graphs_back() {
    let rig = Rig::simulated("gpus=2");
    let elsewhere = pinmem::Stream::new(&open(&rig.machine, 1)).unwrap();
    let mut graphs = up_and_down(&rig, &[1, 2]);
    for (stream, key, kind, words) in [
        (&rig.stream, 7, ErrorKind::InvalidInput, "the key 7"),
        (&elsewhere, DOWN, ErrorKind::WrongDevice, "belongs to GPU 0"),
    ] {
        let (error, back) = stream.launch(graphs, key).unwrap_err().into_parts();
        refused(Err::<(), _>(error), kind, words);
        graphs = back;
    }
    rig.stream.launch_blocking(&mut graphs, DOWN).unwrap();
    assert_eq!(graphs.buffers().0, [1, 2]);
}

#[test]
#[allow(unsafe_code)]
fn no_launch_follows_the_reset_of_a_buffers_context() {
    let rig = Rig::on(Machine::simulated("gpus=2").allow_leaks());
    let host = PinnedBuffer::<u8>::zeroed(&open(&rig.machine, 1), 2).unwrap();
    let mut graphs = Graphs::new(&rig.device, (host, rig.gpu(2)));
    graphs
        .record(0, |r, (host, gpu)| r.upload(host, gpu))
        .unwrap();
    ok!(rig.device.driver().cuDevicePrimaryCtxReset_v2(1));
    refused(
        rig.stream.launch(graphs, 0),
        ErrorKind::ContextLost,
        "(709)",
    );
}

#[test]
fn a_batch_in_a_graph_outlasts_the_tables_of_other_batches() {
    const COUNT: usize = 16;
    // By the kernel, by what would bounce outside a graph, and by the copy engines.
    for (piece, engines_only) in [(4, false), (16 << 10, false), (4, true)] {
        let rig = Rig::new();
        let bytes = COUNT * piece;
        let mut graphs = Graphs::new(&rig.device, (rig.host(bytes), rig.gpu(bytes), rig.gpu(8)));
        let recorded = graphs.record(0, |r, (host, gpu, padded)| {
            let to = Pieces::blocks([gpu], piece, (0..COUNT).rev());
            r.upload(
                &*host,
                if engines_only {
                    to.copy_engines_only()
                } else {
                    to
                },
            )?;
            r.upload(&host[..4], Rows::new(padded, 2, 4).fill(9))
        });
        recorded.unwrap();
        let (other_host, mut other_gpu) = (rig.host::<u8>(COUNT), rig.gpu(COUNT));
        for stream in [rig.new_stream(), rig.new_stream()] {
            let other = Pieces::blocks([&mut other_gpu], 1, (0..COUNT).rev());
            stream.upload_blocking(&other_host, other).unwrap();
        }
        let data = pattern(bytes, 2);
        graphs.buffers().0.copy_from_slice(&data);
        rig.stream.launch_blocking(&mut graphs, 0).unwrap();
        let (_, gpu, padded) = graphs.into_inner();
        assert!(
            gpu.to_vec()
                .unwrap()
                .chunks(piece)
                .rev()
                .eq(data.chunks(piece))
        );
        assert_eq!(
            padded.to_vec().unwrap(),
            [data[0], data[1], 9, 9, data[2], data[3], 9, 9]
        );
    }
}

#[test]
fn a_kernel_outside_the_graphs_follows_the_launch_that_it_is_lent() {
    let rig = Rig::new();
    let (other, buffers) = (
        rig.new_stream(),
        (rig.host::<u32>(2), rig.uploaded(&[1u32, 2])),
    );
    let mut graphs = Graphs::new(&rig.device, buffers);
    graphs
        .record(0, |r, (host, gpu)| r.download(gpu, host))
        .unwrap();
    rig.delay(&rig.stream);
    let running = rig.stream.launch(graphs, 0).unwrap();
    let lent = other.lend(running, |(host, _)| rig.add(&other, host, host, 1));
    assert_eq!(lent.unwrap().wait().unwrap().buffers().0, [2, 3]);
}

#[test]
fn recording_does_not_wait_for_memory_from_a_busy_stream_but_a_launch_follows_it() {
    let rig = Rig::simulated("");
    let mut graphs = rig.stalled(&rig.stream, || {
        let pooled = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 2).unwrap();
        let mut graphs = Graphs::new(&rig.device, (rig.pinned(&[7, 7]), pooled));
        graphs
            .record(0, |r, (host, gpu)| r.download(gpu, host))
            .unwrap();
        graphs
    });
    rig.new_stream().launch_blocking(&mut graphs, 0).unwrap();
    assert_eq!(graphs.buffers().0, [0, 0]);
}
