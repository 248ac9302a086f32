//! Links the library so that it stands in for the driver, and depends on it under another name.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

/// The same as `DRIVER_LINK` in the library.
const DRIVER_LINK: &str = "libpinmem-driver.so";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| env::var(name).map_err(io::Error::other);
    if variable("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    // A linker records a dependency only on a file that it can read, so it is given an empty library
    // of that name. Where there is no linker for the target this fails, as linking ours will, but
    // `cargo check` must still work. So the status is ignored.
    let empty = Path::new(&variable("OUT_DIR")?).join(DRIVER_LINK);
    Command::new(variable("RUSTC")?)
        .args(["-", "--crate-type=cdylib", "--target", &variable("TARGET")?])
        .arg(format!("-Clink-arg=-Wl,-soname,{DRIVER_LINK}"))
        .args(variable("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(&empty)
        .stdin(Stdio::null())
        .status()?;
    for argument in [
        "-Wl,-soname,libcuda.so.1",
        // The addresses that it takes of its functions are its own, whoever else has their names.
        "-Wl,-Bsymbolic",
        // Its threads outlive a `dlclose`.
        "-Wl,-z,nodelete",
        // These two are in `loading.rs`.
        "-Wl,-init,pinmem_at_load",
        "-Wl,--wrap=__cxa_thread_atexit_impl",
        "-Wl,--no-as-needed",
        &empty.to_string_lossy(),
    ] {
        println!("cargo::rustc-link-arg={argument}");
    }
    Ok(())
}
