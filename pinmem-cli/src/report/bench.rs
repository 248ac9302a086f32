//! What `bench` and `bandwidth-test` measured.

use serde::{Deserialize, Serialize};

use super::id::{Id, Unit, as_text};
use super::probe::Link;
use super::statistics::{median, quantile};

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Report {
    pub devices: Vec<Gpu>,
    pub results: Vec<Measurement>,
    pub ratios: Vec<Ratio>,
    pub skipped: Vec<Skipped>,
    /// A message for each measurement or data check that failed. Those have no result.
    pub failures: Vec<String>,
}

impl Report {
    /// The results with this id on one GPU, in the order measured.
    pub fn series(&self, device: u32, id: Id) -> impl Iterator<Item = &Measurement> {
        let results = self.results.iter();
        results.filter(move |m| m.device == device && m.id == id)
    }

    pub fn find(&self, device: u32, id: Id, bytes: u64) -> Option<&Measurement> {
        self.series(device, id).find(|m| m.bytes == bytes)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Gpu {
    pub index: u32,
    pub name: String,
    pub uuid: Option<String>,
    pub driver_version: String,
    /// An idle link slows down, so this is read just after copying.
    pub pcie: Option<Link>,
    /// The parent works this out, so it is not read from the child.
    #[serde(skip_deserializing)]
    pub summary: Summary,
}

/// What the figures mean. A field is `None` where the run lacks the results for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Summary {
    /// What the link can carry in one direction, packet headers included.
    pub link_gb_per_s: Option<f64>,
    /// The fastest pinned copy in either direction.
    pub peak_gb_per_s: Option<f64>,
    pub link_share: Option<f64>,
    /// From this size on, every pinned upload was clearly faster than the pageable one.
    pub pinning_pays_from_bytes: Option<u64>,
    pub repayment: Vec<Repayment>,
}

/// How many uploads save the time that it takes to pin and release a buffer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Repayment {
    /// The id of the pinning result.
    #[serde(serialize_with = "as_text")]
    pub id: Id,
    pub bytes: u64,
    pub copies: u64,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Measurement {
    #[serde(serialize_with = "as_text")]
    pub id: Id,
    pub device: u32,
    pub bytes: u64,
    pub threads: usize,
    #[serde(serialize_with = "as_text")]
    pub unit: Unit,
    pub median: f64,
    /// The interquartile range over the median.
    pub spread: f64,
    /// In the order taken.
    pub samples: Vec<f64>,
}

impl Measurement {
    /// Summarises `samples`, which are positive and at least one.
    pub fn new(id: Id, device: u32, bytes: usize, threads: usize, samples: Vec<f64>) -> Self {
        let middle = median(&samples);
        Self {
            id,
            device,
            bytes: bytes as u64,
            threads,
            unit: id.unit(),
            median: middle,
            spread: (quantile(&samples, 0.75) - quantile(&samples, 0.25)) / middle,
            samples,
        }
    }

    /// How many times as fast as `baseline`, which has the same unit.
    pub fn speed_over(&self, baseline: &Self) -> f64 {
        match self.unit {
            Unit::GbPerSecond => self.median / baseline.median,
            _ => baseline.median / self.median,
        }
    }
}

/// The speed of a result over that of its baseline: above 1 is faster.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Ratio {
    #[serde(serialize_with = "as_text")]
    pub id: Id,
    #[serde(serialize_with = "as_text")]
    pub baseline: Id,
    pub device: u32,
    pub bytes: u64,
    pub threads: usize,
    pub ratio: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Skipped {
    pub device: u32,
    #[serde(serialize_with = "as_text")]
    pub id: Id,
    pub reason: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_and_spread_ignore_an_outlier_and_keep_the_order() {
        let of = |samples: &[f64]| Measurement::new(Id::Pool, 0, 1, 1, samples.to_vec());
        let odd = of(&[900.0, 10.0, 9.0, 11.0, 8.0]);
        assert_eq!((odd.median, odd.spread, odd.samples[0]), (10.0, 0.2, 900.0));
        assert_eq!(of(&[4.0, 1.0, 2.0, 3.0]).median, 2.5);
        assert_eq!((of(&[7.0]).median, of(&[7.0]).spread), (7.0, 0.0));
    }
}
