//! Short programs that use each part of the library, and check their own bytes.
//!
//! Each says, step by step, what a failed CUDA call does there: whether an error comes back, and
//! exactly what is leaked. Work outside any step is set-up or checking.

use std::io::Read;

use cuda_sim::LeakKind::{self, *};
use pinmem::{
    AllocOptions, Api, Arena, BoxError, DeviceBuffer, FileRange, Graphs, KernelArg, Method, Pieces,
    PinnedBuffer, Pool, RegisterOptions, Registered, RegisteredReadOnly, Result, Rows,
    StagerOptions, StagingPlan, WriteCombinedBuffer,
};

use super::{
    KIB, MIB,
    steps::{Bench, Leaks},
};
use crate::support::{file_of, pattern};

const LEN: usize = 64 * KIB;

const NOTHING: Leaks = &[&[]];
/// A transfer whose wait failed keeps both ends, and they keep the context.
const KEPT: &[LeakKind] = &[HostAllocation, DeviceMemory, Context];
const BOTH_ENDS: Leaks = &[KEPT];

impl Bench<'_> {
    /// A pinned copy of a pattern, device memory of that length, and the pattern.
    fn ends(&self) -> Result<(PinnedBuffer<u8>, DeviceBuffer<u8>, Vec<u8>)> {
        let data = pattern(LEN, 1);
        let host = PinnedBuffer::from_slice(self.device, &data)?;
        Ok((host, DeviceBuffer::zeroed(self.device, LEN)?, data))
    }

    /// Stands in for a kernel: work of the user's own on lent memory.
    fn launch(&self, from: KernelArg<u8>, to: KernelArg<u8>) -> Result<(), BoxError> {
        let (cu, stream) = (self.device.driver(), self.stream.as_raw());
        match status!(cu.cuMemcpyDtoDAsync_v2(to.address(), from.address(), to.len(), stream)) {
            0 => Ok(()),
            code => Err(format!("status {code}").into()),
        }
    }
}

