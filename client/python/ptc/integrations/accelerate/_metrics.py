"""Gathers and reduces values of a batch, where ranks hold batches of unequal size, or fillers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import utils

from ptc.torch._ranks import Ranks


@dataclasses.dataclass(frozen=True)
class Share:
    """This rank's batch in one turn of the script's loop.

    Attributes:
        weight: Beside the other ranks' batches; 0 for a filler.
        size: Its number of samples.
        even: All ranks have batches of one weight and size, so Accelerate's own calls are right.
        remainder: If the turn reaches into an epoch's last pass: how many rows of that pass
            `gather_for_metrics` keeps. Else 0. Like `even`, it is the same on all ranks.
        offset: The place of the batch's first sample in that pass, which may be negative.
    """

    weight: float
    size: int
    even: bool
    remainder: int = 0
    offset: int = 0

    def rows(self, count: int, *, for_metrics: bool) -> int:
        """How many of `count` rows that were computed from this batch are to be gathered."""
        if not self.weight:
            return 0
        if not (for_metrics and self.remainder):
            return count
        before = self.offset if count == self.size else self.offset // self.size * count
        return max(0, min(count, self.remainder - before))


def gather(value: Any, share: Share, ranks: Ranks, *, for_metrics: bool) -> Any:
    """Joins all ranks' tensors along their first dimension, without what fillers gave."""

    def gather_one(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)
        counts = ranks.all_gather(share.rows(len(rows), for_metrics=for_metrics))
        longest = max(*counts, 1)
        padded = rows.new_zeros((longest, *rows.shape[1:]))
        padded[: counts[ranks.rank]] = rows[: counts[ranks.rank]]
        parts = utils.gather(padded).split(longest)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    return utils.recursively_apply(gather_one, value, error_on_other_type=True)


def gather_objects(values: Sequence[Any], share: Share) -> Any:
    return utils.gather_object(list(values)[: share.rows(len(values), for_metrics=True)])


def all_tensors(value: Any) -> bool:
    try:
        utils.recursively_apply(lambda tensor: tensor, value, error_on_other_type=True)
    except TypeError:
        return False
    return True


def reduce(value: Any, reduction: str, share: Share, ranks: Ranks) -> Any:
    """A mean is weighted like the loss, and a sum leaves fillers out."""
    if not share.weight and reduction != "max":
        value = utils.recursively_apply(torch.zeros_like, value)
    if reduction == "mean":
        factor = share.weight * ranks.size / sum(ranks.all_gather(share.weight))
        value = utils.recursively_apply(lambda tensor: tensor * factor, value)
    return utils.reduce(value, reduction)


class MeanLoss:
    """The weighted mean of the losses that all ranks have added."""

    def __init__(self) -> None:
        self._sum: torch.Tensor | None = None
        self._weight = 0.0

    def __bool__(self) -> bool:
        return self._sum is not None

    def add(self, loss: torch.Tensor, weight: float) -> None:
        part = loss.detach().float().mean() * weight
        self._sum = part if self._sum is None else self._sum + part
        self._weight += weight

    def reduce(self) -> torch.Tensor:
        """All ranks call it together, after at least one `add`."""
        assert self._sum is not None
        own = torch.stack([self._sum, self._sum.new_tensor(self._weight)])
        total, weight = utils.reduce(own, "sum")
        mean: torch.Tensor = total / weight
        return mean
