//! The dynamic loader of Unix: `dlopen` and `dladdr`.

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// libloading does not define this flag. The values are from each system's `dlfcn.h`.
const RTLD_NOLOAD: c_int = if cfg!(target_vendor = "apple") {
    0x10
} else {
    4
};

/// C's `Dl_info`.
#[repr(C)]
struct AddressInfo {
    file: *const c_char,
    rest: [*const c_void; 3],
}

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: *mut AddressInfo) -> c_int;
}

/// # Safety
/// The library's initialisers must be sound.
pub(super) unsafe fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: the caller vouches for the library. RTLD_NOW makes an unresolved import an error
    // here and not an exit later; RTLD_LOCAL keeps two runtimes from binding to each other.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

/// Whether `reason`, the error from opening the bare `name`, says that there is no such library.
pub(super) fn means_not_found(reason: &str, name: &Path) -> bool {
    // Once the loader has found a file, its errors give that file's full path or the name of a
    // dependency. So an error about the bare name means that it found none.
    reason.starts_with(&format!("{}:", name.display()))
        || reason.contains(&format!(" {}: No such file", name.display()))
}

pub(super) fn already_loaded(name: &Path) -> Option<libloading::Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_NOLOAD) }
        .ok()
        .map(Into::into)
}

/// The file of the library that contains `address`. The caller holds that library open.
pub(super) fn file_at(address: *const c_void) -> Option<PathBuf> {
    let mut info = AddressInfo {
        file: std::ptr::null(),
        rest: [std::ptr::null(); 3],
    };
    // SAFETY: `dladdr` only compares the address, and `info` has the layout that it writes.
    if unsafe { dladdr(address, &mut info) } == 0 || info.file.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives while its library is open.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(info.file) }.to_bytes()).into())
}
