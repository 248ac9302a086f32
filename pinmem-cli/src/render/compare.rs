//! `compare` as text and as CSV.

use super::figures::number;
use super::page::{Align, Page, Table};
use super::{csv::Csv, output::Render};
use crate::report::compare::{Case, Column, Comparison, Device, Outcome};
use crate::report::statistics::group_by_key;
use crate::terminal::text::{Text, Tone};

/// This many columns of figures fit beside their names in 80 characters. More start a new table.
const FIGURES_ACROSS: usize = 5;

impl Render for Comparison {
    fn text(&self, page: &mut Page) {
        let on = |device: &Device| -> Vec<&Case> {
            self.cases
                .iter()
                .filter(|case| case.device == device.index)
                .collect()
        };
        for device in &self.devices {
            verdict(page, device, &on(device), self.columns.len() - 1);
        }
        libraries(page, self);
        for device in &self.devices {
            let cases = on(device);
            let heading = |title: &str| match self.devices.len() {
                1 => title.to_owned(),
                _ => format!("GPU {}: {title}", device.index),
            };
            let those = |test: fn(&Case) -> bool| -> Vec<&Case> {
                cases.iter().copied().filter(|case| test(case)).collect()
            };
            in_full(page, &heading("Differences"), &those(|c| c.differs));
            in_full(
                page,
                &heading("Not answered"),
                &those(|c| !c.differs && !c.complete),
            );
            let title = match self.columns.len() {
                1 => "The driver's answers",
                _ => "The same in every column",
            };
            in_brief(page, &heading(title), &those(|c| !c.differs && c.complete));
            let title = heading("Measurements (medians; never counted as differences)");
            measurements(page, &title, &cases, &self.columns);
        }
    }

    fn csv(&self, csv: &mut Csv) {
        let names = self.columns.iter().map(|column| column.name.as_str());
        csv.row(
            ["device", "id", "measurement", "unit", "differs"]
                .into_iter()
                .chain(names),
        );
        for case in &self.cases {
            let start = |name: &str, unit: &str, differs: &str| {
                [&case.device.to_string(), case.id, name, unit, differs].map(str::to_owned)
            };
            let outcomes = case.outcomes.iter().map(|(_, outcome)| outcome.to_string());
            csv.row(
                start("", "", &case.differs.to_string())
                    .into_iter()
                    .chain(outcomes),
            );
            for (name, unit) in figures(case) {
                let medians = self.columns.iter().map(|column| {
                    median(case, name, column).map_or(String::new(), |m| m.to_string())
                });
                csv.row(start(name, unit, "").into_iter().chain(medians));
            }
        }
    }
}

fn verdict(page: &mut Page, device: &Device, cases: &[&Case], runtimes: usize) {
    let differ = cases.iter().filter(|case| case.differs).count();
    let open = cases
        .iter()
        .filter(|case| !case.differs && !case.complete)
        .count();
    let agree = cases.len() - differ - open;
    let mut line = match runtimes {
        0 => Text::new("no usable runtime, so only the driver is shown").tone(Tone::Warn),
        _ => Text::new(format!("{agree} of {} cases agree", cases.len()))
            .tone(Tone::Good)
            .and(format!(
                ", {differ} {}",
                if differ == 1 { "differs" } else { "differ" }
            )),
    };
    if open > 0 {
        line = line
            .and(", ")
            .and(Text::new(format!("{open} not answered")).tone(Tone::Warn));
    }
    let name = Text::new(format!("{} (GPU {}): ", device.name, device.index));
    page.paragraph(name.tone(Tone::Strong).and(line));
}

fn libraries(page: &mut Page, report: &Comparison) {
    page.gap();
    let label = |column: &Column| match column.name.contains(&column.version) {
        true => column.name.clone(),
        false => format!("{} {}", column.name, column.version),
    };
    let width = report
        .columns
        .iter()
        .map(|c| label(c).len())
        .max()
        .unwrap_or(0);
    for column in &report.columns {
        page.item(format!("{:width$}  ", label(column)), &column.path);
    }
    for runtime in &report.unusable_runtimes {
        let label = Text::new(format!("{:width$}  ", "unusable")).tone(Tone::Warn);
        page.item(label, format!("{}: {}", runtime.path, runtime.reason));
    }
    if report.columns.len() == 1 {
        page.paragraph(
            "To compare, name a libcudart with --runtime-lib, or install one, for example with \
             `pip install nvidia-cuda-runtime-cu12` in the active virtualenv.",
        );
    }
}

