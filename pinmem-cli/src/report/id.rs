//! The ids of `bench`'s results. Their text, such as `copy/h2d/pinned`, is spelled only here.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize, Serializer};

/// What a result measures. `docs/bench.md` describes each.
///
/// Its derived serde form is for child processes only. A report writes it with [`as_text`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Id {
    Copy(Direction, MemoryKind),
    /// A pinned copy through one of pinmem's asynchronous calls.
    Styled(Direction, Style),
    CopyBoth(MemoryKind),
    CpuRead(MemoryKind),
    CpuWrite(MemoryKind),
    Pin(PinMethod),
    Release(PinMethod),
    /// The longest that another thread's kernel is held up while a buffer is pinned and released.
    Stall,
    StallInPieces,
    Pool,
    DriverPool,
    /// Replacing any one of so many live leases.
    Replace(usize),
    /// Replacing one of a fixed few among so many live leases.
    ReplaceRecent(usize),
    PoolOverhead,
    Stage(Direction),
    /// The plain copy that a staged one is compared with.
    Unstaged(Direction, MemoryKind),
    StageFile,
    Gather,
    GatherEach,
    Load(Load),
    Batch(Direction, BatchMethod),
    /// The time of one small copy, or for [`MemoryKind::ZeroCopy`] of the kernel that moves it.
    Latency(Direction, MemoryKind),
    /// The time of that kernel when it moves nothing.
    KernelLatency,
    Queued(Route),
    /// Only for the list of what was skipped: every copy of this kind.
    AnyCopy(MemoryKind),
    /// Only for the list of what was skipped: every count of live leases.
    AnyReplace,
}

/// The two counts of live leases that [`Id::Replace`] and [`Id::ReplaceRecent`] are measured at.
pub(crate) const LIVE_LEASES: [usize; 2] = [10_000, 100_000];

impl Id {
    pub fn unit(self) -> Unit {
        match self {
            Self::Pin(_) | Self::Release(_) | Self::Stall | Self::StallInPieces => {
                Unit::Milliseconds
            }
            Self::Pool | Self::DriverPool => Unit::Nanoseconds,
            Self::Replace(_) | Self::ReplaceRecent(_) => Unit::Nanoseconds,
            Self::Latency(..) | Self::KernelLatency => Unit::Microseconds,
            Self::PoolOverhead => Unit::Times,
            _ => Unit::GbPerSecond,
        }
    }
}

impl Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Copy(way, kind) => write!(f, "copy/{}/{}", way.name(), kind.name()),
            Self::Styled(way, style) => write!(f, "copy/{}/{}", way.name(), style.name()),
            Self::CopyBoth(kind) => write!(f, "copy/both/{}", kind.name()),
            Self::CpuRead(kind) => write!(f, "copy/cpu-read/{}", kind.name()),
            Self::CpuWrite(kind) => write!(f, "copy/cpu-write/{}", kind.name()),
            Self::Pin(method) => write!(f, "pin/{}", method.name()),
            Self::Release(method) => write!(f, "pin/release/{}", method.name()),
            Self::Stall => f.write_str("pin/stall/pinmem"),
            Self::StallInPieces => f.write_str("pin/stall/pieces"),
            Self::Pool => f.write_str("pool/pinmem"),
            Self::DriverPool => f.write_str("pool/cuMemPool"),
            Self::Replace(live) => write!(f, "pool/replace/{live}"),
            Self::ReplaceRecent(live) => write!(f, "pool/recent/{live}"),
            Self::PoolOverhead => f.write_str("pool/overhead"),
            Self::Stage(way) => write!(f, "stage/{}", way.name()),
            Self::Unstaged(way, kind) => write!(f, "stage/{}/{}", way.name(), kind.name()),
            Self::StageFile => f.write_str("stage/file"),
            Self::Gather => f.write_str("stage/gather"),
            Self::GatherEach => f.write_str("stage/gather/each"),
            Self::Load(load) => write!(f, "load/{}", load.name()),
            Self::Batch(way, method) => write!(f, "batch/{}{}", way.name(), method.suffix()),
            Self::Latency(way, MemoryKind::ZeroCopy) => write!(f, "latency/{}/mapped", way.name()),
            Self::Latency(way, kind) => write!(f, "latency/{}/{}", way.name(), kind.name()),
            Self::KernelLatency => f.write_str("latency/kernel"),
            Self::Queued(Route::Upload) => f.write_str("queued/h2d"),
            Self::Queued(Route::Download) => f.write_str("queued/d2h"),
            Self::Queued(Route::OnDevice) => f.write_str("queued/d2d"),
            Self::AnyCopy(kind) => write!(f, "copy/*/{}", kind.name()),
            Self::AnyReplace => f.write_str("pool/replace/*"),
        }
    }
}

