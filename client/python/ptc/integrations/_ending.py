"""Saves the last step of a script whose framework is never told that training is over."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable

from ptc._errors import Timeout
from ptc.torch._session import Session

# Other ranks may end much later, or not at all if this one has failed. The commit needs no waiter.
_COMMIT_SECONDS = 10.0


def at_normal_exit(handler: Callable[[], None]) -> None:
    """Calls `handler` when this process ends, unless an exception ends it.

    Register it after attaching, so that it runs before the attachment is closed. It also runs after
    `_worker.leave`, and after `sys.exit` with any status.
    """
    process = os.getpid()

    def run() -> None:
        # An uncaught exception sets `last_value`.
        if os.getpid() == process and not hasattr(sys, "last_value"):
            handler()

    atexit.register(run)


def finish(session: Session, *, ends_step: bool) -> None:
    """`Session.finish` for an exit handler. The script may have destroyed the process group."""
    with contextlib.suppress(Timeout):
        session.finish(ends_step=ends_step, timeout=_COMMIT_SECONDS)
