"""The threads that finish work after its call has returned. Python waits for them at exit."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from pinmem import _native

# Each mostly sleeps until one copy ends, and so several streams' copies can end out of order.
_threads = ThreadPoolExecutor(8, "pinmem")
_snapshot = _native.Snapshot()
# Held from when a snapshot is taken until it has been saved.
_turn = threading.Lock()


def _reset_in_child() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)


def submit(what: str, work: Callable[[], None]) -> Future[None]:
    """Runs `work`, which has begun already and so cannot be cancelled."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            # Nobody may ever look at the future.
            logging.getLogger("pinmem").error("%s failed: %s", what, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        _threads.submit(run)
    except RuntimeError:
        # Python is exiting, and starts no more threads.
        run()
    return future


@contextlib.contextmanager
def snapshot() -> Iterator[_native.Snapshot]:
    """The process's one snapshot, once no save is using it."""
    with _turn:
        yield _snapshot
