//! Loads [safetensors](https://github.com/huggingface/safetensors) checkpoints and saves them, each
//! in one pipeline of a [`Stager`](crate::Stager).
//!
//! | To | Use |
//! |---|---|
//! | Load whole tensors, to the GPU or to pinned memory | [`Checkpoint`] |
//! | Load slices of tensors, or into memory that you have | [`View`], [`Loader`] |
//! | Save | [`Saver`] |
//! | Save while the GPU goes on changing the tensors | [`Snapshot`] |
//!
//! ```
//! # cuda_sim::restart_on_simulator();
//! use pinmem::safetensors::{Checkpoint, Dtype, Saver};
//! use pinmem::{Device, DeviceBuffer, Stager, Stream};
//!
//! let device = Device::new(0)?;
//! let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let weight = DeviceBuffer::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0])?;
//! Saver::new().tensor("weight", Dtype::F32, &[2, 2], &weight).save(&mut stager, &stream, &path)?;
//!
//! let mut tensors = Checkpoint::open(&path)?.load(&mut stager, &stream)?;
//! let weight = tensors.remove("weight").unwrap();
//! assert_eq!((weight.dtype, weight.shape), (Dtype::F32, vec![2, 2]));
//! assert_eq!(weight.data.cast::<f32>()?.to_vec()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), pinmem::Error>(())
//! ```

mod checkpoint;
mod errors;
mod file;
mod folder;
mod header;
mod index;
mod loader;
mod names;
mod save;
mod view;

pub use ::safetensors::Dtype;
pub use checkpoint::{Checkpoint, Entry};
pub use loader::{Loaded, Loader, Tensor};
pub use save::{Saver, Snapshot};
pub use view::View;
