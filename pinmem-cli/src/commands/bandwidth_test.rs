//! `bandwidth-test`: the copies of NVIDIA's former sample, with `bench copy`'s buffers and checks.

use anyhow::Result;

use super::bench::{self, plan::Plan, plan::QueuedCopies};
use super::budget::available_memory;
use crate::args::bandwidth_test::Args;
use crate::args::selection::{DeviceChoice, Selection};
use crate::exit::Exit;
use crate::report::bandwidth_test::BandwidthTest;
use crate::report::bench::Report;
use crate::report::id::MemoryKind;
use crate::report::progress::Progress;

/// Returns the report, and the error that the program is to end with after printing it.
///
/// Scripts look for `Result = FAIL`, so every error but bad usage comes with a report.
pub(crate) fn measure(
    args: &Args,
    selection: &Selection,
    progress: &dyn Fn(Progress),
) -> Result<(BandwidthTest, Result<()>)> {
    let copies = QueuedCopies {
        sizes: args.sizes()?,
        routes: args.routes(),
        kind: args.kind(),
        gpu_clock: !args.cputiming,
    };
    let plan = available_memory().and_then(|available| Plan::queued(copies, available));
    let (outcome, report) = match plan.and_then(|plan| bench::run(plan, selection, progress)) {
        Ok(report) => (bench::check(&report), report),
        Err(error) if Exit::of(&error) == Exit::Usage => return Err(error),
        Err(error) => {
            let mut report = Report::default();
            report.failures.push(format!("{error:#}"));
            (Err(error), report)
        }
    };
    let test = BandwidthTest {
        mode: args.mode,
        memory: args.memory,
        write_combined: args.kind() == MemoryKind::WriteCombined,
        units: args.units,
        all_devices: selection.device == Some(DeviceChoice::All),
        passed: outcome.is_ok(),
        report,
    };
    Ok((test, outcome))
}
