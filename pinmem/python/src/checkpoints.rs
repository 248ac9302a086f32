//! Loading into other libraries' arrays, and saving them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{mem, slice};

use pinmem::safetensors::{self, Dtype, Entry, Loader, Saver};
use pinmem::{Device, Stream};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::value::{self, StrDeserializer};

use crate::array::{Array, check_writes, wait_for_pinned};
use crate::copies::Running;
use crate::errors::{Result, invalid};
use crate::gpu::{Gpu, StreamArg, lock, refuse_in_child};

/// Ctrl-C is seen between two reads, so each takes well under a second from a slow disk.
const LONGEST_READ: usize = 32 << 20;

/// An open safetensors file, index or folder.
#[pyclass(frozen)]
pub struct Checkpoint(safetensors::Checkpoint);

/// A tensor's name, the start and the end of a slice of each of its first dimensions, and its array.
type Wanted<'py> = (String, Vec<(usize, usize)>, Bound<'py, PyAny>);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| safetensors::Checkpoint::open(path))?))
    }

    /// The name of each tensor, with its type as the format spells it and its shape.
    fn entries(&self) -> BTreeMap<&str, (String, &[usize])> {
        let entries = self.0.entries().iter();
        entries
            .map(|(name, it)| (&**name, (it.dtype().to_string(), it.shape())))
            .collect()
    }

    /// Fills host memory with a whole tensor by plain reads, which need no GPU.
    fn read(
        &self,
        py: Python<'_>,
        name: &str,
        capsule: Bound<'_, PyAny>,
        progress: Option<Bound<'_, PyAny>>,
    ) -> Result<()> {
        let array = [Array::new(format!("tensor {name:?}"), &capsule)?];
        check_writes(&array, &[])?;
        let fits = |it: &&Entry| (it.bytes(), None) == (array[0].bytes, array[0].gpu);
        let entry = self.0.entries().get(name).filter(fits);
        let entry =
            entry.ok_or_else(|| invalid(format!("tensor {name:?} does not fit its array")))?;
        for done in (0..entry.bytes()).step_by(LONGEST_READ) {
            let len = LONGEST_READ.min(entry.bytes() - done);
            // SAFETY: the range lies in the array, which is writable host memory, and is held.
            let part = unsafe { slice::from_raw_parts_mut(array[0].start().add(done), len) };
            let read = py.detach(|| {
                entry
                    .file()
                    .read_exact_at(part, entry.offset() + done as u64)
            });
            read.map_err(|why| {
                PyOSError::new_err(format!("cannot read {:?}: {why}", entry.path()))
            })?;
            py.check_signals()?;
            progress.as_ref().map(|it| it.call1((len,))).transpose()?;
        }
        Ok(())
    }

    fn check_unchanged(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.check_unchanged())?)
    }

    fn load(
        &self,
        py: Python<'_>,
        wanted: Vec<Wanted<'_>>,
        stream: StreamArg,
        progress: Option<Py<PyAny>>,
    ) -> Result<()> {
        let (mut views, mut arrays) = (Vec::new(), Vec::new());
        for (name, ranges, capsule) in wanted {
            let mut ranges = ranges.into_iter().enumerate();
            views.push(
                ranges.try_fold(self.0.view(&name)?, |view, (dim, (start, end))| {
                    view.slice(dim, start..end)
                })?,
            );
            arrays.push(Array::new(format!("tensor {name:?}"), &capsule)?);
        }
        check_writes(&arrays, &[])?;
        py.detach(|| {
            // SAFETY: the Python half holds the stream.
            let (gpu, stream) = unsafe { Gpu::for_work(&arrays, stream) }?;
            wait_for_pinned(&arrays, &stream)?;
            gpu.staged(progress.as_ref(), |stager| {
                let mut loader = Loader::new();
                for (view, array) in views.into_iter().zip(&arrays) {
                    // SAFETY: the array has been checked, and outlives the load.
                    unsafe {
                        match array.gpu {
                            Some(_) => loader.fill(view, array.on_device(&gpu.device)?),
                            None => loader.fill(view, array.on_host()?),
                        }
                    };
                }
                Ok(loader.load(stager, &stream).map(drop)?)
            })
        })
    }
}

/// The tensors to save, each with its name, its type as the format spells it, its shape and its
/// array. Then the metadata, and whether to wait for the disk.
type Given<'py> = (
    Vec<(String, String, Vec<usize>, Bound<'py, PyAny>)>,
    BTreeMap<String, String>,
    bool,
);

