"""The micro-batches that the unchanged script trains on the first generation's ranks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from ptc.integrations._batching import Batching

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Accumulation(Batching):
    """DeepSpeed accumulates across the end of an epoch, so an epoch may begin within a step.

    `steps` then yields the rest of that step first.

    Attributes:
        carried: Gives the number of original batches that the step had when the epoch began.
    """

    carried: Callable[[], int]

    def steps(self, batches: Iterable[Sequence[T]]) -> Iterator[list[Sequence[T]]]:
        batches = iter(batches)
        if head := list(itertools.islice(batches, self._missing)):
            yield head
        yield from super().steps(batches)

    def epoch_passes(self, batches: int, samples: int, data_size: int, limit: int) -> int:
        head = min(batches, self._missing)
        counts = [(head, 0), (batches - head, samples)]
        return sum(Batching.epoch_passes(self, *each, data_size, limit) for each in counts)

    @property
    def _missing(self) -> int:
        return -self.carried() % self.batches


def rank_samples(
    sampler: DistributedSampler[Any], batching: Batching, drop_last_batch: bool
) -> int:
    """How many samples of an epoch each of the first generation's ranks trains on."""
    total, ranks = len(sampler.dataset), batching.ranks  # type: ignore[arg-type]
    count = total // ranks if sampler.drop_last else -(-total // ranks)
    whole = batching.micro_batch if batching.regular else batching.global_batch
    return count - count % whole if drop_last_batch else count


def original_batches(
    sampler: DistributedSampler[Any], batching: Batching, drop_last_batch: bool
) -> Iterator[list[int]]:
    """Of the sampler's present epoch, pass by pass, and within a pass rank by rank."""
    whole: DistributedSampler[Any] = DistributedSampler(
        sampler.dataset, 1, 0, sampler.shuffle, sampler.seed
    )
    whole.set_epoch(sampler.epoch)
    ranks = batching.ranks
    # The sampler makes the ranks' shares equal with samples from the start of the epoch.
    total = ranks * rank_samples(sampler, batching, drop_last_batch)
    order = list(itertools.islice(itertools.cycle(whole), total))
    size = ranks * batching.micro_batch
    starts = range(0, total, size)
    return (order[start + rank : start + size : ranks] for start in starts for rank in range(ranks))
