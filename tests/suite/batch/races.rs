//! A batch holds its buffers until all of it has ended, by each method and each way of waiting.

use std::sync::Arc;

use pinmem::{DeviceBuffer, ErrorKind, Pieces, PinnedBuffer, Pool, RegisterOptions, Rows};

use crate::future::block_on;
use crate::support::{
    Rig, assert_same, eventually, on_gpu, open, pattern, race_size, refused, wipe,
};

/// Piece lengths that go to the kernel and to the copy engines, each with data that they divide.
fn cases() -> [(usize, Vec<u8>); 2] {
    let small = if on_gpu() { race_size() } else { 64 << 10 };
    let large = race_size().max(4 << 20);
    [(4096, pattern(small, 1)), (1 << 20, pattern(large, 2))]
}

/// The blocks of `gpu` from the last to the first, so that none merge.
fn backwards<E: pinmem::Endpoint>(gpu: E, len: usize, total: usize) -> Pieces<E> {
    Pieces::blocks([gpu], len, (0..total / len).rev())
}

#[track_caller]
fn assert_backwards(gpu: &DeviceBuffer<u8>, len: usize, data: &[u8]) {
    let found = gpu.to_vec().unwrap();
    assert_same(&Vec::from_iter(found.rchunks(len)).concat(), data);
}

#[test]
fn each_way_of_waiting_waits_for_every_piece() {
    let rig = Rig::new();
    for (len, data) in cases() {
        let (stream, total) = (&rig.stream, data.len());
        let (mut host, mut gpu) = (rig.pinned(&data), rig.gpu::<u8>(total));
        // Loading the kernel takes long enough to hide a race.
        stream
            .upload_blocking(&host, backwards(&mut gpu, len, total))
            .unwrap();
        let check = |host: &mut PinnedBuffer<u8>| {
            assert_same(host, &data);
            wipe(host);
            rig.delay(stream);
        };
        check(&mut host);
        stream
            .download_blocking(backwards(&gpu, len, total), &mut host)
            .unwrap();
        check(&mut host);
        let scoped = stream.scope(|s| {
            s.download(backwards(&gpu, len, total), &mut host)?;
            Ok(())
        });
        scoped.unwrap();
        check(&mut host);
        let gpu = Arc::new(gpu);
        let owned = stream.download(backwards(gpu.clone(), len, total), host);
        let (_, mut host) = owned.unwrap().wait().unwrap();
        check(&mut host);
        let awaited = stream.download(backwards(gpu, len, total), host).unwrap();
        check(&mut block_on(awaited.into_future()).0.unwrap().1);
    }
}

#[test]
fn a_batch_follows_the_transfers_that_it_is_made_of() {
    let (rig, data) = (Rig::new(), pattern(64 << 10, 3));
    let other = rig.new_stream();
    let mut pages = rig.gpu::<u8>(data.len()).into_chunks(1024).unwrap();
    pages.reverse();
    let (host, back) = (rig.pinned(&data), rig.host::<u8>(data.len()));
    rig.stream
        .download_blocking(Pieces::new(&pages), &mut rig.host(data.len()))
        .unwrap();
    rig.delay(&rig.stream);
    let (host, pages) = rig.stream.upload(host, Pieces::new(pages)).unwrap().split();
    let download = other.download(Pieces::new(pages.split()), back).unwrap();
    assert_same(&download.wait().unwrap().1, &data);
    assert!(host.is_done().unwrap());
}

#[test]
fn batches_in_flight_together_keep_their_own_tables() {
    let (rig, data) = (Rig::new(), pattern(16 * 256, 4));
    let host = Arc::new(rig.pinned(&data));
    let gpus: Vec<_> = (0..8).map(|_| rig.gpu::<u8>(data.len())).collect();
    let upload = |gpu| {
        rig.stream
            .upload(host.clone(), backwards(gpu, 256, data.len()))
    };
    drop(upload(rig.gpu(data.len())).unwrap());
    let transfers: Vec<_> = rig.stalled(&rig.stream, || gpus.into_iter().map(upload).collect());
    for transfer in transfers {
        assert_backwards(&transfer.unwrap().wait().unwrap().1[0], 256, &data);
    }
}

#[test]
fn a_scope_does_not_wait_for_borrowed_pieces_until_it_ends() {
    let (rig, data) = (Rig::new(), pattern(3 << 20, 7));
    let (host, mut gpu) = (rig.pinned(&data), rig.gpu::<u8>(data.len()));
    let scoped = rig.stream.scope(|s| {
        rig.stalled(s.stream(), || {
            s.upload(Pieces::new(host.rchunks(1 << 20)), Pieces::new([&mut gpu]))?;
            s.lend(vec![&host, &host], |_| Ok(())).map(drop)
        })
    });
    scoped.unwrap();
    assert_backwards(&gpu, 1 << 20, &data);
}

