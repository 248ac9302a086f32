//! Copies of many arrays, or of their blocks: on the stream if they are pinned, and otherwise staged.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::{mem, slice};

use dlpark::ffi::DLDataType;
use pinmem::{Device, Endpoint, Event, Pieces, StagingPlan, Stream, Transfer};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::{Array, check_writes};
use crate::errors::{Result, invalid};
use crate::gpu::{Gpu, StreamArg, in_child, lock};

/// Work on a stream, and the arrays that it uses.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Running(Mutex<Held>);

#[derive(Default)]
struct Held {
    /// All are on one stream, so the last one's end is that of them all.
    end: Option<Event>,
    transfers: Vec<Box<dyn Send>>,
    arrays: Vec<Array>,
}

impl Running {
    pub fn add<B: Send + 'static>(&self, transfer: Transfer<B>) {
        let mut held = lock(&self.0);
        held.end = Some(transfer.event().clone());
        held.transfers.push(Box::new(transfer));
    }

    /// Runs `start` without the GIL, and holds `arrays` for as long as the work that it adds.
    pub fn start(
        py: Python<'_>,
        arrays: Vec<Array>,
        start: impl FnOnce(&Self, &[Array]) -> Result<()> + Send,
    ) -> Result<Self> {
        let running = Self::default();
        let started = py.detach(|| start(&running, &arrays));
        lock(&running.0).arrays = arrays;
        started.map(|()| running)
    }
}

