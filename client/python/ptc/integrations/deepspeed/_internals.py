"""All that the adapter knows of DeepSpeed beyond its documented calls."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.dataloader import DeepSpeedDataLoader
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero12
from torch import nn
from torch.utils.data import DataLoader

from ptc._errors import Error
from ptc.integrations import _versions
from ptc.integrations.deepspeed._spans import Span

SUPPORTED = "0.20"

_WRAPPERS = (Zero12, Zero3, BF16_Optimizer, FP16_Optimizer, FP16_UnfusedOptimizer)
# The lists of parameters, of their flat buffers, and of this rank's master weights, by group.
_FLAT_GROUPS = {
    Zero12: ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    BF16_Optimizer: ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    FP16_Optimizer: ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def check_hooks() -> None:
    hooks = [
        (DeepSpeedEngine, "_backward_prologue_per_tensor(grad)"),
        (DeepSpeedEngine, "is_gradient_accumulation_boundary"),
        (Zero12, "update_lp_params"),
        (Zero12, "_relink_hp_params_optimizer_state"),
        (BF16_Optimizer, "update_lp_params"),
        (BF16_Optimizer, "_relink_hp_params_optimizer_state"),
        (Zero3, "_reassign_or_swap_out_partitioned_parameters"),
        (Zero3, "_sub_group_optimizer(sub_group_id)"),
        (Zero3, "checkpoint_event_prologue"),
        (Zero3, "checkpoint_event_epilogue"),
    ]
    _versions.require("deepspeed", SUPPORTED, hooks)


class Engine(DeepSpeedEngine):
    """Refuses a `loss.backward()` that does not go through the engine.

    DeepSpeed then scales the gradient at each of the module's outputs, and so twice where one is
    computed from another, by a number that depends on the ranks.
    """

    def _backward_prologue_per_tensor(self, grad: Any) -> Any:
        # It leaves the gradient alone if `engine.backward` has scaled the loss.
        if super()._backward_prologue_per_tensor(grad) is not grad:
            raise Error("in a job, ptc weights each loss; call engine.backward(loss) to let it")
        return grad


def load_config(config: Any) -> dict[str, Any]:
    return dict(load_ds_config(os.fspath(config) if isinstance(config, os.PathLike) else config))


def set_global_batch(engine: DeepSpeedEngine, size: int) -> None:
    """Once DeepSpeed has checked the config, the number serves only to count samples."""
    engine._config.train_batch_size = engine.tput_timer.batch_size = size


def torch_loader(loader: Any) -> DataLoader[Any]:
    """The `DataLoader` that `loader` is, or that it makes for each epoch."""
    if isinstance(loader, DeepSpeedDataLoader):
        return DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=loader.data_sampler,
            num_workers=loader.num_local_io_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            drop_last=loader.dataloader_drop_last,
        )
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise Error(f"prepare takes a plain DataLoader, not a {type(loader).__name__}")
    return loader


def without_tensors_of_engine(client_state: dict[str, Any] | None) -> dict[str, Any] | None:
    """`load_checkpoint` returns these with the script's own entries."""
    large = ("optimizer", "frozen_param_fragments")
    return client_state and {key: value for key, value in client_state.items() if key not in large}


class Master(NamedTuple):
    """A tensor that the inner optimizer updates, and what it holds of each of its parameters."""

    tensor: torch.Tensor
    optimizer: torch.optim.Optimizer
    group: int
    spans: list[tuple[torch.Tensor, Span]]
    flat: bool


def inner_optimizer(engine: DeepSpeedEngine) -> torch.optim.Optimizer:
    wrapper = engine.optimizer
    inner: torch.optim.Optimizer = wrapper.optimizer if type(wrapper) in _WRAPPERS else wrapper
    if type(inner).__module__.startswith("deepspeed.runtime."):
        raise Error(
            f"ptc cannot keep the state of DeepSpeed's {type(inner).__name__}; "
            "give the engine an optimizer such as AdamW"
        )
    return inner


def masters(engine: DeepSpeedEngine) -> Iterator[Master]:
    wrapper, inner, rank = engine.optimizer, inner_optimizer(engine), engine.global_rank
    if type(wrapper) is Zero3:
        yield from _partitioned_masters(wrapper, rank)
    elif lists := _FLAT_GROUPS.get(type(wrapper)):
        _versions.require("deepspeed", SUPPORTED, [(wrapper, name) for name in lists])
        groups = zip(*(getattr(wrapper, name) for name in lists), strict=True)
        for group, (parameters, flat, tensor) in enumerate(groups):
            first = 0 if type(wrapper) is FP16_Optimizer else rank * tensor.numel()
            spans = [
                (p, Span.within(p.shape, first - _offset_in(flat, p), tensor.numel()))
                for p in parameters
            ]
            yield Master(tensor, inner, group, spans, flat=True)
    else:
        for group, settings in enumerate(inner.param_groups):
            tensors = settings["params"]
            copied = type(wrapper) is FP16_UnfusedOptimizer
            parameters = wrapper.fp16_groups[group] if copied else tensors
            for p, tensor in zip(parameters, tensors, strict=True):
                yield Master(tensor, inner, group, [(p, Span.whole(p.shape))], flat=False)


