"""All that the adapter knows of Megatron Core's insides, chiefly those of its optimizers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import distributed, parallel_state
from megatron.core.dist_checkpointing import mapping
from megatron.core.optimizer import distrib_optimizer, optimizer

from ptc._errors import Error
from ptc.integrations import _versions

_SUPPORTED = "0.16 to 0.21"
# With these, part of the optimizer's state is scaled, or kept where `slots` does not look.
_REFUSED_OPTIONS = (
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "offload_optimizer_states",
)
_DISTRIBUTED_GROUPS = (
    ("model_fp32_groups", "shard_fp32_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
)
_MIXED_PRECISION_GROUPS = (("float16_groups", "fp32_from_float16_groups"),)


class Slot(NamedTuple):
    """What a tensor in a PyTorch optimizer's `params` stands for.

    Attributes:
        parameter: The model's parameter.
        span: The elements of the flattened parameter, or None for all of them, in its shape.
    """

    parameter: torch.Tensor
    span: range | None = None


def check() -> None:
    _require(
        (parallel_state, "initialize_model_parallel(order, context_parallel_size)"),
        (mapping, "ShardedTensor(global_offset, prepend_axis_num, allow_shape_mismatch)"),
        (mapping, "ShardedTensorFactory.build"),
        (mapping, "ShardedObject.unique_key"),
        (distrib_optimizer, "DistributedOptimizer._get_model_param_range_map"),
        (distributed, "DistributedDataParallel.start_param_sync(force_sync)"),
    )


def _require(*hooks: tuple[object, str]) -> None:
    _versions.require("megatron-core", _SUPPORTED, hooks)


def unchained(outer: Any) -> list[Any]:
    """The optimizers that do the work, each PyTorch's own or one of Megatron's around it."""
    if isinstance(outer, optimizer.ChainedOptimizer):
        return [inner for link in outer.chained_optimizers for inner in unchained(link)]
    known = (
        torch.optim.Optimizer,
        optimizer.FP32Optimizer,
        optimizer.Float16OptimizerWithFloat16Params,
        distrib_optimizer.DistributedOptimizer,
    )
    if not isinstance(outer, known):
        raise Error(
            f"cannot save a {type(outer).__name__}; pass what get_megatron_optimizer returns "
            "without FSDP, or a PyTorch optimizer"
        )
    for option in _REFUSED_OPTIONS:
        if getattr(getattr(outer, "config", None), option, False):
            raise Error(f"cannot save an optimizer that has {option}; turn that off")
    if getattr(getattr(outer, "ddp_config", None), "use_megatron_fsdp", False):
        raise Error("cannot save Megatron's FSDP; use its DistributedDataParallel")
    return [outer]


def torch_optimizer(link: Any) -> torch.optim.Optimizer | None:
    """None on a rank that has no parameter to train."""
    inner: torch.optim.Optimizer | None
    inner = link if isinstance(link, torch.optim.Optimizer) else link.optimizer
    return inner


def slots(link: Any) -> dict[int, Slot]:
    """By their `id`, those of the optimizer's tensors that are not the model's own parameters."""
    if isinstance(link, distrib_optimizer.DistributedOptimizer):
        found = {}
        for parameter, main in _pairs(link, _DISTRIBUTED_GROUPS):
            span = link._get_model_param_range_map(parameter)["param"]
            found[id(main)] = Slot(parameter, range(span.start, span.end))
        return found
    if isinstance(link, optimizer.Float16OptimizerWithFloat16Params):
        pairs = _pairs(link, _MIXED_PRECISION_GROUPS)
        return {id(main): Slot(parameter) for parameter, main in pairs}
    return {}


def _pairs(link: Any, names: Sequence[tuple[str, str]]) -> Iterator[tuple[Any, Any]]:
    for of_model, of_optimizer in names:
        _require((link, of_model), (link, of_optimizer))
        for groups in zip(getattr(link, of_model), getattr(link, of_optimizer), strict=True):
            yield from zip(*groups, strict=True)


def has_groups() -> bool:
    """A script may destroy them before its last step is saved."""
    return torch.distributed.is_initialized() and parallel_state.model_parallel_is_initialized()


def gathers_late(chunk: Any) -> bool:
    """With `overlap_param_gather`, a step's weights reach the model only in the next forward."""
    return bool(getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False))


def hidden_losses(config: Any) -> list[str]:
    """The options with which a model adds losses that do not pass through the loss function."""
    options = (
        "num_moe_experts",
        "_hybrid_has_moe_layers",
        "mtp_num_layers",
        "experimental_attention_variant",
    )
    return [option for option in options if getattr(config, option, None)]


def rewind(scheduler: Any) -> None:
    """`OptimizerParamScheduler.load_state_dict` adds the saved count to the one that it has."""
    if hasattr(scheduler, "num_steps"):
        scheduler.num_steps = 0
