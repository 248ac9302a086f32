//! `bench` as a picture: bandwidth against size, and pinning time by method.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use crate::exit::Exit;
use crate::os::limits;
use crate::report::bench::{Gpu, Measurement, Report};
use crate::report::id::{Direction, Id, MemoryKind, PinMethod, Unit};
use crate::size::format_size;
use crate::terminal::{message, text::escape};

const PANEL: (u32, u32) = (480, 380);
/// The strip below each chart, which has room for two rows of labels.
const LEGEND: u32 = 52;
const TITLE: u32 = 36;
const FONT: &str = "sans-serif";
/// The axes have integer coordinates, so values are scaled by this. One whole unit is 1 GB/s on a
/// bandwidth axis, a doubling on the size axis, and a power of ten on a time axis.
const STEPS: f64 = 10_000.0;

/// Okabe and Ito's palette, whose colours stay apart for the colour-blind.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

const STAGED: &str = "pageable, staged";
/// These lines tend to lie exactly on an earlier one, so they are dashed to let it show.
const DASHED: [&str; 2] = [MemoryKind::WriteCombined.name(), PinMethod::Runtime.name()];

/// The file that `--plot` names.
#[derive(Debug)]
pub(crate) struct Plot(PathBuf);

impl Plot {
    /// Makes sure before a long run that the file can be written, without making or changing it.
    pub fn to(path: &Path) -> Result<Self> {
        let refuse = |why| Exit::Usage.because(format_args!("--plot {}: {why}", path.display()));
        if !path
            .extension()
            .is_some_and(|e| e.eq_ignore_ascii_case("svg"))
        {
            return Err(refuse(
                "the picture is SVG, so its name must end in .svg".into(),
            ));
        }
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(refuse("that names a folder".into()));
        }
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let trial = match fs::metadata(path) {
            Ok(found) if !found.is_file() => return Err(refuse("it is not a file".into())),
            Ok(_) => fs::OpenOptions::new().write(true).open(path),
            Err(_) => tempfile::tempfile_in(folder.unwrap_or(Path::new("."))),
        };
        trial.map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => {
                refuse("it cannot be written: its folder does not exist".into())
            }
            kind => refuse(format!("it cannot be written: {kind}")),
        })?;
        Ok(Self(path.into()))
    }

    pub fn save(&self, report: &Report) -> Result<()> {
        let path = self.0.display();
        let Some(svg) = document(report)? else {
            message::note(format_args!(
                "there is nothing to draw, so {path} was not written"
            ));
            return Ok(());
        };
        fs::write(&self.0, svg)
            .map_err(|error| anyhow!("cannot write {path}: {}", limits::explain(&error)))
    }
}

struct Line<'a> {
    label: &'static str,
    colour: RGBColor,
    points: Vec<&'a Measurement>,
}

struct Panel<'a> {
    title: &'static str,
    lines: Vec<Line<'a>>,
}

fn panels<'a>(report: &'a Report, gpu: &Gpu) -> Vec<Panel<'a>> {
    let points = |id| report.series(gpu.index, id).collect::<Vec<_>>();
    let panel = |title, series: Vec<(&'static str, Id)>| {
        let line = |((label, id), colour)| Line {
            label,
            colour,
            points: points(id),
        };
        let lines = series.into_iter().zip(COLOURS).map(line);
        let lines = lines.filter(|line| !line.points.is_empty()).collect();
        Panel { title, lines }
    };
    let copies = |way| {
        // Without `bench copy`, the baselines of `bench stage` stand in for its lines.
        let id = |kind| match points(Id::Copy(way, kind)).is_empty() {
            true => Id::Unstaged(way, kind),
            false => Id::Copy(way, kind),
        };
        let kinds = MemoryKind::COMPARED
            .into_iter()
            .map(|kind| (kind.name(), id(kind)));
        kinds.chain([(STAGED, Id::Stage(way))]).collect()
    };
    let methods =
        |id: fn(_) -> Id| Vec::from(PinMethod::ALL.map(|method| (method.name(), id(method))));
    let mut panels = vec![
        panel("Upload", copies(Direction::Up)),
        panel("Download", copies(Direction::Down)),
        panel("Time to pin", methods(Id::Pin)),
        panel("Time to release", methods(Id::Release)),
    ];
    panels.retain(|panel| !panel.lines.is_empty());
    panels
}

fn document(report: &Report) -> Result<Option<String>> {
    let gpus = report.devices.iter().map(|gpu| (gpu, panels(report, gpu)));
    let gpus: Vec<_> = gpus.filter(|(_, panels)| !panels.is_empty()).collect();
    let Some(rows) = gpus
        .iter()
        .map(|(_, panels)| panels.len().div_ceil(2))
        .max()
    else {
        return Ok(None);
    };
    let size = (
        2 * PANEL.0,
        gpus.len() as u32 * (TITLE + rows as u32 * PANEL.1),
    );
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        for (area, (gpu, panels)) in root.split_evenly((gpus.len(), 1)).iter().zip(&gpus) {
            let (head, body) = area.split_vertically(TITLE);
            // plotters escapes for XML but lets control characters through, and XML forbids those.
            // So they are spelled out first.
            let (name, driver) = (escape(&gpu.name), &gpu.driver_version);
            let title = format!("GPU {}: {name}, driver {driver}", gpu.index);
            head.draw_text(&title, &(FONT, 20).into(), (16, 12))?;
            for (area, panel) in body.split_evenly((rows, 2)).iter().zip(panels) {
                draw(area, panel)?;
            }
        }
        root.present()?;
    }
    Ok(Some(svg))
}

