//! The exported C functions: thin wrappers that never call one another.
//!
//! Handles, addresses and sizes are all `usize`, which is what C passes on a 64-bit target.
#![allow(unsafe_code, non_snake_case)]

/// Declares functions that return a status, and `NAMES`, which lists them.
macro_rules! exports {
    ($($needs:ident $name:ident($call:tt $(, $arg:ident: $type:ty)*) $body:block)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
                crate::call::enter(stringify!($name), crate::call::Needs::$needs, |$call| $body)
            }
        )*
    };
}

mod device;
mod lookup;
mod memory;
mod module;
mod pieces;
mod runtime;
mod stream;

use crate::status::*;

pub fn names() -> impl Iterator<Item = &'static str> {
    let lists = [
        device::NAMES,
        lookup::NAMES,
        memory::NAMES,
        module::NAMES,
        pieces::NAMES,
        runtime::NAMES,
        stream::NAMES,
    ];
    lists.into_iter().flatten().copied()
}

/// A pointer argument. Only a C caller can make one, and promises that it is null or valid for
/// whatever the function's documentation has it read or write.
#[repr(transparent)]
struct Ptr<T>(*mut T);

impl<T> Ptr<T> {
    fn is_null(&self) -> bool {
        self.0.is_null()
    }

    fn at(&self, index: usize) -> Self {
        Self(if self.is_null() {
            self.0
        } else {
            self.0.wrapping_add(index)
        })
    }

    fn cast<U>(&self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    fn get(&self) -> Status<T> {
        // SAFETY: the promise of this type.
        require(!self.is_null(), INVALID_VALUE).map(|()| unsafe { self.0.read_unaligned() })
    }

    fn set(&self, value: T) -> Status {
        // SAFETY: the promise of this type.
        require(!self.is_null(), INVALID_VALUE).map(|()| unsafe { self.0.write_unaligned(value) })
    }

    /// Creates something only if there is a place to put it.
    fn set_with(&self, create: impl FnOnce() -> Status<T>) -> Status {
        require(!self.is_null(), INVALID_VALUE)?;
        self.set(create()?)
    }
}

impl Ptr<u8> {
    /// Writes as much of `text` as fits in `capacity` bytes with its NUL.
    fn set_text(&self, text: &str, capacity: i32) -> Status {
        require(capacity > 0, INVALID_VALUE)?;
        let bytes = text.bytes().take(capacity as usize - 1).chain([0]);
        bytes
            .enumerate()
            .try_for_each(|(i, byte)| self.at(i).set(byte))
    }

    fn text(&self) -> Status<String> {
        require(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: the promise of this type.
        Ok(unsafe { std::ffi::CStr::from_ptr(self.0.cast()) }
            .to_string_lossy()
            .into_owned())
    }
}
