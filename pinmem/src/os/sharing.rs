//! Which other processes see a mapping's pages. Outside Linux none can, and the choice is ignored.

use std::fs::File;

#[derive(Clone, Copy)]
pub(crate) enum Sharing<'a> {
    /// None. A forked child does not get the mapping.
    Private,
    Forks,
    /// Forked children, and all that map this file, which came from `pages::memory_file`.
    File(#[cfg_attr(not(target_os = "linux"), allow(dead_code))] &'a File),
}
