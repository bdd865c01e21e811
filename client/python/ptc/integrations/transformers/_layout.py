"""The batch settings of the unchanged run, which a job's first generation fixes."""

import dataclasses
from typing import Any, Self

from ptc._errors import Error
from ptc.integrations._batching import Batching
from ptc.torch._session import Session


def first_ranks(session: Session) -> int:
    """The number of ranks of the job's first generation."""
    return session.constant("transformers.ranks", session.ranks.size)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A step has `accumulation` passes, and in each pass `ranks` ranks have one micro-batch each.

    Attributes:
        device_batch: The script's `per_device_train_batch_size`.
        micro_batch: The same, unless Accelerate's `split_batches` divides it between the ranks.
        regular: False if no such run has the `global_batch=` that the script asks for. A step is
            then the next `global_batch` samples, and counts as one micro-batch of one rank.
        limit: The most samples that a micro-batch may have in this generation.
    """

    ranks: int
    device_batch: int
    micro_batch: int
    accumulation: int
    global_batch: int
    regular: bool
    limit: int

    @classmethod
    def of(cls, trainer: Any, session: Session, global_batch: int | None) -> Self:
        args, ranks = trainer.args, first_ranks(session)
        device_batch = args.per_device_train_batch_size
        limit = device_batch // ranks if trainer.accelerator.split_batches else device_batch
        batching = Batching.of(ranks, limit, args.gradient_accumulation_steps, global_batch)
        accumulation, rest = divmod(batching.global_batch, ranks * limit)
        settings = {
            "ranks": batching.ranks,
            "device_batch": limit if rest else device_batch,
            "micro_batch": limit,
            "accumulation": 1 if rest else accumulation,
            "global_batch": batching.global_batch,
            "regular": not rest,
        }
        layout = cls(**session.constant("transformers.layout", settings), limit=limit)
        if global_batch not in (None, layout.global_batch):
            raise Error(
                f"job {session.job.name!r} has trained with a global batch of "
                f"{layout.global_batch}, and the script now asks for {global_batch}. Pass "
                f"global_batch={layout.global_batch}, or start a new job from a checkpoint"
            )
        return layout
