"""A thread that does work for the main one, out of the reach of signal handlers.

A handler can raise at any line of Python, and would leave a lock of `concurrent.futures` or of a Condition taken for
ever. A SimpleQueue and a bare lock are each used in one call, which either happens or does not.
"""

import atexit
import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

Errands = SimpleQueue[tuple[Callable[[], None], Callable[[], None]] | None]  # what to do, and how to say it is done


def _serve(errands: Errands) -> None:
    while errand := errands.get():
        try:
            errand[0]()
        finally:
            errand[1]()
        del errand  # or its model would stay in memory


def _stop(errands: Errands, thread: threading.Thread) -> None:
    """It may not be in compiled code while the interpreter frees what that reads."""
    errands.put(None)
    thread.join()


@cache
def _errands(process: int) -> Errands:
    errands = Errands()
    thread = threading.Thread(target=_serve, args=(errands,), name="lmkiln-step", daemon=True)
    thread.start()
    atexit.register(_stop, errands, thread)
    return errands


def stand_in_for(work: Callable[[], None]) -> None:
    """Wait for `work`, which must raise nothing. If the wait is interrupted, the work is finished all the same."""
    done = threading.Lock()
    done.acquire()
    _errands(os.getpid()).put((work, done.release))
    done.acquire()
