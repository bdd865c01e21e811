"""Turns a script's loader into the one that a rank of the unchanged run would have."""

import contextlib
import copy
import hashlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset

T = TypeVar("T")

# The usual names under which a dataset or a sampler keeps its place among the ranks.
_RANK_NAMES = ("rank", "global_rank")
_SIZE_NAMES = ("world_size", "num_replicas", "num_ranks", "world")
# So many of a subset's first indices are enough to tell two random splits apart.
_SPLIT_INDICES = 64
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def identity() -> tuple[int, int]:
    """The rank and the number of ranks, as the script sees them now."""
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextlib.contextmanager
def as_rank(rank: int, size: int) -> Iterator[None]:
    """The trainer, `torch.distributed` and the environment tell the script that it is this rank."""
    before, functions = identity(), (dist.get_rank, dist.get_world_size)
    if before == (rank, size):
        yield
        return

    def answering(answer: int, real: Callable[[Any], int]) -> Callable[..., int]:
        return lambda group=None: answer if group is None else real(group)

    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(rank), str(size)
    dist.get_rank, dist.get_world_size = map(answering, (rank, size), functions)
    try:
        yield
    finally:
        os.environ["RANK"], os.environ["WORLD_SIZE"] = map(str, before)
        dist.get_rank, dist.get_world_size = functions


def changed(original: T, **attributes: object) -> T:
    """A shallow copy. It passes by `DataLoader`'s guard, and gets workers of its own."""
    other = copy.copy(original)
    vars(other).update(attributes)
    if isinstance(other, DataLoader):
        other._iterator = None
    return other


def sampler_of(loader: object) -> Any:
    """What gives the loader its indices, below any batch sampler."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader if batch_sampler is None else batch_sampler, "sampler", batch_sampler)


def batch_size_of(loader: object) -> int | None:
    """None unless the loader makes batches of a fixed size."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return batch_sampler.batch_size if type(batch_sampler) is BatchSampler else None


def with_batch_size(loader: DataLoader[Any], size: int) -> DataLoader[Any]:
    batch_sampler = changed(loader.batch_sampler, batch_size=size)
    return changed(loader, batch_size=loader.batch_size and size, batch_sampler=batch_sampler)


def with_sampler(loader: DataLoader[Any], sampler: object) -> DataLoader[Any]:
    if loader.batch_sampler is None or loader.batch_sampler is sampler_of(loader):
        place = "sampler" if loader.batch_sampler is None else "batch_sampler"
        return changed(loader, **{place: sampler})
    batch_sampler = changed(loader.batch_sampler, sampler=sampler)
    return changed(loader, sampler=sampler, batch_sampler=batch_sampler)


def for_rank(loader: Any, rank: int, size: int, *, copy_stream: bool = False) -> Any:
    """Tells the sampler and the iterable dataset that they serve `rank` of `size` ranks.

    The dataset is changed in place unless `copy_stream`, so that the script's calls reach it.
    """
    if not isinstance(loader, DataLoader):
        return loader
    other = _own_copy(loader) if copy_stream else loader
    if isinstance(loader.dataset, IterableDataset):
        if copy_stream:
            other = changed(other, dataset=_own_copy(loader.dataset))
        vars(other.dataset).update(_place(loader.dataset, rank, size))
    elif (place := _place(sampler_of(loader), rank, size)) or copy_stream:
        other = with_sampler(other, _own_copy(sampler_of(loader), **place))
    return other


def split_digest(dataset: object) -> str:
    """Of the samples that `Subset`s choose, as from `random_split`. It reads no sample."""
    digest = hashlib.sha256()
    while isinstance(dataset, Subset):
        digest.update(np.asarray(dataset.indices[:_SPLIT_INDICES], np.int64).tobytes())
        dataset = dataset.dataset
    return digest.hexdigest()


def _own_copy(original: T, **attributes: object) -> T:
    """It has random generators of its own."""
    if not hasattr(original, "__dict__"):
        return original
    owned = {k: copy.deepcopy(v) for k, v in vars(original).items() if isinstance(v, _GENERATORS)}
    return changed(original, **owned, **attributes)


def _place(owner: Any, rank: int, size: int) -> dict[str, int]:
    """The attributes that must change."""
    now = getattr(owner, "__dict__", {})
    ranks = {name: rank for name in _RANK_NAMES if type(now.get(name)) is int}
    sizes = {name: size for name in _SIZE_NAMES if type(now.get(name)) is int}
    wanted = ranks | sizes if ranks and sizes else {}
    if isinstance(owner, DistributedSampler) and owner.num_replicas != size:
        count = len(owner.dataset)  # type: ignore[arg-type]
        each = count // size if owner.drop_last else -(-count // size)
        wanted |= {"num_samples": each, "total_size": each * size}
    return {name: value for name, value in wanted.items() if now.get(name) != value}


class Memory:
    """What a loader, its samplers and its iterable dataset carry from one epoch to the next.

    That is their random generators, and the numbers and strings that have changed since the start.
    """

    def __init__(self, loader: object) -> None:
        sampler = sampler_of(loader)
        dataset = getattr(loader, "dataset", None)
        # Lightning's DistributedSamplerWrapper presents the script's sampler as a dataset.
        inner = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
        owners = [loader, inner, dataset if isinstance(dataset, IterableDataset) else None]
        self._owners = [getattr(owner, "__dict__", {}) for owner in owners]
        self._initial = [_plain(owner) for owner in self._owners]

    def changes(self) -> list[dict[str, Any]]:
        return [
            {k: v for k, v in _plain(owner).items() if k not in initial or initial[k] != v}
            for owner, initial in zip(self._owners, self._initial, strict=True)
        ]

    def change(self, changes: list[dict[str, Any]]) -> None:
        for owner, values in zip(self._owners, changes, strict=True):
            owner.update(values)

    def state(self) -> dict[str, Any]:
        generators = [
            {k: _state_of(v) for k, v in owner.items() if isinstance(v, _GENERATORS)}
            for owner in self._owners
        ]
        return {"changes": self.changes(), "generators": generators}

    def load(self, state: dict[str, Any]) -> None:
        for owner, initial in zip(self._owners, self._initial, strict=True):
            owner.update({k: v for k, v in initial.items() if k in _plain(owner)})
        self.change(state["changes"])
        for owner, generators in zip(self._owners, state["generators"], strict=True):
            for name, saved in generators.items():
                if isinstance(owner.get(name), _GENERATORS):
                    _set_state(owner[name], saved)


def _plain(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in attributes.items() if type(v) in (bool, int, float, str)}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
