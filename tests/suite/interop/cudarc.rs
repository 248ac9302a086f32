//! Working beside cudarc, on its default stream and on a new one.

use std::{
    fs,
    os::unix::fs::symlink,
    sync::{Arc, mpsc},
    thread,
};

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg, sys,
    },
    nvrtc::Ptx,
};
use pinmem::{Arena, Device, ErrorKind, PinnedBuffer, Pool, Registered, Stager, Stream};

use crate::support::{
    KERNELS, assert_same, check, in_subprocess, on_gpu, output, pattern, race_size, refused,
    subprocess, wipe,
};

const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

/// One of cudarc's streams, as each crate sees it.
struct Both {
    theirs: Arc<CudaStream>,
    ours: Stream,
    spin: CudaFunction,
    offset: CudaFunction,
    store: CudaFunction,
}

impl Both {
    fn new(default_stream: bool) -> Self {
        let context = CudaContext::new(0).unwrap();
        let theirs = match default_stream {
            true => context.default_stream(),
            false => context.new_stream().unwrap(),
        };
        let module = context.load_module(Ptx::from_src(KERNELS)).unwrap();
        let [spin, offset, store] =
            ["spin", "offset", "store"].map(|name| module.load_function(name).unwrap());
        let ours = Stream::from_cudarc(&theirs).unwrap();
        Self {
            theirs,
            ours,
            spin,
            offset,
            store,
        }
    }

    fn device(&self) -> &Device {
        self.ours.device()
    }

    /// Makes the next work on cudarc's stream late, as `Rig::delay` does.
    fn delay(&self) {
        self.delay_on(&self.theirs);
    }

    fn delay_on(&self, stream: &Arc<CudaStream>) {
        let time: u64 = if on_gpu() { 50_000_000 } else { 0 };
        // SAFETY: the kernel takes one number and touches no memory.
        unsafe {
            stream
                .launch_builder(&self.spin)
                .arg(&time)
                .launch(ONE_THREAD)
        }
        .unwrap();
    }
}

/// Runs `test` on each kind of stream.
fn on_each_stream(test: impl Fn(&Both)) {
    with_cudarc(|| {
        // Held across both runs, so that the context is made once.
        let _context = CudaContext::new(0).unwrap();
        for default_stream in [true, false] {
            eprintln!("default stream: {default_stream}");
            test(&Both::new(default_stream));
        }
    });
}

/// cudarc opens the driver by name, so without a GPU `test` takes a process in which the name leads
/// to the simulator.
fn with_cudarc(test: impl FnOnce()) {
    let Some(mut command) = subprocess().filter(|_| !on_gpu()) else {
        return test();
    };
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("violations");
    symlink(cuda_sim::library_path(), folder.path().join("libcuda.so")).unwrap();
    command.env("LD_LIBRARY_PATH", folder.path());
    let ran = output(command.env("CUDA_SIM", format!("log={}", log.display())));
    let text = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    assert!(
        ran.status.success() && text.contains(" 1 passed"),
        "{}:\n{text}",
        ran.status
    );
    assert_eq!(fs::read_to_string(log).unwrap_or_default(), "");
}

#[test]
fn cudarcs_copies_refuse_memory_in_pieces_and_ours_take_it() {
    on_each_stream(|both| {
        let (theirs, data) = (&both.theirs, pattern(3 << 16, 1));
        let mut gpu = theirs.alloc_zeros::<u8>(data.len()).unwrap();
        let options = pinmem::AllocOptions::new().in_pieces(1 << 16);
        let mut host = options.copy_of(both.device(), &data).unwrap();
        let refusal = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
        assert_eq!(theirs.memcpy_htod(&host, &mut gpu), refusal);
        assert_eq!(theirs.memcpy_dtoh(&gpu, &mut host), refusal);
        both.ours.upload_blocking(&host, &mut gpu).unwrap();
        assert_same(&theirs.clone_dtoh(&gpu).unwrap(), &data);
    });
}

