//! Driver API: memory, pointer queries, copies and fills.

use super::Ptr;
use crate::{
    call::Call,
    model::{
        Attributes, Handle, Kind,
        Mode::{self, Async, Blocking},
        Side::{self, Device, Either, Host},
    },
    status::*,
};

/// Attributes of a memory pool.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;

pub(super) fn copy(call: &mut Call, to: Side, from: Side, len: usize, mode: Mode) -> Status {
    // SAFETY: only exported functions call this, and their C callers vouch for host addresses.
    unsafe { call.copy(to, from, len, mode) }
}

/// A copy for which null is the thread's own default stream. With no stream at all, it blocks.
fn copy_per_thread(
    call: &mut Call,
    to: Side,
    from: Side,
    len: usize,
    stream: Option<Handle>,
) -> Status {
    const PER_THREAD: Handle = 2;
    let named = stream.filter(|&stream| stream != 0).unwrap_or(PER_THREAD);
    copy(call, to, from, len, Async(named))?;
    if stream.is_none() {
        let own = call.stream(PER_THREAD)?;
        call.wait(&call.predecessors(own));
    }
    Ok(())
}

/// Writes one attribute at its own width, as zero where it has no value, and says if it had one.
fn attribute(found: Option<&Attributes>, attribute: u32, data: Ptr<u8>) -> Status<bool> {
    let value = found.and_then(|found| match attribute {
        1 => Some(found.context),
        2 => Some(if matches!(found.kind, Kind::Device | Kind::Managed) {
            2
        } else {
            1
        }),
        3 => found.device,
        4 => found.host,
        7 => Some(found.id as usize),
        8 => Some((found.kind == Kind::Managed).into()),
        9 => Some(found.gpu),
        11 => Some(found.start),
        12 => Some(found.len),
        _ => Some(1),
    });
    match attribute {
        1 | 3 | 4 | 7 | 11 | 12 => data.cast().set(value.unwrap_or(0))?,
        2 | 8 | 13 => data.cast().set(value.unwrap_or(0) as u32)?,
        9 => data.cast().set(value.map_or(-2, |gpu| gpu as i32))?,
        _ => return Err(INVALID_VALUE),
    }
    Ok(value.is_some())
}

