//! Sizes, and how they are written for people.

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// Writes a size in the largest binary unit that it fills, to one decimal: `64 MiB`, `1.5 GiB`.
pub(crate) fn format_size(bytes: u64) -> String {
    format!("{:#}", pinmem::__cli::Size(bytes))
}

/// [`format_size`] for the length of a buffer.
pub(crate) fn format_len(bytes: usize) -> String {
    format_size(bytes as u64)
}
