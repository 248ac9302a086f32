//! Opens a candidate and checks, without initialising CUDA, that it is a working CUDA library.
#![allow(unsafe_code)]

use crate::api::Api;
use crate::attempt::{Origin, Outcome};
use crate::file_header;
use crate::os::LibraryHandle;
use crate::search::Candidate;
use crate::version::Version;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

/// `cuDriverGetVersion` or `cudaRuntimeGetVersion`. The generated bindings are built on this module,
/// so it cannot use their types, and takes the status as a number.
type VersionFunction = unsafe extern "C" fn(*mut i32) -> u32;
const CUDA_ERROR_STUB_LIBRARY: u32 = 34;

/// A library that has the symbols of `api`. Dropping it closes it.
pub(crate) struct OpenLibrary {
    api: Api,
    pub(crate) handle: LibraryHandle,
    pub(crate) path: PathBuf,
    version_function: VersionFunction,
}

/// A path can come to name another file, but an address belongs to one loaded copy of a library. So
/// two are the same copy if their version function has the same address.
impl PartialEq for OpenLibrary {
    fn eq(&self, other: &Self) -> bool {
        self.api == other.api && std::ptr::fn_addr_eq(self.version_function, other.version_function)
    }
}

/// # Safety
/// The candidate's initialisers run, and must be sound. What it exports under CUDA's names must be
/// CUDA's functions.
pub(crate) unsafe fn open(api: Api, candidate: &Candidate) -> Result<OpenLibrary, Outcome> {
    let Candidate { path, origin, .. } = candidate;
    let (handle, real_path) = if *origin == Origin::AlreadyLoaded {
        let handle = LibraryHandle::already_loaded(path);
        (handle.ok_or(Outcome::NotFound)?, None)
    } else if *origin == Origin::SystemLoader && path.is_relative() {
        // Only the system's loader knows which file a bare name leads to, so no header can be checked.
        // SAFETY: the caller vouches for the candidate.
        (unsafe { LibraryHandle::open(path) }?, None)
    } else {
        let real_path = file_header::check(path)?;
        // SAFETY: the caller vouches for the candidate.
        (unsafe { LibraryHandle::open(&real_path) }?, Some(real_path))
    };
    // Another library might offer the version function alone, so a second symbol must be there too.
    let (version_symbol, second_symbol) = match api {
        Api::Driver => ("cuDriverGetVersion", "cuInit"),
        Api::Runtime => ("cudaRuntimeGetVersion", "cudaHostAlloc"),
    };
    let require = |symbol| handle.address(symbol).ok_or(Outcome::NotCuda(symbol));
    let address = require(version_symbol)?.as_ptr();
    require(second_symbol)?;
    let real_path = real_path.or_else(|| handle.file_of(version_symbol));
    Ok(OpenLibrary {
        api,
        handle,
        path: real_path.unwrap_or_else(|| path.clone()),
        // SAFETY: the caller vouches that this is CUDA's function, which has this signature.
        version_function: unsafe { std::mem::transmute::<*mut c_void, VersionFunction>(address) },
    })
}

impl OpenLibrary {
    pub(crate) fn version(&self) -> Result<Version, Outcome> {
        let has = |symbol: &str| self.handle.address(symbol).is_some();
        // Asking a runtime from before 12.0 for its version initialises CUDA, which loading must not
        // do. 12.0 also removed `cudaBindTexture`, so a runtime that has it is not asked.
        if self.api == Api::Runtime && has("cudaBindTexture") {
            return version_before_12(&self.path, &has);
        }
        let mut code = 0;
        // SAFETY: `self.handle` keeps the function loaded, and it needs no initialisation.
        let status = unsafe { (self.version_function)(&mut code) };
        let reported = Version::from_code(code).filter(|_| status == 0);
        match self.api {
            Api::Driver if status == CUDA_ERROR_STUB_LIBRARY => Err(Outcome::Stub),
            Api::Driver => reported.ok_or(Outcome::NoVersion(status)),
            // Without a driver the call can fail in a sound runtime, so its file name is tried next.
            Api::Runtime => reported
                .or_else(|| match numbers_in_name(&self.path)[..] {
                    [major @ 12..=99] => Some(Version::new(major, 0)),
                    [major @ 12..=99, minor, ..] => Some(Version::new(major, minor)),
                    _ => None,
                })
                .ok_or(Outcome::NoVersion(status)),
        }
    }
}

/// The version of a CUDA 11 runtime, without calling it.
///
/// A toolkit's file has the full version in its name. A wheel's file is called 11.0 whatever it holds,
/// so there the version is that of the release which added its newest function. 11.6 and 11.7 export
/// the same functions, and only 11.7 has a wheel, so those functions mean 11.7.
fn version_before_12(path: &Path, has: &dyn Fn(&str) -> bool) -> Result<Version, Outcome> {
    // Each minor version, newest first, with a function that it added.
    const ADDED_BY: [(u32, &str); 7] = [
        (8, "cudaLaunchKernelExC"),
        (7, "cudaGraphNodeSetEnabled"),
        (4, "cudaGraphAddMemAllocNode"),
        (3, "cudaUserObjectCreate"),
        (2, "cudaMallocAsync"),
        (1, "cudaGraphUpload"),
        (0, "cudaCtxResetPersistingL2Cache"),
    ];
    if let [11, minor, _] = numbers_in_name(path)[..] {
        return Ok(Version::new(11, minor));
    }
    let newest = ADDED_BY.iter().find(|(_, symbol)| has(symbol));
    newest
        .map(|&(minor, _)| Version::new(11, minor))
        .ok_or(Outcome::TooOld)
}

/// `[12, 9, 79]` for `libcudart.so.12.9.79`, and `[13]` for `cudart64_13.dll`.
fn numbers_in_name(path: &Path) -> Vec<u32> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(['.', '_'])
        .filter_map(|part| part.parse().ok())
        .collect()
}
