//! The end of `with_read_only_slice`, while other work uses the same slice.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    sync::{Mutex, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use pinmem::{ErrorKind, Part, RegisterOptions, Stager, WaitMode};

use crate::support::{Rig, assert_same, eventually, in_subprocess, pattern, race_size, refused};

/// How long new work holds back for a registration that is waiting for a loan.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(1);

fn pin_briefly(rig: &Rig, slice: &[u8]) -> pinmem::Result<()> {
    RegisterOptions::new().with_read_only_slice(&rig.device, slice, |_| Ok(()))
}

/// Shows when a thread blocks inside pinmem, where it makes no call that the simulator could see.
///
/// The locks of other tests would put it to sleep too, so use it in a process of the test's own.
#[derive(Default)]
struct Watched(OnceLock<PathBuf>);

impl Watched {
    /// Watches the calling thread from here on.
    fn begin(&self) {
        let task = Path::new("/proc").join(fs::read_link("/proc/thread-self").unwrap());
        assert!(task.join("stat").exists());
        self.0.set(task.join("stat")).unwrap();
    }

    fn wait_until_it_blocks_or_ends(&self) {
        let is_asleep = |stat: String| stat.rsplit_once(") ").unwrap().1.starts_with('S');
        let stopped = |stat| fs::read_to_string(stat).map_or(true, is_asleep);
        eventually("the thread blocks", || self.0.get().is_some_and(stopped));
    }
}

/// Pins `data`, starts `work` on it, and ends the registration once that is under way. As soon as
/// the end has blocked, `meanwhile` runs on a third thread.
fn end_during(
    rig: &Rig,
    data: &[u8],
    work: impl FnOnce() + Send,
    is_under_way: impl FnMut() -> bool,
    meanwhile: impl FnOnce() + Send,
) {
    let ending = Watched::default();
    thread::scope(|threads| {
        let pinned = RegisterOptions::new().with_read_only_slice(&rig.device, data, |_| {
            threads.spawn(work);
            eventually("the work is under way", is_under_way);
            threads.spawn(|| {
                ending.wait_until_it_blocks_or_ends();
                assert!(rig.is_pinned(data.as_ptr()), "it did not wait for the work");
                meanwhile();
            });
            ending.begin();
            Ok(())
        });
        pinned.unwrap();
        assert!(!rig.is_pinned(data.as_ptr()));
    });
}

/// Runs `late` on another thread, and calls `release` when that has blocked or ended.
fn arrive_before<R: Send>(release: impl FnOnce(), late: impl FnOnce() -> R + Send) -> R {
    let arriving = Watched::default();
    thread::scope(|threads| {
        let late = threads.spawn(|| {
            arriving.begin();
            late()
        });
        arriving.wait_until_it_blocks_or_ends();
        release();
        late.join().unwrap()
    })
}

/// Threads that keep uploading would keep a registration from ever ending, if a new copy could
/// start while it waits for an earlier one. So the new one must find the slice unpinned.
fn assert_an_upload_holds_back_behind_a_copy(copy_lasts: Duration) {
    let (rig, data) = (Rig::simulated(""), pattern(race_size(), 1));
    // Only a wait inside CUDA counts among the simulator's waiters.
    rig.device.set_wait_mode(WaitMode::Spin);
    let [mut first, mut second] = [(); 2].map(|()| rig.gpu::<u8>(data.len()));
    let (other, hold) = (rig.new_stream(), rig.sim().hold(rig.stream.as_raw()));
    let upload = || rig.stream.upload_blocking(&data, &mut first).unwrap();
    let release = || {
        thread::sleep(copy_lasts);
        drop(hold);
    };
    let late = || {
        other.upload_blocking(&data, &mut second).unwrap();
        assert!(!rig.is_pinned(data.as_ptr()), "the new copy went first");
    };
    let is_under_way = || rig.sim().waiters() == 1;
    end_during(&rig, &data, upload, is_under_way, || {
        arrive_before(release, late)
    });
    for gpu in [first, second] {
        assert_same(&gpu.to_vec().unwrap(), &data);
    }
}

#[test]
fn it_ends_before_an_upload_that_starts_while_it_waits_for_a_copy() {
    in_subprocess(|| assert_an_upload_holds_back_behind_a_copy(Duration::ZERO));
}

/// The limit on holding back is for loans only, so here the copy outlasts it. A late wake-up only
/// makes the copy longer, and so cannot fail the test.
#[test]
fn it_ends_first_although_the_copy_takes_seconds() {
    in_subprocess(|| assert_an_upload_holds_back_behind_a_copy(LONGEST_DEFERRAL * 5 / 2));
}