def _partitioned_masters(wrapper: Zero3, rank: int) -> Iterator[Master]:
    lists = ("fp16_groups", "fp32_partitioned_groups_flat", "sub_group_to_group_id")
    _versions.require("deepspeed", SUPPORTED, [(wrapper, name) for name in lists])
    for index, parameters in enumerate(wrapper.fp16_groups):
        spans, place = [], 0
        for parameter in parameters:
            partition, span = own_part(parameter, rank)
            spans.append((parameter, span._replace(place=place)))
            place += partition.numel()
        tensor = wrapper.fp32_partitioned_groups_flat[index]
        optimizer = wrapper._sub_group_optimizer(index)
        yield Master(tensor, optimizer, wrapper.sub_group_to_group_id[index], spans, flat=True)


def _offset_in(flat: torch.Tensor, parameter: torch.Tensor) -> int:
    """Read from the memory itself, since several options reorder and pad the flat buffer."""
    offset = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
    if not 0 <= offset <= flat.numel() - parameter.numel():
        raise Error(
            f"a parameter of shape {list(parameter.shape)} has left DeepSpeed's flat buffer; "
            "do not move or cast the model after initialize"
        )
    return offset


def own_part(parameter: Any, rank: int) -> tuple[torch.Tensor, Span]:
    """What this rank holds of a parameter's working copy. Only ZeRO-3 partitions that."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter, Span.whole(parameter.shape)
    count = parameter.ds_tensor.numel()
    return parameter.ds_tensor, Span.within(parameter.ds_shape, rank * count, count)


@torch.no_grad()
def publish_masters(engine: DeepSpeedEngine) -> None:
    """Makes the module's parameters follow the master weights. All ranks call it together."""
    wrapper = engine.optimizer
    if type(wrapper) is Zero3:
        wrapper.checkpoint_event_prologue()  # Drops the gathered copies.
        for index in range(len(wrapper.fp16_groups)):
            wrapper._reassign_or_swap_out_partitioned_parameters(index)
        wrapper.checkpoint_event_epilogue()
    elif type(wrapper) in (Zero12, BF16_Optimizer):
        wrapper.update_lp_params()
        wrapper._relink_hp_params_optimizer_state()
    elif type(wrapper) in _WRAPPERS:
        for master in masters(engine):
            for parameter, span in master.spans:
                parameter.copy_(span.shaped(master.tensor))


def progress(engine: DeepSpeedEngine) -> dict[str, Any]:
    """The counters and the loss scalers."""
    scaler, autocast = _dynamic_scaler(engine), _autocast_scaler(engine)
    return {
        "global_steps": engine.global_steps,
        "global_samples": engine.global_samples,
        "skipped_steps": engine.skipped_steps,
        "scaler": scaler and {name: getattr(scaler, name) for name in _SCALER_FIELDS},
        "autocast_scaler": autocast and autocast.state_dict(),
    }


def set_progress(engine: DeepSpeedEngine, saved: dict[str, Any]) -> None:
    for name in ("global_steps", "global_samples", "skipped_steps"):
        setattr(engine, name, saved[name])
    engine.micro_steps = saved["global_steps"] * engine.gradient_accumulation_steps()
    if (scaler := _dynamic_scaler(engine)) and saved["scaler"]:
        vars(scaler).update(saved["scaler"])
    if (autocast := _autocast_scaler(engine)) and saved["autocast_scaler"]:
        autocast.load_state_dict(saved["autocast_scaler"])


def _dynamic_scaler(engine: DeepSpeedEngine) -> Any:
    wrapper = engine.optimizer
    if type(wrapper) in (Zero12, Zero3) and wrapper.dynamic_loss_scale:
        return wrapper.loss_scaler
    if type(wrapper) in (FP16_Optimizer, FP16_UnfusedOptimizer):
        return wrapper.loss_scale_config if wrapper.loss_scale_config.dynamic_loss_scale else None
    return None


def _autocast_scaler(engine: DeepSpeedEngine) -> Any:
    own = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return own or engine.torch_autocast_z0_gradscaler


def schedule(scheduler: Any) -> dict[str, Any]:
    # DeepSpeed's own schedulers leave what `get_last_lr` returns out of their state.
    return {"state": scheduler.state_dict(), "last_lr": getattr(scheduler, "_last_lr", None)}


def set_schedule(scheduler: Any, saved: dict[str, Any]) -> None:
    scheduler.load_state_dict(saved["state"])
    if saved["last_lr"] is not None:
        scheduler._last_lr = saved["last_lr"]


def schedule_settings(scheduler: Any) -> dict[str, str]:
    """DeepSpeed's own schedulers save only their step. Others have their settings in the state."""
    if not type(scheduler).__module__.startswith("deepspeed."):
        return {}
    moving = ("optimizer", "last_batch_iteration", "_last_lr")
    return {name: repr(value) for name, value in vars(scheduler).items() if name not in moving}


def has_partitioned_layers(module: nn.Module) -> bool:
    """Whether DeepSpeed's `OptimizedLinear` keeps frozen weights in pieces of its own."""
    return any(getattr(layer, "zero_shards", 1) > 1 for layer in module.modules())
