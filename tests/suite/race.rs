//! Each test here reads or overwrites memory the moment that pinmem allows it, while the copy
//! before was made late. A missing wait shows as wrong bytes.

use std::{
    io, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use pinmem::{
    Device, DeviceBuffer, Part, PinnedBuffer, RegisterOptions, Registered, Scope, Stream,
};

use crate::support::{Machine, Rig, assert_same, pattern, race_size, wipe};

/// `data`, on the GPU and in pinned memory, and an empty buffer on each side.
struct Buffers {
    data: Vec<u8>,
    full_gpu: DeviceBuffer<u8>,
    full_host: PinnedBuffer<u8>,
    gpu: DeviceBuffer<u8>,
    host: PinnedBuffer<u8>,
}

impl Buffers {
    fn new(rig: &Rig) -> Self {
        let data = pattern(race_size(), 1);
        let full_host = rig.pinned(&data);
        Self {
            full_gpu: rig.uploaded(&full_host),
            full_host,
            gpu: rig.gpu(data.len()),
            host: rig.host(data.len()),
            data,
        }
    }
}

/// Checks the GPU's bytes, once all that is queued has run.
#[track_caller]
fn assert_arrived(device: &Device, gpu: &DeviceBuffer<u8>, data: &[u8]) {
    device.synchronize().unwrap();
    assert_same(&gpu.to_vec().unwrap(), data);
}

#[test]
fn an_owned_transfer_gives_nothing_back_early() {
    let rig = Rig::new();
    let buffers = Buffers::new(&rig);
    rig.delay(&rig.stream);
    let (_gpu, host) = rig
        .stream
        .download(buffers.full_gpu, buffers.host)
        .unwrap()
        .wait()
        .unwrap();
    assert_same(&host, &buffers.data);

    rig.delay(&rig.stream);
    let (mut host, gpu) = rig
        .stream
        .upload(host, buffers.gpu)
        .unwrap()
        .wait()
        .unwrap();
    wipe(&mut host);
    assert_arrived(&rig.device, &gpu, &buffers.data);
}

#[test]
fn a_blocking_copy_has_ended_when_it_returns() {
    let rig = Rig::new();
    let mut buffers = Buffers::new(&rig);
    rig.delay(&rig.stream);
    rig.stream
        .download_blocking(&buffers.full_gpu, &mut buffers.host[..])
        .unwrap();
    assert_same(&buffers.host, &buffers.data);

    rig.delay(&rig.stream);
    rig.stream
        .upload_blocking(&buffers.host[..], &mut buffers.gpu)
        .unwrap();
    wipe(&mut buffers.host);
    assert_arrived(&rig.device, &buffers.gpu, &buffers.data);
}

#[test]
fn a_new_device_buffer_is_ready_for_any_stream() {
    let rig = Rig::new();
    let mut buffers = Buffers::new(&rig);
    let filled = rig.uploaded(&buffers.full_host);
    wipe(&mut buffers.full_host);
    rig.stream
        .download_blocking(&filled, &mut buffers.host)
        .unwrap();
    assert_same(&buffers.host, &buffers.data);

    // A fill that was still queued would land on top of the upload.
    let mut zeroed = rig.gpu(buffers.data.len());
    rig.stream
        .upload_blocking(&buffers.host, &mut zeroed)
        .unwrap();
    assert_arrived(&rig.device, &zeroed, &buffers.data);
}

#[test]
fn a_scope_waits_however_it_ends() {
    // A forgotten transfer leaks its event.
    let rig = Rig::on(Machine::new().allow_leaks());
    let mut buffers = Buffers::new(&rig);
    for ending in ["drop", "forget", "error", "panic"] {
        wipe(&mut buffers.host);
        rig.delay(&rig.stream);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            rig.stream.scope(|s| {
                let transfer = s.download(&buffers.full_gpu, &mut buffers.host)?;
                match ending {
                    "drop" => drop(transfer),
                    "forget" => mem::forget(transfer),
                    "error" => return Err(io::Error::other("on purpose").into()),
                    _ => panic!("on purpose"),
                }
                Ok(())
            })
        }));
        assert_same(&buffers.host, &buffers.data);
        let expected = (ending != "panic").then_some(ending != "error");
        assert_eq!(outcome.ok().map(|result| result.is_ok()), expected);
    }
}

#[test]
fn a_scope_waits_for_its_last_copy_and_for_those_before_a_refused_one() {
    let rig = Rig::new();
    let mut buffers = Buffers::new(&rig);
    let (middle, mut short) = (buffers.data.len() / 2, [0]);
    let (front, back) = buffers.host.split_at_mut(middle);
    let result = rig.stream.scope(|s| {
        s.download(buffers.full_gpu.slice(..middle)?, front)?
            .wait()?;
        rig.delay(s.stream());
        s.download(buffers.full_gpu.slice(middle..)?, back)?;
        s.download(&buffers.full_gpu, &mut short).map(drop)
    });
    assert_same(&buffers.host[middle..], &buffers.data[middle..]);
    assert!(result.is_err());
}

#[test]
fn waiting_in_a_scope_hands_a_borrow_back_for_reuse() {
    let rig = Rig::new();
    let mut buffers = Buffers::new(&rig);
    rig.delay(&rig.stream);
    let scoped = rig.stream.scope(|s| {
        let (_, host) = s.download(&buffers.full_gpu, &mut buffers.host)?.wait()?;
        assert_same(host, &buffers.data);
        rig.delay(s.stream());
        s.upload(host, &mut buffers.gpu).map(drop)
    });
    scoped.unwrap();
    wipe(&mut buffers.host);
    assert_arrived(&rig.device, &buffers.gpu, &buffers.data);
}

