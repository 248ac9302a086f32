//! The counters and settings that `run` and all processes under it share, in a mapped file.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::process::{Pid, getpid, test_kill_process};

/// The file's name. It has the version, since the layout is this build's.
pub const FILE_NAME: &str = concat!("pinmem-ledger-", env!("CARGO_PKG_VERSION"));

/// A pageable copy below this size is left to the driver, which is then as fast as a stager.
pub const LARGE_COPY: usize = 1 << 20;

/// How many processes have counters to themselves. Any more share the first one's.
const ROWS: usize = 128;

/// What is counted. Only calls that succeed are.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Memory was allocated as pinned, or registered.
    Pinned,
    /// Those of `Pinned` that took the tuned path.
    Tuned,
    /// Pinned memory was freed or unregistered. Its bytes are not known.
    Released,
    /// A copy of pinned memory. It is not timed, since most return before they end.
    PinnedCopy(Direction),
    /// A copy of pageable memory.
    PageableCopy(Direction),
    /// Those of `PageableCopy` that went through a stager.
    Staged(Direction),
    /// Those of `PageableCopy` that were below [`LARGE_COPY`].
    Small,
    /// Those of `PageableCopy` that were asked for as asynchronous.
    Blocked,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the GPU.
    Upload,
    /// From the GPU.
    Download,
}

impl Kind {
    const COUNT: usize = 11;

    fn index(self) -> usize {
        match self {
            Self::Pinned => 0,
            Self::Tuned => 1,
            Self::Released => 2,
            Self::Small => 3,
            Self::Blocked => 4,
            Self::PinnedCopy(direction) => 5 + direction as usize,
            Self::PageableCopy(direction) => 7 + direction as usize,
            Self::Staged(direction) => 9 + direction as usize,
        }
    }
}

/// The sum of one kind of call.
#[derive(Clone, Copy, Debug)]
pub struct Total {
    /// How many there were.
    pub calls: u64,
    /// Their bytes.
    pub bytes: u64,
    /// How long they kept their threads.
    pub time: Duration,
}

/// Calls, bytes and nanoseconds of each kind. Rows lie in different cache lines, so that ranks that
/// make many small copies do not slow each other.
#[repr(C, align(128))]
struct Row([[AtomicU64; 3]; Kind::COUNT]);

#[repr(C)]
struct Contents {
    observes: AtomicU32,
    cores: AtomicU32,
    processes: AtomicU32,
    /// The process that has each row, or zero. A row outlives its process, and the next one adds to it.
    ranks: [AtomicI32; ROWS],
    rows: [Row; ROWS],
}

/// One process's mapping of the file.
#[derive(Debug)]
pub struct Ledger(MmapRaw);

impl Ledger {
    /// Makes a ledger of an empty file, for processes that have `cores` between them.
    ///
    /// # Errors
    /// If the file cannot be written or mapped.
    pub fn create(mut file: &File, observes: bool, cores: usize) -> io::Result<Self> {
        // A hole in the file would be filled by a store, which gives `SIGBUS` on a full disk.
        file.write_all(&vec![0; size_of::<Contents>()])?;
        let ledger = Self::open(file)?;
        ledger.contents().observes.store(observes.into(), Relaxed);
        ledger.contents().cores.store(cores as u32, Relaxed);
        Ok(ledger)
    }

    pub(crate) fn open(file: &File) -> io::Result<Self> {
        match MmapRaw::map_raw(file)? {
            map if map.len() == size_of::<Contents>() => Ok(Self(map)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn contents(&self) -> &Contents {
        // SAFETY: the mapping has that size and starts on a page. It is all atomics, for which any
        // bits are valid, and which every process uses as such.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Whether calls are only to be counted.
    pub(crate) fn observes(&self) -> bool {
        self.contents().observes.load(Relaxed) != 0
    }

    /// How many processes have called a hook.
    pub fn processes(&self) -> u32 {
        self.contents().processes.load(Relaxed)
    }

    pub(crate) fn count_process(&self) {
        self.contents().processes.fetch_add(1, Relaxed);
    }

    /// Counts this process among those that share the cores, and gives it a row.
    pub(crate) fn join(&self) -> usize {
        self.living_ranks();
        let pid = getpid().as_raw_nonzero().get();
        let take = |rank: &AtomicI32| rank.compare_exchange(0, pid, Relaxed, Relaxed).is_ok();
        self.contents().ranks.iter().position(take).unwrap_or(0)
    }

    /// One rank's share of the cores.
    pub(crate) fn cores_per_rank(&self) -> usize {
        self.contents().cores.load(Relaxed) as usize / self.living_ranks().max(1)
    }

    /// A process that is killed cannot give up its row, so the others look for that.
    fn living_ranks(&self) -> usize {
        let lives = |rank: &&AtomicI32| {
            let raw = rank.load(Relaxed);
            let lives = Pid::from_raw(raw.max(0)).is_some_and(|pid| test_kill_process(pid).is_ok());
            if raw != 0 && !lives {
                let _ = rank.compare_exchange(raw, 0, Relaxed, Relaxed);
            }
            lives
        };
        self.contents().ranks.iter().filter(lives).count()
    }

    pub(crate) fn add(&self, row: usize, kind: Kind, bytes: usize, time: Duration) {
        let counters = &self.contents().rows[row].0[kind.index()];
        for (counter, more) in counters
            .iter()
            .zip([1, bytes as u64, time.as_nanos() as u64])
        {
            if more > 0 {
                counter.fetch_add(more, Relaxed);
            }
        }
    }

    /// The sum over all processes so far.
    pub fn total(&self, kind: Kind) -> Total {
        let [calls, bytes, nanos] = [0, 1, 2].map(|column| {
            let rows = self.contents().rows.iter();
            rows.map(|row| row.0[kind.index()][column].load(Relaxed))
                .fold(0, u64::saturating_add)
        });
        let time = Duration::from_nanos(nanos);
        Total { calls, bytes, time }
    }
}
