//! `compare`: makes the same calls through the driver API and through each runtime.
//!
//! The parent only schedules the cases and compares their outcomes. Each column measures time and
//! device memory, and a GPU may admit only one process, so the children run one at a time.

mod api;
mod blocked;
mod busy_kernel;
mod cases;
mod fixture;
mod gpu;
pub(super) mod inventory;
mod schedule;
pub(super) mod task;

use std::time::Duration;

use anyhow::ensure;

use self::task::{Finished, RunCases};
use super::budget::{available_memory, pin_budget};
use crate::args::selection::Selection;
use crate::child::parent;
use crate::exit::no_gpu;
use crate::report::compare::{Case, Column, Comparison, Measurement, Outcome};
use crate::report::progress::Progress;
use crate::report::statistics::median;
use crate::size::{format_len, format_size};

/// The time limit for one case. The first case also starts the driver, which takes seconds for
/// each GPU of the machine, so this is far more than any case itself needs.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// What a difference means when one side of it is a crash or a hang.
const CRASH_MEANING: &str = "A program that makes these calls would crash or hang too; use a column that \
                      answered, and run `pinmem-cli probe` to check the installation.";

/// Runs every case in every column, on each selected GPU.
pub(crate) fn measure(
    selection: &Selection,
    progress: &dyn Fn(Progress),
) -> anyhow::Result<Comparison> {
    let limit = selection.timeout.unwrap_or(TIME_LIMIT);
    let cases = cases::all();
    progress(Progress::Running("looking for GPUs and runtimes".into()));
    let inventory = inventory::run(selection, limit)?;
    let budget = budget()?;
    let (columns, files): (Vec<_>, Vec<_>) = inventory.columns.into_iter().unzip();
    let steps = inventory.devices.len() * columns.len() * cases.len();
    progress(Progress::Total(steps));

    let (mut compared, mut no_context) = (Vec::new(), Vec::new());
    for device in inventory.devices.iter().map(|device| device.index) {
        let mut results = Vec::new();
        for (column, file) in columns.iter().zip(&files) {
            progress(Progress::Running(format!("GPU {device}, {}", column.name)));
            results.push(schedule::run(&cases, |cases| {
                let ids = cases.iter().map(|case| case.id.to_owned()).collect();
                let batch = RunCases {
                    runtime: file.clone(),
                    device,
                    budget,
                    ids,
                };
                let mut finished = Vec::new();
                let end = parent::watch(&batch, limit, |result: Finished| {
                    let in_context = cases
                        .get(finished.len())
                        .is_some_and(|c| !c.first_in_process);
                    if in_context && matches!(result.outcome, Outcome::Answer(_)) {
                        progress(Progress::MayStop);
                    }
                    progress(Progress::StepDone);
                    finished.push(result);
                });
                (finished, end)
            }));
        }
        no_context.push(why_no_context(&cases, &results[0]));
        for (at, case) in cases.iter().enumerate() {
            let row: Vec<_> = columns
                .iter()
                .zip(results.iter().map(|all| &all[at]))
                .collect();
            compared.push(compare_row(case, device, &row));
        }
    }
    // While any GPU works there is something to report, so the run fails only if none does.
    if let Some(reasons) = no_context.into_iter().collect::<Option<Vec<_>>>() {
        return Err(no_gpu(reasons.join("; ")));
    }
    Ok(Comparison {
        columns,
        unusable_runtimes: inventory.unusable,
        devices: inventory.devices,
        cases: compared,
    })
}

/// Why the driver could run none of the cases that need a context, if that is so.
fn why_no_context(cases: &[cases::Case], results: &[Finished]) -> Option<String> {
    let in_context = cases
        .iter()
        .zip(results)
        .filter(|(case, _)| !case.first_in_process);
    let reasons = in_context.map(|(_, result)| match &result.outcome {
        Outcome::NotRun(reason) => Some(reason),
        _ => None,
    });
    reasons
        .collect::<Option<Vec<_>>>()?
        .first()
        .copied()
        .cloned()
}

