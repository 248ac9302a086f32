//! Device buffers that are allocated and freed in the order of a stream.

use bytemuck::{Pod, Zeroable};
use cuda_sim::LeakKind;
use pinmem::{Device, DeviceBuffer, ErrorKind, Stream};

use crate::support::{
    Machine, Rig, assert_same, eventually, in_subprocess, on_gpu, open, pattern, race_size, refused,
};

const GIB: usize = 1 << 30;

#[test]
fn neither_allocating_nor_dropping_waits_for_the_gpu() {
    let (rig, data) = (Rig::new(), pattern(4096, 1));
    let (busy, host, mut back) = (rig.new_stream(), rig.pinned(&data), rig.host::<u8>(4096));
    let waiting = (rig.host::<u8>(1), rig.gpu::<u8>(1));
    drop(DeviceBuffer::<u8>::zeroed_on(&rig.stream, 1).unwrap());
    let _ended = rig.stalled(&busy, || {
        let stuck = busy.upload(waiting.0, waiting.1).unwrap();
        drop(DeviceBuffer::<u8>::zeroed_on(&busy, 4096).unwrap());
        for _ in 0..3 {
            let mut gpu = DeviceBuffer::zeroed_on(&rig.stream, 4096).unwrap();
            rig.stream.upload_blocking(&host, &mut gpu).unwrap();
            rig.stream.download_blocking(&gpu, &mut back).unwrap();
        }
        stuck
    });
    assert_same(&back, &data);
}

#[test]
fn other_streams_wait_until_it_is_zeroed() {
    let (rig, data) = (Rig::new(), pattern(race_size(), 2));
    let (other, host) = (rig.new_stream(), rig.pinned(&data));
    for _ in 0..2 {
        rig.delay(&rig.stream);
        let mut front = DeviceBuffer::zeroed_on(&rig.stream, data.len() + 4).unwrap();
        let back = front.split_off(data.len()).unwrap();
        other.upload_blocking(&host, &mut front).unwrap();
        rig.stream.synchronize().unwrap();
        assert_same(&front.to_vec().unwrap(), &data);
        assert_eq!(back.to_vec().unwrap(), [0; 4]);
    }
    rig.delay(&rig.stream);
    let reused = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 4096).unwrap();
    assert_eq!(reused.to_vec().unwrap(), [0; 4096]);
}

#[test]
fn odd_types_and_lengths_work_or_are_refused() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);

    let rig = Rig::new();
    let _odd = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 1).unwrap();
    let pages = DeviceBuffer::<Page>::zeroed_on(&rig.stream, 2).unwrap();
    assert!(pages.address().is_multiple_of(4096));
    assert!(pages.to_vec().unwrap()[1].0 == [0; 4096]);
    assert!(
        DeviceBuffer::<u8>::zeroed_on(&rig.stream, 0)
            .unwrap()
            .is_empty()
    );
    let overflowing = DeviceBuffer::<u64>::zeroed_on(&rig.stream, usize::MAX);
    refused(overflowing, ErrorKind::InvalidInput, "overflow");

    let rig = Rig::simulated("memory=1G");
    let too_large = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 2 << 30);
    refused(too_large, ErrorKind::OutOfMemory, "asked for 2.0 GiB");
}

#[test]
fn a_gpu_without_memory_pools_gets_ordinary_memory() {
    let rig = Rig::simulated("fail=cuMemPoolCreate:801");
    for _ in 0..2 {
        let gpu = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 3).unwrap();
        assert_eq!(gpu.to_vec().unwrap(), [0; 3]);
    }
    assert_eq!(rig.sim().calls("cuMemPoolCreate"), 1);
}

#[test]
#[allow(unsafe_code)]
fn a_capture_gets_neither_the_allocation_nor_the_free() {
    let rig = Rig::simulated("");
    let (cu, raw, mut graph) = (
        rig.device.driver(),
        rig.stream.as_raw(),
        std::ptr::null_mut(),
    );
    let gpu = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 8).unwrap();
    ok!(cu.cuStreamBeginCapture_v2(raw, cuda_sys::driver::CUstreamCaptureMode(0)));
    let during = DeviceBuffer::<u8>::zeroed_on(&rig.stream, 8);
    refused(during, ErrorKind::Capturing, "capturing");
    drop(gpu);
    assert!(
        rig.sim()
            .leaks()
            .iter()
            .all(|leak| leak.kind != LeakKind::DeviceMemory)
    );
    ok!(cu.cuStreamEndCapture(raw, &mut graph));
    ok!(cu.cuGraphDestroy(graph));
}

#[allow(unsafe_code)]
fn free_on_gpu(device: &Device) -> usize {
    let mut free = 0;
    let ask = || ok!(device.driver().cuMemGetInfo_v2(&mut free, &mut 0));
    device.with_context(ask).unwrap();
    free
}

#[test]
fn dropped_memory_goes_back_to_the_gpu_with_no_wait_of_the_callers() {
    in_subprocess(|| {
        let (rig, bytes) = (Rig::new(), if on_gpu() { 8 * GIB } else { GIB + GIB / 8 });
        let before = free_on_gpu(&rig.device);
        let large = DeviceBuffer::<u8>::zeroed_on(&rig.stream, bytes).unwrap();
        assert!(free_on_gpu(&rig.device) <= before - bytes);
        drop(large);
        let held = || before.saturating_sub(free_on_gpu(&rig.device));
        // A first fill can take a little memory of the driver's own.
        eventually("only the reserve is held", || held() <= GIB + GIB / 64);
        println!("of {bytes} bytes, {} are still held", held());
    });
}

#[test]
#[allow(unsafe_code)]
fn memory_from_before_a_reset_is_still_freed() {
    let machine = Machine::simulated("");
    for reopen_first in [true, false] {
        let device = open(&machine, 0);
        let (before, stream) = (free_on_gpu(&device), Stream::new(&device).unwrap());
        let old = DeviceBuffer::<u8>::zeroed_on(&stream, 8 << 20).unwrap();
        ok!(machine.driver().cuDevicePrimaryCtxReset_v2(0));
        let reopened = reopen_first.then(|| open(&machine, 0));
        drop((old, stream, device));
        assert_eq!(
            free_on_gpu(&reopened.unwrap_or_else(|| open(&machine, 0))),
            before
        );
    }
}
