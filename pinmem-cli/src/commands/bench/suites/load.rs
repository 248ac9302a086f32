//! `bench load`: a safetensors checkpoint, from opening it until every tensor is on the GPU.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use pinmem::safetensors::{Checkpoint, Tensor};
use pinmem::{Stager, Stream};
use serde_json::{Map, json};

use super::stage::stager_options;
use crate::commands::bench::timing::{gb_per_s, interleave, timed};
use crate::commands::bench::{pattern, plan::CHECKPOINT, session::Session};
use crate::os::limits;
use crate::report::id::Id;
use crate::size::{KIB, MIB};

/// The file is written and checked in parts of this size, with a heartbeat for each.
const PART: usize = 4 * MIB;

type Tensors = BTreeMap<String, Tensor>;

/// Measures the file of the plan, or else a generated one with `bytes` of data.
pub(crate) fn measure(session: &Session, bytes: usize) -> Result<()> {
    if let Some(file) = &session.plan.file {
        return measure_file(session, Path::new(&file.path), bytes);
    }
    let cannot_write = |error| {
        let why = limits::explain(&error);
        anyhow!("cannot write a checkpoint in the folder that TMPDIR names: {why}")
    };
    let (mut file, path) = temporary_file().map_err(cannot_write)?;
    generate(session, &mut file, bytes).map_err(cannot_write)?;
    measure_file(session, &path, bytes)
}

fn measure_file(session: &Session, path: &Path, bytes: usize) -> Result<()> {
    let mut loader = Loader::new(session, path)?;
    // Later loads get device memory that held the same bytes, where one that they missed would not
    // show. So the first load is checked too. It also brings the file into the page cache.
    loader.load_and_verify().context(Id::LoadCheckpoint)?;
    let samples = interleave(1, |_| {
        let (_, time) = loader.load()?;
        Ok(gb_per_s(bytes, time))
    });
    let samples = samples.context(Id::LoadCheckpoint)?.concat();
    loader.load_and_verify().context(Id::LoadCheckpoint)?;
    session.record(Id::LoadCheckpoint, bytes, session.threads(), samples);
    Ok(())
}

struct Loader<'a> {
    session: &'a Session<'a>,
    path: &'a Path,
    stream: Stream,
    stager: Stager,
    /// Set by the stager whenever data arrives.
    progressed: Arc<AtomicBool>,
}

impl<'a> Loader<'a> {
    fn new(session: &'a Session<'a>, path: &'a Path) -> Result<Self> {
        let progressed = Arc::new(AtomicBool::new(false));
        let flag = progressed.clone();
        let options = stager_options(session).on_progress(move |_| flag.store(true, Relaxed));
        Ok(Self {
            session,
            path,
            stream: Stream::new(session.device)?,
            stager: options.build(session.device)?,
            progressed,
        })
    }

    /// A large file on a slow disk takes longer than `--timeout`. So it loads on another thread,
    /// while this one sends heartbeats for as long as data arrives.
    fn load(&mut self) -> Result<((Checkpoint, Tensors), Duration)> {
        let (path, stream, stager) = (self.path, &self.stream, &mut self.stager);
        let load = move || {
            let checkpoint = Checkpoint::open(path)?;
            let tensors = checkpoint.load(stager, stream)?;
            anyhow::Ok((checkpoint, tensors))
        };
        thread::scope(|scope| {
            let (sender, outcome) = channel();
            thread::Builder::new()
                .spawn_scoped(scope, move || _ = sender.send(timed(load)))
                .map_err(|error| anyhow!("cannot start a thread: {}", limits::explain(&error)))?;
            loop {
                match outcome.recv_timeout(Duration::from_millis(25)) {
                    Err(RecvTimeoutError::Timeout) if !self.progressed.swap(false, Relaxed) => {}
                    Err(RecvTimeoutError::Timeout) => self.session.heartbeat(Id::LoadCheckpoint),
                    ended => return ended?,
                }
            }
        })
    }

    /// Compares every byte on the GPU with a plain read of the file.
    fn load_and_verify(&mut self) -> Result<()> {
        let ((checkpoint, tensors), _) = self.load()?;
        let (mut expected, mut found) = (vec![0; PART], vec![0; PART]);
        for (name, entry) in checkpoint.entries() {
            let cannot_read = || format!("cannot read {:?}", entry.path());
            let (mut file, data) = (entry.file(), &tensors[name].data);
            file.seek(SeekFrom::Start(entry.offset()))
                .with_context(cannot_read)?;
            for start in (0..entry.bytes()).step_by(PART) {
                self.session.heartbeat("checking the tensors");
                let len = PART.min(entry.bytes() - start);
                let (expected, found) = (&mut expected[..len], &mut found[..len]);
                file.read_exact(expected).with_context(cannot_read)?;
                self.stream
                    .download_blocking(data.slice(start..start + len)?, &mut *found)?;
                if found != expected {
                    let at = start
                        + found
                            .iter()
                            .zip(&*expected)
                            .take_while(|(a, b)| a == b)
                            .count();
                    bail!("the data check failed: byte {at} of tensor {name:?} is not the file's");
                }
            }
        }
        Ok(())
    }
}

/// The sizes of tensors that have `bytes` in all, in the proportions of a language model. For
/// [`CHECKPOINT`] bytes they are two embeddings of 500 MiB, 1,040 weights of 3 MiB, and 32 norms of
/// 4 KiB.
fn tensor_sizes(bytes: usize) -> Vec<usize> {
    let scaled = |size: usize| (size as u128 * bytes as u128 / CHECKPOINT as u128) as usize;
    let groups = [(1, 500 * MIB), (1040, 3 * MIB), (32, 4 * KIB)];
    let mut sizes = groups
        .map(|(count, size)| vec![scaled(size); count])
        .concat();
    sizes.push(bytes - sizes.iter().sum::<usize>());
    sizes
}

/// A new temporary file, and a path that opens it. On Linux the file has no name of its own, so
/// that not even a killed run leaves gigabytes behind.
#[cfg(target_os = "linux")]
fn temporary_file() -> io::Result<(impl Write, PathBuf)> {
    use std::os::fd::AsRawFd;

    let file = tempfile::tempfile()?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

#[cfg(not(target_os = "linux"))]
fn temporary_file() -> io::Result<(impl Write, PathBuf)> {
    let file = tempfile::NamedTempFile::new()?;
    let path = file.path().to_owned();
    Ok((file, path))
}

/// Writes a safetensors file with `bytes` of the test data.
fn generate(session: &Session, file: &mut impl Write, bytes: usize) -> io::Result<()> {
    let (mut header, mut end) = (Map::new(), 0);
    for (number, size) in tensor_sizes(bytes).into_iter().enumerate() {
        let entry = json!({ "dtype": "U8", "shape": [size], "data_offsets": [end, end + size] });
        header.insert(format!("layers.{number}.weight"), entry);
        end += size;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    let mut part = vec![0; PART];
    for start in (0..bytes).step_by(PART) {
        session.heartbeat("writing a temporary checkpoint");
        let part = &mut part[..PART.min(bytes - start)];
        pattern::write(part, start);
        file.write_all(part)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tensors_add_up_to_any_size() {
        for bytes in [1, 20_001, 32 * MIB, CHECKPOINT - 1, 100 * CHECKPOINT] {
            assert_eq!(tensor_sizes(bytes).iter().sum::<usize>(), bytes);
        }
        let sizes = tensor_sizes(CHECKPOINT);
        let count = |size| sizes.iter().filter(|&&it| it == size).count();
        assert_eq!([500 * MIB, 3 * MIB, 4 * KIB].map(count), [2, 1040, 32]);
    }
}
