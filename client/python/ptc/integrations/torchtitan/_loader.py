"""The data loader: the first generation's loaders, read by any number of data ranks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

from ptc._errors import Error
from ptc.integrations.torchtitan import _internals
from ptc.integrations.torchtitan._batch import GlobalBatch


class DataLoader(BaseDataLoader):
    """Yields this rank's share of each global batch, and then fillers up to a count that all share.

    `build` is that of the script's loader config. It makes one loader for each stream that the
    share touches. `state_dict` has the form of the first generation's, so that torchtitan's own
    checkpoints are the same on any number of ranks.

    Attributes:
        batch: The global batch.
        share: The numbers of this rank's micro-batches.
        streams: The script's loaders, by the number of their stream.
    """

    def __init__(
        self,
        build: Callable[..., Any],
        batch: GlobalBatch,
        group: int,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        **options: Any,
    ) -> None:
        self._build = functools.partial(build, max_context_length=max_context_length, **options)
        self._group = group
        self._data_size = dp_world_size
        self._data_rank = dp_rank
        self._context_length = max_context_length
        self.streams: dict[int, Any] = {}
        self.open(batch)

    def open(self, batch: GlobalBatch) -> None:
        """Starts from the beginning of the streams of `batch`."""
        self.close()
        self.batch = batch
        self.share = batch.share(self._data_rank, self._data_size)
        touched = sorted({number // batch.per_stream for number in self.share})
        # A rank without a share reads one too, to learn what a filler is like and when data ends.
        self.streams = {
            stream: self._build(dp_world_size=batch.streams, dp_rank=stream)
            for stream in touched or [self._data_rank % batch.streams]
        }
        self.max_num_documents = next(iter(self.streams.values())).max_num_documents

    @property
    def passes(self) -> int:
        """The gradient accumulation steps."""
        return self.batch.passes(self._data_size, self._group)

    @property
    def fillers(self) -> int:
        """How many of a step's micro-batches, on all data ranks together, have no data."""
        return self.passes * self._group * self._data_size - self.batch.size

    def __iter__(self) -> Iterator[Any]:
        iterators = {stream: iter(loader) for stream, loader in self.streams.items()}
        missing = self.passes * self._group - len(self.share)
        filler = None
        while True:
            # The share's last micro-batch is held back until every stream has reached the step's
            # end. Only there is their state right for a save, and do all ranks see the data end.
            held: list[Any] = []
            for stream, iterator in iterators.items():
                for number in self.batch.of_stream(stream):
                    if (micro_batch := next(iterator, None)) is None:
                        return
                    if filler is None and self.fillers:
                        filler = self._filler_like(micro_batch)
                    if number in self.share:
                        yield from held
                        held = [micro_batch]
            yield from held
            yield from itertools.repeat(filler, missing)

    def state_dict(self) -> dict[str, Any]:
        states = (loader.state_dict() for loader in self.streams.values())
        return functools.reduce(_merged, states, {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for loader in self.streams.values():
            loader.load_state_dict(state_dict)

    def close(self) -> None:
        for loader in self.streams.values():
            loader.close()

    def _filler_like(self, micro_batch: Any) -> Any:
        """All padding, as the collator would make it. It adds nothing to any loss or count."""
        if not isinstance(micro_batch, TokenizedTrainingMicrobatch):
            passes = f", in pipeline passes of {self._group}," if self._group > 1 else ""
            raise Error(
                f"{self._data_size} data ranks{passes} do not divide the {self.batch.size} "
                f"micro-batches of a step, and a {type(micro_batch).__name__} has no padding to "
                "make up the rest. Run the job on a number of data ranks that divides them"
            )
        positions = torch.arange(micro_batch.positions.shape[-1]) % self._context_length
        return dataclasses.replace(
            micro_batch,
            labels=torch.full_like(micro_batch.labels, IGNORE_INDEX),
            positions=torch.empty_like(micro_batch.positions).copy_(positions),
            padding_mask=torch.ones_like(micro_batch.padding_mask),
            loss_token_counts=torch.zeros_like(micro_batch.loss_token_counts),
            routing_token_counts=torch.zeros_like(micro_batch.routing_token_counts),
        )


def configure(config: Any, batch: Callable[[], GlobalBatch], group: int) -> Any:
    """A copy of a loader's config that builds a `DataLoader`, and calls `batch` at that time."""

    def build(_: object, **options: Any) -> DataLoader:
        return DataLoader(config.build, batch(), group, **options)

    return _internals.derive_config(config, build=build)


def _merged(left: Any, right: Any) -> Any:
    """Joins the states of two ranks as a distributed checkpoint does: by their keys."""
    if not (isinstance(left, dict) and isinstance(right, dict)):
        return left
    return right | {key: _merged(value, right.get(key)) for key, value in left.items()}
