//! The summary of `run` on standard error, and its report file.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::Context;
use pinmem_preload::ledger::LARGE_COPY;
use rustix::fs::fstat;
use rustix::stdio::{stderr, stdout};

use super::figures::{count, number};
use super::{json, page::Page};
use crate::exit::Exit;
use crate::report::run::{Advice, Copies, Report};
use crate::size::{format_len, format_size};
use crate::terminal::text::{Text, Tone};

/// It is opened before the program starts, so that a wrong path costs no run, and emptied only once
/// there is a report.
pub(crate) struct ReportFile<'a> {
    file: File,
    path: &'a Path,
    /// Whether its contents are to go. They stay where it is the program's output too.
    is_replaced: bool,
}

impl<'a> ReportFile<'a> {
    pub fn create(path: &'a Path) -> anyhow::Result<Self> {
        if path == Path::new("-") {
            return Err(Exit::Usage.because(
                "standard output is the program's; to add the report to it, give --report /dev/stdout",
            ));
        }
        let refuse =
            |why| Exit::Usage.because(format_args!("cannot write {}: {why}", path.display()));
        let file = File::options()
            .append(true)
            .create(true)
            .open(path)
            .map_err(refuse)?;
        let identity = |file: BorrowedFd| fstat(file).ok().map(|it| (it.st_dev, it.st_ino));
        let is_output = [stdout(), stderr()]
            .map(identity)
            .contains(&identity(file.as_fd()));
        let is_replaced = file.metadata()?.is_file() && !is_output;
        Ok(Self {
            file,
            path,
            is_replaced,
        })
    }

    pub fn write(mut self, report: &Report) -> anyhow::Result<()> {
        let json = json::document(report)?;
        let emptied = if self.is_replaced {
            self.file.set_len(0)
        } else {
            Ok(())
        };
        let written = emptied.and_then(|()| self.file.write_all(json.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

pub(crate) fn summarize(report: &Report) {
    let mut page = Page::default();
    let label = Text::new("pinmem: ").tone(Tone::Strong);
    if report.no_driver.is_some() {
        page.item(
            label,
            "saw no CUDA call, since it found no driver. `pinmem-cli probe` says why.",
        );
    } else if report.processes == 0 {
        page.item(
            label,
            "saw no CUDA call. The program may not have used a GPU. It also goes unseen if it opens \
             the driver by a full path, replaces LD_LIBRARY_PATH, has the driver's folder in its \
             RPATH, is setuid, or has its work done in a container or by another user, \
             host or `run`.",
        );
    } else {
        let what = if report.observed_only {
            "observed"
        } else {
            "ran"
        };
        let processes = match report.processes {
            1 => "1 process".into(),
            several => format!("{several} processes"),
        };
        page.item(label, format!("{what} {processes} that used CUDA"));
        counts(report, &mut page);
    }
    // If standard error is closed, there is no other place to report that.
    let _ = anstream::stderr().write_all(page.as_str().as_bytes());
}

fn counts(report: &Report, page: &mut Page) {
    let mut line = |label: &str, text: String| page.item(format!("  {label:10}"), text);
    let sped_up = |bytes| match bytes {
        0 => String::new(),
        _ => format!(" ({} sped up)", format_size(bytes)),
    };
    let Report {
        pinning, blocked, ..
    } = report;
    line(
        "Pinned",
        match pinning.calls {
            0 => "nothing".into(),
            calls => {
                let (size, tuned) = (format_size(pinning.bytes), sped_up(report.tuned.bytes));
                format!(
                    "{size}{tuned} by {}, in {}",
                    count(calls, "call"),
                    time(pinning.seconds)
                )
            }
        },
    );
    let copies = |Copies {
                      pinned_bytes,
                      pageable,
                      staged,
                  }| {
        let [pinned, size] = [pinned_bytes, pageable.bytes].map(format_size);
        match pageable.calls {
            0 => format!("{pinned} pinned, none pageable"),
            _ => format!(
                "{pinned} pinned, {size} pageable{} in {}",
                sped_up(staged.bytes),
                time(pageable.seconds)
            ),
        }
    };
    line("To GPU", copies(report.upload));
    line("From GPU", copies(report.download));
    if blocked.calls > 0 {
        let (calls, waited) = (
            count(blocked.calls, "\"asynchronous\" call"),
            time(blocked.seconds),
        );
        line(
            "Blocked",
            format!("{calls} had pageable memory, and took {waited}"),
        );
    }
    line("Advice", advice(report));
    line(
        "Uncounted",
        "batched copies, graph replays, managed and mapped access".into(),
    );
}

fn advice(report: &Report) -> String {
    let text = match report.advice {
        None if report.pageable_copy_bytes > 0 => {
            "none: the pageable copies took little time".into()
        }
        None if report.pinned_copy_bytes == 0 => {
            "none: no copy to or from a GPU was counted".into()
        }
        None => "none: every copy that was counted used pinned memory".into(),
        Some(Advice::ReusePinned) => format!(
            "keep pinned buffers and reuse them: releasing {} took another {}",
            report.releasing.calls,
            time(report.releasing.seconds)
        ),
        Some(Advice::JoinSmallCopies) => format!(
            "gather small copies in one pinned buffer: {} of less than {} took {}",
            count(report.small.calls, "pageable call"),
            format_len(LARGE_COPY),
            time(report.small.seconds)
        ),
        Some(Advice::PinSources) => "pin what you upload more than once (cudaMallocHost, or \
            pin_memory=True), so that it needs no CPU and can overlap other work"
            .into(),
        Some(Advice::PinDestinations) => "download into a pinned buffer that you keep \
            (cudaMallocHost, or pin_memory=True), so that it needs no CPU and no page faults"
            .into(),
    };
    match report.advice {
        Some(Advice::JoinSmallCopies) | None => text,
        Some(_) if report.observed_only => format!("{text}; or try it without --observe"),
        Some(_) => text,
    }
}

fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", number(seconds)),
        _ => format!("{} ms", number(seconds * 1e3)),
    }
}