/// All that a save needs but the arrays.
struct Contents {
    tensors: Vec<(String, Dtype, Vec<usize>)>,
    metadata: BTreeMap<String, String>,
    sync: bool,
}

impl Contents {
    fn new((given, metadata, sync): Given<'_>) -> Result<(Self, Vec<Array>)> {
        let (mut tensors, mut arrays) = (Vec::new(), Vec::new());
        for (name, dtype, shape, capsule) in given {
            let dtype = Dtype::deserialize(StrDeserializer::<value::Error>::new(&dtype));
            arrays.push(Array::new(format!("tensor {name:?}"), &capsule)?);
            tensors.push((name, dtype.map_err(|why| invalid(why.to_string()))?, shape));
        }
        Ok((
            Self {
                tensors,
                metadata,
                sync,
            },
            arrays,
        ))
    }

    /// # Safety
    /// `arrays` are the ones that came with it, are on `device` or the host, and outlive all work of
    /// the result.
    unsafe fn saver(self, arrays: &[Array], device: &Device) -> Result<Saver<'static>> {
        let mut saver = Saver::new();
        saver.metadata(self.metadata).sync(self.sync);
        for ((name, dtype, shape), array) in self.tensors.into_iter().zip(arrays) {
            // SAFETY: the caller's promise, and a saver only reads.
            unsafe {
                match array.gpu {
                    Some(_) => saver.tensor(name, dtype, &shape, array.on_device(device)?),
                    None => saver.tensor(name, dtype, &shape, array.on_host()?),
                }
            };
        }
        Ok(saver)
    }
}

/// A path, the number of shards if it is an index, and the callback for progress.
type Target = (PathBuf, Option<usize>, Option<Py<PyAny>>);

fn write(
    gpu: &Gpu,
    stream: &Stream,
    saver: &Saver<'_>,
    (path, shards, progress): &Target,
) -> Result<()> {
    gpu.staged(progress.as_ref(), |stager| match shards {
        Some(count) => Ok(saver.save_shards(stager, stream, path, *count)?),
        None => Ok(saver.save(stager, stream, path)?),
    })
}

#[pyfunction]
pub fn save(py: Python<'_>, given: Given<'_>, target: Target, stream: StreamArg) -> Result<()> {
    let (contents, arrays) = Contents::new(given)?;
    py.detach(|| {
        // SAFETY: the Python half holds the stream.
        let (gpu, stream) = unsafe { Gpu::for_work(&arrays, stream) }?;
        wait_for_pinned(&arrays, &stream)?;
        // SAFETY: the arrays outlive the save.
        let saver = unsafe { contents.saver(&arrays, &gpu.device) }?;
        write(&gpu, &stream, &saver, &target)
    })
}

/// A copy of tensors in pinned memory, which the next one reuses, and the stream that copied it.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Snapshot(Mutex<(safetensors::Snapshot, Option<Stream>)>);

#[pymethods]
impl Snapshot {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Starts the copy, in the order of the stream. Host memory has been copied when this returns.
    fn take(&self, py: Python<'_>, given: Given<'_>, stream: StreamArg) -> Result<Running> {
        let (contents, arrays) = Contents::new(given)?;
        Running::start(py, arrays, |running, arrays| {
            // SAFETY: the Python half holds the stream.
            let (gpu, stream) = unsafe { Gpu::for_work(arrays, stream) }?;
            wait_for_pinned(arrays, &stream)?;
            // SAFETY: `running` holds the arrays.
            let saver = unsafe { contents.saver(arrays, &gpu.device) }?;
            let (snapshot, taken_on) = &mut *lock(&self.0);
            running.add(snapshot.take(taken_on.insert(stream), saver)?);
            Ok(())
        })
    }

    fn save(&self, py: Python<'_>, target: Target) -> Result<()> {
        refuse_in_child()?;
        py.detach(|| {
            // The save makes no use of the stream, which may be gone or have had a fault by now.
            let (snapshot, stream) = &*lock(&self.0);
            let stream = stream
                .as_ref()
                .ok_or_else(|| invalid("no snapshot was taken"))?;
            let gpu = Gpu::open(Some(stream.device().index()))?;
            write(&gpu, stream, &snapshot.saver()?, &target)
        })
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // Unpinning waits for the GPU.
        let snapshot = mem::take(&mut self.0);
        Python::try_attach(|py| py.detach(|| drop(snapshot)));
    }
}