pub type Workload = fn(&Bench<'_>) -> Result<()>;

/// Gives `$each` the names of all workloads.
macro_rules! for_workloads {
    ($each:ident) => {
        $each! {
            allocation, registration, lent_registration, pinning_in_pieces, copies_across_pieces,
            streams_and_events, owned_copies,
            chained_copies, scoped_copies, blocking_copies, loans, detach, pool, arena, batches,
            bounces, graphs,            device_pool,
            staged_slices, staged_pieces, staged_files, staged_streams, staged_plans,
            staged_shapes
        }
    };
}
pub(super) use for_workloads;

macro_rules! list {
    ($($name:ident),*) => {
        pub const ALL: &[(&str, Workload)] = &[$((stringify!($name), $name)),*];
    };
}
for_workloads!(list);

pub fn allocation(on: &Bench<'_>) -> Result<()> {
    let data = pattern(LEN, 1);
    let methods: [(_, Leaks); 3] = [
        (Method::Driver, &[&[HostAllocation]]),
        (Method::Runtime, &[&[HostAllocation]]),
        (Method::Pages, &[&[Registration]]),
    ];
    for (method, leaks) in methods {
        on.fails(NOTHING);
        let buffer = AllocOptions::new()
            .method(method)
            .copy_of(on.device, &data)?;
        assert!(*buffer == data[..] && on.device.pointer_info(buffer.as_ptr())?.is_pinned());
        on.drops(buffer, leaks);
    }
    on.fails(NOTHING);
    let combined = WriteCombinedBuffer::<u8>::zeroed(on.device, LEN)?;
    on.drops(combined, &[&[HostAllocation]]);
    on.fails(NOTHING);
    let gpu = on.at_rest(DeviceBuffer::<u8>::zeroed(on.device, LEN))?;
    on.drops(gpu, &[&[DeviceMemory]]);
    on.done();
    Ok(())
}

pub fn registration(on: &Bench<'_>) -> Result<()> {
    let data = pattern(LEN, 1);
    for api in [Api::Driver, Api::Runtime] {
        on.fails(NOTHING);
        let pinned = RegisterOptions::new()
            .api(api)
            .register(on.device, data.clone());
        let pinned = pinned.map_err(|rejected| {
            let (error, owner) = rejected.into_parts();
            assert!(owner == data);
            error
        })?;
        on.fails(&[&[Registration]]);
        assert!(pinned.into_inner()? == data);
    }
    on.fails(NOTHING);
    let read_only = RegisteredReadOnly::new(on.device, data.clone())?;
    on.drops(read_only, &[&[Registration]]);
    on.fails(NOTHING);
    let boxed = Registered::new(on.device, data.into_boxed_slice())?;
    on.drops(boxed, &[&[Registration]]);
    on.done();
    Ok(())
}

pub fn lent_registration(on: &Bench<'_>) -> Result<()> {
    let (mut data, mut gpu) = (pattern(LEN, 1), DeviceBuffer::zeroed(on.device, LEN)?);
    on.fails(NOTHING);
    on.at_rest(
        RegisterOptions::new().with_read_only_slice(on.device, &data, |pinned| {
            on.stream.upload_blocking(pinned, &mut gpu)?;
            on.fails(&[&[Registration]]);
            Ok(())
        }),
    )?;
    data.fill(0);
    on.fails(NOTHING);
    on.at_rest(
        RegisterOptions::new().with_slice(on.device, &mut data, |pinned| {
            on.stream.download_blocking(&gpu, pinned)?;
            on.fails(&[&[Registration]]);
            Ok(())
        }),
    )?;
    on.done();
    assert!(data == pattern(LEN, 1));
    Ok(())
}

pub fn pinning_in_pieces(on: &Bench<'_>) -> Result<()> {
    let data = pattern(2 * LEN, 1);
    on.fails(NOTHING);
    let buffer = (AllocOptions::new().in_pieces(LEN)).copy_of(on.device, &data)?;
    assert!(*buffer == data[..]);
    // Only the piece whose call failed stays pinned.
    on.drops(buffer, &[&[Registration]]);
    on.fails(NOTHING);
    let pinned = (RegisterOptions::new().in_pieces(LEN)).register(on.device, data.clone())?;
    on.fails(&[&[Registration]]);
    assert!(pinned.into_inner()? == data);
    on.done();
    Ok(())
}

pub fn copies_across_pieces(on: &Bench<'_>) -> Result<()> {
    let data = pattern(3 * LEN, 1);
    let mut host = (AllocOptions::new().in_pieces(LEN)).copy_of(on.device, &data)?;
    let mut gpu = DeviceBuffer::zeroed(on.device, data.len())?;
    on.fails(NOTHING);
    on.at_rest(on.stream.upload_blocking(&host, &mut gpu))?;
    host.fill(0);
    on.at_rest(
        on.stream
            .scope(|s| s.download(&gpu, &mut host[..]).map(drop)),
    )?;
    on.at_rest(on.stream.scope(|s| s.lend(&host, |_| Ok(())).map(drop)))?;
    on.done();
    assert!(*host == data[..]);
    Ok(())
}

pub fn streams_and_events(on: &Bench<'_>) -> Result<()> {
    on.fails(NOTHING);
    let stream = pinmem::Stream::new(on.device)?;
    let (start, end) = (stream.record_timed()?, stream.record_timed()?);
    on.stream.wait_event(&start)?;
    end.elapsed_since(&start)?;
    on.stream.synchronize()?;
    assert!(stream.is_done()?);
    on.drops((start, end), &[&[Event]]);
    on.drops(stream, &[&[Stream]]);
    on.done();
    Ok(())
}

pub fn owned_copies(on: &Bench<'_>) -> Result<()> {
    let (host, gpu, data) = on.ends()?;
    on.fails(NOTHING);
    let upload = on.stream.upload(host, gpu).map_err(|rejected| {
        let (error, (host, gpu)) = rejected.into_parts();
        assert!(*host == data[..] && gpu.len() == LEN);
        on.at_rest::<()>(Err(error)).unwrap_err()
    })?;
    on.fails(BOTH_ENDS);
    let (mut host, gpu) = upload.wait()?;
    host.fill(0);
    on.fails(NOTHING);
    let download = on.stream.download(gpu, host)?;
    on.fails(BOTH_ENDS);
    let (gpu, host) = download.wait()?;
    assert!(*host == data[..]);
    on.fails(NOTHING);
    let unwaited = on.stream.upload(host, gpu)?;
    on.drops(unwaited, &[KEPT, &[HostAllocation], &[DeviceMemory]]);
    on.done();
    Ok(())
}

pub fn chained_copies(on: &Bench<'_>) -> Result<()> {
    let (input, gpu, data) = on.ends()?;
    let (other, output) = (
        pinmem::Stream::new(on.device)?,
        PinnedBuffer::zeroed(on.device, LEN)?,
    );
    let (input, gpu) = on.stream.upload(input, gpu)?.split();
    on.fails(NOTHING);
    let download = other.download(gpu, output)?;
    on.fails(BOTH_ENDS);
    let ends = download.wait()?;
    on.done();
    assert!(*ends.1 == data[..] && *input.wait()? == data[..]);
    Ok(())
}

pub fn scoped_copies(on: &Bench<'_>) -> Result<()> {
    let (mut host, mut gpu, data) = on.ends()?;
    let mut back = PinnedBuffer::zeroed(on.device, LEN)?;
    on.fails(NOTHING);
    on.at_rest(on.stream.scope(|s| {
        let (host, gpu) = s.upload(&mut host, &mut gpu)?.wait()?;
        host.fill(0);
        s.download(gpu, &mut back)?;
        Ok(())
    }))?;
    on.done();
    assert!(*back == data[..]);
    Ok(())
}

pub fn blocking_copies(on: &Bench<'_>) -> Result<()> {
    let (mut host, mut gpu, data) = on.ends()?;
    on.fails(NOTHING);
    on.at_rest(on.stream.upload_blocking(&host, &mut gpu))?;
    host.fill(0);
    on.at_rest(on.stream.download_blocking(&gpu, &mut host))?;
    let second = on.at_rest(DeviceBuffer::from_slice(on.device, &host))?;
    assert!(on.at_rest(second.to_vec())? == data);
    on.done();
    Ok(())
}

pub fn loans(on: &Bench<'_>) -> Result<()> {
    let (host, gpu, data) = on.ends()?;
    on.fails(NOTHING);
    let loan = on
        .stream
        .lend((host, gpu), |(host, gpu)| on.launch(host, gpu))?;
    on.fails(BOTH_ENDS);
    let (mut host, gpu) = loan.wait()?;
    host.fill(0);
    on.fails(NOTHING);
    on.at_rest(on.stream.scope(|s| {
        s.lend((&gpu, &mut host), |(gpu, host)| on.launch(gpu, host))?;
        Ok(())
    }))?;
    on.done();
    assert!(*host == data[..]);
    Ok(())
}

pub fn batches(on: &Bench<'_>) -> Result<()> {
    let (mut host, mut gpu, data) = on.ends()?;
    let backwards = |count| (0..count).rev();
    // The kernel is loaded beforehand, since a failure to load it only changes the method.
    let from = Pieces::blocks([&gpu], 16, backwards(8));
    let mut loading = PinnedBuffer::zeroed(on.device, 128)?;
    on.stream.download_blocking(from, &mut loading)?;
    on.fails(NOTHING);
    on.at_rest(on.stream.scope(|s| {
        // By the kernel, twice, so that a table is used while it is in flight.
        let (front, back) = gpu.slice_mut(..256)?.split_at(128)?;
        s.upload(&host[..128], Pieces::blocks([front], 16, backwards(8)))?;
        s.upload(&host[..128], Pieces::blocks([back], 16, backwards(8)))?;
        Ok(())
    }))?;
    let halves = Pieces::blocks([&mut gpu], LEN / 2, backwards(2));
    on.at_rest(on.stream.upload_blocking(&host, halves))?;
    let halves = Pieces::blocks([&gpu], LEN / 2, backwards(2));
    on.at_rest(on.stream.download_blocking(halves, &mut host))?;
    let padded = Rows::new(gpu.slice_mut(..8)?, 2, 4).fill(9);
    on.at_rest(on.stream.upload_blocking(&host[..4], padded))?;
    on.done();
    assert!(*host == data[..] && gpu.to_vec()?[1..5] == [data[1], 9, 9, data[2]]);
    Ok(())
}

pub fn bounces(on: &Bench<'_>) -> Result<()> {
    let data = pattern(2 * LEN, 1);
    let mut host = PinnedBuffer::from_slice(on.device, &data)?;
    let mut gpu = DeviceBuffer::zeroed(on.device, data.len())?;
    // The kernel is loaded beforehand, as for `batches`.
    let from = Pieces::blocks([&gpu], 16, (0..8).rev());
    let mut loading = PinnedBuffer::zeroed(on.device, 128)?;
    on.stream.download_blocking(from, &mut loading)?;
    on.fails(NOTHING);
    let eighths = Pieces::blocks([&mut gpu], LEN / 4, (0..8).rev());
    on.at_rest(on.stream.upload_blocking(&host, eighths))?;
    host.fill(0);
    let eighths = Pieces::blocks([&gpu], LEN / 4, (0..8).rev());
    on.at_rest(on.stream.download_blocking(eighths, &mut host))?;
    on.done();
    assert!(*host == data[..]);
    Ok(())
}

pub fn graphs(on: &Bench<'_>) -> Result<()> {
    let (host, gpu, data) = on.ends()?;
    let mut graphs = Graphs::new(on.device, (host, gpu));
    graphs.record(0, |r, (host, gpu)| r.upload(host, gpu))?;
    graphs.record(1, |r, (host, gpu)| r.download(gpu, host))?;
    on.fails(NOTHING);
    on.at_rest(on.stream.launch_blocking(&mut graphs, 0))?;
    graphs.buffers().0.fill(0);
    on.at_rest(on.stream.scope(|s| s.launch(&mut graphs, 1).map(drop)))?;
    let running = on.stream.launch(graphs, 0)?;
    on.fails(&[&[HostAllocation, DeviceMemory, Context, Graph, Graph]]);
    let mut graphs = running.wait()?;
    assert!(graphs.buffers().0 == data);
    on.drops(graphs, &[&[HostAllocation], &[DeviceMemory], &[Graph]]);
    on.done();
    Ok(())
}

pub fn device_pool(on: &Bench<'_>) -> Result<()> {
    on.fails(NOTHING);
    let gpu = DeviceBuffer::<u8>::zeroed_on(on.stream, LEN)?;
    assert!(gpu.to_vec()? == [0; LEN]);
    on.drops(gpu, &[&[DeviceMemory]]);
    on.done();
    Ok(())
}

pub fn detach(on: &Bench<'_>) -> Result<()> {
    let (host, gpu, data) = on.ends()?;
    let (host, gpu) = on.stream.upload(host, gpu)?.split();
    // The work ends without the transfer's knowledge, so the background thread asks just once.
    on.stream.synchronize()?;
    on.step(false, &[&[HostAllocation, Context], &[HostAllocation]]);
    host.detach();
    on.releaser.catch_up();
    on.done();
    assert!(gpu.wait()?.to_vec()? == data);
    Ok(())
}

pub fn pool(on: &Bench<'_>) -> Result<()> {
    let (pool, data) = (Pool::new(on.device), pattern(LEN, 1));
    let mut gpu = DeviceBuffer::zeroed(on.device, LEN)?;
    on.fails(NOTHING);
    let mut lease = pool.lease(LEN)?;
    lease.copy_from_slice(&data);
    let large = pool.lease::<u8>(2 * MIB)?;
    on.drops(large, &[&[Registration]]);
    assert_eq!(pool.trim(), 2 * MIB);
    on.fails(NOTHING);
    let (lease, arriving) = on.stream.upload(lease, gpu)?.split();
    // The pool asks after a parked block here. Without an answer it must take another.
    on.step(false, NOTHING);
    lease.detach();
    pool.stats();
    let mut next = pool.lease::<u8>(LEN)?;
    next.fill(0);
    on.fails(&[&[DeviceMemory, Context]]);
    gpu = arriving.wait()?;
    on.drops((next, pool), &[&[Registration]]);
    on.done();
    assert!(gpu.to_vec()? == data);
    Ok(())
}

pub fn arena(on: &Bench<'_>) -> Result<()> {
    let data = pattern(LEN, 1);
    let gpu = DeviceBuffer::from_slice(on.device, &data)?;
    on.fails(NOTHING);
    let mut arena = Arena::new(on.device, LEN)?;
    let all = arena.alloc_zeroed::<u8>(LEN)?;
    on.at_rest(on.stream.scope(|s| {
        s.lend((&gpu, &mut arena), |(gpu, arena)| on.launch(gpu, arena))?;
        Ok(())
    }))?;
    assert!(*arena.get(all)? == data[..]);
    on.drops(arena, &[&[HostAllocation]]);
    on.done();
    Ok(())
}

/// The length of the data, and what the stager may pin. Just too much to go directly.
const TWO_THREADS: (usize, usize) = (576 * KIB, MIB);
/// More than the stager may pin, so that its memory is used twice.
const WRAPPING: (usize, usize) = (12 * KIB, 8 * KIB);

/// Runs `copy`, which takes `data` to the GPU with a new stager and gives it back.
fn staged(
    on: &Bench<'_>,
    (len, max_bytes): (usize, usize),
    copy: impl FnOnce(&mut pinmem::Stager, &[u8], &mut DeviceBuffer<u8>) -> Result<Vec<u8>>,
) -> Result<()> {
    let (data, mut gpu) = (pattern(len, 1), DeviceBuffer::zeroed(on.device, len)?);
    let options = StagerOptions::new().threads(2).max_bytes(max_bytes);
    let mut stager = options.build(on.device)?;
    on.fails(NOTHING);
    assert!(on.at_rest(copy(&mut stager, &data, &mut gpu))? == data);
    on.drops(stager, &[&[HostAllocation], &[Stream]]);
    on.done();
    Ok(())
}

pub fn staged_slices(on: &Bench<'_>) -> Result<()> {
    staged(on, TWO_THREADS, |stager, data, gpu| {
        let mut back = vec![0; data.len()];
        stager.upload(on.stream, data, &mut *gpu)?;
        stager.download(on.stream, &*gpu, &mut back)?;
        Ok(back)
    })
}

pub fn staged_pieces(on: &Bench<'_>) -> Result<()> {
    staged(on, WRAPPING, |stager, data, gpu| {
        let mut back = vec![0; data.len()];
        stager.upload_gathered(on.stream, data.chunks(1000), &mut *gpu)?;
        // This one is small enough to go directly.
        stager.download(on.stream, &*gpu, &mut back)?;
        Ok(back)
    })
}

pub fn staged_files(on: &Bench<'_>) -> Result<()> {
    staged(on, WRAPPING, |stager, data, gpu| {
        let (mut file, mut back) = (file_of(data), Vec::new());
        stager.upload_file(on.stream, &file, 0, &mut *gpu)?;
        stager.download_file(on.stream, &*gpu, &file, data.len() as u64)?;
        file.read_to_end(&mut back)?;
        Ok(back)
    })
}

pub fn staged_streams(on: &Bench<'_>) -> Result<()> {
    staged(on, WRAPPING, |stager, data, gpu| {
        let mut back = Vec::new();
        stager.upload_reader(on.stream, data, &mut *gpu)?;
        stager.download_writer(on.stream, &*gpu, &mut back)?;
        Ok(back)
    })
}

pub fn staged_plans(on: &Bench<'_>) -> Result<()> {
    staged(on, (8 * KIB, MIB), |stager, data, gpu| {
        let (input, outputs) = (file_of(data), [(); 2].map(|()| file_of(&[])));
        let (half, mut back) = (data.len() / 2, Vec::new());
        let (front, rest) = gpu.slice_mut(..)?.split_at(half)?;
        let mut plan = StagingPlan::new();
        plan.upload_file(&input, half as u64, rest)
            .upload(&data[..half], front);
        stager.run(on.stream, plan)?;
        let mut plan = StagingPlan::new();
        plan.download_file(gpu.slice(..half)?, &outputs[0], 0)
            .download_file(gpu.slice(half..)?, &outputs[1], 0);
        stager.run(on.stream, plan)?;
        (&outputs[0]).chain(&outputs[1]).read_to_end(&mut back)?;
        Ok(back)
    })
}

/// Every kind of end, as rows and blocks, and a copy within the GPU.
pub fn staged_shapes(on: &Bench<'_>) -> Result<()> {
    let mut spare = DeviceBuffer::zeroed(on.device, 16 * KIB)?;
    // The kernel is loaded beforehand, since a failure to load it only changes the method.
    let mut loading = PinnedBuffer::zeroed(on.device, 128)?;
    (on.stream).download_blocking(Pieces::blocks([&spare], 16, (0..8).rev()), &mut loading)?;
    staged(on, (8 * KIB, MIB), |stager, data, gpu| {
        let (input, output, mut back) = (file_of(data), file_of(&[]), vec![0; data.len()]);
        let range = |file| FileRange::new(file, 0, data.len());
        let mut plan = StagingPlan::new();
        plan.copy(range(&input), Pieces::blocks([&mut *gpu], 4 * KIB, [1, 0]));
        stager.run(on.stream, plan)?;
        let mut plan = StagingPlan::new();
        plan.copy(
            Pieces::blocks([&*gpu], 4 * KIB, [1, 0]),
            Rows::new(&mut spare, KIB, 2 * KIB).fill(1),
        );
        stager.run(on.stream, plan)?;
        let mut plan = StagingPlan::new();
        plan.copy(Rows::new(&spare, KIB, 2 * KIB), range(&output))
            .copy(range(&output), &mut back);
        stager.run(on.stream, plan)?;
        Ok(back)
    })
}