#[test]
fn cudarcs_copies_of_our_memory_have_ended_on_return() {
    on_each_stream(|both| {
        let (theirs, data) = (&both.theirs, pattern(race_size(), 1));
        let mut gpu = theirs.alloc_zeros::<u8>(data.len()).unwrap();
        let mut lease = Pool::new(both.device()).lease(data.len()).unwrap();
        let mut registered = Registered::new(both.device(), vec![0; data.len()]).unwrap();
        lease.copy_from_slice(&data);

        both.delay();
        theirs.memcpy_htod(&lease, &mut gpu).unwrap();
        wipe(&mut lease);
        both.delay();
        theirs.memcpy_dtoh(&gpu, &mut registered).unwrap();
        assert_same(&registered, &data);

        theirs.memset_zeros(&mut gpu).unwrap();
        both.delay();
        theirs.memcpy_htod(&registered, &mut gpu).unwrap();
        wipe(&mut registered);
        both.delay();
        theirs.memcpy_dtoh(&gpu, &mut lease).unwrap();
        assert_same(&lease, &data);
    });
}

#[test]
fn our_transfers_hold_cudarcs_slices_until_they_end() {
    on_each_stream(|both| {
        let data = pattern(race_size(), 2);
        let host = PinnedBuffer::from_slice(both.device(), &data).unwrap();
        let gpu = both.theirs.alloc_zeros::<u8>(data.len()).unwrap();
        both.delay();
        let (mut host, mut gpu) = both.ours.upload(host, gpu).unwrap().wait().unwrap();
        wipe(&mut host);
        both.delay();
        both.ours
            .scope(|s| s.download(&gpu, &mut host).map(drop))
            .unwrap();
        assert_same(&host, &data);

        let mut back = [0; 4];
        both.ours
            .upload_blocking(&[1, 2], gpu.slice_mut(5..7))
            .unwrap();
        both.ours
            .download_blocking(gpu.slice(4..8), &mut back)
            .unwrap();
        assert_eq!(back, [data[4], 1, 2, data[7]]);
        refused(
            both.ours.upload_blocking(&back, &mut gpu),
            ErrorKind::LengthMismatch,
            "has 4",
        );
    });
}

#[test]
fn our_work_on_any_stream_follows_cudarcs_on_the_slice() {
    on_each_stream(|both| {
        let (theirs, data) = (&both.theirs, pattern(race_size(), 3));
        let mut host = PinnedBuffer::from_slice(both.device(), &data).unwrap();
        let source = theirs.clone_htod(&host).unwrap();
        let follows = |stream: &Stream, host: &mut PinnedBuffer<u8>| {
            let mut gpu = theirs.alloc_zeros::<u8>(data.len()).unwrap();
            wipe(host);
            // Our read after their write.
            both.delay();
            theirs.memcpy_dtod(&source, &mut gpu).unwrap();
            stream.download_blocking(&gpu, &mut *host).unwrap();
            assert_same(host, &data);
            // Our write after their write.
            both.delay();
            theirs.memset_zeros(&mut gpu).unwrap();
            stream.upload_blocking(&*host, &mut gpu).unwrap();
            theirs.memcpy_dtoh(&gpu, host).unwrap();
            assert_same(host, &data);
        };
        follows(&both.ours, &mut host);
        follows(&Stream::new(&Device::new(0).unwrap()).unwrap(), &mut host);
        let another = theirs.context().new_stream().unwrap();
        follows(&Stream::from_cudarc(&another).unwrap(), &mut host);
    });
}

