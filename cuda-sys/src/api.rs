//! Which of CUDA's two libraries is meant.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Api {
    Driver,
    Runtime,
}

impl Api {
    /// The environment variable that names the library's file.
    pub(crate) fn variable(self) -> &'static str {
        match self {
            Self::Driver => "CUDA_SYS_DRIVER_LIB",
            Self::Runtime => "CUDA_SYS_RUNTIME_LIB",
        }
    }
}
