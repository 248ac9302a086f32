//! Works out the ratios, and what the figures mean.

use crate::report::bench::{Gpu, Measurement, Ratio, Repayment, Report, Summary};
use crate::report::id::Direction::{Down, Up};
use crate::report::id::MemoryKind::{Pageable, Pinned, Raw, ZeroCopy};
use crate::report::id::PinMethod::{Driver, Pinmem};
use crate::report::id::{BatchMethod, Direction, Id, LIVE_LEASES, Style, Unit};
use crate::report::probe::Link;

const FEW: usize = LIVE_LEASES[0];
const MANY: usize = LIVE_LEASES[1];

/// Each result that has a baseline, with that baseline.
const BASELINES: &[(Id, Id)] = &[
    (Id::Copy(Up, Pinned), Id::Copy(Up, Raw)),
    (Id::Copy(Down, Pinned), Id::Copy(Down, Raw)),
    (Id::Copy(Up, Pinned), Id::Copy(Up, Pageable)),
    (Id::Copy(Down, Pinned), Id::Copy(Down, Pageable)),
    (Id::Pin(Pinmem), Id::Pin(Driver)),
    (Id::Release(Pinmem), Id::Release(Driver)),
    (Id::StallInPieces, Id::Stall),
    (Id::Pool, Id::DriverPool),
    (Id::Replace(MANY), Id::Replace(FEW)),
    (Id::ReplaceRecent(MANY), Id::ReplaceRecent(FEW)),
    (Id::Stage(Up), Id::Unstaged(Up, Pinned)),
    (Id::Stage(Up), Id::Unstaged(Up, Pageable)),
    (Id::Stage(Down), Id::Unstaged(Down, Pinned)),
    (Id::Stage(Down), Id::Unstaged(Down, Pageable)),
    (Id::StageFile, Id::Unstaged(Up, Pinned)),
    (Id::Gather, Id::GatherEach),
];

/// More of the same, which hold in either direction.
fn baselines_of(way: Direction) -> Vec<(Id, Id)> {
    let (batch, copy) = (|method| Id::Batch(way, method), |kind| Id::Copy(way, kind));
    let latency = |kind| Id::Latency(way, kind);
    let mut pairs = vec![
        (Id::Styled(way, Style::Lent), copy(ZeroCopy)),
        (latency(Pinned), latency(Pageable)),
        (latency(ZeroCopy), latency(Pinned)),
    ];
    pairs.extend(Style::OF_COPIES.map(|style| (Id::Styled(way, style), copy(Raw))));
    for methods in [&BatchMethod::OF_PIECES[..], &BatchMethod::OF_ROWS] {
        let ours = batch(methods[0]);
        pairs.extend(methods[1..].iter().map(|&theirs| (ours, batch(theirs))));
    }
    pairs
}

/// Small copies are noisy, so a pinned one counts as faster than a pageable one only by this
/// factor.
const CLEAR_GAIN: f64 = 1.2;

/// Fills in the ratios and each GPU's summary.
pub(crate) fn complete(report: &mut Report) {
    report.ratios = ratios(&report.results);
    let summaries: Vec<_> = report
        .devices
        .iter()
        .map(|gpu| summary(report, gpu))
        .collect();
    for (gpu, summary) in report.devices.iter_mut().zip(summaries) {
        gpu.summary = summary;
    }
}

fn ratios(results: &[Measurement]) -> Vec<Ratio> {
    let mut ratios = Vec::new();
    for (id, baseline) in [BASELINES, &baselines_of(Up), &baselines_of(Down)].concat() {
        for subject in results.iter().filter(|m| m.id == id) {
            // Both pools run on several numbers of threads, so those must match. Any other baseline
            // has one thread, and using more is part of what is being compared with it.
            let matches = |m: &&Measurement| {
                (m.device, m.bytes) == (subject.device, subject.bytes)
                    && m.id == baseline
                    && (m.unit != Unit::Nanoseconds || m.threads == subject.threads)
            };
            ratios.extend(results.iter().find(matches).map(|found| Ratio {
                id,
                baseline,
                device: subject.device,
                bytes: subject.bytes,
                threads: subject.threads,
                ratio: subject.speed_over(found),
            }));
        }
    }
    ratios
}