#[test]
fn dropping_a_batch_that_owns_its_pieces_waits() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 8));
    let (pool, mut gpu) = (Pool::new(&rig.device), rig.gpu::<u8>(data.len()));
    let mut lease = pool.lease(data.len()).unwrap();
    lease.copy_from_slice(&data);
    let scoped = rig.stream.scope(|s| {
        rig.delay(s.stream());
        drop(s.upload(Pieces::new([lease]), &mut gpu)?.split());
        pool.lease(data.len()).map(|mut next| wipe(&mut next))
    });
    scoped.unwrap();
    assert_same(&gpu.to_vec().unwrap(), &data);
}

#[test]
fn detached_leases_return_only_after_the_batch() {
    let (rig, data) = (Rig::new(), pattern(16 * 512, 5));
    let (pool, mut gpu) = (Pool::new(&rig.device), rig.gpu::<u8>(data.len()));
    let lease = |part: &[u8]| {
        let mut lease = pool.lease(512).unwrap();
        lease.copy_from_slice(part);
        lease
    };
    let leases: Vec<_> = data.chunks(512).map(lease).collect();
    let warm_up = backwards(&mut gpu, 512, data.len());
    rig.stream
        .upload_blocking(&rig.host(data.len()), warm_up)
        .unwrap();
    let gpu = rig.stalled(&rig.stream, || {
        let upload = rig
            .stream
            .upload(Pieces::new(leases), backwards(gpu, 512, data.len()));
        let (leases, gpu) = upload.unwrap().split();
        leases.detach();
        drop([(); 16].map(|()| lease(&[0; 512])));
        gpu
    });
    assert_backwards(&gpu.wait().unwrap()[0], 512, &data);
    eventually("the leases are back", || pool.stats().requested == 0);
}

/// The kernel would fault on memory that had been unregistered under it.
#[test]
fn a_shared_registration_outlasts_a_batch_of_its_slices() {
    let (rig, data) = (Rig::new(), pattern(64 << 10, 6));
    let mut gpu = rig.gpu::<u8>(data.len());
    let scoped = rig.stream.scope(|s| {
        let upload = RegisterOptions::new().with_read_only_slice(&rig.device, &data, |_| {
            rig.delay(s.stream());
            s.upload(Pieces::new(data.rchunks(1024)), &mut gpu)
        })?;
        assert!(upload.is_done()? && !rig.is_pinned(data.as_ptr()));
        Ok(())
    });
    scoped.unwrap();
    assert_backwards(&gpu, 1024, &data);
}

#[test]
fn a_batch_that_fails_halfway_has_ended_when_its_buffers_come_back() {
    let rig = Rig::simulated("driver=12.7");
    let (host, gpu) = (rig.pinned(&[1u8; 8]), rig.gpu::<u8>(8));
    rig.sim().set("fail=cuMemcpyHtoDAsync@3");
    let upload = rig.stream.upload(host, backwards(gpu, 2, 8));
    let (error, (_, gpu)) = upload.unwrap_err().into_parts();
    assert_eq!(
        (error.call(), rig.sim().pending()),
        (Some("cuMemcpyHtoDAsync_v2"), 0)
    );
    assert_eq!(
        gpu.into_inner()[0].to_vec().unwrap(),
        [0, 0, 0, 0, 1, 1, 1, 1]
    );
}

#[test]
#[allow(unsafe_code)]
fn a_capturing_stream_refuses_batches_and_rows() {
    let rig = Rig::simulated("");
    let (cu, raw, mut graph) = (
        rig.device.driver(),
        rig.stream.as_raw(),
        std::ptr::null_mut(),
    );
    let (host, mut gpu) = (rig.host::<u8>(8), rig.gpu::<u8>(16));
    ok!(cu.cuStreamBeginCapture_v2(raw, cuda_sys::driver::CUstreamCaptureMode(0)));
    let batch = rig.stream.upload_blocking(&host, backwards(&mut gpu, 1, 8));
    refused(batch, ErrorKind::Capturing, "capturing");
    let rows = rig.stream.upload_blocking(&host, Rows::new(&mut gpu, 1, 2));
    refused(rows, ErrorKind::Capturing, "capturing");
    // A first batch on another stream loads the kernel and allocates, and must not ruin the capture.
    let elsewhere = rig
        .new_stream()
        .upload_blocking(&host, backwards(&mut gpu, 1, 8));
    elsewhere.unwrap();
    ok!(cu.cuStreamEndCapture(raw, &mut graph));
    ok!(cu.cuGraphDestroy(graph));
}

/// The simulator counts it as a violation if a table is freed under its launch.
#[test]
fn a_batch_can_outlive_the_device_handle_that_launched_it() {
    let (rig, data) = (Rig::simulated(""), pattern(512, 1));
    let stream = pinmem::Stream::new(&open(&rig.machine, 0)).unwrap();
    let mut parts = rig.pinned(&data).into_chunks(32).unwrap();
    parts.reverse();
    let upload = stream.upload(Pieces::new(parts), rig.gpu(data.len()));
    let (parts, gpu) = upload.unwrap().split();
    drop(stream);
    // This copy takes the place of the first, and so drops the last hold on the second handle.
    let parts = Pieces::new(parts.split()).copy_engines_only();
    let (gpu, _) = rig.stream.download(gpu, parts).unwrap().wait().unwrap();
    assert_backwards(&gpu, 32, &data);
}
