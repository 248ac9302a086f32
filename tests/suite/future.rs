//! Awaiting transfers, on executors of a few lines.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::Duration,
};

use pinmem::{ErrorKind, EventFuture, Pool, WaitMode};

use crate::support::{Machine, Rig, assert_same, eventually, pattern, race_size, refused, wipe};

/// A task that counts how often it is woken.
#[derive(Default)]
pub struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Task {
    pub fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    pub fn wakes(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Polls only when woken, so a lost wake-up fails the test. Gives the number of polls too.
pub fn block_on<F: IntoFuture>(future: F) -> (F::Output, usize) {
    let (task, mut future, mut polls) = (Arc::<Task>::default(), pin!(future.into_future()), 0);
    loop {
        polls += 1;
        match task.poll(&mut future) {
            Poll::Ready(output) => return (output, polls),
            Poll::Pending => eventually("the task is woken", || task.wakes() >= polls),
        }
    }
}

#[test]
fn awaited_transfers_have_ended_and_took_one_wake_each() {
    let rig = Rig::new();
    let data = pattern(race_size(), 1);
    let (host, gpu) = (rig.pinned(&data), rig.gpu(data.len()));
    let (result, polls) = block_on(async {
        rig.delay(&rig.stream);
        let (mut host, gpu) = rig.stream.upload(host, gpu)?.await?;
        wipe(&mut host);
        rig.delay(&rig.stream);
        let (_gpu, host) = rig.stream.download(gpu, host)?.await?;
        assert_same(&host, &data);
        Ok::<_, pinmem::Error>(())
    });
    result.unwrap();
    assert!(polls <= 3, "{polls} polls");
}

#[test]
fn only_the_latest_waker_is_woken_and_only_at_the_end() {
    let rig = Rig::new();
    let (gpu, host) = (rig.uploaded(&[1, 2]), rig.host(2));
    let [first, second] = [(); 2].map(|()| Arc::<Task>::default());
    let mut future = rig.stalled(&rig.stream, || {
        let mut future = rig.stream.download(gpu, host).unwrap().into_future();
        assert!(first.poll(&mut future).is_pending() && second.poll(&mut future).is_pending());
        thread::sleep(Duration::from_millis(30));
        assert_eq!((first.wakes(), second.wakes()), (0, 0));
        future
    });
    eventually("the task is woken", || second.wakes() == 1);
    // An executor may move the task to another thread.
    let polled = thread::spawn(move || second.poll(&mut future))
        .join()
        .unwrap();
    assert!(matches!(polled, Poll::Ready(Ok((_, host))) if *host == [1, 2]));
    assert_eq!(first.wakes(), 0);
}

#[test]
fn a_stuck_stream_does_not_hold_up_the_futures_of_another() {
    let rig = Rig::simulated("");
    let (other, task) = (rig.new_stream(), Arc::<Task>::default());
    let [slow, quick] = [(); 2].map(|()| (rig.pinned(&[1]), rig.gpu(1)));
    let (slow, _quick) = rig.stalled(&rig.stream, || {
        let mut slow = rig.stream.upload(slow.0, slow.1).unwrap().into_future();
        assert!(task.poll(&mut slow).is_pending());
        (
            slow,
            block_on(other.upload(quick.0, quick.1).unwrap()).0.unwrap(),
        )
    });
    assert_eq!(block_on(slow).0.unwrap().1.to_vec().unwrap(), [1]);
}

#[test]
fn cancelling_does_not_block_and_releases_only_after_the_copy() {
    let rig = Rig::new();
    let pool = Pool::new(&rig.device);
    for polled in [false, true] {
        let (gpu, lease) = (Arc::new(rig.gpu::<u8>(512)), pool.lease(512).unwrap());
        rig.stalled(&rig.stream, || {
            let mut future = rig
                .stream
                .download(gpu.clone(), lease)
                .unwrap()
                .into_future();
            assert!(!polled || Arc::<Task>::default().poll(&mut future).is_pending());
            drop(future);
            thread::sleep(Duration::from_millis(10));
            assert_eq!((Arc::strong_count(&gpu), pool.stats().in_flight), (2, 512));
        });
        eventually("both are released", || {
            Arc::strong_count(&gpu) == 1 && pool.stats().in_flight == 0
        });
    }
}

#[test]
fn a_context_error_wakes_the_task() {
    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let (host, gpu, task) = (rig.host::<u8>(1), rig.gpu(1), Arc::<Task>::default());
    rig.stalled(&rig.stream, || {
        let mut future = rig.stream.upload(host, gpu).unwrap().into_future();
        assert!(task.poll(&mut future).is_pending());
        rig.sim().kill_contexts(719);
        eventually("the task is woken", || task.wakes() == 1);
        refused(block_on(future).0, ErrorKind::ContextLost, "719");
    });
}

#[test]
fn a_waker_that_panics_does_not_strand_other_tasks() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("on purpose");
        }
    }
    let rig = Rig::new();
    let (host, gpu, task) = (rig.pinned(&[1]), rig.gpu(1), Arc::<Task>::default());
    let (_host, gpu) = rig.stalled(&rig.stream, || {
        let (host, gpu) = rig.stream.upload(host, gpu).unwrap().split();
        let (mut host, mut gpu) = (host.into_future(), gpu.into_future());
        let broken = Waker::from(Arc::new(Broken));
        assert!(
            Pin::new(&mut host)
                .poll(&mut Context::from_waker(&broken))
                .is_pending()
        );
        assert!(task.poll(&mut gpu).is_pending());
        (host, gpu)
    });
    eventually("the other task is woken", || task.wakes() == 1);
    assert_eq!(block_on(gpu).0.unwrap().to_vec().unwrap(), [1]);
}

