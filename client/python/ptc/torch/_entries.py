"""Values of a state that say for themselves how they are saved. Adapters use them."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch.distributed.checkpoint.stateful import Stateful

from ptc._arrays import Shard
from ptc.torch import _tensors, _values
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Boxes, Later, Snapshot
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


def as_boxes(name: str, tensor: torch.Tensor, global_shape: Sequence[int], boxes: Boxes) -> Shard:
    """For `Part.put`: a local tensor that holds these boxes. `Snapshot.boxes` loads them."""
    whole = _tensors.as_shard(name, tensor.detach(), global_shape, ())
    return Shard(whole.array, global_shape, boxes=boxes, dtype=whole.dtype)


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
