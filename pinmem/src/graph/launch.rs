//! Launching a graph in each of the three ways in which a stream copies.
#![allow(unsafe_code)]

use super::{GraphBuffers, Graphs};
use crate::error::{Rejected, Result};
use crate::transfer::endpoint::sealed::Submission;
use crate::transfer::{Event, Scope, Stream, Transfer};

/// What a launch takes: [`Graphs`], a `&mut` to them, or an earlier launch, which the GPU then ends
/// first while the host goes on. This trait is sealed.
pub trait Launchable: Sized {
    /// What the launch hands back: the graphs, or the `&mut`.
    type Ready;

    /// # Safety
    /// Until the stream has run the graph, `self` is kept from the host.
    #[doc(hidden)]
    unsafe fn enqueue(&mut self, key: usize, submission: &Submission<'_>) -> Result<()>;

    /// The launch must by now be enqueued, and whatever waits for it must take the result.
    #[doc(hidden)]
    fn into_ready(self, submission: &Submission<'_>) -> Self::Ready;
}

impl<B: GraphBuffers> Launchable for Graphs<B> {
    type Ready = Self;

    unsafe fn enqueue(&mut self, key: usize, submission: &Submission<'_>) -> Result<()> {
        let graph = self.graph(key, submission)?;
        // SAFETY: the stream has been checked, and `self` has the graph and all its memory.
        unsafe { graph.launch(&submission.current, &submission.stream.raw) }
    }

    fn into_ready(self, _: &Submission<'_>) -> Self {
        self
    }
}

impl<B: GraphBuffers> Launchable for &mut Graphs<B> {
    type Ready = Self;

    unsafe fn enqueue(&mut self, key: usize, submission: &Submission<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Graphs::enqueue(self, key, submission) }
    }

    fn into_ready(self, _: &Submission<'_>) -> Self {
        self
    }
}

impl<G: Launchable> Launchable for Transfer<G> {
    type Ready = G::Ready;

    unsafe fn enqueue(&mut self, key: usize, submission: &Submission<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.followed_by(submission)?.enqueue(key, submission) }
    }

    fn into_ready(self, submission: &Submission<'_>) -> G::Ready {
        self.into_parts().0.into_ready(submission)
    }
}

impl Stream {
    /// Starts the graph that was recorded for `key`. The transfer holds the graphs and their buffers
    /// until it is done, and can be waited for, awaited, detached or launched again.
    ///
    /// ```
    /// # cuda_sim::restart_on_simulator();
    /// # use pinmem::*;
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let buffers = (PinnedBuffer::from_slice(&device, &[1u8, 2])?, DeviceBuffer::zeroed(&device, 2)?);
    /// # let mut graphs = Graphs::new(&device, buffers);
    /// # graphs.record(0, |r, (host, gpu)| r.upload(host, gpu))?;
    /// let first = stream.launch(graphs, 0)?;
    /// let second = stream.launch(first, 0)?; // the host does not wait in between
    /// let (_host, gpu) = second.wait()?.into_inner();
    /// assert_eq!(gpu.to_vec()?, [1, 2]);
    /// # Ok::<(), pinmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if no graph has that key.
    /// - [`WrongDevice`](crate::ErrorKind::WrongDevice) if the graphs are another device's.
    /// - [`Capturing`](crate::ErrorKind::Capturing) if the stream is capturing a graph.
    /// - Any of [the common errors](crate#errors-that-any-call-can-give).
    ///
    /// The error holds the graphs, which this launch is not using. If it holds an earlier launch,
    /// dropping it waits for that.
    ///
    /// # Aborts
    /// As [`upload`](Self::upload) does.
    #[doc(alias("cuGraphLaunch", "cudaGraphLaunch", "replay"))]
    pub fn launch<G: Launchable + 'static>(&self, graphs: G, key: usize) -> Launched<G> {
        self.start_launch(graphs, key)
    }

    /// Runs the graph that was recorded for `key` after the stream's earlier work, and waits. It is
    /// the fastest way, since it records no event.
    ///
    /// ```
    /// # cuda_sim::restart_on_simulator();
    /// # use pinmem::*;
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let buffers = (PinnedBuffer::from_slice(&device, &[1u8, 2])?, DeviceBuffer::zeroed(&device, 2)?);
    /// # let mut graphs = Graphs::new(&device, buffers);
    /// # graphs.record(0, |r, (host, gpu)| r.upload(host, gpu))?;
    /// stream.launch_blocking(&mut graphs, 0)?;
    /// assert_eq!(graphs.into_inner().1.to_vec()?, [1, 2]);
    /// # Ok::<(), pinmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Stream::launch`].
    ///
    /// # Aborts
    /// As [`Stream::upload`] does.
    pub fn launch_blocking(&self, mut graphs: impl Launchable, key: usize) -> Result<()> {
        let submission = self.begin()?;
        // SAFETY: the graphs outlive `finish`, which returns only when the launch has ended.
        unsafe { graphs.enqueue(key, &submission) }?;
        self.raw.finish(&submission.current)
    }

    fn start_launch<G: Launchable>(&self, mut graphs: G, key: usize) -> Launched<G> {
        let started = self.begin().and_then(|submission| {
            // SAFETY: the graphs go into a transfer with the event. If there is no event, `ends_at`
            // has waited.
            unsafe { graphs.enqueue(key, &submission) }?;
            let event = self.ends_at(Event::record(&submission.current, self, false), None)?;
            Ok((submission, event))
        });
        match started {
            Ok((submission, event)) => {
                Ok(Transfer::new(graphs.into_ready(&submission), event, true))
            }
            Err(error) => Err(Rejected::new(error, graphs)),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts the graph that was recorded for `key`.
    ///
    /// ```
    /// # cuda_sim::restart_on_simulator();
    /// # use pinmem::*;
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let buffers = (PinnedBuffer::from_slice(&device, &[1u8, 2])?, DeviceBuffer::zeroed(&device, 2)?);
    /// # let mut graphs = Graphs::new(&device, buffers);
    /// # graphs.record(0, |r, (host, gpu)| r.upload(host, gpu))?;
    /// stream.scope(|s| {
    ///     s.launch(&mut graphs, 0)?;
    ///     // The host is free to do other work here.
    ///     Ok(())
    /// })?;
    /// assert_eq!(graphs.into_inner().1.to_vec()?, [1, 2]);
    /// # Ok::<(), pinmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Stream::launch`].
    ///
    /// # Aborts
    /// As [`Stream::upload`] does.
    pub fn launch<G: Launchable + 'scope>(
        &self,
        graphs: G,
        key: usize,
    ) -> Result<Transfer<G::Ready>> {
        self.track(self.stream().start_launch(graphs, key))
    }
}

/// A launch under way, or the graphs back with the reason why not.
type Launched<G> = Result<Transfer<<G as Launchable>::Ready>, Rejected<G>>;
