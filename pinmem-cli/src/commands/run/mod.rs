//! `run`: starts a program with our library in front of the driver, and reads what that counted.

mod counts;
mod folder;
mod library;

use std::env;
use std::io::ErrorKind;
use std::process::{Command, ExitStatus};

use self::folder::Folder;
use crate::args::{run::Args, selection::Selection};
use crate::exit::{Exit, no_gpu};
use crate::os::supervise;
use crate::report::run::Report;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

pub(crate) fn measure(args: &Args, selection: &Selection) -> anyhow::Result<(Report, ExitStatus)> {
    let search = env::var_os(LIBRARY_PATH).filter(|search| !search.is_empty());
    let library = library::ours()?;
    // A program may well run without a GPU, so a missing driver is only reported, unless it was named.
    let driver = library::driver(search.as_deref());
    if let (Err(why), Some(_)) = (&driver, &selection.driver) {
        return Err(no_gpu(why));
    }
    // From here on, no signal can end this process with the folder still there.
    let inherited = supervise::Inherited::block_signals();
    let folder = Folder::create(args.observe)?;

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    if let Ok(driver) = &driver {
        folder.link(&library, driver)?;
        let mut first = folder.path().as_os_str().to_owned();
        first.extend(
            search
                .iter()
                .flat_map(|rest| [":".as_ref(), rest.as_os_str()]),
        );
        // With that variable, a program on cuda-sys would open the driver by its path and miss us.
        command
            .env(LIBRARY_PATH, first)
            .env_remove("CUDA_SYS_DRIVER_LIB");
    }
    let status = supervise::run(command, inherited, folder.path()).map_err(|error| {
        let exit = match error.kind() {
            ErrorKind::NotFound => Exit::NotFound,
            _ => Exit::CannotStart,
        };
        exit.because(format_args!("cannot start {:?}: {error}", args.command[0]))
    })?;
    let report = counts::report(folder.ledger(), args.observe, driver.err());
    Ok((report, status))
}
