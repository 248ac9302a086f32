//! [`Endpoint`] for each kind of memory, and for references to them.

use std::ops::DerefMut;
use std::sync::Arc;

use bytemuck::Pod;

use super::Endpoint;
use super::endpoint::endpoint;
use super::endpoint::sealed::{After, Gpu, Host, Locate, ReadOnly, Submission, Writable};
use crate::error::{Error, Result};
use crate::memory::{
    DeviceBuffer, DeviceSlice, DeviceSliceMut, Home, Layout, Located, Owner, PinnedBuffer,
    RawRegistration, Registered, RegisteredReadOnly, WriteCombinedBuffer,
};

fn pinned<M>(memory: &M, len: usize, submission: &Submission<'_>) -> Result<Layout<'static>>
where
    M: Located + Endpoint,
{
    let (region, address, _) = memory.place();
    region.check_usable_with(submission.stream.device())?;
    Ok(Layout::of::<M::Item>(Home::Host, address as u64, len))
}

fn exclusive<T>(slice: &mut [T]) -> Layout<'static> {
    let address = slice.as_mut_ptr().expose_provenance() as u64;
    Layout::of::<T>(Home::Host, address, slice.len())
}

endpoint!([T: Pod] PinnedBuffer<T>: T, Host, Writable, {
    fn keep_until(&mut self, after: &After<'_>) -> bool {
        PinnedBuffer::keep_until(self, &after.event.raw)
    }
});
impl<T: Pod> Locate for PinnedBuffer<T> {
    fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        pinned(self, self.len(), submission)
    }
}

endpoint!([T: Pod] WriteCombinedBuffer<T>: T, Host, Writable);
impl<T: Pod> Locate for WriteCombinedBuffer<T> {
    fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        pinned(self, self.len(), submission)
    }
}

endpoint!([O: Owner + DerefMut] Registered<O>: O::Item, Host, Writable);
impl<O: Owner + DerefMut> Locate for Registered<O> {
    fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        pinned(self, self.len(), submission)
    }

    fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        self.locate(submission)?;
        Ok(exclusive(self))
    }
}

endpoint!([O: Owner] RegisteredReadOnly<O>: O::Item, Host, ReadOnly);
impl<O: Owner> Locate for RegisteredReadOnly<O> {
    fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        pinned(self, self.len(), submission)
    }
}

endpoint!([] RawRegistration: u8, Host, Writable);
impl Locate for RawRegistration {
    fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        pinned(self, self.place().2, submission)
    }

    fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Layout<'_>> {
        if self.read_only {
            return Err(Error::invalid(
                "the range was registered as read-only, so it cannot be written; \
                 to lend it, pass it by `&` or in an `Arc`",
            ));
        }
        Self::locate(self, submission)
    }
}

macro_rules! on_device {
    ($($memory:ty: $access:ty),*) => {$(
        endpoint!([T: Pod] $memory: T, Gpu, $access);
        impl<T: Pod> Locate for $memory {
            fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
                self.view().device().check_usable_with(submission.stream.device(), "the device buffer")?;
                #[cfg(feature = "device-pool")]
                if let Some(memory) = self.view().pooled().filter(|_| !submission.is_recorded()) {
                    memory.order_before(&submission.stream.raw, &submission.current)?;
                }
                Ok(self.view().layout())
            }
        }
    )*};
}

on_device!(DeviceBuffer<T>: Writable, DeviceSlice<'_, T>: ReadOnly, DeviceSliceMut<'_, T>: Writable);

/// Plain containers count only behind a reference: an array would move with the transfer.
macro_rules! plain {
    ($($(const $len:ident,)? $memory:ty;)*) => {$(
        endpoint!([T: Pod $(, const $len: usize)?] &$memory: T, Host, ReadOnly);
        impl<T: Pod $(, const $len: usize)?> Locate for &$memory {
            fn locate(&self, _: &Submission<'_>) -> Result<Layout<'_>> {
                Ok(Layout::of_shared(&self[..]))
            }
        }

        endpoint!([T: Pod $(, const $len: usize)?] &mut $memory: T, Host, Writable);
        impl<T: Pod $(, const $len: usize)?> Locate for &mut $memory {
            fn locate(&self, _: &Submission<'_>) -> Result<Layout<'_>> {
                Ok(Layout::of_shared(&self[..]))
            }

            fn locate_mut(&mut self, _: &Submission<'_>) -> Result<Layout<'_>> {
                Ok(exclusive(&mut self[..]))
            }
        }
    )*};
}

plain! { [T]; Vec<T>; Box<[T]>; const N, [T; N]; }

macro_rules! pointer {
    ($($pointer:ty: $access:ty, $locate_mut:ident { $($more:tt)* })*) => {$(
        endpoint!([E: Endpoint] $pointer: E::Item, E::Side, $access, {
            const ONE_RANGE: bool = E::ONE_RANGE;
            $($more)*
        });
        impl<E: Endpoint> Locate for $pointer {
            fn locate(&self, submission: &Submission<'_>) -> Result<Layout<'_>> {
                E::locate(self, submission)
            }

            fn locate_mut(&mut self, submission: &Submission<'_>) -> Result<Layout<'_>> {
                E::$locate_mut(self, submission)
            }
        }
    )*};
}

pointer! {
    &mut E: E::Access, locate_mut {}
    &E: ReadOnly, locate {}
    Arc<E>: ReadOnly, locate {
        /// While another clone exists ours must too, or `Arc::get_mut` on that one would succeed.
        fn keep_until(&mut self, after: &After<'_>) -> bool {
            Arc::get_mut(self).is_some_and(|only| only.keep_until(after))
        }
    }
}
