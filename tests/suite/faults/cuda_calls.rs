//! Fails every CUDA call of every workload in turn.

use std::{
    cell::{Cell, RefCell},
    os::unix::process::ExitStatusExt,
    ptr::null_mut,
    thread,
};

use cuda_sim::{Fault, LeakKind};
use cuda_sys::driver::{CUcontext, CUstreamCaptureMode};
use pinmem::{DeviceBuffer, Error, ErrorKind, PinnedBuffer, Result, Stream};

use super::{
    KIB,
    everything::Releaser,
    steps::{Bench, Step},
    workloads::{self, Workload, for_workloads},
};
use crate::support::{
    Machine, Rig, in_subprocess, open, options, output, pattern, refused, subprocess,
};

const OLD_DRIVER: &str = "driver=11.8";
/// Besides the default machine, one that takes every other branch.
const MACHINES: [&str; 2] = ["", "driver=11.8,uva=0"];
const ILLEGAL_ADDRESS: u32 = 700;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// One call fails.
    Once,
    /// One call kills the context, whose error sticks.
    Kill,
    /// Also, every later call fails, even those that need no context.
    KillAll,
}

impl Mode {
    fn fault(self, n: u64) -> Fault {
        match self {
            Self::Once => Fault::any().nth(n),
            Self::Kill => Fault::any().nth(n).code(ILLEGAL_ADDRESS),
            Self::KillAll => Fault::any().from_nth(n).code(ILLEGAL_ADDRESS),
        }
    }
}

/// Whether a single failure of this call has its step's effect. `None` where either may be.
fn takes_effect(call: &str) -> Option<bool> {
    match call {
        // It is tried again.
        "cuCtxPopCurrent_v2" => Some(false),
        // Without an answer, the last error is left alone.
        "cudaPeekAtLastError" => Some(false),
        // The memory has been freed by then, and only the trim of its pool is left out.
        "cuMemPoolGetAttribute" => Some(false),
        // It matters on the way in, and is tried again on the way out.
        "cuThreadExchangeStreamCaptureMode" => None,
        _ => Some(true),
    }
}

/// What one run left behind.
#[derive(Debug)]
struct Trial {
    /// The first call that was failed, if the run got that far.
    call: Option<String>,
    error: Option<Error>,
    leaks: Vec<LeakKind>,
}

fn sorted(mut kinds: Vec<LeakKind>) -> Vec<LeakKind> {
    kinds.sort_by_key(|&kind| kind as u8);
    kinds
}

