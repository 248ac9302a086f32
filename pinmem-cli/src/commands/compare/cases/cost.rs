//! What pinning costs in time and in device memory. Only the statuses are compared.

use std::time::Instant;

use super::{Case, GIB, KIB, LARGE, MIB};
use crate::commands::compare::api::AllocCall;
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::fixture::Fixture;

const FAILS: &str = "An ordinary request fails through one API only; use the other.";

pub(super) const CASES: &[Case] = &[
    Case::new(
        "cost/small",
        "allocate and free 4 KiB repeatedly",
        FAILS,
        |fixture| allocate(fixture, 4 * KIB, "4 KiB", 21),
    ),
    Case::new(
        "cost/large",
        "allocate and free 64 MiB repeatedly",
        FAILS,
        |fixture| allocate(fixture, LARGE, "64 MiB", 5),
    ),
    Case::new(
        "cost/register",
        "register and unregister 64 MiB repeatedly",
        FAILS,
        register,
    ),
    Case::new(
        "cost/device-memory",
        "allocate and free up to 1 GiB",
        FAILS,
        device_memory,
    ),
];

fn allocate(fixture: &mut Fixture, bytes: usize, size: &str, rounds: usize) -> CaseResult<String> {
    for _ in 0..rounds {
        let start = Instant::now();
        let (status, address) = fixture.try_alloc(bytes, AllocCall::Flags(0))?;
        let allocating = start.elapsed();
        if !status.is_success() {
            return Ok(format!("allocating: {status}"));
        }
        let status = fixture.free(address)?;
        let freeing = start.elapsed() - allocating;
        if !status.is_success() {
            return Ok(format!("freeing: {status}"));
        }
        fixture.measure_time(&format!("allocate {size}"), allocating);
        fixture.measure_time(&format!("free {size}"), freeing);
    }
    Ok("success".to_owned())
}

fn register(fixture: &mut Fixture) -> CaseResult<String> {
    let address = fixture.pageable(LARGE);
    for _ in 0..5 {
        let start = Instant::now();
        let status = fixture.register(address, LARGE, 0)?;
        let registering = start.elapsed();
        if !status.is_success() {
            return Ok(format!("registering: {status}"));
        }
        let status = fixture.unregister(address)?;
        let unregistering = start.elapsed() - registering;
        if !status.is_success() {
            return Ok(format!("unregistering: {status}"));
        }
        fixture.measure_time("register 64 MiB", registering);
        fixture.measure_time("unregister 64 MiB", unregistering);
    }
    Ok("success".to_owned())
}

/// Free device memory changes with every other process on the GPU, so it is measured and never
/// compared. There are two samples: its fall on allocating, and its rise on freeing.
fn device_memory(fixture: &mut Fixture) -> CaseResult<String> {
    let bytes = fixture.budget.min(GIB) / MIB * MIB;
    let before = fixture.gpu.free_memory()?;
    let (status, address) = fixture.try_alloc(bytes, AllocCall::Flags(0))?;
    if !status.is_success() {
        return Ok(format!("allocating: {status}"));
    }
    let during = fixture.gpu.free_memory()?;
    let status = fixture.free(address)?;
    if !status.is_success() {
        return Ok(format!("freeing: {status}"));
    }
    for free in [before, fixture.gpu.free_memory()?] {
        let used = (free as f64 - during as f64) / MIB as f64;
        fixture.measure(
            "device memory per pinned GiB",
            "MiB",
            used * GIB as f64 / bytes as f64,
        );
    }
    Ok("success".to_owned())
}
