//! Driver API: streams, events and graphs.

use super::Ptr;
use crate::{
    model::{Handle, UserObject},
    status::*,
};

type HostFunction = unsafe extern "C" fn(usize);

exports! {
    Init cuStreamCreate(c, out: Ptr<Handle>, flags: u32) { out.set_with(|| c.create_stream(flags)) }
    Init cuStreamCreateWithPriority(c, out: Ptr<Handle>, flags: u32, priority: i32) {
        let stream = c.create_stream(flags)?;
        // An H100's range. Work runs only when it is waited for, so the level changes nothing else.
        c.streams.entry(stream).and_modify(|it| it.priority = priority.clamp(-5, 0));
        out.set(stream)
    }
    Init cuStreamGetPriority(c, stream: Handle, priority: Ptr<i32>) {
        let stream = c.stream(stream)?;
        priority.set(c.streams[&stream].priority)
    }
    Init cuStreamDestroy_v2(c, stream: Handle) { c.destroy_stream(stream) }
    Init cuStreamQuery(c, stream: Handle) { c.query_stream(stream) }
    Init cuStreamSynchronize(c, stream: Handle) { c.synchronize_stream(stream) }
    Init cuStreamWaitEvent(c, stream: Handle, event: Handle, _flags: u32) {
        c.stream_wait_event(stream, event)
    }
    Init cuStreamGetCtx(c, stream: Handle, context: Ptr<Handle>) {
        let stream = c.stream(stream)?;
        // A green context has a handle of its own, for which the stream's stands in here.
        context.set(if c.settings.green { stream } else { c.streams[&stream].context })
    }
    Init cuStreamGetGreenCtx(c, stream: Handle, green: Ptr<Handle>) {
        let stream = c.stream(stream)?;
        green.set(if c.settings.green { stream } else { 0 })
    }
    Init cuStreamGetFlags(c, stream: Handle, flags: Ptr<u32>) {
        let stream = c.stream(stream)?;
        flags.set((!c.streams[&stream].blocking).into())
    }
    Init cuLaunchHostFunc(c, stream: Handle, function: Option<HostFunction>, data: usize) {
        let function = function.ok_or(INVALID_VALUE)?;
        // SAFETY: the caller asked for exactly this call.
        c.launch_host(stream, move || unsafe { function(data) })
    }

    Init cuStreamIsCapturing(c, stream: Handle, status: Ptr<u32>) {
        status.set(c.capture_status(stream)?)
    }
    Init cuStreamGetCaptureInfo_v2(
        c, stream: Handle, status: Ptr<u32>, id: usize, graph: Ptr<Handle>, nodes: usize, count: usize
    ) {
        require([id, nodes, count] == [0; 3], NOT_SUPPORTED)?;
        let (found, stream) = (c.capture_status(stream)?, c.stream(stream)?);
        status.set(found)?;
        graph.set(c.streams[&stream].capture.filter(|_| found == 1).map_or(0, |it| it.graph))
    }
    Init cuUserObjectCreate(
        c, out: Ptr<Handle>, data: usize, destroy: Option<HostFunction>, count: u32, _flags: u32
    ) {
        require(count == 1, NOT_SUPPORTED)?;
        let (destroy, handle) = (destroy.ok_or(INVALID_VALUE)?, c.new_handle());
        c.user_objects.insert(handle, UserObject(destroy, data));
        out.set(handle)
    }
    Init cuGraphRetainUserObject(c, graph: Handle, object: Handle, count: u32, moves: u32) {
        require((count, moves) == (1, 1), NOT_SUPPORTED)?;
        c.give_to_graph(graph, object)
    }
    Init cuStreamBeginCapture_v2(c, stream: Handle, mode: u32) { c.begin_capture(stream, mode) }
    Init cuStreamEndCapture(c, stream: Handle, graph: Ptr<Handle>) {
        graph.set(0)?;
        graph.set(c.end_capture(stream)?)
    }
    Init cuGraphDestroy(c, graph: Handle) { c.destroy_graph(graph, false) }
    Init cuGraphInstantiateWithFlags(c, out: Ptr<Handle>, graph: Handle, _flags: u64) {
        out.set_with(|| c.instantiate(graph))
    }
    Init cuGraphLaunch(c, graph: Handle, stream: Handle) { c.launch_graph(graph, stream) }
    Init cuGraphExecDestroy(c, graph: Handle) { c.destroy_graph(graph, true) }
    Init cuThreadExchangeStreamCaptureMode(c, mode: Ptr<u32>) {
        mode.set(c.exchange_capture_mode(mode.get()?)?)
    }

    Init cuEventCreate(c, out: Ptr<Handle>, flags: u32) { out.set_with(|| c.create_event(flags)) }
    Init cuEventDestroy_v2(c, event: Handle) { c.destroy_event(event) }
    Init cuEventRecord(c, event: Handle, stream: Handle) { c.record_event(event, stream) }
    Init cuEventQuery(c, event: Handle) { c.query_event(event) }
    Init cuEventSynchronize(c, event: Handle) { c.synchronize_event(event) }
    Init cuEventElapsedTime(c, ms: Ptr<f32>, start: Handle, end: Handle) {
        ms.set(c.elapsed_ms(start, end)?)
    }
    Init cuEventElapsedTime_v2(c, ms: Ptr<f32>, start: Handle, end: Handle) {
        ms.set(c.elapsed_ms(start, end)?)
    }
}
