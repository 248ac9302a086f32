//! Files that were opened with `O_DIRECT`.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use pinmem::{ErrorKind, StagerOptions, StagingPlan};
use tempfile::NamedTempFile;

use super::plan::odd_size;
use super::{LARGE, MIB, small};
use crate::faults::intercept::{self, Answer, intercepting};
use crate::support::{Rig, assert_same, pattern, refused};

/// A file with these contents, on a file system that has direct I/O, and a handle with `options`.
pub(super) fn on_disk(contents: &[u8], options: &OpenOptions) -> (NamedTempFile, File) {
    // `/tmp` is often a tmpfs, which has no direct I/O or does not mind alignment.
    let mut named = NamedTempFile::new_in("/var/tmp").unwrap();
    named.write_all(contents).unwrap();
    let file = options.open(&named).unwrap();
    (named, file)
}

/// A file with these contents, and a direct handle that can only read it or only write it.
fn direct(contents: &[u8], write: bool) -> (NamedTempFile, File) {
    let mut options = File::options();
    options.read(!write).write(write);
    on_disk(contents, options.custom_flags(libc::O_DIRECT))
}

#[allow(unsafe_code)]
fn is_direct(file: &File) -> bool {
    // SAFETY: the descriptor is open, and its flags are only read.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) & libc::O_DIRECT != 0 }
}

const RANGES: [(usize, usize); 8] = [
    (0, MIB),
    (0, 4097),
    (1, 1),
    (512, 512),
    (4095, 2),
    (777, 2 * MIB + 5),
    (LARGE - 10, 10),
    (0, LARGE),
];

#[test]
fn any_range_is_read() {
    let rig = Rig::new();
    let data = pattern(LARGE, 1);
    let (_named, file) = direct(&data, false);
    // This makes the next small allocation start inside a page.
    let _neighbour = rig.host::<u8>(1);
    for options in [small(), StagerOptions::new().max_bytes(16 << 10)] {
        let mut stager = options.build(&rig.device).unwrap();
        for (offset, len) in RANGES {
            let mut gpu = rig.gpu(len);
            stager
                .upload_file(&rig.stream, &file, offset as u64, &mut gpu)
                .unwrap();
            assert_same(&gpu.to_vec().unwrap(), &data[offset..offset + len]);
        }
        for (offset, len) in [(LARGE - 5000, 5001), (LARGE - 5000, MIB), (LARGE + 1, 9)] {
            let result = stager.upload_file(&rig.stream, &file, offset as u64, rig.gpu::<u8>(len));
            let error = refused(result, ErrorKind::Io, "the input ends");
            assert_eq!(error.offset(), Some(LARGE.saturating_sub(offset)));
        }
    }
}

#[test]
fn any_range_is_written_and_nothing_around_it() {
    let rig = Rig::new();
    let (data, mut stager) = (pattern(LARGE, 2), small().build(&rig.device).unwrap());
    let gpu = rig.uploaded(&data);
    for earlier in [Vec::new(), pattern(LARGE, 3)] {
        for (offset, len) in RANGES {
            let (named, file) = direct(&earlier, true);
            let source = gpu.slice(..len).unwrap();
            stager
                .download_file(&rig.stream, source, &file, offset as u64)
                .unwrap();
            let mut expected = earlier.clone();
            expected.resize(earlier.len().max(offset + len), 0);
            expected[offset..offset + len].copy_from_slice(&data[..len]);
            assert_same(&fs::read(&named).unwrap(), &expected);
            assert!(is_direct(&file));
        }
    }
}

