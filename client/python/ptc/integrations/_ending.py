"""Saves the last step of a script whose framework is never told that training is over."""

import atexit
import builtins
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable

from ptc._errors import Timeout
from ptc.torch._session import Session

# Other ranks may end much later, or not at all if this one has failed. The commit needs no waiter.
_COMMIT_SECONDS = 10.0


def at_normal_exit(handler: Callable[[], None]) -> None:
    """Calls `handler` when this process ends, unless an exception or `sys.exit(1)` ends it.

    Register it after attaching, so that it runs before the attachment is closed. It also runs after
    `_worker.leave`, and after `raise SystemExit(1)`, of which an exit handler can learn nothing.
    """
    process = os.getpid()
    statuses = _watch_exits()

    def run() -> None:
        # An uncaught exception sets `last_value`.
        if os.getpid() != process or hasattr(sys, "last_value"):
            return
        if statuses and statuses[-1] not in (None, 0):
            message = f"the script called exit({statuses[-1]!r}), so ptc saves no last snapshot"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            handler()

    atexit.register(run)


def _watch_exits() -> list[object]:
    """A list that gets the status of each later call of `sys.exit` or `exit` in the main thread.

    A script that gives up, as on a loss of NaN, must not replace the job's last good snapshot.
    """
    statuses: list[object] = []

    def watched(original: Callable[[object], object]) -> Callable[[object], None]:
        def call(code: object = None) -> None:
            if threading.current_thread() is threading.main_thread():
                statuses.append(code)
            original(code)

        return call

    for module in sys, builtins:
        if "exit" in vars(module):
            vars(module)["exit"] = watched(module.exit)
    return statuses


def finish(session: Session, *, ends_step: bool) -> None:
    """`Session.finish` for an exit handler. The script may have destroyed the process group."""
    with contextlib.suppress(Timeout):
        session.finish(ends_step=ends_step, timeout=_COMMIT_SECONDS)
