//! Runs CUDA calls in a child process, so that a crash or a hang becomes a result.
//!
//! The parent writes a task as one line of JSON to the child's standard input, and holds the pipe
//! open for as long as it wants the child alive. The child answers with one line for each message.

pub(crate) mod parent;
pub(crate) mod serve;
pub(crate) mod task;
