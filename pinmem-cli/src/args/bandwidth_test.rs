//! The options of `bandwidth-test`, which are those of NVIDIA's former sample.

use super::values::parse_size;
use crate::exit::Exit;
use crate::report::bandwidth_test::{Memory, Mode, Units};
use crate::report::id::{MemoryKind, Route};

pub(crate) const EXAMPLES: &str = "\
Examples:
  pinmem-cli bandwidth-test --device=all --csv
  pinmem-cli bandwidth-test --memory=pageable --htod
  pinmem-cli bandwidth-test --mode=range --start=1M --end=8M --increment=1M";

/// A range with more sizes than this is taken for a mistake in `--increment`.
const MOST_SIZES: usize = 10_000;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The kind of host memory
    #[arg(long, value_enum, ignore_case = true, default_value = "pinned")]
    pub memory: Memory,
    /// Which sizes to copy
    #[arg(long, value_enum, ignore_case = true, default_value = "quick")]
    pub mode: Mode,
    /// The first size in range mode
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    start: Option<usize>,
    /// The most to copy in range mode
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    end: Option<usize>,
    /// The step between sizes in range mode
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    increment: Option<usize>,
    /// Copy from host to device [default: all three directions]
    #[arg(long)]
    htod: bool,
    /// Copy from device to host
    #[arg(long)]
    dtoh: bool,
    /// Copy within the device
    #[arg(long)]
    dtod: bool,
    /// Make the pinned memory write-combined
    #[arg(long)]
    wc: bool,
    /// Time with the host's clock in place of the GPU's
    #[arg(long)]
    pub cputiming: bool,
    /// Which version of the sample to follow, in its figures and its sizes
    #[arg(long, value_enum, ignore_case = true, default_value = "GB/s")]
    #[arg(env = "PINMEM_BANDWIDTH_UNITS", hide_env_values = true)]
    pub units: Units,
    /// Print a line of comma-separated fields for each result
    #[arg(long, conflicts_with_all = ["json", "format"])]
    pub csv: bool,
}

impl Args {
    /// A note for each option that was given and has no effect.
    pub fn ignored(&self) -> impl Iterator<Item = &'static str> {
        let combined = self.wc && self.memory == Memory::Pageable;
        let range =
            self.mode != Mode::Range && self.start.or(self.end).or(self.increment).is_some();
        let notes = [
            combined.then_some("--wc is ignored, since pageable memory cannot be write-combined"),
            range.then_some("--start, --end and --increment are ignored without --mode=range"),
        ];
        notes.into_iter().flatten()
    }

    pub fn kind(&self) -> MemoryKind {
        match self.memory {
            Memory::Pinned if self.wc => MemoryKind::WriteCombined,
            Memory::Pinned => MemoryKind::Pinned,
            Memory::Pageable => MemoryKind::Pageable,
        }
    }

    pub fn routes(&self) -> Vec<Route> {
        let asked = [self.htod, self.dtoh, self.dtod];
        let mut routes = Route::ALL.to_vec();
        routes.retain(|&route| asked[route as usize] || asked == [false; 3]);
        routes
    }

    /// The sizes to copy, in rising order.
    pub fn sizes(&self) -> anyhow::Result<Vec<usize>> {
        let usage = |message: &str| Err(Exit::Usage.because(message));
        match (self.mode, self.start, self.end, self.increment) {
            (Mode::Quick, ..) => Ok(vec![32 * self.units.kilo().pow(2)]),
            (Mode::Shmoo, ..) => Ok(shmoo(self.units)),
            (_, Some(start), Some(end), _) if start > end => usage("--start is greater than --end"),
            (_, Some(start), Some(end), Some(step)) if (end - start) / step >= MOST_SIZES => {
                usage("that range has more than 10,000 sizes; raise --increment")
            }
            (_, Some(start), Some(end), Some(step)) => Ok((start..=end).step_by(step).collect()),
            _ => usage("--mode=range needs --start, --end and --increment"),
        }
    }
}

/// The 81 sizes that the sample copies in shmoo mode.
fn shmoo(units: Units) -> Vec<usize> {
    let (kilo, mega) = (units.kilo(), units.kilo().pow(2));
    let steps_and_ends = [
        (kilo, 20 * kilo),
        (2 * kilo, 50 * kilo),
        (10 * kilo, 100 * kilo),
        (100 * kilo, mega),
        (mega, 16 * mega),
        (2 * mega, 32 * mega),
        (4 * mega, 64 * mega + 1),
    ];
    let next = |&size: &usize| Some(size + steps_and_ends.iter().find(|(_, end)| size < *end)?.0);
    std::iter::successors(Some(kilo), next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shmoo_has_the_sizes_that_scripts_know() {
        let sizes = shmoo(Units::Gigabytes);
        assert_eq!((sizes.len(), sizes[0], sizes[80]), (81, 1000, 68_000_000));
        assert_eq!(sizes[19..21], [20_000, 22_000]);
        assert!(sizes.is_sorted() && sizes.contains(&32_000_000));
        let older = shmoo(Units::Mebibytes);
        assert_eq!((older.len(), older[0], older[80]), (81, 1024, 67_186_688));
        assert_eq!(older[48..51], [1_024_000, 1_126_400, 2_174_976]);
    }
}
