//! Runs a program so that its signals, its terminal and its end are as if we were not there.
//!
//! The program stays in our process group, so the terminal and the shell treat both as one job. A
//! signal that is sent to us alone must be passed on, but one that is sent to the group, as Ctrl-C
//! is, has reached the program already, and many programs take a second one as "quit now". Nothing
//! in a signal tells the two apart. So a third process in the group, the witness, says which
//! signals it got too.
#![allow(unsafe_code)]

mod inherited;
mod relay;
mod signals;
mod witness;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};

pub(crate) use self::inherited::Inherited;
use self::relay::Relay;
pub(crate) use self::witness::be_witness_if_asked;

/// Gives the program's status, or the reason why it did not start. If this process is killed, so is
/// the program, and `folder` is removed.
pub(crate) fn run(command: Command, inherited: Inherited, folder: &Path) -> io::Result<ExitStatus> {
    let terminal = relay::terminal();
    let program = inherited.hand_to(command)?;
    let witness = witness::spawn(program, folder).ok();
    let status = Relay::new(program, witness.as_ref().map(Pid::from_child), terminal).until_end();
    if let Some(mut witness) = witness {
        let _ = witness.kill().and_then(|()| witness.wait());
    }
    status
}

/// Ends this process with the program's code, or by its signal, which is how a shell learns of an
/// interruption or a crash.
pub(crate) fn end_as(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else {
        std::process::exit(status.code().unwrap_or(1));
    };
    // A core file of ours would replace the program's.
    let (current, maximum) = (Some(0), Some(0));
    let _ = process::setrlimit(Resource::Core, Rlimit { current, maximum });
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signals::take_default_action(signal);
    // The first process of a container survives its own signals, so it exits as a shell would.
    std::process::exit(128 + signal)
}
