//! Ends of a copy that belong to someone else.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::Bytes;
use pinmem::{ErrorKind, ForeignDevice, ForeignHost, Pieces, RegisterFlags, RegisterOptions};

use crate::support::{Rig, assert_same, eventually, open, pattern, race_size, refused, wipe};

#[test]
fn a_detached_transfer_keeps_both_owners_until_it_ends() {
    let (rig, data) = (Rig::new(), pattern(4096, 1));
    let (host, gpu) = (Arc::new(rig.pinned(&data)), Arc::new(rig.gpu::<u8>(4096)));
    let holders = || [Arc::strong_count(&host), Arc::strong_count(&gpu)];
    // SAFETY: the owners keep the memory, which nothing else uses until they are let go.
    let (from, to) = unsafe {
        (
            ForeignHost::new(host.as_ptr().cast_mut(), 4096, host.clone()).unwrap(),
            ForeignDevice::<u8, _>::new(&rig.device, gpu.address(), 4096, gpu.clone()).unwrap(),
        )
    };
    rig.stalled(&rig.stream, || {
        rig.stream.upload(from, to).unwrap().detach();
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(holders(), [2, 2]);
    });
    eventually("the owners are let go", || holders() == [1, 1]);
    assert_same(&gpu.to_vec().unwrap(), &data);
}

#[test]
fn dropping_a_transfer_waits_even_if_the_owners_need_no_drop() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 2));
    let (mut host, gpu) = (rig.host::<u8>(data.len()), rig.uploaded(&data));
    // SAFETY: both buffers outlive the transfer, and are left alone until it has been dropped.
    let (from, to) = unsafe {
        (
            ForeignDevice::<u8, _>::new(&rig.device, gpu.address(), gpu.len(), ()).unwrap(),
            ForeignHost::new(host.as_mut_ptr(), gpu.len(), ()).unwrap(),
        )
    };
    rig.delay(&rig.stream);
    let (from, to) = rig.stream.download(from, to).unwrap().split();
    drop(to);
    assert_same(&host, &data);
    drop(from);
}

#[test]
fn nonsense_and_the_wrong_gpu_are_refused() {
    let rig = Rig::simulated("gpus=2");
    let (other, gpu) = (open(&rig.machine, 1), rig.gpu::<u8>(1));
    // SAFETY: the first two are refused, and the third is never copied.
    unsafe {
        let null = ForeignHost::new(std::ptr::null_mut::<u8>(), 1, "owner");
        assert_eq!(null.unwrap_err().into_parts().1, "owner");
        let wrapping = ForeignDevice::<u8, _>::new(&rig.device, u64::MAX, 2, ());
        refused(wrapping, ErrorKind::InvalidInput, "not a range");
        let elsewhere = ForeignDevice::new(&other, gpu.address(), 1, ()).unwrap();
        refused(
            rig.stream.upload(&[1u8], elsewhere),
            ErrorKind::WrongDevice,
            "GPU 1",
        );
    }
}

#[test]
fn a_raw_registration_is_an_end_and_a_read_only_one_only_a_source() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 3));
    let (mut memory, mut gpu) = (vec![0u8; data.len()], rig.uploaded(&data));
    let register = |memory: &mut [u8], flags| {
        let options = RegisterOptions::new().flags(RegisterFlags::default() | flags);
        // SAFETY: the memory outlives each registration, and is left alone during its copies.
        unsafe { options.register_raw(&rig.device, memory.as_mut_ptr(), memory.len()) }.unwrap()
    };
    let raw = register(&mut memory, RegisterFlags::empty());
    rig.delay(&rig.stream);
    let (returned, raw) = rig.stream.download(gpu, raw).unwrap().wait().unwrap();
    raw.unregister().unwrap();
    assert_same(&memory, &data);

    gpu = returned;
    wipe(&mut memory);
    let mut raw = register(&mut memory, RegisterFlags::READ_ONLY);
    let written = rig.stream.download_blocking(&gpu, &mut raw);
    refused(written, ErrorKind::InvalidInput, "registered as read-only");
    rig.stream.upload_blocking(&raw, &mut gpu).unwrap();
    assert_same(&gpu.to_vec().unwrap(), &memory);
}

#[test]
fn bytes_are_a_source_pinned_or_not() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 4));
    let (pinned, plain) = (Bytes::from(rig.pinned(&data)), Bytes::from(data.clone()));
    let (start, half) = (pinned.as_ptr(), data.len() / 2);
    let frames = Pieces::new([plain.slice(..half), pinned.slice(half..)]);
    let gpus = [(); 2].map(|()| rig.gpu::<u8>(data.len()));
    let [first, second] = gpus;
    let gathered = rig.stream.upload(frames, first).unwrap();
    rig.delay(&rig.stream);
    let whole = rig.stream.upload(pinned, second).unwrap();
    assert_same(&gathered.wait().unwrap().1.to_vec().unwrap(), &data);
    assert!(rig.is_pinned(start));
    assert_same(&whole.wait().unwrap().1.to_vec().unwrap(), &data);
}

#[test]
fn write_combined_memory_with_another_device_address_stays_out_of_the_batch_call() {
    let (rig, data) = (Rig::simulated("combined-pointer=0"), pattern(64, 3));
    let mut host = pinmem::WriteCombinedBuffer::zeroed(&rig.device, 64).unwrap();
    host.write(0, &data).unwrap();
    for count in [2, 64] {
        let mut gpu = rig.gpu::<u8>(count);
        let backwards = Pieces::blocks([&mut gpu], 1, (0..count).rev()).copy_engines_only();
        rig.stream
            .upload_blocking(pinmem::Part::new(&host, ..count), backwards)
            .unwrap();
        assert!(gpu.to_vec().unwrap().iter().rev().eq(&data[..count]));
    }
}