/// Serializes a field as the text that it displays.
pub(super) fn as_text<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Up, Self::Down];

    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "h2d",
            Self::Down => "d2h",
        }
    }
}

/// The host memory of a copy, and with it the way in which it is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MemoryKind {
    Pageable,
    /// pinmem's default buffer, copied through its safe API.
    Pinned,
    /// From `cuMemHostAlloc`, copied with plain driver calls, as the next three are.
    Raw,
    Registered,
    WriteCombined,
    Managed,
    /// pinmem's default buffer, which a kernel reads or writes in place.
    ZeroCopy,
}

impl MemoryKind {
    /// Those that tables and charts set side by side, in order. `Raw` is only a baseline.
    pub const COMPARED: [Self; 6] = [
        Self::Pinned,
        Self::Pageable,
        Self::Registered,
        Self::WriteCombined,
        Self::Managed,
        Self::ZeroCopy,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Pageable => "pageable",
            Self::Pinned => "pinned",
            Self::Raw => "raw",
            Self::Registered => "registered",
            Self::WriteCombined => "write-combined",
            Self::Managed => "managed",
            Self::ZeroCopy => "zero-copy",
        }
    }
}

/// What is loaded from a checkpoint, and where to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Load {
    Checkpoint,
    /// One tensor-parallel rank's columns of large matrices.
    Columns,
    /// Very many small tensors, as a mixture of experts has.
    Small,
    /// A whole checkpoint into pinned host memory.
    Host,
}

impl Load {
    pub const ALL: [Self; 4] = [Self::Checkpoint, Self::Columns, Self::Small, Self::Host];

    pub fn name(self) -> &'static str {
        match self {
            Self::Checkpoint => "checkpoint",
            Self::Columns => "columns",
            Self::Small => "small",
            Self::Host => "host",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PinMethod {
    Pinmem,
    Driver,
    Runtime,
    /// pinmem's tuned path with huge pages off.
    SmallPages,
    /// Registering a `Vec` whose pages have been touched.
    Register,
}

impl PinMethod {
    pub const ALL: [Self; 5] = [
        Self::Pinmem,
        Self::Driver,
        Self::Runtime,
        Self::SmallPages,
        Self::Register,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Pinmem => "pinmem",
            Self::Driver => "cuMemHostAlloc",
            Self::Runtime => "cudaHostAlloc",
            Self::SmallPages => "small-pages",
            Self::Register => "register",
        }
    }
}

/// How a program starts a transfer and learns of its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Style {
    Owned,
    Scoped,
    Awaited,
    /// Both buffers are lent to the kernel of [`MemoryKind::ZeroCopy`].
    Lent,
}

impl Style {
    pub const OF_COPIES: [Self; 3] = [Self::Owned, Self::Scoped, Self::Awaited];

    pub fn name(self) -> &'static str {
        match self {
            Self::Owned => "owned",
            Self::Scoped => "scoped",
            Self::Awaited => "awaited",
            Self::Lent => "lent",
        }
    }
}

/// A way to move many pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum BatchMethod {
    Pieces,
    /// `cuMemcpyBatchAsync`.
    Driver,
    Loop,
    /// The whole buffer that the pieces lie in, as one copy.
    Contiguous,
    Rows,
    /// `cuMemcpy2DAsync`.
    DriverRows,
}

impl BatchMethod {
    /// pinmem's method, and then its baselines.
    pub const OF_PIECES: [Self; 4] = [Self::Pieces, Self::Driver, Self::Loop, Self::Contiguous];
    pub const OF_ROWS: [Self; 2] = [Self::Rows, Self::DriverRows];

    fn suffix(self) -> &'static str {
        match self {
            Self::Pieces => "",
            Self::Driver => "/driver",
            Self::Loop => "/loop",
            Self::Contiguous => "/contiguous",
            Self::Rows => "/rows",
            Self::DriverRows => "/rows/driver",
        }
    }
}

/// Where a copy of `bandwidth-test` goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Route {
    Upload,
    Download,
    /// From the device's memory to itself. The read and the write both count.
    OnDevice,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::Upload, Self::Download, Self::OnDevice];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    GbPerSecond,
    Milliseconds,
    Microseconds,
    Nanoseconds,
    Times,
}

impl Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GbPerSecond => "GB/s",
            Self::Milliseconds => "ms",
            Self::Microseconds => "us",
            Self::Nanoseconds => "ns",
            Self::Times => "x",
        })
    }
}
