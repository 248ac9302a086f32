//! Saving device memory as a checkpoint.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::checkpoint::Tensor;
use super::header::{self, METADATA_KEY, in_file, in_tensor};
use super::index::{self, ShardNames, WeightMap};
use super::replace::{Replacement, reserve, write_start};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::staging::{Stager, StagingPlan};
use crate::transfer::endpoint::endpoint_types;
use crate::transfer::endpoint::sealed::{Gpu, ReadOnly, Sealed, Submission};
use crate::transfer::{DeviceSource, Endpoint, Stream};

/// Tensors to write as a safetensors file, or as shards with an index.
///
/// A save that fails leaves an earlier checkpoint at that path whole, and removes its own files.
/// One that succeeds replaces the earlier checkpoint in a single step. The disk needs room for both.
///
/// # Examples
/// ```
/// # cuda_sim::restart_on_simulator();
/// # use pinmem::{*, safetensors::*};
/// # let device = Device::new(0)?;
/// # let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
/// # let folder = tempfile::tempdir()?;
/// let weight = DeviceBuffer::<f32>::zeroed(&device, 6)?;
/// let steps = DeviceBuffer::from_slice(&device, &[1000i64])?;
/// let index = folder.path().join("model.safetensors.index.json");
/// Saver::new()
///     .tensor("weight", Dtype::F32, &[2, 3], &weight)
///     .tensor("steps", Dtype::I64, &[], &steps)
///     .metadata([("format", "pt")])
///     .save_shards(&mut stager, &stream, &index, 2)?;
///
/// let saved = Checkpoint::open(&index)?;
/// assert!(saved.entries()["steps"].path().ends_with("model-00002-of-00002.safetensors"));
/// assert_eq!(saved.metadata()["format"], "pt");
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Default)]
pub struct Saver<'a> {
    sources: Vec<Source<'a>>,
    metadata: HashMap<String, String>,
    sync: bool,
}

/// A tensor to save, in device memory of any kind. As an endpoint, it is that memory's bytes.
struct Source<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    locate_bytes: Locator<'a>,
}

type Locator<'a> = Box<dyn Fn(&Submission<'_>) -> Result<Span> + 'a>;

impl Source<'_> {
    /// The size that its type and shape give. A source that has none fails to be located.
    fn bytes(&self) -> usize {
        header::bytes_of(self.dtype, &self.shape).unwrap_or(0)
    }
}

impl Sealed for Source<'_> {}
impl Endpoint for Source<'_> {
    endpoint_types!(u8, Gpu, ReadOnly);

    fn locate(&self, submission: &Submission<'_>) -> Result<Span> {
        let (span, dtype, shape) = ((self.locate_bytes)(submission)?, self.dtype, &self.shape);
        match header::bytes_of(dtype, shape) {
            Some(bytes) if bytes == span.len => Ok(span),
            Some(bytes) => Err(Error::new(
                ErrorKind::LengthMismatch,
                format!(
                    "{dtype} {shape:?} takes {bytes} bytes, but it has {}",
                    span.len
                ),
            )),
            None => Err(Error::invalid(
                "its shape is too large, or gives no whole number of bytes",
            )),
        }
    }
}

/// A file to write, the path by which errors know it, and its tensors.
struct Output<'a> {
    file: &'a File,
    path: &'a Path,
    sources: Vec<&'a Source<'a>>,
}

