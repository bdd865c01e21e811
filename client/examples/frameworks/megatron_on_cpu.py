"""Lets Megatron Core run without a GPU, for the example and the tests. Import it before Megatron.

Megatron puts tensors on "cuda" in many places. With these stand-ins they stay on the CPU, and the
CPU's random generator plays the GPU's. Where there is a GPU, it changes nothing.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*arguments: Any, **options: Any) -> Any:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _type(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Megatron's optimizers take only parameters whose type is such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _install() -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    stand_ins: list[tuple[object, str, object]] = [
        *((torch, name, _on_cpu(getattr(torch, name))) for name in _FACTORIES),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _type),
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "current_stream", torch.cpu.current_stream),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state()),
        (random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
        (random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        # Without Transformer Engine, version 0.16 leaves this undefined.
        (moe_utils, "te_general_gemm", None),
    ]
    for owner, name, stand_in in stand_ins:
        setattr(owner, name, stand_in)
    # It warns of every draw from the CPU's generator.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)


_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange")

if not torch.cuda.is_available():
    _install()