/// Runs `run` on a new thread, checks what holds for any outcome, and wipes the machine.
/// `run` arms the fault, removes it, and gives the first call that it hit.
fn trial(
    machine: &Machine,
    mode: Mode,
    run: impl FnOnce() -> (Option<String>, Result<()>) + Send,
) -> Trial {
    let (sim, cu) = (machine.sim(), machine.driver());
    let earlier_leaks = sim.leaks().len();
    let on_thread = || {
        // A kill takes the current context, so only a plain failure gets a bystander.
        let mut theirs: CUcontext = null_mut();
        if mode == Mode::Once {
            ok!(cu.cuCtxCreate_v2(&mut theirs, 0, 0));
        }
        let outcome = run();
        let (mut current, mut capture_mode) = (null_mut(), CUstreamCaptureMode(0));
        ok!(cu.cuCtxGetCurrent(&mut current));
        ok!(cu.cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        if mode != Mode::KillAll {
            assert_eq!(
                (current, capture_mode.0),
                (theirs, 0),
                "the thread changed: {outcome:?}"
            );
        }
        if mode == Mode::Once {
            ok!(cu.cuCtxDestroy_v2(theirs));
        }
        outcome
    };
    let (call, result) = thread::scope(|scope| scope.spawn(on_thread).join().unwrap());
    assert_eq!(
        sim.take_violations(),
        [],
        "after {call:?} failed: {result:?}"
    );
    let leaks = sim.leaks().into_iter().skip(earlier_leaks);
    let leaks = sorted(leaks.map(|leak| leak.kind).collect());

    ok!(cu.cuDevicePrimaryCtxReset_v2(0));
    while sim
        .leaks()
        .last()
        .is_some_and(|leak| leak.kind == LeakKind::Context)
    {
        ok!(cu.cuDevicePrimaryCtxRelease_v2(0));
    }
    Trial {
        call,
        error: result.err(),
        leaks,
    }
}

/// Gives each mode's `n`th fault to `attempt`, until it says that there was no such call.
fn sweep(machines: &[&str], attempt: impl Fn(&Machine, &str, Mode, Fault) -> bool) {
    for settings in machines {
        let machine = Machine::simulated(settings).allow_leaks();
        ok!(machine.driver().cuInit(0));
        for mode in [Mode::Once, Mode::Kill, Mode::KillAll] {
            let hit = |&n: &u64| {
                println!("machine {settings:?}, {mode:?} at call {n}");
                attempt(&machine, settings, mode, mode.fault(n))
            };
            assert!(
                (1..).take_while(hit).count() > 4,
                "hardly any call was made"
            );
        }
    }
}

fn disarm(machine: &Machine) -> Option<String> {
    let first = machine.sim().fired().into_iter().next();
    machine.sim().clear_faults();
    first
}

/// Runs a workload with `fault` armed from its first step to its last, and finds the step it hit.
fn run_workload(
    machine: &Machine,
    releaser: &Releaser,
    workload: Workload,
    fault: Fault,
    hit: &mut Option<Step>,
) -> (Option<String>, Result<()>) {
    let device = &open(machine, 0);
    let stream = &Stream::new(device).unwrap();
    let (step, call) = (Cell::new(None), RefCell::new(None));
    let on_step = &|next: Option<Step>| match (step.get(), next) {
        (None, Some(_)) => {
            machine.sim().fail(fault.clone());
            step.set(next);
        }
        (_, Some(_)) if machine.sim().fired().is_empty() => step.set(next),
        (_, Some(_)) => {}
        (_, None) => {
            let first = disarm(machine);
            call.replace_with(|earlier: &mut Option<String>| earlier.take().or(first));
        }
    };
    let result = workload(&Bench {
        machine,
        device,
        stream,
        releaser,
        on_step,
    });
    on_step(None);
    *hit = step.get();
    (call.take(), result)
}

/// Whether a trial with one failed call ended as its step says.
fn is_as_stated(trial: &Trial, call: &str, step: Step, settings: &str) -> bool {
    let mut leaks = trial.leaks.clone();
    if leaks.contains(&LeakKind::Context) {
        // A context that is kept also keeps its spare events, and on an old driver its marker.
        leaks.retain(|&kind| kind != LeakKind::Event);
        let marker = leaks
            .iter()
            .position(|&kind| kind == LeakKind::DeviceMemory);
        if let Some(marker) = marker.filter(|_| settings.contains(OLD_DRIVER)) {
            leaks.remove(marker);
        }
    }
    let no_effect = trial.error.is_none() && leaks.is_empty();
    // A launch closure reports its own call.
    let names_the_call = |error: &Error| {
        error.kind() == ErrorKind::Launch || (error.call(), error.code()) == (Some(call), Some(999))
    };
    let effect = trial.error.as_ref().map(names_the_call) == step.gives_error.then_some(true)
        && step
            .leaks
            .iter()
            .any(|kinds| sorted(kinds.to_vec()) == leaks);
    match takes_effect(call) {
        Some(true) => effect,
        Some(false) => no_effect,
        None => effect || no_effect,
    }
}

fn fail_each_call(name: &str, workload: Workload) {
    // Staging makes the most calls, and has no branch of its own for the second machine.
    let machines = if name.starts_with("staged") {
        &MACHINES[..1]
    } else {
        &MACHINES
    };
    // What is leaked on purpose would stay in the library's ledger, for other tests to trip over.
    in_subprocess(|| {
        let releaser = Releaser::new();
        sweep(machines, |machine, settings, mode, fault| {
            let mut step = None;
            let trial = trial(machine, mode, || {
                run_workload(machine, &releaser, workload, fault, &mut step)
            });
            let (Some(call), Some(step)) = (&trial.call, step) else {
                assert!(trial.error.is_none() && trial.leaks.is_empty(), "{trial:?}");
                return false;
            };
            let as_stated = match (mode, &trial.error) {
                (Mode::Once, _) => is_as_stated(&trial, call, step, settings),
                // A dead context can release nothing, so there are no leaks to count.
                (_, Some(error)) => {
                    matches!(error.kind(), ErrorKind::ContextLost | ErrorKind::Launch)
                }
                (_, None) => !step.gives_error || takes_effect(call) != Some(true),
            };
            assert!(as_stated, "{trial:?} does not fit the step at {}", step.at);
            true
        });
    });
}

macro_rules! tests {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            fail_each_call(stringify!($name), workloads::$name);
        }
    )*};
}
for_workloads!(tests);

