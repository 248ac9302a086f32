//! What `compare` found.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::probe::RejectedRuntime;

#[derive(Debug, Serialize)]
pub(crate) struct Comparison {
    /// The driver first, then the runtimes, oldest first.
    pub columns: Vec<Column>,
    pub unusable_runtimes: Vec<RejectedRuntime>,
    pub devices: Vec<Device>,
    pub cases: Vec<Case>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Column {
    /// The key in each case's `outcomes`.
    pub name: String,
    pub path: String,
    pub version: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Device {
    pub index: u32,
    pub name: String,
    pub uuid: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Case {
    pub id: &'static str,
    pub device: u32,
    pub title: &'static str,
    #[serde(serialize_with = "as_object")]
    pub outcomes: Vec<(String, Outcome)>,
    pub differs: bool,
    /// Whether every column gave an answer.
    pub complete: bool,
    /// Set when the case differs.
    pub meaning: Option<&'static str>,
    pub measurements: Vec<Measurement>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Measurement {
    pub name: String,
    pub column: String,
    pub unit: String,
    pub median: f64,
    pub samples: Vec<f64>,
}

/// How one case went in one column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Answer(String),
    Crashed(String),
    TimedOut(Duration),
    /// The case needs a feature that this machine lacks.
    Unsupported(String),
    /// Something went wrong before the call in question.
    NotRun(String),
}

impl Outcome {
    /// Whether the call in question was made. Only then can the outcome be compared with another.
    pub fn is_comparable(&self) -> bool {
        !matches!(self, Self::Unsupported(_) | Self::NotRun(_))
    }

    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Answer(_) | Self::Unsupported(_))
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answer(answer) => f.write_str(answer),
            Self::Crashed(how) => write!(f, "crashed: {how}"),
            Self::TimedOut(limit) => write!(f, "timed out: no answer in {} s", limit.as_secs_f32()),
            Self::Unsupported(why) | Self::NotRun(why) => write!(f, "not run: {why}"),
        }
    }
}

fn as_object<S: Serializer>(outcomes: &[(String, Outcome)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(
        outcomes
            .iter()
            .map(|(column, outcome)| (column, outcome.to_string())),
    )
}
