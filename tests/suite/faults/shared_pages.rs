//! Pinned memory that other processes read and write.

use std::fs;
use std::os::unix::fs::FileExt;

use pinmem::{AllocOptions, ErrorKind, HugePages, Method, Origin, PinnedMemory, Registered};

use super::fork::status_of_child;
use super::{KIB, MIB};
use crate::support::{Rig, assert_same, in_subprocess, pattern, refused};

#[test]
fn a_forked_child_reads_shared_pages_and_the_gpu_gets_what_it_writes() {
    in_subprocess(|| {
        let (rig, shared) = (Rig::new(), AllocOptions::new().shared(true));
        // The last size takes several mappings.
        for (options, bytes) in [
            (shared, KIB),
            (shared.huge_pages(HugePages::Off), 5),
            (shared.in_pieces(MIB), 3 * MIB),
            (shared, 66 * MIB + 1),
        ] {
            let (before, after) = (pattern(bytes, 1), pattern(bytes, 2));
            let buffer = options.copy_of(&rig.device, &before).unwrap();
            let (buffer, status) = status_of_child(&rig.machine, buffer, |mut buffer| {
                assert!(*buffer == *before);
                buffer.copy_from_slice(&after);
            });
            assert_eq!(status, 0);
            let mut gpu = rig.gpu::<u8>(bytes);
            rig.stream.upload_blocking(&buffer, &mut gpu).unwrap();
            assert_same(&gpu.to_vec().unwrap(), &after);
        }
    });
}

#[test]
fn the_file_has_the_buffers_bytes_and_keeps_its_size() {
    let rig = Rig::new();
    for len in [0, 3, 9 * MIB + 1] {
        // SAFETY: the buffer and the file are used in turns.
        let (mut buffer, file) =
            unsafe { AllocOptions::new().shared_file::<u32>(&rig.device, len) }.unwrap();
        assert!(buffer.len() == len && buffer.iter().all(|&word| word == 0));
        assert_eq!(buffer.origin(), (len > 0).then_some(Origin::Pages));

        let (written, downloaded) = (pattern(4 * len, 1), pattern(4 * len, 2));
        file.write_all_at(&written, 0).unwrap();
        assert_same(buffer.as_bytes(), &written);
        let gpu = rig.uploaded(&downloaded);
        (rig.stream.download_blocking(&gpu, buffer.as_bytes_mut())).unwrap();
        drop(buffer);
        let mut read = vec![0; 4 * len];
        file.read_exact_at(&mut read, 0).unwrap();
        assert_same(&read, &downloaded);
        assert!(file.set_len(1).is_err());
    }
}

#[test]
fn what_cannot_be_shared_is_refused_and_leaves_nothing_mapped() {
    in_subprocess(|| {
        let (rig, new) = (Rig::simulated(""), AllocOptions::new());
        // SAFETY: each file is dropped unused.
        let share =
            |options: AllocOptions, len| unsafe { options.shared_file::<u8>(&rig.device, len) };
        let invalid = ErrorKind::InvalidInput;
        refused(share(new.method(Method::Driver), 1), invalid, "tuned path");
        refused(share(new, 1 << 50), ErrorKind::OutOfMemory, "cannot pin");
        refused(new.unpinned(&rig.device, 0), invalid, "at least one byte");

        rig.sim().set("fail=cuMemHostRegister@1:2");
        refused(share(new, 4 * MIB), ErrorKind::OutOfMemory, "4.0 MiB");
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("memfd:pinmem"), "{maps}");

        let (rlim_cur, rlim_max) = (64 * MIB as u64, 64 * MIB as u64);
        // SAFETY: the process is this test's own.
        unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur, rlim_max }) };
        refused(share(new, 65 * MIB), ErrorKind::Io, "ulimit -f");
    });
}

#[test]
fn unpinned_pages_are_in_ram_and_can_be_registered() {
    let rig = Rig::new();
    for shared in [false, true] {
        let options = AllocOptions::new().shared(shared);
        let mut pages = options.unpinned(&rig.device, 5 * MIB).unwrap();
        let mut resident = vec![0u8; 5 * MIB / (4 * KIB)];
        // SAFETY: there is a byte for each page, of any size.
        unsafe { libc::mincore(pages.as_mut_ptr().cast(), 5 * MIB, resident.as_mut_ptr()) };
        assert!(
            resident[..5 * MIB / (64 * KIB)]
                .iter()
                .all(|state| state & 1 == 1)
        );
        assert!(!rig.device.pointer_info(pages.as_ptr()).unwrap().is_pinned());

        let data = pattern(5 * MIB, 3);
        let mut pinned = Registered::new(&rig.device, pages).unwrap();
        (rig.stream
            .download_blocking(rig.uploaded(&data), &mut pinned))
        .unwrap();
        assert_same(&pinned.into_inner().unwrap(), &data);
    }
}
