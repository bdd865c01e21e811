"""Times the steps of two runs that take turns, so that the machine's drift hits both alike."""

import functools
import os
import time
from pathlib import Path

from tests.frameworks import probe

KINDS = ("stock", "ptc")
# By which the scripts multiply their batch.
SCALE = int(os.environ.get("BATCH_SCALE", 1))

_began = None


def make_pipes(folder, ranks):
    """`folder` is the parent of both runs' folders."""
    for rank in range(ranks):
        for kind in KINDS:
            os.mkfifo(Path(folder, f"to-{kind}-{rank}"))


def tick(step):
    """Call it once a step. It returns when the other run has made its step, or has ended."""
    global _began
    ended = time.perf_counter()
    own, other = _pipes()
    if _began is None:
        _pin()
    else:
        probe.record(step, seconds=ended - _began)
    if _began is not None or not _in_job():
        os.write(other, b".")
    os.read(own, 1)
    _began = time.perf_counter()


def _pin():
    """The same rank of both runs gets the same core, since one may be slower than another."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[int(os.environ["RANK"]) % len(cores)]})


def _in_job():
    return "PTC_JOB" in os.environ


@functools.cache
def _pipes():
    """Both runs open them in the same order, since an open waits for the other end."""
    own = KINDS[_in_job()]
    ends = {
        kind: os.open(
            probe.folder().parent / f"to-{kind}-{os.environ['RANK']}",
            os.O_RDONLY if kind == own else os.O_WRONLY,
        )
        for kind in KINDS
    }
    return ends.pop(own), *ends.values()
