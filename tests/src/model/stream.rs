//! Creating streams, naming the default ones, and waiting for them.

use std::{sync::mpsc, thread, time::Duration};

use super::{
    Handle, Machine, Work,
    queue::{Role, Stream},
    thread_id,
};
use crate::{call::Call, status::*};

impl Machine {
    fn add_stream(&mut self, context: Handle, role: Role, blocking: bool) -> Handle {
        let handle = self.new_handle();
        self.streams
            .insert(handle, Stream::new(context, role, blocking));
        handle
    }

    pub(super) fn add_legacy_stream(&mut self, context: Handle) -> Handle {
        self.add_stream(context, Role::Legacy, true)
    }

    pub fn create_stream(&mut self, flags: u32) -> Status<Handle> {
        let context = self.current()?;
        require(flags < 2, INVALID_VALUE)?;
        Ok(self.add_stream(context, Role::Created, flags == 0))
    }

    /// The stream that a caller's handle stands for, if its context works.
    pub fn stream(&mut self, handle: Handle) -> Status<Handle> {
        match handle {
            0 | 1 => self
                .current()
                .map(|context| self.contexts[&context].legacy_stream),
            2 => {
                let (context, role) = (self.current()?, Role::PerThread(thread_id()));
                let found = self
                    .streams
                    .iter()
                    .find(|(_, s)| (s.context, s.role) == (context, role));
                let found = found.map(|(&handle, _)| handle);
                Ok(found.unwrap_or_else(|| self.add_stream(context, role, true)))
            }
            _ => match self.streams.get(&handle).filter(|stream| stream.is_users()) {
                Some(stream) => self.health(stream.context).map(|()| handle),
                None => Err(self.stale("stream", handle)),
            },
        }
    }

    /// Returns at once; queued work still runs.
    pub fn destroy_stream(&mut self, handle: Handle) -> Status {
        require(handle > 2, INVALID_HANDLE)?;
        self.stream(handle)?;
        if let Some(capture) = self.streams[&handle].capture {
            self.graphs.remove(&capture.graph);
        }
        if let Some(mut stream) = self.streams.remove(&handle).filter(|s| !s.ops.is_empty()) {
            (stream.role, stream.capture) = (Role::Destroyed, None);
            self.streams.insert(handle, stream);
        }
        Ok(())
    }

    /// A stream whose progress may be asked about now.
    fn observable(&mut self, handle: Handle) -> Status<Handle> {
        let handle = self.stream(handle)?;
        self.refuse_capture(handle)?;
        self.captures(handle)?;
        self.unsafe_during_capture().map(|()| handle)
    }

    pub fn query_stream(&mut self, handle: Handle) -> Status {
        let handle = self.observable(handle)?;
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        stream.polls = stream.polls.saturating_add(1);
        let (context, polls) = (stream.context, stream.polls);
        self.poll(&self.predecessors(handle), polls)?;
        self.health(context)
    }

    /// A host function must run with nobody waiting, so it brings a thread that waits for it.
    pub fn launch_host(
        &mut self,
        handle: Handle,
        function: impl FnOnce() + Send + 'static,
    ) -> Status {
        let handle = self.stream(handle)?;
        let ((go, begin), (running, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        let Some(position) = self.enqueue(
            handle,
            Work::Host {
                go: Some(go),
                ended,
            },
            false,
        )?
        else {
            return Ok(());
        };
        let spawned = thread::Builder::new().spawn(move || {
            // The sender goes, unused, with the queue of a killed context.
            let outcome = loop {
                match begin.recv_timeout(Duration::from_millis(2)) {
                    Err(mpsc::RecvTimeoutError::Timeout) => Call::lock().advance_all(&[position]),
                    outcome => break outcome,
                };
            };
            if outcome.is_ok() {
                function();
            }
            drop(running);
            let mut call = Call::lock();
            call.advance_all(&[position]);
            call.wake();
        });
        spawned.map(drop).map_err(|_| OUT_OF_MEMORY)
    }
}

impl Call {
    pub fn synchronize_stream(&mut self, handle: Handle) -> Status {
        let handle = self.observable(handle)?;
        let context = self.streams[&handle].context;
        self.wait(&self.predecessors(handle));
        self.trim_pools();
        self.health(context)
    }
}
