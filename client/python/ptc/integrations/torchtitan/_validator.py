"""Keeps the validation data the same on any number of data ranks."""

import dataclasses
from typing import Any

from ptc.integrations.torchtitan import _internals, _loader
from ptc.integrations.torchtitan._batch import GlobalBatch


def for_construction(config: Any) -> Any:
    """The validator refuses one whole pass on several ranks, which `hold_data` makes possible."""
    whole_pass = _internals.is_stock_validator(config) and config.steps == -1
    return dataclasses.replace(config, steps=1) if whole_pass else config


def hold_data(validator: Any, config: Any, batch: GlobalBatch, group: int) -> None:
    """Gives the validator of `config` the micro-batches that it has in the first generation."""
    if not _internals.is_stock_validator(config):
        return
    if config.steps == -1:
        # No rank knows where the data ends. Each reads all of it, which leaves the mean the same.
        validator.config = config
        validator.dl_config = dataclasses.replace(validator.dl_config, repeat=False)
        validator.dp_world_size, validator.dp_rank = 1, 0
    else:
        whole = dataclasses.replace(batch, per_stream=config.steps * batch.group)
        steps = whole.passes(validator.dp_world_size, group)
        validator.config = dataclasses.replace(config, steps=steps)
        validator.dl_config = _loader.configure(validator.dl_config, lambda: whole, group)
