"""Owns the demo's child processes, so that none outlives it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class DemoError(Exception):
    """The demo cannot go on, or one of its checks failed."""


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_status = 128 + number


@dataclass
class Process:
    name: str
    log: Path
    popen: subprocess.Popen[bytes]

    def ended(self) -> bool:
        return self.popen.poll() is not None


class Processes:
    """Starts processes, watches them, and ends them.

    Once it exists, Ctrl-C takes effect only inside `wait_until`. So it cannot come between
    making something and arranging its removal, nor cut the removal short.
    """

    def __init__(self) -> None:
        self._running: list[Process] = []
        self._signal: int | None = None
        for number in _STOP_SIGNALS:
            signal.signal(number, self._note_signal)

    def start(
        self,
        name: str,
        command: Sequence[str | Path],
        log: Path,
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        output: Path | None = None,
    ) -> Process:
        """Standard error goes to `log`, and so does standard output unless `output` is given."""
        log.write_bytes(b"")
        with log.open("ab") as stderr, output.open("wb") if output else log.open("ab") as stdout:
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **(environment or {})},
                cwd=cwd,
                # Out of reach of the terminal's Ctrl-C, but not of our own sudden death.
                start_new_session=True,
                preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        self._running.append(process := Process(name, log, popen))
        return process

    def wait_until(self, condition: Callable[[], T], what: str, timeout: float = 300) -> T:
        """Returns the first true result of `condition`. Fails as soon as any process does."""
        deadline = time.monotonic() + timeout
        while True:
            result = condition()
            if self._signal is not None:
                raise Interrupted(self._signal)
            for process in self._running:
                if status := process.popen.poll():
                    tail = "\n".join(process.log.read_text(errors="replace").splitlines()[-30:])
                    raise DemoError(f"{process.name} ended with status {status}:\n{tail}")
            if result:
                return result
            if time.monotonic() > deadline:
                raise DemoError(f"waited {timeout:g} s for {what}")
            time.sleep(0.02)

    def stop(self, processes: Sequence[Process]) -> None:
        """Their statuses count for nothing."""
        self._running = [process for process in self._running if process not in processes]
        for process in processes:
            process.popen.terminate()
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(timeout=15)
            process.popen.kill()
            process.popen.wait()

    def stop_all(self) -> None:
        self.stop(self._running)

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number
