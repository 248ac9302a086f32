//! The options of `bench`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::values::{parse_size, parse_threads};
use crate::exit::Exit;

pub(crate) const EXAMPLES: &str = "\
Examples:
  pinmem-cli bench                        All but batch and load, over a sweep
  pinmem-cli bench copy pin --plot b.svg  Bandwidth and pinning time, drawn too
  pinmem-cli bench stage --size 1G        Staged transfers of one size
  pinmem-cli bench pool --threads 16      The pool under contention
  pinmem-cli bench batch --size 16K       Scattered pieces of one size
  pinmem-cli bench --only copy/h2d        Some results, by their ids
  pinmem-cli bench load --file FILE       Loading a safetensors checkpoint
  pinmem-cli bench pin --json             With raw samples";

#[derive(Debug, Default, clap::Args)]
pub(crate) struct Args {
    /// What to measure [default: all but batch and load]
    #[arg(value_enum, value_name = "SUITE", value_delimiter = ',')]
    pub suites: Vec<Suite>,
    /// Measure this size in place of a sweep (64M is 64 MiB, 64MB is 64,000,000)
    #[arg(long, value_parser = parse_size, allow_hyphen_values = true)]
    pub size: Option<usize>,
    /// Threads that pin, stage, or share the pool [default: pinmem's choice; 1 and 8 for pool]
    #[arg(long, value_name = "N", value_parser = parse_threads, allow_negative_numbers = true)]
    pub threads: Option<usize>,
    /// Pin at most this much at once [default: 4 GiB or a quarter of available memory, or what
    /// --size needs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    pub max_pinned: Option<usize>,
    /// Measure only results whose ids start like this, with * for any one part
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Leave out results whose ids start like this, such as 'copy/*/managed'
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub skip: Vec<String>,
    /// The safetensors file, index of shards or model's folder for load [default: a generated one of 4 GiB]
    #[arg(long)]
    file: Option<PathBuf>,
    /// Also draw bandwidth against size, and pinning time by method
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

impl Args {
    /// The file to draw in, if the suites give something to draw.
    pub fn plot(&self) -> anyhow::Result<Option<&Path>> {
        let is_drawn = |suite| matches!(suite, &Suite::Copy | &Suite::Pin | &Suite::Stage);
        if self.plot.is_some() && !self.suites.is_empty() && !self.suites.iter().any(is_drawn) {
            return Err(Exit::Usage.because("--plot draws copy, pin and stage; add one of those"));
        }
        Ok(self.plot.as_deref())
    }

    /// The checkpoint to load, if a suite loads one.
    pub fn file(&self) -> anyhow::Result<Option<&Path>> {
        if self.file.is_some() && !self.suites.contains(&Suite::Load) {
            return Err(Exit::Usage.because("--file is for the load suite; run `bench load`"));
        }
        Ok(self.file.as_deref())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub(crate) enum Suite {
    /// Bandwidth by kind of memory
    Copy,
    /// Time to pin and release, by method
    Pin,
    /// Time and memory that the pool takes
    Pool,
    /// Ordinary memory and files through the stager
    Stage,
    /// Time for a few bytes to arrive
    Latency,
    /// Scattered pieces and strided rows
    Batch,
    /// A safetensors checkpoint, from the page cache to the GPU
    Load,
    /// How long pinning holds up other threads; a part of `pin`
    Stall,
}
