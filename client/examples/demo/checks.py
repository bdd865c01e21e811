"""Reads what the workers reported, and checks it."""

import collections
import json
import math
from pathlib import Path
from typing import Any

from processes import DemoError

LOSS_TOLERANCE = 1e-5
# Relative to the norm.
GRADIENT_TOLERANCE = 1e-3

Record = dict[str, Any]


def read_records(folder: Path, event: str, generation: int | None = None) -> list[Record]:
    """The records of one kind so far, by generation."""
    paths = folder.glob(f"{'*' if generation is None else generation}-*.jsonl")
    # What follows the last newline is still being written.
    lines = [line for path in paths for line in path.read_text().split("\n")[:-1]]
    records = (record for record in map(json.loads, lines) if record["event"] == event)
    return sorted(records, key=lambda record: record["generation"])


def read_steps(folder: Path, generation: int | None = None) -> list[Record]:
    """Each step's loss and the norm of its gradient, in the order that they were taken."""
    ranks = collections.defaultdict(list)
    for record in read_records(folder, "step", generation):
        ranks[record["generation"], record["step"]].append(record)
    return [
        {
            "step": step,
            "loss": records[0]["loss"],
            "gradient": math.sqrt(sum(record["squares"] for record in records)),
        }
        for (_, step), records in sorted(ranks.items())
    ]


def check_traffic(rescale: Record) -> None:
    if not rescale["exact"]:
        raise DemoError("the plan was inexact: the spec does not describe the model's state")
    if rescale["moved_bytes"] != rescale["network_bytes"]:
        raise DemoError(
            f"the rescale moved {rescale['moved_bytes']} bytes, "
            f"but had planned {rescale['network_bytes']}"
        )


def check_state(left: list[Record], loaded: list[Record], step: int) -> int:
    """Checks that the new ranks loaded what the old ones had. Returns how many entries that is."""
    if not left or not loaded:
        raise DemoError(f"{len(left)} old and {len(loaded)} new ranks reported their state")
    if (steps := {record["step"] for record in left + loaded}) != {step}:
        raise DemoError(f"the rescale was at step {step}, but the ranks report {sorted(steps)}")
    before, after = _join_digests(left), _join_digests(loaded)
    if changed := sorted({name for name, _ in before.items() ^ after.items()}):
        raise DemoError(f"{len(changed)} entries changed at step {step}, first {changed[0]}")
    return len(before)


def check_losses(rescaled: list[Record], unchanged: list[Record]) -> float:
    """Checks that two runs took the same steps to the same losses. Returns the largest gap."""
    steps = [record["step"] for record in rescaled]
    if steps != [record["step"] for record in unchanged]:
        raise DemoError(f"steps were lost or repeated; the rescaled run took {steps}")
    gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(rescaled, unchanged, strict=True)]
    for step, gap in zip(steps, gaps, strict=True):
        if not gap <= LOSS_TOLERANCE:  # Also true of NaN.
            raise DemoError(f"the losses of step {step} differ by {gap:.1e}")
    return float(max(gaps))


def check_gradients(rescaled: list[Record], unchanged: list[Record]) -> None:
    for a, b in zip(rescaled, unchanged, strict=True):
        if not math.isclose(a["gradient"], b["gradient"], rel_tol=GRADIENT_TOLERANCE):
            norms = f"{a['gradient']:g} and {b['gradient']:g}"
            raise DemoError(f"the gradients of step {a['step']} have the norms {norms}")


def check_no_files(folder: Path) -> None:
    if files := [path for path in folder.rglob("*") if path.is_file()]:
        raise DemoError(f"the workers wrote {files[0]}")


def _join_digests(records: list[Record]) -> dict[str, str]:
    joined: dict[str, str] = {}
    for record in records:
        for name, digest in record["digests"].items():
            if joined.setdefault(name, digest) != digest:
                raise DemoError(f"the ranks disagree on {name} at step {record['step']}")
    return joined
