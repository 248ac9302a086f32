//! Which statuses count as the end of a context, after which a borrow may be handed back.

use cuda_sim::Fault;
use pinmem::{ErrorKind, Registered};

use crate::support::{Machine, Rig, in_subprocess, pattern, refused};

/// CUDA says of none of these that it always ends the context, though each can.
const UNCERTAIN: [u32; 4] = [214, 220, 806, 911];
const CERTAIN: [u32; 12] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810];

#[test]
fn a_context_that_keeps_giving_a_fault_is_lost_and_nothing_aborts() {
    // A dead context keeps its memory, which would stay in the library's ledger.
    in_subprocess(|| {
        for code in UNCERTAIN.into_iter().chain(CERTAIN) {
            let rig = Rig::on(Machine::simulated("").allow_leaks());
            let (gpu, mut host) = (rig.gpu::<u8>(64), rig.host::<u8>(64));
            let waited = rig.stream.scope(|s| {
                s.download(&gpu, &mut host)?;
                rig.sim().kill_contexts(code);
                Ok(())
            });
            let error = refused(waited, ErrorKind::ContextLost, "restart the process");
            assert_eq!(error.code(), Some(code as i32));
            let later = rig.stream.download_blocking(&gpu, &mut host);
            refused(later, ErrorKind::ContextLost, "restart the process");
        }
    });
}

/// The library tells a fault that ended the context from one that did not by this call.
#[test]
#[allow(unsafe_code)]
fn a_dead_context_repeats_its_status_to_a_query_of_its_memory() {
    in_subprocess(|| {
        let rig = Rig::on(Machine::new().allow_leaks());
        let cu = rig.device.driver();
        let ask = || {
            rig.device
                .with_context(|| status!(cu.cuMemGetInfo_v2(&mut 0, &mut 0)))
        };
        assert_eq!(ask().unwrap(), 0);
        ok!(cu.cuCtxPushCurrent_v2(rig.device.as_raw()));
        rig.launch(&rig.stream, c"store", 1, &[8, 0]).unwrap();
        refused(rig.stream.synchronize(), ErrorKind::ContextLost, "(700)");
        assert_eq!(status!(cu.cuMemGetInfo_v2(&mut 0, &mut 0)), 700);
    });
}

/// With the MPS server gone, even the calls that need no context fail.
#[test]
fn a_fault_that_every_call_repeats_does_not_abort_a_blocking_copy() {
    in_subprocess(|| {
        for code in UNCERTAIN {
            let rig = Rig::on(Machine::simulated("").allow_leaks());
            let (gpu, mut host) = (rig.gpu::<u8>(64), rig.host::<u8>(64));
            let waited = rig.stream.scope(|s| {
                s.download(&gpu, &mut host)?;
                rig.sim().kill_contexts(code);
                rig.sim().fail(Fault::any().code(code));
                Ok(())
            });
            refused(waited, ErrorKind::ContextLost, "restart the process");
        }
    });
}

#[test]
fn a_fault_that_the_context_survives_does_not_cut_a_wait_short() {
    for code in UNCERTAIN {
        let (rig, data) = (Rig::simulated("hardware-kills=0"), pattern(64, 1));
        let (gpu, mut host) = (rig.uploaded(&data), rig.host::<u8>(64));
        for wait in ["cuStreamQuery", "cuStreamSynchronize"] {
            rig.sim().fail(Fault::call(wait).code(code));
        }
        let copied = rig.stream.download_blocking(&gpu, &mut host);
        assert_eq!((rig.sim().pending(), &host[..]), (0, &data[..]), "{code}");
        refused(copied, ErrorKind::Cuda, "cuStreamQuery");
    }
}

#[test]
fn another_devices_refusal_of_a_registration_leaves_the_context_usable() {
    let rig = Rig::simulated("");
    let refusal = Fault::call("cuMemHostRegister").nth(1).code(911);
    rig.sim().fail(refusal);
    let register = || Registered::new(&rig.device, vec![0u8; 64]);
    let error = refused(register(), ErrorKind::Cuda, "(911)");
    assert!(!error.to_string().contains("restart"), "{error}");
    assert!(rig.is_pinned(register().unwrap().as_ptr()));
}

#[test]
fn a_driver_that_cannot_serve_this_process_is_unavailable() {
    for code in [102, 805, 807, 808, 809, 919] {
        let machine = Machine::simulated(&format!("init={code}"));
        let opened = crate::support::options(&machine).open(0);
        let error = refused(opened, ErrorKind::Unavailable, "pinmem-cli probe");
        assert!(error.problem().ends_with(&format!("({code})")), "{error}");
    }
}