#[test]
fn dropping_a_transfer_waits_even_in_a_panic() {
    let rig = Rig::new();
    let buffers = Buffers::new(&rig);
    let mut host = Arc::new(buffers.full_host);
    for panics in [false, true] {
        Arc::get_mut(&mut host)
            .unwrap()
            .copy_from_slice(&buffers.data);
        let gpu = rig.gpu(buffers.data.len());
        rig.delay(&rig.stream);
        // Only the source's half is dropped, since freeing memory would wait by itself.
        let (source, gpu) = rig.stream.upload(host.clone(), gpu).unwrap().split();
        let outcome = catch_unwind(AssertUnwindSafe(move || {
            let _in_flight = source;
            assert!(!panics, "on purpose");
        }));
        wipe(Arc::get_mut(&mut host).unwrap());
        assert_eq!(outcome.is_err(), panics);
        assert_same(&gpu.wait().unwrap().to_vec().unwrap(), &buffers.data);
    }
}

#[test]
fn a_chain_is_ordered_across_streams() {
    let rig = Rig::new();
    let buffers = Buffers::new(&rig);
    let (second, third) = (rig.new_stream(), rig.new_stream());
    let zeros = rig.host(buffers.data.len());
    rig.delay(&rig.stream);
    let (_source, gpu) = rig
        .stream
        .upload(buffers.full_host, buffers.gpu)
        .unwrap()
        .split();
    // A read after a write, and then a write after that read.
    let (gpu, host) = second
        .download(Part::new(gpu, ..), buffers.host)
        .unwrap()
        .split();
    let _overwritten = third.upload(zeros, gpu).unwrap().wait().unwrap();
    assert_same(&host.wait().unwrap(), &buffers.data);
}

#[test]
fn a_chain_is_ordered_across_nested_scopes() {
    fn relay<'a>(
        up: &Scope<'a, '_>,
        down: &Stream,
        buffers: &'a mut Buffers,
    ) -> pinmem::Result<()> {
        let (_, gpu) = up.upload(&buffers.full_host, &mut buffers.gpu)?.split();
        down.scope(|s| s.download(gpu, &mut buffers.host).map(drop))?;
        assert_same(&buffers.host, &buffers.data);
        Ok(())
    }
    let rig = Rig::new();
    let (mut buffers, down) = (Buffers::new(&rig), rig.new_stream());
    rig.delay(&rig.stream);
    let buffers = &mut buffers;
    rig.stream
        .scope(move |up| relay(up, &down, buffers))
        .unwrap();
}

#[test]
fn an_event_orders_one_stream_after_another() {
    let rig = Rig::new();
    let (buffers, other) = (Buffers::new(&rig), rig.new_stream());
    rig.delay(&rig.stream);
    let upload = rig.stream.upload(buffers.full_host, buffers.gpu).unwrap();
    other.wait_event(&rig.stream.record().unwrap()).unwrap();
    other.synchronize().unwrap();
    assert!(upload.is_done().unwrap());
}

#[test]
fn both_directions_run_at_once() {
    let rig = Rig::new();
    let (mut buffers, down) = (Buffers::new(&rig), rig.new_stream());
    rig.delay(&rig.stream);
    rig.delay(&down);
    let both = rig.stream.scope(|up| {
        up.upload(&buffers.full_host, &mut buffers.gpu)?;
        down.scope(|down| {
            down.download(&buffers.full_gpu, &mut buffers.host)
                .map(drop)
        })
    });
    both.unwrap();
    wipe(&mut buffers.full_host);
    assert_same(&buffers.host, &buffers.data);
    assert_arrived(&rig.device, &buffers.gpu, &buffers.data);
}

#[test]
fn registered_memory_is_waited_for_too() {
    let rig = Rig::new();
    let data = pattern(race_size(), 2);
    let host = Registered::new(&rig.device, vec![0; data.len()]).unwrap();
    let gpu = rig.uploaded(&data);
    rig.delay(&rig.stream);
    let (gpu, host) = rig.stream.download(gpu, host).unwrap().wait().unwrap();
    assert_same(&host, &data);

    let mut plain = host.into_inner().unwrap();
    wipe(&mut plain);
    let lent = RegisterOptions::new().with_slice(&rig.device, &mut plain, |pinned| {
        rig.delay(&rig.stream);
        rig.stream
            .scope(|s| s.download(&gpu, &mut *pinned).map(drop))?;
        assert_same(pinned, &data);
        Ok(())
    });
    lent.unwrap();
}

/// The real driver happens to wait when it unregisters; the simulator calls relying on it misuse.
#[test]
fn a_shared_registration_outlasts_an_upload_through_another_reference() {
    let rig = Rig::new();
    let data = pattern(race_size(), 3);
    let mut gpu = rig.gpu(data.len());
    let scoped = rig.stream.scope(|s| {
        let dest = &mut gpu;
        let upload = RegisterOptions::new().with_read_only_slice(&rig.device, &data, |_| {
            rig.delay(s.stream());
            s.upload(&data, dest)
        })?;
        assert!(upload.is_done()? && !rig.is_pinned(data.as_ptr()));
        Ok(())
    });
    scoped.unwrap();
    assert_arrived(&rig.device, &gpu, &data);
}
