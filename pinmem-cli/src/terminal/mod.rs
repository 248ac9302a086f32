//! Text that is safe on a terminal, and all that goes to standard error.

pub(crate) mod message;
pub(crate) mod progress_bar;
pub(crate) mod text;
