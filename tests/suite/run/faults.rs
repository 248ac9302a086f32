//! Failures of our own calls, which the program must not notice.

use std::ptr::null_mut;

use super::client::{Client, Form, LARGE, control};
use super::{run, simulated};
use crate::support::{assert_same, pattern, subprocess};

/// Has `work` fail at each call of the driver in turn, in a new context each time. `work` gets the
/// faults to set, and is run until none of them is reached.
fn at_each_call(onwards: bool, work: impl Fn(&Client, &dyn Fn())) {
    let cu = Client::start().cu;
    for nth in 1.. {
        let client = Client::create(cu, 0);
        let plus = if onwards { "+" } else { "" };
        work(&client, &|| {
            drop(control(&format!("set fail=*@{nth}{plus}")))
        });
        let fired = control("fired");
        control("clear-faults");
        assert!(
            onwards || client.current() == client.context,
            "after {fired}"
        );
        ok!(cu.cuCtxDestroy_v2(client.context));
        if fired.is_empty() {
            return assert!(nth > 1);
        }
    }
}

/// One core stages this in few pieces, so there are few calls to fail.
fn on_one_core() {
    // SAFETY: zeros are a valid set, and the process is this test's own.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
}

#[test]
fn whichever_call_of_ours_fails_the_copy_is_done() {
    if !super::stages_downloads() {
        return;
    }
    if let Some(program) = subprocess() {
        let ran = run(&[], &simulated(program, "polls=0"));
        return assert!(ran.count("/staged_bytes") < ran.count("/pageable_copy_bytes"));
    }
    let (data, form) = (pattern(LARGE, 1), Form::default());
    for is_upload in [false, true] {
        if is_upload {
            on_one_core();
        }
        at_each_call(false, |client, fail| {
            let (pinned, mut back) = (client.pinned(LARGE, 4), vec![0; LARGE]);
            if is_upload {
                fail();
                assert_eq!(client.upload(form, 0, &data), 0, "{}", control("fired"));
                if !control("fired").is_empty() {
                    assert_eq!(client.download(form, 0, pinned), 0);
                    assert_same(pinned, &data);
                }
            } else {
                pinned.copy_from_slice(&data);
                assert_eq!(client.upload(form, 0, pinned), 0);
                fail();
                assert_eq!(
                    client.download(form, 0, &mut back),
                    0,
                    "{}",
                    control("fired")
                );
                assert_same(&back, &data);
            }
        });
    }
}

#[test]
fn whichever_call_of_ours_fails_memory_is_allocated_and_freed() {
    if let Some(program) = subprocess() {
        let ran = run(&[], &simulated(program, ""));
        return assert!((1..ran.count("/pinning/calls")).contains(&ran.count("/tuned/calls")));
    }
    at_each_call(false, |client, fail| {
        fail();
        let memory = client.pinned(LARGE, 0);
        memory.fill(1);
        ok!(client.cu.cuMemFreeHost(memory.as_mut_ptr().cast()));
        assert_eq!(control("pinned"), "0", "after {}", control("fired"));
    });
}

#[test]
fn a_driver_that_fails_for_good_gives_the_program_its_error_and_no_abort() {
    if let Some(program) = subprocess() {
        return assert!(run(&[], &simulated(program, "polls=0")).count("/staged_bytes") > 0);
    }
    on_one_core();
    let data = pattern(LARGE, 1);
    at_each_call(true, |client, fail| {
        fail();
        let status = client.upload(Form::default(), 0, &data);
        assert!(status == 999 && !control("fired").is_empty() || status == 0);
        let fired = control("fired");
        control("finish");
        assert!(
            status == 0 || fired.ends_with("cuMemcpyHtoD_v2\n"),
            "{fired}"
        );
    });
}

#[test]
fn with_no_room_for_a_ring_the_driver_copies_and_is_not_asked_for_ever() {
    if let Some(program) = subprocess() {
        let ran = run(&[], &simulated(program, "pin-limit=1M"));
        let counts = ["/pageable_copy_bytes", "/staged_bytes", "/pinned_bytes"];
        return assert_eq!(counts.map(|it| ran.count(it)), [20 * LARGE, 0, 0]);
    }
    let (client, data, mut back) = (Client::start(), pattern(LARGE, 1), vec![0; LARGE]);
    for _ in 0..10 {
        assert_eq!(client.upload(Form::default(), 0, &data), 0);
        assert_eq!(client.download(Form::default(), 0, &mut back), 0);
    }
    assert_same(&back, &data);
    assert_eq!(control("calls cuMemHostRegister"), "4");
    assert_eq!(
        status!(client.cu.cuMemHostAlloc(&mut null_mut(), LARGE, 0)),
        2
    );
}

#[test]
fn after_a_fault_the_program_gets_its_status_and_keeps_its_memory() {
    if let Some(program) = subprocess() {
        return assert_eq!(run(&[], &simulated(program, "")).count("/tuned/calls"), 1);
    }
    let (client, data) = (Client::start(), pattern(LARGE, 1));
    let memory = client.pinned(LARGE, 0);
    memory.copy_from_slice(&data);
    control("kill 700");
    assert_eq!(client.upload(Form::default(), 0, &data), 700);
    assert_eq!(
        status!(client.cu.cuMemHostAlloc(&mut null_mut(), LARGE, 0)),
        700
    );
    assert_eq!(
        status!(client.cu.cuMemFreeHost(memory.as_mut_ptr().cast())),
        700
    );
    assert_same(memory, &data);
}
