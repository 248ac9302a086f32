//! The traits that say what can be an end of a copy.

use bytemuck::Pod;

use crate::api::Direction;

/// Public in name only: nothing outside the crate can name or make these, which seals the traits
/// and keeps their hidden methods from being called.
#[allow(missing_debug_implementations)]
pub(crate) mod sealed {
    use std::any::Any;
    use std::cell::{Cell, RefCell};

    use crate::api::Current;
    use crate::error::Result;
    use crate::memory::shared::SliceAccess;
    use crate::memory::{Layout, Span};
    use crate::transfer::{Event, Stream};

    /// Says where an endpoint's bytes are. It seals `Endpoint`, and serves alone where the type
    /// must be erased.
    pub trait Locate {
        /// Checks that the stream may read the bytes, orders it after earlier work on them, and
        /// says where they are. The place stays valid, wherever `self` moves, until it drops.
        fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>>;

        /// The same, for work that may write if the endpoint's `Access` allows.
        fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Layout<'_>> {
            self.locate(submission)
        }
    }

    pub trait Sealed {}

    /// Work that is being enqueued on a stream.
    pub struct Submission<'a> {
        pub(crate) stream: &'a Stream,
        /// The plain shared slices that it lends, which someone may have registered for a while.
        pub(crate) loans: RefCell<Vec<SliceAccess<'static>>>,
        /// The address of the event that it last waited for. Thousands of buffers can share one.
        pub(crate) last_awaited: Cell<usize>,
        /// Refuses buffers that the work may not use. A graph's may use only the graph's.
        pub(crate) admit: Option<&'a dyn Fn(Span) -> Result<()>>,
        pub(crate) current: Current<'a>,
    }

    /// The event after which something is to be released.
    pub struct After<'a> {
        pub(crate) event: &'a Event,
        /// What a background thread is to drop then.
        pub(crate) held: Vec<Box<dyn Any>>,
    }

    /// Where an endpoint's bytes live, as a type.
    pub trait Side {
        const GPU: bool = false;
        const FILE: bool = false;
    }

    /// The sides that a copy can read or write.
    pub trait Copyable: Side {}

    pub enum Host {}
    pub enum Gpu {}
    /// Host memory that is only for lending: a copy of it would be meaningless.
    #[cfg(feature = "arena")]
    pub enum InPlace {}
    #[cfg(feature = "staging")]
    pub enum Disk {}

    impl Copyable for Host {}
    impl Copyable for Gpu {}
    #[cfg(feature = "staging")]
    impl Copyable for Disk {}
    #[cfg(feature = "staging")]
    impl Side for Disk {
        const FILE: bool = true;
    }
    impl Side for Host {}
    impl Side for Gpu {
        const GPU: bool = true;
    }
    #[cfg(feature = "arena")]
    impl Side for InPlace {}

    pub enum ReadOnly {}
    pub enum Writable {}
}

use sealed::{After, Copyable, Gpu, Host, Locate, Side, Submission, Writable};

/// Memory that a copy or a kernel can use. This trait is sealed.
///
/// | | Source or destination | Source only |
/// |---|---|---|
/// | Host | [`PinnedBuffer`](crate::PinnedBuffer), [`WriteCombinedBuffer`](crate::WriteCombinedBuffer), [`Registered`](crate::Registered), [`RawRegistration`](crate::RawRegistration), `&mut [T]`, `&mut Vec<T>` | [`RegisteredReadOnly`](crate::RegisteredReadOnly), `&[T]`, `&Vec<T>` |
/// | Device | [`DeviceBuffer`](crate::DeviceBuffer), [`DeviceSliceMut`](crate::DeviceSliceMut) | [`DeviceSlice`](crate::DeviceSlice) |
/// | Around any of these | `&mut _`, [`Part`](crate::Part), [`Transfer`](crate::Transfer) | `&_`, `Arc<_>` |
///
/// Features add more: `Pieces` and `Rows` of any of these, `ForeignHost` and `ForeignDevice`,
/// `Bytes`, cudarc's slices, and `FileRange`, which only a stager's plan takes.
///
/// A plain slice need not be pinned, but if it is not, the driver copies it slowly and may block.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// # use pinmem::*;
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// /// Takes any host memory that holds bytes, pinned or not.
/// fn send(stream: &Stream, host: impl HostSource<Item = u8>) -> Result<Vec<u8>> {
///     let mut gpu = DeviceBuffer::zeroed(stream.device(), 2)?;
///     stream.upload_blocking(host, &mut gpu)?;
///     gpu.to_vec()
/// }
///
/// let pinned = PinnedBuffer::from_slice(&device, &[1, 2, 3])?;
/// assert_eq!(send(&stream, Part::new(&pinned, 1..))?, send(&stream, &vec![2, 3])?);
/// # Ok::<(), pinmem::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an end of a copy or be lent to a kernel",
    note = "pin a `Vec` with `Registered::new`, or move it through a `Stager`"
)]
pub trait Endpoint: Locate + Sized {
    /// The type of the elements.
    type Item: Pod;

