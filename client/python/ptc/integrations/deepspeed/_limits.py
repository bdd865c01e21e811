"""Refuses the features whose state or batches a rescale would change."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed import PipelineModule
from deepspeed.moe.layer import MoE
from torch import nn

from ptc._errors import Error
from ptc.integrations.deepspeed import _internals

# Settings that must be off, by their path in the config.
_SWITCHES = (
    "compile.deepcompile",
    "data_efficiency.enabled",
    "expert_parallel.enabled",
    "hybrid_engine.enabled",
    "zero_optimization.offload_optimizer.super_offload",
    "zero_optimization.zero_quantized_nontrainable_weights",
)
# Sections that take effect even when they are empty.
_SECTIONS = ("zero_optimization.reflow", "zero_optimization.zenflow")
_SIZES = ("sequence_parallel_size", "tensor_parallel.autotp_size")
_OFFLOADS = ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device")
# Parts of the names of optimizers whose update of an element depends on other elements.
_NOT_ELEMENTWISE = ("adafactor", "lamb", "lars", "lbfgs", "muon", "shampoo", "8bit", "4bit")


def check_setup(config: Mapping[str, Any], model: nn.Module, mpu: object) -> None:
    """`mpu` is whatever the script passes to split the model or its sequences over ranks."""
    for path in _SWITCHES:
        if _setting(config, path):
            raise _refusal(path, "remove it from the config")
    for path in _SECTIONS:
        if _setting(config, path) is not None:
            raise _refusal(path, "remove it from the config")
    for path in _SIZES:
        if (_setting(config, path) or 1) > 1:
            raise _refusal(path, "remove it from the config, and use ZeRO-3 if the model is large")
    for path in _OFFLOADS:
        if _setting(config, path) == "nvme":
            raise _refusal("NVMe offload", f"set {path} to 'cpu'")
    if isinstance(model, PipelineModule):
        raise _refusal("pipeline engine", "pass a plain module, and use ZeRO-3 if it is large")
    if mpu is not None:
        raise _refusal("mpu and mesh_param", "leave them out, and use ZeRO-3 if the model is large")
    if any(isinstance(layer, MoE) for layer in model.modules()):
        raise _refusal("MoE layers", "use experts that are plain modules")
    if _internals.has_partitioned_layers(model):
        raise _refusal("base_weight_sharding", "set it to 1")


def check_elementwise(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if any(word in name.lower() for word in _NOT_ELEMENTWISE):
        raise Error(
            f"ZeRO gives {name} one flat partition on each rank, so its updates would change with "
            "the number of ranks. Use an elementwise optimizer such as AdamW, or ZeRO stage 0"
        )


def _setting(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _refusal(feature: str, remedy: str) -> Error:
    return Error(f"ptc does not support DeepSpeed's {feature} in a job; {remedy}")
