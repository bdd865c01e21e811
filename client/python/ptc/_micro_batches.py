"""Cuts a global batch into each data rank's micro-batches."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from ptc._errors import Error
from ptc._order import checked, share_of

T = TypeVar("T")


class MicroBatch(NamedTuple, Generic[T]):
    """The samples of one forward and backward pass.

    Multiply their mean loss by `weight`. Summed over a rank's passes and averaged over the data
    ranks, as DDP and FSDP2 do with gradients, that gives the mean loss of the global batch.

    A weight of 0 marks a filler: a rank with fewer samples than passes borrows the global batch's
    first sample, so that it still takes part in every collective call.
    """

    samples: T
    weight: float


def micro_batches(
    samples: Sequence[T], micro_batch: int, data_rank: int, data_size: int
) -> list[MicroBatch[Sequence[T]]]:
    """One data rank's part of the global batch `samples`, in pieces of at most `micro_batch`.

    All ranks get equally many pieces, and none is empty. Fillers come first.
    """
    data_size = checked("data_size", data_size, 1)
    data_rank = checked("data_rank", data_rank, 0, data_size - 1)
    if not len(samples):
        raise Error("a global batch needs at least one sample")
    passes = passes_for(len(samples), checked("micro_batch", micro_batch, 1), data_size)
    return cut(samples, passes, data_rank, data_size)


def passes_for(global_batch: int, micro_batch: int, data_size: int) -> int:
    return -(-global_batch // (data_size * micro_batch))


def cut(
    samples: Sequence[T], passes: int, data_rank: int, data_size: int
) -> list[MicroBatch[Sequence[T]]]:
    """The rank's share as `passes` pieces whose sizes differ by one at most."""
    share = share_of(range(len(samples)), data_rank, data_size)
    pieces = (share_of(share, index, passes) for index in range(min(passes, len(share))))
    real = [
        MicroBatch(samples[piece.start : piece.stop], len(piece) * data_size / len(samples))
        for piece in pieces
    ]
    return [MicroBatch(samples[:1], 0.0)] * (passes - len(real)) + real
