"""What Accelerate's own loaders give each of N ranks, worked out for all ranks at once.

A *pass* is one turn of the script's loop over its loader. Here it is a list with one micro-batch
for each rank, and a micro-batch is a list of sample numbers or of samples. It is empty where the
rank's loader has ended before the others'.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle, islice
from typing import Any, TypeVar

from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import BatchSampler, DataLoader

T = TypeVar("T")


class StockOrder:
    """The passes that a loader of a map-style dataset has once it is prepared on `ranks` ranks.

    Accelerate itself seeds the sampler, so making this draws from PyTorch's global generator what
    `prepare` would. The order of a shuffled epoch then depends on:

    - With `use_seedable_sampler`: the epoch, and `data_seed` or else `torch.initial_seed()`.
    - Without, on several ranks: the state of `sampler.generator`, which Accelerate makes if there
      is none. Every epoch advances it, and rank 0's counts.
    - Without, on one rank or with `dispatch_batches`: the same if the script gave a generator,
      else the state of the global generator.
    """

    def __init__(self, loader: DataLoader[Any], ranks: int, config: DataLoaderConfiguration):
        self._ranks = ranks
        self._config = config
        self._drop_last = loader.drop_last
        # Rank 0's loader. It is never read: it holds the sampler, and knows the epoch's length.
        self._prepared = prepare_data_loader(
            loader,
            num_processes=ranks,
            process_index=0,
            split_batches=config.split_batches,
            put_on_device=True,
            dispatch_batches=bool(config.dispatch_batches),
            even_batches=config.even_batches,
            use_seedable_sampler=config.use_seedable_sampler,
            data_seed=config.data_seed,
        )
        batches = self._prepared.sampler
        if not isinstance(batches, BatchSampler):
            batches = self._prepared.batch_sampler
        self._shard = batches if isinstance(batches, BatchSamplerShard) else None
        self.batch_sampler = batches if self._shard is None else self._shard.batch_sampler

    def __len__(self) -> int:
        """The passes of an epoch, which is `len` of rank 0's prepared loader."""
        if self._shard is not None:
            return len(self._shard)
        batches = len(self.batch_sampler)
        if self._config.split_batches:
            return batches
        return batches // self._ranks if self._drop_last else -(-batches // self._ranks)

    def set_epoch(self, epoch: int) -> None:
        """Tells the sampler or the dataset, as Accelerate does."""
        self._prepared.set_epoch(epoch)

    def passes(self, epoch: int) -> Iterator[list[list[int]]]:
        """Sets the epoch, and reads the sampler lazily."""
        self.set_epoch(epoch)
        split = self._config.split_batches
        if self._config.dispatch_batches:
            return dispatched_passes(
                self.batch_sampler, self._ranks, split_batches=split, drop_last=self._drop_last
            )
        return sharded_passes(
            self.batch_sampler,
            self._ranks,
            split_batches=split,
            even_batches=self._config.even_batches,
        )


def sharded_passes(
    batch_sampler: Iterable[Sequence[T]],
    ranks: int,
    *,
    split_batches: bool = False,
    even_batches: bool = True,
) -> Iterator[list[list[T]]]:
    """The passes of `BatchSamplerShard`, the default for a map-style dataset.

    The batch sampler is read once. Its `batch_size` and `drop_last` count if it has them.
    """
    size: int | None = getattr(batch_sampler, "batch_size", None)
    drop_last: bool = getattr(batch_sampler, "drop_last", False)
    batches = (list(batch) for batch in batch_sampler)
    if ranks == 1:  # Accelerate leaves the sampler alone, so nothing is padded.
        yield from ([batch] for batch in batches)
        return
    if split_batches and (size is None or size % ranks):
        raise ValueError(f"split_batches needs a batch size that {ranks} divides, not {size}")

    group_size = 1 if split_batches else ranks
    first: list[list[T]] = []
    rest: list[list[T]] = []
    for group in groups(batches, group_size):
        first = first or [batch.copy() for batch in group]
        rest = group
        if len(group) == group_size and size in (None, len(group[-1])):
            rest = []
            yield _cut(group[0], ranks, len(group[0]) // ranks) if split_batches else group
    if drop_last or not rest:
        return

    if size is None:
        yield list(islice(chain(rest, cycle(first if even_batches else [[]])), ranks))
        return
    samples = list(chain(*rest))
    if even_batches:
        samples += islice(cycle(chain(*first)), size * group_size - len(samples))
    yield _cut(samples, ranks, size * group_size // ranks)


def dispatched_passes(
    batches: Iterable[Sequence[T]],
    ranks: int,
    *,
    split_batches: bool = False,
    drop_last: bool = False,
    padding: list[T] | None = None,
) -> Iterator[list[list[T]]]:
    """The passes of `DataLoaderDispatcher`, the default for an iterable dataset.

    `batches` are those of the unprepared loader, and `drop_last` is that loader's. Accelerate
    collates each batch before it joins and cuts them.

    The epoch's first samples pad its last pass. They are put into `padding` if that is empty, so
    that it can be passed again when `batches` begin in the middle of the epoch.
    """
    padding = [] if padding is None else padding
    group_size = 1 if split_batches else ranks
    joined = (
        list(chain(*group))
        for group in groups(batches, group_size)
        if len(group) == group_size or not drop_last
    )
    samples = next(joined, None)
    while samples:
        padding[:] = padding or samples[:ranks]
        size, uneven = divmod(len(samples), ranks)
        # It reads ahead only where it must, so that a dataset's state is that of the next pass.
        following = next(joined, None) if uneven else None
        if uneven and following is None and not drop_last:
            samples, size = samples + padding, size + 1
        yield _cut(samples, ranks, size)
        samples = following or next(joined, None)


def streamed_passes(
    samples: Iterable[T],
    ranks: int,
    batch_size: int,
    *,
    split_batches: bool = False,
    drop_last: bool = False,
    padding: list[T] | None = None,
) -> Iterator[list[list[T]]]:
    """The same for `IterableDatasetShard`: an iterable dataset with `dispatch_batches=False`."""
    padding = [] if padding is None else padding
    total = batch_size if split_batches else batch_size * ranks
    for group in groups(samples, total):
        padding[:] = padding or group
        if len(group) < total and drop_last:
            return
        if ranks > 1:
            group += islice(cycle(padding), total - len(group))
        yield _cut(group, ranks, total // ranks)


def groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group
        if len(group) < size:
            return


def _cut(samples: list[T], ranks: int, size: int) -> list[list[T]]:
    return [samples[rank * size : (rank + 1) * size] for rank in range(ranks)]
