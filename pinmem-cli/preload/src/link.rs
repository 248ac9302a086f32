//! What we need of the loader: the driver behind this library, and the folder that leads to it.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The name under which this library depends on the driver. `run` makes it a link to the real one.
pub const DRIVER_LINK: &str = "libpinmem-driver.so";

/// The driver's export `name`. The loader remembers the link's name, so this works after the folder
/// has gone.
fn export(name: &str) -> Option<NonNull<c_void>> {
    let (link, name) = (CString::new(DRIVER_LINK).ok()?, CString::new(name).ok()?);
    // SAFETY: both strings end in a NUL, and with this flag no library's code is run.
    unsafe {
        let driver = NonNull::new(libc::dlopen(
            link.as_ptr(),
            libc::RTLD_NOLOAD | libc::RTLD_LAZY,
        ))?;
        NonNull::new(libc::dlsym(driver.as_ptr(), name.as_ptr()))
    }
}

/// The driver's export `name`, which is looked up once and then kept in `cache`.
#[inline]
pub(crate) fn cached(cache: &AtomicPtr<c_void>, name: &str) -> Option<NonNull<c_void>> {
    NonNull::new(cache.load(Relaxed))
        .or_else(|| export(name).inspect(|found| cache.store(found.as_ptr(), Relaxed)))
}

/// The path by which the loader found the driver, which is the link in the folder. The environment
/// would tell it too, but programs change that.
pub(crate) fn driver_path() -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and on success it has a name that ends in a NUL.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(export("cuInit")?.as_ptr(), &mut info) != 0;
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    let path = PathBuf::from(OsStr::from_bytes(name.to_bytes()));
    path.ends_with(DRIVER_LINK).then_some(path)
}
