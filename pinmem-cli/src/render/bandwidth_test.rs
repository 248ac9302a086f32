//! `bandwidth-test` in the two forms that scripts written for NVIDIA's sample parse.

use std::collections::BTreeMap;

use super::{json, output::Output};
use crate::args::Format;
use crate::report::bandwidth_test::{BandwidthTest, Memory, Mode};
use crate::report::id::{Id, Route};
use crate::terminal::text::escape;

/// The sample ends with this, so scripts that use `tail` count on it.
const CLOSING_NOTE: &str = "\nNOTE: The CUDA Samples are not meant for performance measurements. \
                            Results may vary when GPU Boost is enabled.";
const ALL_DEVICES: &str =
    "\n!!!!!Cumulative Bandwidth to be computed from all the devices !!!!!!\n";

impl Output {
    /// Prints the test. Its text is neither wrapped nor coloured, and its CSV has no header.
    pub fn bandwidth_test(&self, test: &BandwidthTest, csv: bool) -> anyhow::Result<()> {
        let text = match self.format {
            Format::Json => json::document(test)?,
            format => lines(test, csv || format == Format::Csv).join("\n") + "\n",
        };
        self.raw(text.as_bytes())
    }
}

fn lines(test: &BandwidthTest, csv: bool) -> Vec<String> {
    let mut lines = vec!["[CUDA Bandwidth Test] - Starting...".to_string()];
    let devices = &test.report.devices;
    if !devices.is_empty() {
        lines.extend(test.all_devices.then(|| ALL_DEVICES.into()));
        lines.push("Running on...\n".into());
        let names = devices.iter().map(|gpu| (gpu.index, escape(&gpu.name)));
        lines.extend(names.map(|(index, name)| format!(" Device {index}: {name}")));
        let mode = match test.mode {
            Mode::Quick => "Quick",
            Mode::Range => "Range",
            Mode::Shmoo => "Shmoo",
        };
        lines.push(format!(" {mode} Mode\n"));
    }
    for route in Route::ALL {
        let totals = totals(test, route);
        if test.mode == Mode::Shmoo && !totals.is_empty() {
            // The sample shows its progress as a line of dots, one for each measurement.
            lines.push(".".repeat(totals.len() * devices.len()));
        }
        if csv {
            lines.extend(totals.iter().map(|&total| record(test, route, total)));
        } else if !totals.is_empty() {
            lines.extend(table(test, route, &totals));
        }
    }
    lines.push(format!(
        "Result = {}",
        if test.passed { "PASS" } else { "FAIL" }
    ));
    lines.push(CLOSING_NOTE.into());
    lines
}

/// Each size that every GPU has a result for, with the sum of their bandwidths.
fn totals(test: &BandwidthTest, route: Route) -> Vec<(u64, f64)> {
    let mut by_size = BTreeMap::<_, Vec<_>>::new();
    for result in test
        .report
        .results
        .iter()
        .filter(|m| m.id == Id::Queued(route))
    {
        by_size.entry(result.bytes).or_default().push(result.median);
    }
    by_size.retain(|_, rates| rates.len() == test.report.devices.len());
    let sum = |(bytes, rates): (u64, Vec<f64>)| (bytes, rates.iter().sum());
    by_size.into_iter().map(sum).collect()
}

fn table(test: &BandwidthTest, route: Route, totals: &[(u64, f64)]) -> Vec<String> {
    let title = match route {
        Route::Upload => "Host to Device",
        Route::Download => "Device to Host",
        Route::OnDevice => "Device to Device",
    };
    let memory = match test.memory {
        Memory::Pageable => "PAGEABLE",
        Memory::Pinned => "PINNED",
    };
    // Scripts count lines from the heading, and the sample prints this on the line of the column
    // titles. So it gets no line of its own.
    let combined = match test.write_combined {
        true => " Write-Combined Memory Writes are Enabled",
        false => "",
    };
    let (unit, scale) = test.units.symbol_and_scale();
    let head = [
        format!(
            " {title} Bandwidth, {} Device(s)",
            test.report.devices.len()
        ),
        format!(" {memory} Memory Transfers"),
        format!("{combined}   Transfer Size (Bytes)\tBandwidth({unit})"),
    ];
    let rows = totals.iter().map(|&(bytes, rate)| {
        let tabs = "\t".repeat(3 + usize::from(bytes < 10_000));
        format!("   {bytes}{tabs}{:.1}", rate * scale)
    });
    head.into_iter()
        .chain(rows)
        .chain([String::new()])
        .collect()
}

fn record(test: &BandwidthTest, route: Route, (bytes, rate): (u64, f64)) -> String {
    let memory = match (test.memory, test.write_combined) {
        (Memory::Pageable, _) => "Paged",
        (Memory::Pinned, false) => "Pinned",
        (Memory::Pinned, true) => "Pinned-WriteCombined",
    };
    let name = match route {
        Route::Upload => format!("H2D-{memory}"),
        Route::Download => format!("D2H-{memory}"),
        Route::OnDevice => "D2D".into(),
    };
    let (seconds, devices) = (bytes as f64 / rate / 1e9, test.report.devices.len());
    let (unit, scale) = test.units.symbol_and_scale();
    let rate = rate * scale;
    format!(
        "bandwidthTest-{name}, Bandwidth = {rate:.1} {unit}, Time = {seconds:.5} s, \
         Size = {bytes} bytes, NumDevsUsed = {devices}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::bandwidth_test::Units;
    use crate::report::bench::{Gpu, Measurement, Report};

    #[test]
    fn two_gpus_add_up_in_both_forms() {
        let mut report = Report::default();
        for (index, rate) in [(0, 30.0), (1, 25.1)] {
            let name = "GPU\n".into();
            report.devices.push(Gpu {
                index,
                name,
                ..Gpu::default()
            });
            let result =
                Measurement::new(Id::Queued(Route::Upload), index, 32_000_000, 1, vec![rate]);
            report.results.push(result);
        }
        let mut test = BandwidthTest {
            mode: Mode::Quick,
            memory: Memory::Pinned,
            write_combined: false,
            units: Units::Gigabytes,
            all_devices: false,
            passed: true,
            report,
        };
        assert_eq!(
            lines(&test, false).join("\n"),
            "[CUDA Bandwidth Test] - Starting...\nRunning on...\n\n Device 0: GPU\\n\n \
             Device 1: GPU\\n\n Quick Mode\n\n Host to Device Bandwidth, 2 Device(s)\n \
             PINNED Memory Transfers\n   Transfer Size (Bytes)\tBandwidth(GB/s)\n   \
             32000000\t\t\t55.1\n\nResult = PASS\n"
                .to_owned()
                + CLOSING_NOTE
        );
        assert_eq!(
            lines(&test, true)[5],
            "bandwidthTest-H2D-Pinned, Bandwidth = 55.1 GB/s, Time = 0.00058 s, \
             Size = 32000000 bytes, NumDevsUsed = 2"
        );
        test.units = Units::Mebibytes;
        assert!(lines(&test, true)[5].contains("= 52547.5 MB/s, Time = 0.00058 s"));
        assert!(
            lines(&test, false)
                .join("\n")
                .contains("(MB/s)\n   32000000\t\t\t52547.5\n")
        );
    }
}
