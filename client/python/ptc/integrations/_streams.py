"""Reads an iterable dataset so that a restart can find its place again.

Every rank reads the whole stream. To resume, a dataset either has `state_dict` and
`load_state_dict`, or gives the same samples each time and is read again up to the place.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils import data

from ptc.integrations._readers import worker_options
from ptc.torch import _random
from ptc.torch._fetcher import unchanged

# Turns the loader's batches into the original batches of `Batching`, as by padding the last pass.
Arrange = Callable[[Iterator[list[Any]]], Iterable[list[Any]]]

_HUGGING_FACE = "datasets.iterable_dataset"


class Stream:
    """The samples of a loader over an iterable dataset, in its order and not yet collated."""

    def __init__(self, loader: data.DataLoader[Any], batch_size: int, seed: int) -> None:
        self._loader = loader
        self._batch_size = batch_size
        self._seed = seed
        self.dataset: Any = loader.dataset
        # Hugging Face's datasets repeat exactly, but their state leaves out buffered samples.
        self.repeats = any(kind.__module__ == _HUGGING_FACE for kind in type(self.dataset).mro())
        # With workers, the copies that move on are theirs.
        usable = loader.num_workers == 0 and not self.repeats
        self.stateful = usable and isinstance(self.dataset, Stateful)

    def state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self.stateful else None

    def batches(self, epoch: int) -> Iterator[list[Any]]:
        loader = self._loader
        yield from data.DataLoader(
            self.dataset,
            self._batch_size,
            drop_last=loader.drop_last,
            collate_fn=unchanged,
            generator=torch.Generator().manual_seed(_random.seed_of((self._seed, epoch))),
            **worker_options(loader),
        )