fn short(column: &str) -> &str {
    column.trim_start_matches("runtime ")
}

fn in_full(page: &mut Page, heading: &str, cases: &[&Case]) {
    if cases.is_empty() {
        return;
    }
    page.heading(heading);
    // One fault can give dozens of cases the same outcomes, so such cases share one entry.
    let alike = group_by_key(
        cases
            .iter()
            .map(|case| ((&case.outcomes, case.meaning), case)),
    );
    for ((outcomes, meaning), cases) in alike {
        page.gap();
        page.paragraph(match cases[..] {
            [case] => Text::new(case.id)
                .tone(Tone::Accent)
                .and(": ")
                .and(case.title),
            _ => Text::new(
                cases
                    .iter()
                    .map(|case| case.id)
                    .collect::<Vec<_>>()
                    .join(", "),
            ),
        });
        let sides = group_by_key(
            outcomes
                .iter()
                .map(|(column, outcome)| (outcome, column.as_str())),
        );
        let labels: Vec<String> = sides.iter().map(|(_, columns)| side(columns)).collect();
        let width = labels.iter().map(String::len).max().unwrap_or(0);
        for ((outcome, _), label) in sides.iter().zip(labels) {
            let tone = if outcome.is_failure() {
                Tone::Bad
            } else {
                Tone::Strong
            };
            let outcome = Text::new(outcome).tone(tone);
            if width <= 40 {
                page.item(format!("  {label:width$}  "), outcome);
            } else {
                page.item("  ", Text::new(label).and(": ").and(outcome));
            }
        }
        if let Some(meaning) = meaning {
            page.item("  ", meaning);
        }
    }
}

/// Names several columns, with the word "runtime" only once: "driver, runtime 11.8, 12.9".
fn side(columns: &[&str]) -> String {
    let first_runtime = columns.iter().position(|name| short(name) != *name);
    let name = |(at, name)| {
        if Some(at) == first_runtime {
            name
        } else {
            short(name)
        }
    };
    columns
        .iter()
        .copied()
        .enumerate()
        .map(name)
        .collect::<Vec<_>>()
        .join(", ")
}

fn in_brief(page: &mut Page, heading: &str, cases: &[&Case]) {
    if cases.is_empty() {
        return;
    }
    page.heading(heading);
    let mut table = Table::new(["", "case", "outcome"].map(|title| (title, Align::Left)));
    let rows = cases.iter().map(|case| {
        let (group, name) = case.id.split_once('/').unwrap_or(("", case.id));
        (group, (&case.outcomes[0].1, name))
    });
    for (mut group, rows) in group_by_key(rows) {
        for (outcome, names) in group_by_key::<&Outcome, _>(rows) {
            table.row([
                std::mem::take(&mut group),
                &names.join(", "),
                &outcome.to_string(),
            ]);
        }
    }
    page.table(table);
}

/// The name and unit of each figure that any column measured.
fn figures(case: &Case) -> impl Iterator<Item = (&str, &str)> {
    let all = case
        .measurements
        .iter()
        .map(|m| ((m.name.as_str(), m.unit.as_str()), ()));
    group_by_key(all).into_iter().map(|(figure, _)| figure)
}

fn median(case: &Case, name: &str, column: &Column) -> Option<f64> {
    let mut all = case.measurements.iter();
    Some(
        all.find(|m| m.name == name && m.column == column.name)?
            .median,
    )
}

fn measurements(page: &mut Page, heading: &str, cases: &[&Case], columns: &[Column]) {
    if cases.iter().all(|case| case.measurements.is_empty()) {
        return;
    }
    page.heading(heading);
    for columns in columns.chunks(FIGURES_ACROSS) {
        let names = columns
            .iter()
            .map(|column| (short(&column.name), Align::Right));
        let mut table = Table::new(
            [("", Align::Left), ("", Align::Right)]
                .into_iter()
                .chain(names),
        );
        for case in cases {
            for (name, unit) in figures(case) {
                let medians = columns
                    .iter()
                    .map(|c| median(case, name, c).map_or("-".into(), number));
                table.row(
                    [name.to_owned(), unit.to_owned()]
                        .into_iter()
                        .chain(medians),
                );
            }
        }
        page.table(table);
        page.gap();
    }
}
