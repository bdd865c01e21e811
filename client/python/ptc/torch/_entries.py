"""Values of a state that say for themselves how they are saved. Adapters use them."""

import abc
from typing import Generic, TypeVar

from torch.distributed.checkpoint.stateful import Stateful

from ptc.torch import _values
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part

T = TypeVar("T")


class Entry(abc.ABC):
    """A top-level value of a state, such as a ZeRO engine. `key` is its key there."""

    @abc.abstractmethod
    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        """Adds what this rank holds now. It should make no collective call."""

    @abc.abstractmethod
    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        """Asks for what this rank needs, and returns what is left to do after the load."""

    def request_weights(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        """The same for a snapshot of weights alone, as from `ptcctl import`."""
        return lambda: None


class RankZero(Entry, Generic[T]):
    """A small value that may differ by rank. Rank 0's is saved, and every rank gets it back.

    A value with `state_dict` and `load_state_dict` goes through those; only rank 0 calls the first.
    Any other is replaced.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        if ranks.rank == 0:
            value = self.value.state_dict() if isinstance(self.value, Stateful) else self.value
            part.put(key, _values.encode_exactly(key, value))

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        saved = snapshot.value(key)
        if isinstance(owner := self.value, Stateful):
            return lambda: owner.load_state_dict(saved())
        return lambda: setattr(self, "value", saved())
