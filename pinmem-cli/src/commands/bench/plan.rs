//! Decides what to measure, so that it fits the host and the GPU.

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::path::Path;

use clap::ValueEnum;
use pinmem::safetensors::{Checkpoint, Entry};
use serde::{Deserialize, Serialize};

use super::filter::{self, Filter};
use crate::args::bench::{Args, Suite};
use crate::commands::budget::{fit_host, pin_budget};
use crate::exit::Exit;
use crate::report::id::{BatchMethod, Id, Load, MemoryKind, Route};
use crate::size::{GIB, KIB, MIB, format_len, format_size};

/// The pool and the driver pin whole blocks however little is asked for, so a run needs this much.
const SMALLEST_BUDGET: usize = 32 * MIB;
/// Device memory is checked through a pinned window. The window counts against the budget, so it
/// is at most this large.
pub(crate) const READBACK: usize = 64 * MIB;
/// The most that a default stager pins.
pub(crate) const STAGER: usize = 256 * MIB;
/// The data of the checkpoint that `bench load` generates: a model of two billion 16-bit weights.
pub(crate) const CHECKPOINT: usize = 4120 * MIB + 128 * KIB;
/// Beyond this size the time of a copy is mostly bandwidth, which `copy` measures.
const LONGEST_LATENCY: usize = 64 * KIB;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    suites: Vec<Suite>,
    pub filter: Filter,
    pub size: Option<usize>,
    pub threads: Option<usize>,
    /// The most to pin at once, unless `size` needs more.
    pub budget: usize,
    /// What `bandwidth-test` runs in place of the suites.
    pub queued: Option<QueuedCopies>,
    /// What `bench load` loads in place of a generated checkpoint.
    pub file: Option<CheckpointFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CheckpointFile {
    /// Not a `PathBuf`, which can be sent to the child only if it is UTF-8.
    pub path: OsString,
    /// The data of all its tensors.
    bytes: usize,
}

impl CheckpointFile {
    /// Refuses a file that cannot be measured, before any GPU is opened.
    fn open(path: &Path) -> anyhow::Result<Self> {
        let checkpoint = Checkpoint::open(path).map_err(|error| Exit::Usage.because(error))?;
        let bytes = checkpoint.entries().values().map(Entry::bytes).sum();
        if bytes == 0 {
            return Err(Exit::Usage.because(format_args!("{path:?} has no data to load")));
        }
        let path = path.into();
        Ok(Self { path, bytes })
    }
}

/// The copies that `bandwidth-test` makes on each GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QueuedCopies {
    /// In rising order.
    pub sizes: Vec<usize>,
    pub routes: Vec<Route>,
    pub kind: MemoryKind,
    /// Time with events, where those see the whole copy.
    pub gpu_clock: bool,
}

/// A part of the run that starts and ends with nothing pinned.
///
/// `cpu` adds the CPU's reads and writes to a step, and `file` adds the upload from a file.
/// `buffer` is the length of each of the two buffers that pieces lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Copy { bytes: usize, cpu: bool },
    Pin { bytes: usize },
    Stall { bytes: usize },
    Lease { bytes: usize, threads: usize },
    Replace,
    Overhead,
    Stage { bytes: usize, file: bool },
    Gather,
    Load { load: Load, bytes: usize },
    Pieces { bytes: usize, buffer: usize },
    Rows { bytes: usize, buffer: usize },
    Latency { bytes: usize },
    Queued { bytes: usize },
}

impl Step {
    /// The results that it can give.
    fn ids(self) -> Vec<Id> {
        match self {
            Self::Copy { .. } => filter::ids_of(Suite::Copy),
            Self::Pin { .. } => filter::pinnings(),
            Self::Stall { .. } => filter::ids_of(Suite::Stall),
            Self::Lease { .. } => vec![Id::Pool, Id::DriverPool],
            Self::Replace => filter::replacements(),
            Self::Overhead => vec![Id::PoolOverhead],
            Self::Stage { .. } => filter::stagings(),
            Self::Gather => vec![Id::Gather, Id::GatherEach],
            Self::Load { load, .. } => vec![Id::Load(load)],
            Self::Pieces { .. } => filter::both_ways(Id::Batch, &BatchMethod::OF_PIECES),
            Self::Rows { .. } => filter::both_ways(Id::Batch, &BatchMethod::OF_ROWS),
            Self::Latency { .. } => filter::ids_of(Suite::Latency),
            Self::Queued { .. } => Route::ALL.map(Id::Queued).into(),
        }
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Copy { bytes, .. } | Self::Latency { bytes } | Self::Queued { bytes } => {
                write!(f, "copying {}", format_len(bytes))
            }
            Self::Pin { bytes } => write!(f, "pinning {}", format_len(bytes)),
            Self::Stall { bytes } => write!(f, "pinning {} beside kernels", format_len(bytes)),
            Self::Lease { bytes, .. } => write!(f, "leasing {}", format_len(bytes)),
            Self::Replace => f.write_str("replacing small leases"),
            Self::Overhead => f.write_str("replacing leases of mixed sizes"),
            Self::Stage { bytes, .. } => write!(f, "staging {}", format_len(bytes)),
            Self::Pieces { bytes, .. } => write!(f, "copying pieces of {}", format_len(bytes)),
            Self::Rows { bytes, .. } => write!(f, "copying rows of {}", format_len(bytes)),
            Self::Gather => f.write_str("gathering pieces"),
            Self::Load { bytes, .. } => write!(f, "loading a checkpoint of {}", format_len(bytes)),
        }
    }
}

