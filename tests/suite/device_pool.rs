//! Device buffers that are allocated and freed in the order of a stream.

use bytemuck::{Pod, Zeroable};
use cuda_sim::LeakKind;
use pinmem::{DeviceBuffer, ErrorKind};

use crate::support::{Rig, assert_same, pattern, race_size, refused};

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