/// `late` starts while the end waits for a loan, and says whether it found `data` still pinned.
fn assert_it_holds_back_behind_a_loan(rig: &Rig, data: &[u8], late: impl FnOnce() -> bool + Send) {
    let (lent, (keep_lending, released)) = (AtomicBool::new(false), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let launch = |_| {
        lent.store(true, SeqCst);
        released.lock().unwrap().recv().unwrap_err();
        Ok(())
    };
    let lend = || {
        rig.stream
            .scope(|s| s.lend(data, launch).map(drop))
            .unwrap()
    };
    let late = || {
        let start = Instant::now();
        // A busy machine can stretch the loan past the limit, and then the work may go first.
        assert!(
            !late() || start.elapsed() >= LONGEST_DEFERRAL,
            "the new work went first"
        );
    };
    let meanwhile = || arrive_before(|| drop(keep_lending), late);
    end_during(rig, data, lend, || lent.load(SeqCst), meanwhile);
}

#[test]
fn it_ends_before_an_upload_that_starts_while_it_waits_for_a_loan() {
    in_subprocess(|| {
        let (rig, data) = (Rig::new(), pattern(race_size(), 7));
        let (stream, mut gpu) = (rig.new_stream(), rig.gpu::<u8>(data.len()));
        assert_it_holds_back_behind_a_loan(&rig, &data, || {
            stream.upload_blocking(&data, &mut gpu).unwrap();
            rig.is_pinned(data.as_ptr())
        });
        assert_same(&gpu.to_vec().unwrap(), &data);
    });
}

/// A thread that the end waits for need not hold back. The end does not wait for the other slice,
/// so holding that is no excuse.
#[test]
fn it_ends_before_a_new_loan_that_has_taken_another_slice_first() {
    in_subprocess(|| {
        let (rig, data) = (Rig::new(), pattern(1 << 20, 5));
        let (stream, other) = (rig.new_stream(), rig.host::<u8>(64));
        assert_it_holds_back_behind_a_loan(&rig, &data, || {
            let lent = stream.scope(|s| s.lend((&other[..], &data[..]), |_| Ok(())).map(drop));
            // The loan fails once the slice is no longer pinned.
            lent.is_ok()
        });
    });
}

/// These run in a process of their own, which is killed if it hangs.
#[test]
fn it_ends_inside_a_loan_of_other_bytes_of_the_slice() {
    in_subprocess(|| {
        let (rig, data) = (Rig::new(), pattern(100, 2));
        let elsewhere = |slice| thread::scope(|t| t.spawn(|| pin_briefly(&rig, slice)).join());
        let options = RegisterOptions::new();
        let lent = options.with_read_only_slice(&rig.device, &data[..10], |_| {
            rig.stream.scope(|s| {
                s.lend(&data[50..50], |_| Ok(pin_briefly(&rig, &data[10..])?))?;
                s.lend(&data[..10], |_| Ok(pin_briefly(&rig, &data[5..5])?))?;
                for range in [50..50, 0..10] {
                    let part = || Part::new(&data, range.clone());
                    s.lend(part(), |_| Ok(pin_briefly(&rig, &data[10..])?))?;
                    s.lend(part(), |_| Ok(elsewhere(&data[10..]).unwrap()?))?;
                }
                Ok(())
            })
        });
        lent.unwrap();
        assert!(!rig.is_pinned(data[10..].as_ptr()));
    });
}

#[test]
fn a_loan_that_it_waits_for_can_still_upload_the_slice_on_any_thread() {
    in_subprocess(|| {
        let (rig, data) = (Rig::new(), pattern(100, 3));
        let mut gpus = [(); 2].map(|()| rig.gpu::<u8>(100));
        let (lent, ending) = (AtomicBool::new(false), Watched::default());
        let launch = |_| {
            lent.store(true, SeqCst);
            ending.wait_until_it_blocks_or_ends();
            let [here, there] = &mut gpus;
            rig.stream.upload_blocking(&data, here)?;
            let upload = || rig.stream.upload_blocking(&data, there);
            thread::scope(|t| t.spawn(upload).join().unwrap())?;
            assert!(rig.is_pinned(data.as_ptr()));
            Ok(())
        };
        thread::scope(|threads| {
            let pinned = RegisterOptions::new().with_read_only_slice(&rig.device, &data, |_| {
                threads.spawn(|| {
                    rig.stream
                        .scope(|s| s.lend(&data, launch).map(drop))
                        .unwrap()
                });
                eventually("the slice is lent", || lent.load(SeqCst));
                ending.begin();
                Ok(())
            });
            pinned.unwrap();
        });
        for gpu in gpus {
            assert_same(&gpu.to_vec().unwrap(), &data);
        }
    });
}

#[test]
fn a_copy_past_the_end_of_a_registration_names_the_cause() {
    let (rig, data) = (Rig::new(), pattern(1 << 16, 4));
    let (mut gpu, options) = (rig.gpu::<u8>(data.len()), RegisterOptions::new());
    let mut upload = || {
        let copied = rig.stream.upload_blocking(&data, &mut gpu);
        let error = refused(
            copied,
            ErrorKind::InvalidInput,
            "past the end of the pinned range",
        );
        assert_eq!(error.code(), Some(1));
        // The way out that the error names.
        Stager::new(&rig.device).upload(&rig.stream, &data, &mut gpu)
    };
    let (left, right) = data.split_at(1 << 15);
    let both = options.with_read_only_slice(&rig.device, left, |_| {
        upload()?;
        options.with_read_only_slice(&rig.device, right, |_| upload())
    });
    both.unwrap();
    assert_same(&gpu.to_vec().unwrap(), &data);
}

#[test]
fn threads_that_race_to_pin_one_slice_are_told_of_each_other() {
    let (rig, data) = (Rig::simulated(""), pattern(4096, 6));
    let race = || Vec::from_iter((0..1000).filter_map(|_| pin_briefly(&rig, &data).err()));
    let refusals = thread::scope(|threads| {
        let racing = [(); 4].map(|()| threads.spawn(race));
        racing.map(|thread| thread.join().unwrap())
    });
    for text in refusals.iter().flatten().map(ToString::to_string) {
        assert!(
            text.contains("pinmem holds") || text.contains("another thread"),
            "{text}"
        );
    }
}
