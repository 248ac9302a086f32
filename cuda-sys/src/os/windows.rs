//! The dynamic loader of Windows: `LoadLibraryExW` and the calls that name a module's file.

use libloading::os::windows::{
    LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, LOAD_LIBRARY_SEARCH_SYSTEM32, Library,
};
use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[link(name = "kernel32")]
unsafe extern "system" {
    fn GetModuleHandleExW(flags: u32, name: *const c_void, module: *mut *mut c_void) -> i32;
    fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, capacity: u32) -> u32;
}

/// A bare name is looked for in the system folder alone, never in the current directory.
///
/// # Safety
/// The library's initialisers must be sound.
pub(super) unsafe fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    let own_folder = if path.is_absolute() {
        LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR
    } else {
        0
    };
    // SAFETY: the caller vouches for the library.
    unsafe { Library::load_with_flags(path, LOAD_LIBRARY_SEARCH_SYSTEM32 | own_folder) }
        .map(Into::into)
}

/// Whether `reason`, the error from opening a bare name, says that there is no such library.
pub(super) fn means_not_found(reason: &str, _name: &Path) -> bool {
    // The message is in the user's language, so only its code is compared: ERROR_MOD_NOT_FOUND.
    reason.ends_with("(os error 126)")
}

pub(super) fn already_loaded(name: &Path) -> Option<libloading::Library> {
    Library::open_already_loaded(name).ok().map(Into::into)
}

/// The file of the library that contains `address`. The caller holds that library open.
pub(super) fn file_at(address: *const c_void) -> Option<PathBuf> {
    const FROM_ADDRESS: u32 = 4;
    const UNCHANGED_REFCOUNT: u32 = 2;
    let mut module = std::ptr::null_mut();
    // SAFETY: with FROM_ADDRESS the address is only compared.
    if unsafe { GetModuleHandleExW(FROM_ADDRESS | UNCHANGED_REFCOUNT, address, &mut module) } == 0 {
        return None;
    }
    // A Windows path has at most 32,767 UTF-16 units, and then a terminator.
    let mut name = vec![0; 32_768];
    // SAFETY: the module is open, and `name` has the capacity given.
    let length = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32) };
    (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
}
