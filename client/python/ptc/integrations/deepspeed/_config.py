"""Reads the script's config, and rewrites its batch settings for today's number of ranks."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from ptc._errors import Error
from ptc._order import checked
from ptc.integrations._batching import Batching
from ptc.integrations.deepspeed import _internals
from ptc.torch._session import Session

Config = dict[str, Any]

_TOTAL, _MICRO, _STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_FLAGS = ("deepspeed_config", "deepscale_config")


def read(args: Any, config: object) -> Config:
    given = [c for c in (config, *(getattr(args, flag, None) for flag in _FLAGS)) if c is not None]
    if len(given) != 1:
        raise Error(f"pass one config, as config= or args.deepspeed_config; there are {len(given)}")
    settings = _internals.load_config(given[0])
    if "optimizer" in settings and not settings["optimizer"]:
        del settings["optimizer"]
    return settings


@contextlib.contextmanager
def hidden_from(args: Any) -> Iterator[None]:
    """DeepSpeed takes no rewritten config while `args` names the original."""
    named = {flag: value for flag in _FLAGS if (value := getattr(args, flag, None)) is not None}
    for flag in named:
        setattr(args, flag, None)
    try:
        yield
    finally:
        for flag, value in named.items():
            setattr(args, flag, value)


def batching_of(config: Config, ranks: int) -> Batching:
    """As DeepSpeed fills in the missing settings, but also where the ranks do not divide them."""
    total, micro, steps = (_count(config, key) for key in (_TOTAL, _MICRO, _STEPS))
    if micro is None:
        if total is None:
            raise Error(f"the config needs {_TOTAL} or {_MICRO}")
        micro = -(-total // (ranks * (steps or 1)))
    return Batching.of(ranks, micro, steps or 1, total)


def fix_batch(config: Config, session: Session) -> tuple[Batching, int]:
    """The batches of the job's first generation, and the most samples of a micro-batch today."""
    ranks = session.ranks.size
    today = batching_of(config, ranks)
    given: dict[str, Any] = {"ranks": ranks, "batching": dataclasses.asdict(today)}
    first = session.constant("deepspeed", given)
    batching = Batching(**first["batching"])
    if first["ranks"] == ranks and today.global_batch != batching.global_batch:
        warnings.warn(
            f"the config gives a global batch of {today.global_batch}, but the job keeps the "
            f"{batching.global_batch} that it began with. For another, start a new job",
            RuntimeWarning,
            stacklevel=3,
        )
    return batching, min(batching.micro_batch, _count(config, _MICRO) or batching.micro_batch)


def with_batch(config: Config, micro: int, steps: int, ranks: int) -> Config:
    return config | {_TOTAL: micro * steps * ranks, _MICRO: micro, _STEPS: steps}


def for_evaluation(config: Config, ranks: int) -> Config:
    return with_batch(config, batching_of(config, ranks).micro_batch, 1, ranks)


def _count(config: Config, key: str) -> int | None:
    return None if config.get(key) is None else checked(key, config[key], 1)
