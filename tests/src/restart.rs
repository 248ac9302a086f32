//! Puts a whole program, such as a doctest, on the simulated library.

use std::{
    env, fs, iter,
    os::unix::{fs::symlink, process::CommandExt},
    process::Command,
};

use crate::library_path;

/// Makes the simulator this program's driver and runtime. Call it first in `main`.
///
/// Libraries are chosen by environment variables, which a running program cannot safely change.
/// So the first call replaces the process with a new run of the same program that has them set,
/// and in that run the call returns. Crates that open `libcuda.so` by name find the simulator too.
///
/// # Panics
/// If the simulated library was not built with the program, or the program cannot be started.
pub fn restart_on_simulator() {
    let library = library_path();
    if env::var_os("CUDA_SYS_DRIVER_LIB").is_some_and(|path| path == library) {
        return;
    }
    let links = library.with_file_name("libcuda-links");
    // Programs that run in parallel race to make the same link, and any of them may win.
    let _ = fs::create_dir(&links).and(symlink("../libcuda_sim.so", links.join("libcuda.so")));
    let search = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search = env::join_paths(iter::once(links).chain(env::split_paths(&search)));
    let error = Command::new(env::current_exe().expect("the path of this program"))
        .args(env::args_os().skip(1))
        .env("CUDA_SYS_DRIVER_LIB", &library)
        .env("CUDA_SYS_RUNTIME_LIB", &library)
        .env("LD_LIBRARY_PATH", search.expect("no colon in a folder"))
        .env_remove("CUDA_VISIBLE_DEVICES")
        .exec();
    panic!("cannot restart on the simulator: {error}");
}
