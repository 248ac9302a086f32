//! The system's dynamic loader.
#![allow(unsafe_code)]

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use crate::attempt::Outcome;
use std::error::Error;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// An open shared library. Dropping it closes it.
pub(crate) struct LibraryHandle(libloading::Library);

impl LibraryHandle {
    /// Opens the file at an absolute path, or has the system search for a bare name.
    ///
    /// # Safety
    /// The library's initialisers run, and must be sound.
    pub(crate) unsafe fn open(path: &Path) -> Result<Self, Outcome> {
        // SAFETY: the caller vouches for the library.
        unsafe { system::open(path) }.map(Self).map_err(|error| {
            let reason = error.source().unwrap_or(&error).to_string();
            match path.is_relative() && system::means_not_found(&reason, path) {
                true => Outcome::NotFound,
                false => Outcome::Unloadable(reason),
            }
        })
    }

    /// Another reference to a library that the process has loaded, by name or by path.
    pub(crate) fn already_loaded(name: &Path) -> Option<Self> {
        system::already_loaded(name).map(Self)
    }

    pub(crate) fn address(&self, symbol: &str) -> Option<NonNull<c_void>> {
        // SAFETY: a symbol of any type can be taken as an address.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(symbol) }.ok()?)
    }

    /// The file that `symbol` was loaded from.
    pub(crate) fn file_of(&self, symbol: &str) -> Option<PathBuf> {
        let file = system::file_at(self.address(symbol)?.as_ptr())?;
        // An upgrade may have removed the file since it was loaded. Its links cannot be resolved
        // then, so the path is only made absolute.
        file.canonicalize()
            .or_else(|_| std::path::absolute(file))
            .ok()
    }
}
