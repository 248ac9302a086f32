//! Contexts: their lives, each thread's stack of them, and errors that stick to them.

use super::{Handle, Machine};
use crate::{call::Call, report::ViolationKind, status::*};

pub const MAP_HOST: u32 = 8;

#[derive(Default)]
pub struct Context {
    pub gpu: usize,
    pub primary: bool,
    /// New for each life of a primary context, and absent between lives.
    pub id: Option<u64>,
    pub flags: u32,
    pub references: u32,
    /// The runtime's own reference, which it never gives back.
    pub runtime_holds: bool,
    pub sticky: Option<u32>,
    pub legacy_stream: Handle,
}

impl Machine {
    /// The calling thread's context, which may have been killed.
    pub fn bound(&mut self) -> Status<Handle> {
        let handle = *self.thread().stack.last().ok_or(INVALID_CONTEXT)?;
        self.context_id(handle).map(|_| handle)
    }

    /// The calling thread's context, if it works.
    pub fn current(&mut self) -> Status<Handle> {
        let handle = self.bound()?;
        self.health(handle).map(|()| handle)
    }

    pub fn context_id(&self, handle: Handle) -> Status<u64> {
        self.contexts
            .get(&handle)
            .and_then(|context| context.id)
            .ok_or(CONTEXT_IS_DESTROYED)
    }

    pub fn health(&self, handle: Handle) -> Status {
        self.context_id(handle)?;
        self.contexts[&handle].sticky.map_or(Ok(()), Err)
    }

    pub fn context(&mut self, handle: Handle) -> Status<&mut Context> {
        if !self.contexts.contains_key(&handle) {
            self.stale("context", handle);
        }
        self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)
    }

    pub fn primary(&mut self, device: i32) -> Status<&mut Context> {
        self.context(self.gpu(device)?.primary)
    }

    /// Replaces the top of the thread's stack; null only pops it.
    pub fn set_current(&mut self, handle: Handle) -> Status {
        if handle != 0 {
            self.context(handle)?;
        }
        let stack = &mut self.thread().stack;
        stack.pop();
        stack.extend((handle != 0).then_some(handle));
        Ok(())
    }

    fn activate(&mut self, handle: Handle) -> Status {
        if self.context_id(handle).is_err() {
            let physical = self.gpus[self.contexts[&handle].gpu].physical;
            require(self.settings.busy_gpu != Some(physical), DEVICE_UNAVAILABLE)?;
            let id = self.new_handle() as u64;
            let legacy_stream = self.add_legacy_stream(handle);
            let context = self.context(handle)?;
            (context.id, context.legacy_stream) = (Some(id), legacy_stream);
        }
        Ok(())
    }

    pub fn retain_primary(&mut self, device: i32) -> Status<Handle> {
        let handle = self.gpu(device)?.primary;
        self.activate(handle)?;
        self.context(handle)?.references += 1;
        Ok(handle)
    }

    pub fn create_context(&mut self, flags: u32, device: i32) -> Status<Handle> {
        require(
            self.settings.busy_gpu != Some(self.gpu(device)?.physical),
            DEVICE_UNAVAILABLE,
        )?;
        let handle = self.new_handle();
        let context = Context {
            gpu: device as usize,
            flags,
            references: 1,
            ..Context::default()
        };
        self.contexts.insert(handle, context);
        self.activate(handle)?;
        self.thread().stack.push(handle);
        Ok(handle)
    }

    /// The runtime works in whatever context is current, and otherwise binds the primary one.
    pub fn runtime_context(&mut self) -> Status {
        let handle = match self.thread().stack.last().copied() {
            Some(handle) => handle,
            None => {
                let device = self.thread().device;
                self.gpu(device)?.primary
            }
        };
        if self
            .contexts
            .get(&handle)
            .ok_or(CONTEXT_IS_DESTROYED)?
            .primary
        {
            self.activate(handle)?;
            self.context(handle)?.runtime_holds = true;
        }
        self.set_current(handle)
    }

    /// Stops a context for good, as a faulting kernel does. Its unfinished work never runs.
    pub fn kill(&mut self, handle: Handle, code: u32) {
        if let Some(context) = self.contexts.get_mut(&handle).filter(|c| c.id.is_some()) {
            context.sticky.get_or_insert(code);
            self.streams
                .values_mut()
                .filter(|s| s.context == handle)
                .for_each(|s| s.abandon());
        }
    }

    pub fn kill_all(&mut self, code: u32) {
        for handle in self.contexts.keys().copied().collect::<Vec<_>>() {
            self.kill(handle, code);
        }
    }

    pub fn kill_current(&mut self, code: u32) {
        match self.bound() {
            Ok(handle) => self.kill(handle, code),
            Err(_) => self.kill_all(code),
        }
    }

    /// Ends a context's life and takes everything in it along.
    fn tear_down(&mut self, handle: Handle, leaks_reported: bool) {
        // Memory from a pool belongs to the GPU. It still goes if it has been reported as a leak,
        // or was a killed context's, since it would otherwise be reported in the next life.
        let primary = self.gpus[self.contexts[&handle].gpu].primary;
        let lasts = !leaks_reported && self.health(handle).is_ok();
        self.memory.forget_context(handle, lasts.then_some(primary));
        self.streams.retain(|_, stream| stream.context != handle);
        self.events.retain(|_, event| event.context != handle);
        self.graphs.retain(|_, graph| graph.context != handle);
        self.modules.retain(|_, context| *context != handle);
        self.functions
            .retain(|_, (module, _)| self.modules.contains_key(module));
        if let Some(context) = self.contexts.get_mut(&handle) {
            (context.id, context.sticky, context.runtime_holds) = (None, None, false);
        }
    }
}

