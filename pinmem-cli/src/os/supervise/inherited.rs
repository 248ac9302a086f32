//! What this process got from its parent, and hands to the program unchanged.

use std::ffi::c_int;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::{io, mem, ptr};

use rustix::process::{self, Pid, Signal};

use super::signals;

/// Before `main`, Rust ignores `SIGPIPE` and opens `/dev/null` for a standard descriptor that is closed.
/// This is how `SIGPIPE` was handled before that, and which of the three were closed.
static BEFORE_MAIN: OnceLock<(libc::sighandler_t, [bool; 3])> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: zeros are a valid `sigaction`, and both calls only read.
        BEFORE_MAIN.get_or_init(|| unsafe {
            let mut on_pipe: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut on_pipe);
            (
                on_pipe.sa_sigaction,
                [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) < 0),
            )
        });
    }
    note
};

/// Also proof that all signals are blocked here.
pub(crate) struct Inherited {
    mask: libc::sigset_t,
    on_child: libc::sighandler_t,
}

impl Inherited {
    /// No other thread may be running.
    pub fn block_signals() -> Self {
        // SAFETY: zeros are a valid set, and no handler is installed.
        unsafe {
            let mut mask = mem::zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, &signals::all(), &mut mask);
            // If our parent left SIGCHLD ignored, the kernel would discard the program's status.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { mask, on_child }
        }
    }

    /// Starts the program, and lets go of every descriptor that it got but standard error: a pipe ends
    /// when the program closes it only if we do not hold it too.
    pub(super) fn hand_to(self, mut command: Command) -> io::Result<Pid> {
        let (on_pipe, were_closed) = BEFORE_MAIN.get().copied().unwrap_or_default();
        // SAFETY: these calls are safe after a fork, and restore what this process started with.
        unsafe {
            command.pre_exec(move || {
                libc::signal(libc::SIGPIPE, on_pipe);
                libc::signal(libc::SIGCHLD, self.on_child);
                libc::sigprocmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut());
                for fd in (0..3).filter(|&fd| were_closed[fd as usize]) {
                    libc::close(fd);
                }
                // A sandbox may refuse it, and the program can run without.
                let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
                Ok(())
            })
        };
        let program = Pid::from_child(&command.spawn()?);
        if let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
            let _ = rustix::stdio::dup2_stdin(&nothing).and(rustix::stdio::dup2_stdout(&nothing));
        }
        let open = fs::read_dir("/proc/self/fd")
            .into_iter()
            .flatten()
            .flatten();
        for fd in open.filter_map(|entry| entry.file_name().to_str()?.parse::<c_int>().ok()) {
            // SAFETY: all that Rust opens is closed on `exec`, so no value here owns this one.
            unsafe {
                if fd > 2 && libc::fcntl(fd, libc::F_GETFD) == 0 {
                    libc::close(fd);
                }
            }
        }
        Ok(program)
    }
}
