//! `bench load`: tensors from a safetensors file in the page cache, with their allocation.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use pinmem::safetensors::{Checkpoint, Loaded, Loader};
use pinmem::{Stager, Stream};

use super::stage::stager_options;
use crate::commands::bench::checkpoints::{PART, generate, shapes, temporary_file};
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{gb_per_s, interleave, timed};
use crate::os::limits;
use crate::report::id::{Id, Load};

/// `load/columns` takes the share of this rank, among this many.
const RANK: usize = 3;
const RANKS: usize = 8;

/// Measures the file of the plan, or else a generated one with at most `bytes` of data.
pub(crate) fn measure(session: &Session, load: Load, bytes: usize) -> Result<()> {
    if let Some(file) = &session.plan.file {
        return measure_file(session, load, Path::new(&file.path));
    }
    let shapes = shapes(load, bytes);
    if shapes.is_empty() {
        session.skip(Id::Load(load), "the size is too small for its tensors");
        return Ok(());
    }
    let cannot_write = |error| {
        let why = limits::explain(&error);
        anyhow!("cannot write a checkpoint in the folder that TMPDIR names: {why}")
    };
    let (mut file, path) = temporary_file().map_err(cannot_write)?;
    generate(session, &mut file, &shapes).map_err(cannot_write)?;
    measure_file(session, load, &path)
}

fn measure_file(session: &Session, load: Load, path: &Path) -> Result<()> {
    let (id, mut rig) = (Id::Load(load), Rig::new(session, load, path)?);
    // Later loads get device memory that held the same bytes, where one that they missed would not
    // show. So the first load is checked too. It also brings the file into the page cache.
    let bytes = rig.load_and_verify().context(id)?;
    let samples = interleave(1, |_| Ok(gb_per_s(bytes, rig.load()?.1)));
    let samples = samples.context(id)?.concat();
    rig.load_and_verify().context(id)?;
    session.record(id, bytes, session.threads(), samples);
    Ok(())
}

/// Loads as `load` says, and gives the time that counts.
fn load_once(
    load: Load,
    path: &Path,
    stager: &mut Stager,
    stream: &Stream,
) -> Result<((Checkpoint, Loaded), Duration)> {
    let (checkpoint, opening) = timed(|| Checkpoint::open(path))?;
    let (loaded, loading) = timed(|| {
        let mut loaded = Loaded::default();
        match load {
            Load::Checkpoint | Load::Small => loaded.device = checkpoint.load(stager, stream)?,
            Load::Host => loaded.host = checkpoint.load_host(stager, stream)?,
            Load::Columns => {
                let mut loader = Loader::new();
                for name in checkpoint.entries().keys() {
                    loader.on_device(name, checkpoint.view(name)?.shard(1, RANK, RANKS)?);
                }
                loaded = loader.load(stager, stream)?;
            }
        }
        anyhow::Ok(loaded)
    })?;
    let time = if load == Load::Checkpoint {
        opening + loading
    } else {
        loading
    };
    Ok(((checkpoint, loaded), time))
}

struct Rig<'a> {
    session: &'a Session<'a>,
    load: Load,
    path: &'a Path,
    stream: Stream,
    stager: Stager,
    /// Set by the stager whenever data arrives.
    progressed: Arc<AtomicBool>,
}

impl<'a> Rig<'a> {
    fn new(session: &'a Session<'a>, load: Load, path: &'a Path) -> Result<Self> {
        let progressed = Arc::new(AtomicBool::new(false));
        let flag = progressed.clone();
        let options = stager_options(session).on_progress(move |_| flag.store(true, Relaxed));
        Ok(Self {
            session,
            load,
            path,
            stream: Stream::new(session.device)?,
            stager: options.build(session.device)?,
            progressed,
        })
    }

    /// A large file on a slow disk takes longer than `--timeout`. So it loads on another thread,
    /// while this one sends heartbeats for as long as data arrives.
    fn load(&mut self) -> Result<((Checkpoint, Loaded), Duration)> {
        let (path, stream, stager) = (self.path, &self.stream, &mut self.stager);
        let load = self.load;
        thread::scope(|scope| {
            let (sender, outcome) = channel();
            thread::Builder::new()
                .spawn_scoped(scope, move || {
                    _ = sender.send(load_once(load, path, stager, stream))
                })
                .map_err(|error| anyhow!("cannot start a thread: {}", limits::explain(&error)))?;
            loop {
                match outcome.recv_timeout(Duration::from_millis(25)) {
                    Err(RecvTimeoutError::Timeout) if !self.progressed.swap(false, Relaxed) => {}
                    Err(RecvTimeoutError::Timeout) => self.session.heartbeat(Id::Load(load)),
                    ended => return ended?,
                }
            }
        })
    }

    /// Compares every byte that was loaded with a plain read of the file, and counts them.
    fn load_and_verify(&mut self) -> Result<usize> {
        let ((checkpoint, loaded), _) = self.load()?;
        let (mut read, mut found, mut total) = (vec![0; PART], Vec::new(), 0);
        for (name, entry) in checkpoint.entries() {
            let (cannot_read, mut file) =
                (|| format!("cannot read {:?}", entry.path()), entry.file());
            file.seek(SeekFrom::Start(entry.offset()))
                .with_context(cannot_read)?;
            let row = entry.shape().get(1).filter(|_| self.load == Load::Columns);
            let (part, mut done) = (row.map_or(PART, |row| PART / row * row), 0);
            for start in (0..entry.bytes()).step_by(part) {
                self.session.heartbeat("checking the tensors");
                let read = &mut read[..part.min(entry.bytes() - start)];
                file.read_exact(read).with_context(cannot_read)?;
                let columns = row.map(|row| {
                    Vec::from_iter(read.chunks(row / RANKS).skip(RANK).step_by(RANKS)).concat()
                });
                let expected = columns.as_deref().unwrap_or(read);
                let range = done..done + expected.len();
                found.resize(expected.len(), 0);
                match loaded.host.get(name) {
                    Some(tensor) => found.copy_from_slice(&tensor.data[range]),
                    None => (self.stream)
                        .download_blocking(loaded.device[name].data.slice(range)?, &mut found)?,
                }
                if found != expected {
                    let at = done
                        + (found.iter().zip(expected))
                            .take_while(|(a, b)| a == b)
                            .count();
                    bail!("the data check failed: byte {at} of tensor {name:?} is not the file's");
                }
                done += expected.len();
            }
            total += done;
        }
        Ok(total)
    }
}
