"""The global batch of a job, and each data rank's share of it."""

import dataclasses
import math
from typing import Any, Self

from ptc._errors import Error

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class GlobalBatch:
    """The micro-batches of one step, as the job's first generation has them.

    A stream is the data that one data rank of that generation reads. torchtitan packs each stream's
    documents into micro-batches on its own, so streams and micro-batches are never cut again.
    Micro-batches are numbered stream by stream.

    Attributes:
        streams: The number of streams.
        per_stream: How many micro-batches a step takes from each.
        tokens: The size of a micro-batch.
        group: How many micro-batches the first generation runs in one pass; 1 without a pipeline.
        context_parallel: Over how many ranks the first generation splits a micro-batch.
    """

    streams: int
    per_stream: int
    tokens: int
    group: int
    context_parallel: int

    @classmethod
    def of(cls, config: Any, data_size: int) -> Self:
        """What a Trainer's config gives on `data_size` data ranks."""
        tokens = config.training.num_tokens_per_microbatch_per_dp_rank
        group = group_size(config.parallelism)
        total = config.training.num_tokens_per_train_step
        size, rest = (data_size * group, 0) if total < 0 else divmod(total, tokens)
        if rest:
            raise Error(
                f"training.num_tokens_per_train_step must be a multiple of the {tokens} tokens of "
                f"a micro-batch, and {total} is not"
            )
        streams = math.gcd(size, data_size)
        context_parallel = config.parallelism.context_parallel_degree
        return cls(streams, size // streams, tokens, group, context_parallel)

    @classmethod
    def from_record(cls, record: dict[str, int]) -> Self:
        fields = dict(record)
        if (version := fields.pop("version")) > _VERSION:
            raise Error(f"the saved global batch has version {version}, which needs a newer ptc")
        return cls(**fields)

    def to_record(self) -> dict[str, int]:
        return {"version": _VERSION, **dataclasses.asdict(self)}

    @property
    def size(self) -> int:
        """The number of micro-batches."""
        return self.streams * self.per_stream

    def of_stream(self, stream: int) -> range:
        return range(stream * self.per_stream, (stream + 1) * self.per_stream)

    def share(self, data_rank: int, data_size: int) -> range:
        """Consecutive micro-batches, so that a rank reads as few streams as it can."""
        each, extra = divmod(self.size, data_size)
        start = data_rank * each + min(data_rank, extra)
        return range(start, start + each + (data_rank < extra))

    def passes(self, data_size: int, group: int) -> int:
        """How many groups of micro-batches every rank runs, so that the longest share fits."""
        return math.ceil(self.size / (data_size * group))


def group_size(parallelism: Any) -> int:
    """The micro-batches of one forward and backward pass."""
    return int(parallelism.num_pp_microbatches) if parallelism.pipeline_parallel_degree > 1 else 1
