//! What each status of `cuInit` and of context creation says about the machine.

use cuda_sys::driver::CUresult;

use super::limits;
use crate::report::probe::Severity::Error;
use crate::report::probe::{Finding, Host};

/// The cause and the fix for a status, or `None` if it has no documented meaning at start-up.
///
/// `library` is the path of the driver library that gave it.
pub(super) fn diagnose(
    host: &Host,
    library: Option<&str>,
    status: CUresult,
    evidence: &str,
) -> Option<Finding> {
    let (id, cause, fix) = advice(status)?;
    let path = library.unwrap_or_default();
    let module = host.kernel_module.as_deref().unwrap_or("unknown");
    let evidence = match status {
        CUresult::CUDA_ERROR_STUB_LIBRARY => format!("{path}: {evidence}"),
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            format!("{evidence}; library {path}, kernel module {module}")
        }
        _ => evidence.into(),
    };
    let finding = Error.finding(id, cause, evidence, fix);
    Some(match is_vague(status) {
        true => limits::suspect(host, finding),
        false => finding,
    })
}

/// Whether the status only says that something beneath the driver failed, and not what.
pub(super) fn is_vague(status: CUresult) -> bool {
    matches!(
        status,
        CUresult::CUDA_ERROR_OUT_OF_MEMORY
            | CUresult::CUDA_ERROR_NOT_INITIALIZED
            | CUresult::CUDA_ERROR_OPERATING_SYSTEM
            | CUresult::CUDA_ERROR_NOT_PERMITTED
            | CUresult::CUDA_ERROR_UNKNOWN
    )
}

