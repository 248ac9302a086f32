//! What a fork does to the contents of pinned memory, in the child and in the parent.

use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::{hint, ptr};

use memmap2::MmapMut;
use pinmem::{
    AllocOptions, ErrorKind, Method, Pieces, PinnedMemory, Pool, Registered, RegisteredReadOnly,
};

use super::fork::status_of_child;
use super::{KIB, MIB};
use crate::support::{Rig, in_subprocess, pattern, refused, skip};

/// Gives a child's wait status, and what it wrote to stderr.
fn outcome_of_child(rig: &Rig, child: impl FnOnce()) -> (i32, String) {
    let (mut errors, mut text) = (tempfile::tempfile().unwrap(), String::new());
    let ((), status) = status_of_child(&rig.machine, (), |()| {
        // SAFETY: the call changes only the child's own descriptors.
        unsafe { libc::dup2(errors.as_raw_fd(), libc::STDERR_FILENO) };
        child();
    });
    errors.rewind().unwrap();
    errors.read_to_string(&mut text).unwrap();
    (status, text)
}

/// The wait status of a child whose fault has reached [`own_handler`].
const HANDLED: i32 = 77 << 8;

extern "C" fn own_handler(_: i32) {
    // SAFETY: a signal handler may end the process.
    unsafe { libc::_exit(HANDLED >> 8) }
}

#[test]
fn a_child_sees_the_data_or_is_stopped_with_the_reason() {
    in_subprocess(|| {
        let (rig, data) = (Rig::new(), pattern(3 * MIB, 1));
        // SAFETY: the handler has the right type, and the process is this test's own.
        unsafe { libc::signal(libc::SIGSEGV, own_handler as *const () as usize) };
        let (device, new) = (&rig.device, AllocOptions::new());
        let small = rig.pinned(&data[..KIB]);
        let shared = new.method(Method::Driver).copy_of(device, &data).unwrap();
        let registered = Registered::new(device, data.clone()).unwrap();
        for seen in [&*small, &*shared, &*registered] {
            let outcome = outcome_of_child(&rig, || assert!(*seen == data[..seen.len()]));
            assert_eq!(outcome, (0, String::new()));
        }

        let in_pieces = new.in_pieces(MIB).copy_of(device, &data).unwrap();
        let lease = Pool::new(device).lease(KIB).unwrap();
        for withheld in [rig.pinned(&data[..2 * MIB]), in_pieces, lease] {
            let (status, text) = outcome_of_child(&rig, || {
                let (wish, flags) = (withheld.as_ptr(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
                // SAFETY: the address is only a wish, which the kernel grants if nothing is there.
                unsafe { libc::mmap(wish as _, MIB, libc::PROT_READ, flags, -1, 0) };
                hint::black_box(withheld[7]);
            });
            assert!(
                status == HANDLED && text.contains("a forked child touched"),
                "{status}: {text}"
            );
        }

        // Other faults, and the signal itself, are left to whatever would have handled them.
        let _withheld = rig.pinned(&data);
        // SAFETY: the child is meant to die, and nothing is mapped at that address.
        let stray = outcome_of_child(&rig, || unsafe {
            ptr::without_provenance::<u8>(64).read_volatile();
        });
        // SAFETY: the child is meant to die.
        let sent = outcome_of_child(&rig, || _ = unsafe { libc::raise(libc::SIGSEGV) });
        assert_eq!([stray, sent], [(); 2].map(|()| (HANDLED, String::new())));
    });
}

#[test]
fn where_a_fork_can_part_registered_memory_from_the_gpu_its_use_is_refused() {
    in_subprocess(|| {
        const UNAME26: libc::c_ulong = 0x0002_0000;
        // SAFETY: it only has the kernel give its release as 2.6 to this process.
        if unsafe { libc::personality(UNAME26) } < 0 {
            return skip("personality", "the kernel's release cannot be disguised");
        }
        let (rig, data) = (Rig::simulated(""), pattern(64 * KIB, 2));
        let (device, stream, mut gpu) = (&rig.device, &rig.stream, rig.gpu::<u8>(data.len()));
        let mut private = Registered::new(device, data.clone()).unwrap();
        let read_only = RegisteredReadOnly::new(device, data.clone()).unwrap();
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len(data.len() as u64).unwrap();
        // SAFETY: the file has no name, so nobody else changes it.
        let shared = Registered::new(device, unsafe { MmapMut::map_mut(&file) }.unwrap()).unwrap();
        let own = AllocOptions::new()
            .method(Method::Pages)
            .copy_of(device, &data)
            .unwrap();
        stream.upload_blocking(&private, &mut gpu).unwrap();
        outcome_of_child(&rig, || ());

        for result in [
            stream.upload_blocking(&private, &mut gpu),
            stream.download_blocking(&gpu, &mut private[..]),
            stream.upload_blocking(Pieces::new(private.rchunks(KIB)), &mut gpu),
            stream.scope(|s| s.lend(&private, |_| Ok(())).map(drop)),
            private.device_address(device).map(drop),
        ] {
            refused(result, ErrorKind::Forked, "register it again");
        }
        let again = Registered::new(device, private.into_inner().unwrap()).unwrap();
        for unharmed in [&*again, &*read_only, &*shared, &*own] {
            stream.upload_blocking(unharmed, &mut gpu).unwrap();
            assert!(gpu.to_vec().unwrap() == unharmed);
        }
    });
}
