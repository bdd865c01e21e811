"""Shares the micro-batches of a script's unchanged run out over any number of ranks."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeVar

from ptc._micro_batches import MicroBatch, cut, passes_for
from ptc._order import checked, share_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Batching:
    """How the unchanged run groups samples into steps, as the job's first generation fixes it.

    That run gives each of `ranks` ranks micro-batches of `micro_batch` samples. An adapter lists
    them pass by pass, and within a pass rank by rank; we call them the original batches. Each
    counts equally in its step's loss, whatever its size.

    Where today's ranks divide them, they stay whole, so the step is the same for any loss.
    Otherwise they are cut again and weighted by samples, which is the same for a loss that is a
    mean over samples.

    Keep `dataclasses.asdict` of it with `Session.constant`.

    Attributes:
        ranks: For which the adapter lists the original batches. It is 1 if `global_batch` is no
            multiple of a pass of all ranks, since no unchanged run has such steps. A step is then
            simply the next `global_batch` samples.
    """

    ranks: int
    micro_batch: int
    global_batch: int

    @classmethod
    def of(cls, ranks: int, micro_batch: int, accumulation: int, global_batch: int | None) -> Self:
        """From the script's settings, and the `global_batch=` that it may have passed."""
        one_pass = ranks * checked("the batch of a device", micro_batch, 1)
        if global_batch is None:
            global_batch = one_pass * checked("the number of accumulated batches", accumulation, 1)
        global_batch = checked("global_batch", global_batch, 1)
        return cls(ranks if global_batch % one_pass == 0 else 1, micro_batch, global_batch)

    @property
    def regular(self) -> bool:
        """Whether a step is a whole number of original batches."""
        return self.global_batch % self.micro_batch == 0

    @property
    def batches(self) -> int:
        """How many batches `steps` gives a full step."""
        return self.global_batch // self.micro_batch if self.regular else 1

    def steps(self, batches: Iterable[Sequence[T]]) -> Iterator[list[Sequence[T]]]:
        """Groups an epoch's original batches by step. The last step may be short."""
        if self.regular:
            return _groups(batches, self.batches)
        samples = itertools.chain.from_iterable(batches)
        return ([batch] for batch in _groups(samples, self.global_batch))

    def passes(self, data_size: int, limit: int) -> int:
        """Of each rank in a full step, if a micro-batch may have `limit` samples today."""
        return self._passes(self.batches, self.global_batch, data_size, limit)

    def epoch_passes(self, batches: int, samples: int, data_size: int, limit: int) -> int:
        """Of each rank in an epoch. Only its last step may have fewer than `passes`."""
        count, size = (batches, self.batches) if self.regular else (samples, self.global_batch)
        full, rest = divmod(count, size)
        return full * self.passes(data_size, limit) + self._passes(rest, rest, data_size, limit)

    def fits(self, limit: int) -> bool:
        """Whether the original batches can stay whole, if a micro-batch may have `limit`."""
        return self.regular and limit >= self.micro_batch

    def share(
        self,
        step: Sequence[Sequence[T]],
        data_rank: int,
        data_size: int,
        limit: int,
        whole: bool = False,
    ) -> list[MicroBatch[Sequence[T]]]:
        """One rank's micro-batches of an item of `steps`. All ranks get equally many.

        With `whole`, fillers make up the numbers, and only `limit` makes it cut an original batch.
        """
        passes = self._passes(len(step), sum(map(len, step)), data_size, limit)
        whole = (whole or len(step) % data_size == 0) and self.fits(limit)
        if not whole and len(set(map(len, step))) == 1:
            return cut(list(itertools.chain.from_iterable(step)), passes, data_rank, data_size)
        # Samples of unequal batches have unequal weights, so no piece may mix two batches.
        counts = piece_counts(step, len(step) if whole else passes * data_size)
        pieces = [
            MicroBatch(
                batch[part.start : part.stop], len(part) * data_size / len(batch) / len(step)
            )
            for batch, count in zip(step, counts, strict=True)
            for part in spans(len(batch), count)
        ][data_rank::data_size]
        # Batch norm, a reason to keep batches whole, refuses a single sample.
        filler = MicroBatch(step[0] if whole else step[0][:1], 0.0)
        return [filler] * (passes - len(pieces)) + pieces

    def _passes(self, batches: int, samples: int, data_size: int, limit: int) -> int:
        if not self.regular:
            return passes_for(samples, limit, data_size)
        return passes_for(batches * passes_for(self.micro_batch, limit, 1), 1, data_size)


def _groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


def piece_counts(
    batches: Sequence[Sequence[T]], total: int, limit: int | None = None, smallest: int = 1
) -> list[int]:
    """Into how many pieces to cut each batch, so that the largest of `total` is smallest.

    There are more pieces if `limit` samples to a piece needs them, and fewer if a further cut would
    leave one under `smallest`. Of equal batches, the first is cut first.
    """
    sizes = list(map(len, batches))
    counts = [passes_for(size, limit, 1) if limit else 1 for size in sizes]
    for _ in range(total - sum(counts)):
        large = [at for at, size in enumerate(sizes) if size // (counts[at] + 1) >= smallest]
        if not large:
            break
        counts[max(large, key=lambda at: sizes[at] / counts[at])] += 1
    return counts


def spans(size: int, count: int) -> list[range]:
    """The places of `count` pieces in a batch of `size` samples."""
    return [share_of(range(size), index, count) for index in range(count)]
