"""Reads one data rank's samples from its folder in the mount."""

import bisect
import errno
import itertools
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ptc._errors import Error, Fenced, Timeout
from ptc._order import Schedule, share_of

T = TypeVar("T")

_META_VERSION = 1
# What a mount gives while its daemon is dead, gone or starting.
_AWAY = (errno.ENOTCONN, errno.ECONNABORTED, errno.ENOENT, errno.ESTALE)
# EIO may mean that the node with the files is restarting, but more often that a file has changed.
_EIO_PATIENCE_SECONDS = 30.0
_QUIET_SECONDS = 5.0
_RETRY_SECONDS = 0.05
_OLD_MOUNT = (
    "If ptcd is running again, this process cannot see its new mount: give a container the folder "
    "above the mount with rslave propagation, which Kubernetes calls HostToContainer"
)


class Parts:
    """The samples that remain for a rank in one generation, numbered from 0 in reading order.

    It holds no open file, so it can be forked and pickled, and outlasts a restart of the daemon.

    Attributes:
        batches: Of the global batches.
        shares: Of this rank's samples.
        seed: Of the dataset's shuffle.
    """

    def __init__(self, folder: Path, data_rank: int, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        meta = json.loads(self._read(folder.parent / "meta.json"))
        if meta["version"] > _META_VERSION:
            raise Error(f"{folder.parent} has version {meta['version']}, which needs a newer ptc")
        first, end = meta["first_step"], meta["end_step"]
        batches = {first: meta["global_batch"]}
        batches |= {change["step"]: change["global_batch"] for change in meta["batch_changes"]}
        self.batches = _schedule(batches, end)
        shares = {
            step: len(share_of(range(batch), data_rank, meta["dp_size"]))
            for step, batch in batches.items()
        }
        self.shares = _schedule(shares, end) if first < end else self.batches
        self.seed = int(meta["seed"])
        self._extension: str = meta["extension"]
        # The names of the first parts, which hold the steps before `_listed_end`.
        self._names: list[str] = []
        self._listed_end: int = first
        self._last_offsets = ("", np.empty((0, 2), np.int64))

    def __len__(self) -> int:
        return self.shares.positions(self.shares.end_step).start

    def read(self, numbers: Iterable[int]) -> list[bytes]:
        """Neighbours take one read."""
        samples: list[bytes] = []
        located = [self._locate(number) for number in numbers]
        runs = itertools.groupby(enumerate(located), lambda at: (at[1][0], at[1][1] - at[0]))
        for (part, _), run in runs:
            ranges = self._offsets(part)[[row for _, (_, row) in run]].tolist()
            base = ranges[0][0]
            data = self._read(self._folder / (part + self._extension), range(base, ranges[-1][1]))
            samples += (data[begin - base : end - base] for begin, end in ranges)
        return samples

    def _locate(self, number: int) -> tuple[str, int]:
        """The part, and the sample's row in it."""
        if not 0 <= number < len(self):
            raise IndexError(f"this rank has {len(self)} samples left, and no sample {number}")
        step = self.shares.step_at(number)
        while step >= self._listed_end:
            self._patiently(self._folder, self._list_further)
        name = self._names[bisect.bisect(self._names, step, key=_first_step) - 1]
        return name, number - self.shares.positions(_first_step(name)).start

    def _list_further(self) -> None:
        """A long run has millions of parts, which the mount lists in order."""
        count = 2 * len(self._names) + 16
        with os.scandir(self._folder) as entries:
            names = (e.name.removesuffix(".ids") for e in entries if e.name.endswith(".ids"))
            self._names = list(itertools.islice(names, count))
        complete = len(self._names) < count
        self._listed_end = self.shares.end_step if complete else _first_step(self._names[-1])

    def _offsets(self, part: str) -> NDArray[np.int64]:
        name, offsets = self._last_offsets
        if name != part:
            words = self._read(self._folder / f"{part}.offsets").split()
            offsets = np.array(list(map(int, words)), np.int64).reshape(-1, 2)
            self._last_offsets = part, offsets
        return offsets

    def _read(self, path: Path, span: range | None = None) -> bytes:
        return self._patiently(path, lambda: _read_once(path, span))

    def _patiently(self, path: Path, access: Callable[[], T]) -> T:
        began, warned = time.monotonic(), False
        while True:
            try:
                return access()
            except OSError as error:
                self._check_generation()
                waited = time.monotonic() - began
                problem = f"cannot read {path}: {error.strerror}"
                if error.errno not in _AWAY:
                    patience = _EIO_PATIENCE_SECONDS if error.errno == errno.EIO else 0
                    if waited >= min(patience, self._timeout):
                        raise Error(f"{problem}; ptcd's log has the cause") from None
                elif waited >= self._timeout:
                    raise Timeout(
                        f"{problem}; ptcd was not back after {waited:.0f} s. {_OLD_MOUNT}"
                    ) from None
                if waited > _QUIET_SECONDS and not warned:
                    warned = True
                    hint = f". {_OLD_MOUNT}" if error.errno in _AWAY else ""
                    warnings.warn(f"{problem}; still trying{hint}", RuntimeWarning, stacklevel=2)
            time.sleep(_RETRY_SECONDS)

    def _check_generation(self) -> None:
        own = self._folder.parent
        try:
            current = os.readlink(own.with_name("current"))
        except OSError:
            return
        if int(current.removeprefix("gen-")) > int(own.name.removeprefix("gen-")):
            raise Fenced(f"{own} is gone, since the job has moved on to {current}") from None


def _first_step(part: str) -> int:
    return int(part.removeprefix("step-"))


def _schedule(sizes: dict[int, int], end_step: int) -> Schedule:
    spans = itertools.pairwise([*sizes, end_step])
    total = sum(sizes[begin] * (end - begin) for begin, end in spans)
    return Schedule(total, min(sizes), sizes, end_step)


def _read_once(path: Path, span: range | None) -> bytes:
    # Unbuffered, since a buffer would read a whole MiB for a batch of any size.
    with path.open("rb", buffering=0) as file:
        span = range(os.fstat(file.fileno()).st_size) if span is None else span
        pieces, at = [], span.start
        while at < span.stop:
            if not (piece := os.pread(file.fileno(), span.stop - at, at)):
                raise OSError(errno.EIO, f"it ends at byte {at}, before {span.stop}")
            pieces.append(piece)
            at += len(piece)
    return b"".join(pieces)
