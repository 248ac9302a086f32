//! Turns CUDA's status codes into errors. The driver and the runtime number them alike.

use cuda_sys::driver::CUresult;
use cuda_sys::runtime::cudaError_t;
use cuda_sys::{Driver, LoadError, MissingSymbol, Runtime};

use crate::error::{Error, ErrorKind, Result};

pub(crate) const INVALID_VALUE: i32 = CUresult::CUDA_ERROR_INVALID_VALUE.0 as i32;
pub(super) const INVALID_CONTEXT: i32 = CUresult::CUDA_ERROR_INVALID_CONTEXT.0 as i32;
pub(super) const NOT_REGISTERED: i32 = CUresult::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED.0 as i32;

/// The statuses that say a context has gone, along with its memory and its work.
pub(crate) const CONTEXT_GONE: [CUresult; 2] = [
    // The process is exiting, and the driver has shut down.
    CUresult::CUDA_ERROR_DEINITIALIZED,
    // The context was destroyed, or is a primary context that was reset.
    CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED,
];

/// The faults after which, by CUDA's documentation, a context runs nothing more. Borrowed memory is
/// handed back on these without a successful wait, so a status needs that promise to be listed.
const FATAL_FAULTS: [CUresult; 12] = [
    // The GPU contained a hardware error, or a bad access to a peer's memory.
    CUresult::CUDA_ERROR_CONTAINED,
    // A kernel loaded from or stored to an address that is not mapped.
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    // The display watchdog stopped a kernel.
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    // An assertion in a kernel failed.
    CUresult::CUDA_ERROR_ASSERT,
    // A kernel overflowed or corrupted its stack.
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    // A kernel ran an instruction that does not exist.
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    // A kernel loaded or stored without the alignment that this needs.
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    // A kernel gave an instruction an address in the wrong space.
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    // A kernel's program counter ran off its code.
    CUresult::CUDA_ERROR_INVALID_PC,
    // A kernel raised any other exception.
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    // A kernel ended without freeing its tensor memory.
    CUresult::CUDA_ERROR_TENSOR_MEMORY_LEAK,
    // The MPS server ended this client.
    CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED,
];

/// The faults that can end a context but need not. A context that has ended repeats its status to
/// every later call, so for these the context is asked again.
const POSSIBLY_FATAL_FAULTS: [CUresult; 4] = [
    // Memory was damaged beyond repair. CUDA does not say what becomes of the context.
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    // The same, for data on an NVLink.
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE,
    // A request to the MPS server failed. If the server has died, it took the client's work along.
    CUresult::CUDA_ERROR_MPS_RPC_FAILURE,
    // Another device failed. That is fatal if the GPU was waiting for it, and not if it only
    // refused one call, such as a registration.
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
];

/// The statuses with which the driver declines to start, or to give this process a context.
const UNAVAILABLE: [CUresult; 12] = [
    CUresult::CUDA_ERROR_STUB_LIBRARY,
    // Only the runtime gives this one, so the driver has no name for it.
    CUresult(cudaError_t::cudaErrorInsufficientDriver.0),
    CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE,
    CUresult::CUDA_ERROR_DEVICE_NOT_LICENSED,
    CUresult::CUDA_ERROR_SYSTEM_NOT_READY,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
    CUresult::CUDA_ERROR_MPS_CONNECTION_FAILED,
    CUresult::CUDA_ERROR_MPS_SERVER_NOT_READY,
    CUresult::CUDA_ERROR_MPS_MAX_CLIENTS_REACHED,
    CUresult::CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED,
    CUresult::CUDA_ERROR_FABRIC_NOT_READY,
];

/// The driver or the runtime.
pub(super) trait Library: Copy {
    type Status: Copy;

    /// A status as the driver numbers it, and its name in this library.
    fn read(status: Self::Status) -> (CUresult, Option<&'static str>);

    /// Makes a call that fails only if the current context has ended. It neither waits for the
    /// GPU nor disturbs a graph capture.
    fn ask_context(self) -> Result<Self::Status, MissingSymbol>;
}

macro_rules! libraries {
    ($($library:ty: $status:ty, $memory_info:ident;)*) => {$(
        impl Library for $library {
            type Status = $status;

            #[inline]
            fn read(status: $status) -> (CUresult, Option<&'static str>) {
                (CUresult(status.0), (status.0 != 0).then(|| status.name()).flatten())
            }

            fn ask_context(self) -> Result<$status, MissingSymbol> {
                // SAFETY: the out-pointers are valid.
                unsafe { self.$memory_info(&mut 0, &mut 0) }
            }
        }
    )*};
}

libraries! {
    Driver: CUresult, cuMemGetInfo_v2;
    Runtime: cudaError_t, cudaMemGetInfo;
}

#[inline]
pub(super) fn check<L: Library>(
    library: L,
    call: &'static str,
    status: Result<L::Status, MissingSymbol>,
) -> Result<()> {
    match status.map(L::read) {
        Ok((CUresult::CUDA_SUCCESS, _)) => Ok(()),
        Ok((status, name)) => Err(failure(library, call, status, name)),
        Err(missing) => Err(Error::unsupported(missing.to_string())
            .advise("a newer NVIDIA driver or CUDA runtime is needed")
            .in_call(call, None)),
    }
}

pub(super) fn not_loaded(error: LoadError) -> Error {
    Error::new(ErrorKind::Unavailable, error.to_string())
}

#[cold]
fn failure<L: Library>(
    library: L,
    call: &'static str,
    status: CUresult,
    name: Option<&str>,
) -> Error {
    const PROBE: &str = "run `pinmem-cli probe` for the cause and the fix";
    const CAPTURE_ERRORS: std::ops::RangeInclusive<u32> = 900..=908;
    let repeats = || (library.ask_context()).is_ok_and(|again| L::read(again).0 == status);
    let (kind, advice) = match status {
        CUresult::CUDA_ERROR_INVALID_VALUE => (ErrorKind::InvalidInput, None),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (
            ErrorKind::OutOfMemory,
            Some("free some memory or ask for less"),
        ),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => (
            ErrorKind::Unavailable,
            Some("CUDA did not start; it cannot in a child forked after its parent used CUDA"),
        ),
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => {
            (ErrorKind::NoDevice, Some(PROBE))
        }
        CUresult::CUDA_ERROR_UNKNOWN => (ErrorKind::Cuda, Some(PROBE)),
        CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => (ErrorKind::AlreadyPinned, None),
        CUresult::CUDA_ERROR_NOT_SUPPORTED => (ErrorKind::Unsupported, None),
        _ if UNAVAILABLE.contains(&status) => (ErrorKind::Unavailable, Some(PROBE)),
        _ if CAPTURE_ERRORS.contains(&status.0) => {
            (ErrorKind::Capturing, Some("end the graph capture first"))
        }
        _ if CONTEXT_GONE.contains(&status) => (
            ErrorKind::ContextLost,
            Some("the context has been shut down"),
        ),
        _ if FATAL_FAULTS.contains(&status)
            || (POSSIBLY_FATAL_FAULTS.contains(&status) && repeats()) =>
        {
            (
                ErrorKind::ContextLost,
                Some("a fault on the GPU ended the context; restart the process"),
            )
        }
        _ => (ErrorKind::Cuda, None),
    };
    let (name, code) = (name.unwrap_or("an unknown status"), status.0 as i32);
    let error = Error::new(kind, format!("{call} failed with {name} ({code})"));
    let error = error.in_call(call, Some(code));
    advice.into_iter().fold(error, Error::advise)
}
