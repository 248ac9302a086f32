//! Gives a report its verdict, and checks it against `--require`.

use clap::ValueEnum;

use crate::args::probe::Need;
use crate::report::probe::{Device, Health, Report, Requirement, Severity, Test, Verdict};

pub(super) fn verdict(report: &Report) -> Verdict {
    let total = report.devices.len();
    let working = report.devices.iter().filter(|d| d.error.is_none()).count();
    let gpus = match total {
        1 => format!("GPU {}", report.devices[0].index),
        2 if working == 2 => "both GPUs".into(),
        _ if working == total => format!("all {total} GPUs"),
        _ => format!("{working} of {total} GPUs"),
    };
    let any = |is: fn(&Test) -> bool| report.devices.iter().any(|d| d.tests.any(is));
    let limited = |but| format!("Memory can be pinned on {gpus}, but {but}.");
    let mut status = Health::Limited;
    let message = if working == 0 {
        status = Health::Unusable;
        format!("No usable GPU: {}.", first_error(report))
    } else if working < total {
        format!("Pinned memory works on only {gpus}.")
    } else if report.devices.iter().any(Device::failed_a_test) {
        limited("a test failed")
    } else if any(|test| *test == Test::Unsupported) {
        limited("some features are missing")
    } else if any(|test| *test != Test::Passed) {
        limited("the kernel test could not run")
    } else {
        status = Health::Ok;
        format!("Pinned memory works on {gpus}, with UVA and mapping proved.")
    };
    Verdict { status, message }
}

fn first_error(report: &Report) -> &str {
    let finding = report
        .findings
        .iter()
        .find(|f| f.severity == Severity::Error);
    finding.map_or("the driver shows none", |finding| &finding.message)
}

pub(super) fn requirements(report: &Report, needs: &[Need]) -> Vec<Requirement> {
    let requirement = |&need: &Need| {
        let reason = why_unmet(report, need);
        let name = format!("{need:?}").to_lowercase();
        Requirement {
            name,
            met: reason.is_none(),
            reason,
        }
    };
    let asked = Need::value_variants()
        .iter()
        .filter(|need| needs.contains(need));
    asked.map(requirement).collect()
}

fn why_unmet(report: &Report, need: Need) -> Option<String> {
    match need {
        Need::Runtime if report.runtimes.iter().any(|runtime| runtime.usable) => None,
        Need::Runtime if report.runtimes.is_empty() => {
            Some("no CUDA runtime could be loaded".into())
        }
        Need::Runtime => Some("no working driver is new enough for a runtime found".into()),
        _ if report.devices.is_empty() => Some(first_error(report).into()),
        _ => report.devices.iter().find_map(|device| {
            why_gpu_lacks(device, need).map(|why| format!("GPU {}: {why}", device.index))
        }),
    }
}

/// Why the GPU does not meet the need. If the test kernel could not be loaded, nothing was
/// disproved, so the driver's attribute decides.
fn why_gpu_lacks(device: &Device, need: Need) -> Option<&str> {
    if let Some(error) = &device.error {
        return Some(&error.message);
    }
    let (claimed, test) = match need {
        Need::Uva => (device.uva, &device.tests.uva),
        Need::Mapped => (device.mapped, &device.tests.mapped),
        Need::Register => (device.register, &device.tests.register),
        Need::Gpu | Need::Runtime => return None,
    };
    match test {
        Test::Passed => None,
        Test::NotRun(_) if claimed == Some(true) => None,
        Test::Failed(why) | Test::NotRun(why) => Some(why),
        Test::Unsupported | Test::NotReached => Some("not supported"),
    }
}
