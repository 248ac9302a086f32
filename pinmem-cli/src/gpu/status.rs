//! The status of a raw CUDA call, and the error that names a call which failed.

use std::fmt::{self, Display};

use cuda_sys::MissingSymbol;
use cuda_sys::driver::CUresult;
use cuda_sys::runtime::cudaError_t;

/// Makes a call like `call!(driver.cuInit(0))`, giving `Result<(), CallError>`.
///
/// pinmem has a macro of this name, which turns a status into its own error with advice. Baselines
/// and `compare` must see the bare status, without pinmem in the way, so they cannot share it.
macro_rules! call {
    ($library:ident $(. $field:ident)+ ($($argument:expr),* $(,)?)) => {
        $crate::gpu::status::check(
            [$(stringify!($field)),+].last().unwrap_or(&""),
            $library$(.$field)+($($argument),*),
        )
    };
}
pub(crate) use call;

/// What a call of either API returned.
///
/// The two APIs give one condition the same number but different names, so only the number is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(pub u32);

impl Status {
    pub const NOT_INITIALIZED: Self = Self(CUresult::CUDA_ERROR_NOT_INITIALIZED.0);
    pub const NO_DEVICE: Self = Self(CUresult::CUDA_ERROR_NO_DEVICE.0);
    pub const NOT_READY: Self = Self(CUresult::CUDA_ERROR_NOT_READY.0);
    pub const NOT_SUPPORTED: Self = Self(CUresult::CUDA_ERROR_NOT_SUPPORTED.0);

    pub fn is_success(self) -> bool {
        self.0 == CUresult::CUDA_SUCCESS.0
    }
}

impl From<CUresult> for Status {
    fn from(code: CUresult) -> Self {
        Self(code.0)
    }
}

impl From<cudaError_t> for Status {
    fn from(code: cudaError_t) -> Self {
        Self(code.0)
    }
}

/// Short words that are the same for both APIs, such as `invalid value (1)`.
impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match CUresult(self.0).name() {
            _ if self.is_success() => return f.write_str("success"),
            None => cudaError_t(self.0).name().unwrap_or("error").into(),
            Some(name) => {
                let name = name.trim_start_matches("CUDA_ERROR_");
                let name = name.trim_start_matches("HOST_MEMORY_");
                name.to_lowercase().replace('_', " ")
            }
        };
        write!(f, "{name} ({})", self.0)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CallError {
    call: &'static str,
    /// `None` if the library lacks the function.
    pub status: Option<Status>,
}

/// Gives the status the name that the call's own API has for it, which is what people search for.
impl Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Status(code)) = self.status else {
            return write!(f, "the library has no {}", self.call);
        };
        let name = match self.call.starts_with("cuda") {
            true => cudaError_t(code).name(),
            false => CUresult(code).name(),
        };
        match name {
            Some(name) => write!(f, "{} gave {name} ({code})", self.call),
            None => write!(f, "{} gave status {code}", self.call),
        }
    }
}

impl std::error::Error for CallError {}

pub(crate) fn check(
    call: &'static str,
    result: Result<impl Into<Status>, MissingSymbol>,
) -> Result<(), CallError> {
    match result.ok().map(Into::into) {
        Some(status) if status.is_success() => Ok(()),
        status => Err(CallError { call, status }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_apis_give_one_condition_one_name() {
        let driver = Status::from(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let runtime = Status::from(cudaError_t::cudaErrorMemoryAllocation);
        assert_eq!(driver.to_string(), "out of memory (2)");
        assert_eq!(runtime.to_string(), "out of memory (2)");
    }

    #[test]
    fn codes_the_driver_lacks_are_still_named() {
        assert_eq!(Status(35).to_string(), "cudaErrorInsufficientDriver (35)");
        assert_eq!(Status(54_321).to_string(), "error (54321)");
    }
}