/// cudarc keeps no events for a slice that was made while tracking was off.
#[test]
fn our_work_follows_cudarcs_on_a_slice_that_it_does_not_track() {
    on_each_stream(|both| {
        let (theirs, context) = (&both.theirs, both.theirs.context());
        let source = theirs.clone_htod(&[1u8, 2]).unwrap();
        let mut host = PinnedBuffer::zeroed(both.device(), 2).unwrap();
        let another = Stream::from_cudarc(&context.new_stream().unwrap()).unwrap();
        // SAFETY: cudarc uses the slice on one stream only.
        unsafe { context.disable_event_tracking() };
        let mut gpu = theirs.alloc_zeros::<u8>(2).unwrap();
        both.delay();
        theirs.memcpy_dtod(&source, &mut gpu).unwrap();
        another.download_blocking(&gpu, &mut host).unwrap();
        assert_eq!(*host, [1, 2]);
    });
}

/// candle's default device works this way. The handle names another stream on each thread.
///
/// Driver 580 can hang at a thread's exit in a process that mixes such streams with the legacy one,
/// with or without pinmem. So this has a process to itself, and never uses the legacy stream.
#[test]
fn our_work_follows_what_another_thread_queued_on_its_per_thread_stream() {
    let test = || {
        let both = &Both::new(false);
        let data = pattern(race_size(), 5);
        let mut host = PinnedBuffer::from_slice(both.device(), &data).unwrap();
        let per_thread = CudaContext::new(0).unwrap().per_thread_stream();
        let source = per_thread.clone_htod(&host).unwrap();
        let own = Stream::new(both.device()).unwrap();
        for (stream, thread_ends) in [(&own, false), (&own, true), (&both.ours, false)].repeat(2) {
            let mut gpu = per_thread.alloc_zeros::<u8>(data.len()).unwrap();
            per_thread.synchronize().unwrap();
            wipe(&mut host);
            let ((queued, slices), (reading, read)) = (mpsc::channel(), mpsc::channel::<()>());
            let (per_thread, source, written) = (&per_thread, &source, &mut gpu);
            thread::scope(|threads| {
                let writer = threads.spawn(move || {
                    both.delay_on(per_thread);
                    per_thread.memcpy_dtod(source, written).unwrap();
                    queued.send(written).unwrap();
                    let _ = (!thread_ends).then(|| read.recv());
                });
                let gpu = slices.recv().unwrap();
                if thread_ends {
                    writer.join().unwrap();
                }
                stream.download_blocking(&*gpu, &mut host).unwrap();
                drop(reading);
            });
            assert_same(&host, &data);
        }
    };
    match on_gpu() {
        true => in_subprocess(test),
        false => with_cudarc(test),
    }
}

/// While cudarc has an error pending, its next call gives that error and does nothing else.
#[test]
fn an_error_that_cudarc_has_pending_is_reported_and_never_gives_stale_bytes() {
    on_each_stream(|both| {
        let (theirs, data) = (&both.theirs, pattern(race_size(), 6));
        let mut host = PinnedBuffer::from_slice(both.device(), &data).unwrap();
        let source = theirs.clone_htod(&host).unwrap();
        let writer = theirs.context().new_stream().unwrap();
        let another = Stream::from_cudarc(&theirs.context().new_stream().unwrap()).unwrap();
        let pending = DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE);
        let fail = || theirs.context().record_err::<()>(Err(pending));
        for stream in [&both.ours, &another, &Stream::new(both.device()).unwrap()] {
            let mut gpu = theirs.alloc_zeros::<u8>(data.len()).unwrap();
            wipe(&mut host);
            both.delay_on(&writer);
            writer.memcpy_dtod(&source, &mut gpu).unwrap();
            fail();
            let read = stream.download_blocking(&gpu, &mut host);
            let error = refused(read, ErrorKind::Cuda, "cudarc");
            assert_eq!(error.get_ref().unwrap().downcast_ref(), Some(&pending));
            fail();
            let written = stream.upload_blocking(&host, &mut gpu);
            refused(written, ErrorKind::Cuda, "cudarc");
            fail();
            assert_eq!(theirs.memcpy_dtoh(&gpu, &mut host), Err(pending));

            stream.download_blocking(&gpu, &mut host).unwrap();
            assert_same(&host, &data);
        }
    });
}

