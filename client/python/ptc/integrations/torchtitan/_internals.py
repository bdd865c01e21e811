"""All that the adapter uses of torchtitan beyond its public classes and methods."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torchtitan.trainer
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torchtitan.components import checkpointer
from torchtitan.components.validator import Validator
from torchtitan.config import apply_overrides
from torchtitan.distributed import utils as distributed_utils
from torchtitan.training_engine import TrainingEngine

from ptc._errors import Error
from ptc.integrations import _versions

_SUPPORTED = "0.4"


def check_hooks(trainer: type) -> None:
    hooks = [
        (trainer, "train_step(data_iterator)"),
        (torchtitan.trainer.Trainer, "should_continue_training"),
        (torchtitan.trainer.Trainer, "Config._owner"),
        (TrainingEngine, "load_checkpoint"),
        (TrainingEngine, "_initialize_checkpointer(extra_states)"),
        (checkpointer.CheckpointManager, "_load_checkpoint(states, checkpoint_id)"),
        (Validator, "__init__(dp_world_size, dp_rank)"),
        (distributed_utils, "dist_max"),
    ]
    _versions.require("torchtitan", _SUPPORTED, hooks)
    for base in trainer.__mro__:
        if base.__module__.startswith("torchtitan.experiments."):
            raise Error(
                f"{base.__name__} counts its micro-batches in its own way, so ptc cannot hold its "
                "global batch. Use torchtitan.trainer.Trainer, or a subclass of your own"
            )


def check_attributes(trainer: Any) -> None:
    """What the adapter sets on a built Trainer. Setting an unknown attribute would not fail."""
    names = ["gradient_accumulation_steps", "engine.ntokens_seen", "engine.num_completed_steps"]
    if is_stock_validator(trainer.config.validator):
        names += [f"validator.{name}" for name in ("dl_config", "dp_world_size", "dp_rank")]
    _versions.require("torchtitan", _SUPPORTED, [(trainer, name) for name in names])


def derive_config(config: Any, **methods: object) -> Any:
    """A copy of `config`, of a subclass that has these methods."""
    subclass: Any = type(type(config).__name__, (type(config),), methods)
    subclass.__qualname__ = type(config).__qualname__
    values = {f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init}
    return dataclasses.dataclass(kw_only=True, slots=True)(subclass)(**values)


def extend(config: Any, mixin: type, **methods: object) -> Any:
    """A copy of `config` that builds a subclass of what it built, with `mixin` in front."""
    if builds(config, mixin):
        return config
    extended = derive_config(config, **methods)
    # Configurable makes a new class the owner of its Config.
    type(config._owner.__name__, (mixin, config._owner), {"Config": type(extended)})
    return extended


def builds(config: Any, kind: type) -> bool:
    owner = getattr(config, "_owner", None)
    return owner is not None and issubclass(owner, kind)


def is_stock_validator(config: Any) -> bool:
    return builds(config, Validator) and config._owner.validate is Validator.validate


def with_overrides_applied(config: Any) -> Any:
    """The Trainer would apply them later, and so could replace the parts that the adapter adds."""
    if not config.override.imports:
        return config
    changed = copy.deepcopy(config)
    apply_overrides(changed.override, changed)
    changed.override = dataclasses.replace(changed.override, imports=[])
    return changed


@contextlib.contextmanager
def no_say_in_max_loss() -> Iterator[None]:
    """For the step of a rank without tokens, whose mean loss is 0/0 and would be logged as NaN."""
    original = distributed_utils.dist_max
    distributed_utils.dist_max = lambda loss, *rest, **options: original(
        loss.nan_to_num(nan=-float("inf")), *rest, **options
    )
    try:
        yield
    finally:
        distributed_utils.dist_max = original


class CheckpointHooks:
    """Mixed into a checkpoint manager."""

    def before_loading_data(self, data_size: int) -> None:
        """The loader is about to get the positions of this many data ranks from a checkpoint."""

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **options: Any) -> None:
        key = checkpointer.DATALOADER
        if key in states and isinstance(self, checkpointer.CheckpointManager):
            saved = {key: {"dp_world_size": 0}}  # Only GrainDataLoader says.
            planner = DefaultLoadPlanner(allow_partial_load=True)
            load(saved, checkpoint_id=checkpoint_id, planner=planner)
            if data_size := saved[key]["dp_world_size"]:
                self.before_loading_data(data_size)
        super()._load_checkpoint(states, checkpoint_id, **options)  # type: ignore[misc]
