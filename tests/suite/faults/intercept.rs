//! Answers the system calls of one thread and its children, through a seccomp filter whose
//! listener is in the same process. The library needs no hook for it.

use std::{
    io, mem,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    panic::resume_unwind,
    sync::OnceLock,
    thread,
};

use libc::{c_long, seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};

/// What becomes of a system call.
pub enum Answer<'a> {
    /// The kernel makes it.
    Proceed,
    /// It returns zero and does nothing.
    Pretend,
    /// It returns this value and does nothing.
    Return(i64),
    /// It fails with this `errno`.
    Fail(i32),
    /// It returns a duplicate of this descriptor.
    Open(BorrowedFd<'a>),
}

/// The `ioctl` numbers of `linux/seccomp.h`, on x86-64 and aarch64.
const RECEIVE: u64 = 0xc050_2100;
const SEND: u64 = 0xc018_2101;
const ADD_DESCRIPTOR: u64 = 0x4018_2103;

/// Makes this thread's `calls` wait for an answer from the descriptor returned.
fn listen(calls: &[c_long]) -> io::Result<OwnedFd> {
    let op = |code: u32, k, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    // Load the call's number, and jump past the first return if it is in the list.
    let mut program = vec![op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, &call) in calls.iter().enumerate() {
        program.push(op(
            libc::BPF_JMP | libc::BPF_JEQ,
            call as u32,
            (calls.len() - index) as u8,
        ));
    }
    program.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF]
            .map(|action| op(libc::BPF_RET, action, 0)),
    );
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the program outlives the call, both calls affect only this thread, and the
    // descriptor is new.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
        match libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) {
            -1 => Err(io::Error::last_os_error()),
            listener => Ok(OwnedFd::from_raw_fd(listener as i32)),
        }
    }
}

/// Answers one call. Gives false once the listener has no threads left.
fn serve<'a>(listener: i32, answer: &mut impl FnMut(c_long, [u64; 6]) -> Answer<'a>) -> bool {
    let mut ready = libc::pollfd {
        fd: listener,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: each call gets the structure that it is documented to take, and zeros are valid.
    unsafe {
        libc::poll(&mut ready, 1, -1);
        let mut call: seccomp_notif = mem::zeroed();
        if ready.revents & libc::POLLIN == 0
            || libc::ioctl(listener, RECEIVE as _, &raw mut call) != 0
        {
            return ready.revents & libc::POLLHUP == 0;
        }
        let mut reply = seccomp_notif_resp {
            id: call.id,
            ..mem::zeroed()
        };
        match answer(call.data.nr.into(), call.data.args) {
            Answer::Proceed => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Answer::Pretend => {}
            Answer::Return(value) => reply.val = value,
            Answer::Fail(errno) => reply.error = -errno,
            Answer::Open(file) => {
                let add = seccomp_notif_addfd {
                    id: call.id,
                    srcfd: file.as_raw_fd() as u32,
                    ..mem::zeroed()
                };
                reply.val = libc::ioctl(listener, ADD_DESCRIPTOR as _, &raw const add).into();
            }
        }
        libc::ioctl(listener, SEND as _, &raw mut reply);
    }
    true
}

/// Whether this system lets [`intercepting`] work. If not, the test is reported as skipped.
pub fn is_possible() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version: Vec<u32> = release
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect();
    let tried = match version >= vec![5, 9] {
        true => thread::spawn(|| listen(&[]).map(drop)).join().unwrap(),
        false => Err(io::Error::other("Linux is older than 5.9")),
    };
    tried
        .inspect_err(|why| crate::support::skip("seccomp", &format!("no seccomp listener: {why}")))
        .is_ok()
}

/// Runs `work` on a thread whose `calls` go to `answer`, and waits for every thread it starts.
///
/// A call may come from inside the allocator, so `answer` must not allocate.
pub fn intercepting<'a, R: Send>(
    calls: &[c_long],
    mut answer: impl FnMut(c_long, [u64; 6]) -> Answer<'a>,
    work: impl FnOnce() -> R + Send,
) -> R {
    let listener = &OnceLock::new();
    thread::scope(|scope| {
        let worker = scope.spawn(move || {
            let listening = listener.get_or_init(|| listen(calls));
            assert!(listening.is_ok(), "{listening:?}");
            work()
        });
        if let Ok(listener) = listener.wait() {
            while serve(listener.as_raw_fd(), &mut answer) {}
        }
        worker.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// The path that an intercepted `openat` was given.
///
/// # Safety
/// `args` are those of such a call, which has not been answered yet.
pub unsafe fn opened_path<'a>(args: [u64; 6]) -> &'a [u8] {
    // SAFETY: the caller of `openat` is in this process, and is blocked while it lends the path.
    unsafe { std::ffi::CStr::from_ptr(args[1] as *const _) }.to_bytes()
}
