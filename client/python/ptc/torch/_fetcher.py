"""Reads and collates batches, so that what a sample draws at random is the same on every mesh."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch.utils import data

from ptc._micro_batches import MicroBatch
from ptc.torch import _random

T = TypeVar("T")

# A dataset's seed and a sample's position in training, from which its draws follow.
Key = tuple[int, ...]


class Request(list[Any]):
    """The indices of one batch, with a key for each."""

    def __init__(self, indices: Iterable[Any], keys: Sequence[Key]) -> None:
        super().__init__(indices)
        self.keys = keys


class Fetcher(data.Dataset[Any]):
    """Stands for a map-style dataset in a DataLoader whose `collate_fn` is `unchanged`.

    It takes a `Request`, or a list of `MicroBatch`es of them. All other attributes are the
    dataset's, for a `worker_init_fn` that reads or sets them.
    """

    _ptc_dataset: Any
    _ptc_collate: Callable[[Any], Any]
    _ptc_draws: bool

    def __init__(self, dataset: object, collate: Callable[[Any], Any]) -> None:
        vars(self).update(_ptc_dataset=dataset, _ptc_collate=collate, _ptc_draws=False)

    def __getitems__(self, request: Sequence[Any]) -> Any:
        if isinstance(request, Request):
            return self._ptc_batch(request)
        if request and isinstance(request[0], MicroBatch):
            return [MicroBatch(self.__getitems__(part), weight) for part, weight in request]
        return self._ptc_collate(self._ptc_read_together(request))

    def __getitem__(self, index: Any) -> Any:
        return self._ptc_dataset[index]

    def __len__(self) -> int:
        return len(self._ptc_dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_ptc_", "__")):  # As while it is unpickled.
            raise AttributeError(name)
        return getattr(self._ptc_dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ptc_dataset, name, value)

    def _ptc_batch(self, request: Request) -> Any:
        """Seeding costs more than many a read, so it begins once the dataset is seen to draw."""
        before = _random.states(_random.CPU)
        if not self._ptc_draws:
            samples = self._ptc_read_together(list(request))
            vars(self)["_ptc_draws"] = _random.drawn_since(before)
            if not self._ptc_draws and self._ptc_collate is data.default_collate:
                return data.default_collate(samples)  # It draws nothing either.
        try:
            if self._ptc_draws:
                samples = list(map(self._ptc_read_seeded, request, request.keys))
            _random.seed_all((*request.keys[0], 0))
            return self._ptc_collate(samples)
        finally:
            _random.resume(_random.CPU, before)

    def _ptc_read_seeded(self, index: Any, key: Key) -> Any:
        _random.seed_all(key)
        return self._ptc_dataset[index]

    def _ptc_read_together(self, indices: Sequence[Any]) -> Any:
        if together := getattr(self._ptc_dataset, "__getitems__", None):
            return together(indices)
        return [self._ptc_dataset[index] for index in indices]


def unchanged(batch: T) -> T:
    return batch