fn summary(report: &Report, gpu: &Gpu) -> Summary {
    let series = |id| report.series(gpu.index, id);
    let find = |id, bytes| report.find(gpu.index, id, bytes);
    let pinned = series(Id::Copy(Up, Pinned)).chain(series(Id::Copy(Down, Pinned)));
    let peak = pinned.map(|m| m.median).reduce(f64::max);
    let link = gpu.pcie.and_then(Link::gb_per_s);

    let pairs = series(Id::Copy(Up, Pinned))
        .filter_map(|m| Some((m, find(Id::Copy(Up, Pageable), m.bytes)?)));
    let pairs: Vec<_> = pairs.collect();
    let paying = pairs.iter().rev();
    let paying: Vec<_> = paying
        .take_while(|(a, b)| a.speed_over(b) >= CLEAR_GAIN)
        .collect();

    let mut repayment = Vec::new();
    for (pinned, pageable) in paying.iter().rev() {
        let bytes = pinned.bytes;
        let saved_ms = bytes as f64 / 1e6 * (1.0 / pageable.median - 1.0 / pinned.median);
        for method in [Pinmem, Driver] {
            let (id, release) = (Id::Pin(method), Id::Release(method));
            if let (Some(pin), Some(release)) = (find(id, bytes), find(release, bytes)) {
                let copies = ((pin.median + release.median) / saved_ms).ceil() as u64;
                repayment.push(Repayment { id, bytes, copies });
            }
        }
    }
    Summary {
        link_gb_per_s: link,
        peak_gb_per_s: peak,
        // Copies that beat the link did not use it (they may use NVLink-C2C), so there is no share.
        link_share: peak
            .zip(link)
            .map(|(a, b)| a / b)
            .filter(|&share| share <= 1.0),
        pinning_pays_from_bytes: paying.last().map(|(pinned, _)| pinned.bytes),
        repayment,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(generation: u32, rows: &[(Id, usize, usize, f64)]) -> Report {
        let pcie = Some(Link {
            generation: Some(generation),
            max_generation: Some(5),
            width: 16,
            max_width: 16,
        });
        let result =
            |&(id, bytes, threads, value)| Measurement::new(id, 0, bytes, threads, vec![value]);
        let mut report = Report {
            devices: vec![Gpu {
                pcie,
                ..Gpu::default()
            }],
            results: rows.iter().map(result).collect(),
            ..Report::default()
        };
        complete(&mut report);
        report
    }

    #[test]
    fn the_summary_follows_from_the_figures() {
        let rows = [
            // An early win that does not last is not where pinning starts to pay.
            (Id::Copy(Up, Pinned), 10, 1, 2.0),
            (Id::Copy(Up, Pageable), 10, 1, 1.0),
            (Id::Copy(Up, Pinned), 100, 1, 1.1),
            (Id::Copy(Up, Pageable), 100, 1, 1.0),
            (Id::Copy(Up, Pinned), 1000, 1, 5.0),
            (Id::Copy(Up, Pageable), 1000, 1, 1.0),
            // Each of these uploads saves 80 ms.
            (Id::Copy(Up, Pinned), 1_000_000_000, 1, 50.0),
            (Id::Copy(Up, Pageable), 1_000_000_000, 1, 10.0),
            (Id::Pin(Pinmem), 1_000_000_000, 16, 150.0),
            (Id::Release(Pinmem), 1_000_000_000, 16, 20.0),
        ];
        let summary = &report(5, &rows).devices[0].summary;
        assert!((summary.link_gb_per_s.unwrap() - 63.015).abs() < 0.001);
        assert!((summary.link_share.unwrap() - 0.7935).abs() < 0.001);
        assert_eq!(summary.pinning_pays_from_bytes, Some(1000));
        // These two depend on timings, so the suite's guard of the released JSON leaves them to us.
        let json = serde_json::json!(summary);
        assert_eq!(json["pinning_pays_from_bytes"], 1000);
        assert_eq!(summary.repayment.len(), 1);
        assert_eq!(json["repayment"][0]["id"], "pin/pinmem");
        assert_eq!(json["repayment"][0]["bytes"], 1_000_000_000);
        assert_eq!(json["repayment"][0]["copies"], 3);
        assert_eq!(report(3, &rows).devices[0].summary.link_share, None);
    }

    #[test]
    fn a_ratio_above_one_is_faster_in_every_unit() {
        let rows = [
            (Id::Pin(Pinmem), 1, 16, 2.0),
            (Id::Pin(Driver), 1, 1, 16.0),
            (Id::DriverPool, 1, 1, 10.0),
            (Id::DriverPool, 1, 8, 100.0),
            (Id::Pool, 1, 8, 5.0),
            (Id::Stage(Up), 1, 16, 40.0),
            (Id::Unstaged(Up, Pinned), 1, 1, 50.0),
        ];
        let ratios: Vec<_> = report(5, &rows).ratios.iter().map(|r| r.ratio).collect();
        assert_eq!(ratios, [8.0, 20.0, 0.8]);
        // The simulator has no pool of the driver's, so the suite never sees this released ratio.
        let pools = serde_json::json!(report(5, &rows).ratios[1]);
        assert_eq!(pools["id"], "pool/pinmem");
        assert_eq!(pools["baseline"], "pool/cuMemPool");
    }
}
