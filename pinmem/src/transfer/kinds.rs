//! [`Endpoint`] for each kind of memory, and for references to them.

use std::ops::DerefMut;
use std::sync::Arc;

use bytemuck::Pod;

use super::Endpoint;
use super::endpoint::endpoint_types;
use super::endpoint::sealed::{After, Gpu, Host, ReadOnly, Sealed, Span, Submission, Writable};
#[cfg(feature = "batch")]
use crate::batch::Layout;
use crate::error::{Error, Result};
use crate::memory::{
    DeviceBuffer, DeviceSlice, DeviceSliceMut, Located, Owner, PinnedBuffer, RawRegistration,
    Registered, RegisteredReadOnly, WriteCombinedBuffer,
};

fn pinned(memory: &impl Located, len: usize, submission: &Submission<'_>) -> Result<Span> {
    let (region, address, _) = memory.place();
    region.check_usable_with(submission.stream.device())?;
    Ok(Span::new(address as u64, len))
}

fn exclusive<T>(slice: &mut [T]) -> Span {
    Span::new(slice.as_mut_ptr().expose_provenance() as u64, slice.len())
}

impl<T> Sealed for PinnedBuffer<T> {}
impl<T: Pod> Endpoint for PinnedBuffer<T> {
    endpoint_types!(T, Host, Writable);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        pinned(self, self.len(), submission)
    }

    fn keep_until(&mut self, after: &After<'_>) -> bool {
        PinnedBuffer::keep_until(self, &after.event.raw)
    }
}

impl<T> Sealed for WriteCombinedBuffer<T> {}
impl<T: Pod> Endpoint for WriteCombinedBuffer<T> {
    endpoint_types!(T, Host, Writable);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        pinned(self, self.len(), submission)
    }
}

impl<O> Sealed for Registered<O> {}
impl<O: Owner + DerefMut> Endpoint for Registered<O> {
    endpoint_types!(O::Item, Host, Writable);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        pinned(self, self.len(), submission)
    }

    fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Span> {
        self.locate(submission).map(|_| exclusive(self))
    }
}

impl<O> Sealed for RegisteredReadOnly<O> {}
impl<O: Owner> Endpoint for RegisteredReadOnly<O> {
    endpoint_types!(O::Item, Host, ReadOnly);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        pinned(self, self.len(), submission)
    }
}

impl Sealed for RawRegistration {}
impl Endpoint for RawRegistration {
    endpoint_types!(u8, Host, Writable);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        pinned(self, self.place().2, submission)
    }

    fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Span> {
        if self.read_only {
            return Err(Error::invalid(
                "the range was registered as read-only, so it cannot be written; \
                 to lend it, pass it by `&` or in an `Arc`",
            ));
        }
        self.locate(submission)
    }
}

macro_rules! on_device {
    ($($memory:ty: $access:ty),*) => {$(
        impl<T> Sealed for $memory {}
        impl<T: Pod> Endpoint for $memory {
            endpoint_types!(T, Gpu, $access);

            fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
                self.view().device().check_usable_with(submission.stream.device(), "the device buffer")?;
                #[cfg(feature = "device-pool")]
                if let Some(memory) = self.view().pooled() {
                    memory.order_before(&submission.stream.raw, &submission.current)?;
                }
                Ok(self.view().span())
            }
        }
    )*};
}

on_device!(DeviceBuffer<T>: Writable, DeviceSlice<'_, T>: ReadOnly, DeviceSliceMut<'_, T>: Writable);

/// Plain containers count only behind a reference: an array would move with the transfer.
macro_rules! plain {
    ($($(const $len:ident,)? $memory:ty;)*) => {$(
        impl<T $(, const $len: usize)?> Sealed for &$memory {}
        impl<T: Pod $(, const $len: usize)?> Endpoint for &$memory {
            endpoint_types!(T, Host, ReadOnly);

            fn locate(&self, _: &Submission<'_>) -> Result<Span> {
                Ok(Span::of_shared(&self[..]))
            }
        }

        impl<T $(, const $len: usize)?> Sealed for &mut $memory {}
        impl<T: Pod $(, const $len: usize)?> Endpoint for &mut $memory {
            endpoint_types!(T, Host, Writable);

            fn locate(&self, _: &Submission<'_>) -> Result<Span> {
                Ok(Span::of_shared(&self[..]))
            }

            fn locate_mut(&mut self, _: &Submission<'_>) -> Result<Span> {
                Ok(exclusive(&mut self[..]))
            }
        }
    )*};
}

plain! { [T]; Vec<T>; Box<[T]>; const N, [T; N]; }

macro_rules! shared_pointer {
    ($($pointer:ty { $($more:tt)* })*) => {$(
        impl<E: Endpoint> Sealed for $pointer {}
        impl<E: Endpoint> Endpoint for $pointer {
            endpoint_types!(E::Item, E::Side, ReadOnly);

            fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
                E::locate(self, submission)
            }

            $($more)*

            #[cfg(feature = "batch")]
            const IN_PIECES: bool = E::IN_PIECES;

            #[cfg(feature = "batch")]
            fn layout(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
                E::layout(self, submission)
            }
        }
    )*};
}

shared_pointer! {
    &E {}
    Arc<E> {
        /// While another clone exists ours must too, or `Arc::get_mut` on that one would succeed.
        fn keep_until(&mut self, after: &After<'_>) -> bool {
            Arc::get_mut(self).is_some_and(|only| only.keep_until(after))
        }
    }
}

impl<E: Endpoint> Sealed for &mut E {}
impl<E: Endpoint> Endpoint for &mut E {
    endpoint_types!(E::Item, E::Side, E::Access);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        E::locate(self, submission)
    }

    fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Span> {
        E::locate_mut(self, submission)
    }

    #[cfg(feature = "batch")]
    const IN_PIECES: bool = E::IN_PIECES;

    #[cfg(feature = "batch")]
    fn layout(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        E::layout(self, submission)
    }

    #[cfg(feature = "batch")]
    fn layout_mut(&mut self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        E::layout_mut(self, submission)
    }
}
