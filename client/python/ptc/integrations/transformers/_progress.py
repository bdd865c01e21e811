"""All that the Trainer's loop knows besides the model, the optimizer and the scheduler."""

from collections.abc import Callable
from typing import Any, TypedDict

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.integrations._feed import Cursor
from ptc.integrations.transformers._attributes import Saved
from ptc.torch._entries import Entry, RankZero
from ptc.torch._ranks import Ranks
from ptc.torch._session import Session
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part

KEY = "trainer"
VERSION = 1
_OWN = f"{KEY}.attributes"
# Of a larger attribute, only rank 0's copy is kept.
_OWN_LIMIT_BYTES = 1 << 20


class Record(TypedDict):
    """What a snapshot holds, in built-in types. It does not depend on the number of ranks."""

    version: int
    # The fields of `TrainerState`.
    state: dict[str, Any]
    # Where the last step ended, and what the data's `Source` remembers.
    cursor: Cursor | None
    source: dict[str, Any]
    # Whether the cursor's epoch is over, and whether all of training is.
    epoch_over: bool
    stopped: bool
    # The counters behind the logged losses, and the running loss of each rank of the unchanged run.
    counters: dict[str, Any]
    losses: list[float]
    seconds: float
    # What the loss is a mean over.
    unit: tuple[Any, ...] | None
    # What callbacks remember, and the parameters that they have frozen or thawed.
    attributes: Saved
    trainable: dict[str, bool]


def peek(session: Session) -> Record | None:
    """The record that this generation starts from, with this rank's own attributes, if any."""
    if not session.resumes:
        return None
    record: Record | None = session.peek(KEY)
    if not isinstance(record, dict) or "cursor" not in record:
        raise Error(
            f"job {session.job.name!r} was not trained by ptc's Trainer. Export its weights with "
            "`ptcctl export`, and import them into a new job"
        )
    if record["version"] > VERSION:
        raise Error(f"the Trainer's state has version {record['version']}, which needs a newer ptc")
    record["attributes"] |= session.peek(_OWN, {})
    return record


class Progress(Entry):
    """Saves what `collect` returns, which all ranks call together. `peek` reads it."""

    def __init__(self, collect: Callable[[], Record]) -> None:
        self._collect = collect

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        record = self._collect()
        RankZero(record).add_to(part, key, ranks)
        own = record["attributes"] if ranks.rank else {}
        part.add(_OWN, PerRank({k: v for k, v in own.items() if len(v) < _OWN_LIMIT_BYTES}))

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        snapshot.wanted |= {key, _OWN}
        return lambda: None
