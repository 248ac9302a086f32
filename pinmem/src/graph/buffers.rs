//! What graphs can own, and the views of it that they give out.

use std::sync::Arc;

use bytemuck::Pod;

use crate::error::Result;
use crate::memory::{DeviceBuffer, DeviceSliceMut, PinnedBuffer, Span};
use crate::transfer::endpoint::sealed::{Locate, Submission};
use crate::transfer::{Buffers, for_tuples};

/// Memory that [`Graphs`](crate::Graphs) can own. This trait is sealed.
///
/// A `&mut` to a buffer could replace it, so the graphs give out views:
///
/// | Buffers | Views |
/// |---|---|
/// | [`PinnedBuffer<T>`], a lease too | `&mut [T]` |
/// | [`DeviceBuffer<T>`] | [`DeviceSliceMut<T>`] |
/// | An `Arc` of either, such as weights that others read too | A `&` to the buffer |
/// | A tuple of up to eight of any of these, or a `Vec` | A tuple or a `Vec` of their views |
///
/// For another library's device memory, use [`DeviceBuffer::adopt`].
#[diagnostic::on_unimplemented(
    message = "graphs cannot own `{Self}`",
    note = "they take `PinnedBuffer`s and `DeviceBuffer`s by value or in an `Arc`, in tuples and `Vec`s"
)]
pub trait GraphBuffers: Buffers<Output = Self> + Send + 'static {
    /// The contents of the buffers.
    type Views<'a>;

    #[doc(hidden)]
    fn views(&mut self) -> Self::Views<'_>;

    /// Checks that the stream can use each buffer, and says where it is.
    #[doc(hidden)]
    fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()>;
}

/// Is told of each buffer. Public in name only, since a sealed trait's method takes it.
#[allow(missing_debug_implementations)]
pub struct Found<'a>(pub(super) &'a mut dyn FnMut(Span));

impl<T: Pod + Send + Sync> GraphBuffers for PinnedBuffer<T> {
    type Views<'a> = &'a mut [T];

    fn views(&mut self) -> &mut [T] {
        self
    }

    fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()> {
        self.locate(submission).map(|it| found.0(it.span()))
    }
}

impl<T: Pod + Send + Sync> GraphBuffers for DeviceBuffer<T> {
    type Views<'a> = DeviceSliceMut<'a, T>;

    fn views(&mut self) -> DeviceSliceMut<'_, T> {
        self.view_mut()
    }

    fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()> {
        self.locate(submission).map(|it| found.0(it.span()))
    }
}

macro_rules! shared {
    ($($buffer:ident),*) => {$(
        impl<T: Pod + Send + Sync> GraphBuffers for Arc<$buffer<T>> {
            type Views<'a> = &'a $buffer<T>;

            fn views(&mut self) -> &$buffer<T> {
                self
            }

            fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()> {
                $buffer::list(self, submission, found)
            }
        }
    )*};
}

shared!(PinnedBuffer, DeviceBuffer);

impl<B: GraphBuffers> GraphBuffers for Vec<B> {
    type Views<'a> = Vec<B::Views<'a>>;

    fn views(&mut self) -> Self::Views<'_> {
        self.iter_mut().map(B::views).collect()
    }

    fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()> {
        self.iter().try_for_each(|it| it.list(submission, found))
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),+))*) => {$(
        impl<$($name: GraphBuffers),+> GraphBuffers for ($($name,)+) {
            type Views<'a> = ($($name::Views<'a>,)+);

            fn views(&mut self) -> Self::Views<'_> {
                ($(self.$index.views(),)+)
            }

            fn list(&self, submission: &Submission<'_>, found: &mut Found<'_>) -> Result<()> {
                $(self.$index.list(submission, found)?;)+
                Ok(())
            }
        }
    )*};
}

for_tuples!(tuples);
