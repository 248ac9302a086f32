//! What a command says about its progress while it measures.

#[derive(Debug)]
pub(crate) enum Progress {
    /// The number of steps in all. It grows when another GPU is opened.
    Total(usize),
    /// What is running now.
    Running(String),
    StepDone,
    /// A GPU has been found usable, so the run can no longer end with "no usable GPU". A caller
    /// that has lost interest may stop here without hiding that error.
    MayStop,
}