fn steps(value: f64) -> i32 {
    (value * STEPS).round() as i32
}

fn draw(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel) -> Result<()> {
    let results = || panel.lines.iter().flat_map(|line| &line.points);
    let bounds = |of: fn(&Measurement) -> f64| {
        let widen = |(low, high): (f64, f64), value| (low.min(value), high.max(value));
        results().map(|m| of(m)).fold((f64::MAX, f64::MIN), widen)
    };
    let is_time = results().any(|m| m.unit == Unit::Milliseconds);
    let x = |m: &Measurement| (m.bytes as f64).log2();
    let y = |m: &Measurement| if is_time { m.median.log10() } else { m.median };

    let (left, right) = bounds(x);
    let stride = if right - left > 10.0 { 4 } else { 2 };
    let across = (0..).step_by(stride).map(|n| left + f64::from(n));
    let across: Vec<_> = across.take_while(|&at| at <= right).map(steps).collect();
    let (low, high) = bounds(|m| m.median);
    let up: Vec<_> = if is_time {
        let (low, high) = (low.log10().floor() as i32, high.log10().floor() as i32 + 1);
        (low..=high).map(|power| steps(power.into())).collect()
    } else {
        let scale = 10f64.powf((high / 7.0).max(0.001).log10().floor());
        let round = [1.0, 2.0, 5.0].into_iter().find(|n| n * scale * 7.0 > high);
        let step = round.unwrap_or(10.0) * scale;
        (0..=(high / step) as i32 + 1)
            .map(|n| steps(f64::from(n) * step))
            .collect()
    };

    let (area, strip) = area.split_vertically(PANEL.1 - LEGEND);
    let mut chart = ChartBuilder::on(&area)
        .caption(panel.title, (FONT, 18))
        .margin(10)
        .margin_right(24)
        .margin_bottom(0)
        .x_label_area_size(26)
        .y_label_area_size(58)
        .build_cartesian_2d(
            (steps(left - 0.5)..steps(right + 0.5)).with_key_points(across),
            (up[0]..up[up.len() - 1]).with_key_points(up),
        )?;
    let size = |at: &i32| {
        let at = f64::from(*at) / STEPS;
        // A coordinate is rounded, so the label is worked out from the exact first size.
        format_size((left + (at - left).round()).exp2().round() as u64)
    };
    let value = |at: &i32| match (f64::from(*at) / STEPS, is_time) {
        (power, true) => format!("{:.*}", (-power).max(0.0) as usize, 10f64.powf(power)),
        (rate, false) => rate.to_string(),
    };
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_label_formatter(&size)
        .y_label_formatter(&value)
        .y_desc(if is_time { "ms" } else { "GB/s" })
        .draw()?;
    let places = legend(panel.lines.iter().map(|line| line.label));
    for (index, (line, (left, top))) in panel.lines.iter().zip(places).enumerate() {
        // Several kinds run at the link's speed, so the first is wide enough to show beneath them.
        let (width, radius) = if index == 0 { (4, 4) } else { (2, 2) };
        let style = line.colour.stroke_width(width);
        let points = || line.points.iter().map(|m| (steps(x(m)), steps(y(m))));
        let sample = [(left, top + 6), (left + 16, top + 6)];
        if DASHED.contains(&line.label) {
            chart.draw_series(DashedLineSeries::new(points(), 5, 5, style))?;
            strip.draw(&DashedPathElement::new(sample, 6, 4, style))?;
        } else {
            chart.draw_series(LineSeries::new(points(), style))?;
            strip.draw(&PathElement::new(sample, style))?;
        }
        strip.draw_text(line.label, &(FONT, 15).into(), (left + 20, top + 1))?;
        chart.draw_series(points().map(|at| Circle::new(at, radius, line.colour.filled())))?;
    }
    Ok(())
}

/// Where each label starts in the strip. The viewer chooses the font, so widths are generous.
fn legend<'a>(labels: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (i32, i32)> {
    const LEFT: i32 = 56;
    labels.scan((LEFT, 2), |next, label| {
        let width = 38 + 7 * label.len() as i32;
        if next.0 + width > PANEL.0 as i32 {
            *next = (LEFT, next.1 + 18);
        }
        Some(std::mem::replace(next, (next.0 + width, next.1)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_legends_fit_below_their_charts() {
        let (kinds, methods) = (
            MemoryKind::COMPARED.map(MemoryKind::name),
            PinMethod::ALL.map(PinMethod::name),
        );
        for labels in [[&kinds[..], &[STAGED]].concat(), methods.into()] {
            let (_, last_row) = legend(labels.into_iter()).last().unwrap();
            assert!(last_row + 18 <= LEGEND as i32);
        }
    }

    #[test]
    fn any_figures_can_be_drawn() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut report = Report::default();
        report.devices.push(Gpu::default());
        assert_eq!(document(&report).unwrap(), None);
        for _ in 0..100 {
            report.results.clear();
            for id in [
                Id::Copy(Direction::Up, MemoryKind::COMPARED[0]),
                Id::Pin(PinMethod::ALL[0]),
            ] {
                for _ in 0..rng.usize(1..4) {
                    let (bytes, value) = (1 << rng.u32(..40), 10f64.powf(rng.f64() * 12.0 - 8.0));
                    report
                        .results
                        .push(Measurement::new(id, 0, bytes, 1, vec![value]));
                }
            }
            let svg = document(&report).unwrap().unwrap();
            assert!(svg.contains("Upload") && svg.contains("Time to pin") && !svg.contains("NaN"));
        }
    }
}
