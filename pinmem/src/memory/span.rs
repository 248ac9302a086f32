//! Where the elements of a buffer are, as the calls that start work need to know it.

/// Public in name only, since hidden methods of a public trait return it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub(crate) address: u64,
    pub(crate) len: usize,
    /// An address that only spans of one allocation have in common. CUDA refuses a copy that runs
    /// from one allocation into the next, so only such spans can be merged.
    #[cfg_attr(not(feature = "batch"), allow(dead_code))]
    pub(crate) allocation: u64,
    /// Whether it is a plain shared slice, which someone may have registered for a while.
    pub(crate) shared: bool,
}

impl Span {
    /// A span that is not known to share an allocation with any other.
    pub(crate) fn new(address: u64, len: usize) -> Self {
        Self {
            address,
            len,
            allocation: address,
            shared: false,
        }
    }

    /// The span of a slice that other references lead to as well.
    pub(crate) fn of_shared<T>(slice: &[T]) -> Self {
        let span = Self::new(slice.as_ptr().expose_provenance() as u64, slice.len());
        Self {
            shared: true,
            ..span
        }
    }
}
