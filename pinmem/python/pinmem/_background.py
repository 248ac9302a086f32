"""The threads that finish work after its call has returned. Python waits for them at exit.

A signal handler may save a checkpoint while the code that it interrupted is doing so, and Ctrl-C can
land anywhere. So saves share no lock and each owns its snapshot. Starting a `threading.Thread` takes
locks too, so their threads are `_thread`'s.
"""

import _thread
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pinmem import _native

# Each mostly sleeps until one copy ends, and so several streams' copies can end out of order.
_waiters = ThreadPoolExecutor(8, "pinmem")
# The snapshots that no save is using.
spare_snapshots: list[_native.Snapshot] = []
_saves: set["_Job"] = set()
_this_thread = threading.local()
_is_exiting = False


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

    def run() -> None:
        # The caller may be interrupted before it has listed the job.
        _saves.add(job)
        _this_thread.saves = True
        job.run()
        _saves.discard(job)

    try:
        if not _is_exiting:
            _thread.start_new_thread(run, ())
            _saves.add(job)
            return job.future
    except RuntimeError:
        pass  # Python can start no more threads.
    job.run()
    return job.future


def wait_for_saves() -> None:
    """Waits for the saves in the background so far, unless one of their callbacks is asking."""
    if not hasattr(_this_thread, "saves"):
        for job in _saves.copy():
            while not job.has_ended:
                time.sleep(0.001)
            _saves.discard(job)


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    wait_for_saves()


os.register_at_fork(after_in_child=_saves.clear)
# As `concurrent.futures` does. `atexit` would miss the processes that `multiprocessing` forks.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
