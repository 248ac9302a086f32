//! The end of `with_read_only_slice`, while other work uses the same slice.

use std::{
    sync::Mutex,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use pinmem::{ErrorKind, Part, RegisterOptions, Stager, Stream, WaitMode};

use crate::support::{Rig, assert_same, eventually, in_subprocess, pattern, race_size, refused};

fn pin_briefly(rig: &Rig, slice: &[u8]) -> pinmem::Result<()> {
    RegisterOptions::new().with_read_only_slice(&rig.device, slice, |_| Ok(()))
}

#[test]
fn it_ends_within_a_few_copies_while_two_threads_keep_uploading() {
    /// The uploaders give up after this many more copies, so that a failure is no hang.
    const GIVE_UP: usize = 100;
    let (rig, data) = (Rig::new(), pattern(race_size(), 1));
    let mut gpus = [(); 2].map(|()| rig.gpu::<u8>(data.len()));
    if let Some(sim) = rig.machine.simulator() {
        // Copies must take time, or there would often be a moment with none under way.
        sim.set("polls=0,delay=cuStreamQuery:30");
    }
    let (copies, at_end) = (AtomicUsize::new(0), AtomicUsize::new(usize::MAX));
    let ended = AtomicBool::new(false);
    let late = || copies.load(SeqCst).saturating_sub(at_end.load(SeqCst));
    let waited_for = thread::scope(|threads| {
        let pinned = RegisterOptions::new().with_read_only_slice(&rig.device, &data, |_| {
            for gpu in &mut gpus {
                threads.spawn(|| {
                    let stream = rig.new_stream();
                    while !ended.load(SeqCst) && late() < GIVE_UP {
                        stream.upload_blocking(&data, &mut *gpu).unwrap();
                        copies.fetch_add(1, SeqCst);
                    }
                });
                // The second thread starts in the middle of a copy of the first.
                thread::sleep(Duration::from_millis(15));
            }
            eventually("both upload", || copies.load(SeqCst) >= 6);
            at_end.store(copies.load(SeqCst), SeqCst);
            Ok(())
        });
        let waited_for = late();
        ended.store(true, SeqCst);
        pinned.map(|()| waited_for)
    });
    let waited_for = waited_for.unwrap();
    println!("it ended after {waited_for} more copies");
    assert!(waited_for <= 10 && !rig.is_pinned(data.as_ptr()));
    for gpu in gpus {
        assert_same(&gpu.to_vec().unwrap(), &data);
    }
}

/// How many more times `threads` threads finish `work` on a pinned slice, from the moment that its
/// registration begins to end. They start `apart` from each other, so that one is always at work.
fn finished_while_it_ends(
    rig: &Rig,
    (threads, apart): (usize, Duration),
    work: impl Fn(&Stream, &[u8]) -> bool + Sync,
) -> usize {
    // They give up in the end, so that a failure is no hang.
    let give_up = 4 * threads;
    let (data, streams) = (pattern(1 << 20, 5), (0..threads).map(|_| rig.new_stream()));
    let streams: Vec<_> = streams.collect();
    let (done, at_end) = (AtomicUsize::new(0), AtomicUsize::new(usize::MAX));
    let late = || done.load(SeqCst).saturating_sub(at_end.load(SeqCst));
    let ended = AtomicBool::new(false);
    thread::scope(|scope| {
        let pinned = RegisterOptions::new().with_read_only_slice(&rig.device, &data, |_| {
            for stream in &streams {
                scope.spawn(|| {
                    while !ended.load(SeqCst) && late() < give_up && work(stream, &data) {
                        done.fetch_add(1, SeqCst);
                    }
                });
                thread::sleep(apart);
            }
            at_end.store(done.load(SeqCst), SeqCst);
            Ok(())
        });
        let waited_for = late();
        ended.store(true, SeqCst);
        pinned.map(|()| waited_for).unwrap()
    })
}

#[test]
fn it_ends_while_threads_keep_lending_it_after_another_slice() {
    let rig = Rig::new();
    let other = rig.host::<u8>(64);
    let lend = |stream: &Stream, data: &[u8]| {
        let launch = |_| {
            thread::sleep(Duration::from_millis(90));
            Ok(())
        };
        // The loan fails once the slice is no longer pinned.
        let lent = stream.scope(|s| s.lend((&other[..], data), launch).map(drop));
        lent.is_ok()
    };
    let waited_for = finished_while_it_ends(&rig, (3, Duration::from_millis(30)), lend);
    assert!(waited_for <= 6, "{waited_for}");
}

#[test]
fn it_ends_although_each_copy_takes_seconds() {
    let rig = Rig::simulated("");
    rig.device.set_wait_mode(WaitMode::Spin);
    let gpus = Mutex::new(Vec::from([(); 3].map(|()| rig.gpu::<u8>(1 << 20))));
    rig.sim().set("delay=cuStreamSynchronize:2000");
    let upload = |stream: &Stream, data: &[u8]| {
        let mut gpu = gpus.lock().unwrap().pop().unwrap();
        stream.upload_blocking(data, &mut gpu).unwrap();
        gpus.lock().unwrap().push(gpu);
        true
    };
    let waited_for = finished_while_it_ends(&rig, (3, Duration::from_millis(900)), upload);
    assert!(waited_for <= 6, "{waited_for}");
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
        let (lent, ending) = (AtomicBool::new(false), AtomicBool::new(false));
        let launch = |_| {
            lent.store(true, SeqCst);
            eventually("the closure returns", || ending.load(SeqCst));
            thread::sleep(Duration::from_millis(50));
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
                ending.store(true, SeqCst);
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
