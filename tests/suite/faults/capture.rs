//! Graph capture: pinmem ruins nobody's, and puts nothing into one.

use std::{ptr::null_mut, thread};

use cuda_sys::driver::CUstreamCaptureMode;
use pinmem::{AllocOptions, DeviceBuffer, ErrorKind, Method, PinnedBuffer, Stager, Stream};

use super::{
    KIB, MIB,
    everything::{Everything, Releaser, finish_and_release},
    limit_time,
    steps::Bench,
    workloads::ALL,
};
use crate::support::{Machine, Rig, in_subprocess, open, pattern, refused};

/// Runs `f` while `stream` captures in global mode, and gives the status of the capture's end.
fn capturing(stream: &Stream, f: impl FnOnce()) -> u32 {
    let (device, raw, mut graph) = (stream.device(), stream.as_raw(), null_mut());
    let (cu, mode) = (
        device.driver(),
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
    );
    // Not `with_context`, which would change this thread's capture mode.
    ok!(cu.cuCtxPushCurrent_v2(device.as_raw()));
    ok!(cu.cuStreamBeginCapture_v2(raw, mode));
    f();
    let end = status!(cu.cuStreamEndCapture(raw, &mut graph));
    if end == 0 {
        ok!(cu.cuGraphDestroy(graph));
    }
    ok!(cu.cuCtxPopCurrent_v2(&mut null_mut()));
    end
}

fn beside_capture(stream: &Stream, f: impl FnOnce() + Send) -> u32 {
    capturing(stream, || thread::scope(|scope| drop(scope.spawn(f))))
}

#[test]
fn nothing_ruins_another_threads_capture() {
    in_subprocess(|| {
        limit_time();
        let (rig, releaser) = (&Rig::new(), &Releaser::new());
        let (machine, device, theirs) = (&rig.machine, &rig.device, rig.new_stream());
        let mut ruined = Vec::new();
        let mut case = |name: &str, f: &(dyn Fn() -> pinmem::Result<()> + Sync)| {
            let mut result = Ok(());
            let end = beside_capture(&theirs, || result = f());
            if end != 0 || result.is_err() {
                ruined.push(format!("{name} gave {result:?}, and the capture {end}"));
            }
        };
        for (name, workload) in ALL {
            case(name, &|| workload(&Bench::new(rig, releaser)));
        }
        case("pinning on several threads", &|| {
            let options = AllocOptions::new().method(Method::Pages).threads(4);
            options.zeroed::<u8>(device, 16 * MIB).map(drop)
        });
        case("a device and one of everything", &|| {
            let mut everything = Everything::new(machine, 1);
            everything.check();
            drop(everything);
            releaser.catch_up();
            Ok(())
        });
        assert!(ruined.is_empty(), "{ruined:#?}");

        let control = beside_capture(&theirs, || {
            let cu = device.driver();
            ok!(cu.cuCtxSetCurrent(device.as_raw()));
            assert_eq!(status!(cu.cuMemHostAlloc(&mut null_mut(), 4 * MIB, 0)), 900);
        });
        assert_eq!(control, 901, "a raw allocation should ruin the capture");
        finish_and_release(machine);
    });
}

#[test]
fn a_capturing_stream_refuses_work_and_hands_the_buffers_back() {
    in_subprocess(|| {
        limit_time();
        let machine = Machine::new();
        let device = open(&machine, 0);
        let (stream, data) = (Stream::new(&device).unwrap(), pattern(64 * KIB, 1));
        let host = PinnedBuffer::from_slice(&device, &data).unwrap();
        let mut ends = Some((host, DeviceBuffer::zeroed(&device, data.len()).unwrap()));
        let refuse = |result: pinmem::Result<()>| {
            drop(refused(result, ErrorKind::Capturing, "end the capture"))
        };
        let launch = |_| panic!("the launch closure ran");

        let end = capturing(&stream, || {
            let (host, gpu) = ends.take().unwrap();
            let (error, (host, gpu)) = stream.upload(host, gpu).unwrap_err().into_parts();
            refuse(Err(error));
            let (error, (gpu, host)) = stream.download(gpu, host).unwrap_err().into_parts();
            refuse(Err(error));
            let (error, mut host) = stream.lend(host, launch).unwrap_err().into_parts();
            refuse(Err(error));
            let mut gpu = gpu;
            refuse(stream.upload_blocking(&host, &mut gpu));
            refuse(stream.download_blocking(&gpu, &mut host));
            refuse(stream.scope(|s| s.upload(&host, &mut gpu).map(drop)));
            refuse(stream.scope(|s| s.download(&gpu, &mut host).map(drop)));
            refuse(stream.scope(|s| s.lend(&mut host, launch).map(drop)));
            let mut stager = Stager::new(&device);
            refuse(stager.upload(&stream, &data, &mut gpu));
            refuse(stager.download_writer(&stream, &gpu, Vec::new()));
            let mut plan = pinmem::StagingPlan::new();
            plan.upload(&data, &mut gpu);
            refuse(stager.run(&stream, plan));
            // The capturing thread itself may pin and unpin.
            drop(PinnedBuffer::<u8>::zeroed(&device, 4 * MIB).unwrap());
            ends = Some((host, gpu));
        });
        assert_eq!(end, 0, "the refusals ruined the capture");

        let (host, gpu) = ends.unwrap();
        assert!(gpu.to_vec().unwrap() == vec![0; data.len()]);
        let (_, gpu) = stream.upload(host, gpu).unwrap().wait().unwrap();
        assert!(gpu.to_vec().unwrap() == data);
    });
}