/// What one pool reserves so that each of `threads` can hold a lease of `bytes`.
///
/// A pool rounds a lease up to a size class, for which an eighth and a page are allowed here.
pub(crate) fn pool_reserve(bytes: usize, threads: usize) -> usize {
    ((bytes + bytes / 8 + 4 * KIB) * threads).next_multiple_of(2 * MIB)
}

/// The bytes that a suite holds at once.
struct Needs {
    pinned: usize,
    /// Pinned, pageable and cached together.
    host: usize,
    device: usize,
}

impl Plan {
    /// Refuses options that a host with `available` bytes cannot serve.
    pub fn new(args: &Args, available: u64) -> anyhow::Result<Self> {
        let mut suites = Suite::value_variants().to_vec();
        suites.retain(|suite| args.suites.is_empty() || args.suites.contains(suite));
        let filter = Filter::new(args, &suites)?;
        let is_named = !args.suites.is_empty() || !args.only.is_empty();
        suites.retain(|&suite| filter.wants_any(filter::ids_of(suite)));
        let wants_latency = suites.contains(&Suite::Latency);
        suites.retain(|&suite| match suite {
            // `load` writes a file of gigabytes, and for `batch` a size means another thing.
            Suite::Load | Suite::Batch => is_named,
            Suite::Latency => args.size.is_none_or(|size| size <= LONGEST_LATENCY),
            _ => true,
        });
        if suites.is_empty() {
            let fix = match wants_latency {
                true => format!(
                    "give latency a --size of at most {}",
                    format_len(LONGEST_LATENCY)
                ),
                false => "check --only and --skip".into(),
            };
            return Err(Exit::Usage.because(format_args!(
                "these options leave nothing to measure; {fix}"
            )));
        }
        if suites.contains(&Suite::Pin) {
            suites.retain(|&suite| suite != Suite::Stall);
        }
        let plan = Self {
            suites,
            filter,
            size: args.size,
            threads: args.threads,
            budget: args.max_pinned.unwrap_or(pin_budget(available) as usize),
            queued: None,
            file: args.file()?.map(CheckpointFile::open).transpose()?,
        };
        let least = format_len(SMALLEST_BUDGET);
        match args.max_pinned {
            Some(bytes) if bytes < SMALLEST_BUDGET => {
                let message = format!("--max-pinned must be at least {least}");
                return Err(Exit::Usage.because(message));
            }
            Some(bytes) => fit_host("--max-pinned", bytes, bytes, available)?,
            None if plan.budget < SMALLEST_BUDGET => anyhow::bail!(
                "only {} of memory is available, and bench needs four times {least}; free some",
                format_size(available)
            ),
            None => {}
        }
        if let Some(size) = plan.size {
            fit_host("--size", size, plan.most(size, |n| n.host), available)?;
            let pinned = plan.most(size, |needs| needs.pinned);
            if args.max_pinned.is_some_and(|most| pinned > most) {
                return Err(Exit::Usage.because(format_args!(
                    "--size {} pins {} at once; lower it or raise --max-pinned",
                    format_len(size),
                    format_len(pinned)
                )));
            }
        }
        Ok(plan)
    }

    /// A plan for `bandwidth-test`, which needs no more memory than `bench copy` does.
    pub fn queued(queued: QueuedCopies, available: u64) -> anyhow::Result<Self> {
        let size = queued.sizes.last().copied().unwrap_or(0);
        let plan = Self {
            suites: vec![Suite::Copy],
            filter: Filter::default(),
            size: Some(size),
            threads: None,
            budget: pin_budget(available) as usize,
            queued: Some(queued),
            file: None,
        };
        fit_host("a size of", size, plan.most(size, |n| n.host), available)?;
        Ok(plan)
    }