#[test]
fn staging_reads_and_writes_cudarcs_slices_in_order() {
    on_each_stream(|both| {
        let (theirs, data) = (&both.theirs, pattern(race_size().max(1 << 20) + 1, 4));
        let [mut first, mut second] =
            [(); 2].map(|()| theirs.alloc_zeros::<u8>(data.len()).unwrap());
        let (mut stager, mut back) = (Stager::new(both.device()), vec![0; data.len()]);
        // Pinning the chunks takes long enough to hide a race.
        stager.download(&both.ours, &first, &mut back).unwrap();
        both.delay();
        theirs.memset_zeros(&mut first).unwrap();
        stager.upload(&both.ours, &data, &mut first).unwrap();
        both.delay();
        theirs.memcpy_dtod(&first, &mut second).unwrap();
        stager.download(&both.ours, &second, &mut back).unwrap();
        assert_same(&back, &data);
    });
}

#[test]
fn lent_memory_and_links_are_arguments_for_cudarcs_launches() {
    on_each_stream(|both| {
        let host = PinnedBuffer::<u32>::zeroed(both.device(), 3).unwrap();
        let gpu = both.theirs.clone_htod(&[1u32, 2, 3]).unwrap();
        let mut arena = Arena::new(both.device(), 8).unwrap();
        let link = arena.alloc(0u64).unwrap();
        both.delay();
        let lent = both.ours.lend((host, gpu, arena), |(host, gpu, _)| {
            let mut offset = both.theirs.launch_builder(&both.offset);
            let mut store = both.theirs.launch_builder(&both.store);
            // SAFETY: the arguments are what each kernel takes, in memory that is lent.
            unsafe {
                offset
                    .arg(&host)
                    .arg(&gpu)
                    .arg(&3u64)
                    .arg(&10u64)
                    .launch(ONE_THREAD)?;
                store.arg(&link).arg(&77u64).launch(ONE_THREAD)?;
            }
            Ok(())
        });
        let (host, _, arena) = lent.unwrap().wait().unwrap();
        assert_eq!((&*host, arena.get(link).unwrap()), (&[11, 12, 13][..], &77));
    });
}

#[test]
fn our_handles_keep_cudarcs_alive_and_share_its_context() {
    on_each_stream(|both| {
        assert_eq!(both.device(), &Device::new(0).unwrap());
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (ours, weak) = (
            Stream::from_cudarc(&theirs).unwrap(),
            Arc::downgrade(&theirs),
        );
        drop(theirs);
        ours.synchronize().unwrap();
        assert_eq!(weak.strong_count(), 1);
        drop(ours);
        assert_eq!(weak.strong_count(), 0);

        let per_thread = both.theirs.context().per_thread_stream();
        refused(
            Stream::from_cudarc(&per_thread),
            ErrorKind::InvalidInput,
            "per-thread",
        );
    });
}

#[test]
fn a_slice_of_another_context_is_refused() {
    on_each_stream(|both| {
        let (cu, mut context) = (both.device().driver(), std::ptr::null_mut());
        let mut gpu = both.theirs.alloc_zeros::<u8>(1).unwrap();
        // SAFETY: the out-pointers are valid, and the context outlives the device.
        let other = unsafe {
            check(cu.cuCtxCreate_v2(&mut context, 0, 0)).unwrap();
            check(cu.cuCtxPopCurrent_v2(&mut context)).unwrap();
            pinmem::DeviceOptions::new().adopt(context).unwrap()
        };
        let result = Stream::new(&other).unwrap().upload_blocking(&[1], &mut gpu);
        refused(result, ErrorKind::WrongDevice, "another context");
        drop(other);
        // SAFETY: the context is ours, and nothing made from it is left.
        check(unsafe { cu.cuCtxDestroy_v2(context) }).unwrap();
    });
}
