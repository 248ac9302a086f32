//! A list of ranges for a stager to move in one pipeline.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::fs::File;
use std::ptr;

use super::copy::DisjointSlice;
use super::file::OpenFile;
use super::segments::{Host, RangeError, Segment};
use crate::api::Direction;
use crate::error::{Error, Result};
use crate::memory::{Span, bytes, bytes_mut};
use crate::transfer::endpoint::sealed::Submission;
use crate::transfer::enqueue::check_lengths;
use crate::transfer::{DeviceDest, DeviceSource, Endpoint};

/// Many ranges of slices and files, each with its own device memory, for
/// [`Stager::run`](crate::Stager::run) to move in one pipeline.
///
/// A single call of a stager starts with an idle link and waits for its last copy, which for a
/// tensor of a few MiB takes most of the time. A plan pays that once. Neighbouring pieces share
/// reads, writes and copies, and separate files are written in parallel.
///
/// The methods are the stager's own, but they only add a piece to the list. Pieces are numbered
/// from 0 as they are added, which is how [`Error::piece`] names one. Uploads and downloads may be
/// mixed: where the direction changes, the earlier pieces arrive before the later ones start.
///
/// Every piece passes through the stager's ring, even a slice that is pinned already.
///
/// # Examples
/// ```
/// # cuda_sim::restart_on_simulator();
/// # use std::io::Write;
/// use pinmem::{Device, DeviceBuffer, Stager, StagingPlan, Stream};
///
/// let device = Device::new(0)?;
/// let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
/// let mut file = tempfile::tempfile()?;
/// file.write_all(b"keys....values")?;
/// let mut keys = DeviceBuffer::<u8>::zeroed(&device, 4)?;
/// let mut values = DeviceBuffer::<u8>::zeroed(&device, 6)?;
/// let mut scales = DeviceBuffer::<f32>::zeroed(&device, 2)?;
///
/// let mut plan = StagingPlan::new();
/// plan.upload_file(&file, 0, &mut keys)
///     .upload_file(&file, 8, &mut values)
///     .upload(&[0.5, 2.0], &mut scales);
/// stager.run(&stream, plan)?;
/// assert_eq!(values.to_vec()?, b"values");
/// assert_eq!(scales.to_vec()?, [0.5, 2.0]);
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a plan moves nothing until a stager runs it"]
pub struct StagingPlan<'a> {
    ends: Vec<(Direction, Unchecked<'a>)>,
    /// For each piece, holds its device memory and says which bytes that is.
    devices: Vec<Locator<'a>>,
}

type Locator<'a> = Box<dyn FnMut(&Submission<'_>) -> Result<Span> + 'a>;