    /// A bound on the largest buffer.
    pub fn largest(&self) -> usize {
        self.size.unwrap_or(self.budget)
    }

    /// The most that the stager may pin.
    pub fn stager_bytes(&self) -> usize {
        STAGER.min(self.budget / 4)
    }

    fn needs(&self, suite: Suite, size: usize) -> Needs {
        let readback = size.min(READBACK);
        let (pinned, unpinned, device) = match suite {
            Suite::Copy => (2 * size + readback, 0, 2 * size),
            Suite::Pin | Suite::Stall => (size, 0, 0),
            // pinmem's pool and the driver's are alive together.
            Suite::Pool => (2 * pool_reserve(size, 1), 0, 0),
            Suite::Stage => (size + readback + self.stager_bytes(), 2 * size, 2 * size),
            Suite::Batch => (size, 0, size),
            Suite::Latency => (size + readback, size, 2 * size),
            Suite::Load if self.file.is_some() => (self.stager_bytes(), 0, 0),
            Suite::Load => (self.stager_bytes(), size, size),
        };
        Needs {
            pinned,
            host: pinned + unpinned,
            device,
        }
    }

    fn most(&self, size: usize, of: impl Fn(Needs) -> usize) -> usize {
        let each = self.suites.iter().map(|&suite| of(self.needs(suite, size)));
        each.max().unwrap_or(0)
    }

    /// The steps of each suite, on a GPU with `free` bytes.
    pub fn steps(&self, free: usize) -> anyhow::Result<Vec<Vec<Step>>> {
        if let Some(size) = self.size {
            fit_device(size, self.most(size, |needs| needs.device), free)?;
        }
        if let Some(QueuedCopies { sizes, .. }) = &self.queued {
            return Ok(vec![
                sizes.iter().map(|&bytes| Step::Queued { bytes }).collect(),
            ]);
        }
        let wanted = |&suite| {
            let mut steps = self.steps_of(suite, free);
            steps.retain(|step| self.filter.wants_any(step.ids()));
            steps
        };
        Ok(self.suites.iter().map(wanted).collect())
    }

    fn steps_of(&self, suite: Suite, free: usize) -> Vec<Step> {
        let sizes = |sweep: &[usize]| self.sizes(suite, sweep, free);
        match suite {
            Suite::Copy => {
                let sizes = sizes(&std::array::from_fn::<_, 10, _>(|i| (4 * KIB) << (2 * i)));
                // CPU access is measured at one size. 256 MiB is too large for the CPU's caches and
                // still quick on one thread, so it is the largest size up to that.
                let for_cpu = sizes.iter().rfind(|&&bytes| bytes <= 256 * MIB);
                let step = |&bytes| Step::Copy {
                    bytes,
                    cpu: for_cpu.is_none_or(|&size| size == bytes),
                };
                sizes.iter().map(step).collect()
            }
            Suite::Pin => {
                let sizes = sizes(&[4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB, GIB, 4 * GIB]);
                let steps = sizes.into_iter().map(|bytes| Step::Pin { bytes });
                steps.chain(self.steps_of(Suite::Stall, free)).collect()
            }
            Suite::Stall => {
                // The stall grows evenly with the size, so one size that is quick to pin shows it.
                let largest = sizes(&[4 * KIB, GIB]).pop();
                Vec::from_iter(largest.map(|bytes| Step::Stall { bytes }))
            }
            Suite::Pool => {
                let bytes = self.size.unwrap_or(MIB);
                let counts = self.threads.map_or(vec![1, 8], |count| vec![count]);
                let leases = counts.iter().map(|&threads| Step::Lease { bytes, threads });
                leases.chain([Step::Replace, Step::Overhead]).collect()
            }
            Suite::Stage => {
                let sizes = sizes(
                    &[4, 64, 512, 1 << 10, 4 << 10, 16 << 10, 128 << 10, 1 << 20].map(|n| n * KIB),
                );
                let step = |&bytes| Step::Stage {
                    bytes,
                    file: sizes.last() == Some(&bytes),
                };
                sizes.iter().map(step).chain([Step::Gather]).collect()
            }
            Suite::Batch => {
                // pinmem pins tables for its kernel too, so the buffer takes half of the budget.
                let room = GIB.min(self.budget / 2).min(free / 2).max(8 * KIB);
                let buffer = (1 << room.ilog2()).max(self.size.unwrap_or(0));
                let mut sweep = vec![512, 4 * KIB, 16 * KIB, 128 * KIB, 512 * KIB, 2 * MIB];
                sweep.retain(|&bytes| bytes <= buffer / 4);
                let sizes = self.size.map_or(sweep, |size| vec![size]).into_iter();
                let bytes = self.size.unwrap_or(2 * KIB);
                let steps = sizes.map(|bytes| Step::Pieces { bytes, buffer });
                steps.chain([Step::Rows { bytes, buffer }]).collect()
            }
            Suite::Latency => {
                let sizes = sizes(&[4, 64, 512, 4 * KIB]).into_iter();
                sizes.map(|bytes| Step::Latency { bytes }).collect()
            }
            Suite::Load => {
                if let Some(CheckpointFile { bytes, .. }) = self.file {
                    return vec![Step::Load {
                        load: Load::Checkpoint,
                        bytes,
                    }];
                }
                let bytes = sizes(&[MIB, CHECKPOINT]).pop().unwrap_or(MIB);
                let step = |load| match load {
                    Load::Host => Step::Load {
                        load,
                        bytes: bytes.min(self.budget - self.stager_bytes()),
                    },
                    _ => Step::Load { load, bytes },
                };
                Load::ALL.map(step).into()
            }
        }
    }

