//! Sending and taking signals, in a process that has blocked them all.

use std::ffi::c_int;
use std::time::Duration;
use std::{fs, mem, ptr};

use rustix::process::Pid;

pub(super) struct Arrival {
    pub signal: c_int,
    /// `None` for the kernel.
    pub sender: Option<Pid>,
    /// What came with it, if it was sent by [`tell`].
    pub value: Option<c_int>,
}

pub(super) fn all() -> libc::sigset_t {
    // SAFETY: zeros are a valid set to fill.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&mut set);
        set
    }
}

/// `None` if the time is up, or the wait was interrupted.
pub(super) fn next(within: Option<Duration>) -> Option<Arrival> {
    let limit = within.map(|time| libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: zeros are a valid `siginfo_t`, whose fields are plain numbers, and the pointers are valid or null.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        (libc::sigtimedwait(&all(), &mut info, limit) > 0).then(|| Arrival {
            signal: info.si_signo,
            sender: Pid::from_raw(info.si_pid().max(0)).filter(|_| info.si_code <= 0),
            value: (info.si_code == libc::SI_QUEUE)
                .then(|| info.si_value().sival_ptr.addr() as c_int),
        })
    }
}

pub(super) fn send(pid: Pid, signal: c_int) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(pid.as_raw_nonzero().get(), signal) };
}

pub(super) fn send_to_group(leader: Pid, signal: c_int) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::killpg(leader.as_raw_nonzero().get(), signal) };
}

/// Sends a number by a signal of a kind that is queued, so that none is lost.
pub(super) fn tell(pid: Pid, value: c_int) {
    let sival_ptr = ptr::without_provenance_mut(value as usize);
    // SAFETY: the call takes only numbers.
    unsafe {
        libc::sigqueue(
            pid.as_raw_nonzero().get(),
            libc::SIGRTMIN(),
            libc::sigval { sival_ptr },
        )
    };
}

/// Has `signal` stop or end this process. It returns once the process is continued.
pub(super) fn take_default_action(signal: c_int) {
    // SAFETY: no handler is installed, and the sets are valid.
    unsafe {
        let mut others = all();
        libc::sigdelset(&mut others, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_SETMASK, &others, ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &all(), ptr::null_mut());
    }
}

pub(super) fn is_stopped(pid: Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
    // The state follows the program's name, which is in parentheses and may itself hold some.
    stat.rsplit(|&byte| byte == b')')
        .next()
        .is_some_and(|rest| rest.starts_with(b" T"))
}
