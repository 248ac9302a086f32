//! Graphs made by raw calls.

use std::ptr::null_mut;

use cuda_sim::ViolationKind;
use cuda_sys::driver::{CUgraphExec, CUstreamCaptureMode};

use crate::support::{Machine, Rig};

/// A graph that uploads one byte.
fn upload(rig: &Rig, to: u64, from: *const u8) -> CUgraphExec {
    let (cu, stream) = (rig.device.driver(), rig.stream.as_raw());
    let (mut graph, mut executable) = (null_mut(), null_mut());
    let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    ok!(cu.cuStreamBeginCapture_v2(stream, relaxed));
    ok!(cu.cuMemcpyHtoDAsync_v2(to, from.cast(), 1, stream));
    ok!(cu.cuStreamEndCapture(stream, &mut graph));
    ok!(cu.cuGraphInstantiateWithFlags(&mut executable, graph, 0));
    ok!(cu.cuGraphDestroy(graph));
    executable
}

#[test]
fn a_launch_reads_its_source_anew_and_outlives_its_graph() {
    let rig = Rig::new();
    let (cu, gpu) = (rig.device.driver(), rig.gpu::<u8>(1));
    for host in [&mut *rig.host::<u8>(1), &mut [0]] {
        let launch = || {
            let graph = upload(&rig, gpu.address(), host.as_ptr());
            host[0] = gpu.to_vec().unwrap()[0] + 1;
            ok!(cu.cuGraphLaunch(graph, rig.stream.as_raw()));
            ok!(cu.cuGraphExecDestroy(graph));
        };
        rig.device.with_context(launch).unwrap();
        rig.stream.synchronize().unwrap();
        assert_eq!(gpu.to_vec().unwrap(), host);
    }
}

#[test]
fn a_launch_after_its_memory_has_gone_is_a_violation_even_if_the_address_is_back() {
    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let (cu, host, gpu) = (rig.device.driver(), rig.host::<u8>(1), rig.gpu::<u8>(1));
    let launch = || {
        let graph = upload(&rig, gpu.address(), host.as_ptr());
        drop(host);
        let _next = rig.host::<u8>(1);
        ok!(cu.cuGraphLaunch(graph, rig.stream.as_raw()));
    };
    rig.device.with_context(launch).unwrap();
    let kinds = Vec::from_iter(rig.sim().take_violations().iter().map(|it| it.kind));
    assert_eq!(kinds, [ViolationKind::ReleasedInFlight]);
}