    /// The size asked for, or else `sweep` up to the largest power of two that fits.
    fn sizes(&self, suite: Suite, sweep: &[usize], free: usize) -> Vec<usize> {
        if let Some(size) = self.size {
            return vec![size];
        }
        let fits = |size| {
            let needs = self.needs(suite, size);
            needs.pinned <= self.budget && needs.host <= 2 * self.budget && needs.device <= free / 2
        };
        let mut top = sweep[sweep.len() - 1];
        while top > sweep[0] && !fits(top) {
            top /= 2;
        }
        let smaller = sweep.iter().copied().filter(|&size| size < top);
        smaller.chain([top]).collect()
    }
}

/// Refuses a need that would leave under a sixteenth of the GPU's free memory, since the driver
/// needs some of it too, for instance to map pinned memory.
fn fit_device(size: usize, needed: usize, free: usize) -> anyhow::Result<()> {
    if needed <= free - free / 16 {
        return Ok(());
    }
    Err(Exit::Usage.because(format_args!(
        "a size of {} does not fit: it needs {} of the GPU's memory and some to spare, and {} is \
         free; choose a smaller size",
        format_len(size),
        format_len(needed),
        format_len(free)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn default_steps(available: usize, free: usize) -> (Plan, Vec<Step>) {
        let plan = Plan::new(&Args::default(), available as u64).unwrap();
        let steps = plan.steps(free).unwrap().concat();
        (plan, steps)
    }

    #[test]
    fn a_large_machine_gets_the_full_sweeps() {
        let (plan, steps) = default_steps(128 * GIB, 78 * GIB);
        assert_eq!((plan.budget, plan.stager_bytes()), (4 * GIB, STAGER));
        for step in [
            Step::Copy {
                bytes: GIB,
                cpu: false,
            },
            Step::Copy {
                bytes: 256 * MIB,
                cpu: true,
            },
            Step::Pin { bytes: 4 * GIB },
            Step::Stall { bytes: GIB },
            Step::Lease {
                bytes: MIB,
                threads: 8,
            },
            Step::Stage {
                bytes: GIB,
                file: true,
            },
        ] {
            assert!(steps.contains(&step), "{step:?}");
        }
    }

    #[test]
    fn a_default_run_fits_any_machine() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let available = 2f64.powf(27.0 + rng.f64() * 13.0) as usize;
            let free = 2f64.powf(20.0 + rng.f64() * 17.0) as usize;
            let (plan, steps) = default_steps(available, free);
            for step in steps {
                let needs = match step {
                    Step::Copy { bytes, .. } => plan.needs(Suite::Copy, bytes),
                    Step::Pin { bytes } | Step::Stall { bytes } => plan.needs(Suite::Pin, bytes),
                    Step::Stage { bytes, .. } => plan.needs(Suite::Stage, bytes),
                    _ => continue,
                };
                assert!(needs.pinned <= (available / 4).min(4 * GIB), "{step}");
                assert!(
                    needs.host <= available / 2 && needs.device <= free,
                    "{step}"
                );
            }
        }
    }
}
