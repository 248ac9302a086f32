"""The threads that finish work after its call has returned. Python waits for them at exit.

A signal handler may save a checkpoint while the code that it interrupted is doing so, and Ctrl-C can
land anywhere. So saves share no lock: each owns its snapshot, and finds the others among the threads.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pinmem import _native

# Each mostly sleeps until one copy ends, and so several streams' copies can end out of order.
_waiters = ThreadPoolExecutor(8, "pinmem")
# The snapshots that no save is using.
spare_snapshots: list[_native.Snapshot] = []


class _Job:
    """Work that has begun already, and so cannot be cancelled."""

    def __init__(self, what: str, work: Callable[[], None]) -> None:
        self.what, self.work, self.has_ended = what, work, False
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()

    def run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            # Nobody may ever look at the future.
            logging.getLogger("pinmem").error("%s failed: %s", self.what, error)
            self.has_ended = True
            self.future.set_exception(error)
        else:
            self.has_ended = True
            self.future.set_result(None)


class _Saver(threading.Thread):
    def __init__(self, job: _Job) -> None:
        super().__init__(target=job.run, name="pinmem-save", daemon=False)
        self.job = job


def finish_copy(running: _native.Running, in_background: bool) -> Future[None]:
    job = _Job("a copy", running.wait)
    if in_background:
        try:
            _waiters.submit(job.run)
            return job.future
        except RuntimeError:
            pass  # Python is exiting, or can start no more threads.
    running.wait()
    done: Future[None] = Future()
    done.set_result(None)
    return done


def start_save(what: str, work: Callable[[], None]) -> Future[None]:
    job = _Job(what, work)
    # Once the main thread has ended, Python may not wait for a new one.
    if threading.main_thread().is_alive():
        try:
            _Saver(job).start()
            return job.future
        except RuntimeError:
            pass  # It can start no more threads.
    job.run()
    return job.future


def wait_for_saves() -> None:
    """Waits for the saves in the background so far, unless one of their callbacks is asking."""
    if not isinstance(threading.current_thread(), _Saver):
        for thread in threading.enumerate():
            while isinstance(thread, _Saver) and not thread.job.has_ended:
                time.sleep(0.001)
