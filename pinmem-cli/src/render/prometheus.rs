//! `check` in Prometheus's text format, for node_exporter's textfile collector.
//!
//! The names of the metrics and their labels are an interface, as the JSON fields are.

use std::fmt::Display;

use crate::os::run::unix_seconds;
use crate::report::check::{Gpu, Report};
use crate::report::id::Direction;
use crate::report::probe::Severity;
use crate::report::statistics::group_by_key;
use crate::terminal::text::escape;

/// Each metric's name and help, with one of its lines.
#[derive(Default)]
struct Metrics(Vec<([&'static str; 2], String)>);

impl Metrics {
    fn add(&mut self, metric: [&'static str; 2], labels: &[(&str, &str)], value: impl Display) {
        let label = |(name, text): &(&str, &str)| {
            let text = escape(text).replace('\\', r"\\").replace('"', "\\\"");
            format!("{name}=\"{text}\"")
        };
        let labels = match labels.iter().map(label).collect::<Vec<_>>().join(",") {
            none if none.is_empty() => none,
            some => format!("{{{some}}}"),
        };
        let line = format!("pinmem_check_{}{labels} {value}\n", metric[0]);
        self.0.push((metric, line));
    }

    /// The format wants all the lines of one metric together.
    fn into_text(self) -> String {
        let family = |([name, help], lines): ([&str; 2], Vec<String>)| {
            let name = format!("pinmem_check_{name}");
            format!(
                "# HELP {name} {help}\n# TYPE {name} gauge\n{}",
                lines.concat()
            )
        };
        group_by_key(self.0).into_iter().map(family).collect()
    }
}

pub(super) fn metrics(report: &Report) -> String {
    let mut all = Metrics::default();
    all.add(
        ["healthy", "1 if the node passed the check."],
        &[],
        u8::from(report.healthy),
    );
    all.add(
        ["timestamp_seconds", "When the check ended."],
        &[],
        unix_seconds(),
    );
    all.add(
        ["gpus", "The GPUs that the driver shows."],
        &[],
        report.device_count,
    );
    let versions = [
        ("tool_version", env!("CARGO_PKG_VERSION")),
        (
            "driver_version",
            report.driver_version.as_deref().unwrap_or(""),
        ),
    ];
    all.add(
        ["info", "The versions of pinmem-cli and of CUDA."],
        &versions,
        1,
    );
    for gpu in &report.devices {
        device(&mut all, report, gpu);
    }
    let findings = report.findings.iter();
    let findings = findings.map(|f| ((f.device, f.id, f.severity), ()));
    for ((gpu, id, severity), alike) in group_by_key(findings) {
        let gpu = gpu.map(|index| index.to_string()).unwrap_or_default();
        let severity = format!("{severity:?}").to_lowercase();
        let labels = [("gpu", &*gpu), ("id", id), ("severity", &severity)];
        all.add(
            ["findings", "The findings of one kind."],
            &labels,
            alike.len(),
        );
    }
    all.into_text()
}

fn device(all: &mut Metrics, report: &Report, gpu: &Gpu) {
    let index = gpu.index.to_string();
    let identity = [
        ("gpu", &*index),
        ("uuid", gpu.uuid.as_deref().unwrap_or("")),
    ];
    let mut add = |metric, more: &[(&str, &str)], value: f64| {
        all.add(metric, &[&identity, more].concat(), value);
    };
    let mut own = report
        .findings
        .iter()
        .filter(|f| f.device == Some(gpu.index));
    let healthy = own.all(|finding| finding.severity != Severity::Error);
    let name = [("name", gpu.name.as_deref().unwrap_or(""))];
    add(
        ["gpu_healthy", "1 if the GPU passed the check."],
        &name,
        healthy.into(),
    );
    for (load, rates) in [("alone", gpu.alone), ("together", gpu.together)] {
        let Some(rates) = rates else { continue };
        for direction in Direction::BOTH {
            let metric = ["bandwidth_bytes_per_second", "The speed of pinned copies."];
            let labels = [("direction", direction.name()), ("load", load)];
            add(metric, &labels, (rates.of(direction) * 1e9).round());
        }
    }
    if let Some(link) = gpu.own_link().map(|hop| hop.link) {
        add(
            ["pcie_lanes", "The width of the GPU's link under load."],
            &[],
            link.width.into(),
        );
        if let Some(generation) = link.generation {
            let metric = [
                "pcie_generation",
                "The generation of the GPU's link under load.",
            ];
            add(metric, &[], generation.into());
        }
    }
    if let Some(errors) = gpu.pcie_errors {
        let metric = [
            "pcie_errors",
            "The PCIe errors that were counted during the check.",
        ];
        add(
            metric,
            &[("kind", "correctable")],
            errors.correctable as f64,
        );
        add(
            metric,
            &[("kind", "uncorrectable")],
            errors.uncorrectable as f64,
        );
    }
}
