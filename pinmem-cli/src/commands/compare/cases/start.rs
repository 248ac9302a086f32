//! What each API sets up by itself, and what it remembers.

use std::thread;
use std::time::Instant;

use super::{Case, KIB};
use crate::commands::compare::api::AllocCall;
use crate::commands::compare::blocked::{Blocked, CaseResult};
use crate::commands::compare::fixture::Fixture;
use crate::gpu::query;

pub(super) const CASES: &[Case] = &[
    Case::new(
        "start/before-init",
        "allocate as the first CUDA call of a process",
        "A driver API program must call cuInit first; the runtime starts CUDA inside its first \
         call, which is why that call is slow.",
        before_init,
    )
    .first_in_process(),
    Case::new(
        "start/no-context",
        "allocate after cuInit, with no context",
        "A driver API program must make a context current first; the runtime takes the primary \
         context unasked, and the device memory that a context costs.",
        no_context,
    )
    .first_in_process(),
    Case::new(
        "thread/alloc",
        "allocate on a new thread",
        "With the driver API every worker thread must make a context current before it pins \
         memory; the runtime does that for each thread.",
        alloc_on_thread,
    ),
    Case::new(
        "thread/free",
        "free on a new thread",
        "Make a context current before freeing on another thread, or the memory may leak.",
        free_on_thread,
    ),
    Case::new(
        "error/last",
        "last error after a failure, then a success",
        "After handling a failed runtime call, clear it with cudaGetLastError, or the next check \
         after a kernel launch will report it.",
        last_error,
    ),
];

fn before_init(fixture: &mut Fixture) -> CaseResult<String> {
    let start = Instant::now();
    fixture.api.select_device(fixture.gpu.index)?;
    let (status, _) = fixture.try_alloc(4 * KIB, AllocCall::Flags(0))?;
    fixture.measure_time("first call", start.elapsed());
    if !status.is_success() {
        fixture.enter()?;
        fixture.alloc(4 * KIB, AllocCall::Flags(0))?;
    }
    fixture.measure_time("first allocation, with all set-up", start.elapsed());
    Ok(status.to_string())
}

fn no_context(fixture: &mut Fixture) -> CaseResult<String> {
    query::init(fixture.gpu.driver)?;
    fixture.api.select_device(fixture.gpu.index)?;
    let (status, _) = fixture.try_alloc(4 * KIB, AllocCall::Flags(0))?;
    Ok(match fixture.gpu.has_context()? {
        true => format!("{status}, makes a context"),
        false => status.to_string(),
    })
}

fn on_new_thread<T: Send>(
    fixture: &mut Fixture,
    work: impl FnOnce(&mut Fixture) -> CaseResult<T> + Send,
) -> CaseResult<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || {
            fixture.api.select_device(fixture.gpu.index)?;
            work(fixture)
        });
        let worker = worker.map_err(|e| Blocked::new(format!("cannot start a thread: {e}")))?;
        worker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn alloc_on_thread(fixture: &mut Fixture) -> CaseResult<String> {
    let (status, _) = on_new_thread(fixture, |fixture| {
        fixture.try_alloc(4 * KIB, AllocCall::Flags(0))
    })?;
    Ok(status.to_string())
}

fn free_on_thread(fixture: &mut Fixture) -> CaseResult<String> {
    let address = fixture.alloc(4 * KIB, AllocCall::Flags(0))?;
    Ok(on_new_thread(fixture, |fixture| fixture.free(address))?.to_string())
}

fn last_error(fixture: &mut Fixture) -> CaseResult<String> {
    if fixture
        .try_alloc(4 * KIB, AllocCall::Flags(0x100))?
        .0
        .is_success()
    {
        return Err(Blocked::new(
            "an allocation with an unknown flag did not fail",
        ));
    }
    fixture.alloc(4 * KIB, AllocCall::Flags(0))?;
    Ok(
        match (
            fixture.api.take_last_error()?,
            fixture.api.take_last_error()?,
        ) {
            (Some(first), Some(second)) => format!("{first}, then {second}"),
            _ => "keeps none".to_owned(),
        },
    )
}
