//! Memory seen from a context other than the one that allocated it.

use std::time::Instant;

use super::{Case, MIB, OWN_BLOCK, describe};
use crate::commands::bench::timing::gb_per_s;
use crate::commands::compare::api::{AllocCall, PORTABLE};
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::fixture::Fixture;

const SHARING: &str =
    "Allocate in the context that makes the copies, or they may run at pageable speed.";
const LIFETIME: &str = "Keep a context alive for as long as any memory allocated in it.";

const BYTES: usize = 16 * MIB;

pub(super) const CASES: &[Case] = &[
    Case::new(
        "context/other",
        "default memory, from another context",
        SHARING,
        |fixture| from_another(fixture, 0, "upload, another context's memory", true),
    ),
    Case::new(
        "context/other-portable",
        "portable memory, from another context",
        SHARING,
        |fixture| {
            from_another(
                fixture,
                PORTABLE,
                "upload, another's portable memory",
                false,
            )
        },
    ),
    Case::new(
        "context/destroyed",
        "default memory, once its context is gone",
        LIFETIME,
        |fixture| after_context_destroyed(fixture, 0),
    ),
    Case::new(
        "context/destroyed-portable",
        "portable memory, once its context is gone",
        LIFETIME,
        |fixture| after_context_destroyed(fixture, PORTABLE),
    ),
];

fn from_another(
    fixture: &mut Fixture,
    flags: u32,
    name: &str,
    show_baseline: bool,
) -> CaseResult<String> {
    let foreign = fixture.alloc(BYTES, AllocCall::Flags(flags))?;
    fixture.in_new_context(|fixture| {
        let seen = describe(fixture, foreign)?;
        let own = fixture.alloc(BYTES, AllocCall::Flags(flags))?;
        let target = fixture.gpu.device_memory(BYTES)?;
        let speed = |address| -> CaseResult<f64> {
            let start = Instant::now();
            fixture.upload(&target, address)?.or_blocked("copying")?;
            Ok(gb_per_s(BYTES, start.elapsed()))
        };
        // Noise only ever slows a copy, so the best speed of each side is compared. Noise can also
        // fake "slower" but not "as fast", so "slower" is believed only after many more rounds.
        let best = |speeds: &[f64]| speeds.iter().copied().fold(0.0, f64::max);
        let (mut own_speeds, mut foreign_speeds) = (Vec::new(), Vec::new());
        let (mut as_fast, mut order) = (false, fastrand::Rng::with_seed(1));
        while own_speeds.len() < if as_fast { 7 } else { 50 } {
            let mut turns = [(own, &mut own_speeds), (foreign, &mut foreign_speeds)];
            // On a busy machine, strict turns can fall in step with the scheduler's time slices, so
            // that one side is interrupted every time. So the order is drawn anew for each round.
            order.shuffle(&mut turns);
            for (address, speeds) in turns {
                speeds.push(speed(address)?);
            }
            as_fast = best(&foreign_speeds) >= best(&own_speeds) / 2.0;
        }
        for speed in own_speeds.into_iter().filter(|_| show_baseline) {
            fixture.measure("upload, the context's own memory", "GB/s", speed);
        }
        for speed in foreign_speeds {
            fixture.measure(name, "GB/s", speed);
        }
        Ok(format!(
            "{}; {seen}",
            if as_fast {
                "as fast"
            } else {
                "under half the speed"
            }
        ))
    })
}

fn after_context_destroyed(fixture: &mut Fixture, flags: u32) -> CaseResult<String> {
    let address =
        fixture.in_new_context(|fixture| fixture.alloc(OWN_BLOCK, AllocCall::Flags(flags)))?;
    describe(fixture, address)
}
