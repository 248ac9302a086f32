//! Status codes. The two APIs number them alike.

/// The outcome of a call; the error is its status code.
pub type Status<T = ()> = Result<T, u32>;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const INVALID_DIRECTION: u32 = 21;
pub const STUB_LIBRARY: u32 = 34;
pub const INSUFFICIENT_DRIVER: u32 = 35;
pub const DEVICE_UNAVAILABLE: u32 = 46;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_PTX: u32 = 218;
pub const INVALID_HANDLE: u32 = 400;
pub const ILLEGAL_STATE: u32 = 401;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const CONTEXT_IS_DESTROYED: u32 = 709;
pub const ALREADY_REGISTERED: u32 = 712;
pub const NOT_REGISTERED: u32 = 713;
pub const MISALIGNED_ADDRESS: u32 = 716;
pub const LAUNCH_FAILED: u32 = 719;
pub const NOT_SUPPORTED: u32 = 801;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;
pub const CAPTURE_ISOLATION: u32 = 905;
pub const CAPTURE_IMPLICIT: u32 = 906;
pub const CAPTURED_EVENT: u32 = 907;
pub const CAPTURE_WRONG_THREAD: u32 = 908;
pub const UNKNOWN: u32 = 999;

/// Fails with `code` unless `condition` holds.
pub fn require(condition: bool, code: u32) -> Status {
    if condition { Ok(()) } else { Err(code) }
}

/// Whether a context that gave this code has stopped for good. CUDA leaves that open for ECC,
/// NVLink and MPS errors, so there `hardware_kills` decides.
pub fn kills_context(code: u32, hardware_kills: bool) -> bool {
    match code {
        214 | 220 | 806 => hardware_kills,
        _ => matches!(code, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810),
    }
}

/// A code's driver name, runtime name and description, each ending in NUL.
pub fn names(code: u32) -> Option<[&'static str; 3]> {
    macro_rules! table {
        ($($code:literal $driver:ident $runtime:ident $text:literal)*) => {
            match code {
                0 => Some(["CUDA_SUCCESS\0", "cudaSuccess\0", "no error\0"]),
                $($code => Some([
                    concat!("CUDA_ERROR_", stringify!($driver), "\0"),
                    concat!("cudaError", stringify!($runtime), "\0"),
                    concat!($text, "\0"),
                ]),)*
                _ => None,
            }
        };
    }
    table! {
        1 INVALID_VALUE InvalidValue "invalid argument"
        2 OUT_OF_MEMORY MemoryAllocation "out of memory"
        3 NOT_INITIALIZED InitializationError "not initialised"
        4 DEINITIALIZED CudartUnloading "shutting down"
        21 UNKNOWN InvalidMemcpyDirection "no such copy direction"
        34 STUB_LIBRARY StubLibrary "the driver is a stub"
        35 UNKNOWN InsufficientDriver "the driver is older than the runtime"
        46 DEVICE_UNAVAILABLE DevicesUnavailable "the device is busy"
        100 NO_DEVICE NoDevice "no device"
        101 INVALID_DEVICE InvalidDevice "no such device"
        201 INVALID_CONTEXT DeviceUninitialized "no valid context"
        214 ECC_UNCORRECTABLE ECCUncorrectable "uncorrectable memory error"
        218 INVALID_PTX InvalidPtx "the PTX did not compile"
        304 OPERATING_SYSTEM OperatingSystem "a system call failed"
        400 INVALID_HANDLE InvalidResourceHandle "invalid handle"
        401 ILLEGAL_STATE IllegalState "not possible in this state"
        500 NOT_FOUND SymbolNotFound "no such symbol"
        600 NOT_READY NotReady "not ready"
        700 ILLEGAL_ADDRESS IllegalAddress "a kernel used an illegal address"
        702 LAUNCH_TIMEOUT LaunchTimeout "a kernel timed out"
        709 CONTEXT_IS_DESTROYED ContextIsDestroyed "the context is destroyed"
        712 HOST_MEMORY_ALREADY_REGISTERED HostMemoryAlreadyRegistered "already registered"
        713 HOST_MEMORY_NOT_REGISTERED HostMemoryNotRegistered "not registered"
        716 MISALIGNED_ADDRESS MisalignedAddress "a kernel used a misaligned address"
        719 LAUNCH_FAILED LaunchFailure "a kernel failed"
        800 NOT_PERMITTED NotPermitted "not permitted"
        801 NOT_SUPPORTED NotSupported "not supported"
        802 SYSTEM_NOT_READY SystemNotReady "the system is not ready"
        803 SYSTEM_DRIVER_MISMATCH SystemDriverMismatch "library and kernel module differ"
        804 COMPAT_NOT_SUPPORTED_ON_DEVICE CompatNotSupportedOnDevice "no forward compatibility"
        900 STREAM_CAPTURE_UNSUPPORTED StreamCaptureUnsupported "not allowed during a capture"
        901 STREAM_CAPTURE_INVALIDATED StreamCaptureInvalidated "the capture was ruined"
        905 STREAM_CAPTURE_ISOLATION StreamCaptureIsolation "depends on work outside the capture"
        906 STREAM_CAPTURE_IMPLICIT StreamCaptureImplicit "the legacy stream would join a capture"
        907 CAPTURED_EVENT CapturedEvent "the event belongs to a capture"
        908 STREAM_CAPTURE_WRONG_THREAD StreamCaptureWrongThread "another thread began the capture"
        999 UNKNOWN Unknown "unknown error"
    }
}
