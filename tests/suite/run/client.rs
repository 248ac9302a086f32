//! A program of raw driver calls, which knows nothing of `run`.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::{fs, mem, slice};

use cuda_sys::Driver;
use cuda_sys::driver::{CUcontext, CUstream};

use super::MIB;

/// Large enough to be staged even on one core.
pub const LARGE: usize = 5 * MIB;

/// The size of the client's device memory.
pub const DEVICE_BYTES: usize = 6 * MIB;

pub struct Client {
    pub cu: Driver,
    pub context: CUcontext,
    pub gpu: u64,
}

/// One of the twelve functions for a plain copy in a direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Form {
    pub is_inferred: bool,
    pub is_per_thread: bool,
    /// Given for an asynchronous function.
    pub stream: Option<usize>,
    /// Whether it is found as runtimes find it, and not by its exported name.
    pub is_looked_up: bool,
}

impl Client {
    /// In GPU 0's primary context.
    pub fn start() -> Self {
        let (cu, mut context) = (Driver::load().unwrap(), null_mut());
        ok!(cu.cuInit(0));
        ok!(cu.cuDevicePrimaryCtxRetain(&mut context, 0));
        ok!(cu.cuCtxSetCurrent(context));
        Self::in_context(cu, context)
    }

    /// In a new context, which is pushed.
    pub fn create(cu: Driver, gpu: i32) -> Self {
        let mut context = null_mut();
        ok!(cu.cuCtxCreate_v2(&mut context, 0, gpu));
        Self::in_context(cu, context)
    }

    fn in_context(cu: Driver, context: CUcontext) -> Self {
        let mut gpu = 0;
        ok!(cu.cuMemAlloc_v2(&mut gpu, DEVICE_BYTES));
        ok!(cu.cuMemsetD8_v2(gpu, 0, DEVICE_BYTES));
        ok!(cu.cuCtxSynchronize());
        Self { cu, context, gpu }
    }

    /// Memory that lives until the test frees it.
    pub fn pinned(&self, bytes: usize, flags: u32) -> &'static mut [u8] {
        let mut start = null_mut();
        ok!(self.cu.cuMemHostAlloc(&mut start, bytes, flags));
        // SAFETY: the allocation has that size.
        unsafe { slice::from_raw_parts_mut(start.cast(), bytes) }
    }

    pub fn stream(&self, flags: u32) -> CUstream {
        let mut stream = null_mut();
        ok!(self.cu.cuStreamCreate(&mut stream, flags));
        stream
    }

    pub fn current(&self) -> CUcontext {
        let mut current = null_mut();
        ok!(self.cu.cuCtxGetCurrent(&mut current));
        current
    }

    pub fn upload(&self, form: Form, offset: usize, from: &[u8]) -> u32 {
        self.copy(
            form,
            "HtoD",
            self.gpu + offset as u64,
            from.as_ptr() as u64,
            from.len(),
        )
    }

    pub fn download(&self, form: Form, offset: usize, to: &mut [u8]) -> u32 {
        self.copy(
            form,
            "DtoH",
            to.as_mut_ptr() as u64,
            self.gpu + offset as u64,
            to.len(),
        )
    }

    pub fn copy(&self, form: Form, direction: &str, to: u64, from: u64, bytes: usize) -> u32 {
        let (direction, version) = if form.is_inferred {
            ("", "")
        } else {
            (direction, "_v2")
        };
        let (tense, suffix) = form.stream.map_or(("", "_ptds"), |_| ("Async", "_ptsz"));
        let plain = format!("cuMemcpy{direction}{tense}");
        let function = match form.is_looked_up {
            true => look_up(&plain, form.is_per_thread),
            false if form.is_per_thread => export(&format!("{plain}{version}{suffix}")),
            false => export(&format!("{plain}{version}")),
        };
        // SAFETY: the function takes these arguments, and a blocking one ignores the last.
        unsafe {
            let copy: unsafe extern "C" fn(u64, u64, usize, usize) -> u32 =
                mem::transmute(function);
            copy(to, from, bytes, form.stream.unwrap_or(0))
        }
    }
}

/// A function of the library that is loaded under the driver's name, or else of the simulator.
fn export(name: &str) -> *mut c_void {
    let path = Driver::load().unwrap().path().to_str().unwrap();
    let [path, name] = [path, name].map(|text| CString::new(text).unwrap());
    // SAFETY: the library is loaded already.
    let found = unsafe { libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY), name.as_ptr()) };
    assert!(!found.is_null(), "no {name:?}");
    found
}

/// A runtime asks for `cuGetProcAddress` itself, and then asks that for all else.
fn look_up(name: &str, is_per_thread: bool) -> *mut c_void {
    let ask = |function: *mut c_void, name: &str, flags: u64| {
        let (name, mut found) = (CString::new(name).unwrap(), null_mut());
        // SAFETY: the function is `cuGetProcAddress_v2`.
        let status = unsafe {
            let ask: unsafe extern "C" fn(*const c_char, *mut *mut c_void, i32, u64, usize) -> u32 =
                mem::transmute(function);
            ask(name.as_ptr(), &mut found, 12_000, flags, 0)
        };
        assert!(status == 0 && !found.is_null(), "no {name:?}");
        found
    };
    let function = ask(export("cuGetProcAddress_v2"), "cuGetProcAddress", 0);
    ask(function, name, 2 * u64::from(is_per_thread))
}

/// Makes a request of the simulator that is this process's driver.
pub fn control(request: &str) -> String {
    unsafe extern "C" fn reply(answer: &mut Vec<u8>, text: *const u8, len: usize) {
        // SAFETY: the text is lent for this call.
        answer.extend(unsafe { slice::from_raw_parts(text, len) });
    }
    let (request, mut answer) = (CString::new(request).unwrap(), Vec::new());
    // SAFETY: that is the signature of the simulator's function.
    let is_known = unsafe {
        let control: unsafe extern "C" fn(*const c_char, *const (), &mut Vec<u8>) -> bool =
            mem::transmute(export("cuda_sim_control"));
        control(request.as_ptr(), reply as *const (), &mut answer)
    };
    let answer = String::from_utf8(answer).unwrap();
    assert!(is_known, "{answer}");
    answer
}

/// The `status` file of each thread of this process that has this name.
pub fn threads_named(name: &str) -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let all = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    all.filter(|status| status.starts_with(&format!("Name:\t{name}\n")))
        .collect()
}

/// The bytes of shared memory without a file that this process has mapped.
pub fn shared_bytes() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    let shared = maps
        .lines()
        .filter(|line| line.ends_with("/dev/zero (deleted)"));
    shared.filter_map(size).sum()
}