#[pymethods]
impl Running {
    /// Waits for the work, and lets go of the arrays. If the wait fails, they are leaked.
    fn wait(&self, py: Python<'_>) -> Result<()> {
        let held = mem::take(&mut *lock(&self.0));
        let waited = py.detach(|| held.end.as_ref().map_or(Ok(()), Event::wait));
        Ok(waited.inspect_err(|_| mem::forget(held))?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if in_child() || Python::try_attach(|py| drop(self.wait(py))).is_none() {
            mem::forget(mem::take(&mut self.0));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Device,
    Pinned,
    Pageable,
}

fn place_of(array: &Array, device: &Device) -> Result<Place> {
    Ok(match array.gpu {
        Some(_) => Place::Device,
        None if array.is_pinned(device)? => Place::Pinned,
        None => Place::Pageable,
    })
}

/// One end of a copy: arrays of one place, whole or their numbered blocks of so many bytes.
struct End<'a> {
    place: Place,
    arrays: Vec<&'a Array>,
    blocks: Option<(usize, Vec<usize>)>,
}

impl End<'_> {
    fn pieces<E: Endpoint>(&self, each: impl Fn(&Array) -> Result<E>) -> Result<Pieces<E>> {
        let arrays: Vec<E> = self
            .arrays
            .iter()
            .map(|it| each(it))
            .collect::<Result<_>>()?;
        Ok(match &self.blocks {
            Some((bytes, numbers)) => Pieces::blocks(arrays, *bytes, numbers.iter().copied()),
            None => Pieces::new(arrays),
        })
    }
}

/// Starts each copy, and returns once those that need the CPU have ended.
///
/// # Safety
/// The arrays are `gpu`'s or the host's, have passed `check_writes`, and will be held by `running`.
unsafe fn start(
    gpu: &Gpu,
    stream: &Stream,
    copies: Vec<[End<'_>; 2]>,
    running: &Running,
) -> Result<()> {
    // SAFETY: the caller's promise, and the places below choose the right one of the two.
    let host = |array: &Array| unsafe { array.on_host() };
    // SAFETY: as above.
    let device = |array: &Array| unsafe { array.on_device(&gpu.device) };
    // The CPU copies within the host, so it must wait for the stream's work on pinned memory.
    let overtakes = |ends: &[End<'_>; 2]| ends[0].place.min(ends[1].place) == Place::Pinned;
    if copies.iter().any(overtakes) {
        stream.synchronize()?;
    }
    let mut staged = Vec::new();
    for [from, to] in copies {
        match (from.place, to.place) {
            (Place::Pinned, Place::Device) => {
                running.add(stream.upload(from.pieces(host)?, to.pieces(device)?)?)
            }
            (Place::Device, Place::Pinned) => {
                running.add(stream.download(from.pieces(device)?, to.pieces(host)?)?)
            }
            (Place::Device, Place::Device) => {
                running.add(stream.copy(from.pieces(device)?, to.pieces(device)?)?)
            }
            _ => staged.push([from, to]),
        }
    }
    if staged.is_empty() {
        return Ok(());
    }
    gpu.staged(None, |stager| {
        let mut plan = StagingPlan::new();
        for [from, to] in &staged {
            match (from.place, to.place) {
                (Place::Device, _) => add(&mut plan, (from, device), (to, host)),
                (_, Place::Device) => add(&mut plan, (from, host), (to, device)),
                _ => add(&mut plan, (from, host), (to, host)),
            }?;
        }
        Ok(stager.run(stream, plan)?)
    })
}

fn add<S, D>(
    plan: &mut StagingPlan<'_>,
    (from, source): (&End<'_>, impl Fn(&Array) -> Result<S>),
    (to, dest): (&End<'_>, impl Fn(&Array) -> Result<D>),
) -> Result<()>
where
    S: pinmem::AnySource<Item = u8> + 'static,
    D: pinmem::AnyDest<Item = u8> + 'static,
{
    if from.blocks.is_some() {
        plan.copy(from.pieces(source)?, to.pieces(dest)?);
        return Ok(());
    }
    // As entries of their own, a few small arrays do not have the copy kernel compiled.
    for (from, to) in from.arrays.iter().zip(&to.arrays) {
        plan.copy(source(from)?, dest(to)?);
    }
    Ok(())
}

fn check_dtypes(a: &Array, b: &Array) -> Result<()> {
    match a.dtype == b.dtype {
        true => Ok(()),
        false => Err(invalid(format!(
            "{} and {} have different dtypes, and a copy does not convert",
            a.name, b.name
        ))),
    }
}

/// The sources and then the destinations.
fn import(destinations: &[Bound<'_, PyAny>], sources: &[Bound<'_, PyAny>]) -> Result<Vec<Array>> {
    let (to, mut arrays) = (
        Array::list("destinations", destinations)?,
        Array::list("sources", sources)?,
    );
    check_writes(&to, &arrays)?;
    arrays.extend(to);
    Ok(arrays)
}

#[pyfunction]
pub fn copy(
    py: Python<'_>,
    destinations: Vec<Bound<'_, PyAny>>,
    sources: Vec<Bound<'_, PyAny>>,
    stream: StreamArg,
) -> Result<Running> {
    let (count, others) = (sources.len(), destinations.len());
    if count != others {
        return Err(invalid(format!(
            "there are {others} destinations but {count} sources"
        )));
    }
    let arrays = import(&destinations, &sources)?;
    Running::start(py, arrays, |running, arrays| {
        // SAFETY: the Python half holds the stream.
        let (gpu, stream) = unsafe { Gpu::for_work(arrays, stream) }?;
        let mut groups = BTreeMap::new();
        for (from, to) in arrays.iter().zip(&arrays[count..]) {
            check_dtypes(to, from)?;
            if from.shape != to.shape {
                let (to, wanted, from, found) = (&to.name, &to.shape, &from.name, &from.shape);
                return Err(invalid(format!(
                    "{to} has the shape {wanted:?} but {from} has {found:?}"
                )));
            }
            if from.bytes > 0 {
                let places = [place_of(from, &gpu.device)?, place_of(to, &gpu.device)?];
                let empty = |place| End {
                    place,
                    arrays: Vec::new(),
                    blocks: None,
                };
                let [sources, destinations] =
                    groups.entry(places).or_insert_with(|| places.map(empty));
                sources.arrays.push(from);
                destinations.arrays.push(to);
            }
        }
        // SAFETY: `import` has checked the arrays.
        unsafe { start(&gpu, &stream, groups.into_values().collect(), running) }
    })
}

#[pyfunction]
pub fn copy_blocks(
    py: Python<'_>,
    destinations: Vec<Bound<'_, PyAny>>,
    destination_blocks: Bound<'_, PyAny>,
    sources: Vec<Bound<'_, PyAny>>,
    source_blocks: Bound<'_, PyAny>,
    stream: StreamArg,
) -> Result<Running> {
    let (read, written) = (
        numbers("source_blocks", &source_blocks)?,
        numbers("destination_blocks", &destination_blocks)?,
    );
    let (arrays, count) = (import(&destinations, &sources)?, sources.len());
    if read.len() != written.len() {
        return Err(invalid(format!(
            "there are {} destination blocks but {} source blocks",
            written.len(),
            read.len()
        )));
    }
    Running::start(py, arrays, |running, arrays| {
        // SAFETY: the Python half holds the stream.
        let (gpu, stream) = unsafe { Gpu::for_work(arrays, stream) }?;
        let (from, to) = arrays.split_at(count);
        let ends = [
            blocks_of(from, read, &gpu.device)?,
            blocks_of(to, written, &gpu.device)?,
        ];
        arrays
            .iter()
            .try_for_each(|it| check_dtypes(it, &arrays[0]))?;
        let [read, written] = ends
            .each_ref()
            .map(|it| it.arrays.len() * it.blocks.as_ref().map_or(0, |it| it.0));
        if read != written {
            return Err(invalid(format!(
                "a block has {written} bytes in all the destinations but {read} in all the sources"
            )));
        }
        // SAFETY: as in `copy`.
        unsafe { start(&gpu, &stream, vec![ends], running) }
    })
}

/// The blocks of `arrays`, which are what their first index selects.
fn blocks_of<'a>(arrays: &'a [Array], numbers: Vec<usize>, device: &Device) -> Result<End<'a>> {
    let first = arrays
        .first()
        .ok_or_else(|| invalid("each side needs at least one array"))?;
    let block_bytes = |array: &Array| match array.shape.first() {
        Some(&blocks) if array.bytes > 0 => Ok(array.bytes / blocks as usize),
        _ => Err(invalid(format!(
            "{} has no blocks, since its shape is {:?}",
            array.name, array.shape
        ))),
    };
    let mut place = Place::Device;
    for array in arrays {
        if (block_bytes(array)?, array.gpu) != (block_bytes(first)?, first.gpu) {
            return Err(invalid(format!(
                "{} and {} differ in their device or in the size of a block",
                first.name, array.name
            )));
        }
        place = place.max(place_of(array, device)?);
    }
    Ok(End {
        place,
        arrays: arrays.iter().collect(),
        blocks: Some((block_bytes(first)?, numbers)),
    })
}

/// A list of block numbers, or an array of them, which needs no Python object for each.
fn numbers(argument: &str, given: &Bound<'_, PyAny>) -> Result<Vec<usize>> {
    let numbers: Vec<i64> = if given.is_instance_of::<PyCapsule>() {
        let array = Array::new(argument.into(), given)?;
        if (array.gpu, array.dtype, array.shape.len()) != (None, DLDataType::I64, 1) {
            return Err(invalid(format!(
                "{argument} must be a flat list of integers"
            )));
        }
        if array.bytes == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: the array is host memory, and is held.
        let bytes = unsafe { slice::from_raw_parts(array.start(), array.bytes) };
        pinmem::bytemuck::pod_collect_to_vec(bytes)
    } else {
        given.extract()?
    };
    let checked = |it| {
        usize::try_from(it).map_err(|_| invalid(format!("{argument} has the negative number {it}")))
    };
    numbers.into_iter().map(checked).collect()
}
