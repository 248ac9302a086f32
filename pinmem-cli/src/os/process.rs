//! Standard output, child processes and signals, on Unix.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::{fd::AsFd, unix::process::CommandExt};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Access;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::stdio;

/// The ids of the running children, with zero for a free slot. A signal handler may neither lock
/// nor allocate, so this is a fixed array. No command runs more than two children at once.
static CHILDREN: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];
/// Set once [`clean_up`] has begun to kill the children.
static ENDING: AtomicBool = AtomicBool::new(false);
/// Set while a progress bar is on the screen, so that [`clean_up`] erases it.
pub(crate) static BAR_IS_DRAWN: AtomicBool = AtomicBool::new(false);

/// Returns standard output, and sends whatever libraries print there to standard error.
pub(crate) fn claim_stdout() -> io::Result<File> {
    let ours = io::stdout().as_fd().try_clone_to_owned()?;
    stdio::dup2_stdout(io::stderr())?;
    Ok(ours.into())
}

/// Opening a GPU's device node starts the GPU, so this asks without opening the file.
pub(crate) fn may_read_and_write(file: &std::path::Path) -> bool {
    rustix::fs::access(file, Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// Makes this process die with its parent, even when stopped, and leave no core file.
pub(crate) fn become_child() {
    let (current, maximum) = (Some(0), Some(0));
    // A sandbox may refuse either call. The task can run without them, so errors are ignored.
    let _ = process::setrlimit(Resource::Core, Rlimit { current, maximum });
    #[cfg(target_os = "linux")]
    let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
}

/// Exits without running the libraries' exit handlers, which can hang.
pub(crate) fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// A child and whatever it starts. A signal that ends this process ends the group too.
#[derive(Debug)]
pub(crate) struct ProcessGroup {
    slot: Option<&'static AtomicI32>,
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Self)> {
        // Ctrl-C goes to the terminal's whole process group, and a child that died of it would
        // look like a crash. So each child gets a group of its own.
        let child = command.process_group(0).spawn()?;
        let pid = child.id() as i32;
        let take = |slot: &&AtomicI32| slot.compare_exchange(0, pid, SeqCst, SeqCst).is_ok();
        let slot = CHILDREN.iter().find(take);
        Ok((child, Self { slot }))
    }

    /// Kills the group. The child must not have been waited for, or its id might be in new use.
    pub fn kill(&self, child: &mut Child) {
        let _ = process::kill_process_group(Pid::from_child(child), Signal::KILL);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // If `clean_up` killed the child, going on would report that as a crash. The process is
        // about to end, so this thread waits for that.
        while ENDING.load(SeqCst) {
            std::thread::sleep(Duration::from_secs(1));
        }
        if let Some(slot) = self.slot {
            slot.store(0, SeqCst);
        }
    }
}

pub(crate) fn handle_signals() {
    let handler = on_signal as extern "C" fn(libc::c_int) as libc::sighandler_t;
    // SAFETY: the only code installed is the handler, which makes only async-signal-safe calls.
    unsafe {
        // If our parent left SIGCHLD ignored, the kernel would discard each child's exit status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        // By default SIGXFSZ kills a process that writes past `ulimit -f`. Ignored, it leaves the
        // write to fail with an error that names the cause.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            // `nohup` and background jobs ignore these on purpose, so an ignored one stays so.
            if libc::signal(signal, handler) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Ends the children and this process if `output` is a pipe whose reader has left.
pub(crate) fn quit_if_unread(output: &File) {
    let mut entry = [PollFd::new(output, PollFlags::empty())];
    let _ = poll(&mut entry, Some(&Timespec::default()));
    if entry[0]
        .revents()
        .intersects(PollFlags::ERR | PollFlags::HUP)
    {
        clean_up();
        exit_now(0);
    }
}

/// Ends the children and erases the progress bar.
///
/// The signal handler calls this, so it makes only plain system calls, with no lock or allocation.
fn clean_up() {
    ENDING.store(true, SeqCst);
    let children = || {
        CHILDREN
            .iter()
            .flat_map(|id| Pid::from_raw(id.load(SeqCst)))
    };
    for pid in children() {
        let _ = process::kill_process_group(pid, Signal::KILL);
    }
    // A child stuck in the kernel may never end, so all together get 100 waits of 10 ms.
    let (mut waits, tv_sec, tv_nsec) = (0, 0, 10_000_000);
    for pid in children() {
        while waits < 100 && matches!(process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(None)) {
            let _ = poll(&mut [], Some(&Timespec { tv_sec, tv_nsec }));
            waits += 1;
        }
    }
    if BAR_IS_DRAWN.load(SeqCst) {
        let _ = rustix::io::write(stdio::stderr(), b"\r\x1b[2K");
    }
}

/// Cleans up and then dies of the signal, since that is how a shell learns of an interruption.
extern "C" fn on_signal(signal: libc::c_int) {
    clean_up();
    // SAFETY: these calls are async-signal-safe, and the set outlives them.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container survives its own signals, so it exits as a shell would.
    exit_now(128 + signal)
}