impl Call {
    /// Waits for a context's work. Work elsewhere that uses its memory must not outlive it either.
    fn drain(&mut self, handle: Handle) {
        let mut positions = self.tails(Some(handle));
        let owned = self
            .memory
            .regions
            .values()
            .filter(|region| region.context == handle);
        for region in owned {
            positions.extend(self.users(region).map(|(position, _)| position));
        }
        self.wait(&positions);
    }

    pub fn release_primary(&mut self, device: i32) -> Status {
        let handle = self.gpu(device)?.primary;
        let is_last = |context: &Context| context.references == 1 && !context.runtime_holds;
        if is_last(&self.contexts[&handle]) {
            self.drain(handle);
        }
        // Asked again, since another thread may have retained it during the wait.
        if is_last(&self.contexts[&handle]) {
            let alive = self.alive_in(handle);
            self.abandoned.extend(alive);
            self.tear_down(handle, true);
        }
        if self.contexts[&handle].references == 0 {
            let message = format!("GPU {device}'s primary context was released but not retained");
            self.violate(ViolationKind::DestroyedHandle, message);
            return Err(INVALID_CONTEXT);
        }
        self.context(handle)?.references -= 1;
        Ok(())
    }

    /// The handle and the references survive; the next retain starts a new life.
    pub fn reset_primary(&mut self, device: i32) -> Status {
        let handle = self.gpu(device)?.primary;
        self.drain(handle);
        self.tear_down(handle, false);
        self.context(handle)?.flags = 0;
        Ok(())
    }

    pub fn destroy_context(&mut self, handle: Handle) -> Status {
        require(!self.context(handle)?.primary, INVALID_CONTEXT)?;
        self.drain(handle);
        self.tear_down(handle, false);
        self.contexts.remove(&handle);
        self.thread().stack.pop_if(|top| *top == handle);
        Ok(())
    }

    pub fn synchronize_context(&mut self) -> Status {
        let handle = self.current()?;
        self.ruin_captures(|stream, _| stream.context == handle, CAPTURE_UNSUPPORTED)?;
        self.wait(&self.tails(Some(handle)));
        self.trim_pools();
        self.health(handle)
    }
}
