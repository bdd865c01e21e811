"""Deals the micro-batches of the unchanged run out to today's ranks.

A micro-batch is always collated whole, so that its padding and its labels are those of the
unchanged run. If several ranks share it, each keeps some of its rows.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ptc._micro_batches import MicroBatch, passes_for
from ptc._order import share_of
from ptc.integrations._batching import Batching, piece_counts
from ptc.integrations._feed import Cursor, Pass

T = TypeVar("T")


class Piece(NamedTuple):
    """What a rank takes for one pass: rows of the step's micro-batch `number`.

    A piece with no rows is a filler. It keeps the rank in step with the others, and counts nothing.
    """

    number: int
    rows: range


class Step(NamedTuple):
    """The sizes of all of a step's micro-batches, and this rank's pieces with their batches."""

    sizes: list[int]
    pieces: list[Piece]
    batches: list[Any]
    cursor: Cursor


def deal(sizes: Sequence[int], ranks: int, limit: int | None) -> list[list[Piece]]:
    """Equally many pieces for each rank, of at most `limit` rows. None keeps micro-batches whole.

    If the ranks divide the micro-batches, those go round as they do in the unchanged run.
    """
    wholes = [range(size) for size in sizes]
    needed = len(sizes) if limit is None else sum(passes_for(size, limit, 1) for size in sizes)
    passes = passes_for(needed, 1, ranks)
    counts = [1] * len(sizes) if limit is None else piece_counts(wholes, passes * ranks)
    pieces = [
        Piece(number, share_of(whole, index, count))
        for number, (whole, count) in enumerate(zip(wholes, counts, strict=True))
        for index in range(count)
    ]
    if len(pieces) > len(sizes):
        pieces.sort(key=lambda piece: -len(piece.rows))
    hands = (pieces[rank::ranks] for rank in range(ranks))
    return [[Piece(0, range(0))] * (passes - len(hand)) + hand for hand in hands]


def take_rows(batch: Any, rows: range, size: int) -> Any:
    """Those rows of a collated batch. None if it has not one row for each of its `size` samples."""
    if not isinstance(batch, Mapping):
        return None
    taken = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):
            taken[key] = take_rows(value, rows, size)
            if taken[key] is None:
                return None
        elif value is None or isinstance(value, bool | str):
            taken[key] = value
        elif _length(value) == size:
            taken[key] = value[rows.start : rows.stop]
        else:
            return None
    return type(batch)(taken)  # type: ignore[call-arg]


def _length(value: object) -> int | None:
    if isinstance(value, torch.Tensor):
        return len(value) if value.dim() else None
    return len(value) if isinstance(value, list) else None


_Plans = collections.deque[tuple[list[int], list[Piece]]]


@dataclasses.dataclass(frozen=True)
class Dealing(Batching):
    """Makes a `Feed` load the whole micro-batch of each piece that `hand` gives this rank.

    Without `hand` there are no original micro-batches, and the feed cuts each step by samples.
    """

    hand: Callable[[list[int]], list[Piece]] | None = None
    _plans: _Plans = dataclasses.field(default_factory=collections.deque)

    @property
    def regular(self) -> bool:
        return self.hand is not None

    def share(
        self,
        step: Sequence[Sequence[T]],
        data_rank: int,
        data_size: int,
        limit: int,
        whole: bool = False,
    ) -> list[MicroBatch[Sequence[T]]]:
        sizes = [len(batch) for batch in step]
        if self.hand is None:
            share = super().share(step, data_rank, data_size, limit)
            pieces = [Piece(0, range(len(part) if weight else 0)) for part, weight in share]
        else:
            pieces = self.hand(sizes)
            share = [MicroBatch(step[piece.number], 1.0) for piece in pieces]
        self._plans.append((sizes, pieces))
        return share

    def collect(self, passes: Iterable[Pass]) -> Iterator[Step]:
        """Joins the passes of an epoch of the feed, which plans ahead, with their plans."""
        self._plans.clear()
        batches = []
        for one in passes:
            batches.append(one.batch)
            if one.ends_step:
                yield Step(*self._plans.popleft(), batches, one.cursor)
                batches = []
