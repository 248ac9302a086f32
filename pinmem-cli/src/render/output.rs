//! Standard output, and the choice among the formats.

use std::fs::File;
use std::io::{self, Write};

use anstream::{AutoStream, ColorChoice};
use anyhow::Context;
use serde::Serialize;

use super::{csv::Csv, json, page::Page};
use crate::args::Format;
use crate::os::{limits, process};

/// A report. Its JSON is its fields, after `"schema"` and `"run"`.
pub(crate) trait Render: Serialize {
    fn text(&self, page: &mut Page);
    fn csv(&self, csv: &mut Csv);
    fn prometheus(&self) -> Option<String> {
        None
    }
}

/// Standard output, which carries the report and nothing else.
#[derive(Debug)]
pub(crate) struct Output {
    file: File,
    colour: ColorChoice,
    pub format: Format,
}

impl Output {
    pub fn claim(format: Format) -> anyhow::Result<Self> {
        let colour = AutoStream::choice(&io::stdout());
        let file = process::claim_stdout().context("cannot use standard output")?;
        Ok(Self {
            file,
            colour,
            format,
        })
    }

    pub fn into_file(self) -> File {
        self.file
    }

    /// Ends the program quietly if nobody is left to read the report.
    pub fn quit_if_unread(&self) {
        process::quit_if_unread(&self.file);
    }

    /// Prints the report in the chosen format.
    pub fn report(&self, report: &impl Render) -> anyhow::Result<()> {
        match self.format {
            Format::Text => {
                let mut page = Page::default();
                report.text(&mut page);
                let mut stream = AutoStream::new(self.file.try_clone()?, self.colour);
                written(stream.write_all(page.as_str().as_bytes()))
            }
            Format::Json => self.raw(json::document(report)?.as_bytes()),
            Format::Prometheus => {
                let metrics = report.prometheus().context("this report has no metrics")?;
                self.raw(metrics.as_bytes())
            }
            Format::Csv => {
                let mut csv = Csv::default();
                report.csv(&mut csv);
                self.raw(&csv.into_bytes()?)
            }
        }
    }

    /// Prints bytes as they are. Outside text among them must go through `escape` first.
    pub fn raw(&self, bytes: &[u8]) -> anyhow::Result<()> {
        written((&self.file).write_all(bytes))
    }
}

/// A reader may leave early on purpose, as `head` does. So a broken pipe is no error, and the
/// command goes on to end with its own exit code.
fn written(result: io::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let why = limits::explain(&error);
            anyhow::bail!("cannot write the report to standard output: {why}")
        }
        _ => Ok(()),
    }
}
