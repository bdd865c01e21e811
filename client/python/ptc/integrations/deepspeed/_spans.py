"""Saves and loads ranges of flattened tensors under the tensors' real shapes.

ZeRO cuts a flattened tensor anywhere, also within a row. Such a range is a few boxes: the rest of
its first row, the whole rows, and the start of its last row.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ptc.torch._snapshot import Snapshot
from ptc.torch._tensors import as_shard
from ptc.torch._trees import Part

Dims = tuple[int, ...]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Dims, Dims]]:
    """The offset and shape of each box that makes up elements `[start, stop)`, in their order."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        offset = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(d for d, s in enumerate(strides) if start % s == 0 and s <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - offset[dim])
        yield offset, (*[1] * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


class Span(NamedTuple):
    """Elements `[start, stop)` of a tensor of `shape`, which lie from `place` on in a local one."""

    shape: Dims
    start: int
    stop: int
    place: int

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Span":
        return cls(tuple(shape), 0, math.prod(shape), 0)

    @classmethod
    def within(cls, shape: Sequence[int], first: int, count: int) -> "Span":
        """For a local tensor of `count` elements, which begins at element `first` of this one.

        `first` is negative if the local tensor begins earlier. The span may be empty.
        """
        start = max(first, 0)
        stop = max(start, min(first + count, math.prod(shape)))
        return cls(tuple(shape), start, stop, start - first)

    def add_to(self, part: Part, name: str, local: torch.Tensor) -> None:
        if self._is_whole:
            part.add(name, self.shaped(local))
        elif self.start < self.stop:
            part.put(
                name, [as_shard(name, view, self.shape, at) for view, at in self._views(local)]
            )

    def request(self, snapshot: Snapshot, name: str, local: torch.Tensor) -> None:
        if self._is_whole:
            snapshot.tensor(name, self.shaped(local))
        elif self.start < self.stop:
            snapshot.shards(name, self.shape, self._views(local))

    def _views(self, local: torch.Tensor) -> list[tuple[torch.Tensor, Dims]]:
        """Each box, and its offset in the whole tensor."""
        found = list(boxes(self.shape, self.start, self.stop))
        pieces = self._flat(local).split([math.prod(size) for _, size in found])
        return [(piece.view(size), at) for piece, (at, size) in zip(pieces, found, strict=True)]

    @property
    def _is_whole(self) -> bool:
        return self.stop - self.start == math.prod(self.shape)

    def _flat(self, local: torch.Tensor) -> torch.Tensor:
        return local.detach().view(-1)[self.place : self.place + self.stop - self.start]

    def shaped(self, local: torch.Tensor) -> torch.Tensor:
        # A parameter that ZeRO has left alone may have any strides.
        return local.detach() if local.shape == self.shape else self._flat(local).view(self.shape)
