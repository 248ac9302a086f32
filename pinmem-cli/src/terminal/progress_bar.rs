//! The progress bar. It is drawn on standard error, and only if that is a terminal.

use std::io::{self, Write};
use std::sync::atomic::Ordering;

use indicatif::ProgressStyle;

use super::text::escape;
use crate::os::process::BAR_IS_DRAWN;
use crate::report::progress::Progress;

/// A bar that is erased on drop. It has no thread of its own, so it draws only when updated.
#[derive(Debug)]
pub(crate) struct ProgressBar(indicatif::ProgressBar);

impl ProgressBar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {wide_msg}")
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = indicatif::ProgressBar::new(1).with_style(style);
        BAR_IS_DRAWN.store(!bar.is_hidden(), Ordering::Relaxed);
        Self(bar)
    }

    pub fn update(&self, progress: Progress) {
        match progress {
            Progress::Total(steps) => self.0.set_length(steps as u64),
            Progress::Running(what) => self.0.set_message(escape(&what)),
            Progress::StepDone => self.0.inc(1),
            Progress::MayStop => return,
        }
        // Drawing leaves the cursor at the right margin. An echoed `^C` would start a new line
        // there and leave the bar behind, so the cursor goes back to the left.
        if !self.0.is_hidden() {
            let _ = io::stderr().write_all(b"\r");
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BAR_IS_DRAWN.store(false, Ordering::Relaxed);
    }
}
