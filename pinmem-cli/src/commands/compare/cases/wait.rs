//! Which calls wait for a kernel that has nothing to do with the memory.

use std::time::{Duration, Instant};

use super::{Case, MIB};
use crate::commands::compare::api::AllocCall;
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::busy_kernel::BusyKernel;
use crate::commands::compare::fixture::Fixture;
use crate::gpu::status::Status;

const STALL: &str = "Through one API this call stalls the thread until the GPU is idle: keep it \
                     out of loops that overlap work, and never count on the wait.";

const BYTES: usize = 8 * MIB;
/// How long the kernel runs in each round. Most cases are settled by the first one or two.
const KERNELS_MS: [u64; 5] = [100, 400, 500, 600, 700];

pub(super) const CASES: &[Case] = &[
    Case::new(
        "wait/alloc",
        "allocate while a kernel runs",
        STALL,
        |fixture| {
            beside_kernel(
                fixture,
                "allocate",
                |_| Ok(0),
                |fixture, _| Ok(fixture.try_alloc(BYTES, AllocCall::Flags(0))?.0),
            )
        },
    ),
    Case::new(
        "wait/register",
        "register while a kernel runs",
        STALL,
        |fixture| {
            let prepare = |fixture: &mut Fixture| Ok(fixture.pageable(BYTES));
            beside_kernel(fixture, "register", prepare, |fixture, address| {
                fixture.register(address, BYTES, 0)
            })
        },
    ),
    Case::new("wait/free", "free while a kernel runs", STALL, |fixture| {
        beside_kernel(
            fixture,
            "free",
            |fixture| fixture.alloc(BYTES, AllocCall::Flags(0)),
            Fixture::free,
        )
    }),
    Case::new(
        "wait/unregister",
        "unregister while a kernel runs",
        STALL,
        |fixture| {
            let prepare = |fixture: &mut Fixture| {
                let address = fixture.pageable(BYTES);
                fixture.must_register(address, BYTES)?;
                Ok(address)
            };
            beside_kernel(fixture, "unregister", prepare, Fixture::unregister)
        },
    ),
];

/// Finds out whether `call` waits for a running kernel.
///
/// Noise only makes a call slower, so one early return proves that it does not wait. A late return
/// may merely have been slow, so waiting is believed once the call has ended together with two
/// kernels of different lengths. A call that ends long after the kernel shows neither.
fn beside_kernel(
    fixture: &mut Fixture,
    name: &str,
    prepare: fn(&mut Fixture) -> CaseResult<usize>,
    call: fn(&mut Fixture, usize) -> CaseResult<Status>,
) -> CaseResult<String> {
    let kernel = BusyKernel::new(fixture.gpu.driver)?;
    let mut ended_together = 0;
    for (round, length) in KERNELS_MS
        .map(Duration::from_millis)
        .into_iter()
        .enumerate()
    {
        let address = prepare(fixture)?;
        let start = Instant::now();
        kernel.start(length)?;
        let status = call(fixture, address)?;
        let took = start.elapsed();
        let running = kernel.is_running()?;
        kernel.finish()?;
        if !status.is_success() {
            return Ok(status.to_string());
        }
        if round == 0 {
            fixture.measure_time(
                &format!("{name} beside a {} ms kernel", KERNELS_MS[0]),
                took,
            );
        }
        if running && took < length.mul_f64(0.8) {
            return Ok("does not wait".to_owned());
        }
        ended_together += u32::from(took < length + Duration::from_millis(50));
        if ended_together == 2 {
            break;
        }
    }
    Ok("waits for the kernel".to_owned())
}