/// A finding's id, its cause and its fix.
pub(super) type Advice = (&'static str, &'static str, &'static str);

pub(super) const STUB: Advice = (
    "driver_stub",
    "the toolkit's stub library stands in the driver's place",
    "The stub is only for linking. Take its folder off LD_LIBRARY_PATH, or remove the link to \
     it, so that programs load the real driver.",
);

pub(super) const BUSY: Advice = (
    "device_busy",
    "a GPU is busy or closed to new programs",
    "See its compute mode and its processes in `nvidia-smi`, or choose another GPU.",
);

fn advice(status: CUresult) -> Option<Advice> {
    Some(match status {
        // probe passes fixed, valid arguments, and makes a context current before it needs one.
        CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_INVALID_CONTEXT => (
            "call_refused",
            "the driver library refused a call that is valid",
            "Another library may be intercepting CUDA's calls: try without LD_PRELOAD and without \
             any GPU-sharing layer. Otherwise reinstall the driver.",
        ),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (
            "driver_out_of_memory",
            "the driver could not get the host memory or the address space to start",
            "Lift any `ulimit -v`, since CUDA reserves a great deal of address space, and free \
             some host memory.",
        ),
        CUresult::CUDA_ERROR_NOT_INITIALIZED | CUresult::CUDA_ERROR_DEINITIALIZED => (
            "driver_not_initialized",
            "the driver did not finish starting, or is shutting down",
            "Let any driver upgrade or GPU reset end, and try again. If `nvidia-smi` fails too, \
             look for NVRM lines in `sudo dmesg`.",
        ),
        CUresult::CUDA_ERROR_STUB_LIBRARY => STUB,
        CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER => (
            "driver_too_old",
            "the installed driver is too old for the driver library in use",
            "Upgrade the host's driver, or take any cuda/compat folder off the library path.",
        ),
        CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => BUSY,
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => (
            "device_invalid",
            "the driver cannot open a GPU that it lists",
            "Check that `nvidia-smi -L` lists every GPU, and look for Xid lines in `sudo dmesg`. \
             Leave a faulty GPU out of CUDA_VISIBLE_DEVICES.",
        ),
        CUresult::CUDA_ERROR_DEVICE_NOT_LICENSED => (
            "vgpu_unlicensed",
            "a virtual GPU has no licence",
            "See the licence status in `nvidia-smi -q`. Check that nvidia-gridd is running, has \
             a client token and can reach the licence server.",
        ),
        CUresult::CUDA_ERROR_ECC_UNCORRECTABLE => (
            "ecc_error",
            "a GPU's memory has an uncorrectable error",
            "See `nvidia-smi -q -d ECC,ROW_REMAPPER`, then stop the GPU's programs and reset it. \
             If the error returns, have the GPU replaced.",
        ),
        CUresult::CUDA_ERROR_OPERATING_SYSTEM | CUresult::CUDA_ERROR_NOT_PERMITTED => (
            "system_refused",
            "the operating system refused a call that the driver made",
            "If `nvidia-smi` works outside this container or service, loosen its sandbox (seccomp, \
             AppArmor or SELinux). `strace -f -Z pinmem-cli probe` shows the calls that fail.",
        ),
        CUresult::CUDA_ERROR_NOT_SUPPORTED => (
            "compute_unsupported",
            "this GPU, as it is set up, does not support CUDA programs",
            "See its modes in `nvidia-smi -q`. A virtual GPU needs a profile that allows CUDA, \
             and a GPU in MIG mode needs a compute instance.",
        ),
        CUresult::CUDA_ERROR_SYSTEM_NOT_READY => (
            "fabric_manager",
            "the fabric manager, which NVSwitch systems need, is not running or not ready",
            "Install the fabric manager of the driver's own release on the host, then run \
             `sudo systemctl enable --now nvidia-fabricmanager`.",
        ),
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => (
            "driver_mismatch",
            "the driver library does not match the kernel module",
            "Take any cuda/compat folder off LD_LIBRARY_PATH and ld.so.conf. If the driver was \
             just upgraded, reboot.",
        ),
        CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            "compat_unsupported",
            "a compat library that mismatches the kernel module cannot drive this GPU",
            "Remove the cuda-compat package or take its folder off the library path; for a newer \
             CUDA, upgrade the host's driver.",
        ),
        CUresult::CUDA_ERROR_MPS_CONNECTION_FAILED => (
            "mps_unreachable",
            "the Multi-Process Service (MPS) daemon or server cannot be reached",
            "Set CUDA_MPS_PIPE_DIRECTORY to the folder that the daemon uses, and run as the user \
             whose server is running. A container must share that folder and the daemon's IPC \
             namespace. To do without MPS, name an empty folder.",
        ),
        CUresult::CUDA_ERROR_MPS_RPC_FAILURE
        | CUresult::CUDA_ERROR_MPS_SERVER_NOT_READY
        | CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED => (
            "mps_server",
            "the Multi-Process Service (MPS) server failed, is recovering, or ended this client",
            "Let its other clients exit, and try again. If that fails, read server.log in \
             CUDA_MPS_LOG_DIRECTORY and restart nvidia-cuda-mps-control.",
        ),
        CUresult::CUDA_ERROR_MPS_MAX_CLIENTS_REACHED => (
            "mps_full",
            "the Multi-Process Service (MPS) server has no room for another client",
            "Wait for one of its clients to exit, or run fewer processes on this GPU.",
        ),
        CUresult::CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED => (
            "mps_full",
            "the Multi-Process Service (MPS) server has no connections to the GPU left",
            "Run fewer processes on this GPU, or lower CUDA_DEVICE_MAX_CONNECTIONS for each.",
        ),
        CUresult::CUDA_ERROR_FABRIC_NOT_READY => (
            "fabric_not_ready",
            "the NVLink fabric was still starting when the driver stopped waiting",
            "Try again later, or raise CUDA_FABRIC_INIT_TIMEOUT_MS. If the fabric state in \
             `nvidia-smi -q` never completes, read the fabric manager's log.",
        ),
        CUresult::CUDA_ERROR_UNKNOWN => (
            "stale_module",
            "the kernel module may be stale, as happens after suspend",
            "Stop all CUDA programs and run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, \
             or reboot.",
        ),
        _ => return None,
    })
}