impl<'a> Saver<'a> {
    /// A saver with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor whose bytes are `data`, which may have elements of any type.
    pub fn tensor<S: DeviceSource + 'a>(
        &mut self,
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[usize],
        data: S,
    ) -> &mut Self {
        self.sources.push(Source {
            name: name.into(),
            dtype,
            shape: shape.to_vec(),
            locate_bytes: Box::new(move |submission| {
                let span = data.locate(submission)?;
                let len = span.len * size_of::<S::Item>();
                Ok(Span { len, ..span })
            }),
        });
        self
    }

    /// Adds named tensors, such as the map that [`Checkpoint::load`](super::Checkpoint::load) gives.
    pub fn tensors(
        &mut self,
        tensors: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    ) -> &mut Self {
        for (name, tensor) in tensors {
            self.tensor(name, tensor.dtype, &tensor.shape, &tensor.data);
        }
        self
    }

    /// Adds free-form text to the header of every file.
    pub fn metadata(
        &mut self,
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> &mut Self {
        let pairs = pairs.into_iter();
        self.metadata
            .extend(pairs.map(|(key, value)| (key.into(), value.into())));
        self
    }

    /// Whether to wait until the new files are on the disk before they replace the earlier ones.
    ///
    /// It is off by default, so a save ends when the page cache has the data. A power cut soon
    /// afterwards can then lose both checkpoints, and so can an error that a network file system
    /// reports late.
    pub fn sync(&mut self, sync: bool) -> &mut Self {
        self.sync = sync;
        self
    }

    /// Writes one file, after the stream's earlier work. The [module](super) has an example.
    ///
    /// # Errors
    /// The text names the file, and the tensor if one is at fault.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for a name that is used twice or
    ///   reserved, an impossible shape, or a path that is not a regular file's.
    /// - [`LengthMismatch`](crate::ErrorKind::LengthMismatch) if a tensor's memory does not have
    ///   the size that its type and shape give.
    /// - [`Io`](crate::ErrorKind::Io) if a file cannot be made or written.
    /// - Those of [every transfer](Stager#errors).
    ///
    /// # Aborts
    /// If [every way of waiting fails](crate#the-one-abort).
    pub fn save(&self, stager: &mut Stager, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if index::is_index(path) {
            let error = Error::invalid("that is the name of an index; use `save_shards`");
            return Err(in_file(path, error));
        }
        self.check(stream, path)?;
        let files = Replacement::new(path)?;
        let (file, sources) = (files.main(), self.sources.iter().collect());
        self.write(
            stager,
            stream,
            vec![Output {
                file,
                path,
                sources,
            }],
        )?;
        files.commit(self.sync)
    }

    /// Writes `count` shards of nearly equal size in parallel, and their index. One file takes
    /// writes from one thread at a time, so this is several times as fast as [`save`](Self::save).
    /// There are fewer shards if there are fewer tensors. [`Saver`] has an example.
    ///
    /// `index` ends in `.safetensors.index.json`. For `model.safetensors.index.json` the shards are
    /// `model-00001-of-00008.safetensors` and so on. No file is overwritten: if such a name is
    /// taken, they all get a number, as in `model-00001-of-00008.1.safetensors`. Once the new index
    /// is in place, the shards of the one that it replaced are removed.
    ///
    /// # Errors
    /// As for [`save`](Self::save), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if `count`
    /// is 0, `index` has another ending, or the index would take over 100 MB.
    ///
    /// # Aborts
    /// If [every way of waiting fails](crate#the-one-abort).
    pub fn save_shards(
        &self,
        stager: &mut Stager,
        stream: &Stream,
        index: impl AsRef<Path>,
        count: usize,
    ) -> Result<()> {
        let path = index.as_ref();
        let names = ShardNames::of(path).map_err(|error| in_file(path, error))?;
        if count == 0 {
            return Err(in_file(
                path,
                Error::invalid("there must be at least one shard"),
            ));
        }
        self.check(stream, path)?;
        let groups = self.balance(count.min(self.sources.len()));
        let mut files = Replacement::new(path)?;
        let mut map = WeightMap::new();
        for (shard, sources) in files
            .create_shards(&names, groups.len())?
            .iter()
            .zip(&groups)
        {
            map.extend(sources.iter().map(|it| (it.name.clone(), shard.clone())));
        }
        let total_size = self.sources.iter().map(Source::bytes).sum();
        let text = index::encode(&map, total_size).map_err(|error| in_file(path, error))?;
        let outputs = files.shards().iter().zip(groups).map(|(shard, sources)| {
            let (file, path) = (shard.as_file(), shard.path());
            Output {
                file,
                path,
                sources,
            }
        });
        self.write(stager, stream, outputs.collect())?;
        write_start(files.main(), &text).map_err(|error| in_file(path, error))?;
        files.commit(self.sync)
    }

    /// Refuses what could not be saved, before any file is made.
    fn check(&self, stream: &Stream, path: &Path) -> Result<()> {
        let (submission, mut names) = (stream.begin()?, BTreeSet::new());
        for source in &self.sources {
            let checked = match source.name.as_str() {
                METADATA_KEY => Err(Error::invalid("the format reserves that name")),
                name if !names.insert(name) => Err(Error::invalid("two tensors have that name")),
                _ => source.locate(&submission),
            };
            checked.map_err(|error| in_file(path, in_tensor(&source.name, error)))?;
        }
        Ok(())
    }

    /// Shards are written side by side, so a save takes as long as the largest. Giving each tensor,
    /// from the largest down, to the smallest shard keeps that near the mean.
    fn balance(&self, count: usize) -> Vec<Vec<&Source<'a>>> {
        let mut sources: Vec<_> = self.sources.iter().collect();
        sources.sort_by_key(|source| Reverse(source.bytes()));
        let mut groups = vec![Vec::new(); count];
        let mut sizes: BTreeSet<_> = (0..count).map(|number| (0, 0, number)).collect();
        for source in sources {
            if let Some((bytes, tensors, number)) = sizes.pop_first() {
                groups[number].push(source);
                sizes.insert((bytes + source.bytes(), tensors + 1, number));
            }
        }
        groups
    }

    /// Writes each file's header, and then all their tensors in one plan.
    fn write(&self, stager: &mut Stager, stream: &Stream, outputs: Vec<Output<'_>>) -> Result<()> {
        let (mut plan, mut pieces) = (StagingPlan::new(), Vec::new());
        for Output {
            file,
            path,
            mut sources,
        } in outputs
        {
            // `Dtype` is ordered by alignment, so with the widest first, every tensor is aligned.
            sources.sort_by_key(|it| (Reverse(it.dtype), &it.name));
            let mut end = 0;
            let infos = sources.iter().map(|source| {
                let data_offsets = (end, end + source.bytes());
                end = data_offsets.1;
                let (dtype, shape) = (source.dtype, source.shape.clone());
                (
                    source.name.clone(),
                    TensorInfo {
                        dtype,
                        shape,
                        data_offsets,
                    },
                )
            });
            let start = header::encode(&self.metadata, infos.collect()).and_then(|header| {
                reserve(file, (header.len() + end) as u64)?;
                write_start(file, &header).map(|()| header.len())
            });
            let mut offset = start.map_err(|error| in_file(path, error))? as u64;
            for source in sources {
                plan.download_file(source, file, offset);
                pieces.push((path, &source.name));
                offset += source.bytes() as u64;
            }
        }
        stager.run_naming(stream, plan, |error, index| {
            let (path, name) = pieces[index];
            in_file(path, in_tensor(name, error))
        })
    }
}

impl fmt::Debug for Saver<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saver")
            .field("tensors", &self.sources.len())
            .field("sync", &self.sync)
            .finish_non_exhaustive()
    }
}