/// The exit status of a report that has been printed.
///
/// Finding differences is the command's purpose, so they are no failure. A case that got no answer
/// is one, and so is a runtime that the user named and that could not be compared.
pub(crate) fn check(report: &Comparison, selection: &Selection) -> anyhow::Result<()> {
    let failed = |case: &&Case| {
        case.outcomes
            .iter()
            .any(|(_, outcome)| outcome.is_failure())
    };
    let failed: Vec<_> = report.cases.iter().filter(failed).collect();
    ensure!(
        failed.is_empty(),
        "{} of {} cases crashed, timed out or could not be run, starting with {}",
        failed.len(),
        report.cases.len(),
        failed[0].id
    );
    match report.unusable_runtimes.first() {
        Some(runtime) if !selection.runtimes.is_empty() => {
            anyhow::bail!("cannot compare {}: {}", runtime.path, runtime.reason)
        }
        _ => Ok(()),
    }
}

fn budget() -> anyhow::Result<usize> {
    let available = available_memory()?;
    let budget = usize::try_from(pin_budget(available)).unwrap_or(usize::MAX);
    ensure!(
        budget >= cases::LARGE,
        "compare pins {} at once and keeps to a quarter of free memory, but only {} is free; \
         free some memory or raise the container's limit",
        format_len(cases::LARGE),
        format_size(available)
    );
    Ok(budget)
}

fn compare_row(case: &cases::Case, device: u32, row: &[(&Column, &Finished)]) -> Case {
    let outcomes = || row.iter().map(|(_, result)| &result.outcome);
    let comparable: Vec<_> = outcomes()
        .filter(|outcome| outcome.is_comparable())
        .collect();
    let differs = comparable.windows(2).any(|pair| pair[0] != pair[1]);
    let broke = comparable.iter().any(|outcome| outcome.is_failure());
    let measurements = row.iter().flat_map(|(column, result)| {
        result.measured.iter().map(|series| Measurement {
            name: series.name.clone(),
            column: column.name.clone(),
            unit: series.unit.clone(),
            median: median(&series.samples),
            samples: series.samples.clone(),
        })
    });
    Case {
        id: case.id,
        device,
        title: case.title,
        outcomes: row
            .iter()
            .map(|(c, result)| (c.name.clone(), result.outcome.clone()))
            .collect(),
        differs,
        complete: outcomes().all(|outcome| matches!(outcome, Outcome::Answer(_))),
        meaning: differs.then_some(if broke { CRASH_MEANING } else { case.meaning }),
        measurements: measurements.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::fixture::Series;
    use super::*;

    fn compared(row: &[(Outcome, &[f64])]) -> Case {
        let column = Column {
            name: "any".into(),
            path: String::new(),
            version: String::new(),
        };
        let finish = |(outcome, samples): &(Outcome, &[f64])| Finished {
            outcome: outcome.clone(),
            measured: vec![Series {
                name: "t".into(),
                unit: "ms".into(),
                samples: samples.to_vec(),
            }],
        };
        let results: Vec<_> = row.iter().map(finish).collect();
        let row: Vec<_> = results.iter().map(|result| (&column, result)).collect();
        compare_row(&cases::all()[0], 0, &row)
    }

    fn answer(text: &str) -> Outcome {
        Outcome::Answer(text.into())
    }

    #[test]
    fn measurements_never_make_a_difference() {
        let case = compared(&[
            (answer("a"), &[3.0, 1.0, 2.0]),
            (answer("a"), &[900.0, 100.0]),
        ]);
        assert!(!case.differs && case.complete && case.meaning.is_none());
        let medians: Vec<_> = case.measurements.iter().map(|m| m.median).collect();
        assert_eq!(medians, [2.0, 500.0]);
    }

    #[test]
    fn a_column_that_did_not_run_neither_makes_nor_hides_a_difference() {
        let gap = (Outcome::NotRun("why".into()), &[1.0][..]);
        let same = compared(&[(answer("a"), &[1.0]), gap.clone(), (answer("a"), &[1.0])]);
        assert!(!same.differs && !same.complete);
        assert!(compared(&[(answer("a"), &[1.0]), gap, (answer("b"), &[1.0])]).differs);
    }
}