#[test]
fn opening() {
    sweep(&MACHINES, |machine, _, mode, fault| {
        let options = options(machine);
        let Trial { call, error, leaks } = trial(machine, mode, || {
            machine.sim().fail(fault);
            let device = options.open(0);
            (disarm(machine), device.map(drop))
        });
        let Some(call) = call else { return false };
        assert!(
            takes_effect(&call)
                .is_none_or(|effect| mode != Mode::Once || effect == error.is_some()),
            "{call} gave {error:?}"
        );
        assert!(
            error.is_some() || takes_effect(&call) != Some(true),
            "{call} gave no error"
        );
        // When every call fails, so do those that would undo the half-opened device.
        assert!(
            leaks.is_empty() || mode == Mode::KillAll,
            "{call} leaked {leaks:?}"
        );
        true
    });
}

#[test]
fn closing() {
    sweep(&MACHINES, |machine, settings, mode, fault| {
        let Trial { call, leaks, .. } = trial(machine, mode, || {
            let device = open(machine, 0);
            // This leaves the context a spare event.
            Stream::new(&device).unwrap().record().unwrap();
            machine.sim().fail(fault);
            drop(device);
            (disarm(machine), Ok(()))
        });
        let Some(call) = call else { return false };
        let expected = match call.as_str() {
            "cuDevicePrimaryCtxRelease_v2" => vec![LeakKind::Context],
            _ if mode == Mode::KillAll => return true,
            _ if mode == Mode::Kill || takes_effect(&call) == Some(false) => vec![],
            _ if takes_effect(&call).is_none() && leaks.is_empty() => vec![],
            "cuEventDestroy_v2" => vec![LeakKind::Event],
            "cuMemFree_v2" => vec![LeakKind::DeviceMemory],
            // The context could not be entered, so only its reference is given back.
            _ if settings.contains(OLD_DRIVER) => vec![LeakKind::DeviceMemory, LeakKind::Event],
            _ => vec![LeakKind::Event],
        };
        assert_eq!(leaks, expected, "after {call} failed");
        true
    });
}

/// The ways in which a scope tries to wait, in order.
const WAITS: [&str; 3] = [
    "cuEventSynchronize",
    "cuStreamSynchronize",
    "cuCtxSynchronize",
];

/// Downloads into borrowed memory while the first `failing` ways of waiting fail.
fn borrowed_download(failing: usize) {
    let (rig, data) = (Rig::simulated(""), pattern(KIB, 1));
    let gpu = DeviceBuffer::from_slice(&rig.device, &data).unwrap();
    let mut host = PinnedBuffer::zeroed(&rig.device, KIB).unwrap();
    for wait in &WAITS[..failing] {
        rig.sim().fail(Fault::call(wait));
    }
    let result = rig.stream.scope(|s| s.download(&gpu, &mut host).map(drop));
    println!("the borrow came back");
    refused(result, ErrorKind::Cuda, WAITS[0]);
    assert!(*host == data[..] && rig.sim().pending() == 0);
}

#[test]
fn a_scope_falls_back_on_the_stream_and_then_the_context() {
    borrowed_download(1);
    borrowed_download(2);
}

#[test]
fn a_scope_that_cannot_wait_at_all_aborts() {
    let Some(mut command) = subprocess() else {
        // SAFETY: it only keeps this process from dumping core.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
        return borrowed_download(WAITS.len());
    };
    // The child cannot remove its copy of the simulator.
    let scratch = tempfile::tempdir().unwrap();
    let ended = output(command.env("TMPDIR", scratch.path()));
    let text = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    assert_eq!(ended.status.signal(), Some(libc::SIGABRT), "{text}");
    assert!(
        text.contains("the GPU may still be using borrowed memory"),
        "{text}"
    );
    assert!(
        text.contains(WAITS[2]) && !text.contains("came back"),
        "{text}"
    );
}
