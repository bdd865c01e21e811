"""Deals the micro-batches of the unchanged run out to today's ranks.

In the unchanged run, each of the first generation's ranks has one micro-batch for each
`batch_idx`. A script logs values that belong to one of those, such as rank 0's loss. So a piece
that is cut here remembers its micro-batch, and holds no samples of another.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ptc._micro_batches import passes_for
from ptc.integrations._batching import piece_counts, spans

# A further pass must shorten the step to this share, since small passes use a device badly.
_WORTH_A_PASS = 0.9


class Piece(NamedTuple):
    """Samples `start` to `stop` of the `size` that `rank` of the unchanged run has in a `batch`."""

    batch: int
    rank: int
    start: int
    stop: int
    size: int

    @property
    def samples(self) -> int:
        return self.stop - self.start

    @property
    def share(self) -> float:
        return self.samples / self.size


class Turn(NamedTuple):
    """What one rank computes in one pass. A filler repeats another rank's, and must not count."""

    pieces: tuple[Piece, ...]
    filler: bool = False


@dataclasses.dataclass(frozen=True)
class Dealer:
    """All ranks get equally many turns.

    Attributes:
        ranks: Today's.
        limit: The most samples of a turn, unless `one_pass`.
        smallest: The fewest samples of a piece. With None, micro-batches stay whole.
        one_pass: Each rank gets one turn, even if that joins several micro-batches.
        same_sizes: The turns of a pass are whole micro-batches of one size, as for evaluation.
        repeated: Rank 0 gets every micro-batch, and the others repeat it as a filler.
    """

    ranks: int
    limit: int | None = None
    smallest: int | None = 1
    one_pass: bool = False
    same_sizes: bool = False
    repeated: bool = False

    def deal(self, sizes: Sequence[Sequence[int]], first: int, rank: int) -> list[Turn]:
        """`sizes` has the micro-batches of batch `first` and those after it, rank by rank."""
        return [
            Turn(tuple(p._replace(batch=first + p.batch) for p in turn.pieces), turn.filler)
            for turn in _table(self, tuple(map(tuple, sizes)))[rank :: self.ranks]
        ]


@functools.lru_cache(maxsize=16)
def _table(dealer: Dealer, sizes: tuple[tuple[int, ...], ...]) -> list[Turn]:
    """The turns pass by pass, and within a pass rank by rank."""
    ranks = dealer.ranks
    whole = [
        Piece(batch, rank, 0, size, size)
        for batch, row in enumerate(sizes)
        for rank, size in enumerate(row)
        if size
    ]
    if dealer.repeated:
        return [turn for piece in whole for turn in _filled([piece], ranks)]
    if dealer.same_sizes:
        alike = itertools.groupby(sorted(whole, key=_larger_first), _larger_first)
        return [turn for _, pieces in alike for turn in _filled(list(pieces), ranks)]
    if dealer.one_pass and len(whole) > ranks:
        return [Turn(tuple(whole[rank::ranks])) for rank in range(ranks)]

    limit = None if dealer.one_pass else dealer.limit
    passes = passes_for(len(_cut(whole, 0, limit, None)), 1, ranks)
    pieces = _cut(whole, passes * ranks, limit, dealer.smallest)
    if len(pieces) > len(whole) and not dealer.one_pass:
        finer = _cut(whole, (passes + 1) * ranks, limit, dealer.smallest)
        faster = _duration(finer, ranks) <= _WORTH_A_PASS * _duration(pieces, ranks)
        # A lone sample trips scripts up that squeeze their outputs.
        if faster and len(finer) == (passes + 1) * ranks and finer[-1].samples > 1:
            pieces = finer
    return _filled(pieces, ranks)


def _cut(whole: list[Piece], total: int, limit: int | None, smallest: int | None) -> list[Piece]:
    """As near to `total` pieces as it can. Rank 0's batch, whose values get logged, is cut last."""
    backwards = [range(piece.size) for piece in reversed(whole)]
    counts = piece_counts(backwards, total if smallest else 0, limit, smallest or 1)[::-1]
    if sum(counts) == len(whole):
        return whole
    pieces = (
        piece._replace(start=span.start, stop=span.stop)
        for piece, count in zip(whole, counts, strict=True)
        for span in spans(piece.size, count)
    )
    return sorted(pieces, key=_larger_first)


def _larger_first(piece: Piece) -> int:
    return -piece.samples


def _duration(pieces: list[Piece], ranks: int) -> int:
    """A pass lasts as long as its largest piece, which is its first."""
    return sum(piece.samples for piece in pieces[::ranks])


def _filled(pieces: list[Piece], ranks: int) -> list[Turn]:
    fillers = [Turn((pieces[-1],), filler=True)] * (-len(pieces) % ranks)
    return [Turn((piece,)) for piece in pieces] + fillers
