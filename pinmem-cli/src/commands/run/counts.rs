//! Turns the ledger into a report, and chooses the advice.

use pinmem_preload::ledger::Direction::{Download, Upload};
use pinmem_preload::ledger::{Kind, Ledger};

use crate::report::run::{Advice, Calls, Copies, Releases, Report};

/// A program that pins its buffers once also releases them at its end. One that keeps pinning shows
/// by releasing more than a few buffers in each process. The figure is a choice.
const RELEASES_AT_THE_END: u64 = 16;

/// Calls that took less than this in all are worth no change. This figure is a choice too.
const SECONDS_WORTH_ADVICE: f64 = 0.01;

pub(super) fn report(ledger: &Ledger, observed_only: bool, no_driver: Option<String>) -> Report {
    let calls = |kind| {
        let total = ledger.total(kind);
        Calls {
            calls: total.calls,
            bytes: total.bytes,
            seconds: total.time.as_secs_f64(),
        }
    };
    let [upload, download] = [Upload, Download].map(|direction| Copies {
        pinned_bytes: calls(Kind::PinnedCopy(direction)).bytes,
        pageable: calls(Kind::PageableCopy(direction)),
        staged: calls(Kind::Staged(direction)),
    });
    let (pinning, released) = (calls(Kind::Pinned), calls(Kind::Released));
    let mut report = Report {
        observed_only,
        no_driver,
        processes: ledger.processes(),
        pinned_bytes: pinning.bytes,
        pinned_copy_bytes: upload.pinned_bytes + download.pinned_bytes,
        pageable_copy_bytes: upload.pageable.bytes + download.pageable.bytes,
        staged_bytes: upload.staged.bytes + download.staged.bytes,
        pinning,
        tuned: calls(Kind::Tuned),
        releasing: Releases {
            calls: released.calls,
            seconds: released.seconds,
        },
        upload,
        download,
        small: calls(Kind::Small),
        blocked: calls(Kind::Blocked),
        advice: None,
    };
    report.advice = advise(&report);
    report
}

fn advise(report: &Report) -> Option<Advice> {
    let (up, down) = (
        report.upload.pageable.seconds,
        report.download.pageable.seconds,
    );
    let keeps_pinning = report.releasing.calls > RELEASES_AT_THE_END * u64::from(report.processes);
    let pinning = report.pinning.seconds + report.releasing.seconds;
    Some(match up + down {
        copying if keeps_pinning && pinning > copying.max(SECONDS_WORTH_ADVICE) => {
            Advice::ReusePinned
        }
        ..SECONDS_WORTH_ADVICE => return None,
        copying if report.small.seconds > copying / 2.0 => Advice::JoinSmallCopies,
        _ if up >= down => Advice::PinSources,
        _ => Advice::PinDestinations,
    })
}
