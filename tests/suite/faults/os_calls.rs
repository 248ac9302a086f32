//! Fails every system call that the library makes in turn.

use libc::c_long;
use pinmem::{AllocOptions, ErrorKind, Method, Result};

use super::{
    KIB, MIB,
    everything::Releaser,
    intercept::{self, Answer, intercepting, opened_path},
    steps::Bench,
    workloads::{ALL, Workload},
};
use crate::support::{Rig, in_subprocess, pattern};

const CALLS: [c_long; 9] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_madvise,
    libc::SYS_mbind,
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
];

/// A system call of the library's, and what its failure does.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Call {
    name: &'static str,
    errno: i32,
    /// `None` where there is a fallback.
    error: Option<ErrorKind>,
}

/// Tells the library's mappings from the allocator's and from stacks. All sizes here are multiples
/// of 64 KiB, to which it adds a huge page less a small one.
fn is_ours(len: u64) -> bool {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    len as usize > 2 * MIB && (len as usize + page).is_multiple_of(64 * KIB)
}

fn recognise(number: c_long, args: [u64; 6]) -> Option<Call> {
    use ErrorKind::{Io, OutOfMemory};
    let (name, errno, error) = match number {
        libc::SYS_mmap if is_ours(args[1]) => ("mmap", libc::ENOMEM, Some(OutOfMemory)),
        libc::SYS_madvise if is_ours(args[1]) => ("madvise", libc::EINVAL, None),
        libc::SYS_mbind => ("mbind", libc::EPERM, Some(Io)),
        libc::SYS_clone | libc::SYS_clone3 => ("clone", libc::EAGAIN, None),
        libc::SYS_pread64 => ("read", libc::EIO, Some(Io)),
        libc::SYS_pwrite64 => ("write", libc::ENOSPC, Some(Io)),
        // SAFETY: the call is still waiting for its answer.
        libc::SYS_openat => match unsafe { opened_path(args) } {
            b"/proc/self/maps" => ("maps", libc::EACCES, Some(Io)),
            b"/proc/meminfo" => ("meminfo", libc::EACCES, None),
            path if path.starts_with(b"/proc/self/") || path.starts_with(b"/sys/fs/") => {
                ("open", libc::EACCES, None)
            }
            _ => return None,
        },
        _ => return None,
    };
    Some(Call { name, errno, error })
}

/// Large enough for threads and for the memory check, and on a chosen NUMA node.
fn large_allocation(on: &Bench<'_>) -> Result<()> {
    let options = AllocOptions::new()
        .method(Method::Pages)
        .threads(3)
        .numa_node(0);
    let data = pattern(8 * MIB, 1);
    assert!(*options.copy_of(on.device, &data)? == data[..]);
    Ok(())
}

/// Runs a workload with the `n`th call failing, and if `onwards` every later one of its kind too.
/// Gives that call, if there was one.
fn fail_call(
    rig: &Rig,
    (name, workload): (&str, Workload),
    n: usize,
    onwards: bool,
) -> Option<Call> {
    let (mut seen, mut hit, mut mapped) = (0, None, 0);
    let mut first_mapping = true;
    let answer = |number, args: [u64; 6]| {
        if let Some(mut call) = recognise(number, args) {
            // The pool's first slab is larger than the lease needs, so it has a smaller one to try.
            if call.name == "mmap"
                && std::mem::take(&mut first_mapping)
                && name == "pool"
                && !onwards
            {
                call.error = None;
            }
            seen += 1;
            if seen == n || (onwards && hit == Some(call)) {
                hit = Some(call);
                return Answer::Fail(call.errno);
            }
        }
        match number {
            libc::SYS_mmap if is_ours(args[1]) => mapped += 1,
            libc::SYS_munmap if is_ours(args[1]) => mapped -= 1,
            // Containers forbid it, and not every kernel has NUMA.
            libc::SYS_mbind => return Answer::Pretend,
            _ => {}
        }
        Answer::Proceed
    };
    let releaser = &Releaser::new();
    let before = memory_and_streams(rig);
    let result = intercepting(&CALLS, answer, || workload(&Bench::new(rig, releaser)));

    let fits = match (hit, &result) {
        (None | Some(Call { error: None, .. }), result) => result.is_ok(),
        // The simulator reads this file too, and without it refuses to register.
        (Some(Call { name: "maps", .. }), Err(error)) if error.call() != Some("read") => {
            error.code() == Some(1)
        }
        (Some(call), Err(error)) => {
            (Some(error.kind()), error.code()) == (call.error, Some(call.errno))
                && (call.name == "maps" || error.call() == Some(call.name))
        }
        (Some(_), Ok(())) => false,
    };
    assert!(fits, "{hit:?} gave {result:?}");
    assert_eq!(mapped, 0, "mappings left after {hit:?}");
    assert_eq!(memory_and_streams(rig), before, "leaks after {hit:?}");
    assert_eq!(rig.sim().violations(), []);
    hit
}

/// What is alive, except events, of which the context keeps spares until it goes.
fn memory_and_streams(rig: &Rig) -> Vec<cuda_sim::Leak> {
    let mut alive = rig.sim().leaks();
    alive.retain(|leak| leak.kind != cuda_sim::LeakKind::Event);
    alive
}

#[test]
fn each_failure_gives_an_error_or_has_a_fallback() {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        let mut failed = Vec::new();
        for (name, workload) in [ALL, &[("large_allocation", large_allocation)]].concat() {
            let rig = Rig::simulated("");
            if ["batches", "bounces", "staged_shapes"].contains(&name) {
                // The context keeps the copy kernel's tables, so they are made before leaks count.
                workload(&Bench::new(&rig, &Releaser::new())).unwrap();
            }
            for onwards in [false, true] {
                println!("{name}, onwards: {onwards}");
                let calls = (1..).map_while(|n| fail_call(&rig, (name, workload), n, onwards));
                failed.extend(calls.map(|call| call.name));
            }
        }
        for name in [
            "mmap", "madvise", "mbind", "clone", "read", "write", "maps", "meminfo", "open",
        ] {
            assert!(failed.contains(&name), "no {name} call was failed");
        }
    });
}
