//! Runtime API: the driver's machinery behind an implicit context and a last error.

use super::{Ptr, lookup::in_front, memory::copy};
use crate::{
    call::Call,
    model::{
        Handle, Kind,
        Mode::{self, Async, Blocking},
        Side::{Device, Either, Host},
    },
    status::*,
};

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: u32) -> *const u8 {
    names(code)
        .map_or("unrecognized error code\0", |names| names[1])
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const u8 {
    names(code)
        .map_or("unrecognized error code\0", |names| names[2])
        .as_ptr()
}

fn current_device(c: &mut Call) -> i32 {
    let context = c.thread().stack.last().copied();
    let gpu = context
        .and_then(|context| c.contexts.get(&context))
        .map(|context| context.gpu);
    gpu.map_or(c.thread().device, |gpu| gpu as i32)
}

fn alloc_host(c: &mut Call, out: Ptr<usize>, len: usize, flags: u32) -> Status {
    in_front(c, "cuMemHostAlloc", [out.0 as usize, len, flags as usize])
        .unwrap_or_else(|| out.set_with(|| c.alloc_host(len, flags)))
}

/// With unified addressing the runtime goes by the addresses, whatever direction it is told.
fn copy_by_kind(c: &mut Call, to: usize, from: usize, len: usize, kind: u32, mode: Mode) -> Status {
    let (to, from) = match kind {
        0..=4 if c.settings.uva => (Either(to), Either(from)),
        0 => (Host(to), Host(from)),
        1 => (Device(to), Host(from)),
        2 => (Host(to), Device(from)),
        3 => (Device(to), Device(from)),
        _ => return Err(INVALID_DIRECTION),
    };
    let passed_on = match (to, from, mode) {
        (Either(to), Either(from), Blocking) => in_front(c, "cuMemcpy", [to, from, len]),
        (Either(to), Either(from), Async(on)) => in_front(c, "cuMemcpyAsync", [to, from, len, on]),
        _ => None,
    };
    passed_on.unwrap_or_else(|| copy(c, to, from, len, mode))
}

/// Writes a whole `cudaDeviceProp` of this runtime's size. Only the leading fields, which every
/// version lays out alike, are not zero.
fn properties(c: &mut Call, out: Ptr<u8>, device: i32, size: usize) -> Status {
    let name = c.gpu_name(device)?;
    (0..size).try_for_each(|offset| out.at(offset).set(0))?;
    out.set_text(&name, 256)?;
    out.at(256).cast().set(c.uuid(device)?)?;
    out.at(288).cast().set(c.settings.memory)?;
    for (offset, attribute) in [(308, 10), (320, 1), (360, 75), (364, 76)] {
        out.at(offset).cast().set(c.attribute(attribute, device)?)?;
    }
    Ok(())
}

exports! {
    Nothing cudaRuntimeGetVersion(c, out: Ptr<i32>) { out.set(c.settings.runtime_version()) }
    Nothing cudaDriverGetVersion(c, out: Ptr<i32>) { out.set(c.settings.driver) }
    Nothing cudaGetLastError(c) {
        let code = std::mem::take(&mut c.thread().last_error);
        require(code == 0, code)
    }
    Nothing cudaPeekAtLastError(c) {
        let code = c.thread().last_error;
        require(code == 0, code)
    }

    Runtime cudaGetDeviceCount(c, count: Ptr<i32>) { count.set(c.gpus.len() as i32) }
    Runtime cudaGetDevice(c, device: Ptr<i32>) { device.set(current_device(c)) }
    Runtime cudaSetDevice(c, device: i32) {
        let primary = c.gpu(device)?.primary;
        c.thread().device = device;
        c.set_current(primary)?;
        c.runtime_context()
    }
    Runtime cudaSetDeviceFlags(c, flags: u32) {
        let device = current_device(c);
        c.primary(device).map(|context| context.flags = flags)
    }
    Runtime cudaDeviceReset(c) {
        let device = current_device(c);
        in_front(c, "cuDevicePrimaryCtxReset_v2", [device as usize])
            .unwrap_or_else(|| c.reset_primary(device))
    }
    Runtime cudaDeviceGetAttribute(c, value: Ptr<i32>, attribute: u32, device: i32) {
        value.set(c.attribute(attribute, device)?)
    }
    Runtime cudaGetDeviceProperties(c, out: Ptr<u8>, device: i32) {
        let size = if c.settings.runtime_version() < 13_000 { 728 } else { 1008 };
        properties(c, out, device, size)
    }
    Runtime cudaGetDeviceProperties_v2(c, out: Ptr<u8>, device: i32) {
        properties(c, out, device, 1032)
    }
    Runtime cudaThreadExchangeStreamCaptureMode(c, mode: Ptr<u32>) {
        mode.set(c.exchange_capture_mode(mode.get()?)?)
    }
    RuntimeContext cudaDeviceSynchronize(c) { c.synchronize_context() }

    RuntimeContext cudaHostAlloc(c, out: Ptr<usize>, len: usize, flags: u32) {
        alloc_host(c, out, len, flags)
    }
    RuntimeContext cudaMallocHost(c, out: Ptr<usize>, len: usize) { alloc_host(c, out, len, 0) }
    RuntimeContext cudaFreeHost(c, at: usize) {
        in_front(c, "cuMemFreeHost", [at]).unwrap_or_else(|| c.free_host(at))
    }
    RuntimeContext cudaHostRegister(c, at: usize, len: usize, flags: u32) {
        in_front(c, "cuMemHostRegister_v2", [at, len, flags as usize])
            .unwrap_or_else(|| c.register(at, len, flags))
    }
    RuntimeContext cudaHostUnregister(c, at: usize) {
        in_front(c, "cuMemHostUnregister", [at]).unwrap_or_else(|| c.unregister(at))
    }
    RuntimeContext cudaHostGetFlags(c, flags: Ptr<u32>, at: usize) {
        in_front(c, "cuMemHostGetFlags", [flags.0 as usize, at])
            .unwrap_or_else(|| flags.set(c.host_flags(at)?))
    }
    RuntimeContext cudaHostGetDevicePointer(c, out: Ptr<usize>, at: usize, flags: u32) {
        out.set(c.host_device_pointer(at, flags)?)
    }
    RuntimeContext cudaPointerGetAttributes(c, out: Ptr<usize>, at: usize) {
        let (kind, gpu, device, host) = match c.pointer_attributes(at) {
            None => (0, -2, None, Some(at)),
            Some(found) => {
                let kind = match found.kind {
                    Kind::Allocated | Kind::Registered => 1,
                    Kind::Device => 2,
                    Kind::Managed => 3,
                };
                (kind, found.gpu as i32, found.device, found.host)
            }
        };
        out.cast::<[i32; 2]>().set([kind, gpu])?;
        out.at(1).cast().set([device.unwrap_or(0), host.unwrap_or(0)])?;
        if c.settings.runtime_version() < 13_000 { Ok(()) } else { out.at(3).cast().set([0u64; 8]) }
    }

    RuntimeContext cudaMalloc(c, out: Ptr<usize>, len: usize) {
        c.unsafe_during_capture()?;
        out.set_with(|| if len == 0 { Ok(0) } else { c.alloc_device(len) })
    }
    RuntimeContext cudaMallocManaged(c, out: Ptr<usize>, len: usize, flags: u32) {
        out.set_with(|| c.alloc_managed(len, flags))
    }
    RuntimeContext cudaFree(c, at: usize) { c.free_device(at) }
    RuntimeContext cudaMemGetInfo(c, free: Ptr<usize>, total: Ptr<usize>) {
        let context = c.current()?;
        free.set(c.free_device_memory(context))?;
        total.set(c.settings.memory)
    }
    RuntimeContext cudaMemcpy(c, to: usize, from: usize, len: usize, kind: u32) {
        copy_by_kind(c, to, from, len, kind, Blocking)
    }
    RuntimeContext cudaMemcpyAsync(c, to: usize, from: usize, len: usize, kind: u32, stream: Handle) {
        copy_by_kind(c, to, from, len, kind, Async(stream))
    }
    RuntimeContext cudaMemset(c, to: usize, value: i32, len: usize) {
        c.fill(to, &[value as u8], len, Blocking)
    }
    RuntimeContext cudaMemsetAsync(c, to: usize, value: i32, len: usize, stream: Handle) {
        c.fill(to, &[value as u8], len, Async(stream))
    }

    RuntimeContext cudaStreamCreate(c, out: Ptr<Handle>) { out.set_with(|| c.create_stream(0)) }
    RuntimeContext cudaStreamCreateWithFlags(c, out: Ptr<Handle>, flags: u32) {
        out.set_with(|| c.create_stream(flags))
    }
    RuntimeContext cudaStreamDestroy(c, stream: Handle) { c.destroy_stream(stream) }
    RuntimeContext cudaStreamQuery(c, stream: Handle) { c.query_stream(stream) }
    RuntimeContext cudaStreamSynchronize(c, stream: Handle) { c.synchronize_stream(stream) }
    RuntimeContext cudaStreamWaitEvent(c, stream: Handle, event: Handle, _flags: u32) {
        c.stream_wait_event(stream, event)
    }
    RuntimeContext cudaEventCreate(c, out: Ptr<Handle>) { out.set_with(|| c.create_event(0)) }
    RuntimeContext cudaEventCreateWithFlags(c, out: Ptr<Handle>, flags: u32) {
        out.set_with(|| c.create_event(flags))
    }
    RuntimeContext cudaEventDestroy(c, event: Handle) { c.destroy_event(event) }
    RuntimeContext cudaEventRecord(c, event: Handle, stream: Handle) { c.record_event(event, stream) }
    RuntimeContext cudaEventQuery(c, event: Handle) { c.query_event(event) }
    RuntimeContext cudaEventSynchronize(c, event: Handle) { c.synchronize_event(event) }
    RuntimeContext cudaEventElapsedTime(c, ms: Ptr<f32>, start: Handle, end: Handle) {
        ms.set(c.elapsed_ms(start, end)?)
    }
}