#[test]
fn a_plan_mixes_direct_ranges_with_others() {
    let rig = Rig::new();
    let (data, mut stager) = (pattern(2 * MIB, 4), small().build(&rig.device).unwrap());
    let (_named, input) = direct(&data, false);
    let mut rng = fastrand::Rng::with_seed(4);
    let ranges: Vec<_> = (0..40)
        .map(|_| (rng.usize(..MIB), odd_size(&mut rng)))
        .collect();
    let mut buffers: Vec<_> = ranges.iter().map(|range| rig.gpu(range.1)).collect();
    let mut plan = StagingPlan::new();
    for (&(offset, len), buffer) in ranges.iter().zip(&mut buffers) {
        match rng.u8(..4) {
            0 => plan.upload(&data[offset..offset + len], buffer),
            _ => plan.upload_file(&input, offset as u64, buffer),
        };
    }
    stager.run(&rig.stream, plan).unwrap();

    let outputs = [(); 3].map(|()| direct(&[], true));
    let (mut expected, mut plan) = ([(); 3].map(|()| Vec::new()), StagingPlan::new());
    for (&(offset, len), buffer) in ranges.iter().zip(&buffers) {
        let (output, hole) = (rng.usize(..3), rng.usize(..2).min(len) * 100);
        expected[output].extend(vec![0; hole]);
        plan.download_file(buffer, &outputs[output].1, expected[output].len() as u64);
        expected[output].extend(&data[offset..offset + len]);
    }
    stager.run(&rig.stream, plan).unwrap();
    for ((named, _), expected) in outputs.iter().zip(&expected) {
        assert_same(&fs::read(named).unwrap(), expected);
    }
}

#[test]
fn two_stagers_may_write_neighbouring_ranges_through_one_handle() {
    let rig = Rig::new();
    let (data, (named, file)) = (pattern(60 * 9001, 5), direct(&[], true));
    let gpu = rig.uploaded(&data);
    std::thread::scope(|scope| {
        for first in [0, 9001] {
            let (rig, gpu, file) = (&rig, &gpu, &file);
            scope.spawn(move || {
                let mut stager = small().build(&rig.device).unwrap();
                for at in (first..gpu.len()).step_by(2 * 9001) {
                    let source = gpu.slice(at..at + 9001).unwrap();
                    stager
                        .download_file(&rig.stream, source, file, at as u64)
                        .unwrap();
                }
            });
        }
    });
    assert_same(&fs::read(&named).unwrap(), &data);
    assert!(is_direct(&file));
}

#[test]
#[allow(unsafe_code)]
fn a_file_system_with_larger_blocks_gets_them() {
    const BLOCK: u64 = 64 << 10;
    if !intercept::is_possible() {
        return;
    }
    let (rig, data) = (Rig::simulated(""), pattern(MIB + 12_345, 6));
    let ((_input, from), (output, to)) = (direct(&data, false), direct(&[], true));
    let mut whole_blocks = 0;
    let large_blocks = |call, args: [u64; 6]| {
        let file = [&from, &to]
            .into_iter()
            .find(|it| it.as_raw_fd() as u64 == args[0]);
        match (call, file.filter(|file| is_direct(file))) {
            (libc::SYS_statx, Some(_)) if args[3] as u32 == libc::STATX_DIOALIGN => {
                // SAFETY: the caller is in this process, and is blocked while it lends the buffer.
                unsafe {
                    let stat = args[4] as *mut libc::statx;
                    stat.write_bytes(0, 1);
                    (*stat).stx_mask = libc::STATX_DIOALIGN;
                    (*stat).stx_dio_offset_align = BLOCK as u32;
                }
                Answer::Pretend
            }
            (libc::SYS_statx, _) | (_, None) => Answer::Proceed,
            _ if (args[1] | args[2] | args[3]).is_multiple_of(BLOCK) => {
                whole_blocks += args[2] / BLOCK;
                Answer::Proceed
            }
            _ => Answer::Fail(libc::EINVAL),
        }
    };
    let calls = [libc::SYS_statx, libc::SYS_pread64, libc::SYS_pwrite64];
    intercepting(&calls, large_blocks, || {
        let mut gpu = rig.gpu::<u8>(data.len() - 5000);
        for options in [small(), StagerOptions::new().max_bytes(140 << 10)] {
            let mut stager = options.build(&rig.device).unwrap();
            stager
                .upload_file(&rig.stream, &from, 5000, &mut gpu)
                .unwrap();
            stager.download_file(&rig.stream, &gpu, &to, 777).unwrap();
            assert_same(&fs::read(&output).unwrap()[777..], &data[5000..]);
        }
        let mut tiny = StagerOptions::new()
            .max_bytes(64 << 10)
            .build(&rig.device)
            .unwrap();
        let result = tiny.upload_file(&rig.stream, &from, 0, &mut gpu);
        refused(result, ErrorKind::InvalidInput, "raise `max_bytes`");
    });
    assert!(
        whole_blocks >= 4 * 15,
        "only {whole_blocks} blocks went directly"
    );
}