/// Awaits an event behind work that only a wait will run.
fn awaited(rig: &Rig) -> EventFuture {
    rig.launch(&rig.stream, c"spin", 1, &[0]).unwrap();
    rig.stream.record().unwrap().into_future()
}

/// Whether the first poll of a future that cannot end yet asks to be polled again at once.
fn spins(future: &mut EventFuture) -> bool {
    let task = Arc::<Task>::default();
    assert!(task.poll(future).is_pending());
    task.wakes() > 0
}

/// Awaits short work until the stream's next task spins, and runs `body` on that task's future
/// while the stream is stalled. A busy host can make any one wait long.
fn once_it_spins<R>(rig: &Rig, mut body: impl FnMut(EventFuture) -> R) -> R {
    let mut result = None;
    eventually("a task spins", || {
        (0..2).for_each(|_| block_on(awaited(rig)).0.unwrap());
        result = rig.stalled(&rig.stream, || {
            let mut future = awaited(rig);
            spins(&mut future).then(|| body(future))
        });
        result.is_some()
    });
    result.unwrap()
}

#[test]
fn after_short_waits_one_task_of_a_stream_spins_until_it_is_dropped_or_its_turn_lapses() {
    let rig = Rig::simulated("");
    // On a busy host the turn can lapse early, or an earlier round's wait can end late and count as long.
    eventually(
        "a second task is refused the turn, and a third gets it back",
        || {
            once_it_spins(&rig, |first| {
                let second_spins = spins(&mut awaited(&rig));
                drop(first);
                !second_spins && spins(&mut awaited(&rig))
            })
        },
    );
    eventually("a parked future loses the turn", || {
        once_it_spins(&rig, |_parked| {
            thread::sleep(Duration::from_millis(5));
            spins(&mut awaited(&rig))
        })
    });
}

#[test]
fn a_task_yields_even_if_its_work_is_done_at_once() {
    let rig = Rig::simulated("");
    rig.device.set_wait_mode(WaitMode::Spin);
    let (outcome, polls) = block_on(rig.stream.record().unwrap());
    assert!(outcome.is_ok() && polls == 2, "{polls} polls");
}

#[test]
fn a_wait_that_turns_out_long_stops_spinning_and_so_does_the_next() {
    let rig = Rig::simulated("");
    let (future, task) = once_it_spins(&rig, |mut future| {
        thread::sleep(Duration::from_millis(5));
        let task = Arc::<Task>::default();
        assert!(task.poll(&mut future).is_pending() && task.wakes() == 0);
        assert!(!spins(&mut awaited(&rig)));
        (future, task)
    });
    eventually("the task is woken", || task.wakes() == 1);
    block_on(future).0.unwrap();
}

#[test]
fn the_wait_mode_makes_tasks_always_or_never_spin() {
    let rig = Rig::simulated("");
    drop(once_it_spins(&rig, |future| future));
    for (mode, expected) in [(WaitMode::Sleep, false), (WaitMode::Spin, true)] {
        rig.device.set_wait_mode(mode);
        let future = rig.stalled(&rig.stream, || {
            let mut futures = [(); 2].map(|()| awaited(&rig));
            assert_eq!(futures.each_mut().map(spins), [expected; 2]);
            thread::sleep(Duration::from_millis(5));
            assert_eq!(futures.each_mut().map(spins), [expected; 2]);
            futures
        });
        future.into_iter().for_each(|it| block_on(it).0.unwrap());
    }
}

#[test]
fn a_spinning_task_ends_with_its_data_or_with_the_contexts_error() {
    let rig = Rig::new();
    rig.device.set_wait_mode(WaitMode::Spin);
    let data = pattern(race_size(), 3);
    let (gpu, host) = (rig.uploaded(&data), rig.host(data.len()));
    rig.delay(&rig.stream);
    let (_, host) = block_on(rig.stream.download(gpu, host).unwrap()).0.unwrap();
    assert_same(&host, &data);

    let rig = Rig::on(Machine::simulated("").allow_leaks());
    let future = once_it_spins(&rig, |future| {
        rig.sim().kill_contexts(719);
        future
    });
    refused(block_on(future).0, ErrorKind::ContextLost, "719");
}