exports! {
    Init cuMemHostAlloc(c, out: Ptr<usize>, len: usize, flags: u32) {
        out.set_with(|| c.alloc_host(len, flags))
    }
    Init cuMemAllocHost_v2(c, out: Ptr<usize>, len: usize) { out.set_with(|| c.alloc_host(len, 0)) }
    Init cuMemFreeHost(c, at: usize) { c.free_host(at) }
    Init cuMemHostRegister_v2(c, at: usize, len: usize, flags: u32) { c.register(at, len, flags) }
    Init cuMemHostUnregister(c, at: usize) { c.unregister(at) }
    Init cuMemHostGetFlags(c, flags: Ptr<u32>, at: usize) { flags.set(c.host_flags(at)?) }
    Init cuMemHostGetDevicePointer_v2(c, out: Ptr<usize>, at: usize, flags: u32) {
        out.set(c.host_device_pointer(at, flags)?)
    }
    Init cuPointerGetAttribute(c, data: Ptr<u8>, which: u32, at: usize) {
        let found = c.pointer_attributes(at).ok_or(INVALID_VALUE)?;
        require(attribute(Some(&found), which, data)?, INVALID_VALUE)
    }
    Init cuPointerGetAttributes(c, count: u32, which: Ptr<u32>, data: Ptr<Ptr<u8>>, at: usize) {
        let found = c.pointer_attributes(at);
        (0..count as usize).try_for_each(|i| {
            attribute(found.as_ref(), which.at(i).get()?, data.at(i).get()?).map(drop)
        })
    }
    Init cuMemGetAddressRange_v2(c, start: Ptr<usize>, len: Ptr<usize>, at: usize) {
        c.current()?;
        let found = c.pointer_attributes(at).ok_or(NOT_FOUND)?;
        let wanted = [(start, found.start), (len, found.len)];
        wanted.iter().filter(|(out, _)| !out.is_null()).try_for_each(|(out, value)| out.set(*value))
    }

    Init cuMemAlloc_v2(c, out: Ptr<usize>, len: usize) {
        c.unsafe_during_capture()?;
        out.set_with(|| c.alloc_device(len))
    }
    Init cuMemAllocAsync(c, out: Ptr<usize>, len: usize, stream: Handle) {
        require(c.capture_status(stream)? == 0, NOT_SUPPORTED)?;
        out.set_with(|| if len == 0 { Ok(0) } else { c.alloc_device(len) })
    }
    // Pools of host memory are not supported.
    Init cuMemPoolCreate(c, out: Ptr<Handle>, properties: Ptr<u32>) {
        require(properties.at(2).get()? == 1, NOT_SUPPORTED)?;
        out.set_with(|| c.create_pool(properties.at(3).get()? as i32))
    }
    Init cuMemPoolSetAttribute(c, pool: Handle, attribute: u32, value: Ptr<usize>) {
        if attribute == RELEASE_THRESHOLD {
            c.pool(pool)?.threshold = value.get()?;
        }
        Ok(())
    }
    Init cuMemPoolGetAttribute(c, pool: Handle, attribute: u32, value: Ptr<usize>) {
        require(attribute == RESERVED_NOW, NOT_SUPPORTED)?;
        value.set(c.pool(pool)?.reserved)
    }
    Init cuMemPoolDestroy(c, pool: Handle) { c.destroy_pool(pool) }
    Init cuMemAllocFromPoolAsync(c, out: Ptr<usize>, len: usize, pool: Handle, stream: Handle) {
        require(c.capture_status(stream)? == 0, NOT_SUPPORTED)?;
        out.set_with(|| c.alloc_from_pool(pool, len))
    }
    Init cuMemAllocManaged(c, out: Ptr<usize>, len: usize, flags: u32) {
        out.set_with(|| c.alloc_managed(len, flags))
    }
    Init cuMemFree_v2(c, at: usize) { c.free_device(at) }
    Init cuMemFreeAsync(c, at: usize, stream: Handle) { c.free_async(at, stream) }
    Init cuMemPrefetchAsync(c, at: usize, len: usize, device: i32, stream: Handle) {
        c.prefetch(at, len, device, stream)
    }
    Init cuMemPrefetchAsync_v2(c, at: usize, len: usize, place: Place, _flags: u32, stream: Handle) {
        c.prefetch(at, len, if place.kind == 1 { place.id } else { -1 }, stream)
    }
    Init cuMemGetInfo_v2(c, free: Ptr<usize>, total: Ptr<usize>) {
        let context = c.current()?;
        free.set(c.free_device_memory(context))?;
        total.set(c.settings.memory)
    }

    Init cuMemcpy(c, to: usize, from: usize, len: usize) {
        copy(c, Either(to), Either(from), len, Blocking)
    }
    Init cuMemcpyHtoD_v2(c, to: usize, from: usize, len: usize) {
        copy(c, Device(to), Host(from), len, Blocking)
    }
    Init cuMemcpyDtoH_v2(c, to: usize, from: usize, len: usize) {
        copy(c, Host(to), Device(from), len, Blocking)
    }
    Init cuMemcpyDtoD_v2(c, to: usize, from: usize, len: usize) {
        copy(c, Device(to), Device(from), len, Blocking)
    }
    Init cuMemcpyAsync(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy(c, Either(to), Either(from), len, Async(stream))
    }
    Init cuMemcpyHtoDAsync_v2(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy(c, Device(to), Host(from), len, Async(stream))
    }
    Init cuMemcpyDtoHAsync_v2(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy(c, Host(to), Device(from), len, Async(stream))
    }
    Init cuMemcpyDtoDAsync_v2(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy(c, Device(to), Device(from), len, Async(stream))
    }
    Init cuMemcpy_ptds(c, to: usize, from: usize, len: usize) {
        copy_per_thread(c, Either(to), Either(from), len, None)
    }
    Init cuMemcpyHtoD_v2_ptds(c, to: usize, from: usize, len: usize) {
        copy_per_thread(c, Device(to), Host(from), len, None)
    }
    Init cuMemcpyDtoH_v2_ptds(c, to: usize, from: usize, len: usize) {
        copy_per_thread(c, Host(to), Device(from), len, None)
    }
    Init cuMemcpyAsync_ptsz(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy_per_thread(c, Either(to), Either(from), len, Some(stream))
    }
    Init cuMemcpyHtoDAsync_v2_ptsz(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy_per_thread(c, Device(to), Host(from), len, Some(stream))
    }
    Init cuMemcpyDtoHAsync_v2_ptsz(c, to: usize, from: usize, len: usize, stream: Handle) {
        copy_per_thread(c, Host(to), Device(from), len, Some(stream))
    }
    Init cuMemsetD8_v2(c, to: usize, value: u8, count: usize) {
        c.fill(to, &[value], count, Blocking)
    }
    Init cuMemsetD8Async(c, to: usize, value: u8, count: usize, stream: Handle) {
        c.fill(to, &[value], count, Async(stream))
    }
    Init cuMemsetD16Async(c, to: usize, value: u16, count: usize, stream: Handle) {
        c.fill(to, &value.to_ne_bytes(), count, Async(stream))
    }
    Init cuMemsetD32_v2(c, to: usize, value: u32, count: usize) {
        c.fill(to, &value.to_ne_bytes(), count, Blocking)
    }
    Init cuMemsetD32Async(c, to: usize, value: u32, count: usize, stream: Handle) {
        c.fill(to, &value.to_ne_bytes(), count, Async(stream))
    }
}

/// `CUmemLocation`; kind 1 is a device.
#[repr(C)]
struct Place {
    kind: u32,
    id: i32,
}
