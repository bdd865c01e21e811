"""DataLoaders of our own that read as the script's loader does."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """The arguments that give another DataLoader the same workers."""
    return {
        "num_workers": loader.num_workers,
        "timeout": loader.timeout,
        "worker_init_fn": loader.worker_init_fn,
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
    }


class EpochBatches:
    """A batch sampler that is given its batches anew for each epoch."""

    def __init__(self) -> None:
        self.source: Iterator[list[Any]] = iter(())

    def __iter__(self) -> Iterator[list[Any]]:
        return self.source


def index_reader(
    loader: data.DataLoader[Any],
    dataset: data.Dataset[Any],
    batches: EpochBatches,
    collate: Callable[[Any], Any],
    generator: torch.Generator | None,
) -> data.DataLoader[Any]:
    """Reads `batches` with the workers of `loader`. Keep it, so that persistent workers stay."""
    return data.DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=collate,
        generator=generator,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
        **worker_options(loader),
    )
