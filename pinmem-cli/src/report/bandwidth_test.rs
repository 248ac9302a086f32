//! What `bandwidth-test` was asked, beside what it measured.

use serde::Serialize;

use super::bench::Report;

#[derive(Debug, Serialize)]
pub(crate) struct BandwidthTest {
    pub mode: Mode,
    pub memory: Memory,
    pub write_combined: bool,
    /// How the text and CSV forms give a bandwidth. The results themselves are always in GB/s.
    #[serde(skip)]
    pub units: Units,
    /// `--device=all` was given.
    #[serde(skip)]
    pub all_devices: bool,
    /// Every copy was made, and delivered the right bytes.
    pub passed: bool,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// 32,000,000 bytes
    Quick,
    /// From --start to --end
    Range,
    /// 81 sizes from 1,000 to 68,000,000 bytes
    Shmoo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Memory {
    Pageable,
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Units {
    /// The later sample: GB is 10^9 bytes, and sizes count in 1000s
    #[value(name = "GB/s")]
    Gigabytes,
    /// The earlier sample: MB is 2^20 bytes, and sizes count in 1024s
    #[value(name = "MB/s")]
    Mebibytes,
}

impl Units {
    /// The bytes in a kilobyte, for the sizes of quick and shmoo mode.
    pub fn kilo(self) -> usize {
        match self {
            Self::Gigabytes => 1000,
            Self::Mebibytes => 1024,
        }
    }

    /// The unit's symbol, and how many of the unit make one GB/s.
    pub fn symbol_and_scale(self) -> (&'static str, f64) {
        match self {
            Self::Gigabytes => ("GB/s", 1.0),
            Self::Mebibytes => ("MB/s", 1e9 / f64::from(1 << 20)),
        }
    }
}