/// A host end as the caller gave it.
enum Unchecked<'a> {
    Memory(Host<'a>),
    File(&'a File, u64),
}

impl<'a> StagingPlan<'a> {
    /// A plan with no pieces.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy of a slice to the GPU.
    pub fn upload<D: DeviceDest + 'a>(&mut self, host: &'a [D::Item], device: D) -> &mut Self {
        let end = Unchecked::Memory(Host::Slice(bytes(host)));
        self.push(Direction::Upload, end, Some(host.len()), device)
    }

    /// Adds a copy from the GPU to a slice.
    ///
    /// # Examples
    /// ```
    /// # cuda_sim::restart_on_simulator();
    /// # use pinmem::*;
    /// # let device = Device::new(0)?;
    /// # let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
    /// let gpu = DeviceBuffer::from_slice(&device, &[1u32, 2, 3, 4])?;
    /// let (mut first, mut last) = ([0], [0]);
    /// let mut plan = StagingPlan::new();
    /// plan.download(gpu.slice(..1)?, &mut first).download(gpu.slice(3..)?, &mut last);
    /// stager.run(&stream, plan)?;
    /// assert_eq!((first, last), ([1], [4]));
    /// # Ok::<(), pinmem::Error>(())
    /// ```
    pub fn download<S: DeviceSource + 'a>(
        &mut self,
        device: S,
        host: &'a mut [S::Item],
    ) -> &mut Self {
        let len = Some(host.len());
        let end = Unchecked::Memory(Host::SliceMut(DisjointSlice::new(bytes_mut(host))));
        self.push(Direction::Download, end, len, device)
    }

    /// Adds a read that fills `device` from the bytes of `file` that start at `offset`.
    pub fn upload_file<D: DeviceDest + 'a>(
        &mut self,
        file: &'a File,
        offset: u64,
        device: D,
    ) -> &mut Self {
        self.push(
            Direction::Upload,
            Unchecked::File(file, offset),
            None,
            device,
        )
    }

    /// Adds a write of `device` into `file` at `offset`.
    ///
    /// # Examples
    /// ```
    /// # cuda_sim::restart_on_simulator();
    /// # use pinmem::*;
    /// # let device = Device::new(0)?;
    /// # let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
    /// let gpu = DeviceBuffer::from_slice(&device, b"leftright")?;
    /// let (left, right) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    /// let mut plan = StagingPlan::new();
    /// plan.download_file(gpu.slice(..4)?, left.as_file(), 0)
    ///     .download_file(gpu.slice(4..)?, right.as_file(), 0);
    /// stager.run(&stream, plan)?;
    /// assert_eq!(std::fs::read(&right)?, b"right");
    /// # Ok::<(), pinmem::Error>(())
    /// ```
    pub fn download_file<S: DeviceSource + 'a>(
        &mut self,
        device: S,
        file: &'a File,
        offset: u64,
    ) -> &mut Self {
        self.push(
            Direction::Download,
            Unchecked::File(file, offset),
            None,
            device,
        )
    }

    /// The number of pieces, which is also the number that the next one gets.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are no pieces.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// A plan of one piece, for the host ends that only the stager's own methods take.
    pub(super) fn single(
        direction: Direction,
        host: Host<'a>,
        host_len: Option<usize>,
        device: impl Endpoint + 'a,
    ) -> Self {
        let mut plan = Self::new();
        plan.push(direction, Unchecked::Memory(host), host_len, device);
        plan
    }

    /// `host_len` is the number of elements on the host, if that is known.
    fn push<E: Endpoint + 'a>(
        &mut self,
        direction: Direction,
        end: Unchecked<'a>,
        host_len: Option<usize>,
        mut device: E,
    ) -> &mut Self {
        self.ends.push((direction, end));
        self.devices.push(Box::new(move |submission| {
            let span = match direction {
                Direction::Upload => device.locate_mut(submission),
                Direction::Download => device.locate(submission),
            }?;
            match (host_len, direction) {
                (Some(len), Direction::Upload) => check_lengths(len, span.len)?,
                (Some(len), Direction::Download) => check_lengths(span.len, len)?,
                (None, _) => {}
            }
            let len = span.len * size_of::<E::Item>();
            Ok(Span { len, ..span })
        }));
        self
    }

    /// Checks every piece, and orders the stream after earlier work on its device memory. The plan
    /// goes on holding that memory, so it must outlive the work on the segments.
    pub(super) fn take_segments(
        &mut self,
        submission: &Submission<'_>,
    ) -> Result<Vec<Segment<'a>>, RangeError> {
        let mut inspected = HashMap::new();
        let mut check = |direction, end| {
            let (file, offset) = match end {
                Unchecked::Memory(host) => return Ok(host),
                Unchecked::File(file, offset) => (file, offset),
            };
            let file = match inspected.entry(ptr::from_ref(file)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(OpenFile::inspect(file)?),
            };
            if file.appends && direction == Direction::Download {
                return Err(Error::invalid(
                    "a file open for appending takes no write at an offset; use `download_writer`",
                ));
            }
            Ok(Host::File(file, offset))
        };
        let pieces = self.ends.drain(..).zip(&mut self.devices).enumerate();
        let segments = pieces.map(|(index, ((direction, end), locate))| {
            let at_index = |error| RangeError::new(index, error);
            Ok(Segment {
                index,
                direction,
                host: check(direction, end).map_err(at_index)?,
                device: locate(submission).map_err(at_index)?,
                start: 0,
            })
        });
        segments.collect()
    }
}

impl fmt::Debug for StagingPlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StagingPlan")
            .field("pieces", &self.len())
            .finish_non_exhaustive()
    }
}