    /// What a transfer hands back: the type itself, or what a `Part` or `Transfer` wraps.
    type Ready;

    #[doc(hidden)]
    type Side: Side;

    #[doc(hidden)]
    type Access;

    /// Whether dropping `Ready` can free memory that the GPU uses. A type with no drop code is a
    /// borrow, which lasts until its scope has waited or is `'static`.
    #[doc(hidden)]
    const OWNS: bool = std::mem::needs_drop::<Self::Ready>();

    /// False for `Pieces` and `Rows`, and whatever wraps them.
    #[doc(hidden)]
    const ONE_RANGE: bool = true;

    /// Unwraps a `Part` or a `Transfer`. The work of `submission` must by now be enqueued, and
    /// whatever waits for that work must take the result.
    #[doc(hidden)]
    fn into_ready(self, submission: &Submission<'_>) -> Self::Ready;

    /// Whether it may be dropped now, because its pool has taken on waiting for the event.
    #[doc(hidden)]
    fn keep_until(&mut self, _: &After<'_>) -> bool {
        false
    }
}

/// Stops the build if `E` is `Pieces` or `Rows`. A bound would say so sooner, but generic code that
/// narrows or lends any endpoint would then have to repeat it.
pub(crate) const fn assert_one_range<E: Endpoint>() {
    assert!(
        E::ONE_RANGE,
        "`Pieces` and `Rows` are not one range, so they cannot be lent, narrowed, nested or filled by \
         a `Loader`; to lend many buffers pass a `Vec` of them, and narrow buffers before making pieces \
         of them"
    );
}

/// Which way a copy from `S` to `D` goes. Between a file and the host, reading counts as an upload.
pub(crate) const fn direction<S: Endpoint, D: Endpoint>() -> Direction {
    match (S::Side::GPU, D::Side::GPU) {
        _ if D::Side::FILE => Direction::Download,
        (true, true) => Direction::Within,
        (true, false) => Direction::Download,
        (false, _) => Direction::Upload,
    }
}

macro_rules! roles {
    ($($(#[$doc:meta])* $name:ident, $what:literal: [$($bounds:tt)*];)*) => {$(
        $(#[$doc])*
        #[diagnostic::on_unimplemented(
            message = $what,
            note = "`pinmem::Endpoint` lists what each end of a copy can be"
        )]
        pub trait $name: Endpoint<$($bounds)*> {}

        #[diagnostic::do_not_recommend]
        impl<E: Endpoint<$($bounds)*>> $name for E {}
    )*};
}

roles! {
    /// Host memory, device memory or a file that a plan can read. See [`Endpoint`].
    AnySource, "`{Self}` is not something that a copy can read": [Side: Copyable];
    /// Host memory, device memory or a file that a plan can write. See [`Endpoint`].
    AnyDest, "`{Self}` is not something that a copy can write": [Side: Copyable, Access = Writable];
    /// Host memory that an upload can read. See [`Endpoint`].
    HostSource, "`{Self}` is not host memory that an upload can read": [Side = Host];
    /// Host memory that a download can write. See [`Endpoint`].
    HostDest, "`{Self}` is not host memory that a download can write": [Side = Host, Access = Writable];
    /// Device memory that a copy can read. See [`Endpoint`].
    DeviceSource, "`{Self}` is not device memory that a download can read": [Side = Gpu];
    /// Device memory that a copy can write. See [`Endpoint`].
    DeviceDest, "`{Self}` is not device memory that an upload can write": [Side = Gpu, Access = Writable];
}

/// Implements [`Endpoint`] for a type that is handed back as it is, given its generic parameters,
/// then its item, side and access, and then any items that differ from the defaults.
macro_rules! endpoint {
    ($(#[$doc:meta])* [$($generics:tt)*] $type:ty: $item:ty, $side:ty, $access:ty $(, { $($more:tt)* })?) => {
        $(#[$doc])*
        impl<$($generics)*> $crate::transfer::Endpoint for $type {
            type Item = $item;
            type Ready = Self;
            type Side = $side;
            type Access = $access;

            fn into_ready(self, _: &$crate::transfer::endpoint::sealed::Submission<'_>) -> Self {
                self
            }

            $($($more)*)?
        }
    };
}
pub(crate) use endpoint;
